"""Integers that Python computes from sizes by way of floats, such as `int(n * 0.7)`, to the last bit.

No consumer evaluates float64 in a shape. So exact fractions stand in, and are corrected where the floats
round otherwise: 90 * 0.7 is just below 63.
"""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np
import sympy
import torch

from lowering.aten.numbers.operations import compute_on_arrays, operation_of
from lowering.ir import Builder, Tensor
from shape_inference import (
    Condition,
    DimRange,
    Size,
    SizeEnv,
    all_of,
    any_of,
    canonical,
    eq,
    le,
    mod,
    names_in,
    negate,
    substitute,
    symbol,
)
from shape_inference.choices import indicator
from shape_inference.conditions import holds, map_sizes
from shape_inference.expressions import evaluate_arrays

MOST_POINTS = 1 << 22
_MOST_RUNS = 24  # of exceptions that are spelt out in a size
_MOST_WEIGHT = 2**32  # beyond it, the sizes may not fit beside the constants, as in `n + 1e17`
QUOTIENTS = ("IntTrueDiv", "FloatTrueDiv")


def fraction_of(number: float) -> Fraction | None:
    """The fraction of small numbers that rounds to `number`, if there is one."""
    fraction = Fraction(number).limit_denominator(10**6) if math.isfinite(number) else None
    return fraction if fraction is not None and float(fraction) == number else None


def _weight(formula: Any) -> float:
    """By how much its constants can scale a size, up or down."""
    if formula.is_number:
        return max(map(abs, (fraction_of(float(formula)) or Fraction(1)).as_integer_ratio()))
    weights = list(map(_weight, formula.args))
    return max(weights) if type(formula).__name__ == "Add" else math.prod(weights)


def roundings(formula: Any) -> int:
    """0 if floats compute `formula` exactly, 1 if they round its exact value once, and otherwise 2."""
    name = type(formula).__name__
    if formula.is_number:
        fraction = fraction_of(float(formula))
        return 2 if fraction is None else int(fraction.denominator.bit_count() > 1)
    if name == "ToFloat" or formula.is_integer or formula.is_Symbol:
        return 0
    if operation_of(formula)[0] == "Negate":
        return roundings(formula.args[1])
    if name not in ("Add", "Mul", *QUOTIENTS) or _weight(formula) > _MOST_WEIGHT:
        return 2
    inner = max(map(roundings, formula.args))
    return 2 if inner else int(name in QUOTIENTS)


class Table:
    """What Python computes for `formula`, at each value of some sizes that decide it."""

    def __init__(
        self, sizes: SizeEnv, formula: sympy.Basic, leaves: Mapping[Any, Size], most_points: int = MOST_POINTS
    ) -> None:
        distinct = list(dict.fromkeys(size for size in leaves.values() if not isinstance(size, int)))
        if len(names := names_in(*distinct)) <= 1:
            self.variables = {name: symbol(name) for name in names}
            self.leaves = dict(leaves)
        else:
            self.variables = {f"?{i}": size for i, size in enumerate(distinct)}
            own = {size: symbol(name) for name, size in self.variables.items()}
            self.leaves = {leaf: own.get(size, size) for leaf, size in leaves.items()}
        self.spans: dict[str, tuple[Any, Any]] = {}
        self.beyond: list[Condition] = []
        for name, size in self.variables.items():
            low, high = sizes.lower_bound(size), sizes.upper_bound(size)
            self.spans[name] = -math.inf if low is None else low, math.inf if high is None else high
        left = most_points
        for position, name in enumerate(sorted(self.spans, key=lambda n: self.spans[n][1])):
            first, last = self.spans[name]
            if last - first >= (most := int(left ** (1 / (len(self.spans) - position)))):
                start = max(first, min(last - most + 1, -(most // 2)))
                end = start + most - 1
                self.spans[name] = start, end
                self.beyond += [le(start, self.variables[name])] if first < start else []
                self.beyond += [le(self.variables[name], end)] if end < last else []
            left //= min(most, last - first + 1)
        axes = [np.arange(low, high + 1) for low, high in self.spans.values()]
        self.grid = dict(zip(self.spans, np.meshgrid(*axes, indexing="ij", sparse=True), strict=True))
        arrays = {leaf: evaluate_arrays(size, self.grid) for leaf, size in self.leaves.items()}
        self.values = np.broadcast_to(compute_on_arrays(formula, arrays), list(map(len, axes)))

    def restored(self, size: Size) -> Size:
        """A size in the table's variables, in terms of the Dims."""
        return substitute(size, self.variables)

    def is_near(self, guess: Size) -> bool:
        """Whether `errors` can tell what `guess` lacks."""
        with np.errstate(invalid="ignore"):
            gaps = np.abs(self.values - evaluate_arrays(guess, self.grid))
        return bool((~np.isfinite(self.values) | ((gaps < 2**31) & (np.abs(self.values) < 2**53))).all())

    def float32(self, b: Builder) -> Tensor:
        """The formula as a float32 scalar."""
        place = b.clamp(b.size(self._place(), torch.int32), 0, self.values.size - 1)
        return b.take(b.constant(self.values.ravel(), torch.float32), place, 0)

    def _place(self) -> Size:
        """That of the current sizes among the flattened values."""
        place: Size = 0
        for name, (low, high) in self.spans.items():
            place = place * (high - low + 1) + self.variables[name] - low
        return canonical(place)

    def errors(self, guess: Size) -> np.ndarray:
        """What `guess` lacks at each point. Python raises an error where the value is not finite."""
        with np.errstate(invalid="ignore"):
            gaps = self.values - evaluate_arrays(guess, self.grid)
        return np.where(np.abs(gaps) < 2**31, gaps, 0).astype(np.int64)

    def line(self) -> Size:
        """A guess for what is no fraction, such as the square root of a square."""
        if self.values.ndim != 1 or len(self.values) < 2 or not np.isfinite(self.values[-2:]).all():
            return 0
        ((name, (_, high)),) = self.spans.items()
        before, last = map(int, self.values[-2:])
        guess = canonical(last + (last - before) * (symbol(name) - high))
        return 0 if self.errors(guess).any() else guess

    def where(self, chosen: np.ndarray) -> Condition | None:
        """A short condition that holds at just these points, if there is one."""
        points = np.argwhere(chosen) + [low for low, _ in self.spans.values()]
        sizes = list(self.variables.values())
        if len(sizes) != 1 or len(points) < 2:
            few = len(points) <= _MOST_RUNS
            return any_of(*(all_of(*map(eq, sizes, point.tolist())) for point in points)) if few else None
        (size,), values = sizes, points[:, 0]
        step = int(np.gcd.reduce(np.diff(values)))
        cuts = np.flatnonzero(np.diff(values) != step) + 1
        if len(cuts) >= _MOST_RUNS:
            return None
        runs = (all_of(le(int(run[0]), size), le(size, int(run[-1]))) for run in np.split(values, cuts))
        inside = any_of(*runs)
        return inside if step == 1 else all_of(eq(mod(size, step), int(values[0]) % step), inside)

    def condition(self, guess: Condition) -> Condition | None:
        """The formula, which is a comparison, as `guess` with its exceptions."""
        guessed = holds(guess, self.grid, evaluate_arrays)
        result = map_sizes(guess, self.restored)
        for wrong, join in ((self.values & ~guessed, True), (~self.values & guessed, False)):
            if wrong.any():
                if (exceptions := self.where(wrong)) is None:
                    return None
                result = any_of(result, exceptions) if join else all_of(result, negate(exceptions))
        return result

    def size(self, guess: Size) -> Size | None:
        """The formula as `guess` with its corrections, if those are few."""
        errors, result = self.errors(guess), self.restored(guess)
        amounts = np.unique(errors[errors != 0]).tolist()
        if len(amounts) > _MOST_RUNS:
            return None
        for amount in amounts:
            if (exceptions := self.where(errors == amount)) is None:
                return None
            result = result + amount * indicator(exceptions)
        return canonical(result)

    def looked_up(self, b: Builder, guess: Size) -> Tensor:
        """The formula as an int64 scalar, from a table of what `guess` lacks."""
        changes = np.diff(self.errors(guess).ravel(), prepend=0)
        starts = np.flatnonzero(changes)
        passed = b.constant(starts, torch.int32) <= b.size(self._place(), torch.int32)
        total = b.reduce(b.select(passed, b.constant(changes[starts], torch.int32), 0), "add", [0])
        return b.convert(total, torch.int64) + self.restored(guess)


def named(b: Builder, value: Tensor, low: int | None, high: int | None) -> Size:
    """A symbol of its own for a size that has no short spelling."""
    return b.known_size(value) or b.bind_size(value, DimRange(b.sizes.fresh_name("rounded"), low, high))


def without_cast(formula: Any) -> Any:
    return formula.args[0] if type(formula).__name__ == "ToFloat" else formula


def without_float32(formula: Any) -> Any:
    """What `formula` was meant to be, as a guess for a `Table` to correct: 0.2 for float32's 0.200000003."""
    if formula.is_Float:
        meant = Fraction(float(formula)).limit_denominator(10**4)
        is_rounded = fraction_of(float(formula)) is None and np.float32(meant) == float(formula)
        return sympy.Float(float(meant)) if is_rounded else formula
    arguments = list(map(without_float32, formula.args))
    if type(formula).__name__ == "ToFloat32":
        return arguments[0]
    return formula if arguments == list(formula.args) else formula.func(*arguments)


def scaled_parts(formula: Any) -> tuple[Any, Any, Any] | None:
    """The formulas for three integers, if `formula` is `a * (b / c)` or `a / (c / b)`."""
    divides = type(formula).__name__ in QUOTIENTS
    if not (divides or type(formula).__name__ == "Mul") or len(formula.args) != 2:
        return None
    for whole, factor in (formula.args,) if divides else (formula.args, formula.args[::-1]):
        if factor.is_number and (fraction := fraction_of(float(factor))):
            top, bottom = map(sympy.Integer, fraction.as_integer_ratio())
        elif type(factor).__name__ in QUOTIENTS:
            top, bottom = factor.args
        else:
            continue
        parts = (whole, bottom, top) if divides else (whole, top, bottom)
        if all(without_cast(x).is_integer or (x.is_number and x % 1 == 0) for x in parts):
            return parts
    return None
