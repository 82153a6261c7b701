"""Choosing the ops that compute on integers, and the grid of each tensor between them."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from lowering.ir import FLOAT32
from lowering.tflite.ir import folding
from lowering.tflite.ir.graph import Node, Span, Subgraph, Value
from lowering.tflite.ir.grids import INT8, INT16, Grid
from lowering.tflite.quant import trained
from lowering.tflite.quant.weights import channel_axis, weight_of

LAYERS = frozenset({"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"})
# These pick among their inputs' elements, so rounding before them is the same as rounding after them.
PICKS = frozenset(
    """BROADCAST_TO CONCATENATION DEPTH_TO_SPACE GATHER MAX_POOL_2D MAXIMUM MINIMUM PAD PADV2 REDUCE_MAX
    REDUCE_MIN RESHAPE RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SELECT_V2 STRIDED_SLICE TRANSPOSE""".split()
)
BLENDS = frozenset({"AVERAGE_POOL_2D", "RESIZE_BILINEAR"})  # their result has their input's grid
TESTS = frozenset("ARG_MAX ARG_MIN EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL".split())
# LiteRT's kernels prescribe the grid of these results.
_MANDATED_GRIDS = {
    "LOGISTIC": Grid(INT8, 1 / 256, -128),
    "SOFTMAX": Grid(INT8, 1 / 256, -128),
    "TANH": Grid(INT8, 1 / 128, 0),
}
_RESCALES = LAYERS | set(
    "ABS ADD BATCH_MATMUL ELU HARD_SWISH LEAKY_RELU MEAN MUL PRELU RELU RELU6 RSQRT SUB SUM".split()
)
INTEGER_OPS = _RESCALES | PICKS | BLENDS | TESTS | _MANDATED_GRIDS.keys()
# LiteRT, tflite-micro or Vela lacks these.
_NOT_INT16 = TESTS | set(
    "BATCH_MATMUL DEPTH_TO_SPACE ELU HARD_SWISH PRELU REDUCE_MAX REDUCE_MIN RESIZE_BILINEAR".split()
)
# XNNPACK runs these on floats, but not on int8.
_SLOW = TESTS | set("ABS BATCH_MATMUL HARD_SWISH MAXIMUM MINIMUM PRELU RSQRT SELECT_V2 SOFTMAX".split())
_MOST_GAIN = 128  # from an input's scale to the output's, beyond which kernels refuse or abort
_WIDEST_COMPARED = 250  # a comparison aborts on a scale of 1 or more
_HUGE = 1e30


@dataclass
class QuantizationPlan:
    """The nodes that compute on integers, and the grid for each float tensor that may need one."""

    integer: set[Node] = field(default_factory=set)
    grids: dict[Value, Grid] = field(default_factory=dict)


def float_inputs(node: Node) -> list[Value]:
    return [x for x in node.inputs if x.dtype == FLOAT32]


def is_fixed(x: Value) -> bool:
    """Return whether the elements of `x` are known, so that it can be made on any grid."""
    return x.constant or bool((fill := x.made_by("FILL")) and fill.inputs[1].constant)


def fixed_span(x: Value) -> Span:
    """Return the range of a tensor that `is_fixed`, widened to include 0."""
    constant = x if x.constant or x.node is None else x.node.inputs[1]  # the number of a FILL
    values = folding.contents(constant)
    return float(values.min(initial=0)), float(values.max(initial=0))


def _is_moderate(fixed: Value) -> bool:
    return max(map(abs, fixed_span(fixed))) < _HUGE


class Planner:
    """Decides which nodes of a float graph compute on integers.

    `ranges` are those that samples gave. Without them, only the model's own grids are used. With
    `everywhere`, each op that has an integer kernel gets it, whatever that costs in time or accuracy.
    """

    def __init__(
        self,
        main: Subgraph,
        ranges: Mapping[Value, Span] | None = None,
        dtype: np.dtype = INT8,
        everywhere: bool = False,
    ) -> None:
        self._main = main
        self._dtype = dtype
        self._everywhere = everywhere
        self._is_exact = ranges is None and not everywhere  # then it rounds only where the model does
        usable = {x: span for x, span in (ranges or {}).items() if max(map(abs, span)) < _HUGE}
        self._covering = {x: Grid.covering(*span, dtype) for x, span in usable.items()}

    def _model_grid(self, quantized: Value) -> Grid:
        """Return the grid to compute on for a tensor that the model quantises by itself."""
        assert isinstance(quantized.grid, Grid)
        grid = quantized.grid.signed
        if self._is_exact or grid.dtype == self._dtype:
            return grid
        return Grid.covering(*grid.ends, self._dtype)

    def _wanted_grids(self, but: Collection[Node]) -> dict[Value, Grid]:
        """Give a tensor the grid that its only reader would round it to anyway, or else its own."""
        wanted = dict(self._covering)
        readers = Counter(x for node in self._main.nodes if node.code != "SHAPE" for x in set(node.inputs))
        readers.update(self._main.outputs)
        for node in reversed(self._main.nodes):
            if node.code == "QUANTIZE":
                grid: Grid | None = self._model_grid(node.outputs[0])
            else:
                grid = wanted.get(node.outputs[0]) if node.code in PICKS and node not in but else None
            for x in float_inputs(node):
                if grid and readers[x] == 1 and not x.constant:
                    wanted[x] = grid
        return wanted

    def plan(self, but: Collection[Node] = ()) -> QuantizationPlan:
        """Return the plan in which the nodes of `but` stay in floats."""
        plan = QuantizationPlan(grids=self._wanted_grids(but))
        as_integers = set()  # the tensors that are made as integers
        for node in self._main.nodes:
            if node.code == "DEQUANTIZE":
                plan.grids[node.outputs[0]] = self._model_grid(node.inputs[0])
                as_integers.add(node.outputs[0])
                continue
            if node in but or not float_inputs(node) or not self._has_kernel(node):
                continue
            varying = [x for x in float_inputs(node) if not is_fixed(x)]
            if not varying and not self._everywhere:
                continue
            # Only a layer is worth quantising its inputs for. Other ops must find them as integers.
            may_start = self._everywhere or (node.code in LAYERS and not self._is_exact)
            available = plan.grids if may_start else as_integers
            if not all(x in available for x in varying):
                continue
            if node.code in TESTS:
                ends = [fixed_span(x) if is_fixed(x) else plan.grids[x].ends for x in float_inputs(node)]
                if all(high - low < _WIDEST_COMPARED for low, high in ends):
                    plan.integer.add(node)
            elif grid := self._result_grid(
                node, [plan.grids[x] for x in varying], plan.grids.get(node.outputs[0])
            ):
                plan.integer.add(node)
                plan.grids[node.outputs[0]] = grid
                as_integers.add(node.outputs[0])
        return plan

    def _has_kernel(self, node: Node) -> bool:
        """Return whether `node` has an integer kernel that is worth using."""
        if node.code not in INTEGER_OPS:
            return False
        if self._dtype == INT16 and node.code in _NOT_INT16:
            return False
        if node.code in LAYERS:
            weight = weight_of(node)
            if not weight or not all(x.constant for x in node.inputs[2:]):
                return False
            own = trained.scales_of(weight, channel_axis(node))
            return not self._is_exact or bool(own and own.is_plain)
        if self._everywhere or (self._is_exact and node.code in PICKS):
            return True
        is_square = node.code == "MUL" and node.inputs[0] is node.inputs[1]  # small values would vanish
        may_grow = node.code == "SUM"  # with a size, beyond the range of the samples
        return not (is_square or may_grow or node.code in _SLOW)

    def _result_grid(self, node: Node, grids: list[Grid], wanted: Grid | None) -> Grid | None:
        """Return the grid of the result for inputs on `grids`, or None if the node must stay in floats."""
        fixed = [x for x in float_inputs(node) if is_fixed(x) and 0 not in x.shape]
        dtypes = {grid.dtype for grid in (*grids, wanted) if grid}
        if len(dtypes) != 1 or (dtypes == {INT16} and node.code in _NOT_INT16):
            return None
        if node.code in PICKS:
            return grids[0] if len(set(grids)) == 1 and not fixed else wanted
        if node.code in BLENDS or node.code in _MANDATED_GRIDS:
            grid = _MANDATED_GRIDS.get(node.code, grids[0])
            if node.code in _MANDATED_GRIDS and dtypes == {INT16}:
                grid = Grid(INT16, 2**-15, 0)
            return grid if grid == wanted or not self._is_exact else None
        if wanted is None or node.code in LAYERS:
            return wanted
        if any(self._is_exact or not _is_moderate(x) for x in fixed):
            return None
        spans = list(map(fixed_span, fixed))
        scales = [grid.scale for grid in (*grids, *(Grid.covering(*span, wanted.dtype) for span in spans))]
        input_scale = math.prod(scales) if node.code in ("MUL", "BATCH_MATMUL") else max(scales)
        least = input_scale / _MOST_GAIN
        if wanted.scale >= least:
            return wanted
        return None if self._is_exact else Grid(wanted.dtype, float(np.float32(least)), wanted.zero)
