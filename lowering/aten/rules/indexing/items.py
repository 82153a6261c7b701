"""Numbers that are read from tensors, and assertions about them."""

import dataclasses
from typing import Any

import sympy
import torch

from lowering.aten.internals import expression_of
from lowering.aten.registry import aten, rule
from lowering.ir import Builder, RuntimeScalar, Tensor
from lowering.ir.elements import size_in
from shape_inference import Condition, DimRange, Size, all_of, canonical, le, minimum, names_in, symbol
from shape_inference.conditions import Comparison, condition_names

_NO_LIMIT = 2**62


@rule(aten.sym_size.int, aten.size.int)
def size(b: Builder, x: Tensor, dim: int) -> Size:
    return x.shape[dim]


@rule(aten.sym_numel, aten.numel)
def numel(b: Builder, x: Tensor) -> Size:
    return x.numel


@rule(aten.item, aten._local_scalar_dense)
def item(b: Builder, x: Tensor) -> Any:
    x = b.reshape(x, [])
    if x.dtype == torch.bool or x.dtype.is_floating_point or x.dtype.is_complex:
        kind = bool if x.dtype == torch.bool else complex if x.dtype.is_complex else float
        return RuntimeScalar(kind, lambda b, real: b.convert(x, real) if kind is float else x)
    if (size := size_in(b.sizes, x)) is not None:
        return size
    if b.in_region:
        return RuntimeScalar(int, lambda b, real: b.convert(x, torch.int64))
    for other, size in b.bound_sizes.items():  # so that `arange(start, start + n)` has the length n
        if (offset := _offset(b, x, other)) is not None:
            return canonical(size + offset)
        if (offset := _offset(b, other, x)) is not None:
            return canonical(size - offset)
    return b.known_size(x) or b.bind_size(x, DimRange(b.sizes.fresh_name("item"), None, None))


def _offset(b: Builder, x: Tensor, base: Tensor) -> Size | None:
    """Return the size that was added to `base` to give `x`."""
    op = x.made_by("add")
    others = [each for each in op.operands if each is not base] if op else []
    return size_in(b.sizes, others[0]) if len(others) == 1 else None


def assume(b: Builder, condition: Condition) -> None:
    """Require `condition`, and narrow the range of a value-dependent size that it bounds."""
    b.require(condition)
    if b.in_region:
        return
    if not isinstance(condition, Comparison):
        for part in condition.parts if condition.word == "and" else ():
            assume(b, part)
    elif condition.relation != "!=" and b.sizes.depends_on_values(condition_names(condition)):
        for slack in (condition.slack, canonical(-condition.slack))[: 1 + (condition.relation == "==")]:
            _narrow(b, slack)


def _narrow(b: Builder, slack: Size) -> None:
    """Learn from `slack >= 0` about the last Dim that it uses."""
    dim = next((d for d in reversed(b.sizes.dims.values()) if d.name in names_in(slack)), None)
    if dim is None or not dim.value_dependent:
        return
    if dim.name not in names_in(limit := canonical(slack + symbol(dim.name))):
        bounds = [n for n in (dim.max, b.sizes.upper_bound(limit)) if n is not None]
        limit = limit if dim.limit is None else minimum(limit, dim.limit)
        b.sizes.declare(dataclasses.replace(dim, max=min(bounds, default=None), limit=limit))
    elif dim.name not in names_in(floor := canonical(symbol(dim.name) - slack)):
        bounds = [n for n in (dim.min, b.sizes.lower_bound(floor)) if n is not None]
        b.sizes.declare(dataclasses.replace(dim, min=max(bounds, default=None)))


def _within(b: Builder, value: Any, low: Any, high: Any) -> None:
    if isinstance(value, int | sympy.Expr):
        lows = [le(int(low), value)] if low is not None and low > -_NO_LIMIT else []
        highs = [le(value, int(high))] if high is not None and high < _NO_LIMIT else []
        assume(b, all_of(*lows, *highs))


def bound_item(b: Builder, value: Any, traced: torch.SymInt) -> None:
    """Give an int from `item` the range that PyTorch learnt for it, further on, from `torch._check`."""
    if span := traced.node.shape_env.var_to_range.get(expression_of(traced)):
        _within(b, value, span.lower, span.upper)


@rule(aten.sym_constrain_range)
def constrain_range(b: Builder, value: Any, min: int | None, max: int | None) -> None:
    _within(b, value, min, max)


@rule(aten.sym_constrain_range_for_size)
def constrain_size(b: Builder, value: Any, min: int | None, max: int | None) -> None:
    _within(b, value, min or 0, max)


@rule(aten._assert_async)
def assert_tensor(b: Builder, ok: Tensor, message: str = "an assertion in the model failed") -> None:
    b.check(b.convert(ok, torch.bool), message)


@rule(aten._assert_tensor_metadata)
def assert_metadata(b: Builder, x: Tensor, *layout: Any, **others: Any) -> None:
    """The driver has compared the dtype and the shape already."""
