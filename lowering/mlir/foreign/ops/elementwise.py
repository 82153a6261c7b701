"""Ops that work element by element."""

import functools
import operator
from typing import Any

import ml_dtypes
import numpy as np

from lowering.ir import BOOL, FLOAT32, INT32, INT64, Builder, Tensor, Unsupported, dtypes
from lowering.library.error_function import erf
from lowering.mlir.foreign.importer import Importer, dtype_of, handles
from lowering.mlir.foreign.syntax import Node

CUSTOM = "custom call @"


def _require_default(accuracy: str | None) -> None:
    if accuracy is not None and "<DEFAULT>" not in accuracy:
        raise Unsupported(f"no consumer promises its result_accuracy = {accuracy}", "leave it out")


@handles(
    """abs add and atan2 ceil complex cosine divide exponential exponential_minus_one floor imag is_finite log
    log_plus_one logistic maximum minimum multiply negate not or power real remainder round_nearest_even rsqrt
    shift_left shift_right_arithmetic shift_right_logical sign sine sqrt subtract tanh xor"""
)
def plain(im: Importer, node: Node, *operands: Tensor, result_accuracy: str | None = None) -> Tensor:
    _require_default(result_accuracy)
    name, x = node.name.removeprefix("stablehlo."), operands[0]
    if name in ("real", "imag") and not x.is_complex:
        return x if name == "real" else im.b.full(x.shape, 0, x.element)
    return im.b.elementwise(name, *operands)


@handles("select")
def select(im: Importer, node: Node, where: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return im.b.select(where, x, y)


@handles("fma")
def multiply_add(im: Importer, node: Node, x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    """Neither target has the fused op, so the product is rounded too."""
    return x * y + z


@handles("clamp")
def clamp(im: Importer, node: Node, low: Tensor, x: Tensor, high: Tensor) -> Tensor:
    return im.b.clamp(x, low, high)


@handles("convert uniform_quantize uniform_dequantize")
def convert(im: Importer, node: Node, x: Tensor) -> Tensor:
    if message := node.attributes.get("hlo_export.check"):
        im.b.check(x, str(message), str(node.attributes.get("hlo_export.kind")))
    is_count = not x.rank and x.element in (INT32, INT64) and dtypes.is_float(dtype_of(node))
    if is_count and not isinstance(size := im.position(x), Tensor):
        x = im.b.size(size, x.element)  # as a mean divides by
    return im.b.convert(x, dtype_of(node))


def _signed(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"i{dtype.itemsize}")


def in_total_order(b: Builder, x: Tensor) -> Tensor:
    """Integers that are ordered as -NaN, -inf, ..., -0, +0, ..., inf, NaN."""
    return flip_negatives(b, b.bitcast(x, _signed(x.element)))


def flip_negatives(b: Builder, bits: Tensor) -> Tensor:
    """The step from a float's bits to its place in the total order. It is its own inverse."""
    flipped = (-1 - bits) + np.iinfo(bits.element).min  # all bits but the sign, on GPUs without an xor too
    return b.select(bits < 0, flipped, bits)


@handles("compare")
def compare(
    im: Importer, node: Node, x: Tensor, y: Tensor, *, comparison_direction: str, compare_type: str = "NOTYPE"
) -> Tensor:
    b, natural = im.b, {"i": "SIGNED", "u": "UNSIGNED", "b": compare_type}.get(x.element.kind, "FLOAT")
    if compare_type == "TOTALORDER" and x.is_float:
        x, y = in_total_order(b, x), in_total_order(b, y)
    elif compare_type not in ("NOTYPE", natural):
        raise Unsupported(f"its compare_type = {compare_type} does not fit {x.element}")
    if x.is_complex and comparison_direction not in ("EQ", "NE"):
        (a, c), (d, e) = ([b.elementwise(part, z) for z in (x, y)] for part in ("real", "imag"))
        return b.select(
            b.eq(a, c), b.compare(comparison_direction, d, e), b.compare(comparison_direction, a, c)
        )
    return b.compare(comparison_direction, x, y)


def _widened(b: Builder, x: Tensor) -> Tensor:
    """So that a formula rounds once."""
    return b.convert(x, FLOAT32) if x.element.itemsize < 4 else x


@handles("tan")
@handles("mhlo.tan", CUSTOM)
def tan(
    im: Importer,
    node: Node,
    x: Tensor,
    *,
    result_accuracy: str | None = None,
    api_version: Any = 0,
    backend_config: Any = "",
) -> Tensor:
    _require_default(result_accuracy)
    b, wide = im.b, _widened(im.b, x)
    return b.convert(b.elementwise("sine", wide) / b.elementwise("cosine", wide), x.element)


@handles("mhlo.erf", CUSTOM)
def error_function(
    im: Importer, node: Node, x: Tensor, *, api_version: Any = 0, backend_config: Any = ""
) -> Tensor:
    return im.b.convert(erf(im.b, _widened(im.b, x)), x.element)


@handles("cbrt")
def cube_root(im: Importer, node: Node, x: Tensor, *, result_accuracy: str | None = None) -> Tensor:
    _require_default(result_accuracy)
    b, wide = im.b, _widened(im.b, x)
    if x.is_complex:
        return b.elementwise("power", x, 1 / 3)
    size = b.elementwise("power", b.elementwise("abs", wide), 1 / 3)
    return b.convert(b.elementwise("sign", wide) * size, x.element)


@handles("round_nearest_afz")
def round_away(im: Importer, node: Node, x: Tensor) -> Tensor:
    """Adding a half first would round the float just below 0.5 up."""
    b = im.b
    whole = b.elementwise("floor", size := b.elementwise("abs", x))
    return b.elementwise("sign", x) * b.select(size - whole >= 0.5, whole + 1, whole)


@handles("popcnt count_leading_zeros")
def count_bits(im: Importer, node: Node, x: Tensor) -> Tensor:
    b, shifts = im.b, im.b.iota([8 * x.element.itemsize], 0, x.element)
    shifted = b.elementwise("shift_right_logical", b.unsqueeze(x, x.rank), shifts)
    counted = shifted & 1 if node.name == "stablehlo.popcnt" else b.convert(b.eq(shifted, 0), x.element)
    return b.reduce(counted, "add", [x.rank])


@handles("reduce_precision")
def reduce_precision(
    im: Importer, node: Node, x: Tensor, *, exponent_bits: int, mantissa_bits: int
) -> Tensor:
    b, own, result = im.b, ml_dtypes.finfo(x.element), x
    if (dropped := own.nmant - mantissa_bits) > 0:  # to the nearest, and ties to even
        bits = b.bitcast(x, _signed(x.element))
        odd = b.elementwise("shift_right_logical", bits, dropped) & 1
        result = b.bitcast((bits + odd + (2 ** (dropped - 1) - 1)) & -(2**dropped), x.element)
    if exponent_bits < own.nexp:
        size, bias = b.elementwise("abs", result), 2 ** (exponent_bits - 1) - 1
        result = b.select(size < 2.0 ** (1 - bias), result * 0, result)
        result = b.select(size >= 2.0 ** (bias + 1), result * np.inf, result)
    return b.select(b.ne(x, x), x, result)


@handles("bitcast_convert")
def bitcast(im: Importer, node: Node, x: Tensor) -> Tensor:
    """Between widths, the narrow pieces lie along a last axis, the least significant first."""
    b, dtype = im.b, dtype_of(node)
    if dtype == x.element:
        return x
    if BOOL in (dtype, x.element) or "c" in (dtype.kind, x.element.kind):
        raise Unsupported(f"the bits of {x.element} cannot be read as {dtype}", "go by way of real numbers")
    if dtype.itemsize == x.element.itemsize:
        return b.bitcast(x, dtype)
    narrow, wide = sorted((dtype, x.element), key=lambda each: each.itemsize)
    piece, shifts = np.dtype(f"u{narrow.itemsize}"), range(0, 8 * wide.itemsize, 8 * narrow.itemsize)
    if dtype == narrow:
        bits = b.bitcast(x, _signed(wide))
        pieces = [b.convert(b.elementwise("shift_right_logical", bits, shift), piece) for shift in shifts]
        return b.bitcast(b.stack(pieces, x.rank), dtype)
    bits, last = b.convert(b.bitcast(x, piece), _signed(wide)), x.rank - 1
    pieces = [b.squeeze(b.slice_axis(bits, last, i, i + 1), last) for i in range(len(shifts))]
    placed = map(functools.partial(b.elementwise, "shift_left"), pieces, shifts)
    return b.bitcast(functools.reduce(operator.or_, placed), dtype)


@handles("map")
def apply_to_each(im: Importer, node: Node, *operands: Tensor, dimensions: Any) -> list[Tensor]:
    return im.lifted(im.function(node.regions[0]), *operands)
