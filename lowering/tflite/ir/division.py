"""Integer division, which LiteRT has only for 32 bits, and which must not trap."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lowering.ir import FLOAT32, INT32
from lowering.tflite.ir import spans
from lowering.tflite.ir.graph import Value

if TYPE_CHECKING:
    from lowering.tflite.ir.emitter import Emitter


def _may_trap(x: Value, y: Value) -> bool:
    """Return whether the least integer may be divided by -1, at which the processor stops the process."""
    if x.is_float:
        return False
    least, _ = spans.span_of_dtype(x.dtype)
    return x.span[0] == least and y.span[0] <= -1 <= y.span[1]


def _without_minus_one(e: Emitter, y: Value) -> Value:
    return e.select(e.binary("EQUAL", y, -1), e.constant(1, y.dtype), y)


def floor_mod(e: Emitter, x: Value, y: Value) -> Value:
    """Return Python's `x % y`."""
    if _may_trap(x, y):
        y = _without_minus_one(e, y)
    return e.binary("FLOOR_MOD", x, y)


def floor_divide(e: Emitter, x: Value, y: Value) -> Value:
    """Return Python's `x // y`, which is exact for every int64."""
    if x.constant and y.constant:
        return e.binary("FLOOR_DIV", x, y)
    if _may_trap(x, y):
        x = e.select(e.binary("EQUAL", y, -1), e.unary("NEG", x), x)
        y = _without_minus_one(e, y)
    if x.dtype == INT32:
        return e.binary("FLOOR_DIV", x, y)
    if spans.within(x) and spans.within(y) and (x.span[0] > -(2**31) or y.span[0] >= 0):
        return e.cast(e.binary("FLOOR_DIV", e.cast(x, INT32), e.cast(y, INT32)), x.dtype)
    return _long_division(e, x, y)


def _long_division(e: Emitter, x: Value, y: Value) -> Value:
    """Return `x // y` for 64 bits, by a long division in which each float32 quotient gives 22 more bits."""
    divisor = e.cast(y, FLOAT32)
    remainder = e.cast(e.binary("FLOOR_MOD", x, y), FLOAT32)
    quotient = e.constant(0, x.dtype)
    rest = x
    for _ in range(2):
        digit = e.cast(e.binary("DIV", e.cast(rest, FLOAT32), divisor), x.dtype)
        quotient = e.binary("ADD", quotient, digit)
        rest = e.binary("SUB", rest, e.binary("MUL", digit, y))
    # Without the remainder, the rest is a small multiple of the divisor, so rounding makes it exact.
    whole = e.binary("DIV", e.binary("SUB", e.cast(rest, FLOAT32), remainder), divisor)
    return e.binary("ADD", quotient, e.cast(e.unary("ROUND", whole), x.dtype))


def truncated_divide(e: Emitter, x: Value, y: Value) -> Value:
    """Return StableHLO's `x / y`, which rounds towards zero."""
    quotient = floor_divide(e, x, y)
    if x.span[0] >= 0 and y.span[0] >= 0:
        return quotient
    inexact = e.binary("NOT_EQUAL", floor_mod(e, x, y), 0)
    rounded_down = e.binary("LOGICAL_AND", inexact, e.binary("LESS", quotient, 0))
    return e.binary("ADD", quotient, e.cast(rounded_down, x.dtype))
