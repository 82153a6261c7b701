"""From an MLIR module that the writer made back to a graph, with the symbolic shape of every value."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from lowering.ir import BOOL, INT32, OPS, Builder, Calling, Module, Tensor, dtypes
from lowering.ir.user_ops import OUR_NAMESPACE
from lowering.mlir import bindings, user_ops
from lowering.mlir.bindings import from_location, from_record, ir, named, stablehlo, tensor_type
from lowering.passes.padding import FORM_KEY
from shape_inference import FormatError, Shape, SizeEnv, parse_shape


def read_module(module: Any, tensors: Mapping[str, np.ndarray] = {}) -> Module:
    """`tensors` has the weights and the initial state that the module takes as arguments, by name."""
    notes = module.operation.attributes
    if (version := notes[bindings.FORMAT].value) != bindings.FORMAT_VERSION:
        raise FormatError(f"the bytecode has format version {version}; upgrade hlo-export to read it")
    if FORM_KEY in (metadata := from_record(notes[bindings.METADATA])):
        raise FormatError(
            "this is the bounded or padded form, which is for other consumers; use a saved bundle"
        )
    unset = dict.fromkeys(("min", "max", "example", "limit"))
    dims = [{**unset, **from_record(dim)} for dim in notes[bindings.DIMS]]
    requirements = list(map(from_record, notes[bindings.REQUIREMENTS]))
    reader = _Reader(module, SizeEnv.from_json({"dims": dims, "requirements": requirements}))
    main, b = reader.functions["main"], reader.b
    inputs, state, arguments = [], {}, []
    for argument, note in zip(_block(main).arguments, _argument_notes(main), strict=True):
        dtype = reader.dtype(argument)
        if bindings.WEIGHT in note:
            name = note[bindings.WEIGHT].value
            arguments.append(b.constant(_stored(tensors, name, dtype, argument), name=name))
            continue
        name = note[bindings.NAME].value
        arguments.append(b.parameter(dtype, reader.shape(note[bindings.SHAPE].value)))
        if isinstance(initial := note.get(bindings.INITIAL), ir.DenseElementsAttr):
            state[name] = np.array(initial).view(dtype).reshape(argument.type.shape)
        elif initial is not None:
            state[name] = _stored(tensors, name, dtype, argument)
        else:
            inputs.append(name)
    graph = b.finish(reader.block(_block(main), *arguments))
    calling = Calling.from_json(json.loads(metadata.pop(bindings.CALLING)), len(inputs))
    if len(graph.results) != len(calling.output_names) + len(state) + len(calling.mutated_inputs):
        raise FormatError("the signature does not match the program's results")
    return Module(graph, b.sizes, inputs, calling, state, metadata=metadata)


def _stored(tensors: Mapping[str, np.ndarray], name: str, dtype: np.dtype, argument: Any) -> np.ndarray:
    array = tensors.get(name)
    if array is None or (array.dtype, list(array.shape)) != (dtype, argument.type.shape):
        raise FormatError(f"the weight {name!r} is missing, or is not a {argument.type}")
    return array


def _block(op: Any, region: int = 0) -> Any:
    return op.regions[region].blocks[0]


def _argument_notes(function: Any) -> list[dict[str, Any]]:
    if "arg_attrs" not in function.attributes:
        return [{} for _ in _block(function).arguments]
    return [named(note) for note in function.attributes["arg_attrs"]]


def _combiner(op: Any) -> str:
    name = _block(op).operations[0].operation.name.removeprefix("stablehlo.")
    return "set" if name == "return" else name


def _window(attributes: Mapping[str, Any], rank: int, **names: str) -> dict[str, Any]:
    """Bytecode leaves out the attributes that have their default values."""
    padding = np.asarray(attributes["padding"]) if "padding" in attributes else np.zeros((rank, 2), int)
    lists = {key: tuple(attributes.get(name, [1] * rank)) for key, name in names.items()}
    return {**lists, "low": tuple(padding[:, 0].tolist()), "high": tuple(padding[:, 1].tolist())}


class _Reader:
    def __init__(self, module: Any, sizes: SizeEnv) -> None:
        self.b = Builder(sizes)
        self.functions = {op.attributes["sym_name"].value: op for op in module.body.operations}
        self.values: dict[Any, Tensor] = {}
        self.vectors: dict[Any, Shape] = {}
        self.shape = functools.cache(lambda text: tuple(map(sizes.known, parse_shape(text))))
        self._dtypes = {
            tensor_type(dtype, ()).element_type: dtype for dtype in map(dtypes.parse, dtypes.NAMES)
        }

    def dtype(self, value: Any) -> np.dtype:
        return self._dtypes[value.type.element_type]

    def sizes(self, value: Any) -> Shape:
        return self.vectors[value] if value in self.vectors else tuple(self.array(value).tolist())

    def array(self, value: Any) -> np.ndarray:
        constant = self.values[value].op
        assert constant is not None
        return constant.attributes["value"]

    def block(self, block: Any, *arguments: Tensor) -> list[Tensor]:
        self.values.update(zip(block.arguments, arguments, strict=False))
        outer = self.b.location
        *ops, end = (op.operation for op in block.operations)
        for op in ops:
            self.b.location = from_location(op.location)
            results = self.op(op, op.name.removeprefix("stablehlo."), named(op.attributes))
            results = [results] if isinstance(results, Tensor) else results
            self.values.update(zip(op.results, results, strict=False))
        self.b.location = outer
        return [self.values[x] for x in end.operands]

    def op(self, op: Any, name: str, attributes: Mapping[str, Any]) -> Tensor | Sequence[Tensor]:
        b, operands = self.b, list(op.operands)
        if bindings.SIZES in attributes:
            sizes = self.shape(attributes[bindings.SIZES].value)
            if name == "convert":
                return b.size(sizes[0], self.dtype(op.result))
            self.vectors[op.result] = sizes
            return []
        if name == "custom_call":
            return self.custom_call(op, attributes) if user_ops.CONFIG in attributes else []
        if (array := self.constant(op, name, attributes)) is not None:
            return b.constant(array, name=getattr(attributes.get(bindings.WEIGHT), "value", ""))
        values = [self.values[x] for x in operands if x not in self.vectors]
        if bindings.HIDES in attributes:
            return values[1]
        if bindings.BINDS in attributes:
            b.append("bind_size", values, {"name": attributes[bindings.BINDS].value}, [])
            return values
        if bindings.CHECK in attributes:
            notes = {"message": attributes[bindings.CHECK].value, "kind": attributes[bindings.KIND].value}
            return b.append("check", values, notes, [])
        if op.regions or name == "composite":
            return self.with_body(op, name, values, attributes)
        is_dynamic = name.startswith(("dynamic_", "real_dynamic_"))
        if is_dynamic and name not in ("dynamic_slice", "dynamic_update_slice"):
            return self.dynamic(op, name, values, attributes)
        return self.static(op, name, values, attributes)

    def constant(self, op: Any, name: str, attributes: Mapping[str, Any]) -> np.ndarray | None:
        if name == "constant":
            return np.asarray(attributes["value"])
        if name not in ("complex", "bitcast_convert"):
            return None
        makers = [self.values[x].op for x in op.operands]
        if not all(maker and maker.name == "constant" and not maker.attributes["name"] for maker in makers):
            return None
        parts = [self.array(x) for x in op.operands]
        if name == "complex":
            return np.stack(parts, -1).view(self.dtype(op.result))[..., 0]
        return parts[0].view(ml_dtypes.bfloat16) if dtypes.is_bfloat16(self.dtype(op.result)) else None

    def with_body(self, op: Any, name: str, values: list[Tensor], attributes: Mapping[str, Any]) -> Any:
        b = self.b
        bodies = [functools.partial(self.block, _block(op, i)) for i in range(len(op.regions))]
        match name:
            case "composite":
                return self.composite(values, attributes)
            case "while":
                return b.while_loop(values, lambda *carried: bodies[0](*carried)[0], bodies[1])
            case "if":
                return b.cond(values[0], *bodies)
            case "sort":
                test = _block(op).operations[0].attributes["comparison_direction"]
                descending = stablehlo.ComparisonDirectionAttr(test).value == "GT"
                return b.sort(values, attributes["dimension"].value, descending)
            case "scatter":
                return b.apply(name, values, combiner=_combiner(op))
            case "reduce":
                return b.reduce(values[0], _combiner(op), tuple(attributes["dimensions"]))
        names = {"window": "window_dimensions", "stride": "window_strides", "dilation": "window_dilations"}
        return b.reduce_window(values[0], _combiner(op), **_window(attributes, values[0].rank, **names))

    def composite(self, values: list[Tensor], attributes: Mapping[str, Any]) -> Sequence[Tensor]:
        function = self.functions[symbol := attributes["decomposition"].value]
        dims = [note[bindings.SIZES].value for note in _argument_notes(function) if note]
        name, record = attributes["name"].value, attributes.get("composite_attributes", ())
        is_ours = name.startswith(OUR_NAMESPACE)
        own = from_record(record) if is_ours else {"attributes": user_ops.from_dictionary(record)}

        def decompose(*operands: Tensor) -> list[Tensor]:
            return self.block(_block(function), *operands, *(self.b.size(self.shape(dim)[0]) for dim in dims))

        operands = values[: len(values) - len(dims)]
        return self.b.composite(name, operands, own, decompose, key=symbol)

    def custom_call(self, op: Any, attributes: Mapping[str, Any]) -> Sequence[Tensor]:
        operands, shapes = list(op.operands), [tuple(x.type.shape) for x in op.results]
        if user_ops.SHAPE_OPERANDS in attributes:
            operands, shapes = operands[: -len(shapes)], list(map(self.sizes, operands[-len(shapes) :]))
        types = list(zip(map(self.dtype, op.results), shapes, strict=True))
        own = user_ops.from_dictionary(attributes[user_ops.CONFIG])
        return self.b.custom_call(
            attributes["call_target_name"].value, [self.values[x] for x in operands], own, types
        )

    def dynamic(self, op: Any, name: str, values: list[Tensor], attributes: Mapping[str, Any]) -> Tensor:
        b, operands = self.b, list(op.operands)
        if name == "real_dynamic_slice":
            return b.slice(values[0], *map(self.sizes, operands[1:]))
        if name == "dynamic_pad":
            return b.pad(values[0], values[1], *map(self.sizes, operands[2:]))
        return self.static(op, name.removeprefix("dynamic_"), values, attributes, self.sizes(operands[-1]))

    def static(
        self,
        op: Any,
        name: str,
        values: list[Tensor],
        attributes: Mapping[str, Any],
        shape: Shape | None = None,
    ) -> Tensor:
        b, shape = self.b, tuple(op.result.type.shape) if shape is None else shape

        def lists(*keys: str) -> list[tuple[int, ...]]:
            return [tuple(attributes[key]) for key in keys]

        match name:
            case "get_dimension_size":
                return b.size(values[0].shape[attributes["dimension"].value], INT32)
            case "iota":
                return b.apply(name, [], shape=shape, dtype=self.dtype(op.result))
            case "reshape":
                return b.apply(name, values[:1], shape=shape)
            case "broadcast_in_dim":
                return b.apply(name, values[:1], shape=shape, dims=tuple(attributes["broadcast_dimensions"]))
            case "dynamic_slice":
                return b.apply(name, values, shape=shape)
            case "convert" if (inner := values[0].made_by("convert")) and inner.operands[0].element == BOOL:
                return b.convert(inner.operands[0], self.dtype(op.result))  # written by way of integers
            case "convert" | "bitcast_convert":
                return b.apply(name, values, dtype=self.dtype(op.result))
            case "compare":
                direction = stablehlo.ComparisonDirectionAttr(attributes["comparison_direction"]).value
                return b.apply(name, values, direction=direction)
            case "slice":
                return b.slice(values[0], *lists("start_indices", "limit_indices", "strides"))
            case "pad":
                widths = lists("edge_padding_low", "edge_padding_high", "interior_padding")
                return b.pad(values[0], values[1], *widths)
            case "transpose":
                return b.transpose(values[0], *lists("permutation"))
            case "reverse":
                return b.reverse(values[0], *lists("dimensions"))
            case "concatenate":
                return b.apply(name, values, axis=attributes["dimension"].value)
            case "fft":
                transform = stablehlo.FftTypeAttr(attributes["fft_type"]).value
                return b.fft(values[0], transform, *lists("fft_length"))
            case "gather":
                numbers = stablehlo.GatherDimensionNumbers(attributes["dimension_numbers"])
                if numbers.index_vector_dim == values[1].rank:
                    return b.take(values[0], values[1], numbers.start_index_map[0])
                return b.gather_nd(values[0], values[1])
            case "dot_general":
                numbers = stablehlo.DotDimensionNumbers(attributes["dot_dimension_numbers"])
                contract = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
                batch = numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions
                return b.dot_general(values[0], values[1], contract, batch)
            case "convolution":
                names = {"stride": "window_strides", "lhs_dilation": "lhs_dilation"}
                names["dilation"] = "rhs_dilation"
                window = _window(attributes, values[0].rank - 2, **names)
                groups = attributes["feature_group_count"].value
                return b.convolution(values[0], values[1], **window, groups=groups)
        if name not in OPS or OPS[name].attributes:
            raise FormatError(f"the bytecode has the op {op.name}, which hlo-export does not write")
        return b.apply(name, values)
