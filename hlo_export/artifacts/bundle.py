"""Saved programs: a folder with a manifest, bytecode and safetensors. docs/format.md describes it."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import safetensors
import safetensors.numpy

from hlo_export.errors import ExportError, FormatError
from hlo_export.interface.atomic import hidden_beside, publish, read_whole, staging
from hlo_export.interface.formats import LITTER, Format
from lowering.ir import Module
from lowering.mlir.bytecode import from_bytecode, to_bytecode

MANIFEST = "manifest.json"
_FORMAT = "hlo-export bundle"
_ONE_PROGRAM, _METHODS = 1, 2  # the versions
_SUFFIXES = {"program": ".mlirbc", "weights": ".safetensors"}
_PART = re.compile(r"program-[0-9a-f]{16}\.mlirbc|weights-[0-9a-f]{16}\.safetensors")
_LARGEST_MANIFEST = 1 << 20

Saved: TypeAlias = tuple[Module, Any]  # a polymorphic module, and the dynamism that it was exported with


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_bundle(folder: Path) -> bool:
    try:
        return json.loads((folder / MANIFEST).read_bytes())["format"] == _FORMAT
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return False


def _listed(folder: Path) -> set[Path]:
    """The parts that the manifest names, if there is a sound one."""
    try:
        return {folder / name for name in _paths_in(_read_manifest(folder)) if _PART.fullmatch(name)}
    except (FormatError, LookupError, TypeError, AttributeError):
        return set()


def _paths_in(manifest: Mapping[str, Any]) -> set[str]:
    owners = [manifest, *manifest.get("methods", {}).values()]
    return {file["path"] for owner in owners for file in owner["files"].values()}


def _is_named_after_content(file: Path) -> bool:
    """This tells a part that a killed save left from a user's file with a similar name."""
    return bool(_PART.fullmatch(file.name)) and file.stem.endswith(_sha256(file)[:16])


def parts(folder: Path) -> set[Path]:
    """The folder and the bundle's own files, or nothing if it is no bundle."""
    return {folder, folder / MANIFEST, *_listed(folder)} if _is_bundle(folder) else set()


class _BundleFormat(Format):
    """A save replaces the bundle's files one by one, so others may lie beside them."""

    def _problem(self, existing: Path) -> str | None:
        if existing.is_dir():
            transient = [hidden_beside(existing / MANIFEST, role).name for role in ("partial", "lock")]
            names = set(os.listdir(existing)) - {LITTER, *transient}
            if all(map(_PART.fullmatch, names)) or _is_bundle(existing):
                return None
        return "exists and is not a bundle"


BUNDLE = _BundleFormat("a bundle", "")


def save(module: Module, dynamism: str, path: str | os.PathLike[str]) -> None:
    _save({"": (module, dynamism)}, _ONE_PROGRAM, path)


def save_methods(programs: Mapping[str, Saved], path: str | os.PathLike[str]) -> None:
    """In the programs of one model, weights or state of one name are one tensor."""
    _save(programs, _METHODS, path)


def _save(programs: Mapping[str, Saved], version: int, path: str | os.PathLike[str]) -> None:
    """Files are named after their content and the manifest is replaced last, so a save is atomic."""
    folder = BUNDLE.target(path)
    BUNDLE.require_replaceable(folder)
    is_new = not folder.exists()
    try:
        with staging(folder / MANIFEST, path) as staged:
            _write(programs, version, staged, folder)
    finally:
        if is_new:
            with suppress(OSError):  # it is empty only if the save failed
                folder.rmdir()


def _write(programs: Mapping[str, Saved], version: int, staged: Path, folder: Path) -> None:
    codes = [staged / f"program{number}" for number in range(len(programs))]
    for code, (module, _) in zip(codes, programs.values(), strict=True):
        code.write_bytes(to_bytecode(module, weights_as_arguments=True))
    try:
        safetensors.numpy.save_file(_storable(module for module, _ in programs.values()), staged / "weights")
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
    shutil.copymode(codes[0], staged / "weights")
    earlier = _listed(folder)

    def published(file: Path, part: str) -> dict[str, dict[str, str]]:
        digest = _sha256(file)
        name = f"{part}-{digest[:16]}{_SUFFIXES[part]}"
        publish(file, folder / name)
        return {part: {"path": name, "sha256": digest}}

    methods: dict[str, Any] = {
        name: {"dynamism": dynamism, "files": published(code, "program")}
        for code, (name, (_, dynamism)) in zip(codes, programs.items(), strict=True)
    }
    manifest: dict[str, Any] = {"format": _FORMAT, "version": version}
    manifest |= methods[""] if version == _ONE_PROGRAM else {"methods": methods, "files": {}}
    manifest["files"] |= published(staged / "weights", "weights")
    (staged / MANIFEST).write_bytes(f"{json.dumps(manifest, indent=2)}\n".encode())
    publish(staged / MANIFEST, folder / MANIFEST)
    current = _paths_in(manifest)
    for entry in list(folder.iterdir()):
        with suppress(OSError):  # Windows keeps a file that is being loaded, until a later save
            if entry.name not in current and (entry in earlier or _is_named_after_content(entry)):
                entry.unlink()


def _storable(modules: Iterable[Module]) -> dict[str, np.ndarray]:
    """safetensors writes memory as it lies, keeps "__metadata__" for itself, and has no complex128."""
    arrays: dict[str, np.ndarray] = {}
    for module in modules:
        for name, array in (*module.weights.items(), *module.state.items()):
            known = arrays.setdefault(name, array)
            if known is not array and (known.dtype, known.tobytes()) != (array.dtype, array.tobytes()):
                raise ExportError(f"the programs have different tensors named {name!r}; save each by itself")
    stored = {}
    for name, array in arrays.items():
        array = np.require(array, requirements="C")
        if array.dtype.kind == "c":
            stored[f"complex/{name}"] = array[..., None].view(array.real.dtype)
        else:
            stored[f"tensor/{name}"] = array
    return stored


def _read_manifest(folder: Path) -> dict[str, Any]:
    file = folder / MANIFEST
    if not file.is_file():
        raise FormatError(f"{folder} is not a bundle: it has no {MANIFEST}")
    try:
        manifest = json.loads(file.read_bytes()) if file.stat().st_size <= _LARGEST_MANIFEST else None
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{file} is damaged: {error}") from error
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        raise FormatError(f"{file} is not the manifest of an hlo-export bundle")
    if type(version := manifest.get("version")) is not int or version not in (_ONE_PROGRAM, _METHODS):
        raise FormatError(f"{folder} has format version {version!r}; upgrade hlo-export to read newer ones")
    return manifest


def _verified_file(folder: Path, owner: Any, part: str) -> Path:
    try:
        name, digest = (owner["files"][part][key] for key in ("path", "sha256"))
    except (LookupError, TypeError) as error:
        raise FormatError(f"the manifest in {folder} is damaged: it does not describe the {part}") from error
    if not isinstance(name, str) or not name.isprintable() or name != Path(name).name or name in ("", ".."):
        raise FormatError(f"the manifest in {folder} points outside its folder, to {name!r}")
    file = folder / name
    if len(name) > 100 or not file.is_file():
        raise FormatError(f"the bundle {folder} is missing its {part} file, {name[:100]}")
    if _sha256(file) != digest:
        raise FormatError(f"{file} fails its checksum: it was truncated or altered after saving")
    return file


def load(folder: Path) -> Saved | dict[str, Saved]:
    """The one program, or that of each method by its name."""
    codes, arrays, version = read_whole(folder / MANIFEST, lambda: _read(folder))
    programs = {name: (from_bytecode(code, arrays), dynamism) for name, (code, dynamism) in codes.items()}
    return programs[""] if version == _ONE_PROGRAM else programs


def _read(folder: Path) -> tuple[dict[str, tuple[bytes, Any]], dict[str, np.ndarray], int]:
    manifest = _read_manifest(folder)
    methods = {"": manifest} if manifest["version"] == _ONE_PROGRAM else manifest.get("methods")
    if not isinstance(methods, dict) or not methods or not all(name.isprintable() for name in methods):
        raise FormatError(f"the manifest in {folder} is damaged: it does not describe the methods")
    codes = {
        name: (_verified_file(folder, method, "program").read_bytes(), method.get("dynamism"))
        for name, method in methods.items()
    }
    weights = _verified_file(folder, manifest, "weights")
    arrays = {}
    try:  # copied, since a mapping would change with the file
        for key, array in safetensors.numpy.load_file(weights, backend="pread").items():
            kind, _, name = key.partition("/")
            if kind == "complex":
                array = array.view(np.result_type(array, np.complex64))[..., 0]
            arrays[name] = array
    except (safetensors.SafetensorError, ValueError, TypeError, AttributeError) as error:
        raise FormatError(f"{weights} is damaged: {error}") from error
    return codes, arrays, manifest["version"]
