"""Folding scales, biases and activations into the node that makes their input."""

from collections import Counter

import numpy as np

from lowering.ir import FLOAT32
from lowering.tflite.ir import folding
from lowering.tflite.ir.emitter import Emitter
from lowering.tflite.ir.graph import Node, Subgraph, Value
from lowering.tflite.ir.grids import PLAIN_BYTES
from shape_inference import lt, product

ACTIVATION = "fusedActivationFunction"
ACTIVATIONS = {"RELU": 1, "RELU_N1_TO_1": 2, "RELU6": 3}
_WEIGHTED = frozenset({"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"})
_TAKES_ACTIVATION = _WEIGHTED | {"ADD", "SUB", "MUL", "AVERAGE_POOL_2D", "MAX_POOL_2D"}
_MOVES = frozenset({"DEPTH_TO_SPACE", "RESHAPE", "STRIDED_SLICE", "TRANSPOSE"})
_MOVES_BYTES = frozenset({"GATHER", "RESHAPE", "TRANSPOSE"})


def fuse(e: Emitter, main: Subgraph) -> None:
    """Fuse the nodes of `main` and of its control flow, in place."""
    subgraphs = list(main.walk())
    readers = Counter(value for subgraph in subgraphs for node in subgraph.nodes for value in node.inputs)
    readers.update(value for subgraph in subgraphs for value in subgraph.inputs + subgraph.outputs)
    for subgraph in subgraphs:
        for node in subgraph.nodes:
            _share_tied_weight(e, node, readers)
        subgraph.nodes = [node for node in subgraph.nodes if not _absorb(e, node, readers)]
        _move_bytes_first(subgraph, readers)


def _move_bytes_first(subgraph: Subgraph, readers: Counter[Value]) -> None:
    """Transpose and gather a camera's frame before it becomes floats, which are four times as large."""
    nodes: list[Node] = []
    for node in subgraph.nodes:
        nodes.append(node)
        widening = node.code in _MOVES_BYTES and node.inputs[0].made_by("DEQUANTIZE")
        if not widening or widening.inputs[0].grid != PLAIN_BYTES or node.inputs[0].constant:
            continue
        if readers[node.inputs[0]] > 1:
            continue
        (result,) = node.outputs
        moved = Value(PLAIN_BYTES.dtype, result.shape, node, grid=PLAIN_BYTES)
        node.inputs[0], node.outputs = widening.inputs[0], [moved]
        widening.inputs, widening.outputs, result.node = [moved], [result], widening
        nodes.remove(widening)
        nodes.append(widening)
    subgraph.nodes = nodes


def _share_tied_weight(e: Emitter, node: Node, readers: Counter[Value]) -> None:
    """Make a linear layer on the transpose of a stored matrix read that matrix, to store it only once."""
    if node.code == "FULLY_CONNECTED" and (transpose := node.inputs[1].made_by("TRANSPOSE")):
        x = node.inputs[0]
        matrix = transpose.inputs[0]
        if readers[matrix] and e.env.proves(lt(0, product(x.shape))):
            node.code = "BATCH_MATMUL"
            node.inputs = [x, matrix]
            node.options = {"adjY": False}
            readers[matrix] += 1


def _absorb(e: Emitter, node: Node, readers: Counter[Value]) -> bool:
    """Make an earlier node do the work of `node`. Return whether one could, so that `node` can go."""
    if node.code not in (*ACTIVATIONS, "ADD", "SUB", "MUL", "DIV"):
        return False
    x = node.inputs[0]
    result = node.outputs[0]
    chain = _producers(x, readers)
    if x.dtype != FLOAT32 or x.shape != result.shape or not chain:
        return False
    *moves, producer = chain
    if ACTIVATION in producer.options:
        return False
    if node.code in ACTIVATIONS:
        if producer.code not in _TAKES_ACTIVATION:
            return False
        producer.options[ACTIVATION] = ACTIVATIONS[node.code]
    elif not _absorb_affine(e, node, moves, producer, readers):
        return False
    chain[0].outputs = [result]
    result.node = chain[0]
    return True


def _producers(x: Value, readers: Counter[Value]) -> list[Node]:
    """Return the nodes that only move `x`, latest first, and then the one that computes it.

    The list is empty if anything else reads one of their results.
    """
    chain = []
    while x.node is not None and not x.constant and readers[x] == 1:
        chain.append(x.node)
        if x.node.code not in _MOVES:
            return chain
        x = x.node.inputs[0]
    return []


def _absorb_affine(
    e: Emitter, node: Node, moves: list[Node], producer: Node, readers: Counter[Value]
) -> bool:
    """Fold the constant that `node` adds or scales by into the bias and weight of `producer`.

    Return whether that was possible.
    """
    term = node.inputs[1]
    if (
        producer.code not in _WEIGHTED
        or not term.constant
        or not all(x.constant for x in producer.inputs[1:])
    ):
        return False
    weight, *bias = producer.inputs[1:]
    channels = producer.outputs[0].shape[-1]
    numbers = _per_channel(term, moves)
    if numbers is None or not np.isfinite(numbers).all():
        return False
    numbers = np.resize(numbers, channels)
    if node.code in ("ADD", "SUB"):
        start = bias[0] if bias else e.constant(np.zeros(channels, FLOAT32))
        bias = [e.binary(node.code, start, e.constant(numbers))]
    elif readers[weight] > 1 or (node.code == "DIV" and not numbers.all()):
        return False  # a scaled copy of a shared weight would be stored as well
    else:
        # The output channels are the last axis of a depthwise kernel, and the first of the others.
        along = [-1] if producer.code == "DEPTHWISE_CONV_2D" else [-1] + [1] * (weight.rank - 1)
        weight = e.binary(node.code, weight, e.constant(numbers.reshape(along)))
        bias = [e.binary(node.code, old, e.constant(numbers)) for old in bias]
    producer.inputs[1:] = [weight, *bias]
    return True


def _per_channel(term: Value, moves: list[Node]) -> np.ndarray | None:
    """Return the numbers of `term`, or None unless repeating them gives one per channel before `moves`."""
    if any(size != 1 for size in term.shape[:-1]):
        return None
    numbers = folding.contents(term).reshape(-1)
    return numbers if numbers.size == 1 or all(map(_keeps_channels, moves)) else None


def _keeps_channels(move: Node) -> bool:
    """Return whether an element's channel before `move` decides its channel afterwards."""
    before = move.inputs[0].shape
    after = move.outputs[0].shape
    if move.code == "TRANSPOSE":
        return folding.contents(move.inputs[1])[-1] == len(before) - 1
    if move.code == "STRIDED_SLICE":
        return before[-1] == after[-1]
    return bool(before) and isinstance(before[-1], int) and before[-1] % after[-1] == 0
