"""Inputs from .npy and .npz files, pictures and sounds, and outputs as arrays. Nothing is unpickled."""

import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hlo_export.errors import ExportError, FormatError
from hlo_export.interface import nesting
from hlo_export.interface.atomic import atomic_file
from hlo_export.interface.coverage import warn_caller
from hlo_export.interface.formats import NPY, NPZ, suffix_of, user_path
from hlo_export.interface.signature import Signature, TensorSpec
from hlo_export.tasks import media
from lowering.ir import dtypes

SUFFIXES = (NPY.suffix, NPZ.suffix)
_MAGICS = (b"\x93NUM", b"PK\x03\x04")


def names_arrays(text: str) -> bool:
    """As against a text, a picture or a sound."""
    if suffix_of(text) in SUFFIXES and len(text.split()) == 1:
        return True
    for path in map(os.path.expanduser, (text, text.partition("=")[2].strip())):
        if os.path.isfile(path) and os.access(path, os.R_OK):
            with open(path, "rb") as file:
                return suffix_of(path) in SUFFIXES or file.read(4) in _MAGICS
    return False


def _from_media(spec: TensorSpec, path: Path, rate: int | None) -> np.ndarray:
    """Return a picture's bytes or a sound's samples, with the axes of `spec`."""
    rank = len(spec.shape)
    if suffix_of(path) in media.SOUND_SUFFIXES:
        if not dtypes.is_float(spec.element) or rank not in (1, 2, 3) or spec.shape[1:-1] not in ((), (1,)):
            raise ExportError(f"{path} is a sound, but {spec} is no waveform")
        samples, own_rate = media.sound(path, rate)
        if rate is None:
            warn_caller(UserWarning(f"{path} is given at its own {own_rate} Hz; --rate names the model's"))
        return samples.reshape((1,) * (rank - 1) + (-1,))
    if spec.element != np.uint8 or rank not in (3, 4) or 3 not in (spec.shape[-1], spec.shape[-3]):
        raise ExportError(
            f"{path} is a picture, but the artifact does not say how to make {spec} of one\n"
            "  fix: export it with --task, which puts the checkpoint's processing into the file"
        )
    pixels = media.picture(path)
    pixels = pixels if spec.shape[-1] == 3 else np.moveaxis(pixels, 2, 0)
    return pixels[None] if rank == 4 else pixels


def _read(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            found = np.load(file, allow_pickle=False)
            if isinstance(found, np.ndarray):
                return found
            return {name: np.asarray(found[name]) for name in found}
    except FileNotFoundError:
        raise FormatError(f"{path} does not exist") from None
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise FormatError(f"{path} is not a whole .npy or .npz file of numbers") from error


def _as_input(spec: TensorSpec, array: np.ndarray) -> np.ndarray:
    """numpy makes 64-bit arrays by default, so floats are rounded, and other values converted if they fit."""
    if array.dtype.kind not in "biufc":
        raise FormatError(f"{spec.name}: the file holds {array.dtype}, not numbers")
    converted = dtypes.to_array(array, spec.element)
    rounds = array.dtype.kind == "f" and dtypes.is_float(spec.element)
    if rounds and np.any(np.isfinite(array) & ~np.isfinite(converted)):
        raise FormatError(f"{spec.name}: has values that are too large for {spec.element}")
    if not (rounds or spec.element.kind == "c" or np.array_equal(converted, array)):
        raise FormatError(f"{spec.name}: has {array.dtype} values that do not fit {spec.element}")
    return converted


def _as_int(spec: TensorSpec, array: np.ndarray) -> np.ndarray:
    if array.size != 1 or array.dtype.kind not in "iuf" or not 0 <= array.item() < 2**62 or array.item() % 1:
        raise FormatError(f"{spec.name}: must be one whole number that is not negative")
    return nesting.int_carrier(int(array.item()), spec.name)


def _only(name: str, found: dict[str, np.ndarray], text: str) -> np.ndarray:
    """The array that NAME=FILE.npz means."""
    if name not in found and len(found) != 1:
        raise ExportError(f"{text} is ambiguous: the file holds {', '.join(found) or 'nothing'}")
    return found[name] if name in found else next(iter(found.values()))


def name_and_file(text: str) -> tuple[str, Path]:
    """The text is FILE or NAME=FILE."""
    name, _, file = (
        ("", "", text) if os.path.exists(user_path(text)) or "=" not in text else text.partition("=")
    )
    return name, user_path(file if os.path.exists(file) else file.strip())


def read_inputs(
    signature: Signature, texts: Sequence[str], levels: Sequence[TensorSpec] = (), rate: int | None = None
) -> list[np.ndarray]:
    """Each text is FILE or NAME=FILE. Arrays without a name fill the remaining inputs in order.

    `levels` are the inputs as a file with integer ports also takes them. `rate` is for sounds.
    """
    names, unnamed = [spec.name for spec in signature.inputs], []
    named: dict[str, Any] = {}  # arrays, and the paths of pictures and sounds
    for text in texts:
        name, file = name_and_file(text)
        is_media = suffix_of(file) in (*media.PICTURE_SUFFIXES, *media.SOUND_SUFFIXES)
        found: Any = file if is_media else _read(file)
        if not isinstance(found, dict):
            found = {name.strip(): found}
        elif name := name.strip():
            found = {name: _only(name, found, text)}
        for key, array in found.items():
            if key not in names and not name.strip() and (not key or key.startswith("arr_")):
                unnamed.append(array)
            elif key not in names or key in named:
                problem = "is given twice" if key in named else f"is not one of {', '.join(names)}"
                raise ExportError(f"the input {key!r} in {text} {problem}")
            else:
                named[key] = array
    if len(missing := [name for name in names if name not in named]) != len(unnamed):
        raise ExportError(
            f"got {len(named) + len(unnamed)} inputs, but needs {', '.join(map(str, signature.inputs))}"
        )
    named.update(zip(missing, unnamed, strict=True))
    for spec in signature.inputs:
        if isinstance(named[spec.name], Path):
            named[spec.name] = _from_media(spec, named[spec.name], rate)
    numbers = signature.calling.int_inputs
    as_they_are = {spec.name: spec for spec in levels if spec.element == named[spec.name].dtype}
    return [
        _as_int(spec, named[spec.name])
        if index in numbers
        else _as_input(as_they_are.get(spec.name, spec), named[spec.name])
        for index, spec in enumerate(signature.inputs)
    ]


def read_state(path: Path, current: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    found = _read(user_path(path))
    if not isinstance(found, dict):
        raise FormatError(f"{path} is not a .npz file")
    for name in found.keys() & current.keys():
        found[name] = _as_input(TensorSpec(name, current[name].dtype, ()), found[name])
    return found


def storable(x: np.ndarray) -> np.ndarray:
    """A .npy file cannot name bfloat16."""
    return x.astype(np.float32) if dtypes.is_bfloat16(x.dtype) else x


def named_outputs(signature: Signature, results: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    return dict(zip(signature.ports.outputs, map(storable, results), strict=True))


def preview(name: str, array: np.ndarray) -> str:
    first = [f"{value:.5g}" for value in array.flat[:6]]
    values = ", ".join(first if array.size <= 6 else [*first, "..."])
    return f"{name}: {array.dtype}{list(array.shape)} = {values}"


def write_outputs(path: Path, outputs: Mapping[str, np.ndarray]) -> None:
    kind = NPY if suffix_of(path) == NPY.suffix else NPZ
    if kind is NPY and len(outputs) != 1:
        raise ExportError(f"there are {len(outputs)} outputs, so name a .npz file")
    with atomic_file(path, kind) as file:
        if kind is NPY:
            np.save(file, next(iter(outputs.values())))
            return
        with zipfile.ZipFile(file, "w") as archive:  # np.savez takes names as keywords, and reserves some
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    np.save(entry, array)
