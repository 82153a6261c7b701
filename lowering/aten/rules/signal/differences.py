"""Differences between neighbours, and the numerical derivatives made from them."""

from collections.abc import Sequence
from typing import Any

import torch

from lowering.aten.promotion import promoting
from lowering.aten.registry import aten, rule
from lowering.aten.rules.common import along
from lowering.aten.rules.pointwise.arithmetic import sub
from lowering.aten.rules.shaping.joining import cat
from lowering.ir import Builder, Tensor
from shape_inference import Size, lt, minimum


def _neighbours(b: Builder, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """`x` without its first element, and without its last."""
    size = x.shape[axis]
    skip = minimum(size, 1)
    return b.slice_axis(x, axis, skip, size), b.slice_axis(x, axis, 0, size - skip)


@rule(aten.diff)
def diff(b: Builder, x: Tensor, n: int, dim: int, prepend: Tensor | None, append: Tensor | None) -> Tensor:
    axis = dim % x.rank
    if n:
        x = cat(b, [part for part in (prepend, x, append) if part is not None], axis)
    for _ in range(n):
        later, earlier = _neighbours(b, x, axis)
        x = later ^ earlier if x.dtype == torch.bool else sub(b, later, earlier)
    return x


def _derivative(b: Builder, x: Tensor, axis: int, spacing: Any, edge_order: int) -> Tensor:
    """The slope of the parabola through each three neighbours. `spacing` is a step, or coordinates."""
    size = x.shape[axis]
    b.require(lt(edge_order, size), "the axis must be longer than edge_order")
    rises, steps = sub(b, *_neighbours(b, x, axis)), b.tensor(spacing, x.dtype)
    if steps.rank:
        steps = along(b, sub(b, *_neighbours(b, steps, 0)), rises, axis)
    steps = b.broadcast(steps, rises.shape)
    slopes = rises / steps
    (next_slope, slope), (next_step, step) = (_neighbours(b, each, axis) for each in (slopes, steps))
    bend = (next_slope - slope) / (step + next_step)

    def edge(of_pairs: Size, of_triples: Size, sign: int) -> Tensor:
        result = b.slice_axis(slopes, axis, of_pairs, of_pairs + 1)
        if edge_order == 1:
            return result
        reach = b.slice_axis(steps, axis, of_pairs, of_pairs + 1) * sign
        return result + b.slice_axis(bend, axis, of_triples, of_triples + 1) * reach

    return b.concatenate([edge(0, 0, -1), slope + bend * step, edge(size - 2, size - 3, 1)], axis)


@rule(aten.gradient)
@promoting(to_float=True)
def gradient(
    b: Builder, x: Tensor, dim: int | Sequence[int] | None, edge_order: int, spacing: Any = None
) -> list[Tensor]:
    dims = range(x.rank) if dim is None else [dim] if isinstance(dim, int) else dim
    if not isinstance(spacing, Sequence):
        spacing = [1 if spacing is None else spacing] * len(dims)
    return [_derivative(b, x, dim % x.rank, own, edge_order) for dim, own in zip(dims, spacing, strict=True)]


@rule(aten.trapz.dx, aten.trapezoid.dx)
@promoting(to_float=True)
def trapezoid(b: Builder, y: Tensor, dx: Any, dim: int) -> Tensor:
    later, earlier = _neighbours(b, y, dim % y.rank)
    return b.reduce(later + earlier, "add", [dim % y.rank]) * dx / 2
