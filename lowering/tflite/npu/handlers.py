"""Each op on padded tensors. One that reads across a padded axis masks that axis first."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lowering.ir import BOOL, Unsupported
from lowering.tflite.ir import folding
from lowering.tflite.ir.emitter import COMPARISONS
from lowering.tflite.ir.graph import Node, Value
from lowering.tflite.legalize.windows import SAME
from lowering.tflite.npu.layouts import COMPUTES_WITH_SIZES, ONE_SIZE, Layout
from lowering.tflite.npu.masks import constant, grid_of, levels
from lowering.tflite.npu.padder import Padded, Padder, pads
from shape_inference import Shape, Size, floordiv, is_static, names_in, product
from shape_inference.windows import window_extent

_MOST_ROWS = 8  # that are picked from the end of an axis, or put there, one by one
_MOVING_START = "an NPU cannot slice from a position that depends on sizes"
_MOVING_PAD = "an NPU cannot pad in front by an amount that depends on sizes"


def _numbers(x: Value) -> Any:
    if not x.constant:
        raise Unsupported(COMPUTES_WITH_SIZES, ONE_SIZE)
    return folding.contents(x).tolist()


def _known_numbers(vector: Value) -> list[int | None]:
    """Return the elements of a vector of sizes, with None for those that are computed."""
    if vector.constant:
        return folding.contents(vector).ravel().tolist()
    if node := vector.made_by("CONCATENATION", "RESHAPE"):
        parts = node.inputs[:1] if node.code == "RESHAPE" else node.inputs
        return [number for part in parts for number in _known_numbers(part)]
    return [None] * product(vector.shape)


def _extreme(x: Value, *, is_lowest: bool) -> int:
    if x.dtype == BOOL or x.is_float:
        return int(not is_lowest)  # floats are constants, which cannot be masked anyway
    return int(np.iinfo(x.dtype).min if is_lowest else np.iinfo(x.dtype).max)


def _broadcast_axes(
    p: Padder, operands: Sequence[tuple[Shape, Sequence[Layout]]], shape: Shape
) -> list[Layout]:
    found = []
    for axis in range(-len(shape), 0):
        given = [layouts[axis] for own, layouts in operands if len(own) >= -axis and own[axis] != 1]
        found.append(p.layouts.common(given) if given else p.layouts.any_for(shape[axis]))
    return found


@pads("ABS ADD CAST CEIL COS DEQUANTIZE DIV ELU EXP FLOOR FLOOR_DIV FLOOR_MOD HARD_SWISH LEAKY_RELU LOG")
@pads("LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC MAXIMUM MINIMUM MUL NEG POW PRELU QUANTIZE RELU RELU6")
@pads("ROUND SELECT_V2 SIGN SIN SQRT SUB TANH " + " ".join(COMPARISONS))
def _elementwise(p: Padder, node: Node) -> Padded:
    divisor = node.inputs[-1]
    if node.code.startswith("FLOOR_") and not p.of(divisor).constant and not is_static(*divisor.shape):
        raise Unsupported("it could divide by a 0 in the padding", ONE_SIZE)
    result = p.copy(node)
    return result, _broadcast_axes(p, [(x.shape, p.axes(x)) for x in node.inputs], node.outputs[0].shape)


@pads("RSQRT")
def _inverse_root(p: Padder, node: Node) -> Padded:
    """Its kernel fails on a negative number, which the padding could hold."""
    (old,) = node.inputs
    x = p.of(old)
    if x.grid and grid_of(x).zero > np.iinfo(x.dtype).min:
        x = p.filled(old, range(old.rank))
    return p.copy(node, x), p.axes(old)


# Making and moving tensors


@pads("RANGE")
def _range(p: Padder, node: Node) -> Padded:
    (old,) = node.outputs
    layout = p.layouts.plain(old.shape[0])
    return constant(_numbers(node.inputs[0]) + np.arange(len(layout)) * _numbers(node.inputs[2])), [layout]


@pads("BROADCAST_TO FILL")
def _broadcast(p: Padder, node: Node) -> Padded:
    (result,) = node.outputs
    old = node.inputs[node.code == "FILL"]
    x = p.of(old)
    shape = p.layouts.padded(result.shape)
    axes = _broadcast_axes(p, [(old.shape, p.axes(old))], result.shape)
    x = p.m.reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
    if x.constant or not x.grid:
        return p.m.op("BROADCAST_TO", [x, constant(shape)], shape, x), axes
    growth = [1 if own == size else size for own, size in zip(x.shape, shape, strict=True)]
    return p.m.binary("ADD", x, levels(np.full(growth, grid_of(x).zero), grid_of(x)), x), axes


@pads("RESHAPE")
def _reshape(p: Padder, node: Node) -> Padded:
    old, shape = node.inputs[0], node.outputs[0].shape
    axes = p.layouts.reshaped(p.axes(old), old.shape, shape)
    return p.m.reshape(p.of(old), p.layouts.padded(shape)), axes


@pads("TRANSPOSE")
def _transpose(p: Padder, node: Node) -> Padded:
    layouts = p.axes(node.inputs[0])
    return p.copy(node), [layouts[axis] for axis in _numbers(node.inputs[1])]


@pads("STRIDED_SLICE")
def _slice(p: Padder, node: Node) -> Padded:
    old, (result,) = node.inputs[0], node.outputs
    x = p.of(old)
    layouts = p.axes(old)
    strides = _numbers(node.inputs[3])
    starts = []
    for axis, start in enumerate(_known_numbers(node.inputs[1])):
        if start is None:
            raise Unsupported(_MOVING_START, ONE_SIZE)
        size = result.shape[axis]
        if start < 0 and not is_static(old.shape[axis]):
            x = _from_the_end(p, node, x, axis, start, strides[axis])
            start, strides[axis], layouts[axis] = 0, 1, p.layouts.plain(size)
        elif p.is_plain(old, axis):
            start %= x.shape[axis]
            layouts[axis] = p.layouts.plain(size)
        else:
            # Only positions that are always true keep their numbers.
            reaches_end = strides[axis] == 1 and p.layouts.sizes.equal(start + size, old.shape[axis])
            stop = start if reaches_end else start + (size - 1) * strides[axis] + 1
            if not isinstance(stop, int) or p.layouts.has_padding(layouts[axis][:stop]):
                p.require_plain(old, [axis])
            layouts[axis] = layouts[axis][start:] if reaches_end else p.layouts.plain(size)
        starts.append(start)
    shape = p.layouts.padded(result.shape)
    stops = [start + (size - 1) * step + 1 for start, size, step in zip(starts, shape, strides, strict=True)]
    if x.shape != shape:
        x = p.m.op("STRIDED_SLICE", [x, *map(constant, (starts, stops, strides))], shape, x)
    return x, layouts


def _from_the_end(p: Padder, node: Node, x: Value, axis: int, start: int, stride: int) -> Value:
    """Return rows that are counted from the true end. Each is the sum of all rows, with the others masked."""
    size, count = node.inputs[0].shape[axis], node.outputs[0].shape[axis]
    p.require_plain(node.inputs[0], [axis])
    if not isinstance(count, int) or count > _MOST_ROWS or not x.grid or x.constant:
        raise Unsupported(_MOVING_START, ONE_SIZE)
    masked = (p.m.only_at(x, axis, size, start + row * stride, x.shape[axis]) for row in range(count))
    return _joined(p, [p.m.reduce("SUM", each, [axis], x) for each in masked], axis)


def _joined(p: Padder, parts: Sequence[Value], axis: int) -> Value:
    first = parts[0]
    shape = (*first.shape[:axis], sum(x.shape[axis] for x in parts), *first.shape[axis + 1 :])
    return p.m.op("CONCATENATION", parts, shape, first, axis=axis) if len(parts) > 1 else first


@pads("CONCATENATION")
def _concatenate(p: Padder, node: Node) -> Padded:
    """The padding of a part stays behind it, unless only a few rows follow, as when an edge is repeated."""
    axis = node.options["axis"]
    olds = [x for x in node.inputs if x.shape[axis] != 0]  # Vela crashes on an empty part
    parts = list(map(p.of, olds))
    columns = enumerate(zip(*map(p.axes, olds), strict=True))
    layouts = [np.concatenate(each) if other == axis else p.layouts.common(each) for other, each in columns]
    size = node.outputs[0].shape[axis]
    varying = [place for place, x in enumerate(olds) if not is_static(x.shape[axis])]
    if len(varying) == 1 and p.is_plain(olds[varying[0]], axis):
        split = varying[0] + 1
        rows = sum(x.shape[axis] for x in parts[split:])
        if 0 < rows <= _MOST_ROWS and parts[0].grid and not parts[split - 1].constant:
            front = _joined(p, [*parts[: split - 1], p.filled(olds[split - 1], [axis])], axis)
            layouts[axis] = p.layouts.plain(size)
            return _with_rows(p, front, _joined(p, parts[split:], axis), axis, size), layouts
    return _joined(p, parts, axis), layouts


def _with_rows(p: Padder, front: Value, rows: Value, axis: int, size: Size) -> Value:
    """Return `front`, whose padding is 0, with `rows` behind its true end, which makes `size` in all."""
    m = p.m
    count = rows.shape[axis]
    shape = (*front.shape[:axis], front.shape[axis] + count, *front.shape[axis + 1 :])
    widths = [(0, count if other == axis else 0) for other in range(front.rank)]
    total = m.op("PAD", [front, constant(widths)], shape, front)
    one = (*shape[:axis], 1, *shape[axis + 1 :])
    for place in range(count):
        starts = np.array([place if other == axis else 0 for other in range(front.rank)])
        limits = map(constant, (starts, starts + one, [1] * front.rank))
        row = m.op("STRIDED_SLICE", [rows, *limits], one, rows) if count > 1 else rows
        total = m.binary("ADD", total, m.only_at(row, axis, size, place - count, shape[axis]), total)
    return total


@pads("PAD PADV2")
def _pad(p: Padder, node: Node) -> Padded:
    old, table, *fill = node.inputs
    shape = p.layouts.padded(node.outputs[0].shape)
    numbers = _known_numbers(table)
    lows = [low for low in numbers[::2] if low is not None]
    if len(lows) < old.rank:
        raise Unsupported(_MOVING_PAD, ONE_SIZE)
    level = int(_numbers(p.m.reshape(p.of(fill[0]), ()))) if fill and not old.is_float else None
    x = p.filled(old, [axis for axis, high in enumerate(numbers[1::2]) if high != 0], level)
    widths = [(low, size - own - low) for low, size, own in zip(lows, shape, x.shape, strict=True)]
    axes = p.resized(node, [axis for axis in range(old.rank) if numbers[2 * axis : 2 * axis + 2] != [0, 0]])
    return p.copy(node, x, constant(widths)) if np.any(widths) else x, axes


@pads("GATHER")
def _gather(p: Padder, node: Node) -> Padded:
    table, indices = node.inputs
    axis = node.options["axis"]
    if node.options.get("batchDims") and not is_static(*table.shape, *indices.shape):
        raise Unsupported("an NPU cannot gather along a padded axis, row by row", ONE_SIZE)
    p.require_plain(table, [axis])
    places = p.of(indices)
    if not places.constant:  # the padding could hold an index that is out of range
        places = p.filled(indices, range(indices.rank))
    layouts = p.axes(table)
    own = p.axes(indices)[node.options.get("batchDims", 0) :]
    return p.copy(node, p.of(table), places), [*layouts[:axis], *own, *layouts[axis + 1 :]]


@pads("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR")
def _resize(p: Padder, node: Node) -> Padded:
    old, (result,) = node.inputs[0], node.outputs
    sizes = p.layouts.sizes
    for before, after in zip(old.shape[1:3], result.shape[1:3], strict=True):
        factor = sizes.simplify(floordiv(after, before))
        is_whole = isinstance(factor, int) and sizes.equal(factor * before, after)
        repeats = is_whole and node.code != "RESIZE_BILINEAR" and not node.options["alignCorners"]
        if not (is_static(before, after) or repeats):
            reason = "an NPU can resize a padded image only by a whole factor, and bilinearly only by 2"
            raise Unsupported(reason, ONE_SIZE)
    size = constant(p.layouts.padded(result.shape[1:3]))
    return p.copy(node, p.of(old), size), p.resized(node, [1, 2])


# Reading across axes


@pads("AVERAGE_POOL_2D CONV_2D DEPTHWISE_CONV_2D MAX_POOL_2D")
def _windows(p: Padder, node: Node) -> Padded:
    """With VALID padding, a true window holds only true elements."""
    old = node.inputs[0]
    x = p.of(old)
    if node.options["padding"] == SAME:
        axes = [axis for axis in (1, 2) if _overhangs(p, node, axis)]
        x = p.filled(old, axes, _extreme(x, is_lowest=True) if node.code == "MAX_POOL_2D" else None)
    return p.copy(node, x), p.resized(node, [1, 2, 3])


def _overhangs(p: Padder, node: Node, axis: int) -> bool:
    """Return whether SAME padding lets a true window reach into the padding of `axis`."""
    options = node.options
    side, word = ("H", "Height") if axis == 1 else ("W", "Width")
    kernel = options.get(f"filter{word}") or node.inputs[1].shape[axis]
    extent = window_extent(kernel, options.get(f"dilation{side}Factor", 1))
    size = node.inputs[0].shape[axis]
    for name in names_in(size):
        missing = (node.outputs[0].shape[axis] - 1) * options[f"stride{side}"] + extent - size
        totals = np.maximum(p.layouts.along(missing, name), 0)
        if np.ptp(totals // 2):
            fix = f"declare the size as a multiple of the strides, as in 32 * Dim(...), or {ONE_SIZE}"
            raise Unsupported(_MOVING_PAD, fix)
        if totals.any():
            return True
    return False


@pads("FULLY_CONNECTED")
def _fully_connected(p: Padder, node: Node) -> Padded:
    return p.copy(node), p.resized(node, [node.inputs[0].rank - 1])


@pads("BATCH_MATMUL")
def _batch_matmul(p: Padder, node: Node) -> Padded:
    x, y = node.inputs
    left, right = p.axes(x), p.axes(y)
    depth, columns = (y.rank - 1, y.rank - 2) if node.options["adjY"] else (y.rank - 2, y.rank - 1)
    p.layouts.common([left[-1], right[depth]])
    operands = (p.filled(x, [x.rank - 1]), p.of(y)) if p.of(y).constant else (p.of(x), p.filled(y, [depth]))
    batches = [(x.shape[:-2], left[:-2]), (y.shape[:-2], right[:-2])]
    return p.copy(node, *operands), [
        *_broadcast_axes(p, batches, node.outputs[0].shape[:-2]),
        left[-2],
        right[columns],
    ]


@pads("SOFTMAX")
def _softmax(p: Padder, node: Node) -> Padded:
    (old,) = node.inputs
    axes = p.padded_axes(old, [old.rank - 1])
    return p.copy(node, p.m.scores(p.of(old), axes) if axes else p.of(old)), p.axes(old)


@pads("CUMSUM")
def _cumsum(p: Padder, node: Node) -> Padded:
    return p.copy(node), p.resized(node, [_numbers(node.inputs[1])])


@pads("ARG_MAX ARG_MIN MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN SUM")
def _reduce(p: Padder, node: Node) -> Padded:
    old, (result,) = node.inputs[0], node.outputs
    axes = np.ravel(_numbers(node.inputs[1])).tolist()
    layouts = [p.layouts.plain(1) if axis in axes else each for axis, each in enumerate(p.axes(old))]
    if result.rank < old.rank:
        layouts = [each for axis, each in enumerate(layouts) if axis not in axes]
    if node.code.startswith("ARG"):
        p.require_plain(old, axes)
    if node.code == "MEAN" and p.padded_axes(old, axes) and old.grid:
        count = product(old.shape[axis] for axis in axes)
        mean = p.m.mean(p.of(old), {axis: p.axes(old)[axis] for axis in axes}, count, grid_of(result))
        return p.m.reshape(mean, p.layouts.padded(result.shape)), layouts
    level = None if node.code == "SUM" else _extreme(old, is_lowest=node.code.endswith(("MAX", "ANY")))
    return p.copy(node, p.filled(old, axes, level)), layouts
