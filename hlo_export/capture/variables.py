"""Carrying Python's values from call to call: numbers, flags, and tensors that start as None or in a list.

Numbers and tensors travel in state tensors. All else about the carried places, such as which are None, how
long a list is and what a flag says, is their layout. The state `phase` tells which layout they have, and a
call starts with a branch on it.
"""

import collections
import dataclasses
import enum
import re
import sys
import types
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from hlo_export.capture.places import ABSENT, PLAIN, Route, entries, name_of, refill
from hlo_export.capture.snapshot import Snapshot
from hlo_export.capture.tracing import keys, reals
from hlo_export.capture.tracing.numbers import kind_of
from hlo_export.capture.tracing.signals import NewState, Signal
from hlo_export.capture.tracing.tracer import Tracer
from hlo_export.capture.tracing.unknown import Unknown
from lowering.aten.internals import pytree
from lowering.aten.refs import Ref
from lowering.ir import Graph, Tensor, dtypes
from shape_inference import DimRange, Size, evaluate, le, names_in
from shape_inference.dims import LONGEST_AXIS

PHASE = "phase"
_MOST_LAYOUTS = 8
_MOST_WIDENINGS = 8
_LARGE = 1 << 40
_CONSTANTS = (*PLAIN, enum.Enum, torch.dtype, torch.device)
_CHANGED_IN_PLACE = (list, dict, collections.deque)


class CannotCarry(Signal):
    def __init__(self, route: Route, reason: str) -> None:
        super().__init__()
        self.route = route
        self.reason = reason


@dataclasses.dataclass(frozen=True)
class Slot:
    """One state tensor."""

    name: str
    kind: Any  # int, float, or a tensor's dtype
    shape: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class Constant:
    key: Any  # which tells it from any other, as `==` would not tell True from 1.0
    value: Any = dataclasses.field(compare=False)


Layout = tuple[tuple[Any, tuple[Slot | Constant, ...]], ...]  # a pytree spec and its leaves, for each place


class Variables:
    def __init__(self, snapshot: Snapshot, routes: Sequence[Route] = ()) -> None:
        self._snapshot = snapshot
        self.routes = list(routes)
        self._names: dict[Slot, str] = {}
        self.initial: dict[str, np.ndarray] = {}  # by the state's name
        self._ranges: dict[tuple[int, Slot], tuple[int | None, int | None]] = {}  # of each layout's ints
        self._symbols: dict[Slot, str] = {}  # of the ints, in the running trace
        self._widenings: collections.Counter[tuple[int, Slot]] = collections.Counter()
        self._refilled: dict[Route, Any] = {}  # the model's own containers, which hold the state
        self._replaced: set[Route] = set()  # the places whose containers part from others that share them
        self._shares_memory = False
        self._is_written = False
        self._refs: dict[Slot, Ref] = {}  # of the tensors, in the running trace
        self._written: set[str] = set()  # the slots that some call changes in place
        self._lenders: set[tuple[Route, str, str]] = set()  # a slot, and a tensor of the model that it can be
        self.revision = 0  # of the layouts and ranges
        layout, values = self._described(None)
        self._layouts = [layout]
        for slot, value in values.items():
            self._add(slot, value)
            if slot.kind is int:
                self._ranges[0, slot] = value, value

    def decide_a_shape(self, graph: Graph) -> bool:
        """Whether a shape in `graph` depends on one of the carried ints."""
        sizes = (size for op in graph.ops for x in op.results for size in x.shape)
        return not names_in(*sizes).isdisjoint(self._symbols.values())

    def stays_empty(self, route: Route) -> bool:
        """Whether `route` is carried, and yet no call has put anything there."""
        forms = [dict(zip(self.routes, layout, strict=True)).get(route) for layout in self._layouts]
        return all(form is not None and form[1] == (Constant(id(ABSENT), ABSENT),) for form in forms)

    # Describing what the places hold

    def _value_at(self, route: Route) -> Any:
        """A class's attribute is the first value of an instance's."""
        value, holder = self._snapshot.at(route), self._snapshot.at(route[:-1])
        if value is ABSENT and isinstance(route[-1], str) and not isinstance(holder, dict):
            return getattr(type(holder), route[-1], ABSENT)
        return value

    def _described(self, tracer: Tracer | None) -> tuple[Layout, dict[Slot, Any]]:
        layout, values = [], {}
        for route in self.routes:
            named, spec = _named_leaves(route, self._value_at(route), tracer)
            leaves = []
            for name, leaf in named:
                leaves.append(part := self._part(tracer, route, name, leaf))
                if isinstance(part, Slot):
                    values[part] = leaf
            layout.append((spec, tuple(leaves)))
        return tuple(layout), values

    def _part(self, tracer: Tracer | None, route: Route, name: str, leaf: Any) -> Slot | Constant:
        if isinstance(leaf, torch.Tensor):
            shape = tracer.read(leaf).shape if tracer else leaf.shape
            sizes = tuple(tracer.b.settled(size) if tracer else size for size in shape)
            if not all(isinstance(size, int) for size in sizes):
                raise CannotCarry(route, "its shape depends on the inputs")
            return Slot(name, leaf.dtype, sizes)
        if kind_of(leaf) in (int, float):
            return Slot(name, kind_of(leaf))
        if isinstance(leaf, np.float64):
            return Slot(name, float)
        if isinstance(leaf, torch.SymBool):
            leaf = bool(leaf)
        if isinstance(leaf, _CONSTANTS) and not (tracer and tracer.texts.is_unresolved(leaf)):
            return Constant((type(leaf), repr(leaf)), leaf)
        if isinstance(leaf, Unknown):
            leaf.read()
        is_unchanging = self._snapshot.has(leaf) and not self._snapshot.has_changed_within(leaf)
        if leaf is ABSENT or is_unchanging or _is_a_named_function(leaf):
            return Constant(id(leaf), leaf)
        if _has_symbolic_keys(tracer, leaf):
            raise CannotCarry(route, "its keys depend on the inputs")
        raise CannotCarry(route, f"it holds a value of the type {type(leaf).__name__}")

    def _add(self, slot: Slot, value: Any = None) -> None:
        name = slot.name
        while name in (*self.initial, PHASE):
            name += "_"
        self._names[slot] = name
        if slot.kind is float:
            self.initial[name] = reals.float_to_array(float(value or 0.0))
        elif slot.kind is int:
            self.initial[name] = np.array(value or 0, np.int64)
        else:
            tensor = torch.zeros(slot.shape, dtype=slot.kind) if value is None else value.detach().clone()
            self.initial[name] = dtypes.to_numpy(tensor.contiguous())

    # One call

    def load(self, tracer: Tracer) -> dict[str, Tensor]:
        """Put stand-ins for the state in the model's places. Return the state's parameters, by name."""
        b = tracer.b
        parameters = {name: b.parameter(array.dtype, array.shape) for name, array in self.initial.items()}
        index = 0
        if PHASE in parameters:
            dim = DimRange(b.sizes.fresh_name(PHASE), 0, len(self._layouts) - 1)
            index = b.static(b.bind_size(parameters[PHASE], dim), "")
        for route, (spec, leaves) in zip(self.routes, self._layouts[index], strict=True):
            values = [
                self._stand_in(tracer, index, part, parameters[self._names[part]])
                if isinstance(part, Slot)
                else part.value
                for part in leaves
            ]
            self._put(route, pytree.tree_unflatten(values, spec))
        return parameters

    def _stand_in(self, tracer: Tracer, index: int, slot: Slot, parameter: Tensor) -> Any:
        b = tracer.b
        if slot.kind is float:
            return reals.loaded_float(tracer, parameter)
        if slot.kind is not int:
            tracer.memory.variables.append(ref := Ref(parameter))
            self._refs[slot] = ref
            return tracer.wrap(ref, created_at=0)
        low, high = self._ranges[index, slot]
        if low is not None and low == high:
            return low
        name = b.sizes.fresh_name("state_" + re.sub(r"\W", "_", slot.name, flags=re.ASCII))
        self._symbols[slot] = name
        return tracer.number(b.bind_size(parameter, DimRange(name, low, high)))

    def _put(self, route: Route, value: Any) -> None:
        """A container keeps its identity, since others may refer to it, unless the model replaces it."""
        old = self._snapshot.at(route)
        if type(old) is type(value) and isinstance(old, _CHANGED_IN_PLACE) and route not in self._replaced:
            refill(old, entries(value))
            self._refilled[route] = old
        else:
            self._snapshot.put(route, value)

    def store(self, tracer: Tracer, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the new state. Raises `NewState` if the places hold something that it has no room for."""
        b = tracer.b
        for route, container in self._refilled.items():
            if self._snapshot.is_shared(container) and self._snapshot.at(route) is not container:
                self._replaced.add(route)
                del self._refilled[route]
                self.revision += 1
                raise NewState
        layout, values = self._described(tracer)
        is_new = layout not in self._layouts
        if is_new:
            self._add_layout(layout, values)
        index = self._layouts.index(layout)
        sizes = {slot: tracer.lowered(value) for slot, value in values.items() if slot.kind is int}
        if any([self._widen(tracer, (index, slot), size) for slot, size in sizes.items()]) or is_new:  # noqa: C419
            self.revision += 1
            raise NewState
        self._check_sharing(tracer, values)
        state = dict(parameters)
        for slot, value in values.items():
            name = self._names[slot]
            if slot.kind is float:
                state[name] = reals.stored_float(tracer, value)
            elif slot.kind is int:
                self._check_room(tracer, index, slot, sizes[slot])
                state[name] = b.tensor(sizes[slot], torch.int64)
            else:
                state[name] = b.apply("reshape", [tracer.read(value)], shape=slot.shape)
        if PHASE in state:
            state[PHASE] = b.constant(index, torch.int64)
        return state

    def _add_layout(self, layout: Layout, slots: Collection[Slot]) -> None:
        if len(self._layouts) == _MOST_LAYOUTS:
            changed = zip(self.routes, layout, self._layouts[0], strict=True)
            route = next(route for route, new, first in changed if new != first)
            raise CannotCarry(route, f"it takes over {_MOST_LAYOUTS} forms, as a list that grows does")
        self._layouts.append(layout)
        self.initial.setdefault(PHASE, np.zeros((), np.int64))
        for slot in slots:
            if slot not in self._names:
                self._add(slot)

    def _widen(self, tracer: Tracer, key: tuple[int, Slot], size: Size) -> bool:
        """Make the range of an int hold `size`, and return whether it grew. In the end it is open."""
        is_new = key not in self._ranges
        low, high = self._ranges.get(key, (None, None))
        domain = tracer.b.domain
        is_below = is_new or (low is not None and not domain.proves(le(low, size)))
        is_above = is_new or (high is not None and not domain.proves(le(size, high)))
        if not (is_below or is_above):
            return False
        self._widenings[key] += 1
        least, most = domain.bounds(size) if self._widenings[key] <= _MOST_WIDENINGS else (None, None)
        if is_below:
            low = least if least is not None and least > -LONGEST_AXIS else None
        if is_above:
            high = most if most is not None and most < LONGEST_AXIS else None
        self._ranges[key] = low, high
        return True

    def _check_room(self, tracer: Tracer, index: int, slot: Slot, size: Size) -> None:
        """An int that is added to stays within 64 bits in practice, but not one that is multiplied."""
        if None not in self._ranges[index, slot] or slot not in self._symbols or isinstance(size, int):
            return
        point = {**tracer.b.usual_point(), self._symbols[slot]: _LARGE}
        if abs(evaluate(size, point)) > 1.5 * _LARGE:
            route = next(route for route in self.routes if slot.name.startswith(name_of(route)))
            raise CannotCarry(route, "it is an int that would outgrow 64 bits")

    def note_lenders(self, tracer: Tracer, owners: Mapping[Ref, str], written: Collection[str]) -> None:
        """A place that is given one of the model's own tensors stays alike only if neither is written."""
        self._written.update(slot.name for slot, ref in self._refs.items() if ref.written)
        for route in self.routes:
            for name, leaf in _named_leaves(route, self._value_at(route), tracer)[0]:
                if isinstance(leaf, torch.Tensor) and (
                    owner := owners.get(tracer.traced(leaf).content.ref.root)
                ):
                    self._lenders.add((route, name, owner))
        for route, name, owner in self._lenders:
            if name in self._written or owner in written:
                raise CannotCarry(route, f"it can be the same tensor as {owner}, and one is changed in place")

    def _check_sharing(self, tracer: Tracer, values: Mapping[Slot, Any]) -> None:
        """State travels by value, so two places with one tensor stay alike only if it is never written."""
        roots = [tracer.traced(x).content.ref.root for x in values.values() if isinstance(x, torch.Tensor)]
        self._shares_memory |= len(set(roots)) < len(roots)
        self._is_written |= any(ref.written for ref in tracer.memory.variables)
        if self._shares_memory and self._is_written:
            raise CannotCarry(self.routes[0], "two places share a tensor that is changed in place")


def _named_leaves(route: Route, value: Any, tracer: Tracer | None) -> tuple[list[tuple[str, Any]], Any]:
    paths, spec = pytree.tree_flatten_with_path(value, is_leaf=lambda x: _has_symbolic_keys(tracer, x))
    suffixes = (re.sub(r"\W+", ".", pytree.keystr(path)).rstrip(".") for path, _ in paths)
    return [(name_of(route) + suffix, leaf) for suffix, (_, leaf) in zip(suffixes, paths, strict=True)], spec


def _is_a_named_function(value: Any) -> bool:
    """Whether it is one such as `torch.relu`, which is the same object in each call."""
    return isinstance(value, types.BuiltinFunctionType | types.FunctionType) and value is getattr(
        sys.modules.get(value.__module__), value.__name__, None
    )


def _has_symbolic_keys(tracer: Tracer | None, value: Any) -> bool:
    return bool(tracer and isinstance(value, dict) and any(keys.is_symbolic(tracer, key) for key in value))
