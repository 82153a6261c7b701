import itertools
import random

import pytest

from shape_inference import eq, le, ne, smt, symbol
from shape_inference.expressions import FloorDiv
from tests.shape_inference.formulas import all_points, random_condition, random_ranges, random_size

A, B, C = map(symbol, "abc")


@pytest.mark.parametrize("seed", range(10))
def test_z3_agrees_with_brute_force(seed):
    rng = random.Random(seed)
    for _ in range(20):
        ranges = random_ranges(rng)
        conditions, tests = zip(*(random_condition(rng) for _ in range(3)), strict=True)
        solutions = [point for point in all_points(ranges) if all(test(point) for test in tests)]
        answer = smt.solve(conditions, ranges)
        assert answer.point in solutions if solutions else answer.is_impossible
        assert smt.quick_verdict(conditions, ranges) in (bool(solutions), None)


@pytest.mark.parametrize("seed", range(5))
def test_a_size_has_pythons_value_and_no_other(seed):
    rng = random.Random(seed)
    for _ in range(20):
        ranges = random_ranges(rng)
        size, python = random_size(rng, 3)
        point = rng.choice(all_points(ranges))
        there = [eq(symbol(name), value) for name, value in point.items()]
        assert smt.solve([*there, eq(size, python(point))], ranges).point == point
        assert smt.solve([*there, ne(size, python(point))], ranges).is_impossible


def test_division_rounds_down_whatever_the_signs():
    ranges = dict.fromkeys("abc", (-9, 9))
    for a, b in itertools.product((-7, -6, 0, 6, 7), (-3, -1, 0, 1, 3)):
        answer = smt.solve([eq(A, a), eq(B, b), eq(C, FloorDiv(A, B))], ranges)
        assert answer.point["c"] == (a // b if b else 0)


def test_a_hard_question_is_given_up():
    ranges = dict.fromkeys("abc", (1, 10**6))
    assert smt.solve([eq(A**3 + B**3, C**3)], ranges) == smt.UNKNOWN


def test_an_answer_does_not_depend_on_earlier_questions():
    question = [le(5000, A * B), eq(FloorDiv(A, 7) + C, B)], dict.fromkeys("abc", (1, 10**6))
    first, rng = smt.solve(*question), random.Random(0)
    for _ in range(10):
        smt.solve([random_condition(rng)[0]], random_ranges(rng))
        assert smt.solve(*question) == first
    assert first.point is not None
