"""Positions for pictures of any size, which transformers computes by loops over grids and tokens.

A row of `grid_thw` has the frames, rows and columns of one picture's patches. These models merge each
square of neighbouring patches into one token.
"""

from typing import Any

import torch
import torch.nn.functional as F

from hlo_export.capture.tracing.frames import is_model_file, model_stack
from lowering.aten.registry import aten

_IMAGE, _VIDEO = 1, 2  # in `mm_token_type_ids`, where text is 0


def _count_of_patches(grid_thw: torch.Tensor) -> Any:
    """Return the length of the flat patches that the caller took with this grid, or None if it has none.

    The grid must add up to that. Knowing so early keeps every later size free of the grid's values.
    """
    frames = (frame for frame in model_stack() if is_model_file(frame.f_code.co_filename))
    variables = next((frame.f_locals for frame in frames), {})
    patches: Any = variables.get("hidden_states", variables.get("pixel_values"))
    is_flat = isinstance(patches, torch.Tensor) and patches.ndim == 2
    return patches.shape[0] if is_flat and variables.get("grid_thw") is grid_thw else None


def places_in_groups(counts: torch.Tensor, total: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each element's group and its place in that, for groups of these sizes."""
    if total is not None:
        check_all(counts.sum() == total, "the grids must add up to the number of patches")
    groups = torch.repeat_interleave(counts, output_size=total)
    return groups, torch.arange(groups.shape[0], device=counts.device) - (counts.cumsum(0) - counts)[groups]


def check_all(holds: torch.Tensor, message: str) -> None:
    aten._assert_async.msg(holds.all(), message)


def patch_positions(
    grid_thw: torch.Tensor, spatial_merge_size: Any, include_temporal: bool = False, kwargs: Any = None
) -> torch.Tensor:
    """Return the row and column of each patch. Those that are merged into one token follow each other."""
    if kwargs is not None and (given := kwargs.pop("position_ids", None)) is not None:
        return given
    frames, rows, columns = grid_thw.long().unbind(1)
    merge = spatial_merge_size + torch.zeros_like(rows)
    check_all(
        (rows % merge == 0) & (columns % merge == 0), "a grid's sides must be multiples of the merge size"
    )
    picture, place = places_in_groups(frames * rows * columns, _count_of_patches(grid_thw))
    area, merge, across = (rows * columns)[picture], merge[picture], (columns // merge)[picture]
    token, within = place % area // (merge * merge), place % (merge * merge)
    found = [token // across * merge + within // merge, token % across * merge + within % merge]
    return torch.stack([place // area, *found] if include_temporal else found, -1)


def window_order(
    grid_thw: torch.Tensor, spatial_merge_size: int, window_size: int, patch_size: int, kwargs: Any = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the tokens in the order of their windows, and the windows' edges, counted in patches."""
    given = [kwargs.pop(name, None) for name in ("window_index", "cu_window_seqlens")] if kwargs else [None]
    if all(each is not None for each in given):
        return given[0], given[1]  # type: ignore[return-value]
    side = window_size // spatial_merge_size // patch_size
    frames, rows, columns = grid_thw.long().unbind(1)
    rows, columns = rows // spatial_merge_size, columns // spatial_merge_size
    patches = _count_of_patches(grid_thw)
    picture, place = places_in_groups(
        frames * rows * columns, None if patches is None else patches // spatial_merge_size**2
    )
    rows, columns = rows[picture], columns[picture]
    # The windows at the bottom and on the right may be smaller.
    place = place % (rows * columns)
    top = place // (side * columns) * side
    height, in_band = (rows - top).clamp(max=side), place - top * columns
    left = in_band // (height * side) * side
    width, in_window = (columns - left).clamp(max=side), in_band - left * height
    tokens = torch.arange(place.shape[0], device=place.device)
    order = tokens - place + (top + in_window // width) * columns + left + in_window % width
    edges = F.pad(in_window == 0, (0, 1), value=True).nonzero()[:, 0]
    return order, (edges * spatial_merge_size**2).int()


def _by_frame(grid_thw: torch.Tensor | None) -> torch.Tensor | None:
    if grid_thw is None:
        return None
    return F.pad(grid_thw[:, 1:].repeat_interleave(grid_thw[:, 0], 0), (1, 0), value=1)


def _token_positions(
    model: Any,
    types: torch.Tensor,
    grids: dict[int, Any],
    mask: Any,
    intervals: Any = None,
    frames_merged: int = 1,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the time, row and column of each token, and each sequence's next position less its length.

    Each run of tokens of one kind takes the next grid of that kind. Text counts up on all three axes.
    """
    types, merge = types.long(), model.config.vision_config.spatial_merge_size
    is_real = torch.ones_like(types, dtype=torch.bool) if mask is None else mask.bool()
    ranks = is_real.cumsum(1)
    # The kind of the last real token is in the low bits of a running maximum.
    last = torch.where(is_real, 4 * ranks + types, 0).cummax(1).values % 4
    starts = is_real & (types != F.pad(last, (1, 0))[:, :-1])
    place = ranks - torch.where(starts, ranks, 0).cummax(1).values
    is_seen, is_known = is_real & (types != 0), ~is_real | (types == 0)
    grid, interval = types.new_ones(3), torch.ones((), device=types.device)
    for kind, table in grids.items():
        if table is None:
            continue
        is_kind = is_real & (types == kind)
        run = (starts & is_kind).flatten().cumsum(0).view_as(types) - 1
        is_known = is_known | (is_kind & (run < table.shape[0]))
        run = run.clamp(0, table.shape[0])
        divisors = types.new_tensor([frames_merged if kind == _VIDEO else 1, merge, merge])
        grid = torch.where(is_kind[..., None], F.pad(table.long() // divisors, (0, 0, 0, 1))[run], grid)
        if kind == _VIDEO and intervals is not None:
            check_all(~is_kind | (run < intervals.shape[0]), "there must be a time for each video")
            interval = torch.where(is_kind, F.pad(intervals, (0, 1))[run.clamp(max=intervals.shape[0])], 1)
    check_all(is_known, "each run of picture tokens must have a grid")
    frames, rows, columns = grid.unbind(-1)
    ends = is_seen & (place == frames * rows * columns - 1)
    is_whole = (ends.sum(1) == (starts & is_seen).sum(1)) & (
        ~is_seen | (place < frames * rows * columns)
    ).all(1)
    check_all(is_whole & is_real.any(1), "each run of picture tokens must be as long as its grid")
    rows, columns = rows.clamp(min=1), columns.clamp(min=1)
    offsets = torch.stack(
        [(place // (rows * columns) * interval).long(), place // columns % rows, place % columns]
    )
    steps = torch.where(is_seen, torch.where(ends, offsets.amax(0) + 1, 0), is_real.long())
    positions = steps.cumsum(1) - steps + offsets * is_seen
    return positions * is_real, (steps.sum(1) - is_real.sum(1))[:, None]


def rope_index(
    self: Any,
    input_ids: torch.Tensor,
    mm_token_type_ids: torch.Tensor,
    image_grid_thw: Any = None,
    video_grid_thw: Any = None,
    attention_mask: Any = None,
    *,
    variant: str,
    **kwargs: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """A video is one run of tokens, "whole" or with its frames "merged", or else separate "frames"."""
    grids = {
        _IMAGE: image_grid_thw,
        _VIDEO: _by_frame(video_grid_thw) if variant == "frames" else video_grid_thw,
    }
    merged = self.config.vision_config.temporal_merge_size if variant == "merged" else 1
    positions, deltas = _token_positions(self, mm_token_type_ids, grids, attention_mask, frames_merged=merged)
    return positions.to(input_ids.dtype), deltas


def timed_rope_index(
    self: Any,
    input_ids: torch.Tensor,
    mm_token_type_ids: torch.Tensor,
    image_grid_thw: Any = None,
    video_grid_thw: Any = None,
    second_per_grid_ts: Any = None,
    attention_mask: Any = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """As `rope_index`, where a video's frames are as far apart as the time between them."""
    rate, intervals = self.config.vision_config.tokens_per_second, None
    if torch.is_tensor(second_per_grid_ts):
        intervals = rate * second_per_grid_ts
    elif second_per_grid_ts is not None:
        intervals = torch.tensor([rate * seconds for seconds in second_per_grid_ts], device=input_ids.device)
    elif video_grid_thw is not None:
        intervals = torch.full((video_grid_thw.shape[0],), rate, device=input_ids.device)
    grids = {_IMAGE: image_grid_thw, _VIDEO: video_grid_thw}
    positions, deltas = _token_positions(self, mm_token_type_ids, grids, attention_mask, intervals)
    return positions.to(input_ids.dtype), deltas
