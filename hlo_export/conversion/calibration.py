"""The range of each float tensor over some calls."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hlo_export.conversion.draft import file_of_one
from hlo_export.conversion.samples import Feed
from hlo_export.runtime.litert.logs import quiet
from lowering.ir import FLOAT32
from lowering.progress import progress
from lowering.tflite import packages
from lowering.tflite.file import tables
from lowering.tflite.ir.graph import Span, Subgraph, Value
from lowering.tflite.quant.plan import fixed_span, float_inputs, is_fixed
from lowering.tflite.quant.spelling import MASKED

_NO_WEIGHT = 10  # a score this far below the largest of its row gets no weight from an int8 softmax
_HUGE = 1e30  # a constant beyond this stands for infinity


def measure_ranges(entry: tables.Entry, feeds: Sequence[Feed]) -> dict[Value, Span]:
    """Return the least and the greatest value of each float tensor. Each range includes 0.

    Tensors that follow from sizes alone get none, since no sample bounds them.
    """
    litert = packages.extra("ai_edge_litert.interpreter")
    file = file_of_one(entry)
    with quiet():
        interpreter = litert.Interpreter(
            file.name,
            experimental_op_resolver_type=litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
            experimental_preserve_all_tensors=True,
        )
    run = interpreter.get_signature_runner()
    indices = tables.tensor_indices(entry.as_written().main)
    scores = {node.inputs[0] for node in entry.main.nodes if node.code == "SOFTMAX"}
    tensors = [x for x in _from_data(entry.main) if x.dtype == FLOAT32]
    ranges: dict[Value, Span] = {}
    for number, feed in enumerate(feeds, 1):
        with progress(f"sample {number} of {len(feeds)}"):
            run(**feed)
            for x in tensors:
                array = _contents(interpreter, indices[x])
                if not array.size:
                    continue
                low, high = _range_of_scores(array) if x in scores else (array.min(), array.max())
                known_low, known_high = ranges.get(x, (0.0, 0.0))
                ranges[x] = float(np.minimum(known_low, low)), float(np.maximum(known_high, high))
    _include_constants(entry.main, ranges, scores)
    return {x: span for x, span in ranges.items() if np.isfinite(span).all()}


def _contents(interpreter: Any, index: int) -> np.ndarray:
    try:
        return np.asarray(interpreter.get_tensor(index))
    except ValueError as error:
        if "Invalid tensor size" not in str(error):  # which is what LiteRT says of some empty tensors
            raise
        return np.empty(0)


def _include_constants(main: Subgraph, ranges: dict[Value, Span], scores: set[Value]) -> None:
    """Widen the range of each op that picks among constants, since no sample may have picked a mask's."""
    for node in main.nodes:
        if node.code not in ("CONCATENATION", "GATHER", "SELECT_V2"):
            continue
        result = node.outputs[0]
        if result not in ranges or result in scores:
            continue
        constants = [x for x in float_inputs(node) if is_fixed(x)]
        ends = [end for x in constants for end in fixed_span(x) if abs(end) < _HUGE]
        low, high = ranges[result]
        ranges[result] = min([low, *ends]), max([high, *ends])


def _from_data(main: Subgraph) -> list[Value]:
    """Return the tensors that depend on the elements of an input, and that are read."""
    found = dict.fromkeys(main.inputs)
    for node in main.nodes:
        if node.code != "SHAPE" and any(x in found for x in node.inputs):
            found.update(dict.fromkeys(node.outputs))
    read = {*main.outputs, *(x for node in main.nodes for x in node.inputs)}  # a loop leaves others unfilled
    return [x for x in found if x in read]


def _range_of_scores(array: np.ndarray) -> Span:
    """Return the range of a softmax's input, without the scores that are too low to matter."""
    best = array.max(-1)
    unmasked = best[best > MASKED / 2]
    lowest_best = unmasked.min() if unmasked.size else best.min()
    return lowest_best - _NO_WEIGHT, best.max()
