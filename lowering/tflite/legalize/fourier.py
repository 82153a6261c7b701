"""Fourier transforms of fixed length, as matrix products on real and imaginary parts."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from lowering.ir import Builder, Tensor

Pair: TypeAlias = tuple[Tensor, Tensor]

_LONGEST_PRODUCT = 128  # longer signals are split into factors


def times(x: Pair, y: Pair, multiply: Callable[[Tensor, Tensor], Tensor] = operator.mul) -> Pair:
    """Return the complex product of `x` and `y`, with `multiply` as the product of their parts."""
    return multiply(x[0], y[0]) - multiply(x[1], y[1]), multiply(x[0], y[1]) + multiply(x[1], y[0])


def _each(z: Pair, change: Callable[[Tensor], Tensor]) -> Pair:
    return change(z[0]), change(z[1])


def _constant(b: Builder, array: np.ndarray, like: Pair) -> Pair:
    return b.constant(array.real, like[0].element), b.constant(array.imag, like[0].element)


def _roots(steps: np.ndarray, period: int) -> np.ndarray:
    return np.exp(-2j * np.pi * (steps % period) / period).round(15)  # so that cos(pi / 2) is 0


def transform(b: Builder, z: Pair, kind: str, lengths: Sequence[int]) -> Pair | Tensor:
    """Return StableHLO's `fft` of `z`. The result is one real tensor for an IRFFT."""
    last = z[0].rank - 1
    length = lengths[-1]
    others = range(last + 1 - len(lengths), last)
    # The operand's sizes may be expressions that merely equal the lengths.
    shape = (*z[0].shape[: others.start], *lengths[:-1], length // 2 + 1 if kind == "IRFFT" else length)
    z = _each(z, lambda x: b.append("reshape", [x], {"shape": shape}, [(x.element, shape)])[0])
    if kind == "RFFT":
        z = _forward(b, (z[0], b.full(z[0].shape, 0, z[0].element)), last)
        z = _each(z, lambda x: b.slice_axis(x, last, 0, length // 2 + 1))
    inverse = kind.startswith("I")
    if inverse:  # swapping the parts turns the transform into its inverse
        z = (z[1], z[0])
    for axis in others:
        z = _forward(b, z, axis)
    if kind == "IRFFT":  # the missing half of the spectrum is the conjugate of the given one
        imag, real = _each(z, lambda x: b.reverse(b.slice_axis(x, last, 1, (length + 1) // 2), [last]))
        z = b.concatenate([z[0], -imag], last), b.concatenate([z[1], real], last)
    if kind != "RFFT":
        z = _forward(b, z, last)
    if not inverse:
        return z
    real, imag = _each((z[1], z[0]), lambda x: x / math.prod(lengths))
    return real if kind == "IRFFT" else (real, imag)


def _forward(b: Builder, z: Pair, axis: int) -> Pair:
    """Return the forward transform of `z` along one axis."""
    last = z[0].rank - 1
    z = _each(z, lambda x: b.move_axis(x, axis, last))
    length = z[0].shape[last]
    factor = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    if length <= _LONGEST_PRODUCT:
        matrix = _constant(b, _roots(np.outer(range(length), range(length)), length), z)
        z = times(z, matrix, lambda x, y: b.dot_general(x, y, ([last], [1])))
    else:
        z = _by_factors(b, z, factor) if factor > 1 else _by_convolution(b, z)
    return _each(z, lambda x: b.move_axis(x, last, axis))


def _by_factors(b: Builder, z: Pair, rows: int) -> Pair:
    """Apply one step of Cooley and Tukey: transform the columns, twiddle, and transform the rows."""
    shape = z[0].shape
    columns = shape[-1] // rows
    z = _forward(b, _each(z, lambda x: b.reshape(x, [math.prod(shape[:-1]), rows, columns])), 1)
    z = times(z, _constant(b, _roots(np.outer(range(rows), range(columns)), rows * columns), z))
    return _each(_forward(b, z, 2), lambda x: b.reshape(b.transpose(x, [0, 2, 1]), shape))


def _by_convolution(b: Builder, z: Pair) -> Pair:
    """Return the transform of a prime length, by Bluestein's algorithm."""
    last = z[0].rank - 1
    length = z[0].shape[-1]
    padded = 1 << (2 * length - 2).bit_length()
    places = np.arange(padded)
    chirp = _roots(np.minimum(places, padded - places) ** 2, 2 * length)
    weights = _constant(b, chirp[:length], z)
    z = _forward(b, _each(times(z, weights), lambda x: b.pad_axis(x, last, 0, padded - length)), last)
    real, imag = times(z, _constant(b, np.fft.fft(chirp.conj()) / padded, z))
    imag, real = _each(_forward(b, (imag, real), last), lambda x: b.slice_axis(x, last, 0, length))
    return times((real, imag), weights)
