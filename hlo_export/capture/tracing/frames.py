"""Telling the model's own code from that of PyTorch, Python and this package, on the call stack."""

import functools
import importlib.metadata
import itertools
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType

from torch.optim import lr_scheduler

from hlo_export.capture.tracing.flow import CodeKey, key_of
from hlo_export.capture.tracing.signals import running
from lowering.aten.fx.locations import is_users, source_file
from lowering.ir import Location

ENTRY = ("call_forward", "capture_model")  # the functions of ours below which the stack is not the model's


def _folder_of(package: str) -> str:
    return os.path.dirname(str(__import__(package).__file__)) + os.sep


_OURS = tuple(map(_folder_of, ("hlo_export", "lowering", "shape_inference")))
_TOOLS = tuple(map(_folder_of, ("numpy", "sympy", "mpmath", "bytecode")))
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")


@functools.cache
def is_installed(file: str) -> bool:
    """Whether the file belongs to a package that was installed, as against the user's own project."""
    if "site-packages" in file or "dist-packages" in file:
        return True
    folders = (os.path.join(folder, "") for folder in sys.path if folder)  # as `pip --target` fills them
    return any(
        file.removeprefix(folder).partition(os.sep)[0] in _installed_in(folder)
        for folder in folders
        if file.startswith(folder)
    )


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    """Return the packages and modules that an installer has recorded there."""
    records = (each.read_text("RECORD") or "" for each in importlib.metadata.distributions(path=[folder]))
    return frozenset(re.split("[/,]", line)[0] for record in records for line in record.splitlines())


def is_our_file(file: str) -> bool:
    return file.startswith(_OURS)


@functools.cache
def is_model_file(file: str) -> bool:
    """Whether code in this file counts as the model's, as that of transformers does and NumPy's does not."""
    if file == lr_scheduler.__file__:  # it tests and looks up a count, as a model's own code would
        return True
    if not is_users(file) or file.startswith((*_OURS, *_TOOLS)):
        return False
    return is_installed(file) or not file.startswith(_STANDARD_LIBRARY)


def is_the_users(file: str) -> bool:
    return is_users(file) and is_model_file(file) and not is_installed(file)


def model_stack() -> Iterator[FrameType]:
    """Yield the caller's frames, innermost first, as far as the call of the model."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name not in ENTRY:
        yield frame
        frame = frame.f_back


def scope_lines() -> list[tuple[CodeKey, int]]:
    """Return the running line of each of the model's frames, within the submodule whose paths are joined."""
    frames = itertools.takewhile(lambda frame: frame.f_code.co_name != "call_in_scope", model_stack())
    return [
        (key_of(frame.f_code), frame.f_lineno) for frame in frames if is_model_file(frame.f_code.co_filename)
    ]


def users_line(op: str = "") -> Location:
    """Return the innermost line of the model's code that is running."""
    return _innermost(op, zip(model_stack(), itertools.repeat(0)))


def failing_line(error: BaseException) -> Location:
    """Return the innermost line of the model's code that `error` passed."""
    return _innermost("", reversed(list(traceback.walk_tb(error.__traceback__))))


def _innermost(op: str, lines: Iterable[tuple[FrameType, int]]) -> Location:
    """A line of 0 is the one that is running. A model of stock layers gives its outermost `forward`."""
    found = Location(op, layer=running.layer)
    for frame, line in lines:
        file = frame.f_code.co_filename
        if is_model_file(file) and file != "<string>":  # which is generated, as a dataclass's methods are
            return Location(op, source_file(frame), line or frame.f_lineno, running.layer)
        if frame.f_code.co_name == "forward" and not is_our_file(file):
            found = Location(op, source_file(frame), line or frame.f_lineno, running.layer)
    return found
