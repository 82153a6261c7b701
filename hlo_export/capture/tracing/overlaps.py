"""Refusing an op in place that reads elements which it has overwritten, as `x[:, 1:] = x[:, :-1]` does.

PyTorch raises an error for that only in contiguous tensors. In others the result depends on the order of its
kernel's steps. The CPU's go up through memory, so `x[:, :-1] = x[:, 1:]`, which reads further up, works.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from hlo_export.capture.tracing.tensors import Traced
from lowering.aten.internals import OpOverload
from lowering.aten.registry import aten

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer

_SMALL_SIZE = 5  # for the Dims; an overlap can hide in an axis of 1 or 2
_MOST_PLACES = 1 << 20


def require_no_overlap(tracer: Tracer, op: OpOverload, target: Traced, operands: Sequence[Traced]) -> None:
    """The op is about to write to `target`, whose views are settled."""
    is_copy = op is aten.copy_.default
    if not is_copy and torch.Tag.pointwise not in op.tags:
        return
    b, root = tracer.b, target.content.ref.root
    for source in operands:
        if source is target or source.content.ref.root is not root:
            continue
        small = b.domain.nearest_point(dict.fromkeys(b.sizes.dims, _SMALL_SIZE))
        steps = [target.content.step, source.content.step]
        if small is not None and _reads_what_it_wrote(*tracer.history.at(steps, small), is_copy=is_copy):
            reason = "the op overwrites elements that it has yet to read, so PyTorch's result is undefined"
            raise b.refusal(reason, "clone() the right-hand side")


def _reads_what_it_wrote(target: torch.Tensor, source: torch.Tensor, *, is_copy: bool) -> bool:
    shape = list(target.shape)
    sizes = [1] * (target.ndim - source.ndim) + list(source.shape)
    if len(sizes) != len(shape) or any(n not in (1, own) for n, own in zip(sizes, shape, strict=True)):
        return False  # an `out` that is resized, or an error
    while np.prod(shape) > _MOST_PLACES:  # a corner stands for the rest
        shape[int(np.argmax(shape))] //= 2
    written, read = _places(target, shape), _places(source, shape)
    changed = written[written != read] if is_copy else written
    return bool(np.isin(read[read < written], changed).any())


def _places(x: torch.Tensor, shape: Sequence[int]) -> np.ndarray:
    """The place in memory, in bytes, of each element of `x` when it is broadcast and cut to `shape`."""
    places = np.full(shape, x.storage_offset())
    indices = np.indices(shape, sparse=True)[len(shape) - x.ndim :]
    for index, size, stride in zip(indices, x.shape, x.stride(), strict=True):
        places += index * stride * (size > 1)
    return places * x.element_size()
