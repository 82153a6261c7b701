"""Opening scripted modules: for a while, each keeps its state in Python's attributes, as any module does.

The module of C++ that it wraps is only read, so the user's model is left as it was.
"""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hlo_export.capture.internals import MODULE_TABLES
from hlo_export.capture.patches import Patches
from hlo_export.capture.torchscript import internals
from hlo_export.capture.torchscript.arguments import as_received
from hlo_export.capture.torchscript.internals import ScriptFunction, ScriptMethod, core_of
from hlo_export.capture.torchscript.operators import refuse
from hlo_export.capture.torchscript.translation import Translator
from lowering.aten.refs import leaves_of

SCRIPTED = (torch.jit.ScriptModule, ScriptMethod)
Listener = Callable[[dict[str, Any]], None]

_LOCK = threading.RLock()
_in_use: list["Scripts"] = []  # by the thread that has the lock


@contextlib.contextmanager
def scripts_taken(on_found: Listener, are_native: bool) -> Iterator["Scripts"]:
    """Take this thread's calls of TorchScript, and run them as Python. An inner use shares the outer's way.

    With `are_native`, TorchScript itself runs them, on the state of the opened modules. `on_found` is given
    what the model has and Python cannot reach from it, by name.
    """
    with _LOCK, contextlib.ExitStack() as stack:
        if not _in_use:
            _in_use.append(stack.enter_context(Scripts(are_native)))
            stack.callback(_in_use.clear)
        (scripts,) = _in_use
        scripts.listeners.append(on_found)
        stack.callback(scripts.listeners.remove, on_found)
        yield scripts


class Scripts(Patches):
    def __init__(self, are_native: bool) -> None:
        super().__init__()
        self.listeners: list[Listener] = []
        self.found: list[dict[str, Any]] = []  # all that they were told
        self._are_native = are_native
        self._translator = Translator(self._find_constants)
        self._modules: dict[int, Any] = {}  # by the hash of their core, which is its address
        self._attributes: dict[Any, list[str]] = {}  # the names of each module's
        self._graphs: set[Any] = set()
        self._thread: threading.Thread | None = threading.current_thread()
        for kind in (ScriptFunction, ScriptMethod):
            self.set(kind, "__call__", self._interceptor(kind.__call__))

    def opened(self, script: Any) -> Any:
        """Open a module and its submodules, or the module of a method. Return `script`, or its twin."""
        if not isinstance(script, ScriptMethod):
            return self._opened(script)
        if not _is_foreign(script):
            self._owner_of(script)
        return script

    def _opened(self, module: Any) -> Any:
        """Several modules may wrap one core. They share one state, and the first stands for them all."""
        core = core_of(module)
        first = self._modules.get(hash(core))
        if first is None:
            self._become(module, self._class_for(module), self._state_of(module))
            self._modules[hash(core)] = self._modules[hash(core_of(module))] = first = module
        elif vars(first) is not vars(module):
            self._become(module, type(first), vars(first))
        return first

    def _become(self, module: Any, kind: type, state: dict[str, Any]) -> None:
        """The object stays the same, so that all references to it see the change."""
        for name, value in (("__class__", kind), ("__dict__", state)):
            self.callback(object.__setattr__, module, name, getattr(module, name))
            object.__setattr__(module, name, value)

    def _state_of(self, module: Any) -> dict[str, Any]:
        core = core_of(module)
        own_core = copy.copy(core)
        parameters, buffers, cores = internals.tables_of(core)
        submodules = {}
        for name, each in cores.items():
            child = getattr(module, name, None)
            is_its_wrapper = isinstance(child, torch.jit.ScriptModule) and self._wraps(child, each)
            submodules[name] = self._opened(child if is_its_wrapper else internals.wrap_cpp_module(each))
            own_core.setattr(name, core_of(submodules[name]))
        attributes = internals.attributes_in(core)
        self._attributes[module] = list(attributes)
        inner = vars(module).get(internals.INNER_MODULE, module)
        state = {**vars(inner), **vars(module), **internals.constants_of(core), **attributes}
        for name in (*parameters, *buffers, *internals.methods_of(core), internals.INNER_MODULE):
            state.pop(name, None)
        tables = zip(MODULE_TABLES, (parameters, buffers, submodules), strict=True)
        return {**state, **dict(tables), internals.CORE: own_core}

    def _wraps(self, module: Any, core: Any) -> bool:
        return hash(core_of(module)) == hash(core) or self._modules.get(hash(core)) is module

    def _class_for(self, module: Any) -> type:
        """A subclass, since the user's own class may have methods in Python."""
        kind, core = type(module), core_of(module)
        members: dict[str, Any] = {"__getattr__": _get_attribute, "__setattr__": _set_attribute}
        for name, method in internals.methods_of(core).items():
            members[name] = _method(name)
            self._find_constants(method.graph)
        return type.__new__(type(kind), kind.__name__, (kind,), {**members, "__module__": kind.__module__})

    def _find_constants(self, graph: Any) -> None:
        """A frozen module has its weights there, and a traced one may even write to them."""
        if graph in self._graphs:
            return
        self._graphs.add(graph)
        found = {}
        for node in graph.findAllNodes("prim::Constant"):
            if node.output().type().annotation_str in ("Tensor", "List[Tensor]", "List[Optional[Tensor]]"):
                name = node.output().debugName().removeprefix("self.")
                value = node.output().toIValue()
                if any(map(torch.is_tensor, leaves_of(value))):
                    found[f"constant_{name}" if name.isdigit() else name] = value
        if found:
            self._on_found(found)

    def _on_found(self, scope: dict[str, Any]) -> None:
        self.found.append(scope)
        for listener in self.listeners:
            listener(scope)

    # Calls

    def _interceptor(self, native: Callable[..., Any]) -> Callable[..., Any]:
        def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
            is_method = isinstance(script, ScriptMethod)
            if (is_method and _is_foreign(script)) or threading.current_thread() is not self._thread:
                return native(script, *args, **kwargs)
            owners = [self._owner_of(script)] if is_method else []
            if not self._are_native:
                return self._translator.function(script.graph)(*owners, *as_received(script, args, kwargs))
            if is_method:
                script = internals.method_of(core_of(owners[0]), script.name)
            self._find_constants(script.graph)
            with self._state_in_cores():
                return native(script, *args, **kwargs)

        return call

    def _owner_of(self, method: Any) -> Any:
        """The model may hold a method without its module."""
        if hash(method.owner) not in self._modules:
            self._on_found({"": self._opened(internals.wrap_cpp_module(method.owner))})
        return self._modules[hash(method.owner)]

    @contextlib.contextmanager
    def _state_in_cores(self) -> Iterator[None]:
        places = [(module, name) for module, names in self._attributes.items() for name in names]
        for module, name in places:
            core_of(module).setattr(name, getattr(module, name))
        thread, self._thread = self._thread, None  # Python that the script calls sees the cores
        try:
            with torch.jit.optimized_execution(False):
                yield
        finally:
            self._thread = thread
            for module, name in places:
                setattr(module, name, core_of(module).getattr(name))


def _is_foreign(method: Any) -> bool:
    return internals.class_name(method.owner).startswith(internals.NATIVE_CLASSES)


def _method(name: str) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return internals.method_of(core_of(self), name)(*args, **kwargs)

    method.__name__ = name
    return method


def _get_attribute(module: Any, name: str) -> Any:
    try:
        return torch.nn.Module.__getattr__(module, name)
    except AttributeError:
        if core_of(module).hasattr(name):
            refuse(f"the attribute {name}, of a class that is not defined here", "import that class first")
        raise


def _set_attribute(module: Any, name: str, value: Any) -> None:
    """TorchScript lets any tensor take the place of a parameter."""
    state = vars(module)
    next((state[table] for table in MODULE_TABLES if name in state[table]), state)[name] = value
