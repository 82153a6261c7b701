"""What an op's schema tells: its arguments, its aliasing and its functional variant."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lowering.aten.internals import OpOverload, schema_of

_ABOUT_MEMORY = frozenset({"device", "layout", "pin_memory", "memory_format", "non_blocking"})
_ACCUMULATING = frozenset({"sum", "nansum", "mean", "nanmean", "prod", "cumsum", "cumprod"})
_DTYPE_TYPES = ("ScalarType", "Optional[ScalarType]")
# Schemas give a default dtype as its place in this list.
_DTYPE_NAMES = """uint8 int8 int16 int32 int64 half float double chalf cfloat cdouble bool
qint8 quint8 qint32 bfloat16"""
_DTYPE_CODES = [getattr(torch, name) for name in _DTYPE_NAMES.split()]
# An idle one returns its operand itself, although its schema does not say so.
DROPOUTS = ("dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout")


@functools.cache
def arguments_of(op: OpOverload) -> list[Any]:
    return list(schema_of(op).arguments)


def by_name(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {**dict(zip((argument.name for argument in arguments_of(op)), args, strict=False)), **kwargs}


def call(op: OpOverload, given: Mapping[str, Any]) -> Any:
    """Run `op` on arguments by name."""
    names = itertools.takewhile(given.__contains__, (a.name for a in arguments_of(op) if not a.kwarg_only))
    positional = {name: given[name] for name in names}
    return op(*positional.values(), **{key: value for key, value in given.items() if key not in positional})


def returns(op: OpOverload) -> bool:
    return bool(schema_of(op).returns)


def returns_written(op: OpOverload) -> bool:
    """Whether the op's results are the arguments that it writes."""
    return any(each.alias_info for each in schema_of(op).returns)


def with_defaults(op: OpOverload, given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments as `registry.py` promises them to a rule, by name and in order."""
    complete = {}
    for argument in arguments_of(op):
        if argument.name in _ABOUT_MEMORY and op.namespace in ("aten", "prims"):
            continue
        value = given.get(argument.name, argument.default_value)
        if str(argument.real_type) in _DTYPE_TYPES and isinstance(value, int):
            value = _DTYPE_CODES[value]
        if argument.N and value is not None:
            value = list(value) if isinstance(value, list | tuple) else [value]
            value = value * argument.N if len(value) == 1 else value
        complete[argument.name] = value
    return complete


def for_rule(op: OpOverload, given: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Those as positional and keyword-only arguments."""
    complete = with_defaults(op, given)
    kwargs = {a.name: complete.pop(a.name) for a in arguments_of(op) if a.kwarg_only and a.name in complete}
    return list(complete.values()), kwargs


@functools.cache
def written_arguments(op: OpOverload) -> list[str]:
    return [each.name for each in arguments_of(op) if each.alias_info and each.alias_info.is_write]


@functools.cache
def viewed_argument(op: OpOverload) -> str | None:
    """The argument that the results may be views of."""
    return next((a.name for a in arguments_of(op) if a.alias_info and not a.alias_info.is_write), None)


def changes_only_shape(op: OpOverload) -> bool:
    return torch.Tag.inplace_view in op.tags


def has_out(op: OpOverload) -> bool:
    return any(argument.is_out for argument in arguments_of(op))


def _inputs(op: OpOverload) -> dict[str, str]:
    return {argument.name: str(argument.type) for argument in arguments_of(op) if not argument.is_out}


def counterparts(op: OpOverload, functional: OpOverload) -> dict[str, str] | None:
    """The name that `functional` has for each input of `op`, or None if their inputs differ."""
    own, theirs = _inputs(op), _inputs(functional)
    if has_out(op):  # a factory takes these options from its `out` tensor
        implied = {"dtype", *_ABOUT_MEMORY} - own.keys()
        implied &= {argument.name for argument in arguments_of(functional) if argument.kwarg_only}
        theirs = {name: kind for name, kind in theirs.items() if name not in implied}
    if own == theirs:  # in any order: `polygamma_` has its tensor first, and `polygamma` last
        return {name: name for name in own}
    if list(own.values()) == list(theirs.values()):
        return dict(zip(own, theirs, strict=True))
    return None


@functools.cache
def defaults_lacking_in(functional: OpOverload, op: OpOverload) -> dict[str, Any]:
    """`bernoulli_` has a default for its probability, and its functional variant has none."""
    required = {each.name for each in arguments_of(functional) if not each.has_default_value()}
    optional = (each for each in arguments_of(op) if each.has_default_value())
    return {each.name: each.default_value for each in optional if each.name in required}


def computes_in_dtype_of_out(op: OpOverload, functional: OpOverload) -> bool:
    """Factories, sums and products do. Other ops only cast their result to it."""
    if not has_out(op) or "dtype" not in _inputs(functional):
        return False
    return "dtype" not in _inputs(op) or op.overloadpacket.__name__ in _ACCUMULATING


def out_variant(op: OpOverload) -> OpOverload:
    others = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next(other for other in others if has_out(other) and functional_variant(other) is op)


@functools.cache
def functional_variant(op: OpOverload) -> OpOverload | None:
    """The op that returns what an in-place or `out=` op writes."""
    name = op.overloadpacket.__name__
    if has_out(op):
        names = [name]
    elif name.startswith("__i"):
        names = ["__" + name[3:]]
    else:
        names = [name[:-1] + "_functional", name[:-1]] if name.endswith("_") else []
    for packet in filter(None, (getattr(getattr(torch.ops, op.namespace), each, None) for each in names)):
        others = [getattr(packet, overload) for overload in packet.overloads()]
        found = [x for x in others if not written_arguments(x) and counterparts(op, x) is not None]
        if found:
            return min(found, key=lambda other: len(arguments_of(other)))
    return None
