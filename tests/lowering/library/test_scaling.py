"""A size that is scaled by a ratio of sizes rounds as Python's floats do, also at exact halves."""

import itertools
import math
import random
from fractions import Fraction

import pytest
import torch
from torch.export import Dim

from tests.harness import Case, check, f32

A, B = Dim("a", min=1, max=4096), Dim("b", min=1, max=4096)
FORMULAS = {
    "times": lambda a, b: a * (284 / b),
    "times-zero": lambda a, b: a * ((b - 1) / 49),
    "over": lambda a, b: a / (b / 284),
    "over-a-constant-top": lambda a, b: a / (213 / b),
    "over-two-sizes": lambda a, b: (a + 3) / (b / a),
}
ROUNDINGS = round, int, math.ceil


def telling_sizes(formula, count):
    """Sizes at which the exact result is a multiple of a half: some where the float is too, and some not."""
    draw = random.Random(0)
    grid = itertools.product(*(draw.sample(range(1, 4097), 60) + list(range(1, 120)) for _ in "ab"))
    exact, drifting = [], []
    for sizes in grid:
        value = formula(*map(Fraction, sizes))
        if value.denominator <= 2:
            (exact if formula(*sizes) == value else drifting).append(sizes)
    return [(50, 1), (1, 4096), (4096, 1), *draw.sample(exact, count), *draw.sample(drifting, count)]


@pytest.mark.filterwarnings("ignore::hlo_export.tflite.LateShapeWarning")
@pytest.mark.parametrize(("target", "count"), [("polymorphic", 3), ("tflite", 12)])
@pytest.mark.parametrize("formula", FORMULAS.values(), ids=list(FORMULAS))
def test_it_rounds_as_in_python(formula, target, count):
    def sizes(x, y):
        return [torch.full((1,), rounding(formula(len(x), len(y)))) for rounding in ROUNDINGS]

    check(Case(sizes, f32(A), f32(B)), target, [{"a": a, "b": b} for a, b in telling_sizes(formula, count)])


@pytest.mark.filterwarnings("error::hlo_export.tflite.LateShapeWarning", "error::hlo_export.SizeLimitWarning")
@pytest.mark.parametrize("target", ["polymorphic", "tflite"])
@pytest.mark.parametrize("weight", [0.0, 1.0])
def test_a_side_over_the_smaller_or_larger_ratio_is_known_before_the_call(weight, target):
    def sides(x, y):
        ratios = len(x) / 28, len(y) / 21
        ratio = max(ratios) * weight + min(ratios) * (1 - weight)
        return [torch.ones(round(len(each) * 1.0 / ratio)) for each in (x, y)]

    case = Case(sides, *(f32(Dim(name, min=64, max=4096)) for name in "ab"))
    places = [(64, 64), (64, 4096), (4096, 64), (400, 300), (120, 255), (297, 198)]
    check(case, target, [{"a": a, "b": b} for a, b in places])


def test_a_path_that_a_rounded_size_keeps_from_the_example_is_not_compared_with_it():
    def enlarged(x, y):
        length = round(len(x) * max(300 / len(x), 200 / len(y)))
        whole = x if length == len(x) else x.new_ones(length)
        start = round((len(whole) - 256) / 2)
        return whole[start : start + 256]

    case = Case(enlarged, *(f32(Dim(name, min=64, max=4096)) for name in "ab"))
    check(case, places=[{"a": 64, "b": 64}, {"a": 300, "b": 500}, {"a": 900, "b": 70}])
