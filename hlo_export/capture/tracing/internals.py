"""The private names of torch that only the tracing of `torch.vmap` and its kin uses."""

import contextlib
from typing import Any

import torch

CUSTOM_FUNCTION = "custom_function_call"  # the op for an `autograd.Function` inside a transform


def is_transformed(x: Any) -> bool:
    """Whether `x` is one of the wrappers in which `torch.vmap` and `torch.func` hand a tensor on."""
    return type(x) is torch.Tensor and torch._C._functorch.is_functorch_wrapped_tensor(x)


def lookups_by_index() -> contextlib.AbstractContextManager[Any]:
    """`x[i]` then gathers, where it would read a scalar `i` as a number."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()


def is_default_score_mod(function: Any) -> bool:
    from torch.nn.attention.flex_attention import _identity

    return function is _identity
