"""Convolutions of any rank, plain and transposed."""

import functools
import operator
from typing import Any

import numpy as np

from lowering.aten.promotion import narrow, promoting, widen
from lowering.aten.registry import aten, rule
from lowering.aten.rules.common import along, batched, element, imag, real
from lowering.aten.rules.indexing.masks import unravel
from lowering.aten.rules.shaping.padding import pad_or_crop
from lowering.ir import Builder, Sizes, Tensor
from lowering.library import windows
from lowering.library.scans import counted_loop
from shape_inference import Size, canonical, floordiv, is_static, lt, product
from shape_inference.windows import window_count

_MOST_TAPS_SPELT_OUT = 256  # a larger kernel is a loop, which is slower


def fixed(b: Builder, values: Sizes, count: int, what: str) -> list[int]:
    return [b.static(value, what) for value in list(values) * (count // len(values))]


def convolve(
    b: Builder, x: Tensor, weight: Tensor, stride: Sizes, low: Sizes, high: Sizes, gaps: Sizes, groups: Size
) -> Tensor:
    if not is_static(groups) and (kernel := _shared_kernel(b, weight, groups)) is not None:
        batch, _, *spatial = x.shape
        x = b.reshape(x, [batch * groups, kernel.shape[1], *spatial])
        result = convolve(b, x, kernel, stride, low, high, gaps, 1)
        return b.reshape(result, [batch, weight.shape[0], *result.shape[2:]])
    is_fixed = is_static(groups, *stride, *gaps)
    if not (is_fixed and is_static(*low, *high)):
        x = pad_or_crop(b, x, [0, 0, *low], [0, 0, *high], 0)
        low = high = [0] * len(stride)
    if not is_fixed:
        return _tap_by_tap(b, x, weight, stride, gaps, groups)
    return b.convolution(x, weight, stride, low, high, gaps, groups)


def _shared_kernel(b: Builder, weight: Tensor, groups: Size) -> Tensor | None:
    """The kernel of one group, if `weight` repeats it for each, as a blur does. They are then a batch."""
    source = weight
    while reshape := source.made_by("reshape"):
        source = reshape.operands[0]
    if (spread := source.made_by("broadcast_in_dim")) is None:
        return None
    (kernel,), dims = spread.operands, spread.attributes["dims"]
    axis = next((i for i, size in enumerate(source.shape) if size != 1), 0)
    outputs = b.sizes.simplify(floordiv(weight.shape[0], groups))
    is_repeated = source.shape[axis] == groups and (axis not in dims or kernel.shape[dims.index(axis)] == 1)
    if not is_repeated or not is_static(outputs) or not b.sizes.equal(outputs * groups, weight.shape[0]):
        return None
    one = b.broadcast(kernel, [*source.shape[:axis], 1, *source.shape[axis + 1 :]], dims)
    return b.reshape(one, [outputs, *weight.shape[1:]])


def _tap_by_tap(b: Builder, x: Tensor, weight: Tensor, stride: Sizes, gaps: Sizes, groups: Size) -> Tensor:
    """StableHLO fixes a convolution's groups, stride and dilation, but not the batch of a product.

    So each tap of the kernel is one product. Adding them as they come holds one shifted image at a time.
    """
    total, channels, *kernel = weight.shape
    counts = [
        window_count(size, extent, step, 0, 0, gap)
        for size, extent, step, gap in zip(x.shape[2:], kernel, stride, gaps, strict=True)
    ]
    for count in counts:
        b.require(lt(0, count), "the kernel must fit into the padded input")
    dtype, outputs, taps = x.dtype, b.sizes.simplify(floordiv(total, groups)), product(kernel)
    x = b.move_axis(b.reshape(widen(b, x), [x.shape[0], groups, channels, *x.shape[2:]]), 0, 2)
    weight = b.reshape(widen(b, weight), [groups, outputs, channels, taps])
    shape = [groups, outputs, x.shape[2], *counts]

    def term(tap: int | Tensor) -> Tensor:
        places: Any = unravel(b, tap, kernel) if isinstance(tap, Tensor) else np.unravel_index(tap, kernel)
        seen = x
        for axis, (place, count, step, gap) in enumerate(zip(places, counts, stride, gaps, strict=True), 3):
            start = (place if isinstance(place, Tensor) else int(place)) * gap
            if isinstance(start, Tensor) or not isinstance(step, int):
                seen = b.take(seen, b.iota([count]) * step + start, axis)
            else:
                seen = b.slice_axis(seen, axis, start, start + (count - 1) * step + 1, step)
        factors = element(b, weight, 3, tap) if isinstance(tap, int) else b.take(weight, tap, 3)
        if channels == 1:
            return b.broadcast(b.squeeze(factors, 2), shape, [0, 1]) * seen
        return b.dot_general(factors, seen, ([2], [1]), ([0], [0]))

    if isinstance(taps, int) and taps <= _MOST_TAPS_SPELT_OUT:
        result = functools.reduce(operator.add, map(term, range(taps)))
    else:
        (result,) = counted_loop(b, taps, [b.full(shape, 0, x.dtype)], lambda tap, sum_: [sum_ + term(tap)])
    return narrow(b, b.reshape(b.move_axis(result, 2, 0), [shape[2], total, *counts]), dtype)


def _transposed(
    b: Builder,
    x: Tensor,
    weight: Tensor,
    stride: list[int],
    low: Sizes,
    high: Sizes,
    gaps: list[int],
    groups: Size,
) -> Tensor:
    kernel = weight.shape[2:]
    if is_static(*low, *high, *kernel, groups):
        return windows.conv_transpose(b, x, weight, stride, low, high, gaps, groups)
    mirrored = windows.mirrored_kernel(b, weight, groups)
    spread = b.pad(x, 0, [0] * x.rank, [0] * x.rank, [0, 0, *(step - 1 for step in stride)])
    low, high = (
        [canonical(gap * (size - 1) - crop) for size, gap, crop in zip(kernel, gaps, crops, strict=True)]
        for crops in (low, high)
    )
    return convolve(b, spread, mirrored, [1] * len(stride), low, high, gaps, groups)


def _padding(padding: Sizes | str, kernel: Sizes, dilation: list[int]) -> tuple[Sizes, Sizes]:
    if padding == "same":
        reach = [gap * (size - 1) for size, gap in zip(kernel, dilation, strict=True)]
        return [canonical(n // 2) for n in reach], [canonical(n - n // 2) for n in reach]
    both = [0] if padding == "valid" else list(padding)
    return (both * (len(kernel) // len(both)),) * 2


@rule(aten.convolution, aten._convolution)
@promoting(3)
def convolution(
    b: Builder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: Size,
    *backend_flags: bool,
) -> Tensor:
    rank = weight.rank - 2
    if transposed:
        stride, dilation = fixed(b, stride, rank, "the stride"), fixed(b, dilation, rank, "the dilation")
    steps, gaps = (list(values) * (rank // len(values)) for values in (stride, dilation))
    low, high = _padding(padding, weight.shape[2:], gaps)
    if transposed:
        extra = list(output_padding) * (rank // len(output_padding))
        high = [canonical(crop - more) for crop, more in zip(high, extra, strict=True)]
    compute = _transposed if transposed else convolve

    def of(x: Tensor, weight: Tensor) -> Tensor:
        if x.dtype.is_complex:
            (p, q), (r, s) = (real(x), imag(x)), (real(weight), imag(weight))
            return b.elementwise("complex", of(p, r) - of(q, s), of(p, s) + of(q, r))
        return compute(b, x, weight, steps, low, high, gaps, b.sizes.simplify(groups))

    def with_bias(x: Tensor) -> Tensor:
        result = of(x, weight)
        for size in result.shape[2:]:
            b.require(lt(0, size), "the kernel must fit into the padded input")
        return result if bias is None else result + along(b, bias, result, 1)

    return batched(b, x, weight.rank, with_bias)


@rule(aten.conv1d, aten.conv2d, aten.conv3d)
def conv(
    b: Builder,
    x: Tensor,
    weight: Tensor,
    bias: Any,
    stride: Sizes,
    padding: Any,
    dilation: Sizes,
    groups: Size,
) -> Tensor:
    return convolution(b, x, weight, bias, stride, padding, dilation, False, [0], groups)


@rule(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
def conv_transpose(
    b: Builder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: Size,
    dilation: Sizes,
) -> Tensor:
    return convolution(b, x, weight, bias, stride, padding, dilation, True, output_padding, groups)


@rule(aten.conv_tbc)
def time_first_conv(b: Builder, x: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Tensor:
    result = conv(b, b.move_axis(x, 0, 2), b.transpose(weight, [2, 1, 0]), bias, [1], [padding], [1], 1)
    return b.move_axis(result, 2, 0)
