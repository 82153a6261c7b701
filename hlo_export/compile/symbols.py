"""The symbols of a traced graph: their ranges, and where a call gives their values."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from hlo_export.compile.internals import settled
from lowering.aten.fx.nodes import recorded
from lowering.aten.internals import SYMBOLIC_NUMBERS, hints_of
from lowering.aten.refs import leaves_of
from shape_inference import DimRange

_UNBOUNDED = 2**62
_GUESS = 8  # stands in for a size that depends on values, until a call gives it


def _numbers(value: Any) -> Sequence[Any]:
    """A tensor's sizes, strides and offset, or the number itself."""
    if not isinstance(value, torch.Tensor):
        return [value]
    strided = value.layout == torch.strided and not value.is_nested
    return [*value.shape, *value.stride(), value.storage_offset()] if strided else []


def symbolic_numbers(node: Node, with_strides: bool = False) -> Iterator[Any]:
    for value in leaves_of(recorded(node)):
        end = value.ndim if isinstance(value, torch.Tensor) and not with_strides else None
        yield from (n for n in _numbers(value)[:end] if isinstance(n, SYMBOLIC_NUMBERS))


@dataclass(frozen=True)
class SymbolSource:
    """The node whose value shows a symbol, and where."""

    node: Node
    position: int

    def read(self, value: Any) -> Any:
        return _numbers(value)[self.position]


class GraphSymbols:
    def __init__(self, graph: Graph) -> None:
        self.sources: dict[sympy.Symbol, SymbolSource] = {}
        self.shape_env: Any = None
        for with_strides in (False, True):  # XLA's results have the recorded sizes, but not all the strides
            for node in graph.nodes:
                if not with_strides or node.op == "placeholder":
                    self._add_sources(node, with_strides)

    def _add_sources(self, node: Node, with_strides: bool) -> None:
        value = recorded(node)
        end = value.ndim if isinstance(value, torch.Tensor) and not with_strides else None
        for position, number in enumerate(_numbers(value)[:end]):
            if isinstance(number, SYMBOLIC_NUMBERS):
                self.shape_env, name = number.node.shape_env, settled(number)
                if isinstance(number, torch.SymBool) and isinstance(name, sympy.Eq) and name.rhs == 1:
                    name = name.lhs if not self.is_traced(name.lhs) else name  # a bool from `item`
                if name.is_Symbol:
                    self.sources.setdefault(name, SymbolSource(node, position))

    def is_traced(self, name: sympy.Basic) -> bool:
        """Whether the traced call gave the symbol a value, unlike one that depends on a tensor's values."""
        return name in hints_of(self.shape_env)

    def sources_of(self, expression: sympy.Basic) -> dict[sympy.Symbol, SymbolSource]:
        names = sorted(expression.free_symbols, key=str)
        return {name: self.sources[name] for name in names if name in self.sources}

    def span(self, name: sympy.Symbol) -> tuple[int | None, int | None]:
        span = self.shape_env.var_to_range[name]
        low, high = (int(n) if abs(n) < _UNBOUNDED else None for n in (span.lower, span.upper))
        return low, high

    def dim(self, name: sympy.Symbol, example: int) -> DimRange:
        """The symbol's range, widened to `example`: some settings let 0 and 1 pass Dynamo's guards."""
        low, high = self.span(name)
        low, high = low if low is None else min(low, example), high if high is None else max(high, example)
        return DimRange(str(name), low, high, example)

    def example(self, name: sympy.Symbol) -> int:
        if self.is_traced(name):
            return int(hints_of(self.shape_env)[name])
        low, high = self.span(name)
        return min(max(_GUESS, _GUESS if low is None else low), _UNBOUNDED if high is None else high)

    def hint(self, number: Any) -> int:
        """The value in the traced call. Unlike `int`, it adds no guard."""
        if isinstance(number, int):
            return number
        expression = settled(number)
        return int(expression.xreplace({n: sympy.Integer(self.example(n)) for n in expression.free_symbols}))


class Formula(torch.nn.Module):
    """Computes an integer from the values that show its symbols."""

    def __init__(self, expression: sympy.Basic, sources: dict[sympy.Symbol, SymbolSource]) -> None:
        super().__init__()
        self._sources = list(sources.values())
        self._names = tuple(sources)
        self._expression = expression

    def forward(self, *values: Any) -> int:
        numbers = tuple(source.read(value) for source, value in zip(self._sources, values, strict=True))
        return value_at(self._expression, self._names, numbers)


@functools.lru_cache(4096)
def value_at(expression: sympy.Basic, names: tuple[sympy.Symbol, ...], values: tuple[int, ...]) -> int:
    return int(expression.xreplace(dict(zip(names, map(sympy.S, values), strict=True))))
