"""The folder in which processes share what takes long to make. A cache that fails only costs time."""

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

NAME_LENGTH = 64  # an entry's name is this many hexadecimal digits, and then a suffix


def folder() -> Path | None:
    """Return None if the user has turned the cache off."""
    chosen = os.environ.get("HLO_EXPORT_CACHE", "").strip()
    if chosen.lower() in ("0", "off", "false", "no", "none"):
        return None
    return Path(os.path.expanduser(chosen or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/hlo-export"))


def create(folder: Path) -> None:
    folder.mkdir(0o700, parents=True, exist_ok=True)


def note_use(entry: Path | int) -> None:
    """The time of modification stays, since it tells those who map the entry whether it has changed."""
    with contextlib.suppress(OSError):
        os.utime(entry, ns=(time.time_ns(), os.stat(entry).st_mtime_ns))


def drop_least_used(folder: Path, suffixes: Iterable[str], most_bytes: int) -> None:
    entries = {}
    for suffix in suffixes:
        for entry in folder.glob("[0-9a-f]" * NAME_LENGTH + suffix):  # other files are the user's
            with contextlib.suppress(FileNotFoundError):  # another process dropped it
                entries[entry] = entry.stat()
    total = 0
    for entry in sorted(entries, key=lambda entry: -entries[entry].st_atime_ns):
        total += entries[entry].st_size
        if total > most_bytes:
            entry.unlink(missing_ok=True)
