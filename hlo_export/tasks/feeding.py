"""From a picture or a text to the inputs of an artifact for a task."""

import os
from typing import Any

import numpy as np

from hlo_export.errors import ExportError, FormatError, InputError, ShapeError
from hlo_export.interface.coverage import warn_caller
from hlo_export.interface.signature import Signature
from hlo_export.interface.task import TOKENIZER, Task
from hlo_export.tasks import files, media
from lowering.library.extras import optional

_ENCODING_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


def task_of(artifact: Any) -> Task:
    task = getattr(getattr(artifact, "signature", None), "task", None)
    if task is None:
        raise ExportError(
            "this artifact was not exported for a task\n"
            "  fix: use export_for_task, or in a shell, export with --task"
        )
    return task


def frame(signature: Signature, pixels: np.ndarray, source: Any) -> np.ndarray:
    """Return the input for a picture. `source` is where that came from."""
    if signature.task and signature.task.for_mediapipe:
        height, width = map(int, signature.inputs[0].shape[1:3])
        return media.stretched(pixels, height, width)[None]
    try:
        signature.solver.solve([(1, *pixels.shape)])
    except ShapeError as error:
        name = source if isinstance(source, str | os.PathLike) else "the picture"
        raise ShapeError(
            f"{name} is {pixels.shape[1]} pixels wide and {pixels.shape[0]} high: {error}\n"
            "  fix: scale it, or export for its size, as with --dim height=MIN:MAX --dim width=MIN:MAX"
        ) from None
    return pixels[None]


def tokenizer_of(artifact: Any) -> Any:
    stored = files.task_file(artifact, TOKENIZER)
    if stored is None:
        raise ExportError(f"this artifact has no {TOKENIZER}; give it token ids, as arrays")
    tokenizers = optional("tokenizers", "tasks")
    try:
        return tokenizers.Tokenizer.from_buffer(stored)
    except Exception as error:  # it raises no class of its own
        raise FormatError(f"the artifact's {TOKENIZER} is malformed: {error}") from error


def encoded(tokenizer: Any, text: Any, pair: str | None = None) -> Any:
    for each in (text, *([] if pair is None else [pair])):
        if not isinstance(each, str):
            raise InputError(f"this model takes a text, not {type(each).__name__}")
        if each != each.encode(errors="replace").decode():
            raise InputError(f"the text {each[:40]!a} is not in UTF-8")
    encoding = tokenizer.encode(text, pair)
    if not encoding.ids:
        raise InputError("the text is empty")
    if encoding.overflowing:
        warn_caller(UserWarning(f"the text is too long, so it is cut to {len(encoding.ids)} tokens"))
    return encoding


def tokens(signature: Signature, encoding: Any) -> list[np.ndarray]:
    assert signature.task is not None
    return [
        np.array([getattr(encoding, _ENCODING_FIELDS[name])], spec.element)
        for name, spec in zip(signature.task.token_inputs, signature.inputs, strict=True)
    ]
