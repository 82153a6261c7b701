"""The tiles of LLaVA-NeXT and LLaVA-OneVision, which transformers lays out picture by picture.

A picture's tokens are those of a small copy of it, and then the rows of its tiles without their padding, each
with a token for the row's end. If `image_sizes` has plain numbers, the library's own code runs.
"""

from typing import Any

import torch

from hlo_export.capture.substitutes.patch_grids import check_all


def _best_sides(sizes: torch.Tensor, offered: list[list[int]]) -> torch.Tensor:
    """Return the first of the offered sides that keep the most of a picture, and then waste the least."""
    sides = torch.tensor(offered, device=sizes.device)
    scale = (sides.double() / sizes[:, None].double()).amin(2, keepdim=True)  # rounded as in Python
    kept = torch.minimum((sizes[:, None].double() * scale).long().prod(2), sizes.prod(1, keepdim=True))
    areas = sides.prod(1)
    return sides[torch.where(kept == kept.amax(1, keepdim=True), areas, areas.max() + 1).argmin(1)]


def _margins(sizes: torch.Tensor, patches: torch.Tensor) -> torch.Tensor:
    """Return the rows and the columns of padding on each side, among so many of patches."""
    filled = sizes * patches.flip(1) // sizes.flip(1)
    return (patches - filled).clamp(min=0) // 2


def tiled_features(
    self: Any,
    pixel_values: torch.Tensor,
    image_sizes: Any,
    vision_feature_layer: Any = None,
    vision_feature_select_strategy: Any = None,
    vision_aspect_ratio: str | None = None,
    batch_num_images: Any = None,
    **kwargs: Any,
) -> Any:
    """The tower also runs on the tiles that only pad a picture to the longest."""
    if not torch.is_tensor(image_sizes) or pixel_values.ndim != 5:
        return NotImplemented
    outputs = self.vision_tower(pixel_values.flatten(0, 1), return_dict=True, **kwargs)
    layers = [vision_feature_layer] if isinstance(vision_feature_layer, int) else vision_feature_layer
    hidden = torch.cat([outputs.hidden_states[layer] for layer in layers], -1)
    features = self.multi_modal_projector(
        hidden[:, 1:] if vision_feature_select_strategy == "default" else hidden
    )
    (pictures, tiles), area = pixel_values.shape[:2], features.shape[1]
    config, sizes = self.config.vision_config, image_sizes.long()
    side = config.image_size // config.patch_size

    check_all(sizes > 0, "a picture's size must be above 0")
    grids = _best_sides(sizes, self.config.image_grid_pinpoints) // config.image_size
    margins = _margins(sizes, grids * side)
    rows, columns = (grids * side - 2 * margins).unbind(1)
    needed = grids.prod(1) + 1
    if batch_num_images is not None:  # a picture that shares its prompt gets no tiles, but one row's end
        counts = torch.as_tensor(batch_num_images, device=sizes.device)
        is_tiled = counts.repeat_interleave(counts, output_size=pictures) == 1
        rows, columns, needed = (torch.where(is_tiled, *x) for x in ((rows, 1), (columns, 0), (needed, 1)))
    check_all(needed <= tiles, "a picture must have the tiles that its size asks for")
    if vision_aspect_ratio:
        most = int(vision_aspect_ratio.removeprefix("anyres_max_"))
        check_all(100 * rows * columns < 121 * most * area, f"a picture must not fill over {most} tiles")

    lengths = area + rows * (columns + 1)
    slots = torch.arange(tiles * (area + side), device=sizes.device)
    picture, place = (slots < lengths[:, None]).nonzero().unbind(1)
    in_tiles, width = (place - area).clamp(min=0), columns[picture] + 1
    row, column = in_tiles // width + margins[picture, 0], in_tiles % width + margins[picture, 1]
    tile = 1 + row // side * grids[picture, 1] + column // side
    is_end = (place >= area) & (in_tiles % width == width - 1)
    index = torch.where(place < area, place, tile * area + row % side * side + column % side)
    tokens = features.flatten(0, 1)[picture * (tiles * area) + torch.where(is_end, 0, index)]
    outputs.pooler_output = torch.split(
        torch.where(is_end[:, None], self.image_newline, tokens), lengths.tolist()
    )
    return outputs
