"""Deciding whether conditions on some Dims can hold together.

The cheap methods go first: a few likely points, intervals, trying every point of a small range, and algebra.
Z3 takes the rest. The answer is a point, a proof that there is none, or "unknown".
"""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy

from shape_inference import smt
from shape_inference.conditions import (
    Comparison,
    Condition,
    condition_names,
    conjuncts,
    holds,
    le,
    lt,
    map_sizes,
    ne,
    negate,
    sizes_in,
)
from shape_inference.dims import DimRange
from shape_inference.expressions import (
    FloorDiv,
    Size,
    canonical,
    ceildiv,
    evaluate,
    mod,
    names_in,
    substitute,
    symbol,
)
from shape_inference.grids import Grid, Observed, Point, every_point
from shape_inference.intervals import Interval, interval, is_evident
from shape_inference.proofs import prove
from shape_inference.smt import IMPOSSIBLE, UNKNOWN, Answer

_FEW_POINTS = 1 << 12  # which take no longer to try than one does
_MANY_POINTS = 1 << 19  # which take about as long as a call of Z3
_MOST_POINTS = 1 << 22  # which are tried once Z3 has given up
_FEW_DIMS = 2  # for more, Z3 is mostly quicker than trying points
_FEW_STEPS = 8  # of an algebraic proof, before Z3 is asked
_MOST_STEPS = 150  # and once it has given up
_HUGE = 1 << 40  # a size that gets this large is taken to have no bound, unless intervals give one
_FAR = 1 << 64  # stands for the missing end of a range


@dataclass(frozen=True)
class Problem:
    """Conditions on some Dims. Its answers depend on nothing else, so they are kept for the process."""

    dims: tuple[DimRange, ...]
    conditions: tuple[Condition, ...]

    @classmethod
    def about(
        cls, names: Iterable[str], dims: Mapping[str, DimRange], facts: Sequence[Condition]
    ) -> "Problem":
        """The Dims of these names, with the limits and `facts` that bear on them, directly or not."""
        found: set[str] = set()
        pending = set(names)
        while pending:
            found |= pending
            limits = (dims[name].limit or 0 for name in pending)
            linked = (each for each in map(condition_names, facts) if not each.isdisjoint(pending))
            pending = set(names_in(*limits).union(*linked)) - found
        own = tuple(dim for name, dim in dims.items() if name in found)
        conditions = [_within_limit(dim) for dim in own if dim.limit is not None]
        conditions += [fact for fact in facts if condition_names(fact) <= found]
        return cls(own, tuple(conjuncts(conditions)))

    def given(self, *conditions: Condition) -> "Problem":
        return Problem(self.dims, tuple(conjuncts([*self.conditions, *conditions])))

    @functools.cached_property
    def ranges(self) -> dict[str, Interval]:
        """Those of the Dims, narrowed by the conditions that are plain bounds."""
        ranges = {dim.name: dim.span for dim in self.dims}
        for bound in map(_as_bound, self.conditions):
            if bound is not None:
                name, (low, high) = bound
                ranges[name] = max(low, ranges[name][0]), min(high, ranges[name][1])
        return ranges

    def every_point(self, observed: Sequence[Observed] = (), most: int = _MANY_POINTS) -> Grid | None:
        """Solutions that show every value of `observed`, or None if the ranges are too wide to try."""
        return every_point(self.ranges, self.conditions, observed, most)

    def small_points(self, observed: Sequence[Observed] = ()) -> Grid | None:
        """The solutions in the corner of the ranges that is nearest to 0. There may be others."""
        width = int(_FEW_POINTS ** (1 / max(len(self.dims), 1)))
        if width < 2:
            return None
        ranges = {}
        for name, (low, high) in self.ranges.items():
            start = max(low, min(high - width + 1, -(width // 4)))
            ranges[name] = start, min(start + width - 1, high)
        return every_point(ranges, self.conditions, observed, _FEW_POINTS)

    def solve(self) -> Answer:
        return _solve(self)

    def is_impossible(self) -> bool:
        """Whether it is proved that there is no solution. That is often quicker than `solve`."""
        return _is_impossible(self)

    def upper_bound(self, size: Size) -> int | None:
        """A value that `size` never exceeds, which is its largest unless the solver gives up."""
        return _upper_bound(self, size)


@functools.lru_cache(1 << 12)
def _within_limit(dim: DimRange) -> Condition:
    return le(symbol(dim.name), dim.limit)


@functools.lru_cache(1 << 14)
def _as_bound(condition: Condition) -> tuple[str, Interval] | None:
    """The Dim and the range that `condition` keeps it to, if it is as plain as `3 <= (n + 1) // 2`."""
    if not isinstance(condition, Comparison) or condition.relation == "!=":
        return None
    return _inverted(condition.slack, 0, 0 if condition.relation == "==" else math.inf)


def _inverted(size: Size, low: Any, high: Any) -> tuple[str, Interval] | None:
    """The only Dim of `size`, and the range in which it puts `size` between `low` and `high`."""
    if isinstance(size, int):
        return None
    offset, varying = size.as_coeff_Add()
    scale, term = varying.as_coeff_Mul()
    low, high = low - int(offset), high - int(offset)
    if scale < 0:
        low, high = -high, -low
    if low != -math.inf:
        low = ceildiv(low, abs(int(scale)))
    if high != math.inf:
        high //= abs(int(scale))
    if term.is_Symbol:
        return term.name, (low, high)
    if isinstance(term, FloorDiv) and term.args[1].is_Integer and term.args[1] > 0:
        divisor = int(term.args[1])
        return _inverted(canonical(term.args[0]), low * divisor, high * divisor + divisor - 1)
    return None


def _likely_points(problem: Problem) -> Iterator[Point]:
    """Those of the example and the two far corners that are solutions."""
    for target in (None, -_FAR, _FAR):
        point: Point = {}
        for dim in problem.dims:
            wanted = dim.usual if target is None else target
            if dim.limit is not None and names_in(dim.limit) <= point.keys():
                wanted = min(wanted, evaluate(dim.limit, point))
            low, high = problem.ranges[dim.name]
            point[dim.name] = min(max(wanted, low), high)
        if all(holds(condition, point) for condition in reversed(problem.conditions)):
            yield point


@functools.lru_cache(1 << 14)
def _at_a_glance(problem: Problem) -> Answer | None:
    if any(low > high for low, high in problem.ranges.values()):
        return IMPOSSIBLE
    if (point := next(_likely_points(problem), None)) is not None:
        return Answer(point)
    if _is_plainly_impossible(problem):
        return IMPOSSIBLE
    if (answer := _by_trying(problem, _FEW_POINTS)) is not None:
        return answer
    if (quotients := _in_quotients(problem)) is not None and _at_a_glance(quotients) == IMPOSSIBLE:
        return IMPOSSIBLE
    return None


def _in_quotients(problem: Problem) -> Problem | None:
    """The problem with `k * n` for a Dim that must be a multiple of `k`, so that its divisions cancel."""
    for dim in problem.dims if len(problem.dims) > 1 else ():
        own = (each for each in problem.conditions if condition_names(each) == {dim.name})
        if (step := max((_common_divisor(dim, each) for each in own), default=1)) > 1:
            low, high = dim.min and ceildiv(dim.min, step), dim.max and dim.max // step
            quotient = DimRange(dim.name, low, high)
            multiple = functools.partial(substitute, values={dim.name: step * symbol(dim.name)})
            dims = tuple(quotient if each is dim else each for each in problem.dims)
            return Problem(dims, tuple(map_sizes(each, multiple) for each in problem.conditions))
    return None


@functools.lru_cache(1 << 12)
def _common_divisor(dim: DimRange, condition: Condition) -> int:
    """One of the divisors in `condition` that divides each value at which it holds, or else 1."""
    divisions = (atom for size in sizes_in(condition) for atom in sympy.S(size).atoms(FloorDiv))
    alone = (DimRange(dim.name, dim.min, dim.max),)
    for step in sorted({int(atom.args[1]) for atom in divisions if atom.args[1].is_Integer}, reverse=True):
        if Problem(alone, (condition, ne(mod(symbol(dim.name), step), 0))).is_impossible():
            return step
    return 1


@functools.lru_cache(1 << 14)
def _is_impossible(problem: Problem) -> bool:
    is_possible = None
    if _at_a_glance(problem) is None and len(problem.dims) > _FEW_DIMS:
        is_possible = smt.quick_verdict(problem.conditions, problem.ranges)
    return _solve(problem).is_impossible if is_possible is None else not is_possible


@functools.lru_cache(1 << 14)
def _solve(problem: Problem) -> Answer:
    if (answer := _at_a_glance(problem)) is not None:
        return answer
    if (grid := problem.small_points()) and (point := grid.first_point()) is not None:
        return Answer(point)
    if (answer := _by_trying(problem, _MANY_POINTS)) is not None:
        return answer
    claim = negate(problem.conditions[-1])
    if prove(claim, problem.ranges, _FEW_STEPS):
        return IMPOSSIBLE
    if (answer := smt.solve(problem.conditions, problem.ranges)) != UNKNOWN:
        return answer
    # Products of Dims can defeat Z3, and still yield to a longer run of the other methods.
    if (answer := _by_trying(problem, _MOST_POINTS)) is not None:
        return answer
    return IMPOSSIBLE if prove(claim, problem.ranges, _MOST_STEPS) else UNKNOWN


def _by_trying(problem: Problem, most: int) -> Answer | None:
    if (grid := problem.every_point(most=most)) is None:
        return None
    point = grid.first_point()
    return IMPOSSIBLE if point is None else Answer(point)


def _is_plainly_impossible(problem: Problem) -> bool:
    """Whether intervals refute the last condition, by itself or with one of the others."""
    *facts, last = problem.conditions
    claim = negate(last)
    if is_evident(claim, problem.ranges) or claim in facts:
        return True
    if not isinstance(claim, Comparison):
        return False
    for fact in facts:
        if not isinstance(fact, Comparison) or condition_names(fact) != condition_names(claim):
            continue
        if claim.relation == fact.relation and claim.slack == fact.slack:
            return True
        is_bound = claim.relation == "<=" and fact.relation != "!=" and len(problem.dims) > 1
        if is_bound and interval(canonical(claim.slack - fact.slack), problem.ranges)[0] >= 0:
            return True
    return False


@functools.lru_cache(1 << 12)
def _upper_bound(problem: Problem, size: Size) -> int | None:
    if any(low > high for low, high in problem.ranges.values()):
        return None
    bound = interval(size, problem.ranges)[1]
    reached = [evaluate(size, point) for point in _likely_points(problem)]
    if bound not in reached:
        if complete := problem.every_point([size]):
            bound = complete.values(size).max() if complete.inside.any() else bound
        else:
            if (grid := problem.small_points([size])) and grid.inside.any():
                reached.append(int(grid.values(size).max()))
            bound = _by_bisection(problem, size, max(reached, default=None), bound)
    return None if bound == math.inf else int(bound)


def _by_bisection(problem: Problem, size: Size, reached: int | None, bound: int | float) -> int | float:
    """Close the gap between a value that `size` takes and one that it never exceeds."""
    if reached is None:
        if (point := problem.solve().point) is None:
            return bound
        reached = evaluate(size, point)
    asked = 0
    while reached < bound and (reached < _HUGE or bound != math.inf):
        if asked == 0:
            guess = reached  # which is mostly the largest value already
        elif asked == 1:
            guess = _HUGE if bound == math.inf else int(bound) - 1
        else:
            guess = min(reached + 4 ** (asked - 2) - 1, (reached + int(bound)) // 2)
        asked += 1
        beyond = problem.given(lt(guess, size))
        if beyond.is_impossible():
            bound = guess
        elif (point := beyond.solve().point) is not None:
            reached = evaluate(size, point)
        else:
            break
    return bound
