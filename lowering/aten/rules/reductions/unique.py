"""Ops that collapse or expand runs of equal elements. Their lengths depend on values."""

from typing import Any

import torch

from lowering.aten.promotion import promoting
from lowering.aten.registry import aten, rule
from lowering.aten.rules.common import total
from lowering.aten.rules.indexing.masks import flat_positions, ranks_among_true, size_from
from lowering.aten.rules.indexing.scattering import count_into
from lowering.aten.rules.reductions.sorting import run_starts
from lowering.ir import Builder, Tensor
from lowering.library.positions import bisect, flattened
from lowering.library.scans import counted_loop, cumsum
from shape_inference import Size, product


def _lexicographic_order(b: Builder, rows: Tensor) -> Tensor:
    """A stable sort by each column in turn, from the last."""
    rows = b.convert(rows, torch.int32) if rows.dtype == torch.bool else rows
    order = b.iota(rows.shape[:1])
    if rows.rank == 1:
        return b.sort([rows, order], 0)[1]
    width = product(rows.shape[1:])
    table = b.reshape(rows, [rows.shape[0], width])

    def by_column(step: Tensor, order: Tensor) -> list[Tensor]:
        return [b.sort([b.take(b.take(table, -step + (width - 1), 1), order, 0), order], 0)[1]]

    return counted_loop(b, width, [order], by_column)[0]


@promoting()
def _unique(b: Builder, x: Tensor, dim: int | None, sort: bool, inverse: bool, counts: bool) -> Any:
    """The distinct slices, the one that each slice equals, and how often each occurs."""
    rows = flattened(b, x) if dim is None else b.move_axis(x, dim % x.rank, 0)
    if sort:
        rows = b.take(rows, order := _lexicographic_order(b, rows), 0)
    starts = b.reduce(run_starts(b, rows, 0), "or", range(1, rows.rank))
    distinct = b.take(rows, flat_positions(b, starts), 0)
    groups = ranks_among_true(b, starts)
    sizes = count_into(b, distinct.shape[0], groups, b.constant(1, torch.int32))
    if sort:
        groups = count_into(b, rows.shape[0], order, groups)
    if dim is None:
        groups = b.reshape(groups, x.shape)
    else:
        distinct = b.move_axis(distinct, 0, dim % x.rank)
    extras = [
        b.convert(extra, torch.int64) if wanted or dim is not None else b.full([0], 0, torch.int64)
        for extra, wanted in ((groups, inverse), (sizes, counts))
    ]
    return distinct, *extras


rule(aten._unique)(lambda b, x, in_order, inverse: _unique(b, x, None, True, inverse, False)[:2])
rule(aten._unique2)(lambda b, x, in_order, *wanted: _unique(b, x, None, True, *wanted))
rule(aten.unique_dim)(lambda b, x, dim, in_order, *wanted: _unique(b, x, dim, True, *wanted))
rule(aten.unique_consecutive)(lambda b, x, inverse, counts, dim: _unique(b, x, dim, False, inverse, counts))
rule(aten.unique_dim_consecutive)(lambda b, x, dim, *wanted: _unique(b, x, dim, False, *wanted))


@rule(aten.repeat_interleave.Tensor)
def repeated_positions(b: Builder, repeats: Tensor, output_size: Size | None) -> Tensor:
    counts = b.convert(repeats, torch.int32)
    b.check(counts >= 0, "the numbers of repeats must not be negative")
    if output_size is None:
        output_size = size_from(b, b.reduce(repeats, "add", [0]), None)  # as `repeats.sum()`, for one size
    else:
        b.check(b.eq(total(counts, 0), output_size), "output_size must be the sum of the repeats")
    found = bisect(b, cumsum(b, counts, 0), b.iota([output_size]), right=True)
    return b.convert(b.minimum(found, counts.shape[0] - 1), repeats.dtype)


@rule(aten.repeat_interleave.self_Tensor)
def repeat_each(b: Builder, x: Tensor, repeats: Tensor, dim: int | None, output_size: Size | None) -> Tensor:
    x = flattened(b, x) if dim is None or x.rank == 0 else x
    axis = (dim or 0) % x.rank
    return b.take(x, repeated_positions(b, b.broadcast(repeats, [x.shape[axis]]), output_size), axis)
