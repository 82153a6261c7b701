"""The updates of the optimisers whose own code tests a Python float for each weight, as tensor code.

Each test would double the paths. The arguments are those of PyTorch's functions for single tensors.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

Tensors = Sequence[torch.Tensor]


def radam(
    weights: Tensors,
    gradients: Tensors,
    averages: Tensors,
    squares: Tensors,
    steps: Tensors,
    *,
    beta1: float,
    beta2: float,
    lr: Any,
    weight_decay: float,
    eps: float,
    decoupled_weight_decay: bool,
    maximize: bool,
    **flags: Any,
) -> None:
    for tensors in zip(weights, gradients, averages, squares, steps, strict=True):
        weight, gradient, average, square, step = (
            torch.view_as_real(x) if x.is_complex() else x for x in tensors
        )
        gradient = -gradient if maximize else gradient
        step += 1
        if weight_decay and decoupled_weight_decay:
            weight.mul_(1 - lr * weight_decay)
        elif weight_decay:
            gradient = gradient + weight_decay * weight
        average.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient.square(), 1 - beta2)
        most, length = 2 / (1 - beta2) - 1, _average_length(step, beta2)
        rectifier = (length - 4) * (length - 2) * most / ((most - 4) * (most - 2) * length)
        adaptive = (rectifier * (1 - beta2**step)).sqrt() / (square.sqrt() + eps)
        weight.sub_(average * (lr / (1 - beta1**step)) * torch.where(length > 5, adaptive, 1))


def _average_length(step: torch.Tensor, beta: float) -> torch.Tensor:
    """RAdam's `2 / (1 - beta) - 1 - 2 * step * beta**step / (1 - beta**step)`, which cancels in float32."""
    if not beta:
        return torch.ones_like(step)
    rate = -math.log(beta)
    x = step * rate
    series = x / 2 - x**2 / 12 + x**4 / 720 - x**6 / 30240
    return 2 / (1 - beta) - 1 - 2 / rate + 2 / rate * torch.where(x < 0.5, series, 1 - x / (x.exp() - 1))


def adafactor(
    weights: Tensors,
    gradients: Tensors,
    rows: Tensors,
    columns: Tensors,
    squares: Tensors,
    steps: Tensors,
    *,
    d: float,
    lr: Any,
    beta2_decay: float,
    weight_decay: float,
    eps1: float | None,
    eps2: float,
    maximize: bool,
    **flags: Any,
) -> None:
    for weight, gradient, row, column, square, step in zip(
        weights, gradients, rows, columns, squares, steps, strict=True
    ):
        eps1 = torch.finfo(weight.dtype).eps if eps1 is None else eps1
        step += 1
        rate = _root_mean_square(weight).clamp(min=eps2) * step.rsqrt().clamp(max=lr)
        if weight_decay:
            weight.mul_(1 - lr * weight_decay)
        share = (step**beta2_decay).to(weight.dtype)
        if weight.ndim > 1:
            row.lerp_(gradient.square().mean(-1, keepdim=True), share)
            column.lerp_(gradient.square().mean(-2, keepdim=True), share)
            variance = row * column / row.mean(-2, keepdim=True).clamp(min=eps1)
        else:
            variance = square.lerp_(gradient.square(), share)
        update = variance.clamp(min=eps1**2).rsqrt() * (-gradient if maximize else gradient)
        weight.sub_(update * (rate / (_root_mean_square(update) / d).clamp(min=1)))


def _root_mean_square(x: torch.Tensor) -> torch.Tensor:
    return x.square().mean().sqrt()
