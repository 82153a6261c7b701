"""Making sure that what a call leaves in the model is carried, or cannot change what a later call gives.

The paths are traced again with an unknown value in each changed place. If none is read, the changes do not
matter, whatever the calls before were. What is read is a cache, if it passes `caches.py`, or else state.
"""

import dataclasses
import sys
from collections.abc import Callable, Collection, Sequence
from types import FrameType
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from hlo_export.capture import caches
from hlo_export.capture.assembly import Change
from hlo_export.capture.caches import Changes
from hlo_export.capture.calls import Caller
from hlo_export.capture.exploration import explore, traced
from hlo_export.capture.leaves import Leaf
from hlo_export.capture.places import ABSENT, Route, TensorKey, entries, leads_through, name_of, refill
from hlo_export.capture.runs import Runs
from hlo_export.capture.snapshot import Contents, Snapshot
from hlo_export.capture.tracing.frames import is_model_file, model_stack
from hlo_export.capture.tracing.guards import Exploration
from hlo_export.capture.tracing.signals import Signal
from hlo_export.capture.tracing.tracer import Tracer
from hlo_export.capture.tracing.unknown import Unknown
from hlo_export.capture.variables import CannotCarry, Variables
from hlo_export.errors import CaptureError, ExportError
from lowering.aten.fx.locations import source_file
from lowering.ir import Location, Module

_MOST_HOOKS = 1 << 20
_MOST_ROUNDS = 8  # of finding places that only a later call changes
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


class _Tested(_LeftBehind):
    """A test on it goes both ways, as the one that trims a log does. It is read if the two ways differ."""

    def __init__(self, tracer: Tracer, route: Route, flags: dict[str, Route]) -> None:
        super().__init__(tracer, route)
        self._flags = flags
        self._last_test: Any = None

    def entry(self) -> Unknown:
        return self

    def __getattr__(self, name: str) -> Any:
        is_pure = hasattr(torch.Tensor, name) and not name.endswith("_")
        if not is_pure and name != "append":
            return super().__getattr__(name)
        return self if name in ("shape", "ndim", "dtype", "device") else lambda *args, **kwargs: self

    def is_none(self) -> bool:
        return bool(self)

    def __bool__(self) -> bool:
        b = self._tracer.b
        frame = next(each for each in model_stack() if is_model_file(each.f_code.co_filename))
        test = frame, frame.f_lasti, len(b.main.ops), [id(x) for x in frame.f_locals.values()]
        if test == self._last_test:  # a loop has come round, and nothing that is known has changed
            return False
        name = b.forbidden_name(CaptureError(name_of(self._route)))
        self._flags[name] = self._route
        outcome = b.branch(b.constant(np.zeros((), bool), name=name))
        self._last_test = (*test[:2], len(b.main.ops), test[3]) if outcome else None
        return outcome


def _changes_in(leaves: Sequence[Leaf]) -> Changes:
    found: dict[Route, list[tuple[Leaf, Change]]] = {}
    for leaf in leaves:
        for route, change in leaf.outcome.changes.items() if leaf.outcome else ():
            if not any(isinstance(key, Unknown) for key in route):
                found.setdefault(route, []).append((leaf, change))
    return found


@dataclasses.dataclass
class LaterCalls:
    caller: Caller
    exploration: Exploration
    runs: Runs
    merged: Callable[[Sequence[Leaf]], tuple[Module, Any]]
    _tested: set[Route] = dataclasses.field(default_factory=set)  # the places that hold a `_Tested`
    _optional: set[Route] = dataclasses.field(default_factory=set)  # those that may yet pass as a cache

    def explore(self) -> list[Leaf]:
        """Return the paths of a call that may come after any others."""
        caller, exploration, plan = self.caller, self.exploration, self.caller.plan
        leaves = explore(caller, exploration)
        writers: dict[Route, Leaf] = {}  # a path that changes each place
        while True:
            writers = {**{route: found[0][0] for route, found in _changes_in(leaves).items()}, **writers}
            if not (routes := self._state_among(leaves)):
                return leaves
            carried = plan.variables
            try:
                leaves = self._carrying(routes)
            except CannotCarry as obstacle:
                route, reason = obstacle.route, obstacle.reason
            else:
                if routes[0] in writers and plan.variables.stays_empty(routes[0]):
                    reason = "it gets a new key in each call"
                    raise _refusal(routes[0][:-1], reason, caller, exploration, writers[routes[0]])
                continue
            if self._tested.issuperset(routes):
                plan.variables = Variables(plan.snapshot)
                error = _refusal(route, reason, caller, exploration, writers.get(route, leaves[0]))
                leaves = self._without_writers(route, error)
            else:
                self._tested.update(routes)
                plan.variables = carried
                leaves = explore(caller, exploration)

    def _without_writers(self, route: Route, error: CaptureError) -> list[Leaf]:
        """Return the paths, of which those that change a place end in `error`."""
        self.caller.plan.refused[route] = error
        self.exploration.unjoinable.update(map(id, self.caller.model.modules()))
        leaves = explore(self.caller, self.exploration)
        if not any(leaf.error is error for leaf in leaves):  # only a later call changes it
            raise error
        return leaves

    def _carrying(self, routes: Sequence[Route]) -> list[Leaf]:
        """Return the paths with some of `routes` as state too. Raises `CannotCarry` if none can be."""
        plan = self.caller.plan
        carried = plan.variables.routes
        while True:
            try:
                plan.variables = Variables(plan.snapshot, [*carried, *routes])
                leaves = explore(self.caller, self.exploration)
                break
            except CannotCarry as obstacle:
                if obstacle.route not in routes or len(routes) == 1:
                    raise
                routes = [each for each in routes if each != obstacle.route]  # which the others may not need
            except ExportError as error:
                raise CannotCarry(routes[0], f"as state, {str(error).splitlines()[0]}") from None
        graphs = (leaf.outcome.b.main for leaf in leaves if leaf.outcome)
        if routes[0] in self._optional - self._tested and any(map(plan.variables.decide_a_shape, graphs)):
            raise CannotCarry(routes[0], "a shape would depend on it")
        return leaves

    def _state_among(self, leaves: Sequence[Leaf]) -> list[Route]:
        """Return some changed places that must be carried, or none if the paths are right as they are."""
        changes = _changes_in(leaves)
        unknown = dict(changes)
        cached: list[Route] = []
        while unknown and (route := self._first_read(unknown, cached, leaves)) is not None:
            if not cached:
                cached = caches.candidates(changes, self.exploration, leaves, self.runs)
            if route not in cached:  # and so, most likely, are those of the same name in other layers
                others = (each for each in unknown if each != route and each not in cached)
                return [route, *(each for each in others if _are_alike(each[-1], route[-1]))]
            numbers = [each for each in caches.bare_numbers(cached, changes) if each not in self._tested]
            if route in numbers:
                self._optional.update(numbers)  # to carry them is exact, where a cache is only tried out
                return [each for each in numbers if each[:-1] == route[:-1]]
            unknown = {
                each: found for each, found in unknown.items() if each not in cached or each in numbers
            }
        if cached and not caches.change_no_result(cached, self.caller, self.exploration, leaves, self.runs):
            return cached
        return []

    def _first_read(self, changes: Changes, cached: Sequence[Route], leaves: Sequence[Leaf]) -> Route | None:
        """Return a changed place that a later call reads, or None if no path reads any."""
        flags: dict[str, Route] = {}
        for _ in range(_MOST_ROUNDS):
            try:
                later = self._paths_after(changes, flags)
                used = flags.keys() & self.merged(later)[0].weights if flags else ()
            except _Read as read:
                return read.route
            except (ExportError, CannotCarry):
                break
            if used:
                return flags[min(used)]
            if not _failures(later) <= _failures(leaves):
                break  # code without hooks fails on an unknown value, and does not say on which
            if self.caller.plan.variables.routes and _failures(later) < _failures(leaves):
                # A path may have failed only since it found None where the first call leaves something.
                unset = (route for route in changes if _is_unset(self.caller.plan.snapshot.at(route)))
                if (route := next((each for each in unset if each not in self._tested), None)) is not None:
                    return route
            known = [*changes, *cached]
            new = {
                route: found  # a later call may change a place that the first leaves as it was
                for route, found in _changes_in(later).items()
                if not any(leads_through(route, each) or leads_through(each, route) for each in known)
            }
            if not new:
                return None
            changes = {**changes, **new}
        return next(iter(changes))

    def _paths_after(self, changes: Changes, flags: dict[str, Route]) -> list[Leaf]:
        """Trace the model with an unknown value in each changed place."""

        def hide(tracer: Tracer) -> None:
            tracer.has_deferred = tracer.has_symbolic_keys = True
            RemovableHandle.next_id += _MOST_HOOKS  # a later call's hooks do not replace an earlier one's
            for route in sorted(changes, key=len):
                unknown = (
                    _Tested(tracer, route, flags) if route in self._tested else _LeftBehind(tracer, route)
                )
                is_whole = all(isinstance(change.value, Contents) for _, change in changes[route])
                _hide(self.caller.plan.snapshot, route, unknown, only_contents=is_whole)

        self.caller.before_call = hide
        try:
            return explore(
                self.caller, dataclasses.replace(self.exploration, guards=[], paths={}, forbidden={})
            )
        finally:
            self.caller.before_call = None


def _are_alike(key: Any, other: Any) -> bool:
    return key == other or type(key) is type(other) is TensorKey


def _is_unset(value: Any) -> bool:
    return value is None or value is ABSENT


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
        if isinstance(value, np.ndarray | bytearray):
            return [np.asarray(value).tobytes()]
        return [id(value), *map(id, entries(value).values())] if value is not ABSENT else []

    def follow(frame: FrameType, event: str, argument: Any) -> Any:
        file = frame.f_code.co_filename
        if found or not is_model_file(file) or file == "<string>":  # which is generated code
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
