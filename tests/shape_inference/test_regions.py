import random

import pytest

from shape_inference import (
    DimRange,
    ShapeError,
    SizeEnv,
    any_of,
    eq,
    floordiv,
    le,
    lt,
    minimum,
    mod,
    ne,
    symbol,
)
from shape_inference.regions import Region
from shape_inference.solving import ShapeSolver
from tests.shape_inference.formulas import all_points, random_condition, random_ranges, random_size

A, B, C = map(symbol, "abc")
RARE = eq(A * B, 3001 * 2003)


def wide(most=None):
    return Region(SizeEnv(DimRange(name, 1, most, 4) for name in "abc"))


def random_region(rng):
    """A region that is not empty, and all its points."""
    while True:
        ranges = random_ranges(rng)
        condition, test = random_condition(rng)
        if points := list(filter(test, all_points(ranges))):
            dims = [DimRange(name, *span, points[0][name]) for name, span in ranges.items()]
            return Region(SizeEnv(dims), [condition]), points


@pytest.mark.parametrize("seed", range(25))
def test_answers_about_conditions_are_those_of_brute_force(seed, either_method):
    rng = random.Random(seed)
    region, points = random_region(rng)
    conditions, tests = zip(*(random_condition(rng) for _ in range(3)), strict=True)
    for condition, test in zip(conditions, tests, strict=True):
        solutions = list(filter(test, points))
        assert region.proves(condition) == (solutions == points)
        assert region.is_possible(condition) == bool(solutions)
        if not solutions:
            assert region.point(condition) is None and region.smallest_point(condition) is None
            continue
        assert points[0] | region.point(condition) in solutions
        smallest = region.smallest_point(condition)
        assert smallest in solutions
        for name in smallest:  # no Dim can come nearer to 0 by itself
            neighbours = [point for point in solutions if point == smallest | {name: point[name]}]
            assert abs(smallest[name]) == min(abs(point[name]) for point in neighbours)
    cases = region.cases(conditions)
    shown = [tuple(test(points[0] | point) for test in tests) for point in cases.points]
    assert cases.is_complete
    assert sorted(shown) == sorted({tuple(test(point) for test in tests) for point in points})


@pytest.mark.parametrize("seed", range(25))
def test_answers_about_sizes_are_those_of_brute_force(seed, either_method):
    rng = random.Random(seed)
    region, points = random_region(rng)
    size, python = random_size(rng, 2)
    values = sorted(set(map(python, points)))
    assert region.values(size, len(values)) == values
    assert region.values(size, len(values) - 1) is None
    assert region.bounds(size) == (values[0], values[-1])


def test_a_single_point_among_millions_is_found():
    assert wide(4096).smallest_point(RARE) in ({"a": 3001, "b": 2003, "c": 1}, {"a": 2003, "b": 3001, "c": 1})
    assert not wide(2048).is_possible(eq(A * B, 2053 * 2003))


def test_ranges_without_an_end():
    assert wide().proves(le(floordiv(A + B, 2) * 2, A + B))
    assert wide().values(minimum(floordiv(A, 10**6), 3), 9) == [0, 1, 2, 3]
    assert wide().values(A, 256) is None
    assert wide().smallest_point(lt(10**6, A), eq(mod(A, 7), 0)) == {"a": 1000006, "b": 1, "c": 1}
    assert len(wide().cases([le(A, 1), eq(A, 10**7), eq(B, C)]).points) == 6
    assert wide().sizes.upper_bound(mod(A, 10**6)) == 10**6 - 1
    assert wide().sizes.upper_bound(floordiv(A, 10**6)) is None


def test_no_axis_is_longer_than_is_assumed():
    assert wide().proves(lt(A, 2**31)) and not wide().proves(lt(A, 2**31 - 1))
    with pytest.raises(ShapeError, match="no axis can be longer"):
        ShapeSolver(wide().sizes, ["x"], [(A,)]).solve([(2**31,)])


def test_products_beyond_64_bits_do_not_wrap_around():
    region = Region(SizeEnv([DimRange("a", 2**32 - 2, 2**32 + 2, 2**32 + 1)]))
    assert not region.is_possible(eq(mod(A * A, 2**32 + 7), 0))
    assert region.values(A * A, 5) == [n * n for n in range(2**32 - 2, 2**32 + 3)]


def test_one_impossible_dim_among_many():
    names = [f"d{i}" for i in range(8)]
    region = Region(SizeEnv(DimRange(name, 0, 4000, 4) for name in names))
    first = symbol(names[0])
    assert not region.is_possible(le(9, sum(map(symbol, names))), eq(first * first, 2))


def test_a_count_keeps_to_its_limit():
    region = Region(SizeEnv([DimRange("a", 1, None, 4), DimRange("b", 0, None, limit=2 * A)]))
    assert region.proves(le(floordiv(B, 2), A))
    assert region.smallest_point(le(9, B)) == {"a": 5, "b": 9}


def test_unknown_is_never_taken_for_no(solver_gives_up):
    region = wide(4096)
    assert region.is_possible(RARE)
    assert not region.proves(ne(A * B, 3001 * 2003))
    assert region.point(RARE) is None and region.smallest_point(RARE) is None
    assert region.given(any_of(RARE, eq(A + B, 2))).values(A, 9) is None
    assert not region.cases([RARE]).is_complete
    assert region.given(any_of(RARE, eq(A + B, 2))).bounds(A)[1] >= 3001


@pytest.mark.parametrize(
    "rest", [lambda n: mod(n, 7), lambda n: mod(7 - mod(n, 7), 7)], ids=["over", "short"]
)
@pytest.mark.parametrize("most", [5000, None])
def test_divisions_of_a_product_of_multiples_cancel(rest, most):
    region = wide(most).given(eq(rest(A), 0), eq(rest(B), 0))
    windows = floordiv(A + 6, 7) * floordiv(B + 6, 7)
    assert region.proves(eq(windows * C, floordiv(A * B * C, 49)))
    assert region.proves(eq(floordiv(windows * C, floordiv(A * B, 49)), C))
    assert not region.proves(eq(mod(A * B, 98), 0))
    assert not wide(most).given(eq(rest(A), 0)).proves(eq(49 * windows, A * B))
