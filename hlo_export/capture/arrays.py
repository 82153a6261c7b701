"""NumPy arrays among the example inputs. They stand for tensors, unless the model itself takes arrays."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from hlo_export.capture import trees
from hlo_export.capture.eager import scratch_state
from hlo_export.capture.tracing.call_log import unlogged
from hlo_export.capture.tracing.numpy_arrays import Array
from hlo_export.capture.tracing.provisional import AN_INPUT
from hlo_export.capture.tracing.tensors import Traced
from hlo_export.errors import CaptureError
from lowering.ir import dtypes


def tensor_of(leaf: Any) -> Any:
    """Return a tensor for an array of NumPy's or JAX's, Python's number for NumPy's, or else `leaf`."""
    if isinstance(leaf, np.generic):
        return leaf.item()
    if not (isinstance(leaf, np.ndarray) or dtypes.is_jax_array(leaf)):
        return leaf
    if isinstance(leaf, np.ma.MaskedArray) or not dtypes.is_supported(leaf.dtype):
        what = "a masked array" if isinstance(leaf, np.ma.MaskedArray) else f"an array of {leaf.dtype}"
        raise CaptureError(f"the example inputs hold {what}\n  fix: pass one that a tensor can hold")
    return dtypes.to_torch(np.array(leaf, order="C"))


@unlogged
def array_of(x: torch.Tensor) -> Any:
    """Return an array on the memory of `x`, or a stand-in for one."""
    if not isinstance(x, Traced):
        return dtypes.to_numpy(x)
    x.content.tracer.has_deferred = True
    return Array(x.content.tracer, frozenset([AN_INPUT]), x)


def takes_arrays(model: Callable[..., Any], example: Any) -> bool:
    """Whether the model is written for the arrays in `(args, kwargs)`, as one that calls `from_numpy` is.

    One that only does arithmetic runs on either, and is written for tensors if it returns none for arrays.
    """
    if not any(isinstance(leaf, np.ndarray) for leaf in trees.leaves(example)):
        return False
    results = _results(model, trees.mapped(lambda x: x.copy() if isinstance(x, np.ndarray) else x, example))
    if results is None:
        return False
    return any(map(torch.is_tensor, results)) or _results(model, trees.mapped(tensor_of, example)) is None


def _results(model: Callable[..., Any], example: Any) -> list[Any] | None:
    """Return None if the call fails."""
    args, kwargs = trees.cloned(example)
    with scratch_state(model), warnings.catch_warnings(action="ignore"):
        try:
            return trees.leaves(model(*args, **kwargs))
        except Exception:
            return None
