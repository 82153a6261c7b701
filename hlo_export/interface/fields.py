"""Mappings, dataclasses, namespaces and distributions: reading their fields, and making one with others."""

import argparse
import collections
import contextlib
import dataclasses
import sys
import types
from collections.abc import Mapping
from typing import Any

from hlo_export.errors import CaptureError

_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_SHAPES = ("_batch_shape", "_event_shape")  # the attributes of a distribution that hold a `torch.Size`


@dataclasses.dataclass(frozen=True)
class Form:
    """A record without the values of its fields."""

    kind: type
    keys: tuple[Any, ...]
    example: Any = dataclasses.field(compare=False, repr=False)


def _is_distribution(kind: type) -> bool:
    distributions = sys.modules.get("torch.distributions")
    return distributions is not None and issubclass(kind, distributions.Distribution)


def has_only_attributes(kind: type) -> bool:
    """Whether an instance is a record that consists of its attributes."""
    is_record = dataclasses.is_dataclass(kind) or issubclass(kind, _NAMESPACES) or _is_distribution(kind)
    return is_record and not issubclass(kind, Mapping)


def fields_of(value: Any) -> dict[Any, Any] | None:
    """Return None if `value` is no record. What `__post_init__` adds to a dataclass is a field too."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if not has_only_attributes(type(value)):
        return None
    attributes = attributes_of(value)
    if _is_distribution(type(value)):
        return {name: tuple(held) if name in _SHAPES else held for name, held in attributes.items()}
    declared = [each.name for each in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    return {name: attributes[name] for name in declared if name in attributes} | attributes


def attributes_of(value: Any) -> dict[str, Any]:
    """Return those in its slots too."""
    found: dict[str, Any] = {}
    for kind in reversed(type(value).__mro__):
        for name, member in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(member, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    found[name] = member.__get__(value)
    return found | getattr(value, "__dict__", {})


def with_attributes(kind: Any, attributes: Mapping[str, Any]) -> Any:
    """It calls no `__init__` or `__post_init__`, which would do their work a second time."""
    record = kind.__new__(kind)
    for name, value in attributes.items():
        if name in _SHAPES and _is_distribution(kind):
            value = sys.modules["torch"].Size(value)
        object.__setattr__(record, name, value)
    return record


def with_fields(example: Any, fields: dict[Any, Any]) -> Any:
    """Return a record of the class of `example`, which holds `fields` and is otherwise like it."""
    if not isinstance(example, Mapping):
        return with_attributes(type(example), fields)
    for make in (_copy_with_items, lambda example, items: type(example)(items)):
        with contextlib.suppress(Exception):
            if _has_items(record := make(example, dict(fields)), fields):
                return record
    raise CaptureError(
        f"the example inputs hold a {type(example).__name__}, which cannot be made with other values\n"
        "  fix: pass a dict"
    )


def _has_items(value: Any, items: Mapping[Any, Any]) -> bool:
    if not isinstance(value, Mapping) or list(value) != list(items):
        return False
    return all(value[key] is item for key, item in items.items())


def _copy_with_items(example: Any, items: dict[Any, Any]) -> Any:
    """A Mapping is a dict or wraps one, and may show its items as attributes too."""
    old, attributes = dict(example.items()), attributes_of(example)
    for name, held in attributes.items():
        if name in old and held is old[name]:
            attributes[name] = items[name]
        elif _has_items(held, old):
            attributes[name] = with_fields(held, items)
    if isinstance(example, collections.defaultdict):
        attributes["default_factory"] = example.default_factory
    record = with_attributes(type(example), attributes)
    if isinstance(example, dict):
        base: Any = collections.OrderedDict if isinstance(example, collections.OrderedDict) else dict
        for key, item in items.items():
            base.__setitem__(record, key, item)
    if getattr(example, "__dict__", None) is example:
        object.__setattr__(record, "__dict__", record)
    return record
