"""The tensors that a model holds, as constants or as state."""

import hashlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from hlo_export.capture.weights import SharedWeights
from hlo_export.errors import CaptureError
from lowering.aten.internals import storage_id
from lowering.ir import Builder, Tensor, dtypes

_MOST_UNNAMED = 1 << 14  # bytes of a constant that is no weight


def identity(x: torch.Tensor) -> tuple[Any, ...]:
    return storage_id(x), x.storage_offset(), x.shape, x.stride(), x.dtype, x.is_conj(), x.is_neg()


def _addresses(x: torch.Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return range(x.data_ptr(), x.data_ptr() + ((last + 1) * x.itemsize if x.numel() else 0))


def overlap(x: torch.Tensor, y: torch.Tensor) -> bool:
    first, second = _addresses(x), _addresses(y)
    return max(first.start, second.start) < min(first.stop, second.stop)


def _has_data(x: torch.Tensor) -> bool:
    if torch.nn.parameter.is_lazy(x) or type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    return not (x.is_meta or x.is_nested) and x.layout == torch.strided and dtypes.is_supported(x.dtype)


class StoredTensors:
    """Tied ones are one tensor, under their first name."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.tensors = dict(tensors)
        self._owners: dict[Any, str] = {}
        for name, x in tensors.items():
            if _has_data(x):
                self._owners.setdefault(identity(x), name)
        self.shared = SharedWeights()
        self._arrays = self.shared.snapshot({name: tensors[name] for name in self._owners.values()})

    def owner(self, x: torch.Tensor) -> str | None:
        """Its first name, if it has one."""
        if not _has_data(x):
            names = (f"the weight {name}" for name, each in self.tensors.items() if each is x)
            name = next(names, "a constant")
            raise CaptureError(f"{name} must be a dense tensor with data, of a standard dtype")
        return self._owners.get(identity(x))

    def constant(self, b: Builder, x: torch.Tensor) -> Tensor:
        if (name := self.owner(x)) is not None:
            return b.constant(self._arrays[name], name=name)
        array = self.initial(x)
        if array.nbytes <= _MOST_UNNAMED:
            return b.constant(array)
        digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).hexdigest()
        name = f"constant_{digest[:16]}"
        return b.constant(self._arrays.setdefault(name, array), name=name)

    def values(self) -> dict[str, tuple[torch.Tensor, np.ndarray]]:
        """Return each tensor with the values that it had at first."""
        return {name: (self.tensors[name], self._arrays[name]) for name in self._owners.values()}

    def initial(self, x: torch.Tensor) -> np.ndarray:
        return dtypes.to_numpy(x.detach().clone(memory_format=torch.contiguous_format))

    def keep_apart(self, written: Collection[str], used: Collection[str]) -> None:
        """A write to one tensor would not show in another on the same memory."""
        for name in sorted(written):
            for other in used:
                if other != name and overlap(self.tensors[name], self.tensors[other]):
                    raise CaptureError(
                        f"the model changes {name}, which shares memory with {other}; clone one"
                    )
