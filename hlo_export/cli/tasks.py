"""`export --task` for pictures and classes, and what else the command takes from a checkpoint's processor."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from hlo_export.artifacts.opening import opening_at
from hlo_export.artifacts.program import Program
from hlo_export.checkpoints import adapters
from hlo_export.checkpoints.checkpoint import Checkpoint
from hlo_export.cli import flags
from hlo_export.cli.console import progress
from hlo_export.cli.embedding import Embedder
from hlo_export.cli.sources import LoadedModel
from hlo_export.cli.suggestion import stated_size
from hlo_export.errors import ExportError
from hlo_export.interface.formats import user_path
from hlo_export.interface.task import EMBEDDING, IMAGE_TASKS, Task
from hlo_export.tasks import exporting, heads, media, texts
from hlo_export.tasks.processing import processing_of


def sides(dims: Sequence[str]) -> dict[str, tuple[int, int]]:
    """Return the ranges of a picture's sides, if those are all that --dim gives."""
    if not flags.by_name("--dim", dims, "NAME=MIN:MAX").keys() <= {"height", "width"}:
        return {}
    ranges = flags.parse_ranges(dims)
    return {name: (dim.min or 1, dim.max or exporting.SIDES[1]) for name, dim in ranges.items()}


def _checkpoint(loaded: LoadedModel) -> Checkpoint:
    return loaded.checkpoint or Checkpoint(loaded.model)


def implied(loaded: LoadedModel, is_needed: bool) -> str | None:
    """Return the task of a trained checkpoint that has all that its task needs."""
    checkpoint = _checkpoint(loaded)
    task = heads.task_of(checkpoint.model)
    if task is None or is_needed:
        return task
    if loaded.checkpoint is None or checkpoint.is_random:
        return None
    try:
        if task in IMAGE_TASKS:
            processing_of(checkpoint.model, checkpoint.weights)
        else:
            texts.tokenizer_of(checkpoint.model)
    except ExportError:
        return None
    click.echo(f"Exporting for --task {task}. With --shape, the file would hold the model alone.", err=True)
    return task


def exported(loaded: LoadedModel, task: str, labels: Path | None, **options: Any) -> Program:
    names = None
    if labels:
        names = [line.strip() for line in media.text(user_path(labels)).strip().split("\n")]
    with progress("Exporting"):
        return exporting.export_for_task(_checkpoint(loaded), task, labels=names, **options)


def module_of(loaded: LoadedModel, task: Task) -> Any:
    """Return the model with the processing that an artifact for `task` holds."""
    checkpoint = _checkpoint(loaded)
    if task.name == EMBEDDING and heads.library_of(checkpoint.model) == "transformers":
        return Embedder(
            checkpoint.model, adapters.home_of(checkpoint.model.name_or_path, "modules.json")
        ).eval()
    if heads.task_of(checkpoint.model) == task.name:
        return exporting.module_of(checkpoint, task)
    if loaded.checkpoint:
        raise ExportError(f"the artifact is for {task.name}, and {type(checkpoint.model).__name__} is not")
    return loaded.model  # the user's own, which may do the processing itself


def opened(program: Program, loaded: LoadedModel) -> Program:
    """The example from --shape is made up. A file should open with a batch of 1, at its own size."""
    ranks = {place: len(spec.shape) for place, spec in enumerate(program.signature.inputs)}
    program = opening_at(program, {(place, 0): 1 for place, rank in ranks.items() if rank > 1})
    images = [place for place, rank in ranks.items() if rank == 4]
    if not images or not loaded.checkpoint:
        return program
    model = loaded.checkpoint.model
    size = stated_size(model)
    if heads.task_of(model) in IMAGE_TASKS:
        with contextlib.suppress(ExportError):
            size = processing_of(model, loaded.checkpoint.weights).own_size(model)
    return opening_at(program, {(place, 2 + axis): size[axis] for place in images for axis in (0, 1)})
