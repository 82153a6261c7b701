"""The examples run. Tiny local models stand in for the published ones."""

import runpy
import sys
from pathlib import Path

import pytest
import tokenizers
import transformers as hf
from PIL import Image

ROOT = Path(__file__).parents[1]
# Those that are left out need timm or torchvision, so tests/vision runs them.
SCRIPTS = [
    script for script in sorted(ROOT.glob("examples/*.py")) if script.stem not in ("fine_tuning", "web_page")
]
WORDS = ["?", *"The shape of things to come A dog runs are is".split()]
LAYERS = {
    "vocab_size": 60,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.5,
}
EXAMPLES = {
    "max_pool": None,
    "image_classifier": lambda: hf.ResNetForImageClassification(
        hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    ),
    "sentence_encoder": lambda: hf.BertModel(hf.BertConfig(**LAYERS, intermediate_size=16)),
    "detector": lambda: hf.DetrForObjectDetection(
        hf.DetrConfig(
            backbone_config=hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1]),
            d_model=16,
            encoder_layers=1,
            decoder_layers=1,
            num_queries=5,
        )
    ),
    "generate": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**LAYERS, bos_token_id=0, eos_token_id=0)),
}


@pytest.mark.parametrize("example", SCRIPTS, ids=lambda example: example.stem)
def test_examples(example, tmp_path, monkeypatch, capsys):
    if make := EXAMPLES[example.stem]:
        make().save_pretrained(tmp_path)
        words = tokenizers.Tokenizer(
            tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "?")
        )
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?").save_pretrained(tmp_path)
    monkeypatch.chdir(tmp_path)
    photos = ["photo.png"] if example.stem == "detector" else []
    for photo in photos:
        Image.radial_gradient("L").save(photo)
    monkeypatch.setattr(sys, "argv", [example.name, str(tmp_path), *photos])
    runpy.run_path(str(example))
    assert len(capsys.readouterr().out.splitlines()) >= 3
