"""The scores of attention: scaling them before they grow, and masking them without huge numbers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lowering.ir import FLOAT32, Builder, Module, Op, Tensor
from lowering.passes.float16.sums import is_view, number_in
from lowering.passes.rewriter import Patterns, Rewriter

_SHARED_BELOW = 1 / 64  # a smaller factor could make one operand vanish, so each takes its root

_HUGE = 6e4
_ABSORBING = 1e9  # in float32, a score that is added to this is lost
_NEARLY_INFINITE = 3e38
# Levels stand for huge numbers, and have their order: see `_level_of`.
_ABSORBED_LEVEL = 2.0**-8
_INFINITE_LEVEL = 1.9
_NO_WEIGHT = 128  # a score this far below the others gets a weight of exactly 0
_MOST_DEPTH = 32


def scale_before_products(module: Module) -> Module:
    """Return `module` with `(q * scale) @ k` for each `(q @ k) * scale` that shrinks the product."""
    users = module.main.users()
    varying = set(module.main.parameters)
    factors: dict[Op, float] = {}  # by the product
    scalings: dict[Op, Tensor] = {}  # with the operand that is scaled already
    for op in module.main.ops:
        if not varying.isdisjoint(op.operands):
            varying.update(op.results)
        if (scaling := _scaling(op)) is None:
            continue
        source, factor = scaling
        while source.op and len(users[source]) == 1 and source not in module.main.results:
            if source.op.name == "dot_general" and varying.issuperset(source.op.operands):
                factors[source.op], scalings[op] = factor, scaling[0]
            if not is_view(source.op):
                break
            source = source.op.operands[0]
    if not factors:
        return module
    patterns = Patterns()

    @patterns.on("dot_general")
    def on_scaled(r: Rewriter, op: Op, x: Tensor, y: Tensor) -> Sequence[Tensor] | None:
        if op not in factors:
            return None
        if factors[op] >= _SHARED_BELOW:
            return r.copy(op, x * factors[op], y)
        return r.copy(op, x * math.sqrt(factors[op]), y * math.sqrt(factors[op]))

    patterns.on("divide", "multiply")(lambda r, op, *_: r.values[scalings[op]] if op in scalings else None)
    return Rewriter(Builder(module.sizes), patterns).run(module)


def _scaling(op: Op) -> tuple[Tensor, float] | None:
    """Return the operand that `op` multiplies by a number between 0 and 1, and that number."""
    if op.name in ("divide", "multiply") and op.results[0].element == FLOAT32:
        x, y = op.operands
        if op.name == "multiply" and number_in(x):
            x, y = y, x
        if number := number_in(y):
            factor = number if op.name == "multiply" else 1 / number
            if 0 < factor < 1:
                return x, factor
    return None


class _Masked(NamedTuple):
    """Scores as moderate numbers, and a level that is 0 unless a huge number was taken from them."""

    rest: Tensor
    level: Tensor


def without_huge_masks(module: Module) -> Module:
    """Return `module` in which the masks before each softmax hold moderate numbers.

    In float16 their huge ones would be infinite, and give NaN if they are multiplied by 0 or fill a row.
    """
    if not any(op.kind == "hlo_export.softmax" for op in module.main.ops):
        return module
    return _Unmasker(Builder(module.sizes)).run(module)


def _level_of(number: float) -> float:
    """Return 1 for the lowest float32, less for what is nearer 0, and more for -inf. Their signs differ."""
    size = abs(number)
    level = 4 if size == math.inf else (size / _NEARLY_INFINITE) ** (1 / 16)
    return -math.copysign(level if size >= _ABSORBING else level / 16, number)


def _is_switch(x: Tensor, number: float) -> bool:
    """Return whether `x * number` is either 0 or huge."""
    while x.op and is_view(x.op):
        x = x.op.operands[0]
    if x.made_by("convert") or abs(number) >= _NEARLY_INFINITE:
        return True
    difference = x.made_by("subtract")
    if difference is None or 1 not in map(number_in, difference.operands):
        return False
    return abs(number) >= _ABSORBING or all(
        number_in(y) or _is_switch(y, number) for y in difference.operands
    )


class _Unmasker(Rewriter):
    def __init__(self, b: Builder) -> None:
        super().__init__(b)
        self._known: dict[Tensor, _Masked | None] = {}

    def rewrite(self, op: Op, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.b.in_region:
            return self.copy(op, *operands)
        if op.kind == "hlo_export.softmax" and (scores := self._split(op.operands[0])):
            moderate = self._moderate(scores, op.attributes["axis"])
            return self.copy(op, self.b.convert(moderate, operands[0].element))
        is_test = op.name == "compare" and op.attributes["direction"] == "NE"
        if is_test and number_in(op.operands[1]) == -math.inf and (mask := self._split(op.operands[0])):
            # This is attention's test for a row that is masked as a whole.
            is_finite = mask.level < _INFINITE_LEVEL
            return [is_finite if number_in(mask.rest) == 0 else is_finite & self.b.ne(mask.rest, -math.inf)]
        return self.copy(op, *operands)

    def _moderate(self, scores: _Masked, axis: int) -> Tensor:
        """Return scores with the same softmax. Only those on the lowest level of their row count."""
        b = self.b
        rest, level = scores
        is_out = level > b.reduce(level, "minimum", [axis], keepdim=True)
        kept = b.select(is_out | (b.elementwise("abs", level) > _ABSORBED_LEVEL), 0, rest)
        least = b.reduce(kept, "minimum", [axis], keepdim=True)  # huge, if a caller's own mask makes it so
        return b.select(is_out, least - (b.elementwise("abs", least) * (1 / 256) + _NO_WEIGHT), kept)

    def _split(self, old: Tensor, depth: int = _MOST_DEPTH) -> _Masked | None:
        """Return `old` without its huge numbers, or None if it has none that can be found."""
        if old not in self._known:
            is_known = depth and old.op and old.is_float and 0 not in old.shape
            self._known[old] = self._from_op(old.op, depth - 1) if is_known and old.op else None
        return self._known[old]

    def _from_op(self, op: Op, depth: int) -> _Masked | None:
        b = self.b
        if op.name == "constant":
            return self._from_constant(op.attributes["value"])
        if is_view(op):
            inner = self._split(op.operands[0], depth)
            return (
                inner
                if inner is None or op.name == "convert"
                else _Masked(*(self.copy(op, x)[0] for x in inner))
            )
        if op.name == "multiply":
            x, y = op.operands
            return self._multiplied(x, y, depth) or self._multiplied(y, x, depth)
        if op.name == "maximum" and -math.inf < (number := number_in(op.operands[1]) or 0) <= -_ABSORBING:
            inner = self._split(op.operands[0], depth)
            return inner and _Masked(b.maximum(inner.rest, number), b.minimum(inner.level, _level_of(number)))
        if op.name not in ("add", "concatenate", "select", "subtract"):
            return None
        data = op.operands[op.name == "select" :]
        parts = [self._split(x, depth) for x in data]
        if not any(parts):
            return None
        zeros = [b.full(x.shape, 0, FLOAT32) for x in data]
        plain = [
            _Masked(b.convert(self.values[x], FLOAT32), zero) for x, zero in zip(data, zeros, strict=True)
        ]
        pairs = [part or other for part, other in zip(parts, plain, strict=True)]
        return _Masked(*(self._applied(op, each) for each in zip(*pairs, strict=True)))

    def _applied(self, op: Op, data: Sequence[Tensor]) -> Tensor:
        """Return `op` on other floats. Zeros are left out, so that a mask stays as small as it is."""
        if op.name == "select":
            if number_in(data[0]) == number_in(data[1]) == 0:
                return data[0]
            return self.b.select(self.values[op.operands[0]], *data)
        if op.name in ("add", "subtract") and number_in(data[1]) == 0:
            return data[0]
        if op.name == "add" and number_in(data[0]) == 0:
            return data[1]
        return self.copy(op, *data)[0]

    def _from_constant(self, array: np.ndarray) -> _Masked | None:
        b = self.b
        is_huge = np.abs(array) >= _HUGE
        numbers = np.unique(array[is_huge])
        if len(numbers) != 1:
            return None
        rest = np.where(is_huge, 0, array).astype(FLOAT32)
        level = b.constant(is_huge * np.float32(_level_of(float(numbers[0]))), FLOAT32)
        return _Masked(b.constant(rest) if rest.any() else b.full(array.shape, 0, FLOAT32), level)

    def _multiplied(self, x: Tensor, y: Tensor, depth: int) -> _Masked | None:
        b = self.b
        number = number_in(y)
        if number is None or not math.isfinite(number):
            return None
        if abs(number) >= _HUGE and _is_switch(x, number):
            return _Masked(
                b.full(x.shape, 0, FLOAT32), b.convert(self.values[x], FLOAT32) * _level_of(number)
            )
        inner = self._split(x, depth) if _SHARED_BELOW <= number <= 1 else None
        return inner and _Masked(inner.rest * number, inner.level)
