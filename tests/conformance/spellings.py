"""The other ways to write a sample's call, which reach other overloads and other decompositions."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .samples import Sample, nature_of

_WIDER = {torch.float32: torch.float64, torch.int32: torch.int64}


def spellings(info: Any, sample: Sample) -> Iterator[tuple[str, Sample]]:
    """Each that eager accepts, with its name. The call as OpInfo writes it comes first."""
    yield "plain", sample
    if shortest := _without_optional_arguments(sample):
        yield "defaults", shortest
    for name, function in _functions(info).items():
        spelt = Sample(sample.name, function, sample.args, sample.kwargs)
        if _runs(spelt):
            yield name, spelt


def _runs(sample: Sample) -> bool:
    return nature_of(sample) not in ("fails", "random")


def _without_optional_arguments(sample: Sample) -> Sample | None:
    """None if it needs all that it has."""
    shortest = sample
    for key in sample.kwargs:
        others = {name: value for name, value in shortest.kwargs.items() if name != key}
        if _runs(shorter := Sample(sample.name, sample.function, sample.args, others)):
            shortest = shorter
    for count in range(1, len(sample.args)):
        if _runs(shorter := Sample(sample.name, sample.function, sample.args[:count], shortest.kwargs)):
            return shorter
    return None if shortest is sample else shortest


def _functions(info: Any) -> dict[str, Callable[..., Any]]:
    found = {"method": info.method_variant, "operator": info.operator_variant}
    in_place = {"in place": info.inplace_variant, "operator in place": info.inplace_operator_variant}
    for alias in info.aliases:
        found |= {alias.name: alias.op, f"{alias.name} as a method": alias.method_variant}
        in_place[f"{alias.name} in place"] = alias.inplace_variant
    found |= {name: functools.partial(_in_place, function) for name, function in in_place.items() if function}
    if info.supports_out:
        found["empty out"] = functools.partial(_into_empty, info.op, {})
        found["wider out"] = functools.partial(_into_empty, info.op, _WIDER)
        found["view as out"] = functools.partial(_into_views, info.op)
    return {name: function for name, function in found.items() if function and function is not info.op}


def _in_place(function: Callable[..., Any], x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    x = x.clone()
    return function(x, *args, **kwargs), x


def _as_out(tensors: list[torch.Tensor]) -> Any:
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


def _into_empty(function: Callable[..., Any], dtypes: dict[Any, Any], *args: Any, **kwargs: Any) -> Any:
    results = pytree.tree_leaves(function(*args, **kwargs))
    outs = [torch.empty(0, dtype=dtypes.get(x.dtype, x.dtype)) for x in results]
    function(*args, **kwargs, out=_as_out(outs))
    return [out.to(result.dtype) for out, result in zip(outs, results, strict=True)]  # at its own precision


def _into_views(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    results = pytree.tree_leaves(function(*args, **kwargs))
    bases = [x.new_ones((2, *x.shape)) for x in results]
    function(*args, **kwargs, out=_as_out([base[1] for base in bases]))
    return bases
