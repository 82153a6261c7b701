"""A model as it was at its export, so that it can be traced again, or run, after it has moved on."""

import contextlib
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from hlo_export.capture.eager import MODEL_LOCK
from hlo_export.capture.internals import MODULE_TABLES
from hlo_export.capture.places import (
    ABSENT,
    PLAIN,
    SEQUENCES,
    Globals,
    Route,
    assign,
    entries,
    name_of,
    refill,
)
from hlo_export.capture.snapshot import Snapshot
from hlo_export.capture.weights import SharedWeights
from lowering.aten.internals import storage_id
from lowering.ir import Module, dtypes

_ALL = object()  # the key of a container's contents as a whole


@dataclass(frozen=True)
class Setting:
    """What a place held at one export."""

    name: str
    holder: Any
    key: Any
    value: Any

    @property
    def can_be_assigned(self) -> bool:
        return self.key is not _ALL


@dataclass
class Places:
    """A set of places, by their holders' identities, which are the same from every root."""

    keys: dict[int, set[Hashable]] = field(default_factory=dict)

    def add(self, holder: Any, key: Hashable = _ALL) -> None:
        self.keys.setdefault(_identity(holder), set()).add(key)

    def add_route(self, snapshot: Snapshot, route: Route) -> None:
        """A call may also replace a container that leads to the place, or change one that lies in it."""
        for length in reversed(range(len(route))):
            holder = snapshot.at(route[:length])
            is_table = length > 0 and route[length - 1] in MODULE_TABLES
            if snapshot.has(holder):
                self.add(holder, route[length])
            if is_table and isinstance(owner := snapshot.at(route[: length - 1]), torch.jit.ScriptModule):
                self.add(owner, route[length])  # whose tables last only as long as the snapshot
            if is_table or isinstance(holder, torch.nn.Module | Globals):
                break
        for holder in snapshot.holders_within(route):
            self.add(holder)

    def has(self, holder: Any, key: Hashable) -> bool:
        keys = self.keys.get(_identity(holder), set())
        return bool(keys) and (key is _ALL or key in keys or _ALL in keys)


def _identity(holder: Any) -> int:
    return id(holder.scope if isinstance(holder, Globals) else holder)


@dataclass(eq=False)
class Record:
    """It keeps alive all that it knows by identity."""

    root: Any = None  # what the names start from
    holders: list[tuple[Route, Any, Mapping[Any, Any]]] = field(default_factory=list)  # with their entries
    values: dict[str, tuple[torch.Tensor, np.ndarray]] = field(default_factory=dict)
    used: Collection[str] = ()  # the tensors that some call reads or writes
    written: Collection[str] = ()  # those that it changes
    in_variables: Collection[str] = ()  # those of them whose place can come to hold anything else
    changed: Places = field(default_factory=Places)  # by any call, whether or not that matters
    carried: Places = field(default_factory=Places)  # those that hold the state

    def note_holders(self, snapshot: Snapshot) -> None:
        """The snapshot is closed, so that the model is as its user has it."""
        self.holders = [(route, holder, dict(entries(holder))) for route, holder in snapshot.own_holders()]
        for route in map(snapshot.route_of, self.written):
            if snapshot.at(route) is ABSENT:  # an optimiser's state, which its first step will put there
                self.carried.add_route(snapshot, route)
                self.changed.add_route(snapshot, route)

    def reaches_changes_of(self, other: "Record") -> bool:
        """Whether a call of this export might see what one of the other does."""
        written = {storage_id(other.values[name][0]) for name in other.written}
        if any(storage_id(self.values[name][0]) in written for name in self.used):
            return True
        for _, holder, _ in self.holders:
            keys = other.changed.keys.get(_identity(holder), set())
            if keys and (not isinstance(holder, Globals) or not keys.isdisjoint(holder.names)):
                return True
        return False

    def differences(self) -> Iterator[Setting]:
        """Yield the places that hold something else now."""
        for route, holder, saved in self.holders:
            now = entries(holder)
            keys = [
                key for key in {**saved, **now} if not _is_same(saved.get(key, ABSENT), now.get(key, ABSENT))
            ]
            if keys and isinstance(holder, (set, *SEQUENCES)):
                yield Setting(name_of(route), holder, _ALL, saved)
            else:
                yield from (
                    Setting(name_of((*route, key)), holder, key, saved.get(key, ABSENT)) for key in keys
                )

    def other_values(self, names: Iterable[str]) -> list[str]:
        """Return those of these tensors that have other values now."""
        return [name for name in names if not _holds(*self.values[name])]

    @contextlib.contextmanager
    def rewound(self, only_state: bool = False) -> Iterator[None]:
        """Put the model back as it was at the export, for a while."""
        with MODEL_LOCK, contextlib.ExitStack() as undo:
            for setting in list(self.differences()) if self.carried.keys or not only_state else ():
                holder = setting.holder
                if not only_state or self.carried.has(holder, setting.key):
                    undo.callback(refill, holder, dict(entries(holder)))
                    if setting.can_be_assigned:
                        put(holder, setting.key, setting.value)
                    else:
                        refill(holder, setting.value)
            undo.enter_context(self.with_values(self.written if only_state else self.values))
            yield

    @contextlib.contextmanager
    def with_values(self, names: Iterable[str]) -> Iterator[None]:
        """Give these tensors their values at the export, for a while."""
        with contextlib.ExitStack() as undo:
            for name in self.other_values(names):
                undo.enter_context(_holding(*self.values[name]))
            yield


class Export(NamedTuple):
    """What a capture gives for one request."""

    request: Any  # a `Request` or a `ProgramRequest`
    module: Module
    shared: SharedWeights
    record: Record


def put(holder: Any, key: Any, value: Any) -> None:
    if value is not ABSENT or key in entries(holder):
        assign(holder, key, value)


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) in PLAIN and repr(first) == repr(second))


def _holds(x: torch.Tensor, array: np.ndarray) -> bool:
    if x.is_meta or not dtypes.is_supported(x.dtype):
        return False
    now = dtypes.to_numpy(x)
    if (now.dtype, now.shape) != (array.dtype, array.shape):
        return False
    return now.ctypes.data == array.ctypes.data or now.tobytes() == array.tobytes()


@contextlib.contextmanager
def _holding(x: torch.Tensor, array: np.ndarray) -> Iterator[None]:
    """Where it can, it writes in place, so that the views of `x` follow."""
    data, wanted = x.data, dtypes.to_torch(array.copy())
    in_place = (data.dtype, data.shape) == (wanted.dtype, wanted.shape) and 0 not in data.stride()
    with torch.inference_mode(data.is_inference()):
        present = data.clone() if in_place else None
        if in_place:
            data.copy_(wanted)
        else:
            x.data = wanted
    try:
        yield
    finally:
        with torch.inference_mode(data.is_inference()):
            if present is not None:
                data.copy_(present)
            x.data = data
