"""NumPy's arrays that come from sizes, as `np.arange(n)` does. A traced tensor holds each."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from hlo_export.capture.tracing.call_log import unlogged
from hlo_export.capture.tracing.handlers import Probe
from hlo_export.capture.tracing.indexing import get_item
from hlo_export.capture.tracing.numbers import Number, as_numpy
from hlo_export.capture.tracing.provisional import Provisional, give_up
from hlo_export.capture.tracing.python_functions import conversion_for
from hlo_export.capture.tracing.watcher import paused
from lowering.aten.refs import leaves_of, map_leaves
from lowering.ir import Location, dtypes

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer

_SAME_UFUNCS = """add subtract multiply divide floor_divide remainder maximum minimum negative
    absolute sign square sqrt exp exp2 log log2 log10 log1p sin cos tan tanh arctan arctan2 hypot
    floor ceil trunc deg2rad rad2deg matmul less less_equal greater greater_equal not_equal
    logical_and logical_or logical_not bitwise_and bitwise_or""".split()
_UFUNCS = {name: getattr(torch, name) for name in _SAME_UFUNCS}
_UFUNCS |= {
    "power": torch.pow,
    "equal": torch.eq,
    "rint": torch.round,
    "invert": torch.bitwise_not,
    "fabs": torch.abs,
}
_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor)


def _sample(value: Any) -> Any:
    """Return something that NumPy promotes as it would `value`."""
    if isinstance(value, Array):
        return np.ones(1, value.dtype)
    if isinstance(value, Number):
        return (value.numpy_type or value.kind)(1)
    if isinstance(value, list | tuple):
        return np.ones(1, np.result_type(*(np.asarray(_sample(each)) for each in leaves_of(value))))
    if isinstance(value, np.ndarray):
        return np.ones(1, value.dtype)
    if not isinstance(value, np.generic | int | float):
        raise TypeError(f"a {type(value).__name__} is no array")
    return type(value)(1)


def _tensor(value: Any, dtype: Any = None) -> torch.Tensor:
    wanted = dtypes.torch_dtype(np.asarray(_sample(value)).dtype if dtype is None else np.dtype(dtype))
    if isinstance(value, Array):
        return value.tensor.to(wanted)
    if isinstance(value, list | tuple) and any(isinstance(x, Array | np.ndarray) for x in leaves_of(value)):
        return torch.stack([_tensor(each, dtypes.element_of(wanted)) for each in value])
    return torch.tensor(map_leaves(lambda x: x, value), dtype=wanted)


def _alike(values: Sequence[Any]) -> list[torch.Tensor]:
    dtype = np.result_type(*map(_sample, values))
    return [_tensor(each, dtype) for each in values]


def _ufunc(ufunc: np.ufunc, *operands: Any) -> torch.Tensor:
    dtype = np.asarray(ufunc(*map(_sample, operands))).dtype
    tensors = _alike(operands) if dtype == np.bool_ else [_tensor(each, dtype) for each in operands]
    return _UFUNCS[ufunc.__name__](*tensors)


# Functions, with NumPy's parameters


def _arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> torch.Tensor:
    start, stop = (0, start) if stop is None else (start, stop)
    own = np.result_type(np.int64, *map(_sample, (start, stop, step)))
    count = -((start - stop) // step) if own.kind == "i" else math.ceil((stop - start) / step)
    places = torch.arange(conversion_for(max)(count, 0))  # type: ignore[misc]
    # NumPy casts the first two values, and goes on by their difference.
    first, second = (_tensor(each, own if dtype is None else dtype) for each in (start, start + step))
    return places.to(first.dtype) * (second - first) + first


def _linspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, *, dtype: Any = None
) -> torch.Tensor:
    real = np.result_type(_sample(start), _sample(stop), 1.0)
    first, last = (_tensor(each, real).reshape(()) for each in (start, stop))
    places, steps = torch.arange(num), torch.tensor(num - bool(endpoint)).clamp(min=1)
    values = torch.where(places == steps, last, places.to(first.dtype) * ((last - first) / steps) + first)
    if dtype is None:
        return values
    return (values.floor() if np.dtype(dtype).kind in "iu" else values).to(
        dtypes.torch_dtype(np.dtype(dtype))
    )


def _sizes(shape: Any) -> list[Any]:
    return list(shape) if isinstance(shape, list | tuple | Array | np.ndarray) else [shape]


def _full(shape: Any, fill_value: Any, dtype: Any = None) -> torch.Tensor:
    return _tensor(fill_value, dtype).expand(_sizes(shape)).clone()


def _diagonals(compare: Callable[..., Any]) -> Callable[..., torch.Tensor]:
    def make(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> torch.Tensor:
        offsets = torch.arange(N if M is None else M) - torch.arange(N)[:, None]
        return compare(offsets, k).to(dtypes.torch_dtype(np.dtype(dtype)))

    return make


def _reduction(function: Callable[..., Any], least: Any = np.bool_) -> Callable[..., torch.Tensor]:
    """Integers are first converted to `least`."""

    def reduce(a: Any, axis: Any = None, *, keepdims: bool = False) -> torch.Tensor:
        x = _tensor(a)
        x = x if x.is_floating_point() or least is np.bool_ else _tensor(a, least)
        for each in sorted(
            (n % x.ndim for n in (range(x.ndim) if axis is None else _sizes(axis))), reverse=True
        ):
            x = function(x, each, keepdims)
        return x

    return reduce


def _transpose(a: Any, axes: Any = None) -> torch.Tensor:
    x = _tensor(a)
    return x.permute(list(range(x.ndim))[::-1] if axes is None else list(axes))


def _round(a: Any, decimals: int = 0) -> torch.Tensor:
    x = _tensor(a)
    return (
        x.clone()
        if decimals >= 0 and not x.is_floating_point()
        else x.round(decimals=decimals)
        if decimals
        else x.round()
    )


def _clip(a: Any, a_min: Any, a_max: Any) -> torch.Tensor:
    x, *ends = _alike([a, *(end for end in (a_min, a_max) if end is not None)])
    x = x if a_min is None else torch.maximum(x, ends[0])
    return x if a_max is None else torch.minimum(x, ends[-1])


def _along(function: Callable[..., Any]) -> Callable[..., torch.Tensor]:
    """Without an axis, these work on the flat array."""
    return lambda a, *args, axis=None: function(
        _tensor(a).flatten() if axis is None else _tensor(a), *args, axis or 0
    )


def _append(arr: Any, values: Any, axis: int | None = None) -> torch.Tensor:
    dtype = np.result_type(*(np.asarray(_sample(x)) for x in (arr, values)))  # a number counts as an array
    parts = [_tensor(x, dtype) for x in (arr, values)]
    return torch.cat([x.flatten() for x in parts] if axis is None else parts, axis or 0)


def _meshgrid(*vectors: Any, indexing: str = "xy") -> tuple[torch.Tensor, ...]:
    flat = [_tensor(each).flatten() for each in vectors]
    grids = torch.meshgrid([x.to(flat[0].dtype) for x in flat], indexing=indexing)
    if len({x.dtype for x in flat}) > 1:
        raise TypeError("the vectors differ in type")
    return tuple(x.clone(memory_format=torch.contiguous_format) for x in grids)


CREATORS: dict[Any, Callable[..., Any]] = {
    np.arange: _arange,
    np.linspace: _linspace,
    np.full: _full,
    np.ones: lambda shape, dtype=float: _full(shape, 1, dtype or float),
    np.zeros: lambda shape, dtype=float: _full(shape, 0, dtype or float),
    np.empty: lambda shape, dtype=float: _full(shape, 0, dtype or float),
    np.eye: _diagonals(operator.eq),
    np.identity: lambda n, dtype=float: _diagonals(operator.eq)(n, dtype=dtype or float),
    np.tri: _diagonals(operator.le),
    np.array: lambda object, dtype=None: _tensor(object, dtype).clone(),
    np.asarray: lambda a, dtype=None: _tensor(a, dtype),
}
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **CREATORS,
    np.ones_like: lambda a, dtype=None: torch.ones_like(_tensor(a, dtype)),
    np.zeros_like: lambda a, dtype=None: torch.zeros_like(_tensor(a, dtype)),
    np.copy: lambda a: _tensor(a).clone(),
    np.ascontiguousarray: lambda a, dtype=None: torch.atleast_1d(_tensor(a, dtype)).contiguous(),
    np.reshape: lambda a, shape: _tensor(a).reshape(_sizes(shape)),
    np.ravel: lambda a: _tensor(a).contiguous().flatten(),
    np.transpose: _transpose,
    np.swapaxes: lambda a, axis1, axis2: _tensor(a).transpose(axis1, axis2),
    np.expand_dims: lambda a, axis: _tensor(a).unsqueeze(axis),
    np.broadcast_to: lambda array, shape: _tensor(array).expand(_sizes(shape)),
    np.tile: lambda a, reps: _tensor(a).tile(_sizes(reps)),
    np.repeat: _along(torch.repeat_interleave),
    np.cumsum: _along(torch.cumsum),
    np.concatenate: lambda arrays, axis=0: torch.cat(_alike(arrays), axis),
    np.stack: lambda arrays, axis=0: torch.stack(_alike(arrays), axis),
    np.hstack: lambda arrays: torch.hstack(_alike(arrays)),
    np.vstack: lambda arrays: torch.vstack(_alike(arrays)),
    np.dstack: lambda arrays: torch.dstack(_alike(arrays)),
    np.column_stack: lambda arrays: torch.column_stack(_alike(arrays)),
    np.append: _append,
    np.meshgrid: _meshgrid,
    np.triu: lambda m, k=0: _tensor(m).triu(k),
    np.tril: lambda m, k=0: _tensor(m).tril(k),
    np.outer: lambda a, b: torch.outer(*(x.flatten() for x in _alike([a, b]))),
    np.einsum: lambda subscripts, *operands: torch.einsum(subscripts, *_alike(operands)),
    np.where: lambda condition, x, y: torch.where(_tensor(condition, bool), *_alike([x, y])),
    np.clip: _clip,
    **dict.fromkeys((np.round, np.around), _round),
    np.sum: _reduction(torch.sum, np.int64),
    np.prod: _reduction(torch.prod, np.int64),
    np.mean: _reduction(torch.mean, np.float64),
    **dict.fromkeys((np.max, np.amax), _reduction(torch.amax)),
    **dict.fromkeys((np.min, np.amin), _reduction(torch.amin)),
    np.all: _reduction(torch.all),
    np.any: _reduction(torch.any),
}
_METHODS = frozenset("copy ravel swapaxes repeat cumsum clip round sum prod mean max min all any".split())


@unlogged
def computed(tracer: Tracer, lines: frozenset[Location], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a function on tensors, and wrap its results. Where it fails, NumPy must say what happens."""
    lines = lines.union(*(x.lines for x in leaves_of((args, kwargs)) if isinstance(x, Array)))

    def wrapped(x: Any) -> Any:
        if x.ndim:
            return Array(tracer, lines, x)
        return np.bool_(bool(x)) if x.dtype == torch.bool else as_numpy(x.item(), dtypes.element_of(x.dtype))

    with paused():
        try:
            if isinstance(function, np.ufunc):
                function = functools.partial(_ufunc, function)
            return map_leaves(wrapped, function(*args, **kwargs))
        except Probe:
            raise
        except Exception:
            give_up(tracer, lines)


class Array(Provisional):
    hides_length = False
    kind = np.ndarray

    def __init__(self, tracer: Tracer, lines: frozenset[Location], tensor: torch.Tensor) -> None:
        super().__init__(tracer, lines)
        self.tensor = tensor

    def _computed(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return computed(self.tracer, self.lines, function, *args, **kwargs)

    def read_identity(self) -> None:
        """It is there."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:  # type: ignore[override]
        return self._computed(ufunc, *inputs, **options) if method == "__call__" else self.read()

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self.passed_to(function, kwargs, args)

    def passed_to(self, function: Any, kwargs: Mapping[str, Any], args: Sequence[Any]) -> Any:
        if isinstance(function, np.ufunc) or any(function is each for each in FUNCTIONS):
            return self._computed(FUNCTIONS.get(function, function), *args, **kwargs)
        if function is len and args[0] is self:
            return self.shape[0]
        if any(function is each for each in (len, tuple, list, zip, enumerate, abs)):
            return function(*args, **kwargs)
        if function is min or function is max:
            return conversion_for(function)(*map(list, args), **kwargs) if len(args) == 1 else self.read()  # type: ignore[misc]
        if function is torch.Tensor.__getitem__ and args[0] is not self:
            return self._as_index(*args)
        if function is torch.from_numpy:
            return unlogged_alias(self.tensor)
        if any(function is each for each in _CONSTRUCTORS) and any(self is each for each in args[:2]):
            return self._constructed(function, args, kwargs)
        self.read()

    def _as_index(self, x: torch.Tensor, index: Any) -> torch.Tensor:
        result = get_item(
            self.tracer, x, map_leaves(lambda y: y.tensor if isinstance(y, Array) else y, index)
        )
        self.tracer.log("__getitem__", [self], result)
        return result

    def _constructed(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.Tensor:
        """`torch.tensor(array)` and its kin."""
        dtype = kwargs.get("dtype") or (self.tensor if args[0] is self else args[0]).dtype
        result = unlogged_alias(self.tensor, dtype, copy=function in (torch.tensor, torch.Tensor.new_tensor))
        self.tracer.log(function.__name__, [self], result)
        return result

    @property
    def dtype(self) -> np.dtype:
        return dtypes.element_of(self.tensor.dtype)

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self.tensor.shape)

    @property
    def ndim(self) -> int:
        return self.tensor.ndim

    @property
    def size(self) -> Any:
        return self.tensor.numel()

    @property
    def T(self) -> Any:
        return self.transpose()

    def transpose(self, *axes: Any) -> Any:
        return self._computed(_transpose, self, leaves_of(axes) or None)

    def reshape(self, *shape: Any) -> Any:
        return self._computed(FUNCTIONS[np.reshape], self, shape[0] if len(shape) == 1 else shape)

    def flatten(self) -> Any:
        return self.ravel().copy()

    def astype(self, dtype: Any) -> Any:
        return self._computed(FUNCTIONS[np.array], self, dtype)

    def tolist(self) -> Any:
        return self.tensor.tolist()

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return functools.partial(self._computed, FUNCTIONS[getattr(np, name)], self)
        return super().__getattr__(name)

    def __len__(self) -> int:
        return length if isinstance(length := self.shape[0], int) else self.read()

    def __iter__(self) -> Any:
        return iter([self[i] for i in range(len(self))])

    def _index(self, index: Any) -> Any:
        """PyTorch orders the axes otherwise where an array comes with an int or another array."""
        parts = index if isinstance(index, tuple) else (index,)
        picks = [x for x in parts if not (x is None or x is Ellipsis or isinstance(x, slice))]
        arrays = [x for x in picks if isinstance(x, Array | np.ndarray | list | tuple)]
        if arrays and len(arrays) < len(picks):
            self.read()
        return tuple(_tensor(x) if any(x is each for each in arrays) else x for x in parts)

    def __getitem__(self, index: Any) -> Any:
        return self._computed(lambda _: self.tensor[self._index(index)], index)

    def __setitem__(self, index: Any, value: Any) -> None:
        def write(*operands: Any) -> tuple[()]:
            self.tensor[self._index(index)] = _tensor(value, self.dtype).clone()
            return ()

        self._computed(write, index, value)

    def __neg__(self) -> Any:
        return np.negative(self)

    def __abs__(self) -> Any:
        return np.absolute(self)

    def __invert__(self) -> Any:
        return np.invert(self)


@unlogged
def unlogged_alias(x: torch.Tensor, dtype: torch.dtype | None = None, copy: bool = False) -> torch.Tensor:
    return x.detach().to(dtype or x.dtype, copy=copy)


def _define(name: str, ufunc: np.ufunc, is_comparison: bool) -> None:
    def in_place(self: Array, other: Any) -> Array:
        result = self._computed(ufunc, self, other)
        if not np.can_cast(result.dtype, self.dtype, "same_kind") or result.ndim != self.ndim:
            self.read()
        self[...] = result
        return self

    setattr(Array, f"__{name}__", lambda x, y: x._computed(ufunc, x, y))
    if not is_comparison:
        setattr(Array, f"__r{name}__", lambda x, y: x._computed(ufunc, y, x))
        setattr(Array, f"__i{name}__", in_place)


_OPERATORS: dict[str, Any] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "pow": np.power,
}
_OPERATORS |= {"floordiv": np.floor_divide, "mod": np.remainder, "matmul": np.matmul}
_OPERATORS |= {"and": np.bitwise_and, "or": np.bitwise_or}
_COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater}
_COMPARISONS |= {"ge": np.greater_equal}
for _name, _ufunc_of_name in (_OPERATORS | _COMPARISONS).items():
    _define(_name, _ufunc_of_name, _name in _COMPARISONS)
