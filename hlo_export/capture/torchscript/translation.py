"""Writing a graph of TorchScript as a Python function, with a statement for each node.

Names and texts from the script reach the code only as literals, or as values in the function's globals.
"""

import collections
import contextlib
import functools
import keyword
import math
import re
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from hlo_export.capture.torchscript import internals, lines, operators
from hlo_export.capture.tracing.frames import is_model_file
from hlo_export.capture.tracing.signals import running
from hlo_export.capture.tracing.watcher import paused
from hlo_export.interface.nesting import named_tuple
from lowering.aten.internals import outside_modes, schema_of
from lowering.ir import Location

_ENDLESS = 2**63 - 1  # the count of rounds that a `while` has
_OVERLOAD = re.compile(r"(\w+)::(\w+)(?:\.(\w+))?\(")
_NOT_OPTIMIZED = "save the module without torch.jit.optimize_for_inference or optimize_for_mobile"
_OF_AN_OPTIMIZER = re.compile(r"mkldnn|prepacked::", re.IGNORECASE)


class Translator:
    """Makes one function for each graph. `on_graph` is told of each before it is translated."""

    def __init__(self, on_graph: Callable[[Any], None]) -> None:
        self._on_graph = on_graph
        self._functions: dict[Any, Callable[..., Any]] = {}

    def function(self, graph: Any) -> Callable[..., Any]:
        if graph not in self._functions:
            with paused(), outside_modes():
                self._on_graph(graph)
                self._functions[graph] = _Writer(self, graph).function()
        return self._functions[graph]

    def caller(self, find_graph: Callable[[], Any]) -> Callable[..., Any]:
        """Return a function that calls a graph, which is looked for only if the script gets there."""

        @functools.cache
        def graph() -> Any:
            with paused(), outside_modes():
                return find_graph()

        return lambda *args: self.function(graph())(*args)

    def method_caller(self, name: str, arguments: Sequence[Any], result: Any) -> Callable[..., Any]:
        of_class = self.caller(functools.partial(internals.graph_of_method, name, arguments, result))

        def call(owner: Any, *args: Any) -> Any:
            if isinstance(owner, torch.ScriptObject):
                operators.refuse("a call of a class that is written in C++")
            if not isinstance(owner, torch.nn.Module):
                return of_class(owner, *args)
            # It goes around `__call__`, since the script has the calls of the hooks in it.
            method = internals.method_of(internals.core_of(owner), name)
            run = functools.partial(self.function(method.graph), owner, *args)
            tracer = running.tracer
            if name != "forward" or tracer is None or tracer.call_module is None:
                return run()
            return tracer.call_module(owner, run)

        return call


def _walk(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _walk(inner)


def _constant_of(value: Any) -> Any:
    return value.toIValue() if value.node().kind() == "prim::Constant" else None


def _op_of(node: Any) -> Any:
    if (found := _OVERLOAD.match(node.schema())) is None:
        return None
    return getattr(getattr(getattr(torch.ops, found[1]), found[2]), found[3] or "default")


def _listed(items: Iterable[str]) -> str:
    return "".join(f"{item}, " for item in items)


def _field_names(kind: Any) -> list[str]:
    """Of a named tuple's type, which has them only in its text: `NamedTuple(a : Tensor, b : (int, int))`."""
    text = kind.str().removeprefix("NamedTuple(")
    if text == kind.str():
        return []
    while (flat := re.sub(r"\([^()]*\)", "", text)) != text:
        text = flat
    return re.findall(r"(\w+) :", text)


def _leave_autocast_off(context: Any) -> None:
    if internals.is_autocast_on_cpu(context):
        operators.refuse("an autocast on the CPU")


class _Writer:
    def __init__(self, translator: Translator, graph: Any) -> None:
        self._translator = translator
        self._graph = graph
        self._scope = dict(operators.SCOPE)
        self._spelt: dict[int, str] = {}  # the constants, by their value's number
        self._lines: list[tuple[str, int]] = []
        self._depth = 0
        self._locations = lines.locations_of(node for node in _walk(graph) if node.kind() != "prim::Constant")
        # A function has one file. A traced or inlined graph may have nodes from others.
        files = collections.Counter(each.file for each in self._locations.values())
        self._file = max(files, key=lambda file: (is_model_file(file), files[file]), default="")
        self._location = Location()
        self._line = next((each.line for each in self._locations.values() if each.file == self._file), 1)

    def function(self) -> Callable[..., Any]:
        with self._indented(f"def forward({_listed(self._all(self._graph.inputs()))}):"):
            self._block(self._graph)
            self._write(f"return {', '.join(self._all(self._graph.outputs()))}")
        return lines.compiled(self._lines, self._file, self._scope)

    # Text

    def _write(self, statement: str) -> None:
        self._lines.append((" " * self._depth + statement, self._line))

    @contextlib.contextmanager
    def _indented(self, header: str) -> Iterator[None]:
        self._write(header)
        self._depth += 1
        count = len(self._lines)
        yield
        if len(self._lines) == count:
            self._write("pass")
        self._depth -= 1

    def _global(self, value: Any) -> str:
        name = f"g{len(self._scope)}"
        self._scope[name] = value
        return name

    def _literal(self, value: Any) -> str:
        if type(value) in (type(None), bool, int, str) or (type(value) is float and math.isfinite(value)):
            return f"({value!r})"
        if type(value) in (list, tuple):
            items = _listed(map(self._literal, value))
            return f"[{items}]" if type(value) is list else f"({items})"
        return self._global(value)

    def _all(self, values: Iterable[Any]) -> list[str]:
        return [self._spelt.get(value.unique(), f"v{value.unique()}") for value in values]

    def _assign(self, targets: Iterable[Any], values: Iterable[Any]) -> None:
        if names := self._all(targets):
            self._write(f"{', '.join(names)} = {', '.join(self._all(values))}")

    def _define(self, node: Any, expression: str) -> None:
        names = self._all(node.outputs())
        self._write(f"{', '.join(names)} = {expression}" if names else expression)

    def _call(self, node: Any, callee: Any, arguments: Iterable[str]) -> None:
        self._define(node, f"{self._global(callee)}({_listed(arguments)})")

    def _refusal(self, *reason: str) -> str:
        return f"refuse({_listed(map(repr, reason))})"

    # Nodes

    def _block(self, block: Any) -> None:
        for node in block.nodes():
            self._location = self._locations.get(node, self._location)
            if self._location.file == self._file:
                self._line = self._location.line
            if (write := _WRITERS.get(node.kind())) is not None:
                write(self, node, *self._all(node.inputs()))
            elif (template := operators.spelling(node)) is not None:
                self._from_template(node, template)
            else:
                self._operator(node)

    def _from_template(self, node: Any, template: str) -> None:
        inputs = self._all(node.inputs())
        text = template.format(
            *inputs, all=_listed(inputs), op="{op}" in template and self._global(_op_of(node))
        )
        kinds = [value.type().kind() for value in node.outputs()]
        if node.kind().partition("::")[2] in operators.CHANGE_A_CONTAINER:
            self._write(text)
            self._assign(node.outputs(), [node.inputsAt(0)])
        elif kinds == ["FloatType"] and not text.startswith("float("):  # as `max(1, 0.5)` and `2 ** 3` are
            self._define(node, f"float({text})")
        elif node.kind() == "prim::TupleConstruct" and (fields := _field_names(node.output().type())):
            name = node.output().type().annotation_str.rpartition(".")[2]
            self._call(node, named_tuple(name, tuple(fields)), inputs)
        else:
            self._define(node, text)

    def _operator(self, node: Any) -> None:
        if _OF_AN_OPTIMIZER.search(node.kind()):
            return self._define(node, self._refusal(f"the op {node.kind()}", _NOT_OPTIMIZED))
        if (op := _op_of(node)) is None:
            return self._define(node, self._refusal(f"a node {node.kind()}"))
        parameters = schema_of(op).arguments
        arguments = self._all(node.inputs())
        for position, parameter in enumerate(parameters):
            changes_it = parameter.alias_info is not None and parameter.alias_info.is_write
            if changes_it and "Tensor" not in str(parameter.type):  # it would get a copy
                return self._define(node, self._refusal(f"the op {node.kind()}"))
            if "ScalarType" in str(parameter.real_type):
                arguments[position] = f"dtype_of({arguments[position]})"
            elif "Layout" in str(parameter.real_type):
                arguments[position] = f"layout_of({arguments[position]})"
            if parameter.kwarg_only:
                arguments[position] = f"**{{{parameter.name!r}: {arguments[position]}}}"
        if self._location.file != self._file and is_model_file(self._location.file):
            relay = [("def forward(op, /, *args, **kwargs): return op(*args, **kwargs)", self._location.line)]
            op, arguments = lines.compiled(relay, self._location.file, {}), [self._global(op), *arguments]
        return self._call(node, op, arguments)

    def _constant(self, node: Any) -> None:
        value = node.output()
        if value.type().kind() == "FunctionType":
            return
        try:
            constant = value.toIValue()
        except RuntimeError:  # an object or an enum whose class this process lacks
            self._spelt[value.unique()] = self._refusal(f"a constant of the type {value.type()}")
            return
        if type(constant) in (list, dict):  # each call makes its own, which it may change
            copy = self._literal(constant) if type(constant) is list else f"dict({self._global(constant)})"
            self._define(node, copy)
        else:
            self._spelt[value.unique()] = self._literal(constant)

    def _tensor(self, node: Any, data: str, dtype: str, device: str, *_: str) -> None:
        """An empty list has a type here, which Python's does not show."""
        kind = node.inputsAt(0).type()
        while kind.kind() == "ListType":
            kind = kind.getElementType()
        default = {"IntType": torch.int64, "BoolType": torch.bool}.get(kind.kind())
        options = [f"dtype=dtype_of({dtype}, {self._literal(default)})", f"device={device}"]
        self._call(node, torch.as_tensor if kind.kind() == "TensorType" else torch.tensor, [data, *options])

    def _unpack(self, node: Any, sequence: str) -> None:
        self._write(f"({_listed(self._all(node.outputs()))}) = {sequence}")

    def _tuple_slice(self, node: Any, items: str) -> None:
        self._define(node, f"{items}[{node.i('beg')}:{node.i('end')}]")

    def _dict(self, node: Any, *parts: str) -> None:
        items = (f"{key}: {value}" for key, value in zip(parts[::2], parts[1::2], strict=True))
        self._define(node, f"{{{_listed(items)}}}")

    def _isinstance(self, node: Any, value: str) -> None:
        self._define(node, " or ".join(f"has_type({value}, {self._global(x)})" for x in node.tys("types")))

    def _raise(self, node: Any, *message_and_class: str) -> None:
        self._write(f"raise error({_listed(message_and_class)})")

    # Objects

    def _get_attribute(self, node: Any, owner: str) -> None:
        name = node.s("name")
        self._define(node, f"{owner}.{name}" if _is_a_name(name) else f"getattr({owner}, {name!r})")

    def _set_attribute(self, node: Any, owner: str, value: str) -> None:
        name = node.s("name")
        self._write(
            f"{owner}.{name} = {value}" if _is_a_name(name) else f"setattr({owner}, {name!r}, {value})"
        )

    def _new_object(self, node: Any) -> None:
        self._call(node, types.SimpleNamespace, [])

    # Calls

    def _call_function(self, node: Any, _: str, *arguments: str) -> None:
        callee, *kinds = node.inputs()
        kinds = [value.type() for value in kinds]
        find = functools.partial(internals.graph_of_function, callee.node(), kinds, node.output().type())
        self._call(node, self._translator.caller(find), arguments)

    def _call_method(self, node: Any, *arguments: str, name: str = "") -> None:
        kinds = [value.type() for value in node.inputs()]
        kinds += [torch.NoneType.get()] * (len(arguments) - len(kinds))  # type: ignore[attr-defined]
        caller = self._translator.method_caller(name or node.s("name"), kinds, node.output().type())
        self._call(node, caller, arguments)

    def _enter(self, node: Any, context: str) -> None:
        if str(node.input().type()).endswith(".autocast"):  # which a pass of TorchScript's carries out
            self._call(node, _leave_autocast_off, [context])
        else:
            self._call_method(node, context, name="__enter__")

    def _exit(self, node: Any, context: str) -> None:
        self._call_method(node, context, "None", "None", "None", name="__exit__")

    def _fork(self, node: Any, *arguments: str) -> None:
        self._call(node, self._translator.caller(functools.partial(node.g, "Subgraph")), arguments)

    def _call_python(self, node: Any, *inputs: str) -> None:
        """It is a function under `torch.jit.ignore`, or an `autograd.Function` in a trace."""
        sources = {"d": iter(inputs), "c": map(self._literal, node.scalar_args())}
        function = getattr(node.pyobj(), "original_fn", node.pyobj())
        self._call(node, function, [next(sources[kind]) for kind in node.cconv()])

    # Control flow

    def _if(self, node: Any, condition: str) -> None:
        for header, block in zip((f"if {condition}:", "else:"), node.blocks(), strict=True):
            with self._indented(header):
                self._block(block)
                self._assign(node.outputs(), block.outputs())

    def _loop(self, node: Any, count: str, first_condition: str, *_: str) -> None:
        """It runs for `count` rounds, or until its condition fails."""
        (body,) = node.blocks()
        counter, *carried = body.inputs()
        condition, *updated = body.outputs()
        most, first, *initial = node.inputs()
        (index,), goes_on = self._all([counter]), f"goes_on{counter.unique()}"
        is_while = _constant_of(most) == _ENDLESS
        can_stop = not (_constant_of(first) and _constant_of(condition))
        self._assign(carried, initial)
        if is_while or can_stop:
            self._write(f"{goes_on} = {first_condition}")
        counts_rounds = is_while and bool(counter.uses())
        if counts_rounds:
            self._write(f"{index} = 0")
        with self._indented(f"while {goes_on}:" if is_while else f"for {index} in range({count}):"):
            if can_stop and not is_while:
                self._write(f"if not {goes_on}: break")
            self._block(body)
            if is_while or can_stop:
                self._write(f"{goes_on} = {self._all([condition])[0]}")
            self._assign(carried, updated)
            if counts_rounds:
                self._write(f"{index} += 1")
        self._assign(node.outputs(), carried)


def _is_a_name(text: str) -> bool:
    return text.isascii() and text.isidentifier() and not keyword.iskeyword(text)


_WRITERS: dict[str, Callable[..., None]] = {
    "prim::Constant": _Writer._constant,
    "aten::tensor": _Writer._tensor,
    "aten::as_tensor": _Writer._tensor,
    "prim::ListUnpack": _Writer._unpack,
    "prim::TupleUnpack": _Writer._unpack,
    "prim::TupleSlice": _Writer._tuple_slice,
    "prim::DictConstruct": _Writer._dict,
    "prim::isinstance": _Writer._isinstance,
    "prim::RaiseException": _Writer._raise,
    "prim::GetAttr": _Writer._get_attribute,
    "prim::SetAttr": _Writer._set_attribute,
    "prim::CreateObject": _Writer._new_object,
    "prim::CallFunction": _Writer._call_function,
    "prim::CallMethod": _Writer._call_method,
    "prim::Enter": _Writer._enter,
    "prim::Exit": _Writer._exit,
    "prim::fork": _Writer._fork,
    "prim::PythonOp": _Writer._call_python,
    "prim::If": _Writer._if,
    "prim::Loop": _Writer._loop,
}
