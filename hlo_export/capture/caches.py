"""Telling a cache from state, among the places that a later call reads.

A cache holds only functions of the sizes, stays as it is when a call is repeated, and changes no result. For
the last of these, the model makes one call and is then traced again. Its paths show at which sizes it treats
the cache differently, and eager PyTorch must give the same on each, with the cache and without it.
A workspace is a cache whose tensors hold a call's values, which the next call overwrites unread.
"""

import array
import contextlib
import dataclasses
import itertools
import random
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from hlo_export.capture import trees
from hlo_export.capture.assembly import Change
from hlo_export.capture.calls import Caller
from hlo_export.capture.eager import undone
from hlo_export.capture.exploration import FEW_PATHS, leaves_up_to
from hlo_export.capture.leaves import Leaf
from hlo_export.capture.methods import Method
from hlo_export.capture.places import PLAIN, Route, entries, leads_through, refill
from hlo_export.capture.runs import Runs, conditions_on_dims
from hlo_export.capture.snapshot import Contents, Snapshot, reachable
from hlo_export.capture.state import StatePlan
from hlo_export.capture.stored import StoredTensors
from hlo_export.capture.tracing import randomness
from hlo_export.capture.tracing.call_log import Point
from hlo_export.capture.tracing.deferred import nested_members
from hlo_export.capture.tracing.guards import Exploration
from hlo_export.capture.tracing.numbers import Number
from hlo_export.capture.tracing.signals import Signal
from hlo_export.capture.tracing.tensors import Traced
from hlo_export.capture.tracing.watcher import Watcher
from hlo_export.capture.variables import Variables
from hlo_export.errors import ExportError
from lowering.ir import RuntimeScalar, Tensor, inputs_of
from shape_inference import SizeEnv, evaluate, names_in, ne, symbol
from shape_inference.conditions import holds
from shape_inference.regions import Region

Changes = Mapping[Route, Sequence[tuple[Leaf, Change]]]

_MOST_FIRST_CALLS = 4
_SIZES_IN_A_ROW = 12  # for a cache that has several entries, and that counts them
_MOST_CHEAP_OPS, _MOST_CHEAP_ELEMENTS = 1000, 1 << 20  # of an eager run that can be repeated freely


def candidates(
    changes: Changes,
    exploration: Exploration,
    leaves: Sequence[Leaf],
    runs: Runs,
) -> list[Route]:
    """Return the places that hold only functions of the sizes, and that a repeated call leaves alone."""
    may_be_traced = len(exploration.paths) <= FEW_PATHS and bool(exploration.dims)
    of_sizes = [
        route
        for route, found in changes.items()
        if all(not change.depends_on_values or _is_workspace(change, may_be_traced) for _, change in found)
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


def _members(change: Change) -> list[Any]:
    return list(nested_members(change.value.value if isinstance(change.value, Contents) else change.value))


def _is_workspace(change: Change, may_be_traced: bool) -> bool:
    """One of a fixed shape is better carried, which needs no check."""
    has_open_shape = any(names_in(*x.content.step.shape) for x in _members(change) if isinstance(x, Traced))
    return change.is_workspace and may_be_traced and has_open_shape


def bare_numbers(cached: Sequence[Route], changes: Changes) -> list[Route]:
    """Return the cached places of each object that keeps sizes in them, and no table."""
    kinds: dict[Route, set[type]] = {}
    for route in cached:
        values = nested_members([change.value for _, change in changes[route]])
        kinds.setdefault(_holder(route), set()).update(
            {*map(type, values)} - {list, tuple, torch.Size, *PLAIN}
        )
    bare = [holder for holder, found in kinds.items() if found and all(issubclass(x, Number) for x in found)]
    return [route for route in cached if _holder(route) in bare]


def _holder(route: Route) -> Route:
    """The items of a tuple, such as the last input's shape, belong to the object that has the tuple."""
    while len(route) > 1 and type(route[-1]) is int:
        route = route[:-1]
    return route[:-1]


def _takes(leaf: Leaf, point: Point) -> bool:
    return all(holds(condition, point) for condition in conditions_on_dims(leaf.guards))


def _parts(snapshot: Snapshot, route: Route) -> list[Any]:
    value = snapshot.at(route)
    if isinstance(value, np.ndarray):
        return [value.copy()]
    if isinstance(value, bytearray | array.array):
        return [bytes(value)]
    parts = reachable(value.copy() if snapshot.has(value) and hasattr(value, "copy") else value, snapshot)
    return [x if isinstance(x, (*PLAIN, torch.Tensor, np.ndarray)) else type(x) for x in parts]


def _written_at(point: Point, routes: Collection[Route], runs: Runs) -> frozenset[Route]:
    """An eager run changes one entry of a table where a trace, with a size as the key, changes the table."""
    changed = runs.at(point).changes
    places = {route: route[:-1] if route[-1] == "__dict__" else route for route in routes}
    return frozenset(route for route in routes if any(leads_through(each, places[route]) for each in changed))


def _writing_points(routes: Collection[Route], points: Sequence[Point], runs: Runs) -> list[Point]:
    """Return a few of `points` at which a call changes `routes`, with one for each set of them."""
    groups: dict[frozenset[Route], list[Point]] = {}
    for point in points if routes else ():
        if changed := _written_at(point, routes, runs):
            groups.setdefault(changed, []).append(point)
    ordered = [group[0] for group in groups.values()] + [x for group in groups.values() for x in group[1:]]
    return ordered[: max(_MOST_FIRST_CALLS, len(groups))]


def change_no_result(
    routes: Sequence[Route], caller: Caller, exploration: Exploration, leaves: Sequence[Leaf], runs: Runs
) -> bool:
    """Whether each call that is tried gives the same after other calls as it does without them."""
    points, spread = runs.points_on(exploration, leaves), _cheap_points(leaves, runs)
    firsts = _writing_points(routes, points, runs)
    has_many_forms = len(firsts) > 2
    firsts = _distinct(firsts + [point for point in spread if _written_at(point, routes, runs)])
    if not set(routes) <= {route for point in firsts for route in _written_at(point, routes, runs)}:
        return False  # no eager run writes it, so nothing is known of it
    carried = _carried(caller.plan)
    outcomes = [leaf.outcome for leaf in leaves if leaf.outcome]
    changes = [(route, each.changes[route]) for each in outcomes for route in routes if route in each.changes]
    workspaces = [route for route, change in changes if change.is_workspace]
    for first in firsts:
        with undone(runs.snapshot):
            _call(runs, first)
            seconds = [first, *points, *spread]
            if len(exploration.paths) <= FEW_PATHS:
                if (found := _points_after(first, workspaces, caller, exploration, runs)) is None:
                    return False
                seconds += found
            if not all(_agree(runs, carried, point) for point in _distinct(seconds)):
                return False
    has_entries = has_many_forms or any(isinstance(change.value, Contents) for _, change in changes)
    row = _row_of_sizes(firsts[0], runs) if has_entries else []
    row += random.Random(0).sample(spread * 3, 3 * len(spread))
    with undone(runs.snapshot):
        for point in row:
            if not _agree(runs, carried, point):
                return False
            _call(runs, point)
    return True


def outlast(method: Method, other: Method) -> bool:
    """Whether the caches change no result of `method` after `other`, which may fill or clear them."""
    runs, carried = method.runs, _carried(method.caller.plan)
    points = _distinct(
        [*runs.points_on(method.exploration, method.leaves), *_cheap_points(method.leaves, runs)[:2]]
    )
    between = [
        *other.runs.points_on(other.exploration, other.leaves),
        *_cheap_points(other.leaves, other.runs)[:2],
    ]
    for point, is_first in itertools.product(_distinct(between), (True, False)):
        with undone(runs.snapshot):
            if not is_first:
                _call(runs, points[-1])
            _call(other.runs, point)
            if not all(_agree(runs, carried, each) for each in points):
                return False
    return True


def _carried(plan: StatePlan) -> list[Route]:
    return [*map(plan.snapshot.route_of, plan.state - plan.others), *plan.variables.routes]


def _call(runs: Runs, point: Point) -> None:
    with contextlib.suppress(Exception):
        runs.call(runs.inputs(point))


def _distinct(points: Sequence[Point]) -> list[Point]:
    return list({tuple(point.items()): point for point in points}.values())


def _cheap_points(leaves: Sequence[Leaf], runs: Runs) -> list[Point]:
    """Return sizes from all over the ranges, as far as an eager run there costs next to nothing."""
    dims = runs.declared.dims
    graphs = [leaf.outcome.b.main for leaf in leaves if leaf.outcome]
    counts = [x.numel for graph in graphs for op in graph.ops for x in op.results]
    if len(counts) > _MOST_CHEAP_OPS * len(graphs):
        return []
    counts = [count for count in counts if names_in(count) <= dims.keys()]
    for bits in range(16, 0, -1):
        top = {name: dim.nearest(2**bits) for name, dim in dims.items()}
        if sum(evaluate(count, top) for count in counts) <= _MOST_CHEAP_ELEMENTS * len(graphs):
            break
    else:
        return []
    generator = random.Random(0)
    columns = []
    for name, dim in dims.items():
        sizes = range(dim.nearest(1), top[name] + 1)
        between = generator.sample(sizes, min(len(sizes), 8))
        columns.append([sizes[0], sizes[-1], *(between * 8)[:8]])
    return _distinct([dict(zip(dims, row, strict=True)) for row in zip(*columns, strict=True)])


def _forget(snapshot: Snapshot, carried: Sequence[Route]) -> None:
    """Take back all that the calls so far have left, except in these places and in random generators."""
    values = [snapshot.at(route) for route in carried]
    contents = [(x, dict(entries(x))) for x in nested_members(values) if isinstance(x, list | dict | deque)]
    states = [randomness.state_of(generator) for generator in snapshot.generators]
    snapshot.restore()
    for route, value in zip(carried, values, strict=True):
        snapshot.put(route, value)
    for container, items in contents:
        refill(container, items)
    for generator, state in zip(snapshot.generators, states, strict=True):
        randomness.set_state(generator, state)


def _agree(runs: Runs, carried: Sequence[Route], point: Point) -> bool:
    """Whether the next call gives the same at `point` if all but the carried state is forgotten first."""
    snapshot = Snapshot(runs.snapshot.root, within=runs.snapshot)
    results = []
    for forgets in (False, True):
        with undone(snapshot):
            if forgets:
                _forget(runs.snapshot, carried)
            inputs = runs.inputs(point, seed=1)
            try:
                outputs = runs.call(inputs)
            except Exception:
                return not forgets or runs.at(point).error is not None  # eager has no result to give
            found = trees.leaves((outputs, inputs, [runs.snapshot.at(route) for route in carried]))
            results.append([x.clone() if torch.is_tensor(x) else x for x in found])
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


def _points_after(
    first: Point, workspaces: Sequence[Route], caller: Caller, exploration: Exploration, runs: Runs
) -> list[Point] | None:
    """Trace the model as a call at `first` has left it. Return sizes on each path, if possible other ones.

    Return None if a path may read what that call wrote to one of `workspaces`.
    """
    if not first:
        return []
    snapshot = Snapshot(runs.snapshot.root, within=runs.snapshot)
    session = dataclasses.replace(caller.session, snapshot=snapshot, watcher=Watcher(snapshot.add_globals))
    plan = StatePlan(snapshot, StoredTensors(snapshot.tensors), Variables(snapshot))
    routes = {name: snapshot.route_of(name) for name in snapshot.tensors}
    stale = {name for name in routes if any(leads_through(routes[name], each) for each in workspaces)}
    plan.state, plan.written = set(stale), set(stale)  # so that their values are not known
    later = dataclasses.replace(exploration, joins_scopes=False, guards=[], paths={})
    leaves: list[Leaf] = []
    with contextlib.suppress(ExportError, Signal):  # the paths so far are still worth trying
        leaves = leaves_up_to(4 * FEW_PATHS, Caller(runs.model, caller.declared, plan, session), later)
    if workspaces and not (stale and leaves and all(_ignores(leaf, stale) for leaf in leaves)):
        return None
    region = Region(SizeEnv(exploration.dims))
    points = []
    for conditions in dict.fromkeys(map(conditions_on_dims, later.paths.values())):
        points.append(region.smallest_point(*conditions))
        points += [region.nearest_point(first, *conditions, ne(symbol(name), n)) for name, n in first.items()]
    return _distinct([point for point in points if point is not None and runs.is_affordable(point)])


def _ignores(leaf: Leaf, stale: Collection[str]) -> bool:
    """Whether nothing that a path gives or tests comes from the old values of these state tensors."""
    if (outcome := leaf.outcome) is None:
        return False
    graph = outcome.b.main
    parameters = dict(zip(outcome.state, graph.parameters[-len(outcome.state) :], strict=True))
    kept = [x for name, x in outcome.state.items() if name not in stale]
    tested = [x for op in graph.ops if op.name in ("bind_size", "check") for x in op.operands]
    pending = [*outcome.outputs, *outcome.written.values(), *kept, *tested]
    seen = set()
    while pending:
        if isinstance(x := pending.pop(), RuntimeScalar):
            return False
        if isinstance(x, Tensor) and x not in seen:
            seen.add(x)
            pending += inputs_of(x.op) if x.op else ()
    return seen.isdisjoint(parameters[name] for name in stale if name in parameters)


def _row_of_sizes(start: Point, runs: Runs) -> list[Point]:
    """Return sizes that grow from `start`, and then the first ones again."""
    dims = runs.declared.dims
    steps = range(_SIZES_IN_A_ROW)
    row = _distinct([{name: dims[name].nearest(n + step) for name, n in start.items()} for step in steps])
    return [point for point in (*row, *row[:2]) if runs.is_affordable(point)]
