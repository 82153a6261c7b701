"""What a model does differently as its text grows."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

_LIMITS = ("max_target_positions", "max_position_embeddings", "max_seq_len")
_ORIGINAL = "original_max_position_embeddings"
_THRESHOLD = re.compile(r"window(_size|_length)?$|chunk_size$|^floor_scale$|^index_topk$")


def _config(model: Any) -> Any:
    return model.config.get_text_config(decoder=True)


def longest(model: Any) -> int | None:
    """The most positions that its config states."""
    return next((n for name in _LIMITS if (n := getattr(_config(model), name, None) or 0) > 0), None)


def _ropes(model: Any) -> list[Mapping[str, Any]]:
    """The rotary parameters: one set, or one for each type of layer."""
    given = getattr(_config(model), "rope_parameters", None) or {}
    return [given, *(each for each in given.values() if isinstance(each, Mapping))]


def rotary_switch(model: Any) -> int | None:
    """The length past which all the tokens of a call get other rotary factors."""
    switching = (rope for rope in _ropes(model) if rope.get("rope_type") == "longrope")
    return min((rope[_ORIGINAL] for rope in switching), default=None)


def thresholds(model: Any, max_length: int) -> list[int]:
    """The lengths at which it may change: its windows, chunks and rotary switches."""
    found = [value for name, value in _config(model).to_dict().items() if _THRESHOLD.search(name)]
    found += [rope.get(_ORIGINAL) for rope in _ropes(model) if "llama_4_scaling_beta" in rope]
    found.append(rotary_switch(model))
    return sorted({n for n in found if type(n) is int and 0 < n < max_length})


@contextlib.contextmanager
def adapted(model: Any, capacity: Any, text_length: torch.Tensor | None) -> Iterator[None]:
    """Lets the model take a part of a text of `text_length`, with a cache of up to `capacity` rows."""
    with contextlib.ExitStack() as undo:

        def replace(owner: Any, name: str, value: Any) -> None:
            if name in vars(owner):
                undo.callback(setattr, owner, name, getattr(owner, name))
            else:
                undo.callback(delattr, owner, name)
            setattr(owner, name, value)

        for module in model.modules():
            kind = getattr(module, "rope_type", None)
            if hasattr(module, "build_mpt_alibi_tensor"):
                # The softmax ignores that a longer table shifts the biases.
                build = functools.partial(_alibi, module.build_mpt_alibi_tensor, capacity)
                replace(module, "build_mpt_alibi_tensor", build)
            # Dynamic factors change only past the model's positions, where `max_length` never is.
            if kind == "dynamic":
                replace(module, "rope_type", "default")
            elif isinstance(kind, dict) and "dynamic" in kind.values():
                replace(
                    module, "rope_type", {key: x.replace("dynamic", "default") for key, x in kind.items()}
                )
            if text_length is not None and kind is not None and hasattr(module, "original_max_seq_len"):
                replace(module, "forward", functools.partial(_angles, module.forward, text_length))
        yield


def _alibi(build: Any, capacity: int, heads: int, length: int, **options: Any) -> torch.Tensor:
    return build(heads, max(length, capacity), **options)


def _angles(
    forward: Any,
    text_length: torch.Tensor,
    x: torch.Tensor,
    position_ids: torch.Tensor,
    *more: Any,
    **named: Any,
) -> tuple[torch.Tensor, ...]:
    """A rotary module picks its factors by its largest position, so it gets the text's last too."""
    last = (text_length.long() - 1).expand(*position_ids.shape[:-1], 1)
    return tuple(part[:, :-1] for part in forward(x, torch.cat([position_ids, last], -1), *more, **named))
