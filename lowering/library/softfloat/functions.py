"""The elementary functions of float64 numbers.

Each is a power series, summed in fixed point to over 75 bits and then rounded. So a result that float64 can
hold, such as `log10(1000)`, is exact. C libraries promise no more, and differ among them in the last place.

A fixed-point number is a vector of limbs. The first is its whole part, and each later one counts 2**26 times
less. Limbs have signs, and stay within about half of that base.
"""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
import sympy

from lowering.ir import INT32, INT64, Tensor
from lowering.library.softfloat import arithmetic
from lowering.library.softfloat.arithmetic import Double, composite, constant, modulo, quotient, select

_BITS = 26
_BASE = 2**_BITS
_LIMBS = 8
_TERMS = 64
_TURN_LIMBS = 50  # enough to find the angle of the largest float64
_ONE = np.eye(1, _LIMBS, dtype=np.int64)[0]
_NEGLIGIBLE = -27  # below this power of two, `sin` and `tanh` round to their argument
_OUT_OF_RANGE = 11  # from this power of two on, an exponent gives zero or infinity


# Constants


@functools.cache
def _fraction(number: sympy.Expr) -> Fraction:
    return Fraction(str(number.evalf(_TURN_LIMBS * 8)))


def _limbs(number: Fraction, count: int = _LIMBS) -> list[int]:
    rest, limbs = round(number * _BASE ** (count - 1)), []
    for _ in range(count):
        rest, limb = divmod(rest + _BASE // 2, _BASE)
        limbs.append(limb - _BASE // 2)
    return limbs[::-1]


def _taylor(rate: sympy.Expr, derivatives: Sequence[int]) -> list[Fraction]:
    """The series of `f(rate * t)`, for a function whose derivatives at 0 repeat."""
    factor = _fraction(rate).limit_denominator(_BASE**_LIMBS)
    return [derivatives[k % len(derivatives)] * factor**k / math.factorial(k) for k in range(_TERMS)]


@functools.cache
def _coefficients(function: str) -> np.ndarray:
    """Those of `2**t`, of `log2(1 + t)`, or of the sine or the cosine of `t` turns."""
    if function == "exp2":
        terms = _taylor(sympy.log(2), [1])
    elif function == "log2":
        terms = [Fraction(0), *(-((-1) ** k) * _fraction(1 / sympy.log(2)) / k for k in range(1, _TERMS))]
    else:
        terms = _taylor(2 * sympy.pi, [0, 1, 0, -1] if function == "sin" else [1, 0, -1, 0])
    return np.array([_limbs(term) for term in terms], np.int64)


# Fixed point. The whole part wraps around at the base.


def _carried(x: Tensor) -> Tensor:
    b, axis = x.builder, x.rank - 1
    for _ in range(2):
        carry = quotient(x + _BASE // 2, _BASE)
        x = x - carry * _BASE + b.pad_axis(b.slice_axis(carry, axis, 1, x.shape[axis]), axis, 0, 1)
    return x


def _limbs_at(x: Tensor, places: Tensor) -> Tensor:
    """Places beyond either end hold zeros."""
    b, axis = x.builder, x.rank - 1
    inside = b.clamp(places + 1, 0, x.shape[axis] + 1)
    return b.take(b.pad_axis(x, axis, 1, 1), b.convert(inside, INT32), axis)


def _columns(x: Tensor, y: Tensor) -> Tensor:
    """The product, not yet carried. Leading axes broadcast."""
    b = x.builder
    places = b.constant(np.subtract.outer(range(_LIMBS), range(_LIMBS)), INT64)
    products = b.unsqueeze(x, x.rank - 1) * _limbs_at(y, places)
    return b.reduce(products, "add", [products.rank - 1])


def _series(function: str, t: Tensor) -> Tensor:
    b = t.builder
    powers = b.constant(_ONE[None])
    while (count := powers.shape[0]) < _TERMS:  # each round doubles their number, and squares `t`
        higher = _carried(_columns(b.concatenate([powers, b.unsqueeze(t, 0)], 0), t))
        powers = b.concatenate([powers, b.slice_axis(higher, 0, 0, count)], 0)
        t = b.squeeze(b.slice_axis(higher, 0, count, count + 1), 0)
    return _carried(b.reduce(_columns(powers, b.constant(_coefficients(function))), "add", [0]))


def _times(x: Double, factor: Tensor) -> Tensor:
    """`factor` may have more limbs than the result, as a large `x` needs."""
    b = x.builder
    digits = _carried(x.significand * b.constant([0, 0, 0, 1], INT64))
    digits = _carried(digits * arithmetic.power_of_two(modulo(x.exponent, _BITS)))
    places = b.constant(np.add.outer(range(_LIMBS), [3, 2, 1, 0]), INT64) + quotient(x.exponent, _BITS)
    return _carried(b.reduce(digits * _limbs_at(factor, places), "add", [1]))


def _times_constant(x: Double, factor: sympy.Expr, limbs: int = _LIMBS) -> Tensor:
    return _times(x, x.builder.constant(_limbs(_fraction(factor), limbs), INT64))


def _whole_and_fraction(x: Tensor) -> tuple[Tensor, Tensor]:
    """The fraction is between about -1/2 and 1/2."""
    b = x.builder
    return b.squeeze(b.slice_axis(x, 0, 0, 1), 0), x * b.constant(1 - _ONE)


def _to_double(x: Tensor) -> Double:
    """The nearest float64 to its first four limbs after any zeros."""
    b = x.builder
    first = b.reduce(b.select(b.ne(x, 0), b.constant(range(_LIMBS), INT64), _LIMBS), "minimum", [0])

    def pair(start: Tensor) -> Double:
        significand = _limbs_at(x, start) * _BASE + _limbs_at(x, start + 1)
        return arithmetic.rounded(Double(significand, -_BITS * (start + 1), b.constant(False)))

    return arithmetic.add(pair(first), pair(first + 2))


# Exponentials and logarithms


def _exp2(power: Tensor, estimate: Double) -> Double:
    """`estimate` tells whether `power` is so large that it has wrapped around."""
    b = power.builder
    whole, fraction = _whole_and_fraction(power)
    limit = select(estimate.is_negative, constant(b, 0), constant(b, math.inf))
    result = arithmetic.rounded(_to_double(_series("exp2", fraction)).scaled(whole))
    return select(estimate.is_below(_OUT_OF_RANGE), result, limit)


def _log2(x: Double) -> Tensor:
    """That of the absolute value."""
    b = x.builder
    shift = b.select(x.magnitude > int(2**52.5), b.constant(53, INT64), 52)  # to come closest to 1
    near_one = _times(Double(x.magnitude, -shift, x.is_nan), b.constant(_ONE))
    return _series("log2", near_one - b.constant(_ONE)) + (x.exponent + shift) * b.constant(_ONE)


def _logarithm(x: Double, fixed: Tensor) -> Double:
    limit = constant(x.builder, math.inf).with_sign(x.is_zero)
    result = select(x.is_zero | x.is_infinite, limit, _to_double(fixed))
    return result.or_nan(x.is_nan | (x.is_negative & ~x.is_zero))


def _log_to_base(x: Double, base: sympy.Expr) -> Double:
    factor = x.builder.constant(_limbs(_fraction(sympy.log(2) / sympy.log(base))), INT64)
    return _logarithm(x, _carried(_columns(_log2(x), factor)))


@composite
def exp(x: Double) -> Double:
    return _exp2(_times_constant(x, 1 / sympy.log(2)), x).or_nan(x.is_nan)


@composite
def log(x: Double) -> Double:
    return _log_to_base(x, sympy.E)


@composite
def log2(x: Double) -> Double:
    return _logarithm(x, _log2(x))


@composite
def log10(x: Double) -> Double:
    return _log_to_base(x, sympy.Integer(10))


@composite
def power(x: Double, y: Double) -> Double:
    one = constant(x.builder, 1)
    size, logarithm = arithmetic.absolute(x), _log2(x)
    result = _exp2(_times(y, logarithm), arithmetic.multiply(y, _logarithm(size, logarithm)))
    return arithmetic.signed_power(x, y, select(arithmetic.compare("EQ", size, one), one, result))


@composite
def tanh(x: Double) -> Double:
    """This is `(1 - e) / (1 + e)` for `e = exp(-2 * abs(x))`, with each part rounded."""
    b, one = x.builder, constant(x.builder, 1)
    whole, fraction = _whole_and_fraction(_times_constant(arithmetic.absolute(x), -2 / sympy.log(2)))
    decay = _times(one.scaled(whole), _series("exp2", fraction))
    ratio = arithmetic.divide(_to_double(b.constant(_ONE) - decay), _to_double(b.constant(_ONE) + decay))
    result = select(x.is_below(_OUT_OF_RANGE), ratio, one).with_sign(x.is_negative)
    return select(x.is_below(_NEGLIGIBLE), x, result).or_nan(x.is_nan)


# Angles


def _periodic(function: str, x: Double) -> Double:
    _, turns = _whole_and_fraction(_times_constant(x, 1 / (2 * sympy.pi), _TURN_LIMBS))
    return _to_double(_series(function, turns)).or_nan(x.is_nan | x.is_infinite)


@composite
def sin(x: Double) -> Double:
    return select(x.is_below(_NEGLIGIBLE), x, _periodic("sin", x))


@composite
def cos(x: Double) -> Double:
    return _periodic("cos", x)
