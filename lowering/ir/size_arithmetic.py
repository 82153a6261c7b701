"""Symbolic sizes as scalars, in whichever graph: ours, MLIR's or LiteRT's."""

import abc
import functools
from typing import Generic, TypeVar

import sympy

from lowering.ir.comparisons import DIRECTIONS
from shape_inference import Size, SizeEnv, canonical, le
from shape_inference.conditions import Comparison, Condition, fold_condition
from shape_inference.expressions import FloorDiv, Max, Min

V = TypeVar("V")
_OPS = {sympy.Add: "add", sympy.Mul: "multiply", Max: "maximum", Min: "minimum"}


class SizeArithmetic(abc.ABC, Generic[V]):
    sizes: SizeEnv

    @abc.abstractmethod
    def leaf(self, size: Size) -> V:
        """A number or a Dim."""

    @abc.abstractmethod
    def arithmetic(self, name: str, *operands: V) -> V:
        """An elementwise op of the table."""

    @abc.abstractmethod
    def compare(self, direction: str, x: V, y: V) -> V: ...

    def size(self, size: Size) -> V:
        size = canonical(size)
        if isinstance(size, int) or size.is_Symbol:
            return self.leaf(size)
        if isinstance(size, FloorDiv):
            return self.floor_divide(*map(canonical, size.args))
        terms = [size.base] * int(size.exp) if size.is_Pow else size.args
        combine = functools.partial(self.arithmetic, "multiply" if size.is_Pow else _OPS[size.func])
        return functools.reduce(combine, map(self.size, terms))

    def truth(self, condition: Condition) -> V:
        """A bool scalar that tells at run time whether `condition` holds."""

        def compare(each: Comparison) -> V:
            return self.compare(DIRECTIONS[each.relation], self.size(each.left), self.size(each.right))

        return fold_condition(condition, compare, self.arithmetic)

    def floor_divide(self, top: Size, bottom: Size) -> V:
        """From a division that rounds towards zero. It has no composite, so shape refinement can fold it."""
        x, y = self.size(top), self.size(bottom)
        if not self.sizes.proves(le(1, bottom)):  # only empty tensors lead to a division by zero
            y = self.arithmetic("select", self.compare("EQ", y, self.size(0)), self.size(1), y)
        quotient = self.arithmetic("divide", x, y)
        if self.sizes.proves(le(0, top)) and self.sizes.proves(le(0, bottom)):
            return quotient
        rest = self.arithmetic("multiply", self.arithmetic("remainder", x, y), self.arithmetic("sign", y))
        lower = self.arithmetic("subtract", quotient, self.size(1))
        return self.arithmetic("select", self.compare("LT", rest, self.size(0)), lower, quotient)
