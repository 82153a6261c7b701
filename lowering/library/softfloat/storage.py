"""A float64 as four float32 numbers, which every target can hold as state.

The array `[high, middle, low, scale]` stands for `(high + middle + low) * 2**(64 * scale)`. The scale is 0
for numbers of an ordinary size, so close numbers give close arrays.
"""

import math

import numpy as np

from lowering.ir import FLOAT32, INT64, Tensor
from lowering.ir.dtypes import DType
from lowering.library.softfloat import arithmetic
from lowering.library.softfloat.arithmetic import Double

_STEP = 64
_PART_ENDS = np.array([2**53, 2**29, 2**5, 1])  # each part has the bits between two of these


def to_array(value: float) -> np.ndarray:
    if value == 0 or not math.isfinite(value):
        rest = value if math.isnan(value) else 0
        return np.array([value, rest, rest, 0], FLOAT32)
    fraction, power = math.frexp(value)
    scale = (power + _STEP // 2) // _STEP
    parts = -np.diff(int(abs(fraction) * 2**53) % _PART_ENDS)
    return np.array([*np.ldexp(np.copysign(parts, value), power - 53 - _STEP * scale), scale], FLOAT32)


def from_array(array: np.ndarray) -> float:
    high, middle, low, scale = np.asarray(array).tolist()
    return math.ldexp(high + middle + low, _STEP * int(scale)) if high else high


def store(x: Double) -> Tensor:
    b = x.builder
    scale = arithmetic.quotient(x.exponent + (53 + _STEP // 2), _STEP)
    scale = b.select(x.is_zero | x.is_infinite | x.is_nan, 0, scale)
    tails = arithmetic.modulo(x.magnitude, b.constant(_PART_ENDS, INT64))
    parts = (b.slice_axis(tails, 0, 0, 3) - b.slice_axis(tails, 0, 1, 4)) * b.clamp(x.significand, -1, 1)
    floats = arithmetic.to_float32(Double(parts, x.exponent - _STEP * scale, x.is_nan))
    return b.concatenate([floats, b.unsqueeze(b.convert(scale, FLOAT32), 0)], 0)


def store_float32(x: Tensor) -> Tensor:
    return x.builder.pad_axis(x.builder.unsqueeze(x, 0), 0, 0, 3)


def _elements(stored: Tensor) -> list[Tensor]:
    b = stored.builder
    return [b.squeeze(b.slice_axis(stored, 0, place, place + 1), 0) for place in range(4)]


def load(stored: Tensor) -> Double:
    *parts, scale = _elements(stored)
    high, middle, low = map(arithmetic.from_float, parts)
    total = arithmetic.add(arithmetic.add(high, middle), low).with_sign(high.is_negative)
    return total.scaled(stored.builder.convert(scale, INT64) * _STEP)


def load_as(stored: Tensor, dtype: DType) -> Tensor:
    """The number in a consumer's own float type."""
    b = stored.builder
    high, middle, low, scale = _elements(b.convert(stored, dtype))
    half_of_factor = b.elementwise("power", 2, scale * (_STEP // 2))
    return (high + (middle + low)) * half_of_factor * half_of_factor
