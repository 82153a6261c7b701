"""Choosing a format by the output's name, and refusing a bad output before the slow steps."""

import os
from collections.abc import Iterable
from pathlib import Path

from hlo_export.interface.formats import Format, SaveError, suffix_of, user_path


def checked_format(output: Path, default: Format, *others: Format) -> Format:
    """The format among `others` that the suffix names, or else the default."""
    kind = next((each for each in others if each.suffix == suffix_of(output)), default)
    kind.require_replaceable(kind.target(output))
    return kind


def require_apart(output: Path, inputs: Iterable[Path]) -> None:
    """An input may be of the output's own format, which a save would otherwise replace."""
    target = user_path(output)
    for source in map(user_path, inputs):
        if os.path.exists(target) and os.path.exists(source) and os.path.samefile(target, source):
            raise SaveError(f"{output} is also an input, so it is left alone; choose another path")
