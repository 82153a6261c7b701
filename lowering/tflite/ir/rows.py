"""Keeping a transformer's tokens as the rows of one matrix.

XNNPACK does not take a reshape to two dynamic sizes, and each gap in its work puts its threads to sleep.
A reshape to rows has one dynamic size. So ops that treat each row alone are moved in front of the first kind,
which then merges with the next reshape.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lowering.tflite.ir.graph import Value
from shape_inference import Shape, is_static, product

if TYPE_CHECKING:
    from lowering.tflite.ir.emitter import Emitter

_ELEMENTWISE = {"ADD", "DIV", "GELU", "LOGISTIC", "MUL", "RELU", "RSQRT", "SQRT", "SUB", "TANH"}
_MOST_WIDENING = 8  # a wider result, such as logits, would cost more to reshape than the gap does


def is_unflattened(x: Value) -> bool:
    """Return whether `x` is [batch, tokens, features], made by a reshape that XNNPACK does not take."""
    if x.rank != 3 or not x.is_float or not x.made_by("RESHAPE"):
        return False
    return [is_static(size) for size in x.shape] == [False, False, True]


def flattened(e: Emitter, x: Value) -> Value:
    """Return `x` as [batch * tokens, features]."""
    return e.reshape(x, (product(x.shape[:2]), x.shape[2]))


def on_rows(e: Emitter, code: str, inputs: Sequence[Value], shape: Shape, options: Any) -> Value | None:
    """Return the op computed on rows and then reshaped, or None unless that delays an input's reshape."""
    if len(shape) != 3 or not is_static(shape[2]):
        return None
    if not any(is_unflattened(x) and x.shape[:2] == shape[:2] for x in inputs):
        return None
    operands = _operands(e, code, inputs, shape)
    if operands is None:
        return None
    matrix = e.op(code, operands, (product(shape[:2]), shape[2]), **options)
    return e.reshape(matrix, shape)


def _operands(e: Emitter, code: str, inputs: Sequence[Value], shape: Shape) -> list[Value] | None:
    """Return the op's inputs as matrices, or None unless it treats each row alone."""
    x, *others = inputs
    if code in _ELEMENTWISE and all(y.rank <= 1 or (y.rank, y.shape[:2]) == (3, shape[:2]) for y in inputs):
        return [y if y.rank <= 1 else flattened(e, y) for y in inputs]
    if code == "FULLY_CONNECTED" and shape[2] <= _MOST_WIDENING * x.shape[2]:
        return [flattened(e, x), *others]
    if code == "MEAN" and others[0].number == 2:  # over the features
        return [flattened(e, x), e.integers([1])]
    return None
