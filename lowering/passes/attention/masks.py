"""Proving that a mask hides a triangle, however it was computed."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from lowering.ir import INT32, INT64, Op, Tensor, splat_value
from lowering.ir.comparisons import COMPARE_NUMBERS
from lowering.ir.elements import is_iota, size_in
from lowering.passes.matching import Seen
from shape_inference import Size, SizeEnv, maximum

_ON_NUMBERS: Mapping[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
}
_FLIPPED = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE"}


class Triangle(NamedTuple):
    """Each element whose column exceeds its row by more than `offset` has this `value`."""

    value: Any
    offset: Size | None  # None if every element has it


class _Linear(NamedTuple):
    """Integers `per_row * row + per_column * column + rest`. The bounds of the rest are None if unknown."""

    per_row: int
    per_column: int
    low: Size | None
    high: Size | None

    def negated(self) -> "_Linear":
        low, high = (None if end is None else -end for end in (self.high, self.low))
        return _Linear(-self.per_row, -self.per_column, low, high)

    def plus(self, other: "_Linear") -> "_Linear":
        pairs = (self.low, other.low), (self.high, other.high)
        low, high = (None if a is None or b is None else a + b for a, b in pairs)
        return _Linear(self.per_row + other.per_row, self.per_column + other.per_column, low, high)


_ANY_INTEGERS = _Linear(0, 0, None, None)


class TriangleFinder:
    """Reads tensors whose rows and columns are seen at the two given places."""

    def __init__(self, sizes: SizeEnv, rows: int, columns: int) -> None:
        self._sizes, self._rows, self._columns = sizes, rows, columns
        self._known: dict[Seen, Triangle | None] = {}

    def triangle(self, seen: Seen) -> Triangle | None:
        """Return what is proved of the elements to the right of some diagonal, if anything is."""
        if seen not in self._known:
            self._known[seen] = self._triangle(seen)
        return self._known[seen]

    def _triangle(self, seen: Seen) -> Triangle | None:
        op = seen.value.op
        if (number := splat_value(seen.value)) is not None:
            return Triangle(number, None)
        if op is None or not {self._rows, self._columns} <= set(seen.places):
            return None
        if op.name == "constant":
            return self._of_constant(op.attributes["value"], seen)
        if op.name == "slice":
            return self._of_slice(op, seen)
        if op.name not in (*_ON_NUMBERS, "compare", "convert", "select"):
            return None
        operands = seen.operands(op.name)
        if op.name == "compare" and (found := self._of_positions(op.attributes["direction"], *operands)):
            return found
        return self._of_elementwise(op, operands)

    def _of_elementwise(self, op: Op, operands: list[Seen]) -> Triangle | None:
        if op.name == "select":
            test = self.triangle(operands[0])
            chosen = test and self.triangle(operands[1 if test.value else 2])
            return Triangle(chosen.value, _widest([test, chosen])) if test and chosen else None
        parts = [part for each in operands if (part := self.triangle(each))]
        if op.name in ("and", "or") and op.results[0].element.kind == "b":
            for part in parts:
                if part.value == (op.name == "or"):  # it decides, whatever the other operand is
                    return part
        if len(parts) < len(operands):
            return None
        values = [part.value for part in parts]
        with np.errstate(all="ignore"):
            if op.name == "convert":
                value = values[0].astype(op.results[0].element)
            elif op.name == "compare":
                value = COMPARE_NUMBERS[op.attributes["direction"]](*values)
            else:
                value = _ON_NUMBERS[op.name](*values)
        return Triangle(np.asarray(value), _widest(parts))

    def _of_constant(self, array: np.ndarray, seen: Seen) -> Triangle | None:
        if array.size == 0:
            return None
        axes = [seen.places.index(place) for place in (self._rows, self._columns)]
        matrices = np.moveaxis(array, axes, [-2, -1])
        corner = np.asarray(matrices[..., 0, -1].flat[0])
        differs = (matrices != corner).any(tuple(range(array.ndim - 2)))
        if not differs.any():
            return Triangle(corner, None)
        last = differs.shape[1] - 1 - differs[:, ::-1].argmax(1)
        return Triangle(corner, int((last - np.arange(len(last)))[differs.any(1)].max()))

    def _of_slice(self, op: Op, seen: Seen) -> Triangle | None:
        if set(op.attributes["stride"]) != {1}:
            return None
        whole = self.triangle(Seen.of(op.operands[0], seen.places))
        if whole is None or whole.offset is None:
            return whole
        starts = dict(zip(seen.places, op.attributes["start"], strict=True))
        return Triangle(whole.value, whole.offset + starts[self._rows] - starts[self._columns])

    def _of_positions(self, direction: str, left: Seen, right: Seen) -> Triangle | None:
        """Return the triangle of a comparison of a column's position with a row's."""
        if direction not in _FLIPPED:
            return None
        difference = self._linear(left).plus(self._linear(right).negated())
        if difference.per_column < 0:
            difference, direction = difference.negated(), _FLIPPED[direction]
        if (difference.per_row, difference.per_column) != (-1, 1) or difference.low is None:
            return None
        # Beyond the offset, the difference is at least 0, or at least 1 where 0 would give the other result.
        offset = -difference.low - int(direction in ("LT", "GE"))
        return Triangle(np.asarray(direction in ("GT", "GE")), offset)

    def _linear(self, seen: Seen) -> _Linear:
        x, op = seen.value, seen.value.op
        if op is None or x.element not in (INT32, INT64):
            return _ANY_INTEGERS
        if not x.rank and (size := size_in(self._sizes, x)) is not None:
            return _Linear(0, 0, size, size)
        match op.name:
            case "iota":
                return self._along(seen.places[0], 0)
            case "constant" if x.rank == 1 and x.numel:
                numbers = op.attributes["value"]
                if (np.diff(numbers) == 1).all():
                    return self._along(seen.places[0], int(numbers[0]))
            case "convert" if x.element == INT64:
                return self._linear(*seen.operands("convert"))
            case "add" | "subtract":
                left, right = map(self._linear, seen.operands(op.name))
                return left.plus(right if op.name == "add" else right.negated())
            case "minimum":
                for limit in map(self._linear, seen.operands(op.name)):
                    if limit.per_row == limit.per_column == 0 and limit.high is not None:
                        return _Linear(0, 0, None, limit.high)
            case "take":  # transformers looks up the position of each token
                (table, indices), axis = op.operands, op.attributes["axis"]
                if indices.rank == 0:
                    return self._linear(Seen.of(table, [*seen.places[:axis], None, *seen.places[axis:]]))
                if indices.rank == 1 and is_iota(indices):
                    return self._linear(Seen.of(table, seen.places))
        return _ANY_INTEGERS

    def _along(self, place: int | None, first: int) -> _Linear:
        if place not in (self._rows, self._columns):
            return _ANY_INTEGERS
        return _Linear(int(place == self._rows), int(place == self._columns), first, first)


def _widest(parts: list[Triangle]) -> Size | None:
    """Return the offset beyond which all of `parts` hold."""
    widest = None
    for part in parts:
        if part.offset is not None:
            widest = part.offset if widest is None else maximum(widest, part.offset)
    return widest


def _hidden_beyond(finder: TriangleFinder, seen: Seen, hiding: Any) -> Size | None:
    found = finder.triangle(seen)
    return found.offset if found and found.value == hiding else None


def last_visible(finder: TriangleFinder, bias: Tensor, alive: Seen | None) -> Size | None:
    """Return by how much the column of a key that counts can exceed its query's row, or None if not proved.

    The result is multiplied by `alive`, if that is given. Rows in which it is false count for nothing, and
    PyTorch's attention gives them a bias of 0 in place of their mask.
    """
    seen = Seen.of(bias)
    if alive is not None and (operands := seen.operands("select")):
        test, if_true, if_false = operands
        if test == alive:
            return _hidden_beyond(finder, if_true, -np.inf)
        either = test.operands("or")
        if either and either[1].operands("not") == [alive] and splat_value(if_false.value) == -np.inf:
            return _hidden_beyond(finder, either[0], False)
    return _hidden_beyond(finder, seen, -np.inf)
