"""Small things that several families of rules share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lowering.aten.registry import Rule, aten
from lowering.ir import Builder, Tensor
from lowering.ir.elements import is_iota, size_in
from shape_inference import Shape, Size, le


def existing(*names: str) -> list[Any]:
    """The ATen packets of these names that this version of torch has."""
    return [getattr(aten, name) for name in names if hasattr(aten, name)]


def axis_of(dim: int, rank: int) -> int:
    return dim % max(rank, 1)


def axes_of(dims: int | Sequence[int] | None, rank: int) -> list[int]:
    """The axes that a reduction covers: all of them if none is named."""
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(dim % rank for dim in dims) if dims and rank else list(range(rank))


def replaced(shape: Shape, axis: int, *sizes: Size) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def along(b: Builder, vector: Tensor, like: Tensor, axis: int) -> Tensor:
    """A vector laid along one axis of `like`."""
    return b.broadcast(vector, like.shape, [axis])


def with_rank(b: Builder, x: Tensor, rank: int) -> Tensor:
    """`x` with leading axes of size 1, up to `rank`."""
    return b.unsqueeze(x, *range(rank - x.rank))


def element(b: Builder, x: Tensor, axis: int, position: Size) -> Tensor:
    """`x` at one position of `axis`, which the result lacks."""
    return b.squeeze(b.slice_axis(x, axis, position, position + 1), axis)


def unbroadcast(b: Builder, x: Tensor) -> Tensor:
    """`x` with size 1 on each axis that it was broadcast along."""
    if not (op := x.made_by("broadcast_in_dim")):
        return x
    dims = op.attributes["dims"]
    return b.unsqueeze(op.operands[0], *(axis for axis in range(x.rank) if axis not in dims))


def along_axis(function: Rule) -> Rule:
    """For `rule(b, x, dim, ...)`: makes `dim` non-negative, and lets a 0-d `x` pass as a vector."""

    @functools.wraps(function)
    def normalised(b: Builder, x: Tensor, dim: int, *args: Any, **kwargs: Any) -> Any:
        if x.rank:
            return function(b, x, dim % x.rank, *args, **kwargs)
        result = function(b, b.unsqueeze(x, 0), 0, *args, **kwargs)
        return b.reshape(result, []) if isinstance(result, Tensor) else [b.reshape(y, []) for y in result]

    return normalised


def batched(b: Builder, x: Tensor, rank: int, compute: Callable[[Tensor], Tensor]) -> Tensor:
    """`compute(x)`, for an op that also takes `x` without its batch axis."""
    return compute(x) if x.rank == rank else b.squeeze(compute(b.unsqueeze(x, 0)), 0)


def checked_index(b: Builder, index: Tensor, size: Size, from_end: bool = False) -> Tensor:
    """`index` as int32 within `size`. The call fails if any is outside; `from_end` admits negative ones."""
    if is_iota(index) and b.sizes.proves(le(index.numel, size)):
        return b.convert(index, torch.int32)
    if index.dtype != torch.int64:
        index = b.convert(index, torch.int32)
    b.check((index >= (-size if from_end else 0)) & (index < size), "an index is out of range", kind="index")
    if from_end:
        index = b.select(index < 0, index + size, index)
    return b.convert(b.maximum(b.minimum(index, size - 1), 0), torch.int32)  # last, since a cast wraps


def total(x: Tensor, *axes: int, keepdim: bool = False) -> Tensor:
    """The sum over `axes`, which may be negative."""
    return x.builder.reduce(x, "add", [axis % x.rank for axis in axes], keepdim)


def is_number(value: Any) -> bool:
    """Whether `value` is known while lowering, unlike a symbolic size or a run-time scalar."""
    return isinstance(value, int | float)


def scaled(x: Tensor, factor: Any) -> Tensor:
    return x if is_number(factor) and factor == 1 else x * factor


def absolute(x: Tensor) -> Tensor:
    return x.builder.elementwise("abs", x) if x.dtype.is_signed else x


def is_nan(x: Tensor) -> Tensor:
    return x.builder.ne(x, x)


def conjugate(x: Tensor) -> Tensor:
    return x.builder.elementwise("complex", real(x), -imag(x)) if x.dtype.is_complex else x


def _unary(op: str) -> Callable[[Tensor], Tensor]:
    return lambda x: x.builder.elementwise(op, x)


exp, expm1, log, log1p = map(_unary, ("exponential", "exponential_minus_one", "log", "log_plus_one"))
sqrt, rsqrt, sin, cos, tanh, sigmoid = map(_unary, ("sqrt", "rsqrt", "sine", "cosine", "tanh", "logistic"))
floor, ceil, round_even, is_finite = map(_unary, ("floor", "ceil", "round_nearest_even", "is_finite"))
real, imag = map(_unary, ("real", "imag"))


def _is_uniform(x: Tensor) -> bool:
    op = x.made_by("broadcast_in_dim")
    return op is not None and op.operands[0].numel == 1


def _counts_up(x: Tensor) -> bool:
    """Whether each element of a vector is one more than the one before."""
    if x.op is None or x.rank != 1 or x.element.kind != "i" or x.element.itemsize < 4:
        return False
    if x.op.name == "convert":
        return _counts_up(x.op.operands[0])
    if x.op.name == "add":
        first, second = x.op.operands
        return (_counts_up(first) and _is_uniform(second)) or (_is_uniform(first) and _counts_up(second))
    return x.op.name == "iota"


def written_rows(
    b: Builder, x: Tensor, axis: int, index: Tensor, rows: Tensor, from_end: bool
) -> Tensor | None:
    """`x` with `rows` at consecutive places along `axis`, as a cache is written; None if they may not be."""
    if index.rank != 1 or not b.sizes.proves(le(1, count := index.shape[0])):
        return None
    if count != 1 and not _counts_up(index):
        return None
    first = b.slice(index, [0], [1])
    if count != 1 and from_end:  # places below 0 would part it in two
        least = size_in(b.sizes, b.reduce(index, "minimum", [0]))
        if least is None or not b.sizes.proves(le(0, least)):
            return None
    if not b.sizes.proves(le(count, x.shape[axis])):
        if b.sizes.holds_for_example(le(count, x.shape[axis])) is False:
            return None
        b.require(le(count, x.shape[axis]), "there are more rows to write than the tensor has")
    start = b.reshape(checked_index(b, first, x.shape[axis] - count + 1, from_end and count == 1), [])
    rows = b.broadcast(rows, replaced(x.shape, axis, count))
    return b.update_slice(x, rows, [start if other == axis else 0 for other in range(x.rank)])
