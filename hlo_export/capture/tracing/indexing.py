"""`x[...]`, where PyTorch would read numbers that come from sizes or values as plain ints."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from hlo_export.capture.tracing.frames import users_line
from hlo_export.capture.tracing.internals import is_transformed
from hlo_export.capture.tracing.literals import is_symbolic, tensor_from
from hlo_export.capture.tracing.numbers import Number
from lowering.aten.internals import SYMBOLIC_NUMBERS
from lowering.aten.refs import Ref, leaves_of
from lowering.library.positions import block_mask

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer

_SIGNED = torch.int8, torch.int16, torch.int32, torch.int64


def _position(part: Any) -> Any:
    is_scalar = (
        torch.is_tensor(part) and part.ndim == 0 and part.dtype in _SIGNED and not is_transformed(part)
    )
    return part.item() if is_scalar else part


def _axes_taken(part: Any) -> int:
    """A mask takes as many as it has."""
    if part is None or part is Ellipsis:
        return 0
    if isinstance(part, torch.SymInt | slice):
        return 1
    if torch.is_tensor(part):
        return part.ndim if part.dtype in (torch.bool, torch.uint8) else 1
    if isinstance(part, np.ndarray):
        return part.ndim if part.dtype in (np.bool_, np.uint8) else 1
    leaves = leaves_of(part)
    is_mask = leaves and all(isinstance(x, bool | np.bool_) for x in leaves)
    return np.ndim(part) if is_mask else 1


def _select_positions(x: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
    """A view of `x` at the symbolic positions, and the rest of `index`. PyTorch applies ints first too."""
    parts = list(map(_position, index if isinstance(index, tuple) else [index]))
    if not any(isinstance(part, torch.SymInt) for part in parts):
        return x, index
    spare = x.ndim - sum(map(_axes_taken, parts))
    if spare < 0:
        raise IndexError(f"too many indices for tensor of dimension {x.ndim}")
    axis, rest = 0, []
    for part in parts:
        if isinstance(part, torch.SymInt):
            x = x.select(axis, part)
        else:
            axis += spare if part is Ellipsis else _axes_taken(part)
            rest.append(part)
    return x, tuple(rest)


def _with_numbers(tracer: Tracer, index: Any) -> Any:
    """A slice reads its bounds as plain ints unless they are symbolic ones, and a list reads its items so."""
    if isinstance(index, tuple):
        return tuple(_within_tuple(tracer, part) for part in index)
    if isinstance(index, slice):
        bounds = index.start, index.stop, index.step
        return slice(*(x.item() if torch.is_tensor(x) else x for x in bounds))
    if isinstance(index, list) and any(isinstance(x, Number) for x in index):
        return tensor_from(tracer, index)
    return index


def _within_tuple(tracer: Tracer, part: Any) -> Any:
    """There, any nesting of sequences is one index tensor."""
    if not isinstance(part, list | tuple):
        return _with_numbers(tracer, part)
    places = tensor_from(tracer, part)
    return part if places is NotImplemented else places


def get_item(tracer: Tracer, x: torch.Tensor, index: Any) -> Any:
    view, rest = _select_positions(x, _with_numbers(tracer, index))
    return view[rest]


def set_item(tracer: Tracer, x: torch.Tensor, index: Any, value: Any) -> None:
    if isinstance(value, SYMBOLIC_NUMBERS):
        value = tensor_from(tracer, value, x.dtype, x.device)
    if type(value) is int or (type(value) is float and x.is_floating_point()):
        block = _block(tracer, x, index)
        if block is not None:
            x.masked_fill_(block, value)
            return
    view, rest = _select_positions(x, _with_numbers(tracer, index))
    view[rest] = value


def _block(tracer: Tracer, x: torch.Tensor, index: Any) -> torch.Tensor | None:
    """A mask for slices of several dynamic axes, as in a shifted window's attention mask.

    Slices that are empty or whole leave out ops, which makes paths hard to merge. A mask is one op on each.
    """
    if type(index) is not tuple or len(index) > x.ndim or not all(type(part) is slice for part in index):
        return None
    ends = [end for part in index for end in (part.start, part.stop)]
    are_plain = all(end is None or (type(end) is int and abs(end) < 2**30) for end in ends)
    if not are_plain or any(part.step is not None for part in index):
        return None
    parts = {axis: part for axis, part in enumerate(index) if part != slice(None)}
    if len(parts) < 2 or not all(is_symbolic(x.shape[axis]) for axis in parts):
        return None
    shape = [size if axis in parts else 1 for axis, size in enumerate(tracer.read(x).shape)]
    tracer.b.location = users_line("aten.fill_.Scalar")
    return tracer.wrap(Ref(block_mask(tracer.b, shape, parts)), device=x.device)
