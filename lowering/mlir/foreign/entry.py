"""From a whole module to a graph: its inputs, its Dims and their names."""

import contextlib
import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lowering.ir import Builder, Calling, Graph, LoweringError, Module, Obstacle, Tensor, Tree, Unsupported
from lowering.ir.elements import Unknown
from lowering.ir.names import claim, distinct, output_names
from lowering.mlir import bindings
from lowering.mlir.foreign import ops  # noqa: F401
from lowering.mlir.foreign.idioms import find_idioms
from lowering.mlir.foreign.importer import Importer, ImportPolicy, obstacles_in, storage_of
from lowering.mlir.foreign.syntax import Block, Node, ParsedModule, Type
from lowering.passes.declaring import declare, in_terms_of
from shape_inference import (
    DimRange,
    ExportError,
    FormatError,
    Shape,
    Size,
    SizeEnv,
    names_in,
    parse_shape,
    substitute,
    symbol,
)
from shape_inference.settlement import Settlement
from shape_inference.solving import find_sources

_ASSERTION = "custom call @shape_assertion"


def import_module(source: ParsedModule, fixed: Mapping[int, tuple[str, np.ndarray]] = {}) -> Module:
    """`fixed` has a name and a value for some arguments of `main`. The others become inputs, in order."""
    nodes = source.reached()
    if obstacles := obstacles_in(nodes):
        raise LoweringError(obstacles)
    main = _Main(source, fixed)
    try:
        sizes, shapes = main.unknown_sizes(least=0 if any(node.name == _ASSERTION for node in nodes) else 1)
        block = main.prologue()
        while True:  # until the ops tie no more Dims together, since tied ones give simpler ops
            importer, graph = main.run(block, sizes, shapes)
            settled = _settled(importer.b.sizes)
            if block is main.body and not settled.replaced:
                break
            shapes = [tuple(substitute(size, settled.replaced) for size in shape) for shape in shapes]
            given = find_sources(shapes)
            sizes = SizeEnv(
                (dim for dim in settled.sizes.dims.values() if dim.name in given), settled.sizes.requirements
            )
            block = main.body
    except Unsupported as error:
        raise LoweringError([Obstacle(source.main.location, error.reason, error.fix)]) from None
    module = main.module(importer, graph, settled.sizes)
    return _with_precision(find_idioms(declare(module, *main.dim_names(importer, module))), nodes)


def _with_precision(module: Module, nodes: Sequence[Node]) -> Module:
    """Our products have no precision of their own, so all get the highest that the producer asked for."""
    asked = {str(each).lower() for node in nodes for each in node.attributes.get("precision_config") or ()}
    raised = [precision for precision in bindings.PRECISIONS[1:] if precision in asked]
    if not raised:
        return module
    return dataclasses.replace(module, metadata={**module.metadata, bindings.LEAST_PRECISION: raised[-1]})


def _settled(sizes: SizeEnv) -> Settlement:
    """Only a named Dim may become a multiple of a new one, and only an unnamed one any size in the others."""
    first = Settlement(sizes, unnamed=()).run()
    return Settlement(first.sizes, list(first.sizes.dims), first.replaced).run()


def _leaf_types(kind: Type) -> list[Type]:
    return [kind] if kind.parts is None else [leaf for part in kind.parts for leaf in _leaf_types(part)]


def _nested(kind: Type, leaves: Iterator[Tensor]) -> Any:
    return next(leaves) if kind.parts is None else tuple(_nested(part, leaves) for part in kind.parts)


def _flat(value: Any) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else [leaf for part in value for leaf in _flat(part)]


def _identifier(label: Any) -> str:
    """`params['w']` gives `params_w`."""
    name = "_".join(re.findall(r"\w+", str(label)))
    return name if name.isidentifier() else ""


class _Main:
    def __init__(self, source: ParsedModule, fixed: Mapping[int, tuple[str, np.ndarray]]) -> None:
        self.source, self.body, self.fixed = source, source.main.regions[0], dict(fixed)
        self.inputs: list[tuple[Type, str, Mapping[str, Any]]] = []  # each with its label and attributes
        for place, (value, note) in enumerate(
            zip(self.body.arguments, source.notes(source.main), strict=True)
        ):
            if place in fixed:
                continue
            if bindings.WEIGHT in note or note.get(bindings.INITIAL) is True:
                raise FormatError(
                    "the module lacks the values of its weights; use the bundle, or `bytecode()`"
                )
            if note.get("jax.global_constant") == "_platform_index":  # each platform computes the same
                self.fixed[place] = "", np.zeros((), storage_of(value.type))
            else:
                self.inputs += [(kind, value.name, note) for kind in _leaf_types(value.type)]

    def unknown_sizes(self, least: int) -> tuple[SizeEnv, list[Shape]]:
        """A Dim for each dynamic axis."""
        sizes = SizeEnv()

        def size(fixed: int | None, bound: int | None) -> Size:
            return sizes.declare(DimRange(f"axis{len(sizes.dims)}", least, bound)) if fixed is None else fixed

        return sizes, [tuple(map(size, kind.shape, kind.bounds)) for kind, _, _ in self.inputs]

    def prologue(self) -> Block:
        """The ops before the first that reads an input's values. Producers assert the shapes there."""
        arguments = set(self.body.arguments)
        nodes = itertools.takewhile(
            lambda node: (
                node.name == "stablehlo.get_dimension_size"
                or (not node.regions and arguments.isdisjoint(node.operands))
            ),
            self.body.nodes,
        )
        return Block(self.body.arguments, list(nodes), [])

    def run(self, block: Block, sizes: SizeEnv, shapes: Sequence[Shape]) -> tuple[Importer, Graph]:
        importer = Importer(self.source, Builder(sizes, ImportPolicy(sizes.dims)))
        b, arguments = importer.b, []
        importer.taken_names.update(name for name, _ in self.fixed.values())
        parameters = (
            b.parameter(storage_of(kind), shape)
            for (kind, _, _), shape in zip(self.inputs, shapes, strict=True)
        )
        for place, value in enumerate(block.arguments):
            if place in self.fixed:
                arguments.append(_stored(b, value.type, *self.fixed[place]))
            else:
                arguments.append(_nested(value.type, parameters))
        return importer, b.finish(_flat(importer.run(block, *arguments)))

    def module(self, importer: Importer, graph: Graph, sizes: SizeEnv) -> Module:
        labels = (
            note.get(bindings.NAME) or _identifier(label or importer.labels.get(x, ""))
            for (_, label, note), x in zip(self.inputs, graph.parameters, strict=True)
        )
        names = distinct(str(label or f"input_{place}") for place, label in enumerate(labels))
        with contextlib.suppress(
            ExportError, LookupError, TypeError, ValueError, AttributeError, RecursionError
        ):
            return self._as_exported(graph, sizes, names)
        leaves = [{"tensor": place} for place in range(len(graph.results))]
        result: Tree = (
            leaves[0] if len(leaves) == 1 else {"type": "builtins.tuple", "keys": None, "children": leaves}
        )
        notes = self.source.notes(self.source.main, "res_attrs")
        paths = [_identifier(str(note.get("jax.result_info", "")).removeprefix("result")) for note in notes]
        outputs = distinct(paths) if all(paths) and len(paths) == len(leaves) else output_names(result)
        arguments = {name: {"tensor": place} for place, name in enumerate(names)}
        return Module(graph, sizes, names, Calling(arguments, names, result, outputs))

    def _as_exported(self, graph: Graph, sizes: SizeEnv, names: Sequence[str]) -> Module:
        """With the nesting and the state that our own module describes, if that still fits it."""
        state = {
            name: np.array(note[bindings.INITIAL]).view(x.element).reshape(x.shape)
            for name, x, (_, _, note) in zip(names, graph.parameters, self.inputs, strict=True)
            if bindings.INITIAL in note
        }
        inputs = names[: len(names) - len(state)]
        calling = Calling.from_json(
            json.loads(self.source.attributes[bindings.METADATA][bindings.CALLING]), len(inputs)
        )
        count = len(calling.output_names) + len(state) + len(calling.mutated_inputs)
        if len(graph.results) != count or not state.keys().isdisjoint(inputs):
            raise FormatError("the signature does not match the module")
        return Module(graph, sizes, inputs, calling, state)

    def _labelled_sizes(self, importer: Importer, module: Module) -> Iterator[tuple[Size, Size]]:
        """Sizes, and what the producer calls them."""
        for label, scalar in importer.dim_labels.items():
            with contextlib.suppress(Unknown):
                if label.isidentifier() and isinstance(scalar, Tensor) and not scalar.rank:
                    yield importer.reader.element(scalar, ()), symbol(label)
        for (_, _, note), x in zip(self.inputs, module.main.parameters, strict=True):
            with contextlib.suppress(FormatError):
                yield from zip(x.shape, parse_shape(note.get(bindings.SHAPE, "")), strict=False)

    def dim_names(
        self, importer: Importer, module: Module
    ) -> tuple[list[tuple[Size, Size]], dict[str, DimRange]]:
        """For `declare`. A Dim that the producer does not name is named after its axis."""
        sources = find_sources([x.shape for x in module.main.parameters])
        taken, values = set(module.sizes.dims) - sources.keys(), dict[str, Size]()
        for name, value in filter(
            None, itertools.starmap(in_terms_of, self._labelled_sizes(importer, module))
        ):
            is_renaming = len(new := names_in(value)) == 1 and not names_in(value - symbol(min(new)))
            if is_renaming and name in sources.keys() - values.keys() and taken.isdisjoint(new):
                values[name] = value
                taken |= new
        for name, source in sources.items():
            if name not in values:
                stem = f"{_identifier(module.parameter_names[source.input]) or 'input'}_{source.axis}"
                values[name] = symbol(claim(stem, taken, functools.partial("{}_{}".format, stem)))
        ranges = {new: DimRange(new, 0, None) for name in sources for new in names_in(values[name])}
        with contextlib.suppress(LookupError, TypeError):
            for dim in self.source.attributes[bindings.DIMS]:
                if dim["name"] in ranges and type(dim.get("example")) is int:
                    ranges[dim["name"]] = dataclasses.replace(ranges[dim["name"]], example=dim["example"])
        return [(symbol(name), value) for name, value in values.items()], ranges


def _stored(b: Builder, kind: Type, name: str, array: np.ndarray) -> Tensor:
    if (array.dtype, list(array.shape)) != (storage_of(kind), list(kind.shape)):
        raise FormatError(
            f"{name or 'a constant'} is {array.dtype}{list(array.shape)}, but must be a {kind.text}"
        )
    return b.constant(array, name=name)
