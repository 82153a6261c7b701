"""All that a model can reach and `forward` may change, as it was before a call."""

import collections
import contextlib
import operator
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from hlo_export.capture import gradients, optimizers
from hlo_export.capture.internals import MODULE_TABLES, without_torch_function
from hlo_export.capture.places import (
    ABSENT,
    ATOMS,
    BUFFERS,
    DICTS,
    MEMOISED,
    PLAIN,
    SEQUENCES,
    Globals,
    Place,
    Route,
    TensorKey,
    assign,
    attributes_of,
    children,
    entries,
    globals_of,
    is_a,
    is_builtin_iterator,
    is_plain_key,
    is_the_users_class,
    leads_through,
    name_of,
    refill,
)
from hlo_export.capture.torchscript.modules import SCRIPTED, scripts_taken
from hlo_export.capture.tracing import randomness
from hlo_export.capture.tracing.instrumentation import is_instrumented
from hlo_export.capture.tracing.unknown import UnknownIterator
from lowering.aten.internals import outside_modes


@dataclass(frozen=True)
class Contents:
    """What a container held after a call that changed its length or its keys, or the values of an array."""

    value: Any  # a copy


@dataclass(frozen=True, eq=False)
class _Root:
    """The first key of a route that does not start at the model."""

    value: Any


class Snapshot:
    """Which object is where. It does not cover the tensors' values."""

    def __init__(
        self, model: Any, within: "Snapshot | None" = None, with_libraries: bool = True, as_is: bool = False
    ) -> None:
        """It also covers the globals of the one that it is `within`. An outermost one must be closed.

        Until then the model's TorchScript runs as Python, unless it is to run `as_is`.
        """
        self._is_outermost = within is None
        self._covers_gradients = with_libraries  # a joined submodule, which has neither, runs no autograd
        self._hidden: list[tuple[Route, Any]] = []  # the iterators, which a call must not advance
        self._model = model
        self._saved: dict[int, tuple[Any, dict[Any, Any]]] = {}  # each holder with its entries, by its id
        self._routes: dict[int, list[Route]] = {}  # all that lead to each
        self._buffers: list[tuple[Any, Any]] = []  # each with a copy
        self._memoised: list[Any] = []  # the functions under `lru_cache` that have cached nothing yet
        self._roots: list[_Root] = []
        self._tensor_routes: dict[str, Route] = {}
        self.tensors: dict[str, torch.Tensor] = {}  # parameters and buffers come first
        self._names: dict[int, str] = {}  # the first of each, by its id
        self._leaves: list[torch.Tensor] = []  # those that autograd's graph does not lead on from
        self._preparations = contextlib.ExitStack()
        self.iterators: list[Any] = []
        self._states = [(each, randomness.state_of(each)) for each in randomness.default_generators()]
        self._next_hook = RemovableHandle.next_id  # so that each trace gives a new hook the same key
        self._scripts = None
        try:
            if within is None:
                self._scripts = self._preparations.enter_context(scripts_taken(self._add_scope, as_is))
            known = list(self._scripts.found) if self._scripts else []
            self._walk((), model)
            for scope in known:
                self._add_scope(scope)
        except BaseException:
            self._preparations.close()
            raise
        if within is None and is_a(model, types.FunctionType):  # its model may be a global
            self._add_root(_Root(globals_of(model.__code__, model.__globals__)))
        for root in within._roots if within else ():
            if with_libraries or not root.value.is_library:
                self._add_root(root)

    @property
    def generators(self) -> list[Any]:
        return [generator for generator, _ in self._states]

    def named_modules(self) -> list[tuple[str, torch.nn.Module]]:
        holders = (holder for holder, _ in self._saved.values())
        return [(name_of(self._routes[id(each)][0]), each) for each in holders if is_a(each, torch.nn.Module)]

    @property
    def root(self) -> Any:
        return self._model

    def own_holders(self) -> Iterator[tuple[Route, Any]]:
        """Yield each holder with its first route, but for those that only a library's globals lead to."""
        for holder, _ in self._saved.values():
            route = self._routes[id(holder)][0]
            if not (route and isinstance(route[0], _Root) and route[0].value.is_library):
                yield route, holder

    def holders_within(self, place: Route) -> Iterator[Any]:
        """Yield the containers in a place, short of the modules and classes that those refer to."""
        pending, seen = [self.at(place)], set()
        while pending:
            each = pending.pop()
            if id(each) in self._saved and id(each) not in seen and not is_a(each, (torch.nn.Module, type)):
                seen.add(id(each))
                yield each
                pending += entries(each).values()

    def add_globals(self, frame: types.FrameType) -> None:
        """Cover the globals that a function names, which is about to run for the first time."""
        named = globals_of(frame.f_code, frame.f_globals)
        if named.is_library and not is_instrumented(frame.f_code):
            return  # a library sets itself up in its first call, which must not be undone
        if named.entries() or not named.is_library:
            self._add_root(_Root(named))

    def _add_scope(self, scope: dict[str, Any]) -> None:
        self._add_root(_Root(Globals(scope, scope, is_library=False)))

    def _add_root(self, root: _Root) -> None:
        self._roots.append(root)
        self._walk((root,), root.value)

    def _walk(self, start: Route, first: Any) -> None:
        later: collections.deque[tuple[Route, Any]] = collections.deque()
        pending: list[tuple[Route, Any]] = [(start, first)]
        while pending or later:
            route, value = pending.pop() if pending else later.popleft()
            if self._scripts is not None and is_a(value, SCRIPTED):
                value = self._scripts.opened(value)
            if is_a(value, torch.Tensor):
                self._add_tensor(route, value)
            elif id(value) in self._routes:
                self._routes[id(value)].append(route)
                if is_builtin_iterator(value):  # this way to it has yet to be hidden
                    self.iterators.append(value)
                continue
            else:
                self._add_holder(route, value)
            if type(value) in DICTS and not value:  # a module has a dozen empty tables of hooks
                continue
            is_table = bool(route) and route[-1] in MODULE_TABLES
            for key, child in reversed(children(value).items()):  # type: ignore[call-overload]
                if not is_a(child, ATOMS):
                    is_first = is_table or key in MODULE_TABLES or is_a(value, torch.Tensor)
                    (pending if is_first else later).append(((*route, self._named(key)), child))
        while self._is_outermost and self.iterators:
            self._hide(self.iterators.pop())

    def _named(self, key: Any) -> Any:
        if type(key) is not TensorKey:
            return key
        return TensorKey(key.identity, key.tensor, self._names.get(key.identity, ""))

    def _hide(self, iterator: Any) -> None:
        """No iterator can be put back as it was, so one of unknown items takes its place."""
        for route in self._routes[id(iterator)]:
            if self.at(route) is iterator and self.put(route, UnknownIterator(name_of(route))):
                self._hidden.append((route, iterator))
            for length in range(len(route)):
                holder = self.at(route[:length])
                if id(holder) in self._saved:
                    self._saved[id(holder)] = holder, dict(entries(holder))
        for holder, saved in self._saved.values():
            if is_a(holder, Globals):  # a route makes its own view of those, which is not the saved one
                saved.update({key: holder.scope.get(key, x) for key, x in saved.items() if x is iterator})

    def close(self) -> None:
        self.restore()
        for route, iterator in self._hidden:
            self.put(route, iterator)
        self._preparations.close()

    def _add_holder(self, route: Route, value: Any) -> None:
        if self._is_outermost and is_a(value, torch.optim.Optimizer):
            holders = [self.at(route[:length]) for length in range(len(route))]
            name = name_of(route).rpartition(".")[2]
            self._preparations.enter_context(optimizers.prepared(value, name, holders))
        self._routes[id(value)] = [route]
        self._saved[id(value)] = value, dict(entries(value))
        if type(value) in DICTS:
            return
        if is_a(value, BUFFERS):
            if not is_a(value, np.ndarray) or (value.flags.writeable and not value.dtype.hasobject):
                self._buffers.append((value, value[:] if not is_a(value, np.ndarray) else value.copy()))
        elif is_a(value, randomness.GENERATORS):
            if (state := randomness.state_of(value)) is not None:
                self._states.append((value, state))
        elif is_a(value, MEMOISED) and not value.cache_info().currsize:
            self._memoised.append(value)
        elif is_builtin_iterator(value):
            self.iterators.append(value)

    def _add_tensor(self, route: Route, tensor: torch.Tensor) -> None:
        if (
            len(route) == 2
            and isinstance(route[0], _Root)
            and any(x is tensor for x in self.tensors.values())
        ):
            return  # a global that another function names too
        name = name_of(route)
        while name in self.tensors:
            name += "_"
        self.tensors[name] = tensor
        self._tensor_routes[name] = route
        self._names.setdefault(id(tensor), name)
        if self._covers_gradients and id(tensor) not in self._routes:
            self._routes[id(tensor)] = [route]
            self._saved[id(tensor)] = tensor, gradients.entries_of(tensor)
            with without_torch_function():
                self._leaves += [tensor] if tensor.grad_fn is None else []

    def array_under(self, x: torch.Tensor) -> Any:
        """Return the model's NumPy array that shares the memory of `x`, as after `from_numpy`, or None."""
        if not self._buffers or x.device.type != "cpu":
            return None
        with outside_modes():
            memory = torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage()).numpy()
        return next((buffer for buffer, _ in self._buffers if np.may_share_memory(buffer, memory)), None)

    # Places

    def route_of(self, name: str) -> Route:
        """Return the route of one of `tensors`."""
        return self._tensor_routes[name]

    def current(self, name: str) -> Any:
        """Return what is now in the place of one of `tensors`."""
        return self.at(self._tensor_routes[name])

    def at(self, route: Route) -> Any:
        value: Any = self._model
        for key in route:
            if isinstance(key, _Root):
                value = key.value
            elif is_a(value, torch.Tensor):
                value = {**entries(value), **children(value)}.get(key, ABSENT)
            else:
                value = attributes_of(value) if key == "__dict__" else children(value).get(key, ABSENT)
        return value

    def put(self, route: Route, value: Any) -> bool:
        """Assign to a place. Return False if it takes no assignment, like a partial's argument."""
        holder, key = self.at(route[:-1]), route[-1]
        if isinstance(holder, tuple):
            items = [value if i == key else item for i, item in enumerate(holder)]
            return self.put(route[:-1], getattr(type(holder), "_make", type(holder))(items))
        if isinstance(holder, torch.Tensor) and not gradients.takes(key, value):
            return False
        if key not in entries(holder):
            if key in children(holder) and key != "forward":
                return False
            if value is ABSENT:
                return True
        assign(holder, key, value)
        return True

    def has(self, value: Any) -> bool:
        """Whether `value` is one of the objects that were there before the call, and can change."""
        return id(value) in self._saved and not isinstance(value, tuple)

    def is_shared(self, value: Any) -> bool:
        """Whether several places held it before the call. A global has a route for each function."""
        places = set()
        for route in self._routes.get(id(value), ()):
            holder = self.at(route[:-1])
            places.add((id(holder.scope if isinstance(holder, Globals) else holder), route[-1:]))
        return len(places) > 1

    # Changes

    def has_changed_within(self, value: Any) -> bool:
        """Whether one of the objects that it `has`, or anything in that, is not as it was."""
        changed = [holder for holder, _ in (*self._changed(), *self._changed_buffers())]
        routes = (self._routes[id(holder)][0] for holder in changed)
        return any(leads_through(route, place) for route in routes for place in self._routes[id(value)])

    def _changed(self) -> Iterator[tuple[Any, dict[Any, Any]]]:
        for holder, saved in self._saved.values():
            now = holder if type(holder) in DICTS and not saved else entries(holder)
            if len(now) != len(saved):
                yield holder, saved
            elif saved:
                has_same_values = all(map(operator.is_, now.values(), saved.values()))
                has_same_keys = all(map(operator.is_, now, saved)) or all(map(_is_same_key, now, saved))
                if not (has_same_values and has_same_keys):
                    yield holder, saved

    def _changed_buffers(self) -> list[tuple[Any, Any]]:
        return [(buffer, old) for buffer, old in self._buffers if _bytes_of(buffer) != _bytes_of(old)]

    def changed_places(self) -> list[Place] | None:
        """Return the places that hold another object now, or None if anything else may have changed."""
        if self.iterators or self._changed_buffers():
            return None
        if any(randomness.state_of(generator) != state for generator, state in self._states):
            return None
        places = []
        for holder, saved in self._changed():
            if isinstance(holder, SEQUENCES):
                if len(holder) < (getattr(holder, "maxlen", None) or 0):  # it will drop items later on
                    return None
                places.append(Place(holder))
                continue
            now = entries(holder)
            new_keys = list(now)[len(saved) :]
            if isinstance(holder, set) or len(now) < len(saved) or not all(map(_is_same_key, now, saved)):
                return None
            if not all(map(is_plain_key, new_keys)):
                return None
            places += [
                Place(holder, key) for key, value in now.items() if value is not saved.get(key, ABSENT)
            ]
        return places

    def before(self, place: Place) -> Any:
        return place.among(self._saved[id(place.holder)][1])

    def changes(self) -> dict[Route, Any]:
        """Return the new value in each place that has one, or `Contents` for a container as a whole."""
        found: dict[Route, Any] = {}
        places: set[tuple[int, Any]] = set()  # a global has a route for each function that names it
        for holder, saved in self._changed():
            route = next((each for each in self._routes[id(holder)] if self._leads_to(each, holder)), None)
            if route is None:  # it was replaced too, which its own holder shows
                continue
            own: dict[Route, Any] = {}
            self._compare(route, saved, holder, own, in_place=True)
            if isinstance(holder, Globals):
                own = {
                    each: x for each, x in own.items() if (id(holder.scope), each[len(route) :]) not in places
                }
                places.update((id(holder.scope), each[len(route) :]) for each in own)
            found |= own
        for buffer, _ in self._changed_buffers():
            found |= dict.fromkeys(self._routes[id(buffer)], Contents(np.array(buffer)))
        return found

    def _leads_to(self, route: Route, holder: Any) -> bool:
        return isinstance(holder, Globals) or self.at(route) is holder

    def _compare(
        self, route: Route, old: Mapping[Any, Any], holder: Any, found: dict[Route, Any], in_place: bool
    ) -> None:
        new = entries(holder)
        has_other_form = not all(map(is_plain_key, new))
        if isinstance(holder, set) or (isinstance(holder, (tuple, *SEQUENCES)) and len(new) != len(old)):
            has_other_form = True
        elif has_other_form and not isinstance(holder, dict):  # the name of an attribute depends on a size
            route, holder = (*route, "__dict__"), attributes_of(holder)
        elif isinstance(holder, dict) and not has_other_form:
            has_other_form = _is_reordered(old, new)
        if has_other_form or (not in_place and old.keys() != new.keys()):
            found[route] = Contents(holder.copy()) if in_place else holder
            return
        for key in map(self._named, {**old, **new}):
            before, after = old.get(key, ABSENT), new.get(key, ABSENT)
            if before is ABSENT and not isinstance(holder, dict | Globals | type):
                before = getattr(type(holder), key, ABSENT) if isinstance(after, PLAIN) else ABSENT
            if before is after:
                continue
            if self._is_a_record(before, after):
                self._compare((*route, key), self._saved[id(before)][1], after, found, in_place=False)
            elif not (
                type(before) is type(after) and isinstance(before, PLAIN) and repr(before) == repr(after)
            ):
                found[*route, key] = after

    def _is_a_record(self, old: Any, new: Any) -> bool:
        """Whether to replace `old` by `new` is the same as to replace its entries."""
        kind = type(old)
        if kind is not type(new) or id(old) not in self._saved:
            return False
        if kind is tuple:
            return True
        is_plain_object = kind is types.SimpleNamespace or (
            kind.__base__ is object and is_the_users_class(kind)
        )
        if not (kind in (list, dict) or is_plain_object) or self.is_shared(old) or self.has(new):
            return False
        return not any(each is old for each in reachable(new, self))

    def restore(self) -> None:
        with without_torch_function():
            for x in self._leaves:
                gradients.forget_history(x)
        for holder, saved in list(self._changed()):
            refill(holder, saved)
        for buffer, old in self._changed_buffers():
            buffer[... if isinstance(buffer, np.ndarray) else slice(None)] = old
        for generator, state in self._states:
            randomness.set_state(generator, state)
        RemovableHandle.next_id = self._next_hook
        for function in self._memoised:
            function.cache_clear()


def _is_reordered(old: Mapping[Any, Any], new: Mapping[Any, Any]) -> bool:
    return [key for key in old if key in new] != [key for key in new if key in old]


def _is_same_key(new: Any, old: Any) -> bool:
    """Comparing a stand-in would be a test of the path."""
    return new is old or (is_plain_key(new) and is_plain_key(old) and new == old)


def _bytes_of(buffer: Any) -> bytes:
    return buffer.tobytes() if isinstance(buffer, np.ndarray) else bytes(buffer)


def reachable(value: Any, snapshot: Snapshot) -> Iterator[Any]:
    """Yield `value` and all that it refers to, keys included, short of what was there before the call."""
    seen: dict[int, Any] = {}
    pending = [value.value if isinstance(value, Contents) else value]
    while pending:
        each = pending.pop()
        if isinstance(each, (*ATOMS, torch.Tensor)) or snapshot.has(each):
            yield each
        elif id(each) not in seen:
            seen[id(each)] = each
            yield each
            if not isinstance(each, type | Globals):
                pending += children(each).values()
                pending += each if isinstance(each, dict | frozenset) else ()
