"""The angles in a table of positions, such as `position * frequency`, with float32 arithmetic alone.

Each factor is cut into pieces so short that float32 holds the product of two exactly. Whole turns can then be
taken off each product without rounding, and what is left is small enough to add up.
"""

import itertools
import math

import numpy as np

from lowering.ir import FLOAT32, Builder, Tensor, Trait, dtypes, splat_value
from lowering.library.softfloat import arithmetic
from lowering.library.softfloat.arithmetic import Double
from lowering.library.softfloat.tensors import LARGE_ANGLE, LARGEST_ANGLE
from lowering.tflite.float64.emulation import doubles
from lowering.tflite.float64.forms import Forms, Parts, single

_BITS = 12  # of a piece
_PIECES = 5
_NEGLIGIBLE = 2.0**-27  # of a turn


def turns(forms: Forms, x: Tensor, scale: float) -> Parts | None:
    """What is left of `x * scale` without its nearest whole number, to within float32's rounding of 1."""
    b, op = forms.b, x.op
    if (array := forms.folded(x)) is not None:
        return [b.constant(np.angle(np.exp(2j * np.pi * scale * array)) / (2 * np.pi), FLOAT32)]
    if op is not None and op.name in ("add", "subtract", "negate"):
        found = forms.of_all(turns, op.operands, scale)
        return None if found is None else [_fraction(b.elementwise(op.name, *(each[0] for each in found)))]
    if op is None or op.name not in ("multiply", "divide"):
        return _of_product(forms, x, b.full(x.shape, 1, x.element), scale)
    left, right = op.operands
    if op.name == "divide":
        right = _reciprocal(b, right)
    for factor, other in itertools.permutations((left, right)):
        if (number := splat_value(factor)) is not None and math.isfinite(number):
            return forms.get(turns, other, scale * float(number))
    if forms.get(single, right) and not forms.get(single, left):
        left, right = right, left
    return _of_product(forms, left, right, scale)


def _reciprocal(b: Builder, x: Tensor) -> Tensor:
    """Divide before any broadcast, so that a constant stays one."""
    if (op := x.op) is not None and op.has(Trait.REARRANGES):
        return b.apply(op.name, [_reciprocal(b, op.operands[0])], **op.attributes)
    number = splat_value(x)
    return b.constant(1 / number) if number else 1 / x


def _fraction(x: Tensor) -> Tensor:
    return x - x.builder.elementwise("round_nearest_even", x)


def _of_product(forms: Forms, x: Tensor, y: Tensor, scale: float) -> Parts | None:
    b = forms.b
    left = _short_pieces(forms, x) or forms.get(_pieces, x, 1.0)
    right = forms.get(_pieces, y, scale)
    if left is None or right is None:
        return None
    most = LARGEST_ANGLE / (2 * math.pi)
    bound = forms.bound(x) * forms.bound(y) * abs(scale)
    if not bound <= most:
        b.check(~(b.elementwise("abs", left[0] * right[0]) > most), LARGE_ANGLE)
        bound = most
    pairs = sorted(itertools.product(range(len(left)), range(len(right))), key=sum, reverse=True)
    total = None
    for i, j in pairs:  # from the smallest product up
        size = 4 * bound * 2.0 ** (-_BITS * (i + j))
        if size > _NEGLIGIBLE or i + j == 0:
            term = left[i] * right[j] if size < 0.5 else _fraction(left[i] * right[j])
            total = term if total is None else total + term
    assert total is not None
    return [_fraction(total)]


def _short_pieces(forms: Forms, x: Tensor) -> Parts | None:
    """A small whole number is one piece, and a float32 is two."""
    return forms.get(_small_integer, x) or forms.get(_halves, x)


def _small_integer(forms: Forms, x: Tensor) -> Parts | None:
    op = x.made_by("convert")
    is_small = op is not None and not op.operands[0].is_float and forms.bound(x) <= 2**_BITS
    return forms.get(single, x) if is_small else None


def _halves(forms: Forms, x: Tensor) -> Parts | None:
    if (parts := forms.get(single, x)) is None:
        return None
    (value,) = parts
    shifted = value * 2**_BITS + value  # Veltkamp's split, in a spelling that a fused product cannot change
    high = shifted - (shifted - value)
    return [high, value - high]


def _pieces(forms: Forms, x: Tensor, scale: float) -> Parts | None:
    """Numbers of `_BITS` bits each that add up to `x * scale`."""
    b = forms.b
    if (array := forms.folded(x)) is not None:
        return _pieces_of_array(b, array * scale)
    if (found := doubles(forms, x)) is None:
        return None
    (number,) = found
    number = number if scale == 1 else arithmetic.multiply(number, arithmetic.constant(b, scale))
    tails = [arithmetic.modulo(number.magnitude, 2 ** max(53 - _BITS * k, 0)) for k in range(_PIECES + 1)]
    sign = b.clamp(number.significand, -1, 1)
    parts = (Double((a - c) * sign, number.exponent, number.is_nan) for a, c in itertools.pairwise(tails))
    return list(map(arithmetic.to_float32, parts))


def _pieces_of_array(b: Builder, rest: np.ndarray) -> Parts:
    pieces = []
    for _ in range(_PIECES):
        fraction, exponent = np.frexp(rest)
        piece = np.ldexp(np.rint(fraction * 2**_BITS), exponent - _BITS)
        pieces.append(b.constant(dtypes.to_array(piece, FLOAT32)))
        rest = rest - piece
    return pieces
