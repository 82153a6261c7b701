"""Floats of sizes or of a tensor's values, and the ints and bools that Python makes of them.

A formula keeps each of Python's operations as a node, since reordering them would change how they round.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import sympy
import torch

from hlo_export.capture.tracing.path import Path
from lowering.aten.numbers import rounding
from lowering.aten.numbers.evaluation import Computation, check_limit
from lowering.aten.numbers.failures import failures_of
from lowering.aten.numbers.operations import compute_on_arrays
from lowering.aten.numbers.precision import estimate
from lowering.aten.numbers.symbols import NotASize, Symbols
from lowering.aten.rules.indexing.items import assume, item
from lowering.ir import FLOAT32, RuntimeScalar, Tensor, Unsupported, dtypes
from lowering.library.scaling import DIVIDED, MULTIPLIED, scaled_size
from lowering.library.softfloat import storage
from shape_inference import Size, all_of, eq, floordiv, le, maximum, minimum, names_in, negate

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer

_KINDS = {"CeilToInt": "ceil", "RoundToInt": "round"}
_function = functools.cache(sympy.Function)


def formula(name: str, *operands: sympy.Basic) -> sympy.Basic:
    """`name` is PyTorch's for that operation."""
    return _function(name)(*operands)


def in_precision(expression: Any, numpy_type: type | None) -> Any:
    """A formula or a number as a NumPy scalar of that type holds it. None stands for Python's own float."""
    if numpy_type is not np.float32:
        return expression
    if expression.is_number:
        return sympy.Float(float(dtypes.to_array(float(expression), FLOAT32)))
    return formula("ToFloat32", expression)


def reads_values(symbols: Symbols, expression: sympy.Basic) -> bool:
    return any(isinstance(symbols.known[name], RuntimeScalar) for name in expression.free_symbols)


def rounded(b: Path, symbols: Symbols, expression: Any, most: int | None = None) -> Any:
    """The size that a rounding of a formula gives. Inside a loop, one from values is a `RuntimeScalar`.

    The result may be cut off at `most`.
    """
    if reads_values(symbols, expression) or _reads_unbounded_items(b, symbols, expression):
        return _computed(b, symbols, expression)
    try:
        return symbols.size(expression)
    except NotASize:
        pass
    if (simpler := _with_exact_quotients(b, symbols, expression)) != expression:
        return rounded(b, symbols, simpler, most)
    table, inside = symbols.table(expression)
    finite = table.values[np.abs(table.values) < 2**31]
    low, high = int(finite.min(initial=2**31)), int(finite.max(initial=0))
    parts = _scaled_parts(b, symbols, expression.args[0])
    if not (parts and table.beyond) and not table.is_near(0):
        return _computed(b, symbols, expression)
    if parts is not None:
        if table.beyond:
            exact = symbols.guess(expression)
            bound = b.sizes.upper_bound(exact)
            low, high = max((b.sizes.lower_bound(exact) or 0) - 1, 0), None if bound is None else bound + 1  # type: ignore[assignment]
        if most is not None:
            low, high = min(low, most), most if high is None else min(high, most)  # type: ignore[redundant-expr]
        kind, (whole, top, bottom) = _KINDS.get(type(expression).__name__, "floor"), parts
        name = DIVIDED if _is_quotient(expression.args[0]) else MULTIPLIED
        return rounding.named(b, scaled_size(b, name, kind, whole, top, bottom, high), low, high)
    # A table for several Dims ends at sizes that are in everyday use.
    if table.beyond and len(names_in(*table.variables.values())) > 1:
        return _computed_size(b, symbols, expression)
    _stay_within(b, table)
    ideal = rounding.without_float32(expression)
    guess = inside.guess(ideal) if inside.is_fraction(ideal.args[0]) else table.line()
    size = table.size(guess)
    return rounding.named(b, table.looked_up(b, guess), low, high) if size is None else size


def _computed(b: Path, symbols: Symbols, expression: Any) -> Any:
    if b.may_be_caught():  # otherwise the computation's own check is enough
        raise_errors(b, symbols, expression)
    return item(b, symbols.computation(expression, int)(b, torch.int64))


def _computed_size(b: Path, symbols: Symbols, expression: Any) -> Any:
    """As `_computed`, with the bounds that intervals give to the result."""
    result = _computed(b, symbols, expression)
    span = estimate(symbols.computation(expression.args[0], float).formula(b), b.sizes)
    if isinstance(result, sympy.Expr) and span.largest < 2**53:
        assume(b, all_of(le(math.floor(span.low) - 1, result), le(result, math.ceil(span.high) + 1)))
    return result


def _with_exact_quotients(b: Path, symbols: Symbols, expression: Any) -> Any:
    """Replace each division without a remainder on this path, such as `x.numel() / len(x)`, by its size."""
    arguments = [_with_exact_quotients(b, symbols, each) for each in expression.args]
    if arguments != list(expression.args):
        expression = expression.func(*arguments)
    if not _is_quotient(expression):
        return expression
    parts = list(map(rounding.without_cast, arguments))
    if not all(part in symbols.known or (part.is_number and float(part).is_integer()) for part in parts):
        return expression
    top, bottom = (int(part) if part.is_number else symbols.size(part) for part in parts)
    quotient = floordiv(top, bottom)
    is_held = all(b.sizes.stays_below(size, 2**53) for size in (top, -top, bottom, -bottom))
    if not is_held or not b.domain.proves(eq(quotient * bottom, top)):
        return expression
    name = sympy.Symbol(f"quotient {quotient}", integer=True)
    symbols.known[name] = quotient
    return formula("ToFloat", name)


def _reads_unbounded_items(b: Path, symbols: Symbols, expression: Any) -> bool:
    """A fraction of ints that this path's tests keep small is still a size."""
    if not symbols.is_fraction(expression.args[0]):
        return symbols.may_be_huge(expression)
    sizes = [sign * symbols.known[name] for name in expression.free_symbols for sign in (1, -1)]
    return symbols.may_be_huge(expression) and not all(b.domain.proves(le(size, 2**31)) for size in sizes)


def rounded_extreme(b: Path, symbols: Symbols, name: str, expressions: Sequence[Any]) -> Size:
    """The "min" or "max" of the roundings of some fractions, as one short size."""
    pick = minimum if name == "min" else maximum
    guesses = list(map(symbols.guess, expressions))
    guess = b.sizes.simplify(functools.reduce(pick, guesses))
    low, high = b.sizes.lower_bound(guess), b.sizes.upper_bound(guess)
    if name == "min":
        high = min((n for n in (high, *map(b.sizes.upper_bound, guesses)) if n is not None), default=None)
    low, high = None if low is None else low - 1, None if high is None else high + 1
    size = b.sizes.simplify(functools.reduce(pick, (rounded(b, symbols, each, high) for each in expressions)))
    if not b.sizes.depends_on_values(names_in(size)):
        return size
    if b.sizes.proves(le(0, size)):
        low = max(low or 0, 0)
    return rounding.named(b, b.size(size), low, high)


def _scaled_parts(b: Path, symbols: Symbols, product: Any) -> list[Size] | None:
    if (parts := rounding.scaled_parts(product)) is None:
        return None
    sizes = [int(part) if part.is_number else symbols.size(rounding.without_cast(part)) for part in parts]
    is_small = all(
        b.sizes.stays_below(size, 2**24) for size in (sizes if _is_quotient(product) else sizes[1:2])
    )
    return sizes if is_small and all(b.domain.proves(le(0, size)) for size in sizes) else None


def _is_quotient(expression: Any) -> bool:
    return type(expression).__name__ in rounding.QUOTIENTS


def _stay_within(b: Path, table: rounding.Table) -> None:
    for condition in table.beyond:
        reason = "how Python's floats round here is worked out only so far; compute it with integers"
        b.limit(condition, reason)


def compared(b: Path, symbols: Symbols, test: Any) -> RuntimeScalar:
    """A comparison of formulas that no short condition on the sizes stands for."""
    if reads_values(symbols, test) or symbols.may_be_huge(test):
        return RuntimeScalar(bool, symbols.computation(test, bool))
    table, _ = symbols.table(test)
    if table.beyond:
        return RuntimeScalar(bool, symbols.computation(test, bool))
    outcome = b.convert(table.looked_up(b, 0), torch.bool)
    return RuntimeScalar(bool, lambda b, real: outcome)


def raise_errors(b: Path, symbols: Symbols, expression: Any) -> None:
    """Fail where Python does at a formula's last operation, which is a branch if the model catches it."""
    for tests, error in failures_of(expression):
        known = {test: _known_outcome(b, symbols, test) for test in tests}
        if False in known.values():
            continue
        outcomes = [_outcome(b, symbols, test) for test in tests if known[test] is None]
        if any(isinstance(outcome, Tensor) for outcome in outcomes):
            flags = (outcome if isinstance(outcome, Tensor) else b.truth(outcome) for outcome in outcomes)
            passes: Any = ~functools.reduce(operator.and_, flags)
        else:
            passes = negate(all_of(*outcomes))
        if not isinstance(error, Unsupported):
            b.require_in_python(passes, error)
        elif isinstance(passes, Tensor):
            check_limit(b, passes, error.reason)
        else:
            b.limit(passes, error.reason)


def _known_outcome(b: Path, symbols: Symbols, test: Any) -> bool | None:
    if not test.free_symbols:
        return bool(compute_on_arrays(test, {}))
    if test.rhs is sympy.oo and not reads_values(symbols, test):  # a formula of sizes is finite
        return test.rel_op == "<"
    return None if estimate(symbols.computation(test, bool).formula(b), b.sizes).high > 0 else False


def _outcome(b: Path, symbols: Symbols, test: Any) -> Any:
    try:
        return symbols.condition(test)
    except NotASize:
        return b.tensor(compared(b, symbols, test), torch.bool)


# Floats that a model keeps between calls


def float_to_array(value: float) -> np.ndarray:
    """A float32 array of 4 elements that holds `value` exactly."""
    return storage.to_array(value)


def loaded_float(tracer: Tracer, stored: Tensor) -> Any:
    """The float in a tensor that `float_to_array` or `stored_float` filled."""
    name = sympy.Symbol("stored")
    return tracer.number(RuntimeScalar(float, Computation(name, {name: stored}, float)))


def stored_float(tracer: Tracer, number: Any) -> Tensor:
    """What `float_to_array` would give for a float or its stand-in."""
    expression = number.formula if isinstance(number, torch.SymFloat) else sympy.Float(float(number))  # type: ignore[attr-defined]
    if expression.is_number:
        return tracer.b.constant(float_to_array(float(expression)))
    return tracer.symbols.computation(expression, float).stored(tracer.b)
