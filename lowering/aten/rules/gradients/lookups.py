"""Backward ops of those that sample, select or gather rows."""

from collections.abc import Sequence
from typing import Any

import torch

from lowering.aten.context import Context
from lowering.aten.promotion import promoting
from lowering.aten.registry import aten, rule
from lowering.aten.rules.common import existing, total
from lowering.aten.rules.gradients.reverse_mode import gradients_of, pull_back
from lowering.aten.rules.nn.embedding_bag import MAX, embedding_bag, owners, segment_slots
from lowering.aten.rules.nn.grid_sampling import grid_sample
from lowering.ir import Builder, Tensor, Unsupported
from lowering.library.positions import coordinates
from shape_inference import Size


@rule(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward)
@promoting(3)
def grid_sample_backward(
    b: Builder, grad: Tensor, x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool, wanted: Any
) -> list[Tensor | None]:
    at_x, at_grid = gradients_of(
        b, lambda x, grid: grid_sample(b, x, grid, mode, padding, corners), [x, grid], grad
    )
    return [at_x if wanted[0] else None, at_grid]


@rule(aten.masked_scatter_backward)
def masked_scatter_backward(b: Context, grad: Tensor, mask: Tensor, shape: Sequence[Size]) -> Tensor:
    return pull_back(b, lambda source: b.call(aten.masked_scatter.default, grad, mask, source), shape, grad)


@rule(aten._embedding_bag_backward)
@promoting()
def embedding_bag_backward(
    b: Builder,
    grad: Tensor,
    ids: Tensor,
    offsets: Tensor,
    owner: Tensor,
    sizes: Tensor,
    winners: Tensor,
    rows: Size,
    scales_by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding_id: int,
) -> Tensor:
    if sparse or scales_by_frequency:
        raise Unsupported("its gradient is sparse, or scaled by frequency", "leave both options off")
    if mode == MAX:
        counts = b.unsqueeze(b.slice_axis(sizes, 0, 0, grad.shape[0]) > 0, 1)
        places = coordinates(b, b.convert(winners, torch.int32), 0)
        return b.scatter(
            b.full([rows, grad.shape[1]], 0, grad.dtype), places, b.select(counts, grad, 0), "add"
        )
    has_end = not b.sizes.equal(grad.shape[0], offsets.shape[0])

    def forward(table: Tensor) -> Any:
        return embedding_bag(b, table, ids, offsets, False, mode, False, weights, has_end, padding_id)[0]

    return pull_back(b, forward, [rows, grad.shape[1]], grad)


@rule(aten._embedding_bag_per_sample_weights_backward)
@promoting(2)
def sample_weights_backward(
    b: Builder,
    grad: Tensor,
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    owner: Tensor,
    mode: int,
    padding_id: int,
) -> Tensor:
    at_rows = b.take(b.pad_axis(grad, 0, 0, 1), owners(b, ids, offsets, grad.shape[0], padding_id), 0)
    return total(at_rows * b.take(table, b.convert(ids, torch.int32), 0), 1)


@rule(*existing("_segment_reduce_backward"))
@promoting(3)
def segment_reduce_backward(
    b: Builder,
    grad: Tensor,
    result: Tensor,
    x: Tensor,
    reduce: str,
    lengths: Tensor | None,
    offsets: Tensor | None,
    axis: int,
    initial: Any,
) -> Tensor:
    axis %= x.rank
    places = coordinates(b, segment_slots(b, x, lengths, offsets, axis)[0], axis)
    grad, result = (b.pad_axis(each, axis, 1, 1) for each in (grad, result))  # for what lies in no segment

    def over_segment(values: Any, start: Any = 0, combiner: str = "add") -> Tensor:
        values = b.tensor(values, x.dtype)
        return b.gather_nd(b.scatter(b.full(grad.shape, start, x.dtype), places, values, combiner), places)

    own = b.gather_nd(grad, places)
    if reduce in ("sum", "mean"):
        return own if reduce == "sum" else own / over_segment(1)
    if reduce == "prod":  # the product of the others
        is_zero = b.eq(x, 0)
        factors = b.select(is_zero, 1, x)
        others = over_segment(factors, 1 if initial is None else initial, "multiply") / factors
        return b.select(over_segment(is_zero) > b.convert(is_zero, x.dtype), 0, own * others)
    wins = b.eq(x, b.gather_nd(result, places)) | b.ne(x, x)
    # PyTorch shares only a positive gradient among ties.
    return b.select(wins, b.select(own > 0, own / over_segment(wins), own), 0)
