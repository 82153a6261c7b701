"""Static convolutions as sums of slices and as matrix products. Images have their channels last."""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence

from lowering.ir import Builder, Op, Tensor


def _places(extent: Sequence[int]) -> Iterator[tuple[int, ...]]:
    return itertools.product(*map(range, extent))


def _padded(b: Builder, op: Op, x: Tensor) -> Tensor:
    window = op.attributes
    high = [max(n, 0) for n in window["high"]]
    gaps = [step - 1 for step in window["lhs_dilation"]]
    return b.pad(x, 0, [0, *window["low"], 0], [0, *high, 0], [0, *gaps, 0])


def _strided_pixels(
    b: Builder,
    x: Tensor,
    place: Sequence[int],
    gaps: Sequence[int],
    counts: Sequence[int],
    steps: Sequence[int],
) -> Tensor:
    """Return `counts` pixels that are `steps` apart along each spatial axis, from `place * gaps` on."""
    start = [i * gap for i, gap in zip(place, gaps, strict=True)]
    limit = [first + (n - 1) * step + 1 for first, n, step in zip(start, counts, steps, strict=True)]
    return b.slice(x, [0, *start, 0], [x.shape[0], *limit, x.shape[-1]], [1, *steps, 1])


def _tap(b: Builder, op: Op, x: Tensor, place: Sequence[int]) -> Tensor:
    """Return the elements of `x` that this place in the kernel meets."""
    window = op.attributes
    return _strided_pixels(
        b, _padded(b, op, x), place, window["dilation"], op.results[0].shape[2:], window["stride"]
    )


def _patches(b: Builder, images: Sequence[Tensor]) -> Tensor:
    """Return a matrix with a row for each pixel, ordered as PyTorch's kernels are: by channel, then image."""
    channels = images[0].shape[-1]
    pixels = images[0].numel // channels
    joined = b.reshape(b.concatenate(images, images[0].rank - 1), [pixels, len(images), channels])
    return b.reshape(b.transpose(joined, [0, 2, 1]), [pixels, channels * len(images)])


def depthwise(b: Builder, op: Op, x: Tensor, kernel: Tensor) -> Tensor:
    """Return a sum of scaled slices, which fuses into one loop. XLA would convolve each channel alone."""
    taps = [_tap(b, op, x, place) for place in _places(kernel.shape[2:])]
    rows = b.reshape(b.transpose(kernel, [*range(2, x.rank), 1, 0]), [len(taps), x.shape[-1]])
    terms = (tap * b.squeeze(b.slice_axis(rows, 0, i, i + 1), 0) for i, tap in enumerate(taps))
    return functools.reduce(operator.add, terms)


def patches_first(b: Builder, op: Op, x: Tensor, kernel: Tensor, *, is_prepared: bool) -> Tensor:
    """Return the convolution as a matrix of patches times the kernel, which is known as im2col.

    `is_prepared` says that the kernel is stored with its features last.
    """
    taps = [_tap(b, op, x, place) for place in _places(kernel.shape[2:])]
    rows = _patches(b, taps)
    features = kernel.shape[0]
    if is_prepared:  # then there is one tap
        stored = b.reshape(b.transpose(kernel, [*range(2, x.rank), 1, 0]), [rows.shape[1], features])
        product = b.dot_general(rows, stored, ([1], [0]))
    else:
        product = b.dot_general(rows, b.reshape(kernel, [features, rows.shape[1]]), ([1], [1]))
    return b.reshape(product, [*taps[0].shape[:-1], features])


def product_first(b: Builder, op: Op, x: Tensor, weight: Tensor) -> Tensor:
    """Return a transposed convolution as a product whose columns are then shifted and summed (col2im).

    The kernel of `op` is `weight` mirrored. This reads `weight` as it is stored.
    """
    channels, features, *extent = weight.shape
    places = list(_places(extent))
    rows = b.reshape(x, [x.numel // channels, channels])
    product = b.dot_general(rows, b.reshape(weight, [channels, features * len(places)]), ([1], [0]))
    shares = b.reshape(product, [*x.shape[:-1], features, len(places)])
    terms = (
        _tap(b, op, b.squeeze(b.slice_axis(shares, x.rank, i, i + 1), x.rank), place)
        for i, place in enumerate(reversed(places))
    )
    return functools.reduce(operator.add, terms)


def kernel_gradient(b: Builder, op: Op, x: Tensor, grad: Tensor) -> Tensor:
    """Return the result of `op`, which slides `grad` over `x` with their batches as channels.

    It is laid out as a kernel.
    """
    window = op.attributes
    channels, features, *extent = op.results[0].shape
    padded = _padded(b, op, x)
    seen = [
        _strided_pixels(b, padded, place, window["stride"], grad.shape[1:-1], window["dilation"])
        for place in _places(extent)
    ]
    rows = _patches(b, seen)
    product = b.dot_general(b.reshape(grad, [rows.shape[0], features]), rows, ([0], [0]))
    return b.reshape(product, [features, channels, *extent])
