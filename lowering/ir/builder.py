"""The builder, which types each op and reuses equal ones. Rules and passes make every op through it.

Axes given to it are never negative, and dtypes may be numpy's or torch's.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import sympy

from lowering.ir import dtypes, failures, ops
from lowering.ir.comparisons import DIRECTIONS
from lowering.ir.dtypes import BOOL, INT32, INT64, DType
from lowering.ir.errors import Location, Unsupported
from lowering.ir.graph import Graph, Op, Tensor
from lowering.ir.ops import Trait
from lowering.ir.peepholes import simplified, splat_value
from lowering.ir.scalars import RuntimeScalar
from lowering.ir.size_policy import ExamplePolicy, SizePolicy
from lowering.ir.user_ops import OUR_NAMESPACE
from shape_inference import (
    Condition,
    DimRange,
    Shape,
    Size,
    SizeEnv,
    eq,
    format_size,
    negate,
    product,
)
from shape_inference.conditions import fold_condition

Axes = Sequence[int]
Sizes = Sequence[Size]
Type = tuple[DType, Shape] | tuple[DType, Shape, Axes]  # the third part is `Tensor.bounded`


def sorting_order(axes: Axes) -> list[int]:
    """The places of `axes` from the lowest up. For a permutation, that is its inverse."""
    return sorted(range(len(axes)), key=axes.__getitem__)


def _key(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return (value.dtype, value.shape, value.tobytes()) if value.size <= 64 else id(value)
    return value


@functools.lru_cache(1 << 12)
def _shape_of(name: str, shapes: tuple[Shape, ...], attributes: tuple[tuple[str, Any], ...]) -> Shape:
    """Layers repeat, and so does the arithmetic on their sizes."""
    return ops.OPS[name].shape(*shapes, **dict(attributes))  # type: ignore[misc]


def _for_operand(op: str, x: Tensor) -> str:
    """Bools have no arithmetic, so logic stands for it."""
    return ops.OPS[op].on_bool or op if x.element == BOOL and op in ops.OPS else op


class Builder:
    def __init__(self, sizes: SizeEnv, policy: SizePolicy | None = None) -> None:
        self.sizes = sizes
        self.policy = policy or ExamplePolicy()
        self.location = Location()
        self.graph = self.main = Graph()
        self.is_tentative = False  # whether the ops that are added now may be taken back
        self._seen_in_main: dict[Hashable, tuple[Tensor, ...]] = {}
        self._seen = [self._seen_in_main]  # one for each visible region
        self._decompositions: dict[Hashable, Graph] = {}
        self._bodies_that_check: set[Graph] = set()
        self._bound: dict[Tensor, Size] = {}

    def checkpoint(self) -> Any:
        """Return what `restore` needs to take back the ops and sizes that are added from now on."""
        return [table.copy() for table in self._tables()], self.sizes.checkpoint()

    def restore(self, checkpoint: Any) -> None:
        tables, sizes = checkpoint
        for table, saved in zip(self._tables(), tables, strict=True):
            table.clear()
            (table.extend if isinstance(table, list) else table.update)(saved)
        self.sizes.restore(sizes)

    def _tables(self) -> list[Any]:
        return [self.graph.ops, self.main.parameters, self._seen[-1], self._decompositions, self._bound]

    # Adding ops

    @property
    def in_region(self) -> bool:
        return len(self._seen) > 1

    def value(self, dtype: DType, shape: Sizes, bounded: Axes = (), *, op: Op | None = None) -> Tensor:
        shape = tuple(map(self.sizes.simplify, shape))
        return Tensor(dtypes.element_of(dtype), shape, self, op, tuple(bounded))

    def parameter(self, dtype: DType, shape: Sequence[Size]) -> Tensor:
        self.graph.parameters.append(parameter := self.value(dtype, shape))
        return parameter

    def apply(self, name: str, operands: Sequence[Tensor], /, **attributes: Any) -> Tensor:
        """Add an op with one result and no regions, or find a value that already equals it."""
        attributes = {k: tuple(v) if isinstance(v, list | range) else v for k, v in attributes.items()}
        definition = ops.checked(name, len(operands), attributes)
        if definition.shape is None:
            raise Unsupported(f"{name} has no type rule", "add it with the builder's method of that name")
        shapes = tuple(x.shape for x in operands)
        self.policy.enforce_op(self, definition, shapes, attributes)
        attributes = definition.map_sizes(attributes, self.sizes.simplify)
        if "dtype" in attributes:
            attributes["dtype"] = dtypes.element_of(attributes["dtype"])
        key = (name, tuple(operands), *((k, _key(v)) for k, v in attributes.items()))
        if found := self._find(key):
            return found[0]
        if Trait.RESIZES in definition.traits:
            shape = _shape_of(name, shapes, tuple(attributes.items()))
        else:
            shape = definition.shape(*shapes, **attributes)
        shape = tuple(map(self.sizes.simplify, shape))
        dtype = definition.element(*(x.element for x in operands), **attributes)
        op = Op(name, tuple(operands), attributes, self.location)
        result = simplified(self, op, dtype, shape)
        if result is None:
            (result,) = self._add(op, [(dtype, shape)])
        self._seen[-1][key] = (result,)
        return result

    def append(
        self,
        name: str,
        operands: Sequence[Tensor],
        attributes: Mapping[str, Any],
        types: Sequence[Type],
        regions: Sequence[Graph] = (),
    ) -> tuple[Tensor, ...]:
        """Add an op whose result types the caller states."""
        ops.checked(name, len(operands), attributes)
        bounded = (tuple(axes) for _, _, *more in types for axes in more)
        key = (name, tuple(operands), tuple(regions), *attributes.items(), *bounded)
        if (found := self._find(key)) is None:
            op = Op(name, tuple(operands), dict(attributes), self.location, tuple(regions))
            found = self._seen[-1][key] = self._add(op, types)
        return found

    def boundary(self, x: Tensor) -> Tensor:
        """A new value that equals `x`. No simplification sees through it, and any pass removes it."""
        return self._add(Op("convert", (x,), {"dtype": x.element}, self.location), [(x.element, x.shape)])[0]

    def _find(self, key: Hashable) -> tuple[Tensor, ...] | None:
        return next((seen[key] for seen in self._seen if key in seen), None)

    def _add(self, op: Op, types: Sequence[Type]) -> tuple[Tensor, ...]:
        op.results = tuple(self.value(*type_, op=op) for type_ in types)
        self.graph.ops.append(op)
        return op.results

    @contextmanager
    def inside(self, graph: Graph, closed: bool = False) -> Iterator[None]:
        """Add ops to `graph`, which may use the values around it unless it is `closed`."""
        outer = self.graph, self._seen
        self.graph, self._seen = graph, [{}, {}] if closed else [*self._seen, {}]
        try:
            yield
        finally:
            self.graph, self._seen = outer

    @contextmanager
    def outermost(self) -> Iterator[None]:
        """Add ops to the main graph, from inside any region."""
        inner = self.graph, self._seen
        self.graph, self._seen = self.main, [self._seen_in_main]
        try:
            yield
        finally:
            self.graph, self._seen = inner

    def region(
        self, like: Sequence[Tensor], build: Callable[..., Sequence[Tensor]], closed: bool = False
    ) -> Graph:
        """The graph that `build` makes from parameters typed `like` these values."""
        with self.inside(graph := Graph(), closed):
            graph.results = list(build(*(self.parameter(x.element, x.shape) for x in like)))
        graph.prune()
        return graph

    def finish(self, results: Sequence[Tensor]) -> Graph:
        self.graph.results = list(results)
        self.graph.prune()
        self._seen_in_main.clear()
        return self.graph

    # Sizes

    def require(self, condition: Condition, message: str = "") -> None:
        """State what the op needs of the sizes. Inputs that break it are refused when called."""
        self.policy.enforce(self, condition, message)

    def decide(self, condition: Condition) -> bool:
        """Take the example's side of a branch, and require it. Prefer code that has no branch."""
        if self.sizes.proves(condition):
            return True
        choice = bool(self.sizes.holds_for_example(condition))
        self.require(condition if choice else negate(condition))
        return choice

    def static(self, size: Size, what: str) -> int:
        """`size` as an int, for the attributes that StableHLO cannot take at run time."""
        if isinstance(size := self.sizes.simplify(size), int):
            return size
        raise Unsupported(
            f"{what} must be fixed, but it is {self.sizes.describe(size)}",
            "use a constant there, or leave that axis out of dynamic_shapes",
        )

    def pin(self, size: Size, what: str) -> int:
        """Take the example's value of `size`, and require it."""
        if (fixed := self.sizes.example(size)) is None:
            return self.static(size, what)
        self.require(eq(size, fixed))
        return fixed

    def truth(self, condition: Condition) -> Tensor:
        """A bool scalar that tells at run time whether `condition` holds."""
        return fold_condition(
            condition, lambda c: self.compare(DIRECTIONS[c.relation], self.size(c.left), self.size(c.right))
        )

    def size(self, size: Size, dtype: DType = INT64) -> Tensor:
        """A scalar that holds `size`."""
        return self.apply("size", [], size=size, dtype=dtype)

    def bind_size(self, value: Tensor, dim: DimRange) -> Size:
        """Make the integer scalar `value` known as the value-dependent size `dim`."""
        if self.in_region:
            raise Unsupported(
                "a size that depends on values arises inside control flow", "compute it outside"
            )
        value = self.convert(value, INT64)
        self._bound[value] = self.sizes.declare(dim)
        self.append("bind_size", [value], {"name": dim.name}, [])
        return self._bound[value]

    @property
    def bound_sizes(self) -> Mapping[Tensor, Size]:
        return self._bound

    def known_size(self, value: Tensor) -> Size | None:
        """The symbol that the scalar `value` was bound to, if any."""
        return self._bound.get(self.convert(value, INT64))

    def check(self, ok: Tensor, message: str, kind: str = "value") -> None:
        """Fail the call unless all of `ok` is true. Kind "index" guards the indices of a gather.

        In a region, it stays only until the op that holds the region is added, which carries it out.
        """
        holds = self.reduce(ok, "and", range(ok.rank))
        if not (self.in_region and splat_value(holds)):
            self.append("check", [holds], {"message": message, "kind": kind}, [])

    # Making values

    def constant(self, value: Any, dtype: DType | None = None, name: str = "") -> Tensor:
        """An array or a number. One with a `name` is a weight, and is never copied."""
        array = np.asarray(value) if dtype is None else dtypes.to_array(value, dtype)
        return self.apply("constant", [], value=array, name=name)

    def tensor(self, value: Any, dtype: DType) -> Tensor:
        """A tensor, number, size or run-time scalar, as a tensor of `dtype`."""
        dtype = dtypes.element_of(dtype)
        if isinstance(value, Tensor):
            return self.convert(value, dtype)
        if isinstance(value, RuntimeScalar):
            return value.build(self, dtype)
        if isinstance(value, sympy.Expr):
            return self.convert(self.size(value, dtype if dtype == INT32 else INT64), dtype)
        return self.constant(value, dtype)

    def full(self, shape: Sizes, value: Any, dtype: DType) -> Tensor:
        return self.broadcast(self.tensor(value, dtype), shape)

    def iota(self, shape: Sizes, axis: int = 0, dtype: DType = INT32) -> Tensor:
        """0, 1, 2... along `axis`. The op itself is always 1-D."""
        return self.broadcast(self.apply("iota", [], shape=(shape[axis],), dtype=dtype), shape, [axis])

    # Elementwise ops. Their operands in the graph all have the shape of the result.

    def same_size(self, a: Size, b: Size) -> Size:
        """Require that two sizes agree, and give the simpler."""
        if a != b:
            self.require(eq(a, b), f"the sizes {format_size(a)} and {format_size(b)} must be equal")
        return b if isinstance(b, int) else a

    def broadcast_shapes(self, *shapes: Shape) -> Shape:
        result: list[Size] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, size in enumerate(shape, len(result) - len(shape)):
                if result[axis] == 1 or self._stretches(result[axis], size):
                    result[axis] = size
                elif size != 1 and not self._stretches(size, result[axis]):
                    result[axis] = self.same_size(result[axis], size)
        return tuple(result)

    def _stretches(self, size: Size, target: Size) -> bool:
        """Whether a symbolic `size` is 1 against a larger `target`, as it is in the example."""
        if isinstance(size, int) or size == target or self.sizes.example(size) != 1:
            return False
        return self.sizes.example(target) != 1 and self.decide(eq(size, 1))

    def _alike(self, operands: Sequence[Any], shape: Shape = ()) -> list[Tensor]:
        tensors = [x for x in operands if isinstance(x, Tensor)]
        if len({x.element for x in tensors}) != 1:
            raise TypeError(f"operands must share one dtype: {tensors}")
        shape = self.broadcast_shapes(shape, *(x.shape for x in tensors))
        return [self.broadcast(self.tensor(x, tensors[0].element), shape) for x in operands]

    def elementwise(self, op: str, *operands: Any) -> Tensor:
        """An elementwise op of the table. Operands broadcast, and numbers take the tensors' dtype."""
        if Trait.ELEMENTWISE not in ops.checked(op, len(operands), {}).traits:
            raise Unsupported(f"{op} is not elementwise", "correct the rule")
        tensors = self._alike(operands)
        return self.apply(_for_operand(op, tensors[0]), tensors)

    def maximum(self, x: Any, y: Any) -> Tensor:
        return self.elementwise("maximum", x, y)

    def minimum(self, x: Any, y: Any) -> Tensor:
        return self.elementwise("minimum", x, y)

    def clamp(self, x: Tensor, low: Any, high: Any) -> Tensor:
        return self.minimum(self.maximum(x, low), high)

    def compare(self, direction: str, x: Any, y: Any) -> Tensor:
        return self.apply("compare", self._alike([x, y]), direction=direction)

    def eq(self, x: Any, y: Any) -> Tensor:
        return self.compare("EQ", x, y)

    def ne(self, x: Any, y: Any) -> Tensor:
        return self.compare("NE", x, y)

    def select(self, where: Tensor, x: Any, y: Any) -> Tensor:
        """`x` where true, else `y`. At least one of the two must be a tensor."""
        x, y = self._alike([x, y], where.shape)
        return self.apply("select", [self.broadcast(where, x.shape), x, y])

    def convert(self, x: Tensor, dtype: DType) -> Tensor:
        dtype = dtypes.element_of(dtype)
        if x.element == dtype:
            return x
        if dtype == BOOL:
            return self.ne(x, 0)
        if x.is_complex and dtype.kind != "c":
            x = self.elementwise("real", x)
        if dtype.kind == "c" and not x.is_complex:
            return self.elementwise("complex", self.convert(x, dtypes.real_of(dtype)), 0)
        return self.apply("convert", [x], dtype=dtype)

    def bitcast(self, x: Tensor, dtype: DType) -> Tensor:
        """The same bits as another dtype of the same width."""
        return self.apply("bitcast_convert", [x], dtype=dtype)

    # Moving data

    def broadcast(self, x: Tensor, shape: Sizes, dims: Axes | None = None) -> Tensor:
        """Axis i of `x` becomes axis `dims[i]`, by default counted from the end. Only a fixed 1 grows."""
        dims = list(range(len(shape) - x.rank, len(shape)) if dims is None else dims)
        if dims != sorted(dims):
            x, dims = self.transpose(x, sorting_order(dims)), sorted(dims)
        own = [
            1 if self._stretches(size, shape[axis]) else size
            for size, axis in zip(x.shape, dims, strict=True)
        ]
        if tuple(own) != x.shape:
            (x,) = self.append("reshape", [x], {"shape": tuple(own)}, [(x.element, tuple(own))])
        for size, axis in zip(x.shape, dims, strict=True):
            if size != 1:
                self.same_size(size, shape[axis])
        return self.apply("broadcast_in_dim", [x], shape=tuple(shape), dims=tuple(dims))

    def reshape(self, x: Tensor, shape: Sizes) -> Tensor:
        self.same_size(x.numel, product(shape))
        return self.apply("reshape", [x], shape=tuple(shape))

    def unsqueeze(self, x: Tensor, *axes: int) -> Tensor:
        """Insert axes of size 1; `axes` are their places in the result."""
        sizes = iter(x.shape)
        return self.reshape(x, [1 if axis in axes else next(sizes) for axis in range(x.rank + len(axes))])

    def squeeze(self, x: Tensor, *axes: int) -> Tensor:
        return self.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])

    def transpose(self, x: Tensor, permutation: Axes) -> Tensor:
        return self.apply("transpose", [x], permutation=tuple(permutation))

    def move_axis(self, x: Tensor, source: int, destination: int) -> Tensor:
        order = [axis for axis in range(x.rank) if axis != source]
        return self.transpose(x, [*order[:destination], source, *order[destination:]])

    def slice(self, x: Tensor, start: Sizes, limit: Sizes, stride: Axes | None = None) -> Tensor:
        """The caller sees to `0 <= start <= limit <= size`. Strides are fixed and positive."""
        return self.apply("slice", [x], start=start, limit=limit, stride=stride or [1] * x.rank)

    def slice_axis(self, x: Tensor, axis: int, start: Size, limit: Size, stride: int = 1) -> Tensor:
        starts, limits, strides = [0] * x.rank, list(x.shape), [1] * x.rank
        starts[axis], limits[axis], strides[axis] = start, limit, stride
        return self.slice(x, starts, limits, strides)

    def dynamic_slice(self, x: Tensor, starts: Sequence[Any], shape: Sizes) -> Tensor:
        """A block of fixed `shape` whose corner is known at run time; it is clamped into `x`."""
        shape = tuple(self.static(size, "the size of a slice at a computed position") for size in shape)
        return self.apply("dynamic_slice", [x, *(self.tensor(s, INT32) for s in starts)], shape=shape)

    def update_slice(self, x: Tensor, update: Tensor, starts: Sequence[Any]) -> Tensor:
        """`x` with `update` written at a corner that is clamped so that it fits."""
        if self.sizes.same_shape(x.shape, update.shape):
            return update
        return self.apply("dynamic_update_slice", [x, update, *(self.tensor(s, INT32) for s in starts)])

    def pad(self, x: Tensor, value: Any, low: Sizes, high: Sizes, interior: Axes | None = None) -> Tensor:
        """`low` and `high` are never negative; crop with `slice`."""
        operands = [x, self.tensor(value, x.element)]
        return self.apply("pad", operands, low=low, high=high, interior=interior or [0] * x.rank)

    def pad_axis(
        self, x: Tensor, axis: int, low: Size, high: Size, value: Any = 0, interior: int = 0
    ) -> Tensor:
        lows, highs, gaps = ([n if i == axis else 0 for i in range(x.rank)] for n in (low, high, interior))
        return self.pad(x, value, lows, highs, gaps)

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        for part in parts[1:]:
            for other in set(range(part.rank)) - {axis}:
                self.same_size(parts[0].shape[other], part.shape[other])
        return self.apply("concatenate", parts, axis=axis)

    def stack(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return self.concatenate([self.unsqueeze(part, axis) for part in parts], axis)

    def reverse(self, x: Tensor, axes: Axes) -> Tensor:
        return self.apply("reverse", [x], axes=tuple(sorted(axes)))

    # Gathers and scatters. Indices must be in range: XLA clamps or drops the others, and LiteRT fails.

    def take(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        """As `numpy.take`: the shape of `indices` replaces `axis`."""
        return self.apply("take", [x, indices], axis=axis)

    def gather_nd(self, x: Tensor, indices: Tensor) -> Tensor:
        """The last axis of `indices`, of fixed size k, addresses the first k axes of `x`."""
        return self.apply("gather_nd", [x, indices])

    def scatter(self, x: Tensor, indices: Tensor, updates: Tensor, combiner: str = "set") -> Tensor:
        """The inverse of `gather_nd`. `combiner` is "set" or one of `reduce`'s."""
        updates = self.broadcast(updates, indices.shape[:-1] + x.shape[indices.shape[-1] :])
        return self.apply("scatter", [x, indices, updates], combiner=_for_operand(combiner, x))

    # Reading across axes

    def reduce(self, x: Tensor, combiner: str, axes: Axes, keepdim: bool = False) -> Tensor:
        """`combiner` is "add", "multiply", "maximum", "minimum", "and" or "or"."""
        result = self.apply("reduce", [x], combiner=_for_operand(combiner, x), axes=tuple(sorted(axes)))
        return self.unsqueeze(result, *axes) if keepdim else result

    def reduce_window(
        self, x: Tensor, combiner: str, window: Axes, stride: Axes, low: Axes, high: Axes, dilation: Axes
    ) -> Tensor:
        """Each list is fixed and covers every axis. The padding holds the combiner's identity."""
        lists = {"window": window, "stride": stride, "low": low, "high": high, "dilation": dilation}
        return self.apply("reduce_window", [x], combiner=_for_operand(combiner, x), **lists)

    def dot_general(
        self, x: Tensor, y: Tensor, contract: tuple[Axes, Axes], batch: tuple[Axes, Axes] = ((), ())
    ) -> Tensor:
        """The result has the batch axes, then the other axes of `x`, then those of `y`."""
        for left, right in zip([*contract[0], *batch[0]], [*contract[1], *batch[1]], strict=True):
            self.same_size(x.shape[left], y.shape[right])
        axes = {"lhs_batch": batch[0], "rhs_batch": batch[1]}
        return self.apply("dot_general", [x, y], **axes, lhs_contract=contract[0], rhs_contract=contract[1])

    def convolution(
        self,
        x: Tensor,
        kernel: Tensor,
        stride: Axes,
        low: Axes,
        high: Axes,
        dilation: Axes,
        groups: int = 1,
        lhs_dilation: Axes | None = None,
    ) -> Tensor:
        """`x` is [N, C, *spatial] and `kernel` [O, C / groups, *spatial]. Padding may be negative."""
        self.same_size(x.shape[1], kernel.shape[1] * groups)
        lhs_dilation = lhs_dilation or [1] * len(stride)
        window = {"stride": stride, "low": low, "high": high, "lhs_dilation": lhs_dilation}
        return self.apply("convolution", [x, kernel], **window, dilation=dilation, groups=groups)

    def sort(self, operands: Sequence[Tensor], axis: int, descending: bool = False) -> tuple[Tensor, ...]:
        """A stable sort of all the operands by the first. NaN is the largest value."""
        types = [(x.element, operands[0].shape) for x in operands]
        return self.append("sort", operands, {"axis": axis, "descending": descending}, types)

    def fft(self, x: Tensor, kind: str, lengths: Axes) -> Tensor:
        """A `kind` "FFT", "IFFT", "RFFT" or "IRFFT" over the last axes, whose signal `lengths` are fixed."""
        return self.apply("fft", [x], kind=kind, lengths=tuple(lengths))

    def custom_call(
        self, target: str, operands: Sequence[Tensor], attributes: str, types: Sequence[Type]
    ) -> tuple[Tensor, ...]:
        """An op that only the user's own compiler knows. `ir/user_ops.py` describes `attributes`."""
        op = Op("custom_call", tuple(operands), {"target": target, "attributes": attributes}, self.location)
        return self._add(op, types)

    # Regions

    def while_loop(
        self, carried: Sequence[Tensor], test: Callable[..., Tensor], step: Callable[..., Sequence[Tensor]]
    ) -> tuple[Tensor, ...]:
        """Repeat `step` while `test` gives a true scalar. The carried shapes do not change."""
        return failures.add_loop(self, carried, test, step)

    def cond(
        self, test: Tensor, if_true: Callable[[], Sequence[Tensor]], if_false: Callable[[], Sequence[Tensor]]
    ) -> tuple[Tensor, ...]:
        """Run one of two branches, whose results have the same shapes."""
        if (known := splat_value(test)) is not None:
            return tuple((if_true if known else if_false)())
        regions = [self.region([], if_true), self.region([], if_false)]
        self.agree(regions[0].results, regions[1].results)
        return failures.add_branch(self, test, regions)

    def agree(self, first: Sequence[Tensor], second: Sequence[Tensor]) -> None:
        """Require that the values of two paths have the same types."""
        for x, y in zip(first, second, strict=True):
            if (x.element, x.rank) != (y.element, y.rank):
                raise Unsupported(f"a value is {x} on one path and {y} on another")
            for a, b in zip(x.shape, y.shape, strict=True):
                self.same_size(a, b)

    def composite(
        self,
        name: str,
        operands: Sequence[Tensor],
        attributes: Mapping[str, Any],
        decompose: Callable[..., Sequence[Tensor]],
        key: Hashable = None,
    ) -> tuple[Tensor, ...]:
        """A named op with `decompose(*operands)` as its meaning.

        Ours share a body if they are alike, so `key` holds any sizes that the body also uses.
        """
        signature = (name, key, *((x.element, x.shape) for x in operands), *attributes.items())
        if signature not in self._decompositions or not name.startswith(OUR_NAMESPACE):
            self._decompositions[signature] = self.region(operands, decompose, closed=True)
        body = self._decompositions[signature]
        if failures.checks_in(body):
            failures.drop_checks(body)
            self._bodies_that_check.add(body)
        if body in self._bodies_that_check:
            # A kernel may replace the body, so its checks are made outside. The rest of this is pruned.
            decompose(*operands)
        types = [(x.element, x.shape) for x in body.results]
        return self.append("composite", operands, {"name": name, **attributes}, types, [body])
