"""Convolutions whose kernel is no constant, as matrix products with the image's patches.

XNNPACK takes such a product but no such convolution, and LiteRT's own kernel is several times slower. In a
training step they are the convolutions with learnt weights, and all that compute gradients.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lowering.ir import INT32, Builder, Op, Tensor, define
from lowering.tflite.legalize.legalizer import Legalizer, handles
from lowering.tflite.legalize.views import View
from shape_inference import Shape, Size, ceildiv, is_static, maximum, product

Offsets = Sequence[Sequence[int]]  # for each spatial axis, where each tap of the first window lies

# XNNPACK does not cut the summed axis into blocks, so a long one leaves the cache. A product for each image
# is faster, unless its result is large or the image is small.
_MOST_SUMS = 600_000
_FEWEST_PIXELS = 128

_FEWEST_PRODUCTS = 96

define("take_pixels", 2)


def pay_off(channels: Size, outputs: Size) -> bool:
    """Whether there are enough products for each pixel that is gathered."""
    return is_static(channels, outputs) and channels * outputs >= _FEWEST_PRODUCTS


def _offsets(taps: Sequence[Any], gaps: Sequence[int], low: Sequence[int]) -> Offsets:
    return [[tap * gap - edge for tap in range(n)] for n, gap, edge in zip(taps, gaps, low, strict=True)]


def _pixels(b: Builder, x: Tensor) -> Tensor:
    """Return [N, C, *spatial] as [N, pixels, C]."""
    return b.reshape(b.move_axis(x, 1, x.rank - 1), [x.shape[0], product(x.shape[2:]), x.shape[1]])


def _patches(b: Builder, x: Tensor, counts: Shape, steps: Sequence[int], offsets: Offsets) -> Tensor:
    """Return the windows of [N, C, *spatial] as [N, windows, taps, C], with zeros outside the image.

    One gather copies them, a pixel's channels at a time.
    """
    if (
        all(list(each) == [0] for each in offsets)
        and b.sizes.same_shape(counts, x.shape[2:])
        and max(steps) == 1
    ):
        return b.unsqueeze(_pixels(b, x), 2)
    low, high = [max(-min(each), 0) for each in offsets], []
    for size, count, step, each in zip(x.shape[2:], counts, steps, offsets, strict=True):
        overhang = b.sizes.simplify(maximum((count - 1) * step + max(each) + 1 - size, 0))
        most = b.sizes.upper_bound(overhang)  # XNNPACK pads only by constants
        high.append(most if most is not None and most <= max(each) - min(each) + step else overhang)
    x = b.pad(x, 0, [0, 0, *low], [0, 0, *high])
    windows = taps = b.constant(np.zeros(1, INT32))
    for size, count, step, each, edge in zip(x.shape[2:], counts, steps, offsets, low, strict=True):
        windows = _flat_places(b, windows, size, b.convert(b.iota([count]), INT32) * step)
        taps = _flat_places(b, taps, size, b.constant(np.array(each, INT32) + edge))
    places = b.unsqueeze(windows, 1) + taps
    shape = (x.shape[0], *places.shape, x.shape[1])
    return b.append("take_pixels", [_pixels(b, x), places], {}, [(x.element, shape)])[0]


@handles("take_pixels")
def take_pixels(c: Legalizer, op: Op, pixels: View, places: View) -> View:
    """`take` would keep the stored order, which for a model's input has the channels apart."""
    return View.plain(c.e.gather(c.dense(pixels), c.dense(places), axis=1))


def _flat_places(b: Builder, rows: Tensor, width: Size, columns: Tensor) -> Tensor:
    return b.reshape(b.unsqueeze(rows * width, 1) + columns, [rows.shape[0] * columns.shape[0]])


def _image(b: Builder, pixels: Tensor, counts: Shape) -> Tensor:
    """The inverse of `_pixels`."""
    x = b.reshape(pixels, [pixels.shape[0], *counts, pixels.shape[2]])
    return b.move_axis(x, x.rank - 1, 1)


def convolution(b: Builder, x: Tensor, kernel: Tensor, shape: Shape, attributes: Mapping[str, Any]) -> Tensor:
    """Return the convolution of that `shape`, without groups, with a kernel of a static size."""
    offsets = _offsets(kernel.shape[2:], attributes["dilation"], attributes["low"])
    patches = _patches(b, x, shape[2:], attributes["stride"], offsets)
    return _image(b, b.dot_general(patches, _pixels(b, kernel), ([2, 3], [1, 2]), ((), ())), shape[2:])


def is_kernel_gradient(kernel: Shape, result: Shape) -> bool:
    """Whether a convolution has fewer windows than taps, as when a gradient slides over a layer's input."""
    if not is_static(*result[2:]):
        return False
    return not is_static(*kernel[2:]) or math.prod(kernel[2:]) > math.prod(result[2:])


def kernel_gradient(
    b: Builder, x: Tensor, grad: Tensor, shape: Shape, attributes: Mapping[str, Any]
) -> Tensor:
    """Return a convolution of that `shape` for which `is_kernel_gradient` holds.

    In the layer's terms `x` is [C / groups, groups * N, *spatial], `grad` is [O, N, *windows], and the result
    is [C / groups, O, *taps]. The stride and the dilation have changed places.
    """
    gaps, steps, low, groups = (attributes[key] for key in ("stride", "dilation", "low", "groups"))
    channels, outputs, *taps = shape
    batch, offsets = grad.shape[1], _offsets(taps, gaps, low)
    x = b.reshape(x, [channels, groups, batch, *x.shape[2:]])
    x = b.reshape(b.transpose(x, [2, 1, 0, *range(3, x.rank)]), [batch, groups * channels, *x.shape[3:]])
    grad = b.move_axis(grad, 0, 1)
    if groups == 1 and max(steps) == 1 and outputs <= 2 * channels:
        # The gradient of the layer's input reads these patches too, so they are gathered once.
        patches = _patches(b, grad, x.shape[2:], steps, [[-place for place in each] for each in offsets])
        result = b.move_axis(_summed_products(b, _pixels(b, x), patches), 2, 1)
        return b.reshape(result, shape)
    patches, grad = _patches(b, x, grad.shape[2:], steps, offsets), _pixels(b, grad)
    if groups == 1:
        result = _summed_products(b, grad, patches)
    elif (channels, outputs) == (1, groups):  # depthwise
        result = b.unsqueeze(b.transpose(b.reduce(patches * b.unsqueeze(grad, 2), "add", [0, 1]), [1, 0]), 2)
    else:
        grad = b.reshape(grad, [*grad.shape[:2], groups, outputs // groups])
        patches = b.reshape(patches, [*patches.shape[:3], groups, channels])
        result = b.dot_general(grad, patches, ([0, 1], [0, 1]), ([2], [3]))
        result = b.reshape(result, [outputs, *result.shape[2:]])
    return b.reshape(b.move_axis(result, 2, 0), shape)


def _summed_products(b: Builder, pixels: Tensor, patches: Tensor) -> Tensor:
    """Return [A, taps, B] for [N, pixels, A] and [N, pixels, taps, B]."""
    count, depth = pixels.shape[2] * product(patches.shape[2:]), b.sizes.example(pixels.shape[1]) or 0
    if isinstance(count, int) and count <= _MOST_SUMS and depth >= _FEWEST_PIXELS:
        return b.reduce(b.dot_general(pixels, patches, ([1], [1]), ([0], [0])), "add", [0])
    return b.dot_general(pixels, patches, ([0, 1], [0, 1]), ((), ()))


def transposed_phases(
    b: Builder, x: Tensor, weight: Tensor, shape: Shape, attributes: Mapping[str, Any]
) -> Tensor:
    """Return each phase of the stride of a transposed convolution of that `shape`, as further channels."""
    stride, kernel = attributes["stride"], weight.shape[2:]
    counts = tuple(
        b.sizes.simplify(ceildiv(size, step)) for size, step in zip(shape[2:], stride, strict=True)
    )
    by_tap = b.move_axis(b.reshape(weight, [*weight.shape[:2], product(kernel)]), 2, 0)
    reach = _offsets(kernel, attributes["dilation"], attributes["low"])  # from a pixel of `x` into the result
    phases = []
    for phase in itertools.product(*map(range, stride)):
        axes = [
            {tap: (start - place) // step for tap, place in enumerate(places) if (start - place) % step == 0}
            for start, step, places in zip(phase, stride, reach, strict=True)
        ]
        if not all(axes):
            phases.append(b.full([shape[0], shape[1], *counts], 0, x.element))
            continue
        patches = _patches(b, x, counts, [1] * len(stride), [list(each.values()) for each in axes])
        taps = np.ravel_multi_index(np.ix_(*map(list, axes)), kernel).ravel()  # type: ignore[arg-type]
        matrices = by_tap if len(taps) == by_tap.shape[0] else b.take(by_tap, b.constant(taps, INT32), 0)
        phases.append(_image(b, b.dot_general(patches, matrices, ([2, 3], [0, 1]), ((), ())), counts))
    return b.concatenate(phases, 1)
