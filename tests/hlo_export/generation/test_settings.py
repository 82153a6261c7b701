"""The oracle is `model.generate`, with the checkpoint's own settings."""

import dataclasses
import functools
import importlib.util

import pytest
import torch
import transformers as hf

from hlo_export import ExportError, VerificationError, export_for_generation, generate, to_tflite
from hlo_export.artifacts.program import Program
from hlo_export.generation import settings
from hlo_export.generation.contract import Notes
from hlo_export.generation.verifying import verify_generation
from tests.harness.language_models import built, source_for, tokens

TINY = {"vocab_size": 260, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 2, "initializer_range": 0.5, "pad_token_id": 0, "eos_token_id": None}


@functools.cache
def exported(name):
    return export_for_generation(built(name), max_length=40)


def with_settings(name, chosen):
    """Only the notes change, so one export serves all the cases."""
    model, programs = built(name), exported(name)
    model.generation_config.update(allow_custom_entries=True, **chosen)
    notes = dataclasses.replace(Notes.of(programs["decode"].signature), settings=settings.of_model(model))
    return model, to_tflite(
        {**programs, "decode": Program(notes.attached_to(programs["decode"].polymorphic))}
    )


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "chosen"),
    [
        ("llama", {"repetition_penalty": 0.2, "no_repeat_ngram_size": 2}),
        ("llama", {"suppress_tokens": list(range(99)), "begin_suppress_tokens": list(range(250))}),
        ("llama", {"sequence_bias": [[[2], 99.0]], "min_new_tokens": 5}),
        ("llama", {"do_sample": True, "temperature": 3.0}),
        ("llama", {"do_sample": True, "top_k": 0, "top_p": 0.9, "min_p": 0.05, "typical_p": 0.9}),
        ("bart", {"forced_bos_token_id": 7, "forced_eos_token_id": 2, "encoder_repetition_penalty": 9.0}),
    ],
)
def test_the_checkpoints_settings_are_obeyed(name, chosen):
    model, edge = with_settings(name, {**chosen, "max_new_tokens": 12})
    given = tokens(6)
    torch.manual_seed(3)
    if name == "bart":
        wanted = model.generate(given)[:, 1:]
        assert torch.equal(generate(edge, None, source=given), wanted)
    else:
        wanted = model.generate(given)[:, 6:]
        assert torch.equal(generate(edge, given, seed=3), wanted)


def test_arguments_override_the_settings(monkeypatch):
    model, edge = with_settings("llama", {"do_sample": True, "repetition_penalty": 0.2})
    prompt = tokens(4)
    wanted = model.generate(prompt, do_sample=False, repetition_penalty=1.0, max_new_tokens=9)[:, 4:]
    for options in (
        {"temperature": 0, "repetition_penalty": 1},
        {"do_sample": False, "repetition_penalty": None},
    ):
        assert torch.equal(generate(edge, prompt, max_new_tokens=9, **options), wanted)
    with pytest.raises(ExportError, match="no setting 'num_beams'"):
        generate(edge, prompt, num_beams=2)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ExportError, match="repetition_penalty needs transformers"):
        generate(edge, prompt)
    assert torch.equal(generate(edge, prompt, max_new_tokens=9, top_k=1, repetition_penalty=None), wanted)


def test_a_setting_that_cannot_be_obeyed_is_named():
    model = built("llama")
    model.generation_config.num_beams = 4
    with pytest.warns(UserWarning, match="without the checkpoint's num_beams=4"):
        export_for_generation(model, max_length=8)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "chosen", [{}, {"forced_decoder_ids": [[1, None], [2, 6]]}, {"language": "german"}, {"task": "translate"}]
)
def test_whispers_language_and_task(chosen):
    known = {"lang_to_id": {"<|en|>": 3, "<|de|>": 4}, "task_to_id": {"transcribe": 5, "translate": 6}}
    known |= {"no_timestamps_token_id": 259, "is_multilingual": True, "_from_model_config": False}
    model, edge = with_settings("whisper", known | chosen)
    sound = source_for(model, 0)
    wanted = model.generate(sound, max_new_tokens=8)
    assert torch.equal(generate(edge, None, source=sound, max_new_tokens=8), wanted)


def long_rope(kind):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [5.0] * 4}
    rope |= {"original_max_position_embeddings": 140, "factor": 2.0}
    return kind(
        **TINY, max_position_embeddings=280, original_max_position_embeddings=140, rope_parameters=rope
    )


DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
BY_LENGTH = {
    "restarts_its_cache": lambda: long_rope(hf.Phi3Config),
    "keeps_its_cache": lambda: long_rope(hf.LlamaConfig),
    "dynamic": lambda: hf.LlamaConfig(**TINY, max_position_embeddings=160, rope_parameters=DYNAMIC),
    "mpt": lambda: hf.MptConfig(
        vocab_size=260, d_model=16, n_heads=2, n_layers=1, max_seq_len=160, use_cache=True
    ),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", BY_LENGTH)
def test_positions_that_depend_on_the_length(name):
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(BY_LENGTH[name]()).eval()
    edge = to_tflite(export_for_generation(model, max_length=160))
    for length in (5, 136, 140, 141, 152):
        prompt = tokens(length)
        wanted = model.generate(prompt, max_new_tokens=8)[:, length:]
        assert torch.equal(generate(edge, prompt, max_new_tokens=8), wanted), length
    assert verify_generation(edge, model).max_error < 1e-4


def test_the_check_at_export_passes_the_models_window():
    class ChangesLate(hf.MistralForCausalLM):
        def forward(self, input_ids, cache=None, **more):
            outputs = super().forward(input_ids, cache=cache, **more)
            outputs.logits = outputs.logits * (1 + (input_ids.shape[1] > 30))
            return outputs

    model = ChangesLate(hf.MistralConfig(**TINY, num_key_value_heads=2, sliding_window=30)).eval()
    with pytest.raises(ExportError, match=r"its logits change by .* within 39 tokens"):
        export_for_generation(model, max_length=64)


def test_a_vision_tower_is_left_out_on_request():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(image_size=8, patch_size=4, **sizes),
        text_config=hf.LlamaConfig(**TINY),
    )
    model, prompt = hf.LlavaForConditionalGeneration(config).eval(), tokens(3)
    edge = to_tflite(export_for_generation(model, max_length=16, text_only=True))
    assert torch.equal(
        generate(edge, prompt, max_new_tokens=5), model.generate(prompt, max_new_tokens=5)[:, 3:]
    )


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["llama", "bart", "whisper"])
def test_verifying_tells_the_model_from_another(name):
    model, edge = built(name), to_tflite(exported(name))
    assert verify_generation(edge, model).max_error < 1e-4
    with torch.no_grad():
        model.get_output_embeddings().weight[5] += 1
        model.get_output_embeddings().weight[6] *= -1
    with pytest.raises(VerificationError, match="MISMATCH"):
        verify_generation(edge, model)
