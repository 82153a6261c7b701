"""Interval arithmetic: quick bounds that are always sound and often loose."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import sympy

from shape_inference.conditions import Comparison, Condition
from shape_inference.expressions import Algebra, FloorDiv, Max, Min, Size, fold

# Each end is an int or an infinite float.
Interval: TypeAlias = tuple[Any, Any]
Ranges: TypeAlias = Mapping[str, Interval]


def _multiply(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _quotient(top: Any, bottom: Any) -> Any:
    if top in (math.inf, -math.inf):
        return top
    return (0 if top >= 0 else -1) if bottom == math.inf else top // bottom


def _divide(a: Interval, b: Interval) -> Interval:
    if b[0] < 0:
        return -math.inf, math.inf
    corners = [_quotient(x, max(y, 1)) for x in a for y in b]
    if b[0] == 0:  # a division by zero gives zero
        corners.append(0)
    return min(corners), max(corners)


INTERVALS: Algebra = {
    sympy.Add: lambda a, b: (a[0] + b[0], a[1] + b[1]),
    sympy.Mul: _multiply,
    FloorDiv: _divide,
    Max: lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    Min: lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
}


def interval(size: Size, ranges: Ranges) -> Interval:
    return fold(size, lambda s: (s, s) if isinstance(s, int) else ranges[s.name], INTERVALS)


def is_evident(condition: Condition, ranges: Ranges) -> bool:
    """Whether interval arithmetic alone proves `condition`."""
    if not isinstance(condition, Comparison):
        combine = all if condition.word == "and" else any
        return combine(is_evident(part, ranges) for part in condition.parts)
    low, high = interval(condition.slack, ranges)
    return {"<=": low >= 0, "==": low == high == 0, "!=": low > 0 or high < 0}[condition.relation]
