"""Adding nodes to a subgraph: equal ones are shared, constant ones folded and needless ones skipped."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from lowering.ir import BOOL, FLOAT32, INT32, Location
from lowering.tflite.ir import broadcasts, copies, folding, kernels, rows, spans, transposes
from lowering.tflite.ir.graph import CHECK_PREFIX, Node, Subgraph, Value
from lowering.tflite.ir.grids import INT8, UINT8, Grid
from lowering.tflite.ir.sizes import SizeValues
from lowering.tflite.profiles import Profile
from shape_inference import Shape, Size, SizeEnv, is_static, lt, product

_SMALL = 4096  # elements of a constant that is computed at once
_MOST_COPIES = 16
_SHORTEST_ROW = 8  # elements
COMPARISONS = frozenset({"EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"})
REDUCERS = frozenset(code for code, kernel in kernels.KERNELS.items() if kernel.options == "Reducer")


def broadcast_shape(*values: Value) -> Shape:
    rank = max(value.rank for value in values)
    columns = zip(*((1,) * (rank - value.rank) + value.shape for value in values), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def _without_units(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


class Emitter:
    def __init__(self, env: SizeEnv, profile: Profile, outer: Emitter | None = None) -> None:
        self.env, self.profile = env, profile
        self.nodes: list[Node] = []
        self.location: Location = outer.location if outer else Location()
        self.sizes: SizeValues = SizeValues(self, outer.sizes if outer else None)
        self._constants: dict[Hashable, list[Value]] = outer._constants if outer else {}
        self._seen: dict[Hashable, list[Value]] = {}

    def parameter(self, dtype: np.dtype, shape: Shape) -> Value:
        return Value(dtype, shape, span=spans.span_of_dtype(dtype))

    def constant(self, data: Any, dtype: np.dtype | None = None) -> Value:
        array = np.asarray(data, dtype)
        small = array.size <= _SMALL
        place = array.tobytes() if small else (array.ctypes.data, array.strides)
        key = (array.dtype, array.shape, place)
        if key not in self._constants:
            span = spans.span_of_array(array) if small else spans.span_of_dtype(array.dtype)
            value = Value(array.dtype, array.shape, None, array, True, True, span)
            value.is_prequantized = array.dtype in (INT8, UINT8) and array.ndim > 1 and array.size > 1
            self._constants[key] = [value]
        return self._constants[key][0]

    def integers(self, data: Any) -> Value:
        return self.constant(data, INT32)

    def add(
        self, code: str, inputs: Sequence[Value], types: Sequence[tuple[np.dtype, Shape]], **options: Any
    ) -> list[Value]:
        """The outputs of a node, which need not be new."""
        key = (code, tuple(inputs), tuple(types), *options.items())
        if found := self._seen.get(key) or self._constants.get(key):
            return found
        node = self._node(code, inputs, types, options)
        if not folding.can_fold(node):
            self._seen[key] = self._append(node)
            return node.outputs
        (result,) = node.outputs
        result.constant = True
        result.known_at_allocation = True
        # A prequantised constant keeps its nodes, because the quantiser reads the scales from them.
        result.is_prequantized = any(x.is_prequantized for x in inputs)
        if math.prod(result.shape) <= _SMALL and not result.is_prequantized:
            result = self.constant(folding.contents(result).copy())
        result.label = result.label or next((x.label for x in inputs if x.label), "")
        self._constants[key] = [result]
        return [result]

    def op(
        self, code: str, inputs: Sequence[Value], shape: Sequence[Size], dtype: Any = None, **options: Any
    ) -> Value:
        """A node with one output, which by default has the dtype of the first input."""
        dtype = inputs[0].dtype if dtype is None else np.dtype(dtype)
        if moved := rows.on_rows(self, code, inputs, tuple(shape), options):
            return moved
        return self.add(code, inputs, [(dtype, tuple(shape))], **options)[0]

    def add_new(
        self, code: str, inputs: Sequence[Value], types: Sequence[tuple[np.dtype, Shape]], **options: Any
    ) -> Node:
        """A new node, neither shared nor folded."""
        self._append(node := self._node(code, inputs, types, options))
        return node

    def _node(
        self,
        code: str,
        inputs: Sequence[Value],
        types: Sequence[tuple[np.dtype, Shape]],
        options: dict[str, Any],
    ) -> Node:
        node = Node(code, list(inputs), options, self.location)
        is_known = kernels.runs_at_allocation(code, inputs)
        for dtype, shape in types:
            span = spans.span_of_result(node, dtype)
            node.outputs.append(Value(dtype, shape, node, known_at_allocation=is_known, span=span))
        return node

    def _append(self, node: Node) -> list[Value]:
        kernels.check_kernel(node, self.profile.kernels.get(node.code))
        self.nodes.append(node)
        return node.outputs

    def copy(self, x: Value) -> Value:
        """The same elements in a tensor of their own, filled at each call."""
        (copy,) = self.add_new("QUANTIZE" if x.grid else "CAST", [x], [(x.dtype, x.shape)]).outputs
        copy.grid = x.grid
        return copy

    def fail_if(self, bad: Value, message: str) -> None:
        """Fail the call if any of `bad` is true. LiteRT has no assertion, but GATHER checks its index."""
        if not self.profile.has_checks:
            return
        bad = self.reduce("REDUCE_ANY", bad, range(bad.rank), keep=False)
        if bad.number is not False:
            node = self.add_new("GATHER", [self.integers([0]), self.cast(bad, INT32)], [(INT32, ())], axis=0)
            node.is_check, node.outputs[0].name = True, f"{CHECK_PREFIX}{message};"

    def finish(self, inputs: Sequence[Value], results: Sequence[Value]) -> Subgraph:
        """LiteRT wants each output to be a tensor of its own, which a node of this subgraph fills."""
        unclaimed = {value for node in self.nodes for value in node.outputs if not value.known_at_allocation}
        outputs = []
        for value in results:
            outputs.append(value if value in unclaimed else self.copy(value))
            unclaimed.discard(value)
        subgraph = Subgraph(list(inputs), self.nodes, outputs)
        subgraph.prune()
        return subgraph

    # Elementwise ops

    def unary(self, code: str, x: Value, **options: Any) -> Value:
        return self.op(code, [x], x.shape, **options)

    def binary(self, code: str, x: Any, y: Any) -> Value:
        """The operands broadcast, and a number takes the dtype of the other."""
        x = x if isinstance(x, Value) else self.constant(x, y.dtype)
        y = y if isinstance(y, Value) else self.constant(y, x.dtype)
        if code in ("ADD", "MUL") and x.constant:
            x, y = y, x
        neutral = 1 if code in ("MUL", "DIV") else 0 if code in ("ADD", "SUB") and not x.is_float else ...
        if y.number == neutral and y.rank <= x.rank:
            return x
        dtype = BOOL if code in COMPARISONS else x.dtype
        return broadcasts.elementwise(self, code, [x, y], broadcast_shape(x, y), dtype)

    def select(self, where: Value, x: Value, y: Value) -> Value:
        shape = broadcast_shape(where, x, y)
        if where.number is not None and (chosen := x if where.number else y).shape == shape:
            return chosen
        return broadcasts.elementwise(self, "SELECT_V2", [where, x, y], shape, x.dtype)

    def cast(self, x: Value, dtype: Any) -> Value:
        if x.dtype != dtype and (before := x.made_by("CAST")) and _is_lossless(before.inputs[0], x.dtype):
            x = before.inputs[0]
        return x if x.dtype == dtype else self.op("CAST", [x], x.shape, dtype)

    def quantize(self, x: Value, grid: Grid) -> Value:
        levels = self.op("QUANTIZE", [x], x.shape, grid.dtype, grid=grid)
        levels.grid = grid
        return levels

    def bitcast(self, x: Value, dtype: Any) -> Value:
        """A narrower dtype adds a last axis, and a wider one removes it."""
        if (before := x.made_by("BITCAST")) and before.inputs[0].dtype == dtype:
            return before.inputs[0]
        old, new = x.dtype.itemsize, np.dtype(dtype).itemsize
        shape = x.shape if old == new else x.shape[:-1] if old < new else (*x.shape, old // new)
        return x if x.dtype == dtype else self.op("BITCAST", [x], shape, dtype)

    # Moving data

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        shape = tuple(shape)
        while not self.env.same_shape(x.shape, shape):
            if before := x.made_by("RESHAPE"):
                x = before.inputs[0]
            else:
                return self._better_than_reshape(x, shape) or self._reshape(x, shape)
        return x

    def _reshape(self, x: Value, shape: Shape) -> Value:
        if not shape:  # an empty shape tensor would not count as a constant
            return self.op("RESHAPE", [x], shape, newShape=())
        # XNNPACK takes a constant shape, and one size may be left for LiteRT to work out.
        # A tensor that may be empty is kept from it: see `copies`.
        dynamic = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
        stated = list(shape)
        if dynamic and self.env.proves(lt(0, product(shape))):
            stated[max(dynamic, key=lambda axis: len(str(shape[axis])))] = -1
        return self.op("RESHAPE", [x, self.sizes.vector(stated)], shape)

    def _better_than_reshape(self, x: Value, shape: Shape) -> Value | None:
        if (node := x.made_by(*REDUCERS)) and node.options["keepDims"]:
            axes = folding.contents(node.inputs[1]).tolist()
            if shape == tuple(size for axis, size in enumerate(x.shape) if axis not in axes):
                return self.reduce(node.code, node.inputs[0], axes, keep=False)
        return self._unflattened(x, shape[:-1]) if shape[-1:] == x.shape[-1:] != () else None

    def _unflattened(self, x: Value, lead: Shape) -> Value | None:
        """A linear layer that was given a matrix only to have its result reshaped, on the tensor itself."""
        if x.constant or not (node := x.made_by("ADD", "FULLY_CONNECTED", "RESHAPE")):
            return None
        source, *others = node.inputs
        if node.code == "RESHAPE":
            return source if source.shape == (*lead, x.shape[-1]) and 0 < len(lead) < 4 else None
        is_bias = others[0].constant and others[0].rank <= 1 and source.shape == x.shape
        if node.code == "ADD" and not is_bias:
            return None
        before = self._unflattened(source, lead)
        return before and self.op(node.code, [before, *others], (*lead, x.shape[-1]), **node.options)

    def transpose(self, x: Value, permutation: Sequence[int]) -> Value:
        if before := x.made_by("TRANSPOSE"):
            earlier = folding.contents(before.inputs[1])
            x, permutation = before.inputs[0], [int(earlier[axis]) for axis in permutation]
        shape = [x.shape[axis] for axis in permutation]
        moved = [axis for axis in permutation if x.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(x, shape)
        most = self.profile.preferred_rank(x.shape) if is_static(*x.shape) else self.profile.transpose_rank
        if x.rank > most and not x.constant:
            return self.reshape(transposes.in_steps(self, x, moved, most), shape)
        staying = takewhile(lambda pair: pair[0] == pair[1], zip(moved, sorted(moved), strict=True))
        empty = [axis for axis, _ in staying if self.would_fail_on(x.shape[axis])]
        if empty and self.takes("PAD", x):
            return transposes.on_nonempty(self, x, permutation, empty)
        return self.op("TRANSPOSE", [x, self.integers(permutation)], shape)

    def takes(self, code: str, x: Value) -> bool:
        return code in self.profile.kernels and self.profile.kernels[code].takes(x)

    def would_fail_on(self, size: Size) -> bool:
        """Whether an axis may be empty, on a consumer that some empty tensors bring down."""
        return self.profile.fails_on_empty and not is_static(size) and not self.env.proves(lt(0, size))

    def gathers_well(self, x: Value, axis: int) -> bool:
        """GATHER copies whole rows, where BROADCAST_TO and STRIDED_SLICE copy single elements."""
        row = product(x.shape[axis + 1 :])
        has_long_rows = not isinstance(row, int) or row >= _SHORTEST_ROW
        return has_long_rows and self.profile.gathers_rows and self.takes("GATHER", x)

    def broadcast(self, x: Value, shape: Sequence[Size]) -> Value:
        if self.env.same_shape(x.shape, shape):
            return x
        if not _without_units(x.shape) and self.takes("FILL", x):
            return self.op("FILL", [self.sizes.vector(shape), self.reshape(x, ())], shape, x.dtype)
        growth = [(axis, size) for axis, size in enumerate(shape) if x.shape[axis] == 1 != size]
        if any(map(self.would_fail_on, shape)) and self.takes("GATHER", x):
            for axis, size in growth:  # an old BROADCAST_TO writes past an empty result
                x = self.gather(x, self.broadcast(self.integers([0]), [size]), axis)
            return x
        if len(growth) == 1 and not x.constant:
            ((axis, size),) = growth
            if x.rank > self.profile.preferred_rank(x.shape):
                before, _, after = (core := self.merge_around(x, axis)).shape
                return self.reshape(self.broadcast(core, (before, size, after)), shape)
            repeats = [x] * size if isinstance(size, int) and size <= _MOST_COPIES else []
            if repeats and x.dtype == FLOAT32 and not copies.may_be_skipped(self, repeats, axis):
                return self.concatenate(repeats, axis)  # delegates have no BROADCAST_TO
        if growth and not x.constant and self.gathers_well(x, growth[-1][0]):
            for axis, size in reversed(growth):
                x = self.gather(x, self.broadcast(self.integers([0]), [size]), axis)
            return x
        return self.op("BROADCAST_TO", [x, self.sizes.vector(shape)], shape)

    def concatenate(self, parts: Sequence[Value], axis: int = 0, is_internal: bool = False) -> Value:
        """`is_internal` says that only ops in the same XNNPACK partition will read the result."""
        if len(parts) == 1:
            return parts[0]
        before, after = parts[0].shape[:axis], parts[0].shape[axis + 1 :]
        shape = (*before, self.env.simplify(sum(part.shape[axis] for part in parts)), *after)
        if not is_internal and copies.may_be_skipped(self, parts, axis):
            nothing = self.broadcast(self.constant(0, FLOAT32), (*before, 0, *after))
            parts = [*parts, *[nothing] * (copies.MOST_DELEGATED_PARTS + 1 - len(parts))]
        return self.op("CONCATENATION", parts, shape, axis=axis)

    def gather(self, x: Value, indices: Value, axis: int = 0) -> Value:
        shape = x.shape[:axis] + indices.shape + x.shape[axis + 1 :]
        if len(shape) <= self.profile.preferred_rank(shape):
            return self.op("GATHER", [x, indices], shape, axis=axis)
        core, places = self.merge_around(x, axis), self.reshape(indices, [product(indices.shape)])
        return self.reshape(self.gather(core, places, 1), shape)

    def depth_to_space(self, x: Value, block: int) -> Value:
        """The GPU's shader takes only a batch of 1, so static images are stacked into one."""
        batch, height, width, channels = x.shape
        shape = (batch, block * height, block * width, channels // block**2)
        if batch != 1 and is_static(*x.shape):
            stacked = self.reshape(x, (1, batch * height, width, channels))
            return self.reshape(self.depth_to_space(stacked, block), shape)
        return self.op("DEPTH_TO_SPACE", [x], tuple(map(self.env.simplify, shape)), blockSize=block)

    def merge_around(self, x: Value, axis: int) -> Value:
        """`x` with three axes: those before `axis` as one, `axis`, and those after it as one."""
        return self.reshape(x, [product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :])])

    def pad(self, x: Value, widths: Sequence[tuple[Size, Size]], fill: Value | None = None) -> Value:
        if not any(size != 0 for pair in widths for size in pair):
            return x
        if x.dtype == BOOL and not x.constant:  # only the newest runtimes pad bools
            return self.cast(self.pad(self.cast(x, INT32), widths, fill and self.cast(fill, INT32)), BOOL)
        shape = [self.env.simplify(a + size + b) for size, (a, b) in zip(x.shape, widths, strict=True)]
        table = self.reshape(self.sizes.vector([size for pair in widths for size in pair]), (x.rank, 2))
        if fill is None or (fill.number == 0 and math.copysign(1, fill.number) > 0):
            return self.op("PAD", [x, table], shape)
        return self.op("PADV2", [x, table, fill], shape)

    def reduce(self, code: str, x: Value, axes: Sequence[int], keep: bool = True) -> Value:
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keep or axis not in axes]
        if all(x.shape[axis] == 1 for axis in axes):
            return self.reshape(x, shape)
        return self.op(code, [x, self.integers(sorted(axes))], shape, keepDims=keep)


def _is_lossless(x: Value, dtype: np.dtype) -> bool:
    if x.dtype.kind in "biu":
        return dtype.kind in "iu" and spans.within(x, dtype)
    return dtype == FLOAT32 and x.dtype.itemsize == 2
