"""Where the true elements lie along the axes of a padded tensor."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from lowering.ir import Unsupported
from shape_inference import Shape, Size, SizeEnv, evaluate, names_in
from shape_inference.expressions import evaluate_arrays
from shape_inference.reshapes import matching_runs

# For each position along an axis, and each Dim: the least value of the Dim at which that position is no
# padding. Deleting the padded positions along each axis leaves the true tensor.
Layout: TypeAlias = np.ndarray

COMPUTES_WITH_SIZES = "an NPU cannot compute with sizes"
ONE_SIZE = "convert program.refine(...), which has one size; in a shell, give each Dim with --dim"


class Layouts:
    """The layouts of one bucket, in which each Dim goes up to its bound."""

    def __init__(self, sizes: SizeEnv, bounds: Mapping[str, int]) -> None:
        self.sizes = sizes
        self.bounds = bounds
        self.dims = list(bounds)
        self.least = np.array([int(sizes.dims[name].span[0]) for name in bounds])
        self._merged: dict[Size, Layout] = {}  # one for each size of several Dims that a reshape has made

    def padded(self, shape: Shape) -> tuple[int, ...]:
        return tuple(evaluate(size, self.bounds) for size in shape)

    def values(self, name: str) -> np.ndarray:
        return np.arange(self.least[self.dims.index(name)], self.bounds[name] + 1)

    def along(self, size: Size, name: str) -> np.ndarray:
        """Return `size` for each value of one Dim, with the others at their bounds."""
        values = self.values(name)
        points = {**{other: np.array(bound) for other, bound in self.bounds.items()}, name: values}
        return np.broadcast_to(evaluate_arrays(size, points), values.shape)

    def plain(self, size: Size) -> Layout:
        """Return the layout of an axis whose padding is all at its end."""
        layout = np.tile(self.least, (evaluate(size, self.bounds), 1))
        names = names_in(size)
        if len(names) > 1:
            raise Unsupported(f"an NPU cannot pad an axis of size {size} at its end", ONE_SIZE)
        for name in names:
            counts = self.along(size, name)
            if (np.diff(counts) < 0).any():
                raise Unsupported(f"the size {size} does not grow with {name}, so it has no bucket", ONE_SIZE)
            layout[:, self.dims.index(name)] += np.searchsorted(counts, np.arange(len(layout)), "right")
        return layout

    def any_for(self, size: Size) -> Layout:
        """Return a layout for an axis along which all elements are the same."""
        return self._merged[size] if size in self._merged else self.plain(size)

    def is_plain(self, layout: Layout, size: Size) -> bool:
        return len(names_in(size)) <= 1 and self.agree(layout, self.plain(size))

    def has_padding(self, layout: Layout) -> bool:
        return bool((layout > self.least).any())

    def agree(self, first: Layout, second: Layout) -> bool:
        """Where a Dim is 0 the tensors are empty, so that makes no difference."""
        return np.array_equal(np.maximum(first, 1), np.maximum(second, 1))

    def common(self, layouts: Sequence[Layout]) -> Layout:
        """Return the layout of axes whose elements are paired."""
        if not all(self.agree(layouts[0], other) for other in layouts[1:]):
            raise Unsupported("it pairs tensors whose padding lies in different places", ONE_SIZE)
        return layouts[0]

    def reshaped(self, layouts: Sequence[Layout], old: Shape, new: Shape) -> list[Layout]:
        """Return the layouts after a reshape that leaves the padding where it is."""
        result = [self.plain(1)] * len(new)
        old_axes, new_axes = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new))
        old, new = (tuple(size for size in shape if size != 1) for shape in (old, new))
        for before, after in matching_runs(old, new, self.sizes.equal):
            group = self._regrouped([layouts[axis] for axis in old_axes[before]], new[after])
            for axis, layout in zip(new_axes[after], group, strict=True):
                result[axis] = layout
        return result

    def _regrouped(self, layouts: Sequence[Layout], shape: Shape) -> list[Layout]:
        flat = _merged(layouts)
        lengths = self.padded(shape)
        if math.prod(lengths) == len(flat) and sum(len(names_in(size)) > 1 for size in shape) <= 1:
            block = flat.reshape(*lengths, len(self.dims))
            axes = set(range(len(shape)))
            found = [block.min(tuple(axes - {axis})) for axis in sorted(axes)]
            if self.agree(_merged(found), flat) and all(map(self._has_count, found, shape)):
                return list(map(self._noted, found, shape))
        raise Unsupported("its reshape would mix the padding with the true elements", ONE_SIZE)

    def _has_count(self, layout: Layout, size: Size) -> bool:
        """The count of a group's one axis of several Dims follows from those of the others."""
        return len(names_in(size)) > 1 or self.is_plain(np.sort(layout, 0), size)

    def _noted(self, layout: Layout, size: Size) -> Layout:
        if len(names_in(size)) > 1:
            self._merged[size] = layout
        return self.plain(size) if self.is_plain(layout, size) else layout


def _merged(layouts: Sequence[Layout]) -> Layout:
    return functools.reduce(lambda x, y: np.maximum(x[:, None], y).reshape(-1, x.shape[1]), layouts)
