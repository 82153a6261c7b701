"""Comparing an artifact for generation with its model, by the logits along the model's own tokens."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from hlo_export.artifacts.tflite.model import TFLiteModel
from hlo_export.conversion.quality import relative_error
from hlo_export.errors import ExportError, VerificationError
from hlo_export.generation import contract, exporting, lengths, packed
from hlo_export.generation.contract import LOGITS, SOURCE_LENGTH, Notes
from hlo_export.generation.decoding import Session, steps_of
from hlo_export.generation.pictures import exporting as seeing
from hlo_export.generation.pictures import prompts, samples
from hlo_export.verification.comparison import limit_for, usual_tolerance
from hlo_export.verification.report import Report, Row, error_of, tolerance_for

_NEW = 8  # tokens after each prompt
_PROMPTS = (1, 24, 150)  # the last takes two chunks
_SOURCES = (12, 2, 40)
# Rounding costs a trained model more on random tokens than on any real text.
TEXT = "The river rises in the hills, and flows past three old towns before it reaches the sea. "


def verify_generation(
    artifact: Any, model: Any, tolerance: float | None = None, text: Sequence[int] = ()
) -> Report:
    """The prompts repeat the token ids `text`, or are random. Raises `VerificationError` on a mismatch."""
    steps = steps_of(artifact)
    decode = steps[contract.DECODE]
    model = seeing.as_exported(model)
    if not model.can_generate() or model.config.is_encoder_decoder != (contract.ENCODE in steps):
        raise ExportError(f"the artifact generates text, and was not made from a {type(model).__name__}")
    if tolerance is None:
        program: Any = None if isinstance(decode, TFLiteModel) else decode
        tolerance = usual_tolerance(decode, program) or tolerance_for(model.dtype)
    rows = _picture_rows(steps, model, tolerance) if prompts.sees(steps) else []
    if contract.ENCODE not in steps or not rows:
        rows += _text_rows(steps, seeing.text_model_of(model), tolerance, text)
    report = Report(rows, "PyTorch")
    if not report.ok:
        failure = VerificationError(
            f"the logits differ from the model's by more than {tolerance:g}\n{report}"
        )
        failure.report = report
        raise failure
    return report


def _error_of_rounding(got: torch.Tensor, wanted: torch.Tensor) -> float:
    """A number that is added to all the logits changes no token, and GPT-2's would hide any error."""
    actual, expected = ((x - x.mean(-1, keepdim=True)).numpy() for x in (got, wanted))
    return relative_error([actual], [expected])


def _row(
    session: Session,
    tokens: Sequence[int],
    wanted: torch.Tensor,
    tolerance: float,
    measure: Callable[[torch.Tensor, torch.Tensor], float] = error_of,
    **more: int,
) -> Row:
    """`wanted` has the logits of the last few tokens."""
    count = len(tokens) - len(wanted)
    got = np.stack([session.logits_after(tokens[:end]) for end in range(count, len(tokens))])
    error = measure(torch.from_numpy(got), wanted)
    return Row({"prompt": count, "new": len(wanted), **more}, error, LOGITS, error <= tolerance)


def _picture_rows(steps: Any, model: Any, tolerance: float) -> list[Row]:
    """For the export's own samples of the two smallest sizes."""
    notes = Notes.of(steps[contract.DECODE].signature)
    found = samples.samples_of(model, packed.processor_in(notes, "AutoProcessor") if notes.files else None)
    by_size, rows = {max(x.numel() for x in sample.values()): sample for sample in found}, []
    for size, sample in list(by_size.items())[:2]:
        room = notes.max_length - (1 if contract.ENCODE in steps else sample["input_ids"].shape[1])
        if room > 0:
            tokens, wanted = seeing.generated(model, sample, min(_NEW, room))
            rows.append(_row(Session(steps, sample), tokens, wanted, tolerance, pixel_values=size))
    return rows


def _text_rows(steps: Any, model: Any, tolerance: float, text: Sequence[int]) -> list[Row]:
    decode = steps[contract.DECODE]
    notes = Notes.of(decode.signature)
    vocabulary = min(int(decode.signature.outputs[-1].shape[-1]), model.get_input_embeddings().num_embeddings)
    words = np.array(text or np.random.default_rng(0).integers(vocabulary, size=256)) % vocabulary
    most = min(notes.max_length, lengths.longest(model) or notes.max_length)
    new = min(_NEW, most - 1)
    crossing = [n - new // 2 for n in lengths.thresholds(model, most)]
    counts = sorted(
        {max(1, min(n, most - new)) for n in (*_PROMPTS, *crossing, *(n + new for n in crossing))}
    )
    is_real = bool(text) and contract.ENCODE not in steps
    measure = _error_of_rounding if is_real and limit_for(decode) else error_of
    rows = []
    for index, count in enumerate(counts):
        source = _source(steps, model, words, _SOURCES[index % len(_SOURCES)])
        prompt = [*notes.start, *np.resize(words, count).tolist()][:count]
        tokens, wanted = _eager(model, prompt, source, new)
        rows.append(_row(Session(steps, source), tokens, wanted, tolerance, measure))
    return rows


def _source(steps: Any, model: Any, words: np.ndarray, count: int) -> torch.Tensor | None:
    if contract.ENCODE not in steps:
        return None
    dim = steps[contract.ENCODE].signature.sizes.dims.get(SOURCE_LENGTH)
    if dim is None:
        return exporting.source_of(model, None, count)[0]
    return torch.from_numpy(np.resize(words, (1, min(count, dim.max or count))))


def _eager(
    model: Any, prompt: list[int], source: torch.Tensor | None, new: int
) -> tuple[list[int], torch.Tensor]:
    """Return the whole text, and the logits of its new tokens. The checkpoint's settings are left out."""
    plain = copy.copy(model)
    plain.generation_config = transformers.GenerationConfig(
        max_new_tokens=new, decoder_start_token_id=prompt[0], output_logits=True, return_dict_in_generate=True
    )
    ids = torch.tensor([prompt])
    if source is None:
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    else:
        inputs = {model.main_input_name: source, "decoder_input_ids": ids}
    outputs = transformers.GenerationMixin.generate(plain, **inputs)  # Whisper's own adds to the prompt
    return outputs.sequences[0].tolist(), torch.cat(outputs.logits).float()
