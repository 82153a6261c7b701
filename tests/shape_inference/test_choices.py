import random

import pytest

from shape_inference import DimRange, SizeEnv, eq, evaluate, floordiv, le, maximum, mod, symbol
from shape_inference.choices import Fork, indicator
from shape_inference.conditions import holds
from shape_inference.regions import Region
from tests.shape_inference.formulas import all_points, random_condition, random_ranges, random_size

N = symbol("n")


@pytest.mark.parametrize("seed", range(30))
def test_a_choice_is_each_of_the_two_on_its_side(seed, either_method):
    rng = random.Random(seed)
    ranges = random_ranges(rng)
    test, passes = random_condition(rng, depth=0)
    fork = Fork(Region(SizeEnv(DimRange(name, *span, span[0]) for name, span in ranges.items())), test)
    sizes, values = zip(random_size(rng, 1), random_size(rng, 1), strict=True)
    conditions, outcomes = zip(random_condition(rng, depth=0), random_condition(rng, depth=0), strict=True)
    size, condition = fork.size(*sizes), fork.condition(*conditions)
    for point in all_points(ranges):
        side = 0 if passes(point) else 1
        assert evaluate(indicator(test), point) == passes(point)
        assert evaluate(size, point) == values[side](point)
        assert holds(condition, point) == outcomes[side](point)


@pytest.mark.parametrize("most", [100, None])
def test_common_choices_have_short_spellings(most):
    region = Region(SizeEnv([DimRange("n", 1, most, 9)]))
    assert Fork(region, le(N, 7)).size(7, N) == maximum(N, 7)
    assert Fork(region, eq(N, 1)).size(1, N) == N
    assert Fork(region, eq(mod(N, 4), 0)).size(floordiv(N, 4), floordiv(N, 4) + 1) == floordiv(N + 3, 4)
