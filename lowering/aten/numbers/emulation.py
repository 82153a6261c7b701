"""A formula in emulated float64, as one composite."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from lowering.aten.numbers import hypot, operations
from lowering.aten.numbers.operations import FUNCTIONS, TAKE_FLOATS, Formula
from lowering.ir import FLOAT32, Builder, Tensor, Unsupported
from lowering.ir.comparisons import DIRECTIONS
from lowering.library.softfloat import PYTHON_FLOAT, arithmetic, functions, loops, storage
from lowering.library.softfloat.arithmetic import Double

_OPERATIONS: dict[str, Callable[..., Double]] = {
    "ToFloat": lambda x: x,
    "ToFloat32": lambda x: arithmetic.from_float(arithmetic.to_float32(x)),
    "Negate": arithmetic.negate,
    "Abs": arithmetic.absolute,
    "Add": arithmetic.add,
    "Mul": arithmetic.multiply,
    "FloatTrueDiv": arithmetic.divide,
    "FloorDiv": arithmetic.python_floordiv,
    "PythonMod": arithmetic.python_mod,
    "Max": arithmetic.maximum,
    "Min": arithmetic.minimum,
    "FloatPow": functions.power,
    **{name: getattr(arithmetic if name == "sqrt" else functions, name) for name in FUNCTIONS},
}
_ROUNDINGS = {"FloorToInt": "floor", "CeilToInt": "ceil", "RoundToInt": "half_even", "TruncToInt": "trunc"}
_MOST_REPEATS = 1  # of operations that are spelt out, beyond the first of each kind


@dataclass(eq=False)
class _Pending:
    """An operation on floats. It waits until its result is needed, since many of them share a loop."""

    operation: Callable[..., Double]
    operands: Sequence[Any]


def _is_float(value: Any) -> bool:
    return value.is_float if isinstance(value, Tensor) else isinstance(value, _Pending | Double | float)


def _is_float32(value: Any) -> bool:
    return isinstance(value, Tensor) and value.element == FLOAT32 and value.rank == 0


class _Emulator:
    """Its values are Python's numbers, tensors, `Double`s and pending operations."""

    def __init__(self, b: Builder) -> None:
        self.b = b
        self.fits = b.constant(True)  # whether int64 holds each float that was rounded
        self._pending: list[_Pending] = []
        self._results: dict[_Pending, Double] = {}

    def apply(self, name: str, *values: Any) -> Any:
        b, has_floats = self.b, any(map(_is_float, values))
        if not has_floats and name not in TAKE_FLOATS:
            tensors = (operations.leaf_tensor(b, torch.float32, value) for value in values)
            return operations.apply_to_tensors(b, torch.float32, name, *tensors)
        if not has_floats and name == "FloatTrueDiv":
            return arithmetic.divide_integers(*(b.tensor(value, torch.int64) for value in values))
        if name in DIRECTIONS:
            return self._compare(name, *values)
        if name == "Where":
            return arithmetic.select(values[0], *map(self.double, values[1:]))
        if name == "hypot":
            return hypot.exactly(self.apply, *values)
        if name == "RoundDecimal":
            return _round_decimal(self.double(values[0]), values[1])
        if name in _ROUNDINGS:
            x = self.double(values[0])
            self.fits &= x.is_below(63) & ~x.is_nan
            return arithmetic.to_integer(x, _ROUNDINGS[name])
        if name == "FloatPow" and isinstance(values[1], int | float) and values[1] == 2:
            name, values = "Mul", (values[0], values[0])
        if name not in _OPERATIONS:
            raise operations.unknown_operation(name)
        self._pending.append(_Pending(_OPERATIONS[name], values))
        return self._pending[-1]

    def double(self, value: Any) -> Double:
        if isinstance(value, _Pending):
            if value not in self._results:
                self._run_pending()
            return self._results[value]
        if isinstance(value, Double):
            return value
        if not isinstance(value, Tensor):
            return arithmetic.constant(self.b, float(value))
        if value.rank:
            return storage.load(value)
        return arithmetic.from_float(value) if value.is_float else arithmetic.from_integer(value)

    def _run_pending(self) -> None:
        steps, self._pending = self._pending, []
        if len(steps) - len({step.operation for step in steps}) <= _MOST_REPEATS:
            for step in steps:
                self._results[step] = step.operation(*map(self.double, step.operands))
            return
        inputs = dict.fromkeys(value for step in steps for value in step.operands if value not in steps)
        items = list(filter(_is_float32, inputs))
        others = [value for value in inputs if not _is_float32(value)]
        numbers = list(map(self.double, others))
        if items:  # all at once
            numbers.append(arithmetic.from_float(self.b.stack(items, 0)))
        places = {value: place for place, value in enumerate([*others, *items, *steps])}
        table = [loops.Step(step.operation, [places[value] for value in step.operands]) for step in steps]
        results = loops.run(loops.concatenate(numbers), table)
        self._results.update((step, loops.element(results, places[step])) for step in steps)

    def _compare(self, relation: str, x: Any, y: Any) -> Tensor:
        if not _is_float(y):
            x, y, relation = y, x, relation.translate(str.maketrans("<>", "><"))
        if _is_float(x):
            return arithmetic.compare(DIRECTIONS[relation], self.double(x), self.double(y))
        return arithmetic.compare_integer(DIRECTIONS[relation], self.b.tensor(x, torch.int64), self.double(y))


def _round_decimal(x: Double, digits: Any) -> Double:
    if not isinstance(digits, int) or abs(digits) > arithmetic.MOST_DECIMALS:
        reason = f"round() of an item() takes a fixed number of decimals, up to {arithmetic.MOST_DECIMALS}"
        raise Unsupported(reason, "compute it on a tensor")
    return arithmetic.round_decimal(x, digits)


def _listing(formula: Formula) -> tuple[list[Any], str]:
    """The sizes and tensors that a formula reads, and its steps as text."""
    inputs: dict[Any, str] = {}
    steps: list[str] = []

    def leaf(value: Any) -> str:
        if isinstance(value, Tensor | sympy.Expr):
            return inputs.setdefault(value, f"x{len(inputs)}")
        return repr(value)

    def apply(name: str, *operands: str) -> str:
        steps.append(f"t{len(steps)} = {DIRECTIONS.get(name, name)}({', '.join(operands)})")
        return f"t{len(steps) - 1}"

    result = formula.fold(leaf, apply)
    return list(inputs), "; ".join([*steps, result])


def emulate(formula: Formula, b: Builder, plain: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Python's own results for `formula`, given those of `plain` arithmetic.

    They are a float32, a stored float, a bool, or an int64 and whether it could hold the number.
    """
    inputs, text = _listing(formula)

    def decompose(*parameters: Tensor) -> list[Tensor]:
        given, emulator = dict(zip(inputs, parameters[len(plain) :], strict=True)), _Emulator(b)
        result = formula.fold(lambda value: given.get(value, value), emulator.apply)
        if not plain[0].is_float:
            return [result, emulator.fits][: len(plain)]
        finish = storage.store if plain[0].rank else arithmetic.to_float32
        return [finish(emulator.double(result))]

    tensors = [x if isinstance(x, Tensor) else b.size(x) for x in inputs]
    return b.composite(PYTHON_FLOAT, [*plain, *tensors], {"formula": text}, decompose)
