"""Random sizes and conditions, each with the same arithmetic as a plain Python function of a point."""

import itertools
import operator

from shape_inference import all_of, any_of, canonical, eq, floordiv, le, maximum, minimum, ne, symbol
from shape_inference.expressions import FloorDiv

NAMES = "a", "b", "c"


def _quotient(a, b):
    """Unlike `floordiv`, this cancels no symbol that may be 0."""
    return floordiv(a, b) if isinstance(b, int) and b else FloorDiv(a, b)


_OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (maximum, max),
    (minimum, min),
    (_quotient, lambda a, b: a // b if b else 0),
    (lambda a, b: a - b * _quotient(a, b), lambda a, b: a % b if b else a),
]


def random_size(rng, depth):
    if depth == 0:
        name, number = rng.choice(NAMES), rng.choice([-4, -3, -1, 2, 3, 5])
        return (
            (symbol(name), operator.itemgetter(name)) if rng.random() < 0.65 else (number, lambda _: number)
        )
    (a, f), (b, g) = random_size(rng, depth - 1), random_size(rng, rng.randrange(depth))
    ours, python = rng.choice(_OPERATIONS)
    return canonical(ours(a, b)), lambda point: python(f(point), g(point))


def random_condition(rng, depth=1):
    if depth and rng.random() < 0.4:
        (a, f), (b, g) = random_condition(rng, depth - 1), random_condition(rng, depth - 1)
        ours, python = rng.choice([(all_of, operator.and_), (any_of, operator.or_)])
    else:
        (a, f), (b, g) = random_size(rng, 2), random_size(rng, 1)
        ours, python = rng.choice([(eq, operator.eq), (ne, operator.ne), (le, operator.le)])
    return ours(a, b), lambda point: python(f(point), g(point))


def random_ranges(rng):
    lows = [rng.choice([-5, -2, 0, 1]) for _ in NAMES]
    return {name: (low, low + rng.randint(1, 7)) for name, low in zip(NAMES, lows, strict=True)}


def all_points(ranges):
    axes = (range(low, high + 1) for low, high in ranges.values())
    return [dict(zip(ranges, values, strict=True)) for values in itertools.product(*axes)]
