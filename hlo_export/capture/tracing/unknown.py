"""A value that the trace cannot know, such as a draw from `random`, or what an earlier call left behind.

The model may compute with it, print it and store it. Anything that would let it reach the result is a read,
which each kind of value answers in its own way.
"""

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from hlo_export.capture.tracing.frames import users_line
from hlo_export.capture.tracing.signals import Refusal, running
from hlo_export.errors import CaptureError
from lowering.aten.refs import leaves_of
from lowering.ir import Location

_PURE_BUILTINS = (abs, min, max, sum, round, int, float, pow, len)
_STATISTICS = frozenset("sum mean median std var min max".split())
_SHRINK_A_LIST = frozenset({"pop", "popleft"})


class Unknown:
    __array_ufunc__ = None  # so that NumPy leaves arithmetic to the methods below

    hides_length = True  # of a container that holds it

    def read(self) -> NoReturn:
        """End the trace, since the model needs the value."""
        raise NotImplementedError

    def read_identity(self) -> None:
        """The model asks whether it is None, or whether it is there at all."""
        self.read()

    def entry(self) -> "Unknown":
        """Return what the model finds in a container that holds it, and whose entries are not known."""
        self.read()

    def is_none(self) -> bool:
        self.read_identity()
        return False

    def text(self, template: str = "") -> str:
        """Return a token for its text."""
        raise NotImplementedError

    def derived(self) -> "Unknown":
        """Return the result of a computation on it."""
        return self

    def compared(self, relation: str, other: Any) -> Any:
        return self.derived()

    def is_seen_by(self, function: Any, arguments: Sequence[Any]) -> bool:
        """Whether a function without hooks may look at it, somewhere within these arguments."""
        return True

    def passed_to(self, function: Any, keywords: Mapping[str, Any], args: Sequence[Any]) -> Any:
        """Return what `function` gives, if it is known to do nothing but compute that."""
        name = getattr(function, "__name__", "_")
        is_pure = any(function is each for each in _PURE_BUILTINS) or function is getattr(math, name, None)
        if function is getattr(torch, name, None) or function is getattr(torch.Tensor, name, None):
            is_pure = not name.endswith("_") and "out" not in keywords
        if name in _STATISTICS and function is getattr(np, name):
            is_pure = "out" not in keywords
        if isinstance(getattr(function, "__self__", None), list | collections.deque):
            is_pure = name in _SHRINK_A_LIST  # which stays unknown
        if not is_pure:
            self.read()
        return self.derived()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        unknown = next(x for x in leaves_of((args, kwargs)) if isinstance(x, Unknown))
        return unknown.passed_to(func, kwargs or {}, args)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self.read()

    def __setitem__(self, key: Any, value: Any) -> None:
        """What is unknown stays so."""

    def __format__(self, spec: str) -> str:
        return self.text()

    def __repr__(self) -> str:
        return self.text()


def _arithmetic(self: Unknown, *operands: Any) -> Unknown:
    return self.derived()


def _comparison(relation: str) -> Callable[[Unknown, Any], Any]:
    return lambda self, other: self.compared(relation, other)


def _read(self: Unknown, *operands: Any, **options: Any) -> NoReturn:
    self.read()


for _name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():
    setattr(Unknown, f"__{_name}__", _arithmetic)
    setattr(Unknown, f"__r{_name}__", _arithmetic)
for _name in "neg pos abs invert round getitem".split():
    setattr(Unknown, f"__{_name}__", _arithmetic)
for _name in "eq ne lt le gt ge".split():
    setattr(Unknown, f"__{_name}__", _comparison(_name))
for _name in "bool int float index len iter contains call array".split():
    setattr(Unknown, f"__{_name}__", _read)
Unknown.__hash__ = object.__hash__  # type: ignore[method-assign]  # it may stand for the rest of a set


class NotKnown(Exception):
    """An eager run has stopped at a value that only the export keeps from it."""


class UnknownIterator(Unknown):
    """Stands for an iterator that the model holds, and for each of its items."""

    def __init__(self, name: str, location: Location | None = None) -> None:
        self._name = name
        self._location = location  # where a trace took the item

    def __next__(self) -> Unknown:
        if running.tracer is None:
            return self
        running.tracer.has_deferred = True
        return UnknownIterator(self._name, users_line())

    def read(self) -> NoReturn:
        reason = f"each call advances the iterator {self._name}, which cannot be carried to the next"
        if running.tracer is None and self._location is None:
            raise NotKnown(reason)
        lines = (self._location or users_line()).excerpt()
        raise Refusal(
            CaptureError("\n  ".join([reason, *lines, "fix: count with an int, and index by that"]))
        )

    def read_identity(self) -> None:
        """It is there, as the iterator was."""

    def text(self, template: str = "") -> str:
        return running.tracer.texts.for_value(self, self.read) if running.tracer else "?"
