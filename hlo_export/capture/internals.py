"""Every private torch name that capture uses. tests/test_internals.py notices when one moves."""

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch._export.utils import _compiling_state_context
from torch._ops import HigherOrderOperator
from torch._subclasses import fake_tensor
from torch.export.dynamic_shapes import _DimHint as DimHint
from torch.export.dynamic_shapes import _tree_map_with_path as map_over_shapes
from torch.nn.modules import transformer as transformer_layers

__all__ = ["DimHint", "HigherOrderOperator", "map_over_shapes", "transformer_layers"]

FakeTensorMode = fake_tensor.FakeTensorMode
NO_FAKE_RESULT = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)
forbid_raw_memory = torch._C._set_throw_on_mutable_data_ptr  # C code that reads a stand-in's would crash
GLOBAL_HOOKS = (
    torch.nn.modules.module._global_forward_pre_hooks,
    torch.nn.modules.module._global_forward_hooks,
)
without_torch_function = torch._C.DisableTorchFunction
torch_assert = torch._assert
shape_as_tensor = torch._shape_as_tensor
FAKE_TENSOR_LOG = fake_tensor.log  # it logs each error before raising it
CAUSAL_MASK_TEST = "_detect_is_causal_mask"  # a function of `transformer_layers`
PADDING_LAST_TEST = "_nested_tensor_from_mask_left_aligned"  # in `torch`
CHECK_PREFIX = "_check"  # of `torch._check` and its kin
CONTROL_FLOW_FOLDER = "_higher_order_ops"
FUNCTORCH_FOLDER = "_functorch"
FOREACH_PREFIX = "_foreach_"  # of `torch._foreach_add` and its kin
RUN_BACKWARD = "_engine_run_backward"  # the function of `torch.autograd` that starts each backward pass
MAKE_OPTIMIZER_STATE = "_init_group"  # a method of each of PyTorch's optimisers
UPDATE_PREFIX = "_single_tensor_"  # of the function that does the work of an optimiser, in its module
views_by_replay = torch.autograd._force_original_view_tracking  # and not by strides, which stand-ins lack
# They take `_foreach_` functions for plain tensors, and a loop for stand-ins.
GRADIENT_CLIPPERS = (
    torch.nn.utils.get_total_norm,
    torch.nn.utils.clip_grads_with_norm_,
    torch.nn.utils.clip_grad_value_,
)
TRACING_PACKAGES = ("torch.fx", "torch.export", "torch._subclasses", "torch._dynamo", "torch._ops")
COMPILED_MODULE = "_orig_mod"  # the one child of what `torch.compile` makes of a module
SUBMODULE_TABLE = "_modules"
MODULE_CALL = "_call_impl"  # the method that runs a module's hooks and `forward`
MODULE_TABLES = ("_parameters", "_buffers", SUBMODULE_TABLE)  # whose entries read as a module's attributes

_AUTOGRAD_KEYS = ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView")
_KEY_SETS = [torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)) for name in _AUTOGRAD_KEYS]
_AUTOGRAD = functools.reduce(operator.or_, _KEY_SETS)


def below_autograd(skip: bool) -> contextlib.AbstractContextManager[Any]:
    """Without autograd, a composite op such as `linear` reaches a dispatch mode whole."""
    return torch._C._ExcludeDispatchKeyGuard(_AUTOGRAD) if skip else contextlib.nullcontext()


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    """Tell the model, as `torch.export` does, to take the paths that it keeps for an export."""
    with torch.compiler.set_stance("force_eager"), _compiling_state_context():
        yield


def run_hooks_of_failure(module: torch.nn.Module, args: Any, kwargs: Any) -> None:
    """Run the hooks with `always_call`, which PyTorch leaves out while it is told that it is `exporting`."""
    for key in list(module._forward_hooks_always_called):
        given = (args, kwargs) if key in module._forward_hooks_with_kwargs else (args,)
        with contextlib.suppress(Exception):
            module._forward_hooks[key](module, *given, None)


def gradient_hooks(x: torch.Tensor) -> list[dict[int, Any]]:
    return [table for table in (x._backward_hooks, x._post_accumulate_grad_hooks) if table]


def version_of(x: torch.Tensor) -> int:
    """The count of its writes, by which autograd notices that a tensor which it saved has changed."""
    return 0 if x.is_inference() else torch.Tensor._version.__get__(x)  # type: ignore[attr-defined]


def set_version(x: torch.Tensor, version: int) -> None:
    if version_of(x) != version:
        torch._C._autograd._unsafe_set_version_counter((x,), (version,))


def is_view_of_another(x: torch.Tensor) -> bool:
    return torch.Tensor._is_view(x)


def guard_sources(program: torch.export.ExportedProgram) -> list[str]:
    """The guards as Python expressions, which is all that a saved program keeps of them."""
    return list(getattr(program, "_guards_code", ()))


def inner_tensors(x: Any) -> dict[str, torch.Tensor]:
    """The tensors that a subclass wraps, as torchao's quantised weights do."""
    if not isinstance(x, torch.Tensor) or not hasattr(x, "__tensor_flatten__"):
        return {}
    return {name: getattr(x, name) for name in x.__tensor_flatten__()[0]}
