"""XLA may rewrite arithmetic only where nothing magnifies the last bit."""

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import hlo_export
from tests.harness import TARGETS, Case, bare_xla, check, f32

N = Dim("n", min=1, max=2000)
WHOLE = f32(N, make=lambda shape: torch.arange(shape[0]) + 1.0)
HUNDREDTHS = f32(N, make=lambda shape: torch.arange(shape[0]) * 0.01)


def looped(x):
    return torch.while_loop(lambda i, y: i < 1, lambda i, y: (i + 1, y / 41), (torch.tensor(0), x))[1].floor()


CASES = {
    "truncation": Case(lambda x: torch.div(x, 41, rounding_mode="trunc"), WHOLE),
    "maximum": Case(lambda x: (x[:, None] / torch.stack([x, x / 2], 1).amax(1, True) * 255).byte(), WHOLE),
    "voxels": Case(lambda x: ((x / 0.05).floor(), (x / 0.05).ceil(), (x / 0.02).round()), HUNDREDTHS),
    "histogram": Case(lambda x: torch.histc(x, 41, 0, 41), WHOLE),
    "size": Case(lambda x: (x[:41] / len(x[:41])).long(), WHOLE),
    "added-constants": Case(lambda x: x + 12582912.0 - 12582912.0, HUNDREDTHS),
    "multiplied-constants": Case(lambda x: (x * 0.1 * 10).floor(), WHOLE),
    "product-and-sum": Case(lambda x: x * 0.1 - x / 10 == 0, WHOLE),
    "comparison": Case(lambda x: x / 41 >= 1, WHOLE),
    "through-a-pool": Case(lambda x: F.max_pool1d(x[None] / 41, 1, 2).int(), WHOLE),
    "out-of-a-loop": Case(looped, WHOLE),
    "huge-divisor": Case(lambda x: x * 1e35 / 3e38 > 0, WHOLE),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CASES)
def test_results_are_those_of_eager(name, target):
    case = CASES[name]
    case.tolerances = {"rtol": 0}
    check(case, target, [{"n": 41}, {"n": 2000}])


def test_saved_bytecode_is_exact_for_other_consumers_too():
    case, x = CASES["voxels"], torch.arange(2000.0) * 0.01
    static = bare_xla.refined(case.export().bytecode(), [x.numpy()])
    for got, wanted in zip(bare_xla.compiled(static)([x.numpy()]), case.module(x), strict=True):
        assert np.array_equal(got, wanted)


def test_an_ordinary_network_is_left_to_the_compiler():
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 8, activation="gelu"), nn.LeakyReLU())
    assert "hides" not in Case(lambda x: model.eval()(x / 255), f32(N, 2, 8)).export().text()


def test_only_the_models_own_products_have_a_choice_of_precision():
    def precisions(function, **options):
        program = Case(function, f32(3, Dim("n", min=4, max=9))).export()
        lines = bare_xla.text_of(program.bytecode(**options)).splitlines()
        return {
            line.partition("precision = [")[2].partition(",")[0] for line in lines if "dot_general" in line
        }

    assert precisions(lambda x: torch.fft.rfft(x).real) == {"HIGHEST"}
    assert precisions(lambda x: x @ x.T) <= {"", "DEFAULT"}
    assert precisions(lambda x: x @ x.T, precision="high") == {"HIGH"}
    with pytest.raises(hlo_export.ExportError, match="precision must be"):
        precisions(torch.sin, precision="best")


def test_to_jax_lowers_for_any_platform_unless_told_otherwise():
    program, x = Case(lambda x: x * len(x), f32(N)).export(), np.ones(3, np.float32)
    assert program.to_jax().call(x).tolist() == program.to_jax(platforms=["cpu"]).call(x).tolist() == [3] * 3
    assert "multiply" in jax.jit(program.to_jax().call).trace(x).lower(lowering_platforms=("tpu",)).as_text()


def test_a_position_that_is_exactly_whole_gives_one_index_and_one_weight():
    """Row 65 of 131 lies on row 4 of 9. Where only one of its two uses was fused, the row was off by one."""
    images = f32(3, 21, Dim("h", min=1, max=30), 5)
    case = Case(lambda x: F.interpolate(x, (131, 65), mode="bilinear"), images)
    check(case, places=[{"h": 9}])


MASKED = {
    "flags": lambda x, y: x * (y > 0),
    "floats": lambda x, y: (y > 0).float()[:, None] * x,
    "integers": lambda x, y: x * (y > 0).long(),
    "chosen": lambda x, y: x * torch.where(y > 0, 1.0, 0.0),
}


@pytest.mark.parametrize("name", MASKED)
def test_a_mask_does_not_hide_what_is_not_finite(name):
    x = torch.tensor([torch.inf, torch.nan, 2, -3])
    inputs = x, -x.nan_to_num(1)
    program, arrays = Case(MASKED[name], *inputs).export(), [each.numpy() for each in inputs]
    (bare,) = bare_xla.compiled(bare_xla.refined(program.bytecode(), arrays))(arrays)
    with jax.enable_x64(True):
        in_jax = program.to_jax().call(*arrays)
    for got in program(*inputs), hlo_export.to_tflite(program.bytecode())(*inputs), bare, in_jax:
        np.testing.assert_array_equal(got, MASKED[name](*inputs))
