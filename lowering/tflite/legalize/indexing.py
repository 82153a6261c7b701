"""Reading and writing at positions that are computed."""

import operator
from collections.abc import Sequence
from functools import partial, reduce

from lowering.ir import INT32, INT64, Builder, Op, Tensor, define, dtypes
from lowering.library.scans import prefix_scan
from lowering.tflite.ir.graph import Value
from lowering.tflite.legalize import one_hot, views
from lowering.tflite.legalize.emptiness import may_be_empty
from lowering.tflite.legalize.legalizer import Legalizer, handles
from lowering.tflite.legalize.views import View
from shape_inference import Shape, is_static, product

_EMBEDDING = 1 << 10  # elements of a table that is worth quantising

define("scatter_last scatter_sum", 2)


def _is_embedding(table: Value, place: int, indices: Value) -> bool:
    is_table = table.constant and table.is_float and table.rank == 2 and product(table.shape) >= _EMBEDDING
    return is_table and place == 0 and indices.rank > 0 and not indices.known_at_allocation


@handles("take")
def take(c: Legalizer, op: Op, x: View, indices: View) -> View:
    """Gather along one axis, with both operands in the layouts that they have."""
    e = c.e
    axis = op.attributes["axis"]
    shape = op.results[0].shape
    # The axis of the result that each other axis of `x` becomes.
    renamed = {old: old for old in range(axis)}
    renamed |= {old: old + indices.rank - 1 for old in range(axis + 1, x.rank)}
    if axis not in x.varying:  # every index gives the same slice
        return x.transposed(list(renamed)).broadcast(shape, list(renamed.values()))
    table_layout = x.layout
    index_layout = indices.layout
    if len(table_layout) + len(index_layout) - 1 > e.profile.preferred_rank(shape):
        table_layout = list(x.varying)
        index_layout = list(indices.varying)
    # An index that is repeated no times must not be read, since the table may then be empty too.
    repeated = [each for each in range(indices.rank) if each not in indices.varying]
    optional = [each for each in repeated if may_be_empty(c, [indices.shape[each]])]
    index_layout = [*index_layout, *(each for each in optional if each not in index_layout)]
    table = views.arrange(e, x, table_layout)
    places = e.cast(views.arrange(e, indices, index_layout, whole=optional), INT32)
    place = table_layout.index(axis)
    if _is_embedding(table, place, places):
        count = product(places.shape)
        rows = e.reshape(places, [count])
        found = e.op("EMBEDDING_LOOKUP", [rows, table], (count, table.shape[1]), table.dtype)
        result = e.reshape(found, places.shape + table.shape[1:])
    else:
        result = e.gather(table, places, place)
    layout = [None if old is None else renamed.get(old) for old in table_layout]
    layout[place : place + 1] = [None if old is None else axis + old for old in index_layout]
    return View.laid_out(result, layout, shape)


def _flat_indices(c: Legalizer, shape: Shape, indices: Tensor) -> View:
    """Return one index for each row of `indices`, into the axes that they address merged into one."""
    joined = indices.made_by("concatenate")
    depth = indices.shape[-1]
    last = indices.rank - 1
    # LiteRT joins and splits short rows element by element, so the columns are taken from before that.
    parts = joined.operands if joined and joined.attributes["axis"] == last else [indices]

    def formula(b: Builder, *parts: Tensor) -> Tensor:
        columns = [
            b.squeeze(b.slice_axis(x, last, i, i + 1), last) for x in parts for i in range(x.shape[-1])
        ]
        terms = [b.convert(x, INT32) * product(shape[axis + 1 : depth]) for axis, x in enumerate(columns)]
        return reduce(operator.add, terms)

    return c.expand(formula, *(c.views[x] for x in parts))


def _as_rows(b: Builder, x: Tensor, depth: int) -> Tensor:
    return b.reshape(x, [product(x.shape[:depth]), *x.shape[depth:]])


@handles("gather_nd")
def gather_nd(c: Legalizer, op: Op, x: View, indices: View) -> View:
    """Use GATHER on flat indices, because GATHER_ND fails on an empty input."""
    places = _flat_indices(c, x.shape, op.operands[1])
    return c.expand(lambda b, x, places: b.take(_as_rows(b, x, indices.shape[-1]), places, 0), x, places)


@handles("dynamic_slice")
def dynamic_slice(c: Legalizer, op: Op, x: View, *starts: View) -> View:
    def formula(b: Builder, x: Tensor, *starts: Tensor) -> Tensor:
        for axis, (start, size) in enumerate(zip(starts, op.results[0].shape, strict=True)):
            if size != x.shape[axis]:
                x = b.take(x, b.iota([size]) + b.clamp(start, 0, x.shape[axis] - size), axis)
        return x

    return c.expand(formula, x, *starts)


@handles("dynamic_update_slice")
def update_slice(c: Legalizer, op: Op, x: View, update: View, *starts: View) -> View:
    """Update a static tensor with four axes at least, since the GPU's shader mistakes those of others."""
    added = max(4 - x.rank, 0) if is_static(*x.shape, *update.shape) else 0
    layout = [*[None] * added, *range(x.rank)]
    corner = c.expand(lambda b, *starts: b.stack([b.constant(0, INT32)] * added + [*starts], 0), *starts)
    whole = views.dense(c.e, x, layout)
    part = views.dense(c.e, update, layout)
    result = c.e.op("DYNAMIC_UPDATE_SLICE", [whole, part, c.dense(corner)], whole.shape)
    return View.laid_out(result, layout, x.shape)


@handles("scatter")
def scatter(c: Legalizer, op: Op, x: View, indices: View, updates: View) -> View:
    combiner = op.attributes["combiner"]

    def formula(b: Builder, x: Tensor, places: Tensor, updates: Tensor) -> Tensor:
        rows = _as_rows(b, x, indices.shape[-1])
        count = places.numel
        width = product(rows.shape[1:])
        rows = b.reshape(rows, [rows.shape[0], width])
        updates = b.reshape(updates, [count, width])
        return b.reshape(_scatter_rows(b, rows, b.reshape(places, [count]), updates, combiner), x.shape)

    return c.expand(formula, x, _flat_indices(c, x.shape, op.operands[1]), updates)


def _scatter_rows(b: Builder, rows: Tensor, places: Tensor, updates: Tensor, combiner: str) -> Tensor:
    """Return the matrix `rows`, with each row of `updates` combined into the one that `places` names."""
    if combiner == "set":
        return _overwrite(b, rows, places, updates)
    if combiner == "add":
        return rows + _sums(b, rows.shape, places, updates)
    if combiner in ("or", "and"):
        hits = b.convert(updates if combiner == "or" else ~updates, INT32)
        hit = _scatter_rows(b, b.full(rows.shape, 0, INT32), places, hits, "add") > 0
        return rows | hit if combiner == "or" else rows & ~hit
    # LiteRT's segment kernels size their results late, so a sort puts the update that must win last
    # among those of its cell. For a product, that one is first given the product of them all.
    cells = b.reshape(b.unsqueeze(places, 1) * rows.shape[1] + b.iota(rows.shape[1:]), [updates.numel])
    values = b.reshape(updates, cells.shape)
    if combiner == "multiply":
        cells, values = b.sort([cells, values], 0)

        def within_a_run(earlier: Sequence[Tensor], later: Sequence[Tensor]) -> list[Tensor]:
            return [later[0], b.select(b.eq(earlier[0], later[0]), earlier[1] * later[1], later[1])]

        values = prefix_scan(b, [cells, values], 0, within_a_run)[1]
    else:
        key = values
        if combiner == "minimum":  # NaN must still come last
            key = -values if values.is_float else ~values
        _, cells, values = b.sort([key, cells, values], 0)
    start = b.full([rows.numel], dtypes.identity_of(combiner, rows.element), rows.element)
    return b.elementwise(combiner, rows, b.reshape(_overwrite(b, start, cells, values), rows.shape))


def _sums(b: Builder, shape: Shape, places: Tensor, updates: Tensor) -> Tensor:
    """Return the sum of the updates for each row.

    An old runtime's kernel divides by the sizes, so an axis that may be empty gets an extra slice of zeros.
    """
    more_updates, more_rows, more_columns = (int(may_be_empty(b, [n])) for n in (places.shape[0], *shape))
    places = b.pad(places, 0, [0], [more_updates])
    updates = b.pad(updates, 0, [0, 0], [more_updates, more_columns])
    padded_shape = (b.sizes.simplify(shape[0] + more_rows), updates.shape[1])
    (sums,) = b.append("scatter_sum", [places, updates], {}, [(updates.element, padded_shape)])
    return b.slice(sums, [0, 0], shape)


def _overwrite(b: Builder, rows: Tensor, places: Tensor, updates: Tensor) -> Tensor:
    """Return `rows`, each replaced by the last update that names it. It is a gather from both."""
    count = rows.shape[0]
    (source,) = b.append("scatter_last", [places, b.iota(places.shape) + count], {}, [(INT32, (count,))])
    return b.take(b.concatenate([rows, updates], 0), b.maximum(source, b.iota([count])), 0)


@handles("scatter_last")
def scatter_last(c: Legalizer, op: Op, places: View, values: View) -> View:
    """Return zeros, with `values` written at `places` in order.

    The kernel does not check its indices, so they are clamped, and the result has one element to spare.
    """
    e = c.e
    shape = op.results[0].shape
    if not e.takes("SPARSE_TO_DENSE", values.value):
        return c.expand(partial(one_hot.last_written, count=shape[0]), places, values)
    padded_size = e.env.simplify(shape[0] + 1)
    safe = c.expand(lambda b, places: b.clamp(places, 0, shape[0]), places)
    inputs = [c.dense(safe), e.sizes.vector([padded_size]), c.dense(values), e.integers(0)]
    written = View.plain(e.op("SPARSE_TO_DENSE", inputs, [padded_size]))
    return c.expand(lambda b, x: b.slice_axis(x, 0, 0, shape[0]), written)


@handles("scatter_sum")
def scatter_sum(c: Legalizer, op: Op, places: View, updates: View) -> View:
    e = c.e
    shape = op.results[0].shape
    if not e.takes("SCATTER_ND", updates.value):
        return c.expand(partial(one_hot.summed, count=shape[0]), places, updates)
    inputs = [views.dense(e, places, [0, None]), c.dense(updates), e.sizes.vector(shape)]
    return View.plain(e.op("SCATTER_ND", inputs, shape, updates.value.dtype))


@handles("hlo_export.true_positions")
def true_positions(c: Legalizer, op: Op, mask: View) -> View | None:
    shape = op.results[0].shape
    if c.e.sizes.is_measurable(shape[0]):  # WHERE would make a late shape of it
        return None
    found = c.e.op("WHERE", [c.dense(mask)], (*shape, 1), INT64)
    return View(c.e.cast(found, INT32), (0,), shape)
