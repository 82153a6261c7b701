"""A convolution of stride 1 with stored weights, and the pieces that its cheaper forms are built from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowering.ir import FLOAT32
from lowering.tflite.ir import folding
from lowering.tflite.ir.emitter import Emitter
from lowering.tflite.ir.fusion import ACTIVATION, ACTIVATIONS
from lowering.tflite.ir.graph import Node, Value
from lowering.tflite.legalize.windows import SAME, VALID
from shape_inference import is_static

Margin = tuple[int, int]  # zeros before and after
_STEPS = ("strideH", "strideW", "dilationHFactor", "dilationWFactor")


@dataclass(frozen=True)
class Layer:
    """A convolution of stride 1. `activation` is the schema's code for a fused one, or 0."""

    image: Value  # NHWC
    kernel: Value  # OHWI
    margins: tuple[Margin, Margin]
    bias: Value | None = None
    activation: int = 0

    @property
    def shape(self) -> tuple[Any, ...]:
        """The shape of the result."""
        axes = zip(self.image.shape[1:3], self.kernel.shape[1:3], self.margins, strict=True)
        counts = (size + sum(margin) - taps + 1 for size, taps, margin in axes)
        return (self.image.shape[0], *counts, self.kernel.shape[0])

    def emit(self, e: Emitter) -> Value:
        bias = self.bias or e.constant(np.zeros(self.kernel.shape[0], FLOAT32))
        is_same = self.margins == same_margins(self.kernel)
        image = self.image if is_same else padded(e, self.image, self.margins)
        options = {
            **dict.fromkeys(_STEPS, 1),
            "padding": SAME if is_same else VALID,
            ACTIVATION: self.activation,
        }
        return e.op("CONV_2D", [image, self.kernel, bias], self.shape, **options)


def same_margins(kernel: Value) -> tuple[Margin, Margin]:
    """Return the margins that LiteRT's SAME padding gives this kernel."""
    rows, columns = (((taps - 1) // 2, taps // 2) for taps in kernel.shape[1:3])
    return rows, columns


def has_stored_weights(node: Node) -> bool:
    """Return whether `node` is a convolution without groups, of a computed image by stored float weights."""
    if node.code != "CONV_2D":
        return False
    image, kernel, bias = node.inputs
    if not all(x.constant and x.dtype == FLOAT32 and not x.is_prequantized for x in (kernel, bias)):
        return False
    return not image.constant and image.shape[3] == kernel.shape[3] and is_static(*kernel.shape)


def layer_of(node: Node) -> Layer | None:
    """Return `node` as a layer, or None unless it is a plain convolution with stored float weights."""
    if not has_stored_weights(node) or any(node.options[key] != 1 for key in _STEPS):
        return None
    image, kernel, bias = node.inputs
    margins = same_margins(kernel) if node.options["padding"] == SAME else ((0, 0), (0, 0))
    return Layer(image, kernel, margins, bias, node.options.get(ACTIVATION, 0))


def padded(e: Emitter, image: Value, margins: Sequence[Margin]) -> Value:
    """Return a new PAD that is never shared. XNNPACK folds one into a convolution that alone reads it."""
    if not any(map(any, margins)):
        return image
    widths = [(0, 0), *margins, (0, 0)]
    shape = tuple(size + sum(pair) for size, pair in zip(image.shape, widths, strict=True))
    return e.add_new("PAD", [image, e.integers(widths)], [(FLOAT32, shape)]).outputs[0]


def derived(
    e: Emitter, kernel: Value, shape: Sequence[int], function: Callable[[np.ndarray], np.ndarray]
) -> Value:
    """Return the weights `function(kernel)`, which are computed in float64 when the file is written."""
    return e.op("COMPUTED", [kernel], shape, function=lambda array: function(array.astype(np.float64)))


def add(e: Emitter, x: Value, y: Value, activation: int) -> Value:
    return e.op("ADD", [x, y], x.shape, **{ACTIVATION: activation})


def has_few_values(kernel: Value) -> bool:
    """Return whether the weights take so few values that a model may rely on exact sums, as of a mask."""
    return len(np.unique(np.abs(folding.contents(kernel)[:2]))) <= 8


def is_masked(kernel: Value) -> bool:
    """Return whether some filter leaves out a part of its window, as a causal one does."""
    reads = np.any(folding.contents(kernel), axis=3)
    return bool(np.any(np.any(reads, axis=(1, 2)) & ~np.all(reads, axis=(1, 2))))


def activated(e: Emitter, x: Value, activation: int) -> Value:
    for code, number in ACTIVATIONS.items():
        if number == activation:
            return e.unary(code, x)
    return x
