"""Building the quantised graph that a plan describes. The float one stays as it is."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from lowering.ir import FLOAT32, INT32, INT64
from lowering.tflite.ir import folding
from lowering.tflite.ir.graph import Node, Subgraph, Value
from lowering.tflite.ir.grids import INT8, INT16, Grid, Scales
from lowering.tflite.legalize.resizing import BLEND_NAME, BLEND_STEP
from lowering.tflite.quant import trained, weights
from lowering.tflite.quant.plan import BLENDS, LAYERS, PICKS, TESTS, QuantizationPlan, fixed_span, is_fixed
from lowering.tflite.quant.weights import FLOAT16, INT4

# How a layer that computes on floats stores its weight: the name of a mode, or None for as the model does.
Storage: TypeAlias = Callable[[Node], str | None]

_LARGEST_BIAS = 2**30
_LEAST_GAIN = 2.0**-30  # from the products' scale to the result's


def _constant(array: np.ndarray, grid: Scales | None = None) -> Value:
    return Value(array.dtype, array.shape, data=array, constant=True, known_at_allocation=True, grid=grid)


def _for_kernels(weight: Value, stored: Value) -> Value:
    """Return the stored `weight` without the level -128, which a model's own integers may have.

    LiteRT's spec forbids it, since its kernels add two products in 16 bits.
    """
    if not weight.is_prequantized or stored.dtype != INT8:
        return stored
    return weights.computed(stored, INT8, lambda levels: np.maximum(levels, -127), stored.grid)


def _fits_float16(weight: np.ndarray) -> bool:
    """Return whether float16 would neither clip an element of `weight`, nor lose the digits of them all."""
    largest = max(weight.max(), -weight.min())
    return bool(largest == 0 or np.finfo(FLOAT16).smallest_normal <= largest <= np.finfo(FLOAT16).max)


class Realizer:
    """Rebuilds a float subgraph by a plan, and converts between floats and integers where they meet."""

    def __init__(self, plan: QuantizationPlan, storage: Storage, *, uses_trained: bool = True) -> None:
        self.plan = plan
        self.storage = storage
        self._uses_trained = uses_trained
        self.nodes: list[Node] = []
        self.plain: dict[Value, Value] = {}  # what each old value became, in its own dtype
        self.quantized: dict[Value, Value] = {}  # of the old floats that were made as integers
        self._made: dict[Any, Value] = {}
        self._weights: dict[Any, Value] = {}

    def subgraph(self, old: Subgraph) -> Subgraph:
        """Return the quantised version of `old`."""
        self.plain.update((x, x) for x in old.inputs)
        for node in old.nodes:
            self._node = node  # whose location the new nodes get
            self.rewrite(node)
        outputs: list[Value] = []
        for x in map(self.value, old.outputs):
            if x in old.inputs or x in outputs:  # each output must be a tensor of its own
                x = self.emit("QUANTIZE" if x.grid else "CAST", [x], like=x, grid=x.grid)
            outputs.append(x)
        new = Subgraph(list(old.inputs), self.nodes, outputs)
        new.prune()
        return new

    def rewrite(self, node: Node) -> None:
        if node.code == "QUANTIZE":
            (x,) = node.inputs
            (result,) = node.outputs
            assert isinstance(result.grid, Grid)
            self.plain[result] = self.on_grid(x, result.grid) if x.is_float else self.value(x)
        elif node.code == "DEQUANTIZE":
            self.quantized[node.outputs[0]] = self.value(node.inputs[0])
        elif node in self.plan.integer and node.code in TESTS:  # their results are bools or positions
            self.plain[node.outputs[0]] = self.on_integers(node)
        elif node in self.plan.integer:
            self.quantized[node.outputs[0]] = self.on_integers(node)
        else:
            self.plain.update(zip(node.outputs, self.on_floats(node, self.storage(node)), strict=True))

    def emit(
        self, code: str, inputs: Sequence[Value], like: Value, grid: Any = None, **options: Any
    ) -> Value:
        """Return a new node's result, with the shape of `like` and the dtype of `grid` or `like`."""
        node = Node(code, list(inputs), options, self._node.location)
        node.outputs.append(Value(grid.dtype if grid else like.dtype, like.shape, node, grid=grid))
        self.nodes.append(node)
        return node.outputs[0]

    def value(self, old: Value) -> Value:
        """Return the new value of `old` in its own dtype, dequantised if it was made as integers."""
        if old not in self.plain:
            self.plain[old] = old if old.constant else self.emit("DEQUANTIZE", [self.quantized[old]], old)
        return self.plain[old]

    def on_grid(self, old: Value, grid: Grid) -> Value:
        """Return the new value of the float `old`, as integers on `grid`."""
        held = self.quantized.get(old)
        if held and held.grid == grid:
            return held
        if (old, grid) not in self._made:
            if old.constant:
                made = weights.computed(old, grid.dtype, grid.quantize, grid)
            elif old.node and is_fixed(old):
                shape, number = old.node.inputs
                made = self.emit("FILL", [self.value(shape), self.on_grid(number, grid)], old, grid)
            else:
                made = self.emit("QUANTIZE", [held or self.value(old)], old, grid)
            self._made[old, grid] = made
        return self._made[old, grid]

    # Ops on integers

    def on_integers(self, node: Node) -> Value:
        """Emit `node` on integers, and return its result."""
        grids = self.plan.grids
        result = node.outputs[0]
        options = dict(node.options)
        dtype = next(grids[x].dtype for x in (result, *node.inputs) if x in grids)

        def operand(x: Value) -> Value:
            if x.dtype != FLOAT32:
                return self.value(x)
            if node.code in PICKS | BLENDS:
                return self.on_grid(x, grids[result])
            return self.on_grid(x, Grid.covering(*fixed_span(x), dtype) if is_fixed(x) else grids[x])

        if node.code in LAYERS:
            x = operand(node.inputs[0])
            assert isinstance(x.grid, Grid)
            inputs = [x, *self._weight_and_bias(node, x.grid, grids[result])]
        else:
            inputs = list(map(operand, node.inputs))
        if dtype == INT16 and node.code in ("ADD", "SUB"):
            options["potScaleInt16"] = False
        return self.emit(node.code, inputs, result, grids.get(result), **options)

    def _weight_and_bias(self, node: Node, given: Grid, result: Grid) -> list[Value]:
        """Return the int8 weight and the integer bias of a layer whose input is on the grid `given`."""
        _, weight, *bias = node.inputs
        key = (weight, weights.channel_axis(node), "integer")
        if key not in self._weights:
            self._weights[key] = _for_kernels(weight, weights.stored(weight, weights.symmetric(node), INT8))
        stored = self._weights[key]
        assert isinstance(stored.grid, Scales)
        scales = stored.grid.scales
        if node.outputs[0].name == BLEND_NAME:
            scales = np.full_like(scales, BLEND_STEP)
        numbers = folding.contents(bias[0]).astype(np.float64) if bias else np.zeros(len(scales))
        dtype = INT64 if given.dtype == INT16 else INT32
        largest_bias = _LARGEST_BIAS << 8 if dtype == INT64 else _LARGEST_BIAS
        # A channel whose weights are nearly zero gets a coarser scale, or else its bias would overflow.
        least = np.maximum(np.abs(numbers) / largest_bias, result.scale * _LEAST_GAIN)
        scales = np.maximum(scales, least / given.scale).astype(FLOAT32)
        if not np.array_equal(scales, stored.grid.scales):
            coarser = dataclasses.replace(stored.grid, scales=scales)
            stored = _for_kernels(weight, weights.stored(weight, coarser, INT8))
        bias_grid = Scales((scales * np.float64(given.scale)).astype(FLOAT32), np.zeros(len(scales), int))
        return [stored, _constant(np.rint(numbers / bias_grid.scales).astype(dtype), bias_grid)]

    # Ops on floats

    def on_floats(self, node: Node, mode: str | None) -> list[Value]:
        """Emit `node` on floats, with its weight stored as `mode` says, and return its results."""
        if node.code == "SHAPE" and node.inputs[0] in self.quantized:  # which need not be dequantised
            inputs = [self.quantized[node.inputs[0]]]
        else:
            inputs = list(map(self.value, node.inputs))
        new = dataclasses.replace(node, inputs=inputs, options=dict(node.options))
        new.outputs = [dataclasses.replace(x, node=new) for x in node.outputs]
        new.subgraphs = {key: self._inner(subgraph) for key, subgraph in node.subgraphs.items()}
        if (weight := weights.weight_of(node)) and node.outputs[0].name != BLEND_NAME:
            key = (weight, node.code, weights.channel_axis(node), mode)
            if key not in self._made:
                self._made[key] = self._stored_weight(node, weight, mode)
            inputs[1] = self._made[key]
            if node.code in ("FULLY_CONNECTED", "BATCH_MATMUL") and not inputs[1].is_float:
                new.options["asymmetricQuantizeInputs"] = True
        self.nodes.append(new)
        return new.outputs

    def _inner(self, subgraph: Subgraph) -> Subgraph:
        return Realizer(QuantizationPlan(), self.storage, uses_trained=self._uses_trained).subgraph(subgraph)

    def _stored_weight(self, node: Node, weight: Value, mode: str | None) -> Value:
        if mode == "float16":
            if not _fits_float16(folding.contents(weight)):
                return weight
            return self.emit("DEQUANTIZE", [weights.computed(weight, FLOAT16, lambda x: x)], weight)
        if mode is None:
            return self._as_trained(node, weight)
        quantized = weights.in_integers(node, mode)
        if mode.startswith("dynamic"):
            return _for_kernels(weight, quantized)
        if node.code == "EMBEDDING_LOOKUP":
            return quantized
        return self.emit("DEQUANTIZE", [quantized], weight)

    def _as_trained(self, node: Node, weight: Value) -> Value:
        """Return `weight` from the integers that the model stores, or as it is if there are none."""
        own = trained.scales_of(weight, weights.channel_axis(node)) if self._uses_trained else None
        if own is None:
            return weight
        quantized = weights.stored(weight, own.scales, INT4 if own.fits_int4 else INT8)
        if own.is_plain and node.code == "EMBEDDING_LOOKUP":
            return quantized
        if not own.scales.block:
            return self.emit("DEQUANTIZE", [quantized], weight)
        # DEQUANTIZE takes a scale for each row, so each block becomes a row.
        quantized.shape = len(own.scales.scales), own.scales.block
        quantized.grid = dataclasses.replace(own.scales, block=0)
        blocks = self.emit("DEQUANTIZE", [quantized], Value(FLOAT32, quantized.shape))
        shape = _constant(np.array(weight.shape, INT32))
        return self.emit("RESHAPE", [blocks, shape], weight)
