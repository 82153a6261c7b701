"""Arithmetic on values that float16 cannot hold, each as a product of factors that it can."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from lowering.ir import Tensor

LEAST = 2.0**-14  # the least normal number of float16. A GPU may take smaller ones for 0
ROOMY = 2.0**14  # a few numbers of this size can still be added

Powers = Sequence[tuple[Tensor, float]]


@dataclass(frozen=True)
class Scaled:
    """`rest * gain * product(scale ** power)`. Its tensors have one shape. Scales are above 0."""

    rest: Tensor
    scales: Powers = ()
    gain: float = 1
    top: float = math.inf  # about the largest that `rest` can be
    is_raised: bool = False  # whether `rest` is near `top` even if the value is small

    @property
    def degree(self) -> float:
        return sum(power for _, power in self.scales)

    def mapped(self, move: Callable[[Tensor], Tensor]) -> Scaled:
        """Return the value after an op that only moves elements."""
        return replace(self, rest=move(self.rest), scales=[(move(x), power) for x, power in self.scales])

    def times(self, number: float) -> Scaled:
        return replace(self, gain=self.gain * number)

    def to_the(self, exponent: float) -> Scaled:
        """Return the value to a power from -1 to 1."""
        rest = _power(self.rest if self.gain > 0 else -self.rest, exponent)
        scales = [(x, power * exponent) for x, power in self.scales]
        top = self.top**exponent if exponent > 0 else math.inf
        return Scaled(rest, scales, abs(self.gain) ** exponent, top, self.is_raised)

    def product(self, other: Scaled) -> Scaled:
        """Return the product of two values whose rests are raised."""
        x, y = (each._lowered_to(math.sqrt(ROOMY)) for each in (self, other))
        return Scaled(x.rest * y.rest, [*x.scales, *y.scales], x.gain * y.gain, x.top * y.top, is_raised=True)

    def _lowered_to(self, top: float) -> Scaled:
        if self.top <= top:
            return self
        return replace(self, rest=self.rest * (top / self.top), gain=self.gain * self.top / top, top=top)

    def over(self, other: Scaled, *, is_count: bool) -> Scaled:
        """Return the quotient. A raised rest could overflow if `other` is small, which a count is not."""
        divisor = other.rest
        scales = [*self.scales, *_inverted(other.scales)]
        if self.is_raised and not is_count:
            small = divisor.builder.clamp(magnitude(divisor), LEAST, 1)
            divisor = divisor / small
            scales.append((small, -1))
        return replace(self, rest=self.rest / divisor, scales=scales, gain=self.gain / other.gain)

    def combined(self, name: str, other: Scaled) -> Scaled:
        """Return the sum, the maximum or the minimum of two values."""
        b = self.rest.builder
        degree = max(self._unit_degree, other._unit_degree)
        pairs = [each._in_one_unit(degree) for each in (self, other)]
        unit = b.maximum(b.maximum(pairs[0][1], pairs[1][1]), LEAST)
        rest = b.elementwise(name, *(rest * _power(own / unit, degree) for rest, own in pairs))
        both = Scaled(rest, [(unit, degree)], 1, self.top + other.top, self.is_raised or other.is_raised)
        return both._lowered_to(ROOMY) if both.top > 2 * ROOMY else both

    def with_number(self, name: str, number: float) -> Scaled:
        """Return the sum, the maximum or the minimum of the value and a number, such as an epsilon."""
        b = self.rest.builder
        degree = self._unit_degree
        rest, unit = self._in_one_unit(degree)
        floor = max(LEAST, (abs(number) / ROOMY) ** (1 / degree))
        if floor > LEAST or all(unit is not x for x, _ in self.scales):
            own, unit = unit, b.maximum(unit, floor)
            rest = rest * _power(own / unit, degree)
        at_floor = number / floor**degree
        result = b.elementwise(name, rest, _power(floor / unit, degree) * at_floor)
        scaled = Scaled(result, [(unit, degree)], 1, self.top + abs(at_floor), self.is_raised)
        return scaled.nonzero(rest, number) if 0 < at_floor < LEAST and name != "minimum" else scaled

    def nonzero(self, x: Tensor, tiny: float) -> Scaled:
        """Return the same value, which must be `tiny` where `x` is 0, in a form that is not 0 there."""
        b = x.builder
        is_zero = b.eq(x, 0)
        steps = math.ceil(math.log(tiny) / math.log(LEAST))
        step = b.select(is_zero, b.constant(tiny ** (1 / steps), x.element), 1)
        elsewhere = self.mapped(lambda each: b.select(is_zero, 1, each))
        return replace(elsewhere, scales=[*elsewhere.scales, (step, steps)])

    @property
    def _unit_degree(self) -> int:
        return 1 if [power for _, power in self.scales] == [1] and abs(self.gain) <= 1 else 2

    def _in_one_unit(self, degree: int) -> tuple[Tensor, Tensor]:
        """Return `rest` and `unit` such that the value is `rest * unit ** degree`."""
        large = max(abs(self.gain), 1)
        roots = [(x, power / degree) for x, power in self.scales]
        unit = _multiplied(None, roots, large ** (1 / degree))
        return _multiplied(self.rest, [], self.gain / large), self.rest.builder.broadcast(
            unit, self.rest.shape
        )

    # Back to plain tensors

    def plain(self) -> Tensor:
        return _multiplied(self.rest, self.scales, self.gain)

    def multiplying(self, x: Tensor) -> Tensor:
        """Return `x` times a value that shrinks it."""
        return _multiplied(_multiplied(x, self.scales, 1) * self.rest, [], self.gain)

    def dividing(self, x: Tensor) -> Tensor:
        return _multiplied(_multiplied(x, _inverted(self.scales), 1) / self.rest, [], 1 / self.gain)

    def logarithm(self) -> Tensor:
        b = self.rest.builder
        total = b.elementwise("log", self.rest if self.gain > 0 else -self.rest)
        for x, power in self.scales:
            total = total + b.elementwise("log", x) * power
        return total if abs(self.gain) == 1 else total + math.log(abs(self.gain))


def magnitude(x: Tensor) -> Tensor:
    return x.builder.elementwise("abs", x)


def _inverted(scales: Powers) -> Powers:
    return [(x, -power) for x, power in scales]


def _power(x: Tensor, exponent: float) -> Tensor:
    b = x.builder
    if exponent in (0.5, -0.5):
        return b.elementwise("sqrt" if exponent > 0 else "rsqrt", x)
    if exponent == -1:
        return 1 / x
    if exponent in (1, 2, 3, 4):
        return functools.reduce(operator.mul, [x] * int(exponent))
    return b.elementwise("power", x, exponent)


def product_of(factors: Powers) -> Tensor:
    return functools.reduce(operator.mul, (_power(x, power) for x, power in factors))


def _factors(scales: Powers) -> Iterator[Tensor]:
    """Yield the positive powers as factors that are each within range."""
    for x, power in scales:
        if power > 0:
            whole, fraction = divmod(power, 1)
            yield from [x] * int(whole)
            if fraction:
                yield _power(x, fraction)


def _multiplied(x: Tensor | None, scales: Powers, gain: float) -> Tensor:
    """Return the product, with `x` if it is given. To divide and multiply in turn keeps it in range."""
    above = list(_factors(scales))
    if x is None:
        x, *above = above
    gains = max(math.ceil(abs(math.log(abs(gain), ROOMY))), 1)
    steps = [] if gain == 1 else [math.copysign(abs(gain) ** (1 / gains), gain)]
    steps += [abs(gain) ** (1 / gains)] * (gains - 1)
    if abs(gain) < 1:
        x, steps = functools.reduce(operator.mul, steps, x), []
    for divisor, factor in itertools.zip_longest(_factors(_inverted(scales)), above):
        if divisor is not None:
            x = x / divisor
        if factor is not None:
            x = x * factor
    return functools.reduce(operator.mul, steps, x)
