"""The labels, the tokenizer and the buckets that an artifact carries."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hlo_export.artifacts.tflite.model import TFLiteModel
from hlo_export.conversion.bucket_files import bucket_files
from hlo_export.errors import ExportError, FormatError
from hlo_export.generation.contract import Notes
from hlo_export.interface.atomic import publish, staging
from hlo_export.interface.formats import SaveError, user_path


def loaded(artifact: Any) -> Any:
    if not isinstance(artifact, str | os.PathLike):
        return artifact
    from hlo_export.artifacts.loading import load_signatures  # it imports JAX

    return load_signatures(artifact)


def task_file(artifact: Any, name: str) -> bytes | None:
    """Return a file of the task of a program, or of the picked signature of a .tflite file."""
    if not isinstance(artifact, TFLiteModel):
        return artifact.signature.task.all_files().get(name)
    signature = artifact.picked or next(iter(artifact.signatures))
    return artifact.files.get(artifact.description.file_name(signature, name))


def _files(artifact: Any) -> dict[str, bytes]:
    if isinstance(artifact, TFLiteModel):
        files, signatures = {**artifact.files, **bucket_files(artifact)}, list(artifact.signatures.values())
    else:
        programs = artifact.values() if isinstance(artifact, Mapping) else [artifact]
        signatures = [program.signature for program in programs]
        files = {name: x for each in signatures if each.task for name, x in each.task.all_files().items()}
    for signature in signatures:
        if signature.generation:
            files |= Notes.of(signature).contents()
    return files


def unpack(artifact: Any, folder: str | os.PathLike[str], *, replace: bool = False) -> list[Path]:
    """Write out the labels and the tokenizer that an artifact carries, for an app.

    A file for the target "integer" with buckets also gives a `.tflite` file for each bucket, as tflite-micro
    needs, and their sizes and scales in `buckets.json`.

    Args:
        artifact: a `Program`, a `TFLiteModel`, or the path of either.
        folder: where to write them. Other files there are left alone.
        replace: overwrite files of the same names. Without it, one that differs is an error.

    Returns:
        The paths of the files.
    """
    files = _files(loaded(artifact))
    if not files:
        raise ExportError("this artifact has no labels or tokenizer\n  fix: export it with --task")
    for name in files:
        if name in ("", ".", "..") or not name.isprintable() or set(name) & set("/\\:"):
            raise FormatError(f"the artifact holds a file named {name!r}, which is no plain name")
    paths = {user_path(folder) / name: contents for name, contents in files.items()}
    for path, contents in paths.items():
        if path.exists() and not (path.is_file() and (replace or path.read_bytes() == contents)):
            raise SaveError(f"{path} exists and differs, so it is left alone; --replace overwrites it")
    for path, contents in paths.items():
        with staging(path, path) as temporary:
            (temporary / "new").write_bytes(contents)
            publish(temporary / "new", path)
    return list(paths)
