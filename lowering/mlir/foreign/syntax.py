"""A verified MLIR module as plain Python objects."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowering.ir import Location, dtypes
from lowering.mlir.foreign.isolation import describe
from shape_inference import FormatError

MOST_OPS = 1_000_000  # once the calls are inlined
MOST_DEPTH = 64  # of calls and regions together


@dataclass(frozen=True)
class Type:
    text: str
    element: str = ""  # numpy's name, or else MLIR's. Only a ranked, dense tensor has one
    shape: Sequence[int | None] = ()
    bounds: Sequence[int | None] = ()
    parts: Sequence[Type] | None = None  # of a tuple


@dataclass(eq=False)
class Value:
    type: Type
    name: str = ""


@dataclass(eq=False)
class Block:
    arguments: list[Value]
    nodes: list[Node]
    results: list[Value]

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for region in node.regions:
                yield from region.walk()


@dataclass(eq=False)
class Node:
    name: str  # with its dialect; for a custom call, the target
    operands: list[Value]
    regions: list[Block]
    results: list[Value]
    attributes: dict[str, Any]
    location: Location

    @property
    def callees(self) -> list[str]:
        single = [self.attributes[key] for key in ("callee", "decomposition") if key in self.attributes]
        return [*single, *self.attributes.get("called_computations", ())]


@dataclass(eq=False)
class ParsedModule:
    attributes: Mapping[str, Any]
    functions: Mapping[str, Node]
    main: Node

    def notes(self, function: Node, key: str = "arg_attrs") -> list[Mapping[str, Any]]:
        """The attributes of each argument, or with "res_attrs" of each result."""
        body = function.regions[0]
        return function.attributes.get(key) or [{}] * len(
            body.arguments if key == "arg_attrs" else body.results
        )

    def reached(self) -> list[Node]:
        """The ops that `main` may run. Raises if inlining them would pass a limit."""
        nodes: list[Node] = []
        extents: dict[Block, tuple[int, int]] = {}  # how many ops, and how deep

        def measure(block: Block, depth: int, caller: Node) -> tuple[int, int]:
            if block not in extents and depth <= MOST_DEPTH:
                nodes.extend(block.nodes)
                for node in block.nodes:
                    if not node.location.file:  # JAX gives no lines inside the functions that calls share
                        node.location = Location(node.name, caller.location.file, caller.location.line)
                inner = [
                    measure(each, depth + 1, node) for node in block.nodes for each in self._bodies(node)
                ]
                count = len(block.nodes) + sum(count for count, _ in inner)
                extents[block] = count, max((height + 1 for _, height in inner), default=0)
            if depth > MOST_DEPTH or depth + extents[block][1] > MOST_DEPTH:
                raise FormatError(
                    f"the module is recursive, or nests calls and regions more than {MOST_DEPTH} deep"
                )
            if extents[block][0] > MOST_OPS:
                raise FormatError(f"the module has more than {MOST_OPS:,} ops once its calls are inlined")
            return extents[block]

        measure(self.main.regions[0], 0, self.main)
        return nodes

    def _bodies(self, node: Node) -> list[Block]:
        called = (self.functions.get(str(name)) for name in node.callees)
        return [*node.regions, *(function.regions[0] for function in called if function)]


def parse(data: bytes) -> ParsedModule:
    """From bytecode or text."""
    answer, arrays = describe(data)
    reader = _Reader(answer["types"], arrays)
    functions = {node.attributes["sym_name"]: node for node in map(reader.node, answer["functions"])}
    public = [node for node in functions.values() if node.attributes.get("sym_visibility") != "private"]
    if "main" not in functions and len(public) != 1:
        raise FormatError("the module has neither a function @main nor a single public one")
    return ParsedModule(
        reader.attribute({"fields": answer["attributes"]}), functions, functions.get("main") or public[0]
    )


class _Reader:
    def __init__(self, types: Sequence[dict[str, Any]], arrays: Sequence[bytes]) -> None:
        self._arrays, self._values, self._types = arrays, list[Value](), list[Type]()
        for fields in types:
            parts = [self._types[number] for number in fields.pop("parts")] if "parts" in fields else None
            self._types.append(Type(**fields, parts=parts))

    def attribute(self, described: Any) -> Any:
        if isinstance(described, list):
            return list(map(self.attribute, described))
        if not isinstance(described, dict):
            return described
        if "fields" in described:
            return {key: self.attribute(value) for key, value in described["fields"].items()}
        flat = np.frombuffer(self._arrays[described["array"]], dtypes.parse(described["dtype"]))
        try:
            return (
                np.broadcast_to(flat[0], described["shape"])
                if flat.size == 1
                else flat.reshape(described["shape"])
            )
        except ValueError as error:
            raise FormatError(f"a constant has the impossible shape {described['shape']}") from error

    def _defined(self, types: Sequence[int], names: Sequence[str]) -> list[Value]:
        values = [Value(self._types[number], name) for number, name in zip(types, names, strict=True)]
        self._values += values
        return values

    def block(self, described: Sequence[Any]) -> Block:
        types, names, ops = described
        arguments = self._defined(types, names)
        nodes = list(map(self.node, ops))
        if not nodes or not nodes[-1].name.endswith(".return"):
            raise FormatError("a function or region does not end with a return")
        return Block(arguments, nodes[:-1], nodes[-1].operands)

    def node(self, described: Sequence[Any]) -> Node:
        name, numbers, regions, types, fields, (file, line) = described
        operands, blocks = [self._values[number] for number in numbers], list(map(self.block, regions))
        attributes = self.attribute({"fields": fields})
        if name == "stablehlo.custom_call":
            name = f"custom call @{attributes.pop('call_target_name')}"
        location = Location(name, "<module>" if file == "-" else file, line)
        return Node(name, operands, blocks, self._defined(types, [""] * len(types)), attributes, location)
