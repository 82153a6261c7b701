"""Making a graph return what its layers take as input, also from inside loops and branches."""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from lowering.ir import FLOAT32, INT32
from lowering.tflite.ir.graph import Node, Subgraph, Value
from shape_inference import Shape, product

_KEPT_ROWS = 1024  # by a loop or a branch in one call, since its results must have a fixed size


class Tap(NamedTuple):
    """An extra output, and the layers that read it. Rows of zeros in it may be filler."""

    value: Value
    layers: list[Node]


def tapped(subgraph: Subgraph, layers: Collection[Node]) -> tuple[Subgraph, list[Tap]]:
    """Return a graph with a further output for each tap, and those taps. `subgraph` stays as it is."""
    nodes, taps = _with_taps(subgraph, layers)
    return Subgraph(subgraph.inputs, nodes, [*subgraph.outputs, *(tap.value for tap in taps)]), taps


def _with_taps(subgraph: Subgraph, layers: Collection[Node]) -> tuple[list[Node], list[Tap]]:
    nodes = []
    readers: dict[Value, list[Node]] = {}
    taps = []
    for node in subgraph.nodes:
        if node in layers and node.code == "FULLY_CONNECTED":
            readers.setdefault(node.inputs[0], []).append(node)
        elif node in layers:  # each convolution takes its own patches of the image
            taps.append(Tap(node.inputs[0], [node]))
        if node.code in ("WHILE", "IF"):
            control, inner = _carrying_rows(node, layers)
            nodes.append(control)
            taps += inner
        else:
            nodes.append(node)
    return nodes, [*taps, *map(Tap._make, readers.items())]


def _carrying_rows(node: Node, layers: Collection[Node]) -> tuple[Node, list[Tap]]:
    """Return a loop or a branch that carries a matrix for each tap inside, with the latest rows on top."""
    bodies = [key for key in node.subgraphs if key != "condSubgraphIndex"]
    copies = {
        key: Subgraph(list(each.inputs), each.nodes, list(each.outputs))
        for key, each in node.subgraphs.items()
    }
    new = dataclasses.replace(node, inputs=list(node.inputs), outputs=list(node.outputs), subgraphs=copies)
    taps = []
    for key in bodies:
        body = copies[key]
        body.nodes, inner = _with_taps(body, layers)
        for x, readers in inner:
            if readers[0].code != "FULLY_CONNECTED":
                continue
            shape = _KEPT_ROWS, x.shape[-1]
            new.inputs.append(_constant(np.zeros(shape, FLOAT32)))
            new.outputs.append(Value(FLOAT32, shape, new))
            taps.append(Tap(new.outputs[-1], readers))
            for other, copy in copies.items():
                copy.inputs.append(carried := Value(FLOAT32, shape))
                if other in bodies:
                    copy.outputs.append(_on_top(x, carried, body, node) if other == key else carried)
    return new, taps


def _on_top(x: Value, carried: Value, body: Subgraph, owner: Node) -> Value:
    """Add the nodes that put the rows of `x` on top of `carried`, and drop as many at its end."""

    def add(code: str, inputs: list[Value], shape: Shape, **options: int) -> Value:
        node = Node(code, inputs, options, owner.location)
        node.outputs.append(Value(FLOAT32, shape, node))
        body.nodes.append(node)
        return node.outputs[0]

    count, width = product(x.shape[:-1]), x.shape[-1]
    rows = add("RESHAPE", [x, _constant(np.array([-1, width], INT32))], (count, width))
    joined = add("CONCATENATION", [rows, carried], (count + _KEPT_ROWS, width), axis=0)
    limits = [_constant(np.array(pair, INT32)) for pair in ((0, 0), carried.shape, (1, 1))]
    return add("STRIDED_SLICE", [joined, *limits], carried.shape)


def _constant(array: np.ndarray) -> Value:
    return Value(array.dtype, array.shape, data=array, constant=True, known_at_allocation=True)
