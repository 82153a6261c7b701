"""Dropout and RReLU, which are random in training only."""

import torch

from lowering.aten.context import Context
from lowering.aten.promotion import promoting
from lowering.aten.registry import Rule, aten, rule
from lowering.aten.rules.common import is_number
from lowering.aten.rules.random.bits import coin_flips, seeded_rule
from lowering.aten.rules.random.distributions import uniform
from lowering.ir import Tensor

_SELU_LIMIT = 1.7580993408473766  # -selu(-inf)


@rule(aten.native_dropout)
def native_dropout(b: Context, x: Tensor, probability: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x, b.full(x.shape, True, torch.bool)
    kept = coin_flips(b, x.shape, 1 - probability)
    return _rescaled(b, x, kept, probability), kept


@promoting()
def _rescaled(b: Context, x: Tensor, kept: Tensor, probability: float) -> Tensor:
    if not is_number(probability):
        return x * b.select(kept, 1 / (1 - b.tensor(probability, x.dtype)), 0)
    return x * (b.convert(kept, x.dtype) * (0 if probability == 1 else 1 / (1 - probability)))


@promoting()
def _saturated(b: Context, x: Tensor, kept: Tensor, probability: float) -> Tensor:
    """Alpha dropout, which keeps the mean and variance of SELU's outputs."""
    scale = 0 if probability == 1 else ((_SELU_LIMIT**2 * probability + 1) * (1 - probability)) ** -0.5
    return (b.select(kept, x, -_SELU_LIMIT) + _SELU_LIMIT * probability) * scale


def _dropout(apply: Rule, whole_channels: bool) -> Rule:
    def lower(b: Context, x: Tensor, probability: float, train: bool) -> Tensor:
        if not train or probability == 0:
            return x
        shape = x.shape[:2] + (1,) * (x.rank - 2) if whole_channels else x.shape
        chance = probability if is_number(probability) else b.tensor(probability, torch.float32)
        return apply(b, x, coin_flips(b, shape, 1 - chance), probability)

    return lower


rule(aten.dropout)(_dropout(_rescaled, whole_channels=False))
rule(aten.feature_dropout)(_dropout(_rescaled, whole_channels=True))
rule(aten.alpha_dropout)(_dropout(_saturated, whole_channels=False))
rule(aten.feature_alpha_dropout)(_dropout(_saturated, whole_channels=True))


@seeded_rule(aten.rrelu)
@promoting()
def rrelu(
    b: Context, x: Tensor, lower: float, upper: float, training: bool, generator: None = None
) -> Tensor:
    return b.select(x > 0, x, x * (uniform(b, x, lower, upper) if training else (lower + upper) / 2))


@seeded_rule(aten.rrelu_with_noise_functional)
@promoting()
def rrelu_and_slopes(
    b: Context, x: Tensor, noise: Tensor, lower: float, upper: float, training: bool, generator: None = None
) -> tuple[Tensor, Tensor]:
    if not training:
        return rrelu(b, x, lower, upper, training), noise
    slopes = b.select(x > 0, 1, uniform(b, x, lower, upper))
    return x * slopes, slopes
