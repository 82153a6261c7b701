"""Lengths that a model computes on scalar tensors, by way of floats, are sizes that round as eager's do."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.harness import Case, assert_matches, f32

STRIDE = torch.tensor(5)
LENGTHS = {
    "frames": lambda n: (torch.ceil((n - STRIDE) / STRIDE + 1).long() - 1) * STRIDE + STRIDE - n,
    "floor": lambda n: torch.floor(3 - torch.tensor(n) / 7).int() + 9,
    "truncated": lambda n: (torch.tensor(n) / 3).long(),
    # These three differ from the floor of an exact ratio, or cannot be shown to equal it.
    "too-large": lambda n: torch.ceil((n + torch.tensor(2**25)) / STRIDE).long() - 2**25 // 5,
    "two-ratios": lambda n: torch.ceil(torch.tensor(n) / 10 + torch.tensor(n) / 15).long(),
    "negative": lambda n: ((n - 2 * STRIDE) / STRIDE).long() + 3,
}


@pytest.mark.parametrize("name", LENGTHS)
def test_a_length_from_floats_is_eagers(name):
    def padded(x):
        return F.pad(x, (0, LENGTHS[name](len(x))))

    program = Case(padded, f32(Dim("n", min=1, max=40))).export()
    assert list(program.polymorphic.sizes.dims) == ["n"]
    for n in range(1, 41):
        assert_matches(program(torch.ones(n)), padded(torch.ones(n)))
