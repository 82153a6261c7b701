"""A filtered resize as matrix products, which XNNPACK runs many times faster than sums of gathered elements.

The weights of an axis form a band matrix. A block of its rows needs only a short run of old elements.
"""

import functools
import operator
from dataclasses import dataclass

from lowering.ir import FLOAT32, Builder, Tensor
from lowering.library.filters import Filter, Taps, byte_taps, float_taps
from shape_inference import Size, ceildiv, floordiv, minimum, product

_BLOCK = 16  # new elements
_COARSE = 2**14  # float32 sums bytes exactly if their weights are multiples of one over this


@dataclass(frozen=True)
class Axis:
    """`count` elements are wanted of the `new` ones, from `start` on. Without a `start`, that is all."""

    new: Size
    count: Size
    start: Tensor | None


@dataclass(frozen=True)
class Resampler:
    b: Builder
    how: Filter
    is_bytes: bool
    is_finite: bool  # otherwise an element must meet no weight but its own, since 0 times infinity is NaN

    def resized(self, x: Tensor, rows: Axis, columns: Axis) -> Tensor:
        """`x` and the result are floats, even if they stand for bytes."""
        b = self.b
        height, width = x.shape[2:]
        down, across = self._taps(height, rows), self._taps(width, columns)
        if rows.start is not None:  # only the rows that the window blends get the first pass
            count = b.sizes.simplify(minimum(height, self._reach(height, rows.new, rows.count)))
            top = b.clamp(b.reduce(down.first, "minimum", [0]), 0, height - count)
            x = b.take(x, b.iota([count]) + top, 2)
            down = Taps(down.first - top, b.minimum(down.last - top, count - 1), down.weights)
        x = self._last_axis_to_front(x, across, self._reach(width, columns.new, _BLOCK))
        x = self._last_axis_to_front(x, down, self._reach(height, rows.new, _BLOCK))
        return b.transpose(x, [2, 3, 0, 1])

    def _taps(self, old: Size, axis: Axis) -> Taps:
        b = self.b
        if self.is_bytes:
            taps = byte_taps(b, self.how, old, axis.new)
        else:
            taps = float_taps(b, self.how, old, axis.new, FLOAT32)
        return taps if axis.start is None else taps.of_elements(b, b.iota([axis.count]) + axis.start)

    def _reach(self, old: Size, new: Size, count: Size) -> Size:
        """How many old elements `count` new ones in a row blend at most, with one to spare for rounding."""
        top, bottom = self.how.step(old, new)
        return self.b.sizes.simplify(floordiv((count - 1) * top, bottom) + 2 + self.how.width(top, bottom))

    def _last_axis_to_front(self, x: Tensor, taps: Taps, reach: Size) -> Tensor:
        """Resize the last axis and make it the first, which takes only the transpose of a matrix."""
        b = self.b
        *others, old = x.shape
        rows = b.reshape(b.move_axis(x, x.rank - 1, 0), [old, product(others)])
        rows = self._by_blocks(rows, taps, reach) if self.is_finite else self._one_by_one(rows, taps)
        return b.reshape(rows, [rows.shape[0], *others])

    def _by_blocks(self, rows: Tensor, taps: Taps, reach: Size) -> Tensor:
        b = self.b
        count, width = taps.weights.shape
        blocks = ceildiv(count, _BLOCK)
        elements = b.reshape(b.minimum(b.iota([blocks * _BLOCK]), count - 1), [blocks, _BLOCK, 1])
        first = b.take(taps.first, elements, 0)
        start = b.slice_axis(first, 1, 0, 1)
        # Each row of weights gets a zero at both ends, which stands for all that lies outside its band.
        table = b.reshape(b.pad_axis(taps.weights, 1, 1, 1), [count * (width + 2)])
        columns = b.clamp(b.iota([reach]) + (start + 1 - first), 0, width + 1)
        matrices = b.take(table, columns + elements * (width + 2), 0)
        places = b.clamp(b.squeeze(start, 1) + b.iota([reach]), 0, rows.shape[0] - 1)
        runs = b.take(rows, places, 0)
        result = _rounded_product(b, runs, matrices) if self.is_bytes else _product(b, runs, matrices)
        result = b.transpose(result, [0, 2, 1])
        return b.slice_axis(b.reshape(result, [blocks * _BLOCK, rows.shape[1]]), 0, 0, count)

    def _one_by_one(self, rows: Tensor, taps: Taps) -> Tensor:
        """The taps are taken in groups, each of which gathers about as much as the image holds."""
        b = self.b
        groups = 2 * self.how.radius + 1
        length = ceildiv(taps.weights.shape[1], groups)
        weights = b.pad_axis(taps.weights, 1, 0, groups * length - taps.weights.shape[1])
        places = taps._replace(weights=weights).places(b)

        def part(group: int) -> Tensor:
            own = [b.slice_axis(x, 1, group * length, (group + 1) * length) for x in (weights, places)]
            return b.dot_general(b.unsqueeze(own[0], 1), b.take(rows, own[1], 0), ([2], [1]), ([0], [0]))

        return b.squeeze(functools.reduce(operator.add, map(part, range(groups))), 1)


def _product(b: Builder, runs: Tensor, matrices: Tensor) -> Tensor:
    """The image comes first, since XNNPACK repacks the second operand at each call."""
    return b.dot_general(runs, matrices, ([1], [2]), ([0], [0]))


def _rounded_product(b: Builder, runs: Tensor, matrices: Tensor) -> Tensor:
    """Round to bytes as fixed point does. That has more bits than a float, so it is summed in two parts."""
    coarse = b.elementwise("round_nearest_even", matrices * _COARSE) / _COARSE
    most = _product(b, runs, coarse) + 0.5
    whole = b.elementwise("floor", most)
    carry = b.elementwise("floor", most - whole + _product(b, runs, matrices - coarse))
    return b.clamp(whole + carry, 0, 255)
