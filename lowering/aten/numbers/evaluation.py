"""Computing Python's numbers at run time, by the cheapest means that gives Python's result."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from lowering.aten.numbers import thresholds
from lowering.aten.numbers.emulation import emulate
from lowering.aten.numbers.operations import ROUNDINGS, Formula, compute_on_tensors, operation_of
from lowering.aten.numbers.precision import estimate
from lowering.aten.numbers.rounding import Table, roundings
from lowering.ir import Builder, RuntimeScalar, Tensor
from lowering.library.softfloat import storage
from shape_inference import Size

_LONGEST_TABLE = 4096


@dataclass(frozen=True, eq=False)
class Computation:
    """The `compute` of a `RuntimeScalar` that is a formula of sizes, other such scalars and stored floats."""

    expression: sympy.Basic
    leaves: Mapping[Any, Any]
    kind: type
    ratio: tuple[Size, Size] | None = None  # a float's value in exact arithmetic
    on_integers: Callable[[Builder], Tensor] | None = None  # an int or a bool, while floats hold the sizes

    def __call__(self, b: Builder, dtype: torch.dtype) -> Tensor:
        if self.kind is not float:
            return self._test(b) if self.kind is bool else self._integer(b)
        if dtype == torch.float64:
            is_accurate = estimate(self.formula(b), b.sizes).is_accurate
            return self._plain(b, dtype) if is_accurate else storage.load_as(self.stored(b), dtype)
        if dtype == torch.float32:
            return self._float32(b)
        if dtype == torch.bool:
            return Computation(sympy.Ne(self.expression, 0, evaluate=False), self.leaves, bool)._test(b)
        return Computation(sympy.Function("TruncToInt")(self.expression), self.leaves, int)._integer(b)

    def formula(self, b: Builder) -> Formula:
        return Formula(self.expression, {name: _resolved(b, value) for name, value in self.leaves.items()})

    def stored(self, b: Builder) -> Tensor:
        """A float in the form that `softfloat.storage` describes."""
        formula = self.formula(b)
        if isinstance(unchanged := formula.fold(lambda x: x, lambda *_: None), Tensor) and unchanged.rank:
            return unchanged
        return emulate(formula, b, [storage.store_float32(self._plain(b, torch.float32))])[0]

    def _plain(self, b: Builder, real: torch.dtype) -> Tensor:
        if self.on_integers:
            return self.on_integers(b)
        if self.ratio and roundings(self.expression) > 0:  # one division rounds once, as Python nearly does
            return b.tensor(self.ratio[0], real) / b.tensor(self.ratio[1], real)
        value = compute_on_tensors(self.formula(b), b, real)
        return b.convert(value, real) if self.kind is float else value

    def _float32(self, b: Builder) -> Tensor:
        formula = self.formula(b)
        if estimate(formula, b.sizes).is_accurate:
            return self._plain(b, torch.float32)
        if self.ratio and _cancels_exactly(self.expression):
            top, bottom = (b.tensor(size, torch.float32) for size in self.ratio)
            return top / bottom
        if all(isinstance(value, int | sympy.Expr) for value in self.leaves.values()):
            table = Table(b.sizes, self.expression, self.leaves, _LONGEST_TABLE)
            if not table.beyond:
                return table.float32(b)
        return emulate(formula, b, [self._plain(b, torch.float32)])[0]

    def _test(self, b: Builder) -> Tensor:
        formula = self.formula(b)
        if estimate(formula, b.sizes).is_exact:
            return self._plain(b, torch.float32)
        variable = thresholds.variable_of(formula, b.sizes)
        if isinstance(variable, Tensor) and variable.is_float:
            return thresholds.on_item(formula, variable, b)
        return emulate(formula, b, [self._plain(b, torch.float32)])[0]

    def _integer(self, b: Builder) -> Tensor:
        formula, plain = self.formula(b), self._plain(b, torch.float32)
        name, arguments = operation_of(self.expression)
        if not estimate(formula, b.sizes).is_exact:
            plain, fits = emulate(formula, b, [plain, b.constant(True)])
        elif name in ROUNDINGS and not self.on_integers:
            number = compute_on_tensors(Formula(arguments[0], formula.leaves), b, torch.float32)
            fits = b.elementwise("abs", b.convert(number, torch.float32)) < 2.0**63
        else:
            return plain
        check_limit(b, fits, "Python makes an int of a float that is NaN, infinite or beyond 64 bits")
        return plain


def check_limit(b: Builder, ok: Tensor, message: str) -> None:
    """A check that is not handed to the model's `except` clauses, as Python itself may go on there."""
    Builder.check(b, ok, message)


def _resolved(b: Builder, value: Any) -> Any:
    """A run-time scalar as a tensor. A float stays a formula, or keeps the type that it was read from."""
    if not isinstance(value, RuntimeScalar):
        return value
    if value.kind is not float:
        return b.tensor(value, torch.bool if value.kind is bool else torch.int64)
    if isinstance(value.compute, Computation):
        return value.compute.formula(b)
    wide = b.tensor(value, torch.float64)
    widening = wide.made_by("convert")
    return widening.operands[0] if widening and widening.operands[0].is_float else wide


def _cancels_exactly(expression: sympy.Basic) -> bool:
    """Equal fractions stay equal if each is rounded once, so a sum of two is close to the true one."""
    sums = (part for part in sympy.preorder_traversal(expression) if type(part).__name__ == "Add")
    return all(roundings(term) < 2 for each in sums for term in each.args)
