"""What the stand-ins for ints, floats and bools have in common."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from lowering.aten.fx.locations import is_ours, is_users
from lowering.aten.internals import SYMBOLIC_NUMBERS
from lowering.aten.numbers.proxies import KINDS

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer

_KEY_HASH = hash("a key that is equal to no plain one")


class Number:
    """To PyTorch it is a symbolic number, and to the model's `isinstance` it is a plain one."""

    kind: type
    tracer: Tracer
    numpy_type: type | None = None  # if it is one of NumPy's scalars
    key_order = 0  # when it became a key of a dict or a set, if it is one; see `keys.py`

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance` in code without hooks, such as Python's library. PyTorch sees the true one."""
        frame = sys._getframe(1)
        return self.kind if is_users(frame.f_code.co_filename) and not is_ours(frame) else type(self)

    def plain(self) -> Any:
        """Return its value, which is a path of its own for each that it can have."""
        raise NotImplementedError

    def _read(self, kind: type) -> Any:
        """For `int(self)` and the like, which must give a plain number unless the caller has hooks."""
        self.tracer.want_hooks(sys._getframe(2))
        return kind(self.plain())

    def __int__(self) -> int:
        return self._read(int)

    def __float__(self) -> float:
        return self._read(float)

    def as_key(self) -> Any:
        """Return a copy for a container in which it is known to equal no plain key."""
        key: Any = object.__new__(type(self))
        vars(key).update(vars(self), key_order=self.tracer.tick())
        return key

    def __hash__(self) -> int:
        return _KEY_HASH if self.key_order else hash(self.plain())

    def has_attribute(self, name: str) -> bool:
        return hasattr(self.numpy_type or self.kind, name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not self.has_attribute(name):
            raise AttributeError(f"{self.kind.__name__!r} object has no attribute {name!r}")
        if name == "real":
            return self
        return getattr(self.numpy_type(self.plain()) if self.numpy_type else self.plain(), name)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.kind, (self.plain(),)

    def text(self, template: str = "") -> str:
        """Return a token for its text. `template` is a format's spec, or a conversion such as `%.2f`."""

        def resolve() -> str:
            return (
                template % self.plain()
                if template.startswith("%") and template[1:]
                else format(self.plain(), template)
            )

        return self.tracer.texts.for_value(self, resolve)

    def __format__(self, spec: str) -> str:
        return self.text(spec)

    def __repr__(self) -> str:
        return self.text()

    def __str__(self) -> str:
        return repr(self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "reduce" and not options.get("out"):
            return self
        return getattr(ufunc, method)(*map(plain, inputs), **options)


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float, np.integer, np.floating, *SYMBOLIC_NUMBERS))


def kind_of(value: Any) -> type:
    """Return the type that `value` has in eager."""
    if isinstance(value, Number):
        return value.kind
    return KINDS.get(type(value), type(value))


def plain(value: Any) -> Any:
    return value.plain() if isinstance(value, Number) else value
