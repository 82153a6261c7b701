"""Every private torch name that the lowering uses. tests/test_internals.py notices when one moves."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
import torch.utils._pytree as pytree
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode
from torch.utils._python_dispatch import _disable_current_modes as outside_tracing
from torch.utils._sympy import functions as size_functions

__all__ = [
    "OpOverload",
    "ShapeEnv",
    "SymNode",
    "TorchDispatchMode",
    "outside_tracing",
    "pytree",
    "size_functions",
]

SYMBOLIC_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_META = torch._C.DispatchKey.Meta

make_wrapper = torch.Tensor._make_wrapper_subclass
no_torch_function = torch._C._disabled_torch_function_impl


def schema_of(op: Any) -> Any:
    return op._schema


def op_of(custom_op: Any) -> OpOverload:
    return custom_op._opoverload


def expression_of(number: Any) -> sympy.Basic:
    """The sympy form of a symbolic number, as it was made: later guards may equate it with another."""
    return number.node._expr if isinstance(number, SYMBOLIC_NUMBERS) else sympy.S(number)


def hints_of(shape_env: Any) -> dict[sympy.Symbol, Any]:
    """The value that each symbol had in the traced call."""
    return getattr(shape_env, "backed_var_to_val", None) or shape_env.var_to_val


def children_of(spec: Any) -> list[Any]:
    """The specs inside a pytree spec."""
    return spec.children() if hasattr(spec, "children") else spec.children_specs  # torch 2.9 has no method


def storage_id(tensor: torch.Tensor) -> int | None:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else None


def has_kernel(op: OpOverload, key: str) -> bool:
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    """PyTorch's way to compute `op` from other ops."""
    if op.namespace == "prims":
        return getattr(op, "impl_aten", None)
    if op is torch.ops.aten.meshgrid.default:  # the table has the other overload's function for it
        return functools.partial(decomposition_table[op], indexing="ij")
    if op in decomposition_table:
        return decomposition_table[op]
    return op.decompose if _COMPOSITE in op.py_kernels or has_kernel(op, _COMPOSITE.name) else None


def meta_kernel_of(op: OpOverload) -> Callable[..., Any] | None:
    """The function that gives empty results of the right types. `register_fake` registers one too."""
    if _META in op.py_kernels:
        return op.py_kernels[_META]
    if not has_kernel(op, _META.name):
        return None
    return functools.partial(op.redispatch, torch._C.DispatchKeySet(_META))


@contextlib.contextmanager
def outside_modes() -> Iterator[None]:
    """Let ops compute, for a moment, in the middle of a trace."""
    modes = [_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
    try:
        with torch._C.DisableTorchFunction():
            yield
    finally:
        for mode in reversed(modes):
            _push_mode(mode)


def without_dynamo() -> contextlib.AbstractContextManager[Any]:
    """`torch.cond` and the loops then call their op at once, and do not compile their bodies first."""
    return torch.compiler.set_stance("force_eager")


@contextlib.contextmanager
def plain_dispatch() -> Iterator[None]:
    """Leave any tracing, and let composite ops reach Python whole."""
    with (
        outside_tracing(),
        torch._C.DisableTorchFunction(),
        torch.inference_mode(),
        torch.autocast("cpu", enabled=False),
        enable_python_dispatcher(),
    ):
        yield
