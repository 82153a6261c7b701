"""Sizes: Python ints when fixed, and otherwise sympy polynomials over symbols, FloorDiv, Max and Min.

`canonical` gives equal sizes one spelling as far as cheap algebra can. What it leaves apart
may still be equal, so ask a `SizeEnv` instead of comparing with `==`.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import sympy

Size: TypeAlias = int | sympy.Expr
Shape: TypeAlias = tuple[Size, ...]

_CACHE = 1 << 15


class FloorDiv(sympy.Function):
    """Division rounded down. Build it with `floordiv`."""

    is_integer = True


class Max(sympy.Function):
    """The larger of two sizes. sympy's own Max spends milliseconds on each construction."""

    is_integer = True


class Min(sympy.Function):
    """The smaller of two sizes."""

    is_integer = True


def symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True)


def is_static(*sizes: Size) -> bool:
    return all(isinstance(size, int) for size in sizes)


@functools.lru_cache(_CACHE)
def _names(size: sympy.Expr) -> frozenset[str]:
    # sympy's `free_symbols` and `has` visit a repeated part each time, and nested choices repeat a lot.
    return frozenset([size.name]) if size.is_Symbol else frozenset().union(*map(_names, size.args))


@functools.lru_cache(_CACHE)
def _has_sympys_division(size: sympy.Expr) -> bool:
    return isinstance(size, sympy.floor | sympy.Mod) or any(map(_has_sympys_division, size.args))


def names_in(*sizes: Size) -> frozenset[str]:
    """The names of the symbols in `sizes`."""
    return frozenset().union(*(_names(size) for size in sizes if not isinstance(size, int)))


def canonical(size: Size) -> Size:
    """Expand products, and turn what `//` and `%` make of sympy objects into `FloorDiv`."""
    if isinstance(size, int | np.integer):
        return int(size)
    return _canonical(size)


@functools.lru_cache(_CACHE)
def _canonical(size: sympy.Expr) -> Size:
    if _has_sympys_division(size):
        size = size.replace(sympy.floor, lambda ratio: sympy.S(floordiv(*ratio.as_numer_denom())))
        size = size.replace(sympy.Mod, lambda a, b: sympy.S(mod(a, b)))
    if any(node.is_Add for term in sympy.Add.make_args(size) for node in _bases(term)):
        size = sympy.expand(size, power_base=False, power_exp=False, log=False, basic=False)
    return int(size) if size.is_Integer else size


def _bases(term: sympy.Expr) -> list[sympy.Expr]:
    return [factor.base if factor.is_Pow else factor for factor in sympy.Mul.make_args(term)]


def product(sizes: Iterable[Size]) -> Size:
    return _product(*sizes)


@functools.lru_cache(_CACHE, typed=True)
def _product(*sizes: Size) -> Size:
    return canonical(math.prod(sizes))


def floordiv(a: Size, b: Size) -> Size:
    a, b = canonical(a), canonical(b)
    if isinstance(b, int):
        if isinstance(a, int):
            return a // b
        return _divide_by_number(a, b) if b > 0 else _divide_by_number(canonical(-a), -b)
    return _divide_by_symbolic(a, b)


@functools.lru_cache(_CACHE)
def _divide_by_number(a: sympy.Expr, b: int) -> Size:
    offset, varying = a.as_coeff_Add()
    whole, offset = divmod(int(offset), b)
    rest = {}
    for term, count in varying.as_coefficients_dict().items():
        if int(count) % b:
            rest[term] = int(count)
        else:
            whole += int(count) // b * term
    if not rest:
        return canonical(whole)
    common = math.gcd(b, *rest.values())
    b //= common
    top = sum((count // common * term for term, count in rest.items()), sympy.S(offset // common))
    for term, count in rest.items():
        if count == common and isinstance(term, FloorDiv) and term.args[1].is_Integer:
            inner, divisor = term.args
            return canonical(whole + floordiv(inner + divisor * (top - term), divisor * b))
    return canonical(whole + FloorDiv(top, b))


@functools.lru_cache(_CACHE)
def _divide_by_symbolic(a: Size, b: sympy.Expr) -> Size:
    ratio = a / b
    if any(isinstance(side, sympy.Add) for side in (a, b)):
        atoms = {atom: sympy.Dummy() for atom in ratio.atoms(FloorDiv, Max, Min)}
        ratio = sympy.cancel(ratio.xreplace(atoms)).xreplace({v: k for k, v in atoms.items()})
    top, bottom = map(canonical, ratio.as_numer_denom())
    return floordiv(top, bottom) if isinstance(bottom, int) else FloorDiv(top, bottom)


def ceildiv(a: Size, b: Size) -> Size:
    """Division rounded up, for a positive `b`."""
    return floordiv(a + b - 1, b)


def mod(a: Size, b: Size) -> Size:
    return canonical(a - b * floordiv(a, b))


def _extreme(kind: type[sympy.Function], a: Size, b: Size) -> Size:
    a, b = canonical(a), canonical(b)
    gap = canonical(a - b)
    if isinstance(gap, int):
        return a if (gap >= 0) == (kind is Max) else b
    return kind(*sorted(map(sympy.S, (a, b)), key=sympy.default_sort_key))


def maximum(a: Size, b: Size) -> Size:
    return _extreme(Max, a, b)


def minimum(a: Size, b: Size) -> Size:
    return _extreme(Min, a, b)


Algebra: TypeAlias = Mapping[type, Callable[[Any, Any], Any]]

SYMBOLIC: Algebra = {
    sympy.Add: sympy.Add,
    sympy.Mul: operator.mul,
    FloorDiv: lambda a, b: 0 if b == 0 else floordiv(a, b),  # as in `evaluate`
    Max: maximum,
    Min: minimum,
}
_INTEGERS: Algebra = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    FloorDiv: lambda a, b: a // b if b else 0,
    Max: max,
    Min: min,
}
_ARRAYS: Algebra = {
    **_INTEGERS,
    FloorDiv: lambda a, b: np.where(b == 0, 0, a // np.where(b == 0, 1, b)),
    Max: np.maximum,
    Min: np.minimum,
}


@functools.lru_cache(_CACHE)
def _steps(size: sympy.Expr) -> list[tuple[type | None, Any]]:
    """Each distinct part once, as a leaf or as an operation on earlier parts. Sizes repeat a lot."""
    steps: list[tuple[type | None, Any]] = []

    @functools.cache
    def place_of(part: sympy.Expr) -> int:
        if part.is_Symbol or part.is_Integer:
            steps.append((None, int(part) if part.is_Integer else part))
        elif part.is_Pow:
            steps.append((sympy.Mul, [place_of(part.base)] * int(part.exp)))
        else:
            steps.append((part.func, list(map(place_of, part.args))))
        return len(steps) - 1

    place_of(size)
    return steps


def fold(size: Size, leaf: Callable[[Size], Any], algebra: Algebra) -> Any:
    """Compute `size` in another domain. `leaf` takes ints and symbols; `algebra` has binary operations."""
    if isinstance(size, int):
        return leaf(size)
    values: list[Any] = []
    for kind, operands in _steps(size):
        if kind is None:
            values.append(leaf(operands))
        elif algebra[kind] is sympy.Add:  # term by term, a long sum would take quadratic time
            values.append(canonical(sympy.Add(*(values[place] for place in operands))))
        else:
            values.append(functools.reduce(algebra[kind], [values[place] for place in operands]))
    return values[-1]


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    """The value of `size`. Division by zero, which only empty tensors cause, gives zero."""
    return fold(size, lambda s: s if isinstance(s, int) else values[s.name], _INTEGERS)


def evaluate_arrays(size: Size, values: Mapping[str, np.ndarray]) -> np.ndarray:
    """`evaluate` at many points at once; the arrays broadcast."""

    def leaf(part: Size) -> Any:
        if not isinstance(part, int):
            return values[part.name]
        return part if abs(part) < 2**48 else np.array(part, object)  # int64 would overflow

    return np.asarray(fold(size, leaf, _ARRAYS))


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """Replace the symbols that `values` names."""
    if isinstance(size, int) or _names(size).isdisjoint(values):
        return size
    if all(isinstance(values.get(name), int) for name in _names(size)):
        return evaluate(size, values)
    return canonical(fold(size, lambda s: s if isinstance(s, int) else values.get(s.name, s), SYMBOLIC))
