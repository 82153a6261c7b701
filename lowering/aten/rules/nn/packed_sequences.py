"""Packed sequences: the steps of a batch that are no padding, in the order of time."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from lowering.aten.registry import aten, rule
from lowering.aten.rules.common import element
from lowering.aten.rules.indexing.items import item
from lowering.aten.rules.indexing.masks import count_true
from lowering.ir import Builder, Tensor, Unsupported
from lowering.library.positions import flattened
from lowering.library.scans import cumsum
from lowering.library.selection import true_positions
from shape_inference import DimRange, Size, le, maximum


def packed(b: Builder, x: Tensor, present: Tensor, count: Size) -> Tensor:
    """The `count` rows of [time, batch, ...] that are `present`."""
    rows = b.reshape(x, [present.numel, *x.shape[2:]])
    return b.take(rows, true_positions(b, flattened(b, present), count), 0)


def unpacked(b: Builder, data: Tensor, batch_sizes: Tensor, batch: Size) -> tuple[Tensor, Tensor]:
    """[time, batch, ...] with any values in the padding, and which of its rows are present."""
    counts, places = b.convert(batch_sizes, torch.int32), b.iota([batch])
    starts = b.unsqueeze(cumsum(b, counts, 0) - counts, 1)
    return b.take(data, b.clamp(starts + places, 0, data.shape[0] - 1), 0), places < b.unsqueeze(counts, 1)


def _positive_size(b: Builder, count: Tensor, limit: Size) -> Size:
    dim = DimRange(b.sizes.fresh_name("count"), 1, b.sizes.upper_bound(limit), None, limit)
    count = b.clamp(count, 1, limit)
    return b.known_size(count) or b.bind_size(count, dim)


@rule(aten._pack_padded_sequence)
def pack(b: Builder, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = b.move_axis(x, int(batch_first), 0)
    steps, batch = x.shape[0], b.same_size(x.shape[1], lengths.shape[0])
    b.require(le(1, x.numel), "an empty tensor cannot be packed")
    b.check((lengths > 0) & (lengths <= steps), "each length must be from 1 to the number of steps")
    in_order = b.slice_axis(lengths, 0, 0, batch - 1) >= b.slice_axis(lengths, 0, 1, batch)
    b.check(in_order, "the lengths must be in decreasing order, unless enforce_sorted=False")
    present = b.unsqueeze(b.iota([steps]), 1) < b.convert(lengths, torch.int32)
    data = packed(b, x, present, _positive_size(b, count_true(b, present), present.numel))
    longest = _positive_size(b, element(b, lengths, 0, 0), steps)
    later = b.slice_axis(b.reduce(b.convert(present, torch.int64), "add", [1]), 0, 1, longest)
    # The layers read the batch's size from the first entry, so that one is spelt as the size that it is.
    return data, b.concatenate([b.full([1], batch, torch.int64), later], 0)


@rule(aten._pad_packed_sequence)
def pad(
    b: Builder, data: Tensor, batch_sizes: Tensor, batch_first: bool, value: Any, total_length: Size
) -> tuple[Tensor, Tensor]:
    x, present = unpacked(b, data, batch_sizes, item(b, element(b, batch_sizes, 0, 0)))
    x = b.select(b.broadcast(present, x.shape, [0, 1]), x, value)
    if not (isinstance(total_length, int) and total_length <= 0):
        b.require(le(x.shape[0], total_length), "total_length is less than the longest sequence")
        x = b.pad_axis(x, 0, 0, total_length - x.shape[0], value)
    return b.move_axis(x, 0, int(batch_first)), b.reduce(b.convert(present, torch.int64), "add", [0])


@rule(aten.pad_sequence)
def pad_sequence(
    b: Builder,
    sequences: Sequence[Tensor],
    batch_first: bool,
    padding_value: Any,
    padding_side: str = "right",
) -> Tensor:
    """PyTorch's own code finds the longest by tests, each of which would be a branch."""
    if padding_side not in ("left", "right"):
        raise Unsupported(f"padding_side must be 'left' or 'right', but is {padding_side!r}")
    first = sequences[0]
    longest = b.sizes.simplify(functools.reduce(maximum, (x.shape[0] for x in sequences)))
    rows = []
    for x in sequences:
        x = b.convert(x, first.dtype)
        x = b.broadcast(x, [x.shape[0], *first.shape[1:]])
        low, high = (longest - x.shape[0], 0) if padding_side == "left" else (0, longest - x.shape[0])
        rows.append(b.pad_axis(x, 0, low, high, b.tensor(padding_value, first.dtype)))
    return b.stack(rows, 0 if batch_first else 1)
