"""Telling a cache from state, among the places that a later call reads.

A cache holds only functions of the sizes, stays as it is when a call is repeated, and changes no result. For
the last of these, the model makes one call and is then traced again. Its paths show at which sizes it treats
the cache differently, and eager PyTorch must give the same on each, with the cache and without it.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from hlo_export.capture.assembly import Change
from hlo_export.capture.calls import Caller
from hlo_export.capture.eager import undone
from hlo_export.capture.exploration import FEW_PATHS, leaves_up_to
from hlo_export.capture.leaves import Leaf
from hlo_export.capture.runs import Runs, conditions_on_dims
from hlo_export.capture.snapshot import PLAIN, Contents, Route, Snapshot, entries, reachable, refill
from hlo_export.capture.state import StatePlan
from hlo_export.capture.stored import StoredTensors
from hlo_export.capture.tracing.call_log import Point
from hlo_export.capture.tracing.guards import Exploration
from hlo_export.capture.tracing.signals import Signal
from hlo_export.capture.tracing.watcher import Watcher
from hlo_export.capture.variables import Variables
from hlo_export.errors import ExportError
from lowering.aten.internals import pytree
from shape_inference import SizeEnv, ne, symbol
from shape_inference.conditions import holds
from shape_inference.regions import Region

_MOST_FIRST_CALLS = 4
_SIZES_IN_A_ROW = 12  # for a cache that has several entries, and that counts them


def candidates(
    changes: Mapping[Route, Sequence[tuple[Leaf, Change]]],
    exploration: Exploration,
    leaves: Sequence[Leaf],
    runs: Runs,
) -> list[Route]:
    """Return the places that hold only functions of the sizes, and that a repeated call leaves alone."""
    of_sizes = [
        route for route, found in changes.items() if not any(change.depends_on_values for _, change in found)
    ]
    points = runs.points_on(exploration, leaves)
    for point in points if of_sizes else ():
        here = [leaf for leaf in leaves if leaf.outcome and _takes(leaf, point)]
        for route in list(of_sizes):
            kinds = {getattr(leaf.outcome.changes.get(route), "plain_parts", None) for leaf in here}
            if len(kinds) > 1:  # a test on values decides it
                of_sizes.remove(route)
    for point in _writing_points(of_sizes, points, runs):
        with undone(runs.snapshot), contextlib.suppress(Exception):
            states = []
            for _ in range(2):
                runs.call(runs.inputs(point))
                states.append({route: _parts(runs.snapshot, route) for route in of_sizes})
            of_sizes = [route for route in of_sizes if _are_same(states[0][route], states[1][route])]
    return of_sizes


def _takes(leaf: Leaf, point: Point) -> bool:
    return all(holds(condition, point) for condition in conditions_on_dims(leaf.guards))


def _parts(snapshot: Snapshot, route: Route) -> list[Any]:
    value = snapshot.at(route)
    if isinstance(value, np.ndarray):
        return [value.copy()]
    parts = reachable(value.copy() if snapshot.has(value) and hasattr(value, "copy") else value, snapshot)
    return [x if isinstance(x, (*PLAIN, torch.Tensor, np.ndarray)) else type(x) for x in parts]


def _writing_points(routes: Collection[Route], points: Sequence[Point], runs: Runs) -> list[Point]:
    """Return a few of `points` at which a call changes `routes`, with one for each set of them."""
    groups: dict[frozenset[Route], list[Point]] = {}
    for point in points if routes else ():
        if changed := frozenset(runs.at(point).changes.keys() & routes):
            groups.setdefault(changed, []).append(point)
    ordered = [group[0] for group in groups.values()] + [x for group in groups.values() for x in group[1:]]
    return ordered[: max(_MOST_FIRST_CALLS, len(groups))]


def change_no_result(
    routes: Sequence[Route], caller: Caller, exploration: Exploration, leaves: Sequence[Leaf], runs: Runs
) -> bool:
    points = runs.points_on(exploration, leaves)
    firsts = _writing_points(routes, points, runs)
    if not set(routes) <= {route for point in firsts for route in runs.at(point).changes}:
        return False  # no eager run writes it, so nothing is known of it

    def state() -> list[Any]:
        carried = [runs.snapshot.current(name) for name in caller.plan.names]
        return pytree.tree_leaves(
            carried + [runs.snapshot.at(route) for route in caller.plan.variables.routes]
        )

    agree = functools.partial(_agree, runs, _emptying(runs.snapshot, routes), state)
    for first in firsts:
        with undone(runs.snapshot):
            runs.call(runs.inputs(first))
            if not all(agree(point) for point in _distinct([first, *points])):
                return False
            if len(exploration.paths) <= FEW_PATHS:
                seconds = _points_after(first, caller, exploration, runs)
                if not all(agree(point) for point in seconds):
                    return False
    outcomes = [leaf.outcome for leaf in leaves if leaf.outcome]
    changes = [outcome.changes[route] for outcome in outcomes for route in routes if route in outcome.changes]
    has_entries = any(isinstance(change.value, Contents) for change in changes) or len(firsts) > 2
    with undone(runs.snapshot):
        for point in _row_of_sizes(firsts[-1], runs) if has_entries else ():
            if not agree(point):
                return False
            with contextlib.suppress(Exception):
                runs.call(runs.inputs(point))
    return True


def _distinct(points: Sequence[Point]) -> list[Point]:
    return list({tuple(point.items()): point for point in points}.values())


def _emptying(snapshot: Snapshot, routes: Sequence[Route]) -> Callable[[], None]:
    """Return a function that puts back what these places hold now."""
    saved = [(route, snapshot.at(route)) for route in routes]
    contents = [(value, dict(entries(value))) for _, value in saved if isinstance(value, list | dict | set)]
    arrays = [(value, value.copy()) for _, value in saved if isinstance(value, np.ndarray)]

    def empty() -> None:
        for route, value in saved:
            snapshot.put(route, value)
        for value, items in contents:
            refill(value, items)
        for array, values in arrays:
            array[...] = values

    return empty


def _agree(runs: Runs, empty: Callable[[], None], state: Callable[[], list[Any]], point: Point) -> bool:
    """Whether the next call gives the same at `point` if the cache is emptied first."""
    snapshot = Snapshot(runs.model, within=runs.snapshot)
    results = []
    for is_emptied in (False, True):
        with undone(snapshot):
            if is_emptied:
                empty()
            inputs = runs.inputs(point, seed=1)
            try:
                outputs = pytree.tree_leaves((runs.call(inputs), inputs))
            except Exception:
                return not is_emptied or runs.at(point).error is not None  # eager has no result to give
            results.append([x.clone() if torch.is_tensor(x) else x for x in (*outputs, *state())])
    return _are_same(*results)


def _are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(_is_same, first, second))


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.array_equal(first, second)
    if not (torch.is_tensor(first) and torch.is_tensor(second)):
        return repr(first) == repr(second)
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if not (first.is_floating_point() or first.is_complex()) or not first.numel():
        return torch.equal(first, second)
    rounding = 100 * torch.finfo(first.dtype).eps  # a longer table may be computed by another kernel
    scale = float(first.abs().nan_to_num(0, 0, 0).max())
    return torch.allclose(first, second, rtol=0, atol=min(rounding, 0.01) * scale, equal_nan=True)


def _points_after(first: Point, caller: Caller, exploration: Exploration, runs: Runs) -> list[Point]:
    """Trace the model as a call at `first` has left it. Return sizes on each path, if possible other ones."""
    if not first:
        return []
    snapshot = Snapshot(runs.model, within=runs.snapshot)
    session = dataclasses.replace(caller.session, snapshot=snapshot, watcher=Watcher(snapshot.add_globals))
    plan = StatePlan(snapshot, StoredTensors(snapshot.tensors), Variables(snapshot))
    later = dataclasses.replace(exploration, joins_submodules=False, guards=[], paths={})
    with contextlib.suppress(ExportError, Signal):  # the paths so far are still worth trying
        leaves_up_to(4 * FEW_PATHS, Caller(runs.model, caller.declared, plan, session), later)
    region = Region(SizeEnv(exploration.dims))
    points = []
    for conditions in dict.fromkeys(map(conditions_on_dims, later.paths.values())):
        points.append(region.smallest_point(*conditions))
        points += [region.nearest_point(first, *conditions, ne(symbol(name), n)) for name, n in first.items()]
    return _distinct([point for point in points if point is not None and runs.is_affordable(point)])


def _row_of_sizes(start: Point, runs: Runs) -> list[Point]:
    """Return sizes that grow from `start`, and then the first ones again."""
    dims = runs.declared.dims
    steps = range(_SIZES_IN_A_ROW)
    row = _distinct([{name: dims[name].nearest(n + step) for name, n in start.items()} for step in steps])
    return [point for point in (*row, *row[:2]) if runs.is_affordable(point)]
