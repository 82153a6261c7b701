"""Turning subgraphs into the objects of LiteRT's schema."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lowering.ir.names import claim
from lowering.ir.stages import run_pass
from lowering.tflite import packages
from lowering.tflite.file import naming
from lowering.tflite.ir import folding
from lowering.tflite.ir.graph import RESOURCE, UNNAMED, Node, Subgraph, Value
from lowering.tflite.ir.grids import Grid, Scales
from lowering.tflite.ir.kernels import KERNELS
from lowering.tflite.ir.overwrites import guard_shared_memory
from lowering.tflite.profiles import Profile
from shape_inference import Size, SizeEnv, evaluate, is_static

_SCHEMA_VERSION = 3
_LAST_BYTE_CODE = 127  # older readers take the operator's code from one byte


@dataclass(frozen=True)
class Pending:
    """The contents of a buffer, computed when they are written."""

    nbytes: int
    compute: Callable[[], np.ndarray]


@dataclass(frozen=True)
class Entry:
    """One signature of the file."""

    main: Subgraph
    sizes: SizeEnv
    profile: Profile
    input_names: Sequence[str]
    output_names: Sequence[str]
    is_prefixed: bool = False  # whether the tensors behind these names are named as litert-torch's are

    def as_written(self) -> "Entry":
        """The guard counts each tensor's readers, so it comes after every other change to the graph."""
        return replace(self, main=run_pass(self.profile.name, guard_shared_memory, self.main, self.profile))


def _make(table: str, **fields: Any) -> Any:
    return getattr(packages.schema(), f"{table}T")(**fields)


def build_model(entries: Mapping[str, Entry], metadata: Mapping[str, np.ndarray]) -> Any:
    """Return a `ModelT` with one signature for each entry. The buffers of its constants are `Pending`."""
    entries = {name: entry.as_written() for name, entry in entries.items()}
    mains = [entry.main for entry in entries.values()]
    _share_initializer(mains)
    inner = dict.fromkeys(subgraph for main in mains for subgraph in main.walk() if subgraph is not main)
    tables = _Tables([*mains, *inner])
    signatures = [tables.add_entry(name, entry) for name, entry in entries.items()]
    if metadata:  # a file without any is only for our own use
        sources = naming.pack_sources([*mains, *inner])
        metadata = {**metadata, naming.SOURCES_KEY: np.frombuffer(sources, np.uint8)}
    notes = [_make("Metadata", name=name, buffer=tables.buffer(data)) for name, data in metadata.items()]
    return _make(
        "Model",
        version=_SCHEMA_VERSION,
        description="hlo-export",
        operatorCodes=[operator_code(code) for code in tables.codes],
        subgraphs=tables.subgraphs,
        buffers=tables.buffers,
        metadata=notes,
        signatureDefs=signatures,
    )


def _share_initializer(mains: Sequence[Subgraph]) -> None:
    """LiteRT runs each of these subgraphs once, so a second would undo the calls before it."""
    calls = [node for main in mains for node in main.nodes if node.code == "CALL_ONCE"]
    for node in calls:
        node.subgraphs = calls[0].subgraphs


def set_metadata(model: Any, name: str, value: bytes) -> None:
    model.metadata.append(_make("Metadata", name=name, buffer=len(model.buffers)))
    model.buffers.append(_make("Buffer", data=np.frombuffer(value, np.uint8)))


def operator_code(name: str, version: int = 1) -> Any:
    code = getattr(packages.schema().BuiltinOperator, name)
    short = min(code, _LAST_BYTE_CODE)
    return _make("OperatorCode", builtinCode=code, deprecatedBuiltinCode=short, version=version)


def example_values(sizes: SizeEnv) -> dict[str, int]:
    """Return the value of each Dim that a fresh interpreter starts from."""
    return {UNNAMED.name: 1} | {name: dim.nearest(2) for name, dim in sizes.dims.items()} | sizes.examples


def tensor_indices(subgraph: Subgraph) -> dict[Value, int]:
    """Return the index of each tensor in the file: inputs first, then outputs, and then the rest."""
    used = (value for node in subgraph.nodes for value in (*node.inputs, *node.outputs))
    return {value: i for i, value in enumerate(dict.fromkeys([*subgraph.inputs, *subgraph.outputs, *used]))}


def _bytes_of(constant: Value) -> Pending:
    count = math.prod(constant.shape)
    if constant.dtype.name != "int4":
        return Pending(count * constant.dtype.itemsize, lambda: folding.contents(constant))

    def paired() -> np.ndarray:
        nibbles = np.pad(folding.contents(constant).reshape(-1).view(np.uint8) & 15, (0, count % 2))
        return nibbles[::2] | (nibbles[1::2] << 4)

    return Pending((count + 1) // 2, paired)


def _tensor_maps(names: Sequence[str], indices: Sequence[int]) -> list[Any]:
    pairs = zip(names, indices, strict=True)
    return [_make("TensorMap", name=name, tensorIndex=index) for name, index in pairs]


class _Tables:
    def __init__(self, order: Sequence[Subgraph]) -> None:
        self.places = {subgraph: index for index, subgraph in enumerate(order)}
        self.subgraphs: list[Any] = [None] * len(order)
        self.buffers = [_make("Buffer")]  # the first stands for "no data"
        self.codes: dict[str, int] = {}
        self._stored: dict[Value, int] = {}
        self._names: set[str] = set()

    def buffer(self, data: np.ndarray | Pending) -> int:
        self.buffers.append(_make("Buffer", data=data))
        return len(self.buffers) - 1

    def add_entry(self, name: str, entry: Entry) -> Any:
        values = example_values(entry.sizes)
        example = functools.cache(lambda size: max(evaluate(size, values), 0))
        main = entry.main
        for value, label in zip(main.inputs, entry.input_names, strict=True):
            value.name = f"{name}_{label}" if entry.is_prefixed else label
        for value, label in zip(main.outputs, entry.output_names, strict=True):
            value.name = f"{name}_{label}_output" if entry.is_prefixed else label
        for subgraph in main.walk():
            label = name if subgraph is main else f"{name}/{self.places[subgraph]}"
            if self.subgraphs[self.places[subgraph]] is None:
                self.subgraphs[self.places[subgraph]] = self._subgraph(label, subgraph, example)
        table = self.subgraphs[self.places[main]]
        inputs = _tensor_maps(entry.input_names, table.inputs)
        outputs = _tensor_maps(entry.output_names, table.outputs)
        index = self.places[main]
        return _make("SignatureDef", inputs=inputs, outputs=outputs, signatureKey=name, subgraphIndex=index)

    def _subgraph(self, name: str, subgraph: Subgraph, example: Any) -> Any:
        indices = tensor_indices(subgraph)

        def index(values: Sequence[Value]) -> list[int]:
            return [indices[value] for value in values]

        inputs = index(subgraph.inputs)
        outputs = index(subgraph.outputs)
        operators = [self._operator(node, index(node.inputs), index(node.outputs)) for node in subgraph.nodes]
        tensors = [self._tensor(value, example) for value in indices]
        for value, place in indices.items():
            if value.grid:
                tensors[place].quantization = self._quantization(value.grid, tensors)
        for node in subgraph.nodes:
            if node.code == "TOPK_V2":  # which puts off sizing its results if it sees a -1
                tensors[indices[node.inputs[0]]].shapeSignature = None
        return _make(
            "SubGraph", name=name, tensors=tensors, operators=operators, inputs=inputs, outputs=outputs
        )

    def _operator(self, node: Node, inputs: list[int], outputs: list[int]) -> Any:
        code = self.codes.setdefault(node.code, len(self.codes))
        if node.code == "FULLY_CONNECTED" and len(inputs) == 2:
            inputs.append(-1)  # no bias
        operator = _make("Operator", opcodeIndex=code, inputs=inputs, outputs=outputs)
        if table := KERNELS[node.code].options:
            regions = {field: self.places[subgraph] for field, subgraph in node.subgraphs.items()}
            operator.builtinOptionsType = getattr(packages.schema().BuiltinOptions, f"{table}Options")
            operator.builtinOptions = _make(f"{table}Options", **node.options, **regions)
        return operator

    def _tensor(self, value: Value, example: Any) -> Any:
        shape: list[Size] = [size if isinstance(size, int) else example(size) for size in value.shape]
        signature = [size if isinstance(size, int) else -1 for size in value.shape]
        if value.constant and value not in self._stored:
            self._stored[value] = 0 if 0 in shape else self.buffer(_bytes_of(value))
        element = "RESOURCE" if value.dtype == RESOURCE else value.dtype.name.upper()
        return _make(
            "Tensor",
            name=self._unique(value.name or naming.tensor_name(value)),
            type=getattr(packages.schema().TensorType, element),
            shape=shape,
            shapeSignature=None if is_static(*value.shape) else signature,
            hasRank=True,
            buffer=self._stored.get(value, 0),
        )

    def _quantization(self, grid: Grid | Scales, tensors: list[Any]) -> Any:
        """Return the table for `grid`. The scales of blocks are a tensor, which this adds to `tensors`."""
        if isinstance(grid, Grid):
            return _make("QuantizationParameters", scale=[grid.scale], zeroPoint=[grid.zero])
        if not grid.block:
            vectors = {"scale": grid.scales, "zeroPoint": grid.zeros.astype(np.int64)}
            return _make("QuantizationParameters", **vectors, quantizedDimension=grid.axis)
        halves = grid.scales.astype(np.float16)
        tensors.append(
            self._tensor(Value(halves.dtype, halves.shape, data=halves, constant=True), example=None)
        )
        details = _make("BlockwiseQuantization", scales=len(tensors) - 1, zeroPoints=-1, blockSize=grid.block)
        kind = packages.schema().QuantizationDetails.BlockwiseQuantization
        return _make("QuantizationParameters", detailsType=kind, details=details)

    def _unique(self, name: str) -> str:
        """Return a name that no other tensor has. Tools such as Vela tell tensors apart by their names."""
        name = name.encode(errors="replace").decode()
        return claim(name, self._names, lambda count: name + f"#{len(self._names)}" * count)
