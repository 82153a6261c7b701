import collections
import functools

import numpy as np
import pytest
import torch

from hlo_export import export_for_generation, generate, to_tflite
from hlo_export.generation.decoding import Session, steps_of
from hlo_export.generation.drafting import Drafter, Matcher
from tests.harness.language_models import built, source_for, tokens

pytestmark = pytest.mark.filterwarnings("error::hlo_export.SizeLimitWarning")

MAX_LENGTH = 150


@functools.cache
def exported(name):
    return export_for_generation(built(name), max_length=MAX_LENGTH)


def without_drafts(model):
    return {name: model[name] for name in model.signatures if name != "lookahead"}


@pytest.fixture
def calls(monkeypatch):
    counts, step = collections.Counter(), Session._step

    def counted(session, name, *arguments):
        counts[name] += 1
        return step(session, name, *arguments)

    monkeypatch.setattr(Session, "_step", counted)
    return counts


def test_a_draft_follows_the_longest_and_latest_match():
    assert Matcher([]).draft([1, 2, 3, 4, 5, 6, 7, 2, 3, 4, 8, 9, 1, 2, 3, 4], 3) == [5, 6, 7]
    assert Matcher([]).draft([2, 3, 4, 5, 6, 7, 2, 3, 4, 8, 9, 1, 2, 3, 4], 3) == [8, 9, 1]
    assert Matcher([]).draft([2, 3, 4, 5, 6, 7, 2, 3, 4], 4) == []
    assert Matcher([]).draft([7, 7, 7, 7], 3) == [7, 7, 7]
    assert Matcher([1, 2, 3, 4, 5, 6]).draft([0, 1, 2, 3], 3) == [4, 5, 6]
    assert Matcher([]).draft([1], 3) == []


@pytest.mark.sampled(one_in=6)
@pytest.mark.parametrize("quantize", [None, "dynamic_int8"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "mixtral", "bloom", "t5", "whisper"])
def test_the_logits_are_the_same_bits(name, quantize):
    """The text repeats with faults, so drafts are right, partly right and wrong, up to `max_length`."""
    steps, source = steps_of(to_tflite(exported(name), quantize=quantize)), source_for(built(name), 9)
    text = np.resize(tokens(11), MAX_LENGTH)
    text[torch.randint(MAX_LENGTH, (15,))] = tokens(15)
    drafter, plain = Drafter(Session(steps, source), MAX_LENGTH), Session(steps, source)
    for end in range(20, MAX_LENGTH):
        so_far = text[:end].tolist()
        np.testing.assert_array_equal(drafter.logits_after(so_far), plain.logits_after(so_far))


@pytest.mark.sampled
@pytest.mark.parametrize(
    "settings",
    [{}, {"repetition_penalty": 0.7}, {"no_repeat_ngram_size": 6}, {"forced_eos_token_id": 2}],
    ids=str,
)
def test_the_tokens_are_the_same_up_to_max_length(settings, calls):
    model, prompt, seen = to_tflite(exported("llama")), [3, 4, 5, 6], []
    options = {"stop": (), "suppress": range(7, 260), **settings}  # with few words, the text soon repeats
    wanted = generate(without_drafts(model), prompt, **options)
    assert not calls["lookahead"]
    assert generate(model, prompt, stream=seen.append, **options).tolist() == [seen] == wanted.tolist()
    assert calls["lookahead"] and len(prompt) + len(seen) == MAX_LENGTH


def test_a_text_that_repeats_takes_few_calls_and_stops_within_a_draft(calls):
    model, only_five = to_tflite(exported("llama")), [n for n in range(260) if n != 5]
    assert generate(model, [5] * 9, max_new_tokens=100, suppress=only_five).tolist() == [[5] * 100]
    assert calls["lookahead"] and (calls.total() < 40 or calls["lookahead"] == 1)  # one, on an inexact CPU
    assert generate(model, [5] * 9, suppress=only_five, stop=5).tolist() == [[5]]


def test_a_file_that_rounds_differently_gets_no_drafts(calls, monkeypatch):
    model, ahead = to_tflite(exported("llama")), Session.logits_ahead
    monkeypatch.setattr(Session, "logits_ahead", lambda *given: np.nextafter(ahead(*given), np.inf))
    options = {"max_new_tokens": 60, "stop": (), "suppress": range(7, 260)}
    wanted = generate(without_drafts(model), [3] * 9, **options).tolist()
    assert [generate(model, [3] * 9, **options).tolist() for _ in range(2)] == [wanted] * 2
    assert calls["lookahead"] == 1


@pytest.mark.slow
def test_a_model_with_a_state_has_no_lookahead():
    assert list(export_for_generation(built("lfm2"), max_length=64)) == ["prefill", "decode"]


def test_lookahead_is_left_out_where_it_has_no_samples():
    programs, samples = exported("llama"), {}
    for name in ("prefill", "decode"):
        signature = programs[name].signature
        shapes = signature.shapes_at({"new": 1, "capacity": 8})
        samples[name] = [
            {x.name: np.ones(n, x.element) for x, n in zip(signature.inputs, shapes, strict=True)}
        ]
    assert list(to_tflite(programs, quantize="float16", samples=samples).signatures) == ["prefill", "decode"]
