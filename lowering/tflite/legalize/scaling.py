"""A size scaled by a ratio, as a value that LiteRT knows when it allocates. It can read tables by then.

A product that is exactly a multiple of a half drifts off it if the quotient's relative error is over half the
relative gap between the floats there. One table ranks the errors, and another the gaps.
"""

import bisect
import functools
from collections.abc import Sequence
from fractions import Fraction

from lowering.ir import Op, Tensor, splat_value
from lowering.library.scaling import DIVIDED, MULTIPLIED
from lowering.tflite.legalize.legalizer import Legalizer, handles
from lowering.tflite.legalize.views import View
from shape_inference import DimRange, Size, SizeEnv, canonical, floordiv, maximum, minimum, mod

_LONGEST_TABLE = 1 << 15


def _size_of(x: Tensor) -> Size | None:
    if op := x.made_by("size"):
        return op.attributes["size"]
    return None if (number := splat_value(x)) is None else int(number)


@functools.lru_cache(16)
def _ranks(
    kind: str, ratios: Sequence[tuple[int, int]], most_halves: int, sign: int
) -> tuple[list[int], list[int]]:
    """Return the rank of the rounding error of each ratio, and the rank of the gap at each count of halves.

    A product drifts in the direction of `sign` if the first rank is above the second.
    """
    errors = []
    for top, bottom in ratios:
        factor = 1 / Fraction(bottom / top) if kind == DIVIDED else Fraction(top / bottom)
        errors.append(sign * (factor * bottom / top - 1))
    order = sorted(error for error in set(errors) if error > 0)
    gaps = [len(order)]
    for halves in range(1, most_halves + 1):
        bits = (halves - 1 if sign < 0 else halves).bit_length()
        gaps.append(bisect.bisect_right(order, Fraction(2**bits, halves << 54)))
    return [bisect.bisect_right(order, error) for error in errors], gaps


def table_length(env: SizeEnv, op: Op) -> int | None:
    """Return how many quotients there are to rank, or None if tables cannot give this product."""
    most = op.attributes.get("most")
    whole, top, bottom = map(_size_of, op.operands)
    if most is None or whole is None or top is None or bottom is None:
        return None
    if not isinstance(top, int) and not isinstance(bottom, int):  # a table has only one index
        return None
    count = env.upper_bound(bottom if isinstance(top, int) else top)
    product = env.upper_bound(whole * top)
    if count is None or product is None or max(2 * most, count) > _LONGEST_TABLE or product >= 2**30:
        return None
    return count + 1


@handles(MULTIPLIED, DIVIDED)
def scaled_size(c: Legalizer, op: Op, *operands: View) -> View | None:
    """Return `whole * top / bottom`, rounded as it would be after Python's float arithmetic."""
    e = c.e
    env = c.sizes
    sizes = [size for size in map(_size_of, op.operands) if size is not None]
    if (length := table_length(env, op)) is None or not all(map(e.sizes.is_measurable, sizes)):
        return None
    whole, top, bottom = sizes
    most = op.attributes["most"]
    varying = bottom if isinstance(top, int) else top
    product = env.upper_bound(whole * top) or 0

    def named(size: Size, high: int) -> Size:
        """Return a new symbol for `size`, which keeps the ranges that measure the next steps short."""
        return e.sizes.named(e.sizes.scalar(canonical(size)), DimRange(env.fresh_name("step"), 0, high))

    def entry(table: Sequence[int], place: Size) -> Size:
        value = e.gather(e.integers(table), e.sizes.scalar(place))
        return e.sizes.named(value, DimRange(env.fresh_name("entry"), 0, max(table)))

    values = [max(n, 1) for n in range(length)]
    ratios = tuple((max(top, 1), n) if isinstance(top, int) else (n, bottom) for n in values)
    # The exact product is `halves` / 2, or lies between that and the next half.
    halves = named(floordiv(2 * whole * top, bottom), 2 * product)
    is_between = named(minimum(named(2 * whole * top - halves * bottom, 2**30), 1), 1)
    halves = named(minimum(halves, 2 * most + 2), 2 * most + 2)

    def drifts(sign: int) -> Size:
        """Return 1 if the float product leaves an exact half in the direction of `sign`, and else 0."""
        errors, gaps = _ranks(op.kind, ratios, 2 * most + 2, sign)
        excess = named(maximum(entry(errors, varying) - entry(gaps, halves), 0), max(errors))
        return named(minimum(excess, 1 - is_between), 1)

    rounding = op.attributes["rounding"]
    quarters = 2 * halves + is_between
    if rounding != "floor":
        quarters += drifts(1)
    if rounding != "ceil":
        quarters -= drifts(-1)
    quarters = named(quarters, 4 * most + 6)
    nudge = {"floor": 0, "ceil": 3, "round": 1 + mod(floordiv(quarters, 4), 2)}[rounding]
    return View.plain(e.sizes.scalar(minimum(named(floordiv(quarters + nudge, 4), most + 3), most)))
