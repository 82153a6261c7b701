"""The private names of torch that only the tracer uses."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

CUSTOM_FUNCTION = "custom_function_call"  # the op for an `autograd.Function` inside a transform


def is_transformed(x: Any) -> bool:
    """Whether `x` is one of the wrappers in which `torch.vmap` and `torch.func` hand a tensor on."""
    return type(x) is torch.Tensor and torch._C._functorch.is_functorch_wrapped_tensor(x)


def is_batched(x: Any) -> bool:
    """Whether the innermost transform of `x` is `torch.vmap`."""
    return is_transformed(x) and torch._C._functorch.is_batchedtensor(x)


def needs_pytorch(x: Any) -> bool:
    """Whether autograd or `torch.vmap` must see each call on `x`, so that none may be replaced."""
    return torch.is_tensor(x) and (is_transformed(x) or (x.requires_grad and torch.is_grad_enabled()))


def is_transforming() -> bool:
    return torch._C._are_functorch_transforms_active()


def lookups_by_index() -> contextlib.AbstractContextManager[Any]:
    """`x[i]` then gathers, where it would read a scalar `i` as a number."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()


def is_default_score_mod(function: Any) -> bool:
    from torch.nn.attention.flex_attention import _identity

    return function is _identity


def chosen_by_flag(function: Any, kwargs: Mapping[str, Any]) -> Any:
    """Return the function that one such as `F.max_pool2d` picks by `return_indices`, or else `function`."""
    choice: Any = torch._jit_internal.boolean_dispatched.get(function)
    if choice is None:
        return function
    return choice["if_true" if kwargs.get(choice["arg_name"], choice["default"]) else "if_false"]
