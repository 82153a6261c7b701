"""A large window on very few channels, such as the first layer of a ResNet.

XNNPACK keeps a pointer for each tap of each output pixel, which for such a layer takes several times the
memory of the image. Here the rows of each window become channels, so the kernel has a single row.
"""

import numpy as np

from lowering.ir import FLOAT32
from lowering.tflite.convolutions.layers import Margin, has_stored_weights, padded
from lowering.tflite.ir import folding
from lowering.tflite.ir.emitter import Emitter
from lowering.tflite.ir.graph import Node, Value
from lowering.tflite.legalize.windows import SAME, VALID
from shape_inference import names_in, product

_MOST_CHANNELS = 4
_POINTER = 8  # bytes
_LEAST_SAVING = 1 << 20  # bytes, at a typical size


def with_stacked_rows(e: Emitter, node: Node) -> Value | None:
    """Return the result of a convolution by a kernel of one row, or None unless that saves memory."""
    if not has_stored_weights(node) or not _saves_memory(e, node) or not (found := _unpadded(e, node)):
        return None
    image, vertical, horizontal = found
    _, kernel, bias = node.inputs
    outputs, rows, columns, channels = kernel.shape
    batch, _, width, _ = image.shape
    shape = node.outputs[0].shape
    planes = e.pad(e.transpose(image, [0, 3, 1, 2]), [(0, 0), (0, 0), vertical, (0, 0)])
    first_rows = e.binary("MUL", e.sizes.iota(shape[1]), node.options["strideH"])
    offsets = e.integers(np.arange(rows)[:, None] * node.options["dilationHFactor"])
    places = e.reshape(e.binary("ADD", first_rows, offsets), [rows * shape[1]])
    stacked = e.reshape(e.gather(planes, places, 2), (batch, channels * rows, shape[1], width))
    image = padded(e, e.transpose(stacked, [0, 2, 3, 1]), [(0, 0), horizontal])
    row = e.reshape(e.transpose(kernel, [0, 2, 3, 1]), (outputs, 1, columns, channels * rows))
    options = node.options | {"strideH": 1, "dilationHFactor": 1, "padding": VALID}
    return e.op("CONV_2D", [image, row, bias], shape, **options)


def _saves_memory(e: Emitter, node: Node) -> bool:
    image, kernel, _ = node.inputs
    _, rows, columns, channels = kernel.shape
    if channels > _MOST_CHANNELS or e.env.depends_on_values(names_in(*image.shape)):
        return False
    # For each output pixel. The copies are the padded image and the stacked one.
    pointers = _POINTER * (rows - 1) * columns
    copies = FLOAT32.itemsize * channels * node.options["strideW"] * (node.options["strideH"] + rows)
    pixels = e.env.typical(product(node.outputs[0].shape[1:3])) or 0
    return (pointers - copies) * pixels >= _LEAST_SAVING


def _unpadded(e: Emitter, node: Node) -> tuple[Value, Margin, Margin] | None:
    """Return the image without its margins of zeros, and those along each axis, or None if they vary."""
    image = node.inputs[0]
    if node.options["padding"] == SAME:
        down, across = (_same_margin(e, node, axis) for axis in (1, 2))
        return (image, down, across) if down and across else None
    pad = image.made_by("PAD")
    if pad and pad.inputs[1].constant:
        batch, vertical, horizontal, channels = map(tuple, folding.contents(pad.inputs[1]).tolist())
        if batch == channels == (0, 0):
            return pad.inputs[0], vertical, horizontal
    return image, (0, 0), (0, 0)


def _same_margin(e: Emitter, node: Node, axis: int) -> Margin | None:
    """Return the margin that SAME padding gives along `axis`, or None if it varies with the size."""
    image, kernel, _ = node.inputs
    letter = "H" if axis == 1 else "W"
    last_start = (node.outputs[0].shape[axis] - 1) * node.options[f"stride{letter}"]
    window = (kernel.shape[axis] - 1) * node.options[f"dilation{letter}Factor"] + 1
    total = e.env.simplify(last_start + window - image.shape[axis])
    return (total // 2, total - total // 2) if isinstance(total, int) and total >= 0 else None
