"""A saved program: a folder with a manifest, bytecode and safetensors. docs/format.md describes it."""

import hashlib
import json
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from hlo_export.errors import FormatError
from hlo_export.interface.atomic import hidden_beside, publish, read_whole, staging
from hlo_export.interface.formats import LITTER, Format
from lowering.ir import Module
from lowering.mlir.bytecode import from_bytecode, to_bytecode

MANIFEST = "manifest.json"
_FORMAT, _VERSION = "hlo-export bundle", 1
_SUFFIXES = {"program": ".mlirbc", "weights": ".safetensors"}
_PART = re.compile(r"program-[0-9a-f]{16}\.mlirbc|weights-[0-9a-f]{16}\.safetensors")
_LARGEST_MANIFEST = 1 << 20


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
        names = [file["path"] for file in _read_manifest(folder)["files"].values()]
        return {folder / name for name in names if _PART.fullmatch(name)}
    except (FormatError, LookupError, TypeError, AttributeError):
        return set()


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
    """Files are named after their content and the manifest is replaced last, so a save is atomic."""
    folder = BUNDLE.target(path)
    BUNDLE.require_replaceable(folder)
    is_new = not folder.exists()
    try:
        with staging(folder / MANIFEST, path) as staged:
            _write(module, dynamism, staged, folder)
    finally:
        if is_new:
            with suppress(OSError):  # it is empty only if the save failed
                folder.rmdir()


def _write(module: Module, dynamism: str, staged: Path, folder: Path) -> None:
    (staged / "program").write_bytes(to_bytecode(module, weights_as_arguments=True))
    try:
        safetensors.numpy.save_file(_storable(module), staged / "weights")
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
    shutil.copymode(staged / "program", staged / "weights")
    files, earlier = {}, _listed(folder)
    for part, suffix in _SUFFIXES.items():
        digest = _sha256(staged / part)
        files[part] = {"path": f"{part}-{digest[:16]}{suffix}", "sha256": digest}
        publish(staged / part, folder / files[part]["path"])
    manifest = {"format": _FORMAT, "version": _VERSION, "dynamism": dynamism, "files": files}
    (staged / MANIFEST).write_bytes(f"{json.dumps(manifest, indent=2)}\n".encode())
    publish(staged / MANIFEST, folder / MANIFEST)
    current = {file["path"] for file in files.values()}
    for entry in list(folder.iterdir()):
        with suppress(OSError):  # Windows keeps a file that is being loaded, until a later save
            if entry.name not in current and (entry in earlier or _is_named_after_content(entry)):
                entry.unlink()


def _storable(module: Module) -> dict[str, np.ndarray]:
    """safetensors writes memory as it lies, keeps "__metadata__" for itself, and has no complex128."""
    stored = {}
    for name, array in (*module.weights.items(), *module.state.items()):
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
    if type(version := manifest.get("version")) is not int or version != _VERSION:
        raise FormatError(f"{folder} has format version {version!r}; upgrade hlo-export to read newer ones")
    return manifest


def _verified_file(folder: Path, manifest: dict[str, Any], part: str) -> Path:
    try:
        name, digest = (manifest["files"][part][key] for key in ("path", "sha256"))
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


def load(folder: Path) -> tuple[Module, Any]:
    """The polymorphic module, and the dynamism that it was exported with."""
    code, arrays, dynamism = read_whole(folder / MANIFEST, lambda: _read(folder))
    return from_bytecode(code, arrays), dynamism


def _read(folder: Path) -> tuple[bytes, dict[str, np.ndarray], Any]:
    manifest = _read_manifest(folder)
    program, weights = (_verified_file(folder, manifest, part) for part in _SUFFIXES)
    arrays = {}
    try:  # copied, since a mapping would change with the file
        for key, array in safetensors.numpy.load_file(weights, backend="pread").items():
            kind, _, name = key.partition("/")
            if kind == "complex":
                array = array.view(np.result_type(array, np.complex64))[..., 0]
            arrays[name] = array
    except (safetensors.SafetensorError, ValueError, TypeError, AttributeError) as error:
        raise FormatError(f"{weights} is damaged: {error}") from error
    return program.read_bytes(), arrays, manifest.get("dynamism")
