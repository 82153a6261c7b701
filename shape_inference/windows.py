"""Sliding-window arithmetic, free of branches on the size."""

from shape_inference.expressions import Size, canonical, floordiv, minimum


def window_extent(kernel: Size, dilation: Size = 1) -> Size:
    return canonical(dilation * (kernel - 1) + 1)


def window_count(size: Size, kernel: Size, stride: Size, low: Size, high: Size, dilation: Size = 1) -> Size:
    """How many windows fit along an axis that is padded by `low` and `high`."""
    return canonical(floordiv(size + low + high - window_extent(kernel, dilation), stride) + 1)


def trailing_padding(kernel: Size, stride: Size, padding: Size, dilation: Size, ceil_mode: bool) -> Size:
    """The high padding that gives PyTorch's number of pooling windows at every size.

    `ceil_mode` admits a last window that overhangs, unless it would start in the padding.
    """
    return minimum(padding + stride - 1, window_extent(kernel, dilation) - 1) if ceil_mode else padding
