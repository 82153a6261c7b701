"""Making sure that what a call leaves in the model is carried, or cannot change what a later call gives.

The paths are traced again with an unknown value in each changed place. If none is read, the changes do not
matter, whatever the calls before were. What is read is a cache, if it passes `caches.py`, or else state.
"""

import dataclasses
import sys
from collections.abc import Collection, Mapping, Sequence
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from hlo_export.capture import caches
from hlo_export.capture.assembly import Change
from hlo_export.capture.calls import Caller
from hlo_export.capture.exploration import explore, traced
from hlo_export.capture.leaves import Leaf
from hlo_export.capture.runs import Runs
from hlo_export.capture.snapshot import ABSENT, Contents, Route, Snapshot, entries, name_of, refill
from hlo_export.capture.tracing.frames import is_model_file
from hlo_export.capture.tracing.guards import Exploration
from hlo_export.capture.tracing.signals import Signal
from hlo_export.capture.tracing.tracer import Tracer
from hlo_export.capture.tracing.unknown import Unknown
from hlo_export.capture.variables import CannotCarry, Variables
from hlo_export.errors import CaptureError, ExportError
from lowering.aten.fx.locations import source_file
from lowering.ir import Location

_ADVICE = "fix: keep it in a tensor whose shape never changes, or pass it in and return it"


class _Read(Signal):
    def __init__(self, route: Route) -> None:
        super().__init__()
        self.route = route


class _LeftBehind(Unknown):
    """What some earlier call has left in a place."""

    def __init__(self, tracer: Tracer, route: Route) -> None:
        self._tracer = tracer
        self._route = route

    def read(self) -> NoReturn:
        raise _Read(self._route)

    def text(self, template: str = "") -> str:
        return self._tracer.texts.for_value(self, self.read)


def explore_with_state(caller: Caller, exploration: Exploration, runs: Runs) -> list[Leaf]:
    """Return the paths of a call that may come after any others."""
    plan = caller.plan
    leaves = explore(caller, exploration)
    writers: dict[Route, Leaf] = {}  # a path that changes each place
    while True:
        changes = _changes_in(leaves)
        writers = {**{route: found[0][0] for route, found in changes.items()}, **writers}
        routes = _state_among(changes, caller, exploration, leaves, runs)
        if not routes:
            return leaves
        carried = plan.variables.routes
        while True:
            try:
                plan.variables = Variables(plan.snapshot, [*carried, *routes])
                leaves = explore(caller, exploration)
                break
            except CannotCarry as obstacle:
                route, reason = obstacle.route, obstacle.reason
                if route in routes and len(routes) > 1:  # which the others may not need
                    routes = [each for each in routes if each != route]
                    continue
            except ExportError as error:
                route, reason = routes[0], f"as state, {str(error).splitlines()[0]}"
            plan.variables = Variables(plan.snapshot)
            plan.refused[route] = _refusal(route, reason, caller, exploration, writers[route])
            exploration.unjoinable.update(map(id, caller.model.modules()))  # to leave out just the writers
            leaves = explore(caller, exploration)
            break


Changes = Mapping[Route, Sequence[tuple[Leaf, Change]]]


def _changes_in(leaves: Sequence[Leaf]) -> Changes:
    found: dict[Route, list[tuple[Leaf, Change]]] = {}
    for leaf in leaves:
        for route, change in leaf.outcome.changes.items() if leaf.outcome else ():
            found.setdefault(route, []).append((leaf, change))
    return found


def _state_among(
    changes: Changes, caller: Caller, exploration: Exploration, leaves: Sequence[Leaf], runs: Runs
) -> list[Route]:
    """Return some changed places that must be carried, or none if the paths are right as they are."""
    unknown = dict(changes)
    cached: list[Route] = []
    while unknown and (route := _first_read(unknown, caller, exploration, leaves)) is not None:
        if not cached:
            cached = caches.candidates(changes, exploration, leaves, runs)
        if route not in cached:  # and so, most likely, are those of the same name in other layers
            return [route, *(each for each in unknown if each != route and each[-1] == route[-1])]
        unknown = {each: found for each, found in unknown.items() if each not in cached}
    if cached and not caches.change_no_result(cached, caller, exploration, leaves, runs):
        return cached
    return []


def _first_read(
    changes: Changes, caller: Caller, exploration: Exploration, leaves: Sequence[Leaf]
) -> Route | None:
    """Return a changed place that a later call reads, or None if no path reads any."""
    snapshot = caller.plan.snapshot

    def hide(tracer: Tracer) -> None:
        tracer.has_deferred = True
        for route in sorted(changes, key=len):
            is_whole = all(isinstance(change.value, Contents) for _, change in changes[route])
            _hide(snapshot, route, _LeftBehind(tracer, route), only_contents=is_whole)

    later = dataclasses.replace(exploration, guards=[], paths={})
    caller.before_call = hide
    try:
        failures = _failures(explore(caller, later))
    except _Read as read:
        return read.route
    except (ExportError, CannotCarry):
        return next(iter(changes))
    finally:
        caller.before_call = None
    # Code without hooks fails on an unknown value, and does not say on which.
    return None if failures <= _failures(leaves) else next(iter(changes))


def _failures(leaves: Sequence[Leaf]) -> set[Any]:
    """Return the lines at which paths fail, within joined submodules too."""
    found: set[Any] = {str(leaf.error) for leaf in leaves if leaf.error}
    for leaf in leaves:
        constraints = [*leaf.constraints, *(leaf.outcome.checked if leaf.outcome else ())]
        found.update(constraint.location for constraint in constraints)
    return found


def _hide(snapshot: Snapshot, route: Route, unknown: Unknown, only_contents: bool) -> None:
    if any(isinstance(snapshot.at(route[:length]), Unknown) for length in range(len(route))):
        return
    old = snapshot.at(route)
    if only_contents and not isinstance(old, np.ndarray | bytearray) and hasattr(old, "clear"):
        refill(old, {**entries(old), unknown: unknown})  # it keeps its identity, and has an unknown rest
    elif not snapshot.put(route, unknown):
        unknown.read()


def _refusal(
    route: Route, reason: str, caller: Caller, exploration: Exploration, writer: Leaf
) -> CaptureError:
    opening = (
        f"each call changes {name_of(route)}, which a later call reads and which cannot be carried: {reason}"
    )
    return CaptureError(
        "\n  ".join([opening, *_writing_line(route, caller, exploration, writer).excerpt(), _ADVICE])
    )


def _writing_line(route: Route, caller: Caller, exploration: Exploration, writer: Leaf) -> Location:
    """Trace a path that changes the place once more, and look at the place after each line."""
    snapshot = caller.plan.snapshot
    found: list[Location] = []

    def state() -> Collection[Any]:
        value = snapshot.at(route)
        if isinstance(value, np.ndarray):
            return [value.tobytes()]
        return [id(value), *map(id, entries(value).values())] if value is not ABSENT else []

    def follow(frame: FrameType, event: str, argument: Any) -> Any:
        if found or not is_model_file(frame.f_code.co_filename):
            return None
        line = frame.f_lineno

        def on_line(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal line
            if not found and state() != before:
                found.append(Location("", source_file(frame), line))
            line = frame.f_lineno
            return on_line

        return on_line

    before = state()
    previous = sys.gettrace()
    sys.settrace(follow)
    try:
        traced(caller, dataclasses.replace(exploration, guards=[], paths={}), writer.guards)
    except (ExportError, Signal):
        pass
    finally:
        sys.settrace(previous)
    return found[0] if found else Location()
