"""Every private torch name that the backend uses. Its tests run through them all."""

from typing import Any

import sympy
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition

from lowering.aten.internals import outside_tracing

__all__ = ["aot_autograd", "make_boxed_func", "min_cut_rematerialization_partition", "outside_tracing"]


def settled(number: Any) -> sympy.Basic:
    """The sympy form of a symbolic number, after the replacements that Dynamo's guards allow."""
    is_symbolic = isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool)
    return number.node.expr if is_symbolic else sympy.S(number)


def weight_positions() -> set[int]:
    """The inputs of the forward graph being compiled that are parameters or buffers."""
    context = torch._guards.TracingContext.try_get()
    return set(getattr(getattr(context, "fw_metadata", None), "static_input_indices", ()))


def trace_xla_pools_as_aten() -> None:
    """torch_xla's autograd kernels for max pools fail on fake tensors, or leave out the dilation.

    These Python kernels replace them only while a graph is traced for an XLA device.
    """
    key = torch._C.DispatchKey.AutogradXLA
    for name in ("max_pool2d", "max_pool3d"):
        op, with_indices = (getattr(torch.ops.aten, n).default for n in (name, f"{name}_with_indices"))
        if key not in op.py_kernels:
            op.py_impl(key)(lambda *args, pool=with_indices, **kwargs: pool(*args, **kwargs)[0])


def call_xla_computation(computation: Any, operands: list[torch.Tensor]) -> list[torch.Tensor]:
    """Add `computation` to torch_xla's lazy graph, and return its results."""
    import torch_xla

    return torch_xla._XLAC._xla_user_computation("xla::stablehlo", operands, computation)
