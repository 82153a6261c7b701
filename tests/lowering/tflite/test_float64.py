"""float64 inside a float32 model. In most of these cases, plain float32 arithmetic would be far off."""

import math

import numpy as np
import pytest
import torch
from torch.export import Dim

import hlo_export
from tests.harness import BATCH, Case, check, f32, f64, i64

LONG = Dim("long", min=1, max=100_000)
SIDE, OTHER = Dim("side", min=1, max=80), Dim("other", min=1, max=60)
TABLE = {"atol": 1.5e-6}
ROUNDED = {"rtol": 3e-7, "atol": 1e-37}


def frequencies(count=4):
    return 10_000 ** -(torch.arange(count, dtype=torch.float64) / count) * 0.9


def positions(count):
    return torch.arange(count, dtype=torch.float64)


def grid(x):
    rows, columns = torch.meshgrid(positions(x.shape[0]), positions(x.shape[1]), indexing="ij")
    angles = [each.flatten().outer(frequencies()) for each in (rows, columns)]
    table = torch.cat([part for each in angles for part in (each.sin(), each.cos())], 1)
    return torch.cat([torch.zeros(1, 16, dtype=torch.float64), table]).float()


def rotated(x):
    turns = torch.polar(torch.ones(len(x), 2).double(), positions(len(x)).outer(frequencies(2)))
    return torch.view_as_real(torch.view_as_complex(x.double().unflatten(1, (2, 2))) * turns).float()


def by_size(x):
    table = positions(len(x)) / 7 if len(x) > 3 else -positions(len(x))
    return table.float() + (x * 2 if len(x) > 3 else x)


CHEAP = {
    "table": Case(lambda x: positions(len(x)).outer(frequencies()).sin().float(), f32(LONG), **TABLE),
    "grid": Case(grid, f32(SIDE, OTHER), **TABLE),
    "quotient": Case(
        lambda x: (positions(len(x))[:, None] / frequencies()).cos().float(), f32(SIDE), **TABLE
    ),
    "einsum": Case(
        lambda x: torch.einsum("m,d->md", positions(len(x)), frequencies()).cos().float(), f32(SIDE), **TABLE
    ),
    "float_positions": Case(
        lambda x: ((x.double().outer(frequencies()) * 3).repeat_interleave(2, 1).cos() * 0.7).float(),
        f32(SIDE, low=-1e6, high=1e6),
        **TABLE,
    ),
    "phase": Case(lambda x: (x.double() * 0.1 + 1e5 / 3).sin().float(), f32(SIDE, high=1e6), **TABLE),
    "scaled": Case(lambda x: (x * torch.from_numpy(np.array([0.1, 0.7]))).float(), f32(BATCH, 2), **ROUNDED),
    "softmax": Case(lambda x: x.double().softmax(1).float(), f32(BATCH, 5)),
    "constant_for_each_size": Case(
        lambda x: x + torch.tensor(np.ones(len(x).bit_length())).float().sum(), f32(BATCH)
    ),
    "compared": Case(lambda x: x.double() > 0.5, f32(BATCH, 5)),
}
EMULATED = {
    "cancels": Case(lambda x: (x.double() + 1e12 - 1e12).float(), f32(SIDE), atol=0),
    "variance": Case(lambda x: x.double().var(0).float(), f32(9, BATCH, low=1e6, high=1e6 + 4), **ROUNDED),
    "norm": Case(lambda x: x.double().square().sum(0).sqrt().float(), f32(SIDE, 2, high=1e30), **ROUNDED),
    "range": Case(
        lambda x: ((x.double() / 3).amax(0) - (x.double() / 3).amin(0)).float(), f32(SIDE, 3), **ROUNDED
    ),
    "bins": Case(lambda x: (x.float().div(10).double() * 10).floor().long(), i64(SIDE), atol=0),
    "threshold": Case(lambda x: x.float().div(10).double() > 0.1, i64(SIDE, high=3)),
    "remainder": Case(lambda x: (x.double() * 1e5 % 0.7).float(), f32(SIDE), atol=0),
    "result": Case(lambda x: torch.cat([x.double() / 3, x.double() * 1e-310]), f32(SIDE), atol=1e-323),
    "integer_positions": Case(
        lambda x: (x.double()[:, None] * frequencies()).sin().float(), i64(SIDE, high=2 * 10**9), **TABLE
    ),
    "fractions": Case(
        lambda x: (positions(len(x)) / len(x) * 1e4).outer(frequencies()).sin().float(), f32(SIDE), **TABLE
    ),
    "dynamic_frequencies": Case(
        lambda x: (positions(9) * 1e4).outer(frequencies(len(x))).sin().float(), f32(SIDE), **TABLE
    ),
    "rotated": Case(rotated, f32(SIDE, 4), **ROUNDED),
    "small_product": Case(lambda x: (x.double() @ (x.double().T / 3)).float(), f32(BATCH, 3), **ROUNDED),
    "branches": Case(by_size, f32(BATCH), **ROUNDED),
}


@pytest.mark.parametrize("name", CHEAP)
def test_tables_and_single_steps_take_float32_arithmetic(name):
    model = check(CHEAP[name], "tflite")
    assert "BITCAST" not in str(model.report())


@pytest.mark.sampled(one_in=5)
@pytest.mark.parametrize("name", EMULATED)
def test_the_rest_is_emulated(name):
    check(EMULATED[name], "tflite")


_SPECIAL = [0.0, -0.0, 1, -1, 3, -6, 1e-30, -1e-9, 2200, -2300, math.inf, -math.inf, math.nan]
FUNCTIONS = {name: getattr(torch, name) for name in "exp expm1 log log1p tanh sigmoid sin cos rsqrt".split()}
FUNCTIONS |= {name: getattr(torch, name) for name in "floor ceil round sign".split()}
FUNCTIONS |= {"power": lambda x: x ** x.flip(0).round(), "sum": lambda x: x[:208].view(-1, 2).sum(1)}
FUNCTIONS |= {"special_sums": lambda x: (x[-13:, None] * torch.tensor([1, 0, 1]) + x[-3:]).sum(1)}


@pytest.mark.sampled(one_in=8)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_emulated_functions_are_right_to_the_last_few_bits(name):
    generator = torch.Generator().manual_seed(0)
    spread = torch.randn(200, generator=generator) * 10 ** (4 * torch.rand(200, generator=generator) - 2)
    values = torch.cat([spread, torch.tensor(_SPECIAL)])
    case = Case(lambda x: FUNCTIONS[name](x.double() / 3), f32(len(values), make=lambda shape: values))
    case.tolerances = {"rtol": 1e-12 if name == "power" else 4e-15, "atol": 1e-300}
    check(case, "tflite")


def test_an_angle_that_float64_cannot_hold_fails_the_call():
    model = hlo_export.to_tflite(Case(lambda x: (x.double() * 0.1).sin().float(), f32(2)).export())
    assert model(torch.tensor([math.nan, 0.0]))[0].isnan()
    with pytest.raises(hlo_export.InputError):
        model(torch.tensor([1e15, 0.0]))


REFUSED = {
    "input": Case(lambda x: (x * 3).sin().float(), f64(BATCH)),
    "running_sum": Case(lambda x: (x.double() / 3).cumsum(0).float(), f32(BATCH)),
    "rounded_logarithm": Case(lambda x: (x.double() / 3).log2().floor().float(), f32(BATCH)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_has_no_form_is_refused(name):
    with pytest.raises(hlo_export.LoweringError, match="narrow_64bit"):
        hlo_export.to_tflite(REFUSED[name].export())
