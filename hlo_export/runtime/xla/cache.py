"""Compiled executables on disk, shared between processes."""

import contextlib
import hashlib
from pathlib import Path

from hlo_export.interface.atomic import atomic_file
from hlo_export.interface.formats import FileFormat
from hlo_export.runtime import cache

MOST_BYTES = 1 << 30
_FORMAT = FileFormat("an executable", ".executable")
_DIGEST_BYTES = hashlib.sha256().digest_size


def entry_for(code: bytes, compiler: str) -> Path | None:
    """Return where the executable of `code` belongs. `compiler` describes all else that shapes it."""
    folder = cache.folder()
    return folder and folder / (hashlib.sha256(compiler.encode() + code).hexdigest() + _FORMAT.suffix)


def _digest(entry: Path, executable: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + executable).digest()


def read(entry: Path) -> bytes | None:
    """XLA would run damaged machine code, so it never sees any."""
    try:
        contents = entry.read_bytes()
    except OSError:
        return None
    cache.note_use(entry)
    executable = contents[_DIGEST_BYTES:]
    return executable if contents[:_DIGEST_BYTES] == _digest(entry, executable) else None


def write(entry: Path, executable: bytes) -> None:
    with contextlib.suppress(OSError):
        cache.create(entry.parent)
        with atomic_file(entry, _FORMAT) as file:
            file.write(_digest(entry, executable) + executable)
        cache.drop_least_used(entry.parent, [_FORMAT.suffix], MOST_BYTES)
