"""A whole signature for an NPU: what it computes from sizes alone, and its graph for one bucket."""

from collections.abc import Mapping

import numpy as np

from lowering.ir import Location, LoweringError, Obstacle, Unsupported
from lowering.tflite.ir import folding
from lowering.tflite.ir.graph import Node, Span, Subgraph, Value
from lowering.tflite.npu import handlers  # noqa: F401
from lowering.tflite.npu.layouts import COMPUTES_WITH_SIZES, ONE_SIZE
from lowering.tflite.npu.masks import SOFTMAX_WIDTH, can_fold
from lowering.tflite.npu.padder import Padder, data_inputs, nodes_for
from shape_inference import SizeEnv, is_static

_HUGE = 1e30


def reads_sizes(main: Subgraph) -> bool:
    """Return whether the graph must be padded to buckets, since an NPU cannot compute with sizes."""
    return any(node.code == "SHAPE" for node in main.nodes)


def refuse_sizes_as_numbers(main: Subgraph) -> None:
    """Raise `LoweringError` with each op that computes on a size, and does not only make a shape of it."""
    sizes: set[Value] = set()
    obstacles = []
    for node in nodes_for(main, main.outputs):
        inputs = data_inputs(node)
        if node.code != "SHAPE" and sizes.isdisjoint(inputs):
            continue
        is_size = node.code == "SHAPE" or all(x.constant or x in sizes for x in inputs)
        if is_size and node.outputs[0] not in main.outputs:
            sizes.update(node.outputs)
        else:
            obstacles.append(Obstacle(node.location, COMPUTES_WITH_SIZES, ONE_SIZE))
    if obstacles:
        raise LoweringError(obstacles)


def fixed_in_buckets(main: Subgraph) -> list[Node]:
    """Return the nodes that make tensors from sizes alone, such as positions. Buckets store those."""
    made: set[Value] = set()
    found = []
    for node in nodes_for(main, main.outputs) if reads_sizes(main) else ():
        inputs = data_inputs(node)
        is_source = len(inputs) < len(node.inputs) and not is_static(*node.outputs[0].shape)
        follows = all(x.constant or x in made for x in inputs) and (is_source or not made.isdisjoint(inputs))
        if follows and (node.code == "RANGE" or can_fold(node)):
            made.update(node.outputs)
            found.append(node)
    return found


def ranges_for_buckets(main: Subgraph, sizes: SizeEnv, ranges: Mapping[Value, Span]) -> dict[Value, Span]:
    """Return the samples' ranges, and those that `fixed_in_buckets` give at the largest sizes.

    The scores of a softmax get room below them for its padding.
    """
    ranges = dict(ranges)
    if nodes := fixed_in_buckets(main):
        p = Padder(main, sizes, {name: dim.max or 0 for name, dim in sizes.dims.items()})
        p.run(nodes)
        for x in (node.outputs[0] for node in nodes if node.outputs[0].is_float):
            array = folding.contents(p.of(x))
            if (np.abs(array) < _HUGE).all():
                ranges[x] = float(array.min(initial=0)), float(array.max(initial=0))
    for x in (node.inputs[0] for node in main.nodes if node.code == "SOFTMAX"):
        if x in ranges and not is_static(x.shape[-1]):
            low, high = ranges[x]
            ranges[x] = min(low, high - SOFTMAX_WIDTH * 1.001), high
    return ranges


def in_bucket(main: Subgraph, sizes: SizeEnv, bounds: Mapping[str, int]) -> Subgraph:
    """Return the static graph that serves each Dim up to its bound. Its last input holds the true sizes.

    The padding of its inputs may hold anything, and that of its quantised outputs holds the level of 0.

    Raises:
        LoweringError: with each op whose result the padding would change.
    """
    p = Padder(main, sizes, bounds)
    try:
        inputs = list(map(p.add_input, main.inputs))
    except Unsupported as error:
        raise LoweringError([Obstacle(Location(), error.reason, error.fix)]) from None
    p.run(nodes_for(main, main.outputs))
    outputs: list[Value] = []
    for old in main.outputs:
        p.m.location = old.node.location if old.node else Location()
        try:
            p.require_plain(old, range(old.rank))
        except Unsupported as error:
            raise LoweringError([Obstacle(p.m.location, error.reason, error.fix)]) from None
        x = p.filled(old, range(old.rank)) if old.grid and not p.of(old).constant else p.of(old)
        if x.constant or x in inputs or x in outputs:  # each output must be a tensor of its own
            p.m.nodes.append(copy := Node("QUANTIZE" if x.grid else "CAST", [x], {}, p.m.location))
            copy.outputs.append(x := Value(x.dtype, x.shape, copy, grid=x.grid))
        outputs.append(x)
    static = Subgraph([*inputs, p.m.sizes], p.m.nodes, outputs)
    static.prune()
    return static
