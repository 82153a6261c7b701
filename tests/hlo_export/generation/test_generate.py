import functools

import numpy as np
import pytest
import torch
import transformers as hf

from hlo_export import CaptureError, ExportError, InputError, export_for_generation, generate, to_tflite
from hlo_export.generation.sampling import Sampler
from tests.harness.language_models import CONFIGS, assert_greedy, built, logits_of, source_for, tokens

pytestmark = pytest.mark.filterwarnings("error::hlo_export.SizeLimitWarning")


@functools.cache
def exported(name):
    programs = export_for_generation(model := built(name), max_length=160)
    return model, programs, to_tflite(programs)


@pytest.mark.sampled
@pytest.mark.parametrize("name", CONFIGS)
def test_on_litert_with_prompts_of_one_token_and_of_two_chunks(name):
    model, _, edge = exported(name)
    for length, count in ((1, 70), (150, 10), (9, 3)):
        prompt, source = tokens(length), source_for(model, count)
        new = generate(edge, prompt, source=source, max_new_tokens=count, stop=())
        assert new.shape == (1, count)
        assert_greedy(model, prompt, new, source)


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["llama", "lfm2", "bart"])
def test_xla_compiles_for_each_bucket(name):
    model, programs, _ = exported(name)
    for length in (3, 20, 30):
        prompt, source = tokens(length), source_for(model, length)
        assert_greedy(
            model, prompt, generate(programs, prompt, source=source, max_new_tokens=10, stop=()), source
        )
    assert (programs["prefill"].compilations, programs["decode"].compilations) == (1, 2)


def test_the_cache_is_written_in_place():
    _, programs, edge = exported("llama")
    assert edge.report().ops.keys().isdisjoint({"BROADCAST_TO", "SPARSE_TO_DENSE"})
    assert edge.report().ops["DYNAMIC_UPDATE_SLICE"] == 12
    decode = programs["decode"]
    shapes = decode.signature.shapes_at({"capacity": 32})
    given = {
        spec.name: np.zeros(shape, spec.element)
        for spec, shape in zip(decode.signature.inputs, shapes, strict=True)
    }
    first = decode.run_in_place(given, {})
    address = first["kv_cache_k_0"].unsafe_buffer_pointer()
    assert decode.run_in_place(given | first, {})["kv_cache_k_0"].unsafe_buffer_pointer() == address


def test_stopping_streaming_and_a_saved_file(tmp_path):
    _, _, edge = exported("llama")
    edge.save(path := tmp_path / "llama.tflite")
    whole, seen = generate(edge, [5, 6], max_new_tokens=8, stop=())[0].tolist(), []
    short = generate(path, np.array([5, 6]), max_new_tokens=8, stop=whole[3], stream=seen.append)
    assert short[0].tolist() == seen == whole[: whole.index(whole[3]) + 1]
    assert generate(edge, [5, 6], max_new_tokens=1, suppress=whole[:1]).item() != whole[0]
    assert generate(edge, [5], max_new_tokens=0).shape == (1, 0)


def test_sampling_follows_its_seed_and_its_limits():
    model, _, edge = exported("llama")
    prompt = tokens(4)
    first, again, other = (
        generate(edge, prompt, max_new_tokens=20, stop=(), top_k=3, seed=n) for n in (1, 1, 2)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)
    best = logits_of(model, torch.cat([prompt, first], 1))[3:-1].topk(3).indices
    assert (best == first.T).any(1).all()


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ((1, None, None), [0.1, 0.6, 0.3]),
        ((0.5, None, None), [1 / 46, 36 / 46, 9 / 46]),
        ((1, None, 0.8), [0, 2 / 3, 1 / 3]),
        ((0, 2, None), [0, 1, 0]),
    ],
)
def test_the_samplers_distribution(options, shares):
    pick = Sampler(*options, seed=0, suppress=())
    picks = [pick(np.log([0.1, 0.6, 0.3])) for _ in range(2000)]
    np.testing.assert_allclose(np.bincount(picks, minlength=3) / 2000, shares, atol=0.03)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "prompt is empty"),
        ([[1, 2], [3, 4]], {}, "one text"),
        ([1, 260], {}, "beyond the vocabulary"),
        ([1] * 159, {}, "pass the max_length of 160"),
        ([1], {"source": [1]}, "no encoder"),
    ],
)
def test_bad_calls(prompt, options, message):
    with pytest.raises(InputError, match=message):
        generate(exported("llama")[2], prompt, max_new_tokens=2, **options)


def test_other_models_are_refused():
    rwkv = hf.RwkvConfig(vocab_size=9, hidden_size=8, num_hidden_layers=2)
    with pytest.raises(CaptureError, match="RwkvForCausalLM is not covered"):
        export_for_generation(hf.RwkvForCausalLM(rwkv).eval(), max_length=16)
    # Its window ends where the cache does, which shows only in a cache that is longer than the window.
    sizes = {"vocab_size": 9, "hidden_size": 8, "num_layers": 1, "num_heads": 1, "initializer_range": 0.5}
    neo = hf.GPTNeoConfig(**sizes, attention_types=[[["local"], 1]], window_size=64)
    with pytest.raises(CaptureError, match="its logits change"):
        export_for_generation(hf.GPTNeoForCausalLM(neo).eval(), max_length=100)
    with pytest.raises(ExportError, match="only 448 positions"):
        export_for_generation(built("whisper"), max_length=500)
    with pytest.raises(ExportError, match="cannot generate"):
        export_for_generation(built("llama").model, max_length=16)
