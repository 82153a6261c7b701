"""Whisper's prompt, and the segments that its timestamps mark."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hlo_export.errors import ExportError
from lowering.library.extras import optional

FRAME = 0.01  # seconds between the frames of the spectrogram
_TICK = 2  # frames between two timestamps


class Segment(NamedTuple):
    start: float  # seconds
    end: float
    tokens: list[int]


def is_whisper(settings: Mapping[str, Any]) -> bool:
    return "no_timestamps_token_id" in settings


def first_timestamp(settings: Mapping[str, Any]) -> int:
    """All tokens from this one on are timestamps."""
    return settings["no_timestamps_token_id"] + 1


def require_fit(settings: Mapping[str, Any]) -> None:
    """Raise an error for a setting that this model would pass over."""
    if settings.get("return_timestamps") not in (None, False, True):
        raise ExportError("return_timestamps must be True or False: only segments have times, not words")
    if settings.get("return_timestamps") and not is_whisper(settings):
        raise ExportError("this model gives no timestamps")
    if not settings.get("lang_to_id") and str(settings.get("language", "en")).lower() not in (
        "en",
        "english",
    ):
        raise ExportError(f"this model has no choice of language, so it cannot take {settings['language']!r}")
    if not settings.get("task_to_id") and settings.get("task", "transcribe") != "transcribe":
        raise ExportError(f"this model has no choice of task, so it cannot take {settings['task']!r}")


def prompt_for(settings: Mapping[str, Any], start: Sequence[int], session: Any) -> list[int]:
    """Return what transformers starts with. `session` runs only to detect the language, and is left empty."""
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
        places[1] = candidates[session.logits_after(start)[candidates].argmax()]
        session.clear()
    if task is not None and tasks:
        if task not in tasks:
            raise ExportError(f"the task must be {' or '.join(tasks)}, but is {task!r}")
        places[2] = tasks[task]
    prompt = [*start, *(token for _, token in sorted(places.items()) if token is not None)]
    last = settings["no_timestamps_token_id"]
    prompt = prompt[:-1] if prompt[-1] == last else prompt
    return prompt if settings.get("return_timestamps") else [*prompt, last]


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


def context(settings: Mapping[str, Any], earlier: Sequence[Segment], max_length: int) -> list[int]:
    """Return the last words of earlier windows, if the settings put them before the prompt."""
    if not (earlier and settings.get("condition_on_prev_tokens")):
        return []
    first_time, tokens = first_timestamp(settings), list[int]()
    for *_, own in earlier:
        tokens += own[:-1] if len(own) > 2 and own[-2] >= first_time else own
    marks = (
        [settings["prev_sot_token_id"]]
        if "prev_sot_token_id" in settings
        else settings.get("suppress_tokens", [])[-2:-1]
    )
    return [*marks, *tokens[1 - max_length // 2 :]]


def split(tokens: list[int], first_time: int, seek: int, heard: int) -> tuple[list[Segment], int]:
    """Return the whole segments of a window of `heard` frames from `seek` on, and the frames that they cover.

    Two timestamps in a row end one segment and start the next. A single one at the end says that no speech
    follows. Without that, the last segment may stop within a word, and is left for the next window.
    """

    def frames(token: int) -> int:
        return max(token - first_time, 0) * _TICK

    def segment(start: int, end: int, own: list[int]) -> Segment:
        return Segment(round((seek + start) * FRAME, 2), round((seek + end) * FRAME, 2), own)

    is_time = [token >= first_time for token in tokens]
    cuts = [place for place in range(1, len(tokens)) if is_time[place - 1] and is_time[place]]
    if not cuts:
        return [segment(0, frames(max(tokens, default=0)) or heard, tokens)], heard
    is_finished = is_time[-2:] == [False, True]
    parts = [tokens[start:end] for start, end in itertools.pairwise([0, *cuts, *[len(tokens)] * is_finished])]
    segments = [segment(frames(part[0]), frames(part[-1]), part) for part in parts]
    if is_finished:
        return segments, heard
    advance = frames(parts[-1][-1]) or heard  # the same window again would never end
    segments[-1].tokens.append(tokens[cuts[-1]])  # transformers keeps the start of what it drops
    return segments, advance
