"""The commands that need only an artifact. Results go to standard output, and all else to standard error."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

import hlo_export
from hlo_export.artifacts.loading import as_program, load_artifact, load_signatures
from hlo_export.artifacts.methods import Methods
from hlo_export.artifacts.program import Program
from hlo_export.artifacts.tflite.model import TFLiteModel
from hlo_export.cli import answers, arrays, flags, summary, text_commands
from hlo_export.cli.console import progress
from hlo_export.cli.outputs import checked_format, require_apart
from hlo_export.cli.words import parse_axes
from hlo_export.errors import ExportError
from hlo_export.interface.coverage import Coverage
from hlo_export.interface.formats import NPY, NPZ, TFLITE, user_path
from hlo_export.saved_model import SAVED_MODEL
from hlo_export.tasks import drawing, files
from lowering.passes.declaring import declare
from shape_inference import DimRange, symbol


def convert(
    source: Path,
    output: Path,
    shapes: Sequence[str],
    dims: Sequence[str],
    kept: Sequence[str],
    **options: Any,
) -> None:
    ranges = flags.parse_ranges(dims)
    require_apart(output, [source, *options["samples"]])
    is_saved_model = checked_format(output, TFLITE, SAVED_MODEL) is SAVED_MODEL
    if is_saved_model and (flag := flags.first_given(options)):
        raise ExportError(f"{flag} is for a .tflite file, but the output is {output}")
    program = load_signatures(source)
    if isinstance(program, TFLiteModel):
        raise ExportError(f"{source} is a .tflite file already; convert the bundle that it came from")
    if shapes and isinstance(program, Mapping):
        raise ExportError(f"--shape is for one program, but {source} holds {', '.join(program)}")
    if (dims or kept or is_saved_model) and isinstance(program, Mapping) and not isinstance(program, Methods):
        raise ExportError(
            f"--dim, --output and a SavedModel are for one bundle, but {source} holds {', '.join(program)}"
        )
    if shapes:
        program = as_program(program, parse_axes(shapes, ranges))
    if ranges:
        program = _each_within(program, ranges) if isinstance(program, Methods) else _within(program, ranges)
    if kept:
        program = program.with_outputs(*kept)
    if not is_saved_model:
        convert_to_file(program, output, **options)
        return
    with progress("Saving"):
        hlo_export.to_saved_model(program, output)


def _each_within(methods: Methods, ranges: Mapping[str, DimRange]) -> Methods:
    """Each takes the ranges of its own Dims."""
    known = {name: program.signature.solver.sources for name, program in methods.items()}
    if unknown := ranges.keys() - {dim for dims in known.values() for dim in dims}:
        raise ExportError(f"--dim names {min(unknown)}, which no method has")
    own = {name: {dim: each for dim, each in ranges.items() if dim in known[name]} for name in methods}
    return Methods({name: _within(each, own[name]) if own[name] else each for name, each in methods.items()})


def _within(program: Program, ranges: Mapping[str, DimRange]) -> Program:
    """Single sizes make it static, so then each Dim needs one."""
    known, fixed = (
        program.signature.solver.sources.keys(),
        {name: dim.min for name, dim in ranges.items() if dim.min == dim.max},
    )
    if fixed.keys() == ranges.keys() == known:
        return program.refine(*program.signature.shapes_at({name: size or 0 for name, size in fixed.items()}))
    if fixed.keys() == ranges.keys() or not ranges.keys() <= known:
        raise ExportError(
            f"--dim must fix each of the Dims, or bound some; they are {', '.join(known) or 'none'}"
        )
    pairs = [(symbol(name), fixed.get(name, symbol(name))) for name in ranges]
    bounded = {name: dim for name, dim in ranges.items() if name not in fixed}
    return program.derived(lambda module: Coverage().attached_to(declare(module, pairs, bounded)))


def convert_to_file(program: Any, output: Path, samples: Sequence[Path], **options: Any) -> None:
    model = converted(program, samples, **options)
    with progress("Saving"):
        model.save(output)


def converted(
    program: Any,
    samples: Sequence[Path],
    target: str | None,
    buckets: Sequence[str],
    integer_io: Sequence[str],
    state: str | None,
    **options: Any,
) -> TFLiteModel:
    """`program` may be several, by name. `options` are those of `to_tflite`."""
    options.update(target=target or "cpu", buckets=flags.parse_buckets(buckets))
    options.update(integer_io=flags.parse_integer_io(integer_io), state=state or "explicit")
    options["repack_cache"] = options.get("repack_cache") is not False
    calls: Any
    if not samples or not isinstance(program, Mapping):
        calls = [call for path in samples for call in _calls(program, path)]
    elif isinstance(program, Methods):
        calls = _samples_by_method(program, samples)
    else:
        raise ExportError("--sample is for one program; for several, use a mode such as dynamic_int8")
    with progress("Converting"):
        model = hlo_export.to_tflite(program, samples=calls or None, **options)
    if options["quantize"] and model.quantization:
        click.echo(model.quantization.describe(model.file.size))
    if model.verification:
        click.echo(model.verification)
    return model


def _samples_by_method(methods: Methods, samples: Sequence[Path]) -> dict[str, list[Any]]:
    """Each is METHOD=FILE, or a FILE for all the methods that have inputs."""
    calls: dict[str, list[Any]] = {name: [] for name, each in methods.items() if each.signature.inputs}
    for method, file in map(arrays.name_and_file, map(str, samples)):
        for name in [method] if method else list(calls):
            calls.setdefault(name, []).extend(_calls(methods[name], file))
    if empty := [name for name, found in calls.items() if not found]:
        raise ExportError(f"{empty[0]} has no sample; give one as --sample {empty[0]}=FILE")
    return calls


def _calls(program: Program, path: Path) -> list[dict[str, Any]]:
    """Return the arguments of each call in a file or a folder."""
    signature, calls = program.signature, []
    for file in answers.sample_files(path, program):
        for inputs in answers.sample_inputs(file, program):
            args, kwargs = signature.arguments(inputs)
            calls.append({**dict(zip(signature.calling.positional, args, strict=True)), **kwargs})
    return calls


def unpack(artifact: Path, output: Path, replace: bool) -> None:
    for path in files.unpack(artifact, output, replace=replace):
        click.echo(path)


def inspect(artifact: Path, as_json: bool) -> None:
    loaded = load_signatures(artifact)
    if not isinstance(loaded, Mapping):
        click.echo(json.dumps(summary.to_json(loaded), indent=2) if as_json else summary.to_text(loaded))
    elif as_json:
        click.echo(json.dumps({name: summary.to_json(each) for name, each in loaded.items()}, indent=2))
    else:
        click.echo("\n\n".join(f"{name}\n{summary.to_text(each)}" for name, each in loaded.items()))


def _picked(loaded: Program | Methods | TFLiteModel, signature: str | None) -> Program | TFLiteModel:
    if signature is None:
        return next(iter(loaded.values())) if isinstance(loaded, Mapping) else loaded
    if isinstance(loaded, Program):
        raise ExportError("only a .tflite file or a bundle of methods has signatures to choose from")
    return loaded[signature]


def run(
    artifact: Path,
    inputs: Sequence[str],
    output: Path | None,
    signature: str | None,
    state_file: Path | None,
    accelerator: str,
    as_json: bool,
    rate: int | None,
    **options: Any,
) -> None:
    """`options` are those of `predict`."""
    sources = [artifact, *(arrays.name_and_file(text)[1] for text in inputs)]
    kind = None
    if output:
        require_apart(output, sources)
        kind = checked_format(output, NPZ, NPY, *drawing.PICTURES)
    if state_file:
        require_apart(state_file, sources)
        if output and NPZ.target(state_file) == Path(os.path.realpath(user_path(output))):
            raise ExportError("--state-file and --output must be different files")
        checked_format(state_file, NPZ)
    are_arrays = bool(inputs) and all(map(arrays.names_arrays, inputs))
    whole = (load_artifact if are_arrays else load_signatures)(artifact, accelerator)
    if not are_arrays and not signature and text_commands.is_for_generation(whole):
        given_flags = {**options, "output": output, "state_file": state_file, "rate": rate}
        if flag := flags.first_given(given_flags):
            raise ExportError(f"{flag} is not for generation; hlo-export generate has the options for that")
        text_commands.answer(whole, inputs, as_json)
        return
    loaded = _picked(whole, signature)
    if loaded.signature.task and not are_arrays:
        if flag := flags.first_given({"state_file": state_file, "rate": rate}):
            raise ExportError(f"{flag} is not for {loaded.signature.task.name}")
        answers.run(loaded, inputs, output, kind, as_json, **options)
        return
    if kind in drawing.PICTURES or flags.first_given(options):
        what = flags.first_given(options) or "drawing"
        raise ExportError(f"{what} needs an artifact from export --task, and a picture or a text to run on")
    if state_file and user_path(state_file).exists():
        loaded.load_state(arrays.read_state(state_file, loaded.current_state()))
    levels = loaded.stored_signature.inputs if isinstance(loaded, TFLiteModel) else ()
    given = arrays.read_inputs(loaded.signature, inputs, levels, rate)
    with progress("Running"):
        outputs = arrays.named_outputs(loaded.signature, loaded.run(*given))
    if output:
        arrays.write_outputs(output, outputs)
    if state_file:
        arrays.write_outputs(
            state_file, {name: arrays.storable(x) for name, x in loaded.current_state().items()}
        )
    if as_json:
        click.echo(json.dumps({name: array.tolist() for name, array in outputs.items()}, default=str))
        return
    for name, array in outputs.items():
        click.echo(f"{name}: {array.dtype}{list(array.shape)}" if output else arrays.preview(name, array))
