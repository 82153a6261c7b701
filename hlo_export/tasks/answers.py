"""Running an artifact for a task, and giving its answer as transformers' pipeline does. It needs no torch."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from hlo_export.errors import ExportError
from hlo_export.interface import task as tasks
from hlo_export.interface.task import Task
from hlo_export.tasks import feeding, files, media
from lowering.library.extras import optional

Answer: TypeAlias = list[Any]

_USUAL_COUNTS = {tasks.IMAGE_CLASSIFICATION: 5, tasks.TEXT_CLASSIFICATION: 1}
_OUTSIDE = "O"  # the label of a token that is part of no entity


def predict(
    artifact: Any,
    source: Any,
    *,
    pair: str | None = None,
    top_k: int | None = None,
    threshold: float | None = None,
) -> Answer:
    """Answer a picture or a text with an artifact from `export_for_task`.

    Args:
        artifact: the `Program`, its `TFLiteModel`, or the path of either.
        source: a text; or a picture, as a path, an image of Pillow's or uint8 pixels (height, width, 3).
        pair: a second text, for a model that compares two.
        top_k: how many classes to give. By default 5 for a picture, and 1 for a text.
        threshold: the score that a detection must pass, if that is higher than the artifact's own.

    Returns:
        What transformers' pipeline for the task returns: a list of dicts, with a `label` and a `score` each.
    """
    return outputs_and_answer(files.loaded(artifact), source, pair, top_k, threshold)[1]


def outputs_and_answer(
    artifact: Any, source: Any, pair: str | None, top_k: int | None, threshold: float | None
) -> tuple[list[np.ndarray], Answer]:
    task = feeding.task_of(artifact)
    _require_fit(task, pair, top_k, threshold)
    if task.takes_pictures:
        pixels = media.picture(source)
        outputs = artifact.run(feeding.frame(artifact.signature, pixels, source))
    else:
        encoding = feeding.encoded(feeding.tokenizer_of(artifact), source, pair)
        outputs = artifact.run(*feeding.tokens(artifact.signature, encoding))
    if task.name == tasks.OBJECT_DETECTION:
        least = task.threshold if threshold is None else threshold
        return outputs, _detections(task, outputs, pixels.shape[:2], least)
    if task.name == tasks.IMAGE_SEGMENTATION:
        return outputs, _segments(task, outputs[0][0], pixels.shape[:2])
    if task.name == tasks.TOKEN_CLASSIFICATION:
        return outputs, _entities(task, outputs[0][0], encoding, source)
    if task.name == tasks.EMBEDDING:
        return outputs, outputs[0][0].tolist()
    return outputs, _classes(task, outputs[0][0], top_k or _USUAL_COUNTS[task.name])


def _require_fit(task: Task, pair: str | None, top_k: int | None, threshold: float | None) -> None:
    if task.name not in (*tasks.IMAGE_TASKS, *tasks.TEXT_TASKS, tasks.EMBEDDING):
        raise ExportError(f"the task {task.name!r} is not known; upgrade hlo-export")
    if pair is not None and task.name != tasks.TEXT_CLASSIFICATION:
        raise ExportError(f"a second text is for text-classification, and this task is {task.name}")
    if top_k is not None and task.name not in _USUAL_COUNTS:
        raise ExportError(f"top_k is for classifying a picture or a text, and this task is {task.name}")
    if top_k is not None and top_k < 1:
        raise ExportError(f"top_k must be at least 1, but is {top_k}")
    if threshold is not None and task.name != tasks.OBJECT_DETECTION:
        raise ExportError(f"a threshold is for object-detection, and this task is {task.name}")
    if threshold is not None and threshold < task.threshold and not task.for_mediapipe:
        raise ExportError(
            f"the artifact drops detections up to {task.threshold}\n"
            f"  fix: export it with --threshold {threshold}"
        )


def _label(task: Task, index: Any) -> str:
    return task.labels[int(index)] if 0 <= index < len(task.labels) else f"LABEL_{int(index)}"


def _classes(task: Task, scores: np.ndarray, count: int) -> Answer:
    best = np.argsort(-scores, kind="stable")[:count]
    return [{"label": _label(task, index), "score": float(scores[index])} for index in best]


def _detections(task: Task, outputs: Sequence[np.ndarray], size: Sequence[int], threshold: float) -> Answer:
    if task.for_mediapipe:
        ratios, labels, scores = (output[0] for output in outputs[:3])
        boxes = ratios * [size[1], size[0], size[1], size[0]]
    else:
        boxes, scores, labels = outputs
    sides = ("xmin", "ymin", "xmax", "ymax")
    return [
        {
            "score": float(score),
            "label": _label(task, label),
            "box": dict(zip(sides, map(int, box), strict=True)),
        }
        for box, score, label in zip(boxes, scores, labels, strict=True)
        if score > threshold
    ]


def _segments(task: Task, mask: np.ndarray, size: Sequence[int]) -> Answer:
    pillow = optional("PIL.Image", "tasks")
    if task.for_mediapipe:  # it has each class's confidence, at the model's own size
        classes = pillow.fromarray(mask.argmax(-1).astype(np.int32))
        mask = np.asarray(classes.resize((size[1], size[0]), pillow.Resampling.NEAREST))
    return [
        {
            "score": None,
            "label": _label(task, index),
            "mask": pillow.fromarray((mask == index) * np.uint8(255)),
        }
        for index in np.unique(mask)
    ]


def _entities(task: Task, scores: np.ndarray, encoding: Any, text: str) -> Answer:
    found = []
    tokens = zip(encoding.ids, encoding.tokens, encoding.offsets, encoding.special_tokens_mask, strict=True)
    for index, (token, word, (start, end), is_special) in enumerate(tokens):
        label = _label(task, scores[index].argmax())
        if is_special or label == _OUTSIDE:
            continue
        word = text[start:end] if token == task.unknown_token else word
        score = float(scores[index].max())
        found.append(
            {"entity": label, "score": score, "index": index, "word": word, "start": start, "end": end}
        )
    return found
