"""Pixtral's pictures of different sizes in one batch."""

import warnings

import pytest
import torch
import transformers as hf
from torch.export import Dim

import hlo_export
from hlo_export.capture.substitutes import swapping

LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
KINDS = ["mistral3", pytest.param("lighton_ocr", marks=pytest.mark.slow)]


class Features(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        vision = {**LAYERS, "model_type": "pixtral", "head_dim": 8, "patch_size": 4, "image_size": 64}
        text = {**LAYERS, "model_type": "qwen3", "vocab_size": 9, "num_key_value_heads": 1, "head_dim": 8}
        config = hf.AutoConfig.for_model(kind, vision_config=vision, text_config=text)
        self.model = hf.AutoModel.from_config(config)
        if not any("pixtral" in each.module for each in swapping.optional_substitutes()):
            pytest.skip("this version of transformers has other code")
        for weight in self.parameters():
            torch.nn.init.normal_(weight, std=0.4)

    def forward(self, pixels, sizes):
        return self.model.get_image_features(pixels, image_sizes=sizes).pooler_output


@pytest.mark.parametrize("kind", KINDS)
def test_each_picture_has_a_size_of_its_own(kind):
    model, batch = Features(kind).eval(), Dim("batch", min=1, max=5)
    shapes = {0: batch, 2: Dim("height", min=8, max=64), 3: Dim("width", min=8, max=64)}, {0: batch}
    example = torch.randn(2, 3, 16, 24), torch.tensor([[16, 8], [8, 24]])
    with warnings.catch_warnings(action="error", category=hlo_export.SizeLimitWarning):
        converted = hlo_export.to_tflite(
            hlo_export.export_to_stablehlo(model, example, dynamic_shapes=shapes)
        )
    for sizes in map(torch.tensor, ([[8, 16]], [[30, 9], [13, 47], [8, 21]], [[64, 64]] * 5)):
        pixels = torch.randn(len(sizes), 3, *sizes.amax(0))
        torch.testing.assert_close(converted(pixels, sizes), model(pixels, sizes), rtol=1e-3, atol=1e-3)


def test_sizes_that_are_plain_numbers_are_left_to_the_library():
    model, pixels, sizes = Features("mistral3").eval(), torch.randn(2, 3, 16, 24), [(16, 8), (8, 24)]
    program = hlo_export.export_to_stablehlo(model, (pixels, sizes))
    torch.testing.assert_close(program(pixels, sizes), model(pixels, sizes), rtol=1e-3, atol=1e-3)
