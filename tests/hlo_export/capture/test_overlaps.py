"""Ops in place whose operand is another view of their target."""

import pytest
import torch
from torch.export import Dim

from hlo_export import CaptureError
from tests.harness import Case, check, f32

X = f32(Dim("n", min=2, max=40), Dim("m", min=2, max=40), 4)


def on_a_copy(write):
    def model(x):
        y = x.clone()
        write(y)
        return y

    return model


UNDEFINED = {
    "shift-up": lambda y: y[:, 1:].copy_(y[:, :-1]),
    "running-sum": lambda y: y[..., 1:].add_(y[..., :-1]),
    "less-the-first": lambda y: y.sub_(y[:, :1]),
    "out": lambda y: torch.add(y[:, :-1], 1, out=y[:, 1:]),
}
DEFINED = {
    "shift-down": lambda y: y[:, :-1].copy_(y[:, 1:]),
    "cloned": lambda y: y[:, 1:].copy_(y[:, :-1].clone()),
    "interleaved": lambda y: y[..., 2:].add_(y[..., :2]),
    "itself": lambda y: y[:, 1:].mul_(y[:, 1:]),
    "over-the-last": lambda y: y.div_(y[..., -1:]),
    "the-first-everywhere": lambda y: y.copy_(y[:, :1]),
    "a-reshape-that-copies": lambda y: y[:, 1:].copy_(y[:, :-1].transpose(0, 2).contiguous().transpose(0, 2)),
}


@pytest.mark.parametrize("write", UNDEFINED.values(), ids=list(UNDEFINED))
def test_reading_what_the_op_has_overwritten_is_refused(write):
    with pytest.raises(CaptureError, match=r"(?s)yet to read.*test_overlaps\.py.*clone\(\)"):
        Case(on_a_copy(write), X).export()


@pytest.mark.parametrize("write", DEFINED.values(), ids=list(DEFINED))
def test_other_views_give_eagers_result(write):
    check(Case(on_a_copy(write), X))
