"""Keeping only some outputs of a program, and the work that those need."""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping

from hlo_export.errors import ExportError
from hlo_export.interface.signature import Signature
from lowering.ir import Calling, Graph, Module, Op, Tensor, inputs_of
from lowering.ir.calling import Tree, leaves
from shape_inference import SizeEnv, names_in
from shape_inference.conditions import condition_names

_COSTLY = ("dot_general", "convolution", "fft", "sort", "custom_call")


def outputs_named(calling: Calling, name: str) -> list[int]:
    """Return the output of that name, or else all those in the result's field of that name."""
    if name in calling.output_names:
        return [list(calling.output_names).index(name)]
    return [index for path, index in leaves(calling.result) if path[:1] == (name,)]


def require_outputs(signatures: Collection[Signature], names: Collection[str]) -> None:
    if any(each.task or each.generation for each in signatures):
        raise ExportError("a program for a task needs all its outputs")
    callings = [each.calling for each in signatures]
    known = ", ".join(dict.fromkeys(name for calling in callings for name in calling.output_names)) or "none"
    if not names:
        raise ExportError(f"name an output to keep; the outputs are {known}")
    for name in names:
        if not any(outputs_named(calling, name) for calling in callings):
            raise ExportError(f"there is no output {name!r}; the outputs are {known}")


def keep_outputs(module: Module, names: Collection[str]) -> Module:
    kept = sorted({index for name in names for index in outputs_named(module.calling, name)})
    results = module.results
    wanted = results._replace(outputs=[results.outputs[index] for index in kept]).flat()
    ops = _ops_for(module, wanted)
    unbound = {op.attributes["name"] for op in set(module.main.ops) - set(ops) if op.name == "bind_size"}
    dims = [dim for name, dim in module.sizes.dims.items() if name not in unbound]
    required = [each for each in module.sizes.requirements if not condition_names(each.condition) & unbound]
    return dataclasses.replace(
        module,
        main=Graph(module.main.parameters, ops, wanted),
        sizes=SizeEnv(dims, required),
        calling=_calling_with(module.calling, len(module.inputs), kept),
    )


def _ops_for(module: Module, wanted: Collection[Tensor]) -> list[Op]:
    """A check stays, unless it would keep costly work alive that only the dropped outputs need."""
    graph = module.main
    makers = {x: op for op in graph.ops for x in op.results}
    binders = {op.attributes["name"]: op for op in graph.ops if op.name == "bind_size"}

    def sources(op: Op) -> list[Op]:
        inner = [op, *(each for region in op.regions for each in region.walk())]
        shapes = [shape for each in inner for shape in (*each.sizes, *(x.shape for x in each.results))]
        if op.name == "bind_size":  # its bound may be in terms of other counts
            limit = module.sizes.dims[op.attributes["name"]].limit
            shapes.append(() if limit is None else (limit,))
        names = names_in(*itertools.chain(*shapes))
        made = [makers[x] for x in inputs_of(op) if x in makers]
        return made + [binders[name] for name in names & binders.keys()]

    def behind(roots: Iterable[Op]) -> set[Op]:
        found, pending = set(), list(roots)
        while pending:
            if (op := pending.pop()) not in found:
                found.add(op)
                pending += sources(op)
        return found

    needed = behind(makers[x] for x in wanted if x in makers)
    unwanted = behind(makers[x] for x in graph.results if x in makers) - needed
    # A check of a kept op's operands may share a cheap op with a dropped output.
    unwanted = {op for op in unwanted if op.regions or op.name in _COSTLY}
    for op in graph.ops:
        if not unwanted.isdisjoint(sources(op)):
            unwanted.add(op)
    checks = [op for op in graph.ops if not op.results and op.name != "bind_size" and op not in unwanted]
    needed |= behind(checks)
    return [op for op in graph.ops if op in needed]


def _calling_with(calling: Calling, inputs: int, kept: Collection[int]) -> Calling:
    places = {old: new for new, old in enumerate(kept)}
    dropped = list(calling.dropped)
    positions = (position for position in itertools.count() if position not in calling.dropped)

    def rebuilt(tree: Tree) -> Tree:
        indices = {index for _, index in leaves(tree)}
        if indices and indices.isdisjoint(places):
            dropped.extend(next(positions) for _ in _numbers(tree))
            return {"constant": None}
        if "children" in tree:
            return {**tree, "children": list(map(rebuilt, tree["children"]))}
        for _ in _numbers(tree):
            next(positions)
        return tree if "constant" in tree else {kind: places[index] for kind, index in tree.items()}

    ports: Mapping[int, int] = {i: i for i in range(inputs)} | {
        inputs + old: inputs + new for old, new in places.items()
    }
    return dataclasses.replace(
        calling,
        result=rebuilt(calling.result),
        output_names=[calling.output_names[index] for index in kept],
        channels_last=[ports[port] for port in calling.channels_last if port in ports],
        squeezed={places[index]: axes for index, axes in calling.squeezed.items() if index in places},
        dropped=tuple(sorted(dropped)),
    )


def _numbers(tree: Tree) -> Iterator[Tree]:
    """Yield the leaves that the model returns as tensors or numbers."""
    if "children" in tree:
        for child in tree["children"]:
            yield from _numbers(child)
    elif isinstance(tree.get("constant", 0), int | float):
        yield tree
