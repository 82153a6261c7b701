"""Tensors cross into XLA and back in their memory order, so results have the strides that eager gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from hlo_export.compile.internals import settled
from hlo_export.compile.symbols import GraphSymbols
from lowering.ir import sorting_order


def _memory_order(fake: torch.Tensor, symbols: GraphSymbols) -> list[int]:
    """The axes from the outermost to the innermost. Those of size 1 keep their places."""
    moving = [axis for axis, size in enumerate(fake.shape) if symbols.hint(size) > 1]
    by_stride = iter(sorted(moving, key=lambda axis: -symbols.hint(fake.stride(axis))))
    return [next(by_stride) if axis in moving else axis for axis in range(fake.ndim)]


@dataclass(frozen=True)
class Layout:
    order: tuple[int, ...]
    inverse: tuple[int, ...]
    is_permuted: bool
    placement: tuple[sympy.Basic, ...] | None  # the strides and the offset, of a tensor with gaps

    @classmethod
    def of(cls, fake: torch.Tensor, symbols: GraphSymbols) -> "Layout":
        if fake.layout != torch.strided or fake.is_nested:
            return cls(tuple(range(fake.ndim)), tuple(range(fake.ndim)), False, None)
        order = _memory_order(fake, symbols)
        inverse = sorting_order(order)
        numbers = tuple(map(settled, (*fake.stride(), fake.storage_offset())))
        placement = numbers if cls.has_gaps(fake, symbols) else None
        return cls(tuple(order), tuple(inverse), order != sorted(order), placement)

    @staticmethod
    def has_gaps(fake: Any, symbols: GraphSymbols) -> bool:
        """Whether a tensor's elements are other than one dense block at the start of its storage."""
        if not isinstance(fake, torch.Tensor) or fake.layout != torch.strided or fake.is_nested:
            return False
        sizes, step = list(map(symbols.hint, fake.shape)), 1
        if 0 in sizes:
            return False
        for axis in reversed(_memory_order(fake, symbols)):
            if sizes[axis] > 1 and symbols.hint(fake.stride(axis)) != step:
                return True
            step *= sizes[axis]
        return symbols.hint(fake.storage_offset()) != 0

    def restore(self, stored: torch.Tensor, evaluate: Callable[[sympy.Basic], int]) -> torch.Tensor:
        """The tensor whose elements, in memory order, are `stored`."""
        if 0 in stored.shape:  # XLA's memory cannot grow, as an empty tensor does when it is given as `out=`
            stored = torch.empty_like(stored)
        result = stored.permute(self.inverse).detach() if self.is_permuted else stored
        if self.placement is None:
            return result
        *strides, offset = map(evaluate, self.placement)
        if any(stride == 0 and size > 1 for size, stride in zip(result.shape, strides, strict=True)):
            return result
        extent = sum(max(size - 1, 0) * stride for size, stride in zip(result.shape, strides, strict=True))
        spread = result.new_empty(offset + extent + 1).as_strided(result.shape, strides, offset)
        return spread.copy_(result).detach()
