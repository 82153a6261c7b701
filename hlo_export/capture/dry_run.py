"""Leaving out heavy arithmetic, in an eager run that only shows what is called."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from lowering.aten import schemas
from lowering.aten.internals import schema_of
from lowering.aten.refs import leaves_of, map_leaves
from lowering.aten.registry import aten

_HEAVY = frozenset(getattr(aten, name).default for name in "mm addmm bmm baddbmm convolution".split())
_HEAVY_IF_LARGE = frozenset(
    getattr(aten, name).default for name in "_softmax clone constant_pad_nd roll".split()
)
_LARGE = 1 << 18  # elements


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
        operands = [args[0], *args[2:]] if op is aten.masked_fill.Scalar else args  # but for the mask
        if not self._is_heavy(op, args, kwargs) or not all(map(_is_dense_float, operands)):
            return op(*args, **kwargs)
        key = (
            op,
            repr([(x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else x for x in args]),
            repr(kwargs),
        )
        if key not in self._results:
            self._results[key] = op(*map_leaves(_on_meta_device, args), **kwargs)
        self._has_skipped = True
        return _zeros_like(self._results[key], next(filter(torch.is_tensor, args)).device)

    def _is_heavy(self, op: Any, args: Any, kwargs: Any) -> bool:
        if op in _HEAVY:
            return not kwargs
        if not self._has_skipped or not any(torch.is_tensor(x) and x.numel() >= _LARGE for x in args):
            return False
        if op not in _HEAVY_IF_LARGE and torch.Tag.pointwise not in getattr(op, "tags", ()):
            return False
        if schemas.written_arguments(op) or any(map(torch.is_tensor, leaves_of(kwargs))):
            return False
        return [str(each.type) for each in schema_of(op).returns] == ["Tensor"]


def _zeros_like(x: torch.Tensor, device: torch.device) -> torch.Tensor:
    if x.numel() < _LARGE or device.type != "cpu":
        return torch.zeros_like(x, device=device)
    # NumPy's zeros cost nothing until they are touched.
    memory = torch.from_numpy(np.zeros(x.untyped_storage().nbytes(), np.uint8))
    return memory.view(x.dtype).as_strided(x.shape, x.stride())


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
