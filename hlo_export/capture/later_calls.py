"""Making sure that what a call leaves in the model is carried, or cannot change what a later call gives.

The paths are traced again with an unknown value in each changed place. If none is read, the changes do not
matter, whatever the calls before were. What is read is a cache, if it passes `caches.py`, or else state.
With several methods, the later call and the earlier ones may be of any of them.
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
from hlo_export.capture.exploration import explore, traced
from hlo_export.capture.leaves import Leaf
from hlo_export.capture.methods import Method, leaves_of
from hlo_export.capture.places import ABSENT, Route, TensorKey, entries, leads_through, name_of, refill
from hlo_export.capture.snapshot import Contents, Snapshot
from hlo_export.capture.state import StatePlan
from hlo_export.capture.tracing.frames import is_model_file, model_stack
from hlo_export.capture.tracing.signals import Signal
from hlo_export.capture.tracing.tracer import Tracer
from hlo_export.capture.tracing.unknown import Unknown
from hlo_export.capture.variables import CannotCarry
from hlo_export.errors import CaptureError, ExportError
from lowering.aten.fx.locations import source_file
from lowering.ir import Location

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


class LaterCalls:
    def __init__(
        self,
        plan: StatePlan,
        methods: Sequence[Method],
        weights_of: Callable[[Method, Sequence[Leaf]], Collection[str]],
    ) -> None:
        """`weights_of` names the constants that are left once some paths are merged."""
        self.plan = plan
        self.methods = methods
        self.weights_of = weights_of
        self.running = methods[0]  # to which an error belongs
        self._tested: set[Route] = set()  # the places that hold a `_Tested`
        self._optional: set[Route] = set()  # those that may yet pass as a cache
        self._later_changes: dict[Route, Any] = {}  # those that a first call leaves as they were

    @property
    def changed(self) -> list[Route]:
        """The places that some call changes, but for those of the state."""
        return [*_changes_in(leaves_of(self.methods)), *self._later_changes]

    def explore(self) -> None:
        """Give each method the paths of a call that may come after any others."""
        plan = self.plan
        self._explore()
        writers: dict[Route, tuple[Method, Leaf]] = {}  # a path that changes each place
        while True:
            for method in self.methods:
                for route, found in _changes_in(method.leaves).items():
                    writers.setdefault(route, (method, found[0][0]))
            if not (routes := self._more_state()):
                if any(method.is_outdated for method in self.methods):
                    self._explore(first=[])
                    continue
                return self._require_paths()
            carried = plan.variables
            first_path = next((method, leaf) for method in self.methods for leaf in method.leaves)
            try:
                self._carry(routes)
            except CannotCarry as obstacle:
                route, reason = obstacle.route, obstacle.reason
            else:
                if routes[0] in writers and plan.variables.stays_empty(routes[0]):
                    raise _refusal(routes[0][:-1], "it gets a new key in each call", *writers[routes[0]])
                continue
            if self._tested.issuperset(routes):
                plan.carry([])
                self._refuse_writers(route, _refusal(route, reason, *writers.get(route, first_path)))
            else:
                self._tested.update(routes)
                plan.variables = carried
                self._explore()

    def _explore(self, first: Sequence[Method] | None = None) -> None:
        """Trace these methods, by default all, and then any whose paths are for another state."""
        pending = list(self.methods if first is None else first)
        while pending := pending or [method for method in self.methods if method.is_outdated][:1]:
            self.running = pending.pop(0)
            self.running.explore()

    def _require_paths(self) -> None:
        for method in self.methods:
            if method.error is not None:
                self.running = method
                raise method.error

    def _refuse_writers(self, route: Route, error: CaptureError) -> None:
        """Let the paths that change a place end in `error`."""
        self.plan.refused[route] = error
        for method in self.methods:
            method.exploration.keeps_paths_apart = True
        self._explore()
        if not any(leaf.error is error for leaf in leaves_of(self.methods)):  # only a later call changes it
            raise error

    def _carry(self, routes: Sequence[Route]) -> None:
        """Trace the paths with some of `routes` as state too. Raises `CannotCarry` if none can be."""
        plan = self.plan
        carried = plan.variables.routes
        while True:
            try:
                plan.carry([*carried, *routes])
                self._explore()
                break
            except CannotCarry as obstacle:
                if obstacle.route not in routes or len(routes) == 1:
                    raise
                routes = [each for each in routes if each != obstacle.route]  # which the others may not need
            except ExportError as error:
                raise CannotCarry(routes[0], f"as state, {str(error).splitlines()[0]}") from None
        graphs = (leaf.outcome.b.main for leaf in leaves_of(self.methods) if leaf.outcome)
        if routes[0] in self._optional - self._tested and any(map(plan.variables.decide_a_shape, graphs)):
            raise CannotCarry(routes[0], "a shape would depend on it")

    def _more_state(self) -> list[Route]:
        """Return some changed places that must be carried, or none if the paths are right as they are."""
        changes = _changes_in(leaves_of(self.methods))
        self._later_changes = {}
        for method in self.methods:
            self.running = method
            if routes := self._state_among(method, changes):
                return routes
        # One method may read what only a later call of another changes.
        seen = 0
        while len(self.methods) > 1 and seen < len(self._later_changes):
            seen = len(self._later_changes)
            for method in self.methods:
                self.running = method
                if routes := self._state_among(method, {**changes, **self._later_changes}):
                    return routes
        return []

    def _state_among(self, method: Method, changes: Changes) -> list[Route]:
        """Return some of these places, if `method` reads them and they are no cache."""
        if method.error is not None:
            return self._awaited(method, changes)
        unknown = dict(changes)
        cached: list[Route] = []
        while unknown and (route := self._first_read(method, unknown, cached)) is not None:
            if not cached:
                cached = self._caches_of(method)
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
        return cached if cached and not self._change_no_result(method, cached) else []

    def _awaited(self, method: Method, changes: Changes) -> list[Route]:
        """Return a place that another method changes, and for lack of which this one may fail."""
        try:
            if changes:
                self._paths_after(method, changes, {})
        except _Read as read:
            return [read.route]
        except (ExportError, CannotCarry):
            pass
        return []

    def _caches_of(self, method: Method) -> list[Route]:
        """Return the places that `method` fills itself, and that look like a cache to all who do."""
        found = list(_changes_in(method.leaves))
        for each in self.methods:
            changes = _changes_in(each.leaves)
            if changes.keys() & found:
                passed = caches.candidates(changes, each.exploration, each.leaves, each.runs)
                found = [route for route in found if route in passed or route not in changes]
        return found

    def _change_no_result(self, method: Method, cached: Sequence[Route]) -> bool:
        if not caches.change_no_result(cached, method.caller, method.exploration, method.leaves, method.runs):
            return False
        return all(caches.outlast(method, other) for other in self.methods if other is not method)

    def _first_read(self, method: Method, changes: Changes, cached: Sequence[Route]) -> Route | None:
        """Return a changed place that a later call reads, or None if no path reads any."""
        plan, leaves = self.plan, method.leaves
        flags: dict[str, Route] = {}
        for _ in range(_MOST_ROUNDS):
            try:
                later = self._paths_after(method, changes, flags)
                used = flags.keys() & self.weights_of(method, later) if flags else ()
            except _Read as read:
                return read.route
            except (ExportError, CannotCarry):
                break
            if used:
                return flags[min(used)]
            if not _failures(later) <= _failures(leaves):
                break  # code without hooks fails on an unknown value, and does not say on which
            if plan.variables.routes and _failures(later) < _failures(leaves):
                # A path may have failed only since it found None where the first call leaves something.
                unset = (route for route in changes if _is_unset(plan.snapshot.at(route)))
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
            self._later_changes |= new
        return next(iter(changes))

    def _paths_after(self, method: Method, changes: Changes, flags: dict[str, Route]) -> list[Leaf]:
        """Trace the model with an unknown value in each changed place."""

        def hide(tracer: Tracer) -> None:
            tracer.has_deferred = tracer.has_symbolic_keys = True
            RemovableHandle.next_id += _MOST_HOOKS  # a later call's hooks do not replace an earlier one's
            for route in sorted(changes, key=len):
                unknown = (
                    _Tested(tracer, route, flags) if route in self._tested else _LeftBehind(tracer, route)
                )
                is_whole = all(isinstance(change.value, Contents) for _, change in changes[route])
                _hide(self.plan.snapshot, route, unknown, only_contents=is_whole)

        method.caller.before_call = hide
        try:
            return explore(
                method.caller, dataclasses.replace(method.exploration, guards=[], paths={}, forbidden={})
            )
        finally:
            method.caller.before_call = None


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
        if leaf.error and leaf.guards:  # a trace that joins this path leaves only a constraint there
            found.add(leaf.guards[-1].location)
    return found


def _hide(snapshot: Snapshot, route: Route, unknown: Unknown, only_contents: bool) -> None:
    if any(isinstance(snapshot.at(route[:length]), Unknown) for length in range(len(route))):
        return
    old = snapshot.at(route)
    if only_contents and not isinstance(old, np.ndarray | bytearray) and hasattr(old, "clear"):
        refill(old, {**entries(old), unknown: unknown})  # it keeps its identity, and has an unknown rest
    elif not snapshot.put(route, unknown):
        unknown.read()


def _refusal(route: Route, reason: str, method: Method, writer: Leaf) -> CaptureError:
    opening = (
        f"each call changes {name_of(route)}, which a later call reads and which cannot be carried: {reason}"
    )
    return CaptureError("\n  ".join([opening, *_writing_line(route, method, writer).excerpt(), _ADVICE]))


def _writing_line(route: Route, method: Method, writer: Leaf) -> Location:
    """Trace a path that changes the place once more, and look at the place after each line."""
    snapshot = method.caller.plan.snapshot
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
        traced(method.caller, dataclasses.replace(method.exploration, guards=[], paths={}), writer.guards)
    except (ExportError, Signal):
        pass
    finally:
        sys.settrace(previous)
    return found[0] if found else Location()
