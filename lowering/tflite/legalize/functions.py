"""Activations and transcendental functions."""

import math

import numpy as np

from lowering.ir import FLOAT32, FLOAT64, Builder, Op, Tensor
from lowering.library.error_function import polynomial
from lowering.tflite.ir.graph import Value
from lowering.tflite.legalize import views
from lowering.tflite.legalize.elementwise import binary, kernel, like_result, nan_where, pointwise
from lowering.tflite.legalize.legalizer import Legalizer, expands, handles
from lowering.tflite.legalize.views import View

_UNARY = {
    "ceil": "CEIL",
    "cosine": "COS",
    "floor": "FLOOR",
    "logistic": "LOGISTIC",
    "round_nearest_even": "ROUND",
    "sine": "SIN",
    "tanh": "TANH",
    "hlo_export.elu": "ELU",
    "hlo_export.hardswish": "HARD_SWISH",
}
_LARGEST = float(np.finfo(FLOAT32).max)
_HUGE = 1e37  # a little above this, XNNPACK's roots and logarithm are off by up to a half


@handles(*_UNARY)
def unary(c: Legalizer, op: Op, x: View) -> View:
    return kernel(c, _UNARY[op.kind], x)


@handles("hlo_export.gelu")
def gelu(c: Legalizer, op: Op, x: View) -> View:
    return kernel(c, "GELU", x, approximate=bool(op.attributes["approximate"]))


@handles("hlo_export.leaky_relu")
def leaky_relu(c: Legalizer, op: Op, x: View) -> View:
    slope = op.attributes["slope"]
    if np.float32(slope) == 0:  # which XNNPACK refuses
        return kernel(c, "RELU", x)
    return kernel(c, "LEAKY_RELU", x, alpha=slope)


@handles("hlo_export.prelu")
def prelu(c: Legalizer, op: Op, x: View, slope: View) -> View:
    layout = views.common_layout(c.e, [x], range(x.rank))  # the kernel broadcasts only the slope
    whole = View.laid_out(views.dense(c.e, x, layout), layout, x.shape)
    return binary(c, "PRELU", whole, like_result(op, slope))


@handles("atan2")
def atan2(c: Legalizer, op: Op, y: View, x: View) -> View:
    layout = views.common_layout(c.e, [y, x], range(x.rank))
    both = [views.dense(c.e, each, layout) for each in (y, x)]
    return View.laid_out(c.e.op("ATAN2", both, both[0].shape), layout, x.shape)


def _excess(c: Legalizer, x: Value) -> Value:
    """Return 6 where `x` is huge, and otherwise 0. XNNPACK would not take a select."""
    return c.e.unary("RELU6", c.e.binary("SUB", x, _HUGE))


def _root(c: Legalizer, x: Value) -> Value:
    """Return the square root. A huge `x` is scaled down first, to where XNNPACK is accurate."""
    e = c.e
    if not c.keep_nan or x.constant:
        return e.unary("SQRT", x)
    scale = e.binary("ADD", _excess(c, x), 1)
    return e.binary("MUL", e.unary("SQRT", e.binary("DIV", x, e.binary("MUL", scale, scale))), scale)


@handles("sqrt")
def sqrt(c: Legalizer, op: Op, x: View) -> View:
    """Use a power where the last bit matters: XNNPACK's root of a square can be just too low."""
    if op in c.exact and c.e.profile.has_exact_power:
        return pointwise(c, lambda x: nan_where(c, c.e.binary("POW", x, 0.5), x), x)
    return pointwise(c, lambda x: _root(c, x), x)


@handles("rsqrt")
def rsqrt(c: Legalizer, op: Op, x: View) -> View:
    e = c.e
    if not x.value.span[0] > 0:  # XNNPACK's RSQRT gives NaN for 0
        return pointwise(c, lambda x: e.binary("DIV", 1, _root(c, x)), x)
    if not c.keep_nan or x.value.constant:
        return kernel(c, "RSQRT", x)
    return pointwise(c, lambda x: e.binary("MUL", e.unary("RSQRT", e.binary("MUL", x, 1 / 16)), 1 / 4), x)


@handles("exponential", "log")
def exponential_or_log(c: Legalizer, op: Op, x: View) -> View:
    """Emit EXP or LOG, and a term that restores NaN and infinity and is 0 elsewhere.

    XNNPACK gives finite results for NaN and for log(inf).
    """
    e = c.e
    code = "LOG" if op.name == "log" else "EXP"
    if not c.keep_nan or x.value.constant:
        return kernel(c, code, x)

    def compute(x: Value) -> Value:
        if code == "EXP":  # XNNPACK's overflows a little early, at 88.4
            root = e.unary(code, e.binary("MUL", x, 0.5))
            result = e.binary("MUL", root, root)
        else:  # log(x) == log(x / 7) + log(7), where `x` is huge
            excess = _excess(c, x)
            scaled = e.unary(code, e.binary("DIV", x, e.binary("ADD", excess, 1)))
            result = e.binary("ADD", scaled, e.binary("MUL", excess, math.log(7) / 6))
        return e.binary("ADD", result, e.unary("RELU", e.binary("SUB", x, _LARGEST)))

    return pointwise(c, compute, x)


@expands("log_plus_one")
def log_plus_one(b: Builder, x: Tensor) -> Tensor:
    """Use a series near 0, where the logarithm then adds exactly 0. XNNPACK would not take a select."""
    near = b.clamp(x, -0.25, 0.25)
    ratio = near / (2 + near)
    terms = 10 if x.element == FLOAT64 else 4
    series = ratio * polynomial(ratio * ratio, [2 / (2 * n + 1) for n in range(terms)])
    return series + b.elementwise("log", (1 + x) / (1 + near))


@expands("exponential_minus_one")
def exponential_minus_one(b: Builder, x: Tensor) -> Tensor:
    """Use tanh near 0, where the two exponentials then cancel exactly."""
    near = b.clamp(x, -0.5, 0.5)
    half = b.elementwise("tanh", near * 0.5)
    return 2 * half / (1 - half) + (b.elementwise("exponential", x) - b.elementwise("exponential", near))
