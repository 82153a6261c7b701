"""Less usual ways to write a call: `out=`, arguments left out, and callbacks."""

import inspect

import pytest
import torch
from torch._decomp import decomposition_table

import hlo_export
from hlo_export import CaptureError, LoweringError
from lowering.aten import schemas
from lowering.aten.internals import OpOverload, decomposition_of
from lowering.aten.registry import RULES
from tests.harness import BATCH, SEQ, Case, assert_matches, check, f32

X = f32(BATCH, SEQ)
FACTORIES = {
    "arange": lambda n, out: torch.arange(n, out=out),
    "arange-with-a-step": lambda n, out: torch.arange(1, n, 2, out=out),
    "eye": lambda n, out: torch.eye(n, 3, out=out),
    "linspace": lambda n, out: torch.linspace(0, 8, n, out=out),
    "logspace": lambda n, out: torch.logspace(0, 2, 3, out=out),
    "full": lambda n, out: torch.full((2, n), 2.5, out=out),
    "zeros": lambda n, out: torch.zeros(n, 2, out=out),
    "ones": lambda n, out: torch.ones(n, out=out),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.int32], ids=str)
@pytest.mark.parametrize("name", FACTORIES)
def test_a_factory_fills_an_empty_out_in_its_dtype(name, dtype):
    def function(x):
        out = x.new_empty(0, dtype=dtype)
        FACTORIES[name](x.shape[1], out)
        return out

    check(Case(function, X), places=["untraced"])


def test_a_sum_is_taken_in_the_dtype_of_out():
    def function(x):
        total, running = x.new_empty(0, dtype=torch.int64), x.new_empty(0, dtype=torch.int64)
        torch.sum(x * 3, 1, out=total)
        torch.cumsum((x > 0).to(torch.int8) * 100, 1, out=running)
        return total, running

    check(Case(function, X), places=["untraced"])


def test_out_may_be_a_view_of_the_right_shape():
    def function(x):
        torch.arange(x.shape[1], out=x[0])
        return x * 2

    check(Case(function, X), places=["untraced"])


def test_a_view_that_out_would_resize_is_refused():
    with pytest.raises(LoweringError, match="resizes a view"):
        Case(lambda x: torch.arange(3, out=x[0, :0]), X).export()


def test_a_view_from_before_out_was_resized_is_refused():
    def function(x):
        flat = x.new_zeros(6)
        leading = flat[:2]
        torch.outer(x, x[:2], out=flat)
        return leading + 1

    with pytest.raises(hlo_export.ExportError, match="after out= has resized"):
        Case(function, f32(3)).export()


def test_out_in_an_exported_program():
    case = Case(lambda x: x + torch.arange(4, out=torch.tensor([]).to(x.device)), f32(4))
    program = hlo_export.export_to_stablehlo(torch.export.export(case.module, (torch.ones(4),)))
    assert program(torch.zeros(4)).tolist() == [0, 1, 2, 3]


def refilled(x):
    x[1:].resize_as_(x[1:]).fill_(2)
    x.T.resize_(x.T.shape)[0] += 1
    x[0].resize_(2, 2)[1] *= 3
    scratch = x.clone().resize_(0)
    torch.cat([x, x], out=scratch)
    return scratch.resize_(3, 2).clone(), x.new().resize_as_(x).copy_(x)


def test_a_resized_view_is_still_a_view():
    check(Case(refilled, X), places=["untraced", "max"])


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x[0].resize_(2, 4), "grows a view"),
        (lambda x: (x.T + 1).resize_(6), "not contiguous"),
        (lambda x: x[None, None].resize_(1, 2, 2, 2, memory_format=torch.channels_last), "another order"),
    ],
)
def test_a_resize_that_shows_how_memory_lies_is_refused(function, reason):
    with pytest.raises(hlo_export.ExportError, match=reason):
        Case(function, f32(3, 4)).export()


@pytest.mark.filterwarnings("ignore:torch.meshgrid")
def test_meshgrid_needs_no_indexing():
    check(Case(lambda x: torch.meshgrid(x[0], x[:, 0], x[0, :2]), X), places=["min", "untraced"])


def test_each_decomposition_takes_a_call_with_only_the_required_arguments():
    unfit = []
    for op in decomposition_table:
        if not isinstance(op, OpOverload) or op in RULES or schemas.has_out(op) or op.namespace != "aten":
            continue
        if op.name().endswith(".Dimname"):  # named tensors, which only older versions have
            continue
        required = [argument for argument in schemas.arguments_of(op) if not argument.has_default_value()]
        args = [None for argument in required if not argument.kwarg_only]
        kwargs = {argument.name: None for argument in required if argument.kwarg_only}
        try:
            inspect.signature(decomposition_of(op)).bind(*args, **kwargs)
        except TypeError:
            unfit.append(op)
    assert unfit == []


CALLBACKS = {
    "apply_": lambda table, other: table.apply_(lambda a: a * a),
    "map_": lambda table, other: table.map_(other, lambda a, b: max(a, b)),
    "map2_": lambda table, other: table.map2_(other, table, lambda a, b, c: a + b * c),
}


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_callback_runs_on_constants(name):
    other = torch.tensor([5.0, -1.0])

    def function(x):
        table = torch.arange(3.0)
        CALLBACKS[name](table[1:], other)
        return x[:, :3] * table

    check(Case(function, X), places=["untraced"])


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_callback_on_an_input_is_refused(name):
    with pytest.raises(CaptureError, match=rf"(?s)Tensor\.{name} .*test_spellings\.py"):
        Case(lambda x: CALLBACKS[name](x, torch.ones(2)), f32(2)).export()


def test_a_callback_on_a_buffer_leaves_the_model_alone():
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.ones(2))

        def forward(self, x):
            return x * self.count.apply_(lambda value: value + 1)

    with pytest.raises(CaptureError, match="apply_"):
        hlo_export.export_to_stablehlo(model := Counter(), (torch.ones(2),))
    assert_matches(model.count, torch.ones(2))


def test_handing_memory_to_another_library_is_refused():
    with pytest.raises(CaptureError, match="memory"):
        Case(lambda x: torch.from_dlpack(x) + 1, X).export()


def test_c_code_that_reads_a_tensors_memory_fails_and_does_not_crash():
    with pytest.raises(CaptureError, match="data pointer"):
        Case(lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)) + 1, f32(3)).export()


@pytest.mark.parametrize(
    "function", [lambda x, out: torch.add(x, 1, out=out), lambda x, out: x.unsqueeze_(0) * 2]
)
def test_an_input_cannot_change_its_shape(function):
    with pytest.raises(CaptureError, match="changes the shape"):
        Case(function, f32(3), torch.empty(0)).export()


def test_out_of_an_op_whose_fake_kernel_does_not_resize_it():
    check(Case(lambda x: tuple(torch.geqrf(x, out=(x.new_empty(0), x.new_empty(0)))), f32(3, 3)))


@pytest.mark.parametrize("wrap", [False, True])
def test_fill_diagonal(wrap):
    def function(x):
        tall, cube = x.T.clone(memory_format=torch.contiguous_format), x[0, :1].repeat(3, 3, 3)
        tall.fill_diagonal_(7, wrap).add_(1)
        x.fill_diagonal_(5)
        return tall, cube.fill_diagonal_(2)

    case = Case(function, X)
    check(case, places=["min", "untraced", {"batch": 2, "seq": 19}])
    program = hlo_export.export_to_stablehlo(torch.export.export(case.module, (torch.ones(2, 8),)))
    ours, theirs = torch.zeros(2, 8), torch.zeros(2, 8)
    assert_matches((program(ours), ours), (function(theirs), theirs))


@pytest.mark.parametrize("test", [torch.equal, torch.allclose, torch.ops.aten.equal.default])
def test_a_comparison_of_whole_tensors_is_a_branch(test):
    program = Case(lambda x: x + 1 if test(x, x.abs()) else x - 1, f32(SEQ)).export()
    assert program(torch.ones(5)).tolist() == [2] * 5
    assert program(torch.tensor([1.0, 1, 1, -1])).tolist() == [0, 0, 0, -2]


def test_tensors_of_different_shapes_are_not_equal():
    program = Case(lambda x, y: x + x.equal(y), f32(BATCH), f32(1)).export()
    assert program(torch.ones(1), torch.ones(1)).tolist() == [2]
    assert program(torch.ones(2), torch.ones(1)).tolist() == [1, 1]


def test_a_decomposition_may_compare_whole_tensors():
    check(Case(lambda x: (torch.cov(x), torch.corrcoef(x)), f32(3, 5)))
