"""A stock `transformers` model as modules that take and return only tensors."""

import inspect
from typing import Any

import torch
import transformers

from hlo_export.errors import CaptureError
from hlo_export.generation import caches, lengths
from hlo_export.generation.contract import LOGITS, TEXT_LENGTH

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")
_LEAST_SAVED = 64  # rows, for which it pays to drop what lies before a window


class Stock:
    """How to call the model, and what a call with a cache leaves."""

    def __init__(self, model: Any, source: Any, max_length: int) -> None:
        self.model, self.source = model, source
        # LiteRT-LM lets the capacity pass the length: by a prompt's, and by the step in which it grows.
        self.most_rows = 2 * max_length + 64
        switch = lengths.rotary_switch(model)
        self.switch = switch if switch and switch < max_length else None
        self.takes = inspect.signature(model.forward).parameters
        self.prefix = "" if source is None else "decoder_"
        self.cache_argument = next((name for name in _CACHE_ARGUMENTS if name in self.takes), "")
        with torch.no_grad():
            outputs = self.call(torch.zeros(1, 2, dtype=torch.int64), source, use_cache=True)
        cache = outputs.get(self.cache_argument)
        self.cache: Any = getattr(cache, "self_attention_cache", cache)
        if type(self.cache) is not transformers.DynamicCache or LOGITS not in outputs:
            raise CaptureError("it does not return logits and a DynamicCache")
        self.tensors = caches.tensors_of(self.cache)
        self.vocabulary = outputs.logits.shape[-1]
        self.crossed = {} if source is None else caches.tensors_of(cache.cross_attention_cache, "cross_cache")
        self.encoded: Any = None
        if isinstance(source, dict):
            self.encoded = transformers.modeling_outputs.BaseModelOutput(outputs.encoder_last_hidden_state)
        elif source is not None:
            with (
                torch.no_grad()
            ):  # the model's own result may be projected, and lacks the encoder's other fields
                self.encoded = model.get_encoder()(source, return_dict=True)
        self.has_states = not all(map(caches.length_axis, self.tensors))
        windows = caches.windows_of(self.cache).items()
        self.windows = {name: window for name, window in windows if window + _LEAST_SAVED < max_length}

    @property
    def window(self) -> int | None:
        """The longest window of the tensors that need not keep every position."""
        return max(self.windows.values(), default=None)

    @property
    def takes_mask(self) -> bool:
        """Whether the steps need an input that tells the capacity, because no tensor of the cache does."""
        return bool(self.windows) and self.windows.keys() >= set(filter(caches.length_axis, self.tensors))

    def restart(self) -> int | None:
        """The length past which the model's `generate` drops its cache, as Phi-3's does."""
        if self.switch is None:
            return None
        ids, cache = torch.zeros(1, self.switch + 1, dtype=torch.int64), {self.cache_argument: self.cache}
        kept = self.model.prepare_inputs_for_generation(ids, **cache).get(self.cache_argument)
        return self.switch if kept is None else None

    def call(self, tokens: torch.Tensor, source: Any, **more: Any) -> Any:
        """`source` is the encoder's one input, or its inputs by name."""
        given = {self.model.main_input_name: source} if torch.is_tensor(source) else source or {}
        return self.model(**{f"{self.prefix}input_ids": tokens}, **given, **more, return_dict=True)


class Encode(torch.nn.Module):
    """The decoder runs too, as only it knows how it projects the source. The export drops the rest of it."""

    def __init__(self, stock: Stock) -> None:
        super().__init__()
        self.model, self._call, self._argument = stock.model, stock.call, stock.cache_argument
        self.training = False

    def forward(self, source: torch.Tensor) -> dict[str, torch.Tensor]:
        outputs = self._call(torch.zeros(1, 1, dtype=torch.int64), source, use_cache=True)
        return caches.tensors_of(outputs[self._argument].cross_attention_cache, "cross_cache")


class Step(torch.nn.Module):
    """Adds tokens to the cache, at consecutive positions."""

    def __init__(self, stock: Stock, gives_logits: bool) -> None:
        super().__init__()
        self.model, self.stock, self.gives_logits = stock.model, stock, gives_logits
        self.training = False

    def forward(self, tokens: torch.Tensor, input_pos: torch.Tensor, **given: torch.Tensor) -> dict[str, Any]:
        stock, start = self.stock, input_pos[0].long()
        tensors = {name: given[name] for name in stock.tensors}
        capacity = caches.capacity_of(given, stock.windows)
        cache = caches.holding(stock.cache, tensors, start, tokens.shape[1], capacity)
        if stock.window:
            dropped = capacity - given[min(stock.windows)].shape[2]
            is_whole = (start - stock.window + 1).clamp(min=0) >= dropped
            torch.ops.aten._assert_async.msg(is_whole, "the cache lacks a part of the sliding window")
        options: dict[str, Any] = {"use_cache": True}
        if f"{stock.prefix}position_ids" in stock.takes:
            options[f"{stock.prefix}position_ids"] = (start + torch.arange(tokens.shape[1]))[None]
        if not stock.has_states:  # without one, some models make their own, as long as the tokens so far
            options[f"{stock.prefix}attention_mask"] = torch.ones(1, capacity, dtype=torch.int64)
        if stock.crossed:
            crossed = {name: given[name] for name in stock.crossed}
            unused = torch.zeros(1, next(iter(crossed.values())).shape[2], stock.encoded[0].shape[-1])
            cache, hidden = caches.with_source(cache, crossed), unused.to(self.model.dtype)
            options["encoder_outputs"] = type(stock.encoded)(last_hidden_state=hidden)
        with lengths.adapted(self.model, stock.most_rows, given.get(TEXT_LENGTH)):
            outputs = stock.call(tokens.long(), None, **{stock.cache_argument: cache}, **options)
        return {**tensors, LOGITS: outputs.logits.float()} if self.gives_logits else tensors
