"""Models that take pictures of any size as flat patches and a grid, and the substitutes for their loops."""

import functools
import random
import types
import warnings

import pytest
import torch
import transformers as hf
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import hlo_export
from hlo_export.capture.substitutes import patch_grids, swapping
from hlo_export.conversion.late_shapes import LateShapeWarning

vision_utils = pytest.importorskip("transformers.vision_utils")

ROPES = ["Qwen2VLModel", "Qwen2_5_VLModel", "Qwen3VLModel", "Ernie4_5_VLMoeModel", "Cosmos3EdgeModel"]


def grids(chance, count, frames=(1,)):
    rows = [[chance.choice(frames), 2 * chance.randint(1, 7), 2 * chance.randint(1, 7)] for _ in range(count)]
    return torch.tensor(rows)


@pytest.mark.parametrize("seed", range(5))
def test_patches_are_placed_and_ordered_as_transformers_does(seed):
    chance = random.Random(seed)
    grid = grids(chance, chance.randint(1, 4), frames=(1, 2, 3))
    for merge, with_time in ((2, False), (1, True), (torch.randint(1, 3, [len(grid)]), True)):
        wanted = vision_utils.get_vision_position_ids(grid, merge, with_time)
        torch.testing.assert_close(patch_grids.patch_positions(grid, merge, with_time), wanted)
    window = 28 * chance.randint(1, 4)
    wanted = vision_utils.get_vision_window_index(grid, 2, window, 14)
    torch.testing.assert_close(patch_grids.window_order(grid, 2, window, 14), wanted)


@functools.cache
def substitute_for(kind):
    names = [f"{kind.__name__}.{name}" for name in ("get_rope_index", "get_vision_position_ids")]
    found = (each for each in swapping.optional_substitutes() if each.names == names)
    return next(found).function


@pytest.mark.parametrize("name", ROPES)
@pytest.mark.parametrize("seed", range(3))
def test_tokens_are_placed_as_transformers_does(name, seed):
    kind, chance = getattr(hf, name), random.Random(seed)
    settings = types.SimpleNamespace(spatial_merge_size=2, temporal_merge_size=2, tokens_per_second=3)
    model = types.SimpleNamespace(config=types.SimpleNamespace(vision_config=settings))
    model.get_vision_position_ids = functools.partial(kind.get_vision_position_ids, model)
    images, videos, rows = grids(chance, 3), grids(chance, 3, frames=(2, 4)), []
    for image, (frames, height, width) in zip(images, videos.tolist(), strict=True):
        frame = [2] * (height * width // 4)
        video = {"Qwen3": [*frame, 0] * frames, "Cosmo": [*frame, 0] * frames, "Ernie": frame * (frames // 2)}
        picture = [1] * int(image.prod() // 4)
        rows.append(
            [0] * chance.randint(0, 3)
            + picture
            + [0] * chance.randint(0, 2)
            + video.get(name[:5], frame * frames)
        )
    longest = max(map(len, rows)) + 2
    mask, kinds = torch.zeros(2, 3, longest, dtype=torch.long)
    for i, row in enumerate(rows):  # with padding anywhere
        places = sorted(chance.sample(range(longest), len(row)))
        mask[i, places], kinds[i, places] = 1, torch.tensor(row)
    given = {"image_grid_thw": images, "video_grid_thw": videos, "attention_mask": mask}
    given["second_per_grid_ts"] = [None, torch.rand(3), [0.4, 1.0, 2.5]][seed]
    wanted = kind.get_rope_index(model, kinds, kinds, **given)
    torch.testing.assert_close(substitute_for(kind)(model, kinds, kinds, **given), wanted)


TEXT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 99}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "bos_token_id": 1, "eos_token_id": 2}
TEXT |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
VISION = {
    "depth": 2,
    "hidden_size": 32,
    "out_hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "patch_size": 2,
}
MODELS = {
    "qwen2_5_vl": {**VISION, "window_size": 8, "fullatt_block_indexes": [1]},
    "qwen3_vl": {**VISION, "deepstack_visual_indexes": [0], "num_position_embeddings": 16},
}


def prompt(*sides):
    grid = torch.tensor([[1, *each] for each in sides])
    ids = torch.tensor([[5, *(token for row in grid for token in [7] * int(row.prod() // 4) + [6, 8])]])
    patches = torch.randn(int(grid.prod(1).sum()), 24)
    return {
        "input_ids": ids,
        "mm_token_type_ids": (ids == 7).long(),
        "pixel_values": patches,
        "image_grid_thw": grid,
    }


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_one_file_serves_any_number_of_pictures_of_any_size(kind):
    text = TEXT | ({"head_dim": 16} if kind == "qwen3_vl" else {})
    config = hf.AutoConfig.for_model(kind, text_config=text, vision_config=MODELS[kind], image_token_id=7)
    model = hf.AutoModel.from_config(config).eval()
    tokens = {1: Dim("tokens", min=3, max=8192)}
    shapes = {"input_ids": tokens, "mm_token_type_ids": tokens, "use_cache": None}
    shapes |= {
        "pixel_values": {0: 4 * Dim("merged", min=1, max=4096)},
        "image_grid_thw": {0: Dim("pictures", min=1, max=32)},
    }
    with warnings.catch_warnings():
        warnings.simplefilter("error", hlo_export.SizeLimitWarning)
        warnings.simplefilter("error", LateShapeWarning)
        example = prompt((4, 6), (2, 2)) | {"use_cache": False}
        program = hlo_export.export_to_stablehlo(model, (), example, dynamic_shapes=shapes)
        edge = hlo_export.to_tflite(program)
    for artifact, sides in (
        (program, [(6, 2)] * 3),
        (edge, [(2, 2)]),
        (edge, [(10, 14), (2, 8), (20, 6)] * 3),
    ):
        inputs = prompt(*sides) | {"use_cache": False}
        with torch.no_grad():
            wanted = model(**inputs)
        torch.testing.assert_close(tree_leaves(artifact(**inputs)), tree_leaves(wanted), rtol=1e-3, atol=1e-4)
