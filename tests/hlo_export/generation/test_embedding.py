"""`export --task embedding`, with sentence-transformers as the oracle."""

import json
import os

import pytest
import torch
import transformers as hf
from click.testing import CliRunner
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

from hlo_export import TFLiteModel
from hlo_export.cli import main
from tests.harness.language_models import tokenizer

TEXTS = ["Why is the sky blue?", "Grass", "It Is Green"]
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())


def checkpoint(folder, family="Bert", modes="mean", side="right", longest=None, stages=(), **options):
    words = tokenizer()
    words.pad_token, words.padding_side, words.chat_template = words.eos_token, side, None
    words.model_max_length = longest or words.model_max_length
    config = getattr(hf, f"{family}Config")(
        vocab_size=len(words),
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=50,
    )
    hf.AutoModel.from_config(config).save_pretrained(folder / "base")
    words.save_pretrained(folder / "base")
    modules = [Transformer(str(folder / "base")), Pooling(8, modes), *stages]
    SentenceTransformer(modules=modules, device="cpu", **options).save(str(folder), create_model_card=False)


def edit(file, **settings):
    file.write_text(json.dumps({**json.loads(file.read_text()), **settings}))


def export(folder, *flags, status=0):
    words = ["export", str(folder), "-o", str(folder / "net.tflite"), "--task", "embedding", *flags]
    result = CliRunner().invoke(main, words)
    assert result.exit_code == status, result.output
    return result.output if status else TFLiteModel.load(folder / "net.tflite")


def assert_as_the_library(file, folder, prepare=str):
    library = SentenceTransformer(str(folder), device="cpu")
    batch = hf.AutoTokenizer.from_pretrained(folder)(
        list(map(prepare, TEXTS)),
        padding=True,
        padding_side=library.tokenizer.padding_side,
        return_tensors="pt",
    )
    got = file(batch["input_ids"], batch["attention_mask"])["embedding"]
    torch.testing.assert_close(got, library.encode(TEXTS, convert_to_tensor=True), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("family", "side"), [("Bert", "right"), ("Llama", "left")])
def test_every_pooling_with_padding_on_either_side(tmp_path, family, side):
    checkpoint(tmp_path, family, MODES, side)
    assert_as_the_library(export(tmp_path), tmp_path)


def test_an_embedding_is_normalised_and_then_cut(tmp_path):
    checkpoint(tmp_path, stages=[Normalize()], truncate_dim=3)
    (tmp_path / "1_Pooling/config.json").write_text(
        '{"word_embedding_dimension": 8, "pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}'
    )
    assert_as_the_library(export(tmp_path), tmp_path)


@pytest.mark.parametrize(
    ("family", "stated", "longest"), [("Roberta", None, 48), ("MPNet", 50, 48), ("Bert", 20, 20)]
)
def test_the_longest_declared_text_runs(tmp_path, family, stated, longest):
    checkpoint(tmp_path, family, longest=stated)
    file, ids = export(tmp_path), torch.full((1, longest), 7)
    assert file.signature.sizes.dims["tokens"].max == longest
    wanted = hf.AutoModel.from_pretrained(tmp_path)(ids).last_hidden_state.mean(1)
    torch.testing.assert_close(file(ids, torch.ones_like(ids))["embedding"], wanted)
    assert "positions" in export(tmp_path, "--max-length", "51", status=1)


def test_steps_before_the_tokenizer_are_not_dropped_in_silence(tmp_path):
    checkpoint(tmp_path, prompts={"query": "query: "}, default_prompt_name="query")
    edit(tmp_path / "sentence_bert_config.json", do_lower_case=True)
    refusal = export(tmp_path, status=1)
    assert "'query: '" in refusal and "lower case" in refusal
    assert_as_the_library(
        export(tmp_path, "--prepared-text"), tmp_path, lambda text: f"query: {text.lower()}"
    )


def test_what_is_not_covered_is_refused(tmp_path):
    checkpoint(tmp_path)
    for key, value in (("truncate_dim", "n/a"), ("default_prompt_name", " query")):
        edit(tmp_path / "config_sentence_transformers.json", **{key: value})
        assert key in export(tmp_path, status=1)
    edit(tmp_path / "config_sentence_transformers.json", default_prompt_name=None)
    edit(tmp_path / "sentence_bert_config.json", config_args={"is_causal": False})
    assert "config_args" in export(tmp_path, status=1)
    (tmp_path / "modules.json").write_text("[")
    assert "modules.json of" in export(tmp_path, status=1)
    (tmp_path / "modules.json").unlink()
    assert "no modules.json" in export(tmp_path, status=1)
