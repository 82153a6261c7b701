"""The source of random numbers: a hash of the op's key and the element's place, so padding changes none."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from lowering.aten.context import Context
from lowering.aten.promotion import compute_type
from lowering.aten.registry import Rule, rule
from lowering.aten.rules.common import cos, log, log1p, sin, sqrt
from lowering.ir import Tensor, Unsupported
from shape_inference import Size

Sizes = Sequence[Size]
_GOLDEN = 0x9E3779B9  # 2**32 / the golden ratio


def _shifted(x: Tensor, bits: int) -> Tensor:
    return x.builder.elementwise("shift_right_logical", x, bits)


def _mix(x: Tensor) -> Tensor:
    """The finaliser of MurmurHash3: a bijection in which each input bit flips half of the output bits."""
    x = (x ^ _shifted(x, 16)) * 0x85EBCA6B
    x = (x ^ _shifted(x, 13)) * 0xC2B2AE35
    return x ^ _shifted(x, 16)


def _bits(b: Context, shape: Sizes) -> Tensor:
    """32 random bits for each element."""
    key = b.random_key()
    # In two steps, since a file that is narrowed to 32 bits cannot hold 2**32.
    low, high = (b.convert(b.convert(half, torch.int32), torch.uint32) for half in (key, key / 2**16 / 2**16))
    first = _mix(low + _GOLDEN)
    second = _mix(_mix(first) ^ high)  # with one round, it would cancel the hash of the first element
    counter = b.full(shape, 0, torch.int32)
    for axis, size in enumerate(shape):
        counter = counter * size + b.iota(shape, axis)
    return _mix(_mix(b.convert(counter, torch.uint32) * _GOLDEN + first) ^ second)


def random_integers(b: Context, shape: Sizes, bits: int) -> Tensor:
    """A uniform int32 of up to 31 bits."""
    return b.convert(_shifted(_bits(b, shape), 32 - bits), torch.int32)


def integers_below(b: Context, shape: Sizes, limit: Tensor) -> Tensor:
    """From 62 bits. The composite tells a target that narrows to keep them all."""

    def decompose(high: Tensor, low: Tensor, limit: Tensor) -> list[Tensor]:
        bits = b.convert(high, torch.int64) * 2**31 + b.convert(low, torch.int64)
        return [b.elementwise("remainder", bits, limit)]

    halves = [random_integers(b, shape, 31) for _ in range(2)]
    return b.composite("hlo_export.wide_remainder", [*halves, limit], {}, decompose)[0]


def uniform_floats(b: Context, shape: Sizes, dtype: torch.dtype) -> Tensor:
    """Uniform in [0, 1), on the grid that `dtype` holds exactly, in its compute type."""
    if dtype.is_complex:
        return b.elementwise("complex", *(uniform_floats(b, shape, dtype.to_real()) for _ in range(2)))
    bits = 1 - round(math.log2(torch.finfo(dtype).eps))
    if bits <= 31:
        return b.convert(random_integers(b, shape, bits), compute_type(dtype)) * 2.0**-bits
    high, low = (b.convert(random_integers(b, shape, count), dtype) for count in (bits - 31, 31))
    value = (high * 2.0**31 + low) * 2.0**-bits
    return b.select(value < 1, value, 0)  # narrowed to float32, it can round up


def normal_floats(b: Context, shape: Sizes, dtype: torch.dtype) -> Tensor:
    """By the Box-Muller transform."""
    part = compute_type(dtype.to_real())
    energy, angle = -log(1 - uniform_floats(b, shape, part)), uniform_floats(b, shape, part) * (2 * math.pi)
    if dtype.is_complex:
        return b.elementwise("complex", sqrt(energy) * cos(angle), sqrt(energy) * sin(angle))
    return sqrt(2 * energy) * cos(angle)


def waiting_times(b: Context, shape: Sizes, dtype: torch.dtype) -> Tensor:
    """Exponential with rate 1, and never 0."""
    return b.maximum(-log1p(-uniform_floats(b, shape, dtype)), torch.finfo(dtype).eps / 4)


def coin_flips(b: Context, shape: Sizes, probability: Any) -> Tensor:
    """A hash for each element would cost more than the layers around a dropout, so rows and columns share.

    An element is its row's odd number times its column's, plus a second number of its row, modulo 2**32.
    """
    probability = b.tensor(probability, torch.float32)
    if len(shape) < 2:
        return uniform_floats(b, shape, torch.float32) < probability
    rows, columns = (b.convert(_bits(b, each), torch.int32) for each in ([*shape[:-1], 2], shape[-1:]))
    factor, start = (b.slice_axis(rows, rows.rank - 1, i, i + 1) for i in range(2))
    numbers = (factor * 2 + 1) * (columns * 2 + 1) + start
    return b.convert(numbers, torch.float32) < b.select(
        probability < 1, (probability - 0.5) * 2.0**32, 2.0**32
    )


def seeded_rule(*ops: Any) -> Any:
    """Register a rule, and refuse the `generator` argument that these ops may have."""

    def register(function: Rule) -> Rule:
        @rule(*ops)
        def lower(b: Context, *args: Any, generator: Any = None, **kwargs: Any) -> Any:
            if generator is not None or any(isinstance(each, torch.Generator) for each in args):
                raise Unsupported(
                    "a torch.Generator cannot be exported", "leave it out, and seed the program"
                )
            return function(b, *args, **kwargs)

        return function

    return register
