"""Reading a number back out of a tensor that was computed from sizes, through floats too.

The tensor's ops become Python's on NumPy's scalars, which round alike. So `torch.ceil(n / stride).long()`
is a size.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from hlo_export.capture.tracing.numbers import Bool, Float, Int, as_float, as_numpy, combine
from hlo_export.capture.tracing.watcher import paused
from lowering.ir import BOOL, FLOAT32, FLOAT64, Tensor
from lowering.ir.comparisons import COMPARE_NUMBERS
from lowering.ir.elements import ElementReader, Unknown
from shape_inference import Condition, Size, all_of, any_of

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer

_ON_FLOATS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "negate": np.negative,
    "abs": np.absolute,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "round_nearest_even": np.rint,
}


def number_in(tracer: Tracer, tensor: torch.Tensor) -> Any:
    """Return the one number that a tensor holds, or None unless it follows from sizes alone."""
    with paused():
        x = tracer.read(tensor)
        if x.numel != 1 or tracer.b.in_region or tracer.known_value(tensor) is not None:
            return None
        reader, place = _Reader(tracer), [0] * x.rank
        try:
            if x.element == BOOL:
                return tracer.truth(reader.condition(x, place))
            if not x.is_float:
                return tracer.number(reader.element(x, place))
            value = reader.real(x, place)
        except Unknown:
            return None
    return as_float(value) if isinstance(value, Float) else float(value)


class _Reader(ElementReader):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer.b.sizes, {})
        self._tracer = tracer

    def truncated(self, x: Tensor, place: Sequence[int]) -> Size:
        try:
            return super().truncated(x, place)
        except Unknown:
            value = self.real(x, place)
        if not isinstance(value, Float) and not np.isfinite(value):
            raise Unknown
        whole = math.trunc(value)
        if not isinstance(whole, Int | int):
            raise Unknown
        return self._tracer.lowered(whole)

    def condition(self, x: Tensor, place: Sequence[int]) -> Condition:
        x, place = self.source(x, place)
        if (op := x.made_by("compare")) is None or not op.operands[0].is_float:
            return super().condition(x, place)
        sides, direction = [self.real(each, place) for each in op.operands], op.attributes["direction"]
        if any(isinstance(each, Float) for each in sides):
            outcome = combine(direction.lower(), *sides)
        else:
            outcome = COMPARE_NUMBERS[direction](*sides)
        if isinstance(outcome, Bool):
            return outcome.condition
        if not isinstance(outcome, bool | np.bool_):
            raise Unknown
        return all_of() if outcome else any_of()

    def real(self, x: Tensor, place: Sequence[int]) -> Any:
        x, place = self.source(x, place)
        if x.op is None or x.element not in (FLOAT32, FLOAT64):
            raise Unknown
        name, operands = x.op.name, x.op.operands
        if name == "constant":
            return x.op.attributes["value"][tuple(place)]
        if name == "size":
            return as_numpy(self._tracer.number(x.op.attributes["size"]), x.element)
        if name == "convert" and operands[0].is_float:
            return as_numpy(self.real(operands[0], place), x.element)
        if name == "convert":
            return as_numpy(self._tracer.number(self.element(operands[0], place)), x.element)
        if name not in _ON_FLOATS:
            raise Unknown
        values = [self.real(each, place) for each in operands]
        if name == "divide" and not isinstance(values[1], Float) and values[1] == 0:
            raise Unknown
        return _ON_FLOATS[name](*values)
