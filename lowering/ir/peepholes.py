"""Local simplifications, applied as each op is added. All of them are exact."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from lowering.ir import dtypes
from lowering.ir.comparisons import COMPARE_NUMBERS
from lowering.ir.dtypes import BOOL, INT32, INT64
from lowering.ir.graph import Op, Tensor
from lowering.ir.ops import Trait
from shape_inference import Shape, is_static

if TYPE_CHECKING:
    from lowering.ir.builder import Builder

_ON_INTEGERS: Mapping[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.floordiv,
    "remainder": operator.mod,
    "maximum": max,
    "minimum": min,
    "and": operator.and_,
    "or": operator.or_,
    **COMPARE_NUMBERS,
}


def splat_value(x: Tensor) -> np.ndarray | None:
    """The one number, as a 0-d array, that fills `x`, if it is a constant that is no weight."""
    op = x.op
    while op is not None and op.has(Trait.REARRANGES):
        op = op.operands[0].op
    if op is None or op.name != "constant" or op.attributes["name"] or op.attributes["value"].size != 1:
        return None
    return op.attributes["value"].reshape(())


def simplified(b: Builder, op: Op, dtype: np.dtype, shape: Shape) -> Tensor | None:
    """A simpler way to compute `op`'s result, or None."""
    if not op.operands:
        if op.name == "size" and isinstance(op.attributes["size"], int):
            return b.constant(op.attributes["size"], dtype)
        return None
    x, attributes = op.operands[0], op.attributes
    if op.name == "broadcast_in_dim" and x.rank == 0 and shape:
        return None
    if _is_identity(b, op, dtype, shape):
        return x
    if 0 in shape:
        return b.full(shape, 0, dtype)
    if any(0 in operand.shape for operand in op.operands):
        return _from_empty(b, op, dtype, shape)
    if (op.has(Trait.REARRANGES) or op.name == "convert") and (value := splat_value(x)) is not None:
        return b.full(shape, value, dtype)
    if op.name == "select" and (value := splat_value(x)) is not None:
        return op.operands[1 if value else 2]
    if op.name == "reduce" and dtype == BOOL and all(x.shape[axis] == 1 for axis in attributes["axes"]):
        return b.reshape(x, shape)  # so that `any` and `all` of one flag are one test
    if not shape and (number := _folded(op)) is not None:
        return b.constant(number, dtype)
    if x.op is not None and x.op.name == op.name:
        inner, before = x.op.operands[0], x.op.attributes
        if op.name == "reshape":
            return b.apply("reshape", [inner], shape=shape)
        if op.name == "transpose":
            return b.transpose(inner, [before["permutation"][axis] for axis in attributes["permutation"]])
        if op.name == "broadcast_in_dim":
            return b.broadcast(inner, shape, [attributes["dims"][axis] for axis in before["dims"]])
        if op.name == "slice" and is_static(*shape) and (both := _as_one_crop(b, x.op, op)) is not None:
            return both
    if op.name in ("real", "imag") and (parts := x.made_by("complex")):
        return parts.operands[op.name == "imag"]
    return None


def _as_one_crop(b: Builder, first: Op, second: Op) -> Tensor | None:
    """Join the slices of a window that moves, so that paths which cut different axes have the same op."""
    corners = first.attributes["start"], second.attributes["start"]
    if is_static(*corners[0], *corners[1]) or {*first.attributes["stride"], *second.attributes["stride"]} != {
        1
    }:
        return None
    starts, limits = (
        list(map(operator.add, corners[0], second.attributes[key])) for key in ("start", "limit")
    )
    return b.slice(first.operands[0], starts, limits)


def _folded(op: Op) -> int | None:
    """Arithmetic on sizes that have become numbers, so that the branches and sizes behind it are known."""
    function = _ON_INTEGERS.get(op.attributes["direction"] if op.name == "compare" else op.name)
    if function is None or op.operands[0].element not in (INT32, INT64, BOOL):
        return None
    values = [splat_value(x) for x in op.operands]
    if any(value is None or abs(int(value)) >= 2**31 for value in values):
        return None
    numbers = [int(value) for value in values]  # type: ignore[arg-type]
    if op.name in ("divide", "remainder") and (numbers[0] < 0 or numbers[1] <= 0):
        return None
    return function(*numbers)


def _is_identity(b: Builder, op: Op, dtype: np.dtype, shape: Shape) -> bool:
    x, attributes = op.operands[0], op.attributes
    match op.name:
        case "convert" | "bitcast_convert":
            return x.element == dtype
        case "reshape" if any(new == 1 != old for old, new in zip(x.shape, shape, strict=False)):
            return False  # even if the old size is sure to be 1, since only a fixed 1 broadcasts
        case "reshape" | "broadcast_in_dim" | "slice":
            return b.sizes.same_shape(x.shape, shape)
        case "transpose":
            return attributes["permutation"] == tuple(range(x.rank))
        case "pad":
            return all(size == 0 for key in ("low", "high", "interior") for size in attributes[key])
        case "concatenate":
            return len(op.operands) == 1
        case "reduce":
            return not attributes["axes"]
        case "reverse":
            return all(x.shape[axis] == 1 for axis in attributes["axes"])
    return False


def _from_empty(b: Builder, op: Op, dtype: np.dtype, shape: Shape) -> Tensor | None:
    """Consumers disagree about empty operands, so none is left where the result has elements."""
    match op.name:
        case "concatenate":
            return b.concatenate([x for x in op.operands if 0 not in x.shape], op.attributes["axis"])
        case "pad":
            return b.broadcast(op.operands[1], shape)
        case "reduce" | "reduce_window":
            return b.full(shape, dtypes.identity_of(op.attributes["combiner"], dtype), dtype)
        case "scatter" | "dynamic_update_slice":
            return op.operands[0]
        case "take" | "gather_nd" | "dot_general" | "convolution":
            return b.full(shape, 0, dtype)
    return None
