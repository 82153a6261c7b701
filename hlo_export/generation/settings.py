"""The part of a checkpoint's `generation_config` that an artifact carries."""

import json
import warnings
from collections.abc import Collection, Mapping
from typing import Any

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
}
_LENGTHS = ("max_length", "max_new_tokens")
_WHISPER = ("language", "task", "forced_decoder_ids", "lang_to_id", "task_to_id", "no_timestamps_token_id")
OBEYED = (*SAMPLING, *MORE_SAMPLING, *SCORING, *_LENGTHS, *_WHISPER)
_NOT_OBEYED: Mapping[str, Any] = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    "return_timestamps": False,
    **dict.fromkeys(("stop_strings", "max_time", "watermarking_config", "dola_layers", "constraints")),
    **dict.fromkeys(("force_words_ids", "no_speech_threshold", "logprob_threshold")),
    "compression_ratio_threshold": None,
}
USUAL_TOP_K = 50  # transformers', where a checkpoint that samples names none


def in_effect(settings: Mapping[str, Any], neutral: Mapping[str, Any]) -> dict[str, Any]:
    return {name: settings[name] for name in neutral if settings.get(name) not in (None, neutral[name])}


def obeyed(config: Mapping[str, Any]) -> dict[str, Any]:
    return {name: config[name] for name in OBEYED if config.get(name) is not None}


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
