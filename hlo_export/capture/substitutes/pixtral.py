"""Pixtral's pictures, which are padded to one size, and which transformers crops and joins one by one.

A row of `image_sizes` has the height and width of one picture. If those are plain numbers, the library's own
code runs.
"""

from typing import Any

import torch

from hlo_export.capture.substitutes.patch_grids import check_all, places_in_groups


def encode(self: Any, pixel_values: torch.Tensor, image_sizes: Any = None, **kwargs: Any) -> Any:
    """Run the encoder on one sequence of all the pictures' patches, where each sees only its own picture."""
    if not torch.is_tensor(image_sizes) or "flash" in str(self.config._attn_implementation):
        return NotImplemented
    patches = self.patch_conv(pixel_values.to(self.patch_conv.weight.dtype)).permute(0, 2, 3, 1)
    pictures, height, width, _ = patches.shape
    check_all(image_sizes >= 0, "a picture's size must not be negative")
    rows, columns = (image_sizes // self.patch_size).reshape(pictures, 2, 1, 1).unbind(1)
    down, across = (torch.arange(size, device=patches.device) for size in (height, width))
    places = ((down[:, None] < rows) & (across < columns)).nonzero()
    tokens = self.ln_pre(patches[places.unbind(1)][None])
    is_apart = places[:, :1] != places[:, 0]
    mask = torch.zeros_like(is_apart, dtype=tokens.dtype).masked_fill(is_apart, torch.finfo(tokens.dtype).min)
    rotation = self.rotary_emb(tokens, places[:, 1:])
    return self.transformer(tokens, attention_mask=mask[None, None], position_embeddings=rotation, **kwargs)


def merge_patches(self: Any, image_features: torch.Tensor, image_sizes: Any) -> Any:
    """Make a token of each whole square of patches."""
    if not torch.is_tensor(image_sizes):
        return NotImplemented
    side, grids = self.spatial_merge_size, image_sizes.long() // self.patch_size
    check_all(grids >= side, "a picture must be large enough for one token")
    picture, place = places_in_groups(grids[:, 0] * grids[:, 1], image_features.shape[0])
    rows, columns = grids[picture].unbind(1)
    row, column = place // columns, place % columns
    is_whole = (row + side <= rows) & (column + side <= columns)
    corners = (is_whole & (row % side == 0) & (column % side == 0)).nonzero()
    within = torch.arange(side * side, device=corners.device)
    squares = image_features[corners + within // side * columns[corners] + within % side]
    return self.merging_layer(squares.transpose(1, 2).flatten(1))


def features_by_picture(self: Any, pixel_values: torch.Tensor, image_sizes: Any, **kwargs: Any) -> Any:
    if not torch.is_tensor(image_sizes):
        return NotImplemented
    outputs = self.vision_encoder(pixel_values, image_sizes=image_sizes, return_dict=True, **kwargs)
    tokens = self.vision_projection(outputs.last_hidden_state[0], image_sizes)
    grids = image_sizes // (self.config.vision_config.patch_size * self.config.spatial_merge_size)
    outputs.pooler_output = torch.split(tokens, (grids[:, 0] * grids[:, 1]).tolist())
    return outputs
