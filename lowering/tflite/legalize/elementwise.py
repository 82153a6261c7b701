"""Arithmetic, comparisons and casts."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from lowering.ir import BOOL, FLOAT32, INT32, INT64, Builder, Op, Tensor, Unsupported, splat_value
from lowering.tflite.ir import division
from lowering.tflite.ir.emitter import broadcast_shape
from lowering.tflite.ir.graph import Value
from lowering.tflite.ir.grids import PLAIN_BYTES, UINT8
from lowering.tflite.legalize import views
from lowering.tflite.legalize.legalizer import WIDEN, Legalizer, expands, handles
from lowering.tflite.legalize.quantization import dequantized
from lowering.tflite.legalize.views import View

_BINARY = {"add": "ADD", "subtract": "SUB", "multiply": "MUL", "power": "POW"}
_COMPARISONS = {
    "EQ": "EQUAL",
    "NE": "NOT_EQUAL",
    "LT": "LESS",
    "LE": "LESS_EQUAL",
    "GT": "GREATER",
    "GE": "GREATER_EQUAL",
}
_CLAMPS = {(0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1"}


def pointwise(c: Legalizer, compute: Callable[..., Value], *operands: View) -> View:
    """Return `compute` on the stored elements, which its kernels broadcast against each other."""
    e = c.e
    layout = views.common_layout(e, operands)
    values = [views.operand(e, x, layout) for x in operands]
    shape = broadcast_shape(*values)
    # If the rank is too high, adjacent axes along which the same operands are broadcast are merged.
    padded = [(1,) * (len(shape) - x.rank) + x.shape for x in values]
    repeats = [tuple(size == 1 for size in column) for column in zip(*padded, strict=True)]
    runs = views.runs_of(e, shape, repeats)
    result = compute(*(views.merged(e, x, runs) if x.rank else x for x in values))
    if len(runs) < len(shape) and result.rank:  # and split again
        sizes = (1,) * (len(runs) - result.rank) + result.shape
        pairs = zip(runs, sizes, strict=True)
        result = e.reshape(result, [1 if size == 1 else shape[axis] for run, size in pairs for axis in run])
    return View.laid_out(result, layout, operands[0].shape)


def kernel(c: Legalizer, code: str, x: View, **options: Any) -> View:
    return pointwise(c, functools.partial(c.e.unary, code, **options), x)


def binary(c: Legalizer, code: str, x: View, y: View) -> View:
    return pointwise(c, functools.partial(c.e.binary, code), x, y)


def like_result(op: Op, x: View) -> View:
    """Return `x` broadcast to the result of `op`, a composite that broadcasts by itself."""
    shape = op.results[0].shape
    return x.broadcast(shape, range(len(shape) - x.rank, len(shape)))


def magnitude(c: Legalizer, x: Value) -> Value:
    """Return `abs(x)`. LiteRT's ABS takes only floats."""
    if x.span[0] >= 0:
        return x
    return c.e.unary("ABS", x) if x.is_float else c.e.binary("MAXIMUM", x, c.e.unary("NEG", x))


def nan_where(c: Legalizer, x: Value, witness: Value) -> Value:
    """Return `x`, but NaN wherever `witness` is NaN or -inf.

    Elsewhere the term that is subtracted is 0.
    """
    result = c.e.binary("SUB", x, c.e.unary("RELU", c.e.binary("SUB", -math.inf, witness)))
    result.span = x.span
    return result


@handles(*_BINARY)
def arithmetic(c: Legalizer, op: Op, x: View, y: View) -> View:
    return binary(c, _BINARY[op.name], x, y)


@handles("abs")
def absolute(c: Legalizer, op: Op, x: View) -> View:
    return kernel(c, "ABS", x) if x.value.is_float else pointwise(c, functools.partial(magnitude, c), x)


@handles("negate")
def negate(c: Legalizer, op: Op, x: View) -> View:
    """Multiply by -1, because XNNPACK's NEG never gives -0.0."""
    return pointwise(c, lambda x: c.e.binary("MUL", x, -1), x)


@handles("sign")
def sign(c: Legalizer, op: Op, x: View) -> View:
    return kernel(c, "SIGN", x) if x.value.is_float else c.expand(lambda b, x: b.clamp(x, -1, 1), x)


@expands("is_finite")
def is_finite(b: Builder, x: Tensor) -> Tensor:
    return b.elementwise("abs", x) < math.inf


@handles("maximum", "minimum")
def extreme(c: Legalizer, op: Op, x: View, y: View) -> View:
    e = c.e
    code = op.name.upper()
    if x.value.is_float and code == "MAXIMUM" and y.value.number == 0:
        return kernel(c, "RELU", x)
    if x.value.is_float and code == "MINIMUM" and (inner := op.operands[0].made_by("maximum")):
        low = splat_value(inner.operands[1])
        if low is not None and (clamp := _CLAMPS.get((low.item(), y.value.number))):
            return kernel(c, clamp, c.views[inner.operands[0]])

    def compute(x: Value, y: Value) -> Value:
        if not x.is_float:  # the spans may decide it
            smaller, larger = (x, y) if x.span[1] <= y.span[0] else (y, x)
            if smaller.span[1] <= larger.span[0]:
                return larger if code == "MAXIMUM" else smaller
        if y.constant:
            x, y = y, x
        result = e.binary(code, x, y)
        is_clamp = x.number is not None and not math.isnan(x.number)
        if not x.is_float or not c.keep_nan or result.constant or is_clamp:
            return result
        # The kernels can drop a NaN. This sum is NaN exactly where an operand is.
        return nan_where(c, result, e.binary("ADD", magnitude(c, x), magnitude(c, y)))

    return pointwise(c, compute, x, y)


@handles("divide")
def divide(c: Legalizer, op: Op, x: View, y: View) -> View:
    if x.value.is_float:
        return binary(c, "DIV", x, y)
    return pointwise(c, functools.partial(division.truncated_divide, c.e), x, y)


@handles("remainder")
def remainder(c: Legalizer, op: Op, x: View, y: View) -> View:
    e = c.e

    def compute(x: Value, y: Value) -> Value:
        if x.span[0] >= 0 and y.span[0] >= 0:
            return division.floor_mod(e, x, y)
        if not x.is_float:
            return e.binary("SUB", x, e.binary("MUL", division.truncated_divide(e, x, y), y))
        return e.binary("MUL", e.binary("FLOOR_MOD", magnitude(c, x), magnitude(c, y)), e.unary("SIGN", x))

    return pointwise(c, compute, x, y)


@handles("hlo_export.wide_remainder")
def wide_remainder(c: Legalizer, op: Op, high: View, low: View, limit: View) -> View:
    with c.wide():
        (result,) = c.inline(op.regions[0], [high, low, limit.holding(c.e.cast(limit.value, INT64))])
    return result.holding(c.rounded(result.value, INT64))


@handles("hlo_export.floor_mod")
def floor_mod(c: Legalizer, op: Op, x: View, y: View) -> View:
    return pointwise(c, functools.partial(division.floor_mod, c.e), like_result(op, x), like_result(op, y))


@handles("hlo_export.floor_divide")
def floor_divide(c: Legalizer, op: Op, x: View, y: View) -> View | None:
    if x.value.is_float or op.results[0].element.itemsize < 4:
        return None
    return pointwise(c, functools.partial(division.floor_divide, c.e), like_result(op, x), like_result(op, y))


def _decided(direction: str, x: Value, y: Value) -> bool | None:
    """Return the result of comparing integers if their spans settle it, and otherwise None."""
    if direction in ("GT", "GE"):
        return _decided(direction.replace("G", "L"), y, x)
    x_low, x_high = x.span
    y_low, y_high = y.span
    if direction in ("EQ", "NE"):
        are_disjoint = x_high < y_low or y_high < x_low
        return (direction == "NE") if are_disjoint else None
    holds = operator.lt if direction == "LT" else operator.le
    if holds(x_high, y_low):
        return True
    if not holds(x_low, y_high):
        return False
    return None


@handles("compare")
def compare(c: Legalizer, op: Op, x: View, y: View) -> View:
    e = c.e
    direction = op.attributes["direction"]

    def compute(x: Value, y: Value) -> Value:
        if not x.is_float and (truth := _decided(direction, x, y)) is not None:
            return e.constant(truth)
        if x.dtype == BOOL and direction not in ("EQ", "NE"):
            x, y = e.cast(x, INT32), e.cast(y, INT32)
        return e.binary(_COMPARISONS[direction], x, y)

    return pointwise(c, compute, x, y)


@handles("select")
def select(c: Legalizer, op: Op, where: View, x: View, y: View) -> View:
    if where.value.number is not None:
        return x if where.value.number else y
    return pointwise(c, c.e.select, where, x, y)


def bytes_as_floats(c: Legalizer, x: Value) -> Value:
    """XNNPACK casts no integers, so a camera's bytes are dequantised with a scale of 1."""
    is_image = x.rank > 2 and c.e.profile.has_integer_kernels
    return (is_image and dequantized(c, x, PLAIN_BYTES)) or c.e.cast(x, FLOAT32)


@handles("convert")
def convert(c: Legalizer, op: Op, x: View) -> View:
    if op.operands[0].element == UINT8 and op.results[0].element == FLOAT32 and x.value.rank > 2:
        return x.holding(bytes_as_floats(c, x.value))
    return pointwise(c, lambda x: c.rounded(x, op.results[0].element), x)


@handles("bitcast_convert")
def bitcast(c: Legalizer, op: Op, x: View) -> View:
    source = op.operands[0].element
    target = op.results[0].element
    if c.storage_dtype(source).itemsize != source.itemsize:
        raise Unsupported("the bits of a 64-bit number are lost by narrowing", WIDEN)
    bits = c.e.bitcast(c.e.cast(x.value, c.storage_dtype(source)), c.storage_dtype(target))
    return x.holding(c.e.cast(bits, c.compute_dtype(target)))


@handles("real", "imag")
def complex_part(c: Legalizer, op: Op, x: View) -> View:
    """Read a complex tensor as pairs of floats. One is left only where it enters or leaves a subgraph."""
    pairs = View.plain(c.e.bitcast(c.dense(x), c.compute_dtype(op.results[0].element)))
    part = int(op.name == "imag")
    return c.expand(lambda b, pairs: b.squeeze(b.slice_axis(pairs, x.rank, part, part + 1), x.rank), pairs)


@handles("complex")
def complex_number(c: Legalizer, op: Op, real: View, imag: View) -> View:
    pairs = c.expand(lambda b, *parts: b.stack(parts, real.rank), real, imag)
    return View.plain(c.e.bitcast(c.dense(pairs), c.compute_dtype(op.results[0].element)))
