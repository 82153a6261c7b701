"""Leaving out the arithmetic of products and convolutions, in an eager run that only shows what is called."""

from collections.abc import Hashable
from typing import Any

import torch

from lowering.aten.refs import map_leaves
from lowering.aten.registry import aten

_HEAVY = frozenset(getattr(aten, name).default for name in "mm addmm bmm baddbmm convolution".split())


class NeedsValues(BaseException):
    """The model's Python reads a value, so the run must be made in full."""


class DryRun:
    """Runs an op, or gives zeros of the right type for a heavy one."""

    def __init__(self) -> None:
        self._has_skipped = False
        self._results: dict[Hashable, torch.Tensor] = {}  # on the meta device

    def __call__(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        if op is aten._local_scalar_dense.default and self._has_skipped:
            raise NeedsValues
        if op not in _HEAVY or kwargs or not all(map(_is_dense_float, args)):
            return op(*args, **kwargs)
        key = op, repr([(x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else x for x in args])
        if key not in self._results:
            self._results[key] = op(*map_leaves(_on_meta_device, args))
        self._has_skipped = True
        return torch.zeros_like(self._results[key], device=args[0].device)


def _is_dense_float(x: Any) -> bool:
    """The meta kernels do not notice each mismatch of types, so only the usual case is left out."""
    if not torch.is_tensor(x):
        return True
    return type(x) in (torch.Tensor, torch.nn.Parameter) and (x.dtype, x.layout) == (
        torch.float32,
        torch.strided,
    )


def _on_meta_device(x: Any) -> Any:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") if torch.is_tensor(x) else x
