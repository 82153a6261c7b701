"""Every change that an export makes to the process, under one undo."""

import contextlib
import functools
import gc
import types
from collections.abc import Iterable, Iterator
from typing import Any

from hlo_export.capture.tracing.flow import CodeKey, key_of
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
        self._originals: dict[types.FunctionType, types.CodeType] = {}
        self._rewound: dict[str, frozenset[CodeKey]] = {}  # by file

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
        self._originals[function] = code
        self.set(function, "__code__", self._with_hooks(code))
        return True

    def add_points(self, keys: Iterable[CodeKey]) -> bool:
        """Give the hooks of `rewinding.py` to these functions too. Return False if all had them."""
        new = [key for key in keys if key not in self._rewound.get(key[0], ())]
        for key in new:
            self._rewound[key[0]] = self._rewound.get(key[0], frozenset()) | {key}
        for function, code in self._originals.items() if new else ():
            function.__code__ = self._with_hooks(code)
        return bool(new)

    def _with_hooks(self, code: types.CodeType) -> types.CodeType:
        file = code.co_filename
        hooks = self._model_hooks if is_model_file(file) else self._torch_hooks
        rewound = self._rewound[file].intersection(_keys_in(code)) if file in self._rewound else frozenset()
        return _instrumented(code, file, hooks, rewound)


def _keys_in(code: types.CodeType) -> Iterator[CodeKey]:
    yield key_of(code)
    for inner in code.co_consts:
        yield from _keys_in(inner) if isinstance(inner, types.CodeType) else ()


@functools.lru_cache(4096)
def _instrumented(
    code: types.CodeType, file: str, hooks: tuple[Any, ...], rewound: frozenset[CodeKey]
) -> types.CodeType:
    """`file` is part of the key, since code objects from different files can be equal."""
    return instrumented(code, dict(hooks), rewound)
