"""Checking that a TFLite graph is well formed, as `lowering.ir.verifier` does for StableHLO's."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lowering.ir.verifier import InvalidGraph

if TYPE_CHECKING:
    from lowering.tflite.ir.graph import Node, Subgraph, Value

_ARITHMETIC = "ADD SUB MUL DIV POW MAXIMUM MINIMUM FLOOR_DIV FLOOR_MOD CONCATENATION PACK".split()
_COMPARISONS = "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL".split()
_MOVES = "RESHAPE TRANSPOSE SLICE STRIDED_SLICE PAD PADV2 TILE BROADCAST_TO GATHER GATHER_ND".split()


def verify_subgraph(main: Subgraph) -> None:
    """Raise `InvalidGraph` unless each tensor is written once before it is read, and element types agree."""
    for subgraph in main.walk():
        written = set(subgraph.inputs)
        for node in subgraph.nodes:
            if not all(x.constant or x in written for x in node.inputs):
                raise InvalidGraph(f"{node.code} reads a tensor that is not written before it", node.location)
            if not written.isdisjoint(node.outputs):
                raise InvalidGraph(f"{node.code} writes a tensor a second time", node.location)
            if len({x.dtype for x in _of_one_type(node)}) > 1:
                types = f"{node.inputs} -> {node.outputs}"
                raise InvalidGraph(f"{node.code} mixes element types: {types}", node.location)
            written.update(node.outputs)
        if not written.issuperset(subgraph.outputs):
            raise InvalidGraph("a subgraph returns a tensor that it does not write")


def _of_one_type(node: Node) -> list[Value]:
    """Return the tensors of a node that must share their element type."""
    if node.code in _ARITHMETIC:
        return [*node.inputs, *node.outputs]
    if node.code in _COMPARISONS:
        return node.inputs
    if node.code in _MOVES:
        return [node.inputs[0], *node.outputs]
    if node.code == "SELECT_V2":
        return [*node.inputs[1:], *node.outputs]
    return []
