"""Keeping LiteRT's own kernels from overwriting a tensor that is still needed.

Its memory planner lets some ops write over an input that has one reader, and lets a reshape share its
input's memory. It counts the readers of that input and of the memory's first owner, but of no tensor between.
A file for any target may run on those kernels, as a whole or in part.
"""

import dataclasses
from collections import Counter

import numpy as np

from lowering.ir import INT32
from lowering.tflite.ir.graph import Node, Subgraph, Value
from lowering.tflite.profiles import Profile

_VIEWS = ("RESHAPE", "BITCAST")
# How many of its first inputs each may write over.
_WRITERS = {"ADD": 2, "SUB": 2, "MUL": 2, "DIV": 2, "SOFTMAX": 1, "DYNAMIC_UPDATE_SLICE": 1}


def guard_shared_memory(subgraph: Subgraph, profile: Profile) -> Subgraph:
    """Return a graph in which each such input has a second reader, or else is a copy."""
    readers = Counter([*subgraph.outputs, *(x for node in subgraph.nodes for x in node.inputs)])
    data_readers = readers - Counter(node.inputs[0] for node in subgraph.nodes if node.code == "SHAPE")
    makers = {x: node for node in subgraph.nodes for x in node.outputs}
    nodes = []
    for node in subgraph.nodes:
        inputs = list(node.inputs)
        for place, x in enumerate(node.inputs[: _WRITERS.get(node.code, 0)]):
            if readers[x] > 1 or not _views_a_needed_tensor(x, makers, data_readers):
                continue
            if profile.overwrite_guard == "SHAPE":
                nodes.append(_second_reader(x, node))
            else:
                nodes.append(_copy(x, node, profile))
                inputs[place] = nodes[-1].outputs[0]
        inner = {key: guard_shared_memory(each, profile) for key, each in node.subgraphs.items()}
        nodes.append(dataclasses.replace(node, inputs=inputs, subgraphs=inner))
    return Subgraph(subgraph.inputs, nodes, subgraph.outputs)


def _views_a_needed_tensor(x: Value, makers: dict[Value, Node], readers: Counter[Value]) -> bool:
    while x in makers and makers[x].code in _VIEWS:
        x = makers[x].inputs[0]
        if readers[x] > 1 and x in makers and makers[x].code in (*_VIEWS, *_WRITERS):
            return True
    return False


def _second_reader(x: Value, writer: Node) -> Node:
    """Return a SHAPE of `x`, which counts as a reader and copies nothing."""
    node = Node("SHAPE", [x], {"outType": 2}, writer.location, is_check=True)
    node.outputs = [Value(INT32, (x.rank,), node, known_at_allocation=True)]
    return node


def _copy(x: Value, writer: Node, profile: Profile) -> Node:
    if profile.overwrite_guard == "TILE":
        once = Value(INT32, (x.rank,), data=np.ones(x.rank, INT32), constant=True, known_at_allocation=True)
        node = Node("TILE", [x, once], {}, writer.location)
    else:
        node = Node("QUANTIZE" if x.grid else "CAST", [x], {}, writer.location)
    node.outputs = [Value(x.dtype, x.shape, node, grid=x.grid)]
    return node
