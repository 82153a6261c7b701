"""Backward ops of losses and distances."""

import math
from typing import Any

from lowering.aten.context import Context
from lowering.aten.promotion import promoting
from lowering.aten.registry import aten, rule
from lowering.aten.rules.common import absolute, exp, total
from lowering.aten.rules.gradients.reverse_mode import gradients_of, pull_back
from lowering.aten.rules.linalg.distances import NEVER_MATMUL, above_diagonal, cdist
from lowering.aten.rules.nn.losses import ctc_loss, multi_margin_loss
from lowering.ir import Builder, Tensor
from lowering.library.triangular import transposed

_NO_REDUCTION = 0


@rule(aten.multi_margin_loss_backward)
@promoting(2)
def multi_margin_backward(b: Builder, grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
    return gradients_of(b, lambda x: multi_margin_loss(b, x, *rest), [x], grad)[0]


@rule(aten.multilabel_margin_loss_backward)
@promoting(2)
def multilabel_margin_backward(
    b: Context, grad: Tensor, x: Tensor, target: Tensor, reduction: int, is_target: Tensor
) -> Tensor:
    forward = aten.multilabel_margin_loss_forward.default
    return gradients_of(b, lambda x: b.call(forward, x, target, reduction)[0], [x], grad)[0]


@rule(aten._ctc_loss_backward)
@promoting(2)
def ctc_loss_backward(
    b: Builder,
    grad: Tensor,
    scores: Tensor,
    targets: Tensor,
    steps: Any,
    lengths: Any,
    losses: Tensor,
    paths: Tensor | None,
    blank: int,
    zero_infinity: bool,
) -> Tensor:
    """PyTorch adds the term that a `log_softmax` before it would, which that one's gradient cancels."""
    (at_scores,) = gradients_of(
        b, lambda x: ctc_loss(b, x, targets, steps, lengths, blank, _NO_REDUCTION, False), [scores], grad
    )
    at_scores += exp(scores) * b.unsqueeze(grad, 1)
    is_impossible = b.unsqueeze(b.eq(losses, math.inf), 1)
    at_scores = b.select(is_impossible, 0 if zero_infinity else math.nan, at_scores)
    steps = steps if isinstance(steps, Tensor) else b.stack([b.size(count) for count in steps], 0)
    return b.select(b.iota(scores.shape, 0, steps.element) < b.reshape(steps, [steps.numel, 1]), at_scores, 0)


@rule(aten._cdist_backward)
@promoting(3)
def cdist_backward(b: Builder, grad: Tensor, x: Tensor, y: Tensor, p: float, distances: Tensor) -> Tensor:
    gaps = b.unsqueeze(x, x.rank - 1) - b.unsqueeze(y, y.rank - 2)
    grad, distances = (b.unsqueeze(each, each.rank) for each in (grad, b.convert(distances, x.dtype)))
    slopes = b.elementwise("sign", gaps)
    if p == 0:
        slopes = b.full(gaps.shape, 0, x.dtype)
    elif p == math.inf:
        slopes = b.select(b.eq(absolute(gaps), distances), slopes, 0)
    elif p != 1:
        shares = absolute(gaps) / distances
        slopes *= shares if p == 2 else b.elementwise("power", shares, p - 1)
        slopes = b.select(b.eq(gaps, 0) | b.eq(distances, 0), 0, slopes)
    result = total(grad * slopes, -2)
    return b.full(x.shape, 0, x.dtype) if 0 in result.shape[:-2] else result


@rule(aten._pdist_backward)
@promoting(2)
def pdist_backward(b: Builder, grad: Tensor, x: Tensor, p: float, distances: Tensor) -> Tensor:
    upper = pull_back(b, lambda square: above_diagonal(b, square), [x.shape[0]] * 2, grad)
    return cdist_backward(b, upper + transposed(upper), x, x, p, cdist(b, x, x, p, NEVER_MATMUL))
