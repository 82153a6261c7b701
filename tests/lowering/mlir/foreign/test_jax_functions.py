"""JAX functions, static and shape-polymorphic, on XLA and LiteRT."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlo_export
from shape_inference import evaluate, parse_shape
from tests.harness.foreign import assert_same, converted, drawn, exported
from tests.harness.gpu import needs_gpu

POINTS = ({"b": 1, "h": 4, "w": 4}, {"b": 3, "h": 9, "w": 6})
LIMITS = ("h >= 4", "w >= 4")
ACTIVATIONS = "gelu silu elu selu celu softplus mish hard_swish leaky_relu softmax log_softmax".split()
INTS, IMAGE = ("b, h", np.int32), "b, h, w, 4"


def weight(*shape):
    return drawn(np.random.default_rng(sum(shape)), shape, np.float32) / 3


def conv(x, kernel, stride=1, padding="SAME", **options):
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layout, **options)


def pool(x, start, combine, padding, size=3):
    return lax.reduce_window(x, start, combine, (1, size, size, 1), (1, 2, 2, 1), padding)


def recurrent(xs):
    def step(h, x):
        h = jnp.tanh(x @ weight(4, 5) + h @ weight(5, 5))
        return h, h * 2

    return lax.scan(step, jnp.zeros((xs.shape[1], 5)), xs, reverse=True)


def attention(q, k, **options):
    return jax.nn.dot_product_attention(q, k, k * 2, **options)


CASES = {
    "same padding": (lambda x: conv(x, weight(3, 3, 4, 6), 2), IMAGE),
    "dilated groups": (
        lambda x: conv(x, weight(2, 2, 2, 6), rhs_dilation=(2, 1), feature_group_count=2),
        IMAGE,
    ),
    "transposed convolution": (lambda x: lax.conv_transpose(x, weight(3, 3, 4, 2), (2, 2), "SAME"), IMAGE),
    "convolution's gradients": (
        lambda x: jax.grad(lambda x, k: (conv(x, k, 1, "VALID") ** 2).sum(), (0, 1))(x, weight(3, 3, 4, 2)),
        IMAGE,
    ),
    "depthwise gradient": (
        lambda x: jax.grad(lambda k: (conv(x, k, feature_group_count=4) ** 2).sum())(weight(3, 3, 1, 4)),
        "2, h, w, 4",
    ),
    "max pool": (lambda x: pool(x, -jnp.inf, lax.max, "SAME"), IMAGE),
    "min pool": (lambda x: pool(x, jnp.inf, lax.min, "VALID"), IMAGE),
    "average pool": (lambda x: pool(x, 0.0, lax.add, "VALID", 2) / 4, IMAGE),
    "max pool's gradient": (jax.grad(lambda x: (pool(x, -jnp.inf, lax.max, "SAME") ** 2).sum()), IMAGE),
    "resize": (
        lambda x: [
            jax.image.resize(x, (x.shape[0], 2 * x.shape[1], 7, 4), kind) for kind in ("nearest", "linear")
        ],
        IMAGE,
    ),
    "running sums": (
        lambda x: (x.cumsum(1), lax.cummax(x, 1, reverse=True), jnp.cumprod(x, 0), lax.cumlogsumexp(x, 1)),
        "b, h",
    ),
    "statistics": (
        lambda x: (x.mean(), x.var(1), x.std(0, keepdims=True), jax.nn.logsumexp(x, 1), (x > 0).all(0)),
        "b, h",
    ),
    "arg extremes": (lambda x: (x.argmax(1), x.argmin(0), (x > 0).argmax(1)), INTS),
    "own reduction": (lambda x: lax.reduce(x, 0, lax.bitwise_xor, (0, 1)), INTS),
    "sorts": (
        lambda x: (jnp.sort(x), jnp.argsort(jnp.round(x), descending=True), jnp.lexsort((x, jnp.floor(x)))),
        "b, h",
    ),
    "top k": (lambda x: (lax.top_k(x, 3), lax.top_k(x, x.shape[1] - 1)), "b, h"),
    "lookups": (
        lambda i: (jnp.take(weight(7, 3), i, 0), jnp.asarray(weight(7, 5))[i, i // 2], jax.nn.one_hot(i, 5)),
        INTS,
    ),
    "take along": (lambda x, i: jnp.take_along_axis(x, i, 1), "b, w", INTS),
    "windows": (
        lambda x, i: jax.vmap(lambda row, at: lax.dynamic_slice(row, (at[0],), (3,)))(x, i),
        "b, w",
        INTS,
    ),
    "updates": (
        lambda x, i: (
            x.at[:, i[0]].add(1.5),
            x.at[i[:, 0], i[:, 1]].max(0.5),
            x.at[:, 1:3].set(7.0),
            x.at[i[0, 0]].mul(2.0),
        ),
        "b, w",
        INTS,
    ),
    "segments": (
        lambda x, i: (jax.ops.segment_sum(x[0], i[0], 5), jnp.bincount(i[0], length=4)),
        "b, h",
        INTS,
    ),
    "moving window": (
        lambda x, i: lax.dynamic_update_slice(
            x, lax.dynamic_slice(x, (0, i[0, 0]), (x.shape[0], 2)), (0, i[0, 1])
        ),
        "b, w",
        INTS,
    ),
    "slices": (lambda x: (x[:, 1:-1], x[:, ::2], x[::-1, ::-3], x[:, -1], x[:, : x.shape[1] // 2]), "b, h"),
    "joins": (
        lambda x: (
            jnp.roll(x, 2, 1),
            jnp.tile(x, (2, 2)),
            jnp.repeat(x, 2, 0),
            jnp.pad(x, 1),
            jnp.triu(x),
            x.reshape(-1),
        ),
        "b, h",
    ),
    "dynamic padding": (lambda x: lax.pad(x, 2.0, [(x.shape[1], 0, 1), (3 - x.shape[1] // 2, 1, 0)]), "b, h"),
    "size arithmetic": (
        lambda x: (jnp.ones(((x.shape[1] - 7) % 4 + 1, (x.shape[1] - 7) // 2 + 3)), x * x.shape[1] ** 2),
        "b, h",
    ),
    "scaled dims": (
        lambda x, y: x.reshape(x.shape[0], -1, 2).sum(2)[:, :, None] + y[:, 1:],
        "b, 2*h",
        "h, 3*w + 1",
    ),
    "sum of dims": (lambda x, y, z: jnp.concatenate([x, y]) * z, "h", "w", "h + w"),
    "activations": (lambda x: [getattr(jax.nn, name)(x * 3) for name in ACTIVATIONS], "b, h"),
    "special functions": (
        lambda x: (
            lax.erf(x),
            lax.erfc(x),
            jnp.arctan(x),
            jnp.arcsinh(x),
            jnp.cosh(x),
            jnp.cbrt(x),
            lax.lgamma(x * x + 1),
            jnp.tan(x / 4),
            lax.round(x),
        ),
        "b, h",
    ),
    "integers": (
        lambda i: (i // 2, i % 3, i**3, i << 2, lax.clz(i), lax.population_count(i), jnp.sign(i), i @ i.T),
        INTS,
    ),
    "half floats": (
        lambda x: (x.astype(jnp.bfloat16) @ weight(4, 3).astype(jnp.bfloat16)).astype(jnp.float16),
        "b, 4",
    ),
    "spectrum": (lambda x: (jnp.abs(jnp.fft.rfft(x)), jnp.fft.ifft(x * (1 + 2j)).imag), "b, 8"),
    "einsum": (lambda x, y: jnp.einsum("bhwc,bhd->dwcb", x, y), IMAGE, "b, h, 3"),
    "causal attention": (lambda q, k: attention(q, k, is_causal=True), "b, h, 2, 4", "b, h, 2, 4"),
    "grouped attention": (attention, "b, h, 4, 3", "b, w, 2, 3"),
    "scan": (recurrent, "h, b, 4"),
    "loops": (
        lambda x: (
            lax.fori_loop(0, x.shape[1], lambda i, y: y + x[:, i], x[:, 0]),
            lax.while_loop(lambda y: y.sum() < 99, lambda y: y * 2, x * x + 1),
        ),
        "b, h",
    ),
    "branches": (
        lambda x, i: (
            lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x),
            lax.switch(i[0, 0], [jnp.abs, jnp.exp, jnp.tanh], x),
        ),
        "b, w",
        INTS,
    ),
    "search": (lambda x: jnp.searchsorted(jnp.linspace(-2, 2, 9), x), "b, h"),
    "random bits": (lambda x: x + jax.random.uniform(jax.random.key(3), x.shape), "b, h"),
    "checkpoint": (jax.grad(jax.checkpoint(lambda x: jnp.sin(x).sum())), "b, h"),
}


def _inputs(specs, point):
    random = np.random.default_rng(point["h"])
    pairs = [(spec, np.float32) if isinstance(spec, str) else spec for spec in specs]
    return [
        drawn(random, [evaluate(size, point) for size in parse_shape(text)], dtype) for text, dtype in pairs
    ]


def _check(module, function, calls):
    program = hlo_export.load(module.mlir_module_serialized)
    model = converted(program)
    for arrays in calls:
        assert_same(model.run(*arrays), wanted := jax.tree.leaves(jax.jit(function)(*arrays)), "on LiteRT")
    assert_same(program.run(*arrays), wanted, "on XLA")


NO_UINT64 = pytest.mark.xfail(
    reason="JAX counts in uint64, for which LiteRT has no kernels", raises=hlo_export.LoweringError
)
NAMES = [pytest.param(name, marks=NO_UINT64 if name == "random bits" else ()) for name in CASES]


@pytest.mark.sampled
@pytest.mark.parametrize("name", NAMES)
def test_at_several_sizes(name):
    function, *specs = CASES[name]
    _check(
        exported(function, *specs, constraints=[c for c in LIMITS if c[0] in str(specs)]),
        function,
        [_inputs(specs, at) for at in POINTS],
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_static(name):
    function, *specs = CASES[name]
    arrays = _inputs(specs, POINTS[1])
    _check(jax.export.export(jax.jit(function, keep_unused=True))(*arrays), function, [arrays])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_top_k_follows_the_total_order(dtype):
    def largest(x):
        return lax.top_k(x, 7)

    x = np.array([1, -np.nan, 3, np.nan, -0.0, 0.0, -np.inf, -2], dtype)
    program = hlo_export.load(exported(largest, ("8", dtype)))
    assert largest(x)[1].tolist() == [3, 2, 0, 5, 4, 7, 6]
    for each in (program, converted(program)):
        assert_same(each.run(x), largest(x))


@needs_gpu
def test_top_k_on_the_gpu(tmp_path):
    x = np.array([1, -1.5, 3, -7, 0.25, -1.25], np.float32)
    hlo_export.to_tflite(exported(lambda x: lax.top_k(x, 5), "6"), target="gpu").save(tmp_path / "top.tflite")
    assert_same(
        hlo_export.TFLiteModel.load(tmp_path / "top.tflite", accelerator="gpu").run(x), lax.top_k(x, 5)
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.take(x, jnp.array(x.shape[0] - 2), 0),
        lambda x: lax.dynamic_slice_in_dim(x, jnp.array(x.shape[0]) * 2**33 // 2**34, 1),
        lambda x: x[: jax.core.min_dim(x.shape[0], 10**8)],
        lambda x: x[: jax.core.min_dim(x.shape[0], 2**30)],
    ],
)
def test_large_numbers_in_a_size_of_an_unbounded_axis(function):
    with jax.enable_x64(True):
        file = converted(exported(function, "n, 3"))
        for rows in (1, 2, 9):
            x = np.arange(rows * 3, dtype=np.float32).reshape(rows, 3)
            assert_same(file.run(x), [function(x)])


@pytest.mark.parametrize("precision", ["default", "high", "highest"])
def test_a_product_keeps_the_precision_that_it_asked_for(precision, tmp_path):
    source = exported(lambda x: jnp.matmul(x, x.T, precision=precision), "n, 3")
    hlo_export.load(source, dynamic_shapes=[{0: 2}]).save(tmp_path)
    text = hlo_export.load(tmp_path).to_jax().mlir_module()
    assert set(re.findall("HIGH(?:EST)?", text)) == {precision.upper()} - {"DEFAULT"}
