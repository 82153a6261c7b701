"""Computing constants with numpy. Large ones wait until they are written, so only one is held at a time."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lowering.tflite.ir.graph import Node, Value
from shape_inference import is_static

_MOST_GROWTH = 1 << 18  # elements that folding one node may add to the file


def _reducer(reduce: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axes, keepDims: reduce(x, axis=tuple(axes), keepdims=keepDims)


def _strided_slice(x: np.ndarray, *limits: np.ndarray, endMask: int = 0) -> np.ndarray:
    slices = []
    for axis, (start, stop, step) in enumerate(zip(*limits, strict=True)):
        reaches_end = endMask & (1 << axis)
        slices.append(slice(start, None if reaches_end else stop, step))
    return x[tuple(slices)]


def _gather(x: np.ndarray, indices: np.ndarray, axis: int, batchDims: int = 0) -> np.ndarray:
    return np.take_along_axis(x, indices, axis) if batchDims else np.take(x, indices, axis, mode="clip")


def _matmul(x: np.ndarray, y: np.ndarray, adjY: bool) -> np.ndarray:
    return x @ (np.swapaxes(y, -1, -2) if adjY else y)


# Each result is then given the node's dtype and shape, which is all that CAST and RESHAPE need.
_NUMPY: dict[str, Callable[..., Any]] = {
    "ABS": np.abs,
    "ADD": np.add,
    "ATAN2": np.arctan2,
    "BATCH_MATMUL": _matmul,
    "BITCAST": np.ravel,
    "BITWISE_XOR": np.bitwise_xor,
    "BROADCAST_TO": np.broadcast_to,
    "CAST": lambda x: x,
    "CEIL": np.ceil,
    "COMPUTED": lambda x, function: function(x),  # no op of LiteRT's
    "CONCATENATION": lambda *parts, axis: np.concatenate(parts, axis),
    "COS": np.cos,
    "CUMSUM": lambda x, axis: np.cumsum(x, int(axis)),
    "DIV": np.divide,
    "EQUAL": np.equal,
    "EXP": np.exp,
    "FILL": np.full,
    "EMBEDDING_LOOKUP": lambda rows, table: _gather(table, rows, 0),
    "FLOOR": np.floor,
    "FLOOR_DIV": np.floor_divide,
    "FLOOR_MOD": np.mod,
    "FULLY_CONNECTED": lambda x, weight, keepNumDims: x @ weight.T,
    "GATHER": _gather,
    "GREATER": np.greater,
    "GREATER_EQUAL": np.greater_equal,
    "LESS": np.less,
    "LESS_EQUAL": np.less_equal,
    "LOG": np.log,
    "LOGICAL_AND": np.logical_and,
    "LOGICAL_NOT": np.logical_not,
    "LOGICAL_OR": np.logical_or,
    "LOGISTIC": lambda x: 1 / (1 + np.exp(-x)),
    "MAXIMUM": np.maximum,
    "MEAN": _reducer(np.mean),
    "MINIMUM": np.minimum,
    "MUL": np.multiply,
    "NEG": np.negative,
    "NOT_EQUAL": np.not_equal,
    "PAD": np.pad,
    "PADV2": lambda x, widths, fill: np.pad(x, widths, constant_values=fill),
    "POW": np.power,
    "RANGE": np.arange,
    "REDUCE_ALL": _reducer(np.all),
    "REDUCE_ANY": _reducer(np.any),
    "REDUCE_MAX": _reducer(np.max),
    "REDUCE_MIN": _reducer(np.min),
    "REDUCE_PROD": _reducer(np.prod),
    "RELU": lambda x: np.maximum(x, 0),
    "RELU6": lambda x: np.clip(x, 0, 6),
    "RELU_N1_TO_1": lambda x: np.clip(x, -1, 1),
    "RESHAPE": lambda x, *shape, **options: x,
    "REVERSE_V2": lambda x, axes: np.flip(x, tuple(axes)),
    "ROUND": np.rint,
    "RSQRT": lambda x: 1 / np.sqrt(x),
    "SELECT_V2": np.where,
    "SIGN": np.sign,
    "SIN": np.sin,
    "SQRT": np.sqrt,
    "STRIDED_SLICE": _strided_slice,
    "SUB": np.subtract,
    "SUM": _reducer(np.sum),
    "TANH": np.tanh,
    "TRANSPOSE": np.transpose,
}


def has_formula(code: str) -> bool:
    return code in _NUMPY


def can_fold(node: Node) -> bool:
    """Return whether numpy can compute `node`, and its result would not make the file much larger."""
    if node.code not in _NUMPY or not all(value.constant for value in node.inputs):
        return False
    (result,) = node.outputs
    if node.code == "COMPUTED":
        return True
    stored = sum(math.prod(value.shape) for value in node.inputs)
    return is_static(*result.shape) and math.prod(result.shape) <= stored + _MOST_GROWTH


def contents(constant: Value) -> np.ndarray:
    """Return the array of a constant. It may be a view of a weight, so never write to it."""
    known: dict[Value, np.ndarray] = {}
    pending = [constant]
    while pending:  # not recursive, since an unrolled loop makes a long chain
        value = pending[-1]
        if value.data is not None:
            known[value] = value.data
        elif value not in known:
            assert value.node is not None
            if missing := [x for x in value.node.inputs if x not in known]:
                pending += missing
                continue
            known[value] = run(value.node, [known[x] for x in value.node.inputs])
        pending.pop()
    return known[constant]


def run(node: Node, arrays: list[np.ndarray], dtype: np.dtype | None = None) -> np.ndarray:
    """Return the result of `node` on `arrays`, in its own dtype unless `dtype` gives another."""
    (output,) = node.outputs
    with np.errstate(all="ignore"):
        result = np.asarray(_NUMPY[node.code](*arrays, **node.options))
        if node.code == "BITCAST":
            result = result.view(output.dtype)
        return result.astype(dtype or output.dtype, copy=False).reshape(output.shape)
