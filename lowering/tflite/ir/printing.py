"""TFLite's graphs as text, in the form that `lowering.ir.printing` gives to StableHLO's."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lowering.ir import Location
from lowering.ir.printing import Listing, format_dtype
from lowering.tflite.ir.grids import Grid
from shape_inference import format_shape

if TYPE_CHECKING:
    from lowering.tflite.ir.graph import Subgraph, Value


def format_subgraph(subgraph: Subgraph, *, locations: bool = True) -> str:
    """Return the text of a subgraph, with those of its control flow nested in it."""
    printer = _Printer(locations=locations)
    printer.add_subgraph("subgraph", subgraph)
    return printer.text()


def _format_type(x: Value) -> str:
    """Return the type of a value. That of a quantised one ends in its scale and zero point."""
    element = "resource" if x.dtype.kind == "O" else format_dtype(x.dtype)
    text = f"{element}[{format_shape(x.shape)}]"
    if isinstance(x.grid, Grid):
        return f"{text}{{scale={x.grid.scale:.6g}, zero={x.grid.zero}}}"
    if x.grid is not None:
        return f"{text}{{scales={x.grid.scales.size}}}"
    return text


class _Printer(Listing):
    def add_subgraph(self, title: str, subgraph: Subgraph) -> None:
        self.open(title, {x: _format_type(x) for x in subgraph.inputs})
        outer_names = set(self.names)
        for node in subgraph.nodes:
            self._add_constants(node.inputs, outer_names)
            results = {x: _format_type(x) for x in node.outputs}
            self.add_op(node.code, node.inputs, node.options, results, node.location)
            self.depth += 1
            for option, inner in node.subgraphs.items():
                self.add_subgraph(option.removesuffix("SubgraphIndex"), inner)
            self.depth -= 1
        self._add_constants(subgraph.outputs, outer_names)
        self.close(subgraph.outputs)

    def _add_constants(self, values: list[Value], shown: set[Any]) -> None:
        """Constants are not nodes, so each gets a line before its first reader."""
        for x in values:
            if not x.constant or x in shown:
                continue
            shown.add(x)
            attributes: dict[str, Any] = {}
            if x.data is not None:
                attributes["value"] = x.data
            elif x.node is not None:
                attributes["folded"] = x.node.code
            if x.label:
                attributes["name"] = x.label
            self.add_op("constant", [], attributes, {x: _format_type(x)}, Location())
