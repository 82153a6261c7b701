"""The ways into one model. They have one state, so what the paths of one show can outdate another's."""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from hlo_export.capture.calls import Caller
from hlo_export.capture.declarations import Declaration
from hlo_export.capture.exploration import explore
from hlo_export.capture.leaves import Leaf
from hlo_export.capture.roots import Root
from hlo_export.capture.runs import Runs
from hlo_export.capture.tracing.guards import Exploration
from hlo_export.errors import CaptureError
from lowering.aten.dispatch import Rules


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """One call to export."""

    root: Root
    declared: Declaration
    rules: Rules
    method: str = ""  # by which the model has `root`, if it does

    @property
    def example(self) -> Any:
        """As `(args, kwargs)`."""
        return self.declared.call(self.declared.leaves)


@dataclasses.dataclass(eq=False)
class Method:
    """A request, and its paths so far."""

    name: str  # empty if it is the only one
    runs: Runs
    caller: Caller
    exploration: Exploration
    leaves: list[Leaf] = dataclasses.field(default_factory=list)
    outline: Hashable = None  # of the state for which those were traced
    # Why it has no paths. It may need what another method leaves in the model, as a decoder does.
    error: CaptureError | None = None

    def explore(self) -> None:
        may_wait = bool(self.name) and not self.leaves
        try:
            self.leaves, self.error = explore(self.caller, self.exploration), None
        except CaptureError as error:
            if not may_wait:
                raise
            self.error = error
        self.outline = self.caller.plan.outline()

    @property
    def is_outdated(self) -> bool:
        return self.outline != self.caller.plan.outline()


def leaves_of(methods: Sequence[Method]) -> list[Leaf]:
    return [leaf for method in methods for leaf in method.leaves]


@contextlib.contextmanager
def naming_method(name: str) -> Iterator[None]:
    try:
        yield
    except CaptureError as error:
        if name:
            error.args = (f"in the method {name!r}, {error}",)
        raise
