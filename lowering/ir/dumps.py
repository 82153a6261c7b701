"""Writing a file for each stage into the folder that `HLO_EXPORT_DUMP` names."""

import itertools
import os
import re
from collections.abc import Callable
from pathlib import Path

from shape_inference import ExportError

_MAX_NAME_LENGTH = 100


def dump(stage: str, make_text: Callable[[], str]) -> None:
    """Write the text of a stage, if a folder is set.

    Files are numbered in order, from after the last one that is there. None is ever replaced.
    """
    chosen = os.environ.get("HLO_EXPORT_DUMP", "").strip()
    if chosen.lower() in ("", "0", "off"):
        return
    folder = Path(os.path.expanduser(chosen))
    name = re.sub(r"[^\w.-]", "_", stage, flags=re.ASCII)[:_MAX_NAME_LENGTH]  # it may hold a user's name
    contents = (make_text() + "\n").encode(errors="backslashreplace")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(_last_number(folder) + 1):
            try:
                with (folder / f"{number:04}-{name}.txt").open("xb") as file:
                    file.write(contents)
            except FileExistsError:  # another thread or process took this number
                continue
            return
    except OSError as error:
        raise ExportError(
            f"cannot write to {chosen}: {error.strerror}\n  fix: set HLO_EXPORT_DUMP to a folder, or unset it"
        ) from error


def _last_number(folder: Path) -> int:
    matches = (re.fullmatch(r"([0-9]{4,6})-.*\.txt", name) for name in os.listdir(folder))
    return max((int(match[1]) for match in matches if match), default=0)
