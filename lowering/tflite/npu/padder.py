"""The walk that rebuilds a dynamic graph at the bounds of one bucket."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from lowering.ir import LoweringError, Obstacle, Unsupported
from lowering.tflite.ir.graph import Node, Subgraph, Value
from lowering.tflite.ir.kernels import KERNELS
from lowering.tflite.npu.layouts import COMPUTES_WITH_SIZES, ONE_SIZE, Layout, Layouts
from lowering.tflite.npu.masks import Axes, Masks
from shape_inference import SizeEnv, is_static
from shape_inference.solving import find_sources

# `handler(padder, node)` gives the padded result, and the layout of each of its axes.
Padded = tuple[Value, Sequence[Layout]]
_Handler = TypeVar("_Handler", bound=Callable[..., Padded])
HANDLERS: dict[str, Callable[[Padder, Node], Padded]] = {}


def pads(codes: str) -> Callable[[_Handler], _Handler]:
    """Register the handler of the ops in `codes`, which are separated by spaces."""

    def register(handler: _Handler) -> _Handler:
        HANDLERS.update(dict.fromkeys(codes.split(), handler))
        return handler

    return register


def data_inputs(node: Node) -> list[Value]:
    """Return the inputs that do not only state the shape of the result."""
    return [x for place, x in enumerate(node.inputs) if place not in KERNELS[node.code].shape_inputs]


def nodes_for(main: Subgraph, results: Iterable[Value]) -> list[Node]:
    """Return the nodes that compute the elements of `results`, without those that compute shapes."""
    live = set(results)
    found = []
    for node in reversed(main.nodes):
        if not live.isdisjoint(node.outputs):
            found.append(node)
            live.update([] if node.code == "SHAPE" else data_inputs(node))
    return found[::-1]


class Padder:
    """`values` holds the padded value of each old one."""

    def __init__(self, main: Subgraph, sizes: SizeEnv, bounds: Mapping[str, int]) -> None:
        self.layouts = Layouts(sizes, bounds)
        self.m = Masks(self.layouts, find_sources([x.shape for x in main.inputs]))
        self.values: dict[Value, Value] = {}
        self._axes: dict[Value, Sequence[Layout]] = {}

    def add_input(self, old: Value) -> Value:
        self.values[old] = Value(old.dtype, self.layouts.padded(old.shape), grid=old.grid)
        self._axes[old] = list(map(self.layouts.plain, old.shape))
        return self.values[old]

    def run(self, nodes: Sequence[Node]) -> None:
        """Rebuild `nodes`, and raise `LoweringError` with each that padding would change."""
        obstacles = []
        lost: set[Value] = set()
        for node in nodes:
            self.m.location = node.location
            if not lost.isdisjoint(data_inputs(node)):
                lost.update(node.outputs)
                continue
            try:
                self.values[node.outputs[0]], self._axes[node.outputs[0]] = self._padded(node)
            except Unsupported as error:
                obstacles.append(Obstacle(node.location, error.reason, error.fix))
                lost.update(node.outputs)
        if obstacles:
            raise LoweringError(obstacles)

    def _padded(self, node: Node) -> Padded:
        if node.code in HANDLERS:
            return HANDLERS[node.code](self, node)
        if len(node.outputs) > 1 or not all(is_static(*x.shape) for x in (*node.inputs, *node.outputs)):
            raise Unsupported(f"an NPU cannot mask the padding of its {node.code}", ONE_SIZE)
        return self.copy(node), list(map(self.layouts.plain, node.outputs[0].shape))

    def of(self, old: Value) -> Value:
        if not old.constant and old not in self.values:
            raise Unsupported(COMPUTES_WITH_SIZES, ONE_SIZE)
        return old if old.constant else self.values[old]

    def axes(self, old: Value) -> list[Layout]:
        return list(map(self.layouts.plain, old.shape) if old.constant else self._axes[old])

    def padded_axes(self, old: Value, axes: Iterable[int]) -> Axes:
        layouts = self.axes(old)
        return {axis: layouts[axis] for axis in axes if self.layouts.has_padding(layouts[axis])}

    def filled(self, old: Value, axes: Iterable[int], level: int | None = None) -> Value:
        return self.m.filled(self.of(old), self.padded_axes(old, axes), level)

    def is_plain(self, old: Value, axis: int) -> bool:
        return self.layouts.is_plain(self.axes(old)[axis], old.shape[axis])

    def require_plain(self, old: Value, axes: Iterable[int]) -> None:
        if not all(self.is_plain(old, axis) for axis in axes):
            reason = "it needs the padding at the end of an axis, but that was joined or merged from others"
            raise Unsupported(
                reason, f"return the tensors before they are joined or flattened, or {ONE_SIZE}"
            )

    def resized(self, node: Node, axes: Collection[int]) -> list[Layout]:
        """Return the layouts of a result whose `axes` have new sizes. The others are its first input's."""
        old = node.inputs[0]
        self.require_plain(old, axes)
        pairs = enumerate(zip(self.axes(old), node.outputs[0].shape, strict=True))
        return [self.layouts.plain(size) if axis in axes else layout for axis, (layout, size) in pairs]

    def copy(self, node: Node, *first: Value) -> Value:
        """Return `node` at the bounds. `first` take the place of its first inputs."""
        (old,) = node.outputs
        inputs = [*first, *map(self.of, node.inputs[len(first) :])]
        shape = self.layouts.padded(old.shape)
        if not math.prod(shape):
            raise Unsupported("an NPU takes no empty tensor", "leave out the buckets in which it is empty")
        return self.m.op(node.code, inputs, shape, old, **node.options)
