"""With no option set, `CompiledModel` gives the right result for a size that depends on values, or fails."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ai_edge_litert.compiled_model import CompiledModel
from torch import nn
from torch.export import Dim

from hlo_export import TFLiteModel, export_to_stablehlo, to_tflite
from hlo_export.tflite import LateShapeWarning
from tests.harness import Case, assert_matches, bare_litert, f32

pytestmark = pytest.mark.filterwarnings("error::hlo_export.tflite.LateShapeWarning")

LENGTH = Dim("n", min=1, max=5000)
# Few are chosen and then many, so that each call outgrows the sizes of the one before.
INPUTS = [-torch.ones(3), torch.linspace(-1, 1, 4), torch.linspace(-1, 9, 5000), torch.linspace(-3, 2, 7)]


@pytest.fixture
def compiled(tmp_path):
    """Convert, and give a function of tensors that runs on `CompiledModel`."""

    def load(programs, signature="serving_default"):
        to_tflite(programs).save(path := tmp_path / "model.tflite")
        run = bare_litert.compiled(path, signature)
        return lambda *tensors: list(map(torch.as_tensor, run([x.numpy() for x in tensors])))

    return load


def positive(x):
    return (x * 2)[x > 0].sin()


def padded(values, length):
    return [F.pad(values, (0, length - len(values))), torch.tensor([len(values)]).int()]


@pytest.mark.parametrize("length", [LENGTH, Dim("n", min=1)], ids=["max", "no max"])
def test_a_selection_is_padded_at_each_size(compiled, length):
    run = compiled(Case(positive, f32(length)).export())
    for x in INPUTS:
        assert_matches(run(x), padded(positive(x), len(x)))


def test_an_output_that_only_follows_the_input_is_sized_too(compiled):
    def centred(x):
        return x - x[x > 0].sum() / len(x)

    run = compiled(Case(centred, f32(LENGTH)).export())
    for x in INPUTS:
        assert_matches(run(x), [centred(x)], atol=1e-3)


def test_a_selection_inside_a_branch(compiled):
    def branching(x):
        return x * x[x > 0].sum() if len(x) > 3 else -x.flip(0)

    run = compiled(Case(branching, f32(LENGTH)).export())
    for x in INPUTS:
        assert_matches(run(x), [branching(x)])


def test_static_outputs_need_no_padding(compiled):
    def first_two(x):
        return torch.cat([x[x > 0], torch.ones(2)]).flip(0)[-2:].reshape(2), x[x > 0].sum()

    program = Case(first_two, f32(LENGTH)).export()
    assert to_tflite(program).report().late_shape
    run = compiled(program)
    for x in INPUTS:
        assert_matches(run(x), first_two(x))


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        self.total += x[x > 0].sum()
        return positive(x)


def test_a_later_signature_with_state(compiled):
    programs = {"plain": Case(torch.sin, f32(3)).export(), "tally": Case(Tally(), f32(LENGTH)).export()}
    run, eager, total = compiled(programs, "tally"), Tally(), torch.zeros(2)
    for x in INPUTS:
        values, total, count = run(x, total)
        assert_matches([values, count, total], [*padded(eager(x), len(x)), eager.total])


def counted(x):
    return torch.arange(x.abs().sum().long().item()).float().sin()


def pairs(x):
    return x[x > 8][:, None] * x[x > 8]


@pytest.mark.parametrize(
    ("function", "length"),
    [(counted, LENGTH), (pairs, Dim("n", min=1, max=10**6))],
    ids=["no bound", "a bound out of reach"],
)
def test_compiled_model_refuses_what_cannot_be_padded(function, length, tmp_path):
    programs = {"plain": Case(torch.sin, f32(3)).export(), "late": Case(function, f32(length)).export()}
    with pytest.warns(LateShapeWarning, match=r"test_late_shapes\.py.*CompiledModel refuses"):
        to_tflite(programs).save(path := tmp_path / "model.tflite")
    run = bare_litert.compiled(path, "late")
    for x in INPUTS:
        assert_matches(TFLiteModel.load(path)["late"](x), function(x))
        with pytest.raises(RuntimeError):
            run([x.numpy()])
    model = CompiledModel.from_file(str(path))
    with pytest.raises(RuntimeError):  # by position, and before any resize
        model.run_by_index(1, model.create_input_buffers(1), model.create_output_buffers(1))
    assert bare_litert.compiled(path, "plain")([np.zeros(3, np.float32)])[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize("function", [positive, counted])
@pytest.mark.parametrize("mode", ["dynamic_int8", "int8"])
def test_a_quantised_file(function, mode):
    layer = nn.Linear(40, 40)
    model = nn.Sequential(layer, nn.Flatten(0), Case(function).module)
    case = Case(model, f32(Dim("rows", min=1, max=9), 40))
    samples = [case.inputs_at("max")] if mode == "int8" else None
    with warnings.catch_warnings(action="ignore"):  # rounding changes the counts
        file = to_tflite(case.export(), quantize=mode, samples=samples)
    assert bool(file.report().late_shape) == (function is counted)
    (x,) = case.inputs_at("max")
    assert abs(len(file(x)) - len(model(x))) <= 5


def test_a_range_from_a_value_has_a_known_length():
    class Positions(nn.Module):
        def forward(self, x, start):
            first, second = start
            return x + torch.arange(first, first + len(x)), torch.arange(int(second), second + 2)

    start = torch.tensor([-3, 4])
    program = export_to_stablehlo(Positions().eval(), (INPUTS[0], start), dynamic_shapes=({0: LENGTH}, None))
    for x in INPUTS:
        torch.testing.assert_close(to_tflite(program)(x, start + len(x)), Positions()(x, start + len(x)))
