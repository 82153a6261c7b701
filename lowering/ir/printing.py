"""Graphs as text for people to read, one op on a line: `%3 = add %1, %2 : f32[n, 4]  # net.py:12`.

Nothing reads this text back. `lowering.mlir` writes the form that is stored.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import PureWindowsPath
from typing import TYPE_CHECKING, Any

import numpy as np
import sympy

from lowering.ir.errors import Location
from shape_inference import SizeEnv, format_condition, format_size
from shape_inference.conditions import Comparison, Junction

if TYPE_CHECKING:
    from lowering.ir.graph import Graph, Op, Tensor
    from lowering.ir.module import Module

_MAX_ELEMENTS_SHOWN = 8
_PREFIXES = {"bfloat": "bf", "float": "f", "int": "i", "uint": "u", "complex": "c"}


def format_graph(graph: Graph, *, locations: bool = True, bodies: bool = True) -> str:
    """Return the text of a graph.

    With `locations`, each op ends in the user's source line. With `bodies`, the decomposition of each
    composite follows the graph, once.
    """
    printer = _Printer(locations=locations, bodies=bodies)
    printer.add_graph("graph", graph)
    printer.add_bodies()
    return printer.text()


def format_module(module: Module, *, locations: bool = True, bodies: bool = True) -> str:
    """Return the text of a module: its Dims, what it requires of them, and its graph with named inputs."""
    printer = _Printer(locations=locations, bodies=bodies)
    printer.add_sizes(module.sizes)
    printer.add_graph("graph", module.main, module.parameter_names)
    printer.add_bodies()
    return printer.text()


def format_dtype(dtype: np.dtype) -> str:
    """Return the short name of an element type, such as `f32`."""
    family = dtype.name.rstrip("0123456789")
    return _PREFIXES.get(family, family) + dtype.name.removeprefix(family)


def format_type(x: Tensor) -> str:
    """Return the type of a tensor, such as `f32[n, 4]`. An axis that is only bounded reads `<=8`."""
    sizes = [format_size(size) for size in x.shape]
    for axis in x.bounded:
        sizes[axis] = f"<={sizes[axis]}"
    return f"{format_dtype(x.element)}[{', '.join(sizes)}]"


def format_name(name: str) -> str:
    """Return a name as it is if it is one plain word, and otherwise quoted, so that it stays on its line."""
    return name if re.fullmatch(r"[\w.-]+", name) else repr(name)


def format_attribute(value: Any) -> str:
    """Return an attribute's value on one line. The elements of a large array are left out."""
    if isinstance(value, np.ndarray):
        if value.size > _MAX_ELEMENTS_SHOWN:
            return "[...]"
        return format_attribute(value[()] if value.ndim == 0 else list(value))
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(format_attribute, value))}]"
    if isinstance(value, np.dtype):
        return format_dtype(value)
    if isinstance(value, Comparison | Junction):
        return f"({format_condition(value)})"
    if isinstance(value, sympy.Expr):
        return format_size(value)
    if isinstance(value, str):
        return repr(value)
    return str(value)


class Listing:
    """Lines of text, and the names of the values in them. The printers of both kinds of graph share it."""

    def __init__(self, *, locations: bool) -> None:
        self.locations = locations
        self.lines: list[str] = []
        self.depth = 0
        self.names: dict[Hashable, str] = {}

    def name(self, value: Hashable) -> str:
        """Return the name of a value. Values are numbered in the order in which they first appear."""
        return self.names.setdefault(value, f"%{len(self.names)}")

    def name_all(self, values: Iterable[Hashable]) -> str:
        return ", ".join(map(self.name, values))

    def add(self, text: str, location: Location | None = None) -> None:
        if self.locations and location is not None and location.file:
            file = PureWindowsPath(location.file).name  # it takes the separators of any system
            text += f"  # {format_name(file)}:{location.line}"
        self.lines.append("  " * self.depth + text)

    def add_sizes(self, sizes: SizeEnv) -> None:
        for name, dim in sizes.dims.items():
            least, most = dim.span
            self.add(f"dim {format_name(name)} in [{least}, {most}]")
        for requirement in sizes.requirements:
            self.add(f"require {format_condition(requirement.condition)}", Location.parse(requirement.origin))

    def add_op(
        self,
        name: str,
        operands: Sequence[Hashable],
        attributes: Mapping[str, Any],
        results: Mapping[Any, str],
        location: Location,
    ) -> None:
        """Add the line of one op. `results` maps each of its results to the text of its type."""
        words = [format_name(name), self.name_all(operands)]
        words += [f"{format_name(key)}={format_attribute(value)}" for key, value in attributes.items()]
        text = " ".join(word for word in words if word)
        if results:
            text = f"{self.name_all(results)} = {text} : {', '.join(results.values())}"
        self.add(text, location)

    def open(self, title: str, parameters: Mapping[Any, str], labels: Sequence[str] = ()) -> None:
        """Start a graph. `parameters` maps each to the text of its type, and `labels` name the first ones."""
        parts = []
        for index, (value, type_) in enumerate(parameters.items()):
            label = f" {format_name(labels[index])}" if index < len(labels) else ""
            parts.append(f"{self.name(value)}{label}: {type_}")
        self.add(f"{title}({', '.join(parts)}) {{")
        self.depth += 1

    def close(self, results: Iterable[Hashable]) -> None:
        self.add(f"return {self.name_all(results)}".rstrip())
        self.depth -= 1
        self.add("}")

    def text(self) -> str:
        return "\n".join(self.lines)


class _Printer(Listing):
    def __init__(self, *, locations: bool, bodies: bool) -> None:
        super().__init__(locations=locations)
        self.shows_bodies = bodies
        self.bodies: list[Graph] = []
        self.body_numbers: dict[Graph, int] = {}

    def add_graph(self, title: str, graph: Graph, labels: Sequence[str] = ()) -> None:
        self.open(title, {x: format_type(x) for x in graph.parameters}, labels)
        for op in graph.ops:
            results = {x: format_type(x) for x in op.results}
            self.add_op(op.kind, op.operands, self._attributes(op), results, op.location)
            titles = {"if": ("then", "else"), "while": ("test", "step")}.get(op.name, ())
            self.depth += 1
            for region_title, region in zip(titles, op.regions, strict=False):
                self.add_graph(region_title, region)
            self.depth -= 1
        self.close(graph.results)

    def add_bodies(self) -> None:
        # The list grows during the loop, since a body may hold composites too.
        for number, body in enumerate(self.bodies):
            self.names = {}
            self.add_graph(f"body {number} ", body)

    def _attributes(self, op: Op) -> dict[str, Any]:
        """Return the attributes of an op, without those that its name or its type shows already."""
        attributes = dict(op.attributes)
        if op.name == "composite":
            del attributes["name"]
            if self.shows_bodies:
                attributes["body"] = self._number(op.regions[0])
            return attributes
        attributes.pop("dtype", None)
        attributes.pop("shape", None)
        if op.name == "constant" and not attributes["name"]:
            del attributes["name"]
        return attributes

    def _number(self, body: Graph) -> int:
        if body not in self.body_numbers:
            self.body_numbers[body] = len(self.bodies)
            self.bodies.append(body)
        return self.body_numbers[body]
