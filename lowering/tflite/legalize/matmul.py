"""Matrix products: FULLY_CONNECTED where one side is a weight, and BATCH_MATMUL otherwise."""

from collections.abc import Sequence

from lowering.ir import FLOAT32, Builder, Op, Tensor
from lowering.tflite.ir.emitter import Emitter
from lowering.tflite.legalize import views
from lowering.tflite.legalize.emptiness import may_be_empty, on_nonempty
from lowering.tflite.legalize.legalizer import Legalizer, handles
from lowering.tflite.legalize.views import View
from shape_inference import le, product

_MOST_BATCH_AXES = 2
_EXACT_IN_FLOATS = 2**24
_FEWEST_TERMS = 256
_FEW_ROWS = 16
_LARGE_MATRIX = 1 << 13  # elements


def _ordered(e: Emitter, x: View, batch: Sequence[int], contract: Sequence[int]) -> View:
    """Return `x` with the batch axes first, then the free ones, and then the contracted ones as one."""
    kept = [*batch, *(axis for axis in range(x.rank) if axis not in (*batch, *contract))]
    x = x.transposed([*kept, *contract])
    return views.reshape(e, x, [*x.shape[: len(kept)], product(x.shape[len(kept) :])])


def _is_weight(x: View, batch: int) -> bool:
    """Return whether `x` is a constant that is the same across the first `batch` axes."""
    return x.value.constant and all(axis >= batch for axis in x.varying)


@handles("dot_general")
def dot_general(c: Legalizer, op: Op, x: View, y: View) -> View:
    e = c.e
    shape = op.results[0].shape
    axes = op.attributes
    if not y.value.constant and may_be_empty(c, x.shape + y.shape):
        return on_nonempty(c, op, lambda b, x, y: b.apply(op.name, [x, y], **axes), x, y)
    x = _ordered(e, x, axes["lhs_batch"], axes["lhs_contract"])
    y = _ordered(e, y, axes["rhs_batch"], axes["rhs_contract"])
    batch = len(axes["lhs_batch"])
    if not x.value.is_float:  # LiteRT has no product of plain integers
        terms = _EXACT_IN_FLOATS // max(_largest_magnitude(x) * _largest_magnitude(y), 1)
        if terms >= _FEWEST_TERMS and isinstance(x.shape[-1], int):
            return c.expand(lambda b, x, y: _in_floats(b, x, y, batch, int(terms)), x, y)
        return c.expand(lambda b, x, y: _by_sums(b, x, y, batch), x, y)
    if _is_weight(y, batch):
        return _fully_connected(e, x, y.transposed(range(batch, y.rank)))
    if _is_weight(x, batch):
        swapped = _fully_connected(e, y, x.transposed(range(batch, x.rank)))
        order = [*range(batch), *range(y.rank - 1, swapped.rank), *range(batch, y.rank - 1)]
        return swapped.transposed(order)
    if batch and not c.repack_cache and _is_cache(e, y, x, batch):
        swapped = _batch_matmul(e, y, x, batch)
        last = swapped.rank - 1
        return views.reshape(e, swapped.transposed([*range(last - 1), last, last - 1]), shape)
    return views.reshape(e, _batch_matmul(e, x, y, batch), shape)


def _is_cache(e: Emitter, y: View, x: View, batch: int) -> bool:
    """Return whether `y` is large and meets only a few rows of `x`, as a key-value cache does.

    XNNPACK repacks the right operand at each call. It reads the left in place, if that is stored with the
    contracted axis last, but then fills only a few lanes of its vectors.
    """
    if y.value.constant or y.is_permuted or len(y.varying) < sum(size != 1 for size in y.shape):
        return False
    rows = e.env.upper_bound(product(x.shape[batch:-1]))
    has_few_rows = rows is not None and rows <= _FEW_ROWS
    return has_few_rows and not e.env.proves(le(product(y.shape[batch:]), _LARGE_MATRIX))


def _largest_magnitude(x: View) -> float:
    return max(map(abs, x.value.span))


def _in_floats(b: Builder, x: Tensor, y: Tensor, batch: int, terms: int) -> Tensor:
    """Return a product of integers in parts of `terms` terms, which float32 sums exactly."""
    total = None
    batch_axes = range(batch)
    contracted = ([x.rank - 1], [y.rank - 1])
    for start in range(0, max(x.shape[-1], 1), terms):
        stop = min(start + terms, x.shape[-1])
        left, right = (b.slice_axis(b.convert(z, FLOAT32), z.rank - 1, start, stop) for z in (x, y))
        part = b.convert(b.dot_general(left, right, contracted, (batch_axes, batch_axes)), x.element)
        total = part if total is None else total + part
    assert total is not None
    return total


def _by_sums(b: Builder, x: Tensor, y: Tensor, batch: int) -> Tensor:
    """Return the product as an elementwise one that is summed, which works for any dtype."""
    rows = x.rank - 1 - batch
    columns = y.rank - 1 - batch
    x = b.unsqueeze(x, *range(batch + rows, batch + rows + columns))
    return b.reduce(x * b.unsqueeze(y, *range(batch, batch + rows)), "add", [x.rank - 1])


def _fully_connected(e: Emitter, x: View, weight: View) -> View:
    """Return the product of operands that both end with the contracted axis.

    The other axes of `x` stay as they are stored.
    """
    last = x.rank - 1
    columns = weight.shape[:-1]
    width = product(columns)
    layout = views.with_last(x, last)
    if len(layout) == 1:  # a vector becomes one row
        layout = [None, *layout]
    value = views.arrange(e, x, layout, [last])
    rows = views.merged(e, value, views.runs_of(e, value.shape, [axis == last for axis in layout]))
    matrix = e.reshape(views.dense(e, weight), [width, weight.shape[-1]])
    if matrix.constant:
        result = e.op("FULLY_CONNECTED", [rows, matrix], (*rows.shape[:-1], width), keepNumDims=True)
    else:
        result = e.op("BATCH_MATMUL", [rows, matrix], (*rows.shape[:-1], width), adjY=True)
    result = e.reshape(result, (*value.shape[:-1], width))
    return views.reshape(e, View.laid_out(result, layout, (*x.shape[:-1], width)), x.shape[:-1] + columns)


def _batch_matmul(e: Emitter, x: View, y: View, batch: int) -> View:
    """Return the product of operands that start with `batch` axes and end with the contracted one."""
    batch_shape = x.shape[:batch] if batch <= _MOST_BATCH_AXES else (product(x.shape[:batch]),)
    y = views.reshape(e, y, [*batch_shape, product(y.shape[batch:-1]), y.shape[-1]])
    if batch or not 2 <= x.rank <= _MOST_BATCH_AXES + 2:
        x = views.reshape(e, x, [*batch_shape, product(x.shape[batch:-1]), x.shape[-1]])
    columns = y.rank - 2
    depth = y.rank - 1
    # The kernel takes `y` either way round, so it stays as it is stored.
    is_transposed = [axis for axis in y.varying if axis >= columns] != [depth, columns]
    order = [*range(columns), *((columns, depth) if is_transposed else (depth, columns))]
    left = views.arrange(e, x, range(x.rank), [x.rank - 2, x.rank - 1])
    right = views.arrange(e, y, order, [columns, depth])
    stored = [right.shape[axis] if size == 1 and batch else size for axis, size in enumerate(left.shape[:-2])]
    result = e.op("BATCH_MATMUL", [left, right], (*stored, x.shape[-2], y.shape[columns]), adjY=is_transposed)
    return View.laid_out(result, range(x.rank), (*x.shape[:-1], y.shape[columns]))
