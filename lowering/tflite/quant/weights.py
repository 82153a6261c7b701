"""Storing a layer's weight in fewer bits."""

from collections.abc import Callable

import ml_dtypes
import numpy as np

from lowering.ir import FLOAT32, Location
from lowering.tflite.ir import folding
from lowering.tflite.ir.graph import Node, Value, short_place
from lowering.tflite.ir.grids import INT8, Grid, Scales
from lowering.tflite.quant import trained

INT4, FLOAT16 = np.dtype(ml_dtypes.int4), np.dtype("float16")
BLOCK = 32
LOWEST_BY_CHANNEL = -7  # without XNNPACK, the kernel for int4 with a scale for each channel misreads -8
INT4_MODES = ("dynamic_int4", "dynamic_int4_per_channel", "weight_only_int4")

_LAYERS = ("BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "EMBEDDING_LOOKUP", "FULLY_CONNECTED")
_LEAST_SCALE = 1e-12


def weight_of(node: Node) -> Value | None:
    """Return the constant float weight of a layer, or None if `node` has none."""
    if node.code not in _LAYERS:
        return None
    weight = node.inputs[1]
    return weight if weight.constant and weight.dtype == FLOAT32 and 0 not in weight.shape else None


def name_of(node: Node) -> str:
    """Return the name by which the user knows `node`: a layer's module, or else the op and its line."""
    if (weight := weight_of(node)) and weight.label:
        return weight.label.removesuffix(".qdata").removesuffix(".weight")
    return f"{node.location.op or node.code} at {short_place(node.location)}"


def channel_axis(node: Node) -> int:
    """Return the axis of a layer's weight that runs along its output channels."""
    if node.code == "BATCH_MATMUL":
        rank = node.inputs[1].rank
        return rank - 2 if node.options["adjY"] else rank - 1
    return 3 if node.code == "DEPTHWISE_CONV_2D" else 0


def takes_int4(node: Node, mode: str) -> bool:
    """Return whether `mode` has int4 for this layer. XNNPACK's kernels take only whole blocks and bytes."""
    if mode not in INT4_MODES:
        return False
    if mode == "weight_only_int4":
        return True
    has_rows = node.code in ("FULLY_CONNECTED", "EMBEDDING_LOOKUP")
    return has_rows and node.inputs[1].shape[1] % (BLOCK if mode == "dynamic_int4" else 2) == 0


def in_integers(node: Node, mode: str) -> Value:
    """Return a layer's weight as the int4 or int8 that `mode` stores."""
    weight = node.inputs[1]
    if not takes_int4(node, mode):
        return stored(weight, symmetric(node), INT8)
    if weight.rounded:
        return weight.rounded
    if mode == "dynamic_int4":
        return stored(weight, in_blocks(weight), INT4)
    by_channel = stored(weight, symmetric(node, INT4), INT4)
    is_trained_for_kernel = weight.is_prequantized and mode == "dynamic_int4_per_channel"
    if is_trained_for_kernel and folding.contents(by_channel).astype(INT8).min() < LOWEST_BY_CHANNEL:
        return stored(weight, symmetric(node), INT8)
    return by_channel


def computed(
    x: Value, dtype: np.dtype, function: Callable[[np.ndarray], np.ndarray], grid: Grid | Scales | None = None
) -> Value:
    """Return the constant `function(x)`, which is worked out only when the file is written."""
    node = Node("COMPUTED", [x], {"function": function}, Location())
    node.outputs.append(Value(dtype, x.shape, node, constant=True, known_at_allocation=True, grid=grid))
    node.outputs[0].label = x.label
    return node.outputs[0]


def stored(weight: Value, scales: Scales, dtype: np.dtype) -> Value:
    """Return `weight` as integers of `dtype`, on these scales."""
    limits = ml_dtypes.iinfo(dtype)
    return computed(weight, dtype, lambda x: np.clip(_quantize(x, scales), limits.min, limits.max), scales)


def _quantize(x: np.ndarray, scales: Scales) -> np.ndarray:
    if scales.block:
        x = x.reshape(-1, scales.block)
        shape = [-1, 1]
    else:
        shape = [-1 if axis == scales.axis else 1 for axis in range(x.ndim)]
    result = np.rint(x / scales.scales.reshape(shape))
    result += scales.zeros.reshape(shape)
    return result


def symmetric(node: Node, dtype: np.dtype = INT8) -> Scales:
    """Return a scale for each output channel: the trained one, or else one that fits its largest element."""
    weight = node.inputs[1]
    axis = channel_axis(node)
    found = trained.scales_of(weight, axis)
    if found and found.is_plain and (dtype == INT8 or found.fits_int4):
        return found.scales
    x = folding.contents(weight)
    others = tuple(set(range(weight.rank)) - {axis})
    largest = np.maximum(x.max(others), -x.min(others))
    scales = np.maximum(largest / ml_dtypes.iinfo(dtype).max, _LEAST_SCALE, dtype=FLOAT32)
    return Scales(scales, np.zeros(len(scales), int), axis)


def in_blocks(weight: Value) -> Scales:
    """Return an int4 scale for each block: the trained one, or else one that fits its largest element.

    Clipping that element lowers the error of the weights, but it raised SmolLM2's perplexity.
    """
    found = trained.scales_of(weight, 0)
    if found and found.fits_int4 and not found.scales.zeros.any() and found.run % BLOCK == 0:
        scales = found.scales.scales.repeat(found.run // BLOCK)
    else:
        scales = np.abs(folding.contents(weight).reshape(-1, BLOCK)).max(1) / 7
    return Scales(as_block_scales(scales).reshape(weight.shape[0], -1), np.zeros(1, int), block=BLOCK)


def as_block_scales(scales: np.ndarray) -> np.ndarray:
    """Return the nearest scales that blocks can have. The file holds float16, and XNNPACK bfloat16."""
    return np.clip(scales, 2.0**-24, 2.0**15).astype(FLOAT16).astype(ml_dtypes.bfloat16).astype(FLOAT32)
