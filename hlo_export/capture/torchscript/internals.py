"""Every private name of TorchScript that we use. tests/test_internals.py notices when one moves."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.jit._recursive import wrap_cpp_module

__all__ = ["wrap_cpp_module"]

ScriptFunction = torch._C.ScriptFunction
ScriptMethod = torch._C.ScriptMethod
CORE = "_c"  # the attribute in which a ScriptModule keeps the module of C++ that has its code and state
INNER_MODULE = "_actual_script_module"  # to which a traced module, or a subclass of ScriptModule, defers
NATIVE_CLASSES = "__torch__.torch.classes."  # the prefix of the classes that are written in C++

_Graph: Any = torch._C.Graph
_type_of = torch._C.ScriptModule._type  # type: ignore[attr-defined]
_inline = torch._C._jit_pass_inline
_describe: Any = torch._C.ConcreteModuleType.from_jit_type
_TABLES: Any = (torch._C.ParameterDict, torch._C.BufferDict, torch._C.ModuleDict)


def core_of(module: torch.nn.Module) -> Any:
    return getattr(module, CORE)


def is_closed(value: Any) -> bool:
    """Whether it is a scripted module whose state is in its core, as it is outside an export."""
    is_scripted = issubclass(type(value), torch.jit.ScriptModule)
    return is_scripted and type(vars(value).get("_parameters")) is not dict


def class_name(core: Any) -> str:
    return _type_of(core).qualified_name()


def method_of(core: Any, name: str) -> Any:
    return core._get_method(name)


def methods_of(core: Any) -> dict[str, Any]:
    return {name: method_of(core, name) for name in core._method_names()}


def attributes_in(core: Any) -> dict[str, Any]:
    """Return its parameters and buffers too, but not its submodules. Containers are copies."""
    found = {}
    for name in sorted(_describe(_type_of(core)).get_attributes()):
        with contextlib.suppress(RuntimeError):  # an object or an enum whose class this process lacks
            found[name] = core.getattr(name)
    return found


def constants_of(core: Any) -> dict[str, Any]:
    return _describe(_type_of(core)).get_constants()


def tables_of(core: Any) -> list[dict[str, Any]]:
    """Return its parameters, its buffers and the cores of its submodules."""
    return [dict(table(core).items()) for table in _TABLES]


def is_autocast_on_cpu(context: Any) -> bool:
    return context.device == "cpu" and context._enabled


def graph_of_function(constant: Any, arguments: Sequence[Any], result: Any) -> Any:
    """Return the graph of the function that a `prim::Constant` node names, given the types of a call."""
    graph = _Graph()
    callee = graph.insertNode(graph.createClone(constant, lambda value: value)).output()
    inputs = [graph.addInput().setType(each) for each in arguments]
    return _inlined(graph, graph.create("prim::CallFunction", [callee, *inputs], 1), result)


def graph_of_method(name: str, arguments: Sequence[Any], result: Any) -> Any:
    """Return the graph of a method of a scripted class, which is the first of the argument types."""
    graph = _Graph()
    inputs = [graph.addInput().setType(each) for each in arguments]
    return _inlined(graph, graph.create("prim::CallMethod", inputs, 1).s_("name", name), result)


def _inlined(graph: Any, call: Any, result: Any) -> Any:
    """Python cannot look up a callee in a loaded file, but it can have a call of it inlined."""
    graph.registerOutput(graph.insertNode(call).output().setType(result))
    _inline(graph)
    return graph
