"""What the export needs to know of an encoder-decoder that takes sound."""

import bisect
import contextlib
import dataclasses
from typing import Any

import torch
import transformers
from torch.export import Dim

from hlo_export.artifacts.program import Program
from hlo_export.errors import CaptureError
from hlo_export.export import export_to_stablehlo
from hlo_export.generation import front_ends, packed
from hlo_export.generation.contract import SAMPLES, SOUND_LENGTH, SOURCE, SOURCE_LENGTH, Notes, Sound
from hlo_export.interface.signature import FEATURES
from hlo_export.verification.report import error_of, tolerance_for
from shape_inference import evaluate

# Samples, and frames of 10 ms: an example, and by default the most. Those are a minute at 16 kHz.
_SAMPLES, _FRAMES = (16007, 960_000), (101, 6000)


def hears(model: Any) -> bool:
    return model.config.is_encoder_decoder and model.main_input_name in (
        "input_features",
        "input_values",
        "inputs",
    )


def _own_processor(model: Any) -> Any:
    """Return that of the checkpoint which the model came from, if it has one."""
    with contextlib.suppress(OSError, ValueError):
        if model.name_or_path:
            return transformers.AutoProcessor.from_pretrained(model.name_or_path, trust_remote_code=False)
    return None


def source_of(model: Any, most: int | None) -> tuple[torch.Tensor, Any]:
    """Return an example of what the encoder takes, and the Dim of its length unless that is fixed."""
    encoder, generator = model.get_encoder(), torch.Generator().manual_seed(0)
    config = encoder.config
    if config.model_type == "whisper":
        shape = 1, config.num_mel_bins, 2 * config.max_source_positions
        return torch.randn(shape, generator=generator).to(model.dtype), None
    if config.model_type == "speech_to_text":
        length, most = _FRAMES[0], most or min(_FRAMES[1], config.max_source_positions)
        rest = [config.input_feat_per_channel * config.input_channels]
    elif encoder.main_input_name == "input_values":
        length, most, rest = _SAMPLES[0], most or _SAMPLES[1], []
    else:
        raise _refusal(model, "its encoder takes neither samples, nor the features of Whisper or Speech2Text")
    example = torch.randn(1, min(length, most), *rest, generator=generator).to(model.dtype)
    if not _steps_for(encoder, example):
        raise _refusal(model, "its encoder does not take sounds of every length")
    if _needs_mask(encoder, example):
        raise _refusal(model, "its encoder gives another result without a mask")
    least = bisect.bisect(
        range(example.shape[1]), False, key=lambda n: _steps_for(encoder, example[:, :n]) > 0
    )
    return example, Dim(SOUND_LENGTH, min=max(least, 1), max=most)


@torch.no_grad()
def _steps_for(encoder: Any, source: torch.Tensor) -> int:
    """The length of its result. That is 0 for a sound that is shorter than its convolutions."""
    try:
        return encoder(source)[0].shape[1]
    except (RuntimeError, ValueError):
        return 0


@torch.no_grad()
def _needs_mask(encoder: Any, source: torch.Tensor) -> bool:
    """Processors pass a mask of ones, and the programs none."""
    masked = encoder(source, attention_mask=torch.ones(source.shape[:2], dtype=torch.int64))[0]
    return error_of(encoder(source)[0], masked) > tolerance_for(source.dtype)


def _refusal(model: Any, reason: str) -> CaptureError:
    return CaptureError(
        f"{type(model).__name__} is not covered for generation: {reason}\n"
        "  fix: export its encoder and its decoder with export_to_stablehlo, and pass the cache yourself"
    )


def encoded_dim(encode: Program) -> Any:
    """Return the Dim of the keys that `encode` gives, if it takes a sound of varying length."""
    dim: Any = encode.signature.sizes.dims.get(SOUND_LENGTH)
    if dim is None:
        return None
    most = evaluate(encode.signature.outputs[0].shape[2], {SOUND_LENGTH: dim.max})
    return Dim(SOURCE_LENGTH, min=1, max=max(most, 2))


def with_features(
    notes: Notes, model: Any, processor: Any, source: torch.Tensor, dim: Any
) -> tuple[dict[str, Program], Notes]:
    """Return the program from samples to sources like `source`, if they differ, and the notes for it."""
    processor = _own_processor(model) if processor is None else processor
    extractor = getattr(processor, "feature_extractor", processor)
    if not isinstance(extractor, transformers.SequenceFeatureExtractor):
        return {}, notes
    if (front_end := front_ends.front_end_for(extractor)) is None:
        raise _refusal(model, f"its {type(extractor).__name__} computes features of an unknown kind")
    if dim is None:
        least, most = 1, getattr(extractor, "n_samples", 2)
    else:
        least, most = (front_end.frame + (steps - 1) * front_end.hop for steps in (dim.min, dim.max))
    example = 0.1 * torch.randn(1, min(_SAMPLES[0], most), generator=torch.Generator().manual_seed(0))
    given, varies = front_end(example)[SOURCE].shape, dim is not None
    if given[1 + varies :] != source.shape[1 + varies :]:
        raise _refusal(model, f"its feature extractor gives {list(given)}, but it takes {list(source.shape)}")
    notes = dataclasses.replace(
        notes, sound=Sound(extractor.sampling_rate, least, most, front_end.frame, front_end.hop)
    )
    if extractor is not processor:
        notes = notes.with_files(packed.files_of(processor, model))
    if isinstance(front_end, front_ends.Waveform) and not front_end.normalizes:
        return {}, notes
    shapes = ({1: Dim(SAMPLES, min=least, max=most)},)
    return {FEATURES: export_to_stablehlo(front_end, (example,), dynamic_shapes=shapes)}, notes
