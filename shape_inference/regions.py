"""Parts of the Dims' ranges, such as the sizes that take one path through a model.

The solver may fail to decide a question. Each method says what it gives then, and none takes that for "no".
"""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shape_inference.conditions import (
    Condition,
    Junction,
    all_of,
    any_of,
    condition_names,
    conjuncts,
    eq,
    holds,
    le,
    lt,
    negate,
)
from shape_inference.dims import LONGEST_AXIS, DimRange
from shape_inference.env import SizeEnv
from shape_inference.expressions import Size, canonical, evaluate, names_in, symbol
from shape_inference.grids import Point
from shape_inference.problems import Problem

_LARGEST_INTEGER = 2**63 - 1  # that a tensor holds
_NEAR = 1 << 14  # beyond this distance, a point that is at most twice as far as the nearest will do


@dataclass(frozen=True)
class Cases:
    """A point for each combination of outcomes that some tests have."""

    points: list[Point]
    is_complete: bool  # whether it is proved that there is no other combination


class Region:
    """The valid sizes at which all of `conditions` hold."""

    def __init__(self, sizes: SizeEnv, conditions: Iterable[Condition] = ()) -> None:
        self.sizes = sizes
        self.conditions = conjuncts(conditions)
        self._proved: dict[Condition, bool] = {}

    def given(self, *conditions: Condition) -> "Region":
        return Region(self.sizes, [*self.conditions, *conditions])

    def proves(self, condition: Condition) -> bool:
        """Whether `condition` holds throughout. False means "not proved"."""
        if condition not in self._proved:
            self._proved[condition] = self._prove(condition)
        return self._proved[condition]

    def _prove(self, condition: Condition) -> bool:
        if isinstance(condition, Junction) and condition.word == "and":
            return all(map(self.proves, condition.parts))
        if not condition_names(condition):
            return holds(condition, {})
        if condition in self.conditions or self.sizes.is_evident(condition):
            return True
        return not self.is_possible(negate(condition))

    def is_possible(self, *conditions: Condition) -> bool:
        """Whether `conditions` may hold together in the region. False is a proof that they never do."""
        problems = self._problems(conditions or self._facts(), conditions)
        return not any(problem.is_impossible() for problem in problems)

    def point(self, *conditions: Condition) -> Point | None:
        """A point of the region at which `conditions` hold too. None does not prove that there is none.

        It has a value for each Dim that they or the region constrain.
        """
        point: Point = {}
        for problem in self._problems([*conditions, *self._facts()], conditions):
            if (part := problem.solve().point) is None:
                return None
            point |= part
        return point

    def smallest_point(self, *conditions: Condition) -> Point | None:
        """Like `point`, with a value for every Dim that is as small as the others allow."""
        return self.nearest_point(dict.fromkeys(self.sizes.dims, 0), *conditions)

    def nearest_point(self, target: Mapping[str, int], *conditions: Condition) -> Point | None:
        """Like `point`, with a value for each Dim of `target` that is as near to that as the others allow."""
        point: Point = {}
        for problem in self._problems([*conditions, *self._facts(), *map(symbol, target)], conditions):
            if (part := _nearest(problem, target)) is None:
                return None
            point |= part
        return {name: point[name] for name in self.sizes.dims if name in point}

    def values(self, size: Size, most: int) -> list[int] | None:
        """Every value that `size` takes, in order. None if they are more than `most`, or are not known."""
        problem = self._problem(names_in(size))
        complete = problem.every_point([size])
        grid = complete or problem.small_points([size])
        found = np.unique(grid.values(size)).tolist() if grid else []
        while len(found) <= most:
            if complete:
                return found
            answer = problem.given(*_none_of(size, found)).solve()
            if answer.point is None:
                return found if answer.is_impossible else None
            found = sorted([*found, evaluate(size, answer.point)])
        return None

    def bounds(self, size: Size) -> tuple[int | None, int | None]:
        """Two values that `size` stays between, which it takes unless the solver gives up."""
        problem = self._problem(names_in(size))
        negated = problem.upper_bound(canonical(-size))
        return None if negated is None else -negated, problem.upper_bound(size)

    def cases(self, tests: Sequence[Condition]) -> Cases:
        """Small points that show each way in which `tests` can come out together."""
        parts = []
        for problem in self._problems(tests):
            names = problem.ranges.keys()
            parts.append(_cases(problem, tuple(test for test in tests if condition_names(test) <= names)))
        combinations = itertools.product(*(part.points for part in parts))
        points = [{name: n for part in each for name, n in part.items()} for each in combinations]
        return Cases(points, all(part.is_complete for part in parts))

    def _facts(self) -> list[Condition]:
        return [*self.sizes.constraints, *self.conditions]

    def _problem(self, names: Iterable[str], conditions: Sequence[Condition] = ()) -> Problem:
        problem = Problem.about(names, self.sizes.dims, conjuncts([*self._facts(), *conditions]))
        return Problem(tuple(map(_representable, problem.dims)), problem.conditions)

    def _problems(
        self, subjects: Sequence[Condition | Size], conditions: Sequence[Condition] = ()
    ) -> list[Problem]:
        """Independent problems, such that each of `subjects` has all its Dims in one of them."""
        groups: list[frozenset[str]] = []
        for subject in subjects:
            names = condition_names(subject) if isinstance(subject, Condition) else names_in(subject)
            if not any(names <= group for group in groups):
                names = frozenset(dim.name for dim in self._problem(names, conditions).dims)
                joined = names.union(*(group for group in groups if not group.isdisjoint(names)))
                groups = [group for group in groups if group.isdisjoint(names)] + [joined]
        return [self._problem(group, conditions) for group in groups]


def _representable(dim: DimRange) -> DimRange:
    """A range without an end still has the one that its integer type sets, so a loop that halves it ends."""
    if dim.min is not None and dim.max is not None:
        return dim
    largest = _LARGEST_INTEGER if dim.value_dependent else max(LONGEST_AXIS, dim.usual)
    low = -largest - 1 if dim.min is None else dim.min
    return DimRange(dim.name, low, largest if dim.max is None else dim.max, dim.example, dim.limit)


def _none_of(size: Size, values: Sequence[int]) -> list[Condition]:
    """Conditions that `size` is outside each run of consecutive `values`, which are in order."""
    known = set(values)
    starts = [value for value in values if value - 1 not in known]
    ends = [value for value in values if value + 1 not in known]
    return [any_of(lt(size, start), lt(end, size)) for start, end in zip(starts, ends, strict=True)]


@functools.lru_cache(256)
def _cases(problem: Problem, tests: Sequence[Condition]) -> Cases:
    if grid := problem.every_point(tests):
        return Cases(grid.cases(tests), is_complete=True)
    grid = problem.small_points(tests)
    points = grid.cases(tests) if grid else []
    while True:
        seen = (all_of(*outcomes_at(point, tests)) for point in points)
        others = problem.given(*map(negate, seen))
        if (point := _nearest(others, dict.fromkeys(problem.ranges, 0))) is None:
            return Cases(points, others.solve().is_impossible)
        points.append(point)


def outcomes_at(point: Mapping[str, int], tests: Sequence[Condition]) -> list[Condition]:
    """Each of `tests` or its negation, whichever holds at `point`."""
    return [test if holds(test, point) else negate(test) for test in tests]


def _nearest(problem: Problem, target: Mapping[str, int]) -> Point | None:
    """Bring all the Dims as near to `target` as they can be together, and then each in turn."""
    if (point := problem.solve().point) is None:
        return None
    ranges = problem.ranges.items()
    goal = {name: min(max(target[name], low), high) for name, (low, high) in ranges if name in target}
    for names in (list(goal), *([name] for name in goal)):
        reached = max((abs(point[name] - goal[name]) for name in names), default=0)
        too_near = -1
        while too_near + 1 < reached and (too_near < _NEAR or 2 * too_near < reached):
            radius = math.isqrt((too_near + 1) * (reached - 1))
            nearer = problem.given(*_within(radius, goal, names)).solve().point
            if nearer is None:
                too_near = radius
            else:
                point = nearer
                reached = max(abs(point[name] - goal[name]) for name in names)
        problem = problem.given(*_within(reached, goal, names))
    return point


def _within(radius: int, goal: Mapping[str, int], names: Sequence[str]) -> list[Condition]:
    lows = [le(goal[name] - radius, symbol(name)) for name in names]
    highs = [le(symbol(name), goal[name] + radius) for name in names]
    return [*lows, *highs]


class Specialised(SizeEnv):
    """The sizes within a region, where those that are equal there get one spelling."""

    def __init__(self, region: Region, point: dict[str, int]) -> None:
        super().__init__(region.sizes.dims.values())
        self._region, self._point = region, point
        self._spellings: dict[int, list[Size]] = {}

    def proves(self, condition: Condition) -> bool:
        return self._region.proves(condition)

    def simplify(self, size: Size) -> Size:
        if isinstance(size := canonical(size), int):
            return size
        value = evaluate(size, self._point)
        known = self._spellings.setdefault(value, [value])
        for other in known:
            if other == size or self.proves(eq(other, size)):
                return other
        known.append(size)
        return size
