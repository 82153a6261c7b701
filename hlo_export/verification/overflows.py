"""Finding the tensors of a file for the GPU that float16 cannot hold."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hlo_export.artifacts.tflite import checks, device
from hlo_export.artifacts.tflite.description import read_metadata
from hlo_export.artifacts.tflite.model import TFLiteModel
from hlo_export.errors import ExportError
from hlo_export.runtime.litert.logs import quiet
from lowering.tflite import packages
from lowering.tflite.file import naming

_LARGEST = 65504
_INFINITE = 1e30  # a number beyond this stands for infinity, which float16 has too
_MASK = 1e38
_MOST_BYTES = 1 << 30  # of all the tensors of a call, which are kept at once
_MOST_LISTED = 20


@dataclass(frozen=True)
class Overflow:
    tensor: str  # its name in the file
    layer: str  # this and the line are empty if they are not known
    line: str
    largest: float

    def __str__(self) -> str:
        layer = f" in the layer {self.layer}" if self.layer else ""
        line = f" at {self.line}" if self.line else ""
        return f"{self.tensor} reaches {self.largest:.3g}{layer}{line}"


def describe(overflows: Sequence[Overflow]) -> str:
    lines = list(map(str, overflows[:_MOST_LISTED]))
    if len(overflows) > _MOST_LISTED:
        lines.append(f"and {len(overflows) - _MOST_LISTED} more, which the report's `overflows` lists")
    heading = f"these tensors pass {_LARGEST:,}, so they overflow on a GPU that computes in float16:"
    return "\n  ".join([heading, *lines, "fix: ask the GPU for float32, or scale those values down"])


def find_overflows(model: TFLiteModel, name: str, calls: Iterable[Sequence[Any]]) -> list[Overflow]:
    """Return each tensor that passes 65,504 in any of these calls, which run in float32 on the CPU."""
    found: dict[str, Overflow] = {}
    for number, inputs in enumerate(calls):
        try:
            key, feed = device.bare_call(model.description, name, model[name].feed(inputs))
        except ExportError:  # the comparison reports that
            continue
        for each in _in_one_call(model, key, feed, most_bytes=_MOST_BYTES if number else math.inf):
            if each.tensor not in found or each.largest > found[each.tensor].largest:
                found[each.tensor] = each
    return list(found.values())


def _in_one_call(
    model: TFLiteModel, key: str, feed: dict[str, np.ndarray], most_bytes: float
) -> Iterator[Overflow]:
    file = model.file.packed()
    place = checks.subgraph_indices(model.file)[key]
    graph = file.Subgraphs(place)
    operators = [graph.Operators(index) for index in range(graph.OperatorsLength())]
    results = (graph.Tensors(each.Outputs(0)) for each in operators)
    if sum(4 * math.prod(map(x.Shape, range(x.ShapeLength()))) for x in results) > most_bytes:
        return
    litert = packages.extra("ai_edge_litert.interpreter")
    with quiet():
        interpreter = litert.Interpreter(
            model_content=model.file.contents()[:],
            experimental_op_resolver_type=litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
            experimental_preserve_all_tensors=True,
        )
        run = interpreter.get_signature_runner(key)
        try:
            run(**feed)
        except RuntimeError:  # an index is out of range, which the comparison reports
            return
    stored = read_metadata(model.file.contents()).get(naming.SOURCES_KEY)
    sources = naming.unpack_sources(stored)[place] if stored else [naming.Source("", "")] * len(operators)
    schema = packages.schema()
    seen = set()
    for operator, source in zip(operators, sources, strict=True):
        is_product = file.OperatorCodes(operator.OpcodeIndex()).BuiltinCode() == schema.BuiltinOperator.MUL
        for index in (*operator.InputsAsNumpy(), *operator.OutputsAsNumpy()):
            if index < 0 or index in seen or graph.Tensors(index).Type() != schema.TensorType.FLOAT32:
                continue
            is_factor = is_product and graph.Tensors(index).Buffer() > 0
            largest = _largest(interpreter.get_tensor(index, place), is_factor=is_factor)
            if largest > _LARGEST:
                seen.add(index)
                yield Overflow(graph.Tensors(index).Name().decode(), *source, largest)


def _largest(array: np.ndarray, *, is_factor: bool) -> float:
    """Leave out what stands for infinity, unless it is a mask's constant factor, which makes NaN of a 0."""
    sizes = np.abs(array)
    counts = sizes < _INFINITE
    if is_factor:
        counts |= sizes > _MASK
    return float(np.max(sizes, initial=0, where=counts))
