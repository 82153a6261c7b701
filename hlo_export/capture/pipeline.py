"""The stages of a capture: trace each path, join the graphs, then settle which sizes the result serves."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

import torch

from hlo_export.capture import advice, naming, submodules, unserved
from hlo_export.capture.assembly import Assembly, difference
from hlo_export.capture.calls import Caller
from hlo_export.capture.checking import check_against_eager, confirmed
from hlo_export.capture.declarations import Declaration, with_roomy_examples
from hlo_export.capture.eager import MODEL_LOCK
from hlo_export.capture.internals import exporting
from hlo_export.capture.joining import Joined, join
from hlo_export.capture.later_calls import LaterCalls
from hlo_export.capture.leaves import CANNOT_TRACE, MODEL_FAILS, UNCONFIRMED, Leaf
from hlo_export.capture.patches import Patches
from hlo_export.capture.runs import Runs, conditions_on_dims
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
from hlo_export.capture.weights import SharedWeights
from hlo_export.errors import CaptureError, ShapeError
from hlo_export.interface.coverage import Coverage
from hlo_export.interface.signature import Signature
from lowering.aten.dispatch import Rules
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
    model: torch.nn.Module, declared: Declaration, rules: Rules
) -> tuple[Module, SharedWeights]:
    advice.warn_of_training_mode(model)
    with _session(model, declared, rules) as session:
        runs = Runs(model, declared, session)
        with stage("run_eagerly"):
            first_run = runs.at(runs.example)  # it also shows which functions need hooks
        session.trusts_example = first_run.is_flawless and not rules
        session.is_left_over = first_run.has_left
        session.instrument_what_ran()
        snapshot = session.snapshot
        stored = StoredTensors(snapshot.tensors)
        for example_only in ("", _TOO_COMPLEX):
            exploration = Exploration(declared.dims.values(), declared.unnamed, example_only)
            plan = StatePlan(snapshot, stored, Variables(snapshot))
            caller = Caller(model, declared, plan, session)
            try:
                with stage("trace"):
                    merge = functools.partial(_merged, plan, declared)
                    leaves = LaterCalls(caller, exploration, runs, merge).explore()
            except CaptureError as error:
                raise confirmed(error, runs) from error.__cause__
            finally:
                dump("paths", functools.partial(_format_paths, exploration))
            with stage("merge"):
                module, joined = _merged(plan, declared, leaves)
            record("merge", module)
            if not joined.guarded.is_merged or _can_be_saved(module):
                break
        else:
            raise CaptureError(_TOO_COMPLEX.replace("\n", "\n  "))
        for name in module.weights.keys() & exploration.forbidden.keys():
            raise exploration.forbidden[name]
        with stage("check_against_eager"):
            check_against_eager(leaves, exploration, runs)
        stored.shared.keep_watching(module.weights)
        with stage("settle_sizes"):
            settled = _settled(module, joined, runs)
    return _with_paths(settled, list(exploration.paths.values()), module), stored.shared


@contextlib.contextmanager
def _session(model: torch.nn.Module, declared: Declaration, rules: Rules) -> Iterator[Session]:
    """Get the process ready to trace `model`, and put all back at the end."""
    with MODEL_LOCK, Patches(MODEL_HOOKS, TORCH_HOOKS) as patches:
        patches.enter_context(priming.primed(priming.first_settings(model, declared.call(declared.leaves))))
        swapping.patch(patches)
        stock_layers.patch(patches)
        submodules.patch(patches)
        patches.enter_context(exporting())
        patches.collect_garbage_rarely()
        snapshot = patches.enter_context(contextlib.closing(Snapshot(model)))
        yield Session(rules, patches, snapshot, Watcher(snapshot.add_globals))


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


def _merged(plan: StatePlan, declared: Declaration, leaves: Sequence[Leaf]) -> tuple[Module, Joined]:
    usual = next(leaf.outcome for leaf in leaves if leaf.outcome and leaf.has_example)
    for leaf in leaves:
        if leaf.outcome and (reason := difference(leaf.outcome, usual)):
            leaf.outcome, leaf.error = None, CaptureError(reason)
    initial = {name: plan.stored.initial(plan.stored.tensors[name]) for name in plan.names}
    outcomes = [usual, *(leaf.outcome for leaf in leaves if leaf.outcome)]
    assembly = Assembly(
        outcomes, initial | plan.variables.initial, plan.stored.tensors, plan.variables.initial
    )
    joined = join(leaves, assembly.finished)
    assert joined is not None
    joined.checked += [constraint for leaf in leaves if leaf.outcome for constraint in leaf.outcome.checked]
    requirements = [Requirement(constraint.condition, constraint.origin) for constraint in joined.constraints]
    names = naming.parameter_names(declared.forward, children_of(declared.structure)[0].num_children)
    module = assembly.module(joined.guarded, requirements, declared.structure, names, declared.forward)
    return module, joined


def _can_be_saved(module: Module) -> bool:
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
