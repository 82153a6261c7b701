"""What a model keeps from one call to the next."""

import collections
import copy
import dataclasses
import functools
import itertools
import math
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

from hlo_export import CaptureError, SizeLimitWarning
from tests.harness import BATCH, TARGETS, Case, assert_matches, check, f32, runnable


def module(step, /, **attributes):
    model = type("Net", (nn.Module,), {"forward": step})()
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


def assert_a_run_matches(case, target, places):
    run, eager = runnable(case, target), copy.deepcopy(case.module)
    for number, place in enumerate(places):
        inputs = [x * (1 + number % 3) for x in case.inputs_at(place)]
        assert_matches(run(*inputs), eager(*inputs).detach())


BATCHES = [{"batch": batch} for batch in (2, 1, 6, 6, 2, 5, 3, 3, 4)]

# Tensors


def in_an_attribute(self, x):
    self.h = self.h / 2 + x.sum(0)
    return x * self.h


def in_a_list(self, x):
    y = x + self.past[0]
    self.past = [self.past[1], x.mean(0)]
    return y


def in_data(self, x):
    self.h.data = self.h.data + x.amax(0)
    return x - self.h


def written_first(self, x):
    self.h = x.sum(0)
    return x * self.h


def keyed_on_the_size(self, x):
    if self.key != len(x):
        self.key, self.grid = len(x), torch.arange(len(x))[:, None]
    return x + self.grid


def from_none(self, x):
    self.h = x.mean(0) if self.h is None else self.h / 2 + x.mean(0)
    return x * self.h


def counted(self, x):
    self.calls += 1
    return x * self.calls


MODELS = {
    "attribute": (module(in_an_attribute, h=torch.ones(2)), 1),
    "list": (module(in_a_list, past=[torch.ones(2), torch.zeros(2)]), 2),
    "data": (module(in_data, h=nn.Parameter(torch.ones(2))), 1),
    "written-first": (module(written_first, h=torch.ones(2)), 0),
    "cache": (module(keyed_on_the_size, key=2, grid=torch.arange(2)[:, None]), 0),
    "from-none": (module(from_none, h=None), 2),
    "counter": (module(counted, calls=0), 1),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("model", "count"), MODELS.values(), ids=list(MODELS))
def test_a_run_of_calls_matches_eager(model, count, target):
    case = Case(model, f32(BATCH, 2))
    assert_a_run_matches(case, target, BATCHES[:5])
    program = case.export(verify=True)
    assert len(program.state) == count and program.verification.ok


def test_tensors_that_are_put_back_as_they_were_are_no_state():
    def anchors(self, x):
        self.cells = [cell.to(dtype=x.dtype, device=x.device) for cell in self.cells]
        return x + self.cells[0]

    assert not check(Case(module(anchors, cells=[torch.ones(3)]), f32(3))).signature.state


# Python's values, and places that are hard to see


class Slots:
    __slots__ = ("total",)

    def __init__(self):
        self.total = torch.zeros(2)


def in_slots(self, x):
    self.memory.total = self.memory.total + x.sum(0)
    return x + self.memory.total


def accumulate(totals, x):
    totals[0] = totals[0] + x.sum(0)
    return x + totals[0]


def latched(self, x):
    if len(x) > 4:
        self.scale = 2
    return x * self.scale


def lowered_by_a_small_input(self, x):
    self.count = min(self.count, len(x))
    return x.topk(self.count, dim=0).values.sum(0)


def peak(self, x):
    self.peak = max(self.peak, x.abs().max().item())
    return x / self.peak


def average(self, x):
    self.average = 0.9 * self.average + 0.1 * x.mean().item()
    self.least = min(self.least, x.min().item())
    return x - self.average + self.least


def window(self, x):
    self.recent.append(x.mean(0))
    return x if len(self.recent) < 3 else x - torch.stack(list(self.recent)).mean(0)


def ring(self, x):
    self.rows[self.place] = x.sum(0)
    self.place = (self.place + 1) % 3
    return x + self.rows[self.place] * (1, 2, 3)[self.place]


def set_up_by_the_first_input(self, x):
    if not self.ready:
        self.shift.data.copy_(x.mean(0))
        self.ready = True
    return x - self.shift


def recurrent(self, x):
    y, self.hidden = self.lstm(x, self.hidden)
    return y


def without_an_attribute(self, x):
    y = x + self.last if hasattr(self, "last") else x
    self.last = x.sum(0)
    return y


def late(self, x):
    self.calls += 1
    return x if self.calls < 5 else -x


def latched_by_a_value(self, x):
    y = x * (2 if self.mode == "loud" else 1)
    if x.max() > 2.5:
        self.mode = "loud"
    return y


def step_beside_a_size(self, x):
    self.step, self.length = self.step + 1, len(x)
    return x * self.step


def previous_length(self, x):
    y, self.length = x * self.length, len(x)
    return y


def passed_along(self, x):
    y, self.older, self.old = x * self.older, self.old + 1, len(x)
    return y


def far_below_the_longest(self, x):
    self.longest = max(self.longest, len(x))
    return -x if self.longest - len(x) > 4 else x


@dataclasses.dataclass(frozen=True)
class Record:
    total: torch.Tensor
    calls: int = 0


def in_a_record(self, x):
    self.record = Record(self.record.total + x.sum(0), self.record.calls + 1)
    return x + self.record.total / self.record.calls


def beside_an_alias(self, x):
    self.totals = [self.totals[0] + x.sum(0)]
    return x + self.totals[0] - self.first[0]


def taking_turns(self, x):
    name = next(iter(self.gains))
    self.gains[name] = self.gains.pop(name)
    return x * self.gains[name]


def with_another_function(self, x):
    y, self.function = self.function(x), torch.cos
    return y


def set_together(self, x):
    if self.mean is None:
        self.mean, self.top = x.mean(0), x.amax(0)
    else:
        self.mean, self.top = 0.9 * self.mean + x.mean(0), 0.9 * self.top + x.amax(0)
    return x - self.mean


def calibrated(self, x):
    if self.left > 0:
        self.left, self.scale = self.left - 1, x.abs().max()
    return x / self.scale


STATE = {
    "set-together": module(set_together, mean=None, top=None),
    "calibrated": module(calibrated, left=3, scale=None),
    "passed-along": module(passed_along, old=0, older=1),
    "longest": module(far_below_the_longest, longest=0),
    "record": module(in_a_record, record=Record(torch.zeros(2))),
    "alias": module(beside_an_alias, **dict.fromkeys(["totals", "first"], [torch.zeros(2)])),  # noqa: RUF024
    "order": module(taking_turns, gains={"a": 1, "b": 2}),
    "function": module(with_another_function, function=torch.sin),
    "slots": module(in_slots, memory=Slots()),
    "partial": module(lambda self, x: self.add(x), add=functools.partial(accumulate, [torch.zeros(2)])),
    "latch": module(latched, scale=1),
    "lowered": module(lowered_by_a_small_input, count=4),
    "peak": module(peak, peak=0.0),
    "average": module(average, average=0, least=math.inf),
    "window": module(window, recent=collections.deque(maxlen=3)),
    "ring": module(ring, rows=torch.zeros(3, 2), place=0),
    "first-input": module(set_up_by_the_first_input, ready=False, shift=nn.Parameter(torch.zeros(2))),
    "lstm": module(recurrent, lstm=nn.LSTM(2, 2), hidden=None),
    "hasattr": module(without_an_attribute),
    "late": module(late, calls=0),
    "value-latch": module(latched_by_a_value, mode="quiet"),
    "step": module(step_beside_a_size, step=torch.zeros(()), length=0),
    "previous-length": module(previous_length, length=1),
}


@pytest.mark.filterwarnings("error::hlo_export.SizeLimitWarning")
@pytest.mark.parametrize("model", STATE.values(), ids=list(STATE))
def test_state_is_carried(model):
    assert_a_run_matches(Case(model, f32(BATCH, 2)), "tflite", BATCHES)


CALLS = 0


def count_globally():
    global CALLS
    CALLS += 1
    return CALLS


class Counting(nn.Module):
    calls = 0

    def forward(self, x, totals=[0]):  # noqa: B006
        Counting.calls += 1
        totals[0] += 1
        return x * Counting.calls + 10 * totals[0] + 100 * count_globally()


def test_classes_defaults_and_globals_hold_state_and_are_left_as_they_were():
    program = Case(type("Derived", (Counting,), {})(), f32(1)).export(verify=True)
    assert [program(torch.ones(1)).item() for _ in range(2)] == [111, 222]
    assert (Counting.calls, Counting.forward.__defaults__, CALLS) == (0, ([0],), 0)


# What no later call reads, and caches


def logged(self, x):
    self.calls += 1
    self.last = x
    self.log.append(x.sum().item())
    self.sizes[len(x)] = self.counts[0] = next(self.ids)
    self.total = self.total + x.sum().item()
    if self.calls % 100 == 0:
        print(f"{self.calls} calls")
    return x * 2


def scratch(self, x):
    self.parts.clear()
    self.parts += [x, x * 2]
    self.named["x"] = x
    return sum(self.parts) + self.named["x"]


def growing_table(self, x):
    if len(x) > len(self.table):
        self.table = torch.arange(len(x)).float().sin()
    return x + self.table[: len(x), None]


def table_for_each_size(self, x, key=lambda x: x.shape):
    if key(x) not in self.tables:
        self.tables[key(x)] = torch.linspace(0, 1, len(x))[:, None]
    return x + self.tables[key(x)]


def built_once(self, x):
    if self.table is None:
        self.table = torch.arange(2.0).exp()
    return x + self.table


def trimmed_log(self, x):
    if not self.log:
        print("the first call")
    self.log.append(x.sum().item())
    while len(self.log) > 3:
        self.log.pop(0)
    self.counts[len(x)] += 1
    return x * 2


def workspace(self, x):
    if len(self.space) < len(x):
        self.space = torch.empty(len(x), 2)
    return self.space[: len(x)].copy_(x) * 2


def table_for_each_count(self, x):
    count = int((x[0] > 0).sum())
    if count not in self.tables:
        self.tables[count] = torch.arange(count + 1).sum()
    return x + self.tables[count]


def attribute_for_each_size(self, x):
    if not hasattr(self, f"table_{len(x)}"):
        setattr(self, f"table_{len(x)}", torch.arange(len(x))[:, None])
    return x + getattr(self, f"table_{len(x)}")


def padding_for_the_last_size(self, x):
    if self.length != len(x):
        self.length, self.padding = len(x), -len(x) % 4
    return nn.functional.pad(x, (0, 0, 0, self.padding)).view(-1, 4)


def table_for_the_last_shape(self, x):
    if self.last_shape != tuple(x.shape):
        self.last_shape, self.table = tuple(x.shape), torch.arange(len(x))[:, None] / len(x)
    return x + self.table


def kept_but_turned_off(self, x):
    y = x + self.last if self.last is not None and self.is_on else x
    self.last = y
    return y


def hooked_at_the_first_call(self, x):
    if not self.is_hooked:
        self.layer.register_forward_hook(lambda layer, given, result: result + 1)
        self.is_hooked = True
    return self.layer(x)


NO_STATE = {
    "turned-off": module(kept_but_turned_off, last=None, is_on=False),
    "hooks": module(hooked_at_the_first_call, layer=nn.Identity(), is_hooked=False),
    "trimmed-log": module(trimmed_log, log=[], counts=collections.Counter()),
    "workspace": module(workspace, space=torch.empty(0, 2)),
    "dict-by-value": module(table_for_each_count, tables={}),
    "attributes": module(attribute_for_each_size),
    "numbers": module(padding_for_the_last_size, length=None),
    "last-shape": module(table_for_the_last_shape, last_shape=(None, None), table=None),
    "log": module(logged, calls=0, last=None, log=[], sizes={}, counts=[0], total=0.0, ids=iter(range(99))),
    "scratch": module(scratch, parts=[], named={}),
    "growing-table": module(growing_table, table=torch.arange(3.0).sin()),
    "dict": module(table_for_each_size, tables={}),
    "dict-by-text": module(lambda self, x: table_for_each_size(self, x, lambda x: f"{len(x)}x2"), tables={}),
    "once": module(built_once, table=None),
}


@pytest.mark.parametrize("model", NO_STATE.values(), ids=list(NO_STATE))
def test_a_log_or_a_cache_is_no_state(model):
    case = Case(model, f32(Dim("batch", min=1, max=5000), 2))
    assert_a_run_matches(case, "tflite", [*BATCHES, {"batch": 5000}, {"batch": 3}])
    assert not case.export().state


# What cannot be carried


def growing(self, x):
    self.seen = torch.cat([self.seen, x])
    return self.seen.mean(0)


def whole_input(self, x):
    y = x if self.seen is None else x + self.seen.sum()
    self.seen = x
    return y


def history(self, x):
    self.seen.append(x.sum(0))
    return x * len(self.seen)


def in_an_array(self, x):
    self.seen[0] += 1
    return x * float(self.seen[0])


def rescaled_as_it_grows(self, x):
    if len(x) > len(self.seen):
        self.seen = torch.linspace(0, 1, len(x))
    return x + self.seen[: len(x), None]


def with_too_coarse_a_key(self, x):
    if self.key != len(x) // 4:
        self.key = len(x) // 4
        self.seen = torch.ones(len(x))
    return x * self.seen.sum()


def distinct_sizes(self, x):
    self.seen.add(len(x))
    return x * (len(self.seen) > 3)


def counted_by_size(self, x):
    self.seen[len(x)] += 1
    return x * self.seen[len(x)]


def first_of_each_parity(self, x):
    self.seen.setdefault(len(x) % 2, len(x))
    return x * self.seen[len(x) % 2]


def first_values_of_each_size(self, x):
    self.seen.setdefault(len(x), x.mean())
    return x - self.seen[len(x)]


def workspace_in_a_test(self, x):
    self.seen = self.seen if len(self.seen) == len(x) else torch.zeros(len(x), 2)
    y = -x if self.seen.max() > 50 else x
    self.seen.copy_(x)
    return y


def long_log(self, x):
    self.seen.append(len(x))
    return -x if len(self.seen) > 99 else x


def doubled(self, x):
    self.seen *= 2
    return x * (self.seen % 7)


REFUSED = {
    "counter": module(counted_by_size, seen=collections.Counter()),
    "parity": module(first_of_each_parity, seen={}),
    "first-values": module(first_values_of_each_size, seen={}),
    "tested-workspace": module(workspace_in_a_test, seen=torch.zeros(0, 2)),
    "long-log": module(long_log, seen=[]),
    "doubled": module(doubled, seen=1),
    "bytes": module(in_an_array, seen=bytearray(1)),
    "growing": module(growing, seen=torch.zeros(0, 2)),
    "whole-input": module(whole_input, seen=None),
    "history": module(history, seen=[]),
    "array": module(in_an_array, seen=np.zeros(1)),
    "rescaled": module(rescaled_as_it_grows, seen=torch.zeros(0)),
    "coarse-key": module(with_too_coarse_a_key, key=-1, seen=None),
    "set": module(distinct_sizes, seen=set()),
}


@pytest.mark.parametrize("model", REFUSED.values(), ids=list(REFUSED))
def test_what_cannot_be_carried_is_refused_with_the_line_that_writes_it(model):
    before = repr(model.seen)
    with pytest.raises(
        CaptureError, match=r"(?s)function\.seen.*test_state\.py:\d+\s+self\.seen.*fix: keep it"
    ):
        Case(model, f32(BATCH, 2)).export()
    assert repr(model.seen) == before


def test_a_size_that_only_a_far_longer_call_sets_is_carried():
    def after_a_long_call(self, x):
        y, self.longest = -x if self.longest > 4000 else x, max(self.longest, len(x))
        return y

    case = Case(module(after_a_long_call, longest=0), f32(Dim("batch", min=1, max=5000), 2))
    assert_a_run_matches(case, "tflite", [{"batch": batch} for batch in (3, 4001, 3)])


def test_a_key_that_is_too_coarse_only_for_long_inputs_is_refused():
    def capped(self, x):
        return x * self.seen.setdefault(min(len(x), 3000), len(x))

    with pytest.raises(CaptureError, match="a later call reads"):
        Case(module(capped, seen={}), f32(Dim("batch", min=1, max=5000), 2)).export()


@functools.lru_cache(2)
def zeros(length):
    return torch.zeros(length, 1)


@functools.cache
def last_length(model):
    return model.length


def through_numpy(self, x):
    self.array += 1
    return x + self.tensor


def latched_out_of_sight(self, x):
    y = -x if self.event.is_set() else x
    self.event.set()
    return y


def on_a_parameter(self, x):
    self.weight.average = getattr(self.weight, "average", 0) + x.mean()
    return x - self.weight.average


ARRAY = np.zeros(2, np.float32)


def hooked_again(self, x):
    self.layer.register_forward_hook(lambda layer, given, result: result + 1)
    return self.layer(x)


HIDDEN = {
    "a later call reads": module(hooked_again, layer=nn.Identity()),
    "changes a cached result": module(lambda self, x: x + zeros(len(x)).add_(1)),
    "more than its arguments": module(
        lambda self, x: setattr(self, "length", len(x)) or x * last_length(self)
    ),
    "through a NumPy array": module(through_numpy, array=ARRAY, tensor=torch.from_numpy(ARRAY)),
    "array that it keeps": module(
        lambda self, x: torch.from_numpy(self.array).add_(x[0]), array=ARRAY.copy()
    ),
    "an earlier call left": module(on_a_parameter, weight=nn.Parameter(torch.ones(2))),
    "differs from the model": module(latched_out_of_sight, event=threading.Event()),
}


@pytest.mark.parametrize("reason", HIDDEN)
def test_state_in_a_place_that_cannot_be_assigned_is_refused(reason):
    with pytest.raises(CaptureError, match=reason):
        Case(HIDDEN[reason], f32(BATCH, 2)).export()
    assert not zeros.cache_info().currsize and not ARRAY.any()


def test_an_iterator_is_refused_and_not_advanced():
    model = module(lambda self, x: x * next(self.steps), steps=itertools.count(1))
    with pytest.raises(CaptureError, match=r"(?s)iterator function\.steps.*next\(self\.steps\)"):
        Case(model, f32(BATCH, 2)).export()
    assert next(model.steps) == 1


TICKETS = SAME_TICKETS = itertools.count()


def test_an_iterator_with_two_names_is_not_advanced_by_either():
    def helper(x):
        next(SAME_TICKETS)
        return x * 2

    Case(lambda x: (next(TICKETS), helper(x))[1], f32(BATCH, 2)).export()
    assert next(TICKETS) == 0


def test_the_sizes_that_write_what_cannot_be_carried_are_a_limit():
    def sometimes(self, x):
        if len(x) == 5:
            self.seen.append(0)
        return x * len(self.seen)

    with pytest.warns(SizeLimitWarning, match=r"(?s)needs batch != 5.*function\.seen"):
        check(Case(module(sometimes, seen=[]), f32(BATCH, 2)), places=["min", "untraced"])
