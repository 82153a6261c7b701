"""Passing sizes to ops whose schemas have plain numbers, which PyTorch's argument parser would fix.

Such a call is matched with the op's schema here, and goes straight to the tracer.
"""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from hlo_export.capture.tracing.internals import chosen_by_flag, needs_pytorch
from hlo_export.capture.tracing.literals import is_symbolic
from hlo_export.capture.tracing.numbers import as_float, plain
from lowering.aten import schemas
from lowering.aten.internals import SYMBOLIC_NUMBERS, OpOverload, has_kernel
from lowering.aten.refs import leaves_of, map_leaves
from lowering.aten.registry import aten

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer

# Their rules or decompositions take a size or a run-time float for each number but those of `_STAY_PLAIN`.
_TAKE_SIZES = frozenset(
    """
    max_pool1d max_pool2d max_pool3d max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices
    avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_max_pool1d adaptive_max_pool2d
    adaptive_max_pool3d fractional_max_pool2d fractional_max_pool3d max_unpool3d
    im2col col2im unfold pixel_shuffle pixel_unshuffle affine_grid_generator hsplit vsplit dsplit
    diag diag_embed diagflat diagonal linalg_diagonal diagonal_scatter tril_indices triu_indices
    one_hot nonzero_static histc quantile nanquantile _pad_packed_sequence pad_sequence
    linspace logspace vander fft_fftfreq fft_rfftfreq stft istft trapz
    bartlett_window blackman_window hamming_window hann_window kaiser_window
    group_norm layer_norm rms_norm logit nan_to_num isclose dropout feature_dropout
    huber_loss smooth_l1_loss cross_entropy_loss ctc_loss margin_ranking_loss hinge_embedding_loss
    normal uniform bernoulli random exponential log_normal cauchy
    """.split()
)
_BUILTIN = (types.BuiltinFunctionType, types.MethodDescriptorType)
_STAY_PLAIN = frozenset("dim dim1 dim2 dimension reduction blank sections".split())
_SKIP_MODES = {f"has_torch_function{kind}": lambda *_: False for kind in ("", "_unary", "_variadic")}
_ON_EVERY_FACTORY = ("dtype", "layout", "device", "pin_memory")


def call(tracer: Tracer, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return `func(*args, **kwargs)`, with the sizes among them kept dynamic where its op allows that."""
    result = NotImplemented
    if is_symbolic(args, kwargs) and not any(map(needs_pytorch, leaves_of((args, kwargs)))):
        if isinstance(func, types.FunctionType):
            result = _python_function(tracer, chosen_by_flag(func, kwargs), args, kwargs)
        elif isinstance(func, OpOverload):  # as TorchScript calls it
            result = _overload(tracer, func, args, kwargs)
        elif func is torch.arange:
            result = _float_arange(*args, **kwargs)
        elif isinstance(func, _BUILTIN) and func.__name__.removesuffix("_") in _TAKE_SIZES:
            result = _builtin(tracer, getattr(aten, func.__name__), args, kwargs)
    return func(*args, **kwargs) if result is NotImplemented else result


# Functions that are written in Python


class _Calls(torch.overrides.TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call(self._tracer, func, args, kwargs or {})


def _python_function(tracer: Tracer, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    names = (name.removesuffix("_with_indices").removesuffix("_") for name in func.__code__.co_names)
    if _TAKE_SIZES.isdisjoint(names) or not func.__module__.startswith("torch."):
        return NotImplemented
    with _Calls(tracer):
        return _body_of(func)(*args, **kwargs)


@functools.cache
def _body_of(func: types.FunctionType) -> Callable[..., Any]:
    """Return a copy that does not hand itself to a mode, so that a mode sees the calls inside it."""
    scope = func.__globals__ | _SKIP_MODES
    copy = types.FunctionType(func.__code__, scope, func.__name__, func.__defaults__, func.__closure__)
    copy.__kwdefaults__ = func.__kwdefaults__
    return copy


# Functions that are written in C++


def _builtin(tracer: Tracer, packet: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    named = {"self" if key == "input" else key: x for key, x in kwargs.items() if x is not None}
    requires_grad = named.pop("requires_grad", False)
    if "out" in named:  # which settles those
        named = {key: x for key, x in named.items() if key not in _ON_EVERY_FACTORY}
    if "device" in named:
        named["device"] = torch.device(named["device"])
    for op in (getattr(packet, name) for name in packet.overloads()):
        is_cast = torch.is_autocast_enabled("cpu") and has_kernel(op, "AutocastCPU")
        if not is_cast and (given := _bound(op, args, named)) is not None:
            fixed = _STAY_PLAIN | {"kernel_size"} if "fractional" in op.name() else _STAY_PLAIN
            given |= {key: map_leaves(plain, given[key]) for key in fixed & given.keys()}
            result = tracer.apply(
                op, **map_leaves(lambda x: x.item() if isinstance(x, np.generic) else x, given)
            )
            return result.requires_grad_() if requires_grad else result
    return NotImplemented


def _overload(tracer: Tracer, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    packet = op.overloadpacket
    if packet is aten.arange:
        return _float_arange(*args, **kwargs)
    takes_sizes = op.namespace == "aten" and packet.__name__.removesuffix("_") in _TAKE_SIZES
    return _builtin(tracer, packet, args, kwargs) if takes_sizes else NotImplemented


def _bound(op: OpOverload, args: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the arguments by their names in the schema of `op`, or None if they do not fit it."""
    parameters = {each.name: each for each in schemas.arguments_of(op)}
    positional = [name for name, each in parameters.items() if not each.kwarg_only]
    if "self" in named and "input" in parameters:
        named = {"input" if key == "self" else key: x for key, x in named.items()}
    given = {name: x for name, x in zip(positional, args, strict=False) if x is not None} | dict(named)
    if len(args) > len(positional) or not given.keys() <= parameters.keys():
        return None
    for name, parameter in parameters.items():
        kind = str(parameter.real_type)
        if name in given and not _fits(given[name], kind.removeprefix("Optional["), bool(parameter.N)):
            return None
        if name not in given and not parameter.has_default_value():
            if not kind.startswith("Optional["):
                return None
            given[name] = None
    return given


def _fits(value: Any, kind: str, repeats: bool) -> bool:
    """`repeats` says that one number may stand for a list."""
    if kind.startswith("List["):
        items = value if isinstance(value, list | tuple) else [value] if repeats else None
        return items is not None and all(_fits(item, kind.removeprefix("List["), False) for item in items)
    integers = (int, np.integer, torch.SymInt)
    numbers = (*integers, float, np.floating, torch.SymFloat)
    accepted: dict[str, Any] = {"Tensor": torch.Tensor, "int": integers, "SymInt": integers, "float": numbers}
    accepted |= {"number": (*numbers, complex), "bool": bool, "str": str, "ScalarType": torch.dtype}
    return isinstance(value, accepted.get(kind.rstrip("]"), object))


# `arange`


def _is_short(number: Any) -> bool:
    """The rule for `arange` counts exactly with such numbers."""
    return not isinstance(number, torch.SymFloat) and (type(number) is not float or number * 1024 % 1 == 0)


def _float_arange(*args: Any, out: Any = None, dtype: Any = None, **options: Any) -> Any:
    """Python's floats give the length, as they round as the kernel's do."""
    names = ("end",) if len(args) == 1 and "end" not in options else ("start", "end", "step")
    given = {"start": 0, "step": 1, **dict(zip(names, args, strict=False)), **options}
    start, end, step = numbers = [given.pop(name, None) for name in ("start", "end", "step")]
    dtype = dtype or torch.get_default_dtype()
    if not all(isinstance(x, (int, float, *SYMBOLIC_NUMBERS)) for x in numbers) or all(
        map(_is_short, numbers)
    ):
        return NotImplemented
    if out is not None or given.get("requires_grad") or not getattr(dtype, "is_floating_point", False):
        return NotImplemented
    length = torch.sym_max(math.ceil((as_float(end) - start) / step), 0)
    return (torch.arange(length, dtype=torch.promote_types(dtype, torch.float32), **given) * step + start).to(
        dtype
    )
