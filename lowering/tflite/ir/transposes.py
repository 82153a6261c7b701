"""The transposes that LiteRT's kernel cannot take as they are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from lowering.tflite.ir.graph import Value
from shape_inference import product

if TYPE_CHECKING:
    from lowering.tflite.ir.emitter import Emitter


def in_steps(e: Emitter, x: Value, moved: Sequence[int], max_rank: int) -> Value:
    """Return the elements of `x` in the axis order `moved`, by transposes of at most `max_rank` axes."""
    sizes = x.shape
    order = sorted(moved)  # of the axes so far

    def rearranged(x: Value, blocks: Sequence[Sequence[int]], permutation: Sequence[int]) -> Value:
        merged = e.reshape(x, [product(sizes[axis] for axis in block) for block in blocks])
        return e.transpose(merged, permutation)

    while len(runs := _runs(moved, order)) > max_rank:
        # Each step brings forward the run that belongs at the first wrong place.
        first = next(place for place, axis in enumerate(moved) if order[place] != axis)
        run = _runs(moved[first:], order)[0]
        start = order.index(run[0])
        done = order[:first]
        skipped = order[first:start]
        rest = order[start + len(run) :]
        x = rearranged(x, [done, skipped, run, rest], [0, 2, 1, 3])
        order = done + run + skipped + rest
    blocks = sorted(runs, key=lambda run: order.index(run[0]))
    return rearranged(x, blocks, [blocks.index(run) for run in runs])


def on_nonempty(e: Emitter, x: Value, permutation: Sequence[int], empty: Sequence[int]) -> Value:
    """Return the transpose, with the axes that may be `empty` padded by 1 for it and cropped afterwards.

    An old runtime divides by the sizes of the leading axes that stay in place.
    """
    longer = e.pad(x, [(0, int(axis in empty)) for axis in range(x.rank)])
    shape = [longer.shape[axis] for axis in permutation]
    result = e.op("TRANSPOSE", [longer, e.integers(permutation)], shape)
    for axis in empty:
        result = e.gather(result, e.sizes.iota(x.shape[axis]), permutation.index(axis))
    return result


def _runs(wanted: Sequence[int], order: list[int]) -> list[list[int]]:
    """Return the runs of axes that are adjacent both in `wanted` and in `order`."""
    runs: list[list[int]] = []
    for axis in wanted:
        if runs and order.index(runs[-1][-1]) + 1 == order.index(axis):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs
