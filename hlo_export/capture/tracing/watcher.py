"""Finding the model's functions as they run.

Python calls many by itself, such as properties and operators, and others come by way of PyTorch or C code.
A profile function sees them all.
"""

import gc
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from hlo_export.capture.tracing.frames import is_model_file
from hlo_export.capture.tracing.instrumentation import is_instrumented
from lowering.aten.fx.locations import is_ours

_IS_FUNCTION = inspect.CO_OPTIMIZED  # which the body of a class or a module is not
_IS_GENERATOR = inspect.CO_GENERATOR  # whose frame also returns at each `yield`


class Watcher:
    def __init__(
        self, on_first_call: Callable[[types.FrameType], None], finds_functions: bool = True
    ) -> None:
        self._on_first_call = on_first_call
        self._finds_functions = finds_functions
        self._seen: dict[int, types.CodeType] = {}
        self._running: set[types.FrameType] = set()
        self._returned: list[types.FrameType] = []
        self._functions: dict[types.FunctionType, None] = {}
        self._import: types.FrameType | None = None

    def watching(self) -> "_Profiled":
        return _Profiled(self._on_event)

    def note(self, frame: types.FrameType) -> None:
        """Count the function that `frame` runs as one that needs hooks."""
        self._running.add(frame)

    def take_functions(self) -> list[types.FunctionType]:
        """Return those that have run without hooks since this was last asked."""
        self._returned += self._running
        self._running.clear()
        self._resolve()
        functions = list(self._functions)
        self._functions.clear()
        return functions

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if event == "return":
            if frame is self._import:
                self._import = None
            elif frame in self._running and not frame.f_code.co_flags & _IS_GENERATOR:
                self._running.remove(frame)
                self._returned.append(frame)
        elif event == "call" and self._import is None:
            if self._returned:
                self._resolve()
            code = frame.f_code
            if code.co_name == "_find_and_load":  # what an import runs is not the model's work
                self._import = frame
            elif is_model_file(code.co_filename) and code.co_flags & _IS_FUNCTION:
                if code.co_filename == "<string>" and is_ours(frame):  # a method of one of our dataclasses
                    return
                if id(code) not in self._seen:
                    self._seen[id(code)] = code
                    self._on_first_call(frame)
                if self._finds_functions and not is_instrumented(code):
                    self._running.add(frame)

    def _resolve(self) -> None:
        """Python shows a frame's function only to the garbage collector, and only once it has returned."""
        for frame in self._returned:
            for each in gc.get_referents(frame):
                if type(each) is types.FunctionType and each.__code__ is frame.f_code:
                    self._functions[each] = None
        self._returned.clear()


def paused() -> "_Profiled":
    """Stop watching while our own code does heavy work, which a profile function would slow down."""
    return _Profiled(None)


class _Profiled:
    """It is entered for each op, so it is a class: a generator's calls would be profiled too."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._previous: Any = sys.getprofile()

    def __enter__(self) -> None:
        if self._previous is not self._function:
            sys.setprofile(self._function)

    def __exit__(self, *error: Any) -> None:
        if hasattr(self._previous, "enable"):  # cProfile's, which is no function
            self._previous.enable()
        elif self._previous is not self._function:
            sys.setprofile(self._previous)
