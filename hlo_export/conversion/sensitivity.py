"""Measuring each op's share of the error of integer arithmetic, and picking the ops to spare."""

import bisect
import dataclasses
from collections.abc import Collection, Sequence

import numpy as np

from hlo_export.conversion.draft import file_of_one
from hlo_export.conversion.samples import Feed, relative_errors, spread
from lowering.ir.names import claim
from lowering.progress import progress
from lowering.tflite.file import tables
from lowering.tflite.ir.graph import Node
from lowering.tflite.ir.grids import Grid
from lowering.tflite.quant.plan import LAYERS, PICKS, QuantizationPlan
from lowering.tflite.quant.probe import DYNAMIC, INTEGER, Probe

# The relative error that fixed ranges may add to that of dynamic ones, and that one layer may have there.
BUDGET = 0.05
_SAMPLES = 2  # each op's share costs a call for each

Switch = tuple[Node, str]  # an op, and how it rounds: INTEGER or DYNAMIC


@dataclasses.dataclass(frozen=True)
class Spared:
    node: Node
    is_dynamic: bool  # or else in float
    error: float  # what it alone would have cost on integers


class _Meter:
    """A float file in which an extra input switches on the rounding of any ops."""

    def __init__(
        self, entry: tables.Entry, plan: QuantizationPlan, switches: Sequence[Switch], feeds: Sequence[Feed]
    ) -> None:
        self._places = {switch: place for place, switch in enumerate(switches)}
        self._name = claim("switches", set(entry.input_names), lambda count: "switches" + "_" * count)
        main = Probe(plan, lambda node: None, self._places).subgraph(entry.main)
        self._entry = dataclasses.replace(entry, main=main, input_names=[*entry.input_names, self._name])
        self._feeds = spread(feeds, _SAMPLES)
        self._file = file_of_one(self._entry)
        self._runner = self._file.runner()
        self._exact = self._results(())

    def _results(self, switches: Collection[Switch]) -> list[np.ndarray]:
        """Return each output with these switches on, as one vector over all the calls."""
        on = np.zeros(len(self._places), np.float32)
        on[[self._places[switch] for switch in switches]] = 1
        calls = [self._runner.run("main", {**feed, self._name: on}) for feed in self._feeds]
        results = []
        for name, x in zip(self._entry.output_names, self._entry.main.outputs, strict=True):
            joined = np.concatenate([call[name].ravel() for call in calls])
            results.append(x.grid.dequantize(joined) if isinstance(x.grid, Grid) else joined)
        return results

    def error(self, switches: Collection[Switch]) -> float:
        return max(relative_errors(self._results(switches), self._exact), default=0.0)


def spared(entry: tables.Entry, plan: QuantizationPlan, feeds: Sequence[Feed]) -> list[Spared]:
    """Return the fewest ops that must not use fixed ranges to meet the budget, the most sensitive first."""
    nodes = [node for node in entry.main.nodes if node in plan.integer and node.code not in PICKS]
    dynamic = [(node, DYNAMIC) for node in nodes if node.code in LAYERS]
    if not nodes:
        return []
    meter = _Meter(entry, plan, [(node, INTEGER) for node in nodes] + dynamic, feeds)
    if meter.error([(node, INTEGER) for node in nodes]) <= BUDGET:
        return []
    shares = {}
    for number, node in enumerate(nodes, 1):
        with progress(f"op {number} of {len(nodes)}"):
            shares[node] = meter.error([(node, INTEGER)])
    ranked = sorted(nodes, key=lambda node: -shares[node])
    stays_dynamic = set()  # the layers that, if they are spared, may still round by each call's range
    for node, kind in dynamic:
        is_too_sensitive = shares[node] > BUDGET and meter.error([(node, kind)]) > BUDGET
        if not is_too_sensitive:
            stays_dynamic.add(node)

    def error_sparing(count: int) -> float:
        switches = [(node, DYNAMIC) for node in ranked[:count] if node in stays_dynamic]
        return meter.error(switches + [(node, INTEGER) for node in ranked[count:]])

    allowed = np.hypot(error_sparing(len(ranked)), BUDGET)
    count = bisect.bisect_left(range(len(ranked)), True, key=lambda count: error_sparing(count) <= allowed)
    return [Spared(node, is_dynamic=node in stays_dynamic, error=shares[node]) for node in ranked[:count]]
