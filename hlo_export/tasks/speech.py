"""From a recording to its text."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from hlo_export.errors import ExportError, InputError
from hlo_export.generation import contract, packed, recordings, whisper
from hlo_export.generation import settings as known
from hlo_export.generation.decoding import steps_of
from hlo_export.generation.transcription import Transcriber
from hlo_export.interface.formats import user_path
from hlo_export.tasks import media
from lowering.library.extras import optional


def transcribe(
    artifact: Any,
    sound: Any,
    *,
    sampling_rate: int | None = None,
    return_timestamps: bool = False,
    max_new_tokens: int | None = None,
    seed: int | None = None,
    stream: Callable[[str], Any] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Return the "text" of a recording of any length, in a dict as from transformers' pipeline.

    Args:
        artifact: the programs from `export_for_generation`, the `TFLiteModel` made from them, or a path.
        sound: the path of a sound file, or the samples of one channel as floats from -1 to 1.
        sampling_rate: that of the samples, if it is not the model's own.
        return_timestamps: also give Whisper's "chunks", each with its "text" and its "timestamp" in seconds.
        max_new_tokens: the most for each window.
        stream: called with each piece of the text, once it is sure to stay.
        seed, settings: as for `generate`, such as language="de" or task="translate".
    """
    steps = steps_of(artifact)
    if not recordings.hears(steps):
        raise ExportError("this artifact takes no sound\n  fix: use generate")
    notes = contract.Notes.of(steps[contract.DECODE].signature)
    timed = {"return_timestamps": return_timestamps} if return_timestamps else {}
    settings = known.overridden(notes.settings, settings | timed)
    whisper.require_fit(settings)
    samples = _samples(sound, sampling_rate, recordings.features_of(steps, notes).sound.rate)
    processor = packed.processor_in(notes, "AutoProcessor")
    first_time = whisper.first_timestamp(settings) if whisper.is_whisper(settings) else np.inf

    def text_of(tokens: list[int]) -> str:
        return packed.text_of(processor.tokenizer, [token for token in tokens if token < first_time])

    pieces = packed.TextStream(text_of, stream) if stream else None
    segments = list(
        Transcriber(steps, settings, max_new_tokens, set(notes.stop), seed, pieces).segments(samples)
    )
    if pieces:
        pieces.finish()
    result: dict[str, Any] = {"text": text_of([token for segment in segments for token in segment.tokens])}
    if return_timestamps:
        chunks = ({"timestamp": (start, end), "text": text_of(tokens)} for start, end, tokens in segments)
        result["chunks"] = [chunk for chunk in chunks if chunk["text"]]
    return result


def _samples(sound: Any, own_rate: int | None, rate: int) -> np.ndarray:
    if isinstance(sound, str | os.PathLike):
        if own_rate is not None:
            raise InputError("a sound file has its own sampling rate; leave out sampling_rate")
        return media.sound(user_path(sound), rate)[0]
    samples = recordings.samples_of(sound)
    if own_rate in (None, rate):
        return samples
    if not isinstance(own_rate, int | float | np.number) or not 1000 <= own_rate < np.inf:
        raise InputError(f"sampling_rate must be in hertz, such as 44100, but is {own_rate!r}")
    return optional("soxr", "tasks").resample(samples, own_rate, rate)
