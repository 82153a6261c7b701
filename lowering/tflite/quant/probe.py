"""One graph in which each op can be switched between floats and integers, to measure what it costs."""

from collections.abc import Mapping

import numpy as np

from lowering.ir import FLOAT32, INT32
from lowering.tflite.ir.graph import Node, Subgraph, Value
from lowering.tflite.quant.plan import QuantizationPlan
from lowering.tflite.quant.realize import Realizer

INTEGER, DYNAMIC = "integer", "dynamic_int8"


def can_switch(node: Node) -> bool:
    return any(x.dtype == FLOAT32 for x in node.outputs)


class Probe(Realizer):
    """Builds a graph whose last input holds a 1 for each switch that is on.

    A switch is an op with `INTEGER`, or with a mode for its weights. At most one of an op's may be on.
    """

    def __init__(self, plan: QuantizationPlan, switches: Mapping[tuple[Node, str], int]) -> None:
        super().__init__(QuantizationPlan(grids=plan.grids), lambda node: self._mode_in_regions)
        self._mode_in_regions: str | None = None
        self._places: dict[Node, dict[str, int]] = {}
        for (node, kind), place in switches.items():
            self._places.setdefault(node, {})[kind] = place
        self._switches = Value(FLOAT32, (len(switches),))

    def subgraph(self, old: Subgraph) -> Subgraph:
        new = super().subgraph(old)
        new.inputs.append(self._switches)
        return new

    def rewrite(self, node: Node) -> None:
        """Emit `exact + switch * (rough - exact)` for each quantised version of `node`."""
        if node not in self._places:
            super().rewrite(node)
            return
        exact_results = self.on_floats(node, mode=None)
        self.plain.update(zip(node.outputs, exact_results, strict=True))
        for kind, place in self._places[node].items():
            if kind == INTEGER:
                rough_results = [self.emit("DEQUANTIZE", [self.on_integers(node)], exact_results[0])]
            else:
                self._mode_in_regions = kind
                rough_results = self.on_floats(node, kind)
                self._mode_in_regions = None
            for old, exact, rough in zip(node.outputs, exact_results, rough_results, strict=True):
                if old.dtype == FLOAT32:
                    change = self.emit("SUB", [rough, exact], exact)
                    change = self.emit("MUL", [change, self._switch(place, old.rank)], exact)
                    self.plain[old] = self.emit("ADD", [self.plain[old], change], exact)

    def _switch(self, place: int, rank: int) -> Value:
        limits = [np.array([number], INT32) for number in (place, place + 1, 1)]
        constants = [
            Value(INT32, (1,), data=data, constant=True, known_at_allocation=True) for data in limits
        ]
        shape = (1,) if rank else ()
        options = {} if shape else {"shrinkAxisMask": 1}
        return self.emit("STRIDED_SLICE", [self._switches, *constants], Value(FLOAT32, shape), **options)
