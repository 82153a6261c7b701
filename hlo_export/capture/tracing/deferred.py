"""Settling what the trace has put off, before code that has no hooks gets to look at it.

Four things are put off: text with tokens, a test on values, the hashes of keys, and an `Unknown`. They can
exist only once `Tracer.has_deferred` is set, so a model that has none pays nothing for them.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from hlo_export.capture.places import parts_of_key
from hlo_export.capture.tracing import keys
from hlo_export.capture.tracing.numbers import Number, plain
from hlo_export.capture.tracing.unknown import Unknown

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer

CONTAINERS = (list, tuple, collections.deque, set, frozenset, dict)
_MOST_DEPTH = 8  # also ends the walk of a container that holds itself


def members(value: Any) -> list[Any]:
    """Return what a built-in container holds, keys included, without calling a subclass's methods."""
    if isinstance(value, dict):
        return [*dict.keys(value), *dict.values(value)]
    kind: Any = next((kind for kind in CONTAINERS if isinstance(value, kind)), None)
    return list(kind.__iter__(value)) if kind else []


def nested_members(value: Any, depth: int = 0) -> Iterator[Any]:
    yield value
    if depth < _MOST_DEPTH and isinstance(value, CONTAINERS):
        for member in members(value):
            yield from nested_members(member, depth + 1)


def find_unknown(*values: Any) -> Unknown | None:
    return next((x for x in nested_members(values) if isinstance(x, Unknown)), None)


def unknown_argument(function: Any, arguments: Sequence[Any]) -> Unknown | None:
    """Return one that a function without hooks may look at."""
    found = (x for x in nested_members(tuple(arguments)) if isinstance(x, Unknown))
    return next((x for x in found if x.is_seen_by(function, arguments)), None)


def unknown_entry(container: Any) -> Unknown | None:
    """Return what stands for the length and each item of a container, if those are not known."""
    unknown = (each for each in members(container) if isinstance(each, Unknown) and each.hides_length)
    return next((each.entry() for each in unknown), None)


def read_if_unknown(value: Any) -> None:
    """Read `value` if it is unknown, or is a container whose length or keys are."""
    for each in (value, *members(value)):
        if isinstance(each, Unknown) and each.hides_length:
            each.read()


def settled(tracer: Tracer, value: Any, depth: int = 0) -> Any:
    """Return `value` with plain text and bools. A mutable container is settled in place."""
    if tracer.texts.is_unresolved(value):
        return tracer.texts.resolved(value)
    if isinstance(value, torch.SymBool):
        return bool(value)
    if depth == _MOST_DEPTH or not isinstance(value, CONTAINERS):
        return value
    old = members(value)
    new = [settled(tracer, member, depth + 1) for member in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    return _refilled(tracer, value, new)


def with_plain_keys(tracer: Tracer, value: Any, depth: int = _MOST_DEPTH) -> Any:
    """Return `value` with true hashes for the keys of its sets and dicts, on which a set's order depends."""
    for member in members(value) if depth else ():
        if not isinstance(member, frozenset):  # which cannot be changed in place
            with_plain_keys(tracer, member, depth - 1)
    if not isinstance(value, set | frozenset | dict):
        return value
    items = members(value)
    count = len(value)
    if not any(keys.is_symbolic(tracer, key) for key in items[:count]):
        return value
    if not isinstance(value, dict):  # in the order in which they were added, which decides between collisions
        items.sort(key=lambda key: max(getattr(x, "key_order", 0) for x in nested_members(key)))
    items[:count] = [_plain_key(tracer, key) for key in items[:count]]
    return _refilled(tracer, value, items)


def _plain_key(tracer: Tracer, key: Any) -> Any:
    if parts_of_key(key) is not None:
        return keys.with_parts(key, lambda part: _plain_key(tracer, part))
    return plain(key) if isinstance(key, Number) else settled(tracer, key)


def _refilled(tracer: Tracer, container: Any, items: list[Any]) -> Any:
    """`items` are in the order of `members`."""
    if isinstance(container, tuple | frozenset):
        return keys.like(container, items)
    container.clear()
    if isinstance(container, dict):
        count = len(items) // 2
        for key, value in zip(items[:count], items[count:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)
    return container
