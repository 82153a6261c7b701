"""The substitute for the tiles of LLaVA-NeXT and LLaVA-OneVision."""

import random

import pytest
import torch
import transformers as hf

from hlo_export.capture.substitutes import swapping, tile_grids

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize("kind", ["llava_next", "llava_onevision"])
@torch.no_grad()
def test_tiles_are_laid_out_as_transformers_does(kind):
    offered = [[49 * rows, 49 * columns] for rows in (1, 2, 3) for columns in (1, 2, 3)]
    text = {**SIZES, "vocab_size": 9, "num_key_value_heads": 2}
    vision = {**SIZES, "image_size": 49, "patch_size": 7}
    config = hf.AutoConfig.for_model(
        kind, text_config=text, vision_config=vision, image_grid_pinpoints=offered
    )
    model, chance = hf.AutoModel.from_config(config).eval(), random.Random(0)
    assert any(kind in each.module for each in swapping.optional_substitutes())
    sizes = torch.tensor(
        [[chance.randint(1, most), chance.randint(1, most)] for most in (60, 200, 3000) * 30]
    )
    given = {"pixel_values": torch.randn(len(sizes), 10, 3, 49, 49), "image_sizes": sizes}
    given |= {
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": config.vision_feature_select_strategy,
    }
    if kind == "llava_onevision":
        given |= {"vision_aspect_ratio": "anyres_max_9", "batch_num_images": torch.tensor([3] + [1] * 87)}
    wanted = model.get_image_features(**given).pooler_output
    got = tile_grids.tiled_features(model, **given, output_hidden_states=True).pooler_output
    torch.testing.assert_close(list(got), list(wanted))
