"""Whether XNNPACK's weight cache can tell a file's weights apart.

It knows a packed weight by little more than where its bytes lie, and equal bytes are stored once. So if two
ops read the same bytes with another shape, scale or bias, the second may silently get the first one's.
"""

from collections.abc import Hashable, Iterator
from typing import Any

from lowering.tflite import packages

# The places of the weight, the bias and the activation among the inputs of each op that packs.
_OPERANDS = {
    "FULLY_CONNECTED": (1, 2, 0),
    "CONV_2D": (1, 2, 0),
    "DEPTHWISE_CONV_2D": (1, 2, 0),
    "BATCH_MATMUL": (1, 2, 0),
    "TRANSPOSE_CONV": (1, 3, 2),
}
_FOLDED = ("DEQUANTIZE", "RESHAPE", "TRANSPOSE")  # XNNPACK may look through these, to a constant
_PACKED_BY_OPTIONS = ("BATCH_MATMUL", "TRANSPOSE_CONV")  # by whether it transposes, and by its strides
_DATA_FIELD = 4  # its place in the vtable of Buffer


def suits_weight_cache(model: Any) -> bool:
    """`model` is the schema's `Model`, read in place."""
    seen: dict[Hashable, Any] = {}
    for index in range(model.SubgraphsLength()):
        for key, recipe in _Subgraph(model, index).packings():
            if seen.setdefault(key, recipe) != recipe:
                return False
    return True


class _Subgraph:
    def __init__(self, model: Any, index: int) -> None:
        self._model, self._graph = model, model.Subgraphs(index)
        names = packages.enum_names(packages.schema().BuiltinOperator)
        codes = [model.OperatorCodes(place) for place in range(model.OperatorCodesLength())]
        kinds = [names.get(max(code.BuiltinCode(), code.DeprecatedBuiltinCode())) for code in codes]
        ops = map(self._graph.Operators, range(self._graph.OperatorsLength()))
        self._ops = [(kinds[op.OpcodeIndex()], op) for op in ops]
        self._folded = {op.Outputs(0): (kind, op) for kind, op in self._ops if kind in _FOLDED}

    def packings(self) -> Iterator[tuple[Hashable, Any]]:
        """For each op that packs a constant: its key in the cache, and all else that shapes the result."""
        for kind, op in self._ops:
            if kind not in _OPERANDS:
                continue
            inputs = dict(enumerate(op.InputsAsNumpy().tolist()))
            weight, bias, activation = (inputs.get(place, -1) for place in _OPERANDS[kind])
            address, form = self._constant(weight)
            if address is None:
                continue
            source, result = map(self._graph.Tensors, (activation, op.Outputs(0)))
            channels = source.Shape(source.ShapeLength() - 1)  # which give a convolution's groups
            formats = self._number_format(source), self._number_format(result)
            options = _options(op) if kind in _PACKED_BY_OPTIONS else None
            bias_address, bias_form = self._constant(bias)
            # Some kernels leave the bias out of the key, such as those for int8 weights. This one does not.
            has_bias_in_key = kind == "FULLY_CONNECTED" and self._is_plain_float(weight)
            key = address, bias_address if has_bias_in_key else None
            yield key, (kind, options, form, bias_address, bias_form, channels, formats)

    def _is_plain_float(self, index: int) -> bool:
        is_float = self._graph.Tensors(index).Type() == packages.schema().TensorType.FLOAT32
        return is_float and index not in self._folded

    def _constant(self, index: int) -> tuple[int | None, list[Any]]:
        """Return where a tensor's bytes lie in the file, if it has any, and how they are read."""
        if index < 0:
            return None, []
        tensor = self._graph.Tensors(index)
        form = [_contents(tensor.ShapeAsNumpy()), self._number_format(tensor)]
        if index in self._folded:
            kind, op = self._folded[index]
            address, earlier = self._constant(op.Inputs(0))
            permutation = self._constant(op.Inputs(1)) if kind == "TRANSPOSE" else None
            return address, [*earlier, kind, permutation, *form]
        buffer = self._model.Buffers(tensor.Buffer())
        if buffer.DataLength():
            return buffer._tab.Vector(buffer._tab.Offset(_DATA_FIELD)), form
        return buffer.Offset() or None, form

    def _number_format(self, tensor: Any) -> list[Any]:
        grid = tensor.Quantization()
        if grid is None:
            return [tensor.Type()]
        if blocks := packages.schema().QuantizationDetailsCreator(grid.DetailsType(), grid.Details()):
            return [tensor.Type(), blocks.blockSize, *map(self._constant, (blocks.scales, blocks.zeroPoints))]
        vectors = grid.ScaleAsNumpy(), grid.ZeroPointAsNumpy()
        return [tensor.Type(), grid.QuantizedDimension(), *map(_contents, vectors)]


def _contents(vector: Any) -> Any:
    """The schema gives 0 for a vector that is absent."""
    return vector if isinstance(vector, int) else vector.tobytes()


def _options(op: Any) -> dict[str, Any]:
    options = packages.schema().BuiltinOptionsCreator(op.BuiltinOptionsType(), op.BuiltinOptions())
    return vars(options) if options else {}
