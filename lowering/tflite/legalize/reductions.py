"""Ops that read along whole axes."""

import math
from collections.abc import Sequence

from lowering.ir import BOOL, Op, Unsupported
from lowering.library import activations
from lowering.tflite.ir.graph import Value
from lowering.tflite.legalize import views
from lowering.tflite.legalize.elementwise import magnitude, nan_where
from lowering.tflite.legalize.emptiness import may_be_empty, on_nonempty
from lowering.tflite.legalize.legalizer import Legalizer, handles
from lowering.tflite.legalize.movement import on_axes
from lowering.tflite.legalize.views import View

_REDUCERS = {
    "add": "SUM",
    "and": "REDUCE_ALL",
    "maximum": "REDUCE_MAX",
    "minimum": "REDUCE_MIN",
    "multiply": "REDUCE_PROD",
    "or": "REDUCE_ANY",
}


def _reduce(c: Legalizer, code: str, x: View, axes: Sequence[int], *, keep: bool) -> View:
    def change(value: Value, places: dict) -> Value:
        result = c.e.reduce(code, value, list(places))
        if code in ("REDUCE_MAX", "REDUCE_MIN") and value.is_float and c.keep_nan and not value.constant:
            return nan_where(c, result, c.e.reduce("SUM", magnitude(c, value), list(places)))
        return result

    # Along a broadcast axis, a maximum or a mean is the stored element itself.
    counts_repeats = code in ("SUM", "REDUCE_PROD")
    needed = [a for a in axes if counts_repeats or a in x.varying or may_be_empty(c, [x.shape[a]])]
    result = on_axes(c.e, x, dict.fromkeys(needed), change)
    return result if keep else result.transposed([axis for axis in range(x.rank) if axis not in axes])


@handles("reduce")
def reduce(c: Legalizer, op: Op, x: View) -> View:
    combiner = op.attributes["combiner"]
    if combiner in ("and", "or") and x.value.dtype != BOOL:
        raise Unsupported(f"LiteRT cannot reduce integers by bitwise {combiner}")
    return _reduce(c, _REDUCERS[combiner], x, op.attributes["axes"], keep=False)


@handles("hlo_export.mean")
def mean(c: Legalizer, op: Op, x: View) -> View | None:
    axes = op.attributes["axes"]
    if may_be_empty(c, [x.shape[axis] for axis in axes]):
        return None
    return _reduce(c, "MEAN", x, axes, keep=op.attributes["keepdim"])


@handles("hlo_export.softmax")
def softmax(c: Legalizer, op: Op, x: View) -> View:
    e = c.e
    axis = op.attributes["axis"]
    if may_be_empty(c, [x.shape[axis]]):
        return on_nonempty(c, op, lambda b, x: activations.softmax(b, x, axis), x, fill=-math.inf)
    layout = views.with_last(x, axis)
    value = views.arrange(e, x, layout, [axis])
    rows = views.merged(e, value, views.runs_of(c.e, value.shape, [other == axis for other in layout]))
    return View.laid_out(e.reshape(e.unary("SOFTMAX", rows, beta=1.0), value.shape), layout, x.shape)


@handles("hlo_export.cumsum")
def cumsum(c: Legalizer, op: Op, x: View) -> View | None:
    if x.value.dtype.name not in c.e.profile.kernels["CUMSUM"].dtypes.split():
        return None

    def change(value: Value, places: dict) -> Value:
        return c.e.op("CUMSUM", [value, c.e.integers(*places)], value.shape)

    return on_axes(c.e, x, {op.attributes["axis"]: None}, change)
