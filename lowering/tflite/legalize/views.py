"""Tensors whose transposes and broadcasts are put off until an op needs them done.

This is all of layout propagation: a convolution returns its NHWC result as a view with NCHW axes, and the ops
that follow work on the stored order.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from lowering.tflite.ir.emitter import Emitter
from lowering.tflite.ir.graph import Value
from shape_inference import Shape, Size, product
from shape_inference.reshapes import matching_runs

# For each stored axis, the axis of the view that it holds; None for a spare axis of size 1.
Layout: TypeAlias = Sequence[int | None]


@dataclass(frozen=True)
class View:
    """A tensor that is a transpose and a broadcast of a stored `value`.

    Axis i has size `shape[i]` and is stored as axis `axes[i]`. If that is None or has size 1, it is
    broadcast.
    """

    value: Value
    axes: tuple[int | None, ...]
    shape: Shape

    @classmethod
    def plain(cls, value: Value) -> View:
        """Return the view that shows `value` as it is stored."""
        return cls(value, tuple(range(value.rank)), value.shape)

    @classmethod
    def laid_out(cls, value: Value, layout: Layout, shape: Sequence[Size]) -> View:
        """Return the view of `shape` that `value` stores in `layout`. It may lack leading axes."""
        places = {axis: place for place, axis in enumerate(layout[len(layout) - value.rank :])}
        return cls(value, tuple(map(places.get, range(len(shape)))), tuple(shape))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def layout(self) -> list[int | None]:
        owners = {place: axis for axis, place in enumerate(self.axes)}
        return [owners.get(place) for place in range(self.value.rank)]

    @property
    def is_permuted(self) -> bool:
        places = [place for place in self.axes if place is not None]
        return places != sorted(places)

    @property
    def varying(self) -> list[int]:
        """The axes along which the elements differ, in the stored order."""
        return [axis for axis in self.layout if axis is not None and self.stored(axis) != 1]

    def stored(self, axis: int | None) -> Size:
        """Return the size with which `axis` is stored, which is 1 if it is broadcast."""
        place = None if axis is None else self.axes[axis]
        return 1 if place is None else self.value.shape[place]

    def holding(self, value: Value) -> View:
        """Return the same view of another value of the same shape."""
        return View(value, self.axes, self.shape)

    def transposed(self, permutation: Sequence[int]) -> View:
        """Return the view with its axes permuted. Those that do not vary may be left out."""
        axes = tuple(self.axes[axis] for axis in permutation)
        shape = tuple(self.shape[axis] for axis in permutation)
        return View(self.value, axes, shape)

    def broadcast(self, shape: Sequence[Size], dims: Sequence[int]) -> View:
        places = dict(zip(dims, self.axes, strict=True))
        return View(self.value, tuple(map(places.get, range(len(shape)))), tuple(shape))


def arrange(e: Emitter, view: View, layout: Layout, whole: Collection[int | None] = ()) -> Value:
    """Return the view's elements in `layout`. A broadcast axis keeps size 1 unless it is in `whole`."""
    x = view.value
    target = [view.stored(axis) for axis in layout]
    sources = {axis: place for place, axis in enumerate(view.layout) if view.stored(axis) != 1}
    moving = [sources[axis] for axis in layout if axis in sources]
    if moving != sorted(moving):
        spare = (place for place in range(x.rank) if place not in moving)
        if x.rank == len(layout):
            x = e.transpose(x, [sources[axis] if axis in sources else next(spare) for axis in layout])
        else:
            x = e.transpose(x, [*spare, *moving])
    grown = [
        view.shape[axis] if axis is not None and axis in whole and size == 1 else size
        for axis, size in zip(layout, target, strict=True)
    ]
    return e.broadcast(e.reshape(x, target), grown)


def dense(e: Emitter, view: View, layout: Layout | None = None) -> Value:
    """Return every element of the view, by default in the order of its own axes."""
    layout = range(view.rank) if layout is None else layout
    return arrange(e, view, layout, whole=layout)


def operand(e: Emitter, view: View, layout: Layout) -> Value:
    """Return what `arrange` does, less the leading axes of size 1, for a kernel that broadcasts."""
    sizes = [view.stored(axis) for axis in layout]
    skipped = next((place for place, size in enumerate(sizes) if size != 1), len(sizes))
    if not view.value.constant:  # dropping an axis that it stores would take a reshape
        skipped = min(skipped, max(len(sizes) - view.value.rank, 0))
    return arrange(e, view, layout[skipped:])


def common_layout(e: Emitter, views: Sequence[View], including: Collection[int] = ()) -> list[int | None]:
    """Return a layout for all of `views`, and the axes `including`, that moves the largest view least."""
    leader = max(views, key=lambda v: (not v.value.constant, len(v.varying), v.is_permuted, v.value.rank))
    needed = {*including, *(axis for view in views for axis in view.varying)}
    if needed <= set(leader.layout):
        return leader.layout
    if not leader.is_permuted:
        keeps_spare = leader.rank <= e.profile.preferred_rank(leader.shape)
        return [axis for axis in range(leader.rank) if keeps_spare or axis in needed]
    order = [axis for axis in leader.layout if axis is not None]
    for axis in sorted(needed - set(order)):  # each goes behind the nearest lower axis
        earlier = [other for other in order if other < axis]
        order.insert(order.index(max(earlier)) + 1 if earlier else 0, axis)
    return list(order)


def with_last(view: View, axis: int) -> list[int | None]:
    """Return the layout closest to the view's own that ends with `axis`."""
    return [*(other for other in view.layout if other != axis), axis]


def runs_of(e: Emitter, shape: Shape, labels: Sequence[Hashable]) -> list[list[int]]:
    """Return the axes in groups that are few enough for every kernel.

    Only adjacent axes with the same label share a group, and only if the rank is too high.
    """
    if len(shape) <= e.profile.preferred_rank(shape):
        return [[axis] for axis in range(len(shape))]
    return [list(run) for _, run in itertools.groupby(range(len(shape)), labels.__getitem__)]


def merged(e: Emitter, x: Value, runs: Sequence[Sequence[int]]) -> Value:
    """Return `x` with one axis for each run. It may lack leading axes."""
    if all(len(run) == 1 for run in runs):
        return x
    shape = (1,) * (runs[-1][-1] + 1 - x.rank) + x.shape
    return e.reshape(x, [product(shape[axis] for axis in run) for run in runs])


def reshape(e: Emitter, view: View, shape: Sequence[Size]) -> View:
    """Return the view with another shape.

    It keeps the stored order, and what is broadcast, wherever the axes that merge allow that.
    """
    shape = tuple(shape)
    groups = _matching_groups(view, shape)
    if all(len(old) == len(new) == 1 for old, new in groups):  # only axes of size 1 come or go
        kept = view.transposed([old[0] for old, _ in groups])
        return kept.broadcast(shape, [new[0] for _, new in groups])
    order = view.varying
    # A group that is broadcast as a whole stays so, and needs no stored axis.
    groups = [(old, new) for old, new in groups if not set(old).isdisjoint(order)]
    if all(_lie_together(old, order) for old, _ in groups):
        x = view.value
        groups.sort(key=lambda group: order.index(group[0][0]))
    else:
        sources = [axis for old, _ in groups for axis in old]
        x = arrange(e, view, range(view.rank) if view.rank == view.value.rank else sources, sources)
    varying = [axis for _, new in groups for axis in new]
    keeps_batch = shape[:1] == (1,) and len(varying) < e.profile.preferred_rank(shape)
    layout = [0, *varying] if keeps_batch else varying
    if varying == sorted(varying) and len(shape) <= e.profile.preferred_rank(shape):
        layout = list(range(len(shape)))
    stored = [shape[axis] if axis in varying else 1 for axis in layout]
    return View.laid_out(e.reshape(x, stored), layout, shape)


def _lie_together(axes: list[int], order: list[int]) -> bool:
    """Return whether `axes` occur in `order` side by side, and in the same order."""
    if axes[0] not in order:
        return False
    start = order.index(axes[0])
    return order[start : start + len(axes)] == axes


def _matching_groups(view: View, shape: Shape) -> list[tuple[list[int], list[int]]]:
    """Return the shortest runs of old and of new axes that hold the same elements.

    Axes of size 1 are in none.
    """
    old = [axis for axis, size in enumerate(view.shape) if size != 1 or view.stored(axis) != 1]
    new = [axis for axis, size in enumerate(shape) if size != 1]
    old_sizes = [view.shape[axis] for axis in old]
    new_sizes = [shape[axis] for axis in new]
    return [(old[a], new[b]) for a, b in matching_runs(old_sizes, new_sizes, operator.eq)]
