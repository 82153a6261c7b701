"""Losses over class labels and sequences. Most elementwise ones come from PyTorch's decompositions."""

import math
from typing import Any

import torch

from lowering.aten.promotion import promoting
from lowering.aten.registry import aten, rule
from lowering.aten.rules.common import along, checked_index, total, with_rank
from lowering.aten.rules.reductions.aggregates import logsumexp
from lowering.ir import Builder, Tensor
from lowering.library import norms
from lowering.library.activations import log_softmax
from lowering.library.positions import take_along
from lowering.library.scans import counted_loop, cumsum
from shape_inference import Size

_NONE, _MEAN, _SUM = range(3)


def _sum(x: Tensor) -> Tensor:
    return total(x, *range(x.rank))


def _reduced(b: Builder, losses: Tensor, reduction: int, weight: Tensor | None = None) -> Tensor:
    """`weight` replaces the count in a mean."""
    if reduction != _MEAN:
        return losses if reduction == _NONE else _sum(losses)
    return norms.mean(b, losses, range(losses.rank)) if weight is None else _sum(losses) / weight


def _class_axis(x: Tensor) -> int:
    return int(x.rank > 1)


def _weighted(b: Builder, x: Tensor, weight: Tensor | None) -> Tensor:
    return x if weight is None else x * along(b, b.convert(weight, x.dtype), x, _class_axis(x))


def _labelled(
    b: Builder, x: Tensor, target: Tensor, weight: Tensor | None, ignored: Size
) -> tuple[Tensor, Tensor, Tensor]:
    """The weighted negative score of each label, the sum of the weights, and which samples count."""
    axis = _class_axis(x)
    target = b.reshape(b.convert(target, torch.int64), x.shape[:axis] + x.shape[axis + 1 :])
    counts = b.ne(target, ignored)
    labels = checked_index(b, b.select(counts, target, 0), x.shape[axis])
    scores = b.squeeze(take_along(b, x, b.unsqueeze(labels, axis), axis), axis)
    weights = b.constant(1, x.dtype) if weight is None else b.take(b.convert(weight, x.dtype), labels, 0)
    return b.select(counts, -scores * weights, 0), _sum(b.select(counts, weights, 0)), counts


@rule(aten.nll_loss_forward, aten.nll_loss2d_forward)
@promoting()
def nll_loss_forward(
    b: Builder, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: Size
) -> tuple[Tensor, Tensor]:
    losses, weights, _ = _labelled(b, x, target, weight, ignored)
    reported = b.constant(0, x.dtype) if reduction == _NONE and x.rank > 1 else weights
    return _reduced(b, losses, reduction, weights), reported


@rule(aten.nll_loss, aten.nll_loss2d, aten.nll_loss_nd)
def nll_loss(b: Builder, *args: Any) -> Tensor:
    return nll_loss_forward(b, *args)[0]


@rule(aten.cross_entropy_loss)
@promoting()
def cross_entropy(
    b: Builder,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: Size,
    smoothing: Any,
) -> Tensor:
    axis = _class_axis(x)
    scores, classes = log_softmax(b, x, axis), x.shape[axis]
    share = b.tensor(smoothing, x.dtype)
    if target.dtype.is_floating_point:
        target = b.convert(target, x.dtype) * (1 - share) + share / classes
        return _reduced(b, -total(_weighted(b, scores * target, weight), axis), reduction)
    losses, weights, counts = _labelled(b, scores, target, weight, ignored)
    if smoothing:
        uniform = b.select(counts, -total(_weighted(b, scores, weight), axis), 0)
        losses = losses * (1 - share) + uniform * share / classes
    return _reduced(b, losses, reduction, weights)


@rule(aten.multi_margin_loss)
@promoting()
def multi_margin_loss(
    b: Builder, x: Tensor, target: Tensor, p: int, margin: Any, weight: Tensor | None, reduction: int
) -> Tensor:
    x = with_rank(b, x, 2)
    labels = checked_index(b, b.reshape(target, [x.shape[0], 1]), x.shape[1])
    excess = b.maximum(x - take_along(b, x, labels, 1) + margin, 0)
    excess = excess if p == 1 else excess * excess
    excess = excess if weight is None else excess * b.take(b.convert(weight, x.dtype), labels, 0)
    losses = norms.mean(b, b.select(b.eq(b.iota(x.shape, 1), labels), 0, excess), [1])
    return _reduced(b, b.reshape(losses, target.shape), reduction)


@rule(aten.margin_ranking_loss)
@promoting(3)
def margin_ranking_loss(
    b: Builder, x: Tensor, y: Tensor, order: Tensor, margin: float, reduction: int
) -> Tensor:
    return _reduced(b, b.maximum(margin - order * (x - y), 0), reduction)


@rule(aten.hinge_embedding_loss)
@promoting()
def hinge_embedding_loss(b: Builder, x: Tensor, target: Tensor, margin: float, reduction: int) -> Tensor:
    apart = b.select(b.ne(target, 1), b.maximum(margin - x, 0), 0)
    return _reduced(b, apart + b.select(b.ne(target, -1), x, 0), reduction)


def _lengths(b: Builder, lengths: Any) -> Tensor:
    if isinstance(lengths, Tensor):
        return b.reshape(b.convert(lengths, torch.int32), [lengths.numel, 1])
    return b.stack([b.full([1], length, torch.int32) for length in lengths], 0)


def _target_rows(b: Builder, targets: Tensor, lengths: Tensor) -> Tensor:
    """One row of labels for each sample, also where they come joined end to end."""
    if targets.rank == 2:
        return targets
    places = cumsum(b, lengths, 0) - lengths + b.iota(targets.shape)
    return b.take(targets, b.clamp(places, 0, targets.shape[0] - 1), 0)


@rule(aten.ctc_loss)
@promoting()
def ctc_loss(
    b: Builder,
    scores: Tensor,
    targets: Tensor,
    steps: Any,
    lengths: Any,
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> Tensor:
    """The forward algorithm over each target with a blank around every label."""
    shape = scores.shape[1:-1]
    scores = scores if shape else b.unsqueeze(scores, 1)
    steps, lengths = _lengths(b, steps), _lengths(b, lengths)
    targets = _target_rows(b, b.convert(targets, torch.int32), lengths)
    batch, longest = targets.shape
    b.check((steps <= scores.shape[0]) & (lengths <= longest), "a length exceeds the size of its tensor")
    targets = checked_index(b, b.select(b.iota([longest]) < lengths, targets, blank), scores.shape[2])
    pairs = b.stack([b.full(targets.shape, blank, torch.int32), targets], 2)
    labels = b.pad_axis(b.reshape(pairs, [batch, 2 * longest]), 1, 0, 1, blank)

    def earlier(x: Tensor, distance: int, fill: Any) -> Tensor:
        return b.slice_axis(b.pad_axis(x, 1, distance, 0, fill), 1, 0, x.shape[1])

    may_skip = b.ne(labels, earlier(labels, 2, blank))

    def step(time: Tensor, paths: Tensor) -> list[Tensor]:
        sources = [paths, earlier(paths, 1, -math.inf)]
        sources.append(b.select(may_skip, earlier(paths, 2, -math.inf), -math.inf))
        extended = logsumexp(b, b.stack(sources, 0), [0]) + take_along(b, b.take(scores, time, 0), labels, 1)
        return [b.select(time < steps, extended, paths)]

    places = b.iota(labels.shape, 1)
    start = b.select(b.eq(places, 0), b.constant(0, scores.dtype), -math.inf)
    (paths,) = counted_loop(b, scores.shape[0], [start], step)
    finished = (places >= lengths * 2 - 1) & (places <= lengths * 2)
    losses = -logsumexp(b, b.select(finished, paths, -math.inf), [1], True)
    losses = b.select(b.eq(losses, math.inf), 0, losses) if zero_infinity else losses
    losses = losses / b.convert(b.maximum(lengths, 1), losses.dtype) if reduction == _MEAN else losses
    return _reduced(b, b.reshape(losses, shape), reduction)


@rule(aten._ctc_loss)
def unreduced_ctc_loss(b: Builder, *args: Any) -> tuple[Tensor, None]:
    """The second result only serves PyTorch's own backward kernel, as does the last argument."""
    return ctc_loss(b, *args[:-1], _NONE, False), None
