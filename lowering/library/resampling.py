"""Resizing and reflection padding."""

import dataclasses
from collections.abc import Sequence

from lowering.ir import FLOAT32, INT32, Builder, Op, Tensor
from lowering.library.filters import Filter, Taps, blend, byte_taps, float_taps, source_positions
from shape_inference import Size

RESIZE, RESAMPLE = "hlo_export.resize", "hlo_export.resample"


def resize_axis(
    b: Builder,
    x: Tensor,
    axis: int,
    new: Size,
    mode: str,
    align_corners: bool = False,
    step: Tensor | None = None,
    chosen: Tensor | None = None,
) -> Tensor:
    """One axis of `resize`, or the `chosen` elements of it. A `step` overrides the ratio old / new."""
    old = x.shape[axis]
    if step is None and b.sizes.equal(old, new):
        return x if chosen is None else b.take(x, chosen, axis)
    dtype = x.element if mode == "linear" else FLOAT32
    position = b.maximum(source_positions(b, old, new, mode, align_corners, step, dtype), 0)
    if chosen is not None:
        position = b.take(position, chosen, 0)
    left = b.minimum(b.convert(position, INT32), old - 1)
    if mode != "linear":
        return b.take(x, left, axis)
    weight = b.minimum(position - b.convert(left, dtype), 1)
    shape = (*x.shape[:axis], *position.shape, *x.shape[axis + 1 :])
    near, far = (b.broadcast(share, shape, [axis]) for share in (1 - weight, weight))
    return b.take(x, left, axis) * near + b.take(x, b.minimum(left + 1, old - 1), axis) * far


def resize(b: Builder, x: Tensor, sizes: Sequence[Size], mode: str, align_corners: bool = False) -> Tensor:
    """Resize the axes after the first two. `mode` is "nearest", "nearest_exact" or "linear" (floats only)."""

    def decompose(x: Tensor) -> list[Tensor]:
        for axis, size in reversed(list(enumerate(sizes, 2))):
            x = resize_axis(b, x, axis, size, mode, align_corners)
        return [x]

    attributes = {"mode": mode, "align_corners": align_corners}
    return b.composite(RESIZE, [x], attributes, decompose, key=tuple(sizes))[0]


def resample(b: Builder, x: Tensor, sizes: Sequence[Size], how: Filter) -> Tensor:
    """Resize the height and width of floats or bytes with a filter. Bytes are rounded after each axis."""

    def decompose(x: Tensor) -> list[Tensor]:
        for axis in (3, 2):
            if not b.sizes.equal(x.shape[axis], sizes[axis - 2]):
                x = blend(b, x, axis, taps_for(b, how, x, axis, sizes[axis - 2]))
        return [x]

    return b.composite(RESAMPLE, [x], dataclasses.asdict(how), decompose, key=tuple(sizes))[0]


def resample_window(
    b: Builder, x: Tensor, sizes: Sequence[Size], how: Filter, corner: Sequence[Size], window: Sequence[Size]
) -> Tensor:
    """A part of what `resample` gives. The composite also takes the `sizes` and the `corner`, as scalars."""

    def decompose(x: Tensor, *scalars: Tensor) -> list[Tensor]:
        for axis in (3, 2):
            taps = taps_for(b, how, x, axis, sizes[axis - 2])
            x = blend(b, x, axis, taps.of_elements(b, b.iota([window[axis - 2]]) + scalars[axis]))
        return [x]

    scalars = [b.size(size, INT32) for size in (*sizes, *corner)]
    return b.composite(RESAMPLE, [x, *scalars], dataclasses.asdict(how), decompose, key=(*sizes, *window))[0]


def taps_for(b: Builder, how: Filter, x: Tensor, axis: int, new: Size) -> Taps:
    if x.is_float:
        return float_taps(b, how, x.shape[axis], new, x.element)
    return byte_taps(b, how, x.shape[axis], new)


def filter_of(op: Op) -> Filter:
    attributes = op.attributes
    return Filter(attributes["kernel"], bool(attributes["antialias"]), bool(attributes["align_corners"]))


def is_resize(op: Op) -> bool:
    """Whether `op` resizes a whole tensor, so that it does nothing where the sizes stay."""
    return op.kind in (RESIZE, RESAMPLE) and len(op.operands) == 1


def resize_like(b: Builder, op: Op, x: Tensor, sizes: Sequence[Size]) -> Tensor:
    """Resize `x` in the way of `op`, for which `is_resize` holds."""
    if op.kind == RESAMPLE:
        return resample(b, x, sizes, filter_of(op))
    return resize(b, x, sizes, op.attributes["mode"], op.attributes["align_corners"])


def reflect_axis(b: Builder, x: Tensor, axis: int, low: Size, high: Size) -> Tensor:
    size = x.shape[axis]
    before = b.reverse(b.slice_axis(x, axis, 1, low + 1), [axis])
    after = b.reverse(b.slice_axis(x, axis, size - 1 - high, size - 1), [axis])
    return b.concatenate([before, x, after], axis)


def reflect_pad(b: Builder, x: Tensor, low: Sequence[int], high: Sequence[int]) -> Tensor:
    """`low` and `high` cover every axis, and are less than its size."""

    def decompose(x: Tensor) -> list[Tensor]:
        for axis in range(x.rank):
            if low[axis] or high[axis]:
                x = reflect_axis(b, x, axis, low[axis], high[axis])
        return [x]

    return b.composite("hlo_export.reflect_pad", [x], {"low": tuple(low), "high": tuple(high)}, decompose)[0]
