"""The sweep's own verdicts, and model types that need more than the usual."""

import pytest
import torch
import transformers as hf
from torch.export import Dim

import hlo_export
from tests.architectures import sweep


def verdict(kind):
    *_, last = sweep.verdicts(kind)
    return last


def test_a_wrong_file_is_noticed(monkeypatch):
    assert verdict("bert")[0] == "converts"
    call = hlo_export.TFLiteModel.__call__
    monkeypatch.setattr(
        hlo_export.TFLiteModel,
        "__call__",
        lambda *args, **kwargs: [x * 1.01 for x in call(*args, **kwargs)[:]],
    )
    assert verdict("bert")[0] == "differs"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["aimv2", "internvl", "jetmoe"])
def test_converts(kind):
    found, reason = verdict(kind)
    assert found == "converts", reason


@pytest.mark.slow
def test_reformer_which_pads_to_chunks_only_past_the_first(caplog):
    caplog.set_level("ERROR", "transformers")
    widths = {"hidden_size": 8, "attention_head_size": 4, "feed_forward_size": 8, "num_attention_heads": 2}
    config = hf.ReformerConfig(**widths, attn_layers=["local"], axial_pos_embds=False, use_cache=False)
    model, ids = hf.ReformerModel(config).eval(), torch.randint(4, 99, (2, 150))
    axes = {0: Dim("batch", min=1, max=4), 1: Dim("tokens", min=1, max=512)}
    example = ids[:, :11], torch.ones_like(ids[:, :11])
    program = hlo_export.export_to_stablehlo(model, example, dynamic_shapes=(axes, axes))
    converted = hlo_export.to_tflite(program)
    for length in (1, 64, 65, 128, 150):
        inputs = ids[:, :length], (ids[:, :length] > 20).long()
        torch.testing.assert_close(converted(*inputs)[0], model(*inputs)[0], rtol=1e-4, atol=1e-4)
