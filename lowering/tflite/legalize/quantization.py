"""Quantising and dequantising with fixed scales. `quant/` then fuses these nodes into integer kernels."""

import numpy as np

from lowering.ir import FLOAT32, Op
from lowering.library.quantization import DEQUANTIZE, QUANTIZE
from lowering.tflite.ir.graph import Value
from lowering.tflite.ir.grids import Grid
from lowering.tflite.legalize.legalizer import Legalizer, handles
from lowering.tflite.legalize.views import View


def _grid(c: Legalizer, dtype: np.dtype, x: View, scale: View, zero: View) -> Grid | None:
    """Return the grid for LiteRT's own kernels, or None if the op must be computed in floats."""
    step = scale.value.number
    zero_point = zero.value.number
    if not c.e.profile.has_integer_kernels or x.value.constant:
        return None
    if step is None or zero_point is None or zero_point % 1:
        return None
    grid = Grid(dtype, step, int(zero_point))
    return grid if grid.is_valid else None


@handles(QUANTIZE)
def quantize(c: Legalizer, op: Op, x: View, scale: View, zero: View) -> View | None:
    if (grid := _grid(c, op.results[0].element, x, scale, zero)) is None:
        return None
    if op.results[0] in c.results:  # moving the integers afterwards would take them through int32
        x = View.plain(c.dense(x))
    value = x.value
    limits = np.iinfo(grid.dtype)
    # The kernel clamps only to the ends of the dtype, so a narrower range is clamped before it.
    for code, key, end in (("MAXIMUM", "low", limits.min), ("MINIMUM", "high", limits.max)):
        if op.attributes[key] != end:
            value = c.e.binary(code, value, (op.attributes[key] - grid.zero) * grid.scale)
    return x.holding(c.e.quantize(value, grid))


@handles(DEQUANTIZE)
def dequantize(c: Legalizer, op: Op, x: View, scale: View, zero: View) -> View | None:
    grid = _grid(c, op.operands[0].element, x, scale, zero)
    value = grid and dequantized(c, x.value, grid)
    return x.holding(value) if value else None


def dequantized(c: Legalizer, x: Value, grid: Grid) -> Value | None:
    """Return `x` as floats, or None unless it is on `grid` or is an input that can be given that grid."""
    quantized = c.e.cast(x, grid.dtype)
    if quantized in c.inputs and quantized.grid is None:
        quantized.grid = grid
    if quantized.grid != grid:
        return None
    if made := quantized.made_by("QUANTIZE"):
        quantized = c.e.quantize(made.inputs[0], grid.signed)
    return c.e.op("DEQUANTIZE", [quantized], quantized.shape, FLOAT32)
