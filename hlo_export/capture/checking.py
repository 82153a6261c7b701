"""Checking a capture against the model itself, run on plain tensors and numbers.

It is a net under the tracer: where some Python has seen through a stand-in, the two call different things.
"""

from collections.abc import Sequence

from hlo_export.capture.leaves import CANNOT_TRACE, MODEL_FAILS, UNCONFIRMED, Leaf, explained
from hlo_export.capture.runs import Run, Runs
from hlo_export.capture.tracing.call_log import Choice, Comparison, Difference, Point, TensorUse
from hlo_export.capture.tracing.frames import is_the_users
from hlo_export.capture.tracing.guards import Exploration
from hlo_export.errors import CaptureError
from hlo_export.interface.coverage import format_dims

_DIFFERS = (
    "fix: that line, or one before it, depends on something that a trace cannot follow, such as a clock, "
    "a file or a library's own state; pass that in as an input, or keep it in an attribute of the model"
)
_UNTRACEABLE = "fix: compute it with torch's functions, or leave the axes that it reads out of dynamic_shapes"


def check_against_eager(leaves: Sequence[Leaf], exploration: Exploration, runs: Runs) -> None:
    """Raise `CaptureError` unless the model calls what its trace does, at the example and on each path."""
    log = [Choice([leaf.log for leaf in leaves])]

    def difference(run: Run, point: Point) -> Difference | None:
        return Comparison(run.calls, point, run.error is None, exploration.unlogged).difference(log)

    for point in runs.points_on(exploration, leaves):
        found = difference(first := runs.at(point), point)
        # A library does some work only once in a process, which the first run may have done, and
        # a dry run has no true values for what the model computes from its weights.
        if found and _users_calls(runs.again(point)) <= _users_calls(first):
            found = difference(runs.at(point, in_full=True), point)
        if found:
            where = f" at {format_dims(point)}" if point else ""
            lines = [f"the trace differs from the model{where}", *found.location.excerpt()]
            lines += [f"the model calls {found.eager}", f"its trace calls {found.traced}", _DIFFERS]
            raise CaptureError("\n  ".join(lines))


def _users_calls(run: Run) -> set[tuple[str, ...]]:
    """A call that only a second run makes shows that the first left a change that was not undone."""
    return {
        (str(call.location), call.name, *(repr(x) for x in call.arguments if not isinstance(x, TensorUse)))
        for call in run.calls
        if is_the_users(call.location.file)
    }


def confirmed(error: CaptureError, runs: Runs) -> CaptureError:
    """Return the error that ended the example's trace, with whose fault it is, as eager shows."""
    if not str(error).startswith(UNCONFIRMED):
        return error
    run = runs.at(runs.example, in_full=True)
    if run.error is None:
        return CaptureError(f"{str(error).replace(UNCONFIRMED, CANNOT_TRACE, 1)}\n  {_UNTRACEABLE}")
    return explained(run.error, MODEL_FAILS) if run.model_fails else error
