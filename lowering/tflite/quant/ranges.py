"""Finding the ops whose results must not be rounded to one grid."""

from collections.abc import Mapping

from lowering.tflite.ir.graph import Node, Span, Subgraph, Value
from lowering.tflite.quant.plan import LAYERS, PICKS, float_inputs, is_fixed

_MOST_RATIO = 8  # between the widths of ranges that share a grid; the narrow one keeps 32 of 256 levels


def better_in_float(main: Subgraph, ranges: Mapping[Value, Span]) -> set[Node]:
    """Return the nodes for which integers would cost accuracy and gain next to nothing."""
    return _joins_of_unlike_ranges(main, ranges) | _after_the_layers(main)


def _varying(node: Node) -> list[Value]:
    return [x for x in float_inputs(node) if not is_fixed(x)]


def _joins_of_unlike_ranges(main: Subgraph, ranges: Mapping[Value, Span]) -> set[Node]:
    """Such as boxes and scores. A join that only layers read does not count, since they round it anyway."""
    needed = {x for node in main.nodes if node.code not in (*LAYERS, "SHAPE") for x in node.inputs}
    needed.update(main.outputs)
    found = set()
    for node in main.nodes:
        if node.code in PICKS and node.outputs[0] in needed:
            spans = [ranges[x] for x in _varying(node) if x in ranges]
            widths = [high - low for low, high in spans if high > low]
            if widths and max(widths) > _MOST_RATIO * min(widths):
                found.add(node)
    return found


def _after_the_layers(main: Subgraph) -> set[Node]:
    """Return the arithmetic that makes float outputs from the last layers' results, as decoding boxes does.

    Nothing averages its errors out. Ops that only move or pick the elements of one tensor have none.
    """
    found = set()
    rounded: set[Value] = set()  # the tensors that reach a layer, or a port of integers
    for node in reversed(main.nodes):
        if node.code in (*LAYERS, "QUANTIZE") or (node.code != "SHAPE" and rounded & set(node.outputs)):
            rounded.update(node.inputs)
        elif node.code not in PICKS or len(_varying(node)) > 1:
            found.add(node)
    return found if rounded else set()
