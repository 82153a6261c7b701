"""Resizing images."""

import numpy as np

from lowering.ir import INT32, Builder, Op, Tensor, Trait
from lowering.ir.elements import size_in
from lowering.library.resampling import RESAMPLE, RESIZE, filter_of
from lowering.tflite.ir.emitter import Emitter
from lowering.tflite.ir.graph import Enlargement, Value
from lowering.tflite.ir.grids import UINT8
from lowering.tflite.legalize import views, windows
from lowering.tflite.legalize.banded import Axis, Resampler
from lowering.tflite.legalize.elementwise import bytes_as_floats
from lowering.tflite.legalize.emptiness import may_be_empty
from lowering.tflite.legalize.legalizer import Legalizer, handles
from lowering.tflite.legalize.movement import sliced
from lowering.tflite.legalize.views import View
from shape_inference import floordiv, is_static

BLEND_NAME = "bilinear blend"  # of the convolutions whose kernels are no weights, and must stay exact
BLEND_STEP = 1 / 16  # which divides each of their taps


@handles(RESIZE)
def resize(c: Legalizer, op: Op, x: View) -> View | None:
    e = c.e
    mode = op.attributes["mode"]
    shape = op.results[0].shape
    if x.rank > 4 or not x.value.is_float or may_be_empty(c, x.shape + shape):
        return None
    layout = windows.image_layout(x.rank)
    image = views.dense(e, x, layout)
    stored = [1 if axis is None else shape[axis] for axis in layout]
    aligned = bool(op.attributes["align_corners"])
    doubles = e.env.same_shape(stored[1:3], [2 * size for size in image.shape[1:3]]) and is_static(stored[3])
    # XNNPACK has no nearest resize, and a bilinear one only to a fixed size.
    if doubles and not aligned and (mode != "linear" or not is_static(*stored[1:3])):
        if mode == "linear":
            result = _bilinear_double(e, image)
        else:
            result = e.depth_to_space(e.concatenate([image] * 4, 3), 2)
    else:
        code = "RESIZE_BILINEAR" if mode == "linear" else "RESIZE_NEAREST_NEIGHBOR"
        centred = mode != "nearest" and not aligned
        inputs = [image, e.sizes.vector(stored[1:3])]
        result = e.op(code, inputs, stored, alignCorners=aligned, halfPixelCenters=centred)
    factor = e.env.simplify(floordiv(stored[1], image.shape[1]))
    is_whole = isinstance(factor, int) and factor > 1 and not aligned
    if is_whole and e.env.same_shape(stored[1:3], [factor * size for size in image.shape[1:3]]):
        result.enlarges = Enlargement(image, factor, is_bilinear=mode == "linear")
    return View.laid_out(result, layout, shape)


@handles(RESAMPLE)
def resample(c: Legalizer, op: Op, x: View, *scalars: View) -> View | None:
    how = filter_of(op)
    shape = op.results[0].shape
    is_bytes = op.operands[0].element == UINT8
    if not (is_bytes or how.antialias) or x.value.constant or may_be_empty(c, x.shape + shape):
        return None
    sizes = [size_in(c.sizes, each) for each in op.operands[1:3]] or shape[2:]
    if None in sizes:
        return None
    is_finite = not c.keep_nan or _holds_integers(op.operands[0])
    if is_bytes:
        x = x.holding(bytes_as_floats(c, x.value))

    def formula(b: Builder, x: Tensor, *scalars: Tensor) -> Tensor:
        axes = map(Axis, sizes, shape[2:], scalars[2:] or (None, None))
        return Resampler(b, how, is_bytes, is_finite).resized(x, *axes)

    with c.wide(is_needed=is_static(*x.shape[2:], *sizes)):  # the weights are then computed ahead of time
        result = c.expand(formula, x, *scalars)
    return result.holding(c.e.cast(result.value, INT32)) if is_bytes else result


def _holds_integers(x: Tensor) -> bool:
    while x.is_float and x.op and (x.op.name == "convert" or x.op.has(Trait.REARRANGES)):
        x = x.op.operands[0]
    return x.element.itemsize == 1 and not x.is_float


def _bilinear_double(e: Emitter, image: Value) -> Value:
    """Return `image` at twice its height and width, by a depthwise convolution.

    With the edges repeated, every 2x2 block of old pixels surrounds four new ones, which blend it.
    """
    batch, height, width, channels = image.shape
    for axis, size in ((1, height), (2, width)):
        first, last = (sliced(e, image, {axis: (place, place + 1, 1)}) for place in (0, size - 1))
        image = e.concatenate([first, image, last], axis, is_internal=True)
    taps = (0.75, 0.25), (0.25, 0.75)
    kernel = np.stack([np.outer(down, across) for down in taps for across in taps], 2).repeat(channels, 2)
    weights = [e.constant(x, image.dtype) for x in (kernel[None], np.zeros(4 * channels))]
    options = {"padding": windows.VALID, "strideH": 1, "strideW": 1, "depthMultiplier": 1}
    shape = (batch, height + 1, width + 1, 4 * channels)
    phases = e.op("DEPTHWISE_CONV_2D", [e.concatenate([image] * 4, 3), *weights], shape, **options)
    phases.name = BLEND_NAME
    return sliced(e, e.depth_to_space(phases, 2), {1: (1, 2 * height + 1, 1), 2: (1, 2 * width + 1, 1)})
