"""What convolutions and pools share: NHWC images and their padding."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from lowering.ir import Tensor, splat_value
from lowering.tflite.ir.emitter import Emitter
from lowering.tflite.ir.graph import Value
from lowering.tflite.legalize import views
from lowering.tflite.legalize.legalizer import Legalizer
from lowering.tflite.legalize.movement import sliced
from shape_inference import Size, ceildiv, floordiv, is_static, maximum
from shape_inference.windows import window_count, window_extent

SAME, VALID = 0, 1  # the schema's Padding


def image_layout(rank: int) -> list[int | None]:
    """Return the NHWC layout of [N, C, H, W]. A signal [N, C, W] is an image of one row."""
    return [0, 2, 3, 1] if rank == 4 else [0, None, 2, 1]


@dataclass(frozen=True)
class Window:
    """How a kernel slides along one axis. Negative padding crops."""

    kernel: Size = 1
    stride: int = 1
    low: Size = 0
    high: Size = 0
    dilation: int = 1

    def count(self, e: Emitter, size: Size) -> Size:
        """Return how many windows there are along an axis of `size`."""
        count = window_count(size, self.kernel, self.stride, self.low, self.high, self.dilation)
        return e.env.simplify(count)

    def pads_as_same(self, e: Emitter, size: Size) -> bool:
        """Return whether LiteRT's own SAME padding gives these windows at every size."""
        count = ceildiv(size, self.stride)
        total = maximum((count - 1) * self.stride + window_extent(self.kernel, self.dilation) - size, 0)
        return e.env.equal(self.count(e, size), count) and e.env.equal(floordiv(total, 2), self.low)


def image_windows(*lists: Sequence[Size]) -> list[Window]:
    """Return the windows along height and width, from one list for each field of `Window`."""
    windows = [Window(*fields) for fields in zip(*lists, strict=True)]
    if len(windows) == 1:  # a signal has one row
        windows.insert(0, Window())
    return windows


def window_shape(e: Emitter, image: Value, windows: Sequence[Window], channels: Size) -> tuple[Size, ...]:
    """Return the NHWC shape of the result of sliding `windows` over `image`."""
    counts = (window.count(e, size) for window, size in zip(windows, image.shape[1:3], strict=True))
    return (image.shape[0], *counts, channels)


def pads_as_same(e: Emitter, image: Value, windows: Sequence[Window]) -> bool:
    pairs = zip(windows, image.shape[1:3], strict=True)
    is_padded = any((window.low, window.high) != (0, 0) for window in windows)
    return is_padded and all(is_static(w.kernel) and w.pads_as_same(e, size) for w, size in pairs)


def before_same_padding(
    c: Legalizer, x: Tensor, fill: float, windows: Sequence[Window]
) -> tuple[Value, list[Window]] | None:
    """Return the image that `x` pads and its windows, or None unless that is SAME padding.

    LiteRT then pads by itself, by an amount that depends on the size.
    """
    pad = x.made_by("pad")
    if pad is None or splat_value(pad.operands[1]) != fill or any(w.low or w.high for w in windows):
        return None
    low, high, interior = (pad.attributes[key] for key in ("low", "high", "interior"))
    if is_static(*low, *high) or any(interior) or any(size != 0 for size in (*low[:2], *high[:2])):
        return None
    sides = zip(windows, (0, *low[2:])[-2:], (0, *high[2:])[-2:], strict=True)
    windows = [dataclasses.replace(window, low=before, high=after) for window, before, after in sides]
    image = views.dense(c.e, c.views[pad.operands[0]], image_layout(x.rank))
    return (image, windows) if pads_as_same(c.e, image, windows) else None


def padded(e: Emitter, image: Value, windows: Sequence[Window], fill: Value | None = None) -> Value:
    """Return `image` padded with `fill` as the windows ask, and cropped where their padding is negative."""
    image = e.pad(image, [(0, 0), *((max(w.low, 0), max(w.high, 0)) for w in windows), (0, 0)], fill)
    crops = {
        axis: (max(-w.low, 0), image.shape[axis] + min(w.high, 0), 1)
        for axis, w in enumerate(windows, 1)
        if min(w.low, w.high) < 0
    }
    return sliced(e, image, crops) if crops else image
