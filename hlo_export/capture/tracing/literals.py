"""`torch.tensor` of numbers that come from sizes, or of tensors that are traced."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from hlo_export.capture.tracing.call_log import unlogged
from hlo_export.capture.tracing.provisional import Provisional
from hlo_export.capture.tracing.tensors import Traced
from lowering.aten.internals import SYMBOLIC_NUMBERS
from lowering.aten.promotion import result_type
from lowering.aten.refs import leaves_of
from lowering.aten.registry import aten

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer


def is_symbolic(*values: Any) -> bool:
    return any(isinstance(x, SYMBOLIC_NUMBERS) for x in leaves_of(values))


def is_legacy_constructor(callee: Any) -> bool:
    return callee is torch.Tensor or (type(callee) is type(torch.FloatTensor) and not callee.is_cuda)


@unlogged
def legacy_tensor(callee: Any, otherwise: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`torch.FloatTensor([n])` and its kin, which no mode sees. A `torch.Size` there is a shape."""
    is_data = (
        len(args) == 1 and not kwargs and (type(args[0]) in (list, tuple) or isinstance(args[0], Provisional))
    )
    if not is_data or not any(isinstance(x, (Provisional, *SYMBOLIC_NUMBERS)) for x in leaves_of(args)):
        return otherwise(*args, **kwargs)
    return torch.as_tensor(
        args[0], dtype=torch.get_default_dtype() if callee is torch.Tensor else callee.dtype
    )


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
