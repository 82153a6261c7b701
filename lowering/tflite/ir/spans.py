"""Bounds on the elements of a value, which let the converter pick cheaper ops."""

import math

import numpy as np

from lowering.ir import INT32
from lowering.tflite.ir.graph import Node, Span, Value
from lowering.tflite.ir.grids import Grid

_ANYTHING = (-math.inf, math.inf)
_KEEPS_ELEMENTS = """BROADCAST_TO DEPTH_TO_SPACE GATHER MAX_POOL_2D RESHAPE REVERSE_V2 STRIDED_SLICE
TRANSPOSE""".split()
_FIXED: dict[str, Span] = {
    "ABS": (0, math.inf),
    "EXP": (0, math.inf),
    "LOGISTIC": (0, 1),
    "RELU": (0, math.inf),
    "RELU6": (0, 6),
    "SHAPE": (0, 2**31 - 1),
}


def span_of_dtype(dtype: np.dtype) -> Span:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (0, 1) if dtype.kind == "b" else _ANYTHING


def span_of_array(array: np.ndarray) -> Span:
    if array.size == 0 or array.dtype.kind not in "biuf" or np.isnan(array).any():
        return span_of_dtype(array.dtype)
    return array.min().item(), array.max().item()


def within(value: Value, dtype: np.dtype = INT32) -> bool:
    """Return whether the integer type `dtype` can hold every element of `value`."""
    low, high = span_of_dtype(dtype)
    return low <= value.span[0] and value.span[1] <= high


def span_of_result(node: Node, dtype: np.dtype) -> Span:
    """Return bounds on the elements that `node` gives, allowing for rounding and overflow in `dtype`."""
    low, high = _exact_span(node, dtype)
    if dtype.kind == "f":
        # Rounding can move a bound, but not across zero unless the bound is tiny.
        if 1e-30 < low < math.inf:
            return low / 2, math.inf
        return (0, math.inf) if low >= 0 else _ANYTHING
    least, most = span_of_dtype(dtype)
    if least <= low <= high <= most:
        return low, high
    return least, most  # it may wrap around


def _exact_span(node: Node, dtype: np.dtype) -> Span:
    """Return bounds on what `node` would give if nothing were rounded and nothing overflowed."""
    spans = [value.span for value in node.inputs]
    if node.code in _FIXED and (dtype.kind == "f" or node.code == "SHAPE"):
        return _FIXED[node.code]
    if node.code in _KEEPS_ELEMENTS:
        return spans[0]
    match node.code, spans:
        case "CAST", [span] if not node.inputs[0].is_float:
            return span
        case "DEQUANTIZE", _ if isinstance(grid := node.inputs[0].grid, Grid):
            return grid.ends
        case "MEAN" | "SUM" | "PAD", [(low, _), _] if dtype.kind == "f" and low >= 0:
            return 0, math.inf
        case "RANGE", [(low, _), (_, high), _]:
            return low, max(high - 1, low)
        case "ADD", [(a, b), (c, d)]:
            return a + c, b + d
        case "SUB", [(a, b), (c, d)]:
            return a - d, b - c
        case "MUL", [(a, b), (c, d)] if dtype.kind != "f":
            return min(a * c, a * d, b * c, b * d), max(a * c, a * d, b * c, b * d)
        case "MUL", [(a, _), (c, _)] if node.inputs[0] is node.inputs[1] or min(a, c) >= 0:
            return 0, math.inf
        case "MAXIMUM", [(a, b), (c, d)]:
            return max(a, c), max(b, d)
        case "MINIMUM", [(a, b), (c, d)]:
            return min(a, c), min(b, d)
        case "FLOOR_MOD", [_, (low, high)] if low >= 0 and dtype.kind != "f":
            return 0, high
        case "FLOOR_DIV", [(low, high), (least, _)] if least > 0:
            return min(low // least, 0), max(high // least, 0)
        case "CONCATENATION", _:
            return min(low for low, _ in spans), max(high for _, high in spans)
        case "SELECT_V2", [_, (a, b), (c, d)]:
            return min(a, c), max(b, d)
    return _ANYTHING
