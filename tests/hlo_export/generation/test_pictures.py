"""Generation about pictures. The oracle is `model.generate`."""

import functools
import warnings

import numpy as np
import pytest
import torch
import transformers as hf

from hlo_export import CaptureError, ExportError, export_for_generation, generate, to_tflite
from hlo_export.generation.decoding import Session, steps_of
from hlo_export.generation.pictures.cut import Cut
from hlo_export.generation.pictures.samples import samples_of
from tests.harness.vision_language_models import CONFIGS, PICTURE, built, inputs_for

NEW = 5
# The pictures' sizes, and the words before each and after the last. Chunks have 128 tokens.
PROMPTS = [([(1, 2)], 1, 0), ([(2, 3), (4, 1)], 3, 4), ([(2, 1)], 120, 30)]
QUICK = ("gemma3", "trocr")


@functools.cache
def exported(name):
    model = built(name)
    return model, export_for_generation(model, max_length=256)


def assert_same_logits(artifact, model, inputs):
    options = {
        "max_new_tokens": NEW,
        "min_new_tokens": NEW,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    wanted = model.generate(**inputs, **options)
    text, session = wanted.sequences[0].tolist(), Session(steps_of(artifact), inputs)
    got = np.stack([session.logits_after(text[:end]) for end in range(len(text) - NEW, len(text))])
    np.testing.assert_allclose(got, torch.cat(wanted.logits), atol=2e-4)


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.sampled) for x in CONFIGS]
)
def test_one_file_serves_any_pictures(name):
    model, programs = exported(name)
    with warnings.catch_warnings():
        # Nothing bounds Pixtral's patches but its padded pictures, which is too much to pad to.
        warnings.simplefilter("ignore" if name == "mistral3" else "error", UserWarning)
        edge = to_tflite(programs)
    for prompt in PROMPTS:
        assert_same_logits(edge, model, inputs_for(name, *prompt))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["paligemma", "qwen3_vl", "donut"])
def test_on_xla(name):
    model, programs = exported(name)
    assert_same_logits(programs, model, inputs_for(name, *PROMPTS[2]))


@pytest.mark.parametrize("name", ["gemma3", pytest.param("paligemma", marks=pytest.mark.sampled)])
def test_pixels_alone_get_the_processors_token_types_and_a_text_needs_no_picture(name):
    model, programs = exported(name)
    edge, inputs = to_tflite(programs), inputs_for(name, *PROMPTS[1])
    prompt, options = inputs["input_ids"], {"max_new_tokens": NEW}
    wanted = model.generate(**inputs, **options)[:, prompt.shape[1] :]
    assert generate(edge, prompt, source=inputs["pixel_values"], **options).tolist() == wanted.tolist()
    assert_same_logits(edge, model, inputs | {"token_type_ids": 1 - inputs["token_type_ids"]})
    words = prompt[prompt != PICTURE][None]
    assert generate(edge, words, **options).tolist() == model.generate(words, **options)[:, -NEW:].tolist()


def test_a_source_that_does_not_fit_is_refused():
    edge, inputs = to_tflite(exported("gemma3")[1]), inputs_for("gemma3", *PROMPTS[1])
    prompt, pixels = inputs["input_ids"], inputs["pixel_values"]
    for source, message in [
        (pixels[:1], "do not fit its pictures"),
        (pixels[[0, 1, 1]], "do not fit its pictures"),
        (pixels[..., :8], "16"),
        (pixels.to(torch.uint8), "must be floats"),
        ("photo.jpg", "hlo_export.ask"),
        ({}, "lacks pixel_values"),
        (inputs | {"pixel_values_videos": pixels}, "takes no pixel_values_videos"),
        (inputs | {"attention_mask": 1 - inputs["token_type_ids"]}, "padding"),
    ]:
        with pytest.raises(ExportError, match=message):
            generate(edge, prompt, source=source, max_new_tokens=1)


def test_steps_that_would_lose_part_of_a_picture_are_refused(monkeypatch):
    fed = Cut._fed
    monkeypatch.setattr(
        Cut,
        "_fed",
        lambda self, given, *more: fed(self, given | {"prompt_reach": 0 * given["prompt_reach"]}, *more),
    )
    with pytest.raises(CaptureError, match=r"(?s)logits differ.*text_only=True"):
        export_for_generation(built("gemma3"), max_length=64)


def test_a_part_that_cannot_be_exported_is_left_out_only_on_request():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = hf.GitForCausalLM(hf.GitConfig(vision_config=sizes, vocab_size=200, **sizes)).eval()
    with pytest.raises(CaptureError, match=r"(?s)reads pictures cannot be exported.*text_only=True"):
        export_for_generation(model, max_length=16)
    sound = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
    config = hf.Qwen2AudioConfig(
        audio_config=sound, text_config={**sizes, "vocab_size": 64, "num_key_value_heads": 2}
    )
    with pytest.raises(ExportError, match=r"(?s)also takes input_features.*text_only=True"):
        export_for_generation(hf.Qwen2AudioForConditionalGeneration(config).eval(), max_length=16)
    with pytest.raises(ExportError, match="cannot generate without a picture"):
        export_for_generation(built("trocr"), max_length=16, text_only=True)
    with pytest.raises(ExportError, match="a prompt with a picture takes 19 tokens"):
        export_for_generation(built("llava"), max_length=16)


@pytest.mark.sampled
def test_a_model_that_also_hears_can_keep_its_pictures():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    heads = {**sizes, "num_key_value_heads": 2, "head_dim": 16}
    text = {**heads, "vocab_size": 260, "vocab_size_per_layer_input": 260, "hidden_size_per_layer_input": 4}
    config = hf.Gemma4Config(
        text_config={**text, "global_head_dim": 16, "use_bidirectional_attention": "vision"},
        vision_config={**heads, "patch_size": 2, "pooling_kernel_size": 2},
        audio_config={"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2},
        image_token_id=PICTURE,
    )
    model = hf.Gemma4ForConditionalGeneration(config).eval()
    with pytest.raises(ExportError, match="without_sound=True"):
        export_for_generation(model, max_length=600)
    edge = to_tflite(export_for_generation(model, max_length=600, without_sound=True))
    assert_same_logits(edge, model, samples_of(model, None)[2])
