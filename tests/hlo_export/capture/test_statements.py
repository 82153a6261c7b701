"""Paths are joined where they meet again inside a function, so that independent tests do not multiply."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import hlo_export
from tests.harness import TARGETS, Case, check, check_every_size, f32

LONG = Dim("n", min=1, max=1100)
PLACES = [{"n": n} for n in (1, 2, 3, 6, 21, 85, 682, 1023, 1100)]
BINS = 10


def bins_of(x):
    return (x[:, 0].sigmoid() * BINS).floor()


def in_a_row(x):
    n = len(x)
    if n & 1:
        x = x.sin()
    if n & 2:
        x = x + 1
    x = x * 2 if n & 4 else x.cos()
    if n & 8:
        x = F.pad(x, (0, 0, 0, 1))
    elif n & 512:
        x = x.flip(1)
    if n & 16:
        x = x.tanh()
    if n & 32:
        x = x - 3
    with torch.no_grad():
        if n & 64:
            x = x / 3
    if n & 128 and not n & 1:
        x = -x
    if n & 256:
        x = x.abs()
    return x


def halved(x):
    if len(x) % 2 == 0:
        return x[::2] + x[1::2]
    return x[::2]


def in_calls(x):
    for _ in range(10):
        x = halved(x).tanh()
    return x


def by_a_flag(x):
    for k in range(9):
        is_set = bool(len(x) >> k & 1)
        y = x.sin()
        x = y + x if is_set else y
    return x


def in_a_comprehension(x):
    return torch.stack([x.sum(0) * k if len(x) >> k & 1 else x.amax(0) for k in range(10)])


def weights_of_bins(x):
    weights, used = torch.zeros_like(x[:, 0]), 0
    for k in range(BINS):
        inside = bins_of(x) == k
        if (count := inside.sum().item()) > 0:
            weights[inside] = 1 / count
            used += 1
    return weights / used


def sum_of_bins(x):
    total = 0
    for k in range(BINS):
        inside = bins_of(x) == k
        if not inside.any():
            continue
        total = total + x[inside].mean(0)
    return x[0] + total


def float_of_bins(x):
    error = 0.0
    for k in range(BINS):
        if (inside := bins_of(x) == k).any():
            error += x[inside].max().item()
    return x[0] + error


def list_of_bins(x):
    means, members = [], []
    for k in range(BINS):
        rows = x[bins_of(x) == k]
        if len(rows):
            means.append(rows.mean(0))
            members.append(rows * k)
    return torch.stack(means), sum(means) / len(means), torch.cat(members)


def may_raise(x):
    for k in range(BINS):
        if x[0, k % 3] > k / 9 - 0.5:
            if x.max() > 100:
                raise ValueError("too large")
            x = x - 0.125
    return x


JOINED = [
    in_a_row,
    in_calls,
    by_a_flag,
    in_a_comprehension,
    weights_of_bins,
    sum_of_bins,
    float_of_bins,
    list_of_bins,
    may_raise,
]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.sampled(one_in=6)
@pytest.mark.parametrize("function", JOINED, ids=lambda function: function.__name__)
def test_independent_tests_add_up(function, target):
    with warnings.catch_warnings(action="error", category=hlo_export.SizeLimitWarning):
        check(
            Case(function, f32(LONG, 3), atol=1e-3, rtol=1e-4),
            target,
            PLACES[5:6] if target == "polymorphic" else PLACES,
        )


def test_a_path_that_raises_fails_the_call():
    program = Case(may_raise, f32(LONG, 3)).export()
    with pytest.raises(hlo_export.InputError, match="too large"):
        program(torch.full((2, 3), 200.0))


def maybe_a_view(x):
    for k in range(4):
        y = x if len(x) >> k & 1 else x * 2
        y += 1
    return x * 1


def written_through_a_reshape(x):
    y = x.t().reshape(-1)
    for k in range(4):
        if len(x) >> k & 1:
            y[0] = k
    return x * 1, y


def caught_outside(x):
    for k in range(4):
        try:
            if len(x) >> k & 1:
                x = x + 1
                raise KeyError(k)
            x = x * 2
        except KeyError as error:
            x = x - error.args[0]
    return x


def caught_inside(x):
    for k in range(4):
        if len(x) >> k & 1:
            try:
                x = x + x[5]
            except IndexError:
                if k == 2:
                    break
                x = -x
    return x


def read_by_a_closure(x):
    scale, name = 1, "sin"

    def scaled():
        return getattr(x, name)() * scale

    for k in range(4):
        if len(x) >> k & 1:
            scale, name = scale + 1, ("cos" if k == 1 else name)
        x = scaled()
    return x


def maybe_unbound(x):
    for k in range(4):
        if len(x) >> k & 1:
            last = x = x + k
    return last


def item_written_later(x):
    kept, y = [x * 3], x * 2
    for k in range(4):
        if len(x) >> k & 1:
            kept.append(y)
    y.neg_()
    return torch.stack(kept)


def keys_in_order(x):
    table = {}
    for k in range(4):
        if len(x) >> k & 1:
            table[k], table[-k - 1] = x + k, x * k
        else:
            table[-k - 1], table[k] = x - k, x / (k + 1)
    return torch.stack(list(table.values()))


def takes_from_an_iterator(x):
    numbers = iter(range(1, 9))
    for k in range(4):
        if len(x) >> k & 1:
            x = x * next(numbers)
    return x


HARD = [
    maybe_a_view,
    written_through_a_reshape,
    caught_outside,
    caught_inside,
    read_by_a_closure,
    maybe_unbound,
    item_written_later,
    keys_in_order,
    takes_from_an_iterator,
]


@pytest.mark.parametrize("function", HARD, ids=lambda function: function.__name__)
def test_paths_that_the_rest_could_tell_apart_are_right(function):
    check_every_size(Case(function, f32(Dim("n", min=1, max=15), 2)), "tflite")
