"""Keeping NaN and infinity within the windows of a depthwise convolution.

XNNPACK has kernels for a few numbers of taps, and fills a smaller window up with zero weights. Those meet the
pixels of the next windows, and zero times infinity is NaN. So such a window is cut into ones that fit.
"""

import functools
import math
import operator
from collections.abc import Mapping
from typing import Any, TypeAlias

from lowering.ir import Builder, Tensor
from lowering.tflite.legalize.views import View
from shape_inference import is_static

_Piece: TypeAlias = tuple[range, ...]  # its taps along each axis

_KERNEL_TAPS = (3, 4, 9, 25)


def reads_beyond_window(kernel: View, groups: int) -> bool:
    """Return whether this is a depthwise kernel that XNNPACK would fill up with zeros."""
    if not (kernel.value.constant and kernel.value.is_float and is_static(*kernel.shape)):
        return False
    taps = math.prod(kernel.shape[2:])
    return kernel.shape[:2] == (groups, 1) and taps < max(_KERNEL_TAPS) and taps not in _KERNEL_TAPS


@functools.cache
def _cut(piece: _Piece) -> list[_Piece]:
    """Return `piece` cut into the fewest pieces that each fit a kernel or are one tap."""
    if math.prod(map(len, piece)) in (1, *_KERNEL_TAPS):
        return [piece]
    ways = []
    for axis, taps in enumerate(piece):
        for place in range(1, len(taps)):
            first = (*piece[:axis], taps[:place], *piece[axis + 1 :])
            second = (*piece[:axis], taps[place:], *piece[axis + 1 :])
            ways.append(_cut(first) + _cut(second))
    return min(ways, key=len)


def in_pieces(b: Builder, x: Tensor, kernel: Tensor, attributes: Mapping[str, Any]) -> Tensor:
    """Return the convolution as a sum of convolutions with pieces of its kernel."""
    stride = attributes["stride"]
    dilation = attributes["dilation"]
    whole = kernel.shape[2:]

    def term(piece: _Piece) -> Tensor:
        weights = kernel
        low = list(attributes["low"])
        high = list(attributes["high"])
        for axis, taps in enumerate(piece):
            weights = b.slice_axis(weights, axis + 2, taps.start, taps.stop)
            low[axis] -= taps.start * dilation[axis]
            high[axis] -= (whole[axis] - taps.stop) * dilation[axis]
        if math.prod(map(len, piece)) > 1:
            return b.convolution(x, weights, stride, low, high, dilation, attributes["groups"])
        # A single tap is a slice times a weight. Negative padding crops.
        padded = b.pad(x, 0, [0, 0, *(max(n, 0) for n in low)], [0, 0, *(max(n, 0) for n in high)])
        starts = [0, 0, *(max(-n, 0) for n in low)]
        limits = [size + min(n, 0) for size, n in zip(padded.shape, [0, 0, *high], strict=True)]
        return b.slice(padded, starts, limits, [1, 1, *stride]) * b.squeeze(weights, 1)

    return functools.reduce(operator.add, map(term, _cut(tuple(map(range, whole)))))
