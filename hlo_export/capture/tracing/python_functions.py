"""Versions of Python's own functions that keep stand-ins, and treat plain values as the originals do.

Python makes `len(x)`, `int(n)`, `float(n)` and `math.sqrt(n)` return plain numbers, which would be a path for
each value. `type` and `isinstance` would show the stand-in's own class.
"""

import functools
import math
import types
from collections.abc import Callable
from typing import Any

import torch

from hlo_export.capture.tracing.handlers import Probe
from hlo_export.capture.tracing.numbers import (
    FUNCTIONS,
    Bool,
    Extreme,
    Float,
    Int,
    Number,
    as_float,
    combine,
    hypot,
    kind_of,
    plain,
)
from hlo_export.capture.tracing.provisional import Provisional
from hlo_export.capture.tracing.sequences import Range
from hlo_export.capture.tracing.tensors import Traced
from hlo_export.capture.tracing.unknown import Unknown
from lowering.aten.internals import SYMBOLIC_NUMBERS

# Conversions


def _scalar(value: Any) -> Any:
    return value.item() if isinstance(value, Traced) else value


def _len(value: Any, /) -> Any:
    method = getattr(type(value), "__len__", None)
    return method(value) if isinstance(method, types.FunctionType) else len(value)


def _int(value: Any = 0, /, *base: Any, **options: Any) -> Any:
    value = _scalar(value)
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return torch.sym_int(value)
    return int(bool(value) if isinstance(value, torch.SymBool) else value, *base, **options)


def _float(value: Any = 0.0, /) -> Any:
    value = _scalar(value)
    if isinstance(value, Number):
        return as_float(value)
    return float(bool(value) if isinstance(value, torch.SymBool) else value)


def _extreme(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a `min` or `max` that needs no branch for ints."""

    def pick(a: Any, b: Any) -> Any:
        return combine(function.__name__, a, b) if Int in (type(a), type(b)) else function(a, b)

    def extreme(*arguments: Any, **options: Any) -> Any:
        values = list(arguments[0]) if len(arguments) == 1 else arguments
        kinds = set(map(type, values))
        are_floats = not options and Float in kinds and kinds <= {float, Float}
        if are_floats and not any(x.reads_values for x in values if type(x) is Float):
            return Extreme(function.__name__, values)
        if options or not values or not kinds <= {int, Int}:
            return function(values, **options)
        return functools.reduce(pick, values)

    return extreme


def _on_number(function: Callable[..., Any], symbolic: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        values = list(map(_scalar, arguments))
        is_symbolic = any(isinstance(x, Number) and not isinstance(x, Bool) for x in values)
        return (symbolic if is_symbolic else function)(*values)

    return call


def _log(x: Any, base: Any = None) -> Any:
    return as_float(x).apply("log") if base is None else _MATH["log"](x) / _MATH["log"](base)


_SYMBOLIC_MATH: dict[str, Callable[..., Any]] = {
    **{name: lambda x, name=name: as_float(x).apply(name) for name in FUNCTIONS},
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc")},
    "log": _log,
    "pow": lambda x, y: as_float(x) ** as_float(y),
    "fabs": lambda x: abs(as_float(x)),
    "isqrt": lambda x: math.floor(as_float(x).apply("sqrt")),
    "hypot": hypot,
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
}
_MATH = {name: _on_number(getattr(math, name), each) for name, each in _SYMBOLIC_MATH.items()}
_CONVERSIONS: dict[int, Callable[..., Any]] = {
    id(len): _len,
    id(int): _int,
    id(float): _float,
    id(max): _extreme(max),
    id(min): _extreme(min),
    **{id(getattr(math, name)): function for name, function in _MATH.items()},
}


def conversion_for(callee: Any) -> Callable[..., Any] | None:
    """Return the version of `callee` that keeps a number symbolic, if there is one."""
    if type(callee) is types.BuiltinMethodType and type(callee.__self__) is torch.Size:
        return functools.partial(math.prod, callee.__self__) if callee.__name__ == "numel" else None
    return _CONVERSIONS.get(id(callee))


# Inspection


def _type(*arguments: Any, **options: Any) -> Any:
    if len(arguments) != 1:
        return type(*arguments, **options)
    (value,) = arguments
    if isinstance(value, Unknown):
        value.read()
    if isinstance(value, Probe):
        value.was_read = True
    if type(value) is Range:
        return range
    return value.stands_for if isinstance(value, Traced) else kind_of(value)


def _isinstance(value: Any, classes: Any, /) -> bool:
    if issubclass(type(value), Provisional) and value.kind is not None:
        return issubclass(value.kind, classes)
    if issubclass(type(value), Unknown):
        value.read()
    if type(value) is Probe and isinstance(value, classes):
        value.was_read = True
    if not issubclass(type(value), SYMBOLIC_NUMBERS):
        return isinstance(value, classes)
    return isinstance(kind_of(value)(), classes)


def _id(value: Any, /) -> int:
    if isinstance(value, Unknown):
        value.read()
    if isinstance(value, Traced):
        value.content.tracer.read_sharing(value)
    return id(plain(value))


_INSPECTIONS: dict[int, Callable[..., Any]] = {id(type): _type, id(isinstance): _isinstance, id(id): _id}


def inspection_for(callee: Any) -> Callable[..., Any] | None:
    """Return the version of `callee` that shows a stand-in as what it stands for, if there is one."""
    return _INSPECTIONS.get(id(callee))
