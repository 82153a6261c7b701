"""Ops that only move elements."""

import numpy as np

from lowering.ir import FLOAT32, INT32, Unsupported
from lowering.tflite.gpu.arithmetic import binary
from lowering.tflite.gpu.conformer import (
    Conformer,
    NeedsSizes,
    around,
    conforms,
    lifted,
    numbers,
    require_static,
    with_size,
)
from lowering.tflite.gpu.ports import RANK
from lowering.tflite.ir.graph import Node, Value
from shape_inference import Size, is_static, product


@conforms("RESHAPE")
def _reshape(k: Conformer, node: Node) -> Value:
    """Emit nothing, since each reader asks for the shape that it needs."""
    (old,) = node.inputs
    return k.of(old) if old.constant else k.values[old]


@conforms("BROADCAST_TO FILL")
def _broadcast(k: Conformer, node: Node) -> Value:
    source = node.inputs[1] if node.code == "FILL" else node.inputs[0]
    return k.expanded(source, node.outputs[0].shape)


@conforms("TRANSPOSE")
def _transpose(k: Conformer, node: Node) -> Value:
    old = node.inputs[0]
    order = numbers(node.inputs[1])
    spare = RANK - old.rank
    assert spare >= 0, "the legaliser splits a transpose of more axes"
    return k.transpose(k.of(old), [*range(spare), *(axis + spare for axis in order)])


@conforms("CONCATENATION")
def _concatenate(k: Conformer, node: Node) -> Value:
    if any(0 in x.shape for x in node.inputs):  # XNNPACK could not resize it: see `ir/copies.py`
        raise NeedsSizes
    axis = node.options["axis"]
    parts = [k.of(x, around(x.shape, axis)[0]) for x in node.inputs]
    return k.concatenate(parts, around(node.outputs[0].shape, axis)[1])


@conforms("STRIDED_SLICE")
def _slice(k: Conformer, node: Node) -> Value:
    old = node.inputs[0]
    wanted = node.outputs[0].shape
    end_mask = node.options.get("endMask", 0)
    limits = enumerate(zip(*map(numbers, node.inputs[1:]), strict=True))
    ranges = {
        axis: (start, None if end_mask & (1 << axis) else stop, step)
        for axis, (start, stop, step) in limits
        if wanted[axis] != old.shape[axis]
    }
    x = k.of(old)
    shape = old.shape
    if old.rank <= RANK:
        return k.sliced(x, {axis + RANK - old.rank: each for axis, each in ranges.items()}, lifted(wanted))
    for axis, each in ranges.items():
        view, place = around(shape, axis)
        x = k.sliced(k.reshape(x, view), {place: each}, with_size(view, place, wanted[axis]))
        shape = with_size(shape, axis, wanted[axis])
    return x


@conforms("PAD PADV2")
def _pad(k: Conformer, node: Node) -> Value:
    """Use the kernel for floats with a finite constant fill, which is all it takes, and else concatenate.

    It needs a barrier: the accelerator merges it into a pool, convolution or sum that follows, and forgets
    what the fill was.
    """
    e = k.e
    old, table, *given = node.inputs
    x = k.of(old)
    shape = old.shape
    widths = numbers(table)
    fill = given[0] if given else e.constant(0, old.dtype)
    # The fill is spelt in the shader, which may compute in float16. Concatenating needs fixed sizes.
    largest = float(np.finfo(np.float16 if is_static(*shape) else FLOAT32).max)
    if old.rank <= RANK and x.dtype == FLOAT32 and fill.number is not None and abs(fill.number) <= largest:
        table = e.integers([[0, 0]] * (RANK - old.rank) + widths)
        return k.fusion_barrier(k.op(node.code, [x, table, *given], lifted(node.outputs[0].shape)))
    for axis, (low, high) in enumerate(widths):
        if low or high:
            view, place = around(shape, axis)
            before = [k.tiled(k.of(fill), with_size(view, place, low))] if low else []
            after = [k.tiled(k.of(fill), with_size(view, place, high))] if high else []
            x = k.concatenate([*before, k.reshape(x, view), *after], place)
            shape = with_size(shape, axis, x.shape[place])
    return x


@conforms("REVERSE_V2")
def _reverse(k: Conformer, node: Node) -> Value:
    """Reverse one axis. The shader gets the last one wrong, so that is swapped with its neighbour."""
    (axis,) = numbers(node.inputs[1])
    view, place = around(node.inputs[0].shape, axis)
    given = k.of(node.inputs[0], view)
    x = k.as_number(given)
    swap = (0, 1, 3, 2)
    if place == 3:
        x = k.transpose(x, swap)
    x = k.op("REVERSE_V2", [x, k.e.integers([min(place, 2)])], x.shape)
    if place == 3:
        x = k.transpose(x, swap)
    return k.cast(x, given.dtype)


def gathered(k: Conformer, x: Value, indices: Value, axis: int) -> Value:
    """Return a gather whose indices are a runtime tensor, because LiteRT.js fails on constant ones."""
    count: Size = product(indices.shape)
    places = k.runtime(k.reshape(indices, (count,)))
    result = k.op("GATHER", [k.as_number(x), places], with_size(x.shape, axis, count), axis=axis)
    return k.cast(result, x.dtype)


@conforms("GATHER")
def _gather(k: Conformer, node: Node) -> Value:
    table, indices = node.inputs
    if node.options.get("batchDims"):  # a row of indices for each row of a matrix
        require_static(*table.shape)
        offsets = k.e.constant(np.arange(table.shape[0])[:, None] * table.shape[1], INT32)
        places = binary(k, "ADD", k.of(indices), k.of(offsets))
        return gathered(k, k.of(table, (1, 1, product(table.shape), 1)), places, 2)
    view, place = around(table.shape, node.options["axis"])
    return gathered(k, k.of(table, view), k.of(indices, (product(indices.shape),)), place)


@conforms("EMBEDDING_LOOKUP")
def _embedding(k: Conformer, node: Node) -> Value:
    rows, table = node.inputs
    return k.op(node.code, [k.of(rows, rows.shape), table], node.outputs[0].shape, FLOAT32)


@conforms("DYNAMIC_UPDATE_SLICE")
def _update_slice(k: Conformer, node: Node) -> Value:
    old, update, corner = node.inputs
    partial = [axis for axis in range(old.rank) if old.shape[axis] != update.shape[axis]]
    if old.rank == RANK:
        x = k.of(old)
        part = k.of(update)
        start = k.of(corner, (RANK,))
    elif len(partial) == 1:  # the other axes are written whole, so they can merge
        (axis,) = partial
        view, place = around(old.shape, axis)
        update_view, _ = around(update.shape, axis)
        at = k.sliced(k.of(corner), {3: (axis, axis + 1, 1)}, (1,) * RANK)
        start = binary(k, "MUL", at, k.of(k.e.integers(np.arange(RANK) == place)))
        x = k.of(old, view)
        part = k.of(update, update_view)
        start = k.reshape(start, (RANK,))
    elif old.rank < RANK:
        raise NeedsSizes  # the legaliser lifts a static one
    else:
        raise Unsupported(f"the GPU writes blocks of at most {RANK} axes", "merge some axes before this op")
    operands = [k.runtime(k.as_number(each)) for each in (x, part, start)]
    return k.cast(k.op(node.code, operands, x.shape), x.dtype)


@conforms("DEPTH_TO_SPACE")
def _depth_to_space(k: Conformer, node: Node) -> Value:
    if node.inputs[0].shape[0] != 1:  # the legaliser folds a static batch into the height
        raise NeedsSizes
    return k.op(node.code, [k.of(node.inputs[0])], node.outputs[0].shape, **node.options)
