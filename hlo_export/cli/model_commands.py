"""The commands that take a PyTorch model, and so import torch."""

import functools
import json
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

import hlo_export
from hlo_export.artifacts.bundle import BUNDLE
from hlo_export.artifacts.loading import load_signatures
from hlo_export.artifacts.methods import Methods
from hlo_export.checkpoints import adapters
from hlo_export.cli import embedding, flags, tasks, text_commands, text_tasks
from hlo_export.cli.console import progress
from hlo_export.cli.file_commands import convert_to_file, converted
from hlo_export.cli.methods import exported_methods, owner_of
from hlo_export.cli.outputs import checked_format
from hlo_export.cli.shapes import parse_constants, parse_inputs
from hlo_export.cli.sources import LoadedModel, load_source
from hlo_export.cli.suggestion import suggested_flags
from hlo_export.conversion import quantization, targets
from hlo_export.errors import ExportError, VerificationError
from hlo_export.generation import folders, litertlm
from hlo_export.interface.atomic import atomic_file
from hlo_export.interface.formats import BYTECODE, LITERTLM, TEXT, TFLITE, Format, user_path
from hlo_export.saved_model import SAVED_MODEL
from hlo_export.tasks import heads
from lowering.library.extras import optional


def export(
    source: str,
    output: Path,
    kept: Sequence[str],
    methods: Sequence[str],
    shapes: Sequence[str],
    dims: Sequence[str],
    constants: Sequence[str],
    dynamism: str,
    model_class: str | None,
    weights: str | None,
    verify: bool,
    trust_small_sizes: bool,
    task: str | None,
    max_length: int | None,
    prepared_text: bool,
    chat_template: Path | None,
    text_only: bool,
    without_sound: bool,
    threshold: float | None,
    labels: Path | None,
    **conversion: Any,
) -> None:
    may_have_task = not (shapes or constants or methods) and task not in ("generation", "embedding")
    sides = tasks.sides(dims) if may_have_task else {}
    inputs, values = parse_inputs(shapes, () if sides or task else dims), parse_constants(constants)
    folder = folders.GENERATION_FOLDER if task == "generation" else BUNDLE
    kind = checked_format(output, folder, TFLITE, LITERTLM, SAVED_MODEL, BYTECODE, TEXT)
    if kind not in (TFLITE, LITERTLM) and (flag := flags.first_given(conversion)):
        raise ExportError(f"{flag} is for a .tflite file, but the output is {output}")
    # Before the slow steps:
    if kind is SAVED_MODEL:
        optional("tensorflow", "tensorflow")
    target = targets.target_named(conversion["target"] or "cpu")
    quantization.mode_of(conversion["quantize"], target, has_samples=bool(conversion["samples"]))
    flags.parse_buckets(conversion["buckets"])
    task = task or ("generation" if kind is LITERTLM else None)
    _require_fit(task, kind, bool(shapes or (dims and not sides) or constants), max_length)
    if methods and task:
        raise ExportError("a task has its own methods; leave out --method")
    if kept and task:
        raise ExportError("a task has its own outputs; leave out --output")
    if len(set(methods)) > 1 and kind in (TEXT, BYTECODE):
        raise ExportError(f"{kind.name} holds one program; name a folder, a .tflite file or a SavedModel")
    if prepared_text and task != "embedding":
        raise ExportError("--prepared-text is for --task embedding")
    if task != "generation" and (
        flag := flags.first_given(
            {"chat_template": chat_template, "text_only": text_only, "without_sound": without_sound}
        )
    ):
        raise ExportError(f"{flag} is for --task generation")
    with progress("Loading the model"):
        loaded = load_source(source, model_class, weights, heads.auto_class(task))
    if not task and may_have_task and (kind is TFLITE or sides):
        task = tasks.implied(loaded, is_needed=target is targets.MEDIAPIPE)
    if task in (None, "generation", "embedding"):
        parse_inputs(shapes, dims)  # no task takes the Dims after all
        if flag := flags.first_given({"threshold": threshold is not None, "labels": labels}):
            raise ExportError(f"{flag} is for a --task that has classes")
    loaded.constants = values
    if task == "generation":
        processor = text_tasks.processor_of(loaded, chat_template, text_only)
        max_length = max_length or text_tasks.usual_length(loaded)
        parts = {"text_only": text_only, "without_sound": without_sound}
        _export_for_generation(processor, loaded, output, kind, max_length, parts, verify, conversion)
        return
    program: Any
    if task == "embedding":
        checkpoint = os.path.expanduser(source if os.path.exists(source) else source.strip())
        checkpoint = adapters.home_of(checkpoint, "modules.json")
        if not prepared_text:
            embedding.require_plain_text(checkpoint)
        with progress("Exporting"):
            program = text_tasks.for_embedding(checkpoint, loaded, max_length, dynamism)
    elif task:
        options = {"max_length": max_length, "threshold": threshold, "dynamism": dynamism, **sides}
        program = tasks.exported(loaded, task, labels, target=target.name, **options)
    elif methods:
        program = exported_methods(loaded, methods, inputs, dynamism)
        if inputs:
            program = Methods({name: tasks.opened(each, loaded) for name, each in program.items()})
        program = program[methods[0]] if kind in (TEXT, BYTECODE) else program
    else:
        program = _exported(loaded, inputs, dynamism=dynamism, trust_small_sizes=trust_small_sizes)
    if kept:
        program = program.with_outputs(*kept)
    if kind is TFLITE:
        convert_to_file(program, output, verify=verify, **conversion)
        return
    if verify:
        with progress("Verifying"):
            report = hlo_export.verify(program)
        click.echo(report)
    with progress("Saving"):
        if kind is TEXT:
            with atomic_file(output, TEXT) as file:
                file.write(program.text().encode())
        elif kind is BYTECODE:
            with atomic_file(output, BYTECODE) as file:
                file.write(program.bytecode())
        elif kind is SAVED_MODEL:
            hlo_export.to_saved_model(program, output)
        else:
            program.save(output)


def _require_fit(task: str | None, kind: Format, has_shapes: bool, max_length: int | None) -> None:
    if task and has_shapes:
        raise ExportError(
            "a task has its own shapes; "
            "in place of --shape and --dim, give --max-length, or for pictures --dim height and width"
        )
    if max_length and not task:
        raise ExportError("--max-length is for --task; give other ranges with --dim")
    if task and kind in ((TEXT, BYTECODE, SAVED_MODEL) if task == "generation" else (LITERTLM,)):
        raise ExportError(f"{kind.name} cannot hold a model for {task}; name a .tflite file or a folder")


def _exported(loaded: LoadedModel, inputs: Any, **options: Any) -> Any:
    if loaded.needs_shapes and not hasattr(loaded.model, "forward"):
        raise ExportError("the model has no forward; name one of its methods with --method")
    if not inputs and loaded.needs_shapes:
        with progress("Trying some shapes"):
            command = shlex.join([*_typed_command(), *suggested_flags(loaded)])
        raise ExportError(f"give a --shape for each input, with the ranges that you need, as in\n  {command}")
    args, kwargs, axes = loaded.with_shapes(inputs)
    with progress("Exporting"):
        program = hlo_export.export_to_stablehlo(loaded.model, args, kwargs, dynamic_shapes=axes, **options)
    loaded.require_trained(program.polymorphic.weights)
    return tasks.opened(program, loaded) if inputs else program


def _export_for_generation(
    processor: Any,
    loaded: LoadedModel,
    output: Path,
    kind: Format,
    max_length: int,
    parts: Mapping[str, bool],
    verify: bool,
    conversion: Any,
) -> None:
    is_static, pictures = conversion["target"] in ("gpu", "web"), None
    if kind is LITERTLM:
        pictures = litertlm.pictures_of(loaded.model.model, processor, is_static)
        tokenizer = pictures.tokenizer if pictures else processor
        template = litertlm.checked_template(loaded.model.model, tokenizer, max_length)
    with progress("Exporting"):
        programs = text_tasks.for_generation(loaded, max_length, processor=processor, **parts)
    if kind is LITERTLM:
        model = converted(litertlm.signatures(programs, is_static), verify=verify, **conversion)
        if pictures:
            pictures.convert(functools.partial(converted, verify=verify, **conversion))
        with progress("Saving"):
            litertlm.save(model, tokenizer, template, output, pictures)
        return
    programs = text_tasks.with_tokenizer(programs, loaded, processor)
    if kind is TFLITE:
        convert_to_file(programs, output, verify=verify, **conversion)
        return
    for program in programs.values() if verify else ():
        click.echo(hlo_export.verify(program))
    with progress("Saving"):
        folders.save(programs, output)


def _options() -> list[Any]:
    """Those that the user gave."""
    context = click.get_current_context()
    given = ParameterSource.COMMANDLINE
    return [each for each in context.command.params if context.get_parameter_source(each.name or "") == given]


def _typed_command() -> list[str]:
    words, values = ["hlo-export", "export"], click.get_current_context().params
    for option in _options():
        if isinstance(option, click.Argument):
            words.append(values[option.name])
        elif option.is_flag:
            words.append(option.opts[0])
        else:
            for value in values[option.name] if option.multiple else [values[option.name]]:
                words += [option.opts[0], str(value)]
    return words


def verify(
    artifact: Path,
    source: str,
    tolerance: float | None,
    model_class: str | None,
    weights: str | None,
    accelerator: str,
    as_json: bool,
) -> None:
    loaded: Any
    if artifact.suffix.lower() == ".litertlm":
        loaded = litertlm.model_in(user_path(artifact), accelerator)
    else:
        loaded = load_signatures(artifact, accelerator)
    first = next(iter(loaded.values())) if isinstance(loaded, Mapping) else loaded
    task = first.signature.task
    with progress("Loading the model"):
        found = load_source(source, model_class, weights, heads.auto_class(task.name if task else None))
    try:
        with progress("Verifying"):
            if text_commands.is_for_generation(loaded):
                report = text_tasks.verified_generation(loaded, found, tolerance)
            else:
                model = tasks.module_of(found, task) if task else found.model
                model = owner_of(model) if first.signature.method else model
                report = hlo_export.verify(loaded, model, tolerance=tolerance)
    except VerificationError as error:
        if as_json:
            click.echo(json.dumps(error.report.to_json(), indent=2))
        raise
    click.echo(json.dumps(report.to_json(), indent=2) if as_json else report)
