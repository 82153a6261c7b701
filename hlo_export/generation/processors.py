"""Picking tokens with transformers' own logits processors, in the order that its `generate` applies them."""

import types
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import transformers as hf

from hlo_export.errors import ExportError
from hlo_export.generation import settings as known
from hlo_export.generation.sampling import likeliest


class Processed:
    def __init__(
        self,
        settings: Mapping[str, Any],
        prompt: Sequence[int],
        count: int,
        stop: Collection[int],
        source: np.ndarray | None,
        seed: int | None,
    ) -> None:
        """`source` has the encoder's token ids, if it takes any. Without a seed, torch's own is used."""
        self._samples, self._generator = bool(settings.get("do_sample")), None
        if seed is not None:
            self._generator = torch.Generator().manual_seed(seed)
        given = known.in_effect(settings, known.SCORING)
        if self._samples:
            given |= known.in_effect(settings, {**known.SAMPLING, **known.MORE_SAMPLING})
        if "min_new_tokens" in given:
            given.pop("min_length", None)
        if source is None:
            given = {name: value for name, value in given.items() if not name.startswith("encoder_")}
        makers = _makers({**settings, **given}, len(prompt), count, sorted(stop), source)
        try:
            self._processors = [make(given[name]) for name, make in makers.items() if name in given]
        except (ValueError, TypeError) as error:
            raise ExportError(f"a setting for generation is wrong: {error}") from error

    def __call__(self, logits: np.ndarray, text: Sequence[int]) -> int:
        ids, scores = torch.tensor([text]), torch.tensor(logits)[None]
        for processor in self._processors:
            scores = processor(ids, scores)
        best = likeliest(scores[0].numpy())
        if not self._samples:
            return best
        return int(torch.multinomial(scores.softmax(-1), 1, generator=self._generator))


def _makers(
    given: Mapping[str, Any], start: int, count: int, stop: list[int], source: np.ndarray | None
) -> dict[str, Any]:
    encoded: Any = None if source is None else torch.from_numpy(source).long()
    first_free = start + (start == 1 and "forced_bos_token_id" in given)
    makers = {
        "sequence_bias": hf.SequenceBiasLogitsProcessor,
        "encoder_repetition_penalty": lambda x: hf.EncoderRepetitionPenaltyLogitsProcessor(float(x), encoded),
        "repetition_penalty": lambda x: hf.RepetitionPenaltyLogitsProcessor(float(x)),
        "no_repeat_ngram_size": hf.NoRepeatNGramLogitsProcessor,
        "encoder_no_repeat_ngram_size": lambda x: hf.EncoderNoRepeatNGramLogitsProcessor(x, encoded),
        "bad_words_ids": lambda x: hf.NoBadWordsLogitsProcessor(x, stop or None),
        "min_length": lambda x: hf.MinLengthLogitsProcessor(x, stop),
        "min_new_tokens": lambda x: hf.MinNewTokensLengthLogitsProcessor(start, x, stop),
        "forced_bos_token_id": hf.ForcedBOSTokenLogitsProcessor,
        "forced_eos_token_id": lambda x: hf.ForcedEOSTokenLogitsProcessor(start + count, x),
        "remove_invalid_values": lambda _: hf.InfNanRemoveLogitsProcessor(),
        "exponential_decay_length_penalty": lambda x: hf.ExponentialDecayLengthPenalty(x, stop, start),
        "suppress_tokens": hf.SuppressTokensLogitsProcessor,
        "begin_suppress_tokens": lambda x: hf.SuppressTokensAtBeginLogitsProcessor(x, first_free),
        "return_timestamps": lambda _: _timestamp_rules(given, start, stop),
        "temperature": lambda x: hf.TemperatureLogitsWarper(float(x)),
        "top_h": hf.TopHLogitsWarper,
        "top_k": lambda x: hf.TopKLogitsWarper(int(x)),
        "top_p": hf.TopPLogitsWarper,
        "min_p": hf.MinPLogitsWarper,
        "typical_p": hf.TypicalLogitsWarper,
        "epsilon_cutoff": hf.EpsilonLogitsWarper,
        "eta_cutoff": hf.EtaLogitsWarper,
    }
    for name in () if stop else ("min_length", "min_new_tokens", "exponential_decay_length_penalty"):
        del makers[name]  # they act on the stop tokens alone
    return makers


def _timestamp_rules(settings: Mapping[str, Any], start: int, stop: list[int]) -> Any:
    config = types.SimpleNamespace(**settings, eos_token_id=min(stop, default=0), bos_token_id=0)
    return hf.WhisperTimeStampLogitsProcessor(config, start)  # type: ignore[arg-type]
