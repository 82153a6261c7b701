"""A conversion's file, which lasts as long as its model."""

import mmap
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from hlo_export.artifacts.tflite.stored import StoredFile
from hlo_export.interface.atomic import atomic_file
from hlo_export.interface.formats import TFLITE, SaveError
from lowering.tflite.file import container, versions


def _remove(file: BinaryIO, path: Path, owner: int) -> None:
    with suppress(OSError):  # a full disk fails this last flush too
        file.close()
    if os.getpid() == owner:  # a forked child leaves it to its parent
        with suppress(OSError):  # it may be gone, or on Windows be open in LiteRT
            path.unlink()


class TemporaryFile(StoredFile):
    """A conversion's result, which stays on disk so that the weights are not in memory twice."""

    def __init__(self, model: Any, files: Mapping[str, bytes] = {}) -> None:
        """Write a `ModelT`, with `files` behind it. Later changes to its weights do not reach the file."""
        versions.stamp(model)
        self._lock = threading.Lock()
        try:
            handle, self.name = tempfile.mkstemp(".tflite")
            self.path = Path(self.name)
            self._file = os.fdopen(handle, "r+b")
            weakref.finalize(self, _remove, self._file, self.path, os.getpid())
            container.write(model, self._file, files)
        except OSError as error:
            raise SaveError(
                f"cannot write to {tempfile.gettempdir()}: {error.strerror}; set TMPDIR"
            ) from error

    def forget_path(self) -> None:
        """Unlink the file once LiteRT has opened it, so that even a killed process leaves nothing behind."""
        with suppress(PermissionError):  # on Windows it has to wait for the finaliser
            self.path.unlink()

    def contents(self) -> mmap.mmap:
        return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)

    def _source(self) -> dict[str, Any]:
        return {"model_path": self.name} if self.path.exists() else {"model_content": self.contents()[:]}

    def save(self, path: str | os.PathLike[str]) -> None:
        with self._lock, atomic_file(path, TFLITE) as target:
            self._file.seek(0)
            shutil.copyfileobj(self._file, target, 1 << 20)
