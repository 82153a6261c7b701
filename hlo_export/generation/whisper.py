"""The prompt by which Whisper learns the language and the task."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hlo_export.errors import ExportError
from lowering.library.extras import optional


def is_whisper(settings: Mapping[str, Any]) -> bool:
    return "no_timestamps_token_id" in settings


def prompt_for(
    settings: Mapping[str, Any], start: Sequence[int], first_logits: Callable[[], np.ndarray]
) -> list[int]:
    """Return what transformers starts with. `first_logits` is called only to detect the language."""
    language, task = settings.get("language"), settings.get("task")
    languages, tasks = settings.get("lang_to_id", {}), settings.get("task_to_id", {})
    places = {}
    if language is None and task is None:
        places = dict(settings.get("forced_decoder_ids", ()))
    if languages and language is not None:
        places[1] = _language_token(language, languages)
        task = task or "transcribe"
    elif languages and places.get(1) is None:
        candidates = sorted(languages.values())
        places[1] = candidates[first_logits()[candidates].argmax()]
    if task is not None and (tasks or task != "transcribe"):
        if task not in tasks:
            raise ExportError(f"the task must be {' or '.join(tasks) or 'transcribe'}, but is {task!r}")
        places[2] = tasks[task]
    prompt = [*start, *(token for _, token in sorted(places.items()) if token is not None)]
    last = settings["no_timestamps_token_id"]
    return prompt if prompt[-1] == last else [*prompt, last]


def _language_token(language: str, languages: Mapping[str, int]) -> int:
    code = language.strip().lower().strip("<|>")
    if f"<|{code}|>" not in languages:
        names = optional("transformers.models.whisper.tokenization_whisper", "generation").TO_LANGUAGE_CODE
        code = names.get(code, code)
    if f"<|{code}|>" not in languages:
        raise ExportError(
            f"the language must be one that the model has, such as en or de, but is {language!r}"
        )
    return languages[f"<|{code}|>"]
