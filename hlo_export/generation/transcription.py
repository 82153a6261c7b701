"""Decoding a recording of any length, one window at a time."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hlo_export.artifacts.artifact import Artifact
from hlo_export.generation import contract, recordings, whisper
from hlo_export.generation import settings as known
from hlo_export.generation.contract import Notes
from hlo_export.generation.decoding import Session, continuation
from hlo_export.generation.whisper import Segment


class Transcriber:
    """`stream` gets each token once it is sure to stay. The other options are those of `generate`."""

    def __init__(
        self,
        steps: Mapping[str, Artifact],
        settings: Mapping[str, Any],
        max_new_tokens: int | None,
        stop: set[int],
        seed: int | None,
        stream: Callable[[int], Any] | None,
    ) -> None:
        self._steps, self._notes = steps, Notes.of(steps[contract.DECODE].signature)
        self._settings, self._count, self._stop = dict(settings), max_new_tokens, stop
        self._seed, self._stream = seed, stream or (lambda token: None)

    def segments(self, source: Any) -> Iterator[Segment]:
        """`source` is the samples, or Whisper's spectrogram."""
        if np.ndim(source) == 3 and whisper.is_whisper(self._settings):
            return self._of_spectrogram(recordings.as_array(source))
        return self._of_samples(recordings.samples_of(source))

    def _of_samples(self, samples: np.ndarray) -> Iterator[Segment]:
        features = recordings.features_of(self._steps, self._notes)
        sound = features.sound
        if whisper.is_whisper(self._settings):
            is_long = len(samples) > sound.most
            yield from self._of_spectrogram(
                (features.of_recording if is_long else features.of_window)(samples)
            )
            return
        prompt = list(self._notes.start)
        for piece in recordings.cut_at_pauses(samples, sound):
            session = Session(self._steps, features.of_window(samples[piece]))
            count = known.count_for(self._settings, len(prompt), self._room(prompt))
            tokens, is_whole = self._written(session, prompt, count, self._stream)
            segment = Segment(piece.start / sound.rate, piece.stop / sound.rate, tokens)
            if not is_whole:
                self._warn_of_loss(segment.start, segment.end, count)
            yield segment

    def _of_spectrogram(self, frames: np.ndarray) -> Iterator[Segment]:
        """Whisper's way: each window starts where the last whole segment of the one before ended."""
        settings, width = self._settings, int(self._steps[contract.ENCODE].signature.inputs[0].shape[-1])
        if frames.shape[-1] > width:
            settings["return_timestamps"] = True
        first_time, seek, opening, earlier = (
            whisper.first_timestamp(settings),
            0,
            list[int](),
            list[Segment](),
        )
        length = settings.get("max_length", self._notes.max_length)
        while seek < frames.shape[-1]:
            window = frames[..., seek : seek + width]
            heard = window.shape[-1]
            session = Session(self._steps, np.pad(window, ((0, 0), (0, 0), (0, width - heard))))
            opening = opening or whisper.prompt_for(settings, self._notes.start, session)
            prompt = whisper.context(settings, earlier, self._notes.max_length) + opening
            length += len(prompt)  # as in transformers
            count = min(settings.get("max_new_tokens", length - len(prompt)), self._room(prompt))
            sure = _Sure(first_time, self._stream)
            tokens, is_whole = self._written(session, prompt, count, sure)
            segments, advance = whisper.split(tokens, first_time, seek, heard)
            for token in [token for segment in segments for token in segment.tokens][sure.count :]:
                self._stream(token)
            if not is_whole and advance == heard:
                self._warn_of_loss(seek * whisper.FRAME, (seek + heard) * whisper.FRAME, count)
            seek, earlier = seek + advance, earlier + segments
            yield from segments

    def _room(self, prompt: Sequence[int]) -> int:
        return max(self._notes.max_length - len(prompt), 1)

    def _written(
        self, session: Session, prompt: Sequence[int], count: int, stream: Callable[[int], Any]
    ) -> tuple[list[int], bool]:
        """Return a window's tokens without the stop token, and whether they came to one."""
        count = count if self._count is None else self._count

        def passed_on(token: int) -> None:
            if token not in self._stop:
                stream(token)

        tokens = continuation(
            session, self._notes, prompt, self._settings, count, self._stop, self._seed, passed_on
        )
        is_whole = not self._stop.isdisjoint(tokens[-1:])
        return tokens[:-1] if is_whole else tokens, is_whole

    def _warn_of_loss(self, start: float, end: float, count: int) -> None:
        if self._count is None:
            warnings.warn(
                f"the text from {start:.0f} s to {end:.0f} s stops at the limit of {count} tokens, "
                "so words may be missing",
                stacklevel=2,
            )


class _Sure:
    """Passes on a window's tokens up to the end of its first segment. Later ones may be dropped."""

    def __init__(self, first_time: int, stream: Callable[[int], Any]) -> None:
        self._first_time, self._stream = first_time, stream
        self.count, self._times_in_a_row = 0, 0

    def __call__(self, token: int) -> None:
        if self._times_in_a_row < 2:
            self._times_in_a_row = self._times_in_a_row + 1 if token >= self._first_time else 0
            self.count += 1
            self._stream(token)
