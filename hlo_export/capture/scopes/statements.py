"""The hooks of `rewinding.py`, which run the scopes that lie inside a function: statements, and loops.

A statement whose tests make the paths multiply is joined where its paths meet again. If they leave unlike
things in a variable, they are joined at the first place where nothing reads that any more.
"""

import dataclasses
from collections.abc import Generator, Iterable
from types import FrameType
from typing import Any

from hlo_export.capture.scopes.loops import by_candidates, rolled
from hlo_export.capture.scopes.part_loops import packed
from hlo_export.capture.scopes.scope import Ending, Scope, Unlike
from hlo_export.capture.tracing.flow import Handler, Point
from hlo_export.capture.tracing.rewinding import assign_variables
from hlo_export.capture.tracing.sequences import Rounds
from hlo_export.capture.tracing.signals import CannotJoin, running
from hlo_export.capture.tracing.tracer import Tracer
from hlo_export.capture.tracing.watcher import paused

_UNBOUND = object()  # a frame cannot be made to forget a variable, so it gets this


@dataclasses.dataclass
class _Running:
    """A scope whose piece goes from one point of a frame to another."""

    frame: FrameType
    start: Point
    end: int
    variables: dict[str, Any]  # which the scope sees in place of the frame's
    runs: Generator[Any, Ending, Ending]
    rounds: Rounds | None = None

    def advance(self, tracer: Tracer, ending: Ending | None) -> bool:
        """Tell the scope how a run ended. Return whether the frame goes back to the start."""
        if ending is not None:
            self.variables.update(_variables_of(self.frame, self.start.flow.live_at(self.end)))
        try:
            with paused():
                item = self.runs.send(ending)  # type: ignore[arg-type]
        except StopIteration as stop:
            tracer.running_scopes.pop()
            if stop.value.error is not None:
                if ending is None or ending.error is not stop.value.error:
                    raise stop.value.error from None
                return False
            goes_back = False
        except BaseException:
            tracer.running_scopes.pop()
            raise
        else:
            goes_back = True
        if self.rounds is not None:
            self.rounds.hand_out([item] if goes_back else [])
        onward = self.start if goes_back else Point(self.start.flow, self.end)
        now = _variables_of(self.frame, onward.flow.live_at(onward.index))
        wanted = {name: self.variables[name] for name in now}
        assign_variables(self.frame, {name: x for name, x in wanted.items() if x is not now[name]})
        # An error that a scope has taken in leaves the frame nowhere, so it needs a place to go on from.
        tracer.target = onward, goes_back
        return goes_back or (ending is not None and ending.error is not None)


def _variables_of(frame: FrameType, names: Iterable[str]) -> dict[str, Any]:
    found = frame.f_locals
    return {name: found.get(name, _UNBOUND) for name in sorted(names)}


def _at_point(point: Point, frame: FrameType, container: Any, iterator: Any) -> bool:
    if (tracer := running.tracer) is None:
        return False
    scopes = tracer.running_scopes
    while scopes and scopes[-1].frame is frame and scopes[-1].end == point.index:
        if scopes[-1].advance(tracer, Ending()):
            return True
    if any(each.frame is frame and each.end == point.index for each in scopes):
        raise CannotJoin(scopes[-1].start.site)  # it would end after one that began before it
    if point.is_loop and type(iterator) is Rounds and iterator.is_new:
        _start_loop(tracer, point, frame, container, iterator)
    elif point.index in point.flow.statements and point.flow.key in tracer.exploration.joined_lines:
        _start_statement(tracer, point, frame, container)
    return False


def _escape(handler: Handler | None, depth: int, frame: FrameType, error: BaseException) -> bool:
    """`error` is leaving a block of that `depth`, on its way to `handler`."""
    if (tracer := running.tracer) is None:
        return False
    scopes = tracer.running_scopes
    while scopes and scopes[-1].frame is frame and scopes[-1].start.depth == depth:
        start = scopes[-1].start
        if handler not in start.flow.handlers_around(start.index):  # which lies inside the piece
            break
        if scopes[-1].advance(tracer, Ending(error=error)):
            return True
    return False


def _target(point: Point, is_behind_hook: bool, frame: FrameType) -> bool:
    """A frame goes back to behind the hook of a scope's start, and on to the hook of its end."""
    return running.tracer is not None and running.tracer.target == (point, is_behind_hook)


HOOKS: dict[str, Any] = {"point": _at_point, "escape": _escape, "target": _target}


def _start_loop(tracer: Tracer, point: Point, frame: FrameType, container: Any, rounds: Rounds) -> None:
    consumer = tracer.consumers.get(frame)
    if not tracer.can_join(point.site) or not point.flow.stays_between(
        point.index, point.index, consumer is not None
    ):
        return
    variables = _variables_of(frame, point.flow.live_at(point.index))
    loop = by_candidates if rounds.items.candidates else packed if rounds.items.splits else rolled
    runs = loop(tracer, point.site, rounds.items, (variables, container, consumer))
    tracer.running_scopes.append(_Running(frame, point, point.index, variables, runs, rounds))
    tracer.running_scopes[-1].advance(tracer, None)


def _start_statement(tracer: Tracer, point: Point, frame: FrameType, container: Any) -> None:
    flow, exploration = point.flow, tracer.exploration
    if exploration.joined_lines[flow.key].isdisjoint(flow.lines_of(point.index)):
        return
    if not (exploration.joins_paths and tracer.can_join(point.site) and flow.meeting_points(point.index)):
        return
    end = exploration.meeting_points.get(point.site, flow.meeting_points(point.index)[0])
    variables = dict.fromkeys(sorted(flow.live_at(end)), _UNBOUND) | _variables_of(
        frame, flow.live_at(point.index)
    )
    runs = _joined(tracer, point, end, variables, container)
    tracer.running_scopes.append(_Running(frame, point, end, variables, runs))
    tracer.running_scopes[-1].advance(tracer, None)


def _joined(
    tracer: Tracer, point: Point, end: int, variables: dict[str, Any], container: Any
) -> Generator[Any, Ending, Ending]:
    try:
        return (yield from Scope(tracer, point.site, (variables, container)).joined())
    except Unlike as unlike:
        names = {place.key for place in unlike.places if place.holder is variables}
        ends = point.flow.meeting_points(point.index)
        for later in ends[ends.index(end) + 1 :] if 0 < len(names) == len(unlike.places) else ():
            if names.isdisjoint(point.flow.live_at(later)):
                tracer.exploration.meeting_points[point.site] = later
                raise CannotJoin from None
    # The paths stay apart only this time. A sum that starts as 0 is a tensor on each path of a later round.
    return (yield None)
