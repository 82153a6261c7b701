"""A Python loop over a size is one `while`, whatever the size's range."""

import dataclasses
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import hlo_export
from tests.harness import TARGETS, Case, check, check_every_size, f32, i64

LONG = Dim("n", min=1, max=300)  # which has too many lengths for a path each
SHORT = Dim("n", min=0, max=5)
PLACES = [{"n": n} for n in (1, 2, 3, 4, 9, 64, 65, 300)]


def places_for(target):
    """XLA compiles for each."""
    return PLACES[::7] if target == "polymorphic" else PLACES


def decayed(x):
    state, states = torch.zeros_like(x[0]), []
    for t in range(len(x)):
        states.append(state := 0.9 * state + x[t])
    return torch.stack(states, -1), state


def starts_as_none(x):
    state = None
    for row in x:
        state = row.sin() if state is None else state.tanh() + row
    return state


def starts_as_zero(x):
    total = 0
    for i, row in enumerate(x, 1):
        total += row / i
    return total, i


def fills_a_tensor(x):
    out, best = torch.empty(3, len(x)), x[0]
    for t in range(x.shape[0]):
        out[:, t] = best = torch.maximum(best * 0.5, x[t])
    return out


def backwards(x):
    state, states = x.new_ones(1), []
    for t in reversed(range(len(x))):
        state = state * 0.5 + x[t]
        states.insert(0, state[None])
    return torch.cat(states)


def reads_its_list(x):
    states = [x[0]]
    for t in range(1, len(x)):
        states += [states[-1] * 0.5 + states[t // 2] * 0.1 + x[t]]
    return torch.stack(states[::-1]), states[-1], len(states)


def grows_a_tensor(x):
    out = torch.empty(0)
    for row in x:
        out = torch.cat([out, row.cos()[None]])
    return out


def looks_at_its_past(x):
    return torch.stack([(x[: t + 1] @ x[t]).softmax(0) @ x[: t + 1] for t in range(len(x))])


def in_chunks(x):
    return torch.cat([x[start : start + 4].cumsum(0) for start in range(0, len(x), 4)])


def split_and_zipped(x):
    pieces = ()
    for first, second in zip(x.split(8), x.flip(0).split(8), strict=True):
        pieces = (*pieces, first - second.mean(0))
    return torch.cat(pieces, dim=-2)


def unbound(x):
    columns, state, outputs = x.t().unbind(1), (x[0], {"cell": -x[0]}), []
    for i in range(len(columns)):
        state = state[1]["cell"].tanh() + columns[i], {"cell": state[0] * 0.5}
        outputs.append((state[0], i))
    return torch.stack([value * i for value, i in outputs]), state[1]["cell"]


def asks_its_number(x):
    total = x[0]
    for t in range(len(x)):
        if t % 3 == 2:
            total = total * 0.5
        if t < len(x) - 1:
            total = total + x[t + 1]
    return total


def skips_by_value(x):
    total, count, weight = torch.zeros(3), 0, 1.0
    for row in x:
        weight *= 0.99
        if row.sum() < 0:
            continue
        total += row * weight
        count += 1
    return total / max(count, 1), count


def keeps_some_of_each(x):
    return torch.cat([row[row > 0] * 2 for row in x])


def nested(x):
    total = torch.zeros(3)
    for i in range(len(x) // 20):
        for j in range(i):
            total = total * 0.9 + x[i] * x[j]
    return total


def summed(x):
    return sum(row.sin() * t for t, row in zip(range(len(x)), x, strict=False)) + sum(list(x * 2), x[0])


def overwrites_its_state(x):
    charge, spikes = torch.zeros(3), []
    for row in x:
        charge += row
        spikes.append(fired := charge > 1)
        charge = charge * ~fired
    return torch.stack(spikes)


def keeps_layers_in_a_list(x):
    states, offset = [x[0], x[0] * 2], 0
    with torch.no_grad():
        for _ in range(len(x) // 2):
            for layer in range(2):
                states[layer] = states[layer - 1].tanh() + x[offset + layer]
            offset += 2
    return states


def may_raise_in_each_round(x):
    total = x[0]
    for row in x:
        if row.abs().max() > 100:
            raise ValueError("too large")
        total = total + row
    return total


def keeps_some_rows(x):
    kept = [x[0]]
    for row in x:
        if row.sum() > 0:
            kept.append(row / len(kept))
    return torch.stack(kept)


def fills_one_list_from_two_loops(x):
    pairs = []
    for i in range(1 + len(x) // 30):
        for j in range(i + 1):
            pairs += [x[i] * x[j], x[i] - x[j]]
    return torch.cat(pairs)


def lists_numbers(x):
    counts = [int((row > 0).sum()) for row in x]
    places = torch.tensor(list(range(len(x)))[::-1]) + torch.tensor(counts) + counts[-1] + sum(counts)
    return places * torch.Tensor([0.99**t for t in range(len(x))])


@dataclasses.dataclass
class State:
    hidden: torch.Tensor
    steps: int


def unzips_its_pairs(x):
    state, pairs = State(x[0], 0), []
    for row in x:
        state = State(state.hidden * 0.5 + row, state.steps + 1)
        pairs.append((state.hidden, row.sum()))
    states, sums = zip(*pairs, strict=True)
    return torch.vstack(states) / state.steps, torch.hstack(sums) + torch.tensor(sums) + torch.tensor(
        range(len(x))
    )


ROLLED = [
    unzips_its_pairs,
    keeps_some_rows,
    fills_one_list_from_two_loops,
    lists_numbers,
    decayed,
    starts_as_none,
    starts_as_zero,
    fills_a_tensor,
    backwards,
    reads_its_list,
    grows_a_tensor,
    looks_at_its_past,
    in_chunks,
    split_and_zipped,
    unbound,
    asks_its_number,
    skips_by_value,
    keeps_some_of_each,
    nested,
    summed,
    overwrites_its_state,
    keeps_layers_in_a_list,
    may_raise_in_each_round,
]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.sampled(one_in=4)
@pytest.mark.parametrize("function", ROLLED, ids=lambda function: function.__name__)
def test_a_loop_serves_every_length(function, target):
    with warnings.catch_warnings(action="error", category=hlo_export.SizeLimitWarning):
        check(Case(function, f32(LONG, 3), atol=1e-4, rtol=1e-4), target, places_for(target))


def appends_what_it_changes(x):
    total, totals = torch.zeros(3), [torch.ones(3)]
    for row in x:
        total += row
        totals.append(total)
    return torch.stack(totals)


def writes_an_item_afterwards(x):
    rows = [torch.ones(3)]
    for row in x:
        rows.append(row)
    x.mul_(2)
    return torch.stack(rows)


def writes_what_it_carried(x):
    last = first = torch.ones(3)
    for row in x:
        last = row if row.sum() > 0 else last
    last.add_(1)
    return first, x * 1


def carries_a_view(x):
    last, total = torch.ones(3), torch.zeros(3)
    for t in range(len(x)):
        x.mul_(2)
        total, last = total + last, x[t]
    return total


def breaks(x):
    total = torch.zeros(3)
    for t, row in enumerate(x):
        if t == 4:
            break
        total = total + row
    else:
        total = -total
    return total


def takes_turns(x):
    total, functions, flag = torch.ones(3), [torch.sin, torch.cos, torch.tanh] * 3, False
    for t in range(len(x)):
        total, flag = functions[t](total + x[t]) * (2 if flag else 1), not flag
    return total


def spreads_its_list(x):
    rows = [row * 2 for row in x]
    return (lambda first=None, second=None, *others: x.sum(0) if second is None else second)(*rows)


def edits_its_list(x):
    rows = [x.sum(0), x.sum(0) * 3, *(row * 2 for row in x)]
    rows[-1] = rows[0] + 1
    del rows[1]
    return torch.stack(rows)


def extends_what_it_reads(x):
    rows, total = [row * 2 for row in x], torch.zeros(3)
    for row in rows:
        total = total + row
        if len(rows) == 3:
            rows.append(total)
    return total


def catches_outside(x):
    total = torch.zeros(3)
    try:
        for t in range(len(x)):
            total = total + x[2 * t]
    except IndexError:
        total = -total
    return total


def shares_a_list(x):
    state = other = [torch.ones(3)]
    for row in x:
        state[0] = state[0] + row
        state = [state[0] * 2]
    return state[0], other[0]


def multiplies_an_int(x):
    code = 1
    for _ in range(len(x)):
        code = code * 10**6 + 7
    return x.sum(0) + code % 11


def uses_the_range_itself(x):
    steps = range(1, len(x) + 1, 2)
    facts = (
        isinstance(steps, range),
        type(steps) is range,
        3 in steps,
        len(steps),
        sum(steps),
        steps == range(1, 4, 2),
    )
    return x.sum(0) + sum(facts) + sum(steps[1:]) + sum(steps[::-1]) + max(steps, default=0)


def may_not_run(x):
    total, t = torch.ones(3), -1
    for t in range(len(x) - 2):
        total = total * x[t + 2]
    return total * t


HARD = [
    appends_what_it_changes,
    writes_an_item_afterwards,
    writes_what_it_carried,
    carries_a_view,
    breaks,
    takes_turns,
    spreads_its_list,
    edits_its_list,
    extends_what_it_reads,
    catches_outside,
    shares_a_list,
    multiplies_an_int,
    uses_the_range_itself,
    may_not_run,
]


@pytest.mark.parametrize("function", HARD, ids=lambda function: function.__name__)
def test_a_loop_is_right_where_its_rounds_may_differ(function):
    check_every_size(Case(function, f32(SHORT, 3)), "tflite")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTMCell(3, 4), nn.Linear(4, 2)
        self.register_buffer("seen", torch.zeros(4))

    def forward(self, x):
        self.state, self.outputs = None, []
        for step in x.chunk(x.size(1), dim=1):
            self.state = self.cell(step.squeeze(1), self.state)
            self.seen += self.state[0].mean(0)
            self.outputs.append(self.head(self.state[0] + self.seen))
        return torch.stack(self.outputs, 1)


@pytest.mark.parametrize("target", TARGETS)
def test_a_loop_may_keep_its_values_in_the_model(target):
    batch = Dim("batch", min=1, max=4)
    places = [{"batch": 1, "n": 1}, {"batch": 4, "n": 300}, {"batch": 2, "n": 2}, {"batch": 3, "n": 17}]
    check(Case(Recurrent(), f32(batch, LONG, 3), atol=1e-3, rtol=1e-3), target, places)


@pytest.mark.parametrize("target", ["polymorphic", "tflite"])
def test_the_number_of_rounds_may_come_from_a_tensor(target):
    def first_rows(x, lengths):
        total = torch.zeros(3)
        for t in range(lengths.max()):
            total = total * 0.5 + F.relu(x[t])
        return total

    check(Case(first_rows, f32(LONG, 3), i64(2, high=LONG)), target, places_for(target))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(3, 10)
        self.experts = nn.ModuleDict({f"expert_{i}": nn.Linear(3, 3) for i in range(10)})

    def forward(self, x):
        chosen, out = F.one_hot(self.router(x).argmax(1), 10), torch.zeros_like(x)
        for (expert,) in (chosen.sum(0) > 0).nonzero():
            (rows,) = torch.where(chosen[:, expert])
            out.index_add_(0, rows, self.experts[f"expert_{expert}"](x[rows]) + x[rows].amax())
        return out


@pytest.mark.parametrize("target", ["padded", "tflite"])
def test_a_loop_over_the_true_places_of_a_mask_is_a_test_for_each(target):
    check(Case(Experts(), f32(LONG, 3)), target, PLACES)


def test_a_range_of_a_size_indexes_a_tensor():
    def picked(x):
        x = x * 1
        x[range(0, len(x), 2), 1] = 5
        return x[range(len(x)), x.argmin(1)] + x[range(len(x) - 1, -1, -1)].sum(1)

    check(Case(picked, f32(LONG, 3)), "tflite", PLACES)


def test_the_graph_does_not_grow_with_the_range():
    def ops(most):
        shapes = ({0: Dim("n", min=1, max=most)},)
        program = hlo_export.export_to_stablehlo(
            Case(decayed).module, (torch.ones(5, 3),), dynamic_shapes=(shapes,)
        )
        return [op.name for op in program.polymorphic.main.walk()]

    assert ops(8) == ops(100_000) == ops(None)
    assert ops(8).count("while") == 1


def test_what_each_round_needs_of_the_sizes_is_told_at_export():
    def looked_up(x):
        table = torch.arange(30.0)
        return torch.stack([x[t] * table[t] for t in range(len(x))])

    with pytest.raises(hlo_export.CaptureError, match="needs n <= 30"):
        check(Case(looked_up, f32(Dim("n", min=1, max=40), 3)))


@pytest.mark.filterwarnings("error::hlo_export.SizeLimitWarning")
def test_rows_beside_a_few_layers_need_only_that_many_paths():
    layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))
    case = Case(lambda x: sum(layer(row) for row, layer in zip(x, layers, strict=False)), f32(LONG, 3))
    check(case, "tflite", PLACES)
