"""Logic and bit arithmetic. For integers LiteRT has only a 32-bit xor, so the rest is built from that."""

import functools

from lowering.ir import BOOL, INT32, INT64, Builder, Op, Tensor
from lowering.ir.dtypes import UINT32
from lowering.library.division import floor_divide
from lowering.tflite.ir import spans
from lowering.tflite.ir.emitter import Emitter
from lowering.tflite.ir.graph import Value
from lowering.tflite.legalize.elementwise import binary, pointwise
from lowering.tflite.legalize.legalizer import Legalizer, handles
from lowering.tflite.legalize.views import View


@handles("not")
def invert(c: Legalizer, op: Op, x: View) -> View:
    if x.value.dtype == BOOL:
        return pointwise(c, functools.partial(c.e.unary, "LOGICAL_NOT"), x)
    return c.expand(lambda b, x: -1 - x, x)


def _xor(e: Emitter, x: Value, y: Value) -> Value:
    """Return `x ^ y`. An int64 that does not fit into one 32-bit word is taken as two."""
    if x.dtype == INT32:
        return e.binary("BITWISE_XOR", x, y)
    for word in (INT32, UINT32):
        if spans.within(x, word) and spans.within(y, word):
            return e.cast(e.binary("BITWISE_XOR", e.cast(x, word), e.cast(y, word)), INT64)
    return e.bitcast(e.binary("BITWISE_XOR", e.bitcast(x, INT32), e.bitcast(y, INT32)), INT64)


@handles("xor")
def xor(c: Legalizer, op: Op, x: View, y: View) -> View:
    if x.value.dtype == BOOL:
        return binary(c, "NOT_EQUAL", x, y)
    return pointwise(c, functools.partial(_xor, c.e), x, y)


def _and(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    """Return `x & y`, which is half of `x + y - (x ^ y)`. Halving first keeps the top bit."""
    x_half, y_half = (floor_divide(b, each, b.constant(2, each.element)) for each in (x, y))
    return x_half + y_half - (x_half ^ y_half) + (x - 2 * x_half) * (y - 2 * y_half)


@handles("and", "or")
def junction(c: Legalizer, op: Op, x: View, y: View) -> View:
    if x.value.dtype != BOOL:
        return c.expand(_and if op.name == "and" else lambda b, x, y: x + y - _and(b, x, y), x, y)
    for known, other in ((x, y), (y, x)):
        if known.value.number is not None:
            identity = op.name == "and"
            return other if known.value.number == identity else known
    return binary(c, f"LOGICAL_{op.name.upper()}", x, y)


def _power_of_two(b: Builder, exponent: Tensor) -> Tensor:
    """Return `1 << exponent`, which wraps around, and is 0 for an exponent outside the width."""
    width = 8 * exponent.element.itemsize
    table = b.constant([1 << n for n in range(width - 1)] + [-(1 << width - 1), 0], exponent.element)
    place = b.select(exponent < 0, width, b.minimum(exponent, width))
    return b.take(table, b.convert(place, INT32), 0)


@handles("shift_left")
def shift_left(c: Legalizer, op: Op, x: View, y: View) -> View:
    return c.expand(lambda b, x, y: x * _power_of_two(b, y), x, y)


@handles("shift_right_arithmetic", "shift_right_logical")
def shift_right(c: Legalizer, op: Op, x: View, y: View) -> View:
    dtype = op.results[0].element
    own_width = 8 * c.storage_dtype(dtype).itemsize
    width = 8 * x.value.dtype.itemsize

    def formula(b: Builder, x: Tensor, y: Tensor) -> Tensor:
        too_far = (y < 0) | (y > width - 2)
        shifted = floor_divide(b, x, _power_of_two(b, b.clamp(y, 0, width - 2)))
        shifted = b.select(too_far, -b.convert(x < 0, x.element), shifted)
        if op.name == "shift_right_arithmetic" or dtype.kind == "u":
            return shifted
        # Read as unsigned, a negative `x` is larger by 2 ** own_width.
        unsigned = shifted + b.convert(x < 0, x.element) * _power_of_two(b, own_width - y)
        return b.select((y < 0) | (y >= own_width), 0, unsigned)

    return c.expand(formula, x, y)
