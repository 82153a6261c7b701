"""The --shape and --dim flags that suit a model, for a user who gave none."""

import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from hlo_export.capture.eager import scratch_state
from hlo_export.capture.torchscript.arguments import signature_of
from hlo_export.cli.shapes import parse_inputs
from hlo_export.cli.sources import LoadedModel, TensorsOnly

_LARGEST_SIDE, _MOST_TOKENS, _USUAL_SIDE = 1024, 512, 224
_STEPS = (1, 8, 14, 16, 32, 64)  # of which a model may need its image's sides to be multiples
_SMALLEST_SIDES = (64, 128, 256)
_FRAMES = 16
_NO_TENSORS = (int, float, bool, str)

_Flags = tuple[dict[str, str], dict[str, tuple[int, int]]]  # the sizes of each input, and each Dim's range


def suggested_flags(source: LoadedModel) -> list[str]:
    """The most general of some guesses that the model runs on, or else the last."""
    for shapes, dims in _guesses(source):
        used = {name: span for name, span in dims.items() if any(name in text for text in shapes.values())}
        if (result := _tried(source, shapes, used)) is not None:
            break
    if isinstance(result, list) and "batch" in used:  # a result for each image, from a loop in Python
        shapes = {name: text.replace("batch", "1") for name, text in shapes.items()}
        del used["batch"]
    flags = [("--shape", f"{name}={text}") for name, text in shapes.items()]
    flags += [("--dim", f"{name}={low}:{high}") for name, (low, high) in used.items()]
    for each in signature_of(source.model.forward).parameters.values():
        if (
            each.annotation in _NO_TENSORS
            and each.default is each.empty
            and each.name not in source.constants
        ):
            flags.append(("--arg", f"{each.name}={each.annotation.__name__.upper()}"))
    return list(itertools.chain(*flags))


def _tried(source: LoadedModel, shapes: dict[str, str], dims: dict[str, tuple[int, int]]) -> Any:
    """The model's result, if it runs at the smallest sizes and at uneven ones."""
    texts, result = [f"{name}={text}" for name, text in shapes.items()], None
    for extra in (0, 1):
        values = {name: low + extra * place for place, (name, (low, _)) in enumerate(dims.items(), 1)}
        sizes = [f"{name}={value}:{value}" for name, value in values.items()]
        with scratch_state(source.model), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            try:
                args, kwargs, _ = source.with_shapes(parse_inputs(texts, sizes))
                result = source.model(*args, **kwargs)
            except Exception:
                return None
    return result


def _guesses(source: LoadedModel) -> Iterator[_Flags]:
    model = source.model
    inner = model.model if isinstance(model, TensorsOnly) else model
    names = [name for name in _input_names(model) if name not in source.constants]
    config = getattr(inner, "config", None)
    positions = [
        getattr(config, key, None) or 0 for key in ("max_position_embeddings", "max_target_positions")
    ]
    tokens = (1, min([_MOST_TOKENS, *(count for count in positions if count > 0)]))
    dims = {"batch": (1, 8), "tokens": tokens, "targets": tokens, "length": (1024, 160_000)}
    sizes_of = _sizes_by_name(inner, config)
    for least, step in itertools.product(_SMALLEST_SIDES, _STEPS):
        sides = "height,width" if step == 1 else f"{step}*height,{step}*width"
        shapes, span = (
            {name: sizes_of(name, sides) for name in names},
            (-(-least // step), _LARGEST_SIDE // step),
        )
        yield shapes, {**dims, "height": span, "width": span}
        if not any(sides in text for text in shapes.values()):
            return
    yield {name: sizes_of(name, "{},{}".format(*stated_size(inner))) for name in names}, dims


def _input_names(model: nn.Module) -> list[str]:
    if not isinstance(model, TensorsOnly):
        parameters = [
            x for x in signature_of(model.forward).parameters.values() if x.annotation not in _NO_TENSORS
        ]
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        return [each.name for each in [x for x in named if x.default is x.empty] or named[:1]] or ["input"]
    inner: Any = model.model
    names = [inner.main_input_name]
    if hasattr(inner.config, "vision_config") and not inner.can_generate():
        names += ["input_ids", "pixel_values"]
    if "input_ids" in names:
        names.append("attention_mask")
    if getattr(inner.config, "is_encoder_decoder", False) and inner.can_generate():
        names.append("decoder_input_ids")
    return [name for name in dict.fromkeys(names) if name in inspect.signature(inner.forward).parameters]


def _sizes_by_name(model: nn.Module, config: Any) -> Callable[[str, str], str]:
    """From an input's name and an image's sides to its sizes. The first layer tells the rest."""
    layers = list(map(_unscripted, model.modules()))
    first: Any = next((x for x in layers if isinstance(x, nn.Conv1d | nn.Conv2d | nn.Conv3d)), None)
    first = first or next((x for x in layers if isinstance(x, nn.Embedding | nn.Linear | nn.RNNBase)), None)

    def sizes_of(name: str, sides: str) -> str:
        if name.endswith(("_ids", "attention_mask")) or isinstance(first, nn.Embedding):
            return f"batch,{'targets' if name.startswith('decoder') else 'tokens'}:int64"
        if name == "input_values":
            return "batch,length"
        if name == "input_features" and hasattr(config, "num_mel_bins"):
            return f"batch,{config.num_mel_bins},{2 * config.max_source_positions}"
        if isinstance(first, nn.Linear):
            return f"batch,{first.in_features}"
        if isinstance(first, nn.RNNBase):
            return f"{'batch,tokens' if first.batch_first else 'tokens,batch'},{first.input_size}"
        rest = {nn.Conv1d: "length", nn.Conv3d: f"{_FRAMES},{sides}"}
        after = next((text for kind, text in rest.items() if isinstance(first, kind)), sides)
        return f"batch,{getattr(first, 'in_channels', 3)},{after}"

    return sizes_of


def _unscripted(layer: nn.Module) -> nn.Module:
    """Return a stock layer that takes what a scripted one does, if it was made from one."""
    kind: Any = getattr(nn, getattr(layer, "original_name", ""), None)
    if kind not in (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear, nn.Embedding) or not hasattr(layer, "weight"):
        return layer
    weight: Any = layer.weight
    return kind(weight.shape[1], 1, *weight.shape[2:3], device="meta")


def stated_size(model: nn.Module) -> tuple[int, int]:
    """Return the height and width that a model says it was trained on, or else the usual ones."""
    config = getattr(model, "config", None)
    size = getattr(model, "pretrained_cfg", {}).get("input_size") or getattr(model, "image_size", None)
    size = size or getattr(getattr(config, "vision_config", config), "image_size", None) or _USUAL_SIDE
    return (size, size) if isinstance(size, int) else (size[-2], size[-1])
