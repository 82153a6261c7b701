"""StableHLO in memory, with a symbolic shape on every value.

An `Op` stands for both the static and the dynamic spelling of a StableHLO op; the writer picks one.
`ops.py` defines each op. `lowering.mlir` writes and reads this form without loss.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from lowering.ir import dtypes
from lowering.ir.errors import Location, Unsupported
from lowering.ir.ops import OPS, OpDef, Trait
from lowering.ir.printing import format_graph
from lowering.ir.user_ops import OUR_NAMESPACE
from shape_inference import Shape, Size, format_shape, product

if TYPE_CHECKING:
    from lowering.ir.builder import Builder


def _operator(op: str, swapped: bool = False) -> Callable[[Tensor, Any], Tensor]:
    return lambda x, y: x.builder.elementwise(op, *((y, x) if swapped else (x, y)))


def _comparison(direction: str) -> Callable[[Tensor, Any], Tensor]:
    return lambda x, y: x.builder.compare(direction, x, y)


@dataclass(eq=False, repr=False)
class Tensor:
    """A value in a graph. Operators broadcast, but never promote; `==` is identity, so use `b.eq`."""

    element: np.dtype
    shape: Shape
    builder: Builder
    op: Op | None = None  # None for a parameter
    bounded: tuple[int, ...] = ()  # in the bounded form, the axes on which `shape` is only a bound

    @property
    def dtype(self) -> Any:
        """Return the element type as a torch dtype, which is what rules work with."""
        return dtypes.torch_dtype(self.element)

    @property
    def is_float(self) -> bool:
        return dtypes.is_float(self.element)

    @property
    def is_complex(self) -> bool:
        return self.element.kind == "c"

    def made_by(self, *kinds: str) -> Op | None:
        return self.op if self.op is not None and self.op.kind in kinds else None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return product(self.shape)

    def __repr__(self) -> str:
        return f"{self.element}[{format_shape(self.shape)}]"

    def __bool__(self) -> bool:
        raise TypeError("the value of a tensor is not known while lowering")

    def __neg__(self) -> Tensor:
        return self.builder.elementwise("negate", self)

    def __invert__(self) -> Tensor:
        return self.builder.elementwise("not", self)

    __array_ufunc__ = None  # numpy scalars on the left defer to the operators below
    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swapped=True)
    # Integers round to zero.
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swapped=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("LT", "LE", "GT", "GE"))


@dataclass(eq=False)
class Op:
    name: str
    operands: tuple[Tensor, ...]
    attributes: dict[str, Any]
    location: Location
    regions: tuple[Graph, ...] = ()
    results: tuple[Tensor, ...] = ()

    @property
    def kind(self) -> str:
        """Return the op's name, or for a composite, the name of what it computes."""
        return self.attributes["name"] if self.name == "composite" else self.name

    @property
    def is_users_composite(self) -> bool:
        return self.name == "composite" and not self.kind.startswith(OUR_NAMESPACE)

    @property
    def definition(self) -> OpDef:
        return OPS[self.name]

    @property
    def sizes(self) -> list[Shape]:
        """Return the sizes in its attributes, as one tuple for each attribute."""
        return self.definition.sizes_in(self.attributes)

    @property
    def may_trap(self) -> bool:
        """Return whether it divides integers, since some consumers fail on a division by zero."""
        return self.name in ("divide", "remainder") and dtypes.is_integer(self.results[0].element)

    def has(self, traits: Trait) -> bool:
        """Return whether the op has any of these traits."""
        return bool(self.definition.traits & traits)

    def __repr__(self) -> str:
        return f"{self.name}{self.operands} -> {self.results}"


@dataclass(eq=False)
class Graph:
    """A function body. Those of `while` and `if` may use outer values; those of composites may not."""

    parameters: list[Tensor] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    results: list[Tensor] = field(default_factory=list)

    def __str__(self) -> str:
        return format_graph(self)

    def walk(self) -> Iterator[Op]:
        """Yield every op, those in regions included."""
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()

    def captured(self) -> list[Tensor]:
        """Return the outer values that this graph uses, in order of first use."""
        own = {*self.parameters, *(result for op in self.ops for result in op.results)}
        used = [value for op in self.ops for value in inputs_of(op)] + self.results
        return [value for value in dict.fromkeys(used) if value not in own]

    def users(self) -> dict[Tensor, list[Op]]:
        """Return the ops that read each value, within their regions too."""
        users = collections.defaultdict(list)
        for op in self.ops:
            for value in dict.fromkeys(inputs_of(op)):
                users[value].append(op)
        return users

    def prune(self) -> None:
        """Drop the ops that neither a result nor a check needs."""
        live = set(self.results)
        kept = []
        for op in reversed(self.ops):
            if not op.results or not live.isdisjoint(op.results):
                kept.append(op)
                live.update(inputs_of(op))
        self.ops = kept[::-1]


def inputs_of(op: Op) -> list[Tensor]:
    """Return the operands of `op` and the values that its regions capture."""
    regions = () if op.name == "composite" else op.regions
    return [*op.operands, *(value for region in regions for value in region.captured())]


def require_real(x: Tensor) -> None:
    if x.is_complex:
        raise Unsupported("complex numbers are not supported here", "compute on the real and imaginary parts")
