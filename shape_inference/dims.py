"""The range of one symbol."""

import math
from dataclasses import dataclass

from shape_inference.expressions import Size
from shape_inference.intervals import Interval

LONGEST_AXIS = 2**31 - 1  # StableHLO and LiteRT both hold the size of an axis in 32 bits


@dataclass(frozen=True)
class DimRange:
    """One symbol. `None` is no bound. Without an example, its value comes from the data."""

    name: str
    min: int | None
    max: int | None
    example: int | None = None
    limit: Size | None = None  # bound of a value-dependent size, in terms of earlier symbols

    @property
    def value_dependent(self) -> bool:
        return self.example is None

    @property
    def span(self) -> Interval:
        return -math.inf if self.min is None else self.min, math.inf if self.max is None else self.max

    @property
    def usual(self) -> int:
        """The example, or several elements for a count."""
        return self.nearest(3) if self.example is None else self.example

    def nearest(self, value: int) -> int:
        """`value`, brought within the range."""
        return int(min(max(value, self.span[0]), self.span[1]))

    def __str__(self) -> str:
        if self.max is None:
            return self.name if self.min is None else f"{self.name} >= {self.min}"
        return ("" if self.min is None else f"{self.min} <= ") + f"{self.name} <= {self.max}"
