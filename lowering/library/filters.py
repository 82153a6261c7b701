"""The weights with which a resize blends the elements of one axis, as PyTorch's CPU kernels compute them."""

import functools
import math
import operator
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from lowering.ir import FLOAT32, INT32, INT64, Builder, Tensor
from shape_inference import Size, eq, floordiv, le, maximum

MOST_BITS = 22  # after the point, in the weights for bytes
_RADII = {"linear": 1, "cubic": 2, "lanczos": 3}
_MOST_UNROLLED_TAPS = 9  # XLA runs a sum of gathers several times faster than a reduction of one


@dataclass(frozen=True)
class Filter:
    """With `antialias`, the kernel widens when it shrinks an axis, so that it covers every input."""

    kernel: str  # "linear", "cubic" or "lanczos"
    antialias: bool
    align_corners: bool

    @property
    def radius(self) -> int:
        return _RADII[self.kernel]

    @property
    def sharpness(self) -> float:
        """The parameter of the cubic kernel."""
        return -0.5 if self.antialias else -0.75

    def step(self, old: Size, new: Size) -> tuple[Size, Size]:
        """The distance between new elements on the old axis, as a fraction."""
        return (old - 1, maximum(new - 1, 1)) if self.align_corners else (old, new)

    def width(self, top: Size, bottom: Size) -> Size:
        """How many old elements a new one blends at most, for a step of `top / bottom`."""
        diameter = 2 * self.radius
        return maximum(floordiv(diameter * top, bottom), diameter) + 1 if self.antialias else diameter

    def weights(self, b: Builder, distance: Tensor) -> Tensor:
        d = b.elementwise("abs", distance)
        if self.kernel == "linear":
            return b.maximum(1 - d, 0)
        if self.kernel == "cubic":
            return cubic(b, d, self.sharpness)
        return b.select(d < 3, _sinc(b, d) * _sinc(b, d / 3), 0)


class Taps(NamedTuple):
    """New element `i` blends the old ones from `first[i]` on, with the weights in row `i`.

    A place before 0 or beyond `last[i]` reads that end.
    """

    first: Tensor
    last: Tensor
    weights: Tensor

    def places(self, b: Builder) -> Tensor:
        places = b.unsqueeze(self.first, 1) + b.iota(self.weights.shape[1:])
        return b.clamp(places, 0, b.unsqueeze(self.last, 1))

    def of_elements(self, b: Builder, chosen: Tensor) -> "Taps":
        return Taps(*(b.take(each, chosen, 0) for each in self))


def cubic(b: Builder, distance: Tensor, a: float = -0.75) -> Tensor:
    """Keys' cubic convolution kernel."""
    d = b.elementwise("abs", distance)
    outer = b.select(d >= 2, 0, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a)
    return b.select(d < 1, ((a + 2) * d - (a + 3)) * d * d + 1, outer)


def _sinc(b: Builder, x: Tensor) -> Tensor:
    return b.select(b.eq(x, 0), 1, b.elementwise("sine", x * math.pi) / (x * math.pi))


def source_positions(
    b: Builder, old: Size, new: Size, mode: str, align_corners: bool, step: Tensor | None, dtype: np.dtype
) -> Tensor:
    """Where each new element lies on the old axis, rounded as PyTorch's kernels round it."""
    places = b.convert(b.iota([new]), dtype)
    if align_corners:
        return places * (b.tensor(old - 1, dtype) / maximum(new - 1, 1))
    step = b.tensor(old, dtype) / new if step is None else b.convert(step, dtype)
    if mode == "nearest":
        return places * step
    return (places + 0.5) * step if mode == "nearest_exact" else (places + 0.5) * step - 0.5


def float_taps(
    b: Builder,
    how: Filter,
    old: Size,
    new: Size,
    dtype: np.dtype,
    step: Tensor | None = None,
    width: Size | None = None,
) -> Taps:
    """A `step` overrides the ratio of the sizes, and may need another `width`."""
    if not how.antialias:
        position = source_positions(b, old, new, how.kernel, how.align_corners, step, dtype)
        first = b.elementwise("floor", position) + (1 - how.radius)
        places = b.unsqueeze(first, 1) + b.constant(np.arange(2 * how.radius), dtype)
        weights = how.weights(b, b.unsqueeze(position, 1) - places)
        return Taps(b.convert(first, INT32), b.full([new], old - 1, INT32), weights)
    top, bottom = how.step(old, new)
    step = b.tensor(top, dtype) / bottom if step is None else step
    if how.align_corners:
        step = b.select(b.truth(eq(new, 1)), 0, step)
    stretch = b.maximum(step, 1)
    centre = (b.convert(b.iota([new]), dtype) + 0.5) * step
    first = b.maximum(b.convert(centre - stretch * how.radius + 0.5, INT32), 0)
    last = b.minimum(b.convert(centre + stretch * how.radius + 0.5, INT32), old) - 1
    places = b.unsqueeze(first, 1) + b.iota([width or how.width(top, bottom)])
    distance = (b.convert(places, dtype) - b.unsqueeze(centre, 1) + 0.5) / stretch
    weights = b.select(places <= b.unsqueeze(last, 1), how.weights(b, distance), 0)
    return Taps(first, last, weights / b.reduce(weights, "add", [1], keepdim=True))


def byte_taps(b: Builder, how: Filter, old: Size, new: Size, scale: float | None = None) -> Taps:
    """The taps for uint8, whose weights PyTorch computes in float64 and rounds to 16 bits of fixed point.

    Distances are exact fractions here, so they need no float64. The weights are float32, which holds them.
    """
    top, bottom = how.step(old, new) if scale is None else _step_of_scale(scale)
    width = how.width(top, bottom)
    is_small = b.sizes.is_evident(le(2 * new * top + 8 * (top + bottom), 2**31 - 1))
    whole = INT32 if is_small else INT64
    rise, run = b.tensor(top, whole), b.maximum(b.tensor(bottom, whole), 1)
    if scale is not None:  # PyTorch skips an axis that keeps its size
        rise = b.select(b.truth(eq(old, new)), run, rise)
    elif how.align_corners:
        rise = b.select(b.truth(eq(new, 1)), 0, rise)
    # Lengths count in steps of `1 / (2 * run)` old elements, from the centre of the first of those.
    centre = b.convert(b.iota([new]), whole) * (2 * rise)
    if how.antialias or not how.align_corners:
        centre += rise - run
    unit = 2 * (b.maximum(rise, run) if how.antialias else run)  # of the kernel's argument
    if how.antialias:
        first = b.maximum(centre - unit * how.radius + 2 * run, 0) / (2 * run)
    else:
        first = (centre + unit) / unit - how.radius
    offsets = b.iota([width])
    distance = b.unsqueeze(b.convert(first * (2 * run) - centre, INT32), 1)
    distance += offsets * b.convert(2 * run, INT32)
    first, unit = b.convert(first, INT32), b.convert(unit, INT32)
    last = b.full([new], old - 1, INT32)

    def values(dtype: np.dtype) -> Taps:
        taps = Taps(first, last, _kernel_values(b, how, distance, unit, dtype))
        if not how.antialias:
            return _merged_at_ends(b, taps)
        return taps._replace(weights=b.select(b.unsqueeze(first, 1) + offsets < old, taps.weights, 0))

    # The integers only settle ties, since they overflow on a target that narrows them to 32 bits.
    taps, exact = values(FLOAT32), None if how.kernel == "lanczos" else values(INT64).weights
    return taps._replace(weights=_fixed_point(b, taps.weights, exact))


def _step_of_scale(scale: float) -> tuple[int, int]:
    return Fraction(1 / scale).limit_denominator(1 << 16).as_integer_ratio()


def _kernel_values(b: Builder, how: Filter, distance: Tensor, unit: Tensor, dtype: np.dtype) -> Tensor:
    """A multiple of the kernel at `distance / unit`. For a polynomial, that is an integer."""
    if how.kernel == "lanczos":
        return how.weights(b, b.convert(distance, FLOAT32) / b.convert(unit, FLOAT32))
    d = b.elementwise("abs", distance)
    if how.kernel == "linear":
        return b.convert(b.maximum(unit - d, 0), dtype)
    # The cubes of a larger unit would overflow, so the fraction is coarsened.
    coarseness = unit / (1 << 16) + 1
    d, unit = (b.convert(x / coarseness, dtype) for x in (b.minimum(d, 2 * unit), unit))
    a = int(4 * how.sharpness)
    rest = d - 2 * unit
    return (d - unit) * b.select(d < unit, ((a + 8) * d - 4 * unit) * d - 4 * unit * unit, a * rest * rest)


def _merged_at_ends(b: Builder, taps: Taps) -> Taps:
    """Add the taps beyond an end to the one at it."""
    first = b.clamp(taps.first, 0, taps.last)
    offsets = b.unsqueeze(taps.places(b) - b.unsqueeze(first, 1), 2)
    shares = b.select(b.eq(offsets, b.iota(taps.weights.shape[1:])), b.unsqueeze(taps.weights, 2), 0)
    return Taps(first, taps.last, b.reduce(shares, "add", [1]))


def _fixed_point(b: Builder, floats: Tensor, exact: Tensor | None) -> Tensor:
    """Scale each row to a sum of 1, and round to as many bits as let the largest weight fit an int16."""
    weights = floats / b.reduce(floats, "add", [1], keepdim=True)
    powers = b.constant(2.0 ** np.arange(MOST_BITS + 1), FLOAT32)
    fits = b.reduce(weights, "maximum", [0, 1]) * powers < 2**15 - 0.5
    one = b.reduce(b.select(fits, powers, 1), "maximum", [0])
    scaled = b.elementwise("abs", weights) * one
    below = b.elementwise("floor", scaled)
    excess = scaled - below - 0.5
    goes_up = excess >= 0
    if exact is not None:
        # Integers settle what is too near a tie for float32. The products may wrap, but their gap is small.
        total = b.reduce(exact, "add", [1], keepdim=True)
        doubled = b.elementwise("abs", exact) * b.convert(2 * one, INT64)
        gap = doubled - b.convert(2 * below + 1, INT64) * total
        is_close = b.elementwise("abs", excess) < 1 / 16
        goes_up = b.select(is_close, gap >= 0, goes_up)
    return (below + b.convert(goes_up, FLOAT32)) * b.elementwise("sign", weights) / one


def blend(b: Builder, x: Tensor, axis: int, taps: Taps) -> Tensor:
    """Apply `taps` along `axis`. Bytes take those of `byte_taps`, and are rounded to bytes again."""
    if x.is_float:
        return _weighted_sum(b, x, axis, taps.places(b), taps.weights)
    one = 1 << MOST_BITS
    total = _weighted_sum(b, x, axis, taps.places(b), b.convert(taps.weights * one, INT32))
    return b.convert(b.clamp(total + one // 2, 0, 255 * one) / one, x.element)


def _weighted_sum(b: Builder, x: Tensor, axis: int, places: Tensor, weights: Tensor) -> Tensor:
    width = places.shape[1]
    if not isinstance(width, int) or width > _MOST_UNROLLED_TAPS:
        taken = b.convert(b.take(x, places, axis), weights.element)
        return b.reduce(taken * b.broadcast(weights, taken.shape, [axis, axis + 1]), "add", [axis + 1])

    def term(tap: int) -> Tensor:
        place, weight = (b.squeeze(b.slice_axis(each, 1, tap, tap + 1), 1) for each in (places, weights))
        taken = b.convert(b.take(x, place, axis), weights.element)
        return taken * b.broadcast(weight, taken.shape, [axis])

    return functools.reduce(operator.add, map(term, range(width)))
