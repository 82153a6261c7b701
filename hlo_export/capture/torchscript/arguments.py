"""Calling TorchScript from Python: its signatures, and how it converts the arguments to their types."""

import inspect
import keyword
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from hlo_export.capture.torchscript.internals import ScriptFunction, ScriptMethod
from hlo_export.capture.torchscript.operators import DTYPES, keeping_sizes
from lowering.ir.names import distinct

_Parameter = inspect.Parameter
_ANNOTATIONS = {kind.__name__: kind for kind in (int, float, bool, str)}


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """As `inspect.signature`, which fails on a function or a method of TorchScript."""
    if not isinstance(function, ScriptFunction | ScriptMethod):
        return inspect.signature(function)
    declared = _parameters(function)
    names = distinct(_as_name(each.name) for each in declared)
    return inspect.Signature(
        [
            _Parameter(
                name,
                _Parameter.KEYWORD_ONLY if each.kwarg_only else _Parameter.POSITIONAL_OR_KEYWORD,
                default=each.default_value if each.has_default_value() else _Parameter.empty,
                annotation=_ANNOTATIONS.get(str(each.type), _Parameter.empty),
            )
            for name, each in zip(names, declared, strict=True)
        ]
    )


def _parameters(script: Any) -> list[Any]:
    return script.schema.arguments[isinstance(script, ScriptMethod) :]


def _as_name(text: str) -> str:
    """A trace may name an input `input.1`."""
    name = re.sub(r"\W", "_", text)
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"input_{name}"


def as_received(script: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return a value for each parameter of `script`, other than a method's `self`."""
    bound = signature_of(script).bind(*args, **kwargs)
    bound.apply_defaults()
    values = []
    for parameter, value in zip(_parameters(script), bound.arguments.values(), strict=True):
        is_repeated = parameter.N and not isinstance(value, Sequence | None)  # as a kernel's size may be
        values.append(_converted([value] * parameter.N if is_repeated else value, parameter.type))
    return values


def _converted(value: Any, kind: Any) -> Any:
    """Containers are copied, so the caller does not see what the script does to them."""
    parts = kind.containedTypes()
    match kind.kind():
        case "OptionalType" if value is not None:
            return _converted(value, parts[0])
        case "ListType":
            return [_converted(each, parts[0]) for each in value]
        case "TupleType":
            items = [_converted(each, part) for each, part in zip(value, parts, strict=True)]
            return getattr(type(value), "_make", tuple)(items)
        case "DictType":
            return {key: _converted(each, parts[1]) for key, each in value.items()}
        case "IntType":
            return DTYPES.index(value) if isinstance(value, torch.dtype) else keeping_sizes(int)(value)
        case "FloatType":
            return keeping_sizes(float)(value)
        case "BoolType":
            return bool(value)
        case "DeviceObjType":
            return torch.device(value)
        case "TensorType" if isinstance(value, int | float | torch.SymInt | torch.SymFloat):
            raise RuntimeError("the script takes a tensor where it is given a number")
    return value
