"""The table of rules: one function for each ATen overload.

A rule is `rule(b, *positional, **keyword_only)`, with the arguments of the op's schema. Defaults are filled
in, and `device`, `layout`, `pin_memory`, `memory_format` and `non_blocking` are left out. Tensors arrive as
`Tensor`, integers as `Size`, and other numbers as Python numbers or `RuntimeScalar`. A rule may return
`NotImplemented` to leave these arguments to PyTorch's decomposition. In-place and `out=` variants use the
rule of their functional op.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from lowering.aten.internals import OpOverload, op_of, schema_of
from lowering.ir import Unsupported

Rule = Callable[..., Any]
_Rule = TypeVar("_Rule", bound=Rule)

aten: Any = torch.ops.aten
RULES: dict[Any, Rule] = {}
RULES_BY_NAME: dict[str, Rule] = {}  # for the custom ops of other libraries, which may not be loaded yet


def overloads(op: Any) -> list[Any]:
    """`op` itself, or the overloads of a packet that have no `out=` argument."""
    if isinstance(op, OpOverload) or not hasattr(op, "overloads"):
        return [op]
    found = (getattr(op, name) for name in op.overloads())
    return [each for each in found if not any(argument.is_out for argument in schema_of(each).arguments)]


def overloads_named_by(option: str, key: Any) -> list[Any]:
    """The overloads that a key of `rules=`, or of another such option, stands for."""
    if isinstance(key, OpOverload) or hasattr(key, "overloads"):
        return overloads(key)
    if hasattr(key, "register_fake"):  # what torch.library.custom_op returns
        return [op_of(key)]
    raise Unsupported(f"{option}= has the key {key!r}, but takes ops such as torch.ops.aten.relu.default")


def rule(*ops: Any) -> Callable[[_Rule], _Rule]:
    """Register the decorated function for these overloads or packets."""

    def register(function: _Rule) -> _Rule:
        for overload in (each for op in ops for each in overloads(op)):
            if overload in RULES:
                raise ValueError(f"{overload} has two rules")
            RULES[overload] = function
        return function

    return register


def rule_by_name(name: str) -> Callable[[_Rule], _Rule]:
    """Register the decorated function for another library's op, such as "torchvision::nms"."""
    return lambda function: RULES_BY_NAME.setdefault(name, function)  # type: ignore[return-value]
