"""Pools with a sliding window, in one to three dimensions, and unpooling."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowering.aten.promotion import narrow, widen
from lowering.aten.registry import Rule, aten, rule
from lowering.aten.rules.common import checked_index, is_nan
from lowering.ir import Builder, Sizes, Tensor, dtypes
from lowering.library import windows
from shape_inference import Size, le, product
from shape_inference.windows import trailing_padding, window_count, window_extent


@dataclass(frozen=True)
class Window:
    """How a pool slides along one axis. With the padding `high`, the last window ends inside."""

    axis: int
    size: Size
    kernel: Size
    stride: Size
    low: Size
    high: Size
    dilation: Size

    @property
    def count(self) -> Size:
        return window_count(self.size, self.kernel, self.stride, self.low, self.high, self.dilation)

    @property
    def is_fixed(self) -> bool:
        return all(isinstance(n, int) for n in (self.kernel, self.stride, self.low, self.high, self.dilation))

    def starts(self, b: Builder) -> Tensor:
        return b.iota([self.count]) * self.stride - self.low


def windows_of(
    b: Builder, x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> list[Window]:
    """The windows over the last axes of `x`, from the arguments of a pool."""
    found = []
    axes = itertools.count(x.rank - len(kernel))
    for axis, *along in zip(axes, kernel, stride or kernel, padding, dilation, strict=False):
        extent, step, low, gap = along
        high = b.sizes.simplify(trailing_padding(extent, step, low, gap, ceil_mode))
        window = Window(axis, x.shape[axis], extent, step, low, high, gap)
        found.append(window)
        b.require(le(1, window.count), "the input is smaller than the pooling window")
    return found


def _lists(sliding: Sequence[Window]) -> dict[str, Any]:
    return {key: [getattr(window, key) for window in sliding] for key in ("kernel", "stride", "low", "high")}


def _gathered(b: Builder, x: Tensor, sliding: Sequence[Window], combiner: str) -> Tensor:
    """For windows whose size is symbolic, which `reduce_window` cannot take."""
    for w in reversed(sliding):  # so that a gradient goes to the first of equal maxima
        if b.sizes.equal(w.kernel, w.size) and w.low == 0 and w.dilation == 1 and b.sizes.equal(w.count, 1):
            x = b.reduce(x, combiner, [w.axis], keepdim=True)
            continue
        padded = b.pad_axis(x, w.axis, w.low, w.high, dtypes.identity_of(combiner, x.dtype))
        shape = [w.count, w.kernel]
        places = b.iota(shape, 0) * w.stride + b.iota(shape, 1) * w.dilation
        x = b.reduce(b.take(padded, places, w.axis), combiner, [w.axis + 1])
    return x


def _with_batch(compute: Callable[..., Any]) -> Rule:
    """For `compute(b, x, kernel, ...)`, which then always gets [N, C, *spatial]."""

    @functools.wraps(compute)
    def lower(b: Builder, x: Tensor, kernel: Sizes, *args: Any) -> Any:
        if x.rank == len(kernel) + 2:
            return compute(b, x, kernel, *args)
        result = compute(b, b.unsqueeze(x, 0), kernel, *args)
        return b.squeeze(result, 0) if isinstance(result, Tensor) else [b.squeeze(y, 0) for y in result]

    return lower


def _largest(b: Builder, x: Tensor, sliding: Sequence[Window]) -> Tensor:
    if not all(window.is_fixed for window in sliding):
        return _gathered(b, x, sliding, "maximum")
    return windows.max_pool(b, x, **_lists(sliding), dilation=[window.dilation for window in sliding])


@rule(aten.max_pool1d, aten.max_pool2d, aten.max_pool3d)
@_with_batch
def max_pool(b: Builder, x: Tensor, *window: Any) -> Tensor:
    return _largest(b, x, windows_of(b, x, *window))


def best_places(
    b: Builder, x: Tensor, places: Tensor | None, axis: int, taps: Tensor, valid: Tensor | None, step: Size
) -> tuple[Tensor, Tensor]:
    """Pool one axis, where `taps` and `valid` are [windows, taps] and `step` is the axis's flat stride.

    As in PyTorch's kernels, the first of equal values wins, but the last NaN does. Pooling the axes from
    last to first keeps that order. `valid` may be None if the taps are neighbours: one in the padding then
    only repeats another.
    """
    taps = b.clamp(taps, 0, x.shape[axis] - 1)
    seen = b.take(x, taps, axis)
    flat = b.broadcast(taps * step, seen.shape, [axis, axis + 1])
    flat = flat if places is None else flat + b.take(places, taps, axis)

    def if_valid(y: Tensor, otherwise: Any) -> Tensor:
        if valid is None:
            return y
        return b.select(b.broadcast(valid, seen.shape, [axis, axis + 1]), y, otherwise)

    seen = if_valid(seen, dtypes.lowest(x.dtype))
    best = b.reduce(seen, "maximum", [axis + 1], keepdim=True)
    none = dtypes.highest(torch.int32)
    first = b.reduce(b.select(b.eq(seen, best), if_valid(flat, none), none), "minimum", [axis + 1])
    best = b.squeeze(best, axis + 1)
    if not x.dtype.is_floating_point:
        return best, first
    last_nan = b.reduce(b.select(is_nan(seen), flat, -1), "maximum", [axis + 1])
    return b.select(last_nan < 0, best, math.nan), b.select(last_nan < 0, first, last_nan)


@rule(aten.max_pool1d_with_indices, aten.max_pool2d_with_indices, aten.max_pool3d_with_indices)
@_with_batch
def max_pool_with_indices(b: Builder, x: Tensor, *window: Any) -> list[Tensor]:
    sliding = windows_of(b, x, *window)
    best, places = x, None
    for w in reversed(sliding):
        taps = b.unsqueeze(w.starts(b), 1) + b.iota([w.count, w.kernel], 1) * w.dilation
        step = product(x.shape[w.axis + 1 :])
        valid = (taps >= 0) & (taps < w.size) if w.dilation > 1 else None
        best, places = best_places(b, best, places, w.axis, taps, valid, step)
    assert places is not None
    return [_largest(b, x, sliding), b.convert(places, torch.int64)]


def divisors(b: Builder, sliding: Sequence[Window], with_padding: bool) -> Tensor | Size:
    """How many elements each window averages. What overhangs the padding never counts."""
    result: Any = 1
    for w in sliding:
        margin = w.low if with_padding else 0
        last_end = (w.count - 1) * w.stride - w.low + window_extent(w.kernel)
        if margin == w.low and b.sizes.proves(le(last_end, w.size + margin)):
            result = result * w.kernel
            continue
        starts = w.starts(b)
        lengths = b.minimum(starts + w.kernel, w.size + margin) - b.maximum(starts, -margin)
        result = b.unsqueeze(lengths, *range(1, sliding[-1].axis - w.axis + 1)) * result
    return result


@rule(aten.avg_pool1d, aten.avg_pool2d, aten.avg_pool3d)
@_with_batch
def avg_pool(
    b: Builder,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    with_padding: bool,
    override: Size | None = None,
) -> Tensor:
    sliding = windows_of(b, x, kernel, stride, padding, [1] * len(kernel), ceil_mode)
    divisor, wide = override or divisors(b, sliding, with_padding), widen(b, x)
    if not (x.dtype.is_floating_point and all(window.is_fixed for window in sliding)):
        return narrow(b, _gathered(b, wide, sliding, "add") / b.tensor(divisor, wide.dtype), x.dtype)
    mean, area = windows.avg_pool(b, wide, **_lists(sliding)), product(kernel)
    if isinstance(divisor, Tensor) or divisor != area:
        mean = mean * (area / b.tensor(divisor, wide.dtype))
    return narrow(b, mean, x.dtype)


def scatter_planes(b: Builder, x: Tensor, indices: Tensor, plane: Sizes, combiner: str) -> Tensor:
    """Put each value at its flat index in its own plane, of that shape."""
    lead = x.shape[: x.rank - len(plane)]
    rows = [product(lead), product(x.shape[len(lead) :])]
    places = b.reshape(checked_index(b, indices, product(plane)), rows) + b.iota(rows, 0) * product(plane)
    zeros = b.full([rows[0] * product(plane)], 0, x.dtype)
    return b.reshape(b.scatter(zeros, b.unsqueeze(places, 2), b.reshape(x, rows), combiner), [*lead, *plane])


@rule(aten.max_unpool2d, aten.max_unpool3d)
def max_unpool(b: Builder, x: Tensor, indices: Tensor, size: Sizes, *window: Any) -> Tensor:
    return scatter_planes(b, x, indices, size, "set")
