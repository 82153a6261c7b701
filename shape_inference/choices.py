"""A size that is one of two, by a condition. It is spelt with max and min, which every consumer has."""

import functools
import itertools
from collections.abc import Iterable, Iterator

import sympy

from shape_inference.conditions import (
    Comparison,
    Condition,
    all_of,
    any_of,
    condition_names,
    eq,
    le,
    negate,
    sizes_in,
)
from shape_inference.expressions import (
    FloorDiv,
    Size,
    canonical,
    evaluate,
    maximum,
    minimum,
    names_in,
    substitute,
    symbol,
)
from shape_inference.regions import Region
from shape_inference.shortening import length_of

_SHORT = 24  # nodes


def indicator(condition: Condition) -> Size:
    """1 where `condition` holds, and 0 elsewhere."""
    if not isinstance(condition, Comparison):
        join = minimum if condition.word == "and" else maximum
        return functools.reduce(join, map(indicator, condition.parts))
    slack = condition.slack
    if condition.relation == "<=":
        return minimum(maximum(slack + 1, 0), 1)
    differs = minimum(maximum(slack, -slack), 1)
    return differs if condition.relation == "!=" else canonical(1 - differs)


def _agree(region: Region, a: Condition, b: Condition) -> bool:
    return a == b or (region.proves(any_of(negate(a), b)) and region.proves(any_of(a, negate(b))))


def as_bounds(region: Region, test: Condition) -> Condition:
    """A long test of one Dim, such as `ceil(log2(n)) <= 5`, as the bounds that it comes to in `region`."""
    names = condition_names(test)
    if len(names) != 1 or sum(map(length_of, sizes_in(test))) <= _SHORT:
        return test
    dim = symbol(min(names))
    low, high = region.given(test).bounds(dim)
    if low is None or high is None:
        return test
    bounds = all_of(*(each for each in (le(low, dim), le(dim, high)) if not region.proves(each)))
    return bounds if condition_names(bounds) and _agree(region, bounds, test) else test


class Fork:
    """A region, divided by a test."""

    def __init__(self, region: Region, test: Condition) -> None:
        self.region, self.test = region, test
        self.sides = region.given(test), region.given(negate(test))
        self._chosen: dict[tuple[Size, Size], Size] = {}

    @functools.cached_property
    def points(self) -> list[dict[str, int]]:
        """One on each side, with a value for every Dim. They only spare proofs, so any would be sound."""
        usual = {name: dim.usual for name, dim in self.region.sizes.dims.items()}
        return [usual | (side.point() or {}) for side in self.sides]

    def size(self, if_true: Size, if_false: Size, known: Iterable[Size] = ()) -> Size:
        """The simplest size that is each of the two on its side. One of the `known` sizes may be that."""
        if if_true == if_false:
            return if_true
        if (pair := (if_true, if_false)) not in self._chosen:
            fitting = (guess for guess in self._guesses(*pair, known) if self._fits(guess, pair))
            found = next(fitting, None)
            self._chosen[pair] = self._spelt_out(*pair) if found is None else found
        return self._chosen[pair]

    def condition(self, if_true: Condition, if_false: Condition) -> Condition:
        """The simplest condition that is each of the two on its side."""
        pair = if_true, if_false
        if if_true == if_false:
            return if_true
        for guess in (*pair, self.test, negate(self.test)):
            if all(map(_agree, self.sides, (guess, guess), pair)):
                return guess
        tests = self.test, negate(self.test)
        cases = [(test, each) for test, each in zip(tests, pair, strict=True) if each != any_of()]
        return any_of(*(test if each == all_of() else all_of(test, each) for test, each in cases))

    def _guesses(self, if_true: Size, if_false: Size, known: Iterable[Size]) -> Iterator[Size]:
        yield from sorted((if_true, if_false), key=lambda size: len(names_in(size)))
        wanted = evaluate(if_true, self.points[0])
        for size in known:
            yield canonical(size + wanted - evaluate(size, self.points[0]))
        yield maximum(if_true, if_false)
        yield minimum(if_true, if_false)
        # A test for a remainder makes a division round up, which is rounding down a little further on.
        divisions = [atom for size in sizes_in(self.test) for atom in sympy.S(size).atoms(FloorDiv)]
        steps = sorted({1, *(int(atom.args[1]) for atom in divisions if atom.args[1].is_Integer)})
        for name, step in itertools.product(sorted(names_in(*divisions)), steps):
            yield from (substitute(size, {name: symbol(name) - step}) for size in (if_true, if_false))

    def _fits(self, guess: Size, pair: tuple[Size, Size]) -> bool:
        if any(evaluate(guess - size, point) for size, point in zip(pair, self.points, strict=True)):
            return False
        return all(side.proves(eq(guess, size)) for side, size in zip(self.sides, pair, strict=True))

    def _spelt_out(self, if_true: Size, if_false: Size) -> Size:
        sizes, pair = self.region.sizes, (if_true, if_false)
        flag = sizes.simplify(indicator(self.test))
        sides = zip(self.sides, pair, strict=True)
        lows = [0 if side.proves(le(0, size)) else sizes.lower_bound(size) for side, size in sides]
        if isinstance(canonical(if_true - if_false), int) or None in lows:
            return canonical(if_false + (if_true - if_false) * flag)
        # Each size occurs once, and inside a max, so that nested choices and products of them stay short.
        low, parts = min([0, *filter(None, lows)]), []
        for size, chosen in zip(pair, (flag, 1 - flag), strict=True):
            high = sizes.upper_bound(size)
            if high is None or high == size:
                parts.append(low + (size - low) * chosen)
            else:
                parts.append(minimum(size, low + (high - low) * chosen))
        return maximum(*parts)
