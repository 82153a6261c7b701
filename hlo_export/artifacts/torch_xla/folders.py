"""torch_xla's bundle on disk. Nothing is unpickled, and a save is atomic."""

import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from hlo_export.errors import FormatError, NotFoundError
from hlo_export.interface.atomic import atomic_folder, read_whole, set_aside
from hlo_export.interface.formats import LITTER, FolderFormat, user_path
from lowering.ir import dtypes

_FUNCTIONS, _DATA, _CONSTANTS, _SOURCE = "functions", "data", "constants", "hlo_export.mlirbc"
_SUFFIXES = (".meta", ".bytecode", ".mlir")


@dataclasses.dataclass(frozen=True)
class Function:
    meta: Any
    bytecode: bytes
    text: str | None


@dataclasses.dataclass(frozen=True)
class Bundle:
    functions: dict[str, Function]
    data: dict[str, np.ndarray]
    constants: dict[str, np.ndarray]
    source: bytes | None = None  # our polymorphic program, in a file that torch_xla ignores

    def without_weights(self) -> "Bundle":
        return dataclasses.replace(self, data={}, source=None)


def has_functions(folder: Path) -> bool:
    return any(folder.glob(f"{_FUNCTIONS}/*.meta"))


def read(path: str | os.PathLike[str]) -> Bundle:
    folder = user_path(path)
    return read_whole(folder, lambda: _read(folder))


def _read(folder: Path) -> Bundle:
    if not folder.exists():
        if not set_aside(folder).exists():
            raise NotFoundError(f"{folder} does not exist")
        return read(set_aside(folder))
    try:
        names = [file.stem for file in _files(folder, _FUNCTIONS) if file.suffix == ".meta"]
        if not names:
            raise FormatError(f"{folder} is not a torch_xla bundle: it has no {_FUNCTIONS}/*.meta")
        data, constants = ({f.name: _array(f) for f in _files(folder, part)} for part in (_DATA, _CONSTANTS))
        source = _inside(folder, folder / _SOURCE).read_bytes() if (folder / _SOURCE).exists() else None
        return Bundle({name: _function(folder, name) for name in names}, data, constants, source)
    except OSError as error:
        raise FormatError(f"cannot read {error.filename or folder}: {error.strerror}") from error


def _inside(folder: Path, file: Path) -> Path:
    if not file.is_file():
        raise FormatError(f"{file} is missing, or is not a plain file")
    is_in_hub_cache = file.resolve().parent.name == "blobs"
    if not (is_in_hub_cache or file.resolve().is_relative_to(folder.resolve())):
        raise FormatError(f"{file} is a link that points outside the bundle; copy the file itself")
    return file


def _entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if entry.name != LITTER)


def _files(folder: Path, part: str) -> Iterator[Path]:
    entries = _entries(folder / part) if (folder / part).is_dir() else []
    return (_inside(folder, entry) for entry in entries)


def _function(folder: Path, name: str) -> Function:
    meta, bytecode, text = (folder / _FUNCTIONS / (name + suffix) for suffix in _SUFFIXES)
    try:
        described = json.loads(meta.read_bytes())
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{meta} is damaged: {error}") from error
    readable = text.read_bytes().decode(errors="replace") if text.exists() else None
    return Function(described, _inside(folder, bytecode).read_bytes(), readable)


def _array(path: Path) -> np.ndarray:
    try:
        mapped = npy.open_memmap(path, "r")  # unlike reading, this checks the length before it allocates
    except OSError:
        raise
    except Exception as error:  # numpy lets those of Python's tokenizer and parser through
        raise FormatError(
            f"{path} is not an array of numbers in numpy's format, or is truncated; nothing is unpickled"
        ) from error
    dtype = dtypes.parse("bfloat16") if mapped.dtype == np.dtype("V2") else mapped.dtype
    if not dtypes.is_supported(dtype):
        raise FormatError(f"{path} holds {dtype}, but must hold plain numbers")
    return np.array(mapped).view(dtype)


def _is_weight(file: Path) -> bool:
    """A weight is in numpy's format, but lacks the suffix that `np.save` gives a user's array."""
    if not file.is_file() or file.suffix.lower() == ".npy":
        return False
    with file.open("rb") as opened:
        return opened.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX


def _parts(folder: Path) -> set[Path]:
    metas = list(folder.glob(f"{_FUNCTIONS}/*.meta"))
    if not metas:
        return set()
    found = {folder / _SOURCE, folder / _FUNCTIONS}
    found.update(meta.with_suffix(suffix) for meta in metas for suffix in _SUFFIXES)
    for arrays in filter(Path.is_dir, (folder / _DATA, folder / _CONSTANTS)):
        found.update([arrays, *filter(_is_weight, arrays.iterdir())])
    return found


_FORMAT = FolderFormat("a torch_xla bundle", "", _parts)


def write(bundle: Bundle, path: str | os.PathLike[str]) -> None:
    with atomic_folder(path, _FORMAT) as folder:
        _fill(folder, bundle)


def _fill(folder: Path, bundle: Bundle) -> None:
    contents: dict[str, Any] = {_SOURCE: bundle.source}
    for name, function in bundle.functions.items():
        text = function.text and function.text.encode()
        parts = json.dumps(function.meta).encode(), function.bytecode, text
        contents.update({f"{_FUNCTIONS}/{name}{s}": part for s, part in zip(_SUFFIXES, parts, strict=True)})
    for part, arrays in ((_FUNCTIONS, {}), (_DATA, bundle.data), (_CONSTANTS, bundle.constants)):
        (folder / part).mkdir(parents=True)
        contents.update({f"{part}/{name}": array for name, array in arrays.items()})
    for name, content in contents.items():
        if content is not None:
            with (folder / name).open("xb") as file:
                if isinstance(content, bytes):
                    file.write(content)
                else:
                    np.save(file, content, allow_pickle=False)
