"""Elementwise arithmetic, comparisons and type promotion."""

import torch

from tests.harness import Case, f32, i64
from tests.harness.tables import COLUMNS, ROWS, table, with_corners

INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DIVIDENDS, DIVISORS = i64(ROWS, 1, low=-20, high=20), i64(COLUMNS, low=-4, high=4)


def divisions(x, y):
    return x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), x / y, x // -3, 7 % y


def pairs(function):
    """`function` of every pair of special values."""
    return with_corners(lambda x: function(x[:, None], x))


def wrapping(dtype):
    limits = torch.iinfo(dtype)

    def fn(x):
        return x + x, x * x, -x, x.abs(), x - 1, x**3, ~x, x.sum(), x.float()

    return Case(fn, torch.tensor([limits.min, limits.min + 1, 3, limits.max - 1, limits.max], dtype=dtype))


def mixed_types(x, n):
    small, flag = n.to(torch.int8), n > 2
    scalar = x.sum()
    return small + 1, small * 1.5, small + n, small + n.sum(), small * scalar, flag + flag, flag * 3, n / 2


def half_precision(dtype):
    def fn(x):
        x = x.to(dtype)
        return x * 3.1, x.exp(), x.softmax(-1), x.sum(-1), x / 7, x > 0.1, x.cumsum(0)

    return Case(fn, f32(ROWS, 5))


CASES = {
    "integer-division-of-negatives": Case(lambda x, y: divisions(x, y * 2 + 1), DIVIDENDS, DIVISORS),
    "float-division-of-negatives": Case(lambda x, y: divisions(x / 4, y + 0.5), DIVIDENDS, DIVISORS),
    "floor-division-near-a-whole-quotient": Case(lambda x: x.float() // 0.1, DIVIDENDS),
    "division-of-large-integers": Case(lambda x: ((x * 2**40 + 1) // 7, (x * 2**40 + 1) % -7), DIVIDENDS),
    "extremes-of-nan": pairs(lambda x, y: (x.maximum(y), x.minimum(y), x.fmax(y), x.fmin(y))),
    "clamp-keeps-nan": with_corners(lambda x: (x.clamp(-1, 1), x.clamp(2, 1), x.clamp(min=0), x.relu())),
    "comparisons-of-nan": pairs(lambda x, y: (x == y, x != y, x < y, x >= y, x.isclose(y), x.logical_and(y))),
    "classification": with_corners(
        lambda x: (x.isnan(), x.isinf(), x.isfinite(), x.isposinf(), x.sign(), x.nan_to_num(2.0))
    ),
    "rounding": with_corners(lambda x: (x.round(), x.floor(), x.ceil(), x.trunc(), x.round(decimals=1))),
    "float-bits": pairs(lambda x, y: (x.signbit(), x.copysign(y), *x.frexp())),
    "next-float": Case(lambda x, y: (x.nextafter(y) - x) * 2**24, f32(ROWS), f32(ROWS)),
    "float-powers": Case(lambda x: (x**2, x**-1, x**0.5, x**5, 2**x, x.abs() ** x, x**0), f32(ROWS)),
    "integer-powers": Case(lambda x, y: x**y, DIVIDENDS, DIVISORS),
    "greatest-common-divisor": Case(lambda x, y: (x.gcd(y), x.lcm(y)), DIVIDENDS, DIVISORS),
    "bit-operations": Case(
        lambda x, y: (x & y, x | y, x ^ y, x << y.abs(), x >> y.abs(), x.int() >> 2), DIVIDENDS, DIVISORS
    ),
    **{f"overflow-{str(dtype)[6:]}": wrapping(dtype) for dtype in INTEGERS},
    "promotion": Case(mixed_types, f32(ROWS), i64(ROWS, high=6)),
    "sizes-as-numbers": Case(
        lambda x: (x * x.shape[0], x / x.shape[0] ** 0.5, x > 1 / x.shape[0]), f32(ROWS)
    ),
    "float16": half_precision(torch.float16),
    "bfloat16": half_precision(torch.bfloat16),
    "float64": Case(lambda x: (x.double() * 1e-9 + 1 - 1) * 1e9, f32(ROWS)),
    "fused": Case(
        lambda x, y: (x.add(y, alpha=-2), x.addcmul(y, y, value=3), x.lerp(y, 0.8), 1 - x, x.hypot(y)),
        f32(ROWS, 1),
        f32(COLUMNS),
    ),
    "selection": Case(
        lambda x, n: (torch.where(n > 0, x, 2), torch.where(x > 0, 1, 0.5), x.masked_fill(n > 0, 9)),
        f32(ROWS),
        i64(ROWS, high=2),
    ),
    "membership": Case(lambda x, y: (torch.isin(x, y), torch.isin(x, 3, invert=True)), DIVIDENDS, DIVISORS),
}

test_matches_eager = table(CASES)
