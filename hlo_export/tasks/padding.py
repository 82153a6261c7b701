"""Finding out which padding makes no difference to a model's answer for a text.

A mask does not settle that: FNet ignores it, a convolution reads past it, BERT counts its positions from the
first column, and a decoder finds a text's end by the padding's token.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from hlo_export.artifacts.program import Program
from hlo_export.generation import lengths

_WIDTH = 96  # of the widest batch that is tried
_TOLERANCE = 3e-5  # of the largest output
_SPECIAL = ("pad_token_id", "eos_token_id", "bos_token_id", "sep_token_id", "cls_token_id", "mask_token_id")

Inputs = Mapping[str, torch.Tensor]


def ignored_padding(
    program: Program,
    model: Any,
    answer: Callable[..., torch.Tensor],
    text: Inputs,
    longest: int,
    tokenizer: Any,
) -> dict[str, list[int]]:
    """For each side whose padding may be cut off, return the least and the most token that it may hold.

    `answer` runs `model` on a batch, and `text` is a batch of one short text. `tokenizer` may be None.
    """
    # Trials on short texts say nothing of a model that does something else for long ones.
    has_branches = any(op.kind == "if" for op in program.polymorphic.main.walk())
    count, most = text["input_ids"].shape[1], min(longest, _WIDTH)
    if has_branches or (lengths.rotary_switch(model) or longest) < longest or count >= most:
        return {}
    owners = (tokenizer, model.config.get_text_config())
    found = (getattr(owner, name, None) for name in _SPECIAL for owner in owners)
    special = [token for token in found if isinstance(token, int)]
    sides = ["right"] if lengths.thresholds(model, longest) else ["right", "left"]
    try:
        last = model.get_input_embeddings().num_embeddings - 1
        alone = _results(model, answer, text)
    except Exception:  # the model's own code fails in many ways, and then its padding stays
        return {}

    def is_ignored(side: str, tokens: list[int]) -> bool:
        try:
            batches = (_padded(text, tokens[:size], side) for size in (1, most - count))
            return all(all(map(_is_close, _results(model, answer, batch), alone)) for batch in batches)
        except Exception:  # as when it refuses a special token in the padding
            return False

    ignored = {}
    for side in sides:
        if is_ignored(side, [*special, *torch.linspace(last, 0, _WIDTH).long().tolist()]):
            ignored[side] = [0, last]
        elif special and is_ignored(side, special[:1] * _WIDTH):
            ignored[side] = [special[0], special[0]]
    return ignored


def _results(model: Any, answer: Callable[..., torch.Tensor], batch: Inputs) -> list[torch.Tensor]:
    """Return the first text's answer, and its tokens' states: padding may reach only the nearest of those."""
    states = []
    with torch.no_grad(), model.base_model.register_forward_hook(lambda _, __, made: states.append(made[0])):
        return [answer(**batch)[0], states[0][0, batch["attention_mask"][0] != 0]]


def _is_close(got: torch.Tensor, wanted: torch.Tensor) -> bool:
    return bool((got - wanted).abs().max() < _TOLERANCE * wanted.abs().max())


def _padded(text: Inputs, tokens: list[int], side: str) -> Inputs:
    """Return a batch of the padded text, and of a longer one that needs no padding."""
    batch = {}
    for name, row in text.items():
        padding = torch.tensor([tokens if name == "input_ids" else [0] * len(tokens)])
        padded = [row, padding] if side == "right" else [padding, row]
        middle = row.shape[1] // 2
        longer = [row[:, :middle], row[:, middle, None].expand_as(padding), row[:, middle:]]
        batch[name] = torch.cat([torch.cat(padded, 1), torch.cat(longer, 1)])
    return batch
