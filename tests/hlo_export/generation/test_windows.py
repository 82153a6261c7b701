"""Caches that keep only a sliding window."""

import functools

import numpy as np
import pytest
import torch
import transformers as hf

from hlo_export import InputError, export_for_generation, generate, to_tflite
from hlo_export.generation import litertlm
from hlo_export.generation.decoding import Session, steps_of
from tests.harness.language_models import VOCABULARY, assert_greedy, logits_of, tokenizer, tokens

pytestmark = pytest.mark.filterwarnings("error::hlo_export.SizeLimitWarning")

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "initializer_range": 0.3}
KINDS = ["sliding_attention", "full_attention"]
CONFIGS = {
    "some layers": lambda: hf.Gemma3TextConfig(**SIZES, sliding_window=9, layer_types=KINDS),
    "all layers": lambda: hf.MistralConfig(**SIZES, sliding_window=9),
    "chunks": lambda: hf.Llama4TextConfig(
        **SIZES, attention_chunk_size=9, no_rope_layers=[1, 0], moe_layers=[], intermediate_size_mlp=16
    ),
}


@functools.cache
def exported(name):
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(CONFIGS[name]()).eval()
    return model, export_for_generation(model, max_length=400)


@pytest.mark.sampled
@pytest.mark.parametrize("name", CONFIGS)
def test_only_the_window_is_kept(name):
    model, programs = exported(name)
    session, text = Session(steps_of(to_tflite(programs)), None), tokens(400)
    wanted = logits_of(model, text)
    for first in (300, 1):
        session.clear()
        for end in range(first, first + 101):
            np.testing.assert_allclose(
                session.logits_after(text[0, :end].tolist()), wanted[end - 1], atol=2e-4
            )
        assert first == 1 or session._cache["kv_cache_k_0"].shape[2] <= 8 + 64


@pytest.mark.slow
@pytest.mark.parametrize("name", ["some layers", "all layers"])
def test_runtimes_that_keep_every_position(name):
    model, programs = exported(name)
    forms = [to_tflite(litertlm.signatures(programs, is_static)) for is_static in (False, True)]
    for artifact in (programs, *forms):
        assert_greedy(model, prompt := tokens(140), generate(artifact, prompt, max_new_tokens=5, stop=()))


def test_a_cache_that_lacks_part_of_the_window_is_refused():
    decode = exported("some layers")[1]["decode"]
    shapes = decode.signature.shapes_at({"capacity": 32, "window_rows": 12})
    given = {
        x.name: np.zeros(shape, x.element) for x, shape in zip(decode.signature.inputs, shapes, strict=True)
    }
    decode(**given | {"input_pos": np.int32([28])})
    with pytest.raises(InputError, match="lacks a part of the sliding window"):
        decode(**given | {"input_pos": np.int32([27])})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["some layers", "all layers"])
def test_litert_lm_takes_a_long_prompt_in_blocks(name, tmp_path):
    litert_lm = pytest.importorskip("litert_lm")
    model, words, path = exported(name)[0], tokenizer(), tmp_path / "model.litertlm"
    programs = export_for_generation(model, max_length=1024)
    packed = to_tflite(litertlm.signatures(programs, is_static=False))
    assert packed.report().ops["SOFTMAX"] > to_tflite(programs).report().ops["SOFTMAX"]
    litertlm.save(packed, words, "", path)
    prompt = tokens(700)
    wanted = generate(to_tflite(programs), prompt, max_new_tokens=20)
    assert_greedy(model, prompt, wanted)
    engine = litert_lm.Engine(str(path), backend=litert_lm.Backend.CPU(thread_count=1), cache_dir=":memory")
    with engine.create_session(apply_prompt_template=False, max_output_tokens=20) as session:
        session.run_prefill([words.decode(prompt[0], clean_up_tokenization_spaces=False)])
        assert session.run_decode().texts[0] == words.decode(wanted[0], skip_special_tokens=True)
