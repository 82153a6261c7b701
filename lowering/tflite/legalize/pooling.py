"""Pools, and sliding reductions in general."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from lowering.ir import Builder, Op, Tensor, dtypes
from lowering.library.windows import avg_pool, max_pool
from lowering.tflite.ir.graph import Value
from lowering.tflite.legalize import views, windows
from lowering.tflite.legalize.elementwise import magnitude, nan_where
from lowering.tflite.legalize.emptiness import may_be_empty, on_nonempty
from lowering.tflite.legalize.legalizer import Legalizer, handles
from lowering.tflite.legalize.views import View

_WINDOW = ("kernel", "stride", "low", "high")

# The GPU's max pool starts from -10000. Lower maxima come from a second pool, of a shrunken image.
_GPU_LIMIT = 2.0**13
_GPU_SHRINKING = 2.0**128 / _GPU_LIMIT
_GPU_FILL = -4 * _GPU_LIMIT  # below what either pool must return, and a shader in float16 can spell it


@handles("reduce_window")
def reduce_window(c: Legalizer, op: Op, x: View) -> View:
    """Reduce one axis after another, by combining shifted slices."""
    attributes = op.attributes
    shape = op.results[0].shape
    combiner = attributes["combiner"]
    fill = dtypes.to_array(dtypes.identity_of(combiner, op.results[0].element), op.results[0].element)

    def formula(b: Builder, x: Tensor) -> Tensor:
        x = b.pad(x, b.convert(b.constant(fill), x.element), attributes["low"], attributes["high"])
        sliding = zip(attributes["window"], attributes["stride"], attributes["dilation"], strict=True)
        for axis, (size, stride, gap) in enumerate(sliding):
            span = (shape[axis] - 1) * stride + 1
            taps = [b.slice_axis(x, axis, tap * gap, tap * gap + span, stride) for tap in range(size)]
            x = functools.reduce(functools.partial(b.elementwise, combiner), taps)
        return x

    return c.expand(formula, x)


def _pool(
    c: Legalizer, code: str, image: Value, spatial_windows: Sequence[windows.Window], padding: int
) -> Value:
    """Return the pool of an `image` that is not yet padded.

    With SAME padding, the kernel leaves out what lies outside the image.
    """
    e = c.e
    rows, columns = spatial_windows
    shape = windows.window_shape(e, image, spatial_windows, image.shape[3])
    if padding == windows.VALID:
        needs_fill = code == "MAX_POOL_2D" and image.span[0] < 0  # only a PAD with zeros stays in XNNPACK
        lowest = -math.inf if e.profile.has_infinite_constants else _GPU_FILL
        image = windows.padded(
            e, image, spatial_windows, e.constant(lowest, image.dtype) if needs_fill else None
        )
    sizes = {"filterHeight": rows.kernel, "filterWidth": columns.kernel}
    return e.op(code, [image], shape, padding=padding, strideH=rows.stride, strideW=columns.stride, **sizes)


@handles("hlo_export.max_pool", "hlo_export.avg_pool")
def pool(c: Legalizer, op: Op, x: View) -> View | None:
    e = c.e
    attributes = op.attributes
    is_max = op.kind == "hlo_export.max_pool"
    is_dilated = max(attributes.get("dilation", [1])) > 1
    if not x.value.is_float or math.prod(attributes["kernel"]) == 1 or is_dilated:
        return None
    if may_be_empty(c, x.shape[:2]):
        window = [attributes[key] for key in _WINDOW]
        return on_nonempty(c, op, lambda b, x: _pooled(b, x, is_max, *window), x, axes=2)
    if x.rank > 4:
        return c.expand(lambda b, x: _by_planes(b, x, attributes, is_max), x)
    if c.keep_nan and any(map(operator.gt, attributes["stride"], attributes["kernel"])):
        return c.expand(lambda b, x: _with_gaps(b, x, attributes, is_max), x)
    layout = windows.image_layout(x.rank)
    image = views.dense(e, x, layout)
    spatial_windows = windows.image_windows(*(attributes[key] for key in _WINDOW))
    if is_max and (unpadded := windows.before_same_padding(c, op.operands[0], -math.inf, spatial_windows)):
        image, spatial_windows = unpadded
    padding = windows.SAME if is_max and windows.pads_as_same(e, image, spatial_windows) else windows.VALID
    result = _pool(c, "MAX_POOL_2D" if is_max else "AVERAGE_POOL_2D", image, spatial_windows, padding)
    if is_max and e.profile.clips_max_pool and image.span[0] < -_GPU_LIMIT:
        shrunk = _pool(c, "MAX_POOL_2D", e.binary("MUL", image, 1 / _GPU_SHRINKING), spatial_windows, padding)
        is_in_range = e.binary("GREATER", result, -_GPU_LIMIT)
        result = e.select(is_in_range, result, e.binary("MUL", shrunk, _GPU_SHRINKING))
    if c.keep_nan and is_max:  # XNNPACK's maximum skips NaN, and its average turns it into -inf
        result = nan_where(
            c, result, _pool(c, "AVERAGE_POOL_2D", magnitude(c, image), spatial_windows, padding)
        )
    elif c.keep_nan and image.span[0] >= 0:
        result = nan_where(c, result, result)
    elif c.keep_nan:  # where the average should be NaN, that of the opposites is -inf too
        opposite = _pool(c, "AVERAGE_POOL_2D", e.binary("MUL", image, -0.5), spatial_windows, padding)
        result = e.binary("SUB", e.binary("MUL", result, 0.5), opposite)
    return View.laid_out(result, layout, op.results[0].shape)


def _pooled(b: Builder, x: Tensor, is_max: bool, *window: Any) -> Tensor:
    kernel, stride, low, high = window
    if is_max:
        return max_pool(b, x, kernel, stride, low, high, [1] * len(kernel))
    return avg_pool(b, x, kernel, stride, low, high)


def _with_gaps(b: Builder, x: Tensor, attributes: Mapping[str, Any], is_max: bool) -> Tensor:
    """Return a pool whose stride exceeds its window, as a denser pool and a strided slice.

    XNNPACK takes no such stride, and LiteRT's own kernel loses infinity.
    """
    kernel, stride, low, high = (attributes[key] for key in _WINDOW)
    # The largest divisor of each stride that is within the window.
    dense = [
        max(n for n in range(1, size + 1) if step % n == 0) for size, step in zip(kernel, stride, strict=True)
    ]
    x = _pooled(b, x, is_max, kernel, dense, low, high)
    return b.slice(x, [0] * x.rank, x.shape, [1, 1, *map(operator.floordiv, stride, dense)])


def _by_planes(b: Builder, x: Tensor, attributes: Mapping[str, Any], is_max: bool) -> Tensor:
    """Return a 3-D pool as one over each plane, and then one along the depth."""
    batch, channels, depth, *plane = x.shape
    planes = b.reshape(b.move_axis(x, 2, 1), [batch * depth, channels, *plane])
    planes = _pooled(b, planes, is_max, *(attributes[key][1:] for key in _WINDOW))
    rows, columns = planes.shape[2:]
    stacks = b.move_axis(b.reshape(planes, [batch, depth, channels, rows * columns]), 1, 2)
    unit_window = zip(_WINDOW, (1, 1, 0, 0), strict=True)
    stacks = _pooled(b, stacks, is_max, *((attributes[key][0], neutral) for key, neutral in unit_window))
    return b.reshape(stacks, [*stacks.shape[:3], rows, columns])
