"""The places in which an object keeps other objects, and how to read and assign them.

They are attributes, slots, items, cells, class attributes, globals and a tensor's gradient. What an object
only refers to, as a partial does to its arguments, can be read but not assigned.
"""

import array
import collections
import contextlib
import dataclasses
import functools
import gc
import io
import sys
import types
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hlo_export.capture import gradients
from hlo_export.capture.internals import MODULE_TABLES, TRACING_PACKAGES, inner_tensors
from hlo_export.capture.torchscript.internals import attributes_in, core_of, is_closed
from hlo_export.capture.tracing import randomness
from hlo_export.capture.tracing.frames import is_installed, is_model_file, is_the_users
from hlo_export.capture.tracing.text import TOKEN
from hlo_export.capture.tracing.unknown import Unknown
from lowering.aten.internals import SYMBOLIC_NUMBERS

Route = tuple[Any, ...]  # the keys that lead from the model to a value

ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "nothing"})()
PLAIN = (type(None), bool, int, float, complex, str, bytes)
MEMOISED = type(functools.cache(len))

ATOMS = (*PLAIN, *SYMBOLIC_NUMBERS, Unknown, np.generic, torch.dtype, torch.device, types.CodeType)
DICTS = (dict, collections.OrderedDict)
SEQUENCES = (list, collections.deque)
BUFFERS = (np.ndarray, bytearray, array.array)
_LIBRARY_GLOBALS = (*SEQUENCES, dict, set, collections.defaultdict, collections.OrderedDict, torch.Tensor)
_MACHINERY = ("hlo_export.capture", *TRACING_PACKAGES)
# The rest of the standard library holds the process's state, such as loggers and threads, not the model's.
_DATA_MODULES = (
    "argparse builtins collections functools itertools operator queue types weakref _collections _thread"
)


_by_type: Any = functools.lru_cache(1024)


@dataclass(frozen=True, eq=False)
class Globals:
    """Those of one module that some code names."""

    scope: dict[str, Any]
    names: Collection[str]
    is_library: bool  # whose other globals are its own business, such as a flag that it is set up
    packages: tuple[types.ModuleType, ...] = ()  # that lead to it, and that it may import in turn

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
                is_new = is_own and value not in self.packages
                found[name] = (
                    Globals(vars(value), self.names, False, (*self.packages, value)) if is_new else None
                )
        return found


@dataclass(frozen=True)
class TensorKey:
    """A tensor as the key of a dict, as in an optimiser's state. Its own `==` would compare its values."""

    identity: int
    tensor: torch.Tensor = dataclasses.field(compare=False, repr=False)
    name: str = dataclasses.field(default="", compare=False)

    def __str__(self) -> str:
        return self.name


def globals_of(code: types.CodeType, scope: dict[str, Any]) -> Globals:
    return Globals(scope, code.co_names, is_installed(code.co_filename))


def is_the_users_class(kind: type) -> bool:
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
        return not issubclass(kind, torch.nn.Module | Globals)
    package = module.partition(".")[0]
    return package in sys.stdlib_module_names and package not in _DATA_MODULES.split()


def is_builtin_iterator(value: Any) -> bool:
    """One that is written in Python keeps its place in attributes, as any object does."""
    method = getattr(type(value), "__next__", None)
    has_attributes = isinstance(method, types.FunctionType) and not _is_off_limits(type(value))
    return method is not None and not has_attributes and not isinstance(value, io.IOBase | Unknown)


@_by_type
def _slots(holder_type: type) -> dict[str, Any]:
    kinds = (kind for kind in holder_type.__mro__ if "__slots__" in vars(kind))
    members = (item for kind in kinds for item in vars(kind).items())
    return {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}


def attributes_of(holder: Any) -> dict[str, Any]:
    """Return the holder's own `__dict__`, without going through its methods."""
    try:
        return object.__getattribute__(holder, "__dict__")
    except AttributeError:
        return {}


def is_a(value: Any, kinds: Any) -> bool:
    """`isinstance` also reads `__class__`, which runs the `__getattribute__` of a config, and is slow."""
    return issubclass(type(value), kinds)


def entries(holder: Any) -> Mapping[Any, Any]:
    """Return what can be assigned in `holder`."""
    if is_a(holder, dict):
        if not is_a(next(dict.__iter__(holder), None), torch.Tensor):
            return holder
        return {TensorKey(id(key), key) if is_a(key, torch.Tensor) else key: x for key, x in holder.items()}
    if is_a(holder, torch.nn.Module):
        return attributes_in(core_of(holder)) if is_closed(holder) else attributes_of(holder)
    if is_a(holder, (tuple, *SEQUENCES)):
        return dict(enumerate(holder))
    if is_a(holder, set):
        return {id(item): item for item in holder}
    if is_a(holder, Globals):
        return holder.entries()
    if is_a(holder, types.CellType):
        with contextlib.suppress(ValueError):
            return {"": holder.cell_contents}
    if is_a(holder, type):
        own = vars(holder).items() if is_the_users_class(holder) else ()
        return {name: value for name, value in own if not name.startswith(("__", "_abc_"))}
    if is_a(holder, torch.Tensor):
        return gradients.entries_of(holder)
    if _is_off_limits(type(holder)):
        return {}
    found = attributes_of(holder)
    if is_a(holder, types.FunctionType) and not is_model_file(holder.__code__.co_filename):
        return {name: x for name, x in found.items() if not name.startswith("__")}  # a library's own notes
    for name, member in _slots(type(holder)).items():
        with contextlib.suppress(AttributeError):
            found = {**found, name: member.__get__(holder)}
    return found


def children(holder: Any) -> Mapping[Any, Any]:
    """Return its entries, and all else that it refers to."""
    if is_a(holder, Globals):
        return holder.children()
    if is_a(holder, torch.Tensor):
        return {**inner_tensors(holder), **gradients.hooks_of(holder)}
    if is_a(holder, types.MethodType):
        return {"": holder.__self__, "__func__": holder.__func__}
    if is_a(holder, types.FunctionType):
        return _function_children(holder)
    if is_a(holder, type):
        return {**entries(holder), "__bases__": holder.__bases__} if is_the_users_class(holder) else {}
    if type(holder) in (dict, collections.OrderedDict, list, tuple, set) or _is_off_limits(type(holder)):
        return entries(holder)
    found = dict(entries(holder))
    if is_a(holder, (dict, *SEQUENCES)):
        found["__dict__"] = attributes_of(holder)
    elif is_a(holder, torch.nn.Module):
        found.setdefault("forward", getattr(type(holder), "forward", None))
    elif not is_a(holder, (tuple, set, types.CellType, MEMOISED, *randomness.GENERATORS)):
        known = {id(each) for each in (*found.values(), attributes_of(holder), type(holder))}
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
        found[""] = globals_of(code, function.__globals__)
    return found


def assign(holder: Any, key: Any, value: Any) -> None:
    """It goes around the holder's own methods, which may refuse or do more. `ABSENT` deletes."""
    if isinstance(holder, SEQUENCES):
        holder[key] = value
    elif isinstance(holder, torch.Tensor):
        gradients.assign(holder, key, value)
    elif isinstance(holder, types.CellType):
        holder.cell_contents = value
    elif is_closed(holder):
        core_of(holder).setattr(key, value)
    elif isinstance(holder, type):
        type.__delattr__(holder, key) if value is ABSENT else type.__setattr__(holder, key, value)
    elif key in (slots := _slots(type(holder))):
        slots[key].__delete__(holder) if value is ABSENT else slots[key].__set__(holder, value)
    else:
        table = holder if isinstance(holder, dict) else attributes_of(holder)
        table = holder.scope if isinstance(holder, Globals) else table
        key = key.tensor if isinstance(key, TensorKey) else key
        base: Any = collections.OrderedDict if isinstance(table, collections.OrderedDict) else dict
        base.__delitem__(table, key) if value is ABSENT else base.__setitem__(table, key, value)


def refill(holder: Any, items: Mapping[Any, Any]) -> None:
    """Make `items` the entries of `holder`."""
    if isinstance(holder, (set, *SEQUENCES)):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(items.values())
        return
    if isinstance(holder, dict):
        (collections.OrderedDict if isinstance(holder, collections.OrderedDict) else dict).clear(holder)
    now = dict(entries(holder))
    for key in now.keys() - items.keys():
        if not isinstance(holder, types.CellType):
            assign(holder, key, ABSENT)
    for key, value in items.items():
        if now.get(key, ABSENT) is not value:
            assign(holder, key, value)


@dataclass(frozen=True, eq=False)
class Place:
    """An entry of `holder`. Without a key it is all the items of a list, which it gives as a tuple."""

    holder: Any
    key: Any = ABSENT

    @property
    def is_contents(self) -> bool:
        return self.key is ABSENT

    def get(self) -> Any:
        return self.among(entries(self.holder))

    def among(self, items: Mapping[Any, Any]) -> Any:
        return tuple(items.values()) if self.is_contents else items.get(self.key, ABSENT)

    def put(self, value: Any) -> None:
        if self.is_contents:
            refill(self.holder, dict(enumerate(value)))
        elif value is not self.get():
            assign(self.holder, self.key, value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Place) and self.holder is other.holder and self.key == other.key

    def __hash__(self) -> int:
        return hash((id(self.holder), self.key))


def name_of(route: Route) -> str:
    keys = [key for key in route if isinstance(key, str | int | TensorKey) and key not in MODULE_TABLES]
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


def is_plain_key(key: Any) -> bool:
    if type(key) is TensorKey:
        return True
    if type(key) not in PLAIN and (parts := parts_of_key(key)) is not None:
        return all(map(is_plain_key, parts))
    return not isinstance(key, SYMBOLIC_NUMBERS) and not (isinstance(key, str) and TOKEN.search(key))
