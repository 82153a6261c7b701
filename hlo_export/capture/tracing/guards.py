"""What a path records of the sizes, and what the paths of one model have in common."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hlo_export.capture.tracing.call_log import name_of_code
from hlo_export.capture.tracing.flow import CodeKey
from hlo_export.capture.tracing.handlers import Handlers
from hlo_export.capture.tracing.signals import TooManyPaths
from hlo_export.errors import ExportError
from lowering.ir import Location
from shape_inference import Condition, DimRange, negate

MOST_PATHS = 256  # through the model, or through one scope whose paths are joined
_MOST_PATHS_IN_ALL = 8 * MOST_PATHS
LOOP_ADVICE = "make each round the same, with no break, or narrow the Dim's range"


@dataclass(frozen=True)
class Guard:
    """A test that can go either way, with the side that a path took."""

    test: Condition
    taken: bool
    location: Location
    ops: int  # how many the graph had by then
    context: Sequence[Condition]  # what was known by then
    is_on_values: bool  # or on the number of a loop's round
    lines: Sequence[tuple[CodeKey, int]] = ()  # see `frames.scope_lines`

    @property
    def outcome(self) -> Condition:
        return self.test if self.taken else negate(self.test)

    def flipped(self) -> "Guard":
        return replace(self, taken=not self.taken)


@dataclass(frozen=True)
class Constraint:
    """A condition that the sizes must meet for the export to serve them."""

    condition: Condition
    location: Location
    reason: str = ""
    is_ours: bool = False  # whether the model itself may well run without it

    @property
    def origin(self) -> str:
        return str(self.location) if self.location.file else ""


@dataclass
class Exploration:
    """The settings for tracing the paths of one model, and what they have shown so far."""

    dims: Collection[DimRange]
    unnamed: Collection[str]
    example_only: str = ""  # why tests on the Dims are not followed, and keep the example's side
    joins_scopes: bool = False
    keeps_paths_apart: bool = False  # even so
    most_guards: int = MOST_PATHS  # on one path, each of which stands for one more path
    unjoinable: set[Hashable] = field(default_factory=set)  # the sites of scopes, and of provisional values
    joined_lines: dict[CodeKey, set[int]] = field(default_factory=dict)  # see `statements.py` for both
    meeting_points: dict[Hashable, int] = field(default_factory=dict)
    verdicts: dict[Hashable, Any] = field(default_factory=dict)  # which the same guards lead to again
    well_formed: set[Condition] = field(default_factory=set)
    handlers: Handlers = field(default_factory=Handlers)
    unlogged: set[tuple[str, str]] = field(default_factory=set)  # functions; see `call_log.unlogged`
    forbidden: dict[str, ExportError] = field(default_factory=dict)  # see `Path.forbidden_name`
    guards: list[Guard] = field(default_factory=list)  # all that were met
    paths: dict[Hashable, Sequence[Guard]] = field(default_factory=dict)  # see `note_path`

    @property
    def joins_paths(self) -> bool:
        return self.joins_scopes and not self.keeps_paths_apart

    def join_statements(self, guards: Sequence[Guard]) -> bool:
        """From now on, join the paths of the statements that have these guards. Return whether any is new."""
        lines = {line for guard in guards for line in guard.lines if self.joins_paths}
        new = [(code, line) for code, line in lines if line not in self.joined_lines.get(code, ())]
        for code, line in new:
            self.joined_lines.setdefault(code, set()).add(line)
        return bool(new)

    def note_path(self, guards: Sequence[Guard]) -> None:
        """Note a path that got to the end of the model or of a scope."""
        self.paths[tuple((guard.outcome, guard.location) for guard in guards)] = list(guards)
        if len(self.paths) > _MOST_PATHS_IN_ALL:
            raise TooManyPaths

    def skip_in_logs(self, function: Any) -> None:
        if hasattr(function, "__code__"):
            self.unlogged.add(name_of_code(function.__code__))

    def start_again(self) -> None:
        self.guards = []
        self.paths = {}
