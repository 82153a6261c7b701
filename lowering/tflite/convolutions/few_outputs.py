"""A convolution with very few outputs, such as the last layer of a denoiser or of a depth network.

XNNPACK computes 8 or 16 output channels at once, and so would waste most of its products. Here each row of
the kernel gives channels of its own, and a second, tiny convolution sums them.
"""

import numpy as np

from lowering.ir import FLOAT32
from lowering.tflite.convolutions.layers import Layer
from lowering.tflite.ir.emitter import Emitter
from lowering.tflite.ir.graph import Value

_MOST_OUTPUTS = 5
_FEWEST_INPUTS = 32
_FEWEST_TAPS = 3  # along each axis


def by_rows(e: Emitter, layer: Layer) -> Value | None:
    """Return the layer's result from two convolutions, or None unless it has that few outputs."""
    outputs, height, width, inputs = layer.kernel.shape
    if min(height, width) < _FEWEST_TAPS or outputs > _MOST_OUTPUTS or inputs < _FEWEST_INPUTS:
        return None
    vertical, horizontal = layer.margins
    rows = e.reshape(layer.kernel, (outputs * height, 1, width, inputs))
    partial_sums = Layer(layer.image, rows, ((0, 0), horizontal)).emit(e)
    picks = e.constant(np.eye(outputs * height).reshape(outputs, height, 1, outputs * height), FLOAT32)
    return Layer(partial_sums, picks, (vertical, (0, 0)), layer.bias, layer.activation).emit(e)
