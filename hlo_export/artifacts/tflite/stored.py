"""The bytes of a finished file."""

import mmap
import os
from typing import Any

from hlo_export.errors import FormatError
from hlo_export.interface.atomic import atomic_file
from hlo_export.interface.formats import TFLITE, user_path
from hlo_export.runtime.litert.in_place import InPlaceRunner
from hlo_export.runtime.litert.runner import Runner
from lowering.tflite import packages


class StoredFile:
    """Its bytes stay the same, whatever happens to the file that they came from."""

    def __init__(self, contents: bytes, name: str) -> None:
        self._contents, self.name = contents, name

    @staticmethod
    def read(path: str | os.PathLike[str]) -> "StoredFile":
        """Any file, unchecked."""
        try:
            return StoredFile(user_path(path).read_bytes(), os.fspath(path))
        except OSError as error:
            raise FormatError(f"cannot read {os.fspath(path)}: {error.strerror}") from error

    @property
    def size(self) -> int:
        return len(self.contents())

    def contents(self) -> bytes | mmap.mmap:
        return self._contents

    def packed(self) -> Any:
        """The schema's `Model`, read in place."""
        return packages.schema().Model.GetRootAs(self.contents())

    def runner(self, threads: int = 1) -> Runner:
        interpreter = packages.extra("ai_edge_litert.interpreter").Interpreter
        return Runner(lambda: interpreter(**self._source(), num_threads=threads), self.name)

    def in_place_runner(self, threads: int) -> InPlaceRunner:
        return InPlaceRunner(self.contents()[:], threads)

    def _source(self) -> dict[str, Any]:
        return {"model_content": self._contents}

    def save(self, path: str | os.PathLike[str]) -> None:
        with atomic_file(path, TFLITE) as target:
            target.write(self.contents())
