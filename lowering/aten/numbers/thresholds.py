"""A test on a monotone function of one size or item, as bounds on that size or item.

Bisection finds the bounds with Python's own floats, so they are exact.
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy

from lowering.aten.numbers import precision
from lowering.aten.numbers.operations import Formula, apply_to_arrays
from lowering.ir import FLOAT32, Builder, Tensor
from lowering.ir.comparisons import DIRECTIONS
from shape_inference import Condition, SizeEnv, all_of, any_of, le, names_in, negate

_INFINITY = 0x7F800000  # floats are counted from 0 in the order of their bits
_KEEP_SIGN = ("ToFloat", "ToFloat32", "Negate", "Mul", "FloatTrueDiv", "tanh")
_TURN_AT_ZERO = ("Abs", "FloatPow")
_PARTIAL = ("sqrt", "log", "log2", "log10")
_MONOTONE = (*_KEEP_SIGN, *_TURN_AT_ZERO, *_PARTIAL, "Add", "Max", "Min", "exp", "RoundDecimal")


@dataclass(frozen=True)
class _Trend:
    """A constant, or a function that is monotone on each side of its variable's zero, or neither."""

    estimate: precision.Estimate
    variable: Any = None
    is_constant: bool = False
    crosses_zero: bool = False  # on one of those sides
    has_gap: bool = False  # whether it is NaN at one end of a side


def _trend_of_leaf(sizes: SizeEnv, value: Any) -> _Trend:
    estimate = precision.of_leaf(sizes, value)
    if isinstance(value, Tensor | sympy.Expr):
        return _Trend(estimate, value if estimate.is_exact else None)
    return _Trend(estimate, is_constant=math.isfinite(value))


def _trend_of_operation(name: str, *operands: _Trend) -> _Trend:
    estimate = precision.of_operation(name, *(x.estimate for x in operands))
    varying = [x for x in operands if not x.is_constant]
    if len(varying) != 1:
        return _Trend(estimate)
    (x,) = varying
    if name in DIRECTIONS:
        return _Trend(estimate, x.variable)
    constants = [each.estimate.low for each in operands if each.is_constant]
    is_first, may_be_negative = x is operands[0], x.estimate.low < 0
    if name == "FloatPow" and not is_first:
        turns, is_monotone = False, constants[0] > 0
    else:
        turns = name in _TURN_AT_ZERO or (name == "FloatTrueDiv" and not is_first)
        is_monotone = name in _MONOTONE and not (name in _KEEP_SIGN and 0 in constants)
    has_gap = name in _PARTIAL and may_be_negative
    if not (is_monotone and estimate.is_float) or (has_gap and x.has_gap):
        return _Trend(estimate)
    if turns and x.crosses_zero and may_be_negative:
        return _Trend(estimate)
    crosses_zero = x.crosses_zero or name not in _KEEP_SIGN
    return _Trend(estimate, x.variable, crosses_zero=crosses_zero, has_gap=has_gap or x.has_gap)


def variable_of(test: Formula, sizes: SizeEnv) -> Any:
    """The one size or item whose bounds decide a comparison, or None."""
    if not test.expression.is_Relational:
        return None
    return test.fold(functools.partial(_trend_of_leaf, sizes), _trend_of_operation).variable


def _runs(test: Formula, value_at: Callable[[int], Any], first: int, last: int) -> list[list[int]]:
    """The first and last place of each stretch in which the test holds. "!=" is taken for "=="."""

    def apply(name: str, *values: Any) -> Any:
        values = tuple(np.asarray(value).item() for value in values)  # NumPy would round long ints first
        if name == "FloatTrueDiv" and values[1]:
            return values[0] / values[1]
        if name in DIRECTIONS:
            relations = ("==" if name == "!=" else name, "<", "==", ">")
            return tuple(bool(apply_to_arrays(each, *values)) for each in relations)
        return apply_to_arrays(name, *values)

    @functools.cache
    def outcomes(place: int) -> tuple[bool, ...]:
        with np.errstate(all="ignore"):
            return test.fold(lambda x: x if isinstance(x, int | float) else value_at(place), apply)

    runs: list[list[int]] = []

    def search(start: int, end: int) -> None:
        if start > end:
            return
        if outcomes(start) != outcomes(end):
            middle = (start + end) // 2
            search(start, middle)
            search(middle + 1, end)
        elif outcomes(start)[0] and runs and runs[-1][1] == start - 1:
            runs[-1][1] = end
        elif outcomes(start)[0]:
            runs.append([start, end])

    for start, end in ((first, -1), (0, 0), (1, last)):
        search(max(start, first), min(end, last))
    return runs


def on_size(test: Formula, size: sympy.Expr, sizes: SizeEnv) -> Condition:
    most = 2**63 - 1 if sizes.depends_on_values(names_in(size)) else 2**31 - 1
    low, high = sizes.lower_bound(size), sizes.upper_bound(size)
    low, high = -most if low is None else low, most if high is None else high
    stretches = []
    for first, last in _runs(test, int, low, high):
        above = [le(first, size)] if first > low else []
        below = [le(size, last)] if last < high else []
        stretches.append(all_of(*above, *below))
    return negate(any_of(*stretches)) if isinstance(test.expression, sympy.Ne) else any_of(*stretches)


def _float_at(place: int) -> np.float64:
    return np.float64(math.copysign(np.int32(abs(place)).view(np.float32), place))


def on_item(test: Formula, item: Tensor, b: Builder) -> Tensor:
    x = b.convert(item, FLOAT32)

    def from_place(x: Tensor, place: int) -> Tensor:
        """XLA takes a subnormal bound for 0, which must stay on its side."""
        return x > _float_at(place - 1) if place > 0 else x >= _float_at(place)

    stretches = []
    for first, last in _runs(test, _float_at, -_INFINITY, _INFINITY):
        bounds = [from_place(-x, -last)] if last < _INFINITY else []
        if first > -_INFINITY or not bounds:
            bounds.append(from_place(x, first))
        stretches.append(functools.reduce(operator.and_, bounds))
    holds = functools.reduce(operator.or_, stretches) if stretches else b.constant(False)
    return ~holds if isinstance(test.expression, sympy.Ne) else holds
