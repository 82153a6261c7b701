"""The script that builds the example page. tests/web runs the page itself."""

import runpy
import sys
from pathlib import Path

import pytest
import transformers as hf

from hlo_export import TFLiteModel

pytest.importorskip("torchvision")


def test_it_writes_a_classifier_for_the_web_beside_the_page(tmp_path, monkeypatch):
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], id2label={0: "ant", 1: "bee"})
    hf.ResNetForImageClassification(config).save_pretrained(tmp_path)
    hf.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["web_page.py", str(tmp_path), str(site := tmp_path / "site")])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "web_page.py"))
    assert {file.name for file in site.iterdir()} == {"classifier.tflite", "index.html", "sized.js"}
    edge = TFLiteModel.load(site / "classifier.tflite")
    assert (edge.report().target, list(edge.signature.task.labels)) == ("web", ["ant", "bee"])
