"""All that a model can reach and `forward` may change, as it was before a call.

The walk follows whatever an object refers to, so it passes through partials, bound methods, closures and
default arguments. It can assign to attributes, slots, items, cells, class attributes and globals.
"""

import array
import collections
import contextlib
import dataclasses
import functools
import gc
import io
import operator
import sys
import types
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from hlo_export.capture.internals import MODULE_TABLES, TRACING_PACKAGES, inner_tensors
from hlo_export.capture.tracing import randomness
from hlo_export.capture.tracing.frames import is_installed, is_model_file, is_the_users
from hlo_export.capture.tracing.instrumentation import is_instrumented
from hlo_export.capture.tracing.text import TOKEN
from hlo_export.capture.tracing.unknown import Unknown, UnknownIterator
from lowering.aten.internals import SYMBOLIC_NUMBERS, outside_modes

Route = tuple[Any, ...]  # the keys that lead from the model to a value

ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "nothing"})()
PLAIN = (type(None), bool, int, float, complex, str, bytes)
MEMOISED = type(functools.cache(len))

_ATOMS = (*PLAIN, *SYMBOLIC_NUMBERS, Unknown, np.generic, torch.dtype, torch.device, types.CodeType)
_DICTS = (dict, collections.OrderedDict)
_SEQUENCES = (list, collections.deque)
_BUFFERS = (np.ndarray, bytearray, array.array)
_LIBRARY_GLOBALS = (*_SEQUENCES, dict, set, collections.defaultdict, collections.OrderedDict, torch.Tensor)
_MACHINERY = ("hlo_export.capture", *TRACING_PACKAGES)
# The rest of the standard library holds the process's state, such as loggers and threads, not the model's.
_DATA_MODULES = (
    "argparse builtins collections functools itertools operator queue types weakref _collections _thread"
)


_by_type: Any = functools.lru_cache(1024)


@dataclass(frozen=True, eq=False)
class _Globals:
    """Those of one module that some code names."""

    scope: dict[str, Any]
    names: Collection[str]
    is_library: bool  # whose other globals are its own business, such as a flag that it is set up

    def entries(self) -> dict[str, Any]:
        found = {name: self.scope[name] for name in self.names if name in self.scope}
        if self.is_library:
            return {name: value for name, value in found.items() if type(value) in _LIBRARY_GLOBALS}
        return found

    def children(self) -> dict[str, Any]:
        found = self.entries()
        for name, value in found.items():
            if isinstance(value, types.ModuleType):
                is_own = is_the_users(vars(value).get("__file__") or "<frozen >")
                found[name] = _Globals(vars(value), self.names, is_library=False) if is_own else None
        return found


def _globals_of(code: types.CodeType, scope: dict[str, Any]) -> _Globals:
    return _Globals(scope, code.co_names, is_installed(code.co_filename))


def _is_the_users_class(kind: type) -> bool:
    """One from a notebook or from `exec` has no file."""
    package = str(kind.__module__).partition(".")[0]
    if package in sys.stdlib_module_names and not kind.__flags__ & _IS_HEAP_TYPE:
        return False
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return is_the_users(file) if file else not kind.__flags__ & _IS_IMMUTABLE_TYPE


_IS_HEAP_TYPE, _IS_IMMUTABLE_TYPE = 1 << 9, 1 << 8


@_by_type
def _is_off_limits(kind: type) -> bool:
    if issubclass(kind, types.ModuleType | types.FrameType | io.IOBase):
        return True
    module = str(kind.__module__)
    if module.startswith(_MACHINERY):
        return not issubclass(kind, torch.nn.Module | _Globals)
    package = module.partition(".")[0]
    return package in sys.stdlib_module_names and package not in _DATA_MODULES.split()


def _is_builtin_iterator(value: Any) -> bool:
    """One that is written in Python keeps its place in attributes, as any object does."""
    method = getattr(type(value), "__next__", None)
    return (
        method is not None and not isinstance(method, types.FunctionType) and not isinstance(value, io.IOBase)
    )


@_by_type
def _slots(holder_type: type) -> dict[str, Any]:
    kinds = (kind for kind in holder_type.__mro__ if "__slots__" in vars(kind))
    members = (item for kind in kinds for item in vars(kind).items())
    return {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}


def _attributes(holder: Any) -> dict[str, Any]:
    """Return the holder's own `__dict__`, without going through its methods."""
    try:
        return object.__getattribute__(holder, "__dict__")
    except AttributeError:
        return {}


def _is_a(value: Any, kinds: Any) -> bool:
    """`isinstance` also reads `__class__`, which runs the `__getattribute__` of a config, and is slow."""
    return issubclass(type(value), kinds)


def entries(holder: Any) -> Mapping[Any, Any]:
    """Return what can be assigned in `holder`."""
    if _is_a(holder, dict):
        return holder
    if _is_a(holder, torch.nn.Module):
        return _attributes(holder)
    if _is_a(holder, (tuple, *_SEQUENCES)):
        return dict(enumerate(holder))
    if _is_a(holder, set):
        return {id(item): item for item in holder}
    if _is_a(holder, _Globals):
        return holder.entries()
    if _is_a(holder, types.CellType):
        with contextlib.suppress(ValueError):
            return {"": holder.cell_contents}
    if _is_a(holder, type):
        own = vars(holder).items() if _is_the_users_class(holder) else ()
        return {name: value for name, value in own if not name.startswith(("__", "_abc_"))}
    if _is_a(holder, torch.Tensor) or _is_off_limits(type(holder)):
        return {}
    found = _attributes(holder)
    for name, member in _slots(type(holder)).items():
        with contextlib.suppress(AttributeError):
            found = {**found, name: member.__get__(holder)}
    return found


def children(holder: Any) -> Mapping[Any, Any]:
    """Return its entries, and all else that it refers to."""
    if _is_a(holder, _Globals):
        return holder.children()
    if _is_a(holder, torch.Tensor):
        return inner_tensors(holder)
    if _is_a(holder, types.MethodType):
        return {"": holder.__self__, "__func__": holder.__func__}
    if _is_a(holder, types.FunctionType):
        return _function_children(holder)
    if _is_a(holder, type):
        return {**entries(holder), "__bases__": holder.__bases__} if _is_the_users_class(holder) else {}
    if type(holder) in (dict, collections.OrderedDict, list, tuple, set) or _is_off_limits(type(holder)):
        return entries(holder)
    found = dict(entries(holder))
    if _is_a(holder, (dict, *_SEQUENCES)):
        found["__dict__"] = _attributes(holder)
    elif _is_a(holder, torch.nn.Module):
        found.setdefault("forward", getattr(type(holder), "forward", None))
    elif not _is_a(holder, (tuple, set, types.CellType, MEMOISED, *randomness.GENERATORS)):
        known = {id(each) for each in (*found.values(), _attributes(holder), type(holder))}
        found |= enumerate(each for each in gc.get_referents(holder) if id(each) not in known)
    return {**found, "__class__": type(holder)}


def _function_children(function: types.FunctionType) -> dict[str, Any]:
    code = function.__code__
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    if not is_model_file(code.co_filename):  # it may wrap one of the model's, as `torch.no_grad()` does
        return {"__wrapped__": vars(function).get("__wrapped__")}
    defaults = {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
    found = {**vars(function), **cells, **defaults}
    if code.co_name in ("forward", "<lambda>") or cells:  # those of any other are added if it runs
        found[""] = _globals_of(code, function.__globals__)
    return found


def _assign(holder: Any, key: Any, value: Any) -> None:
    """It goes around the holder's own methods, which may refuse or do more. `ABSENT` deletes."""
    if isinstance(holder, _SEQUENCES):
        holder[key] = value
    elif isinstance(holder, types.CellType):
        holder.cell_contents = value
    elif isinstance(holder, type):
        type.__delattr__(holder, key) if value is ABSENT else type.__setattr__(holder, key, value)
    elif key in (slots := _slots(type(holder))):
        slots[key].__delete__(holder) if value is ABSENT else slots[key].__set__(holder, value)
    else:
        table = holder if isinstance(holder, dict) else _attributes(holder)
        table = holder.scope if isinstance(holder, _Globals) else table
        base: Any = collections.OrderedDict if isinstance(table, collections.OrderedDict) else dict
        base.__delitem__(table, key) if value is ABSENT else base.__setitem__(table, key, value)


def refill(holder: Any, items: Mapping[Any, Any]) -> None:
    """Make `items` the entries of `holder`."""
    if isinstance(holder, (set, *_SEQUENCES)):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(items.values())
        return
    if isinstance(holder, dict):
        (collections.OrderedDict if isinstance(holder, collections.OrderedDict) else dict).clear(holder)
    now = dict(entries(holder))
    for key in now.keys() - items.keys():
        if not isinstance(holder, types.CellType):
            _assign(holder, key, ABSENT)
    for key, value in items.items():
        if now.get(key, ABSENT) is not value:
            _assign(holder, key, value)


def name_of(route: Route) -> str:
    keys = [key for key in route if isinstance(key, str | int) and key not in MODULE_TABLES]
    return ".".join(str(key) for key in keys if key != "" and not str(key).startswith("__"))


def leads_through(route: Route, place: Route) -> bool:
    return route[: len(place)] == place


def parts_of_key(key: Any) -> Collection[Any] | None:
    """Return what a compound key is hashed and compared by, or None for any other."""
    if isinstance(key, tuple | frozenset):
        return key
    is_generated = getattr(getattr(type(key).__eq__, "__code__", None), "co_filename", "") == "<string>"
    if is_generated and dataclasses.is_dataclass(key):
        return [getattr(key, each.name) for each in dataclasses.fields(key) if each.compare]
    return None


def _is_plain_key(key: Any) -> bool:
    if type(key) not in PLAIN and (parts := parts_of_key(key)) is not None:
        return all(map(_is_plain_key, parts))
    return not isinstance(key, SYMBOLIC_NUMBERS) and not (isinstance(key, str) and TOKEN.search(key))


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

    def __init__(self, model: Any, within: "Snapshot | None" = None, with_libraries: bool = True) -> None:
        """It also covers the globals of the one that it is `within`. An outermost one must be closed."""
        self._is_outermost = within is None
        self._hidden: list[tuple[Route, Any]] = []  # the iterators, which a call must not advance
        self._model = model
        self._saved: dict[int, tuple[Any, dict[Any, Any]]] = {}  # each holder with its entries, by its id
        self._routes: dict[int, list[Route]] = {}  # all that lead to each
        self._buffers: list[tuple[Any, Any]] = []  # each with a copy
        self._memoised: list[Any] = []  # the functions under `lru_cache` that have cached nothing yet
        self._roots: list[_Root] = []
        self._tensor_routes: dict[str, Route] = {}
        self.tensors: dict[str, torch.Tensor] = {}  # parameters and buffers come first
        self.iterators: list[Any] = []
        self._states = [(each, randomness.state_of(each)) for each in randomness.default_generators()]
        self._next_hook = RemovableHandle.next_id  # so that each trace gives a new hook the same key
        self._walk((), model)
        for root in within._roots if within else ():
            if with_libraries or not root.value.is_library:
                self._add_root(root)

    @property
    def generators(self) -> list[Any]:
        return [generator for generator, _ in self._states]

    def add_globals(self, frame: types.FrameType) -> None:
        """Cover the globals that a function names, which is about to run for the first time."""
        named = _globals_of(frame.f_code, frame.f_globals)
        if named.is_library and not is_instrumented(frame.f_code):
            return  # a library sets itself up in its first call, which must not be undone
        if named.entries() or not named.is_library:
            self._add_root(_Root(named))

    def _add_root(self, root: _Root) -> None:
        self._roots.append(root)
        self._walk((root,), root.value)

    def _walk(self, start: Route, first: Any) -> None:
        later: collections.deque[tuple[Route, Any]] = collections.deque()
        pending: list[tuple[Route, Any]] = [(start, first)]
        while pending or later:
            route, value = pending.pop() if pending else later.popleft()
            if _is_a(value, torch.Tensor):
                self._add_tensor(route, value)
            elif id(value) in self._routes:
                self._routes[id(value)].append(route)
                continue
            else:
                self._add_holder(route, value)
            if type(value) in _DICTS and not value:  # a module has a dozen empty tables of hooks
                continue
            is_table = bool(route) and route[-1] in MODULE_TABLES
            for key, child in reversed(children(value).items()):  # type: ignore[call-overload]
                if not _is_a(child, _ATOMS):
                    is_first = is_table or key in MODULE_TABLES or _is_a(value, torch.Tensor)
                    (pending if is_first else later).append(((*route, key), child))
        while self._is_outermost and self.iterators:
            self._hide(self.iterators.pop())

    def _hide(self, iterator: Any) -> None:
        """No iterator can be put back as it was, so one of unknown items takes its place."""
        for route in self._routes[id(iterator)]:
            if self.put(route, UnknownIterator(name_of(route))):
                self._hidden.append((route, iterator))
            for length in range(len(route)):
                holder = self.at(route[:length])
                if id(holder) in self._saved:
                    self._saved[id(holder)] = holder, dict(entries(holder))

    def close(self) -> None:
        self.restore()
        for route, iterator in self._hidden:
            self.put(route, iterator)

    def _add_holder(self, route: Route, value: Any) -> None:
        self._routes[id(value)] = [route]
        self._saved[id(value)] = value, dict(entries(value))
        if type(value) in _DICTS:
            return
        if _is_a(value, _BUFFERS):
            if not _is_a(value, np.ndarray) or (value.flags.writeable and not value.dtype.hasobject):
                self._buffers.append((value, value[:] if not _is_a(value, np.ndarray) else value.copy()))
        elif _is_a(value, randomness.GENERATORS):
            if (state := randomness.state_of(value)) is not None:
                self._states.append((value, state))
        elif _is_a(value, MEMOISED) and not value.cache_info().currsize:
            self._memoised.append(value)
        elif _is_builtin_iterator(value):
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

    def routes_to(self, value: Any) -> list[Route]:
        return self._routes[id(value)]

    def current(self, name: str) -> Any:
        """Return what is now in the place of one of `tensors`."""
        return self.at(self._tensor_routes[name])

    def at(self, route: Route) -> Any:
        value: Any = self._model
        for key in route:
            if isinstance(key, _Root):
                value = key.value
            else:
                value = _attributes(value) if key == "__dict__" else children(value).get(key, ABSENT)
        return value

    def put(self, route: Route, value: Any) -> bool:
        """Assign to a place. Return False if it takes no assignment, like a partial's argument."""
        holder, key = self.at(route[:-1]), route[-1]
        if isinstance(holder, tuple):
            items = [value if i == key else item for i, item in enumerate(holder)]
            return self.put(route[:-1], getattr(type(holder), "_make", type(holder))(items))
        if key not in entries(holder):
            if key in children(holder) and key != "forward":
                return False
            if value is ABSENT:
                return True
        _assign(holder, key, value)
        return True

    def has(self, value: Any) -> bool:
        """Whether `value` is one of the objects that were there before the call, and can change."""
        return id(value) in self._saved and not isinstance(value, tuple)

    def is_shared(self, value: Any) -> bool:
        """Whether several places held it before the call. A global has a route for each function."""
        places = set()
        for route in self._routes.get(id(value), ()):
            holder = self.at(route[:-1])
            places.add((id(holder.scope if isinstance(holder, _Globals) else holder), route[-1:]))
        return len(places) > 1

    # Changes

    def has_changed_within(self, value: Any) -> bool:
        """Whether one of the objects that it `has`, or anything in that, is not as it was."""
        changed = [holder for holder, _ in (*self._changed(), *self._changed_buffers())]
        routes = (self._routes[id(holder)][0] for holder in changed)
        return any(leads_through(route, place) for route in routes for place in self._routes[id(value)])

    def _changed(self) -> Iterator[tuple[Any, dict[Any, Any]]]:
        for holder, saved in self._saved.values():
            now = holder if type(holder) in _DICTS else entries(holder)
            if len(now) != len(saved):
                yield holder, saved
            elif saved:
                has_same_values = all(map(operator.is_, now.values(), saved.values()))
                has_same_keys = all(map(operator.is_, now, saved)) or all(map(_is_same_key, now, saved))
                if not (has_same_values and has_same_keys):
                    yield holder, saved

    def _changed_buffers(self) -> list[tuple[Any, Any]]:
        return [(buffer, old) for buffer, old in self._buffers if _bytes_of(buffer) != _bytes_of(old)]

    def assigned(self) -> list[Route] | None:
        """Return the places that hold another object now, or None if anything else has changed."""
        if self.iterators or self._changed_buffers():
            return None
        if any(randomness.state_of(generator) != state for generator, state in self._states):
            return None
        places = []
        for holder, saved in self._changed():
            now = entries(holder)
            if isinstance(holder, set) or len(now) != len(saved) or not all(map(_is_same_key, now, saved)):
                return None
            route = self._routes[id(holder)][0]
            places += [(*route, key) for key, old in saved.items() if now[key] is not old]
        return places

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
            if isinstance(holder, _Globals):
                own = {
                    each: x for each, x in own.items() if (id(holder.scope), each[len(route) :]) not in places
                }
                places.update((id(holder.scope), each[len(route) :]) for each in own)
            found |= own
        for buffer, _ in self._changed_buffers():
            found |= dict.fromkeys(self._routes[id(buffer)], Contents(np.array(buffer)))
        return found

    def _leads_to(self, route: Route, holder: Any) -> bool:
        return isinstance(holder, _Globals) or self.at(route) is holder

    def _compare(
        self, route: Route, old: Mapping[Any, Any], holder: Any, found: dict[Route, Any], in_place: bool
    ) -> None:
        new = entries(holder)
        has_other_form = not all(map(_is_plain_key, new))
        if isinstance(holder, set) or (isinstance(holder, (tuple, *_SEQUENCES)) and len(new) != len(old)):
            has_other_form = True
        elif has_other_form and not isinstance(holder, dict):  # the name of an attribute depends on a size
            route, holder = (*route, "__dict__"), _attributes(holder)
        elif isinstance(holder, dict) and not has_other_form:
            has_other_form = _is_reordered(old, new)
        if has_other_form or (not in_place and old.keys() != new.keys()):
            found[route] = Contents(holder.copy()) if in_place else holder
            return
        for key in {**old, **new}:
            before, after = old.get(key, ABSENT), new.get(key, ABSENT)
            if before is ABSENT and not isinstance(holder, dict | _Globals | type):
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
            kind.__base__ is object and _is_the_users_class(kind)
        )
        if not (kind in (list, dict) or is_plain_object) or self.is_shared(old) or self.has(new):
            return False
        return not any(each is old for each in reachable(new, self))

    def restore(self) -> None:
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
    return new is old or (_is_plain_key(new) and _is_plain_key(old) and new == old)


def _bytes_of(buffer: Any) -> bytes:
    return buffer.tobytes() if isinstance(buffer, np.ndarray) else bytes(buffer)


def reachable(value: Any, snapshot: Snapshot) -> Iterator[Any]:
    """Yield `value` and all that it refers to, keys included, short of what was there before the call."""
    seen: dict[int, Any] = {}
    pending = [value.value if isinstance(value, Contents) else value]
    while pending:
        each = pending.pop()
        if isinstance(each, (*_ATOMS, torch.Tensor)) or snapshot.has(each):
            yield each
        elif id(each) not in seen:
            seen[id(each)] = each
            yield each
            if not isinstance(each, type | _Globals):
                pending += children(each).values()
                pending += each if isinstance(each, dict | frozenset) else ()
