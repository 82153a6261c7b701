"""PyTorch's Python functions that would fix a size, or read a tensor's data, before any op is called."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F

from hlo_export.capture import gradients
from hlo_export.capture.internals import shape_as_tensor
from hlo_export.capture.tracing import batching, factorisations, foreach, memory
from hlo_export.capture.tracing.indexing import get_item, set_item
from hlo_export.capture.tracing.literals import is_symbolic, tensor_from
from hlo_export.capture.tracing.numbers import as_float
from hlo_export.capture.tracing.own_gradients import max_pool1d
from hlo_export.capture.tracing.recording import own_gradient
from lowering.aten import resizing
from lowering.aten.internals import OpOverload
from lowering.aten.refs import leaves_of, map_leaves
from lowering.aten.registry import aten
from lowering.ir import dtypes

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer

# `substitute(tracer, *args, **kwargs)` may return NotImplemented, to let the function itself run.
SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    **batching.SUBSTITUTES,
    **foreach.SUBSTITUTES,
    **factorisations.SUBSTITUTES,
}


def _substitutes(*functions: Any) -> Callable[[Any], Any]:
    def register(substitute: Any) -> Any:
        SUBSTITUTES.update(dict.fromkeys(functions, substitute))
        return substitute

    return register


def _apply(tracer: Tracer, op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Autograd must see an op on a tensor that needs a gradient, even if that fixes a size."""
    if torch.is_grad_enabled() and any(
        torch.is_tensor(x) and x.requires_grad for x in leaves_of((args, kwargs))
    ):
        return op(*args, **kwargs)
    return tracer.apply(op, *args, **kwargs)


@_substitutes(F.pad)
def _pad(tracer: Tracer, input: torch.Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    if mode != "constant" or not is_symbolic(value):
        return NotImplemented
    return _apply(tracer, aten.constant_pad_nd.default, input, list(pad), value)


def _as_method(name: str) -> Callable[..., Any]:
    """For a tensor that the model holds, which must be read as the trace has left it."""
    return lambda tracer, x, *args, **kwargs: getattr(tracer.traced(x), name)(*args, **kwargs)


for _name in "tolist numpy __array__ __repr__ __format__ __deepcopy__".split():
    SUBSTITUTES[getattr(torch.Tensor, _name)] = _as_method(_name)


@_substitutes(torch.Tensor.data.__get__)  # type: ignore[attr-defined]
def _get_data(tracer: Tracer, x: torch.Tensor) -> Any:
    return tracer.apply(aten.detach.default, x)


@_substitutes(torch.Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(tracer: Tracer, x: torch.Tensor, value: torch.Tensor) -> None:
    tracer.rebind(tracer.traced(x), tracer.traced(value).content)


@_substitutes(torch.Tensor.grad.__get__)  # type: ignore[union-attr]
def _get_gradient(tracer: Tracer, x: torch.Tensor) -> Any:
    return own_gradient(tracer, x) if tracer.session.snapshot.has(x) else NotImplemented


@_substitutes(torch.Tensor.grad.__set__, torch.Tensor.grad.__delete__)  # type: ignore[union-attr]
def _set_gradient(tracer: Tracer, x: torch.Tensor, value: torch.Tensor | None = None) -> None:
    gradients.assign(x, gradients.GRAD, value)


_substitutes(torch.as_strided, torch.Tensor.as_strided)(memory.as_strided)
_substitutes(F.max_pool1d, torch.max_pool1d)(max_pool1d)
_substitutes(torch.Tensor.__getitem__)(get_item)
_substitutes(torch.Tensor.__setitem__)(set_item)
_substitutes(torch.tensor, torch.as_tensor, torch.asarray)(tensor_from)


@_substitutes(torch.Tensor.new_tensor)
def _new_tensor(tracer: Tracer, like: torch.Tensor, data: Any, dtype: Any = None, **options: Any) -> Any:
    return tensor_from(tracer, data, dtype or like.dtype, options.get("device", like.device))


@_substitutes(torch.Tensor.new)
def _new(tracer: Tracer, like: torch.Tensor, *args: Any, **options: Any) -> Any:
    """A list holds values, whereas numbers and a `torch.Size` are a shape."""
    is_data = len(args) == 1 and type(args[0]) in (list, tuple)
    return _new_tensor(tracer, like, args[0], **options) if is_data else NotImplemented


@_substitutes(shape_as_tensor)
def _shape_as_tensor(tracer: Tracer, x: torch.Tensor) -> Any:
    sizes = tensor_from(tracer, tuple(x.shape), torch.int64)
    return torch.tensor(x.shape, dtype=torch.int64) if sizes is NotImplemented else sizes


def _resize(function: Callable[..., Any], tracer: Tracer, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Only the tracer knows how a tensor lies in memory."""
    before = tracer.traced(x).content
    result = function(x, *args, **kwargs)
    is_moved = resizing.moves_elements(before.ref, tracer.traced(x).content.ref)
    if is_moved and not tracer.history.is_contiguous(before.step):
        raise tracer.b.refusal("the model resizes a tensor that is not contiguous", resizing.FIX)
    return result


for _function in (torch.Tensor.resize_, torch.Tensor.resize_as_, torch.resize_as_):
    SUBSTITUTES[_function] = functools.partial(_resize, _function)


def _with_callback(name: str) -> Callable[..., Any]:
    """These hand Python each element straight from memory, which a traced tensor does not have."""

    def call(tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
        tensors = [x for x in leaves_of((args, kwargs)) if torch.is_tensor(x)]
        values = {id(x): tracer.known_value(x) for x in tensors}
        if any(value is None for value in values.values()):
            reason = f"Tensor.{name} calls Python on each element of a tensor that is not a constant"
            raise tracer.b.refusal(reason, "compute it with tensor ops, such as torch.where")

        def run() -> torch.Tensor:
            copies = {key: value.clone() for key, value in values.items() if value is not None}
            (target, *rest), named = map_leaves(lambda x: copies.get(id(x), x), (args, kwargs))
            return getattr(target, name)(*rest, **named)

        return args[0].copy_(tracer.outside(run))

    return call


for _name in ("apply_", "map_", "map2_"):
    SUBSTITUTES[getattr(torch.Tensor, _name)] = _with_callback(_name)


@_substitutes(torch.Tensor.__dlpack__)
def _dlpack(tracer: Tracer, x: torch.Tensor, **options: Any) -> Any:
    raise tracer.b.refusal("the model hands a tensor's memory to another library", "compute with torch there")


@_substitutes(torch.unravel_index)
def _unravel_index(tracer: Tracer, indices: torch.Tensor, shape: Any) -> Any:
    if not is_symbolic(shape):
        return NotImplemented
    sizes = leaves_of(shape)
    return tuple(indices.long() // math.prod(sizes[axis + 1 :]) % n for axis, n in enumerate(sizes))


@_substitutes(torch.einsum)
def _einsum(tracer: Tracer, equation: Any, *operands: Any) -> Any:
    """opt_einsum's search for an order would fix every size. Under autocast, the products inside are cast."""
    tensors = leaves_of(operands)
    if not isinstance(equation, str) or len(tensors) < 2:
        return NotImplemented
    if torch.is_autocast_enabled("cpu") and all(x.dtype.is_floating_point for x in tensors):
        tensors = [x if x.dtype == torch.float64 else x.to(torch.get_autocast_dtype("cpu")) for x in tensors]
    return aten.einsum.default(equation, tensors)


@_substitutes(F.scaled_dot_product_attention)
def _attention(tracer: Tracer, *args: Any, scale: Any = None, **kwargs: Any) -> Any:
    if not is_symbolic(scale):
        return NotImplemented
    query, *rest = args or [kwargs.pop("query")]
    return F.scaled_dot_product_attention(query * scale, *rest, **{**kwargs, "scale": 1.0})


_UPSAMPLING = {
    "nearest": "upsample_nearest{}d",
    "nearest-exact": "_upsample_nearest_exact{}d",
    "linear": "upsample_linear1d",
    "bilinear": "upsample_bilinear2d",
    "bicubic": "upsample_bicubic2d",
    "trilinear": "upsample_trilinear3d",
}


@_substitutes(F.interpolate)
def _interpolate(
    tracer: Tracer, x: torch.Tensor, size: Any = None, scale_factor: Any = None, **options: Any
) -> Any:
    """The sizes come from Python's floats here, which round as the kernel's do."""
    rank, mode, corners = x.ndim - 2, options["mode"], options["align_corners"]
    scales = list(scale_factor) if isinstance(scale_factor, list | tuple) else [scale_factor] * rank
    sizes = list(size) if isinstance(size, list | tuple) else [size] * rank
    if (size is None) == (scale_factor is None) or not len(scales) == len(sizes) == rank > 0:
        return NotImplemented
    if size is None:
        scales = [as_float(n.item() if torch.is_tensor(n) else n) for n in scales]
        sizes = [math.floor(n * scale) for n, scale in zip(x.shape[2:], scales, strict=True)]
        if options["recompute_scale_factor"] or mode == "area":
            options["recompute_scale_factor"] = None
            result = _interpolate(tracer, x, sizes, **options)
            return F.interpolate(x, sizes, **options) if result is NotImplemented else result
    elif options["recompute_scale_factor"] or not x.requires_grad or any(map(torch.is_tensor, sizes)):
        return NotImplemented  # only on its way through autograd does PyTorch fix a `size`
    name = _UPSAMPLING.get(mode, "").format(rank)
    is_nearest = mode.startswith("nearest")
    op = getattr(aten, f"_{name}_aa" if options["antialias"] else name, None)
    if op is None or not name.endswith(f"{rank}d") or not (x.requires_grad or is_symbolic(sizes, scales)):
        return NotImplemented
    if corners is not None if is_nearest else dtypes.is_integer(x.dtype):
        return NotImplemented
    return _apply(tracer, op.default, x, sizes, *([] if is_nearest else [bool(corners)]), *scales)
