"""Where LiteRT's kernels go wrong: empty tensors, huge numbers, infinities and broadcasts of many axes."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import hlo_export
from lowering.tflite.ir.kernels import KERNELS
from tests.harness import Case, Function, assert_matches, check, f32
from tests.harness.integer_cases import rounded

pytestmark = pytest.mark.filterwarnings("ignore:LiteRT learns", "ignore:the file serves less")

SEEDED = torch.Generator().manual_seed(0)
KERNEL, TABLE = torch.randn(4, 4, 3, 3, generator=SEEDED), torch.randn(8, 6, generator=SEEDED)
EMBEDDING = torch.randn(64, 16, generator=SEEDED)


def flat(x):
    return x.flatten(1)


def ids(x):
    return (x > 0).long()


def looped(x):
    return torch.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, y * 2), (torch.tensor(0), x))[1]


def written(x):
    x = x.clone()
    x[:, 1:3] = x[:, :2] * 2
    return x


# Each takes images of [rows, 4, 6, 6].
ON_IMAGES = {
    "unary": lambda x: [f(x) for f in (torch.abs, torch.ceil, torch.cos, torch.exp, torch.floor, torch.sin)],
    "more-unary": lambda x: [
        x.round(),
        x.sign(),
        x.tanh(),
        x.abs().sqrt(),
        (x * x + 1).rsqrt(),
        x.abs().log(),
    ],
    "activations": lambda x: [f(x) for f in (F.elu, F.hardswish, F.relu, F.relu6, F.hardtanh, F.gelu)],
    "more-activations": lambda x: [F.leaky_relu(x), x.sigmoid(), F.prelu(x, TABLE[0, :4])],
    "arithmetic": lambda x: [
        x + TABLE[0],
        TABLE[0] - x,
        x * x,
        TABLE[0] / x,
        2**x,
        x.atan2(x + 1),
        x % 2,
        x.fmod(2),
    ],
    "integers": lambda x: [ids(x) // 2, ids(x).int() ^ 5, (ids(x) - 1).abs(), x.view(torch.int32)],
    "extremes": lambda x: [x.maximum(TABLE[0]), x.minimum(TABLE[0])],
    "comparisons": lambda x: [x > 0, x >= 0, x < 0, x <= 0, x == 0, x != 0, x.where(x > 0, 2)],
    "logic": lambda x: [(x > 0) & (x < 1), (x > 1) | (x < 0), ~(x > 0)],
    "reductions": lambda x: [
        x.sum(1),
        x.mean(2),
        x.amax(3),
        x.amin(1),
        x.prod(1),
        (x > 0).all(1),
        (x > 0).any(1),
    ],
    "reductions-of-rows": lambda x: [x.sum(0), x.prod(0), (x > 0).all(0), (x > 0).any(0), x.mean(0), x.sum()],
    "arg-extremes": lambda x: [x.argmax(1), x.argmin(3)],
    "scans": lambda x: [x.cumsum(0), x.cumsum(3)],
    "softmax": lambda x: [x.softmax(3), x.softmax(0), x.log_softmax(1)],
    "norms": lambda x: [F.layer_norm(x, (6,)), F.group_norm(x, 2)],
    "sorts": lambda x: [*x.sort(3), *x.topk(2), *x.sort(0)],
    "moves": lambda x: [x.flip(0), x.flip(3), x.permute(3, 0, 2, 1), x[:, ::2, 1:], flat(x), x.roll(1, 2)],
    "joins": lambda x: [torch.cat([x, x]), torch.cat([x, x * 2], 1), x.repeat(1, 1, 2, 1)],
    "pads": lambda x: [F.pad(x, (1, 2)), F.pad(x, (0,) * 6 + (1, 1), value=2), F.pad(x > 0, (1, 1))],
    "factories": lambda x: [torch.ones_like(x), torch.arange(len(x)), TABLE.expand(len(x), 8, 6) + 0],
    "gathers": lambda x: [x[:, [2, 0]], x.gather(1, ids(x)), F.embedding(ids(flat(x)), EMBEDDING)],
    "scatters": lambda x: [x.scatter(1, ids(x)[:, :1], 1.0), x.scatter_add(1, ids(x), x), written(x)],
    "selections": lambda x: [x[x > 0], (flat(x) > 0).nonzero()],
    "linear": lambda x: [F.linear(x, TABLE), flat(x)[:, :8] @ TABLE],
    "products": lambda x: [x @ x, flat(x).T @ flat(x), flat(x) @ flat(x).T],
    "convolution": lambda x: [F.conv2d(x, KERNEL, padding=1), F.conv2d(x, KERNEL[:, :1], groups=4)],
    "transposed": lambda x: [F.conv_transpose2d(x, KERNEL[..., :n, :n], stride=2) for n in (1, 2, 3)],
    "transposed-1d": lambda x: F.conv_transpose1d(x[:, :, 0], KERNEL[:, :, 0], stride=2, groups=2),
    "shuffles": lambda x: F.pixel_shuffle(x, 2),
    "pools": lambda x: [F.max_pool2d(x, 2), F.avg_pool2d(x, 2), F.adaptive_avg_pool2d(x, 4)],
    "resizes": lambda x: [F.interpolate(x, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear")],
    "loop": looped,
    "branch": lambda x: torch.cond(x.sum() >= 0, lambda x: x + 1, lambda x: x * 2, (x,)),
    "quantised": lambda x: rounded(rounded(x, 0.25, 0) * 2, 0.5, 3),
}
ROWS = Dim("rows", min=0, max=5)


def selecting(function):
    """Rows are kept while their first number is positive."""
    return lambda x: function(x[x[:, 0, 0, 0] > 0])


@pytest.mark.parametrize("source", ["input", "selection", "padded selection"])
@pytest.mark.parametrize("name", ON_IMAGES)
def test_tflite_kernels_take_empty_tensors(name, source):
    function = ON_IMAGES[name] if source == "input" else selecting(ON_IMAGES[name])
    program = Case(function, f32(ROWS, 4, 6, 6)).export()
    model = hlo_export.to_tflite(program, fixed_size=None if source == "padded selection" else False)
    for rows in (0, 3, 0, 1):  # a kernel may go wrong only on shrinking, or on growing again
        if model.signature.limits and not rows:  # a heavy kernel's input, as the manual says
            continue
        x = torch.randn(rows if source == "input" else 4, 4, 6, 6)
        x[:, 0, 0, 0] = torch.where(torch.arange(len(x)) < rows, 1.0, -1.0)
        assert_matches(model(x), function(x), rtol=1e-4, atol=1e-4)


def test_that_sweep_reaches_every_kernel():
    everything = Case(lambda x: [f(x) for f in ON_IMAGES.values()], f32(ROWS, 4, 6, 6))
    reached = hlo_export.to_tflite(everything.export(), fixed_size=False).report().ops
    never_empty = {"ASSIGN_VARIABLE", "CALL_ONCE", "READ_VARIABLE", "VAR_HANDLE"}
    never_empty |= {"RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"}  # what may be empty is gathered instead
    never_empty |= {"NON_MAX_SUPPRESSION_V4"}  # it always gets a spare box
    assert KERNELS.keys() - reached.keys() <= never_empty | {"TILE"}  # which only the GPU gets


def test_tflite_roots_and_logarithms_of_huge_numbers():
    x = torch.tensor([0, 1e-37, 1, 9e36, 1.1e37, 1e38, 3.4e38, math.inf, -math.inf, math.nan, -1])
    case = Case(lambda x: (x.sqrt(), x.log(), x.rsqrt(), (x.abs() + 1e-5).rsqrt()), x, rtol=1e-6)
    check(case, "tflite")


def test_tflite_roots_of_squares_are_whole():
    check(Case(lambda x: x.sqrt().long(), torch.arange(3000.0) ** 2), "tflite")


@pytest.mark.parametrize("is_positive", [False, True])
def test_tflite_averages_of_infinities(is_positive):
    corners = [math.inf, -math.inf, math.nan, 1.5, -1e38]
    x = torch.tensor(list(itertools.product(corners, repeat=2)))
    check(Case(lambda x: F.avg_pool1d(x.abs() if is_positive else x, 2), x), "tflite")


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "dilation", "groups"),
    [
        (3, 2, 0, 1, 1),
        (3, 2, 1, 1, 2),
        (3, 2, 0, 1, 4),
        (1, 2, 0, 1, 1),
        (3, 1, 2, 2, 4),
        (2, 3, 1, 2, 1),
        (3, 2, 3, 3, 1),
    ],
)
def test_tflite_transposed_convolutions_keep_infinity_in_its_place(kernel, stride, padding, dilation, groups):
    def with_infinity(shape):
        return torch.randn(shape).index_put(
            (torch.tensor(0),) * 2 + (torch.tensor(2),) * 2, torch.tensor(math.inf)
        )

    def function(x):
        return F.conv_transpose2d(x, weight, None, stride, padding, stride - 1, groups, dilation)

    weight = KERNEL[:, : 4 // groups, :kernel, :kernel].contiguous()
    case = Case(function, f32(2, 4, Dim("height", min=4, max=9), 5))
    model = hlo_export.to_tflite(case.export())
    for height in (4, 9):
        x = with_infinity((2, 4, height, 5))
        finite = function(x.nan_to_num(posinf=0))
        is_reached = function(x.isinf().float()) != 0
        assert torch.equal(~model(x).isfinite(), is_reached)
        assert_matches(model(x)[~is_reached], finite[~is_reached])


BROADCASTING = [
    torch.add,
    torch.sub,
    torch.mul,
    torch.div,
    torch.maximum,
    torch.gt,
    torch.eq,
    torch.remainder,
]
BROADCASTING += [lambda x, y: x.abs() ** y, lambda x, y: (x > 0) & (y > 0), lambda x, y: x.where(y > 0, y)]


@pytest.mark.parametrize("rank", [5, 6, 7, 8])
@pytest.mark.parametrize("lead", [2, Dim("lead", min=1, max=4)], ids=["static", "dynamic"])
def test_tflite_broadcasts_stay_within_the_ranks_of_old_runtimes(rank, lead):
    first, second = ([2 if axis % 2 == side else 1 for axis in range(1, rank)] for side in (0, 1))
    case = Case(lambda x, y: [f(x, y) for f in BROADCASTING], f32(lead, *first), f32(1, *second))
    graph = check(case, "tflite", ["max", "min", "example"])._runner._interpreter
    shapes = {each["index"]: tuple(each["shape"]) for each in graph.get_tensor_details()}
    most = dict.fromkeys(["GREATER", "EQUAL", "FLOOR_MOD", "POW", "LOGICAL_AND", "MUL", "SELECT_V2"], 4)
    most.update(dict.fromkeys(["ADD", "SUB", "DIV", "MAXIMUM"], 5))
    for node in graph._get_ops_details():
        if node["op_name"] in most and len(given := {shapes[index] for index in node["inputs"]}) > 1:
            assert max(map(len, given)) <= most[node["op_name"]]


@pytest.mark.parametrize("pool", [F.max_pool2d, F.avg_pool2d])
@pytest.mark.parametrize(("size", "stride", "padding"), [(2, 3, 0), ((1, 3), (2, 4), 0), (3, 6, 1)])
def test_a_pool_with_gaps_keeps_infinity(pool, size, stride, padding):
    case = Case(
        lambda x: pool(x, size, stride, padding, ceil_mode=True), f32(1, 2, Dim("h", min=4, max=19), 13)
    )
    file = check(case, "tflite")
    for number in (-math.inf, math.inf, math.nan):
        x = torch.full((1, 2, 7, 13), number)
        assert_matches(file(x), case.module(x))


def test_the_exponential_overflows_no_sooner_than_in_pytorch():
    x = torch.tensor([0, 88, 88.5, 88.72, 88.73, math.inf, -math.inf, math.nan])
    assert_matches(hlo_export.to_tflite(Case(torch.exp, x).export())(x), x.exp())


@pytest.mark.filterwarnings("ignore::hlo_export.SizeLimitWarning")
def test_a_limit_on_sizes_beyond_int32_refuses_no_small_input():
    def doubled(x):
        assert x.numel() < 2**31
        return x * 2

    check(Case(doubled, f32(Dim("h", min=1), Dim("w", min=1))), "tflite")


@pytest.mark.filterwarnings("ignore:LiteRT learns the sizes")
def test_a_repeated_index_into_an_empty_selection_is_not_read():
    def first_for_each(x):
        chosen = x[x[:, 0] > 0]
        return chosen[torch.zeros(len(chosen), dtype=torch.int64)]

    program = hlo_export.export_to_stablehlo(Function(first_for_each).eval(), (torch.ones(3, 2),))
    model = hlo_export.to_tflite(program, fixed_size=False)
    for x in (-torch.ones(3, 2), torch.tensor([[-1.0, 2], [3, 4], [5, 6]])):
        torch.testing.assert_close(model(x), first_for_each(x))
