"""Inputs of other sizes, with values as valid as the example's."""

from collections.abc import Sequence

import numpy as np
import torch

from lowering.ir import dtypes


def resized(example: torch.Tensor, shape: Sequence[int], generator: torch.Generator) -> torch.Tensor:
    """Integers repeat the example, so ids and masks stay valid. Floats are drawn from its values."""
    example = example.detach().cpu()
    if example.dtype.is_floating_point or example.dtype.is_complex:
        values = example.flatten()
        if not len(values) or bool((values == values[0]).all()):
            return torch.randn(tuple(shape), generator=generator).to(example.dtype)
        first, second = values[torch.randint(len(values), (2, *shape), generator=generator)]
        if example.is_complex() or torch.equal(values, values.round()) or not values.isfinite().all():
            return first.clone()
        # Values between the example's keep its range, and make no ties for a sort to break either way.
        return first.lerp(second, torch.rand(tuple(shape), generator=generator).to(first.dtype) / 4)
    return tiled(example, shape)


def tiled(example: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Repeat or crop `example` along each axis."""
    if not example.numel():
        return example.new_zeros(tuple(shape))
    for axis, size in enumerate(shape):
        places = np.arange(size) % example.shape[axis]
        example = dtypes.to_torch(
            dtypes.to_numpy(example).take(places, axis)
        )  # torch cannot select from uint16
        if not size:
            return example.new_zeros(tuple(shape))
    return example.clone()
