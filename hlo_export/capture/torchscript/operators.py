"""How Python spells the operators of TorchScript that work on sizes, numbers and containers.

In a template, `{0}` is the first input, `{all}` lists them all, and `{op}` is the operator.
Python's own spelling lets the tracer see sizes and containers as it does in any model. What is not here
is called through `torch.ops`.
"""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from hlo_export.capture.tracing.deferred import read_if_unknown
from hlo_export.capture.tracing.python_functions import conversion_for
from hlo_export.capture.tracing.signals import running
from hlo_export.capture.tracing.unknown import NotKnown
from lowering.aten.internals import outside_modes

# TorchScript has an int for each dtype, layout and memory format, which its files fix for good.
_DTYPE_NAMES = "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool"
DTYPES = [getattr(torch, name) for name in f"{_DTYPE_NAMES} qint8 quint8 qint32 bfloat16".split()]
_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)

_MATH = "sqrt exp log log10 sin cos tanh floor ceil fabs isnan isinf isfinite".split()
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

# A key is an operator's name, alone or with its count of inputs. The first table holds for any inputs.
_ANY: dict[Any, str] = {
    "__is__": "{0} is {1}",
    "__isnot__": "{0} is not {1}",
    "unchecked_cast": "{0}",
    "unchecked_unwrap_optional": "{0}",
    "_unwrap_optional": "{0}",
    "wait": "{0}",
    "Uninitialized": "None",
    "warn": "None",
    "Print": "None",
    "ListConstruct": "[{all}]",
    "TupleConstruct": "({all})",
    "TupleIndex": "{0}[{1}]",
    "EnumName": "{0}.name",
    "EnumValue": "{0}.value",
    "ModuleContainerIndex": "getattr({0}, str({1}))",
    "NumToTensor": "tensor_of_number({0})",
    "len": "len({0})",
    "Int": "int({0})",
    "IntImplicit": "int({0})",
    "Float": "float({0})",
    "FloatImplicit": "float({0})",
    "Bool": "bool({0})",
    "str": "text_of({0})",
    "format": "formatted({all})",
    "manual_seed": "torch.manual_seed({0})",
    "has_torch_function": "False",
}
_ON_TENSORS: dict[Any, str] = {
    ("size", 1): "list({0}.shape)",
    ("size", 2): "{0}.size({1})",
    ("stride", 1): "list({0}.stride())",
    ("stride", 2): "{0}.stride({1})",
    "shape": "list({0}.shape)",
    "dim": "{0}.dim()",
    "numel": "{0}.numel()",
    "storage_offset": "{0}.storage_offset()",
    "is_same_size": "{0}.shape == {1}.shape",
    ("is_contiguous", 1): "{0}.is_contiguous()",
    ("is_contiguous", 2): "{0}.is_contiguous(memory_format=FORMATS[{1}])",
    "contiguous": "{0}.contiguous(memory_format=FORMATS[{1}])",
    ("unbind", 2): "list({0}.unbind({1}))",  # whose count may be a size
    **{(name, 3): f"list({{0}}.{name}({{1}}, {{2}}))" for name in ("split", "split_with_sizes", "chunk")},
    "data": "{0}.data",
    "item": "{0}.item()",
    "ScalarImplicit": "{0}.item()",
    "tolist": "{0}.tolist()",
    "_shape_as_tensor": "torch.tensor({0}.shape, dtype=torch.int64)",
    "_convolution": "torch.convolution({0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}, {8})",
}
_ON_CONTAINERS: dict[Any, str] = {
    "__getitem__": "{0}[{1}]",
    "__contains__": "{1} in {0}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "copy": "{0}.copy()",
    "clear": "{0}.clear()",
    "_set_item": "{0}[{1}] = {2}",
    "Delete": "del {0}[{1}]",
    ("pop", 2): "{0}.pop({1})",
}
_ON_LISTS: dict[Any, str] = {
    **_ON_CONTAINERS,
    **{(name, 2): f"torch.{name}({{0}}, {{1}})" for name in ("stack", "cat", "concat")},
    "select": "{0}[{1}]",
    "slice": "{0}[{1}:{2}:{3}]",
    "add": "{0} + {1}",
    "mul": "{0} * {1}",
    "add_": "{0} += {1}",
    "mul_": "{0} *= {1}",
    "list": "list({0})",
    "sort": "{0}.sort(reverse={1})",
    "reverse": "{0}.reverse()",
    "insert": "{0}.insert({1}, {2})",
    **{name: f"{{0}}.{name}({{1}})" for name in "append extend remove index count".split()},
    **{name: f"{name}({{all}})" for name in "min max sum any all sorted".split()},
}
_ON_DICTS: dict[Any, str] = {
    **_ON_CONTAINERS,
    "dict": "dict({0})",
    "update": "{0}.update({1})",
    "popitem": "{0}.popitem()",
    ("get", 2): "{0}.get({1})",
    **{(name, 3): f"{{0}}.{name}({{1}}, {{2}})" for name in ("get", "pop", "setdefault")},
    **{name: f"list({{0}}.{name}())" for name in ("keys", "values", "items")},
}
_ON_NUMBERS: dict[Any, str] = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _COMPARISONS.items()},
    **dict.fromkeys((*_MATH, "div", "floordiv", "pow"), "computed({op}, {all})"),
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "in_64_bits({0} * {1})",
    "remainder": "{0} % {1}",
    "divmod": "divmod({0}, {1})",
    "neg": "-{0}",
    "abs": "abs({0})",
    ("round", 1): "round({0})",
    "min": "min({0}, {1})",
    "max": "max({0}, {1})",
    "__not__": "not {0}",
    "__and__": "{0} & {1}",
    "__or__": "{0} | {1}",
    "__xor__": "{0} ^ {1}",
    "__lshift__": "in_64_bits({0} << {1})",
    "__rshift__": "{0} >> {1}",
    "__range_length": "max(0, -(({0} - {1}) // {2}))",
    "__derive_index": "{1} + {0} * {2}",
}
_BY_FIRST_INPUT = {"TensorType": _ON_TENSORS, "ListType": _ON_LISTS, "DictType": _ON_DICTS}

# These are statements. If the node has a result, it is the container itself.
CHANGE_A_CONTAINER = frozenset(
    "_set_item Delete clear add_ mul_ sort reverse insert append extend remove update".split()
)


def spelling(node: Any) -> str | None:
    """Return the template for `node`, if it has one."""
    namespace, _, name = node.kind().partition("::")
    if namespace not in ("aten", "prim"):
        return None
    kinds = [value.type().kind() for value in node.inputs()]
    table = _BY_FIRST_INPUT.get(kinds[0], _ON_NUMBERS) if kinds else {}
    if table is _ON_NUMBERS and "TensorType" in (*kinds, *(value.type().kind() for value in node.outputs())):
        table = {}
    return _ANY.get(name) or table.get(name) or table.get((name, len(kinds)))


# What the translated code calls


def keeping_sizes(function: Callable[..., Any]) -> Callable[..., Any]:
    return conversion_for(function) or function


_ON_STAND_INS: dict[str, Callable[..., Any]] = {
    "div": lambda x, y: x / y,
    "floordiv": lambda x, y: math.floor(x / y) if isinstance(x + y, float | torch.SymFloat) else x // y,
    "pow": lambda x, y: x**y,
}


def _computed(op: Any, *numbers: Any) -> Any:
    """TorchScript gives infinity or NaN where Python raises an error, so it computes on plain numbers."""
    if all(type(number) in (int, float, complex) for number in numbers):
        with outside_modes():
            return op(*numbers)
    name = op.overloadpacket.__name__
    return (_ON_STAND_INS.get(name) or keeping_sizes(getattr(math, name)))(*numbers)


def _in_64_bits(number: Any) -> Any:
    return (number + 2**63) % 2**64 - 2**63 if type(number) is int else number


def _tensor_of_number(number: Any) -> torch.Tensor:
    is_float = isinstance(number, float | torch.SymFloat)
    return torch.tensor(number, dtype=torch.float64 if is_float else None)


def _dtype_of(code: int | None, default: torch.dtype | None = None) -> torch.dtype | None:
    return default if code is None else DTYPES[code]


def _layout_of(code: int | None) -> Any:
    return torch.strided if code == 0 else code


def _text_of(value: Any) -> str:
    if type(value) is not float:
        return str(value)
    return f"{value:.0f}." if value.is_integer() and abs(value) < 1e10 else f"{value:.17g}"


def _formatted(template: str, *values: Any) -> str:
    """TorchScript knows no other field than `{}`."""
    first, *rest = template.split("{}")
    return first + "".join(_text_of(value) + text for value, text in zip(values, rest, strict=False))


def _error(message: str, kind: str | None = None) -> Exception:
    return torch.jit.Error(f"{kind.removeprefix('builtins.')}: {message}" if kind else message)


def has_type(value: Any, kind: Any) -> bool:
    """Whether `value` is of a type of TorchScript's."""
    read_if_unknown(value)
    parts = kind.containedTypes()
    match kind.kind():
        case "OptionalType" | "UnionType":
            is_none = value is None and kind.kind() == "OptionalType"
            return is_none or any(has_type(value, part) for part in parts)
        case "ListType" if parts:
            return isinstance(value, list) and all(has_type(each, parts[0]) for each in value)
        case "DictType":
            return isinstance(value, dict) and all(all(map(has_type, item, parts)) for item in value.items())
        case "TupleType":
            return isinstance(value, tuple) and len(value) == len(parts) and all(map(has_type, value, parts))
        case "IntType":
            return isinstance(value, int | torch.SymInt) and not isinstance(value, bool)
        case name if name in _CLASSES:
            return isinstance(value, _CLASSES[name])
    refuse(f"a test for the type {kind}")


_CLASSES: dict[str, Any] = {
    "AnyType": object,
    "AnyListType": list,
    "AnyTupleType": tuple,
    "TensorType": torch.Tensor,
    "NoneType": type(None),
    "BoolType": bool | torch.SymBool,
    "FloatType": float | torch.SymFloat,
    "ComplexType": complex,
    "StringType": str,
    "DeviceObjType": torch.device,
}


def refuse(what: str, fix: str = "export the module that it was made from") -> NoReturn:
    """It is called where the script gets there, so that code which never runs does no harm."""
    reason = f"the TorchScript has {what}, which cannot be converted"
    raise NotKnown(reason) if running.tracer is None else running.tracer.b.refusal(reason, fix)


SCOPE: dict[str, Any] = {
    "__name__": "__torch__",
    "torch": torch,
    "FORMATS": _FORMATS,
    "computed": _computed,
    "in_64_bits": _in_64_bits,
    "tensor_of_number": _tensor_of_number,
    "dtype_of": _dtype_of,
    "layout_of": _layout_of,
    "text_of": _text_of,
    "formatted": _formatted,
    "error": _error,
    "has_type": has_type,
    "refuse": refuse,
}
