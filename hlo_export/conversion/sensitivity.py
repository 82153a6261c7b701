"""Measuring each op's share of the error of quantisation, and picking the ops to spare."""

import bisect
import dataclasses
import heapq
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

import numpy as np

from hlo_export.conversion.meter import Meter, Subject
from lowering.progress import progress
from lowering.tflite.ir.graph import Node
from lowering.tflite.quant.plan import LAYERS, PICKS, QuantizationPlan
from lowering.tflite.quant.probe import DYNAMIC, INTEGER, can_switch
from lowering.tflite.quant.realize import Storage
from lowering.tflite.quant.weights import name_of, weight_of

BUDGET = 0.05  # the loss that fixed ranges may add to that of dynamic ones, and that one layer may have there
_MOST_DYNAMIC = 0.08  # the loss of all the layers with dynamic ranges
_DYNAMIC_LAYERS = LAYERS - {"DEPTHWISE_CONV_2D"}  # XNNPACK lacks that one, and its weights are few
_MOST_FLOAT_WEIGHTS = 0.05  # the share that may be spared where all the ranges are dynamic
_NEGLIGIBLE = 0.01
_CALLS_FOR_SHARES = 2
# However large the model is, shares get this many runs.
_LEAST_RUNS_TO_SPARE = 64
_LEAST_RUNS_TO_REPORT = 24

_Item = TypeVar("_Item")


@dataclasses.dataclass(frozen=True)
class Spared:
    node: Node
    is_dynamic: bool  # or else in float
    error: float  # what it alone would have cost


def spared(subject: Subject, plan: QuantizationPlan) -> list[Spared]:
    """Return the fewest ops that must not use fixed ranges to meet the budget, the most sensitive first."""
    nodes = [node for node in subject.entry.main.nodes if node in plan.integer and node.code not in PICKS]
    layers = [node for node in nodes if node.code in _DYNAMIC_LAYERS]
    if not nodes:
        return []

    def switches(integer: Sequence[Node] = (), dynamic: Sequence[Node] = ()) -> list[tuple[Node, str]]:
        return [(node, INTEGER) for node in integer] + [(node, DYNAMIC) for node in dynamic]

    meter = Meter.of(subject, plan, switches(nodes, layers))
    if meter.loss(switches(nodes)) <= BUDGET:
        return []
    quick = meter.on_hardest_calls(switches(nodes), _CALLS_FOR_SHARES)
    runs = max(quick.affordable_runs, _LEAST_RUNS_TO_SPARE)

    in_float: list[Node] = []
    floor = meter.loss(switches(dynamic=layers))
    if floor > BUDGET:
        costs = _shares(layers, lambda some: quick.loss(switches(dynamic=some)), runs // 2)
        worst = list(costs)
        count = _fewest(len(worst), lambda n: meter.loss(switches(dynamic=worst[n:])) <= _MOST_DYNAMIC)
        in_float = worst[: max(count, sum(cost > BUDGET for cost in costs.values()))]
        floor = meter.loss(switches(dynamic=worst[len(in_float) :]))

    shares = _shares(nodes, lambda some: quick.loss(switches(some)), runs)
    ranked = [node for node in shares if node not in in_float]

    def is_enough(count: int) -> bool:
        dynamic = [node for node in ranked[:count] if node.code in _DYNAMIC_LAYERS]
        return meter.loss(switches(ranked[count:], dynamic)) <= math.hypot(floor, BUDGET)

    chosen = {*in_float, *ranked[: _fewest(len(ranked), is_enough)]}
    return [
        Spared(node, is_dynamic=node.code in _DYNAMIC_LAYERS and node not in in_float, error=share)
        for node, share in shares.items()
        if node in chosen
    ]


def spared_from_dynamic(subject: Subject, kept: Collection[Node]) -> list[Spared]:
    """Return the layers that should stay in float although the others have dynamic ranges.

    That mode is chosen for its size, so they hold only a few of the weights.
    """
    layers = [node for node in subject.entry.main.nodes if node.code in LAYERS and node not in kept]
    weights = {node: weight for node in layers if (weight := weight_of(node)) and not weight.is_prequantized}
    sizes = {node: math.prod(weight.shape) for node, weight in weights.items()}
    room = _MOST_FLOAT_WEIGHTS * sum(sizes.values())
    if not any(size <= room for size in sizes.values()):
        return []
    switches = [(node, DYNAMIC) for node in sizes]
    meter = Meter.of(subject, QuantizationPlan(), switches)
    if meter.loss(switches) <= _MOST_DYNAMIC:
        return []
    quick = meter.on_hardest_calls(switches, _CALLS_FOR_SHARES)
    runs = max(quick.affordable_runs, _LEAST_RUNS_TO_SPARE)
    costs = _shares(list(sizes), lambda some: quick.loss([(node, DYNAMIC) for node in some]), runs)
    worst = []
    for node, cost in costs.items():
        if sizes[node] <= room and cost > _NEGLIGIBLE:
            worst.append(node)
            room -= sizes[node]

    def is_enough(count: int) -> bool:
        return meter.loss([switch for switch in switches if switch[0] not in worst[:count]]) <= _MOST_DYNAMIC

    return [
        Spared(node, is_dynamic=False, error=costs[node]) for node in worst[: _fewest(len(worst), is_enough)]
    ]


def layer_shares(subject: Subject, plan: QuantizationPlan, storage: Storage) -> dict[str, float]:
    """Return the loss with only one layer as the file has it and all else in float, by the layer's name."""
    by_name: dict[str, list[tuple[Node, str]]] = {}
    for node in filter(can_switch, subject.entry.main.nodes):
        inner = (each for region in node.subgraphs.values() for part in region.walk() for each in part.nodes)
        if node in plan.integer and node.code not in PICKS:
            by_name.setdefault(name_of(node), []).append((node, INTEGER))
        elif mode := next(filter(None, map(storage, [node, *inner])), None):
            by_name.setdefault(name_of(node), []).append((node, mode))
    if not by_name:
        return {}

    def switches(names: Collection[str]) -> list[tuple[Node, str]]:
        return [switch for name in names for switch in by_name[name]]

    meter = Meter.of(subject, plan, switches(by_name))
    if meter.affordable_runs < len(by_name):
        meter = meter.on_hardest_calls(switches(by_name), _CALLS_FOR_SHARES)
    runs = max(meter.affordable_runs, _LEAST_RUNS_TO_REPORT)
    return dict(_shares(list(by_name), lambda names: meter.loss(switches(names)), runs))


def _fewest(most: int, is_enough: Callable[[int], bool]) -> int:
    return bisect.bisect_left(range(most), True, key=is_enough)


def _shares(
    items: Sequence[_Item], loss_of: Callable[[Sequence[_Item]], float], runs: int
) -> Mapping[_Item, float]:
    """Return the loss of each item alone, the largest first.

    If there are more items than `runs`, neighbours are measured together, and the worst group is halved again
    and again. The items of a group that remains get equal shares, as if their errors were independent.
    """

    def measured(start: int, stop: int) -> tuple[float, int, int]:
        with progress(f"ops {start + 1} to {stop} of {len(items)}"):
            return -loss_of(items[start:stop]), start, stop

    count = len(items) if len(items) <= runs else runs // 4
    edges = np.linspace(0, len(items), count + 1).round().astype(int).tolist()
    groups = list(map(measured, edges, edges[1:]))
    heapq.heapify(groups)
    settled = []
    runs -= count
    while groups and runs >= 2:
        _, start, stop = group = heapq.heappop(groups)
        if stop - start == 1:
            settled.append(group)
            continue
        middle = (start + stop) // 2
        heapq.heappush(groups, measured(start, middle))
        heapq.heappush(groups, measured(middle, stop))
        runs -= 2
    shares = {
        item: -negated / math.sqrt(stop - start)
        for negated, start, stop in settled + groups
        for item in items[start:stop]
    }
    return dict(sorted(shares.items(), key=lambda pair: -pair[1]))
