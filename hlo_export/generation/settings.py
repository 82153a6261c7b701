"""The part of a checkpoint's `generation_config` that an artifact carries."""

import json
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from hlo_export.errors import ExportError

# Each with the value at which it does nothing.
SAMPLING: Mapping[str, Any] = {"do_sample": False, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
MORE_SAMPLING: Mapping[str, Any] = {
    "top_h": None,
    "min_p": 0,
    "typical_p": 1.0,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
}
SCORING: Mapping[str, Any] = {
    "sequence_bias": [],
    "encoder_repetition_penalty": 1.0,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "bad_words_ids": [],
    "min_length": 0,
    "min_new_tokens": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "remove_invalid_values": False,
    "exponential_decay_length_penalty": None,
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "return_timestamps": False,
}
_LENGTHS = ("max_length", "max_new_tokens")
_WHISPER = ("language", "task", "forced_decoder_ids", "lang_to_id", "task_to_id", "no_timestamps_token_id")
_LONG_FORM = ("max_initial_timestamp_index", "condition_on_prev_tokens", "prev_sot_token_id")
OBEYED = (*SAMPLING, *MORE_SAMPLING, *SCORING, *_LENGTHS, *_WHISPER, *_LONG_FORM)
_NOT_OBEYED: Mapping[str, Any] = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    **dict.fromkeys(("stop_strings", "max_time", "watermarking_config", "dola_layers", "constraints")),
    **dict.fromkeys(("force_words_ids", "no_speech_threshold", "logprob_threshold")),
    "compression_ratio_threshold": None,
}
_USUAL_COUNT = 256
USUAL_TOP_K = 50  # transformers', where a checkpoint that samples names none


def in_effect(settings: Mapping[str, Any], neutral: Mapping[str, Any]) -> dict[str, Any]:
    return {name: settings[name] for name in neutral if settings.get(name) not in (None, neutral[name])}


def obeyed(config: Mapping[str, Any]) -> dict[str, Any]:
    return {name: config[name] for name in OBEYED if config.get(name) is not None}


def overridden(own: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's settings with a caller's in their place. One that is None is turned off."""
    if unknown := given.keys() - set(OBEYED):
        raise ExportError(f"generate has no setting {min(unknown)!r}")
    temperature, top_k, top_p = (given.get(name) for name in ("temperature", "top_k", "top_p"))
    if temperature is not None and not 0 <= temperature < np.inf:
        raise ExportError(f"temperature must be 0 or more, but is {temperature}")
    if top_k is not None and (not isinstance(top_k, int | np.integer) or top_k < 0):
        raise ExportError(f"top_k must be a whole number of at least 0, but is {top_k}")
    if top_p is not None and not 0 < top_p <= 1:
        raise ExportError(f"top_p must be above 0 and at most 1, but is {top_p}")
    asked = {"do_sample": True} if (temperature, top_k, top_p) != (None, None, None) else {}
    # Whisper's `generate` samples only when its caller asks, and no other model's knows Whisper's settings.
    unread = ("do_sample",) if "no_timestamps_token_id" in own else ("language", "task", "return_timestamps")
    own = {name: value for name, value in own.items() if name not in unread}
    settings = obeyed({"top_k": USUAL_TOP_K, **own, **asked, **given})
    return settings | {"do_sample": False} if settings.get("temperature") == 0 else settings


def count_for(settings: Mapping[str, Any], prompt_length: int, room: int) -> int:
    """How many new tokens the settings ask for, within `room`."""
    if "max_new_tokens" in settings:
        return min(settings["max_new_tokens"], room)
    left = settings.get("max_length", 0) - prompt_length
    return min(left, room) if left > 0 else room


def usual_count(settings: Mapping[str, Any], room: int) -> int | None:
    """How many new tokens an answer in words gets, or None if the checkpoint has a limit of its own."""
    return None if settings.keys() & set(_LENGTHS) else min(max(room, 1), _USUAL_COUNT)


def of_model(model: Any) -> dict[str, Any]:
    """Warns of those that `generate` cannot obey."""
    config = model.generation_config.to_dict()
    if isinstance(bias := config.get("sequence_bias"), Mapping):  # JSON has no tuples for keys
        config["sequence_bias"] = [[list(tokens), value] for tokens, value in bias.items()]
    if config.get("forced_decoder_ids") is None:
        config["forced_decoder_ids"] = getattr(model.config, "forced_decoder_ids", None)
    warn_of(in_effect(config, _NOT_OBEYED), "the artifact will generate without")
    return json.loads(json.dumps(obeyed(config)))


def warn_of(dropped: Mapping[str, Any], problem: str) -> None:
    if dropped:
        named = ", ".join(
            name if isinstance(value, Collection) else f"{name}={value}" for name, value in dropped.items()
        )
        warnings.warn(f"{problem} the checkpoint's {named}", stacklevel=4)
