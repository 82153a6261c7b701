"""The `torch._foreach_*` functions of optimisers, as a loop over their tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from hlo_export.capture.internals import FOREACH_PREFIX

_OTHER_SPELLINGS: dict[str, Callable[..., Any]] = {
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "pow": torch.pow,  # whose base may be a number
    "maximum": torch.Tensor.clamp_min,  # which also takes a number
    "maximum_": torch.Tensor.clamp_min_,
    "minimum": torch.Tensor.clamp_max,
    "minimum_": torch.Tensor.clamp_max_,
}


def _each(name: str, tracer: Any, *args: Any, **kwargs: Any) -> Any:
    function = _OTHER_SPELLINGS.get(name) or getattr(torch.Tensor, name)
    lengths = {len(x) for x in (*args, *kwargs.values()) if isinstance(x, list | tuple)}
    if len(lengths) != 1 or 0 in lengths or not args:
        return NotImplemented  # PyTorch has the error for it
    if name.startswith(("addcmul", "addcdiv")):
        factors = kwargs.pop("scalars", kwargs.pop("value", args[3] if args[3:] else 1))
        args, kwargs["value"] = args[:3], factors.unbind() if torch.is_tensor(factors) else factors
    elif "scalar" in kwargs or "scalars" in kwargs:
        args = (*args, kwargs.pop("scalar" if "scalar" in kwargs else "scalars"))

    def item(value: Any, position: int) -> Any:
        return value[position] if isinstance(value, list | tuple) else value

    results = [
        function(*(item(x, i) for x in args), **{key: item(x, i) for key, x in kwargs.items()})
        for i in range(lengths.pop())
    ]
    return args[0] if name.endswith("_") else tuple(results)


SUBSTITUTES = {
    function: functools.partial(_each, name.removeprefix(FOREACH_PREFIX))
    for name, function in vars(torch).items()
    if name.startswith(FOREACH_PREFIX) and hasattr(torch.Tensor, name.removeprefix(FOREACH_PREFIX))
}
