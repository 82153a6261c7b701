"""Exporting what is no module: methods, functions and other callables."""

import functools

import pytest
import torch
from torch import nn
from torch.export import Dim

from hlo_export import CaptureError, export_to_stablehlo

ROWS = ({0: Dim("rows", min=1, max=8)},)
LAYER = nn.Linear(4, 2).eval()


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 2)
        self.register_buffer("level", torch.zeros(2))

    def step(self, x):
        self.level.add_(self.mix(x).sum(0))
        return self.level * 2


def with_a_global(x):
    return LAYER(x).relu()


def test_a_method_keeps_the_names_and_the_state_of_its_module():
    model = Stream().eval()
    program = export_to_stablehlo(model.step, (torch.randn(3, 4),), dynamic_shapes=ROWS, verify=True)
    assert program.polymorphic.weights.keys() == {"mix.weight", "mix.bias"}
    for x in (torch.randn(1, 4), torch.randn(8, 4)):
        torch.testing.assert_close(program(x=x), model.step(x))
    torch.testing.assert_close(program.state, {"level": model.level})


@pytest.mark.parametrize(
    "function",
    [with_a_global, lambda x: LAYER(x) + 1, functools.partial(torch.add, other=2), torch.tanh],
    ids=["global", "lambda", "partial", "builtin"],
)
def test_a_function(function):
    shapes = (ROWS,) if not hasattr(function, "__code__") else ROWS
    program = export_to_stablehlo(function, (torch.randn(3, 4),), dynamic_shapes=shapes)
    x = torch.randn(7, 4)
    torch.testing.assert_close(program(x), function(x))


def test_a_function_warns_of_a_module_in_training_mode():
    norm = nn.BatchNorm1d(4)
    with pytest.warns(UserWarning, match="norm .BatchNorm1d. is in training mode"):
        export_to_stablehlo(lambda x: norm(x) + 1, (torch.randn(3, 4),))


def test_a_class_is_no_model():
    with pytest.raises(CaptureError, match="not type"):
        export_to_stablehlo(Stream, (torch.randn(3, 4),))


def test_inputs_that_do_not_fit_name_the_method():
    with pytest.raises(CaptureError, match=r"do not fit step\(x\)"):
        export_to_stablehlo(Stream().step, ())
