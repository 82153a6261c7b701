"""The directions of the `compare` op, and what each means for numbers and for sizes."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from shape_inference import Condition, Size
from shape_inference.conditions import COMPARISONS

DIRECTIONS = {"==": "EQ", "!=": "NE", "<": "LT", "<=": "LE", ">": "GT", ">=": "GE"}

COMPARE_NUMBERS: Mapping[str, Callable[[Any, Any], Any]] = {
    direction: getattr(operator, direction.lower()) for direction in DIRECTIONS.values()
}
COMPARE_SIZES: Mapping[str, Callable[[Size, Size], Condition]] = {
    direction: COMPARISONS[relation] for relation, direction in DIRECTIONS.items()
}
