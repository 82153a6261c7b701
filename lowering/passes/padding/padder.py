"""Rewriting each op for padded operands. An op that reads across a padded axis masks that axis first."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lowering.ir import Graph, LoweringError, Obstacle, Op, Tensor, Trait, dtypes, splat_value
from lowering.ir.ops import spread
from lowering.passes.padding.masking import Masker
from lowering.passes.padding.reshapes import reshape
from lowering.passes.padding.user_ops import pad_composite, pad_custom_call
from lowering.passes.rewriter import Pattern, Patterns
from shape_inference import Shape, Size, is_static, maximum, minimum, names_in

Ints = Sequence[int]
_PATTERNS = Patterns()


class Padder(Masker):
    """Makes the padded form. Its patterns get the old op, with the true shapes, and the padded operands."""

    def rewrite(self, op: Op, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        padded_shapes = [self.padded_shape(x) for x in op.results]
        results = _PATTERNS.apply(self, op, operands)
        if results is None:  # a copy would read the padding
            reason = f"{op.name} has no rule for padded operands"
            raise LoweringError([Obstacle(op.location, reason, 'use dynamism="polymorphic"')])
        return list(map(self.fit, results, padded_shapes))

    def typed(self, x: Tensor, old: Tensor) -> Tensor:
        """Return `x` as it is. The bounded form overrides this to give it the true sizes of `old`."""
        return x


def _pads(name: str) -> Callable[[Pattern], Pattern]:
    """Register a pattern that also takes the op's attributes."""
    return lambda rule: _PATTERNS.on(name)(lambda p, op, *operands: rule(p, op, *operands, **op.attributes))


_PATTERNS.on("composite")(pad_composite)
_PATTERNS.on("custom_call")(pad_custom_call)
_PATTERNS.on("constant", "check", "fft")(Padder.copy)  # the axes that an FFT reads are fixed


@_PATTERNS.on(Trait.ELEMENTWISE)
def _elementwise(p: Padder, op: Op, *given: Tensor) -> Tensor:
    operands = [p.fit(x, p.padded_shape(op.results[0])) for x in given]
    if op.may_trap and splat_value(operands[1]) is None:
        divisor = operands[1]  # whose padding could hold a 0
        operands[1] = p.fit(p.masked(op.operands[1], range(divisor.rank), 1), divisor.shape)
    result = p.b.apply(op.name, operands, **op.attributes)
    p.carry_fills(op, operands, result)
    return result


# Sizes and control flow


@_pads("size")
def _size(p: Padder, op: Op, size: Size, dtype: np.dtype) -> Tensor:
    return p.scalar(size, dtype)


@_pads("bind_size")
def _bind_size(p: Padder, op: Op, value: Tensor, name: str) -> list[Tensor]:
    p.scalars.dims[name] = value
    return []


@_pads("iota")
def _iota(p: Padder, op: Op, shape: Shape, dtype: np.dtype) -> Tensor:
    return p.b.iota([p.padded_size(shape[0])], 0, dtype)


@_pads("while")
def _while(p: Padder, op: Op, *carried: Tensor) -> Sequence[Tensor]:
    test, step = map(p.body, op.regions)
    shapes = [x.shape for x in carried]

    def fitted_step(*values: Tensor) -> list[Tensor]:
        return list(map(p.fit, step(*values), shapes))

    return p.b.while_loop(carried, lambda *values: test(*values)[0], fitted_step)


@_pads("if")
def _if(p: Padder, op: Op, test: Tensor) -> Sequence[Tensor]:
    padded_shapes = [p.padded_shape(x) for x in op.results]

    def branch(graph: Graph) -> list[Tensor]:
        return list(map(p.fit, p.inline(graph, []), padded_shapes))

    if_true, if_false = op.regions
    return p.b.cond(test, lambda: branch(if_true), lambda: branch(if_false))


# Moving data


@_pads("broadcast_in_dim")
def _broadcast_in_dim(p: Padder, op: Op, x: Tensor, shape: Shape, dims: Ints) -> Tensor:
    padded_shape = p.padded_shape(op.results[0])
    sources = zip(op.operands[0].shape, dims, strict=True)
    x = p.fit(x, [1 if size == 1 else padded_shape[axis] for size, axis in sources])
    return p.b.broadcast(x, padded_shape, dims)


@_pads("reshape")
def _reshape(p: Padder, op: Op, x: Tensor, shape: Shape) -> Tensor:
    return reshape(p, x, op.operands[0].shape, shape)


@_pads("transpose")
def _transpose(p: Padder, op: Op, x: Tensor, permutation: Ints) -> Tensor:
    result = p.b.transpose(x, permutation)
    p.carry_fills(op, [x], result)
    return result


def _slice_at(p: Padder, x: Tensor, axis: int, start: Size, length: Size) -> Tensor:
    """Return `length` elements from `start`. `x` is padded first if they could reach beyond its end."""
    x = p.widened(x, axis, p.bound(start) + length)
    if p.is_unpadded(start):
        return p.b.slice_axis(x, axis, start, start + length)
    starts = [p.scalar(start if i == axis else 0) for i in range(x.rank)]
    return p.block(x, starts, [length if i == axis else n for i, n in enumerate(x.shape)])


@_pads("slice")
def _slice(p: Padder, op: Op, x: Tensor, start: Shape, limit: Shape, stride: Ints) -> Tensor:
    for axis, padded_size in enumerate(p.padded_shape(op.results[0])):
        x = _slice_at(p, x, axis, start[axis], maximum((padded_size - 1) * stride[axis] + 1, 0))
    return p.b.slice(x, [0] * x.rank, x.shape, stride)


def _clamped_starts(p: Padder, starts: Sequence[Tensor], outer: Shape, inner: Shape) -> list[Tensor]:
    """Return `starts` clamped so that a block of shape `inner` lies within `outer`.

    The op would clamp by the padded shapes, and not by these true ones.
    """
    gaps = (p.sizes.simplify(size - part) for size, part in zip(outer, inner, strict=True))
    return [p.b.maximum(p.b.minimum(at, p.scalar(gap)), 0) for at, gap in zip(starts, gaps, strict=True)]


@_pads("dynamic_slice")
def _dynamic_slice(p: Padder, op: Op, x: Tensor, *starts: Tensor, shape: Ints) -> Tensor:
    x = p.fit(x, list(map(maximum, x.shape, shape)))
    return p.b.dynamic_slice(x, _clamped_starts(p, starts, op.operands[0].shape, tuple(shape)), shape)


@_pads("dynamic_update_slice")
def _dynamic_update_slice(p: Padder, op: Op, x: Tensor, update: Tensor, *starts: Tensor) -> Tensor:
    outer = op.operands[0].shape
    inner = op.operands[1].shape
    corner = _clamped_starts(p, starts, outer, inner)
    partial = [axis for axis in p.padded_axes(inner) if not p.sizes.equal(outer[axis], inner[axis])]
    # `x` grows so that the whole padded update fits behind any start, which then is not clamped again.
    pairs = enumerate(zip(x.shape, update.shape, strict=True))
    x = p.fit(x, [n + m if axis in partial else maximum(n, m) for axis, (n, m) in pairs])
    if partial:  # the padding of the update must leave `x` as it is
        covered = p.block(x, corner, update.shape)
        update = p.b.select(p.valid(update.shape, inner, partial), update, covered)
    return p.b.update_slice(x, update, corner)


@_pads("pad")
def _pad(p: Padder, op: Op, x: Tensor, value: Tensor, low: Shape, high: Shape, interior: Ints) -> Tensor:
    """Pad by the bound of each low width, and then slice off what exceeds the true width."""
    padded_shape = p.padded_shape(op.results[0])
    x = p.masked(op.operands[0], (axis for axis in range(x.rank) if high[axis] != 0), value)
    lows = [p.bound(size) for size in low]
    lengths = list(map(spread, x.shape, interior))
    highs = [
        maximum(padded_size - size - (n if p.is_unpadded(n) else 0), 0)
        for padded_size, size, n in zip(padded_shape, lengths, low, strict=True)
    ]
    x = p.b.pad(x, value, lows, highs, interior)
    for axis in p.padded_axes(low):
        starts = [p.scalar(lows[axis]) - p.scalar(low[axis]) if i == axis else 0 for i in range(x.rank)]
        x = p.block(x, starts, [padded_shape[axis] if i == axis else n for i, n in enumerate(x.shape)])
    return x


@_pads("concatenate")
def _concatenate(p: Padder, op: Op, *parts: Tensor, axis: int) -> Tensor:
    """Join the padded parts, and then move each one forward to where the true parts before it end."""
    padded_shape = p.padded_shape(op.results[0])
    lengths = [x.shape[axis] for x in op.operands]
    parts = tuple(p.fit(x, [*padded_shape[:axis], x.shape[axis], *padded_shape[axis + 1 :]]) for x in parts)
    result = p.b.concatenate(parts, axis)
    for position, part in enumerate(parts):
        offset = p.sizes.simplify(sum(lengths[:position]))
        if not p.is_unpadded(offset):
            corner = [p.scalar(offset if i == axis else 0) for i in range(part.rank)]
            result = p.b.update_slice(result, part, corner)
    return result


@_pads("reverse")
def _reverse(p: Padder, op: Op, x: Tensor, axes: Ints) -> Tensor:
    """Reverse the padded axes, and then skip the padding, which has come to the front."""
    x = p.b.reverse(x, axes)
    shape = op.operands[0].shape
    for axis in set(axes).intersection(p.padded_axes(shape)):
        padded_size = x.shape[axis]
        x = _slice_at(p, x, axis, p.sizes.simplify(padded_size - shape[axis]), padded_size)
    return x


# Gathers and scatters. The padding of the indices may hold anything, so it is clamped.


@_pads("take")
def _take(p: Padder, op: Op, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    if p.is_unpadded(*op.operands[1].shape):
        return p.b.take(x, indices, axis)
    x = p.widened(x, axis, 1)
    return p.b.take(x, p.b.clamp(indices, 0, x.shape[axis] - 1), axis)


def _nonempty_along_indices(p: Padder, x: Tensor, indices: Tensor) -> Tensor:
    """Return `x` with at least one element on each indexed axis, for the clamped padding to point at."""
    for axis in range(indices.shape[-1]):
        x = p.widened(x, axis, 1)
    return x


@_pads("gather_nd")
def _gather_nd(p: Padder, op: Op, x: Tensor, indices: Tensor) -> Tensor:
    if p.is_unpadded(*op.operands[1].shape):
        return p.b.gather_nd(x, indices)
    x = _nonempty_along_indices(p, x, indices)
    last = _vector(p, [size - 1 for size in x.shape[: indices.shape[-1]]], indices.element)
    return p.b.gather_nd(x, p.b.clamp(indices, 0, last))


def _vector(p: Padder, sizes: Sequence[Size], dtype: np.dtype) -> Tensor:
    return p.b.constant(sizes, dtype) if is_static(*sizes) else p.b.convert(p.shape_vector(sizes), dtype)


@_pads("scatter")
def _scatter(p: Padder, op: Op, x: Tensor, indices: Tensor, updates: Tensor, combiner: str) -> Tensor:
    shape = op.operands[1].shape
    depth = indices.shape[-1]
    if axes := p.padded_axes(shape):  # the padding's updates go to a spare row
        x = _nonempty_along_indices(p, x, indices)
        spare = _vector(p, [x.shape[0]] + [0] * (depth - 1), indices.element)
        indices = p.b.select(p.valid(indices.shape, shape, axes), indices, spare)
        x = p.fit_axis(x, 0, x.shape[0] + 1)
    return p.b.scatter(x, indices, p.fit(updates, indices.shape[:-1] + x.shape[depth:]), combiner)


# Reading across axes


@_pads("reduce")
def _reduce(p: Padder, op: Op, x: Tensor, combiner: str, axes: Ints) -> Tensor:
    identity = dtypes.identity_of(combiner, x.element)
    return p.b.reduce(p.masked(op.operands[0], axes, identity), combiner, axes)


@_pads("reduce_window")
def _reduce_window(p: Padder, op: Op, x: Tensor, **window: Any) -> Tensor:
    # A true window that needs no high padding ends within the true size.
    axes = (axis for axis, high in enumerate(window["high"]) if high > 0)
    x = p.masked(op.operands[0], axes, dtypes.identity_of(window["combiner"], x.element))
    return p.b.apply("reduce_window", [x], **window)


@_pads("dot_general")
def _dot_general(p: Padder, op: Op, x: Tensor, y: Tensor, **axes: Ints) -> Tensor:
    x = p.masked(op.operands[0], axes["lhs_contract"], 0)
    y = p.masked(op.operands[1], axes["rhs_contract"], 0)
    left_axes = [*axes["lhs_batch"], *axes["lhs_contract"]]
    right_axes = [*axes["rhs_batch"], *axes["rhs_contract"]]
    # Paired axes have the same true size, but may have different bounds.
    for left, right in zip(left_axes, right_axes, strict=True):
        padded_size = minimum(x.shape[left], y.shape[right])
        x = p.fit_axis(x, left, padded_size)
        y = p.fit_axis(y, right, padded_size)
    return p.b.apply("dot_general", [x, y], **axes)


@_pads("convolution")
def _convolution(
    p: Padder, op: Op, x: Tensor, kernel: Tensor, high: Ints, groups: int, **window: Ints
) -> Tensor:
    taps = op.operands[1].shape
    if groups > 1 and not p.is_unpadded(*taps[:2]):
        reason = f"the channels of a grouped convolution depend on {', '.join(sorted(names_in(*taps[:2])))}"
        raise LoweringError(
            [Obstacle(op.location, reason, 'fix their number, or use dynamism="polymorphic"')]
        )
    overhanging = [axis for axis in range(2, x.rank) if high[axis - 2] > 0 or not p.is_unpadded(taps[axis])]
    x = p.masked(op.operands[0], [1, *overhanging], 0)
    kernel = p.masked(op.operands[1], range(1, x.rank), 0)
    x = p.fit_axis(x, 1, kernel.shape[1] * groups)
    spare = [0] * len(high)
    for axis in p.padded_axes(taps[2:]):  # a kernel that is shorter than its padded size leaves more windows
        padded_size = kernel.shape[2 + axis]
        most = p.b.sizes.upper_bound(padded_size) or p.b.static(padded_size, "the bound of a kernel's size")
        least = max(p.sizes.lower_bound(taps[2 + axis]) or 0, 1)
        spare[axis] = window["dilation"][axis] * (most - least)
    high = list(map(sum, zip(high, spare, strict=True)))
    return p.b.convolution(x, kernel, high=high, groups=groups, **window)


@_pads("sort")
def _sort(p: Padder, op: Op, keys: Tensor, *others: Tensor, axis: int, descending: bool) -> Sequence[Tensor]:
    """Fill the padding with what sorts last. A stable sort keeps it behind true elements that tie."""
    largest = math.nan if keys.is_float else dtypes.highest(keys.element)
    keys = p.masked(op.operands[0], [axis], dtypes.lowest(keys.element) if descending else largest)
    return p.b.sort([keys, *(p.fit(x, keys.shape) for x in others)], axis, descending)
