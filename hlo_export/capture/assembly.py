"""From what the paths computed to a module, with its inputs, state and outputs in order."""

import collections
import dataclasses
import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import sympy
import torch

from hlo_export.capture.places import Route
from hlo_export.capture.tracing.guards import Constraint
from hlo_export.interface import nesting
from hlo_export.interface.signature import SEED
from lowering.aten.context import Context
from lowering.aten.internals import children_of
from lowering.ir import Builder, Calling, Graph, Module, Op, RuntimeScalar, Tensor, Tree, inputs_of
from lowering.ir.names import distinct, leaf_names, output_names
from lowering.passes.branches.emission import emit
from lowering.passes.branches.guarded import Guarded
from lowering.passes.cropping import resize_only_crops
from shape_inference import Condition, Requirement, Shape, SizeEnv

NUMBER_DTYPES = {int: torch.int64, float: torch.float32, bool: torch.bool}
_SYMBOLIC = (Tensor, sympy.Expr, RuntimeScalar)


@dataclass(frozen=True)
class Change:
    """What a call leaves in one place of the model."""

    value: Any
    depends_on_values: bool  # as against on sizes alone
    is_workspace: bool  # it does so only by writes to its tensors, which a later call may overwrite unread
    plain_parts: tuple[Any, ...]  # the numbers, flags and texts in it that are the same at every size


@dataclass
class Outcome:
    """One call of `forward`. A leaf is a tensor, a size, a run-time scalar or a constant."""

    b: Context
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    structure: Any  # the pytree spec of the outputs
    state: Mapping[str, Tensor]  # the new values
    written: Mapping[int, Tensor]  # the inputs that it changed, by their place among the leaves
    when: Mapping[Op, Condition] = field(default_factory=dict)  # as in `Guarded`
    is_merged: bool = False
    checked: Sequence[Constraint] = ()  # as in `Joined`
    changes: Mapping[Route, Change] = field(default_factory=dict)  # to the model, beside its state
    squeezed: Mapping[int, Sequence[int]] = field(default_factory=dict)  # as in `Calling`, by leaf


def input_values(b: Builder, examples: Sequence[Any], shapes: Sequence[Shape | None]) -> list[Any]:
    """A parameter for each leaf that is no constant. An int travels as the size of an empty tensor."""
    values = []
    for example, shape in zip(examples, shapes, strict=True):
        if shape is None:
            values.append(example)
        elif isinstance(example, torch.Tensor):
            values.append(b.parameter(example.dtype, shape))
        else:
            values.append(b.parameter(torch.float32, (*shape, 0)).shape[0])
    return values


def kind_of(leaf: Any) -> Any:
    """What two paths' leaves must have in common to be one output."""
    if isinstance(leaf, Tensor):
        return leaf.dtype, leaf.rank
    if isinstance(leaf, RuntimeScalar):
        return leaf.kind
    return int if isinstance(leaf, sympy.Expr) else type(leaf) if type(leaf) in NUMBER_DTYPES else repr(leaf)


def difference(outcome: Outcome, usual: Outcome) -> str:
    """Why one signature cannot cover both, if it cannot."""
    if outcome.structure != usual.structure:
        return "the model returns its results in another structure"
    for own, other in zip(outcome.outputs, usual.outputs, strict=True):
        if kind_of(own) != kind_of(other):
            return f"the model returns {own!r} in place of {other!r}"
    return ""


class Assembly:
    """The parameters and results that all the paths get."""

    def __init__(
        self,
        outcomes: Sequence[Outcome],
        initial_state: Mapping[str, np.ndarray],
        variables: Collection[str] = (),
    ) -> None:
        """`variables` names the state that is none of the model's tensors."""
        self.variables = variables
        self._usual, self._state = outcomes[0], dict(initial_state)
        columns = zip(*(outcome.outputs for outcome in outcomes), strict=True)
        self._varies = [
            any(isinstance(x, _SYMBOLIC) or repr(x) != repr(column[0]) for x in column) for column in columns
        ]
        self._written = sorted({place for outcome in outcomes for place in outcome.written})
        if any(outcome.b.seed is not None for outcome in outcomes):
            self._state[SEED] = np.zeros((), np.int64)

    def finished(self, outcome: Outcome) -> Guarded:
        b = outcome.b
        outputs = [x for x, varies in zip(outcome.outputs, self._varies, strict=True) if varies]
        results = [x if isinstance(x, Tensor) else b.tensor(x, NUMBER_DTYPES[kind_of(x)]) for x in outputs]
        results += outcome.state.values()
        if SEED in self._state:
            results.append((b.parameter(torch.int64, ()) if b.seed is None else b.seed) + b.draws)
        results += [outcome.written.get(place, outcome.inputs[place]) for place in self._written]
        b.main.results = results
        return Guarded(b.main, b.sizes.dims, dict(outcome.when), outcome.is_merged)

    def module(
        self,
        guarded: Guarded,
        requirements: Sequence[Requirement],
        structure: Any,
        names: Sequence[str],
        forward: inspect.Signature | None,
        needed: Collection[str],
    ) -> Module:
        """`structure` and `names` are the arguments'. An ExportedProgram has no `forward`.

        Of the state that is `needed`, the module has what it reads or changes.
        """
        state = self._without_idle_state(guarded, needed)
        graph = guarded.graph
        bound = {op.attributes["name"] for op in graph.ops if op.name == "bind_size"}
        dims = [dim for dim in guarded.dims.values() if not dim.value_dependent or dim.name in bound]
        sizes = SizeEnv(dims, requirements)
        if guarded.is_merged:
            graph = emit(guarded, sizes)
        calling = self._calling(structure, list(names), forward)
        return resize_only_crops(Module(graph, sizes, leaf_names(calling.arguments), calling, state))

    @property
    def state_names(self) -> list[str]:
        return list(self._state)

    def _state_ports(self, graph: Graph) -> dict[str, tuple[int, int]]:
        """Return the place of each state among the parameters, and among the results."""
        first_parameter, first_result = len(graph.parameters) - len(self._state), sum(self._varies)
        return {name: (first_parameter + i, first_result + i) for i, name in enumerate(self._state)}

    def _changed(self, graph: Graph) -> set[str]:
        ports = self._state_ports(graph).items()
        return {name for name, (old, new) in ports if graph.results[new] is not graph.parameters[old]}

    def state_read(self, guarded: Guarded, needed: Collection[str]) -> set[str]:
        """Return the state on which the outputs depend, or the changes to the state that is `needed`."""
        graph = guarded.graph
        ports = self._state_ports(graph)
        unneeded = {ports[name][1] for name in ports.keys() - self._changed(graph).intersection(needed)}
        results = [x for place, x in enumerate(graph.results) if place not in unneeded]
        rest = dataclasses.replace(guarded, graph=Graph(graph.parameters, graph.ops, results))
        read = {*results, *(x for op in rest.needed(graph.ops) for x in inputs_of(op))}
        return {name for name, (old, _) in ports.items() if graph.parameters[old] in read}

    def _without_idle_state(self, guarded: Guarded, needed: Collection[str]) -> dict[str, np.ndarray]:
        graph = guarded.graph
        kept = self._changed(graph).intersection(needed)
        if len(kept) < len(self._state):
            kept |= self.state_read(guarded, needed)
        for name, (old, new) in reversed(self._state_ports(graph).items()):
            if name not in kept:
                del graph.parameters[old], graph.results[new]
        graph.ops = guarded.needed(graph.ops)
        return {name: array for name, array in self._state.items() if name in kept}

    def _calling(self, structure: Any, names: list[str], forward: inspect.Signature | None) -> Calling:
        usual = self._usual
        inputs = _trees(usual.inputs, [isinstance(x, Tensor | sympy.Expr) for x in usual.inputs])
        args, kwargs = _described(structure, iter(inputs))["children"]
        keys = [*names, *(kwargs["keys"] or ())]
        arguments = dict(zip(keys, args["children"] + kwargs["children"], strict=True))
        parameters = forward.parameters.values() if forward else ()
        positional = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
        while len(names) < len(positional) and positional[len(names)] in arguments:
            names.append(positional[len(names)])
        result = _described(usual.structure, iter(_trees(usual.outputs, self._varies)))
        mutated = [inputs[place]["tensor"] for place in self._written]
        required = [name for name, tree in arguments.items() if forward and _overrides(forward, name, tree)]
        squeezed = {sum(self._varies[:place]): axes for place, axes in usual.squeezed.items()}
        return Calling(
            arguments, names, result, output_names(result), mutated, required=required, squeezed=squeezed
        )


def needed_state(methods: Sequence[tuple[Assembly, Guarded]], exposed: Collection[str] = ()) -> set[str]:
    """Return the names of the state that matters to some method, or that is `exposed` to other programs.

    A tensor that is always written before it is read does not. Nor does a Python value that reaches only its
    own next value, as a count for a log does.
    """
    variables = {name for assembly, _ in methods for name in assembly.variables}
    tensors = {name for assembly, _ in methods for name in assembly.state_names} - variables
    needed = set(tensors)
    while tensors or variables:
        read = set(exposed).union(*(assembly.state_read(guarded, needed) for assembly, guarded in methods))
        if not read & variables <= needed:
            needed |= read & variables
        elif not tensors <= read:
            tensors &= read
            needed = set(tensors)
        else:
            break
    return needed


def with_free_state_names(modules: Sequence[Module], held: Collection[str]) -> list[Module]:
    """Rename any state that has the name of a port, or of another tensor that the model has `held`."""
    old = list(dict.fromkeys(name for module in modules for name in module.state))
    taken = set(held).difference(old)
    for module in modules:
        taken.update(module.inputs, module.calling.output_names, module.weights)
    new = dict(zip(old, distinct(old, taken), strict=True))
    return [module.with_state_names(new) for module in modules]


def _overrides(forward: inspect.Signature, name: str, tree: Tree) -> bool:
    """Whether the model, called without this constant argument, may compute something else."""
    if "constant" not in tree:
        return False
    if name not in forward.parameters:  # one of *args or **kwargs
        return tree["constant"] is not None
    default = forward.parameters[name].default
    return default is not inspect.Parameter.empty and not nesting.is_constant(tree["constant"], default)


def _described(spec: Any, leaves: Iterator[Tree]) -> Tree:
    """The tree of a pytree spec, given a tree for each of its leaves."""
    if spec.is_leaf():
        return next(leaves)
    children = [_described(child, leaves) for child in children_of(spec)]
    kind = spec.context if spec.type is collections.namedtuple else spec.type
    context = spec.context[1] if kind is collections.defaultdict else spec.context
    return nesting.container(kind, context, children)


def _trees(leaves: Sequence[Any], travels: Sequence[bool]) -> list[Tree]:
    trees: list[Tree] = []
    for place, leaf in enumerate(leaves):
        if travels[place]:
            kind = "tensor" if isinstance(leaf, Tensor) else kind_of(leaf).__name__
            trees.append({kind: sum(travels[:place])})
        else:
            trees.append(nesting.constant(leaf))
    return trees
