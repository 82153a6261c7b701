"""Matrix products, convolutions, Fourier transforms and batch normalisation."""

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from lowering.ir import BOOL, INT32, Axes, Builder, Tensor, Unsupported, sorting_order
from lowering.library.norms import mean
from lowering.library.windows import conv_transpose, mirrored_kernel
from lowering.mlir.foreign.importer import Importer, dtype_of, handles, window_lists
from lowering.mlir.foreign.ops.shaping import padded, sides_of
from lowering.mlir.foreign.syntax import Node
from shape_inference import is_static
from shape_inference.windows import window_count


def _factors(b: Builder, node: Node, x: Tensor, y: Tensor) -> list[Tensor]:
    """In the dtype that the sum is kept in. `entry.py` sees to the precision."""
    dtype = INT32 if dtype_of(node) == BOOL else dtype_of(node)
    for z in (x, y):
        if z.is_float and (dtype.kind in "iu" or z.element.itemsize > dtype.itemsize):
            dtype = z.element
    return [b.convert(z, dtype) for z in (x, y)]


@handles("dot_general")
def dot_general(
    im: Importer,
    node: Node,
    x: Tensor,
    y: Tensor,
    *,
    dot_dimension_numbers: Mapping[str, Axes],
    precision_config: Any = None,
) -> Tensor:
    contract, batch = (
        (dot_dimension_numbers[f"lhs_{kind}_dimensions"], dot_dimension_numbers[f"rhs_{kind}_dimensions"])
        for kind in ("contracting", "batching")
    )
    x, y = _factors(im.b, node, x, y)
    return im.b.convert(im.b.dot_general(x, y, contract, batch), dtype_of(node))


@handles("dot")
def dot(im: Importer, node: Node, x: Tensor, y: Tensor, *, precision_config: Any = None) -> Tensor:
    x, y = _factors(im.b, node, x, y)
    return im.b.convert(im.b.dot_general(x, y, ([x.rank - 1], [0])), dtype_of(node))


@handles("convolution dynamic_conv")
def convolution(
    im: Importer,
    node: Node,
    x: Tensor,
    kernel: Tensor,
    widths: Tensor | None = None,
    *,
    dimension_numbers: Mapping[str, Any],
    feature_group_count: int,
    batch_group_count: int,
    window_strides: Axes | None = None,
    padding: Any = None,
    lhs_dilation: Axes | None = None,
    rhs_dilation: Axes | None = None,
    window_reversal: Sequence[bool] = (),
    precision_config: Any = None,
) -> Tensor:
    def order(tensor: str, first: str, second: str) -> list[int]:
        lead = (dimension_numbers[f"{tensor}_{role}_dimension"] for role in (first, second))
        return [*lead, *dimension_numbers[f"{tensor}_spatial_dimensions"]]

    b, groups = im.b, feature_group_count
    x, kernel = _factors(b, node, x, kernel)
    x = b.transpose(x, order("input", "batch", "feature"))
    kernel = b.transpose(kernel, order("kernel", "output_feature", "input_feature"))
    kernel = b.reverse(kernel, [axis for axis, is_reversed in enumerate(window_reversal, 2) if is_reversed])
    if batch_group_count > 1:  # each part of the batch becomes a group of channels
        groups, (batch, channels, *image) = batch_group_count, x.shape
        parts = b.move_axis(b.reshape(x, [groups, batch // groups, channels, *image]), 0, 1)
        x = b.reshape(parts, [batch // groups, groups * channels, *image])
    lists = window_lists(x.rank - 2, stride=window_strides, spread=lhs_dilation, dilation=rhs_dilation)
    result = _convolved(
        b, x, kernel, *sides_of(im, padding if widths is None else widths, x.rank - 2), groups, **lists
    )
    return b.convert(b.transpose(result, sorting_order(order("output", "batch", "feature"))), dtype_of(node))


def _convolved(
    b: Builder,
    x: Tensor,
    kernel: Tensor,
    low: Any,
    high: Any,
    groups: int,
    stride: Axes,
    spread: Axes,
    dilation: Axes,
) -> Tensor:
    """`x` is [N, C, *spatial]."""
    has_kernel = x.is_float and x.rank > 2 and 0 not in (*x.shape, *kernel.shape)
    is_fixed, gaps = is_static(*low, *high), [0, 0, *(step - 1 for step in spread)]
    if has_kernel and is_fixed and is_static(*kernel.shape) and max(stride) == 1 < max(spread):
        reach = [gap * (size - 1) for size, gap in zip(kernel.shape[2:], dilation, strict=True)]
        before, after = (list(map(operator.sub, reach, side)) for side in (low, high))
        return conv_transpose(
            b, x, mirrored_kernel(b, kernel, groups), spread, before, after, dilation, groups
        )
    if not (has_kernel and is_fixed) or any(gaps):
        x = padded(b, x, 0, [0, 0, *low], [0, 0, *high], gaps)
        low = high = [0] * len(stride)
    counts = list(map(window_count, x.shape[2:], kernel.shape[2:], stride, low, high, dilation))
    if any(isinstance(count, int) and count <= 0 for count in counts):
        counts = [max(count, 0) if isinstance(count, int) else count for count in counts]
        return b.full([x.shape[0], kernel.shape[0], *counts], 0, x.element)
    if has_kernel:
        return b.convolution(x, kernel, stride, low, high, dilation, groups)

    def term(tap: Axes) -> Tensor:
        """LiteRT convolves only floats."""
        start = list(map(operator.mul, tap, dilation))
        limit = [
            first + (count - 1) * step + 1 for first, count, step in zip(start, counts, stride, strict=True)
        ]
        met = b.slice(x, [0, 0, *start], [*x.shape[:2], *limit], [1, 1, *stride])
        weights = b.slice(kernel, [0, 0, *tap], [*kernel.shape[:2], *(i + 1 for i in tap)])
        weights = b.reshape(weights, [groups, kernel.shape[0] // groups, kernel.shape[1]])
        return b.dot_general(
            weights, b.reshape(met, [x.shape[0], groups, kernel.shape[1], *counts]), ([2], [2]), ([0], [1])
        )

    taps = itertools.product(*(range(b.static(size, "the kernel size")) for size in kernel.shape[2:]))
    total = functools.reduce(operator.add, map(term, taps))
    return b.move_axis(b.reshape(total, [kernel.shape[0], x.shape[0], *counts]), 0, 1)


@handles("fft")
def fft(im: Importer, node: Node, x: Tensor, *, fft_type: str, fft_length: Axes) -> Tensor:
    if not fft_length:
        raise Unsupported("its fft_length is empty")
    return im.b.fft(x, fft_type, fft_length)


def _per_feature(b: Builder, x: Tensor, axis: int, *vectors: Tensor) -> list[Tensor]:
    return [b.broadcast(vector, x.shape, [axis]) for vector in vectors]


@handles("batch_norm_inference")
def batch_norm(
    im: Importer,
    node: Node,
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    centre: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    feature_index: int,
) -> Tensor:
    factor = scale / im.b.elementwise("sqrt", variance + epsilon)
    centre, factor, offset = _per_feature(im.b, x, feature_index, centre, factor, offset)
    return (x - centre) * factor + offset


@handles("batch_norm_training")
def batch_norm_training(
    im: Importer, node: Node, x: Tensor, scale: Tensor, offset: Tensor, *, epsilon: float, feature_index: int
) -> list[Tensor]:
    b, others = im.b, [axis for axis in range(x.rank) if axis != feature_index]
    centred = x - _per_feature(b, x, feature_index, centre := mean(b, x, others))[0]
    variance = mean(b, centred * centred, others)
    result = batch_norm(
        im, node, x, scale, offset, centre, variance, epsilon=epsilon, feature_index=feature_index
    )
    return [result, centre, variance]


@handles("batch_norm_grad")
def batch_norm_gradient(
    im: Importer,
    node: Node,
    x: Tensor,
    scale: Tensor,
    centre: Tensor,
    variance: Tensor,
    gradient: Tensor,
    *,
    epsilon: float,
    feature_index: int,
) -> list[Tensor]:
    b, others = im.b, [axis for axis in range(x.rank) if axis != feature_index]
    scale, centre, spread = _per_feature(
        b, x, feature_index, scale, centre, b.elementwise("sqrt", variance + epsilon)
    )
    normal = (x - centre) / spread
    explained = mean(b, gradient, others, True) + normal * mean(b, gradient * normal, others, True)
    totals = [b.reduce(each, "add", others) for each in (gradient * normal, gradient)]
    return [scale / spread * (gradient - explained), *totals]
