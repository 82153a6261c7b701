"""Exporting a checkpoint, with its own processing, for its task."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch.export import Dim

from hlo_export import verification
from hlo_export.artifacts.opening import opening_at
from hlo_export.artifacts.program import Program
from hlo_export.capture.adapters import merged
from hlo_export.checkpoints import hugging_face, libraries
from hlo_export.checkpoints.checkpoint import Checkpoint
from hlo_export.conversion.targets import MEDIAPIPE, target_named
from hlo_export.errors import ExportError
from hlo_export.export import export_to_stablehlo
from hlo_export.interface import task as tasks
from hlo_export.interface.task import Task
from hlo_export.tasks import heads, padding, pictures, texts
from hlo_export.tasks.processing import Processing, processing_of

Side: TypeAlias = int | tuple[int, int] | None

SIDES = (16, 8192)  # from an icon to a photograph of 50 megapixels
_USUAL_THRESHOLD = 0.5


def export_for_task(
    model: Any,
    task: str | None = None,
    *,
    processor: Any = None,
    labels: Sequence[str] | None = None,
    height: Side = None,
    width: Side = None,
    max_length: int | None = None,
    threshold: float | None = None,
    target: str = "cpu",
    dynamism: str = "polymorphic",
    verify: bool = False,
) -> Program:
    """Export a checkpoint with its own processing, labels and tokenizer. See docs/tasks.md.

    Args:
        model: a module, or a checkpoint: a Hugging Face id or folder, "timm:NAME" or "torchvision:NAME".
        task: "image-classification", "object-detection", "image-segmentation", "text-classification" or
            "token-classification". By default, the one that the model was trained for.
        processor: what prepares an input, in place of the checkpoint's own: a tokenizer or image processor of
            transformers', torchvision's weights, or a transform of a uint8 tensor, (3, height, width).
        labels: the names of the classes, in place of the checkpoint's own.
        height, width: of the pictures: one size, or the least and the most. By default 16 to 8192.
        max_length: the most tokens of a text. By default the checkpoint's limit, or else 2048.
        threshold: the score that a detection must pass. By default 0.5.
        target: "mediapipe" gives the program that `to_tflite` needs for that target. The others share one.
        dynamism, verify: as for `export_to_stablehlo`.

    Returns:
        A `Program` that takes a picture's bytes or a text's tokens. `predict` gives its answers.
    """
    task = task and heads.checked_name(task)
    checkpoint = _checkpoint(model, task)
    notes = Task(_task_for(checkpoint.model, task), for_mediapipe=target_named(target) is MEDIAPIPE)
    notes = _with_options(notes, height or width, max_length, threshold)
    if notes.takes_pictures:
        processing = processing_of(checkpoint.model, processor or checkpoint.weights)
        program = _on_pictures(checkpoint.model, processing, notes, height, width, dynamism)
        own_labels = processing.labels
    else:
        tokenizer = texts.tokenizer_of(checkpoint.model, processor)
        longest = texts.longest_text(checkpoint.model, tokenizer.model_max_length, max_length)
        notes = texts.with_tokenizer(notes, tokenizer, longest)
        program = _on_texts(checkpoint.model, tokenizer, notes, longest, dynamism)
        notes = dataclasses.replace(notes, token_inputs=list(program.signature.ports.inputs))
        if notes.name == tasks.TEXT_CLASSIFICATION:  # the other task also gives scores for the padding
            notes = _with_ignored_padding(notes, program, checkpoint.model, tokenizer, longest)
        own_labels = texts.labels_of(checkpoint.model)
    checkpoint.require_trained(program.polymorphic.weights)
    notes = dataclasses.replace(notes, labels=_checked_labels(program, notes, labels, own_labels))
    program = program.derived(notes.attached_to)
    if verify:
        verification.verify(program)
    return program


def module_of(checkpoint: Checkpoint, task: Task) -> torch.nn.Module:
    """Return what an artifact with these notes was exported from, to verify it."""
    if not task.takes_pictures:
        return texts.TextClassifier(checkpoint.model, task)
    return pictures.module_for(checkpoint.model, processing_of(checkpoint.model, checkpoint.weights), task)


def _checkpoint(model: Any, task: str | None) -> Checkpoint:
    if isinstance(model, Checkpoint):
        return model
    if isinstance(model, torch.nn.Module):
        if model.training:
            raise ExportError("the model is in training mode; call its eval() first")
        return Checkpoint(merged(model))
    if not isinstance(model, str | os.PathLike):
        raise ExportError(f"the model must be a module or a checkpoint's name, not {type(model).__name__}")
    name = os.path.expanduser(model)
    return libraries.load(name) or hugging_face.load(name, default_class=heads.auto_class(task))


def _task_for(model: Any, wanted: str | None) -> str:
    own, name = heads.task_of(model), type(model).__name__
    if wanted is None and own is None:
        raise ExportError(f"cannot tell what {name} was trained for; name the task")
    if own and wanted not in (None, own):
        raise ExportError(f"{name} is for {own}, not for {wanted}")
    if own is None and heads.library_of(model):
        raise ExportError(
            f"{name} has no head for {wanted}\n  fix: name a checkpoint that was fine-tuned for that task"
        )
    if own is None and wanted in tasks.TEXT_TASKS:
        raise ExportError(f"{wanted} needs a model of transformers', which {name} is not")
    return str(own or wanted)


def _with_options(task: Task, side: Side, max_length: int | None, threshold: float | None) -> Task:
    if not task.takes_pictures and task.for_mediapipe:
        raise ExportError(f"the target mediapipe is for tasks on pictures, and this one is {task.name}")
    if not task.takes_pictures and side:
        raise ExportError(f"{task.name} has no height or width; give the longest text as --max-length")
    if task.takes_pictures and max_length:
        raise ExportError(f"{task.name} takes no text; bound the pictures as in --dim height=64:2048")
    if task.name != tasks.OBJECT_DETECTION:
        if threshold is not None:
            raise ExportError(f"a threshold is for object-detection, and this task is {task.name}")
        return task
    if threshold is not None and not 0 <= threshold < 1:
        raise ExportError(f"the threshold must be at least 0 and below 1, but is {threshold}")
    return dataclasses.replace(task, threshold=_USUAL_THRESHOLD if threshold is None else float(threshold))


def _span(name: str, side: Side, default: tuple[int, int]) -> tuple[int, int]:
    span = default if side is None else (side, side) if isinstance(side, int) else side
    if not (isinstance(span, Sequence) and len(span) == 2 and 1 <= span[0] <= span[1]):
        raise ExportError(f"{name} must be a size, or the least and the most, but is {side!r}")
    return span[0], span[1]


def _on_pictures(
    model: Any, processing: Processing, task: Task, height: Side, width: Side, dynamism: str
) -> Program:
    own_size = processing.own_size(model)
    axes, example = {}, []
    for axis, name, side, own in zip((1, 2), ("height", "width"), (height, width), own_size, strict=True):
        low, high = _span(name, side, (own, own) if task.for_mediapipe else SIDES)
        if low < high and task.for_mediapipe:
            raise ExportError(f"MediaPipe scales each picture to one size, so {name} cannot be a range")
        if low < high:
            axes[axis] = Dim(name, min=low, max=high)
        example.append(min(max(own + 16 * axis, low), high))  # uneven, and in need of resizing
    module, frame = pictures.module_for(model, processing, task), pictures.example_frame(*example)
    if heads.library_of(model) == "transformers":
        # Its first call installs hooks and fills caches, which the export would take long to prove harmless.
        with torch.no_grad():
            module(frame)
    program = export_to_stablehlo(module, (frame,), dynamic_shapes=(axes,), dynamism=dynamism)
    return opening_at(program, {(0, 1): own_size[0], (0, 2): own_size[1]})


def _on_texts(model: Any, tokenizer: Any, task: Task, longest: int, dynamism: str) -> Program:
    # A decoder finds the last token of each text by the padding, and refuses a batch if it has none.
    has_batch = getattr(model.config.get_text_config(), "pad_token_id", None) is not None
    inputs = texts.example_inputs(tokenizer, 2 if has_batch else 1, longest)
    axes = {1: Dim("tokens", min=max(1, tokenizer.num_special_tokens_to_add()), max=longest)}
    if has_batch:
        axes[0] = Dim("batch", min=1, max=texts.MOST_TEXTS)
    program = export_to_stablehlo(
        texts.TextClassifier(model, task),
        tuple(inputs.values()),
        dynamic_shapes=(axes,) * len(inputs),
        dynamism=dynamism,
    )
    return opening_at(program, {(0, 0): 1})


def _with_ignored_padding(task: Task, program: Program, model: Any, tokenizer: Any, longest: int) -> Task:
    text = texts.example_inputs(tokenizer, 1, max(longest // 2, tokenizer.num_special_tokens_to_add() + 1))
    logits = texts.TextClassifier(model, task).logits  # scores near 0 and 1 would hide a difference
    ignored = padding.ignored_padding(program, model, logits, text, longest, tokenizer)
    return dataclasses.replace(task, ignored_padding=ignored)


def _checked_labels(
    program: Program, task: Task, given: Sequence[str] | None, own: Sequence[str]
) -> list[str]:
    if isinstance(given, str | os.PathLike):
        raise ExportError("labels must be a list, with a name for each class")
    labels = [str(label) for label in (own if given is None else given)]
    shows_classes = task.name.endswith("classification") or (
        task.name == tasks.IMAGE_SEGMENTATION and task.for_mediapipe
    )
    count = program.signature.outputs[0].shape[-1] if shows_classes else len(own)
    if given is not None and count and len(labels) != count:
        raise ExportError(f"there are {len(labels)} labels, but the model has {count} classes")
    if shows_classes and len(labels) != count:
        return [f"LABEL_{place}" for place in range(int(count))]
    if not labels and task.for_mediapipe:
        raise ExportError("MediaPipe needs the names of the classes; pass labels=")
    return labels
