"""Adding nodes to a subgraph: equal ones are shared, constant ones folded and needless ones skipped."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from lowering.ir import BOOL, FLOAT32, INT32, Location
from lowering.tflite.ir import broadcasts, copies, folding, kernels, rows, slices, spans, transposes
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
    """Return the shape that `values` broadcast to, by NumPy's rules."""
    rank = max(value.rank for value in values)
    columns = zip(*((1,) * (rank - value.rank) + value.shape for value in values), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def _has_one_element(x: Value) -> bool:
    return all(size == 1 for size in x.shape)


def _is_identity_operand(code: str, x: Value, y: Value) -> bool:
    """Return whether the binary op gives `x` back, as `x * 1` does."""
    if y.rank > x.rank:
        return False
    if code in ("MUL", "DIV"):
        return y.number == 1
    # Adding 0 to a float is not the identity, since it turns -0.0 into 0.0.
    return code in ("ADD", "SUB") and not x.is_float and y.number == 0


class Emitter:
    """Builds the nodes of one subgraph. The emitter of a loop's body or a branch has an `outer` one."""

    def __init__(self, env: SizeEnv, profile: Profile, outer: Emitter | None = None) -> None:
        self.env = env
        self.profile = profile
        self.nodes: list[Node] = []
        self.location: Location = outer.location if outer else Location()
        self.sizes: SizeValues = SizeValues(self, outer.sizes if outer else None)
        # Constants belong to no subgraph, so all share them. Nodes are shared only within one.
        self._constants: dict[Hashable, list[Value]] = outer._constants if outer else {}
        self._seen: dict[Hashable, list[Value]] = {}

    def parameter(self, dtype: np.dtype, shape: Shape) -> Value:
        return Value(dtype, shape, span=spans.span_of_dtype(dtype))

    def constant(self, data: Any, dtype: np.dtype | None = None) -> Value:
        """Return the constant that holds `data`, which is the same value each time that it is asked for."""
        array = np.asarray(data, dtype)
        is_small = array.size <= _SMALL
        # A large array is recognised by its address, because reading all of a weight would be slow.
        identity = array.tobytes() if is_small else (array.ctypes.data, array.strides)
        key = (array.dtype, array.shape, identity)
        if key not in self._constants:
            value = Value(array.dtype, array.shape, data=array, constant=True, known_at_allocation=True)
            value.span = spans.span_of_array(array) if is_small else spans.span_of_dtype(array.dtype)
            value.is_prequantized = array.dtype in (INT8, UINT8) and array.ndim > 1 and array.size > 1
            self._constants[key] = [value]
        return self._constants[key][0]

    def integers(self, data: Any) -> Value:
        return self.constant(data, INT32)

    def add(
        self, code: str, inputs: Sequence[Value], types: Sequence[tuple[np.dtype, Shape]], **options: Any
    ) -> list[Value]:
        """Return the outputs of a node. An equal node is reused, and one on constants is folded."""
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
        """Return the one output of a node. By default it has the dtype of the first input."""
        dtype = inputs[0].dtype if dtype is None else np.dtype(dtype)
        if moved := rows.on_rows(self, code, inputs, tuple(shape), options):
            return moved
        return self.add(code, inputs, [(dtype, tuple(shape))], **options)[0]

    def add_new(
        self, code: str, inputs: Sequence[Value], types: Sequence[tuple[np.dtype, Shape]], **options: Any
    ) -> Node:
        """Append a node that is neither shared nor folded, and return it."""
        node = self._node(code, inputs, types, options)
        self._append(node)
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
        """Return the elements of `x` in a tensor of their own, which is filled at each call."""
        code = "QUANTIZE" if x.grid else "CAST"
        (copy,) = self.add_new(code, [x], [(x.dtype, x.shape)]).outputs
        copy.grid = x.grid
        return copy

    def fail_if(self, bad: Value, message: str) -> None:
        """Fail the call if any of `bad` is true. LiteRT has no assertion, but GATHER checks its index."""
        if not self.profile.has_checks:
            return
        bad = self.reduce("REDUCE_ANY", bad, range(bad.rank), keep=False)
        if bad.number is not False:
            table = self.integers([0])
            index = self.cast(bad, INT32)  # 1 is out of range
            node = self.add_new("GATHER", [table, index], [(INT32, ())], axis=0)
            node.is_check = True
            node.outputs[0].name = f"{CHECK_PREFIX}{message};"

    def finish(self, inputs: Sequence[Value], results: Sequence[Value]) -> Subgraph:
        """Return the subgraph of the nodes so far.

        LiteRT wants each output to be a tensor of its own that a node of this subgraph fills, so other
        results are copied.
        """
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
        """Return the op on operands that broadcast. A Python number takes the dtype of the other operand."""
        if not isinstance(x, Value):
            x = self.constant(x, y.dtype)
        if not isinstance(y, Value):
            y = self.constant(y, x.dtype)
        if code in ("ADD", "MUL") and x.constant:  # fusion looks for the constant on the right
            x, y = y, x
        if _is_identity_operand(code, x, y):
            return x
        dtype = BOOL if code in COMPARISONS else x.dtype
        return broadcasts.elementwise(self, code, [x, y], broadcast_shape(x, y), dtype)

    def select(self, where: Value, x: Value, y: Value) -> Value:
        shape = broadcast_shape(where, x, y)
        if where.number is not None:
            chosen = x if where.number else y
            if chosen.shape == shape:
                return chosen
        return broadcasts.elementwise(self, "SELECT_V2", [where, x, y], shape, x.dtype)

    def cast(self, x: Value, dtype: Any) -> Value:
        """Return `x` as `dtype`. An earlier cast that lost nothing is skipped."""
        earlier = x.made_by("CAST")
        if x.dtype != dtype and earlier and _is_lossless(earlier.inputs[0], x.dtype):
            x = earlier.inputs[0]
        if x.dtype == dtype:
            return x
        return self.op("CAST", [x], x.shape, dtype)

    def quantize(self, x: Value, grid: Grid) -> Value:
        quantized = self.op("QUANTIZE", [x], x.shape, grid.dtype, grid=grid)
        quantized.grid = grid
        return quantized

    def bitcast(self, x: Value, dtype: Any) -> Value:
        """Return the bits of `x` as `dtype`. A narrower dtype adds a last axis, and a wider drops it."""
        earlier = x.made_by("BITCAST")
        if earlier and earlier.inputs[0].dtype == dtype:
            return earlier.inputs[0]
        if x.dtype == dtype:
            return x
        old_bytes = x.dtype.itemsize
        new_bytes = np.dtype(dtype).itemsize
        shape = x.shape
        if new_bytes > old_bytes:
            shape = shape[:-1]
        elif new_bytes < old_bytes:
            shape = (*shape, old_bytes // new_bytes)
        return self.op("BITCAST", [x], shape, dtype)

    # Moving data

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        """Return `x` with another shape. A chain of reshapes becomes at most one."""
        shape = tuple(shape)
        while not self.env.same_shape(x.shape, shape):
            if before := x.made_by("RESHAPE"):
                x = before.inputs[0]
            else:
                return self._absorb_reshape(x, shape) or self._reshape(x, shape)
        return x

    def _reshape(self, x: Value, shape: Shape) -> Value:
        if not shape:  # an empty shape tensor would not count as a constant
            return self.op("RESHAPE", [x], shape, newShape=())
        # XNNPACK takes a constant shape, and one size may be left for LiteRT to work out.
        # A tensor that may be empty is kept from it: see `copies`.
        dynamic = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
        stated = list(shape)
        if dynamic and self.env.proves(lt(0, product(shape))):
            most_complex = max(dynamic, key=lambda axis: len(str(shape[axis])))
            stated[most_complex] = -1
        return self.op("RESHAPE", [x, self.sizes.vector(stated)], shape)

    def _absorb_reshape(self, x: Value, shape: Shape) -> Value | None:
        """Return the op that made `x`, redone so that it gives `shape` itself, or None if it cannot."""
        if (node := x.made_by(*REDUCERS)) and node.options["keepDims"]:
            axes = folding.contents(node.inputs[1]).tolist()
            if shape == tuple(size for axis, size in enumerate(x.shape) if axis not in axes):
                return self.reduce(node.code, node.inputs[0], axes, keep=False)
        if shape and shape[-1:] == x.shape[-1:]:
            return self._linear_without_flattening(x, shape[:-1])
        return None

    def _linear_without_flattening(self, x: Value, leading: Shape) -> Value | None:
        """Return `x` with the `leading` axes, if it is a linear layer on a tensor flattened from them.

        FULLY_CONNECTED takes that tensor as it is, which saves the reshapes before and after it.
        """
        node = x.made_by("ADD", "FULLY_CONNECTED", "RESHAPE")
        if x.constant or not node:
            return None
        source, *others = node.inputs
        shape = (*leading, x.shape[-1])
        if node.code == "RESHAPE":
            return source if source.shape == shape and 0 < len(leading) < 4 else None
        is_bias = others[0].constant and others[0].rank <= 1 and source.shape == x.shape
        if node.code == "ADD" and not is_bias:
            return None
        unflattened = self._linear_without_flattening(source, leading)
        if unflattened is None:
            return None
        return self.op(node.code, [unflattened, *others], shape, **node.options)

    def transpose(self, x: Value, permutation: Sequence[int]) -> Value:
        """Return `x` with its axes permuted. Two transposes in a row become one."""
        if before := x.made_by("TRANSPOSE"):
            earlier = folding.contents(before.inputs[1])
            x = before.inputs[0]
            permutation = [int(earlier[axis]) for axis in permutation]
        shape = [x.shape[axis] for axis in permutation]
        moved = [axis for axis in permutation if x.shape[axis] != 1]
        if moved == sorted(moved):  # only axes of size 1 change places
            return self.reshape(x, shape)
        max_rank = self.profile.transpose_rank
        if is_static(*x.shape):
            max_rank = self.profile.preferred_rank(x.shape)
        if x.rank > max_rank and not x.constant:
            return self.reshape(transposes.in_steps(self, x, moved, max_rank), shape)
        staying = takewhile(lambda pair: pair[0] == pair[1], zip(moved, sorted(moved), strict=True))
        empty = [axis for axis, _ in staying if self.would_fail_on(x.shape[axis])]
        if empty and self.takes("PAD", x):
            return transposes.on_nonempty(self, x, permutation, empty)
        return self.op("TRANSPOSE", [x, self.integers(permutation)], shape)

    def takes(self, code: str, x: Value) -> bool:
        """Return whether the target has a kernel for `code` that accepts the dtype and rank of `x`."""
        return code in self.profile.kernels and self.profile.kernels[code].takes(x)

    def would_fail_on(self, size: Size) -> bool:
        """Return whether an axis of this size may be empty, on a target that such tensors can crash."""
        return self.profile.fails_on_empty and not is_static(size) and not self.env.proves(lt(0, size))

    def gathers_well(self, x: Value, axis: int) -> bool:
        """Return whether GATHER is the fastest way to copy `x` along `axis`.

        It copies whole rows, where BROADCAST_TO and STRIDED_SLICE copy single elements.
        """
        row = product(x.shape[axis + 1 :])
        has_long_rows = not isinstance(row, int) or row >= _SHORTEST_ROW
        return has_long_rows and self.profile.gathers_rows and self.takes("GATHER", x)

    def broadcast(self, x: Value, shape: Sequence[Size]) -> Value:
        """Return `x` repeated along its axes of size 1, by the fastest op that is safe for `shape`."""
        if self.env.same_shape(x.shape, shape):
            return x
        if _has_one_element(x) and self.takes("FILL", x):
            return self.op("FILL", [self.sizes.vector(shape), self.reshape(x, ())], shape, x.dtype)
        growth = [(axis, size) for axis, size in enumerate(shape) if x.shape[axis] == 1 and size != 1]
        if any(map(self.would_fail_on, shape)) and self.takes("GATHER", x):
            for axis, size in growth:  # an old BROADCAST_TO writes past an empty result
                x = self.gather(x, self.broadcast(self.integers([0]), [size]), axis)
            return x
        if len(growth) == 1 and not x.constant:
            ((axis, size),) = growth
            if x.rank > self.profile.preferred_rank(x.shape):
                core = self.merge_around(x, axis)
                before, _, after = core.shape
                return self.reshape(self.broadcast(core, (before, size, after)), shape)
            repeats = [x] * size if isinstance(size, int) and size <= _MOST_COPIES else []
            if repeats and x.dtype == FLOAT32 and not copies.may_be_skipped(self, repeats, axis):
                return self.concatenate(repeats, axis)  # delegates have no BROADCAST_TO
        if growth and not x.constant and self.gathers_well(x, growth[-1][0]):
            for axis, size in reversed(growth):
                x = self.gather(x, self.broadcast(self.integers([0]), [size]), axis)
            return x
        return self.op("BROADCAST_TO", [x, self.sizes.vector(shape)], shape)

    def concatenate(self, parts: Sequence[Value], axis: int = 0, *, is_internal: bool = False) -> Value:
        """Return `parts` joined along `axis`.

        `is_internal` says that only ops in the same XNNPACK partition will read the result.
        """
        parts = slices.rejoined(parts, axis)
        if len(parts) == 1:
            return parts[0]
        before = parts[0].shape[:axis]
        after = parts[0].shape[axis + 1 :]
        shape = (*before, self.env.simplify(sum(part.shape[axis] for part in parts)), *after)
        if not is_internal and copies.may_be_skipped(self, parts, axis):
            # Empty parts bring the count beyond what XNNPACK takes, so LiteRT's own kernel runs.
            empty = self.broadcast(self.constant(0, FLOAT32), (*before, 0, *after))
            missing = copies.MOST_DELEGATED_PARTS + 1 - len(parts)
            parts = [*parts, *[empty] * missing]
        return self.op("CONCATENATION", parts, shape, axis=axis)

    def gather(self, x: Value, indices: Value, axis: int = 0) -> Value:
        shape = x.shape[:axis] + indices.shape + x.shape[axis + 1 :]
        if len(shape) <= self.profile.preferred_rank(shape):
            return self.op("GATHER", [x, indices], shape, axis=axis)
        core = self.merge_around(x, axis)
        flat_indices = self.reshape(indices, [product(indices.shape)])
        return self.reshape(self.gather(core, flat_indices, axis=1), shape)

    def depth_to_space(self, x: Value, block: int) -> Value:
        """Return an NHWC image with its channels spread over blocks of pixels.

        The GPU's shader takes only a batch of 1, so static images are stacked into one.
        """
        batch, height, width, channels = x.shape
        shape = (batch, block * height, block * width, channels // block**2)
        if batch != 1 and is_static(*x.shape):
            stacked = self.reshape(x, (1, batch * height, width, channels))
            return self.reshape(self.depth_to_space(stacked, block), shape)
        return self.op("DEPTH_TO_SPACE", [x], tuple(map(self.env.simplify, shape)), blockSize=block)

    def merge_around(self, x: Value, axis: int) -> Value:
        """Return `x` with three axes: those before `axis` as one, `axis`, and those after it as one."""
        return self.reshape(x, [product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :])])

    def pad(self, x: Value, widths: Sequence[tuple[Size, Size]], fill: Value | None = None) -> Value:
        """Return `x` with `widths[axis]` elements before and after each axis. They are `fill`, or zeros."""
        flat_widths = [size for pair in widths for size in pair]
        if all(size == 0 for size in flat_widths):
            return x
        if x.dtype == BOOL and not x.constant:  # only the newest runtimes pad bools
            integers = self.cast(x, INT32)
            if fill is not None:
                fill = self.cast(fill, INT32)
            return self.cast(self.pad(integers, widths, fill), BOOL)
        shape = [self.env.simplify(a + size + b) for size, (a, b) in zip(x.shape, widths, strict=True)]
        table = self.reshape(self.sizes.vector(flat_widths), (x.rank, 2))
        if fill is None or (fill.number == 0 and math.copysign(1, fill.number) > 0):  # PAD cannot give -0.0
            return self.op("PAD", [x, table], shape)
        return self.op("PADV2", [x, table, fill], shape)

    def reduce(self, code: str, x: Value, axes: Sequence[int], *, keep: bool = True) -> Value:
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keep or axis not in axes]
        if all(x.shape[axis] == 1 for axis in axes):
            return self.reshape(x, shape)
        return self.op(code, [x, self.integers(sorted(axes))], shape, keepDims=keep)


def _is_lossless(x: Value, dtype: np.dtype) -> bool:
    """Return whether `dtype` holds every element of `x` exactly."""
    if x.dtype.kind in "biu":
        return dtype.kind in "iu" and spans.within(x, dtype)
    return dtype == FLOAT32 and x.dtype.itemsize == 2
