"""The ways in which Python can observe a stand-in, each with the one mechanism that answers it.

An answer is exact, or it becomes a guard of the path, or it is refused. It is never a likely one.

| Observation | Answered by |
|---|---|
| arithmetic, comparison, truth | the stand-in's own methods, in `numbers.py` and `tensors.py` |
| conversion, as by `int`, `len`, `math` or NumPy | `python_functions.py`, or else a path for each value |
| hashing | the hooks on lookups here, with `keys.py`, or else a path for each value |
| identity | `identity` and `none` here |
| type and attributes | `type`, `isinstance` and `hasattr` in `python_functions.py`, and `class_of` here |
| text | tokens from `text.py`, which `equality`, `contents` and the lookups resolve |
| memory and the buffer protocol | `tensors.py`, which refuses |
| length and items, where their number is a size | `sequences.py`, `rows.py` and `lists.py` |
| exceptions | `handlers.py`, and `handler` here |

Each hook gets the operands of one instruction, and returns those that the instruction then takes.
"""

from __future__ import annotations

import collections
import functools
import operator
import sys
from collections.abc import Callable, Iterator, KeysView, Mapping, Sequence, Set, ValuesView
from typing import TYPE_CHECKING, Any

import torch

from hlo_export.capture.tracing import callees, deferred, keys, rows, sequences, text
from hlo_export.capture.tracing.handlers import Probe
from hlo_export.capture.tracing.numbers import Int, Number, combine, kind_of
from hlo_export.capture.tracing.python_functions import conversion_for
from hlo_export.capture.tracing.signals import Signal, running
from hlo_export.capture.tracing.tensors import Traced
from hlo_export.capture.tracing.unknown import Unknown
from hlo_export.capture.tracing.watcher import paused
from shape_inference import all_of, le

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer

Operands = Sequence[Any]

MODEL_HOOKS: dict[str, Callable[..., Operands]] = {}
# PyTorch's own code knows of symbolic numbers, and needs only that `len`, `int` and `math` keep them.
TORCH_HOOKS: dict[str, Callable[..., Operands]] = {"call": lambda callee: [conversion_for(callee) or callee]}

_SHARED_INTS = range(-5, 257)  # CPython has one object for each
_SETS = (set, frozenset, KeysView)
_SEARCHED = (list, tuple, collections.deque, ValuesView)
_STAND_INS = (Traced, Unknown, torch.SymInt, torch.SymBool)
_POSITIONAL = (list, tuple, torch.nn.ModuleList, torch.nn.Sequential, torch.nn.ParameterList)
_PLAIN_TENSOR = torch.empty(0)


def _hook(kind: str, only_if_deferred: bool = False) -> Callable[[Callable[..., Operands]], Any]:
    """Register a hook. Outside a trace, as in another thread, the operands pass as they are."""

    def register(answer: Callable[..., Operands]) -> Any:
        @functools.wraps(answer)
        def hook(*operands: Any) -> Operands:
            tracer = running.tracer
            if tracer is None or (only_if_deferred and not tracer.has_deferred):
                return operands
            return answer(tracer, *operands)

        MODEL_HOOKS[kind] = hook
        return answer

    return register


@_hook("call")
def call(tracer: Tracer, callee: Any) -> Operands:
    running.tracer = None  # looking at the callee may run the model's code, such as a `__getattribute__`
    try:
        return [callees.replacement(tracer, callee)]
    finally:
        running.tracer = tracer


# Identity and type


@_hook("identity")
def identity(tracer: Tracer, left: Any, right: Any) -> Operands:
    if left is Probe or right is Probe:  # as in `__exit__`
        tracer.b.probe.was_read = True  # type: ignore[union-attr]
    if not (issubclass(type(left), _STAND_INS) or issubclass(type(right), _STAND_INS)):
        return left, right
    for each, other in ((left, right), (right, left)):
        if isinstance(each, Unknown):
            return (each.is_none(), True) if other is None else each.read()
        if isinstance(each, Traced) and isinstance(other, torch.Tensor) and each is not other:
            tracer.read_sharing(each)
    if left is right or kind_of(left) is not kind_of(right):
        return left, right
    if isinstance(left, torch.SymBool) or isinstance(right, torch.SymBool):
        return bool(left), bool(right)
    if kind_of(left) is int and (isinstance(left, Number) or isinstance(right, Number)):
        is_shared = combine("eq", left, right) and _is_in_range(left, _SHARED_INTS)
        return bool(is_shared), True
    return left, right


@_hook("none", only_if_deferred=True)
def none(tracer: Tracer, value: Any) -> Operands:
    return [None if isinstance(value, Unknown) and value.is_none() else value]


@_hook("class")
def class_of(tracer: Tracer, value: Any) -> Operands:
    if isinstance(value, Unknown):
        value.read()
    if isinstance(value, Traced):
        return [_PLAIN_TENSOR]
    return [value if kind_of(value) is type(value) else kind_of(value)()]


@_hook("truth", only_if_deferred=True)
def truth(tracer: Tracer, value: Any) -> Operands:
    if tracer.has_rows and (length := rows.length_of(value)) is not None:
        return [tracer.b.decide(le(1, length))]
    if not isinstance(value, tuple) and (unknown := deferred.unknown_entry(value)) is not None:
        return [unknown]
    return [value]


# Lookups


@_hook("lookup")
def lookup(tracer: Tracer, container: Any, key: Any) -> Operands:
    if tracer.has_rows and rows.length_of(container) is not None:
        with paused():
            return [rows.subscripted(tracer, container, key)], 0
    if isinstance(container, _POSITIONAL) and isinstance(key, Int | Traced):
        deferred.read_if_unknown(container)
        key = _position(tracer, key, len(container))
    if isinstance(container, torch.Tensor):
        return container, sequences.as_index(tracer, key)
    if isinstance(container, tuple):
        return container, key
    if isinstance(container, keys.KEYED):
        if (unknown := keys.unknown_entry(tracer, container)) is not None:
            return [unknown], 0
        return container, keys.own_key(tracer, container, key)
    if tracer.has_deferred and (unknown := deferred.unknown_entry(container)) is not None:
        return [unknown], 0
    if tracer.texts.is_unresolved(container):
        return tracer.texts.resolved(container), key
    return container, key


@_hook("delete")
def delete(tracer: Tracer, container: Any, key: Any) -> Operands:
    rows.read_rows(container)
    return lookup(tracer, container, key)


def _position(tracer: Tracer, index: Any, length: int) -> Any:
    """Return an index into a list, which needs a path only for each value that is in range."""
    if isinstance(index, Traced) and not index.is_floating_point() and index.content.step.count == 1:
        index = index.item()
    if isinstance(index, Int):
        is_in_range = all_of(le(-length, index.size), le(index.size, length - 1))
        tracer.b.require_in_python(is_in_range, IndexError("list index out of range"))
    return index


@_hook("slice", only_if_deferred=True)
def sliced(tracer: Tracer, container: Any, start: Any, stop: Any) -> Operands:
    if rows.length_of(container) is not None:
        return lookup(tracer, container, slice(start, stop))[0][0], None, None
    if not isinstance(container, tuple) and (unknown := deferred.unknown_entry(container)) is not None:
        return unknown, start, stop
    return deferred.settled(tracer, container) if isinstance(container, str) else container, start, stop


@_hook("store")
def store(tracer: Tracer, value: Any, container: Any, key: Any) -> Operands:
    if isinstance(container, torch.Tensor):
        return value, container, sequences.as_index(tracer, key)
    if tracer.has_rows:
        rows.read_rows(container)
    if type(key) is slice and type(container) is list:  # with a step, the lengths must agree
        rows.read_rows(value)
    if isinstance(container, keys.KEYED):
        return value, container, keys.own_key(tracer, keys.known_keys(container), key)
    return value, container, key


@_hook("store_slice", only_if_deferred=True)
def store_slice(tracer: Tracer, container: Any, start: Any, stop: Any) -> Operands:
    rows.read_rows(container)
    return container, start, stop


@_hook("star", only_if_deferred=True)
def star(tracer: Tracer, callee: Any, arguments: Any) -> Operands:
    """A call takes each entry for one argument. Only our `zip` knows better."""
    if callee is not zip:
        rows.read_rows(arguments)
    return callee, arguments


@_hook("membership")
def membership(tracer: Tracer, key: Any, container: Any) -> Operands:
    if type(key) is str and type(container) is dict and not tracer.has_deferred:
        return key, container
    if isinstance(container, str):
        return contents(tracer, key, container)
    if type(container) is range and isinstance(key, Number) and key.kind is int:
        return _is_in_range(key, container), [True]
    if isinstance(container, keys.KEYED):
        if (unknown := keys.unknown_entry(tracer, container)) is not None:
            return bool(unknown), [True]
        if keys.is_symbolic(tracer, key):
            return keys.is_among(tracer, container, key), [True]
        key = keys.own_key(tracer, container, key)
        if tracer.has_deferred and isinstance(container, dict):
            callees.read_presence(dict.get(container, key))
    elif isinstance(container, Iterator):  # whose items may be made from sizes only now
        return any(operator.eq(*equality(tracer, each, key)) for each in container), [True]
    elif isinstance(container, _SEARCHED) and tracer.texts and _has_text(tracer, key, *container):
        return keys.is_among(tracer, container, key), [True]
    return key, container


def _has_text(tracer: Tracer, *values: Any) -> bool:
    return bool(tracer.texts) and any(map(tracer.texts.is_unresolved, deferred.nested_members(values)))


def _is_in_range(number: Any, values: range) -> bool:
    if not values:
        return False
    low, high = sorted((values[0], values[-1]))
    return bool(low <= number <= high and (number - low) % abs(values.step) == 0)


@_hook("new_set")
def new_set(tracer: Tracer, *items: Any) -> Operands:
    return keys.distinct(tracer, items)


@_hook("new_dict")
def new_dict(tracer: Tracer, *keys_and_values: Any) -> Operands:
    result = list(keys_and_values)
    result[::2] = keys.distinct(tracer, result[::2])
    return result


@_hook("add")
def add(tracer: Tracer, key: Any, *rest: Any) -> Operands:
    """The container comes last, after the value if it is a dict."""
    return keys.own_key(tracer, rest[-1], key), *rest


@_hook("update")
def update(tracer: Tracer, source: Any, container: Any) -> Operands:
    if isinstance(container, dict) and not isinstance(source, Mapping):
        return source, container  # which Python refuses
    return keys.merged(tracer, container, source), container


# Text, and the contents of containers


@_hook("equality", only_if_deferred=True)
def equality(tracer: Tracer, left: Any, right: Any) -> Operands:
    if isinstance(left, Unknown) or isinstance(right, Unknown):
        return left, right
    is_mutable = isinstance(left, list | dict | Set) or isinstance(right, list | dict | Set)
    if not is_mutable and _has_text(tracer, left, right):
        return bool(keys.equality(tracer, left, right)), True
    return order(tracer, left, right)


@_hook("contents", only_if_deferred=True)
def contents(tracer: Tracer, *operands: Any) -> Operands:
    """The instruction looks at the characters of a text, or at the members of a container."""
    result = []
    for operand in operands:
        if isinstance(operand, (str, *deferred.CONTAINERS)):
            if (unknown := deferred.find_unknown(operand)) is not None:
                unknown.read()
            operand = deferred.with_plain_keys(tracer, deferred.settled(tracer, operand))
        result.append(operand)
    return result


@_hook("set_operator", only_if_deferred=True)
def set_operator(tracer: Tracer, left: Any, right: Any) -> Operands:
    if isinstance(left, (*_SETS, dict)):
        return left, keys.aligned(tracer, left, right)
    if isinstance(right, KeysView):
        return keys.aligned(tracer, right, left), right
    return left, right


@_hook("order", only_if_deferred=True)
def order(tracer: Tracer, left: Any, right: Any) -> Operands:
    if isinstance(left, _SETS) and isinstance(right, _SETS):
        return set_operator(tracer, left, right)
    return contents(tracer, left, right)


@_hook("keywords", only_if_deferred=True)
def keywords(tracer: Tracer, arguments: Any) -> Operands:
    return [deferred.with_plain_keys(tracer, arguments, depth=0)]


@_hook("loop")
def loop(tracer: Tracer, value: Any) -> Operands:
    value = sequences.iterable(tracer, value)
    return iteration(tracer, value) if tracer.has_deferred else [value]


@_hook("extend", only_if_deferred=True)
def extend(tracer: Tracer, value: Any) -> Operands:
    return iteration(tracer, value) if rows.length_of(value) is None else [value]


@_hook("iteration", only_if_deferred=True)
def iteration(tracer: Tracer, value: Any) -> Operands:
    rows.read_rows(value)
    if isinstance(value, deferred.CONTAINERS) and not isinstance(value, tuple):
        deferred.read_if_unknown(value)
    if isinstance(value, str) or (isinstance(value, set | frozenset) and len(value) > 1):
        return contents(tracer, value)
    return [value]


@_hook("percent")
def percent(tracer: Tracer, left: Any, right: Any) -> Operands:
    if type(left) is not str:
        return left, right
    return text.with_tokens(left, right, functools.partial(_token_for, tracer))


def _token_for(tracer: Tracer, template: str, value: Any) -> str | None:
    """Return a token for `template % value`, if that needs one."""
    if isinstance(value, Number | Traced | Unknown):
        return value.text(template)
    if tracer.texts.is_unresolved(value):
        return tracer.texts.for_value(value, lambda: template % tracer.texts.resolved(value))
    return None


@_hook("format", only_if_deferred=True)
def format_field(tracer: Tracer, value: Any, spec: str) -> Operands:
    if tracer.texts.is_unresolved(spec) or tracer.texts.is_unresolved(value):
        return tracer.texts.format_field(value, spec), ""
    return value, spec


# Exceptions


@_hook("handler")
def handler(tracer: Tracer, operand: Any) -> Operands:
    """An `except` clause is about to look at an exception."""
    if isinstance(error := sys.exception(), Signal):
        raise error
    return [operand]


@_hook("except")
def except_clause(tracer: Tracer, classes: Any) -> Operands:
    """A probe is of many classes, so a clause for one of them may not be the clause for the true error."""
    error = sys.exception()
    if isinstance(error, Probe) and isinstance(error, classes) and not issubclass(Exception, classes):
        error.was_read = True
    return handler(tracer, classes)
