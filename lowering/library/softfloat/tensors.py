"""Sums and elementary functions of whole tensors of float64 numbers.

Like a C library's, their results may be off in the last few bits. Those of `functions.py` are not, but take
too much memory for more than a scalar.
"""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import sympy

from lowering.ir import INT32, INT64, Axes, Tensor
from lowering.library.softfloat import arithmetic, loops
from lowering.library.softfloat.arithmetic import Double, add, compare, constant, divide, multiply, select

LARGEST_ANGLE = 2.0**32  # in radians. There, float64 itself rounds an angle by 5e-7
LARGE_ANGLE = "an angle in float64 is above 4e9, where LiteRT cannot give its sine; reduce it in the model"
_OUT_OF_RANGE = 800  # an exponent that gives zero or infinity
_PART_BITS = 20  # so that a part of a constant, times a whole number of 33 bits, is exact


def broadcast(x: Double, like: Tensor) -> Double:
    return Double(*(x.builder.broadcast(part, like.shape) for part in x))


def subtract(x: Double, y: Double) -> Double:
    return add(x, arithmetic.negate(y))


def to_bits(x: Double) -> Tensor:
    """The int64 that has the bits of this float64."""
    b = x.builder
    field = x.exponent + 1075
    subnormal = arithmetic.quotient(x.magnitude, arithmetic.power_of_two(1 - field))
    bits = b.select(field > 0, (b.clamp(field, 1, 2047) - 1) * 2**52 + x.magnitude, subnormal)
    return b.select(x.is_nan, 0x7FF8 << 48, b.select(x.is_negative, bits - 2**62 - 2**62, bits))


def whole(x: Double, rounding: str) -> Double:
    """Round as `arithmetic.to_integer` does, but to a float."""
    rounded = arithmetic.from_integer(arithmetic.to_integer(x, rounding)).with_sign(x.is_negative)
    return select(x.is_below(52), rounded, x).or_nan(x.is_nan)


# Across axes


def _spread(reduced: Tensor, like: Tensor, axes: Axes) -> Tensor:
    kept = [axis for axis in range(like.rank) if axis not in axes]
    return like.builder.broadcast(reduced, like.shape, kept)


def total(x: Double, axes: Axes) -> Double:
    """Add the numbers as integers, each cut off 60 bits below the top of the largest."""
    b = x.builder
    top = b.maximum(b.reduce(x.exponent, "maximum", axes), constant(b, 0).exponent)
    unit = arithmetic.power_of_two(_spread(top, x.exponent, axes) - x.exponent)
    aligned = b.select(x.is_zero, 0, arithmetic.quotient(x.magnitude * 2**7, unit))

    def summed(limb: Tensor, exponent: Tensor) -> Double:
        count = b.reduce(b.select(x.is_negative, -limb, limb), "add", axes)
        return arithmetic.rounded(Double(count, exponent, b.reduce(x.is_nan, "or", axes)))

    high = summed(arithmetic.quotient(aligned, 2**30), top + 23)
    low = summed(arithmetic.modulo(aligned, 2**30), top - 7)
    up, down = (b.reduce(x.is_infinite & side, "or", axes) for side in (~x.is_negative, x.is_negative))
    return add(high, low).or_nan(up & down)


def largest(x: Double, axes: Axes) -> Double:
    b, zero = x.builder, constant(x.builder, 0).exponent
    order = b.clamp(x.significand, -1, 1) * (x.exponent - zero)
    top = b.reduce(order, "maximum", axes)
    significand = b.reduce(
        b.select(b.eq(order, _spread(top, order, axes)), x.significand, -(2**53)), "maximum", axes
    )
    return Double(significand, b.elementwise("abs", top) + zero, b.reduce(x.is_nan, "or", axes))


# Elementary functions


def _fold(start: Double, numbers: Sequence[float], step: Callable[[Double, Double], Double]) -> Double:
    """`functools.reduce` as a loop, since each operation takes hundreds of ops."""
    b = start.builder
    table = loops.concatenate([constant(b, number) for number in numbers])

    def advance(count: Tensor, *parts: Tensor) -> list[Tensor]:
        result = step(Double(*parts), loops.element(table, count))
        return [count + 1, *broadcast(result, parts[0])]

    carried = [b.constant(0, INT32), *broadcast(start, start.significand)]
    _, *parts = b.while_loop(carried, lambda count, *_: count < len(numbers), advance)
    return Double(*parts)


def _odd_series(x: Double, step: Double, coefficients: Sequence[float]) -> Double:
    """`x` times the polynomial in `step` that has these coefficients, from the constant term up."""
    zero = broadcast(constant(x.builder, 0), x.significand)
    return multiply(x, _fold(zero, coefficients[::-1], lambda sum_, term: add(multiply(sum_, step), term)))


@functools.cache
def _parts_of(number: sympy.Expr) -> list[float]:
    rest, parts = Fraction(str(number.evalf(50))), []
    for place in range(1, 6):
        unit = Fraction(2, 2 ** (_PART_BITS * place))
        parts.append(float(rest - rest % unit))
        rest %= unit
    return parts


def _less_multiple(x: Double, count: Tensor, number: sympy.Expr) -> Double:
    """`x - count * number`, without the error that rounding the product would leave."""
    times = arithmetic.from_integer(count)
    return _fold(x, _parts_of(number), lambda rest, part: subtract(rest, multiply(times, part)))


def _scaled(x: Double, factor: float) -> Double:
    return multiply(x, constant(x.builder, factor))


def _exponentials(x: Double) -> tuple[Double, Double]:
    """`exp(x)` and `exp(x) - 1`."""
    b, one = x.builder, constant(x.builder, 1)
    x = arithmetic.minimum(arithmetic.maximum(x, constant(b, -_OUT_OF_RANGE)), constant(b, _OUT_OF_RANGE))
    count = arithmetic.to_integer(_scaled(x, 1 / math.log(2)), "half_even")
    rest = _less_multiple(x, count, sympy.log(2))
    excess = _odd_series(rest, rest, [1 / math.factorial(k) for k in range(1, 14)])
    result = arithmetic.rounded(add(one, excess).scaled(count))
    return result, select(b.eq(count, 0), excess, subtract(result, one))


def exp(x: Double) -> Double:
    return _exponentials(x)[0]


def expm1(x: Double) -> Double:
    return _exponentials(x)[1]


def log(x: Double) -> Double:
    b, one = x.builder, constant(x.builder, 1)
    shift = b.select(x.magnitude > int(2**52.5), b.constant(53, INT64), 52)  # to come closest to 1
    near_one = Double(x.magnitude, -shift, x.is_nan)
    ratio = divide(subtract(near_one, one), add(near_one, one))
    series = _odd_series(ratio, multiply(ratio, ratio), [2 / (2 * k + 1) for k in range(11)])
    result = add(series, _scaled(arithmetic.from_integer(x.exponent + shift), math.log(2)))
    limit = constant(b, math.inf).with_sign(x.is_zero)
    return select(x.is_zero | x.is_infinite, limit, result).or_nan(x.is_nan | (x.is_negative & ~x.is_zero))


def log1p(x: Double) -> Double:
    """The quotient makes up for what rounding `1 + x` has lost."""
    one = constant(x.builder, 1)
    kept = subtract(add(one, x), one)
    return select(
        kept.is_zero | (x.is_infinite & ~x.is_negative), x, multiply(log(add(one, x)), divide(x, kept))
    )


def tanh(x: Double) -> Double:
    decay = expm1(_scaled(arithmetic.absolute(x), -2))
    return divide(decay, add(decay, constant(x.builder, 2))).with_sign(x.is_negative)


def logistic(x: Double) -> Double:
    one = constant(x.builder, 1)
    return divide(one, add(one, exp(arithmetic.negate(x))))


def power(x: Double, y: Double) -> Double:
    size = arithmetic.absolute(x)
    one = constant(x.builder, 1)
    return arithmetic.signed_power(x, y, select(compare("EQ", size, one), one, exp(multiply(y, log(size)))))


def _sine(x: Double, quarter_turns: int) -> Double:
    """That of `x` plus so many quarter turns."""
    b = x.builder
    b.check(x.is_below(int(math.log2(LARGEST_ANGLE))) | x.is_infinite | x.is_nan, LARGE_ANGLE)
    count = arithmetic.to_integer(add(_scaled(x, 1 / math.pi), constant(b, quarter_turns / 2)), "half_even")
    rest = _less_multiple(x, 2 * count - quarter_turns, sympy.pi / 2)
    terms = [(-1) ** k / math.factorial(2 * k + 1) for k in range(11)]
    result = _odd_series(rest, multiply(rest, rest), terms)
    return result.with_sign(result.is_negative ^ (arithmetic.modulo(count, 2) > 0)).or_nan(x.is_infinite)


sin = functools.partial(_sine, quarter_turns=0)
cos = functools.partial(_sine, quarter_turns=1)
