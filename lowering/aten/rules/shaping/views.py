"""Ops that rearrange axes, or show the same elements in another shape."""

from collections.abc import Sequence
from typing import Any

import torch

from lowering.aten.registry import aten, rule
from lowering.aten.rules.common import axis_of, element, replaced
from lowering.aten.rules.indexing.items import item
from lowering.ir import Builder, Tensor, Unsupported, sorting_order
from shape_inference import Size, eq, floordiv, le, maximum, minimum, product

prims: Any = torch.ops.prims


def _inferred(b: Builder, count: Size, shape: Sequence[Size]) -> list[Size]:
    others = product(size for size in shape if size != -1)
    if -1 in shape:
        b.require(le(1, others), "-1 stands for no one size where another axis is empty")
    return [b.sizes.simplify(floordiv(count, others)) if size == -1 else size for size in shape]


@rule(aten.view.default, aten.view_copy.default, aten.reshape, aten._unsafe_view, aten._reshape_copy)
@rule(aten._reshape_alias, prims.reshape)
def reshape(b: Builder, x: Tensor, shape: Sequence[Size], stride: Any = None) -> Tensor:
    return b.reshape(x, _inferred(b, x.numel, shape))


@rule(aten._reshape_from_tensor)
def reshape_from_tensor(b: Builder, x: Tensor, shape: Tensor) -> Tensor:
    axes = range(b.static(shape.shape[0], "the number of axes"))
    return reshape(b, x, [item(b, element(b, shape, 0, axis)) for axis in axes])


@rule(aten.view_as, aten.reshape_as)
def reshape_as(b: Builder, x: Tensor, other: Tensor) -> Tensor:
    return b.reshape(x, other.shape)


@rule(aten.view.dtype, aten.view_copy.dtype)
def reinterpret(b: Builder, x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype == torch.bool and dtype.itemsize == 1:
        return b.convert(x, dtype)
    if dtype.itemsize != x.dtype.itemsize or dtype == torch.bool or dtype.is_complex or x.dtype.is_complex:
        raise Unsupported(f"{x.dtype} cannot be viewed as {dtype}", "use a real dtype of the same width")
    return b.bitcast(x, dtype)


@rule(aten.flatten.using_ints)
def flatten(b: Builder, x: Tensor, first: int, last: int) -> Tensor:
    first, end = axis_of(first, x.rank), axis_of(last, x.rank) + 1
    return b.reshape(x, [*x.shape[:first], product(x.shape[first:end]), *x.shape[end:]])


@rule(aten.unflatten.int)
def unflatten(b: Builder, x: Tensor, dim: int, sizes: Sequence[Size]) -> Tensor:
    axis = axis_of(dim, x.rank)
    return b.reshape(x, replaced(x.shape, axis, *_inferred(b, x.shape[axis], sizes)))


@rule(aten.unsqueeze, aten.unsqueeze_copy)
def unsqueeze(b: Builder, x: Tensor, dim: int) -> Tensor:
    return b.unsqueeze(x, dim % (x.rank + 1))


@rule(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.squeeze_copy, prims.squeeze)
def squeeze(b: Builder, x: Tensor, dims: int | Sequence[int] | None = None) -> Tensor:
    dims = range(x.rank) if dims is None else [dims] if isinstance(dims, int) else dims
    axes = [dim % x.rank for dim in dims] if x.rank else []
    return b.squeeze(x, *(axis for axis in axes if b.decide(eq(x.shape[axis], 1))))


@rule(aten.permute, aten.permute_copy, prims.transpose)
def permute(b: Builder, x: Tensor, dims: Sequence[int]) -> Tensor:
    return b.transpose(x, [dim % x.rank for dim in dims])


@rule(aten.transpose.int, aten.transpose_copy.int, aten.swapaxes, aten.swapdims)
def transpose(b: Builder, x: Tensor, first: int, second: int) -> Tensor:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return b.transpose(x, order)


@rule(aten.t, aten.t_copy, aten.numpy_T)
def reverse_axes(b: Builder, x: Tensor) -> Tensor:
    return b.transpose(x, range(x.rank)[::-1])


@rule(aten.expand, aten.expand_copy, aten.broadcast_to)
def expand(b: Builder, x: Tensor, shape: Sequence[Size], implicit: bool = False) -> Tensor:
    added = len(shape) - x.rank
    return b.broadcast(x, [x.shape[axis - added] if size == -1 else size for axis, size in enumerate(shape)])


@rule(aten.expand_as)
def expand_as(b: Builder, x: Tensor, other: Tensor) -> Tensor:
    return b.broadcast(x, other.shape)


@rule(aten.broadcast_tensors)
def broadcast_tensors(b: Builder, tensors: Sequence[Tensor]) -> list[Tensor]:
    shape = b.broadcast_shapes(*(x.shape for x in tensors))
    return [b.broadcast(x, shape) for x in tensors]


@rule(prims.broadcast_in_dim)
def broadcast_in_dim(b: Builder, x: Tensor, shape: Sequence[Size], dims: Sequence[int]) -> Tensor:
    return b.broadcast(x, shape, dims)


@rule(aten.diagonal.default, aten.diagonal_copy)
def diagonal(b: Builder, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    first, second = first % x.rank, second % x.rank
    rows, columns = x.shape[first], x.shape[second]
    others = [axis for axis in range(x.rank) if axis not in (first, second)]
    lead = [x.shape[axis] for axis in others]
    flat = b.reshape(b.transpose(x, [*others, first, second]), [*lead, rows * columns])
    top, left = maximum(-offset, 0), maximum(offset, 0)
    length = maximum(minimum(rows - top, columns - left), 0)
    return b.take(flat, b.iota([length]) * (columns + 1) + (top * columns + left), len(others))


@rule(aten.unfold, aten.unfold_copy)
def unfold(b: Builder, x: Tensor, dim: int, size: Size, step: Size) -> Tensor:
    if x.rank == 0:
        return b.broadcast(x, [size])
    axis = dim % x.rank
    b.require(le(size, x.shape[axis]), "the window is longer than the axis")
    shape = [floordiv(x.shape[axis] - size, step) + 1, size]
    windows = b.take(x, b.iota(shape, 0) * step + b.iota(shape, 1), axis)
    return b.move_axis(windows, axis + 1, x.rank)


def _as_transpose(b: Builder, x: Tensor, shape: Sequence[Size], strides: Sequence[Size]) -> Tensor | None:
    """`as_strided` without a gather, if the strides only put all the elements of `x` in another order."""
    pending = [axis for axis, size in enumerate(shape) if size != 1]
    order: list[int] = []  # from the outermost in memory
    while pending:
        step = product(shape[axis] for axis in order)
        fitting = [axis for axis in pending if strides[axis] == step]
        if not fitting:
            return None
        pending.remove(fitting[0])
        order.insert(0, fitting[0])
    if product(shape) != x.numel:
        return None
    stored = b.reshape(x, [shape[axis] for axis in order])
    return b.reshape(b.transpose(stored, sorting_order(order)), shape)


@rule(aten.as_strided, aten.as_strided_copy)
def as_strided(
    b: Builder, x: Tensor, shape: Sequence[Size], strides: Sequence[Size], offset: Size | None
) -> Tensor:
    """The driver admits only an `x` that starts its storage and is contiguous."""
    if not offset and (transposed := _as_transpose(b, x, shape, strides)) is not None:
        return transposed
    last = (offset or 0) + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if 0 not in shape:
        b.require(le(last + 1, x.numel), "it reads memory outside its input")
    places = b.full(shape, offset or 0, torch.int32)
    for axis, stride in enumerate(strides):
        places = places + b.iota(shape, axis) * stride
    return b.take(b.reshape(x, [x.numel]), places, 0)
