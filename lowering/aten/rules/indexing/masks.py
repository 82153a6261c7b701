"""Boolean masks as positions. Their number is a size that depends on values."""

from collections.abc import Sequence

import torch

from lowering.aten.context import Context
from lowering.aten.registry import aten, rule
from lowering.aten.rules.common import element
from lowering.ir import Builder, Tensor, Unsupported, splat_value
from lowering.library.positions import flattened
from lowering.library.scans import cumsum
from lowering.library.selection import true_positions
from shape_inference import DimRange, Size, maximum


def size_from(b: Builder, count: Tensor, limit: Size | None) -> Size:
    """The size that the scalar `count` holds. The same count always gives the same symbol."""
    if (known := b.known_size(count)) is not None:
        return known
    bound = None if limit is None else b.sizes.upper_bound(limit)
    return b.bind_size(count, DimRange(b.sizes.fresh_name("count"), 0, bound, None, limit))


def count_true(b: Builder, mask: Tensor) -> Tensor:
    return b.reduce(b.convert(mask, torch.int32), "add", range(mask.rank))


def _tested_value(b: Builder, mask: Tensor) -> int | None:
    """1 or 0, if the mask repeats a constant or a flag that was tested, as in `if done.any(): x[done]`."""
    if (constant := splat_value(mask)) is not None:
        return int(constant)
    if (op := mask.made_by("not")) is not None:
        value = _tested_value(b, op.operands[0])
        return None if value is None else 1 - value
    if (op := mask.made_by("reshape", "broadcast_in_dim")) is not None:
        return _tested_value(b, op.operands[0])
    if not isinstance(b, Context) or b.in_region or mask.numel != 1:
        return None
    try:
        return None if b.known_size(b.reshape(mask, [])) is None else int(b.branch(mask))
    except Unsupported:  # an ExportedProgram has no paths
        return None


def flat_positions(b: Builder, mask: Tensor) -> Tensor:
    """Where the true elements are in the flattened mask."""
    if (value := _tested_value(b, mask)) is not None:
        return b.iota([mask.numel * value])
    return true_positions(b, flattened(b, mask), size_from(b, count_true(b, mask), mask.numel))


def unravel(b: Builder, positions: Tensor, shape: Sequence[Size]) -> list[Tensor]:
    coordinates = []
    for size in reversed(shape[1:]):
        quotient = positions / b.maximum(b.tensor(size, positions.dtype), 1)
        coordinates.append(positions - quotient * size)
        positions = quotient
    return [positions, *reversed(coordinates)][: len(shape)]


def true_coordinates(b: Builder, mask: Tensor) -> list[Tensor]:
    """One int32 vector for each axis of the mask."""
    return unravel(b, flat_positions(b, mask), mask.shape)


def ranks_among_true(b: Builder, mask: Tensor) -> Tensor:
    """For each true element, how many come before it in row-major order."""
    return b.reshape(cumsum(b, b.convert(flattened(b, mask), torch.int32), 0), mask.shape) - 1


@rule(aten.nonzero, aten.argwhere)
def nonzero(b: Builder, x: Tensor) -> Tensor:
    mask = b.convert(x, torch.bool)
    if x.rank == 0:
        return b.full([*flat_positions(b, mask).shape, 0], 0, torch.int64)
    return b.convert(b.stack(true_coordinates(b, mask), 1), torch.int64)


@rule(aten.nonzero_numpy, aten.where.default)
def nonzero_columns(b: Builder, x: Tensor) -> list[Tensor]:
    found = nonzero(b, x if x.rank else b.unsqueeze(x, 0))
    return [element(b, found, 1, axis) for axis in range(max(x.rank, 1))]


@rule(aten.nonzero_static)
def nonzero_static(b: Builder, x: Tensor, size: Size, fill_value: int) -> Tensor:
    if x.rank == 0:
        return b.full([size, 0], 0, torch.int64)
    mask = flattened(b, b.convert(x, torch.bool))
    slots = b.select(mask, b.minimum(ranks_among_true(b, mask), size), size)  # one spare slot
    found = b.scatter(b.full([size + 1], -1, torch.int32), b.unsqueeze(slots, 1), b.iota(mask.shape))
    found = b.slice_axis(found, 0, 0, size)
    coordinates = b.convert(b.stack(unravel(b, found, x.shape), 1), torch.int64)
    return b.select(b.unsqueeze(found < 0, 1), fill_value, coordinates)


@rule(aten.masked_select)
def masked_select(b: Builder, x: Tensor, mask: Tensor) -> Tensor:
    shape = b.broadcast_shapes(x.shape, mask.shape)
    return b.take(flattened(b, b.broadcast(x, shape)), flat_positions(b, b.broadcast(mask, shape)), 0)


def fill_true(b: Builder, x: Tensor, mask: Tensor, rows: Tensor) -> Tensor:
    """`x` with successive `rows` wherever the mask over its leading axes is true."""
    last = maximum(rows.shape[0] - 1, 0)
    rows = b.pad_axis(rows, 0, 0, 1)  # so that there is a row to read even if none is true
    chosen = b.take(rows, b.clamp(ranks_among_true(b, mask), 0, last), 0)
    return b.select(b.broadcast(mask, x.shape, range(mask.rank)), chosen, x)


@rule(aten.masked_scatter)
def masked_scatter(b: Builder, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    shape = b.broadcast_shapes(x.shape, mask.shape)
    mask = b.broadcast(mask, shape)
    b.check(count_true(b, mask) <= source.numel, "the source has fewer elements than the mask selects")
    return fill_true(b, b.broadcast(x, shape), mask, flattened(b, source))
