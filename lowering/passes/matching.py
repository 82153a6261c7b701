"""Recognising elementwise formulas, and looking through the views between them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lowering.ir import Builder, Op, Tensor, sorting_order, splat_value
from shape_inference import Shape, SizeEnv

Formula = Callable[..., Tensor]  # takes a builder and scalars
_COMMUTATIVE = ("add", "multiply", "maximum", "minimum", "and", "or", "xor")


@functools.cache
def _template(formula: Formula, elements: tuple[np.dtype, ...]) -> tuple[list[Tensor], Tensor]:
    b = Builder(SizeEnv())
    parameters = [b.parameter(element, ()) for element in elements]
    return parameters, formula(b, *parameters)


def match(formula: Formula, x: Tensor, *elements: np.dtype) -> list[Tensor] | None:
    """Return the tensors of these dtypes from which `formula` makes `x`, or None if it does not.

    The operands of commutative ops may come in either order.
    """
    parameters, result = _template(formula, elements)
    bound = _unified([(result, x)], {})
    return None if bound is None else [bound[each] for each in parameters]


def _is_same_number(a: np.ndarray, b: np.ndarray) -> bool:
    are_both_nan = a != a and b != b
    return bool(a == b or are_both_nan)


def _unified(pairs: list[tuple[Tensor, Tensor]], bound: dict[Tensor, Tensor]) -> dict[Tensor, Tensor] | None:
    """Match each pair of a template's tensor and a real one. Return `bound` with the matches, or None."""
    while pairs:
        wanted, x = pairs.pop()
        if wanted.element != x.element:
            return None
        if (number := splat_value(wanted)) is not None:
            found = splat_value(x)
            if found is None or not _is_same_number(found, number):
                return None
        elif wanted in bound:
            if bound[wanted] is not x:
                return None
        else:
            bound[wanted] = x
            if wanted.op is None:
                continue
            if x.op is None or (x.op.name, x.op.attributes) != (wanted.op.name, wanted.op.attributes):
                return None
            inner = wanted.op.operands
            others = x.op.operands
            if x.op.name in _COMMUTATIVE:
                swapped = _unified([*pairs, *zip(inner, others[::-1], strict=True)], dict(bound))
                if swapped:
                    return swapped
            pairs += zip(inner, others, strict=True)
    return bound


@dataclass(frozen=True)
class Seen:
    """A value as it appears in a larger tensor: each axis lies along one of `places`, or has size 1."""

    value: Tensor
    places: tuple[int | None, ...]

    @classmethod
    def of(cls, x: Tensor, places: Sequence[int | None] | None = None) -> Seen:
        """Return the value behind `x`, seen through broadcasts, transposes and added axes of size 1."""
        places = range(x.rank) if places is None else places
        while op := x.made_by("broadcast_in_dim", "transpose", "reshape"):
            if (sources := _axes_in_result(op)) is None:
                break
            x = op.operands[0]
            places = [None if axis is None else places[axis] for axis in sources]
        pairs = zip(x.shape, places, strict=True)
        return cls(x, tuple(None if size == 1 else place for size, place in pairs))

    def operands(self, *kinds: str) -> list[Seen]:
        """Return the operands of the elementwise op that makes it, or none unless that is one of `kinds`."""
        op = self.value.made_by(*kinds)
        return [Seen.of(x, self.places) for x in op.operands] if op else []

    def reduction(self, kind: str, combiner: str = "") -> tuple[Tensor, tuple[int, ...]] | None:
        """Return the operand and axes, if it is that reduction and lies along the operand's other axes."""
        op = self.value.made_by(kind)
        if op is None or op.attributes.get("combiner", "") != combiner:
            return None
        x = op.operands[0]
        axes = op.attributes["axes"]
        kept = [axis for axis in range(x.rank) if axis not in axes and x.shape[axis] != 1]
        return (x, axes) if [place for place in self.places if place is not None] == kept else None

    def arranged(self, b: Builder, order: Sequence[int | None]) -> Tensor:
        """Return the value with an axis for each place in `order`, which must include all of its own."""
        own = [place for place in self.places if place is not None]
        x = b.squeeze(self.value, *(axis for axis, place in enumerate(self.places) if place is None))
        x = b.transpose(x, sorting_order([order.index(place) for place in own]))
        return b.unsqueeze(x, *(axis for axis, place in enumerate(order) if place not in own))

    def spread(self, b: Builder, shape: Shape) -> Tensor:
        """Return the value broadcast to `shape`, which is that of the larger tensor."""
        return b.broadcast(self.arranged(b, range(len(shape))), shape)


def _axes_in_result(op: Op) -> Sequence[int | None] | None:
    """Return the result's axis for each axis of the operand, or None if a reshape merges or splits any."""
    if op.name == "broadcast_in_dim":
        return op.attributes["dims"]
    if op.name == "transpose":
        return sorting_order(op.attributes["permutation"])
    before = op.operands[0].shape
    after = op.results[0].shape
    if [size for size in before if size != 1] != [size for size in after if size != 1]:
        return None
    axes = (axis for axis, size in enumerate(after) if size != 1)
    return [None if size == 1 else next(axes) for size in before]
