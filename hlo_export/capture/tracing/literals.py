"""`torch.tensor` of numbers that come from sizes, or of tensors that are traced."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from hlo_export.capture.tracing.tensors import Traced
from lowering.aten.internals import SYMBOLIC_NUMBERS
from lowering.aten.promotion import result_type
from lowering.aten.refs import leaves_of
from lowering.aten.registry import aten

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer


def is_symbolic(*values: Any) -> bool:
    return any(isinstance(x, SYMBOLIC_NUMBERS) for x in leaves_of(values))


def _dtype_of(tracer: Tracer, x: Any) -> torch.dtype:
    if torch.is_tensor(x):
        return x.dtype
    if numpy_type := type(x) if isinstance(x, np.generic) else getattr(x, "numpy_type", None):
        return getattr(torch, np.dtype(numpy_type).name)
    return result_type(tracer.lowered(x))


def tensor_from(
    tracer: Tracer, data: Any = None, dtype: Any = None, device: Any = None, **options: Any
) -> Any:
    leaves = leaves_of(data)
    if torch.is_tensor(data) or not any(isinstance(x, (Traced, *SYMBOLIC_NUMBERS)) for x in leaves):
        return NotImplemented
    types = [_dtype_of(tracer, x) for x in leaves]
    for other in types if dtype is None else ():
        dtype = torch.promote_types(dtype or other, other)

    place = torch.device(device or "cpu")

    def build(part: Any) -> torch.Tensor:
        if isinstance(part, list | tuple):
            return torch.stack(list(map(build, part)))
        if torch.is_tensor(part):
            return part.reshape(()).to(dtype)
        return tracer.apply(aten.scalar_tensor.default, part, dtype=dtype, device=place)

    with torch.no_grad():  # a literal copies values
        result = build(data)
    return result.requires_grad_() if options.get("requires_grad") else result
