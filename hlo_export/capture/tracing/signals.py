"""What ends a trace from inside the model's code. docs/architecture.md lists who catches each.

The model must never handle one. Its `except` clauses let them through, and the tracer raises again one that
was swallowed in another way, as by a `return` in a `finally`.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import TYPE_CHECKING

from hlo_export.errors import ExportError

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer


class _Running(threading.local):
    tracer: Tracer | None = None
    layer = ""  # the name of the innermost submodule that it is in


running = _Running()  # the trace that this thread is in


class Signal(BaseException):
    def __init__(self) -> None:
        if running.tracer is not None:
            running.tracer.signal = self


class Retrace(Signal):
    """This path must be traced again, with something that the trace has learnt."""


class NewState(Signal):
    """All paths must be traced again, as the state has other parts than it seemed to."""


class TooManyPaths(Signal):
    pass


class Refusal(Signal):
    """This path cannot be converted."""

    def __init__(self, error: ExportError) -> None:
        super().__init__()
        self.error = error


class CannotJoin(Signal):
    """The paths through some scopes must stay apart, or some loops be unrolled, so all are traced again.

    `with_callers` adds the scopes that are still running.
    """

    def __init__(self, *sites: Hashable, with_callers: bool = False) -> None:
        super().__init__()
        self.sites = list(sites)
        self.with_callers = with_callers
