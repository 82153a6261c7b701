"""A small, random model of any type in transformers, with inputs for it at sizes of our choice."""

import inspect
import itertools
import re

import torch
import transformers as hf

from lowering.aten.internals import pytree

_MOST_WEIGHTS = 40_000_000
_WIDTHS = r"hidden_size|hidden_dim|embed_dim|embedding_size|d_model|n_embd|emb_dim|projection_dim"
_DEPTHS = r"num_hidden_layers|num_layers|n_layers?|encoder_layers|decoder_layers|depth"
# The most that a setting may be, by the end of its name.
_CAPS = {
    r"vocab_size": 300,
    r"intermediate_size|ffn_dim|d_ff|dim_feedforward|lora_rank": 48,
    r"(num|local|routed)_experts": 4,
    r"experts_per_tok|moe_k|moe_topk": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"sliding_window|attention_window|index_topk|num_queries": 8,
}
_NARROW = {_WIDTHS: 64, r"attention_heads|num_heads|n_heads?|key_value_heads": 2, r"head_dim|d_kv": 32}
# The usual value of each size, then the ranges to try for it as (lowest, highest, step).
_SIDES = [(64, 384, 1), (64, 384, 32)]
SIZES = {
    "batch": (2, [(1, 4, 1)]),
    "tokens": (13, [(1, 400, 1), (4, 60, 1)]),
    "targets": (6, [(1, 48, 1)]),
    "height": (96, _SIDES),
    "width": (160, _SIDES),
    "rows": (2, [(1, 6, 1)]),
    "columns": (3, [(1, 6, 1)]),
    "samples": (8000, [(2400, 32000, 1)]),
    "frames": (120, [(40, 800, 1)]),
}


def _shrunk(settings, caps, special_tokens):
    result = dict(settings)
    if has_stages := any(isinstance(settings.get(key), list | tuple) for key in ("depths", "hidden_sizes")):
        caps = _CAPS  # the widths of its stages must fit each other
    for key, value in settings.items():
        if isinstance(value, dict):
            result[key] = _shrunk(value, caps, special_tokens)
        elif key == "use_cache":
            result[key] = False
        elif key == "depths" and value:
            result[key] = [min(depth, 2) for depth in value]
        elif type(value) is int and re.search(r"token_(id|index)$", str(key)) and value >= 200:
            result[key] = special_tokens.setdefault(value, 200 + len(special_tokens))
        elif type(value) is int:
            found = (cap for ending, cap in caps.items() if re.search(f"({ending})$", str(key)))
            result[key] = min([value, *found])
    for key, depth in settings.items():
        if re.fullmatch(_DEPTHS, str(key)) and type(depth) is int and depth > 2 and not has_stages:
            result[key] = 2
            result |= dict.fromkeys(settings.keys() & {"out_features", "out_indices"})
            for name, by_layer in settings.items():
                if isinstance(by_layer, list | tuple) and len(by_layer) == depth:
                    result[name] = [by_layer[0], by_layer[-1]]
    return result


def _built(kind, caps):
    stock = hf.AutoConfig.for_model(kind)
    config = type(stock).from_dict(_shrunk(stock.to_dict(), caps, {}))
    with torch.device("meta"):
        weights = hf.AutoModel.from_config(config).num_parameters()
    if weights > _MOST_WEIGHTS:
        raise ValueError(f"it has {weights} weights")
    model = hf.AutoModel.from_config(config).float().eval()
    for name, weight in model.named_parameters():  # stock values are too small to show most errors
        if weight.is_floating_point():
            is_matrix = weight.ndim > 1 and name.endswith("weight")
            weight.data += torch.randn_like(weight) * (weight[0].numel() ** -0.5 if is_matrix else 0.03)
    return model


class Miniature:
    """`sizes` are those of the example. Raises `ValueError` if no recipe gives a model that runs."""

    def __init__(self, kind):
        reason = None
        for caps in (_CAPS | _NARROW, _CAPS | {_WIDTHS: 256}, _CAPS):
            try:
                self.model = _built(kind, caps)
            except Exception as error:
                reason = error
                continue
            self._parameters = inspect.signature(self.model.forward).parameters
            usual = {name: value for name, (value, _) in SIZES.items()}
            side, frames = self._setting("image_size", 224), 2 * self._setting("max_source_positions", 60)
            native = usual | {"height": side, "width": side, "frames": frames}
            for self.sizes, self._is_transposed in itertools.product((usual, native), (False, True)):
                if (reason := self.error_at({})) is None:
                    return
        raise ValueError(repr(reason))

    def error_at(self, sizes):
        try:
            with torch.no_grad():
                self.model(**self.inputs(sizes))
        except Exception as error:
            return error
        return None

    def inputs(self, sizes):
        n, inputs, medium = self.sizes | sizes, {}, ""
        if {"pixel_values", "grid_thw"} & self._parameters.keys():
            inputs, medium = self._images(n), "image"
        elif "input_values" in self._parameters:
            inputs = {"input_values": torch.randn(n["batch"], *[1] * self._is_transposed, n["samples"])}
        elif "input_features" in self._parameters:
            features = torch.randn(n["batch"], n["frames"], self._setting("num_mel_bins", 80))
            inputs = {"input_features": features.mT.contiguous() if self._is_transposed else features}
            medium = "audio"
        if "input_ids" in self._parameters:
            inputs |= self._text(n, inputs, medium)
        inputs |= {"decoder_input_ids": torch.randint(4, 20, (n["batch"], n["targets"]))}
        inputs |= {"use_cache": False, "interpolate_pos_encoding": True}
        return {name: value for name, value in inputs.items() if name in self._parameters}

    def _setting(self, name, default):
        config = self.model.config
        parts = (getattr(config, part, None) for part in ("vision_config", "audio_config", "encoder_config"))
        value = next(filter(None, (getattr(part, name, None) for part in (*parts, config))), default)
        return value if isinstance(value, int) else value[0]

    def _images(self, n):
        if not {"grid_thw", "image_grid_thw"} & self._parameters.keys():
            views = [2] * self._is_transposed  # a pair, tiles or a video
            pixels = torch.randn(
                n["batch"], *views, self._setting("num_channels", 3), n["height"], n["width"]
            )
            images = {"pixel_values": pixels, "image_sizes": torch.tensor([pixels.shape[-2:]] * n["batch"])}
        else:
            merged = self._setting("spatial_merge_size", 2)
            grid = torch.tensor([[1, merged * n["rows"], merged * n["columns"]]] * n["batch"])
            features = 3 * self._setting("temporal_patch_size", 1) * self._setting("patch_size", 14) ** 2
            patches = torch.randn(int(grid.prod(1).sum()), features)
            images = {
                "pixel_values": patches,
                "hidden_states": patches,
                "grid_thw": grid,
                "image_grid_thw": grid,
            }
        return {name: value for name, value in images.items() if name in self._parameters}

    def _text(self, n, media, medium):
        """Each row starts with a placeholder for each feature of its image or sound."""
        ids = torch.randint(4, 20, (n["batch"], n["tokens"]))
        mask = torch.ones_like(ids)
        mask[1:, (n["tokens"] + 1) // 2 :] = 0
        if (placeholder := getattr(self.model.config, f"{medium}_token_id", None)) is None:
            return {"input_ids": ids, "attention_mask": mask}
        with torch.no_grad():
            features = getattr(self.model, f"get_{medium}_features")(**media).pooler_output
        count = sum(x.shape[:-1].numel() for x in pytree.tree_leaves(features)) // n["batch"]
        ids = torch.nn.functional.pad(ids, (count, 0), value=placeholder)
        mask = torch.nn.functional.pad(mask, (count, 0), value=1)
        return {"input_ids": ids, "attention_mask": mask, "mm_token_type_ids": (ids == placeholder).long()}
