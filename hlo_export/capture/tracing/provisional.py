"""Stand-ins for lists and arrays whose length is a size, which need no path for each length.

They serve the common uses. On any other the trace starts again, and the line that made the stand-in makes
the real thing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from hlo_export.capture.tracing.frames import users_line
from hlo_export.capture.tracing.signals import CannotJoin
from hlo_export.capture.tracing.unknown import Unknown
from lowering.ir import Location

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer

_KEEP_THEIR_ARGUMENT = ("__setattr__", "__setitem__")
AN_INPUT = Location("an input")  # among the lines of a stand-in for which there is no real thing


def origin(tracer: Tracer) -> frozenset[Location] | None:
    """Return the `lines` of a stand-in that is made now, or None if this line must make the real thing."""
    line = users_line()
    if line in tracer.exploration.unjoinable or tracer.b.in_region:
        return None
    tracer.has_deferred = True
    tracer.b.provisional_lines.add(line)
    return frozenset([line])


def give_up(tracer: Tracer, lines: frozenset[Location] | set[Location]) -> NoReturn:
    if AN_INPUT in lines:
        reason = "the model takes a NumPy array, and uses it in a way that cannot be traced"
        raise tracer.b.refusal(reason, "pass a tensor, or call torch.from_numpy on it first")
    raise CannotJoin(*lines)


def holds(container: Any, item: Any) -> bool:
    kind: Any = tuple if issubclass(type(container), tuple) else list
    return issubclass(type(container), kind) and any(each is item for each in kind.__iter__(container))


class Provisional(Unknown):
    kind: type | None = None  # the class of what it stands for, if that is one object

    def __init__(self, tracer: Tracer, lines: frozenset[Location]) -> None:
        self.tracer = tracer
        self.lines = lines  # that made it, or what it is computed from

    def read(self) -> NoReturn:
        give_up(self.tracer, self.lines)

    def derived(self) -> Unknown:
        self.read()

    def text(self, template: str = "") -> str:
        return self.tracer.texts.for_value(self, self.read)

    def is_seen_by(self, function: Any, arguments: Sequence[Any]) -> bool:
        """A container further out is an ordinary one. PyTorch looks deeper, but asks `passed_to` anyway."""
        if getattr(function, "__name__", "") in _KEEP_THEIR_ARGUMENT and not holds(function.__self__, self):
            return False
        return any(each is self or holds(each, self) for each in arguments)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.read()
