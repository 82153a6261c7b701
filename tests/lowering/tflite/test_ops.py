"""The corners in which LiteRT's kernels differ from PyTorch's, or are missing."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

from hlo_export import InputError, LoweringError, ShapeError, export_to_stablehlo, to_tflite
from hlo_export.tflite import LateShapeWarning
from tests.harness import (
    BATCH,
    SEQ,
    Case,
    assert_matches,
    bare_litert,
    bf16,
    boolean,
    c64,
    check,
    f16,
    f32,
    f64,
    i8,
    i16,
    i32,
    i64,
    tensor_of,
    u8,
)

pytestmark = pytest.mark.filterwarnings("error::hlo_export.tflite.LateShapeWarning")

ROWS = Dim("rows", min=0, max=6)
SPECIAL = torch.tensor([math.nan, math.inf, -math.inf, 0, -0.0, 1, -1, 1e-4, 0.3, 2, -0.7, 50, 0.5, -9, 7])
EXTREME = [0, 1, -1, 2, -3, 7, 2**31 - 1, -(2**31), 2**40 + 3, -(2**53) - 1, 2**63 - 1, -(2**63), 12345678901]


def drawn(values):
    return lambda shape: values[torch.randint(len(values), shape)]


def special(*shape):
    return f32(*shape, make=drawn(SPECIAL))


def extremes(dtype):
    """Every pair of extreme values, but for a division by zero and the one that overflows."""
    values = torch.tensor(EXTREME).to(dtype)
    pairs = torch.cartesian_prod(values, values[values != 0])
    return pairs[(pairs[:, 0] != torch.iinfo(dtype).min) | (pairs[:, 1] != -1)].unbind(1)


def nan_sensitive(x, y):
    functions = (torch.exp, torch.log, torch.log1p, torch.expm1, torch.rsqrt, torch.isfinite, F.relu6)
    return *(f(x) for f in functions), x.clamp(-2, 3), x.maximum(y), y.minimum(x), x.amax(-1), x.fmod(y)


def divisions(x, y):
    return x // y, x % y, x.div(y, rounding_mode="trunc"), x.fmod(y), x // 7, x % -3


def bit_ops(x, y):
    return x & y, x | y, x ^ y, ~x, x << (y % 9), x >> (y % 9), x >> 3, x.abs(), x.sign(), x * y, x + y


def scatters(x, index, source):
    index = index % x.shape[1]
    kinds = ("sum", "prod", "amax", "amin")
    return x.scatter(1, index, source), *(x.scatter_reduce(1, index, source, kind) for kind in kinds)


def orderings(x):
    falling = x.sort(dim=0, descending=True, stable=True)
    return *x.sort(stable=True), *falling, x.topk(3).values, x.argmax(1), x.argmin(0)


def branch(x):
    return torch.cond(x.sum() > 0, lambda: x.cos() * x.shape[0], lambda: x.clone())


def halve_until_small(x):
    start = torch.zeros((), dtype=torch.int64), x.abs() * 9
    return torch.while_loop(lambda _, y: y.max() > 1, lambda n, y: (n + 1, y / 2 + x.tanh() / 8), start)


def emptiable(x):
    return x.flip(0, 1), x.sum(0), x.mean(0), x.sort(0).values, x.cumsum(0), F.pad(x, (1, 1, 1, 0), value=2)


def attend_to_cache(cache, query):
    return torch.cat([cache, query], 1), (query @ cache.mT).softmax(-1) @ cache


def spelt_gelus(x):
    gate = torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    other = torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))
    return (
        0.5 * x * (1 + gate),
        x * (1 + other) * 0.5,
        x * 0.5 * (1 + torch.erf(x / math.sqrt(2))),
        x * (1 + gate),
    )


NAN = torch.full((1,), math.nan)
CASES = {
    "special values": Case(nan_sensitive, special(BATCH, SEQ), special(SEQ)),
    "a lone NaN on the left": Case(nan_sensitive, NAN, torch.ones(1)),
    "a lone NaN on the right": Case(nan_sensitive, torch.ones(1), NAN),
    "NaN in max pools": Case(
        lambda x: (F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x.relu(), 2)), special(2, SEQ, 6)
    ),
    "NaN in an average pool": Case(lambda x: F.avg_pool1d(x.clamp(max=99), 2), special(BATCH, 3, SEQ)),
    "tiny arguments": Case(lambda x: (x.log1p(), x.expm1()), f32(SEQ, low=-1e-5, high=1e-5), rtol=1e-5),
    "atan2 broadcasts": Case(lambda y, x: (y.atan2(x), x.atan()), f32(BATCH, 1), f32(SEQ)),
    "irfft to a fixed length": Case(lambda x: torch.fft.irfft(x, 10), c64(BATCH, SEQ)),
    "tangent near its poles": Case(
        torch.tan, (torch.arange(-9, 9)[:, None] / 2 * math.pi + 0.1 ** torch.arange(6))
    ),
    "3-D kernel of any depth": Case(
        lambda x, w: F.conv3d(x, w, None, 2, 3, groups=2), f32(2, 4, SEQ, 3, 3), f32(6, 2, BATCH, 2, 2)
    ),
    "NaN in a fused layer": Case(nn.Sequential(nn.Conv1d(2, 3, 2), nn.ReLU6()), special(BATCH, 2, SEQ)),
    "outputs that are not computed": Case(
        lambda x, unused: (x, x, torch.ones(2), x[:0], x.shape[0]), f32(SEQ), i64(BATCH)
    ),
    "scalars": Case(lambda x, y, z: (x * y + 1, ~z, x), f32(), i64(), boolean()),
    "no inputs": Case(lambda: torch.arange(3) * 2),
    "wide unsigned integers": Case(
        lambda x, y: (x.float() + y.long(), x.int().to(y.dtype)),
        *(tensor_of(t)(SEQ, high=60000) for t in (torch.uint16, torch.uint32)),
    ),
    "every dtype passes through": Case(
        lambda *xs: (*xs, *(x.t() for x in xs)),
        *(t(BATCH, 2) for t in (boolean, u8, i8, i16, f16, bf16, f64, c64)),
    ),
    "casts between narrow types": Case(
        lambda x, y: (x.bfloat16(), y.half(), y.long(), y.to(torch.int8), x.bool(), y.double()),
        f16(SEQ),
        bf16(SEQ),
    ),
    "complex numbers in a loop": Case(
        lambda x: torch.while_loop(lambda y: y.abs().max() > 1, lambda y: (y * 0.5j,), (x * 3,)), c64(SEQ)
    ),
    "minus zero": Case(lambda x: (1 / -x, x.signbit()), torch.tensor([0.0, -0.0])),
    "orderings of floats": Case(orderings, special(BATCH, SEQ)),
    "orderings of int64": Case(orderings, i64(BATCH, SEQ, make=drawn(torch.tensor(EXTREME)))),
    "divisions of int64": Case(divisions, *extremes(torch.int64)),
    "divisions of int32": Case(divisions, *extremes(torch.int32)),
    "divisions of int8": Case(divisions, *extremes(torch.int8)),
    "divisions of floats": Case(divisions, f32(BATCH, SEQ, low=-50, high=50), f32(SEQ, low=0.5, high=3)),
    **{
        f"bits of {t}": Case(bit_ops, *extremes(t))
        for t in (torch.int64, torch.int32, torch.int16, torch.uint8)
    },
    "bools": Case(
        lambda x, y: (x & y, x ^ y, x > y, x.any(0), x.flip(0), x.sum()), boolean(BATCH, SEQ), boolean(SEQ)
    ),
    "small integers wrap": Case(
        lambda x, y: (x * 50, y.cumsum(0, dtype=y.dtype), -y), i8(SEQ), u8(SEQ, high=256)
    ),
    "integer products": Case(lambda x, y: (x @ y, x**3), i16(BATCH, 3, SEQ), i16(SEQ, 2)),
    "integer pool": Case(lambda x: F.max_pool2d(x, 2, 1, 1), i32(2, BATCH, SEQ)),
    "float16 rounds": Case(lambda x: (x / 3 + 1, x.flip(0), (x * 100).int()), f16(BATCH, SEQ), rtol=0),
    "bfloat16 rounds": Case(lambda x: (x / 3 + 1, x.float()), bf16(BATCH, SEQ), rtol=0),
    "float64 passes through": Case(lambda x: (x.t(), x.float() + 1), f64(BATCH, SEQ)),
    "complex": Case(
        lambda x, y: (x * y + 1j, x / y, x.abs(), x.exp(), x.log(), x @ y, x == y), c64(BATCH, SEQ), c64(SEQ)
    ),
    "complex functions": Case(lambda x: (x.sqrt(), x.sin(), x.cos(), x ** x.flip(0), x.sum()), c64(SEQ)),
    **{
        f"fft of {n}": Case(
            lambda x: (torch.fft.rfft(x), torch.fft.ifft(x), torch.fft.irfft(x, x.shape[1])),
            f32(BATCH, n),
            atol=2e-4,
        )
        for n in (7, 131, 400)
    },
    "fft of a dynamic length": Case(lambda x: torch.fft.fft2(x), c64(BATCH, SEQ), atol=1e-4),
    "scatters": Case(scatters, f32(BATCH, SEQ), i64(BATCH, 9, high=99), f32(BATCH, 9)),
    "scatters of integers": Case(scatters, i64(BATCH, SEQ), i64(BATCH, 9, high=99), i64(BATCH, 9)),
    "gathers": Case(
        lambda x, i: (x.gather(1, i), x[i[:, 0] * 0, i[:, 1]]), f32(BATCH, SEQ), i64(BATCH, 3, high=SEQ)
    ),
    "computed slices": Case(
        lambda x: (x[x.shape[0] // 3 :: 2], x[: min(x.shape[0], 7)], x[1:-2]), f32(SEQ, 2)
    ),
    "seven axes": Case(
        lambda x: (x.softmax(3), x.sum((1, 5)), torch.cat([x, x[:, :, 1:]], 2), F.pad(x, (1, 0) * 7)),
        f32(BATCH, 2, 3, 2, 2, 2, 2),
    ),
    "nine axes reversed": Case(lambda x: x.permute(*range(8, -1, -1)), f32(BATCH, *[2] * 8)),
    "computed kernel": Case(
        lambda x, w: F.conv_transpose2d(F.conv2d(x, w, padding=2), w, stride=2),
        f32(2, 3, SEQ, 6),
        f32(BATCH, 3, 2, 3),
    ),
    "lopsided transposed convolution": Case(
        nn.ConvTranspose2d(4, 6, (1, 5), (3, 2), (0, 4), (2, 1), 2, dilation=(1, 2)), f32(BATCH, 4, SEQ, 5)
    ),
    "branch": Case(branch, f32(SEQ, 3)),
    "loop": Case(halve_until_small, f32(BATCH, SEQ)),
    "recurrence": Case(nn.GRU(3, 4, bidirectional=True).requires_grad_(False), f32(SEQ, BATCH, 3)),
    "spelt gelus": Case(spelt_gelus, f32(BATCH, SEQ)),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_matches_eager(case):
    check(case, "tflite")


@pytest.mark.parametrize(
    "name", ["scatters", "computed slices", "orderings of int64", "branch", "loop", "recurrence"]
)
def test_has_early_shapes_in_every_runtime(name, tmp_path):
    case = CASES[name]
    to_tflite(case.export()).save(path := tmp_path / "model.tflite")
    for load in bare_litert.RUNTIMES.values():
        run = load(path)
        for inputs in map(case.inputs_at, ("max", "min", "untraced")):
            outputs = run([x.numpy() for x in inputs])
            assert_matches([torch.as_tensor(y) for y in outputs], tree_leaves(case.module(*inputs)))


@pytest.mark.slow
def test_a_transposed_3d_convolution_with_every_axis_dynamic():
    case = Case(
        lambda x, w: F.conv_transpose3d(x, w, None, 2, 1, dilation=(2, 3, 2)),
        f32(1, 1, 4, 5, 2),
        f32(1, 1, 4, 3, 2),
    )
    inputs, axes = case.inputs_at("example"), dict.fromkeys(range(5), Dim.AUTO)
    edge = to_tflite(export_to_stablehlo(case.module, inputs, dynamic_shapes=((axes, axes),)))
    assert_matches(edge(*inputs), case.module(*inputs))


def test_only_true_gelus_become_the_kernel():
    assert to_tflite(CASES["spelt gelus"].export()).report().ops["GELU"] == 2  # two of the three are one


def test_the_least_integer_over_minus_one_wraps():
    edge = to_tflite(Case(lambda x, y: (x // y, x % y), i32(1), i32(1)).export())
    least = torch.tensor([-(2**31)], dtype=torch.int32)
    assert_matches(edge(least, torch.tensor([-1], dtype=torch.int32)), (least, least * 0))
    with pytest.raises(InputError, match="integer division by zero"):
        edge(least, least * 0)


def test_empty_inputs():
    check(Case(emptiable, f32(ROWS, SEQ)), "tflite")
    check(Case(lambda x: (x @ x.t(), F.max_pool1d(x[:, None], 2)), f32(ROWS, SEQ)), "tflite")
    check(Case(attend_to_cache, f32(BATCH, ROWS, 3), f32(BATCH, 2, 3)), "tflite")


def test_a_dim_that_would_empty_a_layer_starts_at_one():
    edge = check(Case(nn.Conv1d(2, 3, 2), f32(ROWS, 2, SEQ)), "tflite", places=["untraced", "max"])
    with pytest.raises(ShapeError, match="1 <= rows <= 6"):
        edge(torch.ones(0, 2, 4))


def test_a_selection_of_nothing_goes_through_heavy_ops():
    kernel = torch.randn(3, 2, 2)

    def head(x, keep):
        chosen = F.max_pool1d(F.conv1d(x[keep], kernel), 2).flatten(1)
        return (chosen @ chosen.t()).softmax(1), chosen.flip(0), keep.nonzero()

    case = Case(head, f32(SEQ, 2, 5), boolean(SEQ))
    with pytest.warns(LateShapeWarning):
        late = to_tflite(case.export(), fixed_size=False)
    padded, nothing = check(case, "tflite"), (torch.randn(4, 2, 5), torch.zeros(4, dtype=torch.bool))
    for inputs in (case.inputs_at("max"), nothing):
        assert_matches([late(*inputs), padded(*inputs)], [head(*inputs)] * 2)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case(lambda x: x.to(torch.uint64).float(), i64(SEQ)), "no kernels for uint64"),
        (Case(lambda x, w: F.conv1d(x, w), i64(1, 2, SEQ), i64(2, 2, 2)), "no CONV_2D kernel for int64"),
        (Case(torch.add, f32(*[2] * 9), f32(*[2, 1] * 4, 2)), "at most 8 axes"),
    ],
)
def test_is_refused(case, message):
    with pytest.raises(LoweringError, match=message):
        to_tflite(case.export())
