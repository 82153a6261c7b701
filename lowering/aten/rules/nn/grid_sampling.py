"""Sampling images at computed positions."""

import functools
import itertools
import operator
from collections.abc import Sequence

import torch

from lowering.aten.promotion import promoting
from lowering.aten.registry import aten, rule
from lowering.aten.rules.common import absolute, floor, is_nan, round_even
from lowering.ir import Builder, Tensor
from lowering.library.filters import cubic
from shape_inference import Size, maximum

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)

_Tap = tuple[Tensor, Tensor]  # the index, and the weight


def _folded(b: Builder, position: Tensor, size: Size, padding: int, align_corners: bool) -> Tensor:
    """Bring a position into the image, unless the outside counts as zero."""
    if padding == _ZEROS:
        return position
    if padding == _REFLECTION:
        start, span = (0, maximum(size - 1, 1)) if align_corners else (-0.5, size)
        distance = absolute(position - start)
        phase = distance - floor(distance / (2 * span)) * (2 * span)
        position = b.minimum(phase, -phase + 2 * span) + start
    return b.clamp(b.select(is_nan(position), 0, position), 0, size - 1)


def _taps(b: Builder, unit: Tensor, size: Size, mode: int, padding: int, align_corners: bool) -> list[_Tap]:
    """The pixels of one axis that each sample reads, in an image that has a frame of zeros."""
    extent = b.tensor(size - 1 if align_corners else size, unit.dtype)
    position = (unit + 1) * (extent * 0.5) - (0 if align_corners else 0.5)
    if mode != _BICUBIC:
        position = _folded(b, position, size, padding, align_corners)
    left = round_even(position) if mode == _NEAREST else floor(position)
    offsets = {_NEAREST: [0], _BILINEAR: [0, 1], _BICUBIC: [-1, 0, 1, 2]}[mode]
    start = b.select(is_nan(left), -3, left) if padding == _ZEROS else left  # outside, for each tap

    def tap(offset: int) -> _Tap:
        place = start + offset
        if mode == _BICUBIC:
            place = _folded(b, place, size, padding, align_corners)
            weight = cubic(b, position - left - offset)
        elif mode == _BILINEAR:
            weight = position - left if offset else 1 - (position - left)
        else:
            weight = b.full(unit.shape, 1, unit.dtype)
        return b.convert(b.clamp(place + 1, 0, size + 1), torch.int32), weight

    return list(map(tap, offsets))


@rule(aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d)
@promoting(2)
def grid_sample(b: Builder, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    last = x.rank - 1
    b.same_size(x.shape[0], grid.shape[0])
    b.same_size(grid.shape[last], x.rank - 2)
    units = [b.slice_axis(grid, last, axis, axis + 1) for axis in reversed(range(x.rank - 2))]
    taps = [
        _taps(b, unit, size, mode, padding, align_corners)
        for unit, size in zip(units, x.shape[2:], strict=True)
    ]
    frame = [0, *[1] * (x.rank - 2), 0]
    pixels = b.pad(b.move_axis(x, 1, last), 0, frame, frame)

    def corner(*choice: _Tap) -> Tensor:
        indices, weights = zip(*choice, strict=True)
        found = b.gather_nd(pixels, b.concatenate([b.iota(units[0].shape, 0), *indices], last))
        return found * functools.reduce(operator.mul, weights)

    corners = itertools.starmap(corner, itertools.product(*taps))
    return b.move_axis(functools.reduce(operator.add, corners), last, 1)


@rule(aten.affine_grid_generator)
@promoting()
def affine_grid(b: Builder, theta: Tensor, shape: Sequence[Size], align_corners: bool) -> Tensor:
    spatial = shape[2:]

    def centres(axis: int) -> Tensor:
        size = spatial[axis]
        doubled = b.convert(b.iota([size]) * 2 - (size - 1), theta.dtype)
        return b.broadcast(doubled / (maximum(size - 1, 1) if align_corners else size), spatial, [axis])

    points = [*map(centres, reversed(range(len(spatial)))), b.full(spatial, 1, theta.dtype)]
    mapped = b.dot_general(theta, b.stack(points, 0), ([2], [0]))
    return b.move_axis(mapped, 1, mapped.rank - 1)
