"""Elementwise ops and reductions."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lowering.ir import BOOL, FLOAT32, INT32, Unsupported
from lowering.tflite.gpu.conformer import (
    Conformer,
    around,
    compute_dtype,
    conforms,
    lifted,
    numbers,
    with_size,
)
from lowering.tflite.gpu.ports import RANK
from lowering.tflite.ir import folding, spans
from lowering.tflite.ir.broadcasts import merged_shape, repeating_runs
from lowering.tflite.ir.emitter import COMPARISONS, broadcast_shape
from lowering.tflite.ir.graph import Node, Value
from shape_inference import Shape

_EXACT_AS_FLOAT = 1 << 24  # an integer scalar reaches the shader as a float
_INFINITY_BITS = 0x7F800000
_LARGEST = float(np.finfo(FLOAT32).max)
_NO_WEIGHT = -1e4  # a score this far below the largest, which float16 can hold too
_KEEP_MODERATE = ("ABS", "ADD", "DIV", "MUL", "REDUCE_MIN", "RESHAPE", "SELECT_V2", "SUB", "TRANSPOSE")
_PRODUCTS = ("BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")


@conforms("ABS CEIL COS ELU EXP FLOOR GELU HARD_SWISH LOGICAL_NOT LOGISTIC NEG RELU RELU6 RELU_N1_TO_1")
@conforms("ROUND SIGN SIN SQRT TANH")
def _unary(k: Conformer, node: Node) -> Value:
    x = k.of(node.inputs[0])
    return k.op(node.code, [x], x.shape, **node.options)


def _bits(k: Conformer, x: Value, dtype: np.dtype) -> Value:
    """Return a bitcast behind a barrier. Merged with a comparison, its shader would not compile."""
    return k.fusion_barrier(k.op("BITCAST", [x], x.shape, dtype))


def _operands(k: Conformer, node: Node) -> list[Value]:
    """Return the inputs of an elementwise `node` with four axes each, which broadcast together."""
    shape = node.outputs[0].shape
    if len(shape) <= RANK:
        return list(map(k.of, node.inputs))
    shapes = [(1,) * (len(shape) - x.rank) + x.shape for x in node.inputs]
    runs = repeating_runs(shape, shapes)
    if len(runs) > RANK:
        return [k.expanded(x, shape) for x in node.inputs]
    return [k.of(x, lifted(merged_shape(own, runs))) for x, own in zip(node.inputs, shapes, strict=True)]


def _second_operand(k: Conformer, y: Value, x: Value) -> Value:
    """Return `y` in a form that is read correctly beside `x`. Only some constants are."""
    if y is x:
        return k.e.copy(y)
    if not y.constant:
        return y
    if y.number is not None:
        if y.is_float:
            fits = math.isfinite(y.number)
        else:
            fits = y.dtype == INT32 and abs(y.number) <= _EXACT_AS_FLOAT
        return k.reshape(y, ()) if fits else k.runtime(y)
    return y if y.is_float and broadcast_shape(x, y) == x.shape else k.runtime(y)


def binary(k: Conformer, code: str, x: Value, y: Any, **options: Any) -> Value:
    """Return the op on operands of four axes. `y` may be a Python number."""
    if not isinstance(y, Value):
        y = k.e.constant(np.full((1,) * RANK, y, x.dtype))
    if x.constant and code in ("ADD", "MUL", "MAXIMUM", "MINIMUM"):
        x, y = y, x
    shape = broadcast_shape(x, y)
    x = k.runtime(x)
    if y is not x or code not in ("ADD", "MUL"):  # only these read one tensor twice
        y = _second_operand(k, y, x)
    return k.op(code, [x, y], shape, BOOL if code in COMPARISONS else x.dtype, **options)


@conforms("ADD DIV FLOOR_DIV FLOOR_MOD LOGICAL_AND LOGICAL_OR MAXIMUM MINIMUM MUL SUB")
@conforms(" ".join(COMPARISONS))
def _binary(k: Conformer, node: Node) -> Value:
    x, y = _operands(k, node)
    if node.code == "NOT_EQUAL" and x is y and x.is_float:  # a shader takes every float for its own equal
        bits = _bits(k, k.op("ABS", [x], x.shape), INT32)
        return binary(k, "GREATER", bits, _INFINITY_BITS)
    if node.code in COMPARISONS:
        x = k.as_number(x)
        y = k.as_number(y)
    if node.code == "FLOOR_MOD" and x.is_float:
        return _float_modulo(k, x, y)
    return binary(k, node.code, x, y, **node.options)


def select(k: Conformer, where: Value, x: Value, y: Value) -> Value:
    """Return a select. The kernel broadcasts only the condition and scalars, so the rest is tiled."""
    shape = broadcast_shape(where, x, y)

    def branch(value: Value) -> Value:
        if value.number is not None and (value.is_float or abs(value.number) <= _EXACT_AS_FLOAT):
            return k.reshape(value, ())
        return k.runtime(k.tiled(value, shape))

    branches = [branch(k.as_number(each)) for each in (x, y)]
    if branches[0] is branches[1]:
        return k.tiled(x, shape)
    if all(each.constant for each in branches):
        where = k.tiled(where, shape)
    return k.cast(k.op("SELECT_V2", [where, *branches], shape, branches[0].dtype), x.dtype)


@conforms("SELECT_V2")
def _select(k: Conformer, node: Node) -> Value:
    return select(k, *_operands(k, node))


def _halves(k: Conformer, x: Value) -> tuple[Value, Value]:
    """Return two floats of 12 bits each that add up to `x`. Products of such floats are exact."""
    bits = _bits(k, x, INT32)
    high = _bits(k, binary(k, "SUB", bits, binary(k, "FLOOR_MOD", bits, 1 << 12)), FLOAT32)
    return high, binary(k, "SUB", x, high)


def _float_modulo(k: Conformer, x: Value, y: Value) -> Value:
    """Return Python's `x % y`, with the product subtracted in exact parts.

    The shader's `x - y * floor(x / y)` is off by a whole `y` where the quotient or the product rounds.
    """
    if y.number and math.frexp(abs(y.number))[0] == 0.5:  # a power of two rounds neither
        return binary(k, "FLOOR_MOD", x, y)
    quotient = k.e.unary("FLOOR", binary(k, "DIV", x, y))
    rest = x
    for pair in itertools.product(_halves(k, quotient), _halves(k, y)):
        rest = k.fusion_barrier(binary(k, "SUB", rest, binary(k, "MUL", *pair)))
    is_over = binary(k, "LESS", binary(k, "MUL", rest, k.op("SIGN", [y], y.shape)), 0)
    is_under = binary(k, "GREATER_EQUAL", k.e.unary("ABS", rest), k.op("ABS", [y], y.shape))
    return select(k, is_over, binary(k, "ADD", rest, y), select(k, is_under, binary(k, "SUB", rest, y), rest))


@conforms("RSQRT")
def _inverse_root(k: Conformer, node: Node) -> Value:
    """Clamp the input, because the shader gives NaN for infinity."""
    return k.e.unary("RSQRT", binary(k, "MINIMUM", k.of(node.inputs[0]), _LARGEST))


@conforms("LOG")
def _logarithm(k: Conformer, node: Node) -> Value:
    """Select -inf for 0, where the shader gives -88, which would pass for a small probability."""
    x = k.of(node.inputs[0])
    result = _unary(k, node)
    if node.inputs[0].span[0] > 0:
        return result
    return select(k, binary(k, "EQUAL", x, 0), k.of(k.e.constant(-math.inf, FLOAT32)), result)


@conforms("ATAN2")
def _angle(k: Conformer, node: Node) -> Value:
    """Let the signs decide where `y` is 0, because the shader is undefined there."""
    y, x = map(k.runtime, _operands(k, node))
    angle = k.op("ATAN2", [y, k.e.copy(x) if x is y else x], y.shape)
    is_below, is_left = (binary(k, "LESS", _bits(k, each, INT32), 0) for each in (y, x))
    on_axis = binary(k, "MUL", k.cast(is_left, FLOAT32), math.pi)
    return select(
        k, binary(k, "EQUAL", y, 0), select(k, is_below, binary(k, "MUL", on_axis, -1), on_axis), angle
    )


@conforms("POW")
def _power(k: Conformer, node: Node) -> Value:
    """Handle a negative base and 0 ** 0, on which the shader fails since it takes a logarithm."""
    x, y = _operands(k, node)
    e = k.e
    base, exponent = node.inputs
    result = binary(k, "POW", x if base.span[0] >= 0 else e.unary("ABS", x), y)
    if base.span[0] < 0 and (exponent.number is None or exponent.number % 2 == 1):
        is_odd = binary(k, "EQUAL", binary(k, "FLOOR_MOD", y, 2), 1)
        flips = binary(k, "LOGICAL_AND", binary(k, "LESS", x, 0), is_odd)
        result = select(k, flips, binary(k, "MUL", result, -1), result)
    if exponent.number in (None, 0) and not base.span[0] > 0:
        result = select(k, binary(k, "EQUAL", y, 0), k.of(e.constant(1, FLOAT32)), result)
    return result


def _with_negative_slope(k: Conformer, x: Value, slope: Any) -> Value:
    below = binary(k, "MUL", binary(k, "MINIMUM", x, 0), slope)
    return binary(k, "ADD", k.op("RELU", [x], x.shape), below)


@conforms("LEAKY_RELU")
def _leaky_relu(k: Conformer, node: Node) -> Value:
    """Use the shader only for a slope from 0 to 1, since it takes the larger of `x` and `alpha * x`."""
    alpha = node.options["alpha"]
    return _unary(k, node) if 0 <= alpha <= 1 else _with_negative_slope(k, k.of(node.inputs[0]), alpha)


@conforms("PRELU")
def _prelu(k: Conformer, node: Node) -> Value:
    return _with_negative_slope(k, *_operands(k, node))


@conforms("CAST")
def _cast(k: Conformer, node: Node) -> Value:
    """Wrap narrow integers around by arithmetic, because the shaders have no such types."""
    (old,) = node.inputs
    dtype = node.outputs[0].dtype
    x = k.cast(k.of(old), compute_dtype(dtype))
    if dtype.kind not in "iu" or dtype == INT32 or spans.within(old, dtype):
        return x
    low, high = spans.span_of_dtype(dtype)
    return binary(k, "ADD", binary(k, "FLOOR_MOD", binary(k, "SUB", x, low), high - low + 1), low)


@conforms("BITCAST")
def _bitcast(k: Conformer, node: Node) -> Value:
    (old,) = node.inputs
    dtype = node.outputs[0].dtype
    if {old.dtype, dtype} != {FLOAT32, INT32}:
        raise Unsupported(f"the GPU cannot read {old.dtype} as {dtype}", 'use target="cpu"')
    return _bits(k, k.of(old), dtype)


def _reduced(k: Conformer, code: str, x: Value, axes: Sequence[int], *, is_finite: bool = False) -> Value:
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    may_be_masked = code in ("REDUCE_MAX", "REDUCE_MIN") and not is_finite
    if x.is_float and RANK - 1 in axes and (may_be_masked or x in k.dirty_lanes):
        # The shader blanks spare channels by a product, which an infinity turns into NaN.
        x = binary(k, "MINIMUM", binary(k, "MAXIMUM", x, -_LARGEST), _LARGEST)
    return k.op(code, [x, k.e.integers(axes)], shape, keepDims=True)


@conforms("MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM")
def _reduce(k: Conformer, node: Node) -> Value:
    old = node.inputs[0]
    axes = numbers(node.inputs[1])
    x = k.of(old)
    shape = old.shape
    if old.rank <= RANK:
        is_finite = old.made_by("ABS") is not None or _is_unmasked(old)
        return _reduced(k, node.code, x, [axis + RANK - old.rank for axis in axes], is_finite=is_finite)
    for axis in axes:
        view, place = around(shape, axis)
        x = _reduced(k, node.code, k.reshape(x, view), [place])
        shape = with_size(shape, axis, 1)
    return x


def _along(k: Conformer, node: Node) -> tuple[Value, int]:
    """Return the input of a node that works along one axis, with four axes, and that axis among them."""
    view, place = around(node.inputs[0].shape, numbers(node.inputs[1]))
    return k.of(node.inputs[0], view), place


@conforms("ARG_MAX ARG_MIN")
def _arg_extreme(k: Conformer, node: Node) -> Value:
    """Search a mask of the extreme, because the shader starts its search above the lowest numbers."""
    x, axis = _along(k, node)
    best = _reduced(k, node.code.replace("ARG", "REDUCE"), x, [axis])
    is_best = k.cast(binary(k, "EQUAL", x, best), FLOAT32)
    shape: Shape = x.shape[:axis] + x.shape[axis + 1 :]
    return k.op("ARG_MAX", [is_best, k.e.integers(axis)], shape, INT32, **node.options)


@conforms("CUMSUM")
def _cumsum(k: Conformer, node: Node) -> Value:
    x, axis = _along(k, node)
    return k.op("CUMSUM", [x, k.e.integers(axis)], x.shape)


def _is_unmasked(x: Value, depth: int = 12) -> bool:
    """Return whether the scores `x` come from products and small constants alone, and so hold no mask."""
    if not x.is_float:
        return True
    if x.constant:
        return bool((np.abs(folding.contents(x)) < -_NO_WEIGHT).all())
    if node := x.made_by(*_KEEP_MODERATE):
        return depth > 0 and all(_is_unmasked(each, depth - 1) for each in node.inputs)
    return x.made_by(*_PRODUCTS) is not None


@conforms("SOFTMAX")
def _softmax(k: Conformer, node: Node) -> Value:
    """Clamp scores that may be masked, because the shader turns a row with -inf into NaN."""
    x = k.of(node.inputs[0])
    if not _is_unmasked(node.inputs[0]):
        shifted = binary(k, "SUB", x, _reduced(k, "REDUCE_MAX", x, [RANK - 1]))
        x = binary(k, "MAXIMUM", shifted, _NO_WEIGHT)
    return k.op("SOFTMAX", [x], x.shape, **node.options)
