"""A size that is multiplied or divided by a ratio of sizes, rounded as Python's floats round it."""

import functools

from lowering.ir import INT64, Builder, Tensor
from shape_inference import Size, maximum

MULTIPLIED, DIVIDED = "hlo_export.scaled_size", "hlo_export.divided_size"


def scaled_size(
    b: Builder, name: str, rounding: str, whole: Size, top: Size, bottom: Size, most: int | None
) -> Tensor:
    """Return `whole * (top / bottom)` or `whole / (bottom / top)` in float64, rounded and cut off at `most`.

    The sizes are below 2**24. Only an exact result that is a multiple of a half can round otherwise. It does
    if the ratio's error moves it by over half the gap between the floats there. That error is a remainder.
    """
    bottom = b.sizes.simplify(maximum(bottom, 1))  # Python has raised an error for a divisor of 0
    top = b.sizes.simplify(maximum(top, 1) if name == DIVIDED else top)
    sizes = (top, bottom, 2 * whole * top // bottom)
    top_bits, bottom_bits, bits = ((b.sizes.upper_bound(size) or 2**30).bit_length() for size in sizes)

    def power_below(value: Tensor, bits: int) -> Tensor:
        powers = (2**k for k in range(1, bits))
        return functools.reduce(lambda x, p: b.select(value >= p, p, x), powers, b.constant(1, INT64))

    def ratio(x: Tensor, y: Tensor, x_bits: int, y_bits: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the power of two below `x / y`, as a top and a bottom, and the remainder after 53 bits."""
        above, below = power_below(x, x_bits), power_below(y, y_bits)
        below = b.select(below * x < above * y, below * 2, below)
        rest = x
        for factor in (2**24 / above, below, 2**14, 2**14):  # x times 2**52 over that power, in small steps
            rest = b.elementwise("remainder", rest * factor, y)
        return above, below, rest

    def drift_of_product(whole: Tensor, top: Tensor, bottom: Tensor, halves: Tensor) -> Tensor:
        above, below, rest = ratio(top, bottom, top_bits, bottom_bits)
        drift = b.constant(0, INT64)
        for sign, error, power in ((-1, rest, halves - 1), (1, bottom - rest, halves)):
            is_far = error * (4 * whole) > power_below(power, bits) * below / above * bottom
            drift = b.select((error * 2 < bottom) & is_far, sign, drift)
        return drift

    def drift_of_quotient(whole: Tensor, top: Tensor, bottom: Tensor, halves: Tensor) -> Tensor:
        above, below, rest = ratio(bottom, top, bottom_bits, top_bits)
        above, below = b.maximum(above / below, 1), b.maximum(below / above, 1)  # so that nothing overflows
        drift = b.constant(0, INT64)
        for sign, error, power in ((1, rest, halves), (-1, top - rest, halves - 1)):
            excess = 2 * halves * error * above - power_below(power, bits) * below * bottom
            is_far = excess >= 0 if sign > 0 else excess > 0  # a smaller divisor also magnifies its error
            drift = b.select((error * 2 < top) & is_far, sign, drift)
        return drift

    def decompose(whole: Tensor, top: Tensor, bottom: Tensor) -> list[Tensor]:
        drift = drift_of_quotient if name == DIVIDED else drift_of_product
        nudged, unit = drift(whole, top, bottom, 2 * whole * top / bottom) + 4 * whole * top, 4 * bottom
        if rounding == "round":
            result = (nudged * 2 + (unit - 1) + b.elementwise("remainder", nudged / unit, 2)) / (2 * unit)
        else:
            result = (nudged + (unit - 1) if rounding == "ceil" else nudged) / unit
        return [result if most is None else b.minimum(result, most)]

    attributes = {"rounding": rounding} if most is None else {"rounding": rounding, "most": most}
    operands = [b.size(size) for size in (whole, top, bottom)]
    return b.composite(name, operands, attributes, decompose, key=sizes)[0]
