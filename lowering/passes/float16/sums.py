"""Scaling the terms of a sum by their largest, and taking that scale out only after the root or the quotient.

Beside each sum, the pass builds a `Scaled` version, and follows it through the ops that come next. An op that
brings the value back into range takes its result from that version. Whichever one is not needed is dropped.
"""

import math
from collections import Counter
from collections.abc import Sequence

from lowering.ir import FLOAT32, INT32, Builder, Module, Op, Tensor, Trait, splat_value
from lowering.library import norms
from lowering.passes.float16.scaled import LEAST, ROOMY, Scaled, magnitude, product_of
from lowering.passes.rewriter import Rewriter
from shape_inference import product

_MEAN = "hlo_export.mean"
_SHRINKING = ("divide", "multiply", "power", "rsqrt", "sqrt", _MEAN)
_MODERATE = (
    "exponential",
    "hlo_export.softmax",
    "logistic",
    "tanh",
)  # as terms of a sum, these are at most 1
_MOST_TERMS = 2**24  # assumed of a sum over a Dim without a lower max
_MOST_DEPTH = 6
_COUNT_STEP = 1024


def scale_sums(module: Module) -> Module:
    return _Scaler(module).run(module)


def number_in(x: Tensor) -> float | None:
    """Return the one number that fills a constant of floats."""
    value = splat_value(x) if x.is_float else None
    return None if value is None else float(value)


def is_view(op: Op) -> bool:
    """Return whether `op` only moves floats, or changes their type."""
    return (op.has(Trait.REARRANGES) or op.name == "convert") and op.operands[0].is_float


def _ordinary(x: Tensor) -> float | None:
    number = number_in(x)
    return number if number and math.isfinite(number) else None


def _power_of_two_below(number: float) -> float:
    return 2.0 ** math.floor(math.log2(number))


class _Scaler(Rewriter):
    def __init__(self, module: Module) -> None:
        super().__init__(Builder(module.sizes))
        self._scaled: dict[Tensor, Scaled] = {}  # by the old values
        self._varying = set(module.main.parameters)  # the others are computed ahead of time, in float32

    def rewrite(self, op: Op, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.b.in_region or self._varying.isdisjoint(op.operands):
            return self.copy(op, *operands)
        self._varying.update(op.results)
        if len(op.results) != 1 or not op.results[0].is_float or 0 in op.results[0].shape:
            return self.copy(op, *operands)
        (old,) = op.results
        if scaled := self._followed(op):
            self._scaled[old] = scaled
        result = scaled.plain() if scaled and op.kind in _SHRINKING else self._shrunk(op)
        return self.copy(op, *operands) if result is None else [self.b.convert(result, old.element)]

    def _plain(self, old: Tensor) -> Tensor:
        return self.b.convert(self.values[old], FLOAT32)

    def _moved(self, view: Op, x: Tensor) -> Tensor:
        return x if view.name == "convert" else self.copy(view, x)[0]

    def _shrunk(self, op: Op) -> Tensor | None:
        """Return the result of an op that ends a scaled value's way, or None if it is no such op."""
        match op.name, [self._scaled.get(x) for x in op.operands]:
            case "log", [Scaled() as x]:
                return x.logarithm()
            case "divide", [_, Scaled() as y]:
                return y.dividing(self._plain(op.operands[0]))
            case "multiply", [_, Scaled() as y] if y.degree < 0:
                return y.multiplying(self._plain(op.operands[0]))
            case "multiply", [Scaled() as x, _] if x.degree < 0:
                return x.multiplying(self._plain(op.operands[1]))
        return None

    def _followed(self, op: Op) -> Scaled | None:
        """Return the scaled version of the result of `op`, if it has one."""
        if op.kind == _MEAN or (op.name == "reduce" and op.attributes["combiner"] == "add"):
            return self._summed(op)
        if op.name in ("add", "subtract", "maximum", "minimum"):
            return self._combined(op)
        if op.name == "multiply":
            return self._multiplied(*op.operands) or self._multiplied(*reversed(op.operands))
        if op.name == "divide":
            return self._divided(*op.operands)
        x = self._scaled.get(op.operands[0])
        if x is None:
            return None
        if is_view(op):
            return x.mapped(lambda each: self._moved(op, each))
        if op.name in ("sqrt", "rsqrt"):
            return x.to_the(0.5 if op.name == "sqrt" else -0.5)
        if op.name == "power" and (exponent := _ordinary(op.operands[1])) and abs(exponent) < 1:
            return x.to_the(exponent)
        return None

    # Sums

    def _summed(self, op: Op) -> Scaled | None:
        """A GPU adds up a mean in float32, so only its terms must fit."""
        b = self.b
        (old,) = op.operands
        axes = op.attributes["axes"]
        keepdim = op.attributes.get("keepdim", False)
        factors, moderate = self._factors(old, _MOST_DEPTH)
        degree = sum(factors.values())
        if 0 in old.shape or not factors or (op.kind == _MEAN and degree < 2):
            return None
        terms = b.sizes.upper_bound(product(old.shape[axis] for axis in axes)) or _MOST_TERMS
        room = ROOMY if op.kind == _MEAN else _power_of_two_below(ROOMY / min(terms, _MOST_TERMS))
        share = min(room, 1)
        most = _power_of_two_below(max(room, 1) ** (1 / degree))
        # Products of small numbers would vanish. A plain sum that fits stays as it is, to the last bit.
        floor = LEAST if degree >= 2 else share
        scales: list[tuple[Tensor, float]] = []
        parts: list[tuple[Tensor, float]] = [(x, 1) for x in moderate]
        for x, power in factors.items():
            scale = b.maximum(b.reduce(magnitude(x), "maximum", axes, keepdim=True) * (1 / most), floor)
            parts.append((x / scale, power))
            scales.append((b.reshape(scale, op.results[0].shape), power))
        if (
            len(scales) == degree == 2
        ):  # one may be large and the other small, so neither can be applied first
            scales = [(product_of([(scale, 0.5) for scale, _ in scales]), 2)]
        if op.kind == _MEAN:
            rest = norms.mean(b, product_of(parts), axes, keepdim)
        else:
            rest = b.reduce(product_of(parts) * share, "add", axes)
        return Scaled(rest, scales, 1 / share, ROOMY, is_raised=degree >= 2)

    def _factors(self, old: Tensor, depth: int) -> tuple[dict[Tensor, float], list[Tensor]]:
        """Return `old` as a product: the powers of what may be large, and factors such as masks."""
        op = old.op
        if _is_moderate(old):
            return {}, [self._plain(old)]
        if op is None or not depth:
            return {self._plain(old): 1}, []
        if op.name == "multiply":
            (first, some), (second, more) = (self._factors(x, depth - 1) for x in op.operands)
            return dict(Counter(first) + Counter(second)), some + more
        if op.name == "power" and (exponent := _ordinary(op.operands[1])) and exponent > 1:
            return {self._plain(op.operands[0]): exponent}, []
        is_masked = op.name == "select" and number_in(op.operands[2]) == 0
        if not is_masked and not is_view(op):
            return {self._plain(old): 1}, []

        def moved(x: Tensor) -> Tensor:
            return self.b.select(self.values[op.operands[0]], x, 0) if is_masked else self._moved(op, x)

        factors, moderate = self._factors(op.operands[is_masked], depth - 1)
        merged: Counter[Tensor] = Counter()
        for x, power in factors.items():
            merged.update({moved(x): power})
        return dict(merged), list(map(moved, moderate))

    # What follows them

    def _sum_or_square(self, old: Tensor) -> Scaled | None:
        if scaled := self._scaled.get(old):
            return scaled if scaled.top < math.inf else None
        op = old.made_by("multiply")
        if op is None or op.operands[0] is not op.operands[1]:
            return None
        x = self._plain(op.operands[0])
        scale = self.b.maximum(magnitude(x) * ROOMY**-0.5, LEAST)
        return Scaled(product_of([(x / scale, 2)]), [(scale, 2)], 1, ROOMY, is_raised=True)

    def _combined(self, op: Op) -> Scaled | None:
        x, y = op.operands
        name, sign = ("add", -1) if op.name == "subtract" else (op.name, 1)
        if sign > 0 and number_in(x) is not None:
            x, y = y, x
        number = number_in(y)
        if number is None:
            if op.name != "add" and x not in self._scaled:
                return None
            first = self._sum_or_square(x)
            second = first and self._sum_or_square(y)
            return first.combined(name, second.times(sign)) if first and second else None
        scaled = self._scaled.get(x)
        if scaled and scaled.top < math.inf and math.isfinite(number):
            return scaled.with_number(name, sign * number)
        if name != "minimum" and 0 < sign * number < LEAST:
            plain = self._plain(x)
            return Scaled(self.b.elementwise(name, plain, sign * number)).nonzero(plain, sign * number)
        return None

    def _multiplied(self, x: Tensor, y: Tensor) -> Scaled | None:
        first, second = self._scaled.get(x), self._scaled.get(y)
        if first and (number := _ordinary(y)):
            return first.times(number)
        if first and second and all(each.is_raised and each.top < math.inf for each in (first, second)):
            return first.product(second)
        return None

    def _divided(self, x: Tensor, y: Tensor) -> Scaled | None:
        first, second = self._scaled.get(x), self._scaled.get(y)
        if second and (number := _ordinary(x)):
            return second.to_the(-1).times(number)
        if first is None or first.top == math.inf:
            return None
        if number := _ordinary(y):
            return first.times(1 / number)
        if count := self._count(y):
            return first.over(count, is_count=True)
        return first.over(second or Scaled(self._plain(y)), is_count=False)

    def _count(self, old: Tensor) -> Scaled | None:
        """Return `old` if it is one integer, such as the count of a padded image's pixels."""
        b = self.b
        op = old.op
        if op is None:
            return None
        if op.name == "convert" and not old.rank and op.operands[0].element.kind == "i":
            whole = b.convert(self.values[op.operands[0]], INT32)
            steps = whole / _COUNT_STEP
            high, low = (b.convert(x, FLOAT32) for x in (steps, whole - steps * _COUNT_STEP))
            scale = b.maximum(magnitude(high), 1)
            return Scaled(high / scale * _COUNT_STEP + low / scale, [(scale, 1)])
        number = number_in(op.operands[1]) if op.name in ("add", "maximum", "subtract") else None
        count = self._count(op.operands[0]) if number is not None or is_view(op) else None
        if count is None or number is None:
            return count and count.mapped(lambda each: self._moved(op, each))
        ((scale, _),) = count.scales
        return Scaled(b.elementwise(op.name, count.rest, number / scale), count.scales)


def _is_moderate(x: Tensor) -> bool:
    if (number := number_in(x)) is not None:
        return abs(number) <= 1
    conversion = x.made_by("convert")
    return bool(x.made_by(*_MODERATE) or (conversion and conversion.operands[0].element.kind == "b"))
