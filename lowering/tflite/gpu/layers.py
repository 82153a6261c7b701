"""Convolutions, pools, resizing and matrix products."""

import numpy as np

from lowering.ir import INT32
from lowering.tflite.gpu.conformer import Conformer, conforms, lifted, numbers, require_static, with_size
from lowering.tflite.gpu.lanes import LANES
from lowering.tflite.gpu.movement import gathered
from lowering.tflite.ir.graph import Node, Value

_VALID = 1  # the schema's Padding


@conforms("AVERAGE_POOL_2D MAX_POOL_2D RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR")
def _on_image(k: Conformer, node: Node) -> Value:
    image, *size = node.inputs
    inputs = [k.of(image), *(k.e.integers(numbers(each)) for each in size)]
    return k.op(node.code, inputs, node.outputs[0].shape, **node.options)


def _image(k: Conformer, node: Node) -> Value:
    """Return the input of a convolution, without the barrier behind a PAD.

    Zeros around an image are the one padding that the accelerator merges correctly.
    """
    x = k.of(node.inputs[0])
    copy = x.made_by("TILE")
    if copy and copy.inputs[0].made_by("PAD") and copy.inputs[0].shape == x.shape:
        return copy.inputs[0] if node.options["padding"] == _VALID else x
    return x


@conforms("DEPTHWISE_CONV_2D")
def _depthwise(k: Conformer, node: Node) -> Value:
    """Repeat the channels for computed weights, which crash the compiler together with a multiplier."""
    image, filters, bias = node.inputs
    x = _image(k, node)
    options = node.options
    require_static(*filters.shape)
    if not filters.constant and (multiplier := options["depthMultiplier"]) > 1:
        x = gathered(k, x, k.e.constant(np.arange(image.shape[3]).repeat(multiplier), INT32), 3)
        options = {**options, "depthMultiplier": 1}
    return k.op(node.code, [x, k.of(filters), bias], node.outputs[0].shape, **options)


@conforms("CONV_2D")
def _convolution(k: Conformer, node: Node) -> Value:
    """Convolve each group by itself, unless the weights are constant and each group fills its lanes."""
    image, filters, bias = node.inputs
    shape = node.outputs[0].shape
    require_static(image.shape[3], *filters.shape)
    x = _image(k, node)
    weights = k.of(filters)
    width = filters.shape[3]
    options = node.options
    if filters.shape[1:3] == (1, 1) and (strides := (options["strideH"], options["strideW"])) != (1, 1):
        # With int8 weights this becomes a linear layer, which has no stride.
        steps = {axis: (0, None, stride) for axis, stride in enumerate(strides, 1)}
        x = k.sliced(k.of(image), steps, with_size(shape, 3, image.shape[3]))
        options = {**options, "strideH": 1, "strideW": 1}
    groups = image.shape[3] // width
    count = shape[3] // groups
    if groups == 1 or (filters.constant and width % LANES == count % LANES == 0):
        return k.op(node.code, [x, weights, bias], shape, **options)

    def share(whole: Value, axis: int, group: int) -> Value:
        size = whole.shape[axis] // groups
        start = group * size
        return k.sliced(whole, {axis: (start, start + size, 1)}, with_size(whole.shape, axis, size))

    def convolved(group: int) -> Value:
        inputs = [
            share(x, 3, group),
            share(weights, 0, group),
            k.reshape(share(k.of(bias), 3, group), (count,)),
        ]
        return k.op(node.code, inputs, with_size(shape, 3, count), **options)

    return k.concatenate(list(map(convolved, range(groups))), 3)


@conforms("FULLY_CONNECTED")
def _fully_connected(k: Conformer, node: Node) -> Value:
    x, *weights = node.inputs
    return k.op(node.code, [k.of(x), *weights], lifted(node.outputs[0].shape), **node.options)


@conforms("BATCH_MATMUL")
def _batch_matmul(k: Conformer, node: Node) -> Value:
    """Tile the operands, since the kernel does not broadcast. Rows that share `y` become one matrix."""
    x, y = map(k.of, node.inputs)
    shape = lifted(node.outputs[0].shape)
    if y.shape[:2] == (1, 1) and x.shape[:2] != (1, 1):
        rows = k.e.env.simplify(x.shape[0] * x.shape[1] * x.shape[2])
        x = k.reshape(x, (1, 1, rows, x.shape[3]))
        shape = (1, 1, rows, shape[3])
    x, y = (k.tiled(each, shape[:2] + each.shape[2:]) for each in (x, y))
    if shape[:2] != (1, 1):
        y = k.runtime(y)
    return k.op(node.code, [x, k.e.copy(y) if y is x else y], shape, **node.options)
