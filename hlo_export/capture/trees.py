"""Flattening arguments and results, whose records pytree need not know.

Their classes are not registered, since the model's own use of pytree would then change.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from hlo_export.capture.tracing.unknown import Unknown
from hlo_export.errors import CaptureError
from hlo_export.interface.fields import Form, attributes_of, fields_of, with_fields
from lowering.aten.internals import pytree


@dataclasses.dataclass
class _Record:
    """What pytree flattens in place of a record. It unflattens to a record again."""

    form: Form
    values: list[Any]


def _rebuilt(values: Any, form: Form) -> Any:
    return with_fields(form.example, dict(zip(form.keys, values, strict=True)))


pytree.register_pytree_node(_Record, lambda record: (record.values, record.form), _rebuilt)


def _is_record(leaf: Any) -> bool:
    """A stand-in for a value of the model's may be a dataclass too."""
    return not isinstance(leaf, Unknown) and fields_of(leaf) is not None


def flatten(value: Any, is_leaf: Callable[[Any], bool] = lambda x: False) -> tuple[list[Any], Any]:
    """As `pytree.tree_flatten`."""

    def as_node(leaf: Any) -> Any:
        if not _is_record(leaf) or is_leaf(leaf):
            return leaf
        fields = fields_of(leaf) or {}
        values = pytree.tree_map(as_node, list(fields.values()), is_leaf=is_leaf)
        return _Record(Form(type(leaf), tuple(fields), leaf), values)

    leaves, structure = pytree.tree_flatten(value, is_leaf=is_leaf)
    if not any(map(_is_record, leaves)):
        return leaves, structure
    return pytree.tree_flatten(pytree.tree_unflatten(map(as_node, leaves), structure), is_leaf=is_leaf)


def leaves(value: Any) -> list[Any]:
    return flatten(value)[0]


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    found, structure = flatten(value)
    return pytree.tree_unflatten(map(function, found), structure)


def cloned(value: Any) -> Any:
    """Return `value` with a copy of each tensor."""
    return mapped(lambda x: x.clone() if torch.is_tensor(x) else x, value)


def with_dicts(value: Any) -> Any:
    """Return `value` with a dict in place of each record that pytree does not know."""

    def as_dict(leaf: Any) -> Any:
        fields = fields_of(leaf)
        return leaf if fields is None else with_dicts(fields)

    return pytree.tree_map(as_dict, value)


def require_no_other_tensors(value: Any) -> None:
    """A tensor beside the items of a Mapping would be no input, and keep the example's values for good."""
    for record in pytree.tree_leaves(value):
        if (fields := fields_of(record)) is not None:
            require_no_other_tensors(fields)
            known = set(map(id, leaves(fields)))
            for name, held in attributes_of(record).items():
                if any(torch.is_tensor(x) and id(x) not in known for x in pytree.tree_leaves(held)):
                    raise CaptureError(
                        f"the example inputs hold a {type(record).__name__} with a tensor in .{name}, "
                        "which is none of its items\n  fix: make it an item, or another argument"
                    )
