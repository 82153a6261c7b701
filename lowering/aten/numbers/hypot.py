"""`math.hypot` in simpler operations, each of which is done by `apply(name, *operands)`."""

import functools
import math
from collections.abc import Callable
from typing import Any

Apply = Callable[..., Any]
_SPLITTER = 2.0**27 + 1  # Veltkamp's, which cuts a float64 into two halves whose products are exact
_FAR, _SCALE = 2.0**400, 2.0**600  # squares neither overflow nor underflow within _FAR of 1


def roughly(apply: Apply, *sides: Any) -> Any:
    """Return the root of the sum of the squares, which can be off in the last place."""
    return apply(
        "sqrt", functools.reduce(functools.partial(apply, "Add"), (apply("Mul", x, x) for x in sides))
    )


def exactly(apply: Apply, *sides: Any) -> Any:
    """Return a float64 that is rounded only once, as Python's is. The root is corrected by what was lost."""
    add, multiply = functools.partial(apply, "Add"), functools.partial(apply, "Mul")

    def subtract(x: Any, y: Any) -> Any:
        return add(x, apply("Negate", y))

    def squared(x: Any) -> tuple[Any, Any]:
        """Return the rounded square, and what it lacks."""
        spread, square = multiply(x, _SPLITTER), multiply(x, x)
        high = subtract(spread, subtract(spread, x))
        low = subtract(x, high)
        lost = add(subtract(multiply(high, high), square), multiply(add(high, high), low))
        return square, add(lost, multiply(low, low))

    lengths = [apply("Abs", apply("ToFloat", x)) for x in sides]
    longest = functools.reduce(functools.partial(apply, "Max"), lengths)
    scale = apply("Where", apply("<", longest, 1 / _FAR), _SCALE, 1.0)
    scale = apply("Where", apply(">", longest, _FAR), 1 / _SCALE, scale)
    total, lost = squared(multiply(lengths[0], scale))
    for length in lengths[1:]:
        square, lost_in_square = squared(multiply(length, scale))
        larger, smaller = apply("Max", total, square), apply("Min", total, square)
        total = add(larger, smaller)
        lost = add(lost, add(lost_in_square, subtract(smaller, subtract(total, larger))))
    root = apply("sqrt", total)
    square, lost_in_square = squared(root)
    excess = add(subtract(total, square), subtract(lost, lost_in_square))
    result = apply("FloatTrueDiv", add(root, apply("FloatTrueDiv", excess, add(root, root))), scale)
    result = apply("Where", apply("==", root, 0.0), 0.0, result)
    for length in lengths:  # even beside a NaN
        result = apply("Where", apply("==", length, math.inf), math.inf, result)
    return result
