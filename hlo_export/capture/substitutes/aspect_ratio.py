"""The size to which DETR and its kin resize an image, without a branch and without float64.

transformers' function has a dozen paths, and LiteRT could learn its float64 result only during a call.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hlo_export.capture.tracing.numbers import Int
from hlo_export.capture.tracing.watcher import paused
from lowering.aten.numbers.rounding import named
from shape_inference import Size, canonical, eq, floordiv, le, lt, maximum, minimum, mod
from shape_inference.choices import indicator

_Namer = Callable[[Size, int, int], Size]  # gives a size, with its bounds, a short spelling
_FEWEST_STEP_BITS = 13


class _Rule(NamedTuple):
    size: int
    most: int | None
    keeps_upright: bool  # whether an upright image stays as it is if its width does, as any other image does


def size_with_aspect_ratio(image_size: Sequence[Any], size: int, max_size: int | None = None) -> tuple:
    """The shorter side becomes `size`, unless the longer would then exceed `max_size`."""
    return _resized(image_size, _Rule(size, max_size, keeps_upright=True))


def size_for_yolos(
    image_size: Sequence[Any], size: int, max_size: int | None = None, mod_size: int | None = 16
) -> tuple:
    sides = _resized(image_size, _Rule(size, max_size, keeps_upright=False))
    return sides if mod_size is None else tuple(side // mod_size * mod_size for side in sides)


def _resized(image_size: Sequence[Any], rule: _Rule) -> tuple:
    sides = [side.size if isinstance(side, Int) else int(side) for side in image_size]
    tracer = next((side.tracer for side in image_size if isinstance(side, Int)), None)
    if tracer is None:
        return _new_sides(sides, (min(sides), max(sides)), rule, lambda value, *bounds: value)
    b = tracer.b

    def name(value: Size, low: int, high: int) -> Size:
        return value if isinstance(value, int) else named(b, b.size(value), low, high)

    with paused():
        longest = 2 ** (30 - _step_bits(rule.most or rule.size))
        for side in sides:
            b.require_in_python(le(1, side), ZeroDivisionError("division by zero"))
            b.limit(le(side, longest), "how Python's floats round here is worked out only so far")
        low = min(b.domain.bounds(side)[0] or 1 for side in sides)
        high = max(b.domain.bounds(side)[1] or longest for side in sides)
        return tuple(map(tracer.number, _new_sides(sides, (low, high), rule, name)))


def _new_sides(sides: Sequence[Size], span: tuple[int, int], rule: _Rule, name: _Namer) -> tuple[Size, Size]:
    size, most, keeps_upright = rule
    is_upright = name(indicator(lt(sides[1], sides[0])), 0, 1)
    low, high = span
    short, long = name(minimum(*sides), low, high), name(maximum(*sides), low, high)
    least, greatest = size, size * high // low
    new_short: Size = size
    new_long = name(floordiv(size * long, short), least, greatest)
    if most is not None:
        exceeds = le if most / size * size > most else lt
        is_capped = name(indicator(exceeds(most * short, size * long)), 0, 1)
        halves = name(floordiv(2 * most * short, long), 0, 2 * most)
        is_tie = name(indicator(eq(halves * long, 2 * most * short)), 0, 1)
        rounded = name(floordiv(halves + 1 - is_tie + is_tie * mod(floordiv(halves, 2), 2), 2), 0, most)
        is_kept = name(indicator(eq(rounded, short)) * (1 if keeps_upright else 1 - is_upright), 0, 1)
        capped_long = _either(is_kept, long, most - _falls_short(most, short, long, halves, high, name))
        least, greatest = min(size, most * low // high), most * 2 * low // (2 * low - 1)
        new_short = name(_either(is_capped, rounded, size), least, size)
        new_long = name(_either(is_capped, capped_long, new_long), least, greatest)
    height = name(_either(is_upright, new_long, new_short), least, max(greatest, size))
    return height, name(canonical(new_short + new_long - height), least, max(greatest, size))


def _either(flag: Size, if_one: Size, if_zero: Size) -> Size:
    return canonical(flag * if_one + (1 - flag) * if_zero)


def _falls_short(most: int, short: Size, long: Size, halves: Size, high: int, name: _Namer) -> Size:
    """1 if `most * short / long * long` is below `most * short` in float64, and otherwise 0.

    The quotient is cut off after 53 bits, which leaves a remainder of `long`. If that is under half, the
    quotient rounds down, and the product lacks it. That shows if it is over half a float's last place.
    """
    bits = _step_bits(most)
    power = name(_power_below(halves, 2 * most), 0, 2 * most)  # twice that of the quotient
    rest = name(mod(most * short, long), 0, high)
    shifts = [2 ** min(bits, left) for left in range(53 - bits, 0, -bits)]
    for factor in (name(floordiv(2**bits, maximum(power, 1)), 0, 2**bits), *shifts):
        rest = name(mod(rest * factor, long), 0, high)
    rounds_down = name(indicator(lt(2 * rest, long)), 0, 1)
    lack = name(_power_below(name(maximum(2 * rest - 1, 0), 0, 2 * high), high), 0, high)
    return name(rounds_down * indicator(le(most * short, power * lack)), 0, 1)


def _step_bits(most: int) -> int:
    """By how many bits a remainder is shifted at once, within an int32."""
    return max(_FEWEST_STEP_BITS, (2 * most).bit_length())


def _power_below(size: Size, high: int) -> Size:
    """The largest power of two up to `size` and `high`, or 0 for a size of 0."""
    steps = (2 ** (k - 1) * minimum(floordiv(size, 2**k), 1) for k in range(1, high.bit_length()))
    return canonical(minimum(size, 1) + sum(steps))
