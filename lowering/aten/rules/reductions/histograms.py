"""Counting values into bins."""

from collections.abc import Sequence
from typing import Any

import torch

from lowering.aten.promotion import promoting
from lowering.aten.registry import aten, rule
from lowering.aten.rules.common import along, checked_index, element, is_finite, total
from lowering.aten.rules.indexing.masks import size_from
from lowering.aten.rules.indexing.scattering import count_into
from lowering.aten.rules.shaping.factories import linspace
from lowering.ir import Builder, Tensor
from lowering.library.positions import bisect, flattened
from shape_inference import Size, eq, product

Range = Sequence[float] | None


@rule(aten.bincount)
def bincount(b: Builder, x: Tensor, weights: Tensor | None, minimum_length: Size) -> Tensor:
    largest = b.maximum(b.reduce(b.convert(x, torch.int64), "maximum", [0]), -1)
    bins = size_from(b, b.maximum(largest + 1, minimum_length), None)
    if weights is None:
        weights = b.constant(1, torch.int64)
    elif weights.dtype != torch.float32:
        weights = b.convert(weights, torch.float64)
    return count_into(b, bins, checked_index(b, x, bins), weights)


def _extent(b: Builder, x: Tensor, margin: float) -> tuple[Tensor, Tensor]:
    """The range of a vector's values, widened by `margin` if they are all the same."""
    low, high = (b.reduce(x, combiner, [0]) for combiner in ("minimum", "maximum"))
    empty = b.truth(eq(x.numel, 0))
    low, high = b.select(empty, 0, low), b.select(empty, 1, high)
    b.check(is_finite(low) & is_finite(high), "the range of a histogram must be finite")
    spread = b.convert(b.eq(low, high), x.dtype) * margin
    return low - spread, high + spread


@rule(aten.histc)
@promoting()
def histc(b: Builder, x: Tensor, bins: Size, low: Any, high: Any) -> Tensor:
    x = flattened(b, x)
    low, high = _extent(b, x, 1) if low == high else (b.tensor(low, x.dtype), b.tensor(high, x.dtype))
    inside = (x >= low) & (x <= high)
    places = b.convert(b.select(inside, (x - low) * bins / (high - low), 0), torch.int32)
    return count_into(b, bins, b.minimum(places, bins - 1), b.convert(inside, x.dtype))


def _columns(b: Builder, points: Tensor, count: int) -> list[Tensor]:
    b.same_size(points.shape[-1], count)
    return [flattened(b, element(b, points, points.rank - 1, i)) for i in range(count)]


@rule(aten._histogramdd_bin_edges)
def even_edges(
    b: Builder, points: Tensor, bins: Sequence[int], range: Range, **weighting: Any
) -> list[Tensor]:
    def edges(axis: int, column: Tensor) -> Tensor:
        ends: Sequence[Any] = _extent(b, column, 0.5) if range is None else range[2 * axis : 2 * axis + 2]
        if range is not None and ends[0] == ends[1]:
            ends = ends[0] - 0.5, ends[1] + 0.5
        return linspace(b, ends[0], ends[1], bins[axis] + 1, points.dtype)

    return [edges(*pair) for pair in enumerate(_columns(b, points, len(bins)))]


@rule(aten._histogramdd_from_bin_tensors)
def between_edges(
    b: Builder, points: Tensor, edges: Sequence[Tensor], weight: Tensor | None, density: bool
) -> Tensor:
    shape, columns = [each.shape[0] - 1 for each in edges], _columns(b, points, len(edges))
    weight = b.full(columns[0].shape, 1, points.dtype) if weight is None else flattened(b, weight)
    places = b.constant(0, torch.int32)
    for column, own, bins in zip(columns, edges, shape, strict=True):
        weight = b.select((column >= element(b, own, 0, 0)) & (column <= element(b, own, 0, bins)), weight, 0)
        places = places * bins + b.clamp(bisect(b, own, column, right=True) - 1, 0, bins - 1)
    counts = b.reshape(count_into(b, product(shape), places, weight), shape)
    if density:
        counts = counts / total(weight, 0)
        for axis, (own, bins) in enumerate(zip(edges, shape, strict=True)):
            widths = b.slice_axis(own, 0, 1, bins + 1) - b.slice_axis(own, 0, 0, bins)
            counts = counts / along(b, widths, counts, axis)
    return counts


@rule(aten._histogramdd_from_bin_cts)
def in_even_bins(b: Builder, points: Tensor, bins: Sequence[int], range: Range, **weighting: Any) -> Tensor:
    return between_edges(b, points, even_edges(b, points, bins, range), **weighting)


@rule(aten.histogram)
def histogram(
    b: Builder, x: Tensor, bins: Tensor | int, range: Range = None, **weighting: Any
) -> tuple[Tensor, Tensor]:
    points = b.reshape(x, [x.numel, 1])
    edges = bins if isinstance(bins, Tensor) else even_edges(b, points, [bins], range)[0]
    return between_edges(b, points, [edges], **weighting), edges
