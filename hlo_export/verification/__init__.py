"""Comparing an artifact with eager PyTorch across the declared sizes."""

import dataclasses
import inspect
import logging
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

import torch
from torch.export import ExportedProgram

from hlo_export.artifacts.loading import as_program, load_artifact
from hlo_export.artifacts.methods import Methods
from hlo_export.artifacts.program import Program
from hlo_export.artifacts.tflite.device import ON_GPU
from hlo_export.artifacts.tflite.model import TFLiteModel
from hlo_export.capture import trees
from hlo_export.capture.arrays import takes_arrays, tensor_of
from hlo_export.capture.roots import method_of
from hlo_export.errors import CaptureError, ExportError, VerificationError
from hlo_export.interface.coverage import warn_caller
from hlo_export.interface.signature import Signature
from hlo_export.verification import orders, overflows
from hlo_export.verification.comparison import Comparison, limit_for
from hlo_export.verification.quantized import QuantizedComparison
from hlo_export.verification.report import Report, Row
from lowering.ir.stages import stage

_log = logging.getLogger("hlo_export")

Model: TypeAlias = Callable[..., Any] | ExportedProgram


def verify(
    artifact: Any,
    model: Model | Mapping[str, Model] | None = None,
    args: tuple[Any, ...] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    tolerance: float | None = None,
) -> Report:
    """Compare `artifact` with `model` at both ends of each range, between, and on each path.

    Print the result for a table. Its `ok` is false if declared sizes had to be skipped. For a file for the
    GPU or the web, its `overflows` are the tensors that pass 65,504, the most that float16 holds. Those
    also give a warning.

    Args:
        artifact: a `Program`, `Methods`, a `TFLiteModel`, or a path. Each signature is verified, unless one
            was picked, as in `artifact["decode"]`. Those that share state are also called in mixed orders.
        model: by default, the model that was exported in this process. A dict has one for each signature.
        args, kwargs: an example for the first or picked signature, whose values guide those of the inputs.
        tolerance: the largest error allowed, relative to an output's largest value. For a quantised file, it
            is the largest loss, as the file's report measures it.

    Raises:
        VerificationError: on a mismatch. It names the first op that diverges.
    """
    if isinstance(artifact, str | os.PathLike):
        artifact = load_artifact(artifact)
    if isinstance(artifact, Mapping) and not isinstance(artifact, Methods):
        artifact = Methods({name: as_program(each) for name, each in artifact.items()})
    elif not isinstance(artifact, TFLiteModel | Methods):
        artifact = as_program(artifact)
    parts = _parts(artifact)
    if isinstance(model, Mapping) and (unknown := model.keys() - parts.keys()):
        raise ExportError(f"the artifact has no signature {min(unknown)!r}")
    comparisons: dict[str, Comparison | None] = {}
    guessed = set()  # the signatures that may not be this model's
    for name, (part, program) in parts.items():
        is_first = name == next(iter(parts))
        own, example = _source_of(program)
        owner = None
        if is_first and (args is not None or kwargs is not None):
            example = args or (), kwargs or {}
        if isinstance(model, Mapping):
            own = model.get(name, own)
        elif model is not None and (method := _method_for(part.signature, model)) is not None:
            own, owner = method, model
        elif model is not None and (is_first or own is None):
            own = model
            guessed |= set() if is_first else {name}
        elif own is None and is_first:
            raise ExportError("a loaded artifact does not know its model; call verify(artifact, model)")
        if example is not None and callable(own) and not takes_arrays(own, example):
            example = trees.mapped(tensor_of, example)
        comparisons[name] = (
            None if own is None else _comparison(part, program, own, example, tolerance, owner)
        )
    return _combined(artifact, comparisons, guessed)


def verify_conversion(converted: TFLiteModel) -> Report:
    """Where a program has no model, because it was loaded, its results on XLA are the reference."""
    parts = _parts(converted).items()
    comparisons = {
        name: _comparison(part, program, *_source_of(program), None) for name, (part, program) in parts
    }
    return _combined(converted, comparisons)


def _comparison(artifact: Any, *arguments: Any) -> Comparison:
    kind = Comparison if limit_for(artifact) is None else QuantizedComparison
    return kind(artifact, *arguments)


def _parts(artifact: Program | Methods | TFLiteModel) -> dict[str, tuple[Any, Program | None]]:
    """Each signature to verify, with the program that it came from."""
    if isinstance(artifact, Program):
        return {"": (artifact, artifact)}
    if isinstance(artifact, Methods):
        return {name: (program, program) for name, program in artifact.items()}
    names = [artifact.picked] if artifact.picked else artifact.signatures
    return {name: (artifact[name], artifact[name].origin) for name in names}


def _method_for(signature: Signature, model: Any) -> Any:
    """Return the method of `model` that a signature was exported from, or None."""
    if not signature.method or inspect.isroutine(model) or isinstance(model, ExportedProgram):
        return None
    try:
        method = method_of(model, signature.method)
    except CaptureError:
        return None
    # A file must not get to choose both a method and, say, the path that it is called with.
    has_text = any(
        isinstance(x, str)
        for x in trees.leaves(signature.arguments([torch.empty(0)] * len(signature.inputs)))
    )
    if has_text or any(part.startswith("__") for part in signature.method.split(".")):
        raise ExportError(
            f"the artifact asks to call {signature.method!r}, which verify does not do unasked\n"
            "  fix: pass the method itself, or a dict with one for each signature"
        )
    return method


def _source_of(program: Program | None) -> tuple[Any, Any]:
    """Its model and example, where they are known."""
    origin = program.origin if program else None
    return (origin.model, origin.example) if origin else (None, None)


def _unverified(reason: str) -> Report:
    return Report([Row({}, None, reason, False)], "PyTorch")


def _combined(
    artifact: Any, comparisons: Mapping[str, Comparison | None], guessed: Collection[str] = ()
) -> Report:
    known = {name: each for name, each in comparisons.items() if each is not None}
    is_several = len(comparisons) > 1
    reports: list[tuple[str, Report]] = []
    mismatch = None
    for name, comparison in comparisons.items():
        partners = [
            each
            for group in orders.groups(known)
            if name in group
            for key, each in group.items()
            if key != name
        ]
        try:
            with stage("verify"):
                report = comparison.run(partners) if comparison else _unverified("no model was given")
        except VerificationError as error:
            report = error.report
            if name in guessed:
                report = _unverified("not this model's; pass a dict with a model for each signature")
                del known[name]
            elif mismatch is None:
                mismatch = VerificationError(f"in the signature {name!r}, {error}") if is_several else error
        reports.append((name, report))
    for group in orders.groups(known) if mismatch is None else ():
        with stage("verify"):
            reports.append(("mixed orders", report := orders.compare(group)))
        if mismatch is None and (row := next((row for row in report.rows if row.error and not row.ok), None)):
            mismatch = VerificationError(f"each signature is right by itself, but not {row.output}\n{report}")
    rows = [
        dataclasses.replace(row, signature=name if is_several else "")
        for name, report in reports
        for row in report.rows
    ]
    references = " and ".join(dict.fromkeys(report.reference for _, report in reports))
    artifact.verification = report = Report(rows, references, _overflows(artifact, known))
    _log.info("verification:\n%s", report)
    if mismatch is not None:
        mismatch.report = report
        raise mismatch
    if report.overflows:
        warn_caller(UserWarning(overflows.describe(report.overflows)))
    return report


def _overflows(artifact: Any, comparisons: Mapping[str, Comparison]) -> list[overflows.Overflow]:
    """Return the tensors that float16 cannot hold, on the example and at a few small sizes."""
    if not isinstance(artifact, TFLiteModel) or artifact.description.target not in ON_GPU:
        return []
    found = []
    for name, comparison in comparisons.items():
        calls = [tensors for _, tensors in comparison.samples()]
        if comparison.examples:
            calls.insert(0, comparison.examples)
        with stage("find_overflows"):
            found += overflows.find_overflows(artifact, name, calls)
    return found
