"""What autograd keeps on a tensor, as places that a call can change: `.grad`, `requires_grad` and hooks."""

import contextlib
from typing import Any

import torch

from hlo_export.capture.internals import gradient_hooks, without_torch_function
from hlo_export.capture.tracing.unknown import Unknown

GRAD, REQUIRES_GRAD, HOOK_COUNT = "grad", "requires_grad", "__hook_count__"

# PyTorch takes only a tensor for `.grad`, so an unknown one is kept here, by its tensor's id.
_unknown: dict[int, Unknown] = {}


def entries_of(x: torch.Tensor) -> dict[str, Any]:
    with without_torch_function():
        is_leaf = x.grad_fn is None
        return {
            GRAD: _unknown.get(id(x), x.grad if is_leaf else None),
            REQUIRES_GRAD: is_leaf and x.requires_grad,
            HOOK_COUNT: sum(map(len, gradient_hooks(x))),
        }


def hooks_of(x: torch.Tensor) -> dict[str, Any]:
    """A hook may hold state of its own, or an optimiser."""
    with without_torch_function():
        tables = gradient_hooks(x)
    return {"__hooks__": tables} if tables else {}


def takes(key: str, value: Any) -> bool:
    """Autograd reads `requires_grad` where no trace can see it, so that cannot be left unknown."""
    return key == GRAD or not isinstance(value, Unknown)


def assign(x: torch.Tensor, key: str, value: Any) -> None:
    with without_torch_function():
        if key == REQUIRES_GRAD:
            x.requires_grad_(value)
        elif key == HOOK_COUNT:
            hooks = sorted((number, id(table), table) for table in gradient_hooks(x) for number in table)
            for number, _, table in hooks[value:]:  # the newest
                del table[number]
        elif isinstance(value, Unknown):
            x.grad = None
            _unknown[id(x)] = value
        else:
            x.grad = value
            _unknown.pop(id(x), None)


def forget_history(x: torch.Tensor) -> None:
    """Make `x` a leaf again, after a write such as `total += loss` has tied it to autograd's graph."""
    if x.grad_fn is not None:
        with contextlib.suppress(RuntimeError):  # a view cannot be, but its base is next
            x.detach_()
