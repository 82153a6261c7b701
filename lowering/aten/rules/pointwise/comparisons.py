"""Comparisons, logic and choosing by a mask."""

import math
from typing import Any

import torch

from lowering.aten.promotion import promoting, result_type, widen
from lowering.aten.registry import Rule, aten, rule
from lowering.aten.rules.common import absolute, imag, is_finite, is_nan, real
from lowering.ir import Builder, RuntimeScalar, Tensor
from shape_inference import all_of, eq


def _comparison(direction: str) -> Rule:
    def compare(b: Builder, x: Any, y: Any) -> Tensor:
        dtype = result_type(x, y)  # a number is rounded to it, unlike in arithmetic
        return b.compare(direction, *(widen(b, b.tensor(each, dtype)) for each in (x, y)))

    return compare


rule(aten.eq.Tensor, aten.eq.Scalar)(_comparison("EQ"))
rule(aten.ne.Tensor, aten.ne.Scalar, aten.not_equal)(_comparison("NE"))
rule(aten.lt.Tensor, aten.lt.Scalar, aten.less)(_comparison("LT"))
rule(aten.le.Tensor, aten.le.Scalar, aten.less_equal)(_comparison("LE"))
rule(aten.gt.Tensor, aten.gt.Scalar, aten.greater)(_comparison("GT"))
rule(aten.ge.Tensor, aten.ge.Scalar, aten.greater_equal)(_comparison("GE"))


def _logical(op: str) -> Rule:
    return lambda b, *operands: b.elementwise(op, *(b.tensor(x, torch.bool) for x in operands))


rule(aten.logical_and)(_logical("and"))
rule(aten.logical_or)(_logical("or"))
rule(aten.logical_xor)(_logical("xor"))
rule(aten.logical_not)(_logical("not"))


@rule(aten.where.self, aten.where.Scalar, aten.where.ScalarSelf, aten.where.ScalarOther)
def where(b: Builder, condition: Tensor, x: Any, y: Any) -> Tensor:
    dtype = result_type(x, y)
    return b.select(b.convert(condition, torch.bool), b.tensor(x, dtype), b.tensor(y, dtype))


@rule(aten.masked_fill)
def masked_fill(b: Builder, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return b.select(mask, b.tensor(value, x.dtype), x)


def _is_exact(x: Tensor) -> bool:
    return not (x.dtype.is_floating_point or x.dtype.is_complex)


@rule(aten.isnan.default)
@promoting()
def isnan(b: Builder, x: Tensor) -> Tensor:
    return b.full(x.shape, False, torch.bool) if _is_exact(x) else is_nan(x)


@rule(aten.isinf.default)
def isinf(b: Builder, x: Tensor) -> Tensor:
    if x.dtype.is_complex:
        return isinf(b, real(x)) | isinf(b, imag(x))
    return b.full(x.shape, False, torch.bool) if _is_exact(x) else b.eq(absolute(widen(b, x)), math.inf)


@rule(aten.isfinite.default)
def isfinite(b: Builder, x: Tensor) -> Tensor:
    if x.dtype.is_complex:
        return is_finite(real(x)) & is_finite(imag(x))
    return b.full(x.shape, True, torch.bool) if _is_exact(x) else is_finite(widen(b, x))


@rule(aten.isclose)
@promoting(2, to_float=True)
def isclose(b: Builder, x: Tensor, y: Tensor, rtol: float, atol: float, equal_nan: bool) -> Tensor:
    error = absolute(x - y)
    close = b.eq(x, y) | (is_finite(error) & (error <= absolute(y) * rtol + atol))
    return close | (is_nan(x) & is_nan(y)) if equal_nan else close


def _everywhere(b: Builder, mask: Tensor) -> RuntimeScalar:
    holds = b.reduce(mask, "and", range(mask.rank))
    return RuntimeScalar(bool, lambda b, real: holds)


@rule(aten.equal)
def equal(b: Builder, x: Tensor, y: Tensor) -> RuntimeScalar | bool:
    if x.rank != y.rank or not b.decide(all_of(*map(eq, x.shape, y.shape))):
        return False
    return _everywhere(b, _comparison("EQ")(b, x, y))


@rule(aten.allclose)
def allclose(b: Builder, *args: Any) -> RuntimeScalar:
    return _everywhere(b, isclose(b, *args))


@rule(aten.isin)
def isin(b: Builder, elements: Any, candidates: Any, assume_unique: bool, invert: bool) -> Tensor:
    dtype = result_type(elements, candidates)
    elements, candidates = widen(b, elements, dtype), widen(b, candidates, dtype)
    added = range(elements.rank, elements.rank + candidates.rank)
    found = b.reduce(b.eq(b.unsqueeze(elements, *added), candidates), "or", added)
    return ~found if invert else found
