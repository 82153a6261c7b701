"""Comparing an artifact with eager PyTorch across the declared sizes."""

import dataclasses
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch.export import ExportedProgram

from hlo_export.artifacts.loading import as_program, load_artifact
from hlo_export.artifacts.program import Program
from hlo_export.artifacts.tflite.model import TFLiteModel
from hlo_export.errors import ExportError, VerificationError
from hlo_export.verification.comparison import Comparison
from hlo_export.verification.report import Report, Row
from lowering.ir.stages import stage

_log = logging.getLogger("hlo_export")

Model: TypeAlias = torch.nn.Module | ExportedProgram


def verify(
    artifact: Any,
    model: Model | Mapping[str, Model] | None = None,
    args: tuple[Any, ...] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    tolerance: float | None = None,
) -> Report:
    """Compare `artifact` with `model` at both ends of each range, between, and on each path.

    Print the result for a table. Its `ok` is false if declared sizes had to be skipped.

    Args:
        artifact: a `Program`, a `TFLiteModel`, or the path of either. Each signature of a file is verified,
            unless one was picked, as in `artifact["decode"]`.
        model: by default, the model that was exported in this process. A dict has one for each signature.
        args, kwargs: an example for the first or picked signature, whose values guide those of the inputs.
        tolerance: the largest error allowed, relative to an output's largest value.

    Raises:
        VerificationError: on a mismatch. It names the first op that diverges.
    """
    if isinstance(artifact, str | os.PathLike):
        artifact = load_artifact(artifact)
    if not isinstance(artifact, TFLiteModel):
        artifact = as_program(artifact)
    parts = _parts(artifact)
    if isinstance(model, Mapping) and (unknown := model.keys() - parts.keys()):
        raise ExportError(f"the artifact has no signature {min(unknown)!r}")

    def compare(name: str) -> Report:
        (part, program), is_first = parts[name], name == next(iter(parts))
        own, example = _source_of(program)
        if is_first and (args is not None or kwargs is not None):
            example = args or (), kwargs or {}
        if isinstance(model, Mapping):
            own = model.get(name, own)
        elif model is not None and (is_first or own is None):
            try:
                return Comparison(part, program, model, example, tolerance).run()
            except VerificationError:
                if is_first:
                    raise
                return _unverified("not this model's; pass a dict with a model for each signature")
        if own is not None:
            return Comparison(part, program, own, example, tolerance).run()
        if is_first and not isinstance(model, Mapping):
            raise ExportError("a loaded artifact does not know its model; call verify(artifact, model)")
        return _unverified("no model was given")

    return _combined(artifact, list(parts), compare)


def verify_conversion(converted: TFLiteModel) -> Report:
    """Where a program has no model, because it was loaded, its results on XLA are the reference."""
    parts = _parts(converted)

    def compare(name: str) -> Report:
        part, program = parts[name]
        assert program is not None
        model, example = _source_of(program)
        return Comparison(part, program, model, example, None).run()

    return _combined(converted, list(parts), compare)


def _parts(artifact: Program | TFLiteModel) -> dict[str, tuple[Any, Program | None]]:
    """Each signature to verify, with the program that it came from."""
    if isinstance(artifact, Program):
        return {"": (artifact, artifact)}
    names = [artifact.picked] if artifact.picked else artifact.signatures
    return {name: (artifact[name], artifact[name].origin) for name in names}


def _source_of(program: Program | None) -> tuple[Any, Any]:
    """Its model and example, where they are known."""
    origin = program.origin if program else None
    return (origin.model, origin.example) if origin else (None, None)


def _unverified(reason: str) -> Report:
    return Report([Row({}, None, reason, False)], "PyTorch")


def _combined(artifact: Any, names: Sequence[str], compare: Callable[[str], Report]) -> Report:
    reports, mismatch = [], None
    for name in names:
        try:
            with stage("verify"):
                reports.append(compare(name))
        except VerificationError as error:
            reports.append(error.report)
            if mismatch is None:
                mismatch = VerificationError(f"in the signature {name!r}, {error}") if names[1:] else error
    rows = [
        dataclasses.replace(row, signature=name if names[1:] else "")
        for name, report in zip(names, reports, strict=True)
        for row in report.rows
    ]
    references = " and ".join(dict.fromkeys(report.reference for report in reports))
    artifact.verification = report = Report(rows, references)
    _log.info("verification:\n%s", report)
    if mismatch is not None:
        mismatch.report = report
        raise mismatch
    return report
