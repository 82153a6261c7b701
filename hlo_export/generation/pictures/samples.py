"""Inputs for a model that reads pictures, at several sizes, and the Dims that those show."""

import contextlib
import inspect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch.export import Dim

from hlo_export.errors import CaptureError
from hlo_export.generation.pictures.cut import Cut, Tensors, picture_token
from hlo_export.generation.pictures.prompts import is_token_types, processed, without_padding
from lowering.aten.internals import pytree

PIXELS, QUESTION = "pixel_values", "What is this?"
MODEL_ERRORS = (RuntimeError, ValueError, TypeError, LookupError, AttributeError, AssertionError)

# The heights and widths of a prompt's pictures. A processor's results for these show which axes vary.
_ALBUMS = (
    [(120, 200)],
    [(30, 30)],
    [(40, 1500)],
    [(1100, 50)],
    [(700, 1030)],
    [(333, 250), (90, 410)],
    [(64, 64), (210, 140), (75, 500)],
)
_GRIDS = ([(2, 3)], [(1, 1)], [(3, 1), (1, 2)], [(1, 1), (2, 2), (1, 3)])  # the same, in tokens
_MORE_UNITS = ((1, 2), (3, 1))  # patches by which a picture grows
_ENCODER_SIDES = ((384, 448), (512, 384), (385, 449))
_SHARED_SETTINGS = ("patch_size", "image_grid_pinpoints", "pooling_kernel_size", "downsample_factor")
_LONGEST_AXIS = 4096  # of an encoder's input, which no number of tokens bounds
_WORD = 5  # a token that stands for text


def _photograph(height: int, width: int) -> np.ndarray:
    return np.random.default_rng(height).integers(256, size=(height, width, 3), dtype=np.uint8)


def samples_of(model: Any, processor: Any) -> list[Tensors]:
    """Return them with the smallest first. Without a processor, they are made up from the config."""
    if processor:
        found = list(_from_processor(model, processor))
    else:
        found = _from_config(model) or _from_stock_processor(model)
    if not found:
        raise CaptureError("no input could be made for its pictures; pass its processor as processor=")
    if model.config.is_encoder_decoder and found[0].keys() == {PIXELS}:
        found += _at_other_sides(model, found[0][PIXELS].shape[1], _ENCODER_SIDES, False)
    found.sort(key=lambda sample: sum(x.numel() for x in sample.values()))
    # The first is the example, and a picture of one token would not show that such tokens see each other.
    return sorted(found, key=lambda sample: "input_ids" in sample and _count(model, sample) == 1)


def _count(model: Any, sample: Tensors) -> int:
    """Return that of the pictures' tokens, or of all if the model names none."""
    prompt = sample["input_ids"][0].tolist()
    return prompt.count(picture_token(model)) or len(prompt)


def accepted(model: Any, found: Mapping[str, Any]) -> Tensors:
    """Return the part of a processor's result that the model needs for a text without padding."""
    takes = inspect.signature(model.forward).parameters.keys() - {"attention_mask", "labels"}
    return {name: torch.as_tensor(x) for name, x in without_padding(found).items() if name in takes}


def _from_processor(model: Any, processor: Any) -> Iterator[Tensors]:
    takes_text = "input_ids" in inspect.signature(model.forward).parameters
    for album in _albums(model):
        pictures = [_photograph(*sides) for sides in album]
        try:
            found = processed(processor if takes_text else processor.image_processor, QUESTION, pictures)
        except MODEL_ERRORS:  # it takes one picture only, or none so thin
            if album is _ALBUMS[0]:
                raise
            continue
        if len(found.get("input_ids", [[]])) == 1:
            yield accepted(model, found)


def _setting(model: Any, name: str, default: int | None) -> Any:
    parts = (getattr(model.config, part, None) for part in ("vision_config", "encoder"))
    return next(filter(None, (getattr(part, name, None) for part in (*parts, model.config))), default)


def _pair(value: Any) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[1])


def _noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _from_config(model: Any) -> list[Tensors]:
    if "image_grid_thw" in inspect.signature(model.forward).parameters:
        merged, channels = _setting(model, "spatial_merge_size", 2), _setting(model, "in_channels", 3)
        depth = channels * _setting(model, "temporal_patch_size", 1) * _setting(model, "patch_size", 14) ** 2
        grids = [torch.tensor([[1, merged * rows, merged * columns] for rows, columns in x]) for x in _GRIDS]
        flat = ({PIXELS: _noise(int(grid.prod(1).sum()), depth), "image_grid_thw": grid} for grid in grids)
        return list(filter(None, (_completed(model, each) for each in flat)))
    channels, sides = _setting(model, "num_channels", 3), _pair(_setting(model, "image_size", 224))
    for with_sizes, is_tiled in itertools.product((False, True), repeat=2):
        counts = [1] if model.config.is_encoder_decoder else [1, 2, 3]
        shapes = [(1, count, channels, *sides) if is_tiled else (count, channels, *sides) for count in counts]
        found = list(filter(None, (_completed(model, _whole(model, x, with_sizes)) for x in shapes)))
        if len(found) == len(shapes):
            if is_tiled or model.config.is_encoder_decoder:
                return found
            # A table of positions that is only cut short would serve any smaller picture.
            unit = _pair(_setting(model, "patch_size", 64))[0] * _setting(model, "spatial_merge_size", 1)
            height, width = (0, 0) if with_sizes else sides
            others = [(height + unit * rows, width + unit * columns) for rows, columns in _MORE_UNITS]
            return found + _at_other_sides(model, channels, others, with_sizes)
    return []


def _from_stock_processor(model: Any) -> list[Tensors]:
    """The usual image processor of the model's type, with the settings that the config has too."""
    kinds = transformers.IMAGE_PROCESSOR_MAPPING.get(type(model.config), {}).values()
    for kind in filter(None, kinds):
        with contextlib.suppress(ImportError, *MODEL_ERRORS):
            settings = {name: _setting(model, name, None) for name in _SHARED_SETTINGS}
            if side := _setting(model, "image_size", None):
                sides = dict(zip(("height", "width"), _pair(side), strict=True))
                settings |= {"size": sides, "crop_size": sides}
            processor = kind(**{name: x for name, x in settings.items() if x and hasattr(kind, name)})
            made = (
                processed(processor, "", [_photograph(*sides) for sides in album]) for album in _albums(model)
            )
            if found := list(filter(None, (_completed(model, accepted(model, each)) for each in made))):
                return found
    return []


def _albums(model: Any) -> list[list[tuple[int, int]]]:
    return [album for album in _ALBUMS if len(album) == 1 or not model.config.is_encoder_decoder]


def _whole(model: Any, shape: Sequence[int], with_sizes: bool) -> Tensors:
    found = {PIXELS: _noise(*shape)}
    if with_sizes:
        found["image_sizes"] = torch.tensor([shape[-2:]] * shape[0])
    if "pixel_attention_mask" in inspect.signature(model.forward).parameters:
        found["pixel_attention_mask"] = torch.ones(*shape[:-3], *shape[-2:], dtype=torch.int64)
    return found


def _at_other_sides(
    model: Any, channels: int, sides: Sequence[tuple[int, int]], with_sizes: bool
) -> list[Tensors]:
    """Return none unless the model takes the first two."""
    tried = (_completed(model, _whole(model, (1, channels, *each), with_sizes)) for each in sides)
    found: list[Any] = list(itertools.takewhile(bool, tried))
    return found if len(found) >= 2 else []


@torch.no_grad()
def _completed(model: Any, pictures: Tensors) -> Tensors | None:
    """Return the pictures with a prompt that fits them, or None if the model does not take them."""
    takes = inspect.signature(model.forward).parameters
    try:
        if "input_ids" not in takes:
            model.get_encoder()(**pictures)
            return pictures
        features = model.base_model.get_image_features(**pictures, return_dict=True).pooler_output
    except MODEL_ERRORS:
        return None
    if (token := picture_token(model)) is None:
        return None
    word = _WORD + (token == _WORD)
    runs = ([token] * x.shape[:-1].numel() + [word] for x in pytree.tree_leaves(features))
    ids = torch.tensor([[word, *itertools.chain(*runs), word]])
    types = {name: (ids == token).long() for name in takes if is_token_types(name)}
    marked = {"input_ids": ids, **pictures, **types}
    if "token_type_ids" in marked:  # PaliGemma's zeros mark a prompt, all of whose tokens see each other
        unmarked = marked | {"token_type_ids": torch.zeros_like(ids)}
        return unmarked if Cut(model, unmarked).masks else marked
    return marked


def dims_of(model: Any, samples: Sequence[Tensors], max_length: int) -> Mapping[str, dict[int, Any]]:
    """An axis is dynamic if it differs between samples. Axes that always agree share a Dim."""
    counts = [_count(model, each) for each in samples if "input_ids" in each]
    found: dict[str, dict[int, Any]] = {name: {} for name in samples[0]}
    dims, prompt = dict[tuple[int, ...], Any](), Dim("prompt", min=1, max=max_length)
    for name, x in samples[0].items():
        if name.startswith("qformer_"):  # InstructBLIP's tower reads the question too, in other tokens
            found[name][1] = dims.setdefault((), Dim("question", min=1, max=max_length))
        elif name == "input_ids" or is_token_types(name):
            found[name][1] = prompt
        for axis in range(0 if found[name] else x.ndim):
            sizes = tuple(each[name].shape[axis] for each in samples)
            if len(set(sizes)) > 1:
                # Swin has another path for each side that is below its window's.
                least = min(sizes) if x.ndim == 4 and not counts else 1
                dim = _dim(f"{name}_{axis}", sizes, least, counts, max_length)
                found[name][axis] = dims.setdefault(sizes, dim)
    return found


def _dim(name: str, sizes: Sequence[int], least: int, counts: Sequence[int], max_length: int) -> Any:
    """It reaches as far as `max_length` tokens can stand for, if the sizes take these counts of tokens."""
    step = math.gcd(*sizes)
    most = [size * max_length // count for size, count in zip(sizes, counts, strict=False)] or [_LONGEST_AXIS]
    dim = Dim(name, min=max(least // step, 1), max=max(*sizes, *most) // step)
    return step * dim if step > 1 else dim
