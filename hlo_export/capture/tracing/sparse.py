"""Sparse tensors, as lists of coordinates and values. A product gathers rows and adds them up."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from lowering.aten.internals import make_wrapper, no_torch_function
from lowering.aten.refs import leaves_of, map_leaves

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer

_FIX = "use only products, sums, transposes and scaling there, or call to_dense() first"
_FUNCTIONS: dict[str, Callable[..., Any]] = {}


class Sparse(torch.Tensor):
    """A tensor in the COO layout. The values of equal coordinates add up."""

    coordinates: torch.Tensor  # [axes, entries]
    entries: torch.Tensor
    sizes: torch.Size
    is_merged: bool | None  # whether PyTorch would have sorted and merged its entries, if that is known
    __torch_function__ = no_torch_function  # type: ignore[assignment]
    layout, is_sparse = torch.sparse_coo, True  # type: ignore[assignment]

    @staticmethod
    def of(
        coordinates: torch.Tensor, entries: torch.Tensor, sizes: Any, is_merged: bool | None = False
    ) -> Sparse:
        x: Any = make_wrapper(Sparse, [0] * len(sizes), dtype=entries.dtype, device=entries.device)
        x.coordinates, x.entries, x.sizes, x.is_merged = coordinates, entries, torch.Size(sizes), is_merged
        return x

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise NotImplementedError(f"{op} was called on a sparse tensor from an export")

    def holding(self, entries: torch.Tensor) -> Sparse:
        return Sparse.of(self.coordinates, entries, self.sizes, self.is_merged)

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self.sizes

    @property
    def requires_grad(self) -> bool:  # type: ignore[override]
        return self.entries.requires_grad

    def size(self, dim: Any = None) -> Any:  # type: ignore[override]
        return self.sizes if dim is None else self.sizes[dim]

    def __len__(self) -> Any:
        return self.sizes[0]


def is_involved(func: Any, leaves: Sequence[Any]) -> bool:
    return getattr(func, "__name__", "") in ("sparse_coo_tensor", "to_sparse") or any(map(_is_sparse, leaves))


def _is_sparse(x: Any) -> bool:
    if type(x) in (torch.Tensor, torch.nn.Parameter):
        return x.layout != torch.strided
    return type(x) is Sparse


def call(tracer: Tracer, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return `func(*args, **kwargs)`, where one of them is sparse, or the result is."""
    name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
    name = str(func) if hasattr(func, "overloads") else name  # a custom op may have any name
    tensors = [x for x in leaves_of((args, kwargs)) if torch.is_tensor(x)]
    writes = name.startswith("__i") or func.__name__ == "__set__" or "out" in kwargs
    writes = writes or (name.endswith("_") and not name.endswith("__"))
    if not writes and all(_is_sparse(x) and type(x) is not Sparse for x in tensors):
        return tracer.outside(lambda: func(*args, **kwargs))
    if name in ("dtype", "device", "ndim", "dim", "is_cuda", "is_floating_point"):
        return func(*args, **kwargs)
    result = NotImplemented
    if not writes and (function := _FUNCTIONS.get(name.removeprefix("_sparse_").strip("_"))):
        args, kwargs = map_leaves(lambda x: _listed(tracer, x), (tuple(args), dict(kwargs)))
        result = function(*args, **kwargs)
    if result is NotImplemented:
        raise tracer.b.refusal(f"{name} cannot be converted for these sparse tensors", _FIX)
    return result


def _listed(tracer: Tracer, x: Any) -> Any:
    """Return the stand-in for a sparse tensor that the model holds."""
    if not _is_sparse(x) or type(x) is Sparse:
        return x
    if tracer.session.autograd.is_used and x.requires_grad:
        raise tracer.b.refusal("a sparse weight needs a gradient", "keep its values in a dense parameter")
    merged = tracer.outside(lambda: x.detach().to_sparse_coo().coalesce())
    coordinates, entries = tracer.outside(lambda: (merged.indices().clone(), merged.values().clone()))
    return Sparse.of(coordinates, entries, tracer.outside(lambda: x.shape), is_merged=None)


def _handles(names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        _FUNCTIONS.update(dict.fromkeys(names.split(), function))
        return function

    return register


# Making and reading


@_handles("sparse_coo_tensor")
def _from_parts(indices: Any, values: Any = None, size: Any = None, dtype: Any = None, **options: Any) -> Any:
    if values is None:
        return NotImplemented
    coordinates, entries = torch.as_tensor(indices).long(), torch.as_tensor(values, dtype=dtype)
    entries = torch.atleast_1d(entries)  # one value may have been squeezed
    if size is None:
        size = [*(row.max().item() + 1 for row in coordinates.unbind()), *entries.shape[1:]]
    return Sparse.of(coordinates, entries, size)


@_handles("to_sparse to_sparse_coo")
def _from_dense(x: torch.Tensor, *layout: Any, **options: Any) -> Any:
    if layout or options:
        return NotImplemented
    if type(x) is Sparse:
        return x
    coordinates = x.nonzero().T
    return Sparse.of(coordinates, x[coordinates.unbind()], x.shape, is_merged=True)


@_handles("to_dense")
def _to_dense(x: Sparse) -> torch.Tensor:
    return x.entries.new_zeros(x.shape).index_put(tuple(x.coordinates.unbind()), x.entries, accumulate=True)


@_handles("coalesce")
def _coalesce(x: Sparse) -> Sparse:
    """The entries are merged only when they are read, since a product needs no sort."""
    return Sparse.of(x.coordinates, x.entries, x.shape, is_merged=True)


def _merged(x: Sparse) -> tuple[torch.Tensor, torch.Tensor]:
    if not x.is_merged:
        return x.coordinates, x.entries
    sizes = x.shape[: x.coordinates.shape[0]]
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    flat: Any = sum(row * stride for row, stride in zip(x.coordinates.unbind(), strides, strict=True))
    places, groups = flat.unique(return_inverse=True)
    coordinates = torch.stack([places // stride % size for stride, size in zip(strides, sizes, strict=True)])
    return coordinates, x.entries.new_zeros(places.shape[0], *x.entries.shape[1:]).index_add(
        0, groups, x.entries
    )


_handles("indices")(lambda x: NotImplemented if x.is_merged is None else _merged(x)[0])
_handles("values")(lambda x: NotImplemented if x.is_merged is None else _merged(x)[1])


# Arithmetic


def _on_entries(name: str) -> Callable[..., Any]:
    def change(x: Any, *args: Any, **kwargs: Any) -> Any:
        if type(x) is not Sparse or any(_is_sparse(each) for each in args):
            return NotImplemented
        entries = getattr(x.entries, name)(*args, **kwargs)
        return x.holding(entries) if entries.is_floating_point() else NotImplemented

    return change


for _name in "neg clone detach cpu float double to type_as".split():
    _handles(_name)(_on_entries(_name))


def _is_factor(value: Any) -> bool:
    return not torch.is_tensor(value) or (value.ndim == 0 and not _is_sparse(value))


@_handles("mul rmul")
def _scaled(x: Any, y: Any) -> Any:
    x, y = (x, y) if type(x) is Sparse else (y, x)
    return x.holding(x.entries * y) if _is_factor(y) else NotImplemented


@_handles("div truediv")
def _divided(x: Any, y: Any, rounding_mode: Any = None) -> Any:
    return x.holding(x.entries / y) if _is_factor(y) and rounding_mode is None else NotImplemented


@_handles("add")
def _added(x: Any, y: Any, alpha: Any = 1) -> Any:
    return x + _to_dense(y) * alpha if type(x) is not Sparse else NotImplemented


@_handles("t T mT transpose")
def _transposed(x: Sparse, dim0: int = 0, dim1: int = 1) -> Any:
    if x.entries.ndim != 1 or x.ndim != 2:
        return NotImplemented
    if (dim0 - dim1) % 2 == 0:
        return x
    return Sparse.of(x.coordinates.flip(0), x.entries, x.shape[::-1], False if x.is_merged is False else None)


@_handles("sum")
def _summed(x: Sparse, dim: Any = None, dtype: Any = None) -> Any:
    axes = [axis % x.ndim for axis in ([] if dim is None else leaves_of(dim))] or range(x.ndim)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    if x.entries.ndim != 1 or not x.is_floating_point() or dtype is not None:
        return NotImplemented
    if not kept:
        return x.entries.sum()
    return Sparse.of(x.coordinates[kept], x.entries, [x.shape[axis] for axis in kept], is_merged=True)


@_handles("mm matmul spmm dsmm mv bmm")
def _product(x: Any, y: Any, reduce: str = "sum") -> Any:
    if _is_sparse(x) == _is_sparse(y) or reduce != "sum":
        return NotImplemented
    if _is_sparse(y):
        if y.ndim != 2 or y.entries.ndim != 1:
            return NotImplemented
        rows = _product(_transposed(y), x.reshape(-1, x.shape[-1]).T).T
        return rows.reshape(*x.shape[:-1], y.shape[1]).contiguous()
    if x.entries.ndim != 1 or (x.ndim, y.ndim) not in ((2, 1), (2, 2), (3, 3)):
        return NotImplemented
    *lead, rows, columns = x.coordinates.unbind()
    y = y.unflatten(len(lead), x.shape[-1:])  # which requires that the sizes agree
    terms = y[(*lead, columns)] * (x.entries if y.ndim == 1 else x.entries[:, None])
    return terms.new_zeros(*x.shape[:-1], *terms.shape[1:]).index_put((*lead, rows), terms, accumulate=True)


_handles("rmatmul")(lambda x, y: _product(y, x))


@_handles("addmm addmv")
def _added_product(start: Any, x: Any, y: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    if _is_sparse(start) or (product := _product(x, y)) is NotImplemented:
        return NotImplemented
    return product * alpha if beta == 0 else start * beta + product * alpha


@_handles("linear")
def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    transposed = _transposed(weight) if _is_sparse(weight) else weight.T
    product = NotImplemented if transposed is NotImplemented else _product(input, transposed)
    return product if bias is None or product is NotImplemented else product + bias
