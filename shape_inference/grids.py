"""Trying conditions at every point of a small range at once, which is a proof."""

import collections
import functools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import sympy

from shape_inference.conditions import Comparison, Condition, condition_names, holds, sizes_in
from shape_inference.expressions import Algebra, FloorDiv, Max, Min, Size, evaluate_arrays, fold, names_in
from shape_inference.intervals import Interval, Ranges

Point = dict[str, int]
Observed = Size | Condition

_MOST_AXES = 32  # of a NumPy array

# A bound on the absolute value of a size and of each step in computing it.
_MAGNITUDES: Algebra = {sympy.Add: operator.add, sympy.Mul: operator.mul, FloorDiv: max, Max: max, Min: max}


@dataclass(frozen=True)
class Grid:
    """A set of points: those combinations of the values in `axes` at which `inside` is true."""

    axes: dict[str, np.ndarray]  # they broadcast against each other
    inside: np.ndarray

    def values(self, size: Size) -> np.ndarray:
        """The value of `size` at each point."""
        return np.broadcast_to(evaluate_arrays(size, self.axes), self.inside.shape)[self.inside]

    def first_point(self) -> Point | None:
        if not self.inside.any():
            return None
        return self._point(int(self.inside.argmax()))

    def cases(self, tests: Sequence[Condition]) -> list[Point]:
        """The first point with each combination of outcomes of `tests`."""
        places = np.flatnonzero(self.inside)
        outcomes = (np.broadcast_to(_outcomes(test, self.axes), self.inside.shape) for test in tests)
        firsts = _first_of_each_kind((each[self.inside] for each in outcomes), len(places))
        return [self._point(place) for place in places[firsts]]

    def _point(self, place: int) -> Point:
        index = np.unravel_index(place, self.inside.shape)
        return {name: int(axis.flat[i]) for (name, axis), i in zip(self.axes.items(), index, strict=True)}


def every_point(
    ranges: Ranges, conditions: Sequence[Condition], observed: Sequence[Observed], most: int
) -> Grid | None:
    """The points at which all `conditions` hold, or None if over `most` would have to be tried.

    One value of a Dim stands for all that neither `conditions` nor `observed` can tell from it.
    """
    if len(ranges) > _MOST_AXES or any(high - low >= most for low, high in ranges.values()):
        return None
    joint = [each for each in conditions if len(condition_names(each)) != 1]
    parts = _by_dim(frozenset().union(*map(_parts_in_one_dim, (*joint, *observed))))
    own = _by_dim(each for each in conditions if len(condition_names(each)) == 1)
    dtype = _exact_dtype(ranges, [*conditions, *observed])
    axes = {}
    for name, span in ranges.items():
        axes[name] = _distinct_values(name, span, tuple(own[name]), frozenset(parts[name]), dtype)
    if not all(map(len, axes.values())):  # NumPy refuses even an empty array whose other axes are too long
        axes = {name: values[:0] for name, values in axes.items()}
    shape = [len(values) for values in axes.values()]
    if math.prod(shape) > most:
        return None
    axes = dict(zip(axes, np.meshgrid(*axes.values(), indexing="ij", sparse=True), strict=True))
    inside = np.ones(shape, bool)
    for condition in reversed(joint):  # the newest is the likeliest to fail everywhere
        if inside.any():
            inside &= _outcomes(condition, axes)
    return Grid(axes, inside)


def where_true(condition: Condition, name: str, values: np.ndarray) -> np.ndarray:
    """Those `values` of its only Dim at which `condition` holds."""
    return values[np.broadcast_to(_outcomes(condition, {name: values}), values.shape)]


def _outcomes(condition: Condition, axes: dict[str, np.ndarray]) -> np.ndarray:
    return np.asarray(holds(condition, axes, evaluate_arrays), bool)


def _names(observed: Observed) -> frozenset[str]:
    return condition_names(observed) if isinstance(observed, Condition) else names_in(observed)


def _by_dim(items: Iterable[Observed]) -> dict[str, list[Observed]]:
    """Group sizes or conditions that each use a single Dim."""
    groups = collections.defaultdict(list)
    for item in items:
        (name,) = _names(item)
        groups[name].append(item)
    return groups


def _exact_dtype(ranges: Ranges, observed: Sequence[Observed]) -> type:
    """int64, or Python's own integers where that could overflow."""
    largest = max((abs(end) for span in ranges.values() for end in span), default=0)
    if all(_magnitude(each, largest.bit_length()) < 2**63 for each in observed):
        return np.int64
    return object


@functools.lru_cache(1 << 14)
def _magnitude(observed: Observed, bits: int) -> int:
    if isinstance(observed, Condition):
        return max(_magnitude(size, bits) for size in sizes_in(observed))
    return fold(observed, lambda leaf: abs(leaf) if isinstance(leaf, int) else 1 << bits, _MAGNITUDES)


@functools.lru_cache(1 << 14)
def _parts_in_one_dim(observed: Observed) -> frozenset[Observed]:
    """The largest parts of a size or a condition that each use a single Dim."""
    if len(names := _names(observed)) < 2:
        return frozenset([observed] if names else [])
    parts: Sequence[Observed]
    if isinstance(observed, Comparison):
        parts = observed.left, observed.right
    else:
        parts = observed.parts if isinstance(observed, Condition) else observed.args  # type: ignore[union-attr]
    return frozenset().union(*map(_parts_in_one_dim, parts))


@functools.lru_cache(64)
def _valid_values(name: str, span: Interval, conditions: tuple[Condition, ...], dtype: type) -> np.ndarray:
    """Questions about one path differ in their last condition, so the work on the others is kept."""
    return _filtered(name, np.arange(span[0], span[1] + 1, dtype=dtype), conditions)


def _filtered(name: str, values: np.ndarray, conditions: Sequence[Condition]) -> np.ndarray:
    for condition in conditions:
        values = where_true(condition, name, values)
    return values


@functools.lru_cache(64)
def _distinct_values(
    name: str, span: Interval, conditions: tuple[Condition, ...], parts: frozenset[Observed], dtype: type
) -> np.ndarray:
    """The lowest valid value of a Dim for each combination of values that its `parts` take."""
    values = _filtered(name, _valid_values(name, span, conditions[:-1], dtype), conditions[-1:])
    if any(isinstance(part, sympy.Symbol) for part in parts):
        return values
    columns = (
        _outcomes(part, {name: values})
        if isinstance(part, Condition)
        else evaluate_arrays(part, {name: values})
        for part in parts
    )
    return values[_first_of_each_kind(columns, len(values))]


def _first_of_each_kind(columns: Iterable[np.ndarray], rows: int) -> np.ndarray:
    """The places of the rows of a table that differ from all before them."""
    kinds, count = np.zeros(rows, np.int64), 1
    for column in columns:
        width = 2
        if column.dtype != bool:
            distinct, column = np.unique(column, return_inverse=True)
            width = len(distinct)
        if count * width >= 2**62:
            kinds, count = np.unique(kinds, return_inverse=True)[1], rows
        kinds = kinds * width + column
        count *= width
    return np.sort(np.unique(kinds, return_index=True)[1])
