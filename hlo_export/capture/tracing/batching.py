"""The higher-order ops that `torch.vmap` and `flex_attention` call, as the plain ops that they stand for."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from hlo_export.capture.tracing.call_log import unlogged
from hlo_export.capture.tracing.internals import is_default_score_mod, lookups_by_index


def _over_all_scores(
    function: Callable[..., Any], scores: torch.Tensor, takes_score: bool, extra: Any
) -> Any:
    """Call `function([score,] batch, head, query, key, *extra)` for each element of `scores`."""
    first = [scores] * takes_score

    def on_scalars(*scalars: torch.Tensor) -> Any:
        return function(*scalars, *extra)

    mapped: Callable[..., Any] = on_scalars
    for axis in reversed(range(4)):
        mapped = torch.vmap(mapped, (*[0] * takes_score, *(0 if i == axis else None for i in range(4))))
    with lookups_by_index():
        return mapped(*first, *(torch.arange(size, device=scores.device) for size in scores.shape))


@unlogged
def flex_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: Callable[..., Any],
    block_mask: Sequence[Any],
    scale: Any,
    kernel_options: Mapping[str, Any],
    score_operands: Sequence[Any] = (),
    mask_operands: Sequence[Any] = (),
) -> tuple[torch.Tensor, ...]:
    """Return the result, and each row's logsumexp and largest score in base 2.

    As in eager, the mask is the block mask's function, and its lists of blocks are not read.
    """
    batch, heads = query.shape[:2]
    key, value = (x.expand(batch, -1, -1, -1) for x in (key, value))
    keys, values = (
        x[:, :, None].expand(-1, -1, heads // x.shape[1], -1, -1).flatten(1, 2) for x in (key, value)
    )
    wide = torch.promote_types(query.dtype, torch.float32)
    plain = query.to(wide) @ keys.to(wide).mT * scale
    is_seen = _over_all_scores(block_mask[-1], plain, False, mask_operands)
    scores = torch.where(is_seen, _over_all_scores(score_mod, plain, True, score_operands), -math.inf)
    largest = scores.amax(-1)
    if is_default_score_mod(score_mod):
        result = F.scaled_dot_product_attention(query, key, value, is_seen, scale=scale, enable_gqa=True)
    else:
        result = torch.where(largest[..., None] == -math.inf, 0, scores.softmax(-1)).to(query.dtype) @ values
    return result, scores.logsumexp(-1) / math.log(2), largest / math.log(2)
