"""Reductions over runs of rows: embedding bags and segments."""

from typing import Any

import torch

from lowering.aten.context import Context
from lowering.aten.promotion import narrow, promoting, widen
from lowering.aten.registry import aten, rule
from lowering.aten.rules.common import checked_index
from lowering.aten.rules.indexing.scattering import count_into
from lowering.aten.rules.reductions.aggregates import vector_norm
from lowering.ir import Builder, Tensor, dtypes
from lowering.library.positions import bisect, coordinates, flattened
from lowering.library.scans import cumsum
from shape_inference import Size, le

SUM, MEAN, MAX = range(3)
_SEGMENT_COMBINERS = {"sum": "add", "mean": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


def owners(b: Builder, ids: Tensor, offsets: Tensor, bags: Size, padding_id: int) -> Tensor:
    """The bag of each id. One spare bag takes what is left out."""
    owner = b.maximum(bisect(b, b.convert(offsets, torch.int32), b.iota(ids.shape), right=True) - 1, 0)
    return b.select(b.eq(ids, padding_id), bags, owner) if b.sizes.proves(le(0, padding_id)) else owner


def _first_winners(b: Builder, ids: Tensor, owner: Tensor, rows: Tensor, largest: Tensor) -> Tensor:
    """For each bag and column, the first id whose row has the `largest` value there."""
    count = ids.shape[0]
    places = b.select(b.eq(rows, b.take(largest, owner, 0)), b.iota(rows.shape, 0), count)
    first = b.scatter(b.full(largest.shape, count, torch.int32), b.unsqueeze(owner, 1), places, "minimum")
    return b.take(b.pad_axis(ids, 0, 0, 1), first, 0)


@rule(aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(
    b: Builder,
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scale_gradient: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    include_last_offset: bool,
    padding_id: int,
) -> tuple[Tensor | None, ...]:
    """The other results serve the backward pass: each id's bag, each bag's size, and the ids of maxima."""
    bags = offsets.shape[0] - int(include_last_offset)
    rows = widen(b, b.take(table, checked_index(b, ids, table.shape[0]), 0))
    if weights is not None:
        rows = rows * b.unsqueeze(widen(b, weights), 1)
    owner = owners(b, ids, offsets, bags, padding_id)
    winners = counts = count_into(b, bags + 1, owner, b.constant(1, torch.int32))
    sizes = b.unsqueeze(counts, 1)
    if mode == MAX:
        start = b.full([bags + 1, rows.shape[1]], -torch.inf, rows.dtype)
        result = b.select(sizes > 0, b.scatter(start, b.unsqueeze(owner, 1), rows, "maximum"), 0)
        winners = _first_winners(b, ids, owner, rows, result)
    else:
        result = count_into(b, bags + 1, owner, rows)
    if mode == MEAN:
        result = result / b.convert(b.maximum(sizes, 1), rows.dtype)
    result, counts, winners = (b.slice_axis(x, 0, 0, bags) for x in (result, counts, winners))
    is_plain_sum = mode == SUM and table.dtype != torch.float64 and not b.sizes.proves(le(0, padding_id))
    owner = b.full([0], 0, ids.dtype) if is_plain_sum else owners(b, ids, offsets, bags, -1)  # as on the CPU
    return narrow(b, result, table.dtype), *(b.convert(x, ids.dtype) for x in (owner, counts, winners))


@rule(aten.embedding_bag)
def public_embedding_bag(b: Context, table: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    """Here a negative padding id counts from the end, and in the private ops it stands for none."""
    padding_id = args[7] if len(args) > 7 else None
    if padding_id is not None and padding_id < 0:
        padding_id += table.shape[0]
    return b.call(aten._embedding_bag.default, table, *args[:7], -1 if padding_id is None else padding_id)


@rule(aten.embedding_renorm)
@promoting()
def embedding_renorm(b: Builder, table: Tensor, ids: Tensor, limit: float, order: float) -> Tensor:
    rows = checked_index(b, flattened(b, ids), table.shape[0], from_end=True)
    used = b.unsqueeze(count_into(b, table.shape[0], rows, b.constant(1, torch.int32)) > 0, 1)
    lengths = vector_norm(b, table, order, [1], keepdim=True)
    return b.select(used & (lengths > limit), table * (limit / (lengths + 1e-7)), table)


def segment_slots(
    b: Builder, x: Tensor, lengths: Tensor | None, offsets: Tensor | None, axis: int
) -> tuple[Tensor, Tensor]:
    """The segment of each element, counted from 1 with a spare one at both ends, and the offsets."""
    if offsets is None:
        assert lengths is not None
        offsets = b.pad_axis(cumsum(b, b.convert(lengths, torch.int32), axis), axis, 1, 0)
    offsets = b.convert(offsets, torch.int32)
    return bisect(b, offsets, b.iota(x.shape[: axis + 1], axis), right=True), offsets


@rule(aten.segment_reduce)
@promoting()
def segment_reduce(
    b: Builder,
    x: Tensor,
    reduce: str,
    lengths: Tensor | None,
    indices: None,
    offsets: Tensor | None,
    axis: int,
    unsafe: bool,
    initial: Any,
) -> Tensor:
    axis, combiner = axis % x.rank, _SEGMENT_COMBINERS[reduce]
    slots, offsets = segment_slots(b, x, lengths, offsets, axis)
    count = offsets.shape[axis] - 1
    start = dtypes.identity_of(combiner, x.dtype) if initial is None else initial
    result = b.full([*x.shape[:axis], count + 2, *x.shape[axis + 1 :]], start, x.dtype)
    result = b.slice_axis(b.scatter(result, coordinates(b, slots, axis), x, combiner), axis, 1, count + 1)
    if reduce != "mean":
        return result
    sizes = b.slice_axis(offsets, axis, 1, count + 1) - b.slice_axis(offsets, axis, 0, count)
    sizes = sizes if initial is None else b.maximum(sizes, 1)
    return result / b.broadcast(b.convert(sizes, x.dtype), result.shape, range(axis + 1))
