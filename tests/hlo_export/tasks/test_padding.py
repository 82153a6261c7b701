"""A padded batch of texts runs without the padding, wherever that gives the same results."""

import itertools

import numpy as np
import pytest
import torch
import transformers

import hlo_export
from hlo_export.artifacts.tflite import unpadding
from hlo_export.runtime.litert.runner import Runner
from tests.hlo_export.generation import test_embedding
from tests.hlo_export.generation.test_embedding import own_environment  # noqa: F401
from tests.hlo_export.tasks.test_texts import DECODER, ENCODER, WORDS, checkpoint

LENGTHS = [4, 26, 5, 3, 25, 4, 3, 4]
ANY, PAD = [0, len(WORDS) - 1], [0, 0]
ROPE = {"rope_type": "longrope", "original_max_position_embeddings": 20, "rope_theta": 1e4, "factor": 1.3}
ROPE |= {"short_factor": [1.0, 1.0], "long_factor": [3.0, 3.0]}


def batch(side, filler=0, lengths=LENGTHS):
    mask = (torch.arange(26) < torch.tensor(lengths)[:, None]).long()
    mask = mask if side == "right" else mask.flip(1)
    return torch.where(mask == 1, torch.randint(5, len(WORDS), mask.shape), filler), mask


@pytest.fixture
def calls(monkeypatch):
    shapes, run = [], Runner.run

    def noting(runner, signature, feed):
        shapes.append(feed["input_ids"].shape)
        return run(runner, signature, feed)

    monkeypatch.setattr(Runner, "run", noting)
    return shapes


def assert_as_eager(file, model, ids, mask):
    with torch.no_grad():
        wanted = model(
            input_ids=ids, attention_mask=mask, token_type_ids=torch.zeros_like(ids)
        ).logits.softmax(-1)
    torch.testing.assert_close(file(ids, mask, torch.zeros_like(ids))["scores"], wanted, atol=1e-4, rtol=0)


def exported(folder, kind, config):
    model = getattr(transformers, kind).from_pretrained(checkpoint(folder, kind, **config))
    return hlo_export.export_for_task(model), model


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("bert"), "BertForSequenceClassification", ENCODER)


def test_only_padding_that_changes_nothing_is_skipped(bert, calls, tmp_path):
    program, model = bert
    hlo_export.to_tflite(program).save(tmp_path / "net.tflite")
    file, whole = hlo_export.TFLiteModel.load(tmp_path / "net.tflite"), [(8, 26)]
    for inputs, wanted in [
        (batch("right"), [(2, 26), (6, 5)]),
        (batch("right", filler=7), [(2, 26), (6, 5)]),
        (batch("right", lengths=[9]), [(1, 9)]),
        (batch("right", lengths=[26] * 8), whole),
        (batch("right", lengths=[1] * 8), whole),  # shorter than the file takes
        (batch("left"), whole),
    ]:
        calls.clear()
        assert_as_eager(file, model, *inputs)
        assert calls == wanted
    ids, mask = batch("right", filler=len(WORDS))
    with pytest.raises(hlo_export.InputError, match="out of range"):
        file(ids, mask, mask * 0)


def test_any_mask_gives_what_one_call_does(bert):
    file = hlo_export.to_tflite(bert[0])
    for _ in range(20):
        ids, mask = batch("right", lengths=torch.randint(27, (9,)).tolist())
        inputs = ids, mask * (torch.rand(mask.shape) < 0.8), (torch.rand(mask.shape) < 0.03).long()
        (wanted,) = file.file.runner().run("serving_default", file.feed(inputs)).values()
        np.testing.assert_allclose(file.run(*inputs)[0], wanted, atol=1e-5)


def test_a_file_of_one_size_runs_as_it_is(bert, calls):
    ids, mask = batch("right")
    assert_as_eager(hlo_export.to_tflite(bert[0].refine(*[ids.shape] * 3)), bert[1], ids, mask)
    assert calls == [(8, 26)]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "config", "ignored"),
    [
        ("LlamaForSequenceClassification", ENCODER, {"right": PAD, "left": ANY}),
        ("ConvBertForSequenceClassification", {**ENCODER, "embedding_size": 8}, {}),
        slow("BertForTokenClassification", ENCODER, {}),
        slow("GPT2ForSequenceClassification", DECODER, {"right": PAD}),
        slow("FNetForSequenceClassification", ENCODER, {}),
        slow("LlamaForSequenceClassification", {**ENCODER, "rope_parameters": ROPE}, {}),
        slow(
            "RobertaForSequenceClassification",
            {**ENCODER, "max_position_embeddings": 28},
            {"right": ANY},
        ),
    ],
)
def test_each_model_keeps_the_padding_that_it_reads(tmp_path, kind, config, ignored):
    program, model = exported(tmp_path, kind, config)
    assert program.signature.task.ignored_padding == ignored
    file = hlo_export.to_tflite(program)
    for side, filler in itertools.product(["left", "right"], [0, 7]):
        assert_as_eager(file, model, *batch(side, filler))


def test_embeddings_skip_it_on_either_side(tmp_path, calls):
    test_embedding.checkpoint(tmp_path, "Llama", test_embedding.MODES)
    file = test_embedding.export(tmp_path)
    for side in ("left", "right"):
        inputs = batch(side)
        (wanted,) = file.file.runner().run("serving_default", file.feed(inputs)).values()
        calls.clear()
        np.testing.assert_allclose(file.run(*inputs)[0], wanted, atol=1e-5)
        assert calls == [(2, 26), (6, 5)]


def test_the_groups_are_the_cheapest():
    def cost(lengths, cuts):
        return sum(unpadding._CALL_COST + part[0] * len(part) for part in np.split(lengths, cuts))

    for lengths in -np.sort(-np.random.default_rng(0).integers(1, 99, (20, 7))):
        every = (cuts for count in range(7) for cuts in itertools.combinations(range(1, 7), count))
        assert cost(lengths, unpadding._cuts(lengths)) == min(cost(lengths, cuts) for cuts in every)
