"""Symbolic sizes as tensors.

LiteRT can size its outputs before it runs only if every shape comes from the few ops that it evaluates
while allocating. These include MUL, but not ADD, SUB or DIV. So sums and quotients are measured instead,
on matrices without rows, which take no memory however many columns they have. Joining two adds their widths,
and a slice subtracts, limits or divides one.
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
from shape_inference import DimRange, Size, canonical, is_static, le, maximum, minimum, names_in, symbol
from shape_inference.expressions import SYMBOLIC, FloorDiv, Max, Min, fold
from shape_inference.solving import find_sources

if TYPE_CHECKING:
    from lowering.tflite.ir.emitter import Emitter

_Count: TypeAlias = int | Value  # never negative
_Difference: TypeAlias = tuple[_Count, _Count]  # the first minus the second, since a length has no sign
_CODES = {"add": "ADD", "multiply": "MUL", "maximum": "MAXIMUM", "minimum": "MINIMUM", "EQ": "EQUAL"}
_NO_ROWS = (0, UNNAMED)
_MAX_INT32 = 2**31 - 1
_TOO_LONG_TO_MEASURE = 1 << 28


def _at_most(a: Size, b: Size) -> Size:
    """Return `min(a, b)`, without a limit that no int32 exceeds."""
    reachable = [n for n in (a, b) if not (isinstance(n, int) and n >= _MAX_INT32)]
    return reachable[0] if len(reachable) == 1 else minimum(a, b)


def _at_least(a: Size, b: Size) -> Size:
    """Return `max(a, b)`, without a limit that no int32 falls below."""
    reachable = [n for n in (a, b) if not (isinstance(n, int) and n <= -_MAX_INT32)]
    return reachable[0] if len(reachable) == 1 else maximum(a, b)


def _largest_literal(size: Size) -> int:
    return max((abs(int(n)) for n in sympy.sympify(size).atoms(sympy.Integer)), default=0)


def _without_int32_clamps(size: Size) -> Size:
    """Return `size` without its clamps to the ends of int32.

    A 64-bit index gets them, and every size here lies between those ends anyway.
    """
    if _largest_literal(size) < _MAX_INT32:
        return size
    return fold(size, lambda leaf: leaf, {**SYMBOLIC, Min: _at_most, Max: _at_least})


class _ComputedSizes(SizeArithmetic[Value]):
    """Emits sizes by ordinary arithmetic, whose results LiteRT has only during a call."""

    def __init__(self, values: SizeValues, dtype: np.dtype) -> None:
        self.e = values.e
        self.sizes = values.e.env
        self._dim = values.dim
        self._dtype = dtype

    def leaf(self, size: Size) -> Value:
        if isinstance(size, int):
            return self.e.constant(size, self._dtype)
        return self.e.cast(self._dim(size.name), self._dtype)

    def arithmetic(self, name: str, *operands: Value) -> Value:
        return self.e.binary(_CODES[name], *operands)

    compare = arithmetic  # type: ignore[assignment]

    def floor_divide(self, top: Size, bottom: Size) -> Value:
        """Return `top // bottom` by LiteRT's own kernel, which rounds down."""
        x = self.size(top)
        y = self.size(bottom)
        if y.span[0] <= 0:  # only empty tensors divide by zero, and they get zero
            is_zero = self.compare("EQ", y, self.leaf(0))
            x = self.e.select(is_zero, y, x)
            y = self.e.select(is_zero, self.leaf(1), y)
        return floor_divide(self.e, x, y)


class SizeValues:
    """The tensors that hold the symbolic sizes of one subgraph."""

    def __init__(self, emitter: Emitter, outer: SizeValues | None) -> None:
        self.e = emitter
        self.outer = outer
        self._dims: dict[str, Value] = {}
        self._scalars: dict[Size, Value] = {}
        self._differences: dict[Size, _Difference] = {}

    def read_dims(self, inputs: Sequence[Value]) -> dict[str, Value]:
        """Read each Dim from the first input axis that gives it, and return their scalars by name."""
        for name, source in find_sources([x.shape for x in inputs]).items():
            size = self._axis_size(inputs[source.input], source.axis)
            shifted = self._plus(size, max(-source.offset, 0))
            self._dims[name] = self._tensor(self._excess(shifted, max(source.offset, 0), source.scale))
        return dict(self._dims)

    def bind(self, name: str, value: Value) -> None:
        """Make the scalar `value` the value of the Dim `name`."""
        self._dims[name] = self.e.cast(value, INT32) if spans.within(value) else value

    def named(self, value: Value, dim: DimRange) -> Size:
        """Declare `dim`, with the int32 scalar `value` as its value, and return its symbol."""
        self.bind(dim.name, value)
        return self.e.env.declare(dim)

    def shape_of(self, x: Value) -> Value:
        return self.e.op("SHAPE", [x], (x.rank,), INT32, outType=2)

    def vector(self, sizes: Sequence[Size]) -> Value:
        """Return `sizes` as an int32 vector. Those that are symbolic must not be negative."""
        parts = []
        for fixed, run in itertools.groupby(sizes, is_static):
            if fixed:
                parts.append(self.e.integers(list(run)))
            else:
                parts += [self._as_vector(self.scalar(size)) for size in run]
        return self.e.concatenate(parts)

    def scalar(self, size: Size) -> Value:
        """Return an int32 scalar for a size that is never negative.

        It is known at allocation if the shapes of the inputs decide it.
        """
        if not self._needs_int64(size):
            size = _without_int32_clamps(size)
        if size not in self._scalars:
            if self.is_measurable(size):
                plus, minus = self._difference(size)
                self._scalars[size] = self._tensor(self._excess(plus, minus))
            else:
                self._scalars[size] = self.computed(size, INT32)
        return self._scalars[size]

    def computed(self, size: Size, dtype: np.dtype) -> Value:
        """Return a scalar for any size, by ordinary arithmetic that runs at each call."""
        needs_int64 = self._needs_int64(size)
        if dtype == INT32 and not needs_int64:
            size = _without_int32_clamps(size)
        working_dtype = INT64 if needs_int64 or _largest_literal(size) > _MAX_INT32 else dtype
        return self.e.cast(_ComputedSizes(self, working_dtype).size(size), dtype)

    def iota(self, size: Size) -> Value:
        """Return the int32 vector 0, 1, ..., `size` - 1."""
        return self.e.op("RANGE", [self.e.integers(0), self.scalar(size), self.e.integers(1)], (size,))

    def dim(self, name: str) -> Value:
        """Return the scalar of a Dim, which may come from an outer subgraph."""
        if name not in self._dims:
            assert self.outer is not None
            dim = self.outer.dim(name)
            self._dims[name] = self._measured_outside(symbol(name)) if dim.known_at_allocation else dim
        return self._dims[name]

    def _needs_int64(self, size: Size) -> bool:
        """Return whether `size` reads a number from `item()` that may need more than 32 bits."""
        return any(map(self._is_int64_dim, names_in(size)))

    def _is_int64_dim(self, name: str) -> bool:
        if name in self._dims:
            return self._dims[name].dtype == INT64
        return bool(self.outer and self.outer._is_int64_dim(name))

    def _is_known_at_allocation(self, name: str) -> bool:
        if not self.e.env.dims[name].value_dependent:
            return True
        if name in self._dims:
            return self._dims[name].known_at_allocation
        return self.outer is not None and self.outer._is_known_at_allocation(name)

    def is_measurable(self, size: Size) -> bool:
        """Return whether `size` can be measured, and so be known at allocation."""
        size = _without_int32_clamps(size)
        if isinstance(size, int):
            return True
        if _largest_literal(size) >= _TOO_LONG_TO_MEASURE or self._needs_int64(size):
            return False
        if not all(map(self._is_known_at_allocation, names_in(size))):
            return False
        divisors = [quotient.args[1] for quotient in size.atoms(FloorDiv)]
        return all(self.e.env.proves(le(0, divisor)) for divisor in divisors)

    def _axis_size(self, x: Value, axis: int) -> Value:
        return self.e.gather(self.shape_of(x), self.e.integers(axis))

    def _as_vector(self, scalar: Value) -> Value:
        if (node := scalar.made_by("GATHER")) and node.inputs[0].shape == (1,):
            return node.inputs[0]
        return self.e.reshape(scalar, (1,))

    def _tensor(self, count: _Count) -> Value:
        return self.e.integers(count) if isinstance(count, int) else count

    def _shape_without_rows(self, width: _Count) -> Value:
        """Return the vector `[0, width]`."""
        if isinstance(width, int):
            return self.e.integers([0, width])
        measured = width.made_by("GATHER")
        shape = measured and measured.inputs[0].made_by("SHAPE")
        if shape and shape.inputs[0].shape == _NO_ROWS:
            return shape.outputs[0]
        return self.e.binary("MUL", width, self.e.integers([0, 1]))

    def _without_rows(self, width: _Count) -> Value:
        shape = (0, width) if isinstance(width, int) else _NO_ROWS
        return self.e.op("FILL", [self._shape_without_rows(width), self.e.integers(0)], shape)

    def _sliced_width(self, width: _Count, start: _Count, limit: _Count, step: _Count) -> Value:
        """Return `len(range(width)[start:limit:step])`."""
        e = self.e
        if isinstance(step, int):
            steps = e.integers([1, step])
        else:
            steps = e.concatenate([e.integers([1]), self._as_vector(step)])
        bounds = [self._shape_without_rows(start), self._shape_without_rows(limit), steps]
        return self._axis_size(e.op("STRIDED_SLICE", [self._without_rows(width), *bounds], _NO_ROWS), 1)

    def _excess(self, a: _Count, b: _Count, step: _Count = 1) -> _Count:
        """Return `max(a - b, 0) / step`, rounded up."""
        if a == 0 or (b == 0 and step == 1):
            return a
        if isinstance(a, int) and isinstance(b, int) and isinstance(step, int):
            return len(range(b, a, step))
        return self._sliced_width(a, b, a, step)

    def _times(self, a: _Count, b: _Count) -> _Count:
        if isinstance(a, int) and isinstance(b, int):
            return a * b
        if 0 in (a, b):
            return 0
        return self.e.binary("MUL", self._tensor(a), self._tensor(b))

    def _plus(self, *counts: _Count) -> _Count:
        number = sum(count for count in counts if isinstance(count, int))
        terms: list[_Count] = [count for count in counts if not isinstance(count, int)]
        if number or not terms:
            terms.append(number)
        if len(terms) == 1:
            return terms[0]
        joined = self.e.op("CONCATENATION", list(map(self._without_rows, terms)), _NO_ROWS, axis=1)
        return self._axis_size(joined, 1)

    def _difference(self, size: Size) -> _Difference:
        """Return `size` as one count minus another, which needs no proof about the sign of any part."""
        if isinstance(size, int) or size.is_Integer:
            return max(int(size), 0), max(-int(size), 0)
        if size.is_Symbol:
            return self.dim(size.name), 0
        if size not in self._differences:
            self._differences[size] = self._from_outside(size) or self._from_parts(size)
        return self._differences[size]

    def _from_outside(self, size: sympy.Expr) -> _Difference | None:
        """Return `size` as the outer subgraph measures it, or None if it is better done here.

        A quotient, a minimum or a maximum takes many ops, so the subgraphs share the outer one's.
        """
        if self.outer is None or not size.is_Function or not self.outer.is_measurable(size):
            return None
        if self.e.env.proves(le(0, size)):
            return self._measured_outside(size), 0
        if self.e.env.proves(le(size, 0)):
            return 0, self._measured_outside(-size)
        return None

    def _measured_outside(self, size: Size) -> Value:
        """Return `size` as the width of a matrix that the outer subgraph passes in.

        At allocation a subgraph knows the shapes of its inputs, but not their contents.
        """
        assert self.outer is not None
        self.outer.e.location = self.e.location
        return self._axis_size(self.outer._without_rows(self.outer.scalar(size)), 1)

    def _from_parts(self, size: sympy.Expr) -> _Difference:
        if size.is_Add:
            plus, minus = zip(*map(self._difference, size.args), strict=True)
            return self._plus(*plus), self._plus(*minus)
        if size.is_Mul or size.is_Pow:
            factors = [size.base] * int(size.exp) if size.is_Pow else size.args
            return functools.reduce(self._product, map(self._factor, factors))
        if isinstance(size, FloorDiv):
            return self._quotient(*size.args)
        return self._extreme(size)

    def _factor(self, size: Size) -> _Difference:
        if names_in(size) and self.e.env.proves(le(0, size)):
            return self.scalar(size), 0
        return self._difference(size)

    def _product(self, x: _Difference, y: _Difference) -> _Difference:
        """Multiply out `(a - b) * (c - d)`."""
        a, b = x
        c, d = y
        plus = self._plus(self._times(a, c), self._times(b, d))
        minus = self._plus(self._times(a, d), self._times(b, c))
        return plus, minus

    def _quotient(self, top: Size, bottom: Size) -> _Difference:
        plus, minus = self._difference(top)
        bottom = self.e.env.simplify(maximum(bottom, 1))
        step, less = (n if isinstance(n, int) else self.scalar(n) for n in (bottom, canonical(bottom - 1)))
        if_positive = self._excess(plus, self._plus(minus, less), step)
        return if_positive, 0 if self.e.env.is_evident(le(0, top)) else self._excess(minus, plus, step)

    def _extreme(self, size: sympy.Expr) -> _Difference:
        """Return a minimum or a maximum, from the amount by which one side exceeds the other."""
        first, second = sorted(size.args, key=lambda side: side.is_Integer)
        (a, a_minus), (b, b_minus) = self._difference(first), self._difference(second)
        if isinstance(size, Min) and a_minus == 0 and b_minus == 0:
            return self._sliced_width(a, 0, b, 1), 0
        excess = self._excess(self._plus(a, b_minus), self._plus(b, a_minus))
        if isinstance(size, Min):
            return a, self._plus(a_minus, excess)
        return self._plus(b, excess), b_minus
