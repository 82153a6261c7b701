"""A concatenation reads a tensor in place of its slices, if they make up all of it in order."""

import pytest
import torch
from torch.export import Dim

from tests.harness import Case, check, f32

N = Dim("n", min=2, max=9)
# The parts to join along the last axis, and how many slices remain.
CASES = {
    "all": (lambda x, y: [*x.chunk(3, -1), y], 0),
    "one-is-read-again": (lambda x, y: [*x.chunk(2, -1), x.chunk(2, -1)[1].tanh()], 1),
    "two-tensors": (lambda x, y: [y[:, :1], y[:, 1:], x[:, :4], x[:, 4:]], 0),
    "nothing-else": (lambda x, y: x.split([1, 5], -1), 0),
    "reordered": (lambda x, y: x.chunk(2, -1)[::-1], 2),
    "overlapping": (lambda x, y: [x[:, :3], x[:, 2:5]], 2),
    "incomplete": (lambda x, y: [x[:, :2], x[:, 2:5], y], 2),
    "of-another": (lambda x, y: [x[:, :3], y[:, 3:]], 2),
    "strided": (lambda x, y: [x[:, ::2], x[:, 3:]], 2),
    "of-other-rows": (lambda x, y: [x[:1, :3], x[1:2, 3:]], 4),
}


@pytest.mark.parametrize(("parts", "slices"), CASES.values(), ids=list(CASES))
def test_joined_slices_match_eager(parts, slices):
    def joined(x, y):
        return torch.cat(parts(x, y), -1)

    check(Case(joined, f32(N, 6), f32(N, 6)), "tflite")
    file = check(Case(joined, f32(4, 6), f32(4, 6)), "tflite")
    assert file.report().ops.get("STRIDED_SLICE", 0) == slices
