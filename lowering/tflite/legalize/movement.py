"""Making tensors, and moving their elements by fixed rules."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lowering.ir import INT32, INT64, Builder, Op, Tensor, Unsupported
from lowering.ir.ops import spread
from lowering.tflite.ir import rows, spans
from lowering.tflite.ir.emitter import Emitter
from lowering.tflite.ir.graph import Value
from lowering.tflite.legalize import views
from lowering.tflite.legalize.emptiness import may_be_empty
from lowering.tflite.legalize.legalizer import WIDEN, Legalizer, handles
from lowering.tflite.legalize.views import View
from shape_inference import Size, canonical, ceildiv, is_static

Range = tuple[Size, Size, int]  # start, limit and stride


@handles("constant")
def constant(c: Legalizer, op: Op) -> View:
    array = op.attributes["value"]
    compute_dtype = c.compute_dtype(op.results[0].element)
    if array.dtype == INT64 and compute_dtype == INT32:
        array = _narrowed(array)
    value = c.e.constant(array)
    value.label = value.label or op.attributes.get("name") or ""
    return View.plain(c.e.cast(value, compute_dtype))


def _narrowed(array: np.ndarray) -> np.ndarray:
    """Return `array` as int32. The extremes of int64 stand for "no limit", and become those of int32."""
    clipped = np.clip(array, *spans.span_of_dtype(INT32))
    is_extreme = np.isin(array, spans.span_of_dtype(INT64))
    lost = array[(clipped != array) & ~is_extreme]
    if lost.size:
        raise Unsupported(f"the number {lost[0]} does not fit into 32 bits", WIDEN)
    return clipped.astype(INT32)


@handles("size")
def size(c: Legalizer, op: Op) -> View:
    return View.plain(c.e.sizes.computed(op.attributes["size"], c.compute_dtype(op.results[0].element)))


@handles("iota")
def iota(c: Legalizer, op: Op) -> View:
    return View.plain(c.e.sizes.iota(op.results[0].shape[0]))


@handles("transpose")
def transpose(c: Legalizer, op: Op, x: View) -> View:
    return x.transposed(op.attributes["permutation"])


@handles("broadcast_in_dim")
def broadcast(c: Legalizer, op: Op, x: View) -> View:
    return x.broadcast(op.results[0].shape, op.attributes["dims"])


@handles("reshape")
def reshape(c: Legalizer, op: Op, x: View) -> View:
    if 0 in x.shape:
        return View(c.e.constant(0, x.value.dtype), (None,) * op.results[0].rank, op.results[0].shape)
    return views.reshape(c.e, x, op.results[0].shape)


def on_axes(e: Emitter, x: View, work: Mapping[int, Any], change: Callable[[Value, dict], Value]) -> View:
    """Return `x` after an op that works along some axes, and may resize only those.

    `work` holds the op's argument for each such axis. `change(value, work)` emits the op, and gets those
    arguments by stored axis, after the other axes were merged to fit the kernel's rank.
    """
    if not work:
        return x
    layout = views.common_layout(e, [x], work)
    value = views.arrange(e, x, layout, work)
    runs = views.runs_of(e, value.shape, [axis if axis in work else None for axis in layout])
    if len(runs) > e.profile.preferred_rank(value.shape):  # still too many, so one axis goes first
        first, *rest = work
        x = on_axes(e, x, {first: work[first]}, change)
        return on_axes(e, x, {axis: work[axis] for axis in rest}, change)
    owners = {runs.index([layout.index(axis)]): axis for axis in work}
    result = change(views.merged(e, value, runs), {place: work[axis] for place, axis in owners.items()})
    sizes: dict[int | None, Size] = {axis: result.shape[place] for place, axis in owners.items()}
    stored = [sizes.get(axis, size) for axis, size in zip(layout, value.shape, strict=True)]
    shape = [sizes.get(axis, size) for axis, size in enumerate(x.shape)]
    return View.laid_out(e.reshape(result, stored), layout, shape)


def sliced(e: Emitter, x: Value, ranges: Mapping[int, Range]) -> Value:
    """Return `x` sliced along the axes in `ranges`.

    XNNPACK takes only constant limits, so one at a fixed distance from the end is counted from there.
    """
    if list(ranges) == [2] and rows.is_unflattened(x):
        part = sliced(e, rows.flattened(e, x), {1: ranges[2]})
        return e.reshape(part, (*x.shape[:2], part.shape[1]))

    def position(place: Size, size: Size) -> Size:
        distance = canonical(place - size)
        return distance if isinstance(distance, int) and distance < 0 and not is_static(place) else place

    starts = [0] * x.rank
    limits = [0] * x.rank
    strides = [1] * x.rank
    shape = list(x.shape)
    end_mask = 0  # a bit for each axis that is sliced up to its end
    for axis, size in enumerate(x.shape):
        start, limit, strides[axis] = ranges.get(axis, (0, size, 1))
        starts[axis] = position(start, size)
        shape[axis] = e.env.simplify(ceildiv(limit - start, strides[axis]))
        if not is_static(size) and e.env.equal(limit, size):
            end_mask |= 1 << axis
        else:
            limits[axis] = position(limit, size)
    if e.env.same_shape(x.shape, shape):
        return x
    is_delegated = is_static(*starts, *limits) and set(strides) == {1}
    if not is_delegated and x.is_float and not x.constant and e.gathers_well(x, max(ranges)):
        for axis, (start, _, stride) in ranges.items():
            places = e.binary("MUL", e.sizes.iota(shape[axis]), stride)
            x = e.gather(x, e.binary("ADD", places, e.sizes.scalar(start)), axis)
        return x
    bounds = [e.sizes.vector(starts), e.sizes.vector(limits), e.integers(strides)]
    return e.op("STRIDED_SLICE", [x, *bounds], shape, endMask=end_mask)


@handles("slice")
def slice_(c: Legalizer, op: Op, x: View) -> View:
    ranges = zip(*(op.attributes[key] for key in ("start", "limit", "stride")), strict=True)
    work = {axis: r for axis, r in enumerate(ranges) if axis in x.varying and r != (0, x.shape[axis], 1)}
    return on_axes(c.e, x, work, lambda value, ranges: sliced(c.e, value, ranges))


def _interior_padded(b: Builder, x: Tensor, fill: Tensor, gaps: list[int]) -> Tensor:
    """Return `x` with `gaps[axis]` copies of `fill` between its elements, which LiteRT's PAD cannot do."""
    for axis, gap in enumerate(gaps):
        if gap:
            size = x.shape[axis]
            grown = b.pad_axis(b.unsqueeze(x, axis + 1), axis + 1, 0, gap, fill)
            flat = b.reshape(grown, [*x.shape[:axis], size * (gap + 1), *x.shape[axis + 1 :]])
            x = b.slice_axis(flat, axis, 0, spread(size, gap))
    return x


@handles("pad")
def pad(c: Legalizer, op: Op, x: View, fill: View) -> View:
    if any(gaps := op.attributes["interior"]):
        x = c.expand(lambda b, x, fill: _interior_padded(b, x, fill, gaps), x, fill)
    edges = enumerate(zip(op.attributes["low"], op.attributes["high"], strict=True))
    number = c.dense(fill)

    def change(value: Value, widths: dict) -> Value:
        return c.e.pad(value, [widths.get(axis, (0, 0)) for axis in range(value.rank)], number)

    return on_axes(c.e, x, {axis: pair for axis, pair in edges if pair != (0, 0)}, change)


@handles("reverse")
def reverse(c: Legalizer, op: Op, x: View) -> View:
    def change(value: Value, axes: dict) -> Value:
        return c.e.op("REVERSE_V2", [value, c.e.integers(list(axes))], value.shape)

    if may_be_empty(c, x.shape):
        axes = op.attributes["axes"]

        def formula(b: Builder, x: Tensor) -> Tensor:
            for axis in axes:
                x = b.take(x, -b.iota([x.shape[axis]]) + (x.shape[axis] - 1), axis)
            return x

        return c.expand(formula, x)
    for axis in op.attributes["axes"]:  # the kernel takes several axes only if they are neighbours
        x = on_axes(c.e, x, {axis: None} if axis in x.varying else {}, change)
    return x


@handles("concatenate")
def concatenate(c: Legalizer, op: Op, *parts: View) -> View:
    e = c.e
    axis = op.attributes["axis"]
    shape = op.results[0].shape
    # An axis along which every part is broadcast stays broadcast.
    whole = {axis, *(other for part in parts for other in part.varying)}
    layout = views.common_layout(c.e, parts, whole)
    shapes = [(*shape[:axis], x.shape[axis], *shape[axis + 1 :]) for x in parts]
    parts = tuple(View(x.value, x.axes, own) for x, own in zip(parts, shapes, strict=True))
    stored = [shape[other] if other is not None and other in whole else 1 for other in layout]
    runs = views.runs_of(c.e, tuple(stored), [other == axis for other in layout])
    values = [views.merged(e, views.arrange(e, part, layout, whole), runs) for part in parts]
    joined = e.concatenate(values, runs.index([layout.index(axis)]))
    return View.laid_out(e.reshape(joined, stored), layout, shape)
