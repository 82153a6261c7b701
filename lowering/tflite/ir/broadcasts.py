"""Broadcasting within the ranks that a kernel takes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from lowering.tflite.ir.graph import Value
from shape_inference import Shape, Size, product

if TYPE_CHECKING:
    from lowering.tflite.ir.emitter import Emitter


def elementwise(e: Emitter, code: str, operands: Sequence[Value], shape: Shape, dtype: np.dtype) -> Value:
    """Return the op on `operands`. Axes are merged if there are more than its kernel can broadcast."""
    kernel = e.profile.kernels.get(code)
    max_rank = kernel.broadcast_rank if kernel else len(shape)
    if len(shape) <= max_rank or all(x.shape == shape for x in operands) or all(x.constant for x in operands):
        return e.op(code, operands, shape, dtype)
    shapes = [[1] * (len(shape) - x.rank) + list(x.shape) for x in operands]
    runs = repeating_runs(shape, shapes)
    while len(runs) > max_rank:
        # Operands are broadcast beforehand along the first two runs, which then become one.
        end = runs[1][-1] + 1
        for own in shapes:
            if any(own[axis] != 1 for axis in runs[0] + runs[1]):
                own[:end] = shape[:end]
        runs = repeating_runs(shape, shapes)
    flat = []
    for x, own in zip(operands, shapes, strict=True):
        if x.rank:
            x = e.reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
            x = e.reshape(e.broadcast(x, own), merged_shape(own, runs))
        flat.append(x)
    return e.reshape(e.op(code, flat, merged_shape(shape, runs), dtype), shape)


def repeating_runs(shape: Shape, shapes: Sequence[Sequence[Size]]) -> list[list[int]]:
    """Return the runs of adjacent axes along which the same operands repeat. Axes of size 1 are in none."""
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    return [list(run) for _, run in itertools.groupby(axes, lambda axis: [own[axis] == 1 for own in shapes])]


def merged_shape(shape: Sequence[Size], runs: Sequence[Sequence[int]]) -> Shape:
    """Return `shape` with one axis for each run."""
    return tuple(product(shape[axis] for axis in run) for run in runs)
