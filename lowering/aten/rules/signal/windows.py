"""Window functions and frequency axes. Those of a fixed length are constants."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from lowering.aten.promotion import compute_type
from lowering.aten.registry import Rule, aten, rule
from lowering.aten.rules.common import absolute, cos, is_number, sqrt
from lowering.ir import Builder, Tensor, dtypes
from shape_inference import Size, eq, maximum


def _cosine_sum(phase: Tensor, *weights: float) -> Tensor:
    terms = (cos(phase * (2 * math.pi * k)) * weight for k, weight in enumerate(weights[1:], 1))
    return sum(terms, phase.builder.constant(weights[0], phase.dtype))


def _kaiser(phase: Tensor, beta: Any = 12.0) -> Tensor:
    b: Any = phase.builder
    bessel = functools.partial(b.call, aten.i0.default)
    return bessel(sqrt(phase * (1 - phase)) * 2 * beta) / bessel(b.tensor(beta, phase.dtype))


def _window(shape: Callable[..., Tensor]) -> Rule:
    """`shape` takes the phase, which runs from 0 to 1."""

    def lower(b: Builder, length: Size, periodic: bool = True, *options: float, dtype: torch.dtype) -> Tensor:
        phase = b.convert(b.iota([length]), dtype) / maximum(length if periodic else length - 1, 1)
        return b.select(b.truth(eq(length, 1)), 1, shape(phase, *options))

    return lower


def _frequencies(onesided: bool) -> Rule:
    def lower(b: Builder, length: Size, spacing: float, *, dtype: torch.dtype) -> Tensor:
        steps = b.iota([length // 2 + 1 if onesided else length])
        steps = steps if onesided else b.select(steps < (length + 1) // 2, steps, steps - length)
        return b.convert(steps, dtype) / (b.tensor(length, dtype) * spacing)

    return lower


def _register(packet: Any, computed: Rule) -> None:
    def lower(b: Builder, length: Size, *options: Any, dtype: torch.dtype | None) -> Tensor:
        if isinstance(length, int) and all(option is None or is_number(option) for option in options):
            return b.constant(dtypes.to_numpy(packet(length, *options, dtype=dtype)))
        options = tuple(True if option is None else option for option in options)  # `periodic`, if left out
        dtype = dtype or torch.get_default_dtype()
        return b.convert(computed(b, length, *options, dtype=compute_type(dtype)), dtype)

    rule(packet)(lower)


_register(aten.bartlett_window, _window(lambda phase: 1 - absolute(2 * phase - 1)))
_register(aten.blackman_window, _window(lambda phase: _cosine_sum(phase, 0.42, -0.5, 0.08)))
_register(
    aten.hamming_window, _window(lambda phase, alpha=0.54, beta=0.46: alpha - cos(phase * 2 * math.pi) * beta)
)
_register(aten.hann_window, _window(lambda phase: _cosine_sum(phase, 0.5, -0.5)))
_register(aten.kaiser_window, _window(_kaiser))
_register(aten.fft_fftfreq, _frequencies(onesided=False))
_register(aten.fft_rfftfreq, _frequencies(onesided=True))
