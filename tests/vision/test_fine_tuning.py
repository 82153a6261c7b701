import runpy
import sys
from pathlib import Path

import pytest
import torch

timm = pytest.importorskip("timm")
pytest.importorskip("matplotlib")

EXAMPLE = Path(__file__).parents[2] / "examples/fine_tuning.py"


def test_the_example_learns_as_pytorch_does(tmp_path, monkeypatch):
    """A narrow network with random weights stands in for the published one."""

    def narrow(name, pretrained, num_classes):
        resnet = timm.models.resnet
        return resnet.ResNet(resnet.BasicBlock, (1, 1, 1, 1), num_classes, channels=(8, 8, 16, 16))

    monkeypatch.setattr(timm, "create_model", narrow)
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name])
    monkeypatch.chdir(tmp_path)
    results = runpy.run_path(str(EXAMPLE))
    torch.testing.assert_close(results["on_device"], results["in_pytorch"], rtol=0, atol=1e-3)
    assert (tmp_path / "fine-tuning.svg").exists()
