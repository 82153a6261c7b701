"""One graph in which each op can be switched between floats and integers, to measure what it costs."""

from collections.abc import Mapping

import numpy as np

from lowering.ir import FLOAT32, INT32
from lowering.tflite.ir.graph import Node, Subgraph, Value
from lowering.tflite.quant.plan import QuantizationPlan
from lowering.tflite.quant.realize import Realizer, Storage

INTEGER, DYNAMIC = "integer", "dynamic_int8"


class Probe(Realizer):
    """Builds a graph whose last input holds a 1 for each switch that is on.

    At most one of an op's switches may be on.
    """

    def __init__(
        self, plan: QuantizationPlan, storage: Storage, switches: Mapping[tuple[Node, str], int]
    ) -> None:
        super().__init__(QuantizationPlan(grids=plan.grids), storage)
        self._places = switches
        self._switches = Value(FLOAT32, (len(switches),))

    def subgraph(self, old: Subgraph) -> Subgraph:
        new = super().subgraph(old)
        new.inputs.append(self._switches)
        return new

    def rewrite(self, node: Node) -> None:
        """Emit `exact + switch * (rough - exact)` for each quantised version of `node`."""
        kinds = [kind for kind in (INTEGER, DYNAMIC) if (node, kind) in self._places]
        if not kinds:
            super().rewrite(node)
            return
        (exact,) = self.on_floats(node, mode=None)
        total = exact
        for kind in kinds:
            if kind == INTEGER:
                rough = self.emit("DEQUANTIZE", [self.on_integers(node)], exact)
            else:
                (rough,) = self.on_floats(node, kind)
            change = self.emit("SUB", [rough, exact], exact)
            change = self.emit("MUL", [change, self._switch(self._places[node, kind])], exact)
            total = self.emit("ADD", [total, change], exact)
        self.plain[node.outputs[0]] = total

    def _switch(self, place: int) -> Value:
        limits = [np.array([number], INT32) for number in (place, place + 1, 1)]
        constants = [
            Value(INT32, (1,), data=data, constant=True, known_at_allocation=True) for data in limits
        ]
        shape = (1,) if self._node.outputs[0].rank else ()
        options = {} if shape else {"shrinkAxisMask": 1}
        return self.emit("STRIDED_SLICE", [self._switches, *constants], Value(FLOAT32, shape), **options)
