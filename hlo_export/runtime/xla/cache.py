"""Compiled executables on disk, shared between processes. A cache that fails only costs time."""

import contextlib
import hashlib
import os
from pathlib import Path

from hlo_export.interface.atomic import atomic_file
from hlo_export.interface.formats import FileFormat

MOST_BYTES = 1 << 30
_FORMAT = FileFormat("an executable", ".executable")
_DIGEST_BYTES = hashlib.sha256().digest_size


def _folder() -> Path | None:
    chosen = os.environ.get("HLO_EXPORT_CACHE", "").strip()
    if chosen.lower() in ("0", "off", "false", "no", "none"):
        return None
    return Path(os.path.expanduser(chosen or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/hlo-export"))


def entry_for(code: bytes, compiler: str) -> Path | None:
    """Return where the executable of `code` belongs. `compiler` describes all else that shapes it."""
    folder = _folder()
    return folder and folder / (hashlib.sha256(compiler.encode() + code).hexdigest() + _FORMAT.suffix)


def _digest(entry: Path, executable: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + executable).digest()


def read(entry: Path) -> bytes | None:
    """XLA would run damaged machine code, so it never sees any."""
    try:
        contents = entry.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(entry)
    executable = contents[_DIGEST_BYTES:]
    return executable if contents[:_DIGEST_BYTES] == _digest(entry, executable) else None


def write(entry: Path, executable: bytes) -> None:
    with contextlib.suppress(OSError):
        entry.parent.mkdir(0o700, parents=True, exist_ok=True)
        with atomic_file(entry, _FORMAT) as file:
            file.write(_digest(entry, executable) + executable)
        _drop_least_used(entry.parent)


def _drop_least_used(folder: Path) -> None:
    entries = {}
    for entry in folder.glob("[0-9a-f]" * 2 * _DIGEST_BYTES + _FORMAT.suffix):  # other files are the user's
        with contextlib.suppress(FileNotFoundError):  # another process dropped it
            entries[entry] = entry.stat()
    total = 0
    for entry in sorted(entries, key=lambda entry: -entries[entry].st_mtime_ns):
        total += entries[entry].st_size
        if total > MOST_BYTES:
            entry.unlink(missing_ok=True)
