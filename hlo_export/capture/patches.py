"""Every change that an export makes to the process, under one undo."""

import contextlib
import functools
import gc
import types
from typing import Any

from hlo_export.capture.tracing.frames import is_model_file
from hlo_export.capture.tracing.instrumentation import Hooks, instrumented, is_instrumented

_ABSENT = object()
_OBJECTS_PER_COLLECTION = 200_000
_NO_HOOKS: Hooks = {}


class Patches(contextlib.ExitStack):
    """Other threads see the changes too, so each must act as the original does outside a trace."""

    def __init__(self, model_hooks: Hooks = _NO_HOOKS, torch_hooks: Hooks = _NO_HOOKS) -> None:
        super().__init__()
        self._model_hooks = tuple(model_hooks.items())
        self._torch_hooks = tuple(torch_hooks.items())

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Assign an attribute until the export ends."""
        is_own = name == "__code__" or name in vars(owner)
        old = getattr(owner, name) if is_own else _ABSENT
        setattr(owner, name, value)
        if old is _ABSENT:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, old)

    def collect_garbage_rarely(self) -> None:
        """A trace makes many short-lived objects, which would soon set off a walk of the whole heap."""
        first, *rest = gc.get_threshold()
        self.callback(gc.set_threshold, first, *rest)
        gc.set_threshold(first and max(first, _OBJECTS_PER_COLLECTION), *rest)

    def instrument(self, function: types.FunctionType) -> bool:
        """Give `function` its hooks until the export ends. Return False if it had them."""
        code = function.__code__
        if is_instrumented(code):
            return False
        hooks = self._model_hooks if is_model_file(code.co_filename) else self._torch_hooks
        self.set(function, "__code__", _instrumented(code, code.co_filename, hooks))
        return True


@functools.lru_cache(4096)
def _instrumented(code: types.CodeType, file: str, hooks: tuple[Any, ...]) -> types.CodeType:
    """`file` is part of the key, since code objects from different files can be equal."""
    return instrumented(code, dict(hooks))
