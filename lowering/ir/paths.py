"""Source files as an artifact names them: without the folders of the machine that made it."""

import dataclasses
import re
import sys
from pathlib import PureWindowsPath

from shape_inference import SizeEnv

_ROOT = r"(?:/|~/|[A-Za-z]:[\\/]|\\\\)"
_WORD = r"[^\s\\/:,]+"
_FOLDER = rf"{_WORD}(?:[ ]{_WORD}){{0,2}}[\\/]+"  # of a few words, where nothing shows the path's end
_PATHS_IN_TEXT = re.compile(
    rf"""
    (?<=\bat[ ]) {_ROOT} [^\n]+? (?=:\d+\b)                         # at /my nets/net.py:12
    | (?<=') {_ROOT} [^\n']+ [\\/] [^\n']+ (?='\B)                  # no file '/my nets/table.pt'
    | (?<=") {_ROOT} [^\n"]+ [\\/] [^\n"]+ (?=")
    | (?<![^\s(\[='"`]) {_ROOT} (?:{_FOLDER})+ [^\s\\/:,)\]'"`]+    # see /my nets/notes.txt
    """,
    re.VERBOSE,
)


def portable_path(file: str) -> str:
    """The path from the top of the file's package, or its name alone if it is in none."""
    if file.startswith("<") and ">" in file:  # torch.fx adds a counter and a path to such a name
        return file[: file.index(">") + 1]
    path = PureWindowsPath(file)  # it takes both separators, and a module may come from any system
    parts = path.parts
    for depth in range(1, len(parts)):
        if parts[-depth - 1] in ("site-packages", "dist-packages") or _is_imported_as(parts[-depth:], file):
            return "/".join(parts[-depth:])
    is_portable = not path.anchor and not {"..", "~"} & set(parts)
    return "/".join(parts) if is_portable else path.name


def _is_imported_as(parts: tuple[str, ...], file: str) -> bool:
    """An `__init__.py` would not tell a package from a checkout, whose name is the author's choice."""
    name = ".".join(parts).removesuffix(".py").removesuffix(".__init__")
    return getattr(sys.modules.get(name), "__file__", None) == file


def portable_text(text: str) -> str:
    """A message, or a place such as `file:line`, with each absolute path in it made portable."""
    file, _, line = text.rpartition(":")
    if line.isdigit() and re.match(rf"{_ROOT}|<|\.\.", file) and "\n" not in file:
        return f"{portable_path(file)}:{line}"
    return _PATHS_IN_TEXT.sub(lambda found: portable_path(found[0]), text)


def portable_sizes(sizes: SizeEnv) -> SizeEnv:
    """The same Dims and requirements, with portable origins."""
    requirements = [
        dataclasses.replace(each, origin=portable_text(each.origin)) for each in sizes.requirements
    ]
    return SizeEnv(sizes.dims.values(), requirements)
