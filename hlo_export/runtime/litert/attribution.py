"""From the profiler's events to the ops of the file.

An event of a builtin op has the op's index. One of XNNPACK has only a kernel's name, and XNNPACK fuses and
splits ops, but it keeps their order. So the kernels of each partition are aligned with its ops.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hlo_export.runtime.litert.profiler import Event
from lowering.tflite import packages

_CONTROL_FLOW = ("WHILE", "IF", "CALL_ONCE")  # their times include those of the ops inside

# Kernels and ops that stand for each other. Any other kernel has the name of its op.
_KINDS = (
    "CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED BATCH_MATMUL"
    " CONVOLUTION DECONVOLUTION BATCH_MATRIX_MULTIPLY DYNAMIC_FULLY_CONNECTED",
    "MAX_POOL_2D MAX_POOLING",
    "AVERAGE_POOL_2D AVERAGE_POOLING",
    "RESHAPE EXPAND_DIMS SQUEEZE STATIC_RESHAPE STATIC_EXPAND_DIMS",
    "SLICE STRIDED_SLICE",
    "CONCATENATION SPLIT COPY",
    "PAD PADV2 CONSTANT_PAD",
    "QUANTIZE DEQUANTIZE CAST CONVERT",
    "RELU RELU6 RELU_N1_TO_1 CLAMP",
    "MEAN MEAN_SQUARED",
    "SUM SUM_SQUARED",
    "SUB SUBTRACT",
    "MUL MULTIPLY SQUARE",
    "DIV DIVIDE",
    "NEG NEGATE",
    "LOGISTIC SIGMOID",
    "HARD_SWISH HARDSWISH",
    "GELU APPROXGELU",
    "SQRT SQUARE_ROOT",
    "RSQRT RECIPROCAL_SQUARE_ROOT",
)
_KIND_OF = {name: names.split()[0] for names in _KINDS for name in names.split()}
_PRODUCT = "CONV_2D"  # each has one kernel, so these matches outweigh those of any cheap ops between them
_PRODUCT_SCORE = 100


@dataclass(eq=False)
class TimedOp:
    subgraph: int
    index: int
    code: str
    inputs: Sequence[int]
    outputs: Sequence[int]
    is_delegated: bool = True
    kernels: dict[str, None] = field(default_factory=dict)  # the names of XNNPACK's, in order
    microseconds: float = 0.0


def attribute(model: Any, events: Sequence[Event]) -> list[TimedOp]:
    """Return the ops that took time in a call of a packed `Model`. Those in loops have their total."""
    timed = []
    for subgraph in dict.fromkeys(event.subgraph for event in events):
        ops = _ops_of(model, subgraph)
        _attribute(ops, [event for event in events if event.subgraph == subgraph])
        timed += [op for op in ops if (op.kernels or not op.is_delegated) and op.code not in _CONTROL_FLOW]
    return timed


def _ops_of(model: Any, subgraph: int) -> list[TimedOp]:
    names, table = packages.enum_names(packages.schema().BuiltinOperator), model.Subgraphs(subgraph)
    return [
        TimedOp(
            subgraph,
            index,
            names[model.OperatorCodes(op.OpcodeIndex()).BuiltinCode()],
            [op.Inputs(i) for i in range(op.InputsLength())],
            [op.Outputs(i) for i in range(op.OutputsLength())],
        )
        for index, op in enumerate(map(table.Operators, range(table.OperatorsLength())))
    ]


def _attribute(ops: Sequence[TimedOp], events: Sequence[Event]) -> None:
    """A partition is all the delegated ops whose inputs are ready when it starts, as LiteRT forms it."""
    for event in events:
        if not event.is_delegated:
            ops[event.place].is_delegated = False
    makers = {tensor: op for op in ops for tensor in op.outputs}
    done: set[TimedOp] = set()

    def take_partition() -> list[TimedOp]:
        taken = []
        for op in ops:
            is_next = op.is_delegated and op not in done
            if is_next and all(makers[x] in done for x in op.inputs if x in makers):
                done.add(op)
                taken.append(op)
        return taken

    for step in _steps(events):
        if step[0].is_delegated:
            if not (partition := take_partition()):  # a loop has begun its next round
                done.clear()
                partition = take_partition()
            places = _aligned(tuple(each.name for each in step), tuple(op.code for op in partition))
            for event, place in zip(step, places, strict=True):
                partition[place].kernels[event.name] = None
                partition[place].microseconds += event.microseconds
        else:
            if (op := ops[step[0].place]) in done:
                done.clear()
            done.add(op)
            op.microseconds += step[0].microseconds


def _steps(events: Sequence[Event]) -> Iterator[Sequence[Event]]:
    """Yield each builtin op alone, and the kernels of each partition together."""
    starts = [i for i, event in enumerate(events) if not event.is_delegated or event.place == 0]
    for start, end in zip(starts, [*starts[1:], len(events)], strict=True):
        yield events[start:end]


def _kind(name: str) -> str:
    word = name.partition(" (")[0].upper().replace(" ", "_")
    return _KIND_OF.get(word, word)


@functools.lru_cache(64)
def _aligned(kernels: tuple[str, ...], codes: tuple[str, ...]) -> list[int]:
    """Return the place of each kernel's op, by the heaviest common subsequence of their kinds."""
    kinds = np.array(list(map(_kind, codes)))
    scores = np.zeros((len(kernels) + 1, len(codes) + 1), np.int32)
    for row, kind in enumerate(map(_kind, kernels)):
        matched = scores[row, :-1] + (kinds == kind) * (_PRODUCT_SCORE if kind == _PRODUCT else 1)
        scores[row + 1, 1:] = np.maximum.accumulate(np.maximum(scores[row, 1:], matched))
    places, column = [], len(codes)
    for row in range(len(kernels), 0, -1):
        if scores[row, column] > scores[row - 1, column]:
            column = int(np.searchsorted(scores[row], scores[row, column])) - 1
            places.append(column)
        elif _kind(kernels[row - 1]) == "QUANTIZE" and column < len(codes):  # it prepares the next op's input
            places.append(column)
        else:  # such as a fused activation, or the rest of a concatenation
            places.append(max(column - 1, 0))
    return places[::-1]
