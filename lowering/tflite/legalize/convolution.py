"""Convolutions of any rank, plain and transposed, all as the 2-D kind that XNNPACK runs."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lowering.ir import Builder, Op, Tensor, define
from lowering.tflite.ir import folding
from lowering.tflite.legalize import depthwise, patches, views, windows
from lowering.tflite.legalize.emptiness import may_be_empty, on_nonempty
from lowering.tflite.legalize.legalizer import Legalizer, handles
from lowering.tflite.legalize.views import View
from shape_inference import Shape, Size, is_static, maximum, minimum
from shape_inference.windows import window_count

_WINDOW = ("stride", "low", "high", "dilation")

define("depth_to_space", 1, "block")


@handles("convolution")
def convolution(c: Legalizer, op: Op, x: View, kernel: View) -> View:
    e = c.e
    attributes = op.attributes
    if may_be_empty(c, x.shape[:1]):
        return on_nonempty(c, op, lambda b, *both: b.apply(op.name, both, **attributes), x, kernel, axes=1)
    gaps = [step - 1 for step in attributes["lhs_dilation"]]
    if any(gaps):
        x = c.expand(lambda b, x: b.pad(x, 0, [0] * x.rank, [0] * x.rank, [0, 0, *gaps]), x)
    if x.rank > 4:
        return c.expand(lambda b, x, kernel: _by_planes(b, x, kernel, attributes), x, kernel)
    if _needs_patches(c, x, kernel):
        shape, groups = op.results[0].shape, attributes["groups"]
        if patches.is_kernel_gradient(kernel.shape, shape):
            if patches.pay_off(shape[0] * groups, shape[1]):
                return c.expand(
                    lambda b, x, y: patches.kernel_gradient(b, x, y, shape, attributes), x, kernel
                )
        elif groups == 1 and is_static(*kernel.shape[2:]) and patches.pay_off(x.shape[1], shape[1]):
            return c.expand(lambda b, x, y: patches.convolution(b, x, y, shape, attributes), x, kernel)
    if c.keep_nan and depthwise.reads_beyond_window(kernel, attributes["groups"]):
        return c.expand(lambda b, x, kernel: depthwise.in_pieces(b, x, kernel, attributes), x, kernel)
    layout = windows.image_layout(x.rank)
    image = views.dense(e, x, layout)
    filters = views.dense(e, kernel, layout)
    spatial_windows = windows.image_windows(kernel.shape[2:], *(attributes[key] for key in _WINDOW))
    rows, columns = spatial_windows
    if not any(gaps) and (unpadded := windows.before_same_padding(c, op.operands[0], 0, spatial_windows)):
        image, spatial_windows = unpadded
    if is_static(filters.shape[3]):  # XNNPACK counts the groups by the channels that the file states
        image = e.reshape(image, [*image.shape[:3], filters.shape[3] * attributes["groups"]])
    channels = filters.shape[0]
    shape = windows.window_shape(e, image, spatial_windows, channels)
    same = windows.pads_as_same(e, image, spatial_windows)
    options = {
        "padding": windows.SAME if same else windows.VALID,
        "strideH": rows.stride,
        "strideW": columns.stride,
        "dilationHFactor": rows.dilation,
        "dilationWFactor": columns.dilation,
    }
    code = "CONV_2D"
    groups = attributes["groups"]
    if groups > 1 and filters.shape[3] == 1 and is_static(channels):
        code = "DEPTHWISE_CONV_2D"
        filters = e.transpose(filters, [3, 1, 2, 0])
        options["depthMultiplier"] = channels // groups
    bias = e.broadcast(e.constant(0, image.dtype), [channels])
    if not same:
        image = windows.padded(e, image, spatial_windows)
    if c.keep_nan and filters.is_float and not filters.constant:
        # LiteRT's own kernel takes these, and gives the largest float for infinity. Doubling that overflows.
        halved = e.op(code, [image, e.binary("MUL", filters, 0.5), bias], shape, **options)
        result = e.binary("MUL", halved, 2)
    else:
        result = e.op(code, [image, filters, bias], shape, **options)
    return View.laid_out(result, layout, op.results[0].shape)


def _needs_patches(c: Legalizer, x: View, kernel: View) -> bool:
    is_computed = kernel.value.is_float and not kernel.value.constant
    return is_computed and c.e.profile.gathers_rows and not may_be_empty(c, x.shape + kernel.shape)


def _slice_or_pad(b: Builder, x: Tensor, axis: int, start: int, length: Size) -> Tensor:
    """Return `length` elements from `start`, with zeros where they lie outside `x`."""
    x = b.pad_axis(x, axis, max(-start, 0), b.sizes.simplify(maximum(start + length - x.shape[axis], 0)))
    return b.slice_axis(x, axis, max(start, 0), max(start, 0) + length)


def _by_planes(b: Builder, x: Tensor, kernel: Tensor, attributes: Mapping[str, Any]) -> Tensor:
    """Return a 3-D convolution as a sum of 2-D ones. LiteRT's CONV_3D is slow and has no groups."""
    stride, low, high, dilation = (attributes[key][0] for key in _WINDOW)
    taps = kernel.shape[2]
    window = {key: attributes[key][1:] for key in _WINDOW}
    batch, _, depth, *plane = x.shape
    count = window_count(depth, taps, stride, low, high, dilation)
    x = b.move_axis(_slice_or_pad(b, x, 2, -low, depth + low + high), 2, 1)

    def convolved(planes: Tensor, weights: Tensor) -> Tensor:
        images = b.reshape(planes, [batch * count, weights.shape[1] * attributes["groups"], *plane])
        return b.convolution(images, weights, **window, groups=attributes["groups"])

    def term(tap: int) -> Tensor:
        planes = b.slice_axis(x, 1, tap * dilation, tap * dilation + (count - 1) * stride + 1, stride)
        return convolved(planes, b.squeeze(b.slice_axis(kernel, 2, tap, tap + 1), 2))

    if isinstance(taps, int):
        total = functools.reduce(operator.add, map(term, range(taps)))
    else:  # the taps become channels
        places = b.iota([count, taps], 0) * stride + b.iota([count, taps], 1) * dilation
        weights = b.reshape(kernel, [kernel.shape[0], kernel.shape[1] * taps, *kernel.shape[3:]])
        total = convolved(b.move_axis(b.take(x, places, 1), 2, 3), weights)
    return b.move_axis(b.reshape(total, [batch, count, *total.shape[1:]]), 1, 2)


@handles("hlo_export.conv_transpose")
def conv_transpose(c: Legalizer, op: Op, x: View, weight: View) -> View | None:
    """One plain convolution gives every phase of the stride as channels, which are then interleaved.

    LiteRT's TRANSPOSE_CONV would size its result late, and leave XNNPACK.
    """
    attributes = op.attributes
    shape = op.results[0].shape
    stride = attributes["stride"]
    groups = attributes["groups"]
    low = attributes["low"]
    if groups == 1 and _needs_patches(c, x, weight) and not may_be_empty(c, shape):
        return c.expand(lambda b, x, y: _transposed_by_patches(b, x, y, shape, attributes), x, weight)
    if not (weight.value.constant and is_static(*weight.shape)) or x.rank > 4:
        return None
    by_phase = functools.partial(_phase_kernel, stride=stride, dilation=attributes["dilation"], groups=groups)
    stored = c.dense(weight)
    array = by_phase(folding.contents(stored))
    filters = View.plain(c.e.op("COMPUTED", [stored], array.shape, function=by_phase))
    # For each phase, which taps come from the weight. The others are zeros that fill the kernel up.
    is_real = _phase_kernel(np.ones((1, 1, *weight.shape[2:]), bool), stride, attributes["dilation"], 1)[:, 0]
    overlap = [taps - 1 for taps in array.shape[2:]]  # the padding of a full convolution
    ones = [1] * len(stride)
    # Positions that the crop would drop whole are not computed.
    skipped = [min(crop // step, most) for crop, step, most in zip(low, stride, overlap, strict=True)]
    dropped = [max(crop, 0) // step for crop, step in zip(attributes["high"], stride, strict=True)]
    before = [most - max(count, 0) for most, count in zip(overlap, skipped, strict=True)]
    after = [most - minimum(count, most) for most, count in zip(overlap, dropped, strict=True)]

    def phase(b: Builder, x: Tensor, number: int) -> Tensor:
        """Return one phase, without the zero taps, whose product with infinity would be NaN."""
        taps = [np.unique(places).tolist() for places in is_real[number].nonzero()]
        if not taps[0]:
            axes = zip(x.shape[2:], before, after, overlap, strict=True)
            counts = [size + low + high - most for size, low, high, most in axes]
            return b.full([x.shape[0], shape[1], *counts], 0, x.element)
        phases = array.reshape(groups, len(is_real), -1, *array.shape[1:])
        kernel = phases[:, number].reshape(-1, *array.shape[1:])
        gaps = [places[1] - places[0] if len(places) > 1 else 1 for places in taps]
        kernel = kernel[:, :, *(slice(t[0], t[-1] + 1, gap) for t, gap in zip(taps, gaps, strict=True))]
        first = [count - places[0] for count, places in zip(before, taps, strict=True)]
        last = [count - most + places[-1] for count, most, places in zip(after, overlap, taps, strict=True)]
        return b.convolution(x, b.constant(kernel), ones, first, last, gaps, groups)

    def formula(b: Builder, x: Tensor, filters: Tensor) -> Tensor:
        if is_real.all() or not c.keep_nan:
            phases = b.convolution(x, filters, ones, before, after, ones, groups)
            result = _interleaved(b, phases, stride, groups)
        else:
            phases = b.concatenate([phase(b, x, i) for i in range(len(is_real))], 1)
            result = _interleaved(b, phases, stride, 1)
        for axis, (crop, step, most, kept) in enumerate(zip(low, stride, overlap, before, strict=True), 2):
            result = _slice_or_pad(b, result, axis, crop - (most - kept) * step, shape[axis])
        return result

    if may_be_empty(c, x.shape[:1]):
        return on_nonempty(c, op, formula, x, filters, axes=1)
    return c.expand(formula, x, filters)


def _transposed_by_patches(
    b: Builder, x: Tensor, weight: Tensor, shape: Shape, attributes: Mapping[str, Any]
) -> Tensor:
    result = patches.transposed_phases(b, x, weight, shape, attributes)
    if max(attributes["stride"]) > 1:
        result = _interleaved(b, result, attributes["stride"], 1)
    return b.slice(result, [0] * result.rank, shape)


def _phase_kernel(
    weight: np.ndarray, stride: Sequence[int], dilation: Sequence[int], groups: int
) -> np.ndarray:
    """Return the kernel of the plain convolution that gives every phase of a transposed one.

    `weight` is [C, O / groups, *kernel], and the result is [groups * phases * O / groups, C / groups, *taps].
    """
    channels, outputs, *kernel = weight.shape
    extents = [gap * (size - 1) + 1 for size, gap in zip(kernel, dilation, strict=True)]
    taps = [-(-extent // step) for extent, step in zip(extents, stride, strict=True)]
    spread = np.zeros([channels, outputs, *map(operator.mul, taps, stride)], weight.dtype)
    spread[:, :, *map(slice, [0] * len(taps), extents, dilation)] = weight
    pairs = [size for pair in zip(taps, stride, strict=True) for size in pair]
    split = spread.reshape(groups, channels // groups, outputs, *pairs)
    tap_axes = range(3, split.ndim, 2)
    phase_axes = range(4, split.ndim, 2)
    ordered = np.flip(split, tuple(tap_axes)).transpose(0, *phase_axes, 2, 1, *tap_axes)
    return ordered.reshape(-1, channels // groups, *taps)


def _interleaved(b: Builder, x: Tensor, stride: Sequence[int], groups: int) -> Tensor:
    """Return `x` with the phases in its channels spread over the spatial axes."""
    batch, channels, *spatial = x.shape
    outputs = channels // math.prod(stride)
    shape = (batch, outputs, *map(operator.mul, spatial, stride))
    if groups == 1 and len(stride) == 2 and stride[0] == stride[1] > 1:
        return b.append("depth_to_space", [x], {"block": stride[0]}, [(x.element, shape)])[0]
    rank = len(stride)
    split = b.reshape(x, [batch, groups, *stride, outputs // groups, *spatial])
    pairs = zip(range(3 + rank, split.rank), range(2, 2 + rank), strict=True)
    woven = [axis for pair in pairs for axis in pair]
    channels_last = b.reshape(b.transpose(split, [0, *woven, 1, 2 + rank]), [batch, *shape[2:], outputs])
    return b.move_axis(channels_last, x.rank - 1, 1)


@handles("depth_to_space")
def depth_to_space(c: Legalizer, op: Op, x: View) -> View:
    layout = windows.image_layout(4)
    shape = op.results[0].shape
    result = c.e.depth_to_space(views.dense(c.e, x, layout), op.attributes["block"])
    return View.laid_out(result, layout, shape)
