"""For int4, a model that generates writes its own samples."""

import pytest
import torch
import transformers as hf

from hlo_export import ExportError, export_for_generation, generate, to_tflite
from hlo_export.generation import litertlm
from hlo_export.generation.decoding import Session, steps_of
from tests.harness import language_models, speech_models, vision_language_models
from tests.harness.integer_cases import relative_error
from tests.harness.stored_weights import weight_types

MODE = "dynamic_int4"


@pytest.fixture(scope="module")
def llama():
    """Its embeddings lie near 4 directions, so that there is something to learn from samples."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=600, initializer_range=0.15, **sizes)).eval()
    model.get_input_embeddings().weight.data = 0.1 * torch.randn(600, 4) @ torch.randn(4, 32)
    return model, export_for_generation(model, max_length=24)


def error_of(file, model):
    ids = torch.randint(600, (1, 20), generator=torch.Generator().manual_seed(0))
    session = Session(steps_of(file), None)
    logits = [torch.from_numpy(session.logits_after(ids[0, :end].tolist())) for end in range(5, 21)]
    return relative_error(torch.stack(logits), language_models.logits_of(model, ids)[4:])


def test_no_data_is_needed(llama, monkeypatch):
    model, programs = llama
    file = to_tflite(programs, quantize=MODE)
    types = weight_types(file)
    assert [name.rpartition(".")[2] for name in types if types[name] != "INT4"] == ["embed_tokens", "lm_head"]
    monkeypatch.setattr("hlo_export.generation.own_samples.writer", lambda *_: None)
    assert error_of(file, model) < 0.6 * error_of(to_tflite(programs, quantize=MODE), model)


@pytest.mark.slow
def test_the_same_file_each_time_and_another_for_prompts(llama):
    prompts = [torch.arange(5)[None], {"input_ids": list(range(100, 200))}]
    first, second, third = (
        to_tflite(llama[1], quantize=MODE, samples=samples).file.contents()[:]
        for samples in (None, None, prompts)
    )
    assert first == second != third


@pytest.mark.slow
def test_the_signatures_for_litert_lm(llama):
    file = to_tflite(litertlm.signatures(llama[1], False), quantize="dynamic_int4_per_channel")
    assert error_of(file, llama[0]) < 0.15


@pytest.mark.parametrize(
    ("samples", "message"),
    [([], "samples is empty"), (["Hi"], "token ids"), ([{"text": [1]}], "needs input_ids")],
)
def test_bad_samples(llama, samples, message):
    with pytest.raises(ExportError, match=message):
        to_tflite(llama[1], quantize=MODE, samples=samples)


@pytest.mark.slow
@pytest.mark.parametrize("name", language_models.CONFIGS)
def test_each_kind_of_model(name):
    model = language_models.built(name)
    source = language_models.source_for(model, 6)
    samples = [source] if name == "whisper" else None
    file = to_tflite(
        export_for_generation(model, max_length=12), quantize="dynamic_int4_per_channel", samples=samples
    )
    types = weight_types(file)
    assert "INT4" in types.values() and all(types[each] == "INT8" for each in types if "lm_head" in each)
    assert generate(file, [1], source=source, max_new_tokens=4, stop=()).shape == (1, 4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "trocr"])
def test_samples_with_pictures_reach_the_encoder(name):
    programs = export_for_generation(vision_language_models.built(name), max_length=64)
    sample = vision_language_models.inputs_for(name, [(1, 2)])
    types = weight_types(to_tflite(programs, quantize=MODE, samples=[sample]))
    assert any(
        kind == "INT4" for layer, kind in types.items() if "vision" in layer or "encoder.layer" in layer
    )
    assert "INT4" in weight_types(to_tflite(programs, quantize=MODE)).values()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["whisper", "moonshine"])
def test_sounds_as_samples(name):
    model, extractor = speech_models.built(name)
    programs = export_for_generation(model, max_length=16, processor=extractor)
    file = to_tflite(programs, quantize="dynamic_int4_per_channel", samples=[speech_models.sound(8000)])
    types = weight_types(file)
    assert any(kind == "INT4" for layer, kind in types.items() if "encoder.layers" in layer)
    assert all(kind == "INT8" for layer, kind in types.items() if "embed_tokens" in layer)
