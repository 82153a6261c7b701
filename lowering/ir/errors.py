"""Errors that name the op, the user's line and a way forward."""

from __future__ import annotations

import contextlib
import linecache
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from shape_inference import ExportError


@dataclass(frozen=True)
class Location:
    """The PyTorch op and the user's line that an op comes from."""

    op: str = ""
    file: str = ""
    line: int = 0
    # The name of the innermost module. Tests and obstacles of one line are one, whichever layer runs it.
    layer: str = field(default="", compare=False)

    @classmethod
    def parse(cls, text: str) -> Location:
        """The inverse of `str`."""
        file, _, line = text.rpartition(":")
        return cls("", file, int(line)) if line.isdigit() else cls()

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.file else "an unknown line"

    def excerpt(self) -> list[str]:
        """Lines for an error message: the place, and the source if it is still there."""
        if not self.file:
            return []
        # A place from an artifact is relative, and a file of that name here may be an unrelated one.
        is_here = os.path.isabs(self.file) and self.file.endswith(".py")
        source = linecache.getline(self.file, self.line).strip() if is_here else ""
        return [f"at {self}", f"  {source}"] if source else [f"at {self}"]


class Unsupported(ExportError):
    """For a function in `rules=` to raise, with a reason and a fix. The export adds the op and the line."""

    def __init__(self, reason: str, fix: str = "") -> None:
        super().__init__(reason)
        self.reason, self.fix = reason, fix


@contextlib.contextmanager
def with_fix() -> Iterator[None]:
    """Let an `Unsupported` show its fix, where there is no op for an `Obstacle` to name."""
    try:
        yield
    except Unsupported as error:
        raise ExportError("\n  fix: ".join(filter(None, (error.reason, error.fix)))) from None


@dataclass(frozen=True)
class Obstacle:
    """One op that cannot be converted, and why."""

    location: Location
    reason: str
    fix: str = ""

    @property
    def op(self) -> str:
        return self.location.op

    def __str__(self) -> str:
        lines = [f"cannot lower {self.op or 'the program'}: {self.reason}", *self.location.excerpt()]
        if self.fix:
            lines.append(f"fix: {self.fix}")
        return "\n  ".join(lines)


def obstacle_from(error: Exception, location: Location) -> Obstacle:
    if isinstance(error, Unsupported):
        return Obstacle(location, error.reason, error.fix)
    reason = f"its lowering failed with {type(error).__name__}: {str(error).partition(chr(10))[0]}"
    return Obstacle(location, reason, "write it with other ops, or replace it through rules=")


class LoweringError(ExportError):
    """Some ops cannot be converted. `obstacles` lists them all."""

    def __init__(self, obstacles: Iterable[Obstacle]) -> None:
        self.obstacles = list(dict.fromkeys(obstacles))
        super().__init__(self.obstacles)

    def __str__(self) -> str:
        return "\n".join(map(str, self.obstacles))
