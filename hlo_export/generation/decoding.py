"""The loop that feeds a prompt and then each new token."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hlo_export.artifacts.artifact import Artifact
from hlo_export.artifacts.tflite.model import TFLiteModel
from hlo_export.errors import ExportError, InputError
from hlo_export.generation import contract, recordings, whisper
from hlo_export.generation import settings as known
from hlo_export.generation.contract import (
    CAPACITY,
    LOGITS,
    MASK,
    NEW,
    POSITIONS,
    SOUND_LENGTH,
    SOURCE_LENGTH,
    TEXT_LENGTH,
    TOKENS,
    WINDOW_ROWS,
    Notes,
)
from hlo_export.generation.drafting import Drafter
from hlo_export.generation.pictures.prompts import TokenInputs, inputs_for
from hlo_export.generation.sampling import picker
from hlo_export.interface.signature import LOOKAHEAD, TensorSpec
from lowering.ir import dtypes
from shape_inference import evaluate, symbol

_CHUNK = 128  # tokens of a prompt in one call, whose attention scores then stay in the CPU's cache
_GROWTH = 64  # rows that the cache gains at a time on LiteRT
_SMALLEST_BUCKET = 32  # on XLA, which compiles for each capacity, so there it doubles


def generate(
    artifact: Any,
    prompt: Any,
    *,
    source: Any = None,
    max_new_tokens: int | None = None,
    stop: int | Iterable[int] | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    suppress: Iterable[int] | None = None,
    stream: Callable[[int], Any] | None = None,
    **settings: Any,
) -> Any:
    """Continue a prompt, token by token, as transformers' `model.generate` does.

    The checkpoint's own settings for generation apply, and each argument overrides one.

    Args:
        artifact: the programs from `export_for_generation`, the `TFLiteModel` made from them, or a path.
        prompt: token ids, of shape (length,) or (1, length). For an encoder-decoder they are the decoder's,
            and None stands for its start token, with Whisper's language and task.
        source: what the encoder takes: token ids, or a sound's samples or spectrogram. A sound that takes
            several windows gives the tokens of all, without their stop tokens. For pictures it is all that
            the model's processor gives, or only `pixel_values`, and a decoder's prompt has their tokens.
        max_new_tokens: by default the checkpoint's limit, or as many as fit.
        stop: the tokens that end the result, as its last. By default, the model's end tokens. `()` is none.
        temperature, top_k, top_p, seed: any of the first three asks for sampling, but a temperature of 0
            for the likeliest token. As in transformers, `top_k` is 50 unless set, and 0 is no limit.
        suppress: tokens that are never picked.
        stream: called with each token as soon as it is picked.
        settings: others, by transformers' names, such as repetition_penalty or language. None turns one off.

    Returns:
        The new tokens, with shape (1, count). They are a tensor if an input is one, and otherwise an array.
    """
    steps = steps_of(artifact)
    notes = Notes.of(steps[contract.DECODE].signature)
    named = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    named["suppress_tokens"] = None if suppress is None else list(map(int, suppress))  # type: ignore[assignment]
    given = {name: value for name, value in named.items() if value is not None}
    settings, is_tensor = (
        known.overridden(notes.settings, given | settings),
        any(map(dtypes.is_torch_tensor, (prompt, source))),
    )
    whisper.require_fit(settings)
    stop = notes.stop if stop is None else stop
    ends = set(map(int, stop if isinstance(stop, Iterable) else [stop]))
    if prompt is None and recordings.needs_windows(steps, notes, settings, source):
        from hlo_export.generation.transcription import Transcriber  # it builds on this module

        segments = Transcriber(steps, settings, max_new_tokens, ends, seed, stream).segments(source)
        new = [token for segment in segments for token in segment.tokens]
    else:
        session = Session(steps, recordings.source_for(steps, notes, source))
        if prompt is None and whisper.is_whisper(settings):
            prompt = whisper.prompt_for(settings, notes.start, session)
        text = _token_ids("prompt", notes.start if prompt is None else prompt)[0].tolist()
        new = continuation(session, notes, text, settings, max_new_tokens, ends, seed, stream)
    result = np.array([new], np.int64)
    return dtypes.to_torch(result) if is_tensor else result


def continuation(
    session: "Session",
    notes: Notes,
    prompt: Sequence[int],
    settings: Mapping[str, Any],
    max_new_tokens: int | None,
    ends: set[int],
    seed: int | None,
    stream: Callable[[int], Any] | None,
) -> list[int]:
    text = list(prompt)
    if max_new_tokens is None:
        max_new_tokens = known.count_for(settings, len(text), max(notes.max_length - len(text), 1))
    if not isinstance(max_new_tokens, int | np.integer) or max_new_tokens < 0:
        raise ExportError(f"max_new_tokens must be a whole number of at least 0, but is {max_new_tokens!r}")
    if len(text) + max_new_tokens > notes.max_length:
        raise InputError(
            f"{len(text)} tokens and {max_new_tokens} new ones pass the max_length of {notes.max_length}\n"
            "  fix: ask for fewer, or export with a larger max_length"
        )
    pick, new = picker(settings, text, int(max_new_tokens), ends, session.source_ids, seed), list[int]()
    logits_after = session.logits_after
    if session.lookahead_file is not None and not settings.get("do_sample"):
        logits_after = Drafter(session, len(text) + max_new_tokens).logits_after
    while len(new) < max_new_tokens and ends.isdisjoint(new[-1:]):
        new.append(pick(logits_after(text), text))
        text.append(new[-1])
        if stream:
            stream(new[-1])
    return new


def steps_of(artifact: Any) -> Mapping[str, Artifact]:
    if isinstance(artifact, str | os.PathLike):
        from hlo_export.artifacts.loading import load_signatures  # it imports JAX

        artifact = load_signatures(artifact)
    if isinstance(artifact, TFLiteModel):
        artifact = {name: artifact[name] for name in artifact.signatures}
    names = artifact if isinstance(artifact, Mapping) else ()
    prefills = sorted(
        name for name in names if name.startswith(contract.PREFILL)
    )  # as prefill_128, if static
    if not prefills or contract.DECODE not in names:
        raise ExportError(contract.NOT_FOR_GENERATION)
    return {**artifact, contract.PREFILL: artifact[prefills[0]]}


def _token_ids(name: str, given: Any) -> np.ndarray:
    ids = dtypes.to_numpy(given) if dtypes.is_torch_tensor(given) else np.asarray(given)
    if not ids.size:
        raise InputError(f"the {name} is empty; it needs a token, such as the model's start token")
    if ids.dtype.kind not in "iu" or ids.ndim not in (1, 2) or ids.size != ids.shape[-1]:
        raise InputError(f"the {name} must be the token ids of one text, but is {ids.dtype}{list(ids.shape)}")
    if not 0 <= ids.min() <= ids.max() < 2**31:
        raise InputError(f"the {name} has a token id that is out of range")
    return ids.astype(np.int32).reshape(1, -1)


def _bucket(size: int) -> int:
    return max(_SMALLEST_BUCKET, 1 << (size - 1).bit_length())


class Session:
    """The cache of one text."""

    def __init__(self, steps: Mapping[str, Artifact], source: Any) -> None:
        self._steps, self._length, self._capacity = steps, 0, 0
        self._dropped = 0  # positions before the first that the tensors with a sliding window hold
        signature = steps[contract.DECODE].signature
        self._dims, self._vocabulary = signature.sizes.dims, signature.outputs[-1].shape[-1]
        self._specs = [spec for spec in signature.inputs if spec.name in signature.ports.outputs]
        self._cache = {spec.name: self._zeros(spec) for spec in self._specs}
        notes, lookahead = Notes.of(signature), steps.get(LOOKAHEAD)
        self._restart, self._window = notes.restart, notes.window
        self.lookahead_file = lookahead.file if isinstance(lookahead, TFLiteModel) else None
        self._buckets: dict[str, int] = {}
        self.source_ids: np.ndarray | None = None
        self._pictures, self._token_inputs = None, TokenInputs({})
        if contract.EMBED in steps:
            self._pictures, source = source, None
        if (source is None) == (contract.ENCODE in steps):
            raise InputError(
                "an encoder-decoder needs source=" if source is None else "the model has no encoder"
            )
        self._crossed = {} if source is None else self._encoded(source)

    def clear(self) -> None:
        self._length = self._dropped = 0
        self._cache = {spec.name: self._zeros(spec) for spec in self._specs}

    def _zeros(self, spec: TensorSpec, count: int = 0) -> np.ndarray:
        sizes = {CAPACITY: self._capacity, WINDOW_ROWS: self._capacity - self._dropped, NEW: count}
        return np.zeros([evaluate(size, sizes) for size in spec.shape], spec.element)

    def _encoded(self, source: Any) -> dict[str, Any]:
        encode = self._steps[contract.ENCODE]
        spec = encode.signature.inputs[0]
        if spec.name != contract.SOURCE:
            return encode.run_in_place(inputs_for(encode.signature, source), {})
        if dtypes.is_float(spec.element):
            array = dtypes.to_array(dtypes.to_numpy(source), spec.element)
        else:
            array = self.source_ids = _token_ids("source", source)
        buckets = dict.fromkeys((SOURCE_LENGTH, SOUND_LENGTH), _bucket(max(array.shape[1:2], default=1)))
        crossed = encode.run_in_place({spec.name: array}, buckets)
        self._buckets[SOURCE_LENGTH] = _bucket(next(iter(crossed.values())).shape[2])
        return crossed

    def _make_room(self, rows: int) -> None:
        if rows <= self._capacity or CAPACITY not in self._dims:
            return
        is_litert = isinstance(self._steps[contract.DECODE], TFLiteModel)
        wanted = -(-rows // _GROWTH) * _GROWTH if is_litert else _bucket(rows)
        self._capacity = min(wanted, self._dims[CAPACITY].max or wanted)
        leaving = 0
        if self._window and is_litert:  # XLA would compile for each count of rows
            leaving = max(self._length - self._window + 1 - self._dropped, 0)
            self._dropped += leaving
        for spec in self._specs:
            old, self._cache[spec.name] = np.asarray(self._cache[spec.name]), self._zeros(spec)
            old = old[
                tuple(slice(leaving if size == symbol(WINDOW_ROWS) else 0, None) for size in spec.shape)
            ]
            self._cache[spec.name][tuple(map(slice, old.shape))] = old

    def _step(
        self, name: str, tokens: Sequence[int], text_length: int, buckets: Mapping[str, int]
    ) -> dict[str, Any]:
        count, step = len(tokens), self._steps[name]
        if max(tokens) >= self._vocabulary and self._length >= self._token_inputs.length:
            raise InputError(f"the token id {max(tokens)} is beyond the vocabulary of {self._vocabulary}")
        self._make_room(self._length + count)
        positions = np.arange(self._length, self._length + count, dtype=np.int32)
        given = {TOKENS: np.array([tokens], np.int32), POSITIONS: positions, **self._cache, **self._crossed}
        given |= self._token_inputs.for_step(step.signature, self._length, tokens)
        for spec in step.signature.inputs:
            if spec.name == TEXT_LENGTH:
                given[TEXT_LENGTH] = np.array([text_length], np.int32)
            elif spec.name == MASK:  # only its shape counts
                given[MASK] = self._zeros(spec, count)
        results = step.run_in_place(given, {**self._buckets, **buckets})
        self._cache, self._length = {key: results[key] for key in self._cache}, self._length + count
        return results

    def _prefill(self, text: Sequence[int]) -> None:
        """Adds all but the last token to the cache."""
        step, end = self._steps[contract.PREFILL], len(text) - 1
        new = step.signature.sizes.dims.get(NEW)
        positions = next(spec for spec in step.signature.inputs if spec.name == POSITIONS)
        chunk = min(_CHUNK, new.max or _CHUNK) if new else int(positions.shape[0])
        buckets = {NEW: min(_bucket(end - self._length), chunk)}
        if not isinstance(step, TFLiteModel):
            self._make_room(len(text))  # so that it compiles for one capacity
        while (left := end - self._length) > 0:
            if new or left >= chunk:
                part = text[self._length : self._token_inputs.end_of_chunk(self._length + min(chunk, left))]
                self._step(contract.PREFILL, part, len(text), buckets if len(part) <= buckets[NEW] else {})
            else:
                self._step(contract.DECODE, [text[self._length]], len(text), {})
        self._length = end  # the others may have needed the last token too, and `decode` writes it again

    def logits_after(self, text: Sequence[int]) -> np.ndarray:
        """Return those of the next token. `text` continues that of the last call."""
        if self._pictures is not None:
            self._token_inputs = TokenInputs.of(self._steps[contract.EMBED], self._pictures, text)
            self._pictures = None
        if self._restart and 0 < self._length <= self._restart < len(text):
            self.clear()
        if self._length < len(text) - 1:
            self._prefill(text)
        self._length = len(text) - 1  # the rows of a wrong draft are written again
        return np.array(self._step(contract.DECODE, text[-1:], len(text), {})[LOGITS]).ravel()

    def can_look_ahead(self, text: Sequence[int], draft: Sequence[int]) -> bool:
        """Return whether the cache is ready for `logits_ahead` as it is.

        It grows only where `decode` would make it, as sums over another capacity may round differently.
        """
        fits = len(text) - 1 <= self._length and len(text) + len(draft) <= self._capacity
        return fits and max(text[-1], *draft) < self._vocabulary

    def logits_ahead(self, text: Sequence[int], draft: Sequence[int]) -> np.ndarray:
        """Return a row of logits for `text`, and one for each more token of `draft`."""
        self._length = len(text) - 1
        return np.asarray(self._step(LOOKAHEAD, [text[-1], *draft], len(text), {})[LOGITS])[0]
