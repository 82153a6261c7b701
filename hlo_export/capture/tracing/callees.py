"""What runs when the model's code calls a function.

A function of the model's gets its hooks. A few of Python's get a version that keeps stand-ins. Any other
cannot be looked into, so it is handed nothing that the trace has put off.
"""

from __future__ import annotations

import collections
import enum
import functools
import logging
import operator
import re
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from hlo_export.capture.internals import CHECK_PREFIX, SUBMODULE_TABLE, torch_assert
from hlo_export.capture.places import MEMOISED
from hlo_export.capture.tracing import deferred, keys, lists, literals, memoised, numpy_calls, randomness
from hlo_export.capture.tracing.call_log import unlogged
from hlo_export.capture.tracing.frames import is_model_file, is_our_file
from hlo_export.capture.tracing.numbers import Number, plain
from hlo_export.capture.tracing.python_functions import conversion_for, inspection_for
from hlo_export.capture.tracing.tensors import Traced
from hlo_export.capture.tracing.unknown import Unknown
from lowering.aten.internals import pytree

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer

_TAKE_A_KEY = frozenset("get pop setdefault discard remove move_to_end __getitem__ __contains__".split())
_STORE_A_KEY = frozenset({"add", "__setitem__"})
_COMBINE_SETS = frozenset(
    "union intersection difference symmetric_difference isdisjoint issubset issuperset copy".split()
)
_REGISTER_A_NAME = ("register_buffer", "register_parameter", "add_module")
_NAME_AN_ATTRIBUTE = (getattr, hasattr, setattr, delattr)
_HASH_THEIR_ITEMS = (set, frozenset, dict, collections.OrderedDict, collections.Counter)
_NUMERIC_MODULES = frozenset("numpy math cmath statistics decimal fractions json".split())
_PADDED_FIELD = re.compile(r"\{\w*(![rsa])?:")
_ORDER = (sorted, min, max)
_IGNORE_ORDER = (len, sorted, min, max, sum, any, all, bool)

# These only keep or print their arguments, take symbolic tests as they are, or look at the caller's frame.
_LEFT_ALONE = (
    print,
    warnings.warn,
    str,
    repr,
    format,
    callable,
    next,
    torch.autograd.profiler.record_function,
)
_LEFT_ALONE += (super, locals, globals, vars, dir, exec, sys._getframe)  # type: ignore[assignment]
_LEFT_ALONE += (torch_assert, torch.cond, torch.tensor, torch.as_tensor, torch.full)  # type: ignore[assignment]
_METHODS_LEFT_ALONE = frozenset("append appendleft extend insert clear format join write new_tensor".split())


def _is_one_of(callee: Any, functions: tuple[Any, ...]) -> bool:
    return id(callee) in map(id, functions)


def _is_method(callee: Any, kind: type, name: str) -> bool:
    is_builtin = type(callee) is types.BuiltinMethodType
    return is_builtin and callee.__name__ == name and isinstance(callee.__self__, kind)


def _is_numeric(callee: Any) -> bool:
    if isinstance(callee, torch.nn.Module) or conversion_for(callee):
        return False
    return callee is pow or str(getattr(callee, "__module__", "")).partition(".")[0] in _NUMERIC_MODULES


def replacement(tracer: Tracer, callee: Any) -> Any:
    """Return the function to call in place of `callee`, which is most often `callee` itself."""
    function = callee.__func__ if type(callee) is types.MethodType else callee
    if type(function) is types.FunctionType:
        if is_model_file(function.__code__.co_filename):
            tracer.patches.instrument(function)
            return callee
        if is_our_file(function.__code__.co_filename):
            return callee
    if (symbolic := lists.function_for(tracer, callee)) is not None:
        return functools.partial(_call_on_sequences, tracer, symbolic, callee)
    return _other_replacement(tracer, callee)


def _call_on_sequences(tracer: Tracer, symbolic: Any, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (result := symbolic(tracer, *args, **kwargs)) is not NotImplemented:
        return result
    return _other_replacement(tracer, callee)(*args, **kwargs)


def _other_replacement(tracer: Tracer, callee: Any) -> Any:
    function = callee.__func__ if type(callee) is types.MethodType else callee
    if callee is super or not callable(callee) or issubclass(type(callee), Unknown):
        return callee
    if type(callee) is types.MethodWrapperType and callee.__name__ == "__getattribute__":
        return callee  # transformers' configs come here for each attribute
    if type(function) is MEMOISED:
        tracer.exploration.skip_in_logs(function.__wrapped__)
        return functools.partial(memoised.call, tracer, callee, replacement(tracer, function.__wrapped__))
    if found := inspection_for(callee) or _on_keys(tracer, callee) or randomness.replacement(tracer, callee):
        return found
    if callee is map or callee is filter:
        return functools.partial(_call_on_items, tracer, callee)
    if _is_one_of(callee, _ORDER) or _is_method(callee, list, "sort"):
        return functools.partial(_call_ordering, tracer, callee)
    if _is_method(callee, str, "format") and _PADDED_FIELD.search(callee.__self__):
        return functools.partial(tracer.texts.format, callee.__self__)
    if _is_numeric(callee):
        return functools.partial(_call_numeric, tracer, callee)
    if type(callee) is functools.partial:
        return functools.partial(replacement(tracer, callee.func), *callee.args, **callee.keywords)
    if literals.is_legacy_constructor(callee):
        return functools.partial(
            literals.legacy_tensor, callee, functools.partial(_call_opaque, tracer, callee)
        )
    if callee is eval:
        return functools.partial(_eval, tracer)
    if callee is torch.cond:
        return _cond
    if tracer.has_deferred and not _takes_deferred(callee):
        return functools.partial(_call_opaque, tracer, callee)
    return conversion_for(callee) or callee


def _takes_deferred(callee: Any) -> bool:
    name = getattr(callee, "__name__", "")
    if isinstance(callee, torch.nn.Module):
        code = getattr(type(callee).forward, "__code__", None)
        return code is not None and is_model_file(code.co_filename)
    if isinstance(callee, type):
        file = getattr(sys.modules.get(callee.__module__), "__file__", None)
        if issubclass(callee, BaseException) or (file and is_model_file(file)):
            return True
    if name in _METHODS_LEFT_ALONE and getattr(callee, "__self__", None) is not None:
        return True
    is_check = (
        isinstance(name, str) and name.startswith(CHECK_PREFIX) and callee is getattr(torch, name, None)
    )
    return is_check or _is_one_of(callee, _LEFT_ALONE)


def _call_opaque(tracer: Tracer, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function without hooks, on arguments in which nothing is put off."""
    owner = getattr(callee, "__self__", None)
    if (
        isinstance(owner, logging.Logger | logging.LoggerAdapter)
        or getattr(callee, "__module__", "") == "logging"
    ):
        return callee(*(0 if isinstance(x, Unknown) else x for x in args), **kwargs)
    if (unknown := deferred.unknown_argument(callee, [*args, *kwargs.values(), owner])) is not None:
        return unknown.passed_to(callee, kwargs, args)
    if isinstance(owner, (str, list, tuple, set, frozenset)):
        settled = deferred.with_plain_keys(tracer, deferred.settled(tracer, owner))
        if settled is not owner:  # otherwise it may be a base class's method, from `super()`
            callee = getattr(settled, callee.__name__)
    if callee is len:  # which sees no members
        args = tuple(deferred.settled(tracer, x) if isinstance(x, str) else x for x in args)
    else:
        args, kwargs = deferred.settled(tracer, (args, kwargs))
    if not _is_one_of(callee, _IGNORE_ORDER):
        sees_hashes = isinstance(owner, set | frozenset)
        args = tuple(_in_true_order(tracer, x, sees_hashes) for x in args)
    return (conversion_for(callee) or callee)(*args, **kwargs)


def _in_true_order(tracer: Tracer, value: Any, sees_hashes: bool) -> Any:
    if sees_hashes or (isinstance(value, set | frozenset) and len(value) > 1):
        return deferred.with_plain_keys(tracer, value)
    return value


def _call_on_items(tracer: Tracer, callee: Any, function: Any, /, *sources: Any, **options: Any) -> Any:
    """Call `map` or `filter`. What is put off when they call `function` is not known yet."""

    def call(*items: Any) -> Any:
        return replacement(tracer, function)(*items)

    sources = tuple(_iterable(tracer, source) for source in sources)
    return callee(None if function is None else call, *sources, **options)


def _iterable(tracer: Tracer, source: Any) -> Any:
    if not tracer.has_deferred:
        return source
    if not isinstance(source, tuple):
        deferred.read_if_unknown(source)
    if isinstance(source, str):
        return deferred.settled(tracer, source)
    return _in_true_order(tracer, source, sees_hashes=False)


def _call_ordering(tracer: Tracer, callee: Any, /, *args: Any, **options: Any) -> Any:
    """Call `sorted` or the like, whose items and keys may become text with tokens only while it runs."""
    if len(args) == 1 and isinstance(args[0], Iterator):
        args = (list(args[0]),)
    if (key := options.get("key")) is not None:
        options["key"] = lambda item: deferred.settled(tracer, replacement(tracer, key)(item))
    if tracer.has_deferred:
        return _call_opaque(tracer, callee, *args, **options)
    return (conversion_for(callee) or callee)(*args, **options)


def _call_numeric(tracer: Tracer, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function of NumPy or of Python's library. If it cannot take stand-ins, it gets plain numbers."""
    if numpy_calls.takes(callee, args, kwargs):
        return numpy_calls.call(tracer, callee, args, kwargs)
    try:
        if tracer.has_deferred:
            return _call_opaque(tracer, callee, *args, **kwargs)
        return callee(*args, **kwargs)
    except (TypeError, AttributeError):
        given = list(deferred.nested_members((args, kwargs)))
        if not any(isinstance(x, Number) for x in given) or any(isinstance(x, Iterator) for x in given):
            raise
    args, kwargs = pytree.tree_map(_with_plain_numbers, (args, kwargs))
    return callee(*args, **kwargs)


def _with_plain_numbers(value: Any) -> Any:
    return torch.Size(map(plain, value)) if isinstance(value, torch.Size) else plain(value)


def _eval(tracer: Tracer, source: Any, /, *scopes: Any, **named: Any) -> Any:
    if not (scopes or named):
        scopes = sys._getframe(1).f_globals, sys._getframe(1).f_locals
    return eval(deferred.settled(tracer, source), *scopes, **named)


def _cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Any = ()) -> Any:
    """A test on sizes is a guard, so that what each side needs of the sizes binds only there."""
    if isinstance(pred, bool):
        return _cond_branch(true_fn if pred else false_fn, operands)
    return torch.cond(pred, true_fn, false_fn, operands)


@unlogged
def _cond_branch(function: Callable[..., Any], operands: Any) -> Any:
    return function(*operands)


# Functions that hash a key


def read_presence(value: Any) -> None:
    """The model asks whether an entry exists, and `value` is what the entry holds."""
    if isinstance(value, Unknown):
        value.read_identity()


def _on_keys(tracer: Tracer, callee: Any) -> Callable[..., Any] | None:
    if _is_one_of(callee, _NAME_AN_ATTRIBUTE):
        return functools.partial(_by_attribute_name, tracer, callee)
    if _is_one_of(callee, _HASH_THEIR_ITEMS):
        return functools.partial(_with_items, tracer, callee, set() if callee is frozenset else callee())
    owner, name = getattr(callee, "__self__", None), getattr(callee, "__name__", "")
    if name == "fromkeys" and issubclass(type(owner), type):
        return lambda items, *value: callee(keys.distinct(tracer, items), *value)
    if callee is operator.contains or callee is operator.getitem:
        return functools.partial(_by_operator, tracer, callee)
    if issubclass(type(callee), enum.EnumType):
        return functools.partial(_by_own_key, tracer, callee, [member.value for member in callee])
    if name in _REGISTER_A_NAME and issubclass(type(owner), torch.nn.Module) and tracer.texts:
        return functools.partial(_by_own_key, tracer, callee, dir(owner))
    if owner is None or not issubclass(type(owner), keys.KEYED):
        return None
    if name in _TAKE_A_KEY or name in _STORE_A_KEY:
        return functools.partial(_with_key, tracer, callee)
    if isinstance(owner, set | frozenset) and name in _COMBINE_SETS:
        return functools.partial(_with_sets, tracer, callee)
    if name == "update" and isinstance(owner, dict | set):
        return functools.partial(_with_items, tracer, callee, owner)
    return None


def _with_key(tracer: Tracer, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not args:
        return method(**kwargs) if not tracer.has_deferred else _call_opaque(tracer, method, **kwargs)
    container = method.__self__
    if method.__name__ not in _STORE_A_KEY and (unknown := keys.unknown_entry(tracer, container)) is not None:
        return unknown
    return method(keys.own_key(tracer, keys.known_keys(container), args[0]), *args[1:], **kwargs)


def _by_operator(tracer: Tracer, callee: Any, container: Any, key: Any, /) -> Any:
    if isinstance(container, keys.KEYED):
        return _with_key(tracer, getattr(container, f"__{callee.__name__}__"), key)
    return _call_opaque(tracer, callee, container, key)


def _by_own_key(tracer: Tracer, callee: Any, known: list[Any], /, *args: Any, **kwargs: Any) -> Any:
    return callee(*(keys.own_key(tracer, known, key) for key in args[:1]), *args[1:], **kwargs)


def _with_sets(tracer: Tracer, method: Any, /, *others: Any) -> Any:
    known, aligned = list(method.__self__), []
    for other in others:
        aligned.append(list(keys.aligned(tracer, known, other)))
        known += aligned[-1]
    return method(*aligned)


def _with_items(tracer: Tracer, callee: Any, container: Any, /, *sources: Any, **named: Any) -> Any:
    if len(sources) > 1:
        sources = ([item for source in sources for item in source],)
    return callee(*(keys.merged(tracer, container, source) for source in sources), **named)


def _by_attribute_name(tracer: Tracer, callee: Any, owner: Any, name: Any, /, *rest: Any) -> Any:
    if issubclass(type(owner), Unknown):
        owner.read()
    if tracer.texts and isinstance(name, str):
        name = keys.own_key(tracer, {*dir(owner), *getattr(owner, SUBMODULE_TABLE, ())}, name)
    if (
        issubclass(type(owner), Number | Traced)
        and callee in (getattr, hasattr)
        and not owner.has_attribute(name)
    ):
        owner = owner.kind() if isinstance(owner, Number) else torch.Tensor  # which lacks it too
    if callee is getattr and name == "__class__":
        return inspection_for(type)(owner)  # type: ignore[misc]
    if callee is hasattr and tracer.has_deferred:
        read_presence(getattr(owner, name, None))
    return callee(owner, name, *rest)
