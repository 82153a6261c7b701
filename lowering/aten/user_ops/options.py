"""The options `composites=` and `custom_calls=`, checked and indexed."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from lowering.aten.internals import OpOverload
from lowering.aten.registry import overloads_named_by
from lowering.aten.user_ops.outlining import UserOp
from lowering.ir import Graph, Unsupported
from lowering.ir.user_ops import call_target, composite_name, encode_attributes


@dataclass(frozen=True)
class Request:
    name: str | None  # None for a custom call that is named after its op
    attributes: Mapping[str, Any] | Callable[[torch.nn.Module], Mapping[str, Any]]
    is_custom_call: bool

    def for_op(self, op: OpOverload, arguments: Mapping[str, Any]) -> UserOp:
        assert isinstance(self.attributes, Mapping)
        attributes = encode_attributes({**arguments, **self.attributes})
        return UserOp(self.name or call_target(str(op)), attributes, self.is_custom_call)

    def for_module(self, module: torch.nn.Module) -> UserOp:
        attributes = self.attributes(module) if callable(self.attributes) else self.attributes
        return UserOp(str(self.name), encode_attributes(attributes), self.is_custom_call)


class UserOps:
    def __init__(self, composites: Any = None, custom_calls: Any = None) -> None:
        self.classes: dict[type, Request] = {}
        self._ops: dict[str, Request] = {}  # by the op's name, or by its namespace
        if not isinstance(composites, Mapping | None):
            raise Unsupported('composites= takes a dict, such as {torch.nn.RMSNorm: "acme.rms_norm"}')
        for key, value in (composites or {}).items():
            self._add("composites", key, value)
        if isinstance(custom_calls, str) or not isinstance(custom_calls, Iterable | None):
            raise Unsupported("custom_calls= takes a list of ops, or a dict from ops to their targets")
        for key in custom_calls or ():
            self._add("custom_calls", key, custom_calls[key] if isinstance(custom_calls, Mapping) else None)

    def _add(self, option: str, key: Any, value: Any) -> None:
        name, attributes = value if isinstance(value, tuple) and len(value) == 2 else (value, {})
        is_class = isinstance(key, type) and issubclass(key, torch.nn.Module)
        is_custom_call = option == "custom_calls"
        if not is_custom_call:
            composite_name(name)
        elif is_class and name is None:
            raise Unsupported(f"custom_calls= needs a target for the class {key.__name__}; pass a dict")
        elif name is not None:
            call_target(name)
        if not (is_class and callable(attributes)):
            encode_attributes(attributes)
        table: dict[Any, Request] = self.classes if is_class else self._ops
        is_namespace = is_custom_call and isinstance(key, str) and key.isidentifier()
        for each in (
            [key] if is_class or is_namespace else [op.name() for op in overloads_named_by(option, key)]
        ):
            if each in table and table[each].is_custom_call != is_custom_call:
                raise Unsupported(f"{key} is in both composites= and custom_calls=")
            table[each] = Request(name, attributes, is_custom_call)

    def missing_from(self, graph: Graph) -> list[str]:
        """Return the names that were asked for, but that no op of `graph` has."""
        asked = {request.name for request in (*self.classes.values(), *self._ops.values()) if request.name}
        return sorted(asked - {op.attributes.get("target", op.kind) for op in graph.walk()}) if asked else []

    def of_op(self, op: OpOverload) -> Request | None:
        return self._ops.get(op.name()) or self._ops.get(op.namespace)

    def of_module(self, module: torch.nn.Module) -> Request | None:
        """The nearest class decides."""
        return next((self.classes[kind] for kind in type(module).__mro__ if kind in self.classes), None)
