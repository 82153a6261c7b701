"""`interpolate` in every mode."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from lowering.aten.promotion import narrow, widen
from lowering.aten.registry import aten, rule
from lowering.aten.rules.common import existing, is_number
from lowering.ir import Builder, RuntimeScalar, Tensor, Unsupported
from lowering.library.filters import Filter, blend, byte_taps, float_taps
from lowering.library.resampling import resample, resize, resize_axis
from shape_inference import Condition, Size, all_of, any_of, eq, floordiv, le, lt, mod, ne, negate

Scale = float | RuntimeScalar | None
_LONGEST_AXIS = 1 << 18
_SMALL_IMAGE = 128  # eager has another kernel up to this height plus width


def _reciprocal(b: Builder, scale: float | RuntimeScalar, dtype: torch.dtype) -> Tensor:
    """Rounded once, as eager's is: the last place decides which neighbour is the nearest."""
    if not isinstance(scale, RuntimeScalar):
        return b.constant(1 / scale, dtype)
    value = b.tensor(scale, dtype)
    quotient = value.made_by("divide")
    return quotient.operands[1] / quotient.operands[0] if quotient else 1 / value


def _step(
    b: Builder, old: Size, new: Size, scale: Scale, ignored: Condition, dtype: torch.dtype
) -> Tensor | None:
    """1 / `scale`, except at the sizes for which eager ignores it."""
    if scale is None:
        return None
    step = _reciprocal(b, scale, dtype)
    if b.sizes.proves(negate(ignored)):
        return step
    return b.select(b.truth(ignored), b.tensor(old, dtype) / new, step)


def _filter_axis(b: Builder, x: Tensor, axis: int, new: Size, how: Filter, scale: Scale) -> Tensor:
    """One axis of `resample`, where a `scale` may override the ratio of the sizes."""
    old = x.shape[axis]
    if (how.antialias or not x.is_float) and b.sizes.equal(old, new):
        return x
    if not x.is_float:
        if isinstance(scale, RuntimeScalar):
            raise Unsupported("the scale factor of bytes depends on a size or a value", "pass size= instead")
        return blend(b, x, axis, byte_taps(b, how, old, new, scale))
    step = _step(b, old, new, scale, eq(old, new) if how.antialias else any_of(), x.dtype)
    width = how.width(math.ceil(1 / scale), 1) if isinstance(scale, float) else None
    return blend(b, x, axis, float_taps(b, how, old, new, x.element, step, width))


def _rounds_alike(b: Builder, size: Size, scale: float, ratio: Fraction) -> Condition:
    """Where `ratio` gives the size that the float does. 90 * 0.7, for one, is just below 63."""
    sizes = np.arange(min(b.sizes.upper_bound(size) or _LONGEST_AXIS, _LONGEST_AXIS) + 1)
    differing = sizes[np.floor(sizes * scale) != sizes * ratio.numerator // ratio.denominator]
    if not differing.size:
        return all_of()
    if (differing % ratio.denominator).any():
        return lt(size, int(differing[0]))
    runs = np.split(differing, np.flatnonzero(np.diff(differing) != ratio.denominator) + 1)
    outside = (any_of(lt(size, int(run[0])), lt(int(run[-1]), size)) for run in runs)
    return any_of(ne(mod(size, ratio.denominator), 0), all_of(*outside))


def _scaled_size(b: Builder, size: Size, scale: Any) -> Size:
    if not is_number(scale):
        raise Unsupported("the scale factor depends on a size or a value", "pass size= instead")
    if isinstance(size, int):
        return math.floor(size * scale)
    ratio = Fraction(scale).limit_denominator(10_000)
    b.require(_rounds_alike(b, size, scale, ratio), f"eager rounds this size times {scale} in its own way")
    return floordiv(size * ratio.numerator, ratio.denominator)


def _own_scale(b: Builder, old: Size, new: Size, scale: Scale) -> Scale:
    """`scale`, unless it is just the ratio of the sizes."""
    if not scale or isinstance(scale, RuntimeScalar):
        return scale or None
    ratio = Fraction(scale)
    is_ratio = ratio.denominator < 1024 and b.sizes.equal(old * ratio.numerator, new * ratio.denominator)
    return None if is_ratio else scale


def _ignores_scale(mode: str, old: Size, new: Size, sizes: Sequence[Size]) -> Condition:
    """Eager's kernels have shortcuts for an axis that keeps or doubles its size."""
    if mode == "nearest" and len(sizes) == 2:
        return all_of(le(sum(sizes), _SMALL_IMAGE), any_of(eq(old, new), eq(2 * old, new)))
    return eq(old, new) if mode == "linear" else any_of()


def _interpolate(
    b: Builder, x: Tensor, sizes: Sequence[Size], scales: Sequence[Scale], mode: str, align_corners: bool
) -> Tensor:
    dtype = x.dtype
    is_nearest = mode.startswith("nearest")
    if not is_nearest and dtype.is_floating_point:
        x = widen(b, x)
    elif not is_nearest and (dtype != torch.uint8 or len(sizes) != 2):
        raise Unsupported("PyTorch blends no integers but uint8 images", "convert the input to float first")
    axes = zip(x.shape[2:], sizes, scales, strict=True)
    scales = [None if align_corners else _own_scale(b, *each) for each in axes]
    how = None
    if not is_nearest and (mode != "linear" or not x.is_float):
        how = Filter(mode.removesuffix("_antialiased"), mode.endswith("_antialiased"), bool(align_corners))
    if not any(scales):
        if not b.sizes.same_shape(x.shape[2:], sizes):
            x = resample(b, x, sizes, how) if how else resize(b, x, sizes, mode, align_corners)
        return narrow(b, x, dtype)
    for axis, (size, scale) in reversed(list(enumerate(zip(sizes, scales, strict=True), 2))):
        if how:
            x = _filter_axis(b, x, axis, size, how, scale)
        else:
            ignored = _ignores_scale(mode, x.shape[axis], size, sizes)
            real = x.dtype if mode == "linear" else torch.float32
            step = _step(b, x.shape[axis], size, scale, ignored, real)
            x = resize_axis(b, x, axis, size, mode, align_corners, step)
    return narrow(b, x, dtype)


def _register(mode: str, *packets: Any) -> None:
    """Only the modes that blend have an `align_corners` argument, which comes before the scales."""

    @rule(*(packet.default for packet in packets))
    def to_sizes(b: Builder, x: Tensor, sizes: Sequence[Size], *rest: Any) -> Tensor:
        align_corners = len(rest) > len(sizes) and rest[0]
        return _interpolate(b, x, sizes, rest[-len(sizes) :], mode, align_corners)

    @rule(*(packet.vec for packet in packets))
    def to_sizes_or_scales(b: Builder, x: Tensor, sizes: Sequence[Size] | None, *rest: Any) -> Tensor:
        *align_corners, scales = rest
        scales = scales or [None] * (x.rank - 2)
        sizes = sizes or [_scaled_size(b, *pair) for pair in zip(x.shape[2:], scales, strict=True)]
        return to_sizes(b, x, sizes, *align_corners, *scales)


_register("nearest", aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d)
_register("nearest_exact", *(getattr(aten, f"_upsample_nearest_exact{rank}d") for rank in (1, 2, 3)))
_register("linear", aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d)
_register("cubic", aten.upsample_bicubic2d)
_register("linear_antialiased", aten._upsample_bilinear2d_aa)
_register("cubic_antialiased", aten._upsample_bicubic2d_aa)
_register("lanczos_antialiased", *existing("_upsample_lanczos2d_aa"))
