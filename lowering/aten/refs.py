"""Mutable tensors and their views, over values that never change."""

from __future__ import annotations

import itertools
from typing import Any

from lowering.ir import Tensor, Unsupported
from lowering.library.views import View, write_through

_NESTED = (list, tuple, dict)  # tested by type, since `isinstance` also asks a stand-in for its `__class__`


class Ref:
    """A PyTorch tensor. A view is computed again from its parent once that has changed."""

    next_serial = itertools.count().__next__

    def __init__(self, value: Tensor, parent: Ref | None = None, view: View | None = None) -> None:
        self._value, self.parent, self._view = value, parent, view
        self._base = parent.read() if parent else None  # what `_value` is a view of
        self._writes = 0
        self.serial = Ref.next_serial()
        self._resizes: int = parent._resizes if parent else 0  # for a view, those before it was taken

    @property
    def root(self) -> Ref:
        ref = self
        while ref.parent:
            ref = ref.parent
        return ref

    @property
    def writes(self) -> int:
        """How often its memory was written."""
        return self.root._writes

    @property
    def written(self) -> bool:
        return self.root._writes > 0

    def detach(self) -> None:
        """Make a copy of what was taken for a view."""
        self._value, self.parent = self.read(), None

    def alias(self) -> Ref:
        """Return a view of all of it."""
        return Ref(self.read(), self, lambda base: base)

    def stand_in(self, value: Tensor) -> None:
        """Hold another value that equals the present one. It is no write, so no other tensor changes."""
        self.read()
        self._value = value

    def read(self) -> Tensor:
        if not self.root._writes or not self.parent or not self._view:
            return self._value
        if self._resizes != self.parent._resizes:
            raise Unsupported("a view is used after out= has resized its tensor", "take the view afterwards")
        if (base := self.parent.read()) is not self._base:
            if base.builder.in_region or base.builder.is_tentative:  # such a value cannot be kept
                return self._view(base)
            self._value, self._base = self._view(base), base
        return self._value

    def _note_write(self, value: Tensor) -> None:
        value.builder.writes.append((self, dict(vars(self))))  # type: ignore[attr-defined]

    def write(self, value: Tensor) -> None:
        self._note_write(value)
        if self.parent and self._view:
            self.parent.write(write_through(value.builder, self.parent.read(), self._view, value))
            self._base = self.parent.read()
        else:
            self._writes += 1
        self._value = value

    def resize(self, value: Tensor) -> None:
        """Write a value of another shape, which the views that were taken before do not fit."""
        self._note_write(value)
        self.parent = None
        self._resizes += 1
        self.write(value)


def map_leaves(change: Any, value: Any) -> Any:
    """Apply `change` throughout nested lists, tuples and dicts. Faster than pytree, and that is felt."""
    if not issubclass(type(value), _NESTED):
        return change(value)
    if isinstance(value, list):
        return [map_leaves(change, each) for each in value]
    if isinstance(value, tuple):
        return tuple([map_leaves(change, each) for each in value])
    return {key: map_leaves(change, each) for key, each in value.items()}


def leaves_of(value: Any) -> list[Any]:
    if not issubclass(type(value), _NESTED):
        return [value]
    found: list[Any] = []
    for each in value.values() if isinstance(value, dict) else value:
        found += leaves_of(each) if issubclass(type(each), _NESTED) else (each,)
    return found


def read_all(value: Any) -> Any:
    return map_leaves(lambda x: x.read() if isinstance(x, Ref) else x, value)


def refer_to_all(value: Any) -> Any:
    return map_leaves(lambda x: Ref(x) if isinstance(x, Tensor) else x, value)
