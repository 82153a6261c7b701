"""Rewriting a float graph with the ops that have integer kernels in both tflite-micro and Arm's Vela."""

from collections.abc import Callable, Sequence

import numpy as np

from lowering.ir import BOOL, FLOAT32
from lowering.tflite.ir import folding
from lowering.tflite.ir.emitter import Emitter
from lowering.tflite.ir.graph import Node, Subgraph, Value
from lowering.tflite.legalize.movement import sliced
from lowering.tflite.profiles import Profile
from lowering.tflite.quant.plan import PICKS
from shape_inference import SizeEnv, product

MASKED = -200.0  # stands for the huge negative numbers of attention masks, which no grid can hold
_MASK_THRESHOLD = -1e4
_GELU_SLOPE = 1.702  # x * sigmoid(slope * x) is within 0.021 of GELU
_MOST_PARTS = 10  # of a concatenation in tflite-micro

_REWRITES: dict[str, Callable[..., Value | None]] = {}


def _rewrites(code: str) -> Callable[[Callable[..., Value | None]], object]:
    return lambda function: _REWRITES.setdefault(code, function)


def respell(main: Subgraph, sizes: SizeEnv, profile: Profile) -> Subgraph:
    """Return `main` in ops that have integer kernels."""
    e = Emitter(sizes, profile)
    e.sizes.read_dims(main.inputs)
    values = {x: x for x in main.inputs}
    scores = _score_nodes(main)
    for node in main.nodes:
        e.location = node.location
        inputs = [values.get(x, x) for x in node.inputs]
        if node in scores:
            inputs = [_with_finite_masks(e, x) for x in inputs]
        applies = node.outputs[0].dtype == FLOAT32 or node.code in ("MINIMUM", "REDUCE_ANY")
        replacement = None
        if applies and node.code in _REWRITES:
            replacement = _REWRITES[node.code](e, node, *inputs)
        if node.code == "NOT_EQUAL" and node.inputs[0].node in scores and inputs[1].number == -np.inf:
            # This is attention's test for a row that is masked as a whole.
            replacement = e.binary("GREATER", inputs[0], MASKED / 2)
        if replacement is None:
            node.inputs = inputs
            e.nodes.append(node)
        else:
            values[node.outputs[0]] = replacement
    return e.finish(main.inputs, [values.get(x, x) for x in main.outputs])


def _score_nodes(main: Subgraph) -> set[Node]:
    """Return the nodes that scale, mask and move the input of a softmax."""
    found = set()
    wanted = {node.inputs[0] for node in main.nodes if node.code == "SOFTMAX"}
    for node in reversed(main.nodes):
        if node.code in PICKS | {"ADD", "MUL"} and node.outputs[0] in wanted:
            found.add(node)
            wanted.update(node.inputs)
    return found


def _with_finite_masks(e: Emitter, x: Value) -> Value:
    """Return `x`, with `MASKED` for the huge negative numbers if it is a constant."""
    if not x.constant or x.dtype != FLOAT32:
        return x
    array = folding.contents(x)
    is_mask = array <= _MASK_THRESHOLD
    if not is_mask.any():
        return x
    return e.constant(np.where(is_mask, MASKED, array), FLOAT32)


@_rewrites("DIV")
def _divide(e: Emitter, node: Node, x: Value, y: Value) -> Value | None:
    if y.constant:
        return e.binary("MUL", x, e.binary("DIV", 1, y))
    if root := y.made_by("SQRT"):
        return e.binary("MUL", x, e.unary("RSQRT", root.inputs[0]))
    if y.span[0] >= 0:
        half = e.unary("RSQRT", y)
        return e.binary("MUL", e.binary("MUL", x, half), half)
    return None


@_rewrites("GELU")
def _gelu(e: Emitter, node: Node, x: Value) -> Value:
    return e.binary("MUL", x, e.unary("LOGISTIC", e.binary("MUL", x, _GELU_SLOPE)))


@_rewrites("RELU_N1_TO_1")
def _clamp(e: Emitter, node: Node, x: Value) -> Value:
    return e.binary("MINIMUM", e.binary("MAXIMUM", x, -1), 1)


@_rewrites("MINIMUM")
def _clamp_of_positions(e: Emitter, node: Node, x: Value, last: Value) -> Value | None:
    """Return `arange(n)` for `minimum(arange(n), n - 1)`, as indexing makes it. That needs no size."""
    view = x.made_by("RESHAPE")
    positions = (view.inputs[0] if view else x).made_by("RANGE")
    less = last.made_by("ADD")
    if positions and less and less.inputs[0] is positions.inputs[1] and less.inputs[1].number == -1:
        return x
    return None


@_rewrites("CAST")
def _cast(e: Emitter, node: Node, x: Value) -> Value | None:
    earlier = x.made_by("CAST")
    source = earlier.inputs[0] if earlier else x
    if BOOL in (x.dtype, source.dtype):
        return e.select(x if x.dtype == BOOL else source, e.constant(1, FLOAT32), e.constant(0, FLOAT32))
    return x if x.dtype == FLOAT32 else None


@_rewrites("REDUCE_ANY")
def _any(e: Emitter, node: Node, x: Value, axes: Value) -> Value:
    none = e.op("REDUCE_ALL", [e.unary("LOGICAL_NOT", x), axes], node.outputs[0].shape, **node.options)
    return e.unary("LOGICAL_NOT", none)


@_rewrites("DEPTH_TO_SPACE")
def _depth_to_space(e: Emitter, node: Node, x: Value) -> Value:
    batch, height, width, channels = x.shape
    block = node.options["blockSize"]
    rows = e.reshape(x, (batch * height, width, block, channels // block))
    return e.reshape(e.transpose(rows, [0, 2, 1, 3]), node.outputs[0].shape)


@_rewrites("BROADCAST_TO")
def _broadcast(e: Emitter, node: Node, x: Value, shape: Value) -> Value | None:
    if not shape.constant:
        return None
    growth = [1 if old == new else new for old, new in zip(x.shape, node.outputs[0].shape, strict=True)]
    return e.binary("ADD", x, e.constant(np.zeros(growth, FLOAT32)))


def _joined(e: Emitter, parts: Sequence[Value], axis: int) -> Value:
    """Return `parts` concatenated in rounds, so that no node has more inputs than its kernel takes."""
    while len(parts) > 1:
        parts = [e.concatenate(parts[i : i + _MOST_PARTS], axis) for i in range(0, len(parts), _MOST_PARTS)]
    return parts[0]


@_rewrites("CONCATENATION")
def _concatenate(e: Emitter, node: Node, *parts: Value) -> Value | None:
    return _joined(e, parts, node.options["axis"]) if len(parts) > _MOST_PARTS else None


@_rewrites("REVERSE_V2")
def _reverse(e: Emitter, node: Node, x: Value, axes: Value) -> Value | None:
    axis = axes.number
    count = x.shape[axis]
    if not isinstance(count, int):
        return None
    return _joined(e, [sliced(e, x, {axis: (i, i + 1, 1)}) for i in reversed(range(count))], axis)


@_rewrites("EMBEDDING_LOOKUP")
def _lookup(e: Emitter, node: Node, rows: Value, table: Value) -> Value:
    return e.gather(table, rows)


@_rewrites("MEAN")
def _mean(e: Emitter, node: Node, x: Value, axes: Value) -> Value | None:
    """Merge the pixels into one axis. Vela averages over channels only if another axis has size 1."""
    if x.rank != 4 or axes.number != 3:
        return None
    rows = e.reshape(x, (1, product(x.shape[:3]), 1, x.shape[3]))
    return e.reshape(e.reduce("MEAN", rows, [3]), node.outputs[0].shape)
