import io

import pytest
import torch
from torch import nn
from torch.export import Dim

from hlo_export import ShapeError, SizeLimitWarning, export_to_stablehlo
from tests.harness import OLD_TORCH


def reloaded(program):
    torch.export.save(program, buffer := io.BytesIO())
    return torch.export.load(io.BytesIO(buffer.getvalue()))


FORMS = {
    "live": lambda program: program,
    "loaded": reloaded,
    "functional": lambda program: program.run_decompositions(),
}
forms = pytest.mark.parametrize("form", FORMS.values(), ids=list(FORMS))


def pool_program():
    sides = {2: 2 * Dim("height", min=1, max=320), 3: 2 * Dim("width", min=1, max=320)}
    return torch.export.export(nn.MaxPool2d(2), (torch.zeros(1, 1, 320, 320),), dynamic_shapes=(sides,))


@forms
@pytest.mark.filterwarnings("error::hlo_export.SizeLimitWarning")
def test_stock_layers_need_no_guards(form):
    program = export_to_stablehlo(form(pool_program()))
    for x in (torch.randn(1, 1, 2, 2), torch.randn(1, 1, 640, 2)):
        assert torch.equal(program(x), nn.MaxPool2d(2)(x))
    with pytest.raises(ShapeError):
        program(torch.zeros(1, 1, 3, 2))


def test_a_stack_of_stock_layers_serves_just_the_sizes_that_eager_does():
    layers = nn.Conv1d(1, 2, 3, 2), nn.BatchNorm1d(2), nn.ReLU(inplace=True), nn.AvgPool1d(2), nn.Flatten()
    model = nn.Sequential(*layers).eval()
    axes = {0: Dim.DYNAMIC(max=4), 2: Dim.DYNAMIC}
    program = export_to_stablehlo(torch.export.export(model, (torch.ones(2, 1, 20),), dynamic_shapes=(axes,)))
    shortest = 9 if OLD_TORCH else 5  # where torch.export itself starts the range
    for x in (torch.randn(2, 1, shortest), torch.randn(3, 1, 13)):
        torch.testing.assert_close(program(x), model(x))
    with pytest.raises(ShapeError):
        program(torch.ones(2, 1, 4))


class Smooth(nn.Module):
    """The stride calculations before it have asked the same, so this test leaves no guard of its own."""

    def forward(self, x):
        return x if x.shape[2] != 1 else -x


class PoolAndSmooth(nn.Module):
    def forward(self, x):
        x = nn.functional.max_pool2d(x, 2).relu()
        return x + 1 if x.shape[2] != 1 else x


@forms
@pytest.mark.parametrize("trust_small_sizes", [False, True])
@pytest.mark.parametrize("model", [PoolAndSmooth(), nn.Sequential(nn.MaxPool2d(2), nn.ReLU(), Smooth())])
def test_a_guard_that_looks_like_one_on_layout_is_a_limit(model, trust_small_sizes, form):
    exported = torch.export.export(model, (torch.ones(1, 2, 8, 6),), dynamic_shapes=({2: Dim.AUTO},))
    with pytest.warns(SizeLimitWarning):
        program = export_to_stablehlo(form(exported), trust_small_sizes=trust_small_sizes)
    assert torch.equal(program(x := torch.randn(1, 2, 4, 6)), model(x))
    with pytest.raises(ShapeError):
        program(torch.ones(1, 2, 3, 6))


@forms
def test_the_examples_own_strides_are_no_limit(form):
    example, model = torch.empty_strided((8, 5), (12, 1)).fill_(1), nn.Softplus()
    exported = torch.export.export(model, (example,), dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},))
    torch.testing.assert_close(export_to_stablehlo(form(exported))(x := torch.randn(3, 12)), model(x))


def test_the_names_of_the_dims_survive():
    assert (
        str(export_to_stablehlo(pool_program()).signature.inputs[0])
        == "input: float32[1, 1, 2*height, 2*width]"
    )


@forms
def test_a_guard_that_limits_the_sizes_is_enforced(form):
    class Net(nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[0] % 3 == 1 else x - 1

    model = Net()
    program = export_to_stablehlo(
        form(torch.export.export(model, (torch.zeros(4),), dynamic_shapes=({0: Dim.AUTO},)))
    )
    assert torch.equal(program(torch.zeros(7)), torch.ones(7))
    with pytest.raises(ShapeError):
        program(torch.zeros(8))


@forms
def test_a_shape_recorded_for_one_branch_never_gives_wrong_results(form):
    model = nn.Sequential(nn.MaxPool2d(2, 2, 1, ceil_mode=True), nn.Flatten())
    exported = torch.export.export(model, (torch.zeros(1, 4, 12),), dynamic_shapes=({2: Dim.AUTO},))
    program, served = export_to_stablehlo(form(exported)), 0
    for x in (torch.randn(1, 4, width) for width in range(6, 12)):
        try:
            got = program(x)
        except ShapeError:
            continue
        served += 1
        assert torch.equal(got, model(x))
    assert served >= 3


@forms
def test_writes_through_views_and_to_buffers(form):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2, 2))

        def forward(self, x):
            self.total.view(-1)[1:] += x.sum()
            x[0].zero_()
            return self.total * 2

    eager = Net()
    program = export_to_stablehlo(
        form(torch.export.export(Net(), (torch.ones(3, 2),), dynamic_shapes=({0: Dim.AUTO},)))
    )
    for rows in (2, 5):
        ours, theirs = torch.ones(rows, 2), torch.ones(rows, 2)
        assert torch.equal(program(ours), eager(theirs))
        assert torch.equal(ours, theirs)
