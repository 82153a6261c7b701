"""The tree of paths through some code: trace one, then each other side of the tests that it met."""

import collections
import dataclasses
import dis
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from hlo_export.capture.tracing.call_log import STOP
from hlo_export.capture.tracing.frames import failing_line, is_our_file
from hlo_export.capture.tracing.guards import Constraint, Guard
from hlo_export.capture.tracing.handlers import InvalidArguments
from hlo_export.capture.tracing.path import Path
from hlo_export.capture.tracing.signals import Refusal, TooManyPaths
from hlo_export.errors import CaptureError, ExportError

# An error is worded so until an eager run has shown which of these two it is.
UNCONFIRMED = "the trace ends in an error: "
MODEL_FAILS = "the model fails: "
CANNOT_TRACE = "the model runs in PyTorch, but this cannot be traced: "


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


def all_leaves(trace: Callable[[Sequence[Guard]], Leaf], most: int) -> list[Leaf]:
    """`trace` follows the path that starts with the given guards."""
    leaves: list[Leaf] = []
    prefixes: collections.deque[Sequence[Guard]] = collections.deque([()])
    while prefixes:  # the earliest guards first, since they show soonest that there are too many
        prefix = prefixes.popleft()
        leaves.append(leaf := trace(prefix))
        for i, guard in enumerate(leaf.guards[len(prefix) :], len(prefix)):
            prefixes.append([*leaf.guards[:i], guard.flipped()])
        if len(leaves) + len(prefixes) > most:
            raise TooManyPaths
    return leaves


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
