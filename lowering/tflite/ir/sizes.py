"""Symbolic sizes as tensors.

LiteRT can size its outputs before it runs only if every shape comes from the few ops that it evaluates
while allocating. These include MUL, but not ADD, SUB or DIV. So sums and quotients are measured instead:
the length of RANGE(a, b, step) is (b - a) / step, rounded up.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import sympy

from lowering.ir import INT32, INT64
from lowering.ir.size_arithmetic import SizeArithmetic
from lowering.tflite.ir import spans
from lowering.tflite.ir.division import floor_divide
from lowering.tflite.ir.graph import UNNAMED, Value
from shape_inference import DimRange, Size, is_static, le, maximum, minimum, names_in, symbol
from shape_inference.expressions import SYMBOLIC, FloorDiv, Max, Min, fold
from shape_inference.solving import find_sources

if TYPE_CHECKING:
    from lowering.tflite.ir.emitter import Emitter

_Count: TypeAlias = int | Value  # never negative
_Difference: TypeAlias = tuple[_Count, _Count]
_CODES = {"add": "ADD", "multiply": "MUL", "maximum": "MAXIMUM", "minimum": "MINIMUM", "EQ": "EQUAL"}
_MOST_INT32 = 2**31 - 1
_LONG_RANGE = 1 << 16  # elements
_TOO_LONG_TO_MEASURE = 1 << 28


def _at_most(a: Size, b: Size) -> Size:
    reachable = [n for n in (a, b) if not (isinstance(n, int) and n >= _MOST_INT32)]
    return reachable[0] if len(reachable) == 1 else minimum(a, b)


def _at_least(a: Size, b: Size) -> Size:
    reachable = [n for n in (a, b) if not (isinstance(n, int) and n <= -_MOST_INT32)]
    return reachable[0] if len(reachable) == 1 else maximum(a, b)


def _largest_number(size: Size) -> int:
    return max((abs(int(n)) for n in sympy.sympify(size).atoms(sympy.Integer)), default=0)


def _without_int32_clamps(size: Size) -> Size:
    """A 64-bit index is clamped to the ends of int32, and every size here lies between those anyway."""
    if _largest_number(size) < _MOST_INT32:
        return size
    return fold(size, lambda leaf: leaf, {**SYMBOLIC, Min: _at_most, Max: _at_least})


class _AtEachCall(SizeArithmetic[Value]):
    def __init__(self, values: SizeValues, dtype: np.dtype) -> None:
        self.e, self.sizes, self._dim, self._dtype = values.e, values.e.env, values.dim, dtype

    def leaf(self, size: Size) -> Value:
        if isinstance(size, int):
            return self.e.constant(size, self._dtype)
        return self.e.cast(self._dim(size.name), self._dtype)

    def arithmetic(self, name: str, *operands: Value) -> Value:
        return self.e.binary(_CODES[name], *operands)

    compare = arithmetic  # type: ignore[assignment]

    def floor_divide(self, top: Size, bottom: Size) -> Value:
        """LiteRT has a kernel that rounds down."""
        e, x, y = self.e, self.size(top), self.size(bottom)
        if y.span[0] <= 0:  # only empty tensors divide by zero, and they get zero
            zero = self.compare("EQ", y, self.leaf(0))
            x, y = e.select(zero, y, x), e.select(zero, self.leaf(1), y)
        return floor_divide(e, x, y)


class SizeValues:
    def __init__(self, emitter: Emitter, outer: SizeValues | None) -> None:
        self.e, self.outer = emitter, outer
        self._dims: dict[str, Value] = {}
        self._scalars: dict[Size, Value] = {}
        self._differences: dict[Size, _Difference] = {}

    def read_dims(self, inputs: Sequence[Value]) -> dict[str, Value]:
        """Take each Dim from the first input axis that gives it."""
        for name, source in find_sources([x.shape for x in inputs]).items():
            size = self._axis(inputs[source.input], source.axis)
            self._dims[name] = self._steps(source.offset, size, source.scale)
        return dict(self._dims)

    def bind(self, name: str, value: Value) -> None:
        self._dims[name] = self.e.cast(value, INT32) if spans.within(value) else value

    def named(self, value: Value, dim: DimRange) -> Size:
        """A new symbol for the int32 scalar `value`."""
        self.bind(dim.name, value)
        return self.e.env.declare(dim)

    def shape_of(self, x: Value) -> Value:
        return self.e.op("SHAPE", [x], (x.rank,), INT32, outType=2)

    def vector(self, sizes: Sequence[Size]) -> Value:
        """An int32 vector. The sizes that are symbolic are never negative."""
        parts = []
        for fixed, run in itertools.groupby(sizes, is_static):
            if fixed:
                parts.append(self.e.integers(list(run)))
            else:
                parts += [self._as_vector(self.scalar(size)) for size in run]
        return self.e.concatenate(parts)

    def scalar(self, size: Size) -> Value:
        """An int32 scalar for a size that is never negative, known at allocation if the inputs decide it."""
        size = size if self._is_long(size) else _without_int32_clamps(size)
        if size not in self._scalars:
            if self.is_measurable(size):
                more, less = self._difference(size)
                self._scalars[size] = self._steps(less, more, 1)
            else:
                self._scalars[size] = self.computed(size, INT32)
        return self._scalars[size]

    def computed(self, size: Size, dtype: np.dtype) -> Value:
        """A scalar for any size, by ordinary arithmetic that runs at each call."""
        is_long = self._is_long(size)
        if dtype == INT32 and not is_long:
            size = _without_int32_clamps(size)
        room = INT64 if is_long or _largest_number(size) > _MOST_INT32 else dtype
        return self.e.cast(_AtEachCall(self, room).size(size), dtype)

    def iota(self, size: Size) -> Value:
        """0, 1... up to `size`."""
        return self.e.op("RANGE", [self.e.integers(0), self.scalar(size), self.e.integers(1)], (size,))

    def dim(self, name: str) -> Value:
        if name not in self._dims:
            assert self.outer is not None
            dim = self.outer.dim(name)
            self._dims[name] = self._measured_outside(symbol(name)) if dim.known_at_allocation else dim
        return self._dims[name]

    def _is_long(self, size: Size) -> bool:
        """Whether it reads a number from `item()` that may need more than 32 bits."""
        return any(map(self._is_long_dim, names_in(size)))

    def _is_long_dim(self, name: str) -> bool:
        if name in self._dims:
            return self._dims[name].dtype == INT64
        return bool(self.outer and self.outer._is_long_dim(name))

    def _is_early(self, name: str) -> bool:
        if not self.e.env.dims[name].value_dependent:
            return True
        return (
            self._dims[name].known_at_allocation
            if name in self._dims
            else bool(self.outer and self.outer._is_early(name))
        )

    def is_measurable(self, size: Size) -> bool:
        size = _without_int32_clamps(size)
        if isinstance(size, int):
            return True
        if _largest_number(size) >= _TOO_LONG_TO_MEASURE or self._is_long(size):
            return False
        env = self.e.env
        divisors = [quotient.args[1] for quotient in size.atoms(FloorDiv)]
        return all(map(self._is_early, names_in(size))) and all(env.proves(le(0, n)) for n in divisors)

    def _axis(self, x: Value, axis: int) -> Value:
        return self.e.gather(self.shape_of(x), self.e.integers(axis))

    def _as_vector(self, scalar: Value) -> Value:
        if (node := scalar.made_by("GATHER")) and node.inputs[0].shape == (1,):
            return node.inputs[0]
        return self.e.reshape(scalar, (1,))

    def _tensor(self, count: _Count) -> Value:
        return self.e.integers(count) if isinstance(count, int) else count

    def _range(self, start: _Count, limit: _Count, step: _Count) -> Value:
        limits = [self._tensor(count) for count in (start, limit, step)]
        return self.e.op("RANGE", limits, (UNNAMED,))

    def _steps(self, start: _Count, limit: _Count, step: _Count) -> Value:
        """(limit - start) / step, rounded up. `start` may be negative, but not above `limit`."""
        if start == 0 and step == 1:
            return self._tensor(limit)
        return self._axis(self._range(start, limit, step), 0)

    def _times(self, a: _Count, b: _Count) -> _Count:
        if isinstance(a, int) and isinstance(b, int):
            return a * b
        return 0 if 0 in (a, b) else self.e.binary("MUL", self._tensor(a), self._tensor(b))

    def _plus(self, a: _Count, b: _Count) -> _Count:
        if isinstance(b, int):
            a, b = b, a
        return a + b if isinstance(a, int) and isinstance(b, int) else self._steps(self._times(a, -1), b, 1)

    def _least(self, a: _Count, b: _Count) -> _Count:
        if 0 in (a, b):
            return 0
        if isinstance(a, int) and a > _LONG_RANGE:  # only `a` takes memory
            a, b = b, a
        limits = [self.e.integers([0]), self._as_vector(self._tensor(b)), self.e.integers([1])]
        return self._axis(self.e.op("STRIDED_SLICE", [self._range(0, a, 1), *limits], (UNNAMED,)), 0)

    def _difference(self, size: Size) -> _Difference:
        """`size` as one count less another, which needs no proof about the sign of any part."""
        if isinstance(size, int) or size.is_Integer:
            return max(int(size), 0), max(-int(size), 0)
        if size.is_Symbol:
            return self.dim(size.name), 0
        if size not in self._differences:
            self._differences[size] = self._from_outside(size) or self._from_parts(size)
        return self._differences[size]

    def _from_outside(self, size: sympy.Expr) -> _Difference | None:
        """A quotient or an extreme takes many ops, so the subgraphs share the outer graph's."""
        if self.outer is None or not size.is_Function or not self.outer.is_measurable(size):
            return None
        if self.e.env.proves(le(0, size)):
            return self._measured_outside(size), 0
        return (0, self._measured_outside(-size)) if self.e.env.proves(le(size, 0)) else None

    def _measured_outside(self, size: Size) -> Value:
        """A subgraph knows the shapes of its inputs early, but not their contents."""
        assert self.outer is not None
        self.outer.e.location = self.e.location
        return self._axis(self.outer.iota(size), 0)

    def _from_parts(self, size: sympy.Expr) -> _Difference:
        if size.is_Add:
            more, less = zip(*map(self._difference, size.args), strict=True)
            return functools.reduce(self._plus, more), functools.reduce(self._plus, less)
        if size.is_Mul or size.is_Pow:
            factors = [size.base] * int(size.exp) if size.is_Pow else size.args
            return functools.reduce(self._product, map(self._factor, factors))
        return self._quotient(*size.args) if isinstance(size, FloorDiv) else self._extreme(size)

    def _factor(self, size: Size) -> _Difference:
        if names_in(size) and self.e.env.proves(le(0, size)):
            return self.scalar(size), 0
        return self._difference(size)

    def _product(self, x: _Difference, y: _Difference) -> _Difference:
        more = self._plus(self._times(x[0], y[0]), self._times(x[1], y[1]))
        return more, self._plus(self._times(x[0], y[1]), self._times(x[1], y[0]))

    def _quotient(self, top: Size, bottom: Size) -> _Difference:
        more, less = self._difference(top)
        bottom = self.e.env.simplify(maximum(bottom, 1))
        if less != 0:  # (more - less) // n == (more + less * (n - 1)) // n - less
            more = self._plus(more, self._times(less, self.scalar(bottom - 1)))
        return self._steps(-1, more, self.scalar(bottom)), self._plus(less, 1)

    def _extreme(self, size: sympy.Expr) -> _Difference:
        (a, a_less), (b, b_less) = map(self._difference, size.args)
        a, b, less = self._plus(a, b_less), self._plus(b, a_less), self._plus(a_less, b_less)
        if isinstance(size, Min):
            return self._least(a, b), less
        return self._plus(a, b), self._plus(self._least(a, b), less)
