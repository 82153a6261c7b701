"""The driver of every rewrite: it rebuilds a graph op by op, and lets patterns replace some."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from lowering.ir import Builder, Graph, Module, Op, Tensor, Trait
from shape_inference import Size

# `pattern(rewriter, op, *operands)` gets the old op and its new operands. It gives the new result or
# results, or None if it does not apply.
Pattern: TypeAlias = Callable[..., Tensor | Sequence[Tensor] | None]
_Pattern = TypeVar("_Pattern", bound=Pattern)


class Patterns:
    """The patterns of one pass, tried in the order in which they were registered."""

    def __init__(self) -> None:
        self._registered: list[tuple[tuple[str | Trait, ...], Pattern]] = []
        self._by_kind: dict[tuple[str, str], list[Pattern]] = {}

    def on(self, *keys: str | Trait) -> Callable[[_Pattern], _Pattern]:
        """Register a pattern for the ops of these names or traits, or for the composites of these names."""

        def register(pattern: _Pattern) -> _Pattern:
            self._registered.append((keys, pattern))
            self._by_kind.clear()
            return pattern

        return register

    def apply(self, rewriter: Any, op: Op, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """Return the results of the first pattern that applies to `op`, or None if none does."""
        kind = (op.name, op.kind)
        if kind not in self._by_kind:
            self._by_kind[kind] = [
                pattern
                for keys, pattern in self._registered
                if any(op.has(key) if isinstance(key, Trait) else key in kind for key in keys)
            ]
        for pattern in self._by_kind[kind]:
            if (results := pattern(rewriter, op, *operands)) is not None:
                return [results] if isinstance(results, Tensor) else results
        return None


class Rewriter:
    """Rebuilds a graph in `b`. A pass that must remember something between its patterns is a subclass."""

    def __init__(self, b: Builder, patterns: Patterns | None = None) -> None:
        self.b = b
        self.patterns = patterns or Patterns()
        self.values: dict[Tensor, Tensor] = {}  # the new value of each old one

    def size(self, size: Size) -> Size:
        """Return what a size of the old graph becomes in the new one."""
        return size

    def rewrite(self, op: Op, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        results = self.patterns.apply(self, op, operands)
        return self.copy(op, *operands) if results is None else results

    def copy(self, op: Op, *operands: Tensor) -> Sequence[Tensor]:
        """Build `op` again on new operands, rewrite its regions, and return its results."""
        b = self.b
        match op.name:
            case "composite":
                attributes = {key: value for key, value in op.attributes.items() if key != "name"}
                body = op.regions[0]
                return b.composite(op.kind, operands, attributes, self.body(body), key=(body, self))
            case "while":
                test, step = map(self.body, op.regions)
                return b.while_loop(operands, lambda *carried: test(*carried)[0], step)
            case "if":
                return b.cond(operands[0], *map(self.body, op.regions))
            case "sort":
                return b.sort(operands, **op.attributes)
            case "custom_call":
                types = [(x.element, tuple(map(self.size, x.shape))) for x in op.results]
                return b.custom_call(operands=operands, types=types, **op.attributes)
        if not op.results or op.name == "set_dimension_size" or op.results[0].bounded:  # no rule types these
            return b.append(
                op.name, operands, op.attributes, [(x.element, x.shape, x.bounded) for x in op.results]
            )
        return [b.apply(op.name, operands, **op.definition.map_sizes(op.attributes, self.size))]

    def body(self, graph: Graph) -> Callable[..., list[Tensor]]:
        """Return a function that rewrites `graph` on its arguments, as the builder takes a region."""
        return lambda *arguments: self.inline(graph, arguments)

    def inline(self, graph: Graph, arguments: Sequence[Tensor], relocate: bool = True) -> list[Tensor]:
        """Rewrite `graph` into the current region. Without `relocate`, its ops keep the current location."""
        outer = self.b.location
        self.values.update(zip(graph.parameters, arguments, strict=True))
        for op in graph.ops:
            if relocate:
                self.b.location = op.location
            results = self.rewrite(op, [self.values[x] for x in op.operands])
            self.values.update(zip(op.results, results, strict=True))
        self.b.location = outer
        return [self.values[x] for x in graph.results]

    def decompose(self, composite: Op, *operands: Tensor) -> list[Tensor]:
        """Rewrite a composite's decomposition in its place."""
        return self.inline(composite.regions[0], operands, relocate=False)

    def parameters_like(self, graph: Graph) -> list[Tensor]:
        return [self.b.parameter(x.element, tuple(map(self.size, x.shape))) for x in graph.parameters]

    def run(self, module: Module) -> Module:
        main = self.b.finish(self.inline(module.main, self.parameters_like(module.main)))
        return dataclasses.replace(module, main=main, sizes=self.b.sizes)
