"""The operations on float64 numbers that IEEE 754 and Python define to the last bit.

An inexact result is first rounded to odd with a few bits to spare: its last bit is set if anything was cut
off. Rounding that to 53 bits gives the same as rounding the exact result.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lowering.ir import BOOL, FLOAT32, INT32, INT64, Builder, Tensor
from lowering.library.division import floor_divide, floor_mod

MOST_DECIMALS = 22  # higher powers of ten are not exact in float64
_LEADING_BIT = 2**52
_LEAST_EXPONENT, _GREATEST_EXPONENT = -1074, 971
_FAR = 2**20
_POWERS = 2 ** np.arange(63, dtype=np.int64)


class Double(NamedTuple):
    """The number `significand * 2**exponent`, whose significand has a sign and exactly 53 bits.

    Zero and infinity have exponents far out of range, so that most operations need no case for them.
    """

    significand: Tensor
    exponent: Tensor
    is_nan: Tensor

    @property
    def builder(self) -> Builder:
        return self.significand.builder

    @property
    def is_negative(self) -> Tensor:
        return self.significand < 0

    @property
    def is_zero(self) -> Tensor:
        return self.exponent < -_FAR // 2

    @property
    def is_infinite(self) -> Tensor:
        return self.exponent > _FAR // 2

    @property
    def magnitude(self) -> Tensor:
        return self.builder.elementwise("abs", self.significand)

    def is_below(self, power: int) -> Tensor:
        """Whether its absolute value is less than `2**power`."""
        return self.exponent < power - 52

    def scaled(self, power: Tensor | int) -> "Double":
        """It times `2**power`, which may be out of range until it is `rounded`."""
        return self._replace(exponent=self.exponent + power)

    def with_sign(self, is_negative: Tensor) -> "Double":
        return self._replace(significand=self.builder.select(is_negative, -self.magnitude, self.magnitude))

    def or_nan(self, where: Tensor) -> "Double":
        return self._replace(is_nan=self.is_nan | where)


def composite(function: Callable[..., Double]) -> Callable[..., Double]:
    """Make an operation a composite, so that a module holds its body only once."""

    def decompose(*parts: Tensor) -> Double:
        return function(*(Double(*parts[start : start + 3]) for start in range(0, len(parts), 3)))

    @functools.wraps(function)
    def call(*numbers: Double) -> Double:
        name = f"hlo_export.softfloat.{function.__name__}"
        parts = [part for number in numbers for part in number]
        return Double(*numbers[0].builder.composite(name, parts, {}, decompose))

    return call


# Integers


def quotient(x: Tensor, y: Tensor | int) -> Tensor:
    return floor_divide(x.builder, x, x.builder.tensor(y, INT64))


def modulo(x: Tensor, y: Tensor | int) -> Tensor:
    return floor_mod(x.builder, x, x.builder.tensor(y, INT64))


def power_of_two(power: Tensor) -> Tensor:
    """`power` is clamped to what an int64 can hold."""
    b = power.builder
    return b.take(b.constant(_POWERS), b.convert(b.clamp(power, 0, 62), INT32), 0)


def _count(flag: Tensor) -> Tensor:
    return flag.builder.convert(flag, INT64)


def _bit_length(x: Tensor) -> Tensor:
    b = x.builder
    if not x.rank:
        return b.reduce(_count(x >= b.constant(_POWERS)), "add", [0])
    # That takes 63 times the memory. The exponent of a float32 tells it too, unless the cast rounds up.
    field = quotient(b.convert(b.bitcast(b.convert(x, FLOAT32), INT32), INT64), 2**23)
    top = b.maximum(field - 127, 0)
    return top + _count(x >= power_of_two(top))


def _shifted_to_odd(x: Tensor, bits: Tensor | int) -> Tensor:
    unit = 2 ** (bits + 1) if isinstance(bits, int) else power_of_two(bits + 1)
    return 2 * quotient(x, unit) + _count(modulo(x, unit) > 0)


# Making numbers


def constant(b: Builder, value: float) -> Double:
    if value == 0 or not math.isfinite(value):
        significand = int(math.copysign(_LEADING_BIT, value))
        exponent = _FAR if math.isinf(value) else -_FAR
    else:
        fraction, power = math.frexp(value)
        significand, exponent = int(fraction * 2**53), power - 53
    is_nan = b.constant(math.isnan(value), BOOL)
    return Double(b.constant(significand, INT64), b.constant(exponent, INT64), is_nan)


def select(where: Tensor, x: Double, y: Double) -> Double:
    return Double(*(where.builder.select(where, *pair) for pair in zip(x, y, strict=True)))


def _normalized(x: Double, bits: int) -> Double:
    """The same number with a significand of that many bits, unless it is 0."""
    spare = bits - _bit_length(x.magnitude)
    return Double(x.significand * power_of_two(spare), x.exponent - spare, x.is_nan)


@composite
def rounded(x: Double) -> Double:
    """The nearest float64 to a number whose significand has any length up to 61 bits."""
    b = x.builder
    x = _normalized(x, 61)
    exponent = x.exponent + 8
    lost_to_underflow = b.maximum(_LEAST_EXPONENT - exponent, 0)
    unit = power_of_two(lost_to_underflow + 8)
    kept = quotient(x.magnitude, unit)
    rounds_up = 2 * modulo(x.magnitude, unit) + modulo(kept, 2) > unit
    magnitude = (kept + _count(rounds_up)) * power_of_two(lost_to_underflow)

    exponent = exponent + _count(magnitude >= 2 * _LEADING_BIT)
    exponent = b.select(exponent > _GREATEST_EXPONENT, _FAR, exponent)
    exponent = b.select(magnitude > 0, exponent, -_FAR)
    is_ordinary = (magnitude > 0) & (magnitude < 2 * _LEADING_BIT) & (exponent < _FAR)
    magnitude = b.select(is_ordinary, magnitude, _LEADING_BIT)
    return Double(b.select(x.is_negative, -magnitude, magnitude), exponent, x.is_nan)


def from_integer(x: Tensor) -> Double:
    b = x.builder
    x = b.convert(x, INT64)
    is_long = (x >= 2**60) | (x <= -(2**60))
    significand = b.select(is_long, _shifted_to_odd(x, 4), x)
    return rounded(Double(significand, 4 * _count(is_long), b.constant(False)))


def from_float(x: Tensor) -> Double:
    b = x.builder
    is_wide = x.element.itemsize == 8
    x = x if is_wide else b.convert(x, FLOAT32)
    layout = np.finfo(x.element)
    bits = b.convert(b.bitcast(x, INT64 if is_wide else INT32), INT64)
    fraction = modulo(bits, 2**layout.nmant)
    field = modulo(quotient(bits, 2**layout.nmant), 2**layout.nexp)
    is_special = b.eq(field, 2**layout.nexp - 1)

    magnitude = fraction + _count(field > 0) * 2**layout.nmant
    exponent = b.maximum(field, 1) + (layout.minexp - layout.nmant - 1)
    number = _normalized(Double(magnitude, exponent, is_special & (fraction > 0)), 53)
    magnitude = b.maximum(number.significand, _LEADING_BIT)
    exponent = b.select(is_special, _FAR, b.select(number.significand > 0, number.exponent, -_FAR))
    return Double(b.select(bits < 0, -magnitude, magnitude), exponent, number.is_nan)


def to_float32(x: Double) -> Tensor:
    """The significand may have any length. Subnormal results become zero, as they do on XLA."""
    b = x.builder
    bits = b.convert(b.bitcast(b.convert(x.magnitude, FLOAT32), INT32), INT64) + x.exponent * 2**23
    infinity, nan = 0x7F800000, 0x7FC00000
    bits = b.select((bits >= 2**23) & (x.magnitude > 0), b.minimum(bits, infinity), 0)
    bits = b.select(x.is_nan, nan, b.select(x.is_negative, bits - 2**31, bits))
    return b.bitcast(b.convert(bits, INT32), FLOAT32)


# Arithmetic


def negate(x: Double) -> Double:
    return x._replace(significand=-x.significand)


def absolute(x: Double) -> Double:
    return x._replace(significand=x.magnitude)


@composite
def add(x: Double, y: Double) -> Double:
    b = x.builder
    x_leads = x.exponent >= y.exponent
    larger = b.select(x_leads, x.significand, y.significand)
    smaller = b.select(x_leads, y.significand, x.significand)
    gap = b.elementwise("abs", x.exponent - y.exponent)
    total = larger * 2**7 + _shifted_to_odd(smaller * 2**7, gap)
    exponent = b.maximum(x.exponent, y.exponent) - 7
    infinities_cancel = x.is_infinite & b.eq(total, 0)
    return rounded(Double(total, exponent, x.is_nan | y.is_nan | infinities_cancel))


def _product(x: Double, y: Double) -> Double:
    x_high, x_low = quotient(x.significand, 2**27), modulo(x.significand, 2**27)
    y_high, y_low = quotient(y.significand, 2**27), modulo(y.significand, 2**27)
    middle = 2 * (x_high * y_low + x_low * y_high) + _shifted_to_odd(x_low * y_low, 26)
    significand = x_high * y_high * 2**8 + _shifted_to_odd(middle, 20)
    is_undefined = (x.is_zero & y.is_infinite) | (x.is_infinite & y.is_zero)
    return Double(significand, x.exponent + y.exponent + 46, x.is_nan | y.is_nan | is_undefined)


def _ratio(x: Double, y: Double) -> Double:
    b = x.builder
    digits, rest = b.constant(0, INT64), x.magnitude
    for bits in (8, 10, 10, 10, 10, 10):  # as many as the rest has room for
        digits = digits * 2**bits + quotient(rest * 2**bits, y.magnitude)
        rest = modulo(rest * 2**bits, y.magnitude)
    is_undefined = (x.is_zero & y.is_zero) | (x.is_infinite & y.is_infinite)
    ratio = Double(2 * digits + _count(rest > 0), x.exponent - y.exponent - 59, x.is_nan | y.is_nan)
    return ratio.with_sign(x.is_negative ^ y.is_negative).or_nan(is_undefined)


@composite
def multiply(x: Double, y: Double) -> Double:
    return rounded(_product(x, y))


@composite
def divide(x: Double, y: Double) -> Double:
    return rounded(_ratio(x, y))


def divide_integers(x: Tensor, y: Tensor) -> Double:
    """Python's `/` on two ints, which rounds only the result. Only long ones need the loop."""
    b = x.builder
    top, bottom = (b.maximum(b.elementwise("abs", each), 1) for each in (x, y))
    are_long = (b.maximum(top, bottom) > 2**53) & b.ne(x, 0) & b.ne(y, 0)

    def next_bit(digits: Tensor, rest: Tensor, exponent: Tensor) -> list[Tensor]:
        is_set = rest >= bottom - rest
        return [2 * digits + _count(is_set), rest - b.select(is_set, bottom - rest, -rest), exponent - 1]

    start = [quotient(top, bottom), modulo(top, bottom), b.constant(0, INT64)]
    digits, rest, exponent = b.while_loop(start, lambda digits, *_: are_long & (digits < 2**55), next_bit)
    odd_digits = digits + _count((rest > 0) & b.eq(modulo(digits, 2), 0))
    exact = from_integer(odd_digits).scaled(exponent).with_sign((x < 0) ^ (y < 0))
    return select(are_long, exact, divide(from_integer(x), from_integer(y)))


@composite
def sqrt(x: Double) -> Double:
    """Each of Newton's steps adds some bits, and leaves the root less than 1 from the true one."""
    b = x.builder
    square = x.magnitude * (1 + modulo(x.exponent, 2))
    root = b.convert(b.elementwise("sqrt", b.convert(square, FLOAT32)), INT64)
    rest = square - root * root
    for bits in (0, 16, 9, 4):
        root, rest = root * 2**bits, rest * 4**bits
        step = quotient(rest, 2 * root)
        root, rest = root + step, rest - step * (2 * root + step)
    result = Double(2 * root + b.clamp(rest, -1, 1), quotient(x.exponent, 2) - 30, x.is_nan)
    return rounded(result.with_sign(x.is_negative)).or_nan(x.is_negative & ~x.is_zero)


# Comparisons


def compare(direction: str, x: Double, y: Double) -> Tensor:
    b = x.builder

    def signed_exponent(number: Double) -> Tensor:
        return b.clamp(number.significand, -1, 1) * (number.exponent + _FAR)

    gap = signed_exponent(x) - signed_exponent(y)
    difference = b.select(b.eq(gap, 0) & ~x.is_zero, x.significand - y.significand, gap)
    outcome = b.compare(direction, difference, 0)
    is_unordered = x.is_nan | y.is_nan
    return outcome | is_unordered if direction == "NE" else outcome & ~is_unordered


def maximum(x: Double, y: Double) -> Double:
    return select(compare("GT", y, x), y, x).or_nan(y.is_nan)


def minimum(x: Double, y: Double) -> Double:
    return select(compare("LT", y, x), y, x).or_nan(y.is_nan)


# Whole numbers


def quarters(x: Double) -> Tensor:
    """Four times `x`, rounded to odd. A positive exponent is taken for 0."""
    b = x.builder
    return b.select(x.is_zero, 0, _shifted_to_odd(4 * x.significand, b.maximum(-x.exponent, 0)))


def to_integer(x: Double, rounding: str) -> Tensor:
    """`rounding` is "floor", "ceil", "trunc", "half_down" or "half_even". The result must fit into int64."""
    count = quarters(x)
    if rounding == "half_even":
        count = count + 1 + modulo(quotient(count, 4), 2)
    elif rounding == "trunc":
        count = count + 3 * _count(x.is_negative)
    else:
        count = count + {"floor": 0, "half_down": 1, "ceil": 3}[rounding]
    return quotient(count, 4) * power_of_two(x.exponent)


def compare_integer(direction: str, x: Tensor, y: Double) -> Tensor:
    """Python compares an int with a float exactly, even if the int rounds to that float."""
    b, nearest = x.builder, from_integer(x)
    excess = b.select(y.is_below(63) | y.is_negative, x - to_integer(y, "floor"), -1)
    return b.select(
        compare("EQ", nearest, y), b.compare(direction, excess, 0), compare(direction, nearest, y)
    )


def round_decimal(x: Double, digits: int) -> Double:
    """Python's `round(x, digits)`, for at most `MOST_DECIMALS` on either side of the point."""
    scale = constant(x.builder, float(10 ** abs(digits)))
    shifted = _product(x, scale) if digits >= 0 else _ratio(x, scale)
    count = from_integer(to_integer(shifted, "half_even"))
    result = divide(count, scale) if digits >= 0 else multiply(count, scale)
    return select(rounded(shifted).is_below(53), result.with_sign(x.is_negative), x).or_nan(x.is_nan)


@composite
def fmod(x: Double, y: Double) -> Double:
    """The remainder with the sign of `x`, which is always exact."""
    b, divisor = x.builder, y.magnitude
    is_undefined = x.is_infinite | y.is_zero

    def bring_down(rest: Tensor, bits: Tensor) -> list[Tensor]:
        return [modulo(rest * power_of_two(b.minimum(bits, 10)), divisor), bits - 10]

    start = [modulo(x.magnitude, divisor), b.select(is_undefined, 0, x.exponent - y.exponent)]
    rest, _ = b.while_loop(start, lambda rest, bits: b.reduce(bits > 0, "or", range(bits.rank)), bring_down)
    result = rounded(Double(rest, y.exponent, x.is_nan)).with_sign(x.is_negative)
    return select(x.exponent < y.exponent, x, result).or_nan(y.is_nan | is_undefined)


def signed_power(x: Double, y: Double, size: Double) -> Double:
    """`x ** y`, given that `size` is `abs(x) ** y`."""
    b, one, count = x.builder, constant(x.builder, 1), quarters(y)
    is_odd = b.eq(modulo(count, 8), 4) & y.is_below(53)
    is_complex = x.is_negative & ~x.is_zero & ~x.is_infinite & (modulo(count, 4) > 0)
    result = size.with_sign(x.is_negative & is_odd).or_nan(x.is_nan | y.is_nan | is_complex)
    return select((y.is_zero & ~y.is_nan) | compare("EQ", x, one), one, result)


def _signs_differ(rest: Double, y: Double) -> Tensor:
    return ~rest.is_zero & (rest.is_negative ^ y.is_negative)


def python_mod(x: Double, y: Double) -> Double:
    rest = fmod(x, y)
    return select(_signs_differ(rest, y), add(rest, y), rest).with_sign(y.is_negative)


def python_floordiv(x: Double, y: Double) -> Double:
    """Python takes the remainder off first, and so `1.0 // 0.1` is 9."""
    rest = fmod(x, y)
    count = divide(add(x, negate(rest)), y)
    count = select(_signs_differ(rest, y), add(count, constant(x.builder, -1)), count)
    whole = select(count.is_below(52), from_integer(to_integer(count, "half_down")), count)
    return whole.with_sign(x.is_negative ^ y.is_negative).or_nan(count.is_nan)
