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
from lowering.tflite.quant.weights import BLOCK, FLOAT16, INT4

# How a layer that computes on floats stores its weight: the name of a mode, or None for as the model does.
Storage: TypeAlias = Callable[[Node], str | None]

_LARGEST_BIAS = 2**30
_LEAST_GAIN = 2.0**-30  # from the products' scale to the result's


class Realizer:
    def __init__(self, plan: QuantizationPlan, storage: Storage, uses_trained: bool = True) -> None:
        self.plan, self.storage, self._uses_trained = plan, storage, uses_trained
        self.nodes: list[Node] = []
        self.plain: dict[Value, Value] = {}  # what each old value became, in its own dtype
        self.levels: dict[Value, Value] = {}  # of the old floats that were made as integers
        self._made: dict[Any, Value] = {}
        self._weights: dict[Any, Value] = {}

    def subgraph(self, old: Subgraph) -> Subgraph:
        self.plain.update((x, x) for x in old.inputs)
        for self._node in old.nodes:
            self.rewrite(self._node)
        outputs: list[Value] = []
        for x in map(self.value, old.outputs):
            is_taken = x in old.inputs or x in outputs
            outputs.append(self.emit("QUANTIZE" if x.grid else "CAST", [x], x, x.grid) if is_taken else x)
        new = Subgraph(list(old.inputs), self.nodes, outputs)
        new.prune()
        return new

    def rewrite(self, node: Node) -> None:
        if node.code == "QUANTIZE":
            (x,), (result,) = node.inputs, node.outputs
            assert isinstance(result.grid, Grid)
            self.plain[result] = self.on_grid(x, result.grid) if x.is_float else self.value(x)
        elif node.code == "DEQUANTIZE":
            self.levels[node.outputs[0]] = self.value(node.inputs[0])
        elif node in self.plan.integer:
            (self.plain if node.code in TESTS else self.levels)[node.outputs[0]] = self.on_integers(node)
        else:
            self.plain.update(zip(node.outputs, self.on_floats(node, self.storage(node)), strict=True))

    def emit(
        self, code: str, inputs: Sequence[Value], like: Value, grid: Any = None, **options: Any
    ) -> Value:
        """A node whose result has the shape of `like`, and its dtype too unless there is a `grid`."""
        node = Node(code, list(inputs), options, self._node.location)
        node.outputs.append(Value(grid.dtype if grid else like.dtype, like.shape, node, grid=grid))
        self.nodes.append(node)
        return node.outputs[0]

    def value(self, old: Value) -> Value:
        if old not in self.plain:
            self.plain[old] = old if old.constant else self.emit("DEQUANTIZE", [self.levels[old]], old)
        return self.plain[old]

    def on_grid(self, old: Value, grid: Grid) -> Value:
        held = self.levels.get(old)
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
        grids, result, options = self.plan.grids, node.outputs[0], dict(node.options)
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
        _, weight, *bias = node.inputs
        if (own := self._weights.get(key := (weight, weights.channel_axis(node), "integer"))) is None:
            own = self._weights[key] = weights.stored(weight, weights.symmetric(node), INT8)
        assert isinstance(own.grid, Scales)
        steps = own.grid.scales
        if node.outputs[0].name == BLEND_NAME:
            steps = np.full_like(steps, BLEND_STEP)
        numbers = folding.contents(bias[0]).astype(np.float64) if bias else np.zeros(len(steps))
        dtype = INT64 if given.dtype == INT16 else INT32
        least = np.abs(numbers) / (_LARGEST_BIAS << 8 * (dtype == INT64))  # of a channel that is all but dead
        steps = np.maximum(steps, np.maximum(least, result.scale * _LEAST_GAIN) / given.scale).astype(FLOAT32)
        if not np.array_equal(steps, own.grid.scales):
            own = weights.stored(weight, dataclasses.replace(own.grid, scales=steps), INT8)
        product = Scales((steps * np.float64(given.scale)).astype(FLOAT32), np.zeros(len(steps), int))
        levels = np.rint(numbers / product.scales).astype(dtype)
        return [
            own,
            Value(dtype, levels.shape, None, levels, constant=True, known_at_allocation=True, grid=product),
        ]

    # Ops on floats

    def on_floats(self, node: Node, mode: str | None) -> list[Value]:
        if node.code == "SHAPE" and node.inputs[0] in self.levels:
            inputs = [self.levels[node.inputs[0]]]
        else:
            inputs = list(map(self.value, node.inputs))
        new = dataclasses.replace(node, inputs=inputs, options=dict(node.options))
        new.outputs = [dataclasses.replace(x, node=new) for x in node.outputs]
        new.subgraphs = {key: self._inner(subgraph) for key, subgraph in node.subgraphs.items()}
        if (weight := weights.weight_of(node)) and node.outputs[0].name != BLEND_NAME:
            if (key := (weight, node.code, weights.channel_axis(node), mode)) not in self._made:
                self._made[key] = self._stored(node, weight, mode)
            inputs[1] = self._made[key]
            if node.code in ("FULLY_CONNECTED", "BATCH_MATMUL") and not inputs[1].is_float:
                new.options["asymmetricQuantizeInputs"] = True
        self.nodes.append(new)
        return new.outputs

    def _inner(self, subgraph: Subgraph) -> Subgraph:
        return Realizer(QuantizationPlan(), self.storage, self._uses_trained).subgraph(subgraph)

    def _stored(self, node: Node, weight: Value, mode: str | None) -> Value:
        if mode == "float16":
            largest = np.finfo(FLOAT16).max
            halves = weights.computed(weight, FLOAT16, lambda x: np.clip(x, -largest, largest))
            return self.emit("DEQUANTIZE", [halves], weight)
        if mode is None:
            return self._as_trained(node, weight)
        has_rows = node.code in ("FULLY_CONNECTED", "EMBEDDING_LOOKUP")
        if mode == "dynamic_int4" and has_rows and weight.shape[1] % BLOCK == 0:
            return weights.stored(weight, weights.in_blocks(weight), INT4)
        dtype = INT4 if mode == "weight_only_int4" else INT8
        levels = weights.stored(weight, weights.symmetric(node, dtype), dtype)
        if mode.startswith("dynamic") or node.code == "EMBEDDING_LOOKUP":
            return levels
        return self.emit("DEQUANTIZE", [levels], weight)

    def _as_trained(self, node: Node, weight: Value) -> Value:
        """The same numbers, from the integers that the model stores."""
        own = trained.scales_of(weight, weights.channel_axis(node)) if self._uses_trained else None
        if own is None:
            return weight
        levels = weights.stored(weight, own.scales, INT4 if own.fits_int4 else INT8)
        if own.is_plain and node.code == "EMBEDDING_LOOKUP":
            return levels
        if not own.scales.block:
            return self.emit("DEQUANTIZE", [levels], weight)
        # DEQUANTIZE takes a scale for each row, so each block becomes a row.
        levels.shape = len(own.scales.scales), own.scales.block
        levels.grid = dataclasses.replace(own.scales, block=0)
        blocks = self.emit("DEQUANTIZE", [levels], Value(FLOAT32, levels.shape))
        shape = Value(
            INT32,
            (weight.rank,),
            None,
            np.array(weight.shape, INT32),
            constant=True,
            known_at_allocation=True,
        )
        return self.emit("RESHAPE", [blocks, shape], weight)
