"""Sorts and arg-extremes. LiteRT's kernels misplace NaN, so floats are sorted by integer keys."""

from lowering.ir import BOOL, FLOAT64, INT32, INT64, Builder, Op, Tensor, dtypes
from lowering.tflite.legalize import one_hot, views
from lowering.tflite.legalize.emptiness import may_be_empty
from lowering.tflite.legalize.legalizer import Legalizer, handles
from lowering.tflite.legalize.views import View
from shape_inference import Size, is_static, product


def _key(b: Builder, x: Tensor, *, descending: bool) -> Tensor:
    """Return integers that are largest for the elements of `x` that sort first.

    NaN is the largest float, and -0.0 equals 0.0.
    """
    if x.is_float:
        bits = b.bitcast(x, INT64 if x.element == FLOAT64 else INT32)
        ordered = b.select(bits < 0, dtypes.lowest(bits.element) - bits, bits)
        x = b.select(b.ne(x, x), dtypes.highest(bits.element), ordered)
    elif x.element == BOOL:
        x = b.convert(x, INT32)
    return x if descending else ~x


def _top(c: Legalizer, operands: tuple[View, ...], axis: int, count: Size, *, descending: bool) -> list[View]:
    """Return the first `count` of each operand once sorted by the first, and then their positions."""
    e = c.e
    shape = operands[0].shape
    layout = [*(other for other in range(len(shape)) if other != axis), axis]
    leading = [shape[other] for other in layout[:-1]]
    keys = c.expand(lambda b, x: _key(b, x, descending=descending), operands[0])
    matrix = [product(leading), shape[axis]]
    keys, *rows = (e.reshape(views.dense(e, x, layout), matrix) for x in (keys, *operands))
    if keys is rows[0] and not is_static(*shape):  # the file will not say that the keys can be resized
        keys = e.copy(keys)
    kept = (product(leading), count)
    if e.takes("TOPK_V2", keys):
        _, order = e.add("TOPK_V2", [keys, e.sizes.scalar(count)], [(keys.dtype, kept), (INT32, kept)])
    else:
        order = c.dense(c.expand(lambda b, keys: one_hot.top_order(b, keys, count), View.plain(keys)))
    results = [*(e.op("GATHER", [x, order], kept, axis=1, batchDims=1) for x in rows), order]
    shape = (*shape[:axis], count, *shape[axis + 1 :])
    return [View.laid_out(e.reshape(x, [*leading, count]), layout, shape) for x in results]


@handles("sort")
def sort(c: Legalizer, op: Op, *operands: View) -> list[View]:
    """Sort by TOPK_V2, which keeps equal keys in their order."""
    axis = op.attributes["axis"]
    *results, _ = _top(c, operands, axis, operands[0].shape[axis], descending=op.attributes["descending"])
    return results


@handles("hlo_export.top_k")
def top_k(c: Legalizer, op: Op, x: View) -> list[View]:
    return _top(c, (x,), x.rank - 1, op.results[0].shape[-1], descending=True)


@handles("hlo_export.arg_extreme")
def arg_extreme(c: Legalizer, op: Op, x: View) -> View | None:
    e = c.e
    axis = op.attributes["axis"]
    shape = op.results[0].shape
    if x.value.dtype == INT64 or may_be_empty(c, [x.shape[axis]]):
        return None

    def first(code: str, x: View) -> View:
        layout = views.common_layout(c.e, [x], [axis])
        value = views.arrange(e, x, layout, whole=[axis])
        place = layout.index(axis)
        stored = value.shape[:place] + value.shape[place + 1 :]
        if value.dtype == BOOL:  # which the reference kernels lack
            value = e.cast(value, INT32)
        found = e.op(code, [value, e.integers(place)], stored, INT32, outputType=2)
        found.span = (0, min(c.sizes.upper_bound(x.shape[axis]) or found.span[1], found.span[1]))
        rest = [other for other in layout if other != axis]
        rest = [other - 1 if other is not None and other > axis else other for other in rest]
        return View.laid_out(found, rest, shape)

    best = first("ARG_MAX" if op.attributes["largest"] else "ARG_MIN", x)
    if not x.value.is_float or not c.keep_nan:
        return best
    # PyTorch gives the position of the first NaN, if there is one.
    nan = c.expand(lambda b, x: b.ne(x, x), x)
    places = first("ARG_MAX", nan), best
    return c.expand(lambda b, nan, *places: b.select(b.reduce(nan, "or", [axis]), *places), nan, *places)
