"""How far float32 can stray from Python's result for a formula, from the formula's structure alone."""

import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lowering.aten.numbers import hypot
from lowering.aten.numbers.operations import (
    DIVISIONS,
    FUNCTIONS,
    ROUNDINGS,
    TAKE_FLOATS,
    Formula,
    apply_to_arrays,
)
from lowering.ir import BOOL, FLOAT32, Tensor, dtypes, splat_value
from lowering.ir.comparisons import DIRECTIONS
from shape_inference import Size, SizeEnv

_MOST_ERROR = 32  # roundings, or about 2e-6
_LEAST, _LARGEST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
_NEVER_NEGATIVE = ("abs", "exponential", "logistic", "rsqrt", "sqrt")
_KEEP_SIGN = ("add", "broadcast_in_dim", "divide", "hlo_export.mean", "multiply", "reduce", "reshape")


@dataclass(frozen=True)
class Estimate:
    """What is known of a formula's value wherever its items are finite."""

    low: float = -math.inf
    high: float = math.inf
    least: float = 0  # of its absolute values other than 0
    error: float = math.inf  # of float32's result, relative to the value, counted in roundings
    is_float: bool = True
    extreme: tuple[str, Tensor] | None = None  # says that it is the "maximum" of a tensor, or the like

    @property
    def largest(self) -> float:
        return max(-self.low, self.high)

    @property
    def gap(self) -> float:
        """How far it stays from 0."""
        return max(self.low, -self.high, 0)

    @property
    def is_in_range(self) -> bool:
        """Whether float32 holds it with neither overflow nor underflow."""
        return max(self.least, self.gap) >= _LEAST and self.largest <= _LARGEST

    @property
    def is_exact(self) -> bool:
        return self.error == 0

    @property
    def is_accurate(self) -> bool:
        return self.error <= _MOST_ERROR


def estimate(formula: Formula, sizes: SizeEnv) -> Estimate:
    return formula.fold(functools.partial(of_leaf, sizes), of_operation)


# Leaves


def of_leaf(sizes: SizeEnv, value: Any) -> Estimate:
    if isinstance(value, Tensor):
        return _of_item(value)
    if not isinstance(value, float):
        return _of_integer(sizes, value)
    if not math.isfinite(value):
        return Estimate(error=0)
    is_held = float(dtypes.to_array(value, FLOAT32)) == value and not 0 < abs(value) < _LEAST
    return Estimate(value, value, abs(value) or 1, error=0 if is_held else 1)


def _of_integer(sizes: SizeEnv, size: Size) -> Estimate:
    low, high = (size, size) if isinstance(size, int) else (sizes.lower_bound(size), sizes.upper_bound(size))
    low, high = -(2**63) if low is None else low, 2**63 if high is None else high
    return Estimate(float(low), float(high), least=1, error=0, is_float=False)


def _of_item(x: Tensor) -> Estimate:
    if not x.is_float:
        low, high = (0, 1) if x.element == BOOL else (-(2.0**63), 2.0**63)
        return Estimate(low, high, least=1, error=0, is_float=False)
    if x.rank or x.element.itemsize == 8:
        return Estimate(error=1)
    while reshape := x.made_by("reshape"):
        x = reshape.operands[0]
    reduction = x.made_by("reduce")
    extreme = (reduction.attributes["combiner"], reduction.operands[0]) if reduction else None
    return Estimate(0 if _is_never_negative(x) else -_LARGEST, _LARGEST, _LEAST, error=0, extreme=extreme)


def _is_never_negative(x: Tensor, depth: int = 8) -> bool:
    """Such as a norm or a variance, to which a model adds an epsilon."""
    if (number := splat_value(x)) is not None:
        return bool(number >= 0)
    if x.op is None or not x.is_float or depth == 0:
        return False
    kind, operands = x.op.kind, x.op.operands
    if kind in _NEVER_NEGATIVE or (kind == "multiply" and operands[0] is operands[1]):
        return True
    if kind == "maximum":
        return any(_is_never_negative(each, depth - 1) for each in operands)
    return kind in _KEEP_SIGN and all(_is_never_negative(each, depth - 1) for each in operands)


# Operations


def of_operation(name: str, *operands: Estimate) -> Estimate:
    if name in TAKE_FLOATS or any(x.is_float for x in operands):
        with np.errstate(all="ignore"):
            return _on_floats(name, *map(_as_float, operands))
    error = 0 if all(x.is_exact for x in operands) else math.inf
    if name in ("And", "Or"):
        pick = min if name == "And" else max
        return Estimate(pick(x.low for x in operands), pick(x.high for x in operands), 1, error, False)
    return Estimate(-(2.0**63), 2.0**63, least=1, error=error, is_float=False)


def _as_float(x: Estimate) -> Estimate:
    if x.is_float:
        return x
    return replace(x, error=x.error + (x.largest > 2**24), is_float=True)


def _on_floats(name: str, x: Estimate, *others: Estimate) -> Estimate:
    if name == "ToFloat" or (name == "ToFloat32" and x.is_exact):
        return x
    if name == "ToFloat32":
        return Estimate(*_span(name, x), x.least, x.error + 1)
    if name == "Negate":
        extreme = x.extreme and (f"negated {x.extreme[0]}", x.extreme[1])
        return replace(x, low=-x.high, high=-x.low, extreme=extreme)
    if name == "Abs":
        return Estimate(x.gap, x.largest, x.least, x.error)
    if name in ("Max", "Min"):
        (y,) = others
        return Estimate(*_span(name, x, y), min(x.least, y.least), max(x.error, y.error))
    if name == "hypot":
        return hypot.roughly(of_operation, x, *others)
    if name == "Add":
        return _sum(x, *others)
    if name in DIRECTIONS:
        return _comparison(name, x, *others)
    if name in ROUNDINGS:
        return Estimate(x.low - 1, x.high + 1, 1, error=0 if x.is_exact else math.inf, is_float=False)
    if name in ("Mul", "FloatTrueDiv"):
        result = _product(name, x, *others)
    elif name == "FloatPow":
        result = _power(x, *others)
    elif name in FUNCTIONS:
        result = _function(name, x)
    elif name in DIVISIONS and x.is_exact and others[0].is_exact:
        result = Estimate(error=3)  # the remainder is exact
    else:
        return Estimate()
    return result if all(each.is_in_range for each in (x, *others)) else replace(result, error=math.inf)


def _span(name: str, *operands: Estimate) -> tuple[float, float]:
    """The range of an operation that is monotone in each operand."""
    corners = itertools.product(*((x.low, x.high) for x in operands))
    values = apply_to_arrays(name, *np.transpose(list(corners)).astype(float))
    return (-math.inf, math.inf) if np.isnan(values).any() else (float(values.min()), float(values.max()))


def _sizes_of(x: Estimate) -> Estimate:
    """The range of its absolute values other than 0."""
    return Estimate(max(x.least, x.gap), x.largest)


def _sum(x: Estimate, y: Estimate) -> Estimate:
    low, high = _span("Add", x, y)
    if x.extreme and {x.extreme, y.extreme} == {("maximum", x.extreme[1]), ("negated minimum", x.extreme[1])}:
        low = 0
    total, error = Estimate(low, high, min(x.least, y.least)), max(x.error, y.error)
    if min(x.low, y.low) >= 0 or max(x.high, y.high) <= 0:
        return replace(total, error=error + 1)
    if not (x.is_in_range and y.is_in_range) or (error and not total.gap):
        return total
    cancellation = 1 + 2 * min(x.largest, y.largest) / total.gap if error else 1
    return replace(total, error=error * cancellation + 1)


def _product(name: str, x: Estimate, y: Estimate) -> Estimate:
    least, largest = _span(name, _sizes_of(x), _sizes_of(y))
    if name == "Mul" or y.gap:
        low, high = _span(name, x, y)
    else:
        low, high = 0 if min(x.low, y.low) >= 0 else -largest, largest
    return Estimate(0 if x is y else low, high, max(least, 0), x.error + y.error + 1)


def _power(x: Estimate, y: Estimate) -> Estimate:
    least, largest = _span("FloatPow", _sizes_of(x), y)
    may_be_odd = y.low != y.high or y.low % 2 == 1
    low = -largest if x.low < 0 and may_be_odd else least * (x.gap > 0)
    logarithm = float(np.abs(np.log([least, largest])).max())
    error = 2 + (y.largest * x.error if x.error else 0) + (logarithm * y.error if y.error else 0)
    return Estimate(low, largest if x.gap else max(largest, 1), least, error)


def _function(name: str, x: Estimate) -> Estimate:
    if name == "sqrt":
        low, high = _span(name, Estimate(max(x.low, 0), max(x.high, 0)))
        return Estimate(low, high, math.sqrt(x.least), x.error / 2 + 1)
    if name == "tanh":
        result, gain = Estimate(*_span(name, x), min(x.least, 0.5)), 1.0
    elif name == "exp":
        result, gain = Estimate(*_span(name, x)), x.largest
    elif name in ("sin", "cos"):
        if x.largest > 1:  # LiteRT's error grows with the angle
            return Estimate(-1, 1)
        result, gain = Estimate(-1, 1, x.least / 2), 2
    else:
        result = Estimate(*_span(name, Estimate(max(x.low, x.least), x.high)), 2**-56)
        gain = 1.5 / result.gap if result.gap else math.inf
    return replace(result, error=3 + (gain * x.error if x.error else 0))


def _comparison(relation: str, x: Estimate, y: Estimate) -> Estimate:
    """A small relative error cannot change a sign, so a test against 0 needs no more."""
    keep_signs = all(side.is_accurate and side.is_in_range for side in (x, y))
    is_exact = (x.is_exact and y.is_exact) or (keep_signs and 0 in (x.largest, y.largest))
    low, high = _span(relation, x, y)
    if relation in ("==", "!=") and x.low <= y.high and y.low <= x.high:
        low, high = 0, 1
    return Estimate(low, high, least=1, error=0 if is_exact else math.inf, is_float=False)
