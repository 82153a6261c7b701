"""Values, nodes and subgraphs, one to one with those of a .tflite file but with symbolic shapes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from lowering.ir import Location
from lowering.ir.paths import portable_path
from lowering.tflite.ir.grids import Grid, Scales
from lowering.tflite.ir.printing import format_subgraph
from lowering.tflite.ir.verifier import verify_subgraph
from shape_inference import Shape, symbol

RESOURCE = np.dtype(object)  # the handle of a variable

UNNAMED = symbol("?")  # the width of a matrix that only serves to be measured

CHECK_PREFIX = "check: "  # of the tensor name that holds a check's message

Span = tuple[float, float]


def short_place(location: Location) -> str:
    """Return `file:line` without the user's folders, for text that is shipped in the file."""
    return str(replace(location, file=portable_path(location.file).rpartition("/")[2]))


class Enlargement(NamedTuple):
    """How an NHWC image was made from a smaller one."""

    image: Value
    factor: int
    is_bilinear: bool


@dataclass(eq=False, repr=False)
class Value:
    """A tensor. A constant holds its `data`, or else a `node` that numpy runs when the file is written."""

    dtype: np.dtype
    shape: Shape
    node: Node | None = None
    data: np.ndarray | None = None
    constant: bool = False
    known_at_allocation: bool = False  # LiteRT has its contents by then, so it can serve as a shape
    span: Span = (-math.inf, math.inf)  # holds every element that is not NaN
    name: str = ""
    label: str = ""  # the name of the model's weight that a constant comes from
    is_prequantized: bool = False  # whether a constant comes from a stored matrix of 8-bit integers
    rounded: Value | None = None  # the integers that samples chose for a weight, in place of the nearest int4
    grid: Grid | Scales | None = None
    enlarges: Enlargement | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def number(self) -> Any:
        """Return the element of a constant that has only one, and otherwise None."""
        return self.data.item() if self.data is not None and self.data.size == 1 else None

    def made_by(self, *codes: str) -> Node | None:
        return self.node if self.node is not None and self.node.code in codes else None

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(eq=False)
class Node:
    code: str  # a name in the schema's BuiltinOperator
    inputs: list[Value]
    options: dict[str, Any]  # by the field names of the op's options table
    location: Location
    outputs: list[Value] = field(default_factory=list)
    subgraphs: dict[str, Subgraph] = field(default_factory=dict)  # by the option that holds its index
    is_check: bool = False  # it stays although nothing reads it, since its job is to fail or to read


@dataclass(eq=False)
class Subgraph:
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]

    def __str__(self) -> str:
        return format_subgraph(self)

    def verify(self) -> None:
        verify_subgraph(self)

    def walk(self) -> Iterator[Subgraph]:
        """Yield this subgraph, and then those of its control flow."""
        yield self
        for node in self.nodes:
            for subgraph in node.subgraphs.values():
                yield from subgraph.walk()

    def prune(self) -> None:
        """Drop the nodes that no output, check or variable needs."""
        live = set(self.outputs)
        kept = []
        for node in reversed(self.nodes):
            if node.is_check or not node.outputs or not live.isdisjoint(node.outputs):
                kept.append(node)
                live.update(node.inputs)
        self.nodes = kept[::-1]

    def captured(self) -> list[Value]:
        """Return the values that it reads from an outer subgraph. Constants belong to none."""
        own = {*self.inputs, *(value for node in self.nodes for value in node.outputs)}
        read = [value for node in self.nodes for value in node.inputs] + self.outputs
        return [value for value in dict.fromkeys(read) if value not in own and not value.constant]
