"""Sums, extremes, moments and norms."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from lowering.aten.promotion import narrow, promoting, sum_type, widen
from lowering.aten.registry import Rule, aten, rule
from lowering.aten.rules.common import (
    absolute,
    along_axis,
    axes_of,
    exp,
    is_finite,
    is_nan,
    is_number,
    log,
    sqrt,
)
from lowering.aten.rules.pointwise.arithmetic import power
from lowering.ir import Builder, Tensor
from lowering.library import norms
from lowering.library.selection import arg_extreme
from shape_inference import lt, product

Dims = int | Sequence[int] | None
Dtype = torch.dtype | None


def _accumulating(combiner: str) -> Rule:
    def lower(b: Builder, x: Tensor, dims: Dims = None, keepdim: bool = False, dtype: Dtype = None) -> Tensor:
        dtype = dtype or sum_type(x.dtype)
        return narrow(b, b.reduce(widen(b, x, dtype), combiner, axes_of(dims, x.rank), keepdim), dtype)

    return lower


sum_ = rule(aten.sum.default, aten.sum.dim_IntList)(_accumulating("add"))
rule(aten.prod.default, aten.prod.dim_int)(_accumulating("multiply"))


@rule(aten.nansum)
def nansum(b: Builder, x: Tensor, dims: Dims, keepdim: bool, dtype: Dtype) -> Tensor:
    return sum_(b, b.select(is_nan(x), 0, x), dims, keepdim, dtype)


@rule(aten.count_nonzero)
def count_nonzero(b: Builder, x: Tensor, dims: Dims) -> Tensor:
    return sum_(b, b.convert(x, torch.bool), dims)


@rule(aten.mean.default, aten.mean.dim)
def mean(b: Builder, x: Tensor, dims: Dims = None, keepdim: bool = False, dtype: Dtype = None) -> Tensor:
    dtype = dtype or x.dtype
    return narrow(b, norms.mean(b, widen(b, x, dtype), axes_of(dims, x.rank), keepdim), dtype)


def _quantifier(combiner: str) -> Rule:
    def lower(b: Builder, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
        axes = [] if dims in ([], ()) else axes_of(dims, x.rank)
        result = b.reduce(b.convert(x, torch.bool), combiner, axes, keepdim)
        return b.convert(result, x.dtype) if x.dtype == torch.uint8 else result

    return lower


rule(aten.any.default, aten.any.dim, aten.any.dims, aten._is_any_true)(_quantifier("or"))
rule(aten.all.default, aten.all.dim, aten.all.dims, aten._is_all_true)(_quantifier("and"))


def _require_elements(b: Builder, x: Tensor, axes: Sequence[int]) -> None:
    for axis in axes:
        b.require(lt(0, x.shape[axis]), "an empty axis has no maximum or minimum")


def _extreme(combiner: str) -> Rule:
    @promoting()
    def lower(b: Builder, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
        _require_elements(b, x, axes := axes_of(dims, x.rank))
        return b.reduce(x, combiner, axes, keepdim)

    return lower


amax = rule(aten.amax, aten.max.default)(_extreme("maximum"))
amin = rule(aten.amin, aten.min.default)(_extreme("minimum"))


@rule(aten.aminmax, aten._aminmax)
def aminmax(b: Builder, x: Tensor, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return amin(b, x, dim, keepdim), amax(b, x, dim, keepdim)


@along_axis
def _position(b: Builder, x: Tensor, axis: int, keepdim: bool, largest: bool) -> Tensor:
    _require_elements(b, x, [axis])
    x = b.convert(x, torch.int32) if x.dtype == torch.bool else widen(b, x)
    found = b.convert(arg_extreme(b, x, axis, largest), torch.int64)
    return b.unsqueeze(found, axis) if keepdim else found


def _arg_extreme(largest: bool) -> Rule:
    def lower(b: Builder, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
        if dim is not None:
            return _position(b, x, dim, keepdim, largest)
        found = _position(b, b.reshape(x, [x.numel]), 0, False, largest)
        return b.reshape(found, [1] * x.rank) if keepdim else found

    return lower


argmax = rule(aten.argmax)(_arg_extreme(True))
argmin = rule(aten.argmin)(_arg_extreme(False))
rule(aten.max.dim)(lambda b, *args: (amax(b, *args), argmax(b, *args)))
rule(aten.min.dim)(lambda b, *args: (amin(b, *args), argmin(b, *args)))


@rule(aten.logsumexp.default)
@promoting(to_float=True)
def logsumexp(b: Builder, x: Tensor, dims: Dims, keepdim: bool = False) -> Any:
    if x.dtype.is_complex:
        return NotImplemented
    axes = axes_of(dims, x.rank)
    peak = b.reduce(x, "maximum", axes, keepdim=True)
    peak = b.select(b.eq(absolute(peak), math.inf), 0, peak)
    result = log(b.reduce(exp(x - peak), "add", axes, keepdim=True)) + peak
    return result if keepdim else b.squeeze(result, *axes)


def _moments(root: bool, with_mean: bool) -> Rule:
    @promoting()
    def lower(
        b: Builder,
        x: Tensor,
        dims: Dims | bool = None,
        unbiased: bool = True,
        keepdim: bool = False,
        correction: Any = None,
    ) -> Any:
        axes = axes_of(None if isinstance(dims, bool) else dims, x.rank)
        unbiased = dims if isinstance(dims, bool) else unbiased  # the overload without dims
        centre = norms.mean(b, x, axes, keepdim=True)
        distance = absolute(x - centre) if x.dtype.is_complex else x - centre
        squares = b.reduce(distance * distance, "add", axes, keepdim)
        count = b.tensor(product(x.shape[axis] for axis in axes), squares.dtype)
        spread = squares / b.maximum(count - (int(unbiased) if correction is None else correction), 0)
        spread = sqrt(spread) if root else spread
        return (spread, centre if keepdim else b.squeeze(centre, *axes)) if with_mean else spread

    return lower


for _packet in (aten.var, aten.std, aten.var_mean, aten.std_mean):
    _lower = _moments(root="std" in _packet.__name__, with_mean="mean" in _packet.__name__)
    rule(_packet.default, _packet.dim, _packet.correction)(_lower)


@rule(aten.linalg_vector_norm)
def vector_norm(
    b: Builder, x: Tensor, order: float, dims: Dims = None, keepdim: bool = False, dtype: Dtype = None
) -> Tensor:
    dtype, axes = dtype or x.dtype, axes_of(dims, x.rank)
    x = widen(b, x, dtype)
    size = x if order == 2 and not dtype.is_complex else absolute(x)
    if order == 0:
        result = b.reduce(b.convert(b.ne(size, 0), size.dtype), "add", axes, keepdim)
    elif not is_number(order):
        exponent = b.tensor(order, size.dtype)
        b.check(
            b.ne(exponent, 0) & is_finite(exponent), "a computed order of a norm must be finite and not 0"
        )
        result = b.elementwise(
            "power", b.reduce(b.elementwise("power", size, exponent), "add", axes, keepdim), 1 / exponent
        )
    elif math.isinf(order):
        result = b.reduce(size, "maximum" if order > 0 else "minimum", axes, keepdim)
    else:
        result = power(b, b.reduce(power(b, size, order), "add", axes, keepdim), 1 / order)
    return b.convert(result, dtype.to_real())


@rule(aten.norm.Scalar, aten.norm.ScalarOpt_dim, aten.norm.ScalarOpt_dtype, aten.norm.ScalarOpt_dim_dtype)
def norm(
    b: Builder, x: Tensor, order: float | None, dims: Dims = None, keepdim: bool = False, dtype: Dtype = None
) -> Tensor:
    return vector_norm(b, x, 2 if order is None else order, dims, keepdim, dtype)
