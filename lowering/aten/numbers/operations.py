"""Python's arithmetic on numbers, as PyTorch spells it in sympy, done on arrays or at run time."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy
import torch
from sympy.logic.boolalg import BooleanAtom

from lowering.aten.numbers import hypot
from lowering.ir import Builder, Tensor, Unsupported
from lowering.ir.comparisons import COMPARE_NUMBERS, DIRECTIONS
from lowering.library.division import floor_divide, floor_mod
from lowering.library.softfloat import storage

# Each function by its numpy name and its StableHLO name.
_UNARY = {
    "FloorToInt": ("floor", "floor"),
    "CeilToInt": ("ceil", "ceil"),
    "RoundToInt": ("rint", "round_nearest_even"),
    "Abs": ("abs", "abs"),
    "Negate": ("negative", "negate"),
    "Not": ("logical_not", "not"),
    "sqrt": ("sqrt", "sqrt"),
    "exp": ("exp", "exponential"),
    "log": ("log", "log"),
    "sin": ("sin", "sine"),
    "cos": ("cos", "cosine"),
    "tanh": ("tanh", "tanh"),
}
_BINARY = {
    "Add": ("add", "add"),
    "Mul": ("multiply", "multiply"),
    "Max": ("maximum", "maximum"),
    "Min": ("minimum", "minimum"),
    "And": ("logical_and", "and"),
    "Or": ("logical_or", "or"),
    "BitwiseFn_bitwise_and": ("bitwise_and", "and"),
    "BitwiseFn_bitwise_or": ("bitwise_or", "or"),
    "FloatTrueDiv": ("true_divide", "divide"),
    "FloatPow": ("float_power", "power"),
    "PowByNatural": ("power", "power"),
}
_SYNONYMS = {
    "floor": "FloorToInt",
    "ceiling": "CeilToInt",
    "IntTrueDiv": "FloatTrueDiv",
    "Pow": "FloatPow",
    "CleanDiv": "FloorDiv",
    "Mod": "PythonMod",
}
DIVISIONS = ("FloorDiv", "PythonMod")  # the parts of divmod
ROUNDINGS = ("FloorToInt", "CeilToInt", "RoundToInt", "TruncToInt")
FUNCTIONS = ("sqrt", "exp", "log", "log2", "log10", "sin", "cos", "tanh")
TAKE_FLOATS = ("FloatTrueDiv", "FloatPow", "ToFloat", "ToFloat32", "hypot", *FUNCTIONS)


@dataclass(frozen=True, eq=False)
class Formula:
    """An expression, and what each of its symbols stands for. That may be another formula."""

    expression: sympy.Basic
    leaves: Mapping[Any, Any]

    def fold(self, leaf: Callable[[Any], Any], apply: Callable[..., Any]) -> Any:
        """Evaluate it by `leaf(value)` for each number and symbol, and by `apply(name, *operands)`."""

        @functools.cache
        def value_of(part: Any) -> Any:
            if isinstance(part, BooleanAtom):
                return leaf(bool(part))
            if part.is_number:
                return leaf(int(part) if part.is_Integer else float(part))
            if part.is_Symbol:
                value = self.leaves[part]
                return value.fold(leaf, apply) if isinstance(value, Formula) else leaf(value)
            if isinstance(part, sympy.Piecewise):
                *cases, (result, _) = (list(map(value_of, case.args)) for case in part.args)
                for value, test in reversed(cases):
                    result = apply("Where", test, value, result)
                return result
            name, arguments = operation_of(part)
            if name in _BINARY:
                return functools.reduce(functools.partial(apply, name), map(value_of, arguments))
            if name == "Identity":
                return value_of(arguments[0])
            return apply(name, *map(value_of, arguments))

        return value_of(self.expression)


def operation_of(expression: Any) -> tuple[str, tuple[Any, ...]]:
    """Its operands, and one name for all of PyTorch's spellings of the operation."""
    name, arguments = type(expression).__name__, expression.args
    if expression.is_Relational:
        return expression.rel_op, arguments
    if name == "Pow" and arguments[1].is_Integer and arguments[1] > 0:
        return "Mul", arguments[:1] * int(arguments[1])
    negates = name == "Mul" and len(arguments) == 2 and arguments[0] in (-1, sympy.Float(-1))
    if negates and (arguments[0].is_Integer or not arguments[1].is_integer):
        return "Negate", arguments[1:]
    return _SYNONYMS.get(name, name.removeprefix("OpaqueUnaryFn_")), arguments


def unknown_operation(name: str) -> Unsupported:
    return Unsupported(f"{name} of a size or an item() is not supported", "compute it on a tensor")


def _as_python(function: Callable[..., float], fallback: Callable[..., Any], *arrays: Any) -> np.ndarray:
    """NumPy's own functions can differ from Python's in the last place. They stand in where it raises."""

    def at_point(*values: float) -> float:
        try:
            return function(*values)
        except (ValueError, OverflowError):
            return fallback(*values)

    return np.vectorize(at_point, otypes=[float])(*arrays)


def apply_to_arrays(name: str, *values: Any) -> Any:
    if name in DIRECTIONS:
        return COMPARE_NUMBERS[DIRECTIONS[name]](*values)
    if name in DIVISIONS:
        return np.divmod(*values)[DIVISIONS.index(name)]
    if name in _BINARY:
        return getattr(np, _BINARY[name][0])(*values)
    if name == "ToFloat32":
        return np.float64(np.float32(*values))
    if name == "RoundDecimal":
        return _as_python(round, lambda x, digits: x * math.inf, *values)
    if name != "sqrt" and hasattr(math, name):
        return _as_python(getattr(math, name), getattr(np, name, lambda x: math.nan), *values)
    if name in _UNARY:
        return getattr(np, _UNARY[name][0])(*values)
    others: dict[str, Any] = {"TruncToInt": np.trunc, "Where": np.where, "ToFloat": np.float64}
    if name not in others:
        raise unknown_operation(name)
    return others[name](*values)


def compute_on_arrays(expression: sympy.Basic, leaves: Mapping[Any, np.ndarray]) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(Formula(expression, leaves).fold(lambda value: value, apply_to_arrays))


def leaf_tensor(b: Builder, real: torch.dtype, value: Any) -> Tensor:
    """A number, a size, an item or a stored float, with `real` as the type for floats."""
    if not isinstance(value, Tensor):
        return b.tensor(value, {float: real, bool: torch.bool}.get(type(value), torch.int64))
    if value.rank:
        return storage.load_as(value, real)
    return b.convert(value, real) if value.is_float else value


def apply_to_tensors(b: Builder, real: torch.dtype, name: str, *values: Tensor) -> Tensor:
    test, values = (values[0], values[1:]) if name == "Where" else (None, values)
    dtype = functools.reduce(torch.promote_types, (value.dtype for value in values))
    dtype = real if name in TAKE_FLOATS else dtype
    x, *rest = (b.convert(value, dtype) for value in values)
    if test is not None:
        return b.select(test, x, *rest)
    if name in DIRECTIONS:
        return b.compare(DIRECTIONS[name], x, *rest)
    if name in DIVISIONS:
        return (floor_divide, floor_mod)[DIVISIONS.index(name)](b, x, *rest)
    if name in _BINARY:
        return b.elementwise(_BINARY[name][1], x, *rest)
    if name == "hypot":
        return hypot.roughly(functools.partial(apply_to_tensors, b, real), x, *rest)
    if name in ("log2", "log10"):
        return b.elementwise("log", x) / math.log(int(name.removeprefix("log")))
    if name == "ToFloat32":
        return b.convert(b.convert(x, torch.float32), real)
    if name == "RoundDecimal":
        scale = b.elementwise("power", 10, *rest)
        return b.elementwise("round_nearest_even", x * scale) / scale
    if name in _UNARY and (dtype == real or name not in ROUNDINGS):
        x = b.elementwise(_UNARY[name][1], x)
    elif name not in ("ToFloat", *ROUNDINGS):
        raise unknown_operation(name)
    return b.convert(x, torch.int64) if name in ROUNDINGS else x


def compute_on_tensors(formula: Formula, b: Builder, real: torch.dtype) -> Tensor:
    """With the consumer's own arithmetic, in the float type `real`."""
    return formula.fold(functools.partial(leaf_tensor, b, real), functools.partial(apply_to_tensors, b, real))
