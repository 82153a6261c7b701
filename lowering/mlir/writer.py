"""From a graph to an MLIR module. Call these inside `bindings.context()`."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lowering.ir import INT64, Graph, Location, Module, Op
from lowering.ir.paths import portable_sizes
from lowering.mlir import bindings
from lowering.mlir.bindings import (
    PRECISIONS,
    elements,
    integer,
    ir,
    tensor_type,
    text,
    to_location,
    to_record,
)
from lowering.mlir.scope import Scope
from lowering.mlir.spelling import spell, spell_exactly, type_of
from lowering.mlir.user_ops import to_dictionary
from lowering.passes.exactness import Exactness
from shape_inference import ExportError, SizeEnv, all_of, format_shape, le, symbol
from shape_inference.solving import ShapeSolver

# The ops by which a model asks for a product. In any other, a product is our way to compute something else.
_MODELS_PRODUCTS = re.compile(
    r"mm|mv|dot|matmul|linear(?!\dd)|einsum|inner|conv|attention|transformer|rnn|lstm|gru"
)


@dataclass(frozen=True)
class WriterOptions:
    weights_as_arguments: bool = False  # they follow the other arguments, and no tensor's data is copied
    precision: str = "default"  # of the model's own products
    exact_results: bool = False  # whether what reads the results may magnify their last bit


def write_module(module: Module, options: WriterOptions, attributes: Mapping[str, str] = {}) -> Any:
    if options.precision not in PRECISIONS:
        raise ExportError(f"precision must be one of {', '.join(PRECISIONS)}, not {options.precision!r}")
    least = module.metadata.get(bindings.LEAST_PRECISION)
    if least in PRECISIONS:
        options = replace(options, precision=max(options.precision, least, key=PRECISIONS.index))
    result = ir.Module.create()
    _Writer(result, module.sizes, options).main(module)
    sizes = portable_sizes(module.sizes).to_json()
    notes = {
        bindings.FORMAT: integer(bindings.FORMAT_VERSION),
        bindings.DIMS: ir.ArrayAttr.get(list(map(to_record, sizes["dims"]))),
        bindings.REQUIREMENTS: ir.ArrayAttr.get(list(map(to_record, sizes["requirements"]))),
        bindings.METADATA: to_record(
            {**module.metadata, bindings.CALLING: json.dumps(module.calling.to_json())}
        ),
        **{key: text(value) for key, value in attributes.items()},
    }
    if module.sizes.dims:  # TensorFlow and JAX refine the shapes only of a module that says so
        notes["jax.uses_shape_polymorphism"] = ir.BoolAttr.get(True)
    for key, value in notes.items():
        result.operation.attributes[key] = value
    return result


class _Writer:
    def __init__(self, module: Any, sizes: SizeEnv, options: WriterOptions) -> None:
        self.top, self.sizes, self.options = Scope(module.body, sizes), sizes, options
        self.weights: dict[str, Any] = {}
        self.locations: dict[tuple[Location, str], Any] = {}
        # By the body and whether its results must be exact: the function, and the Dims that it takes.
        self.decompositions: dict[tuple[Graph, bool], tuple[str, list[str]]] = {}

    def function(self, name: str, graph: Graph) -> tuple[Any, Scope]:
        visibility = {} if name == "main" else {"sym_visibility": text("private")}
        function = self.top.add("func.func", [], [], 1, sym_name=text(name), **visibility)
        scope = Scope(function.regions[0].blocks.append(*map(type_of, graph.parameters)), self.sizes)
        scope.values.update(zip(graph.parameters, scope.block.arguments, strict=True))
        return function, scope

    def close(self, function: Any, scope: Scope, graph: Graph, notes: Sequence[Mapping[str, Any]]) -> None:
        results = [scope.values[x] for x in graph.results]
        scope.add("func.return", [], results)
        kind = ir.FunctionType.get([x.type for x in scope.block.arguments], [x.type for x in results])
        function.attributes["function_type"] = ir.TypeAttr.get(kind)
        if any(notes):
            records = [ir.DictAttr.get(dict(each)) for each in notes]
            function.attributes["arg_attrs"] = ir.ArrayAttr.get(records)

    def main(self, module: Module) -> None:
        weights_as_arguments = self.options.weights_as_arguments
        function, scope = self.function("main", module.main)
        notes = [
            {bindings.NAME: text(name), bindings.SHAPE: text(format_shape(x.shape))}
            for name, x in zip(module.parameter_names, module.main.parameters, strict=True)
        ]
        if weights_as_arguments:
            for op in module.main.walk():
                if op.name == "constant" and (name := op.attributes["name"]) and name not in self.weights:
                    self.weights[name] = scope.block.add_argument(type_of(op.results[0]), scope.location)
                    notes.append({bindings.WEIGHT: text(name)})
        for name, note in module.ports.parameters(notes).state.items():
            data = np.ascontiguousarray(module.state[name]).reshape(-1).view(np.uint8)
            note[bindings.INITIAL] = ir.BoolAttr.get(True) if weights_as_arguments else elements(data)
        _read_dims(scope, module)
        self.body(scope, module.main, Exactness(module.main, self.options.exact_results).ops)
        self.close(function, scope, module.main, notes)

    def body(self, scope: Scope, graph: Graph, exact: Collection[Op]) -> None:
        for op in graph.ops:
            if (key := (op.location, op.location.layer)) not in self.locations:
                self.locations[key] = to_location(op.location)
            scope.location = self.locations[key]
            scope.values.update(zip(op.results, self.op(scope, op, exact), strict=True))

    def op(self, scope: Scope, op: Op, exact: Collection[Op]) -> Sequence[Any]:
        if op.name == "constant" and op.attributes["name"] in self.weights:
            return [self.weights[op.attributes["name"]]]
        if op.name in ("dot_general", "convolution"):
            is_models = _MODELS_PRODUCTS.search(op.location.op)
            return spell(scope, op, precision=self.options.precision if is_models else "highest")
        if not op.regions:
            return spell_exactly(scope, op) if op in exact else spell(scope, op)
        operands, types = [scope.values[x] for x in op.operands], [type_of(x) for x in op.results]
        if op.name == "composite":
            return self.composite(scope, op, operands, types, op in exact)
        made = scope.add(op.name, types, operands, 2)
        for position, (region, graph) in enumerate(zip(made.regions, op.regions, strict=True)):
            inner = scope.nested(region, [type_of(x) for x in graph.parameters])
            inner.values.update(zip(graph.parameters, inner.block.arguments, strict=True))
            self.body(inner, graph, exact)
            results = [inner.values[x] for x in graph.results]
            is_test = op.name == "while" and position == 0
            inner.add("return", [], results if is_test else list(map(inner.cast, results, types)))
        return list(made.results)

    def composite(
        self, scope: Scope, op: Op, operands: Sequence[Any], types: Sequence[Any], is_exact: bool
    ) -> Sequence[Any]:
        if op.is_users_composite:  # torch_xla and litert-torch write its floats as float32 too
            attributes = to_dictionary(op.attributes["attributes"], np.float32)
        else:
            attributes = to_record({key: value for key, value in op.attributes.items() if key != "name"})
        function, dims = self.decomposition(op, is_exact)
        made = scope.add(
            "composite",
            types,
            [*operands, *(scope.size(symbol(name)) for name in dims)],
            name=text(op.attributes["name"]),
            composite_attributes=attributes,
            decomposition=ir.FlatSymbolRefAttr.get(function),
        )
        return list(made.results)

    def decomposition(self, op: Op, is_exact: bool) -> tuple[str, list[str]]:
        graph = op.regions[0]
        if (graph, is_exact) in self.decompositions:
            return self.decompositions[graph, is_exact]
        name, dims = f"{op.kind.rpartition('.')[2]}_{len(self.decompositions)}", list[str]()
        self.decompositions[graph, is_exact] = name, dims
        function, scope = self.function(name, graph)

        def extra_argument(dim: str) -> Any:
            if dim not in dims:
                dims.append(dim)
                scope.block.add_argument(tensor_type(INT64, ()), ir.Location.unknown())
            return scope.block.arguments[len(graph.parameters) + dims.index(dim)]

        scope.missing = extra_argument
        for x in reversed(graph.parameters):
            scope.axes.update({size: (scope.values[x], axis) for axis, size in enumerate(x.shape)})
        self.body(scope, graph, Exactness(graph, is_exact, is_decomposition=not op.is_users_composite).ops)
        named = [*op.attributes.get("padded_dims", ()), *dims]  # the padded forms pass theirs as operands
        notes: list[Any] = [{}] * (len(scope.block.arguments) - len(named))
        notes += [{bindings.SIZES: text(dim)} for dim in named]
        self.close(function, scope, graph, notes)
        return name, dims


def _read_dims(scope: Scope, module: Module) -> None:
    """Compute each Dim from the input that gives it, and assert all that was declared."""
    inputs = module.main.parameters
    solver = ShapeSolver(module.sizes, module.parameter_names, [x.shape for x in inputs])
    actual = {
        (index, axis): scope.axis_size(scope.values[x], axis)
        for index, x in enumerate(inputs)
        for axis, size in enumerate(x.shape)
        if not isinstance(size, int)
    }
    for name, source in solver.sources.items():
        value = actual[source.input, source.axis]
        for operation, amount, neutral in (("subtract", source.offset, 0), ("divide", source.scale, 1)):
            value = value if amount == neutral else scope.arithmetic(operation, value, scope.size(amount))
        scope.known[symbol(name)] = value
    for (index, axis), value in actual.items():
        size = inputs[index].shape[axis]
        ok = scope.compare("EQ", value, scope.size(size))
        for name, source in solver.sources.items():
            dim = module.sizes.dims[name]
            if (source.input, source.axis) == (index, axis):
                high = [] if dim.max is None else [le(symbol(name), dim.max)]
                ok = scope.arithmetic("and", ok, scope.truth(all_of(le(dim.min or 0, symbol(name)), *high)))
        before, _, after = _plain(solver.axis_message(index, axis, "\0")).rpartition("\0")
        _assert(scope, ok, before + "{0}" + after, value)
    for requirement in portable_sizes(module.sizes).requirements:
        _assert(scope, scope.truth(requirement.condition), _plain(solver.requirement_message(requirement)))


def _plain(message: str) -> str:
    """The consumer reads braces as a format, and has no escape that it honours everywhere."""
    return message.replace("{", "(").replace("}", ")")


def _assert(scope: Scope, ok: Any, message: str, *shown: Any) -> None:
    scope.add(
        "custom_call",
        [],
        [ok, *shown],
        call_target_name=text("shape_assertion"),
        has_side_effect=ir.BoolAttr.get(True),  # without it, a violation passes silently
        error_message=text(message),
    )
