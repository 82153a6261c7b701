"""Saving so that a crash, a full disk or a second save leaves a whole artifact, and reading meanwhile."""

import io
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from hlo_export.errors import ExportError
from hlo_export.interface.formats import FileFormat, FolderFormat, SaveError

T = TypeVar("T")


def hidden_beside(target: Path, role: str) -> Path:
    """The name stays short enough for any file system."""
    return target.parent / f".{target.name[:40]}.{zlib.crc32(os.fsencode(target.name)):08x}.{role}"


@contextmanager
def staging(target: Path, shown: str | os.PathLike[str]) -> Iterator[Path]:
    """An empty folder beside `target`, to `publish` from. Saves to one target take turns.

    Its name is always the same, so each save clears what a killed one left. Errors name the path `shown`.
    """
    folder, lock = hidden_beside(target, "partial"), hidden_beside(target, "lock")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):
            try:
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)
                with suppress(OSError):  # Windows keeps an open file, and filelock removes it there
                    lock.unlink()
    except SaveError:
        raise
    except OSError as error:
        raise SaveError(f"cannot write {os.fspath(shown)}: {error.strerror or error}") from error


def publish(staged: Path, target: Path) -> None:
    """Flush a file or a folder to the disk, and give it its name."""
    for file in filter(Path.is_file, [staged, *staged.rglob("*")]):
        with file.open("r+b") as opened:  # Windows flushes only what is open for writing
            os.fsync(opened.fileno())
    _inherit_permissions(staged, target)
    staged.replace(target)


def _inherit_permissions(staged: Path, earlier: Path) -> None:
    """A private artifact stays private."""
    with suppress(OSError):  # there is no earlier one, or the file system has no permissions
        shutil.copymode(earlier, staged)


@contextmanager
def atomic_file(path: str | os.PathLike[str], kind: FileFormat) -> Iterator[io.BufferedRandom]:
    """An open file that takes the place of `path` once the block ends without an error."""
    target = kind.target(path)
    with staging(target, path) as folder:
        kind.require_replaceable(target)
        with (folder / "new").open("w+b") as file:
            yield file
        publish(folder / "new", target)


@contextmanager
def atomic_folder(path: str | os.PathLike[str], kind: FolderFormat) -> Iterator[Path]:
    """An empty folder that takes the place of `path` once the block ends without an error."""
    target = kind.target(path)
    with staging(target, path) as folder:
        (folder / "new").mkdir()
        kind.require_replaceable(target)
        yield folder / "new"
        kind.require_replaceable(target)  # a file may have arrived during a long save
        _replace_folder(folder / "new", target)


def set_aside(folder: Path) -> Path:
    """A folder cannot be replaced in one step, so a save moves the old one here for a moment."""
    return hidden_beside(Path(os.path.realpath(folder)), "previous")


def _replace_folder(staged: Path, folder: Path) -> None:
    """`publish`, within `staging`, for a folder that may exist."""
    previous = set_aside(folder)
    if folder.exists():
        _inherit_permissions(staged, folder)
        shutil.rmtree(previous, ignore_errors=True)
        folder.rename(previous)
    try:
        publish(staged, folder)
    finally:
        if previous.exists():
            previous.rename(staged.with_name("old") if folder.exists() else folder)


def read_whole(marker: Path, read: Callable[[], T]) -> T:
    """`read()` of several files, repeated if a save replaced `marker` meanwhile."""

    def state() -> object:
        """A folder may be missing both before and after, in the midst of two different saves."""
        return _identity(marker) or ("aside", _identity(set_aside(marker)))

    while True:
        before = state()
        try:
            result = read()
        except (ExportError, OSError):
            if state() == before:
                raise
        else:
            if state() == before:
                return result


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns
