"""A `transformers` cache whose tensors are a program's inputs and outputs."""

from collections.abc import Collection, Mapping, MutableMapping
from typing import Any

import torch
from transformers import cache_utils

from hlo_export.errors import CaptureError
from hlo_export.generation.contract import MASK

_ATTENTION = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_HYBRID = (
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)
_KNOWN = (*_ATTENTION, *_HYBRID, cache_utils.LinearAttentionLayer, cache_utils.DummyLayer)
_STATES = {"conv_states": "c", "recurrent_states": "r"}

Tensors = MutableMapping[str, torch.Tensor]


def length_axis(name: str) -> int | None:
    """Values are stored with their positions last, which is how their product reads them."""
    return {"k": 2, "v": 3}.get(name.split("_")[2])


def tensors_of(cache: Any, prefix: str = "kv_cache") -> dict[str, torch.Tensor]:
    """Those of a stock cache that a call has filled."""
    found: dict[str, torch.Tensor] = {}
    for index, layer in enumerate(cache.layers):
        if type(layer) not in _KNOWN:
            raise CaptureError(f"its cache has a {type(layer).__name__}, which cannot be given a capacity")
        if getattr(layer, "keys", None) is not None:
            found |= {f"{prefix}_k_{index}": layer.keys, f"{prefix}_v_{index}": layer.values.mT}
        for attribute, letter in _STATES.items():
            for number, state in getattr(layer, attribute, {}).items():
                if state is not None:
                    found[_state_name(letter, index, number)] = state
    return found


def _state_name(letter: str, layer: int, number: int) -> str:
    return f"kv_cache_{letter}_{layer}" + f"_{number}" * bool(number)


def windows_of(cache: Any) -> dict[str, int]:
    """Return the sliding window of each tensor of a stock cache that has one."""
    windows = {index: getattr(layer, "sliding_window", None) for index, layer in enumerate(cache.layers)}
    names = (name for name in tensors_of(cache) if length_axis(name))
    return {name: window for name in names if (window := windows[int(name.split("_")[3])])}


def capacity_of(given: Mapping[str, torch.Tensor], windowed: Collection[str]) -> Any:
    """Return the count of positions that a step's inputs have room for."""
    if MASK in given:
        return given[MASK].shape[-1]
    whole = (name for name in given if name.startswith("kv_cache_k") and name not in windowed)
    return next((given[name].shape[2] for name in whole), 0)


def without_first(
    tensors: Mapping[str, torch.Tensor], windowed: Collection[str], count: int
) -> dict[str, torch.Tensor]:
    """Return the cache without the first `count` positions of the tensors that are `windowed`."""
    kept = dict(tensors)
    for name in windowed:
        axis: Any = length_axis(name)
        kept[name] = kept[name].narrow(axis, count, kept[name].shape[axis] - count)
    return kept


class _Rows(cache_utils.DynamicLayer):
    """Room for the last of `capacity` positions, or for all. The model's own mask hides the unused."""

    is_compileable = True  # so that the model makes that mask in every case

    def hold(self, tensors: Tensors, index: int, start: torch.Tensor, count: Any, capacity: Any) -> None:
        self.tensors, self.names = tensors, (f"kv_cache_k_{index}", f"kv_cache_v_{index}")
        self.start, self.count, self.is_initialized = start, count, True
        self.capacity = self.rows = capacity
        if self.names[0] in tensors:
            self.keys, self.values = tensors[self.names[0]], tensors[self.names[1]].mT
            self.rows = self.keys.shape[2]

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        places = self.start - (self.capacity - self.rows) + torch.arange(keys.shape[2])
        for name, axis, new in zip(self.names, (2, 3), (keys, values.mT), strict=True):
            self.tensors[name] = self.tensors[name].index_copy(axis, places, new)
        self.keys, self.values = self.tensors[self.names[0]], self.tensors[self.names[1]].mT
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        # A later start fails in `update`. The limit shows the converter which keys the mask surely hides.
        return self.start.clamp(max=self.capacity - self.count)

    def get_mask_sizes(self, query_length: Any) -> tuple[Any, Any]:
        return self.rows, self.capacity - self.rows

    def get_max_length(self) -> Any:
        return self.capacity


class _RowsAndStates(_Rows, cache_utils.LinearAttentionLayer):
    def __init__(self, number_of_states: int) -> None:
        _Rows.__init__(self)
        cache_utils.LinearAttentionLayer.__init__(self, number_of_states)


def holding(stock: Any, tensors: Tensors, start: torch.Tensor, count: Any, capacity: Any) -> Any:
    """A cache with the kinds of layers that `stock` has, for `count` tokens. Its updates go to `tensors`."""
    cache = cache_utils.DynamicCache()
    cache.layer_class_to_replicate = None
    for index, old in enumerate(stock.layers):
        if type(old) in _ATTENTION:
            layer: Any = _Rows()
        elif type(old) is cache_utils.DummyLayer:
            layer = cache_utils.DummyLayer()
        else:
            layer = (_RowsAndStates if type(old) in _HYBRID else type(old))(old.number_of_states)
            _resume(layer, index, tensors, start)
        if isinstance(layer, _Rows):
            layer.hold(tensors, index, start, count, capacity)
            layer.is_sliding = old.is_sliding
        cache.layers.append(layer)
    return cache


def _resume(layer: Any, index: int, tensors: Tensors, start: torch.Tensor) -> None:
    """A state of zeros is the same as none. The layer writes to these tensors in place."""
    layer.cumulative_length_linear = start.clone()
    for attribute, letter in _STATES.items():
        for number in range(layer.number_of_states):
            if (name := _state_name(letter, index, number)) in tensors:
                tensors[name] = getattr(layer, attribute)[number] = tensors[name].clone()
                getattr(layer, f"is_{attribute}_initialized")[number] = layer.has_previous_state[number] = (
                    True
                )
                layer.dtype, layer.device = tensors[name].dtype, tensors[name].device
                if letter == "c":
                    layer.conv_kernel_size[number] = tensors[name].shape[-1]


def with_source(cache: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    """`cache`, and the keys and values that the encoder's result gave."""
    source = cache_utils.DynamicCache()
    for index in range(len(tensors) // 2):
        source.layers.append(layer := cache_utils.DynamicLayer())
        layer.keys, layer.values = tensors[f"cross_cache_k_{index}"], tensors[f"cross_cache_v_{index}"].mT
        layer.is_initialized = True
    return cache_utils.EncoderDecoderCache(cache, source)
