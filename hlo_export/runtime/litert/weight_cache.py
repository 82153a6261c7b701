"""Files that a loaded model maps in place of private memory: a copy of the model, and its packed weights.

The user's own file is never mapped, since it may be overwritten. An entry's name is a key to look it up by,
and then a digest of its bytes. It gets that name once it is whole, is never written again, and is checked at
every load. Where the cache cannot take a file, that stays without a name, and goes with its model.
"""

import contextlib
import functools
import hashlib
import os
import platform
import shutil
import stat
import sys
import tempfile
import time
import weakref
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from hlo_export.errors import ExportError
from hlo_export.runtime import cache
from hlo_export.runtime.litert import xnnpack
from lowering.tflite import packages

MOST_BYTES = 4 << 30
_MODEL, _PACKED = ".model", ".packed"
_HALF_NAME = cache.NAME_LENGTH // 2
_CHUNK = 1 << 18  # which stays in the processor's cache
# The lines of /proc/cpuinfo by which XNNPACK picks its kernels, on x86 and on ARM.
_PROCESSOR_LINES = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU implementer", "CPU part")


def is_supported() -> bool:
    return sys.platform == "linux" and os.path.isdir("/proc/self/fd")


@dataclass(frozen=True)
class Span:
    """Some of the bytes of an open file."""

    file: BinaryIO
    start: int
    size: int

    @classmethod
    def whole(cls, file: BinaryIO) -> "Span":
        return cls(file, 0, os.fstat(file.fileno()).st_size)

    def read(self, place: int) -> bytes:
        return os.pread(self.file.fileno(), min(_CHUNK, self.size - place), self.start + place)

    def chunks(self) -> Iterator[bytes]:
        return map(self.read, range(0, self.size, _CHUNK))


class Entry:
    """An open file. It stays whole when its name is dropped or replaced."""

    def __init__(self, file: BinaryIO, name: str | None = None) -> None:
        self.file, self.name = file, name
        self._stamp = _stamp(file)
        weakref.finalize(self, file.close).atexit = False

    def require_unchanged(self) -> None:
        """Reading the mapping of a file that was cut short would kill the process."""
        if _stamp(self.file) != self._stamp:
            raise ExportError(
                f"{self.name} in hlo-export's cache was overwritten while in use\n  fix: load the model again"
            )


def _stamp(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def copy_of(model: Span, verify: Callable[[BinaryIO], None]) -> Entry | None:
    """Return a copy that has passed `verify`, now or in an earlier process; or None if no disk has room."""
    key = _digest(model.read(0) + model.read(max(model.size - _CHUNK, 0)))
    for entry in _entries(key, _MODEL):
        with contextlib.suppress(OSError):
            copy = Span.whole(entry.file)
            # Equal bytes show at once that this is the same model, and that neither file is damaged.
            if copy.size == model.size and all(map(bytes.__eq__, copy.chunks(), model.chunks())):
                cache.note_use(entry.file.fileno())
                return entry

    def write(file: BinaryIO) -> str | None:
        digest = hashlib.sha256()
        for chunk in model.chunks():
            file.write(chunk)
            digest.update(chunk)
        file.flush()
        if file.tell() != model.size:  # it is being overwritten
            return None
        verify(file)
        return digest.hexdigest()[:_HALF_NAME]

    return _new_entry(key, _MODEL, model.size, write)


def packed_weights(model: Entry, is_suited: Callable[[], bool]) -> Entry | None:
    """Return XNNPACK's weights for a copy of a model, or None if it has to pack them in private memory."""
    key = model.name and _digest(f"{model.name} {_runtime()}".encode())
    for entry in _entries(key, _PACKED):
        with contextlib.suppress(OSError):
            if entry.name == f"{key}{_checksum(entry.file)}{_PACKED}":  # XNNPACK checks only its index
                cache.note_use(entry.file.fileno())
                return entry

    def write(file: BinaryIO) -> str | None:
        return _checksum(file) if xnnpack.pack(library(), model.file, file) else None

    return _new_entry(key, _PACKED, Span.whole(model.file).size, write) if is_suited() else None


def library() -> Path:
    return Path(str(packages.extra("ai_edge_litert").__file__)).with_name("libLiteRt.so")


@functools.cache
def _runtime() -> str:
    """All that packed weights depend on, besides the model."""
    lines = Path("/proc/cpuinfo").read_text(errors="replace").splitlines()
    processor = sorted({line for line in lines if line.startswith(_PROCESSOR_LINES)})
    version = packages.extra("ai_edge_litert").__version__
    return f"{version} {library().stat().st_size} {platform.machine()} {processor}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_HALF_NAME]


def _checksum(file: BinaryIO) -> str:
    """It only has to notice damage, and SHA-256 would take longer than to pack again."""
    return _digest(b"".join(zlib.crc32(chunk).to_bytes(4) for chunk in Span.whole(file).chunks()))


def _entries(key: str | None, suffix: str) -> Iterator[Entry]:
    """Those that no other user can have written."""
    folder = cache.folder()
    if not folder or not key:
        return
    with contextlib.suppress(OSError):
        for path in sorted(folder.glob(key + "?" * _HALF_NAME + suffix)):
            with contextlib.suppress(OSError):
                status = path.lstat()
                if (
                    stat.S_ISREG(status.st_mode)
                    and status.st_uid == os.geteuid()
                    and not status.st_mode & 0o22
                ):
                    entry = Entry(path.open("rb"), path.name)
                    if os.path.samestat(status, os.fstat(entry.file.fileno())):
                        yield entry


def _new_entry(
    key: str | None, suffix: str, size: int, write: Callable[[BinaryIO], str | None]
) -> Entry | None:
    """`write` fills a file with about `size` bytes, and returns their digest unless it fails."""
    folder = cache.folder()
    if folder and key and 2 * size < MOST_BYTES:  # a model and its packed weights must both fit
        with contextlib.suppress(OSError):
            cache.create(folder)
            if written := _written(folder, size, write):
                file, digest = written
                entry = Entry(file, key + digest + suffix)
                with contextlib.suppress(OSError):  # as when another process was faster
                    _link(file, folder / str(entry.name))
                    cache.drop_least_used(folder, (_MODEL, _PACKED), MOST_BYTES)
                return entry
    with contextlib.suppress(OSError):
        if written := _written(Path(tempfile.gettempdir()), size, write):
            return Entry(written[0])
    return None


def _written(folder: Path, size: int, write: Callable[[BinaryIO], str | None]) -> tuple[BinaryIO, str] | None:
    """The file has no name, so a process that is killed leaves nothing behind."""
    if shutil.disk_usage(folder).free < 2 * size:
        return None
    with contextlib.ExitStack() as unless_kept:
        file = unless_kept.enter_context(open(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o600), "r+b"))
        if (digest := write(file)) is None:
            return None
        os.fchmod(file.fileno(), 0o400)  # XNNPACK would overwrite a file that it does not accept
        os.utime(file.fileno(), (time.time(), time.time() - 2))  # so that a coarse clock shows the next write
        unless_kept.pop_all()
    return file, digest


def _link(file: BinaryIO, path: Path) -> None:
    path.unlink(missing_ok=True)  # a damaged one
    # An absolute path ignores the descriptor, but without one Python calls `link`, which follows no links.
    os.link(xnnpack.path_of(file), path, src_dir_fd=file.fileno())
    cache.note_use(path)
