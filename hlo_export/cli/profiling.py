"""The command that shows where a .tflite file spends its time."""

import collections
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from hlo_export.artifacts.loading import load_artifact
from hlo_export.artifacts.tflite import device
from hlo_export.artifacts.tflite.description import read_metadata
from hlo_export.artifacts.tflite.model import TFLiteModel
from hlo_export.cli import answers, arrays, flags
from hlo_export.cli.console import progress
from hlo_export.errors import ExportError, InputError
from hlo_export.interface.coverage import format_dims
from hlo_export.interface.formats import user_path
from hlo_export.interface.signature import Signature
from hlo_export.runtime.litert import attribution, profiler
from lowering.ir import dtypes
from lowering.tflite import packages
from lowering.tflite.file import naming


def profile(
    artifact: Path,
    inputs: Sequence[str],
    dims: Sequence[str],
    signature: str | None,
    threads: int,
    runs: int,
    top: int,
    as_json: bool,
) -> None:
    if inputs and dims:
        raise ExportError("the inputs have their own sizes; give them or --dim, not both")
    model = load_artifact(artifact)
    if not isinstance(model, TFLiteModel):
        raise ExportError(f"profile is for a .tflite file; make one with `hlo-export convert {artifact}`")
    name = signature or next(iter(model.signatures))
    model = model[name]
    given = _read(model, inputs) if inputs else _made_up(model.signature, dims)
    with progress("Profiling"):
        try:
            model.fresh().run(*given)  # for errors in the user's terms
        except InputError as error:
            if inputs:
                raise
            raise InputError(f"{error}\n  fix: these inputs were made up; give a file of real ones") from None
        measured = _measure(model, name, user_path(artifact), given, threads, runs)
    ops = _with_sources(model, attribution.attribute(model.file.packed(), measured.events))
    report = {
        "signature": name,
        "dims": model.signature.solver.solve([x.shape for x in given]),
        "threads": threads,
        "milliseconds": measured.milliseconds,
        "peak_bytes": measured.peak_bytes,
        "layers": _totals(ops, "layer"),
        "lines": _totals(ops, "line"),
        "outside_xnnpack": _totals([op for op in ops if not op["kernels"]], "line"),
        "ops": ops,
    }
    click.echo(json.dumps(report, indent=2) if as_json else _text(report, top))


def _read(model: TFLiteModel, inputs: Sequence[str]) -> list[np.ndarray]:
    """Of a file with several texts, the first."""
    if len(inputs) == 1 and model.signature.task and not arrays.names_arrays(inputs[0]):
        return answers.sample_inputs(Path(inputs[0]), model)[0]
    return arrays.read_inputs(model.signature, inputs)


def _made_up(signature: Signature, texts: Sequence[str]) -> list[np.ndarray]:
    """Inputs at these sizes, and otherwise at the example's. A 1 is a valid token, and masks nothing."""
    dims = {name: signature.sizes.examples[name] for name in signature.solver.sources}
    for name, text in flags.by_name("--dim", texts, "NAME=SIZE").items():
        if name not in dims:
            raise ExportError(f"--dim names {name}, but the Dims are {', '.join(dims) or 'none'}")
        size, declared = flags.whole(text), signature.sizes.dims[name]
        if size is None or declared.nearest(size) != size:
            raise ExportError(f"--dim {name} must be one whole number with {declared}, not {text!r}")
        dims[name] = size
    shapes, random = signature.shapes_at(dims), np.random.default_rng(0)
    signature.solver.solve(shapes)
    return [
        (random.random(shape) if dtypes.is_float(spec.element) else np.ones(shape)).astype(spec.element)
        for spec, shape in zip(signature.inputs, shapes, strict=True)
    ]


def _measure(
    model: TFLiteModel, key: str, path: Path, given: Sequence[np.ndarray], threads: int, runs: int
) -> profiler.Measurement:
    key, feed = device.bare_call(model.description, key, model.feed(given))
    outputs, file = model.file.runner().run(key, feed), model.file.packed()
    keys = [file.SignatureDefs(i).SignatureKey().decode() for i in range(file.SignatureDefsLength())]
    folder = Path(str(packages.extra("ai_edge_litert").__file__)).parent
    library = next(folder.glob("libLiteRt.*"), None)
    if library is None:
        raise ExportError("this build of ai-edge-litert has no libLiteRt, which holds the profiler")
    try:
        return profiler.measure(library, path, keys.index(key), feed, outputs, threads, runs)
    except RuntimeError as error:
        raise ExportError(f"LiteRT cannot profile {path}: {error}") from None


def _with_sources(model: TFLiteModel, ops: Sequence[attribution.TimedOp]) -> list[dict[str, Any]]:
    stored = read_metadata(model.file.contents()).get(naming.SOURCES_KEY)
    sources = naming.unpack_sources(stored) if stored else None
    return [
        {
            "op": op.code,
            **(sources[op.subgraph][op.index] if sources else naming.Source("", ""))._asdict(),
            "kernels": list(op.kernels),
            "milliseconds": op.microseconds / 1000,
        }
        for op in ops
    ]


def _totals(ops: Sequence[Mapping[str, Any]], key: str) -> list[dict[str, Any]]:
    """A row for each value of `key`, the slowest first."""
    groups = collections.defaultdict(list)
    for op in ops:
        groups[op[key]].append(op)
    rows: list[dict[str, Any]] = [
        {
            key: value,
            "milliseconds": round(sum(op["milliseconds"] for op in group), 4),
            "ops": dict(collections.Counter(op["op"] for op in sorted(group, key=_time, reverse=True))),
        }
        for value, group in groups.items()
    ]
    return sorted(rows, key=_time, reverse=True)


def _time(row: Mapping[str, Any]) -> float:
    return row["milliseconds"]


def _text(report: Mapping[str, Any], top: int) -> str:
    total, peak = sum(map(_time, report["ops"])) or 1, report["peak_bytes"]
    where = f" at {format_dims(report['dims'])}" if report["dims"] else ""
    threads = f"{report['threads']} CPU thread{'s' * (report['threads'] > 1)}"
    outside = [op for op in report["ops"] if not op["kernels"]]
    lines = [
        f"time: {report['milliseconds']:.3f} ms a call{where}, on {threads}",
        f"peak memory: {'not known on this system' if peak is None else f'{peak / 1e6:.1f} MB'}",
        f"outside XNNPACK: {len(outside)} ops, {sum(map(_time, outside)) / total:.1%} of the time",
    ]
    tables = (
        ("layer", report["layers"], "layer", "(no layer)"),
        ("line", report["lines"], "line", "(no line)"),
        ("outside XNNPACK, at", report["outside_xnnpack"], "line", "(no line)"),
    )
    for title, rows, key, unnamed in tables:
        cells = [(_time(row), row[key] or unnamed, _first_ops(row["ops"])) for row in rows[:top]]
        if rest := rows[top:]:
            cells.append((sum(map(_time, rest)), f"({len(rest)} more)", ""))
        if cells:
            width = max(len(title), *(len(label) for _, label, _ in cells))
            lines += ["", f"{'ms':>9} {'share':>6}  {title:{width}}  ops"]
            lines += [
                f"{ms:9.3f} {ms / total:6.1%}  {label:{width}}  {ops}".rstrip() for ms, label, ops in cells
            ]
    return "\n".join(lines)


def _first_ops(counts: Mapping[str, int], most: int = 3) -> str:
    parts = [f"{count} {code}" for code, count in counts.items()]
    return ", ".join(parts[:most] + ["..."] * (len(parts) > most))
