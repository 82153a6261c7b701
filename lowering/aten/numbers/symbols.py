"""From the sympy expressions of PyTorch's symbolic numbers to sizes, conditions and run-time scalars."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from operator import methodcaller
from typing import Any

import numpy as np
import sympy
from sympy.core.function import AppliedUndef
from sympy.logic.boolalg import Boolean, BooleanAtom

from lowering.aten.internals import expression_of
from lowering.aten.numbers import thresholds
from lowering.aten.numbers.evaluation import Computation
from lowering.aten.numbers.operations import Formula, compute_on_arrays
from lowering.aten.numbers.rounding import Table, fraction_of, roundings
from lowering.ir import Builder, RuntimeScalar, Unsupported
from shape_inference import (
    Condition,
    DimRange,
    Shape,
    Size,
    SizeEnv,
    all_of,
    any_of,
    canonical,
    floordiv,
    le,
    maximum,
    minimum,
    mod,
    names_in,
    negate,
)
from shape_inference.conditions import COMPARISONS

_Ratio = tuple[Size, Size]  # a top and a positive bottom

_ON_SIZES: Mapping[str, Callable[[Size, Size], Size]] = {
    "Add": lambda a, b: a + b,
    "Mul": lambda a, b: a * b,
    "FloorDiv": floordiv,
    "CleanDiv": floordiv,
    "Mod": mod,
    "PythonMod": mod,
    "Max": maximum,
    "Min": minimum,
}
_ROUNDINGS: Mapping[str, Callable[[Size, Size], Size]] = {
    "FloorToInt": floordiv,
    "floor": floordiv,
    "CeilToInt": lambda a, b: -floordiv(-a, b),
    "ceiling": lambda a, b: -floordiv(-a, b),
    "TruncToInt": lambda a, b: floordiv(maximum(a, 0), b) - floordiv(maximum(-a, 0), b),
    # Half rounds to even.
    "RoundToInt": lambda a, b: floordiv(2 * a + b - 1 + mod(floordiv(a, b), 2), 2 * b),
}


class NotASize(Unsupported):
    def __init__(self, expression: sympy.Basic) -> None:
        reason = f"the size {expression} cannot be written with +, -, *, //, max and min of the Dims"
        super().__init__(reason, "compute it with integer arithmetic")


class Symbols:
    """What each of PyTorch's symbols stands for."""

    def __init__(self, sizes: SizeEnv) -> None:
        self.sizes = sizes
        self.known: dict[sympy.Basic, Any] = {}
        self._translated: dict[sympy.Basic, Size] = {}

    def bind(self, expression: sympy.Basic, value: Any) -> None:
        """Record what a symbol, or a bool that PyTorch spells `symbol == 1`, stands for."""
        name = expression.args[0] if isinstance(expression, sympy.Eq) else expression
        if name in self.known:
            self.forget()
        self.known[name] = value

    def forget(self) -> None:
        """Drop what was worked out, as when less is known of the sizes than was."""
        self._translated.clear()

    def knows(self, expression: sympy.Basic) -> bool:
        return all(name in self.known for name in expression.free_symbols)

    def shape(self, tensor: Any) -> Shape:
        return tuple(n if isinstance(n, int) else self.size(expression_of(n)) for n in tensor.shape)

    def value(self, expression: sympy.Basic, kind: type) -> Any:
        """A Python number, a size or a `RuntimeScalar` of that `kind`."""
        if not expression.free_symbols:
            return kind(expression)
        try:
            if kind is int:
                return self.size(expression)
            if kind is bool:
                condition = self.condition(expression)
                if self.sizes.proves(condition) or self.sizes.proves(negate(condition)):
                    return self.sizes.proves(condition)
                return RuntimeScalar(bool, lambda b, _: b.truth(condition))
        except NotASize:
            pass
        return RuntimeScalar(kind, self.computation(expression, kind))

    def computation(self, expression: Any, kind: type) -> Computation:
        """How to get a number of that `kind` at run time."""
        if not self.knows(expression):
            raise NotASize(expression)
        computation = Computation(expression, self._leaves(expression), kind)
        if kind is float and self.is_fraction(expression) and not self.may_be_huge(expression):
            top, bottom = self._ratio(expression)
            if all(self.sizes.stays_below(size, 2**24) for size in (top, -top, bottom)):
                return replace(computation, ratio=(top, bottom))
        if not (expression.is_Relational or type(expression).__name__ in _ROUNDINGS):
            return computation
        if not all(self.is_fraction(side) and roundings(side) < 2 for side in expression.args):
            return computation
        if kind is bool:
            return replace(computation, on_integers=methodcaller("truth", self._compared(expression)))
        return replace(computation, on_integers=methodcaller("size", self.guess(expression)))

    def may_be_huge(self, expression: Any) -> bool:
        """Whether a formula makes a float of an int that may have more bits than a float holds."""
        if not expression.atoms(sympy.Float, AppliedUndef) or not self.knows(expression):
            return False
        sizes = [value for value in self._leaves(expression).values() if isinstance(value, sympy.Expr)]
        items = [self.sizes.dims[name] for name in names_in(*sizes) if self.sizes.dims[name].value_dependent]
        if any(dim.max is None and dim.limit is None for dim in items):
            return True
        return not all(self.sizes.stays_below(size, 2**53 + 1) for size in sizes)

    def number(self, expression: sympy.Basic, b: Builder) -> Any:
        """A plain Python number, for which the sizes in `expression` must be fixed."""
        leaves = self._leaves(expression)
        if any(isinstance(value, RuntimeScalar) for value in leaves.values()):
            raise Unsupported("a number that it reads depends on values", "compute it on a tensor")
        fixed = {name: np.asarray(b.static(size, "a size that it reads")) for name, size in leaves.items()}
        return compute_on_arrays(expression, fixed).item()

    def size(self, expression: sympy.Basic) -> Size:
        if expression not in self._translated:
            self._translated[expression] = canonical(self._size(expression))
        return self.sizes.simplify(self._translated[expression])

    def _size(self, expression: Any) -> Size:
        name, arguments = type(expression).__name__, expression.args
        if expression.is_Integer:
            return int(expression)
        if isinstance(self.known.get(expression), int | sympy.Expr):
            return self.known[expression]
        if name == "Identity":
            return self.size(arguments[0])
        if name == "Mul" and not arguments[0].is_Integer and arguments[0].is_Rational:
            return floordiv(*self._ratio(expression))
        if name in _ON_SIZES:
            return functools.reduce(_ON_SIZES[name], map(self.size, arguments))
        if name in ("Pow", "PowByNatural") and arguments[1].is_Integer and arguments[1] >= 0:
            return self.size(arguments[0]) ** int(arguments[1])
        if name == "Abs":
            return maximum(size := self.size(arguments[0]), -size)
        if name in _ROUNDINGS:
            return self._rounded(expression)
        raise NotASize(expression)

    def _rounded(self, expression: Any) -> Size:
        """Exact fractions, with the few exceptions at which floats round otherwise."""
        if roundings(expression.args[0]) < 2:
            return self.guess(expression)
        table, inside = self.table(expression)
        guess = inside.guess(expression) if inside.is_fraction(expression.args[0]) else table.line()
        # A product's error, in units of its last place, repeats with each doubling of a size.
        repeats = len(table.variables) == 1 and bool(names_in(guess)) and not table.errors(guess).any()
        if (table.beyond and not repeats) or not table.is_near(guess) or (size := table.size(guess)) is None:
            raise NotASize(expression)
        return size

    def guess(self, expression: Any) -> Size:
        """The rounding of a fraction, in exact arithmetic."""
        top, bottom = self._ratio(expression.args[0])
        name = type(expression).__name__
        if name == "TruncToInt" and self.sizes.proves(le(0, top)):
            name = "FloorToInt"
        return canonical(_ROUNDINGS[name](top, bottom))

    def is_fraction(self, formula: Any) -> bool:
        try:
            self._ratio(formula)
        except NotASize:
            return False
        return True

    def is_positive(self, formula: Any) -> bool:
        """Whether a formula's float is sure to be finite and above 0."""
        if roundings(formula) > 1 or not self.is_fraction(formula):
            return False
        return self.sizes.proves(le(1, self._ratio(formula)[0]))

    def table(self, expression: sympy.Basic) -> tuple[Table, "Symbols"]:
        """What Python computes across the ranges, and the symbols in terms of the table's variables."""
        leaves = self._sizes_in(expression)
        try:
            table = Table(self.sizes, expression, leaves)
        except Unsupported:
            raise NotASize(expression) from None
        inside = Symbols(SizeEnv(DimRange(name, *span) for name, span in table.spans.items()))
        inside.known.update(table.leaves)
        return table, inside

    def _ratio(self, expression: Any) -> _Ratio:
        name = type(expression).__name__
        if expression.is_number:
            if (fraction := fraction_of(float(expression))) is None:
                raise NotASize(expression)
            return fraction.as_integer_ratio()
        if name == "ToFloat":
            return self._ratio(expression.args[0])
        if name == "Pow" and expression.args[1] == -1:
            return self._ratio(expression.args[0])[::-1]
        if name not in ("Add", "Mul", "IntTrueDiv", "FloatTrueDiv"):
            return self.size(expression), 1
        (top, bottom), *rest = map(self._ratio, expression.args)
        for a, b in rest:
            if name == "Add":
                top, bottom = top * b + a * bottom, bottom * b
            else:
                top, bottom = (top * a, bottom * b) if name == "Mul" else (top * b, bottom * a)
        if not self.sizes.proves(le(0, bottom)):
            raise NotASize(expression)
        return canonical(top), canonical(bottom)

    def condition(self, expression: Any) -> Condition:
        if isinstance(expression, BooleanAtom):
            return all_of() if expression else any_of()
        if isinstance(expression, sympy.Not):
            return negate(self.condition(expression.args[0]))
        if isinstance(expression, sympy.And | sympy.Or):
            join = all_of if isinstance(expression, sympy.And) else any_of
            return join(*map(self.condition, expression.args))
        if not expression.is_Relational or any(_is_bool(side) for side in expression.args):
            raise NotASize(expression)
        may_be_huge = self.may_be_huge(expression)
        if max(map(roundings, expression.args)) < 2 and not may_be_huge:
            return self._compared(expression)
        test = Formula(expression, self._sizes_in(expression))
        if (size := thresholds.variable_of(test, self.sizes)) is not None:
            return thresholds.on_size(test, size, self.sizes)
        if may_be_huge:
            raise NotASize(expression)
        table, inside = self.table(expression)
        is_rational = all(map(inside.is_fraction, expression.args))
        if table.beyond and not is_rational:
            raise NotASize(expression)
        last = all_of() if table.values.flat[-1] else any_of()
        condition = table.condition(inside._compared(expression) if is_rational else last)
        if condition is None:
            raise NotASize(expression)
        return condition

    def _compared(self, expression: Any) -> Condition:
        (a, b), (c, d) = map(self._ratio, expression.args)
        return COMPARISONS[expression.rel_op](a * d, c * b)

    def _leaves(self, expression: sympy.Basic) -> dict[sympy.Basic, Any]:
        return {name: self.known[name] for name in expression.free_symbols}

    def _sizes_in(self, expression: sympy.Basic) -> dict[sympy.Basic, Size]:
        """Its leaves, which must all be sizes."""
        if not all(isinstance(self.known.get(name), int | sympy.Expr) for name in expression.free_symbols):
            raise NotASize(expression)
        return self._leaves(expression)


def _is_bool(expression: sympy.Basic) -> bool:
    return isinstance(expression, Boolean) and not isinstance(expression, sympy.Expr)
