"""The walk over a subgraph, and the steps that the handlers share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from lowering.ir import BOOL, FLOAT32, INT32, Unsupported, dtypes
from lowering.tflite.gpu import lanes
from lowering.tflite.gpu.ports import RANK, port_shape
from lowering.tflite.ir import folding
from lowering.tflite.ir.emitter import Emitter
from lowering.tflite.ir.graph import Node, Value
from shape_inference import Shape, Size, is_static, product

_Range = tuple[int, int | None, int]  # start, stop and step, as in Python's slices
_Function = TypeVar("_Function", bound=Callable[..., Value])

# `handler(conformer, node)` gives a value with the elements of the node's result, in any shape.
HANDLERS: dict[str, Callable[[Conformer, Node], Value]] = {}


def conforms(codes: str) -> Callable[[_Function], _Function]:
    """Register the handler of the ops in `codes`, which are separated by spaces."""

    def register(handler: _Function) -> _Function:
        HANDLERS.update(dict.fromkeys(codes.split(), handler))
        return handler

    return register


class NeedsSizes(Unsupported):
    """The accelerator resizes a graph only if no op in it computes with sizes."""

    def __init__(self) -> None:
        super().__init__("it computes with the input's sizes")


def require_static(*sizes: Size) -> None:
    if not is_static(*sizes):
        raise NeedsSizes


def lifted(shape: Shape) -> Shape:
    """Return `shape` with exactly four axes: leading ones are merged, or added with size 1."""
    shape = port_shape(shape)
    return (1,) * (RANK - len(shape)) + shape


def around(shape: Shape, axis: int) -> tuple[Shape, int]:
    """Return `shape` as four axes among which `axis` stays one of its own, and its position there."""
    if len(shape) <= RANK:
        return lifted(shape), axis + RANK - len(shape)
    if axis == len(shape) - 1:
        return lifted(shape), RANK - 1
    return (1, product(shape[:axis]), shape[axis], product(shape[axis + 1 :])), 2


def with_size(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def numbers(x: Value) -> Any:
    """Return a node's shape, axis or padding as Python's numbers. The GPU needs them to be constant."""
    if not x.constant:
        raise NeedsSizes
    return folding.contents(x).tolist()


def compute_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype in which the GPU computes on tensors of `dtype`."""
    if dtype.itemsize > 4 or dtype == np.uint32:
        raise Unsupported(
            f"the GPU has no arithmetic for {dtype}", 'compute in float32 or int32, or use target="cpu"'
        )
    if dtype == BOOL:
        return dtype
    return FLOAT32 if dtypes.is_float(dtype) else INT32


class Conformer:
    """Emits nodes in the forms that the accelerator takes. `values` holds the new value of each old one."""

    def __init__(self, e: Emitter) -> None:
        self.e = e
        self.values: dict[Value, Value] = {}
        self._runtime_constants: dict[Value, Value] = {}
        self.dirty_lanes = lanes.DirtyLanes(e.nodes)

    def of(self, old: Value, shape: Shape | None = None) -> Value:
        """Return the new value of `old`, in `shape` or by default with four axes."""
        new = self.e.cast(old, compute_dtype(old.dtype)) if old.constant else self.values[old]
        return self.reshape(new, lifted(old.shape) if shape is None else shape)

    def op(
        self, code: str, inputs: Sequence[Value], shape: Shape, dtype: Any = None, **options: Any
    ) -> Value:
        """Return the result of a node whose first input is made a runtime tensor, as most kernels need."""
        inputs = [self.runtime(inputs[0]), *inputs[1:]]
        if lanes.mixes_channels(code, inputs):
            inputs = [self.fusion_barrier(x) if x in self.dirty_lanes else x for x in inputs]
        return self.e.op(code, inputs, shape, dtype, **options)

    def runtime(self, x: Value) -> Value:
        """Return `x` as the result of a node, even if it is a constant.

        Only a concatenation takes nothing but constants, and it needs two of them.
        """
        if not x.constant:
            return x
        if x not in self._runtime_constants:
            array = folding.contents(self.as_number(x)).reshape(lifted(x.shape))
            doubled = array if array.size > 1 else array.repeat(2, 3)
            axis = int(np.argmax(doubled.shape))
            halves = list(map(self.e.constant, np.array_split(doubled, 2, axis)))
            node = self.e.add_new("CONCATENATION", halves, [(array.dtype, doubled.shape)], axis=axis)
            (whole,) = node.outputs
            if array.size <= 1:
                whole = self.sliced(whole, {3: (0, 1, 1)}, array.shape)
            self._runtime_constants[x] = self.reshape(self.cast(whole, x.dtype), x.shape)
        return self._runtime_constants[x]

    def cast(self, x: Value, dtype: np.dtype) -> Value:
        return x if x.dtype == dtype else self.e.op("CAST", [x], x.shape, dtype)

    def as_number(self, x: Value) -> Value:
        """Return bools as int32, because most kernels that only move elements take no bools."""
        return self.cast(x, INT32) if x.dtype == BOOL else x

    def reshape(self, x: Value, shape: Shape) -> Value:
        """Return `x` with another shape, without computing with sizes. Raises `NeedsSizes` otherwise."""
        e = self.e
        if x.constant:
            return e.reshape(x, shape)
        if not e.env.same_shape(x.shape, shape) and (before := x.made_by("RESHAPE")):
            x = before.inputs[0]
        if e.env.same_shape(x.shape, shape):
            return x
        if not shape:
            return e.op("RESHAPE", [x], shape, newShape=())
        stated = [size if isinstance(size, int) else -1 for size in shape]
        if stated.count(-1) <= 1:
            return e.op("RESHAPE", [x, e.integers(stated)], shape)
        return self._reshape_as_transpose(x, shape)

    def _reshape_as_transpose(self, x: Value, shape: Shape) -> Value:
        """Return a reshape that only moves axes of size 1 as a transpose, which needs no sizes."""
        whole = [axis for axis, size in enumerate(x.shape) if size != 1]
        kept = [size for size in shape if size != 1]
        if x.rank != len(shape) or not self.e.env.same_shape([x.shape[axis] for axis in whole], kept):
            raise NeedsSizes
        wholes = iter(whole)
        units = (axis for axis in range(x.rank) if axis not in whole)
        order = [next(units if size == 1 else wholes) for size in shape]
        return self.e.op("TRANSPOSE", [x, self.e.integers(order)], shape)

    def tiled(self, x: Value, shape: Shape) -> Value:
        """Return `x`, which has four axes, repeated to `shape` along those of size 1."""
        if self.e.env.same_shape(x.shape, shape):
            return x
        repeats = [size if own == 1 else 1 for own, size in zip(x.shape, shape, strict=True)]
        require_static(*repeats)
        return self.cast(self.op("TILE", [self.as_number(x), self.e.integers(repeats)], shape), x.dtype)

    def fusion_barrier(self, x: Value) -> Value:
        """Return a copy, which keeps the accelerator from merging the op that made `x` into its reader.

        It also clears the spare lanes.
        """
        return x if x.constant else self.e.op("TILE", [x, self.e.integers([1] * RANK)], x.shape)

    def expanded(self, old: Value, shape: Shape) -> Value:
        """Return the new value of `old`, broadcast to a `shape` of any rank."""
        own = (1,) * (len(shape) - old.rank) + old.shape
        if len(shape) <= RANK:
            return self.tiled(self.of(old), lifted(shape))
        x = self.of(old)
        for axis, size in enumerate(shape):
            if own[axis] == 1 and size != 1:
                view, place = around(own, axis)
                x = self.tiled(self.reshape(x, view), with_size(view, place, size))
                own = with_size(own, axis, size)
        return self.reshape(x, lifted(shape))

    def concatenate(self, parts: Sequence[Value], axis: int) -> Value:
        shape = with_size(parts[0].shape, axis, self.e.env.simplify(sum(x.shape[axis] for x in parts)))
        joined = self.e.op("CONCATENATION", list(map(self.as_number, parts)), shape, axis=axis)
        if any(x.constant for x in parts):  # zeros would become a PAD
            joined = self.fusion_barrier(joined)
        return self.cast(joined, parts[0].dtype)

    def sliced(self, x: Value, ranges: Mapping[int, _Range], shape: Shape) -> Value:
        starts, stops, steps = zip(*(ranges.get(axis, (0, None, 1)) for axis in range(RANK)), strict=True)
        end_mask = sum(1 << axis for axis, stop in enumerate(stops) if stop is None)
        limits = map(self.e.integers, (starts, [stop or 0 for stop in stops], steps))
        part = self.e.op("STRIDED_SLICE", [self.as_number(x), *limits], shape, endMask=end_mask)
        return self.cast(part, x.dtype)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        return self.e.op("TRANSPOSE", [x, self.e.integers(order)], [x.shape[axis] for axis in order])
