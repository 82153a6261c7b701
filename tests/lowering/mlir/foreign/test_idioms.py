"""Layers that JAX spells out are found again, and what only resembles one is left alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import hlo_export
from tests.harness.foreign import assert_same, converted, drawn, exported, kinds_in

KERNEL = drawn(np.random.default_rng(0), (3, 3, 8, 8), np.float32)


def centred(x, axis=-1):
    return x - x.mean(axis, keepdims=True)


def flax_norm(x):
    variance = jnp.maximum(0, (x * x).mean(-1, keepdims=True) - jnp.square(x.mean(-1, keepdims=True)))
    return centred(x) * (lax.rsqrt(variance + 1e-6) * np.arange(8, dtype=np.float32))


def attention_by_hand(x):
    scores = jnp.einsum("bqhd,bkhd->bhqk", x, jnp.sin(x)) / 3
    return jnp.einsum("bhqk,bkhd->bqhd", nn.softmax(scores), jnp.cos(x))


def pooled(x, start, combine):
    return lax.reduce_window(x, start, combine, (1, 1, 2, 1), (1, 1, 2, 1), "VALID")


def softmax_of_other_sums(x):
    weights = jnp.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(2, keepdims=True)


FOUND = {
    "softmax": ("softmax", lambda x: nn.softmax(x, 1)),
    "log_softmax": ("log_softmax", nn.log_softmax),
    "tanh GELU": ("gelu", nn.gelu),
    "exact GELU": ("gelu", lambda x: nn.gelu(x, approximate=False)),
    "sigmoid": ("logistic", nn.sigmoid),
    "hard swish": ("hardswish", nn.hard_swish),
    "layer norm": ("layer_norm", lambda x: centred(x) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)),
    "Flax's layer norm": ("layer_norm", flax_norm),
    "RMS norm": ("rms_norm", lambda x: x * lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-5)),
    "mean over a Dim": ("mean", lambda x: x.mean(1)),
    "max pool": ("max_pool", lambda x: pooled(x, -jnp.inf, lax.max)),
    "average pool": ("avg_pool", lambda x: pooled(x, 0.0, lax.add) / 2),
    "attention": (
        "attention",
        lambda x: nn.dot_product_attention(x, jnp.sin(x), x, bias=x[:, None, None, :, 0, 0]),
    ),
    "attention by hand": ("attention", attention_by_hand),
}
ALIKE = {
    "sums along another axis": ("softmax", softmax_of_other_sums),
    "another axis's variance": ("layer_norm", lambda x: centred(x) / jnp.sqrt(x.var(2, keepdims=True) + 1)),
    "an unbiased variance": (
        "layer_norm",
        lambda x: centred(x) / jnp.sqrt(x.var(-1, keepdims=True, ddof=1) + 1),
    ),
    "another cubic term": ("gelu", lambda x: x * 0.5 * (1 + jnp.tanh(0.7978846 * (x + 0.05 * x**3)))),
    "another divisor": ("mean", lambda x: x.sum(-1) / 7),
}


def checked(function):
    program = hlo_export.load(exported(function, "b, t, 4, 8"))
    model, random = converted(program), np.random.default_rng(0)
    for shape in ((1, 1, 4, 8), (2, 7, 4, 8)):
        x = drawn(random, shape, np.float32)
        assert_same(model.run(x), [jax.jit(function)(x)])
    return program, model


@pytest.mark.parametrize("name", FOUND)
def test_the_layer_is_found(name, request):
    is_spelt_out = name == "exact GELU" and jax.__version_info__ >= (0, 12)
    reason = "newer JAX writes its own approximation of erfc, which converts op by op"
    request.applymarker(pytest.mark.xfail(is_spelt_out, reason=reason))
    kind, function = FOUND[name]
    assert kind in kinds_in(checked(function)[0])


def test_exact_gelu_as_jit_writes_it():
    """Newer JAX uses `fma` there, which its exports leave out."""
    function, x = jax.jit(FOUND["exact GELU"][1]), np.linspace(-9, 9, 50, dtype=np.float32)
    assert_same(hlo_export.load(function.lower(x).as_text()).run(x), [function(x)])


@pytest.mark.parametrize("name", ALIKE)
def test_a_look_alike_keeps_its_meaning(name):
    kind, function = ALIKE[name]
    assert kind not in kinds_in(checked(function)[0])


@pytest.mark.parametrize("stride", [1, 2])
def test_same_padding_of_a_dynamic_axis_copies_nothing(stride):
    layout = ("NHWC", "HWIO", "NHWC")
    _, model = checked(
        lambda x: lax.conv_general_dilated(x, KERNEL, (stride, stride), "SAME", dimension_numbers=layout)
    )
    assert model.report().ops.keys() & {"CONV_2D", "PAD", "PADV2", "TRANSPOSE"} == {"CONV_2D"}


@pytest.mark.parametrize("junk", [np.nan, np.inf, 1e35])
def test_a_masked_key_does_not_reach_the_result(junk):
    def attend(x, keys):
        return nn.dot_product_attention(x, keys, x, is_causal=True)[:, :-1]

    x, keys = (drawn(np.random.default_rng(seed), (2, 5, 4, 8), np.float32) for seed in (0, 1))
    keys[:, -1] = junk
    program, wanted = hlo_export.load(exported(attend, "b, t, 4, 8", "b, t, 4, 8")), attend(x, keys)
    assert np.isfinite(wanted).all()
    for each in (program, converted(program)):
        assert_same(each.run(x, keys), [wanted])
