"""Integer ops that turn the true sizes into masks, and apply those without changing a true element."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import sympy

from lowering.ir import BOOL, INT32, Location, Unsupported
from lowering.tflite.ir import folding
from lowering.tflite.ir.fusion import ACTIVATION, ACTIVATIONS
from lowering.tflite.ir.graph import Node, Value
from lowering.tflite.ir.grids import INT8, INT16, Grid
from lowering.tflite.npu.layouts import COMPUTES_WITH_SIZES, ONE_SIZE, Layout, Layouts
from shape_inference import Size, names_in
from shape_inference.solving import DimSource

WHOLE = Grid(INT16, 1.0, 0)  # of the input `sizes`. An NPU converts no int32
MOST = int(np.iinfo(INT16).max)
# A row of scores this wide gives its lowest level a weight that is lost in the sum of the weights.
SOFTMAX_WIDTH = 17.0
_BAND = 8  # the most by which one mean is multiplied for each Dim, since that magnifies its rounding

Axes = Mapping[int, Layout]  # some axes of a tensor, with their layouts


def constant(data: Any, dtype: np.dtype = INT32, grid: Grid | None = None) -> Value:
    array = np.asarray(data, dtype)
    return Value(array.dtype, array.shape, data=array, constant=True, known_at_allocation=True, grid=grid)


def grid_of(x: Value) -> Grid:
    assert isinstance(x.grid, Grid)
    return x.grid


def levels(data: Any, grid: Grid) -> Value:
    return constant(data, grid.dtype, grid)


class Masks:
    """Builds the nodes of one bucket's graph. Equal ones are shared, and those on constants are folded."""

    def __init__(self, layouts: Layouts, sources: Mapping[str, DimSource]) -> None:
        self.layouts = layouts
        self.sizes = Value(INT16, (len(sources),), grid=WHOLE)
        self.nodes: list[Node] = []
        self.location = Location()
        self._sources = sources
        self._made: dict[Any, Value] = {}

    def op(
        self, code: str, inputs: Sequence[Value], shape: Sequence[int], like: Any, **options: Any
    ) -> Value:
        """Return the result of a node. It has the dtype and the grid of `like`, a value or a grid."""
        grid = like if isinstance(like, Grid) else like.grid
        if code in ("ADD", "SUB") and like.dtype == INT16:
            options["potScaleInt16"] = False
        key = (code, *map(_identity, inputs), tuple(shape), like.dtype, grid, *options.items())
        if key not in self._made:
            node = Node(code, list(inputs), options, self.location)
            node.outputs.append(Value(like.dtype, tuple(shape), node, grid=grid))
            self._made[key] = _folded(node) or self._appended(node)
        return self._made[key]

    def _appended(self, node: Node) -> Value:
        self.nodes.append(node)
        return node.outputs[0]

    def binary(self, code: str, x: Value, y: Value, like: Any, **options: Any) -> Value:
        return self.op(code, [x, y], np.broadcast_shapes(x.shape, y.shape), like, **options)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        if x.shape == tuple(shape):
            return x
        if not shape:
            return self.op("RESHAPE", [x], shape, x, newShape=())
        return self.op("RESHAPE", [x, constant(shape)], shape, x)

    def reduce(self, code: str, x: Value, axes: Sequence[int], like: Any) -> Value:
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return self.op(code, [x, constant(sorted(axes))], shape, like, keepDims=True)

    def requantized(self, x: Value, grid: Grid) -> Value:
        return x if x.grid == grid else self.op("QUANTIZE", [x], x.shape, grid)

    # Masks hold 0 and 1.

    def _reaches(self, name: str, values: np.ndarray) -> Value:
        """Return a vector that tells for each of `values` whether the Dim is at least that."""
        source = self._sources[name]
        place = list(self._sources).index(name)
        size = self.sizes
        if size.shape != (1,):
            size = self.op(
                "STRIDED_SLICE", [size, *(constant([n]) for n in (place, place + 1, 1))], (1,), WHOLE
            )
        below = levels(values * source.scale + source.offset - 1, WHOLE)
        excess = self.binary("SUB", size, below, WHOLE, **{ACTIVATION: ACTIVATIONS["RELU"]})
        return self.binary("MINIMUM", excess, levels([1], WHOLE), WHOLE)

    def mask(self, x: Value, axes: Axes) -> Value | None:
        """Return the mask of the true positions along `axes`, or None if all are true at every size."""
        grid = Grid(INT16 if x.dtype == INT16 else INT8, 1.0, 0)
        parts = []
        for axis, layout in axes.items():
            shape = [len(layout) if other == axis else 1 for other in range(x.rank)]
            for name, least, needed in zip(self.layouts.dims, self.layouts.least, layout.T, strict=True):
                if (needed > least).any():
                    parts.append(self.reshape(self.requantized(self._reaches(name, needed), grid), shape))
        return functools.reduce(lambda a, b: self.binary("MUL", a, b, grid), parts) if parts else None

    def _inverse(self, mask: Value) -> Value:
        return self.binary("SUB", levels(np.ones((1,) * mask.rank), grid_of(mask)), mask, mask)

    def filled(self, x: Value, axes: Axes, level: int | None = None) -> Value:
        """Return `x` with `level` in the padding of `axes`. By default that is the level of 0."""
        mask = self.mask(x, axes)
        if mask is None:
            return x
        if x.constant:  # it was computed for the bounds, and what follows would be too
            raise Unsupported(COMPUTES_WITH_SIZES, ONE_SIZE)
        if x.grid is None:
            return self._filled_plain(x, mask, level)
        zeroed = self.binary("MUL", x, mask, x)
        if level is None or level == grid_of(x).zero:
            return zeroed
        fill = self.binary("MUL", self._inverse(mask), levels(np.full((1,) * x.rank, level), grid_of(x)), x)
        return self.binary("ADD", zeroed, fill, x)

    def _filled_plain(self, x: Value, mask: Value, number: int | None) -> Value:
        """An NPU leaves the ops on bools and on int32 to the CPU."""
        if x.dtype != BOOL and number:
            raise Unsupported(f"an NPU cannot mask the padding of {x.dtype} here", ONE_SIZE)
        factor = self.op("CAST", [self._inverse(mask) if number else mask], mask.shape, Value(x.dtype, ()))
        if x.dtype == BOOL:
            return self.binary("LOGICAL_OR" if number else "LOGICAL_AND", x, factor, x)
        return self.binary("MUL", x, factor, x)

    def only_at(self, x: Value, axis: int, size: Size, offset: int, length: int) -> Value:
        """Return `length` positions along `axis` that hold zeros, but for `x` at `size + offset`."""
        (name,) = names_in(size)
        places = self.layouts.along(size, name) + offset
        first, beyond = (
            self._reaches(
                name, self.layouts.values(name)[0] + np.searchsorted(places, np.arange(length), side)
            )
            for side in ("left", "right")
        )
        mask = self.requantized(self.binary("SUB", first, beyond, WHOLE), Grid(x.dtype, 1.0, 0))
        return self.binary(
            "MUL", x, self.reshape(mask, [length if i == axis else 1 for i in range(x.rank)]), x
        )

    # Ops that padding would change whatever it held

    def scores(self, x: Value, axes: Axes) -> Value:
        """Return a softmax's input with each row's best on the top level, and its padding on the lowest."""
        if x.dtype != INT8:
            raise Unsupported("the softmax of int16 gives weight even to its padding", 'use quantize="int8"')
        limits = np.iinfo(INT8)
        x = self.filled(x, axes, limits.min)
        best = self.reduce("REDUCE_MAX", x, list(axes), x)
        scale = max(grid_of(x).scale, Grid.covering(0, SOFTMAX_WIDTH, INT8).scale)
        return self.filled(self.binary("SUB", x, best, Grid(INT8, scale, limits.max)), axes, limits.min)

    def mean(self, x: Value, axes: Axes, count: Size, grid: Grid) -> Value:
        """Return the mean of `count` true elements: that of the whole bucket in int16, times the ratio.

        Each band of ratios has a mean of its own, on a grid that is finer where the ratio is larger. The
        others are multiplied by 0.
        """
        if any(len(names_in(factor)) > 1 for factor in sympy.Mul.make_args(sympy.factor(count))):
            raise Unsupported(f"an NPU cannot divide by {count}", ONE_SIZE)
        wide = self.requantized(self.filled(x, axes), Grid(INT16, grid_of(x).scale, 0))
        reduced = list(axes)
        if x.rank == 4 and x.shape[0] > 1:  # Vela averages only over a batch of 1
            order = [*reduced, *(axis for axis in range(x.rank) if axis not in axes)]
            moved = self.op("TRANSPOSE", [wide, constant(order)], [x.shape[axis] for axis in order], wide)
            width, depth = math.prod(moved.shape[1 : len(axes)]), math.prod(moved.shape[len(axes) :])
            wide, reduced = self.reshape(moved, (1, moved.shape[0], width, depth)), [1, 2]
        largest = max(map(abs, grid.ends)) * 1.01

        def grid_for(ratio: float) -> Grid:
            return Grid.covering(0, largest / ratio, INT16)

        terms = []
        for bands in itertools.product(*(self._bands(count, name) for name in sorted(names_in(count)))):
            remaining = math.prod(least for least, _ in bands)
            term = self.reduce("MEAN", wide, reduced, grid_for(remaining))
            for least, ratio in bands:
                remaining /= least
                term = self.binary("MUL", term, self.reshape(ratio, (1,) * x.rank), grid_for(remaining))
            terms.append(term)
        return self.requantized(functools.reduce(lambda a, b: self.binary("ADD", a, b, a), terms), grid)

    def _bands(self, count: Size, name: str) -> list[tuple[float, Value]]:
        """Return each band's least ratio, and the ratio for the Dim's value if that lies in it, or else 0."""
        counts = np.maximum(self.layouts.along(count, name), 1)
        ratios = counts[-1] / counts
        bands = np.maximum(np.ceil(np.log2(ratios) / math.log2(_BAND)), 1)
        changes = np.flatnonzero(np.diff(counts, prepend=0))
        steps = self._reaches(name, self.layouts.values(name)[changes])
        found = []
        for band in np.unique(bands):
            own = ratios[bands == band]
            grid = Grid.covering(0, own.max(), INT16)
            table = grid.quantize(np.where(bands == band, ratios, 0))[changes]
            rises = self.binary("MUL", steps, levels(np.diff(table, prepend=0), grid), grid)
            found.append((float(own.min()), self.reduce("SUM", rises, [0], grid)))
        return found


def _identity(x: Value) -> Any:
    """Small constants are told apart by their contents."""
    return x if x.data is None or x.data.size > MOST else (x.dtype, x.shape, x.grid, x.data.tobytes())


def can_fold(node: Node) -> bool:
    """Return whether numpy could compute `node`, whose inputs must not be quantised."""
    has_bias = node.code == "FULLY_CONNECTED" and len(node.inputs) > 2
    return folding.has_formula(node.code) and ACTIVATION not in node.options and not has_bias


def _folded(node: Node) -> Value | None:
    if not all(x.constant for x in node.inputs):
        return None
    (result,) = node.outputs
    if node.code == "QUANTIZE" and node.inputs[0].is_float:
        return levels(grid_of(result).quantize(folding.contents(node.inputs[0])), grid_of(result))
    if not can_fold(node) or any(x.grid not in (None, result.grid) for x in node.inputs):
        return None
    if result.grid and node.code in ("ADD", "MUL", "SUB", "SUM", "MEAN"):
        return None
    array = folding.run(node, list(map(folding.contents, node.inputs)))
    return constant(array, result.dtype, grid_of(result) if result.grid else None)
