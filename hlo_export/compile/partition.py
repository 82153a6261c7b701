"""Splitting a functional graph into as few pieces for XLA as its eager nodes allow.

Views and arithmetic on numbers belong to no piece. Each side repeats those that it needs, so a view that
leaves a piece is a true view of its base, as in eager.
"""

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from hlo_export.compile.internals import settled
from hlo_export.compile.layouts import Layout
from hlo_export.compile.symbols import Formula, GraphSymbols, symbolic_numbers
from lowering.aten import schemas
from lowering.aten.fx.nodes import recorded
from lowering.aten.internals import OpOverload
from lowering.aten.refs import leaves_of
from lowering.aten.registry import aten

_ABOUT_SIZES = (
    aten.sym_size.int,
    aten.sym_stride.int,
    aten.sym_numel.default,
    aten.sym_storage_offset.default,
)


@dataclass
class Part:
    """A piece's graph. `inputs`, `outputs` and the values of `origins` are nodes of the whole graph."""

    module: GraphModule
    inputs: list[Node]
    outputs: list[Node]
    origins: dict[Node, Node]


def _has_tensors(node: Node) -> bool:
    return any(isinstance(value, torch.Tensor) for value in leaves_of(recorded(node)))


def _next_eager_level(level: int) -> int:
    """Return the first level from `level` on that PyTorch runs. Those are the even ones."""
    return level if level % 2 == 0 else level + 1


def _next_xla_level(level: int) -> int:
    """Return the first level from `level` on that XLA runs. Those are the odd ones."""
    return level if level % 2 == 1 else level + 1


def _is_about_numbers(node: Node) -> bool:
    """Arithmetic on sizes, assertions about them, and `item`."""
    if node.op != "call_function" or _has_tensors(node):
        return False
    reads_number = node.target in (*_ABOUT_SIZES, aten._local_scalar_dense.default, operator.getitem)
    return reads_number or not any(map(_has_tensors, node.all_input_nodes))


class Partition:
    """Each node has a level, and runs after the lower ones. XLA runs the odd levels."""

    def __init__(self, module: GraphModule, symbols: GraphSymbols, eager: Collection[Node]) -> None:
        self._module, self._symbols, self._eager = module, symbols, eager
        self._levels: dict[Node, int] = {}
        self._members: dict[Node, int] = {}  # the nodes that XLA computes
        self._shared: set[Node] = set()
        self._formulas: set[Node] = set()
        self._assign_levels()
        self._piece_levels = sorted(set(self._members.values()))
        bodies = [self._body(level) for level in self._piece_levels]
        inputs = [self._inputs(body) for body in bodies]
        self._outer = self._needed_outside([node for nodes in inputs for node in nodes])
        self.parts = [self._part(*each) for each in zip(self._piece_levels, bodies, inputs, strict=True)]

    def _operands(self, node: Node) -> list[Node]:
        if node in self._formulas:
            return [source.node for source in self._symbols.sources_of(settled(recorded(node))).values()]
        return node.all_input_nodes

    def _assign_levels(self) -> None:
        last_eager = 0  # eager nodes may have side effects, so they keep their order
        for node in self._module.graph.nodes:
            if node.target in _ABOUT_SIZES and self._follows_from_others(node):
                self._formulas.add(node)
            level = max((self._levels[each] for each in self._operands(node)), default=0)
            parent = node.args[0] if node.target is operator.getitem else None
            if node.op == "get_attr" or parent in self._shared or self._is_view(node):
                self._shared.add(node)
            elif parent in self._members:
                self._members[node] = level
            elif node.op != "call_function" or parent is not None or _is_about_numbers(node):
                level = _next_eager_level(level)
            elif node in self._eager:
                level = max(_next_eager_level(level), last_eager)
                last_eager = level
            else:
                sources = (self._levels.get(source, 0) for source in self._size_sources([node]))
                level = _next_xla_level(max([level, *sources]))
                self._members[node] = level
            self._levels[node] = level

    def _follows_from_others(self, node: Node) -> bool:
        """Whether a size can be computed without its tensor, which then need not leave its piece."""
        sources = self._symbols.sources_of(expression := settled(recorded(node)))
        earlier = all(source.node in self._levels for source in sources.values())
        return earlier and len(sources) == len(expression.free_symbols)

    def _is_view(self, node: Node) -> bool:
        if not isinstance(node.target, OpOverload) or node in self._eager:
            return False
        return node.target is aten._unsafe_view.default or schemas.viewed_argument(node.target) is not None

    def _size_sources(self, nodes: Sequence[Node]) -> list[Node]:
        expressions: dict[object, None] = {}
        for node in nodes:
            gapped = any(Layout.has_gaps(x, self._symbols) for x in leaves_of(recorded(node)))
            numbers = symbolic_numbers(node, with_strides=gapped and node not in self._shared)
            expressions.update(dict.fromkeys(map(settled, numbers)))
        return [source.node for each in expressions for source in self._symbols.sources_of(each).values()]

    def _body(self, level: int) -> list[Node]:
        body = {node for node, own in self._members.items() if own == level}
        for node in reversed(self._module.graph.nodes):
            if node in body:
                body.update(self._shared.intersection(node.all_input_nodes))
        return [node for node in self._module.graph.nodes if node in body]

    def _inputs(self, body: list[Node]) -> list[Node]:
        inside = set(body)
        used = list(dict.fromkeys(x for node in body for x in node.all_input_nodes if x not in inside))
        return [x for x in dict.fromkeys([*used, *self._size_sources(used + body)]) if x not in inside]

    def _needed_outside(self, piece_inputs: list[Node]) -> set[Node]:
        needed = set(piece_inputs)
        for node in reversed(self._module.graph.nodes):
            optional = node in self._shared or node in self._formulas or node in self._members
            if not optional:
                needed.add(node)
            if node in needed and node not in self._members:
                needed.update(self._operands(node))
        return needed

    def _part(self, level: int, body: list[Node], inputs: list[Node]) -> Part:
        graph, copies = Graph(), {}
        for node in inputs:
            copies[node] = graph.placeholder(node.name)
            copies[node].meta["val"] = recorded(node)
        for node in body:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        own = (node for node in body if self._members.get(node) == level)
        outputs = [node for node in own if node in self._outer and _has_tensors(node)]
        graph.output([copies[node] for node in outputs])
        origins = {copy: node for node, copy in copies.items()}
        return Part(GraphModule(self._module, graph), inputs, outputs, origins)

    def assemble(self, pieces: Sequence[torch.nn.Module]) -> GraphModule:
        """The whole graph, which calls one of `pieces` for each of `parts`."""
        graph, copies = Graph(), dict[Node, Node]()
        attributes: dict[str, object] = {}

        def call(module: torch.nn.Module, operands: Sequence[Node]) -> Node:
            attributes[name := f"stablehlo_{len(attributes)}"] = module
            return graph.call_module(name, tuple(map(copy, operands)))

        def copy(node: Node) -> Any:
            if node in copies or node in self._members:  # a gradient that was not asked for is None
                return copies.get(node)
            if node.op == "get_attr":
                attributes[str(node.target)] = operator.attrgetter(str(node.target))(self._module)
            if node in self._formulas:
                expression = settled(recorded(node))
                formula = Formula(expression, self._symbols.sources_of(expression))
                copies[node] = call(formula, self._operands(node))
            else:
                copies[node] = graph.node_copy(node, copy)
            return copies[node]

        *nodes, output = self._module.graph.nodes
        outer = [node for node in nodes if node in self._outer and node not in self._members]
        outer.sort(key=lambda node: node.op != "placeholder")
        due = dict(zip(self._piece_levels, zip(self.parts, pieces, strict=True), strict=True))
        for level in range(max(self._levels.values()) + 1):
            if level in due:
                part, piece = due[level]
                results = call(piece, part.inputs)
                for position, node in enumerate(part.outputs):
                    copies[node] = graph.call_function(operator.getitem, (results, position))
            for node in outer:
                if self._levels[node] == level:
                    copy(node)
        graph.node_copy(output, copy)
        return GraphModule(attributes, graph)
