"""Tensors made from nothing but sizes and numbers."""

import functools
import math
import operator
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch

from lowering.aten.context import Context
from lowering.aten.promotion import compute_type, dtype_of, float_type, result_type
from lowering.aten.registry import Rule, aten, rule
from lowering.aten.rules.common import is_number
from lowering.ir import Builder, RuntimeScalar, Tensor, Unsupported
from lowering.library.positions import diagonal_offsets
from lowering.library.scans import cumsum
from shape_inference import Size, ceildiv, floordiv, is_static, maximum

Dtype = torch.dtype | None


@rule(aten.full.default)
def full(b: Builder, shape: Sequence[Size], value: Any, dtype: Dtype) -> Tensor:
    return b.full(shape, value, dtype or dtype_of(value))


@rule(aten.full_like)
def full_like(b: Builder, x: Tensor, value: Any, dtype: Dtype) -> Tensor:
    return b.full(x.shape, value, dtype or x.dtype)


@rule(aten.new_full)
def new_full(b: Builder, x: Tensor, shape: Sequence[Size], value: Any, dtype: Dtype) -> Tensor:
    return b.full(shape, value, dtype or x.dtype)


@rule(aten.fill)
def fill(b: Builder, x: Tensor, value: Any) -> Tensor:
    return b.full(x.shape, value, x.dtype)


@rule(aten.scalar_tensor)
def scalar_tensor(b: Builder, value: Any, dtype: Dtype) -> Tensor:
    return b.tensor(value, dtype or torch.get_default_dtype())


def _register_filled(value: float, fresh: list[Any], like: list[Any], new: list[Any]) -> None:
    """What follows the shape in these schemas describes a memory layout."""
    rule(*fresh)(lambda b, shape, *layout, dtype: full(b, shape, value, dtype))
    rule(*like)(lambda b, x, dtype=None: full_like(b, x, value, dtype))
    rule(*new)(lambda b, x, shape, *layout, dtype: new_full(b, x, shape, value, dtype))


_register_filled(1.0, [aten.ones.default], [aten.ones_like], [aten.new_ones])
_register_filled(
    0.0,
    [aten.zeros.default, aten.empty.memory_format, aten.empty_strided, aten.empty_permuted],
    [aten.zeros_like, aten.empty_like, aten.zero],
    [aten.new_zeros, aten.new_empty, aten.new_empty_strided],
)


def _arange_length(b: Builder, start: Any, end: Any, step: Any) -> Size:
    if all(map(is_number, (start, end, step))) and not is_static(start, end, step):
        return max(math.ceil((end - start) / step), 0)
    return b.sizes.simplify(maximum(ceildiv(*_whole_span(start, end, step)), 0))


def _whole_span(start: Any, end: Any, step: Any) -> tuple[Size, Size]:
    """The distance to go and the step, scaled to whole numbers and turned upwards."""
    numbers = [Fraction(n) for n in (start, end, step) if isinstance(n, float)]
    scale = math.lcm(*(n.denominator for n in numbers))
    if scale > 1024 or any(isinstance(n, RuntimeScalar) for n in (start, end, step)):
        raise Unsupported(
            "the length of this arange depends on how floats round",
            "take an arange of integers and scale it, or use linspace",
        )
    start, end, step = (int(n * scale) if isinstance(n, float) else n * scale for n in (start, end, step))
    return (start - end, -step) if is_number(step) and step < 0 else (end - start, step)


@rule(aten.arange.start, aten.arange.start_step)
def arange(b: Builder, start: Any, end: Any, step: Any = 1, *, dtype: Dtype) -> Tensor:
    dtype = dtype or result_type(0, start, end, step)
    if dtype == torch.int64:  # the kernel for this one type truncates the bounds first
        start, end, step = (int(n) if is_number(n) else n for n in (start, end, step))
    length = _arange_length(b, start, end, step)
    if all(map(is_number, (start, end, step))) and dtype.is_floating_point:
        return b.constant((start + step * torch.arange(length, dtype=torch.float64)).numpy(), dtype)
    return _ramp(b, start, step, length, dtype)


def _ramp(b: Builder, start: Any, step: Any, length: Size, dtype: torch.dtype) -> Tensor:
    values = b.convert(b.iota([length]), compute_type(dtype))
    values = values if step == 1 else values * step
    return b.convert(values if start == 0 else values + start, dtype)


@rule(aten.arange.default)
def arange_to(b: Builder, end: Any, *, dtype: Dtype) -> Tensor:
    return arange(b, 0, end, dtype=dtype)


@rule(aten.range)
def inclusive_range(b: Builder, start: Any, end: Any, step: Any = 1, *, dtype: Dtype) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    if all(map(is_number, (start, end, step))):
        steps = torch.arange(int((end - start) / step + 1), dtype=torch.float64)
        return b.constant((start + step * steps).numpy(), dtype)
    span, stride = _whole_span(start, end, step)
    return _ramp(b, start, step, b.sizes.simplify(floordiv(span, stride) + 1), dtype)


def _spaced(b: Builder, start: Any, end: Any, steps: Size, dtype: torch.dtype) -> Tensor:
    """Each half is measured from its own end, as in eager."""
    start, end, places = b.tensor(start, dtype), b.tensor(end, dtype), b.iota([steps])
    step = (end - start) / maximum(steps - 1, 1)
    rising = start + step * b.convert(places, dtype)
    falling = end - step * b.convert(-places + (steps - 1), dtype)
    return b.select(places < maximum(steps // 2, 1), rising, falling)


def _spaced_types(start: Any, end: Any, dtype: Dtype) -> tuple[torch.dtype, torch.dtype]:
    """The result type, and the type to compute in. Eager spaces integers in float64."""
    dtype = dtype or result_type(1j if result_type(start, end).is_complex else 1.0)
    return dtype, compute_type(dtype) if float_type(dtype) == dtype else torch.float64


@rule(aten.linspace)
def linspace(b: Builder, start: Any, end: Any, steps: Size, dtype: Dtype) -> Tensor:
    dtype, wide = _spaced_types(start, end, dtype)
    if all(map(is_number, (start, end, steps))):
        return b.constant(torch.linspace(start, end, steps, dtype=compute_type(dtype)).numpy(), dtype)
    return b.convert(_spaced(b, b.tensor(start, dtype), b.tensor(end, dtype), steps, wide), dtype)


@rule(aten.logspace)
def logspace(b: Builder, start: Any, end: Any, steps: Size, base: float, dtype: Dtype) -> Tensor:
    dtype, wide = _spaced_types(start, end, dtype)
    if all(map(is_number, (start, end, steps, base))):
        return b.constant(torch.logspace(start, end, steps, base, dtype=compute_type(dtype)).numpy(), dtype)
    return b.convert(b.elementwise("power", base, _spaced(b, start, end, steps, wide)), dtype)


@rule(aten.eye)
def eye(b: Builder, rows: Size, columns: Size | None = None, *, dtype: Dtype) -> Tensor:
    offsets = diagonal_offsets(b, rows, rows if columns is None else columns)
    return b.convert(b.eq(offsets, 0), dtype or torch.get_default_dtype())


@rule(aten.fill_diagonal_)
def fill_diagonal(b: Context, x: Tensor, value: Any, wrap: bool) -> Tensor:
    """With `wrap`, the diagonal of a tall matrix starts again after one row that it leaves out."""
    if x.rank > 2:
        for size in x.shape[1:]:
            b.same_size(x.shape[0], size)
    rows = b.iota(x.shape, 0)
    if wrap:
        rows = b.elementwise("remainder", rows, x.shape[1] + 1)
    on_diagonal = functools.reduce(operator.and_, [b.eq(rows, b.iota(x.shape, i)) for i in range(1, x.rank)])
    b.mutate("self", filled := b.select(on_diagonal, value, x))
    return filled


@rule(aten.tril)
def tril(b: Builder, x: Tensor, diagonal: Size = 0) -> Tensor:
    return b.select(diagonal_offsets(b, *x.shape[-2:]) <= diagonal, x, 0)


@rule(aten.triu)
def triu(b: Builder, x: Tensor, diagonal: Size = 0) -> Tensor:
    return b.select(diagonal_offsets(b, *x.shape[-2:]) >= diagonal, x, 0)


def _count_below(rows: Size, columns: Size, diagonal: Size) -> Size:
    """How many elements lie on or below a diagonal: a triangle, less the parts of it that stick out."""

    def twice_triangle(side: Size) -> Size:
        return maximum(side, 0) * (maximum(side, 0) + 1)

    whole, top = twice_triangle(rows + diagonal), twice_triangle(diagonal)
    right, both = twice_triangle(rows + diagonal - columns), twice_triangle(diagonal - columns)
    return floordiv(whole - top - right + both, 2)


def _triangle_indices(is_upper: bool) -> Rule:
    def lower(b: Builder, rows: Size, columns: Size, offset: Size, dtype: Dtype) -> Tensor:
        dtype = dtype or torch.int64
        if is_static(rows, columns, offset):
            function: Any = torch.triu_indices if is_upper else torch.tril_indices
            return b.constant(function(rows, columns, offset).numpy(), dtype)
        count = _count_below(columns, rows, -offset) if is_upper else _count_below(rows, columns, offset)
        count = b.sizes.simplify(count)
        edges = b.clamp(b.iota([rows]) + (offset if is_upper else offset + 1), 0, columns)
        ends = cumsum(b, columns - edges if is_upper else edges, 0)  # of each row, among the results
        marks = b.scatter(
            b.full([count + 1], 0, torch.int32), b.unsqueeze(ends, 1), b.constant(1, torch.int32), "add"
        )
        row = b.slice_axis(cumsum(b, marks, 0), 0, 0, count)
        column = b.iota([count]) + b.take((columns if is_upper else edges) - ends, row, 0)
        return b.convert(b.stack([row, column], 0), dtype)

    return lower


rule(aten.tril_indices)(_triangle_indices(is_upper=False))
rule(aten.triu_indices)(_triangle_indices(is_upper=True))


@rule(aten.combinations)
def combinations(b: Context, x: Tensor, count: int, with_replacement: bool) -> Any:
    if count != 2:
        return NotImplemented
    pairs = b.call(aten.triu_indices.default, x.shape[0], x.shape[0], 0 if with_replacement else 1)
    return b.take(x, b.transpose(pairs, [1, 0]), 0)


@rule(aten.vander)
def vander(b: Context, x: Tensor, count: Size | None, increasing: bool) -> Tensor:
    shape = [x.shape[0], x.shape[0] if count is None else count]
    factors = b.select(b.eq(b.iota(shape, 1), 0), 1, b.unsqueeze(x, 1))
    powers = b.call(aten.cumprod.default, factors, 1)
    return powers if increasing else b.reverse(powers, [1])
