"""The recipe for Core ML in docs/apps.md. `make test-core-ml` installs it and runs this.

Only macOS can run the result, so this looks at what it holds.
"""

import collections
import re
from pathlib import Path

import pytest
import torch
import transformers as hf
from torch.export import Dim

from hlo_export import export_to_stablehlo

pytest.importorskip("stablehlo_coreml")
coremltools = pytest.importorskip("coremltools")

PAGE = Path(__file__).parents[2] / "docs" / "apps.md"


def test_the_recipe_converts_a_classifier(tmp_path, monkeypatch):
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=5)
    model = hf.ResNetForImageClassification(config).eval()
    axes = {2: Dim("height", min=32, max=512), 3: Dim("width", min=32, max=512)}
    program = export_to_stablehlo(model, (torch.ones(1, 3, 40, 48),), dynamic_shapes=(axes,))
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"(?s)## Core ML.*?```py\n(.*?)```", PAGE.read_text())[1], {"program": program})

    spec = coremltools.models.utils.load_spec("net.mlpackage")
    ports = [*spec.description.input, *spec.description.output]
    assert [list(port.type.multiArrayType.shape) for port in ports] == [[1, 3, 224, 224], [1, 5]]
    (block,) = spec.mlProgram.functions["main"].block_specializations.values()
    ops = collections.Counter(op.type for op in block.operations)
    assert ops["conv"] == sum(isinstance(each, torch.nn.Conv2d) for each in model.modules())
    assert ops["max_pool"] == 1
