"""The bools that the model computes from sizes or from a tensor's values."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from hlo_export.capture.tracing.number_base import Number
from hlo_export.capture.tracing.watcher import paused
from shape_inference import (
    Condition,
    all_of,
    any_of,
    negate,
)

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class Bool(Number, torch.SymBool):  # type: ignore[misc]
    kind = bool

    def __init__(self, tracer: Tracer, condition: Condition) -> None:
        self.tracer, self.condition = tracer, condition

    @functools.cached_property
    def node(self) -> Any:  # type: ignore[override]
        numbers = self.tracer.dispatcher.numbers
        return numbers.node(numbers.spelt(self.condition), bool)

    def plain(self) -> bool:
        return self.tracer.b.decide(self.condition)

    def __bool__(self) -> bool:
        return self.plain()

    def __index__(self) -> int:
        return int(self.plain())

    def __sym_not__(self) -> Any:
        return self.tracer.truth(negate(self.condition))

    def __and__(self, other: Any) -> Any:
        if isinstance(other, Bool):
            return self.tracer.truth(all_of(self.condition, other.condition))
        return self.plain() & other

    def __or__(self, other: Any) -> Any:
        if isinstance(other, Bool):
            return self.tracer.truth(any_of(self.condition, other.condition))
        return self.plain() | other

    __rand__, __ror__ = __and__, __or__


class Flag(Number, torch.SymBool):  # type: ignore[misc]
    """A bool from a tensor's value. Arithmetic on it stays in the graph."""

    kind = bool

    def __init__(self, tracer: Tracer, node: Any) -> None:
        self.tracer, self.node = tracer, node

    def plain(self) -> bool:
        with paused():
            return torch.SymBool.__bool__(self)

    def __bool__(self) -> bool:
        return self.plain()

    def __index__(self) -> int:
        return int(self.plain())


def _on_outcome(name: str, swapped: bool) -> Callable[[Bool, Any], Any]:
    return lambda x, y: getattr(operator, name)(*((y, x.plain()) if swapped else (x.plain(), y)))


for _name in ("add", "sub", "mul", "truediv", "xor", *_COMPARISONS):
    setattr(Bool, f"__{_name}__", _on_outcome(_name, swapped=False))
    if _name not in _COMPARISONS:
        setattr(Bool, f"__r{_name}__", _on_outcome(_name, swapped=True))
