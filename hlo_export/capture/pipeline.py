"""The stages of a capture: trace each path, join the graphs, then settle which sizes the result serves."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hlo_export.capture import advice, naming, results, unserved
from hlo_export.capture.assembly import Assembly, difference, needed_state, with_free_state_names
from hlo_export.capture.calls import Caller
from hlo_export.capture.checking import check_against_eager, confirmed
from hlo_export.capture.declarations import with_roomy_examples
from hlo_export.capture.eager import MODEL_LOCK
from hlo_export.capture.internals import exporting
from hlo_export.capture.joining import Joined, join
from hlo_export.capture.later_calls import LaterCalls
from hlo_export.capture.leaves import CANNOT_TRACE, MODEL_FAILS, UNCONFIRMED, Leaf
from hlo_export.capture.methods import Method, Request, naming_method
from hlo_export.capture.patches import Patches
from hlo_export.capture.places import Route, leads_through
from hlo_export.capture.records import Export, Record
from hlo_export.capture.roots import together
from hlo_export.capture.runs import Runs, conditions_on_dims
from hlo_export.capture.scopes import statements, submodules
from hlo_export.capture.session import Session
from hlo_export.capture.snapshot import Snapshot
from hlo_export.capture.state import StatePlan
from hlo_export.capture.stored import StoredTensors
from hlo_export.capture.substitutes import priming, swapping
from hlo_export.capture.tracing import stock_layers
from hlo_export.capture.tracing.guards import Constraint, Exploration, Guard
from hlo_export.capture.tracing.observations import MODEL_HOOKS, TORCH_HOOKS
from hlo_export.capture.tracing.watcher import Watcher
from hlo_export.capture.variables import Variables
from hlo_export.errors import CaptureError, ShapeError
from hlo_export.interface.coverage import Coverage
from hlo_export.interface.signature import Signature
from lowering.aten.internals import children_of
from lowering.ir import Module
from lowering.ir.dumps import dump
from lowering.ir.printing import Listing
from lowering.ir.stages import record, stage
from lowering.passes.refine import redeclare
from shape_inference import Requirement, SizeEnv, format_condition
from shape_inference.conditions import condition_names
from shape_inference.grammar import is_readable
from shape_inference.regions import Region
from shape_inference.settlement import Settlement

_TOO_COMPLEX = (
    "the sizes that follow the model's tests are too complex to write down\n"
    "fix: drop the tests that only skip work, or narrow the Dims' ranges"
)


def capture_model(
    requests: Mapping[str, Request], named_from: Sequence[Any] = (), beside: Sequence[Record] = ()
) -> dict[str, Export]:
    """Export calls that may follow each other in any order. Names start from `named_from`, if they can.

    `beside` describes the ExportedPrograms that may run between them.
    """
    roots = [*named_from, *(request.root for request in requests.values())]
    root = roots[0] if len(roots) == 1 else together(roots)
    with _session(root, requests.values()) as (patches, snapshot):
        watcher = Watcher(snapshot.add_globals)
        sessions = {name: Session(each.rules, patches, snapshot, watcher) for name, each in requests.items()}
        runs = {name: _first_run(request, sessions[name]) for name, request in requests.items()}
        if not any(session.autograd.is_used for session in sessions.values()):
            advice.warn_of_training_mode(roots[0])
        stored = StoredTensors(snapshot.tensors)
        too_complex: set[str] = set()
        while True:
            plan = StatePlan(snapshot, stored, Variables(snapshot))
            for other in beside:
                plan.share_with(other)
            methods = {}
            for name, request in requests.items():
                declared, example_only = request.declared, _TOO_COMPLEX if name in too_complex else ""
                exploration = Exploration(declared.dims.values(), declared.unnamed, example_only)
                caller = Caller(request.root, declared, plan, sessions[name])
                methods[name] = Method(name if len(requests) > 1 else "", runs[name], caller, exploration)
            changed = _trace(plan, list(methods.values()))
            with stage("merge"):
                merged = dict(zip(methods, _merged(plan, list(methods.values())), strict=True))
            for module, _ in merged.values():
                record("merge", module)
            unsaved = {name for name, each in merged.items() if not _can_be_saved(*each)}
            if not unsaved:
                break
            if unsaved & too_complex:
                raise CaptureError(_TOO_COMPLEX.replace("\n", "\n  "))
            too_complex |= unsaved
        stored.shared.keep_watching({name for module, _ in merged.values() for name in module.weights})
        modules = {name: _finished(methods[name], *merged[name]) for name in methods}
        noted = _record_of(plan, changed)
    noted.note_holders(snapshot)
    return {name: Export(requests[name], module, stored.shared, noted) for name, module in modules.items()}


@contextlib.contextmanager
def _session(root: Any, requests: Iterable[Request]) -> Iterator[tuple[Patches, Snapshot]]:
    """Get the process ready to trace the model, and put all back at the end."""
    with MODEL_LOCK, Patches(MODEL_HOOKS | statements.HOOKS, TORCH_HOOKS) as patches:
        for request in requests:
            patches.enter_context(priming.primed(priming.first_settings(request.root, request.example)))
        swapping.patch(patches)
        stock_layers.patch(patches)
        submodules.patch(patches)
        patches.enter_context(exporting())
        patches.collect_garbage_rarely()
        yield patches, patches.enter_context(contextlib.closing(Snapshot(root)))


def _first_run(request: Request, session: Session) -> Runs:
    runs = Runs(request.root, request.declared, session)
    with stage("run_eagerly"):
        first_run = runs.at(runs.example)  # it also shows which functions need hooks
    session.trusts_example = first_run.is_flawless and not request.rules
    session.is_left_over = first_run.has_left
    session.instrument_what_ran()
    return runs


def _trace(plan: StatePlan, methods: Sequence[Method]) -> list[Route]:
    """Give each method its paths. Return the places that they change, beside those of the state."""

    def weights_of(method: Method, leaves: Sequence[Leaf]) -> Collection[str]:
        alone = dataclasses.replace(method, leaves=list(leaves))
        return _merged(plan, [alone], has_others=len(methods) > 1)[0][0].weights

    later = LaterCalls(plan, methods, weights_of)
    try:
        with stage("trace"):
            later.explore()
    except CaptureError as error:
        with naming_method(later.running.name):
            raise confirmed(error, later.running.runs) from error.__cause__
    finally:
        for method in methods:
            dump("paths", functools.partial(_format_paths, method.exploration))
    return later.changed


def _finished(method: Method, module: Module, joined: Joined) -> Module:
    exploration = method.exploration
    with naming_method(method.name):
        for name in module.weights.keys() & exploration.forbidden.keys():
            raise exploration.forbidden[name]
        with stage("check_against_eager"):
            check_against_eager(method.leaves, exploration, method.runs)
        with stage("settle_sizes"):
            settled = _settled(module, joined, method.runs)
    return _with_paths(settled, list(exploration.paths.values()), module)


def _record_of(plan: StatePlan, changed: Iterable[Route]) -> Record:
    snapshot, values = plan.snapshot, plan.stored.values()
    routes = [*map(snapshot.route_of, plan.assigned), *plan.variables.routes]
    noted = Record(snapshot.root, values=values)
    for route in routes:
        noted.carried.add_route(snapshot, route)
    for route in (*routes, *changed):
        noted.changed.add_route(snapshot, route)
    noted.in_variables = {
        name
        for name in values
        if any(leads_through(snapshot.route_of(name), each) for each in plan.variables.routes)
    }
    noted.written = {*plan.state, *noted.in_variables} & values.keys()
    noted.used = (plan.used & values.keys()) | noted.written
    for name in noted.written:  # a large one would otherwise follow the model
        values[name] = values[name][0], plan.first_value(name)
    return noted


def _format_paths(exploration: Exploration) -> str:
    """Return the guards of each path that got to the end of the model or of a submodule."""
    listing = Listing(locations=True)
    for number, guards in enumerate(exploration.paths.values(), 1):
        listing.add(f"path {number}:" if guards else f"path {number}: no guards")
        for guard in guards:
            text = f"  {format_condition(guard.test)} is {guard.taken}"
            if guard.is_on_values:
                text += ", by the values of a tensor"
            listing.add(text, guard.location)
    return listing.text()


def _merged(
    plan: StatePlan, methods: Sequence[Method], has_others: bool = False
) -> list[tuple[Module, Joined]]:
    """Return a module for each method. If the model `has_others`, those may read any of the state."""
    initial = {name: plan.first_value(name) for name in plan.names} | plan.variables.initial
    parts = [_joined(method.leaves, initial, plan.variables.initial) for method in methods]
    needed = (
        initial
        if has_others
        else needed_state([(each, joined.guarded) for each, joined in parts], plan.exposed)
    )
    modules = []
    for method, (assembly, joined) in zip(methods, parts, strict=True):
        declared = method.caller.declared
        requirements = [Requirement(each.condition, each.origin) for each in joined.constraints]
        names = naming.parameter_names(declared.forward, children_of(declared.structure)[0].num_children)
        modules.append(
            assembly.module(joined.guarded, requirements, declared.structure, names, declared.forward, needed)
        )
    modules = with_free_state_names(modules, plan.stored.tensors)
    return [(module, joined) for module, (_, joined) in zip(modules, parts, strict=True)]


def _joined(
    leaves: Sequence[Leaf], initial: Mapping[str, np.ndarray], variables: Collection[str]
) -> tuple[Assembly, Joined]:
    usual = next(leaf.outcome for leaf in leaves if leaf.outcome and leaf.has_example)
    results.reconcile([leaf.outcome for leaf in leaves if leaf.outcome], usual)
    for leaf in leaves:
        if leaf.outcome and (reason := difference(leaf.outcome, usual)):
            leaf.outcome, leaf.error = None, CaptureError(reason)
    assembly = Assembly([usual, *(leaf.outcome for leaf in leaves if leaf.outcome)], initial, variables)
    joined = join(leaves, assembly.finished)
    assert joined is not None
    joined.checked += [constraint for leaf in leaves if leaf.outcome for constraint in leaf.outcome.checked]
    return assembly, joined


def _can_be_saved(module: Module, joined: Joined) -> bool:
    if not joined.guarded.is_merged:
        return True
    shapes = {x.shape for op in module.main.walk() for x in op.results}
    for op in module.main.walk():
        shapes.update(op.sizes)
    return all(map(is_readable, shapes))


def _settled(module: Module, joined: Joined, runs: Runs) -> Module:
    declared = runs.declared
    settled = Settlement(module.sizes.copy(), declared.unnamed).run()
    unnamed = {name: size for name, size in settled.replaced.items() if name in declared.unnamed}
    fixed = {name: size for name, size in unnamed.items() if isinstance(size, int)}
    refusals = settled.refusals + [settled.causes[name] for name in fixed if not declared.unnamed[name][1]]
    if refusals:
        raise advice.refusal(declared, settled, refusals, joined.constraints)
    for name, size in fixed.items():
        advice.warn_of_fixed_axis(declared.unnamed[name][0], size, settled.causes[name])

    def is_expected(constraint: Constraint, point: Mapping[str, int]) -> bool:
        """A Dim without a name, or a min that is left out, is meant to be fitted to the model."""
        names = condition_names(constraint.condition)
        if constraint.is_ours:
            return False
        if names <= declared.unnamed.keys():
            return UNCONFIRMED not in constraint.reason or not runs.succeeds_at(point)
        dims = [
            dataclasses.replace(dim, min=settled.sizes.dims.get(name, dim).min) if not dim.min else dim
            for name, dim in declared.dims.items()
        ]
        return Region(SizeEnv(dims)).proves(constraint.condition) and not runs.succeeds_at(point)

    found = unserved.unserved(joined.constraints, declared.dims.values(), is_expected)
    limits = [
        unserved.limit_of(_confirmed(constraint, point, runs), point, module) for constraint, point in found
    ]
    limits += [
        unserved.limit_of(constraint, None, module)
        for constraint in dict.fromkeys(joined.checked)
        if constraint.is_ours
    ]
    for limit in limits:
        limit.warn("the export")
    module = redeclare(module, settled.sizes, settled.replaced)
    shapes = [x.shape for x in module.main.parameters]
    module = dataclasses.replace(module, sizes=with_roomy_examples(module.sizes, shapes))
    return Coverage(limits).attached_to(module)


def _confirmed(constraint: Constraint, point: Mapping[str, int] | None, runs: Runs) -> Constraint:
    """Say whose fault an error in the reason is, if an eager run at a size that it rules out can tell."""
    if point is None or UNCONFIRMED not in constraint.reason or not runs.is_affordable(point):
        return constraint
    opening = MODEL_FAILS if runs.at(point, in_full=True).model_fails else CANNOT_TRACE
    return dataclasses.replace(constraint, reason=constraint.reason.replace(UNCONFIRMED, opening))


def _with_paths(module: Module, paths: Sequence[Sequence[Guard]], unsettled: Module) -> Module:
    """A size on each path, for `verify` to visit. `unsettled` has the Dims as they were declared."""
    if len(paths) == 1:
        return module
    solver, declared, found = Signature.of(module).solver, Signature.of(unsettled), {}
    for conditions in dict.fromkeys(map(conditions_on_dims, paths)):
        if (point := unserved.nearest_point(Region(declared.sizes), *conditions)) is not None:
            with contextlib.suppress(ShapeError):
                dims = solver.solve(declared.shapes_at(point))
                found[tuple(dims.items())] = dims
    tests_values = any(guard.is_on_values for guards in paths for guard in guards)
    coverage = dataclasses.replace(Coverage.of(module), paths=[*found.values()], tests_values=tests_values)
    return coverage.attached_to(module)
