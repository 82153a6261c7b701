"""The tree of paths through some code: trace one, then each other side of the tests that it met."""

import collections
import dataclasses
import dis
import traceback
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from hlo_export.capture.tracing.call_log import STOP
from hlo_export.capture.tracing.frames import failing_line, is_our_file
from hlo_export.capture.tracing.guards import Constraint, Exploration, Guard
from hlo_export.capture.tracing.handlers import InvalidArguments
from hlo_export.capture.tracing.path import Path
from hlo_export.capture.tracing.signals import CannotJoin, Refusal, TooManyPaths
from hlo_export.errors import CaptureError, ExportError

# An error is worded so until an eager run has shown which of these two it is.
UNCONFIRMED = "the trace ends in an error: "
MODEL_FAILS = "the model fails: "
CANNOT_TRACE = "the model runs in PyTorch, but this cannot be traced: "
_SOME_PATHS = 8  # up to which no statement's paths are joined


@dataclasses.dataclass
class Leaf:
    """The end of one path, which has an outcome or else an error."""

    guards: Sequence[Guard]
    constraints: Sequence[Constraint]
    log: Sequence[Any]
    has_example: bool
    outcome: Any = None
    error: ExportError | None = None
    is_ours: bool = True  # whether the model itself may well run there

    @classmethod
    def at_end_of(cls, path: Path, outcome: Any, failure: Exception | Refusal | None) -> "Leaf":
        progress = path.progress
        leaf = cls(progress.guards, progress.constraints, progress.log, progress.has_example, outcome)
        if isinstance(failure, Refusal):
            leaf.error = failure.error
        elif failure is not None:
            leaf.error = explained(failure, UNCONFIRMED)
            leaf.is_ours = not _is_the_models_own(failure)
        if failure is not None:
            leaf.log = [*leaf.log, STOP]
        return leaf


class PathTree:
    """It yields the guards that each path starts with, and must be given that path's leaf before the next."""

    def __init__(self, exploration: Exploration, most: int) -> None:
        self._exploration = exploration
        self._most = most
        self.leaves: list[Leaf] = []
        self._prefixes: collections.deque[Sequence[Guard]] = collections.deque([()])
        self._forks: list[Guard] = []
        self._tests: set[Hashable] = set()

    def __iter__(self) -> Iterator[Sequence[Guard]]:
        while self._prefixes:  # the earliest guards first, since they show soonest that there are too many
            yield self._prefixes[0]

    def add(self, leaf: Leaf) -> None:
        self.leaves.append(leaf)
        known = len(self._prefixes.popleft())
        for i, guard in enumerate(leaf.guards[known:], known):
            self._prefixes.append([*leaf.guards[:i], guard.flipped()])
            self._forks.append(guard)
            # A size from values has another name on each path, so its test is known by its turn.
            turn = sum(each.location == guard.location for each in leaf.guards[:i])
            self._tests.add((guard.location, turn if guard.is_on_values else guard.test))
        are_multiplying = len(self._forks) >= max(_SOME_PATHS, 2 * len(self._tests))
        if are_multiplying and self._exploration.join_statements(self._forks):
            raise CannotJoin
        if len(self._forks) >= self._most:
            raise TooManyPaths


def _is_the_models_own(error: Exception) -> bool:
    """Whether the model or an op raises it on purpose, as against code that cannot take a stand-in."""
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    cause = error.__context__  # in place of which the model was given eager's own error
    if isinstance(error, InvalidArguments) or type(cause) is InvalidArguments or trace is None:
        return True
    code = trace.tb_frame.f_code
    return code.co_code[trace.tb_lasti] == dis.opmap["RAISE_VARARGS"] and not is_our_file(code.co_filename)


def explained(error: Exception, opening: str) -> CaptureError:
    summary = (
        error.reason if isinstance(error, InvalidArguments) else traceback.format_exception_only(error)[0]
    )
    lines = [opening + summary.strip().splitlines()[0][:400], *failing_line(error).excerpt()]
    result = CaptureError("\n  ".join(lines))
    result.__cause__ = error
    return result
