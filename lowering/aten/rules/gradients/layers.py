"""Backward ops that PyTorch cannot decompose. Those of norms, embeddings, losses and the rest it can."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from lowering.aten.context import Context
from lowering.aten.promotion import narrow, promoting, widen
from lowering.aten.registry import aten, rule
from lowering.aten.rules.common import absolute, existing, exp, replaced, rsqrt, total
from lowering.aten.rules.gradients.reverse_mode import pull_back
from lowering.aten.rules.nn.convolution import convolve, fixed
from lowering.aten.rules.nn.pooling import scatter_planes
from lowering.ir import Builder, Tensor, Unsupported
from lowering.ir.graph import require_real
from shape_inference import Size

Sizes = Sequence[Size]


def _to_winners(rank: int) -> Any:
    @promoting()
    def lower(b: Builder, grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
        return scatter_planes(b, grad, rest[-1], x.shape[-rank:], "add")  # the forward pass's indices

    return lower


rule(aten.max_pool2d_with_indices_backward, aten.adaptive_max_pool2d_backward)(_to_winners(2))
rule(aten.max_pool3d_with_indices_backward, aten.adaptive_max_pool3d_backward)(_to_winners(3))
rule(aten.fractional_max_pool2d_backward)(_to_winners(2))
rule(aten.fractional_max_pool3d_backward)(_to_winners(3))


def _forward_of(backward: Any) -> Any:
    return getattr(aten, backward.__name__.removesuffix("_backward")).default


def _register_linear(backward: Any) -> None:
    """For `backward(grad, x, *options)` of `forward(x, *options)`."""

    @rule(backward)
    @promoting()
    def lower(b: Context, grad: Tensor, x: Tensor, *options: Any) -> Tensor:
        return pull_back(b, lambda x: b.call(_forward_of(backward), x, *options), x.shape, grad)


def _register_adaptive(backward: Any, rank: int) -> None:
    @rule(backward)
    @promoting()
    def lower(b: Context, grad: Tensor, x: Tensor) -> Tensor:
        return pull_back(b, lambda x: b.call(_forward_of(backward), x, grad.shape[-rank:]), x.shape, grad)


def _register_resize(backward: Any) -> None:
    @rule(backward)
    @promoting()
    def lower(b: Context, grad: Tensor, sizes: Sizes, shape: Sizes, *options: Any) -> Tensor:
        return pull_back(b, lambda x: b.call(_forward_of(backward), x, sizes, *options), shape, grad)


for _rank in (1, 2, 3):
    _register_linear(getattr(aten, f"replication_pad{_rank}d_backward"))
    _register_linear(getattr(aten, f"reflection_pad{_rank}d_backward"))
    _register_resize(getattr(aten, f"upsample_nearest{_rank}d_backward"))
    _register_resize(getattr(aten, f"_upsample_nearest_exact{_rank}d_backward"))
for _rank in (2, 3):
    _register_linear(getattr(aten, f"avg_pool{_rank}d_backward"))
    _register_adaptive(getattr(aten, f"_adaptive_avg_pool{_rank}d_backward"), _rank)
for _backward in existing(
    *(f"upsample_{mode}_backward" for mode in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
    *(f"_upsample_{mode}2d_aa_backward" for mode in ("bilinear", "bicubic", "lanczos")),
):
    _register_resize(_backward)


def _cropped(b: Builder, x: Tensor, shape: Sizes) -> Tensor:
    return b.slice(x, [0] * x.rank, shape)


def _kernel_gradient(
    b: Context,
    x: Tensor,
    grad: Tensor,
    kernel: Sizes,
    stride: Sizes,
    low: Sizes,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    """`grad` slides over `x`, with batch and channels swapped."""
    batch, channels, *spatial = x.shape
    images = b.move_axis(x, 0, 1)
    if groups > 1:
        grouped = b.reshape(images, [groups, channels // groups, batch, *spatial])
        images = b.reshape(b.move_axis(grouped, 0, 1), [channels // groups, groups * batch, *spatial])
    rank = len(spatial)
    steps, gaps = fixed(b, stride, rank, "the stride"), fixed(b, dilation, rank, "the dilation")
    low = list(low) * (rank // len(low))
    high = [
        b.sizes.simplify((taps - 1) * gap + (count - 1) * step + 1 - size - before)
        for taps, gap, count, step, size, before in zip(
            kernel, gaps, grad.shape[2:], steps, spatial, low, strict=True
        )
    ]
    return b.move_axis(convolve(b, images, b.move_axis(grad, 0, 1), gaps, low, high, steps, groups), 0, 1)


@rule(aten.convolution_backward)
@promoting(3)
def convolution_backward(
    b: Context,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Sizes | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: Size,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    require_real(x)
    groups = b.static(groups, "the number of groups")
    if 0 in x.shape:
        grads = [b.full(each.shape, 0, x.dtype) for each in (x, weight)]
    else:
        spare = [step - 1 for step in stride]  # the most that the forward pass leaves unread
        window = stride, padding, dilation, not transposed, spare, groups
        pair = (grad, x) if transposed else (x, grad)
        grads = [
            _cropped(b, b.call(aten.convolution.default, grad, weight, None, *window), x.shape),
            _kernel_gradient(b, *pair, weight.shape[2:], stride, padding, dilation, groups),
        ]
    grads.append(total(grad, 0, *range(2, grad.rank)))
    return [each if is_wanted else None for each, is_wanted in zip(grads, wanted, strict=True)]


@rule(aten.convolution_backward_overrideable)
def device_convolution_backward(b: Context, grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Any:
    return convolution_backward(b, grad, x, weight, None, *rest)


@rule(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def attention_backward(
    b: Context,
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    log_totals: Tensor,
    dropout: float,
    causal: bool,
    attn_mask: Tensor | None,
    scale: Any,
) -> Any:
    """The tensors are [batch, heads, tokens, depth]; several query heads may share a key head."""
    if dropout:
        raise Unsupported("the fused attention kernel has no dropout")
    dtype, shape, shared = query.dtype, query.shape, key.shape[1]

    def grouped(x: Tensor) -> Tensor:
        return b.reshape(widen(b, x), replaced(x.shape, 1, shared, shape[1] // shared))

    def product(x: Tensor, y: Tensor, x_axes: Sequence[int], y_axes: Sequence[int]) -> Tensor:
        return b.dot_general(x, y, (x_axes, y_axes), ((0, 1), (0, 1)))

    grad, query, result, log_totals = map(grouped, (grad, query, result, log_totals))
    key, value = widen(b, key), widen(b, value)
    scale = rsqrt(b.tensor(shape[3], key.dtype)) if scale is None else b.tensor(scale, key.dtype)
    scores = product(query, key, [4], [3]) * scale
    if attn_mask is not None:
        mask = grouped(b.broadcast(attn_mask, (*shape[:3], key.shape[2])))
        is_bool = mask.dtype == torch.bool
        scores = b.select(mask, scores, -math.inf) if is_bool else scores + b.convert(mask, key.dtype)
    if causal:
        scores = b.select(b.iota(scores.shape, 4) <= b.iota(scores.shape, 3), scores, -math.inf)
    weights = exp(scores - b.unsqueeze(log_totals, 4))
    at_scores = weights * (product(grad, value, [4], [3]) - total(grad * result, 4, keepdim=True)) * scale
    grads = (
        b.reshape(product(at_scores, key, [4], [2]), shape),
        product(at_scores, query, [2, 3], [2, 3]),
        product(weights, grad, [2, 3], [2, 3]),
    )
    return narrow(b, grads, dtype)


@rule(aten.hardshrink_backward, aten.softshrink_backward)
@promoting(2)
def shrink_backward(b: Builder, grad: Tensor, x: Tensor, threshold: Any) -> Tensor:
    return b.select(absolute(x) <= threshold, 0, grad)


@rule(aten._weight_norm_interface_backward)
@promoting(4)
def weight_norm_backward(
    b: Builder, grad: Tensor, direction: Tensor, length: Tensor, norm: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    unit = direction / norm
    at_length = total(grad * unit, *(axis for axis in range(grad.rank) if axis != dim), keepdim=True)
    return (grad - unit * at_length) * (length / norm), b.reshape(at_length, length.shape)


@rule(aten.rrelu_with_noise.default)
def rrelu_with_noise(b: Context, *args: Any) -> Tensor:
    """It keeps the slopes that it drew, for its backward op."""
    result, slopes = b.call(aten.rrelu_with_noise_functional.default, *args)
    b.mutate("noise", slopes)
    return result


@rule(aten.size.default)
def whole_shape(b: Context, x: Tensor) -> list[int]:
    """Some of autograd's C++ asks for it, and takes only plain numbers."""
    if b.on_reading_shape:
        b.on_reading_shape()
    return [b.static(size, "a size that autograd reads") for size in x.shape]


@rule(aten._efficientzerotensor)
def zero_gradient(b: Builder, shape: Sizes, dtype: torch.dtype | None) -> Tensor:
    return b.full(shape, 0, dtype or torch.get_default_dtype())
