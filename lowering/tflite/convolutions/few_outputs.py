"""A 3x3 convolution with very few outputs, such as the last layer of a denoiser or of a depth network.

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


def by_rows(e: Emitter, layer: Layer) -> Value | None:
    """Return the layer's result from two convolutions, or None unless it has that few outputs."""
    outputs, *taps, inputs = layer.kernel.shape
    if taps != [3, 3] or outputs > _MOST_OUTPUTS or inputs < _FEWEST_INPUTS:
        return None
    vertical, horizontal = layer.margins
    rows = e.reshape(layer.kernel, (outputs * 3, 1, 3, inputs))
    partial_sums = Layer(layer.image, rows, ((0, 0), horizontal)).emit(e)
    picks = e.constant(np.eye(outputs * 3).reshape(outputs, 3, 1, outputs * 3), FLOAT32)
    return Layer(partial_sums, picks, (vertical, (0, 0)), layer.bias, layer.activation).emit(e)
