"""Calls of NumPy's functions on numbers that come from sizes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hlo_export.capture.tracing import numpy_arrays
from hlo_export.capture.tracing.number_base import is_number
from hlo_export.capture.tracing.numbers import (
    FUNCTIONS,
    Float,
    Int,
    Number,
    as_float,
    as_numpy,
    combine,
    kind_of,
    plain,
    rounded_in_numpy,
)
from hlo_export.capture.tracing.provisional import origin
from lowering.aten.refs import leaves_of, map_leaves

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer

_OPERATORS = {np.add: "add", np.subtract: "sub", np.multiply: "mul", np.divide: "truediv", np.power: "pow"}
_OPERATORS |= {np.floor_divide: "floordiv", np.remainder: "mod", np.maximum: "max", np.minimum: "min"}
_OPERATORS |= {np.equal: "eq", np.not_equal: "ne", np.less: "lt", np.less_equal: "le"}
_OPERATORS |= {np.greater: "gt", np.greater_equal: "ge"}
_FOLDS = {np.prod: "mul", np.sum: "add", np.max: "max", np.amax: "max", np.min: "min", np.amin: "min"}


def _type_of(x: Any) -> type:
    return x.numpy_type or (np.int64 if kind_of(x) is int else np.float64)


def _function(name: str) -> Callable[[Any], Any]:
    return lambda x: as_float(x).apply(name, np.float32 if x.numpy_type is np.float32 else np.float64)


def _rounding(ufunc: Any, rounding: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Whether an int stays one depends on NumPy's version."""
    return lambda x: as_numpy(rounding(x), type(ufunc(_type_of(x)(1))))


def _clip(x: Any, low: Any, high: Any) -> Any:
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


_ON_SCALARS: dict[Any, Callable[..., Any]] = {
    **{ufunc: functools.partial(combine, name, in_numpy=True) for ufunc, name in _OPERATORS.items()},
    **{getattr(np, name): _function(name) for name in FUNCTIONS},
    **{
        getattr(np, name): _rounding(getattr(np, name), getattr(math, name))
        for name in ("ceil", "floor", "trunc")
    },
    **{
        kind: functools.partial(as_numpy, dtype=kind) for kind in (np.int32, np.int64, np.float32, np.float64)
    },
    np.rint: _rounding(np.rint, round),
    np.round: rounded_in_numpy,
    np.around: rounded_in_numpy,
    np.absolute: lambda x: as_numpy(abs(x), _type_of(x)),
    np.negative: lambda x: as_numpy(-x, _type_of(x)),
    np.square: lambda x: np.multiply(x, x),
    np.clip: _clip,
}


def takes(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether this is a call for `call`."""
    is_known = isinstance(function, np.ufunc) or any(
        function is each for each in (*_ON_SCALARS, *numpy_arrays.FUNCTIONS)
    )
    return is_known and any(isinstance(x, Number) for x in leaves_of((args, dict(kwargs))))


def call(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return NumPy's result, as a stand-in where that is possible."""
    leaves = leaves_of((args, dict(kwargs)))
    if all(isinstance(x, Int | Float) for x in leaves if isinstance(x, Number)):
        are_scalars = all(is_number(x) or x is None for x in args) and kwargs.keys() <= {"decimals"}
        if function in _ON_SCALARS and are_scalars:
            return _ON_SCALARS[function](*args, **kwargs)
        is_wide = all(key == "dtype" and (x is np.int64 or x is int) for key, x in kwargs.items())
        items = leaves_of(args)
        if function in _FOLDS and is_wide and len(args) == 1 and all(kind_of(x) is int for x in items):
            return as_numpy(functools.reduce(functools.partial(_on_ints, _FOLDS[function]), items), np.int64)
        if lines := origin(tracer):
            on_tensors = numpy_arrays.FUNCTIONS.get(function, function)
            return numpy_arrays.computed(tracer, lines, on_tensors, *args, **kwargs)
    args, kwargs = map_leaves(_plain, (args, dict(kwargs)))
    return function(*args, **kwargs)


def _on_ints(name: str, a: Any, b: Any) -> Any:
    if isinstance(a, Number) or isinstance(b, Number):
        return combine(name, a, b)
    return {"mul": math.prod, "add": sum, "max": max, "min": min}[name]((a, b))  # type: ignore[operator]


def _plain(x: Any) -> Any:
    return x.numpy_type(x.plain()) if isinstance(x, Number) and x.numpy_type else plain(x)
