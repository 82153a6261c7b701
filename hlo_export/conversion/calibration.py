"""The range of each float tensor over some calls."""

from collections.abc import Sequence

import numpy as np

from hlo_export.conversion.draft import alone
from hlo_export.conversion.samples import Feed
from hlo_export.runtime.litert.logs import quiet
from lowering.ir import FLOAT32
from lowering.tflite import packages
from lowering.tflite.file import tables
from lowering.tflite.ir.graph import Span, Subgraph, Value
from lowering.tflite.quant.plan import PICKS, fixed_span, float_inputs, is_fixed
from lowering.tflite.quant.spelling import MASKED

_NO_WEIGHT = 10  # a score this far below the largest of its row gets no weight from an int8 softmax


def measure_ranges(entry: tables.Entry, feeds: Sequence[Feed]) -> dict[Value, Span]:
    """Tensors that follow from sizes alone get none, since no sample bounds them."""
    litert, file = packages.extra("ai_edge_litert.interpreter"), alone(entry)
    with quiet():
        interpreter = litert.Interpreter(
            file.name,
            experimental_op_resolver_type=litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
            experimental_preserve_all_tensors=True,
        )
    run, indices = interpreter.get_signature_runner(), tables.tensor_indices(entry.as_written().main)
    scores = {node.inputs[0] for node in entry.main.nodes if node.code == "SOFTMAX"}
    tensors, ranges = [x for x in _from_data(entry.main) if x.dtype == FLOAT32], dict[Value, Span]()
    for feed in feeds:
        run(**feed)
        for x in tensors:
            array = np.asarray(interpreter.get_tensor(indices[x]))
            if array.size:
                low, high = _of_scores(array) if x in scores else (array.min(), array.max())
                known = ranges.get(x, (0.0, 0.0))
                ranges[x] = float(np.minimum(known[0], low)), float(np.maximum(known[1], high))
    for node in entry.main.nodes:  # a sample may never have picked a constant, such as a mask's
        if node.code in PICKS and (x := node.outputs[0]) in ranges and x not in scores:
            ends = [
                end for y in float_inputs(node) if is_fixed(y) for end in fixed_span(y) if abs(end) < 1e30
            ]
            if node.code in ("CONCATENATION", "GATHER", "SELECT_V2"):
                ranges[x] = min([ranges[x][0], *ends]), max([ranges[x][1], *ends])
    return {x: span for x, span in ranges.items() if np.isfinite(span).all()}


def _from_data(main: Subgraph) -> list[Value]:
    found = dict.fromkeys(main.inputs)
    for node in main.nodes:
        if node.code == "READ_VARIABLE" or (node.code != "SHAPE" and any(x in found for x in node.inputs)):
            found.update(dict.fromkeys(node.outputs))
    read = {*main.outputs, *(x for node in main.nodes for x in node.inputs)}  # a loop leaves others unfilled
    return [x for x in found if x in read]


def _of_scores(array: np.ndarray) -> Span:
    best = array.max(-1)
    unmasked = best[best > MASKED / 2]
    return (unmasked if unmasked.size else best).min() - _NO_WEIGHT, best.max()
