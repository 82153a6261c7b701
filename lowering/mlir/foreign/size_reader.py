"""Evaluating a module's integer arithmetic on sizes, symbolically."""

import functools
from collections.abc import Sequence

import numpy as np

from lowering.ir import BOOL, Builder, Tensor, dtypes
from lowering.ir.comparisons import COMPARE_SIZES
from lowering.ir.elements import ElementReader, Unknown
from lowering.passes.matching import match
from shape_inference import (
    Condition,
    Size,
    SizeEnv,
    all_of,
    any_of,
    canonical,
    floordiv,
    le,
    maximum,
    minimum,
    negate,
)  # fmt: skip
from shape_inference.choices import indicator
from shape_inference.conditions import Junction
from shape_inference.grammar import is_readable

Place = tuple[int, ...]
_MOST_DEPTH = 100


def _jax_floor(b: Builder, x: Tensor, y: Tensor, sign: Tensor) -> Tensor:
    is_high = b.ne(b.elementwise("sign", x), sign) & b.ne(b.elementwise("remainder", x, y), 0)
    return b.select(is_high, x / y - 1, x / y)


def _our_floor(b: Builder, x: Tensor, y: Tensor, sign: Tensor) -> Tensor:
    return b.select(b.elementwise("remainder", x, y) * sign < 0, x / y - 1, x / y)


def _jax_modulus(b: Builder, x: Tensor, y: Tensor, is_negative: Tensor) -> Tensor:
    rest = b.elementwise("remainder", x, y)
    return b.select(b.ne(rest < 0, is_negative) & b.ne(rest, 0), rest + y, rest)


class FromValues(Unknown):
    """This element is not arithmetic on sizes."""

    def __init__(self, x: Tensor, place: Place) -> None:
        self.x, self.place = x, place


class SizeReader(ElementReader):
    def __init__(self, sizes: SizeEnv) -> None:
        super().__init__(sizes, {})
        self.known: dict[tuple[Tensor, Place], Size] = {}
        self._truths: dict[tuple[Tensor, Place], Condition] = {}
        self._depth = 0

    def element(self, x: Tensor, place: Sequence[int]) -> Size:
        if (key := (x, tuple(place))) not in self.known:
            self._depth += 1
            try:
                if not dtypes.is_integer(x.element) or self._depth > _MOST_DEPTH:
                    raise Unknown
                self.known[key] = self._within(
                    self._sizes.simplify(canonical(self._computed(x, place))), x.element
                )
            except FromValues as error:
                raise error if dtypes.is_integer(error.x.element) else FromValues(*key) from None
            except Unknown:
                raise FromValues(*key) from None
            finally:
                self._depth -= 1
        return self.known[key]

    def _within(self, size: Size, dtype: np.dtype) -> Size:
        """Integers wrap around. Producers count on sizes to fit in 32 bits, and so does this."""
        limits = np.iinfo(dtype)
        if isinstance(size, int) or dtype.itemsize < 4:
            fits = self._sizes.proves(all_of(le(limits.min, size), le(size, limits.max)))
        else:
            fits = is_readable((size,)) and (dtype.kind == "i" or self._sizes.proves(le(0, size)))
        if not fits:
            raise Unknown
        return size

    def _computed(self, x: Tensor, place: Sequence[int]) -> Size:
        op = x.made_by("select", "divide", "remainder", "sign", "abs", "convert", "iota")
        if op is None:
            return super()._computed(x, place)
        if op.name == "iota":
            return place[0]
        if op.name == "select":
            return self._selected(x, tuple(place))
        if op.operands[0].element == BOOL:
            return self._indicator(self.truth(op.operands[0], tuple(place)))
        value, *others = (self.element(each, place) for each in op.operands)
        if not others:
            return {"sign": maximum(minimum(value, 1), -1), "abs": maximum(value, -value), "convert": value}[
                op.name
            ]
        if not self._sizes.proves(le(1, divisor := others[0])):
            raise Unknown
        above, below = (self._sizes.simplify(maximum(each, 0)) for each in (value, -value))
        quotient = floordiv(above, divisor) - floordiv(below, divisor)  # it rounds towards zero
        return quotient if op.name == "divide" else value - quotient * divisor

    def _selected(self, x: Tensor, place: Place) -> Size:
        assert x.op is not None
        for formula in (_jax_floor, _our_floor):
            if found := match(formula, x, *[x.element] * 3):
                value, divisor, sign = (self.element(each, place) for each in found)
                if sign == 1 and self._sizes.proves(le(1, divisor)):
                    return self._floor(value, divisor)
        if found := match(_jax_modulus, x, x.element, x.element, BOOL):
            value, divisor = (self.element(each, place) for each in found[:2])
            if self._sizes.proves(all_of(le(1, divisor), negate(self.truth(found[2], place)))):
                return value - self._floor(value, divisor) * divisor
        where, if_true, if_false = x.op.operands
        chosen = self._indicator(self.truth(where, place))
        if isinstance(chosen, int):
            return self.element(if_true if chosen else if_false, place)
        return chosen * self.element(if_true, place) + (1 - chosen) * self.element(if_false, place)

    def _floor(self, value: Size, divisor: Size) -> Size:
        """JAX rounds up by `-(-h // 2)`, which reads and proves better as `(h + 1) // 2`."""
        if self._sizes.proves(le(value, 0)):
            return -floordiv(divisor - 1 - value, divisor)
        return floordiv(value, divisor)

    def _indicator(self, condition: Condition) -> Size:
        """1 where it holds, and else 0."""
        if self._sizes.proves(condition):
            return 1
        if self._sizes.proves(negate(condition)):
            return 0
        if isinstance(condition, Junction):
            return functools.reduce(
                minimum if condition.word == "and" else maximum, map(self._indicator, condition.parts)
            )
        return indicator(condition)

    def truth(self, x: Tensor, place: Place = ()) -> Condition:
        """What the bool at `place` says of the sizes."""
        if (x, place) not in self._truths:
            self._depth += 1
            try:
                condition = self._condition(x, place)
            finally:
                self._depth -= 1
            if _terms(condition) > _MOST_DEPTH:
                raise FromValues(x, place)
            self._truths[x, place] = condition
        return self._truths[x, place]

    def _condition(self, x: Tensor, place: Place) -> Condition:
        op = x.made_by("constant", "compare", "not", "and", "or", "broadcast_in_dim")
        if op is None or self._depth > _MOST_DEPTH:
            raise FromValues(x, place)
        if op.name == "constant":
            return le(1, int(op.attributes["value"][place]))
        if op.name == "broadcast_in_dim":
            pairs = zip(op.operands[0].shape, op.attributes["dims"], strict=True)
            return self.truth(op.operands[0], tuple(0 if size == 1 else place[axis] for size, axis in pairs))
        if op.name == "compare":
            sides = (
                self._indicator(self.truth(each, place))
                if each.element == BOOL
                else self.element(each, place)
                for each in op.operands
            )
            return COMPARE_SIZES[op.attributes["direction"]](*sides)
        parts = [self.truth(each, place) for each in op.operands]
        if op.name == "not":
            return negate(*parts)
        return {"and": all_of, "or": any_of}[op.name](*parts)


def _terms(condition: Condition) -> int:
    return sum(map(_terms, condition.parts)) if isinstance(condition, Junction) else 1
