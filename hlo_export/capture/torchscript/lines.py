"""The source lines that TorchScript keeps for its nodes, and Python code that claims those lines."""

import ast
import re
from collections.abc import Iterable, Sequence
from typing import Any

from hlo_export.capture.tracing.frames import is_model_file
from lowering.ir import Location

_SCRIPTED = re.compile(r'\s*(?:Serialized\s+)?File "(.+)", line (\d+)')
_TRACED = re.compile(r"^(.+)\((\d+)\): \S+$", re.MULTILINE)  # a stack, innermost first
_IN_TORCH = re.compile(r"[\\/]torch[\\/]")  # as on the machine that made the file
_SAVED_CODE = "code/__torch__"
_NO_FILE = "<TorchScript>"


def locations_of(nodes: Iterable[Any]) -> dict[Any, Location]:
    """A saved file also has lines in its own copy of the code. They count only where it has no others."""
    found = {node: each for node in nodes if (each := _location_of(node)).file}
    return {node: each for node, each in found.items() if not each.file.startswith(_SAVED_CODE)} or found


def _location_of(node: Any) -> Location:
    text = node.sourceRange()
    if found := _SCRIPTED.match(text):
        return Location("", found[1], int(found[2]))
    frames = _TRACED.findall(text.partition("\nSerialized ")[0]) or _SCRIPTED.findall(text)
    own = [frame for frame in frames if is_model_file(frame[0]) and not _IN_TORCH.search(frame[0])]
    file, line = (own or frames or [("", 0)])[0]
    return Location("", file, int(line))


def compiled(lines: Sequence[tuple[str, int]], file: str, scope: dict[str, Any]) -> Any:
    """Return the one function that `lines` define. Each has the number that a traceback will show for it."""
    tree = ast.parse("\n".join(text for text, _ in lines))
    node: Any
    for node in ast.walk(tree):
        if hasattr(node, "lineno"):
            node.lineno = node.end_lineno = max(lines[node.lineno - 1][1], 1)
            node.col_offset = node.end_col_offset = 0
    defined: dict[str, Any] = {}
    exec(compile(tree, file or _NO_FILE, "exec"), scope, defined)
    return defined.popitem()[1]
