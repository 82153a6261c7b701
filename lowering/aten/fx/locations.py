"""Finding the user's line in a stack trace."""

import functools
import os
import re
from types import FrameType
from typing import Any

import torch

from lowering.ir import Location

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_TORCH = os.path.dirname(torch.__file__) + os.sep
GENERATED = "<hlo_export>"  # the file name for code of ours that runs with another module's globals
_LIBRARIES = ("hlo_export.", "lowering.", "shape_inference.", "sympy.", "contextlib")


def is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_LIBRARIES)


def is_users(file: str) -> bool:
    return not file.startswith((_TORCH, "<eval_with_key>", GENERATED))


def source_file(frame: FrameType) -> str:
    """The frame's file. `runpy` and profilers may run one by a relative path, which this makes absolute."""
    file = frame.f_code.co_filename
    return os.path.abspath(file) if not os.path.isabs(file) and os.path.isfile(file) else file


@functools.lru_cache(4096)
def _innermost(trace: str) -> tuple[str, int]:
    frames = [(file, int(line)) for file, line in _FRAME.findall(trace)]
    return ([frame for frame in frames if is_users(frame[0])] or frames or [("", 0)])[-1]


def location_of(node: Any) -> Location:
    name = getattr(node.target, "__name__", str(node.target))
    op = str(node.target) if hasattr(node.target, "overloadpacket") else name
    layers = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return Location(op, *_innermost(node.meta.get("stack_trace") or ""), layers[-1] if layers else "")
