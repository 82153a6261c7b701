"""`flex_attention`, and the functions that would fix a size under `torch.vmap`, as plain ops."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from hlo_export.capture.tracing.call_log import unlogged
from hlo_export.capture.tracing.internals import (
    is_batched,
    is_default_score_mod,
    is_transformed,
    lookups_by_index,
)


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


# PyTorch's own rules of vmap for the functions below read sizes as plain numbers.


class _WholeBatch(torch.autograd.Function):
    """Under `vmap`, calls a function once, on tensors that have the mapped axis first."""

    @staticmethod
    def setup_context(*arguments: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], function: Any, *tensors: torch.Tensor) -> Any:
        whole = [
            x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
            for x, axis in zip(tensors, axes[1:], strict=True)
        ]
        return function(*whole), 0


def _cat(tensors: Sequence[torch.Tensor], dim: int) -> torch.Tensor:
    if not any(map(is_batched, tensors)):
        return torch.cat(list(tensors), dim)
    return _WholeBatch.apply(lambda *whole: _cat(whole, dim + 1 if dim >= 0 else dim), *tensors)


def cat(tracer: Any, tensors: Sequence[torch.Tensor], dim: int = 0, **others: Any) -> Any:
    if others or not _are_mapped(tensors) or len({x.dim() for x in tensors}) > 1:
        return NotImplemented
    return _cat(tensors, dim)


def stack(tracer: Any, tensors: Sequence[torch.Tensor], dim: int = 0, **others: Any) -> Any:
    if others or not _are_mapped(tensors):
        return NotImplemented
    return _cat([x.unsqueeze(dim) for x in tensors], dim)


def _are_mapped(tensors: Any) -> bool:
    return isinstance(tensors, list | tuple) and any(map(is_batched, tensors))


def on_each_sample(function: Callable[..., torch.Tensor], least_rank: float) -> Callable[..., Any]:
    """Return a substitute for a layer whose first operand, from that rank on, has a batch axis of its own."""

    def layer(x: torch.Tensor, args: Any, kwargs: Any) -> torch.Tensor:
        def on_all(whole: torch.Tensor) -> torch.Tensor:
            if x.dim() < least_rank:
                return layer(whole, args, kwargs)
            return layer(whole.flatten(0, 1), args, kwargs).unflatten(0, whole.shape[:2])

        return _WholeBatch.apply(on_all, x) if is_batched(x) else function(x, *args, **kwargs)

    def substitute(tracer: Any, x: Any = None, /, *args: Any, **kwargs: Any) -> Any:
        if not is_batched(x) or any(map(is_transformed, (*args, *kwargs.values()))):
            return NotImplemented
        return layer(x, args, kwargs)

    return substitute


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.cat, torch.concat, torch.concatenate), cat),
    torch.stack: stack,
    F.layer_norm: on_each_sample(F.layer_norm, math.inf),
    F.group_norm: on_each_sample(F.group_norm, 2),
    F.conv1d: on_each_sample(F.conv1d, 3),
    F.conv2d: on_each_sample(F.conv2d, 4),
    F.conv3d: on_each_sample(F.conv3d, 5),
}
