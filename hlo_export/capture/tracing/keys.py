"""Stand-ins as the keys of dicts and sets.

A lookup compares the key with each of the container's own, and takes a branch for each that it may equal.
If it equals none, it is stored with a hash that all such keys share, so that a cache needs no plain number.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import TYPE_CHECKING, Any

import torch

from hlo_export.capture.places import PLAIN, parts_of_key
from hlo_export.capture.tracing.numbers import Bool, Number, combine, is_number, plain
from hlo_export.capture.tracing.unknown import Unknown
from shape_inference import any_of

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer

KEYED = (Mapping, Set, torch.nn.ModuleDict, torch.nn.ParameterDict)


def is_symbolic(tracer: Tracer, key: Any) -> bool:
    if type(key) not in PLAIN and (parts := parts_of_key(key)) is not None:
        return any(is_symbolic(tracer, part) for part in parts)
    if isinstance(key, Unknown):
        key.read()
    return isinstance(key, Number) or tracer.texts.is_unresolved(key)


def unknown_entry(tracer: Tracer, container: Iterable[Any]) -> Unknown | None:
    """Return what any lookup gives, if earlier calls may have left other keys in `container`."""
    if not tracer.has_symbolic_keys:
        return None
    return next((key.entry() for key in container if isinstance(key, Unknown)), None)


def equality(tracer: Tracer, left: Any, right: Any) -> Any:
    """Return `left == right` as a bool or a stand-in for one, with a single test for all parts of a tuple."""
    pairs = _numbers_to_compare(tracer, left, right)
    if pairs is None:
        return False
    result: Any = True
    for pair in pairs:
        outcome = combine("eq", *pair)
        if outcome is False:
            return False
        result = outcome if result is True else _both(result, outcome)
    return result


def _both(first: Any, second: Any) -> Any:
    return first & second if isinstance(first, Bool) else bool(first) and second


def _numbers_to_compare(tracer: Tracer, left: Any, right: Any) -> list[tuple[Any, Any]] | None:
    """Return the pairs with a stand-in on which equality depends, or None if the rest differs already."""
    if left is right:
        return []
    if isinstance(left, tuple) and isinstance(right, tuple):
        if len(left) != len(right):
            return None
        pairs = []
        for parts in zip(left, right, strict=True):
            if (found := _numbers_to_compare(tracer, *parts)) is None:
                return None
            pairs += found
        return pairs
    if isinstance(left, frozenset) and isinstance(right, frozenset):
        is_within = all(is_among(tracer, right, each) for each in left)
        return [] if is_within and len(left) == len(right) else None
    if type(left) is type(right) and (fields := parts_of_key(left)) is not None:
        return _numbers_to_compare(tracer, tuple(fields), tuple(parts_of_key(right) or ()))
    if isinstance(left, str) and isinstance(right, str):
        is_plain = not (is_symbolic(tracer, left) or is_symbolic(tracer, right))
        return ([] if left == right else None) if is_plain else tracer.texts.equations(left, right)
    numbers = [x for x in (left, right) if isinstance(x, Number)]
    if numbers:
        # One from another trace is in a cache that the export cannot reach.
        are_comparable = is_number(left) and is_number(right) and all(x.tracer is tracer for x in numbers)
        return [(left, right)] if are_comparable else None
    return [] if not isinstance(left, torch.Tensor) and left == right else None


def _candidates(tracer: Tracer, keys: Iterable[Any], key: Any) -> list[Any]:
    """Return those of `keys` that a plain lookup cannot compare with `key`."""
    return [each for each in keys if is_symbolic(tracer, each) or is_symbolic(tracer, key)]


def own_key(tracer: Tracer, keys: Iterable[Any], key: Any) -> Any:
    """Return the one of `keys` that equals `key` on this path, or else `key` in a form that can be hashed."""
    if not (tracer.has_symbolic_keys or is_symbolic(tracer, key)):
        return key
    for each in _candidates(tracer, keys, key):
        if equality(tracer, each, key):
            return each
    return _hashable(tracer, key)


def is_among(tracer: Tracer, keys: Iterable[Any], key: Any) -> bool:
    """Return `key in keys` for a symbolic key, with a single test however many keys there are."""
    conditions = []
    for each in keys:
        is_symbolic(tracer, each)  # which reads the unknown rest of a container
        outcome = equality(tracer, each, key)
        if isinstance(outcome, Bool):
            conditions.append(outcome.condition)
        elif outcome:
            return True
    return tracer.b.decide(any_of(*conditions))


def distinct(tracer: Tracer, keys: Iterable[Any], known: Iterable[Any] = ()) -> list[Any]:
    """Return `keys` for a new or growing container, with one object for those that are equal."""
    keys = list(keys)
    seen = list(known)
    if not any(is_symbolic(tracer, key) for key in (*keys, *seen)):
        return keys
    tracer.has_deferred = tracer.has_symbolic_keys = True
    result = []
    for key in keys:
        result.append(own_key(tracer, seen, key))
        if not any(result[-1] is each for each in seen):
            seen.append(result[-1])
    return result


def aligned(tracer: Tracer, container: Any, other: Any) -> Any:
    """Return `other` with the very keys of `container` for equal ones, so that Python can combine the two."""
    if not isinstance(other, Iterable) or isinstance(other, str | torch.Tensor):
        return other
    old = list(other)
    new = distinct(tracer, old, container)
    if all(map(operator.is_, old, new)):
        return iter(old) if isinstance(other, Iterator) else other
    if not isinstance(other, dict):
        return frozenset(new) if isinstance(other, frozenset) else set(new)
    result = other.copy()
    result.clear()
    for key, value in zip(new, other.values(), strict=True):
        result[key] = value
    return result


def _hashable(tracer: Tracer, key: Any) -> Any:
    if not is_symbolic(tracer, key):
        return key
    tracer.has_deferred = tracer.has_symbolic_keys = True
    if parts_of_key(key) is not None:
        return with_parts(key, lambda part: _hashable(tracer, part))
    if isinstance(key, Bool):
        return plain(key)
    return key.as_key() if isinstance(key, Number) else key


def with_parts(key: Any, change: Callable[[Any], Any]) -> Any:
    """Return a compound key with each of its parts changed."""
    if isinstance(key, tuple | frozenset):
        return like(key, list(map(change, key)))
    key = copy.copy(key)
    for each in dataclasses.fields(key):
        object.__setattr__(key, each.name, change(getattr(key, each.name)))
    return key


def like(original: Any, items: list[Any]) -> Any:
    """Return `items` as the same kind of tuple or frozen set."""
    return getattr(type(original), "_make", type(original))(items)


def known_keys(container: Iterable[Any]) -> list[Any]:
    """Return the keys that a store may replace. It does not matter to it what else the container holds."""
    return [key for key in container if not isinstance(key, Unknown)]


def merged(tracer: Tracer, container: Any, source: Any) -> Any:
    """Return what `container` is updated with, its keys made distinct from each other and the container's."""
    known = known_keys(container)
    if not isinstance(container, dict) or isinstance(container, collections.Counter):
        return source if isinstance(source, Mapping) else distinct(tracer, source, known)
    if isinstance(source, Mapping) and not tracer.has_deferred:
        return source
    pairs = [(key, source[key]) for key in source.keys()] if hasattr(source, "keys") else list(source)  # noqa: SIM118
    pairs = list(map(tuple, pairs))
    own = distinct(tracer, [key for key, _ in pairs], known)
    return dict(zip(own, (value for _, value in pairs), strict=True))
