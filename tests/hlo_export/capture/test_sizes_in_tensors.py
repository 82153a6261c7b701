"""Sizes that arrive in a tensor: counts to split by, lists of them, and arithmetic on scalar tensors."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import hlo_export
from shape_inference import evaluate
from tests.harness import Case, Function, assert_matches, check, f32

ROWS, PARTS = Dim("rows", min=1, max=4096), Dim("parts", min=1, max=512)
COUNTS = [[1], [4, 1, 7], [2] * 300, [9, 1, 1, 30]]


def exported(function, parts=PARTS):
    example = torch.randn(5, 4), torch.tensor([2, 3])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        shapes = (({0: ROWS}, {0: parts}),)
        return hlo_export.export_to_stablehlo(Function(function).eval(), example, dynamic_shapes=shapes)


def compare(function, artifact, all_counts=COUNTS):
    generator = torch.Generator().manual_seed(0)
    for counts in all_counts:
        inputs = torch.randn(sum(counts), 4, generator=generator), torch.tensor(counts)
        got, wanted = artifact(*inputs), function(*inputs)
        assert type(got) is type(wanted)
        assert_matches(got, wanted)


def attention(x, counts):
    splits = [torch.split(each[None], counts.tolist(), dim=1) for each in (x, x.sin(), x.cos())]
    results = [
        F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[1] > 1 and False)
        for q, k, v in zip(*splits, strict=True)
    ]
    return torch.cat(results, dim=1)


def spelt_out_attention(x, counts):
    results = []
    for part in x.split(counts.tolist()):
        scores = (part @ part.T).masked_fill(torch.ones(len(part), len(part)).tril() == 0, -torch.inf)
        results.append(scores.softmax(-1) @ part)
    return torch.cat(results)


ON_ALL_PARTS = {
    "a list of them": lambda x, counts: list(x.split(counts.tolist())),
    "attention": attention,
    "spelt-out-attention": spelt_out_attention,
    "pooling": lambda x, counts: torch.stack(
        [part.mean(0) + part.amax(0) for part in x.split(counts.tolist())], 1
    ),
    "centring": lambda x, counts: torch.cat([(p - p.mean(0)) / len(p) for p in x.split(counts.tolist())]),
    "returned": lambda x, counts: x.T.split(counts.tolist(), -1),
    "reshaped-and-returned": lambda x, counts: [p.reshape(-1, 2) for p in x.split(counts.tolist())],
}


@pytest.mark.parametrize("function", ON_ALL_PARTS.values(), ids=list(ON_ALL_PARTS))
def test_the_number_of_parts_needs_no_paths(function):
    program = exported(function)
    compare(function, hlo_export.to_tflite(program))
    compare(function, hlo_export.load(program.bytecode()), COUNTS[1:2])


@pytest.mark.parametrize("counts", [[2, 2], [6, -1]])
def test_counts_that_do_not_fit_fail_the_call(counts):
    with pytest.raises(hlo_export.ExportError, match="sizes of a split"):
        exported(ON_ALL_PARTS["returned"])(torch.ones(5, 4), torch.tensor(counts))


@pytest.mark.parametrize("function", [attention, spelt_out_attention])
def test_nan_in_one_part_never_reaches_another(function):
    x = torch.ones(5, 4)
    x[0, 0] = torch.nan
    with pytest.raises(hlo_export.ExportError, match="NaN or infinity"):
        hlo_export.to_tflite(exported(function))(x, torch.tensor([2, 3]))


def third_is_doubled(x, counts):
    results, seen = [], 0
    for part in x.split(counts.tolist()):
        seen = seen + 1
        results.append(part * 2 if seen == 3 else part)
    return torch.cat(results)


def by_the_lists_length(x, counts):
    results = []
    for part in x.split(counts.tolist()):
        results.append(-part if len(results) == 2 else part)
    return torch.cat(results)


def with_the_one_before(x, counts):
    results, before = [], x[:1]
    for part in x.split(counts.tolist()):
        results.append(part + before.sum(0))
        before = part
    return torch.cat(results)


def first_only(x, counts):
    for part in x.split(counts.tolist()):
        return part.sum(0)


def first_replaced(x, counts):
    results = [part.sum(0) for part in x.split(counts.tolist())]
    results[0] = x[0]
    return torch.stack(results)


def written_later(x, counts):
    x = x + 1
    parts = [part.view(-1) for part in x.split(counts.tolist())]
    x.mul_(2)
    return torch.cat(parts)


ROUNDS_DIFFER = {
    "counter": third_is_doubled,
    "length": by_the_lists_length,
    "carried": with_the_one_before,
    "left-early": first_only,
    "replaced": first_replaced,
    "written-later": written_later,
    "enumerate": lambda x, counts: torch.cat([p * i for i, p in enumerate(x.split(counts.tolist()))]),
    "test": lambda x, counts: torch.cat([p if len(p) > 1 else -p for p in x.split(counts.tolist())]),
    "scan": lambda x, counts: torch.cat([p.flip(0) for p in x.split(counts.tolist())]),
}


@pytest.mark.parametrize("function", ROUNDS_DIFFER.values(), ids=list(ROUNDS_DIFFER))
def test_any_other_loop_has_a_path_for_each_number(function):
    program = exported(function, Dim("parts", min=2, max=3))
    compare(function, hlo_export.to_tflite(program, fixed_size=None), [[4, 1, 2], [1, 3]])


@pytest.mark.parametrize("name", ["counter", "length", "enumerate", "test", "scan"])
def test_many_parts_that_cannot_be_packed_are_a_loop(name):
    function = ROUNDS_DIFFER[name]
    compare(function, hlo_export.to_tflite(exported(function), fixed_size=None))


def labels(x, counts):
    found = []
    for label, count in enumerate(counts.tolist()):
        found += [label] * count
    return x + torch.tensor(found)[:, None]


def by_pictures(x, grid):
    places = [torch.arange(h).repeat_interleave(w) + torch.arange(w).repeat(h) for h, w in grid.tolist()]
    return x + torch.cat(places)[:, None]


REPEATED = {
    "numbers": labels,
    "tensors": lambda x, counts: (
        torch.stack([x[0], -x[0]] * counts[0].item()).sum(0) + torch.cat([x] * len(x)).sum(0)
    ),
    "tuple": lambda x, counts: torch.cat((x[:1],) * len(x)) + x,
    "split": lambda x, counts: torch.stack([p.sum(0) for p in x.repeat(2, 1).split([2] * len(x))]),
}


@pytest.mark.parametrize("function", REPEATED.values(), ids=list(REPEATED))
def test_a_list_repeated_by_a_size_or_a_value(function):
    compare(function, hlo_export.to_tflite(exported(function, None)), [[1, 1], [300, 2], [5, 0]])


def test_a_grid_for_each_picture():
    example = torch.randn(10, 2), torch.tensor([[2, 3], [2, 2]])
    shapes = (({0: Dim("patches", min=4, max=4096)}, {0: Dim("pictures", min=1, max=4)}),)
    model = Function(by_pictures).eval()
    edge = hlo_export.to_tflite(hlo_export.export_to_stablehlo(model, example, dynamic_shapes=shapes))
    for grid in map(torch.tensor, ([[40, 50]], [[1, 2], [3, 1], [4, 4], [2, 9]])):
        x = torch.randn(int(grid.prod(1).sum()), 2)
        assert_matches(edge(x, grid), by_pictures(x, grid))


def test_counts_are_bounded_by_the_axis_that_they_split():
    def second(x, counts):
        return x.split(counts.tolist())[1] * 2

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        compare(second, hlo_export.to_tflite(exported(second, None)), [[1, 1], [300, 2]])


@pytest.mark.parametrize("chunks", [1, 3])
def test_a_range_whose_step_is_a_size(chunks):
    def by_chunks(x):
        step = -(-len(x) // chunks)
        return torch.stack([x[start : start + step].sum() for start in range(0, len(x), step)])

    check(Case(by_chunks, f32(Dim("n", min=5, max=48000))), "tflite", [{"n": n} for n in (5, 7, 1000)])


def padded_to_frames(x):
    stride = torch.tensor(7)
    extra = torch.ceil((len(x) - torch.tensor(3)) / stride + 1).long() * stride - len(x)
    return F.pad(x, (0, extra)) if extra < 12 else x


SCALARS = {
    "ceil": padded_to_frames,
    "scaled": lambda x: x[: (torch.tensor(len(x)) * 0.7).floor().long()],
    "divided": lambda x: x[
        : torch.div(torch.tensor(x.shape), 3, rounding_mode="floor")[0] + torch.tensor(len(x)) % 2
    ],
    "root": lambda x: x.new_ones(int(torch.tensor(float(len(x))).sqrt())),
    "shape": lambda x: torch._reshape_from_tensor(x[None], torch._shape_as_tensor(x[None]).flip(0)),
    "legacy": lambda x: x.new_ones(int(torch.LongTensor([len(x), 2]).prod())),
}


@pytest.mark.parametrize("function", SCALARS.values(), ids=list(SCALARS))
def test_arithmetic_on_scalar_tensors_stays_a_size(function):
    places = [{"n": n} for n in (3, 10, 30, 49, 100, 2000)]
    edge = check(Case(function, f32(Dim("n", min=3, max=2000))), "tflite", places)
    assert not edge.signature.coverage.tests_values


@pytest.mark.parametrize("stride", [2, 5, 7, 41])
def test_a_size_over_a_tensor_rounds_as_in_float32(stride):
    """PyTorch multiplies by the reciprocal, and 41 * (1 / 41) is below 1 in float32."""

    def padded(x):
        step = torch.tensor(stride)
        return F.pad(x, (0, (len(x) / step).floor().long() * step))

    edge = check(Case(padded, f32(Dim("n", min=1, max=300))), "tflite", [{"n": n} for n in (1, 41, 82, 300)])
    (size,) = edge.signature.outputs[0].shape
    assert [evaluate(size, {"n": n}) for n in range(1, 301)] == [
        len(padded(torch.ones(n))) for n in range(1, 301)
    ]


def interleaved(x):
    items = [None] * (2 * len(x))
    items[::2], items[1::2] = x.chunk(len(x)), [x[:1]] * len(x)
    return torch.cat(items)


@pytest.mark.parametrize("function", [interleaved, lambda x: sum([row * 2 for row in (x[0],) * len(x)])])
def test_a_use_that_needs_the_real_sequence_gets_it(function):
    check(Case(function, f32(Dim("n", min=1, max=10), 2)))
