"""Reductions over axes and over windows. A body of several ops is applied to whole tensors."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from lowering.ir import (
    INT32,
    Axes,
    Builder,
    Graph,
    Sizes,
    Tensor,
    Unsupported,
    dtypes,
    ops,
    sorting_order,
    splat_value,
)
from lowering.ir.elements import is_iota
from lowering.library.scans import cumsum, prefix_scan
from lowering.library.selection import arg_extreme
from lowering.library.windows import max_pool
from lowering.mlir.foreign.importer import REWRITE, Importer, handles, window_lists
from lowering.mlir.foreign.ops.elementwise import CUSTOM
from lowering.mlir.foreign.ops.shaping import padded, sides_of
from lowering.mlir.foreign.syntax import Node
from lowering.passes.matching import Seen, match
from shape_inference import Shape, is_static, le, lt, product
from shape_inference.windows import window_count

Tensors = Sequence[Tensor]
_MOST_TAPS = 1024


def combiner_of(body: Graph) -> str | None:
    op = body.results[0].made_by("add", "multiply", "maximum", "minimum", "and", "or")
    return op.name if op and len(body.results) == 1 and set(op.operands) == set(body.parameters) else None


def _is_neutral(start: Tensor, combiner: str | None) -> bool:
    if combiner is None or (value := splat_value(start)) is None:
        return False
    return bool(value == dtypes.to_array(dtypes.identity_of(combiner, start.element), start.element))


def _started(im: Importer, body: Graph, starts: Tensors, results: Tensors) -> Tensors:
    """With the initial values combined in."""
    return results if _is_neutral(starts[0], combiner_of(body)) else im.lifted(body, *starts, *results)


def _promoted(b: Builder, body: Graph, operands: Tensors) -> tuple[list[Tensor], list[Tensor]]:
    """The inputs and their initial values, in the dtypes of the body."""
    both = [b.convert(x, like.element) for x, like in zip(operands, body.parameters, strict=True)]
    return both[: len(body.results)], both[len(body.results) :]


def _kept_value(direction: str, b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return b.select(b.compare(direction, x, y) | b.ne(x, x), x, y)


def _kept_place(direction: str, b: Builder, x: Tensor, i: Tensor, y: Tensor, j: Tensor) -> Tensor:
    return b.select(b.compare(direction, x, y) | b.ne(x, x) | (b.eq(x, y) & (i < j)), i, j)


_EXTREMES = {
    combiner: (functools.partial(_kept_value, direction), functools.partial(_kept_place, direction))
    for combiner, direction in (("maximum", "GT"), ("minimum", "LT"))
}


def counts_along(x: Tensor, axis: int) -> bool:
    """Whether `x` holds each element's place on `axis`."""
    seen = Seen.of(x)
    return is_iota(seen.value) and [place for place in seen.places if place is not None] == [axis]


def _arg_extreme(b: Builder, body: Graph, inputs: Tensors, starts: Tensors, axes: Axes) -> Tensors | None:
    """JAX's argmax and argmin."""
    if (
        len(inputs) != 2
        or len(axes) != 1
        or not counts_along(inputs[1], axes[0])
        or splat_value(starts[1]) != 0
    ):
        return None
    x, elements = inputs[0], [each.element for each in body.parameters]
    for combiner, (value, place) in _EXTREMES.items():
        is_extreme = match(value, body.results[0], *elements[::2]) == body.parameters[::2]
        is_first = match(place, body.results[1], *elements) == body.parameters
        if (
            is_extreme
            and is_first
            and _is_neutral(starts[0], combiner)
            and b.sizes.proves(le(1, x.shape[axes[0]]))
        ):
            found = arg_extreme(b, x, axes[0], largest=combiner == "maximum")
            return [b.reduce(x, combiner, axes), b.convert(found, inputs[1].element)]
    return None


def _scan(im: Importer, body: Graph, inputs: Tensors, axis: int) -> Tensors:
    return prefix_scan(im.b, inputs, axis, lambda earlier, later: im.lifted(body, *earlier, *later))


@handles("reduce")
def reduce(im: Importer, node: Node, *operands: Tensor, dimensions: Axes) -> Tensors:
    b, body = im.b, im.function(node.regions[0])
    inputs, starts = _promoted(b, body, operands)
    if combiner := combiner_of(body):
        return _started(im, body, starts, [b.reduce(inputs[0], combiner, dimensions)])
    if found := _arg_extreme(b, body, inputs, starts, dimensions):
        return found
    shape = inputs[0].shape
    kept = [axis for axis in range(len(shape)) if axis not in dimensions]
    count, rest = product(shape[axis] for axis in dimensions), [shape[axis] for axis in kept]
    rows = [
        b.pad_axis(b.reshape(b.transpose(x, [*sorted(dimensions), *kept]), [count, *rest]), 0, 1, 0, start)
        for x, start in zip(inputs, starts, strict=True)
    ]
    return [b.squeeze(b.slice_axis(x, 0, count, count + 1), 0) for x in _scan(im, body, rows, 0)]


def _taps(b: Builder, x: Tensor, window: Axes, stride: Axes, dilation: Axes) -> list[tuple[Shape, Tensor]]:
    """For each place in the window, its offset and the elements of `x` that it meets."""
    if math.prod(window) > _MOST_TAPS:
        raise Unsupported(f"its own body runs on a window of more than {_MOST_TAPS} elements", REWRITE)
    counts = [
        window_count(size, extent, step, 0, 0, gap)
        for size, extent, step, gap in zip(x.shape, window, stride, dilation, strict=True)
    ]
    taps = []
    for start in itertools.product(
        *(range(0, size * gap, gap) for size, gap in zip(window, dilation, strict=True))
    ):
        limit = [
            first + (count - 1) * step + 1 for first, count, step in zip(start, counts, stride, strict=True)
        ]
        taps.append((start, b.slice(x, start, limit, stride)))
    return taps


def sliding_axes(window: Axes, stride: Axes, low: Axes, high: Axes) -> list[int]:
    return [
        axis for axis, each in enumerate(zip(window, stride, low, high, strict=True)) if each != (1, 1, 0, 0)
    ]


def as_images(b: Builder, x: Tensor, sliding: Axes, pool: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `pool` to `x` as [N, C, *sliding]. The channels are the last of the other axes."""
    others = [axis for axis in range(x.rank) if axis not in sliding]
    lead = [x.shape[axis] for axis in others]
    moved = b.transpose(x, [*others, *sliding])
    pooled = pool(b.reshape(moved, [product(lead[:-1]), product(lead[-1:]), *moved.shape[len(lead) :]]))
    return b.transpose(b.reshape(pooled, [*lead, *pooled.shape[2:]]), sorting_order([*others, *sliding]))


def _running(b: Builder, x: Tensor, window: Shape, low: Sizes, high: Sizes) -> tuple[int, bool] | None:
    """The axis and direction, if each window holds all that comes before an element, or after it."""
    wide = [axis for axis in range(x.rank) if (window[axis], low[axis], high[axis]) != (1, 0, 0)]
    if len(wide) == 1 and b.sizes.equal(window[axis := wide[0]], x.shape[axis]):
        for is_reversed, (before, after) in enumerate([(low, high), (high, low)]):
            if after[axis] == 0 and b.sizes.equal(before[axis], x.shape[axis] - 1):
                return axis, bool(is_reversed)
    return None


def _reduce_window(
    im: Importer,
    body: Graph,
    operands: Tensors,
    window: Shape,
    padding: Any,
    stride: Axes,
    spread: Axes,
    dilation: Axes,
) -> Tensors:
    """As in XLA, padding takes no part, and the initial value counts once."""
    b, combiner = im.b, combiner_of(body)
    inputs, starts = _promoted(b, body, operands)
    x = inputs[0]
    low, high = sides_of(im, padding, x.rank)
    if min([*stride, *spread, *dilation], default=1) < 1:
        raise Unsupported("its strides and dilations are not positive")
    if {*stride, *spread, *dilation} == {1} and (found := _running(b, x, window, low, high)):
        axis, backwards = found[0], [found[0]] if found[1] else []
        inputs = [b.reverse(each, backwards) for each in inputs]
        running = [cumsum(b, inputs[0], axis)] if combiner == "add" else _scan(im, body, inputs, axis)
        return _started(im, body, starts, [b.reverse(each, backwards) for each in running])
    extents, gaps = [b.static(size, "the size of a window") for size in window], [step - 1 for step in spread]
    counts = list(map(window_count, map(ops.spread, x.shape, gaps), extents, stride, low, high, dilation))
    if any(isinstance(count, int) and count <= 0 for count in counts):
        shape = [max(count, 0) if isinstance(count, int) else count for count in counts]
        return [b.full(shape, 0, each.element) for each in inputs]
    if combiner:
        return _started(
            im, body, starts, [_combined(b, x, combiner, extents, stride, low, high, dilation, gaps)]
        )
    results: Tensors = starts
    sources = [padded(b, each, 0, low, high, gaps) for each in (b.full(x.shape, True, dtypes.BOOL), *inputs)]
    for (_, is_real), *taps in zip(
        *(_taps(b, each, extents, stride, dilation) for each in sources), strict=True
    ):
        combined = im.lifted(body, *results, *(tap for _, tap in taps))
        results = [b.select(is_real, new, old) for new, old in zip(combined, results, strict=True)]
    return results


def _combined(
    b: Builder,
    x: Tensor,
    combiner: str,
    window: Axes,
    stride: Axes,
    low: Sizes,
    high: Sizes,
    dilation: Axes,
    gaps: Axes,
) -> Tensor:
    lists: list[Any] = [window, stride, low, high, dilation, gaps]

    def pad_first(x: Tensor, low: Sizes, high: Sizes, gaps: Axes) -> tuple[Tensor, Any, Any]:
        """The ops take only fixed padding that does not crop."""
        if not any(gaps) and is_static(*low, *high) and min([*low, *high], default=0) >= 0:
            return x, low, high
        lead = [0] * (x.rank - len(low))
        fill = dtypes.identity_of(combiner, x.element)
        return (
            padded(b, x, fill, (*lead, *low), (*lead, *high), (*lead, *gaps)),
            [0] * len(low),
            [0] * len(low),
        )

    def pool(x: Tensor) -> Tensor:
        window, stride, low, high, dilation, gaps = ([each[axis] for axis in sliding] for each in lists)
        x, *sides = pad_first(x, tuple(low), tuple(high), gaps)
        return max_pool(b, x, window, stride, sides[0], sides[1], dilation)

    # LiteRT's pool gives a finite number for a window that holds only padding.
    reaches = (lt(size, extent) for side in (low, high) for size, extent in zip(side, window, strict=True))
    sliding = sliding_axes(*lists[:4])
    is_pool = combiner == "maximum" and x.is_float and 1 <= len(sliding) <= 3 and not any(gaps)
    if is_pool and all(map(b.sizes.proves, reaches)):
        return as_images(b, x, sliding, pool)
    x, *sides = pad_first(x, low, high, gaps)
    return b.reduce_window(x, combiner, window, stride, sides[0], sides[1], dilation)


@handles("reduce_window")
def reduce_window(
    im: Importer,
    node: Node,
    *operands: Tensor,
    window_dimensions: Shape,
    window_strides: Axes | None = None,
    base_dilations: Axes | None = None,
    window_dilations: Axes | None = None,
    padding: Any = None,
) -> Tensors:
    lists = window_lists(
        operands[0].rank, stride=window_strides, spread=base_dilations, dilation=window_dilations
    )
    return _reduce_window(im, im.function(node.regions[0]), operands, window_dimensions, padding, **lists)


@handles("stablehlo.dynamic_reduce_window", CUSTOM)
def dynamic_reduce_window(
    im: Importer,
    node: Node,
    *operands: Tensor,
    called_computations: Sequence[str],
    api_version: Any = 0,
    backend_config: Any = "",
) -> Tensors:
    *tensors, window, stride, spread, dilation, padding = operands
    body = im.function(im.source.functions[called_computations[0]].regions[0])
    lists = (im.fixed(each, "a window's stride or dilation") for each in (stride, spread, dilation))
    return _reduce_window(im, body, tensors, im.sizes(window), padding, *lists)


@handles("select_and_scatter")
def select_and_scatter(
    im: Importer,
    node: Node,
    x: Tensor,
    source: Tensor,
    start: Tensor,
    *,
    window_dimensions: Axes | None = None,
    window_strides: Axes | None = None,
    padding: Any = None,
) -> Tensor:
    b, (low, high), (keeps, combine) = im.b, sides_of(im, padding, x.rank), map(im.function, node.regions)
    lists = window_lists(x.rank, window=window_dimensions, stride=window_strides, dilation=None)
    is_real, x = padded(b, b.full(x.shape, True, dtypes.BOOL), False, low, high), padded(b, x, 0, low, high)
    taps = _taps(b, x, **lists)
    best, chosen = taps[0][1], b.full(source.shape, -1, INT32)
    for number, ((_, tap), (_, is_inside)) in enumerate(zip(taps, _taps(b, is_real, **lists), strict=True)):
        wins = is_inside & ((chosen < 0) | ~im.lifted(keeps, best, tap)[0])
        best, chosen = b.select(wins, tap, best), b.select(wins, number, chosen)
    dtype, gaps = combine.results[0].element, [step - 1 for step in lists["stride"]]
    result = b.full(x.shape, start, dtype)

    def placed(values: Tensor, offset: Shape) -> Tensor:
        axes = zip(x.shape, offset, values.shape, lists["stride"], strict=True)
        return b.pad(
            values,
            0,
            offset,
            [size - first - (count - 1) * step - 1 for size, first, count, step in axes],
            gaps,
        )

    for number, (offset, _) in enumerate(taps):
        (combined,) = im.lifted(combine, result, placed(b.convert(source, dtype), offset))
        result = b.select(placed(b.eq(chosen, number), offset), combined, result)
    before, after = ([-size for size in side] for side in (low, high))
    return padded(b, result, b.convert(start, dtype), before, after)
