"""Finding the device that JAX has for some tensors. Nothing here imports torch."""

import contextlib
import os
import sys
from collections.abc import Iterable
from typing import Any

import jax

from hlo_export.errors import ExportError
from hlo_export.runtime.xla.devices import CPU, Device, of_jax
from lowering.ir import dtypes

_PLATFORMS = {"cuda": "gpu"}  # by torch's name, which ROCm shares
_PRECISIONS = {"highest": "highest", "high": "high", "medium": "default"}


def _jax_device(place: Any) -> Any:
    if place.type in _PLATFORMS:
        # As it starts, JAX would otherwise take three quarters of the memory of a GPU that PyTorch is using.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        with contextlib.suppress(RuntimeError):  # JAX has no such plugin
            found = jax.local_devices(backend=_PLATFORMS[place.type])
            return next((each for each in found if each.local_hardware_id == (place.index or 0)), None)
    return None


def _precision() -> str:
    """Return the precision of float32 products: the full one, unless PyTorch is told that less will do."""
    with contextlib.suppress(KeyError, RuntimeError):  # without torch, or with settings for single backends
        return _PRECISIONS[sys.modules["torch"].get_float32_matmul_precision()]
    return "highest"


def accelerator_for(place: Any) -> Device | None:
    """Return the device that JAX has for a `torch.device`, or None."""
    target = _jax_device(place)
    return None if target is None else of_jax(target, _precision())


def device_for(tensors: Iterable[Any]) -> Device:
    """Arrays on the host follow the others. Tensors on a device that JAX lacks are copied to the CPU."""
    found: set[Device | None] = set()
    for x in tensors:
        if dtypes.is_torch_tensor(x):
            found.add(accelerator_for(x.device))
        elif isinstance(x, jax.core.Tracer) or (dtypes.is_jax_array(x) and len(x.devices()) > 1):
            raise ExportError(
                "a program takes arrays that lie on one device\n  fix: call program.to_jax().call"
            )
        elif dtypes.is_jax_array(x):
            found.add(of_jax(*x.devices(), _precision()))
    if len(devices := [device for device in found if device]) > 1:
        raise ExportError(
            f"the inputs lie on several devices: {', '.join(sorted(str(each.target) for each in devices))}"
        )
    return devices[0] if devices else CPU
