"""A convolution of an enlarged image, computed on the small one.

Each phase, or place within an enlarged pixel, has a kernel of its own. The phases are computed as channels,
and then interleaved.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from lowering.tflite.convolutions.layers import Layer, activated, add, derived, same_margins
from lowering.tflite.ir.emitter import Emitter
from lowering.tflite.ir.graph import Enlargement, Value
from lowering.tflite.legalize.movement import sliced
from shape_inference import le

Convolve = Callable[[Layer], Value]

_MOST_FACTOR = 4
# A bilinear one saves the resize but no products, and has many times the weights. Only narrow layers gain.
_MOST_BILINEAR_OUTPUTS = 32

# For a 3-tap kernel on a nearest enlargement: the share of each old pixel, by phase and tap.
_WITHIN = np.ones((1, 3, 1))
_STRADDLING = np.array([[[1.0, 0], [1, 0], [0, 1]], [[1, 0], [0, 1], [0, 1]]])

# For a 3-tap kernel on a bilinear double: the share of each of three old pixels, by phase and tap.
_BLEND = np.array([[[3, 1, 0], [1, 3, 0], [0, 3, 1]], [[1, 3, 0], [0, 3, 1], [0, 1, 3]]]) / 4
# That blends the outermost pixel with zeros. It should be whole within the image, and absent beyond it.
_AT_START = np.array([[[-1], [1], [0]], [[1], [0], [0]]]) / 4
_AT_EDGES = _AT_START, _AT_START[::-1, ::-1]


def _is_pointwise(layer: Layer) -> bool:
    return layer.kernel.shape[1:3] == (1, 1)


def _is_worthwhile(e: Emitter, layer: Layer, source: Enlargement | None) -> bool:
    if source is None or source.factor > _MOST_FACTOR:
        return False
    if _is_pointwise(layer):  # the result is enlarged in place of the image, so it should be no wider
        return not source.is_bilinear and layer.kernel.shape[0] <= source.image.shape[3]
    if not source.is_bilinear:
        return True
    has_two_edges = all(e.env.proves(le(2, size)) for size in source.image.shape[1:3])
    return source.factor == 2 and layer.kernel.shape[0] <= _MOST_BILINEAR_OUTPUTS and has_two_edges


def from_small(e: Emitter, layer: Layer, convolve: Convolve) -> Value | None:
    """Return the result of a layer that reads an enlarged image, alone or with other channels, or None."""
    if layer.kernel.shape[1:3] not in ((1, 1), (3, 3)) or layer.margins != same_margins(layer.kernel):
        return None
    joined = layer.image.made_by("CONCATENATION")
    images = joined.inputs if joined and joined.options["axis"] == 3 else [layer.image]
    images = [image for image in images if image.shape[3] != 0]
    if not any(_is_worthwhile(e, layer, image.enlarges) for image in images):
        return None
    terms = []
    for part in _parts(e, layer, images):
        source = part.image.enlarges
        if source is None or not _is_worthwhile(e, layer, source):
            terms.append(convolve(part))
        elif _is_pointwise(part):
            terms.append(_repeated(e, dataclasses.replace(part, image=source.image).emit(e), source.factor))
        elif source.is_bilinear:
            terms.append(_bilinear(e, part, source, convolve))
        else:
            terms.append(_nearest(e, part, source))
    while len(terms) > 1:
        activation = layer.activation if len(terms) == 2 else 0  # only the last sum has it
        terms.append(add(e, terms.pop(), terms.pop(), activation))
    return terms[0]


def _parts(e: Emitter, layer: Layer, images: list[Value]) -> Iterator[Layer]:
    """Yield a layer for each image. Their sum, before its activation, is this layer."""
    if len(images) == 1:
        yield layer
        return
    ends = itertools.accumulate(image.shape[3] for image in images)
    for number, (image, end) in enumerate(zip(images, ends, strict=True)):
        kernel = sliced(e, layer.kernel, {3: (end - image.shape[3], end, 1)})
        yield Layer(image, kernel, layer.margins, bias=layer.bias if number == 0 else None)


def _repeated(e: Emitter, image: Value, factor: int) -> Value:
    """Return the nearest enlargement of `image`. XNNPACK concatenates only a few parts at a time."""
    copies = [image] * 4 if factor == 2 else [e.concatenate([image] * factor, 3)] * factor
    return e.depth_to_space(e.concatenate(copies, 3), factor)


def _by_phase(e: Emitter, layer: Layer, image: Value, down: np.ndarray, across: np.ndarray) -> Layer:
    """Return the layer on the small `image` that gives every phase as channels.

    `down` and `across` give the share of each old pixel, by phase and tap.
    """
    outputs, _, _, inputs = layer.kernel.shape
    phases = len(down) * len(across)
    shape = (phases * outputs, down.shape[2], across.shape[2], inputs)
    kernel = derived(
        e, layer.kernel, shape, lambda w: np.einsum("oabi,pas,qbt->pqosti", w, down, across, optimize=True)
    )
    bias = layer.bias and e.concatenate([layer.bias] * phases)
    return Layer(image, kernel, same_margins(kernel), bias, layer.activation)


def _nearest(e: Emitter, layer: Layer, source: Enlargement) -> Value:
    """Return the layer's result on a nearest enlargement.

    With the phases counted from the second place of the pixel before, the last two read two old pixels. The
    others lie within one, and so are equal. A zero tap for the next pixel would let its NaN in.
    """
    factor = source.factor
    image = source.image

    def convolved(down: np.ndarray, across: np.ndarray) -> Value:
        rows, columns = ((1, shares.shape[2] - 1) for shares in (down, across))
        return dataclasses.replace(_by_phase(e, layer, image, down, across), margins=(rows, columns)).emit(e)

    def row(down: np.ndarray) -> Value:
        return e.concatenate([convolved(down, _WITHIN)] * (factor - 2) + [convolved(down, _STRADDLING)], 3)

    if factor == 2:
        whole = convolved(_STRADDLING, _STRADDLING)
    else:
        whole = e.concatenate([row(_WITHIN)] * (factor - 2) + [row(_STRADDLING[:1]), row(_STRADDLING[1:])], 3)
    crop = {axis: (factor - 1, layer.shape[axis] + factor - 1, 1) for axis in (1, 2)}
    return sliced(e, e.depth_to_space(whole, factor), crop)


def _bilinear(e: Emitter, layer: Layer, source: Enlargement, convolve: Convolve) -> Value:
    """Return the layer's result on a bilinear double.

    One convolution is right within the image. The edges and corners are then corrected, each from one line of
    the small image. A side is 0 for the first line along an axis, and 1 for the last.
    """
    image = source.image
    plain = dataclasses.replace(layer, activation=0)
    inside = convolve(_by_phase(e, plain, image, _BLEND, _BLEND))

    def line(x: Value, sides: Mapping[int, int]) -> Value:
        starts = {axis: side * (x.shape[axis] - 1) for axis, side in sides.items()}
        return sliced(e, x, {axis: (start, start + 1, 1) for axis, start in starts.items()})

    def correction(sides: Mapping[int, int]) -> Value:
        shares = (_AT_EDGES[sides[axis]] if axis in sides else _BLEND for axis in (1, 2))
        return _by_phase(e, dataclasses.replace(plain, bias=None), line(image, sides), *shares).emit(e)

    def with_line(x: Value, axis: int, side: int, new: Value) -> Value:
        """Return `x` with one edge replaced by `new`, which LiteRT does in place."""
        corner = [side * (x.shape[axis] - 1) if each == axis else 0 for each in range(4)]
        return e.op("DYNAMIC_UPDATE_SLICE", [x, new, e.sizes.vector(corner)], x.shape)

    result = inside
    for side in (0, 1):
        result = with_line(result, 1, side, e.binary("ADD", line(inside, {1: side}), correction({1: side})))
    for side in (0, 1):
        column = e.binary("ADD", line(inside, {2: side}), correction({2: side}))
        mended = column
        for end in (0, 1):
            from_row = e.binary("ADD", line(correction({1: end}), {2: side}), correction({1: end, 2: side}))
            mended = with_line(mended, 1, end, e.binary("ADD", line(column, {1: end}), from_row))
        result = with_line(result, 2, side, mended)
    return activated(e, e.depth_to_space(result, 2), layer.activation)
