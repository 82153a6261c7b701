"""The tensors that calls change, and checking those that a user hands back."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from hlo_export.errors import ShapeError
from hlo_export.interface import nesting
from hlo_export.interface.signature import SEED
from lowering.ir import dtypes

_MOST_NAMED = 6


class State:
    """The state of a program. The methods of one model have one between them, and each takes a part."""

    def __init__(self, initial: Mapping[str, np.ndarray], is_shared: bool = False) -> None:
        self.initial = initial  # its identity tells the programs of one export from those of another
        self.is_shared = is_shared
        self.values: dict[str, Any] = dict(initial)
        self.lock = threading.RLock()

    def fresh(self) -> "State":
        return State(self.initial, self.is_shared)

    def for_variant(self) -> "State":
        """Return that of another form of the program. A method stays a method of the same model."""
        return self if self.is_shared else self.fresh()

    def reset(self, seed: int) -> None:
        values = dict(self.initial)
        if SEED in values:
            values[SEED] = np.array(seed % 2**31 << 32, np.int64)  # each random op adds one
        self.update(values)

    def update(self, values: Mapping[str, Any]) -> None:
        with self.lock:
            self.values = {**self.values, **values}

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: np.asarray(array) for name, array in self.values.items()}


def checked_state(given: Any, current: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return a copy of `given`, or raise `ShapeError` unless it has the names and types of `current`."""
    if not isinstance(given, Mapping):
        raise ShapeError(f"the state must be a dict, as `.state` gives, but is {type(given).__name__}")
    problems = []
    if missing := [name for name in current if name not in given]:
        problems.append(f"lacks {_some(missing)}")
    if unknown := [name for name in given if name not in current]:
        problems.append(f"has {_some(unknown)}, which this model does not keep")
    if problems:
        raise ShapeError(f"the state {', and '.join(problems)}")
    return {name: _checked(f"the state {name!r}", given[name], like) for name, like in current.items()}


def _some(names: list[Any]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(map(repr, names[:_MOST_NAMED])) + (f" and {rest} more" if rest > 0 else "")


def _checked(where: str, value: Any, like: np.ndarray) -> np.ndarray:
    """A narrowed file and its program can take each other's state."""
    value = nesting.checked_tensor(value, where)
    if tuple(value.shape) != like.shape:
        raise ShapeError(f"{where}: has shape {list(value.shape)}, but must have {list(like.shape)}")
    element = dtypes.element_of(value.dtype) if dtypes.is_supported(value.dtype) else None
    if element is None or dtypes.NARROW.get(element, element) != dtypes.NARROW.get(like.dtype, like.dtype):
        raise ShapeError(f"{where}: has dtype {dtypes.name_of(value.dtype)}, but must be {like.dtype}")
    array = dtypes.to_numpy(value)
    if array.itemsize > like.itemsize and dtypes.narrowed(array) is None:
        raise ShapeError(f"{where}: has values that do not fit into {like.dtype}")
    return np.array(array, like.dtype, order="C")
