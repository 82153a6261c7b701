"""Lowering its graph, for the sizes that it is known to be right at."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from hlo_export.capture import naming, unserved
from hlo_export.capture.assembly import Assembly, Outcome, input_values, needed_state, with_free_state_names
from hlo_export.capture.exported.reading import Trace, adopt, user_inputs
from hlo_export.capture.internals import inner_tensors
from hlo_export.capture.records import Record
from hlo_export.capture.stored import StoredTensors
from hlo_export.capture.tracing.guards import Constraint
from hlo_export.capture.weights import SharedWeights
from hlo_export.errors import CaptureError, Unsupported
from hlo_export.interface.coverage import Coverage
from lowering.aten import schemas
from lowering.aten.dispatch import Rules
from lowering.aten.fx.interpreter import Interpreter
from lowering.aten.internals import OpOverload
from lowering.aten.numbers.symbols import Symbols
from lowering.aten.refs import Ref, leaves_of, read_all, refer_to_all
from lowering.ir import Location, Module
from lowering.passes.refine import redeclare
from shape_inference import SizeEnv, le
from shape_inference.settlement import Settlement

_ADVICE = "fix: pass the module itself, with example inputs"
_GUARDED = f"torch.export traced the model only for such sizes\n{_ADVICE}"
_UNSEEN = "torch.export traces as if no dynamic axis could be 0 or 1, so a test for those leaves no mark"


@dataclasses.dataclass(frozen=True, eq=False)
class ProgramRequest:
    root: ExportedProgram
    rules: Rules
    trust_small_sizes: bool
    example: Any  # as `(args, kwargs)`
    method = ""


def capture_program(
    request: ProgramRequest, state_names: Mapping[str, str] = {}
) -> tuple[Module, SharedWeights, Record]:
    """`state_names` has the tensors that are state in other programs of its model, with their names there."""
    program, rules = request.root, request.rules
    if any(map(inner_tensors, program.state_dict.values())):
        program = program.run_decompositions({})  # which unwraps them
    trace, stored = adopt(program), StoredTensors(_stored_tensors(program))
    constraints = _guards(trace)
    axes = dict.fromkeys(n for shape in trace.shapes for n in shape or () if not isinstance(n, int))
    least = 1 if trace.tests_no_size else 2
    trusted: list[Constraint] = []
    if request.trust_small_sizes:
        trusted += [Constraint(le(least, size), Location(), f"{_UNSEEN}\n{_ADVICE}") for size in axes]
    else:
        reason = f"{_UNSEEN}\n{_ADVICE}, or trust_small_sizes=True if it has no such test"
        constraints += [Constraint(le(least, size), Location(), reason) for size in axes]
    state = [name for name in stored.tensors if name in state_names]
    while True:  # which weights the model changes shows only in lowering it
        outcome, written = _lowered(program, trace, stored, state, constraints, rules)
        if written <= set(state):
            break
        state = [name for name in stored.tensors if name in written or name in state]
    initial = {name: stored.initial(stored.tensors[name]) for name in state}
    assembly = Assembly([outcome], initial)
    requirements = outcome.b.sizes.requirements
    names = naming.argument_names(program)
    guarded = assembly.finished(outcome)
    needed = needed_state([(assembly, guarded)], state_names)
    module = assembly.module(guarded, requirements, program.call_spec.in_spec, names, None, needed)
    if state_names:
        module = module.with_state_names(state_names)
    else:
        (module,) = with_free_state_names([module], stored.tensors)
    values = stored.values() | {name: (stored.tensors[name], array) for name, array in initial.items()}
    record = Record(program, values=values, used=values.keys(), written=written)
    stored.shared.keep_watching(module.weights)
    known = {constraint.condition for constraint in constraints}
    others = (each for each in requirements if each.condition not in known)
    constraints += [Constraint(each.condition, Location.parse(each.origin), _GUARDED) for each in others]
    return _settled(module, trace, constraints, trusted), stored.shared, record


def _settled(
    module: Module, trace: Trace, constraints: Sequence[Constraint], trusted: Sequence[Constraint]
) -> Module:
    limits = []
    for constraint, point in unserved.unserved(constraints, trace.dims, lambda constraint, point: False):
        limits.append(unserved.limit_of(constraint, point, module))
        limits[-1].warn("the export")
    for constraint, point in unserved.unserved(
        [*trusted, *constraints], trace.dims, lambda constraint, _: constraint not in trusted
    ):
        unserved.warn_of_trust(constraint, point)
    sizes = module.sizes.copy()
    settled = Settlement(sizes, [dim.name for dim in trace.dims]).run()
    return Coverage(limits).attached_to(redeclare(module, settled.sizes, settled.replaced))


def _guards(trace: Trace) -> list[Constraint]:
    symbols, constraints = Symbols(SizeEnv(trace.dims)), []
    symbols.known.update(trace.symbols)
    for guard in trace.guards:
        try:
            constraints.append(Constraint(symbols.condition(guard.claim), guard.location, _GUARDED))
        except Unsupported as error:
            lines = ["the model branches on a size in a way that cannot be enforced"]
            lines += guard.location.excerpt()
            raise CaptureError("\n  ".join([*lines, _ADVICE])) from error
    return constraints


def _stored_tensors(program: ExportedProgram) -> dict[str, torch.Tensor]:
    """The parameters, buffers and constants that the graph takes."""
    held, found = {**program.state_dict, **program.constants}, {}
    for spec in program.graph_signature.input_specs:
        if spec.kind.name == "USER_INPUT":
            continue
        if not isinstance(tensor := held.get(spec.target or ""), torch.Tensor):
            raise CaptureError(f"the model holds {spec.target or spec.arg.name}, which is not a tensor")
        found[str(spec.target)] = tensor
    return found


def _lowered(
    program: ExportedProgram,
    trace: Trace,
    stored: StoredTensors,
    state: Collection[str],
    constraints: Sequence[Constraint],
    rules: Rules,
) -> tuple[Outcome, set[str]]:
    """The outcome, and the weights that it changes. It is right only if those are in `state`."""
    driver = Interpreter(SizeEnv(trace.dims), rules)
    b, signature = driver.b, program.graph_signature
    driver.symbols.known.update(trace.symbols)
    driver.storage_is_recorded = not _mutates(program)
    for constraint in constraints:
        b.sizes.require(constraint.condition, constraint.origin)
    inputs = input_values(b, user_inputs(program), trace.shapes)
    given, owners = refer_to_all(inputs), {name: str(stored.owner(x)) for name, x in stored.tensors.items()}
    refs = {
        name: Ref(b.parameter(x.dtype, x.shape) if name in state else stored.constant(b, x))
        for name, x in stored.tensors.items()
        if owners[name] == name
    }
    remaining = iter(given)
    specs = signature.input_specs
    arguments = [refs[owners[spec.target]] if spec.target else next(remaining) for spec in specs]
    results = leaves_of(read_all(driver.run(program.graph_module, arguments)))
    driver.raise_obstacles()
    outputs: list[Any] = []
    for spec, result in zip(signature.output_specs, results, strict=True):
        if spec.kind.name == "USER_OUTPUT":
            outputs.append(result)
        elif spec.kind.name == "USER_INPUT_MUTATION":
            arguments[[each.arg.name for each in signature.input_specs].index(str(spec.target))].write(result)
        elif spec.kind.name.endswith("_MUTATION"):
            refs[owners[str(spec.target)]].write(result)
    written = {name for name, ref in refs.items() if ref.written}
    stored.keep_apart(written, refs)
    changed = {i: ref.read() for i, ref in enumerate(given) if isinstance(ref, Ref) and ref.written}
    new_state = {name: refs[name].read() for name in state}
    return Outcome(b, inputs, outputs, program.call_spec.out_spec, new_state, changed), written


def _mutates(program: ExportedProgram) -> bool:
    graphs = (each.graph for each in program.graph_module.modules() if isinstance(each, torch.fx.GraphModule))
    targets = {node.target for graph in graphs for node in graph.nodes}
    return any(isinstance(op, OpOverload) and schemas.written_arguments(op) for op in targets)
