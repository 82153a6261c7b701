"""Taking a part of an axis, and overwriting such a part."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from lowering.aten.context import Context
from lowering.aten.registry import Rule, aten, rule
from lowering.aten.rules.common import checked_index, element
from lowering.aten.rules.shaping.views import as_strided, diagonal
from lowering.ir import Builder, RuntimeScalar, Tensor, Unsupported
from lowering.library.views import write_through
from shape_inference import (
    Condition,
    Size,
    all_of,
    canonical,
    ceildiv,
    eq,
    floordiv,
    le,
    lt,
    maximum,
    minimum,
    mod,
)

_END = 2**62  # what PyTorch passes for an open end is at least this
_PARTS = "the number of parts"


def _from_start(b: Builder, position: Size, size: Size) -> Size:
    """A position that may count from the end, without a branch on its sign."""
    if b.sizes.proves(le(0, position)):
        return position
    return position + size * b.sizes.simplify(minimum(maximum(-position, 0), 1))


def _may_require(b: Builder, in_range: Condition) -> bool:
    """A slice must be in range even in a region that does not run, whereas a gather fails only if it runs."""
    return not b.in_region or b.sizes.proves(in_range)


def _clamped(b: Builder, position: Any, size: Size, default: Size) -> Size:
    if isinstance(position, RuntimeScalar):
        raise Unsupported("a slice ends at a position computed inside control flow", "use narrow()")
    if position is None or (isinstance(position, int) and abs(position) >= _END):
        return default if position is None else size if position > 0 else 0
    return b.sizes.simplify(minimum(maximum(_from_start(b, position, size), 0), size))


def _whole_window(b: Builder, start: Any, end: Any, size: Size) -> tuple[Size, Size] | None:
    """The ends of a crop: a slice of fixed length whose start moves, and which is sure to lie in the axis."""
    if not all(isinstance(x, sympy.Expr) for x in (start, end)) or b.in_region or not isinstance(b, Context):
        return None
    length = canonical(end - start)
    if not isinstance(length, int) or length < 2 or not b.holds_here(all_of(le(0, start), le(end, size))):
        return None
    start = b.settled(start)
    return start, start + length


@rule(aten.slice.Tensor, aten.slice_copy.Tensor)
def slice_(b: Builder, x: Tensor, dim: int, start: Any, end: Any, step: Size) -> Tensor:
    axis = dim % x.rank
    if window := _whole_window(b, start, end, x.shape[axis]):
        start, end = window
    else:
        start = _clamped(b, start, x.shape[axis], 0)
        end = b.sizes.simplify(maximum(_clamped(b, end, x.shape[axis], x.shape[axis]), start))
    if isinstance(step, int):
        return b.slice_axis(x, axis, start, end, step)
    return b.take(x, b.iota([ceildiv(end - start, step)]) * step + start, axis)


@rule(aten.select.int, aten.select_copy.int)
def select(b: Builder, x: Tensor, dim: int, index: Any) -> Tensor:
    axis, size = dim % x.rank, x.shape[dim]
    if not isinstance(index, RuntimeScalar):
        in_range = all_of(le(-size, index), lt(index, size))
        if b.sizes.example(index) is not None and _may_require(b, in_range):
            b.require(in_range, "the index is out of range")
            return element(b, x, axis, _from_start(b, index, size))
    return b.take(x, checked_index(b, b.tensor(index, torch.int64), size, from_end=True), axis)


@rule(aten.narrow, aten.narrow_copy)
def narrow(b: Builder, x: Tensor, dim: int, start: Any, length: Size) -> Tensor:
    axis, size = dim % x.rank, x.shape[dim]
    if not isinstance(start, Tensor | RuntimeScalar):
        first = _from_start(b, start, size)
        if _may_require(b, in_range := all_of(le(0, first), le(0, length), le(first + length, size))):
            b.require(in_range, "the part is out of range")
            return b.slice_axis(x, axis, first, first + length)
    start = b.reshape(b.tensor(start, torch.int64), [])
    places = b.iota([length], dtype=torch.int64) + b.select(start < 0, start + size, start)
    return b.take(x, checked_index(b, places, size), axis)


@rule(aten.split_with_sizes, aten.split_with_sizes_copy, aten.split.sizes, aten.unsafe_split_with_sizes)
def split_with_sizes(b: Builder, x: Tensor, sizes: Sequence[Size], dim: int) -> list[Tensor]:
    b.same_size(sum(sizes), x.shape[dim])
    starts = [sum(sizes[:i]) for i in range(len(sizes))]
    return [b.slice_axis(x, dim % x.rank, at, at + size) for at, size in zip(starts, sizes, strict=True)]


@rule(aten.split.Tensor, aten.split_copy.Tensor, aten.unsafe_split.Tensor)
def split(b: Builder, x: Tensor, size: Size, dim: int) -> list[Tensor]:
    count = b.pin(b.sizes.simplify(maximum(ceildiv(x.shape[dim], size), 1)), _PARTS) if size != 0 else 1
    return split_with_sizes(b, x, [*[size] * (count - 1), x.shape[dim] - size * (count - 1)], dim)


@rule(aten.chunk, aten.unsafe_chunk)
def chunk(b: Builder, x: Tensor, chunks: int, dim: int) -> list[Tensor]:
    size = x.shape[dim]
    if b.sizes.proves(eq(mod(size, chunks), 0)) or b.decide(eq(size, 0)):
        return split_with_sizes(b, x, [floordiv(size, chunks)] * chunks, dim)
    return split(b, x, ceildiv(size, chunks), dim)


@rule(aten.tensor_split.sections)
def tensor_split(b: Builder, x: Tensor, sections: Size, dim: int) -> list[Tensor]:
    count, size = b.static(sections, _PARTS), x.shape[dim]
    return split_with_sizes(b, x, [floordiv(size + count - 1 - i, count) for i in range(count)], dim)


@rule(aten.tensor_split.indices)
def split_at(b: Builder, x: Tensor, places: Sequence[Size], dim: int) -> list[Tensor]:
    return [slice_(b, x, dim, start, end, 1) for start, end in itertools.pairwise([None, *places, None])]


rule(aten.vsplit.array)(lambda b, x, places: split_at(b, x, places, 0))
rule(aten.hsplit.array)(lambda b, x, places: split_at(b, x, places, min(x.rank - 1, 1)))
rule(aten.dsplit.array)(lambda b, x, places: split_at(b, x, places, 2))


@rule(aten.unbind.int, aten.unbind_copy.int)
def unbind(b: Builder, x: Tensor, dim: int) -> list[Tensor]:
    return [element(b, x, dim % x.rank, i) for i in range(b.pin(x.shape[dim], _PARTS))]


def _overwriting(view: Callable[..., Tensor]) -> Rule:
    def lower(b: Builder, x: Tensor, source: Tensor, *where: Any) -> Tensor:
        source = b.broadcast(b.convert(source, x.dtype), view(b, x, *where).shape)
        return write_through(b, x, lambda base: view(b, base, *where), source)

    return lower


rule(aten.slice_scatter)(_overwriting(slice_))
rule(aten.select_scatter)(_overwriting(select))
rule(aten.diagonal_scatter)(_overwriting(diagonal))
rule(aten.as_strided_scatter)(_overwriting(as_strided))
