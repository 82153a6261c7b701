"""Where an operation on floats makes Python raise an error."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import sympy

from lowering.aten.numbers.operations import DIVISIONS, ROUNDINGS, operation_of
from lowering.ir import Unsupported

Failure = tuple[Sequence[sympy.Basic], Exception]  # it is raised if all of the tests hold


def _test(left: Any, relation: str, right: Any) -> sympy.Basic:
    return sympy.Rel(
        left, sympy.Float(right) if isinstance(right, float) else right, relation, evaluate=False
    )


def _absolute(x: Any) -> Any:
    return abs(x) if x.is_number else sympy.Function("Abs")(x)


def failures_of(expression: sympy.Basic) -> list[Failure]:
    """Those of a formula's last operation. `Unsupported` stands for a result that is no float."""
    name, operands = operation_of(expression)
    domain_error = ValueError("math domain error")
    if name in ("FloatTrueDiv", *DIVISIONS):
        return [([_test(operands[1], "==", 0.0)], ZeroDivisionError("float division by zero"))]
    if name in ("sqrt", "log", "log2", "log10"):
        return [([_test(operands[0], "<" if name == "sqrt" else "<=", 0.0)], domain_error)]
    if name in ("sin", "cos"):
        return [([_test(_absolute(operands[0]), "==", math.inf)], domain_error)]
    if name in ROUNDINGS:
        (x,) = operands
        return [
            ([_test(x, "!=", x)], ValueError("cannot convert float NaN to integer")),
            (
                [_test(_absolute(x), "==", math.inf)],
                OverflowError("cannot convert float infinity to integer"),
            ),
        ]
    if name not in ("exp", "FloatPow"):
        return []
    are_finite = [_test(_absolute(x), "<", math.inf) for x in operands]
    overflows = _test(_absolute(expression), ">", sys.float_info.max)
    overflow = [overflows, *are_finite], OverflowError("math range error")
    if name == "exp":
        return [overflow]
    x, y = operands
    of_zero = [_test(x, "==", 0.0), _test(y, "<", 0.0), are_finite[1]]
    fraction = sympy.Float(float(y) % 1) if y.is_number else sympy.Function("PythonMod")(y, sympy.Float(1))
    is_complex = [_test(x, "<", 0.0), _test(fraction, ">", 0.0), are_finite[0]]
    return [
        (of_zero, ZeroDivisionError("0.0 cannot be raised to a negative power")),
        (is_complex, Unsupported("Python makes a complex number here; compute it on a tensor")),
        overflow,
    ]
