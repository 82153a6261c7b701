"""Loading a file so that its weights take no private memory."""

import contextlib
import functools
import mmap
import os
from typing import Any, BinaryIO

from hlo_export.artifacts.tflite.stored import StoredFile
from hlo_export.errors import FormatError
from hlo_export.interface.formats import user_path
from hlo_export.runtime.litert import weight_cache, xnnpack
from hlo_export.runtime.litert.in_place import InPlaceRunner
from hlo_export.runtime.litert.runner import Runner, native_of
from hlo_export.runtime.litert.weight_cache import Entry, Span
from lowering.tflite import packages
from lowering.tflite.file import container, packing

LEAST_BYTES = 4 << 20  # a smaller file is not worth the process that packs its weights


def load(path: str | os.PathLike[str], start: int = 0, size: int | None = None) -> StoredFile:
    """Return a file of ours that has passed its checksum. It may be `size` bytes within another."""
    name = os.fspath(path)
    try:
        with user_path(path).open("rb") as file:
            span = Span.whole(file) if size is None else Span(file, start, size)
            if span.size >= LEAST_BYTES and weight_cache.is_supported():
                copy = weight_cache.copy_of(span, lambda copy: container.verify(_mapping(copy), name))
                if copy:
                    return MappedFile(copy, name)
            if start:
                file.seek(start)
            contents = file.read(size)
    except OSError as error:
        raise FormatError(f"cannot read {name}: {error.strerror}") from error
    container.verify(contents, name)
    return StoredFile(contents, name)


def _mapping(file: BinaryIO) -> mmap.mmap:
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


class MappedFile(StoredFile):
    """All its runners and signatures share one set of packed weights."""

    def __init__(self, copy: Entry, name: str) -> None:
        self._copy, self.name = copy, name

    def contents(self) -> mmap.mmap:
        self._copy.require_unchanged()
        return _mapping(self._copy.file)

    @functools.cached_property
    def _weights(self) -> Entry | None:
        with contextlib.suppress(OSError):
            return weight_cache.packed_weights(self._copy, lambda: packing.suits_weight_cache(self.packed()))
        return None

    def require_unchanged(self) -> None:
        self._copy.require_unchanged()
        if self._weights:
            self._weights.require_unchanged()

    def runner(self, threads: int = 1) -> Runner:
        return Runner(lambda: self._new_interpreter(threads), self.name, before_use=self.require_unchanged)

    def _new_interpreter(self, threads: int) -> Any:
        litert = packages.extra("ai_edge_litert.interpreter")
        build = functools.partial(litert.Interpreter, xnnpack.path_of(self._copy.file), num_threads=threads)
        if self._weights:
            interpreter = build(
                experimental_op_resolver_type=litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
            )
            with contextlib.suppress(RuntimeError):
                xnnpack.delegate(native_of(interpreter), weight_cache.library(), self._weights.file, threads)
                return interpreter
        return build()

    def in_place_runner(self, threads: int) -> InPlaceRunner:
        self.require_unchanged()
        weights = xnnpack.path_of(self._weights.file) if self._weights else ""
        return InPlaceRunner(xnnpack.path_of(self._copy.file), threads, weights, self.require_unchanged)
