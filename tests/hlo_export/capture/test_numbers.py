"""Python's own arithmetic on sizes stays dynamic, and rounds as Python does."""

import gc
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from hlo_export import export_to_stablehlo
from tests.harness import Case, check, check_every_size, f32

N = Dim("n", min=1, max=100)
NUMBERS = {
    "len": len,
    "int-of-a-product": lambda x: int(len(x) * 0.7),
    "round-to-even": lambda x: round(len(x) / 2),
    "ceil": lambda x: math.ceil(len(x) * 0.1 * 3),
    "floor-of-a-root": lambda x: math.floor(math.sqrt(len(x))),
    "log": lambda x: int(math.log2(len(x))),
    "float": lambda x: float(len(x)) ** -0.5,
    "numpy": lambda x: np.sqrt(len(x)),
    "extremes": lambda x: max(min(len(x), 50), 3),
    "scaled-extreme": lambda x: int(4 * max(len(x) / 16, 0.5)),
    "bits": lambda x: (len(x) >> 1) + (len(x) & 3) + (1 << (len(x) - 1).bit_length()),
    "divmod": lambda x: sum(divmod(len(x), 7)),
    "product": lambda x: math.prod(x.shape),
    "key": lambda x: {3: 10, 90: 20}.get(len(x), 0),
    "tensor": lambda x: int((x > 0).sum()),
}


@pytest.mark.parametrize("number", NUMBERS.values(), ids=list(NUMBERS))
def test_a_number_has_pythons_value(number):
    check_every_size(Case(lambda x: x * 0 + number(x), f32(N)), "tflite")


@pytest.mark.parametrize("target", ["polymorphic", "padded", "tflite"])
def test_a_scale_factor_from_a_size(target):
    case = Case(lambda x: F.interpolate(x, scale_factor=7 / x.shape[2]), f32(1, 1, Dim("n", min=2, max=60)))
    check(case, target, places=[{"n": n} for n in (2, 7, 25, 55, 60)])


@pytest.mark.parametrize("seed", range(4))
def test_products_round_as_python_does_without_a_bound(seed):
    chance = random.Random(seed)
    factor, rounding = round(chance.uniform(0.05, 3), 2), chance.choice([int, round, math.ceil])

    class Net(torch.nn.Module):
        def forward(self, n):
            return torch.full((), 0) + (math.floor if rounding is int else rounding)(n * factor)

    program = export_to_stablehlo(Net(), (5,), dynamic_shapes=(Dim("n", min=1),))
    for n in [100 * chance.randint(1, 10**5) for _ in range(6)] + [50, 100]:
        assert program(n) == rounding(n * factor)


def test_a_frozen_heap_changes_nothing():
    case = Case(lambda x: x * len(x), f32(Dim("n", min=1, max=3000)))
    gc.freeze()
    try:
        check(case, "tflite")
        assert gc.get_freeze_count() > 0
    finally:
        gc.unfreeze()
