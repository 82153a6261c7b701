"""Joining, repeating and rearranging tensors."""

import functools
from collections.abc import Sequence

import torch

from lowering.aten.registry import aten, rule
from lowering.aten.rules.common import axes_of, replaced, with_rank
from lowering.aten.rules.shaping.padding import pad_or_crop
from lowering.aten.rules.shaping.views import diagonal
from lowering.ir import Builder, Tensor, sorting_order
from lowering.library.positions import diagonal_offsets, flattened
from shape_inference import Size, all_of, ceildiv, le, maximum, mod, product


def _alike(b: Builder, parts: Sequence[Tensor]) -> list[Tensor]:
    dtype = functools.reduce(torch.promote_types, (part.dtype for part in parts))
    return [b.convert(part, dtype) for part in parts]


@rule(aten.cat.default, aten.concat.default, aten.concatenate.default)
def cat(b: Builder, parts: Sequence[Tensor], dim: int) -> Tensor:
    parts = _alike(b, parts)
    rank = max(part.rank for part in parts)
    for part in parts:
        if part.rank < rank:  # an empty vector may be joined to anything
            b.same_size(part.numel, 0)
    parts = [part for part in parts if part.rank == rank]
    return b.concatenate(parts, dim % rank)


@rule(aten.stack, aten._stack)
def stack(b: Builder, parts: Sequence[Tensor], dim: int) -> Tensor:
    return b.stack(_alike(b, parts), dim % (parts[0].rank + 1))


def _repeat_axis(b: Builder, x: Tensor, axis: int, copies: Size, interleave: bool) -> Tensor:
    size = x.shape[axis]
    if size == 1 or copies == 1:
        return b.broadcast(x, replaced(x.shape, axis, size * copies))
    pair = (size, copies) if interleave else (copies, size)
    spread = b.broadcast(b.unsqueeze(x, axis + interleave), replaced(x.shape, axis, *pair))
    return b.reshape(spread, replaced(x.shape, axis, size * copies))


@rule(aten.repeat, aten.tile)
def repeat(b: Builder, x: Tensor, repeats: Sequence[Size]) -> Tensor:
    x = with_rank(b, x, len(repeats))
    for axis, copies in enumerate(repeats, x.rank - len(repeats)):
        x = _repeat_axis(b, x, axis, copies, interleave=False)
    return x


@rule(aten.repeat_interleave.self_int)
def repeat_interleave(
    b: Builder, x: Tensor, copies: Size, dim: int | None, output_size: Size | None
) -> Tensor:
    x = flattened(b, x) if dim is None or x.rank == 0 else x
    return _repeat_axis(b, x, (dim or 0) % x.rank, copies, interleave=True)


@rule(aten.flip)
def flip(b: Builder, x: Tensor, dims: Sequence[int]) -> Tensor:
    return b.reverse(x, axes_of(dims, x.rank)) if dims else x


@rule(aten.roll)
def roll(b: Builder, x: Tensor, shifts: Sequence[Size], dims: Sequence[int]) -> Tensor:
    if not dims or x.rank == 0:
        return b.reshape(roll(b, flattened(b, x), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        axis = dim % x.rank
        size = x.shape[axis]
        if b.sizes.proves(all_of(le(-size, shift), le(shift, size))) and isinstance(shift, int):
            cut = size - shift if shift > 0 else -shift
            x = b.concatenate([b.slice_axis(x, axis, cut, size), b.slice_axis(x, axis, 0, cut)], axis)
        else:
            cut = mod(-shift, b.sizes.simplify(maximum(size, 1)))
            x = b.slice_axis(b.concatenate([x, x], axis), axis, cut, cut + size)
    return x


@rule(aten.pixel_shuffle)
def pixel_shuffle(b: Builder, x: Tensor, factor: Size) -> Tensor:
    *lead, channels, height, width = x.shape
    channels, n = channels // factor**2, len(lead)
    blocks = b.reshape(x, [*lead, channels, factor, factor, height, width])
    blocks = b.transpose(blocks, [*range(n + 1), n + 3, n + 1, n + 4, n + 2])
    return b.reshape(blocks, [*lead, channels, height * factor, width * factor])


@rule(aten.pixel_unshuffle)
def pixel_unshuffle(b: Builder, x: Tensor, factor: Size) -> Tensor:
    *lead, channels, height, width = x.shape
    height, width, n = height // factor, width // factor, len(lead)
    blocks = b.reshape(x, [*lead, channels, height, factor, width, factor])
    blocks = b.transpose(blocks, [*range(n + 1), n + 2, n + 4, n + 1, n + 3])
    return b.reshape(blocks, [*lead, channels * factor**2, height, width])


@rule(aten.channel_shuffle, aten.native_channel_shuffle)
def channel_shuffle(b: Builder, x: Tensor, groups: Size) -> Tensor:
    grouped = b.reshape(x, replaced(x.shape, 1, groups, x.shape[1] // groups))
    return b.reshape(b.move_axis(grouped, 1, 2), x.shape)


@rule(aten.diag_embed)
def diag_embed(b: Builder, x: Tensor, offset: Size, dim1: int, dim2: int) -> Tensor:
    last = x.rank - 1
    columns = b.pad_axis(x, last, maximum(offset, 0), maximum(-offset, 0))
    size = columns.shape[last]
    matrices = b.select(b.eq(diagonal_offsets(b, size, size), offset), b.unsqueeze(columns, last), 0)
    places = [dim1 % matrices.rank, dim2 % matrices.rank]
    others = [axis for axis in range(matrices.rank) if axis not in places]
    return b.transpose(matrices, sorting_order(others + places))


@rule(aten.diagflat)
def diagflat(b: Builder, x: Tensor, offset: Size) -> Tensor:
    return diag_embed(b, b.reshape(x, [x.numel]), offset, 0, 1)


@rule(aten.diag)
def diag(b: Builder, x: Tensor, offset: Size) -> Tensor:
    return diagflat(b, x, offset) if x.rank == 1 else diagonal(b, x, offset, 0, 1)


rule(aten.linalg_diagonal)(lambda b, x, offset, dim1, dim2: diagonal(b, x, offset, dim1, dim2))


@rule(aten.resize)
def resize(b: Builder, x: Tensor, shape: Sequence[Size]) -> Tensor:
    """Elements beyond the old ones are uninitialised in eager, and 0 here."""
    return b.reshape(pad_or_crop(b, flattened(b, x), [0], [product(shape) - x.numel], 0), shape)


@rule(aten._chunk_cat)
def chunk_cat(b: Builder, tensors: Sequence[Tensor], dim: int, chunks: int) -> Tensor:
    """PyTorch's decomposition tests each tensor for whether it needs padding, which multiplies the paths."""
    axis, rows = dim % tensors[0].rank, []
    for x in tensors:
        length = b.sizes.simplify(ceildiv(x.shape[axis], chunks))
        padded = b.pad_axis(x, axis, 0, b.sizes.simplify(chunks * length - x.shape[axis]))
        rows.append(b.reshape(padded, [*x.shape[:axis], chunks, length * product(x.shape[axis + 1 :])]))
    return b.concatenate(rows, axis + 1)
