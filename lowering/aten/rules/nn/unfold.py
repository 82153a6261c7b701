"""`unfold` and `fold`: images as columns of patches, and back."""

import functools
import math
import operator
from collections.abc import Sequence

from lowering.aten.promotion import promoting
from lowering.aten.registry import aten, rule
from lowering.aten.rules.common import element
from lowering.ir import Builder, Sizes, Tensor
from shape_inference import Size, floordiv, is_static, lt, product
from shape_inference.windows import window_count


def _count(b: Builder, size: Size, kernel: Size, dilation: Size, padding: Size, stride: Size) -> Size:
    count = window_count(size, kernel, stride, padding, padding, dilation)
    b.require(lt(0, count), "the patch must fit into the padded image")
    return count


def _places(b: Builder, sizes: Sizes, windows: Sequence[Sizes]) -> Tensor:
    """[taps, patches]: where each element of each patch lies in the padded and flattened image."""
    counts = [_count(b, size, *window) for size, window in zip(sizes, windows, strict=True)]
    shape = [windows[0][0], windows[1][0], *counts]
    row, column = (
        b.iota(shape, axis) * gap + b.iota(shape, axis + 2) * step
        for axis, (_, gap, _, step) in enumerate(windows)
    )
    return b.reshape(row * (sizes[1] + 2 * windows[1][2]) + column, [product(shape[:2]), product(counts)])


@rule(aten.im2col)
def im2col(b: Builder, x: Tensor, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Tensor:
    *lead, channels, _, _ = x.shape
    windows = list(zip(kernel, dilation, padding, stride, strict=True))
    if not is_static(*kernel, *dilation, *padding, *stride):
        padded = b.pad(x, 0, *[[0] * (x.rank - 2) + list(padding)] * 2)
        places = _places(b, x.shape[-2:], windows)
        patches = b.take(b.reshape(padded, [*lead, channels, product(padded.shape[-2:])]), places, x.rank - 2)
        return b.reshape(patches, [*lead, channels * places.shape[0], places.shape[1]])
    for done, (size, gap, edge, step) in enumerate(windows):
        axis = x.rank - 2 + done
        reach = (_count(b, x.shape[axis], size, gap, edge, step) - 1) * step + 1
        x = b.pad_axis(x, axis, edge, edge)
        taps = [b.slice_axis(x, axis, tap * gap, tap * gap + reach, step) for tap in range(size)]
        x = b.stack(taps, x.rank - 2)
    return b.reshape(x, [*lead, channels * math.prod(kernel), x.shape[-2] * x.shape[-1]])


@rule(aten.col2im)
@promoting()
def col2im(
    b: Builder,
    x: Tensor,
    sizes: Sequence[Size],
    kernel: Sizes,
    dilation: Sizes,
    padding: Sizes,
    stride: Sizes,
) -> Tensor:
    *lead, depth, _ = x.shape
    windows = list(zip(sizes, kernel, dilation, padding, stride, strict=True))
    counts = [_count(b, *window) for window in windows]
    if not is_static(*kernel, *dilation, *padding, *stride):
        places = _places(b, sizes, [window[1:] for window in windows])
        planes = [*lead, b.sizes.simplify(floordiv(depth, places.shape[0]))]
        patches = b.transpose(b.reshape(x, [product(planes), *places.shape]), [1, 2, 0])
        padded = [size + 2 * edge for size, edge in zip(sizes, padding, strict=True)]
        zeros = b.full([product(padded), product(planes)], 0, x.dtype)
        images = b.transpose(b.scatter(zeros, b.unsqueeze(places, 2), patches, "add"), [1, 0])
        limits = [size + edge for size, edge in zip(sizes, padding, strict=True)]
        return b.slice(
            b.reshape(images, [*planes, *padded]), [*[0] * len(planes), *padding], [*planes, *limits]
        )
    x = b.reshape(x, [*lead, depth // math.prod(kernel), *kernel, *counts])
    for done, (full, size, gap, edge, step) in enumerate(windows):
        axis = x.rank - 3 + done  # once the axis of the taps is gone
        slack = full + 2 * edge - (x.shape[axis + 1] - 1) * step - 1
        layers = []
        for tap in range(size):
            layer = element(b, x, len(lead) + 1, tap)
            layers.append(b.pad_axis(layer, axis, tap * gap, slack - tap * gap, interior=step - 1))
        x = b.slice_axis(functools.reduce(operator.add, layers), axis, edge, edge + full)
    return x
