"""Reading a size back out of a tensor that was made from sizes, as in `torch.tensor([h, w]).max()`."""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from lowering.ir.comparisons import COMPARE_SIZES
from lowering.ir.dtypes import BOOL, INT32, INT64
from lowering.ir.graph import Tensor
from lowering.ir.peepholes import splat_value
from lowering.ir.ratios import truncated
from shape_inference import (
    Condition,
    Size,
    SizeEnv,
    all_of,
    any_of,
    canonical,
    floordiv,
    is_static,
    le,
    lt,
    maximum,
    minimum,
    mod,
    negate,
)

_ARITHMETIC: Mapping[str, Callable[[Size, Size], Size]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "maximum": maximum,
    "minimum": minimum,
}
_JUNCTIONS = {"and": all_of, "or": any_of}
_MOST_STEPS = 400


class Unknown(Exception):
    """Values reach the element."""


def size_in(sizes: SizeEnv, x: Tensor, known: Mapping[Tensor, Size] = {}) -> Size | None:
    """The size that the scalar `x` holds, if no values reach it but those of the `known` scalars."""
    try:
        return sizes.simplify(canonical(ElementReader(sizes, known).element(x, ())))
    except Unknown:
        return None


def is_iota(x: Tensor) -> bool:
    """Return whether the elements of `x`, in order, are 0, 1, 2 and so on."""
    while x.element in (INT32, INT64) and (op := x.op):
        if op.name == "iota":
            return True
        adds_nothing = op.name == "add" and splat_value(op.operands[1]) == 0
        if not (adds_nothing or op.name in ("convert", "reshape", "broadcast_in_dim")):
            break
        if op.operands[0].numel != x.numel:
            break
        x = op.operands[0]
    return False


class ElementReader:
    def __init__(self, sizes: SizeEnv, known: Mapping[Tensor, Size]) -> None:
        self._sizes, self._known, self._steps = sizes, known, itertools.count()

    def element(self, x: Tensor, place: Sequence[int]) -> Size:
        if x in self._known:
            return self._known[x]
        if x.element not in (INT32, INT64) or next(self._steps) > _MOST_STEPS:
            raise Unknown
        return self._computed(x, place)

    def source(self, x: Tensor, place: Sequence[int]) -> tuple[Tensor, Sequence[int]]:
        """Return where an element was computed, before the ops that only move it."""
        if next(self._steps) > _MOST_STEPS:
            raise Unknown
        moved = self._moved(x, place)
        return (x, place) if moved is None else self.source(*moved)

    def _moved(self, x: Tensor, place: Sequence[int]) -> tuple[Tensor, Sequence[int]] | None:
        if x.op is None:
            return None
        operands, attributes = x.op.operands, x.op.attributes
        match x.op.name:
            case "broadcast_in_dim":
                pairs = zip(operands[0].shape, attributes["dims"], strict=True)
                return (operands[0], [0 if size == 1 else place[axis] for size, axis in pairs])
            case "reshape" if is_static(*x.shape, *operands[0].shape):
                flat = np.ravel_multi_index(tuple(place), x.shape) if x.rank else 0
                return (operands[0], list(map(int, np.unravel_index(flat, operands[0].shape))))
            case "slice" if is_static(*attributes["start"]):
                steps = zip(attributes["start"], attributes["stride"], place, strict=True)
                return (operands[0], [start + stride * i for start, stride, i in steps])
            case "reverse" if is_static(*x.shape):
                ends = enumerate(zip(x.shape, place, strict=True))
                return (
                    operands[0],
                    [n - 1 - i if axis in attributes["axes"] else i for axis, (n, i) in ends],
                )
            case "transpose":
                return (operands[0], [place[axis] for axis in np.argsort(attributes["permutation"])])
            case "concatenate":
                return self._joined(operands, attributes["axis"], list(place))
        return None

    def _computed(self, x: Tensor, place: Sequence[int]) -> Size:
        if x.op is None:
            raise Unknown
        if (moved := self._moved(x, place)) is not None:
            return self.element(*moved)
        name, operands, attributes = x.op.kind, x.op.operands, x.op.attributes
        if name in _ARITHMETIC:
            return _ARITHMETIC[name](*(self.element(each, place) for each in operands))
        match name:
            case "size":
                return attributes["size"]
            case "constant":
                return int(attributes["value"][tuple(place)])
            case "iota":
                return place[0]
            case "convert" if operands[0].is_float:
                return self.truncated(operands[0], place)
            case "convert":
                return self.element(operands[0], place)
            case "negate":
                return -self.element(operands[0], place)
            case "abs":
                return maximum(size := self.element(operands[0], place), -size)
            case "divide" | "remainder" | "hlo_export.floor_divide" | "hlo_export.floor_mod":
                return self._divided(name, operands, place)
            case "select":
                test = self.condition(operands[0], place)
                if self._sizes.proves(test) or self._sizes.proves(negate(test)):
                    return self.element(operands[1 if self._sizes.proves(test) else 2], place)
            case "reduce" if not x.rank and attributes["combiner"] in _ARITHMETIC:
                return self._reduced(operands[0], attributes["combiner"])
        raise Unknown

    def truncated(self, x: Tensor, place: Sequence[int]) -> Size:
        """Return the size that a float is converted to."""
        size = None if x.rank else truncated(self._sizes, x, lambda each: self.element(each, ()))
        if size is None:
            raise Unknown
        return size

    def _divided(self, name: str, operands: Sequence[Tensor], place: Sequence[int]) -> Size:
        """The composites round down, and their operands broadcast. The plain ops round towards zero."""
        places = (
            [0 if n == 1 else i for n, i in zip(x.shape[::-1], place[::-1], strict=False)] for x in operands
        )
        top, bottom = (self.element(x, own[::-1]) for x, own in zip(operands, places, strict=True))
        rounds_down = name.startswith("hlo_export") or self._sizes.proves(le(0, top))
        if not (rounds_down and self._sizes.proves(le(1, bottom))):
            raise Unknown
        return floordiv(top, bottom) if name.endswith("divide") else mod(top, bottom)

    def condition(self, x: Tensor, place: Sequence[int]) -> Condition:
        x, place = self.source(x, place)
        if x.op is None or x.element != BOOL:
            raise Unknown
        operands, attributes = x.op.operands, x.op.attributes
        match x.op.name:
            case "constant":
                return all_of() if attributes["value"][tuple(place)] else any_of()
            case "compare":
                sides = (self.element(each, place) for each in operands)
                return COMPARE_SIZES[attributes["direction"]](*sides)
            case "not":
                return negate(self.condition(operands[0], place))
            case "and" | "or":
                return _JUNCTIONS[x.op.name](*(self.condition(each, place) for each in operands))
            case "reduce" if not x.rank and is_static(*operands[0].shape):
                places = np.ndindex(operands[0].shape)
                return _JUNCTIONS[attributes["combiner"]](
                    *(self.condition(operands[0], each) for each in places)
                )
        raise Unknown

    def _joined(self, parts: Sequence[Tensor], axis: int, place: list[int]) -> tuple[Tensor, Sequence[int]]:
        for part in parts:
            if self._sizes.proves(lt(place[axis], length := part.shape[axis])):
                return part, place
            if not isinstance(length, int):
                break
            place[axis] -= length
        raise Unknown

    def _reduced(self, x: Tensor, combiner: str) -> Size:
        if is_static(*x.shape):
            elements = (self.element(x, place) for place in np.ndindex(x.shape))
            return functools.reduce(_ARITHMETIC[combiner], elements)
        if combiner not in ("maximum", "minimum") or not self._sizes.proves(le(1, x.numel)):
            raise Unknown
        return self._extreme(x, combiner)

    def _extreme(self, x: Tensor, combiner: str) -> Size:
        """Return the largest or smallest element of `iota + offset`, as a size."""
        if not x.rank:
            return self.element(x, ())
        if x.op is None or x.element not in (INT32, INT64):
            raise Unknown
        if x.op.name == "iota":
            return x.shape[0] - 1 if combiner == "maximum" else 0
        if x.op.name in ("convert", "reshape", "broadcast_in_dim"):
            return self._extreme(x.op.operands[0], combiner)
        if x.op.name == "add" and any(map(_is_uniform, x.op.operands)):
            return sum(self._extreme(each, combiner) for each in x.op.operands)
        raise Unknown


def _is_uniform(x: Tensor) -> bool:
    return (op := x.made_by("broadcast_in_dim")) is not None and not op.operands[0].rank
