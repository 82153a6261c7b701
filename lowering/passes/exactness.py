"""Finding the arithmetic that must round exactly as written, because something later magnifies its last bit.

XLA turns `x / c` into `x * (1 / c)`, regroups constants and fuses a product into a sum. After a `floor`, a
cast or a comparison, the difference is a whole unit. The writer hides such values from those rewrites.
"""

import math

import numpy as np

from lowering.ir import Graph, Op, Tensor, Trait, splat_value

_SAFE_DIVISORS = 1e-37, 1e37  # whose reciprocals neither overflow nor vanish


def number_in(x: Tensor) -> np.ndarray | None:
    """Return `splat_value(x)`, which also sees through the ops that the bounded form adds."""
    while op := x.made_by("set_dimension_size"):
        x = op.operands[0]
    return splat_value(x)


class Exactness:
    """The ops of one function that must be exact, and the composites whose results must."""

    def __init__(self, graph: Graph, results_matter: bool, is_decomposition: bool = False) -> None:
        self.ops: set[Op] = set()
        # A comparison in a decomposition picks between formulas that agree at the boundary.
        self._counts_comparisons = not is_decomposition
        self._approximate: set[Tensor] = set()  # the values that differ from PyTorch's last bit anyway
        # The values whose last bit something magnifies.
        self._sensitive: set[Tensor] = set(graph.results if results_matter else ())
        self._summaries: dict[Graph, tuple[bool, bool]] = {}
        self._shifted = {op.results[0]: op for op in graph.walk() if _adds_constant(op)}
        self._mark_approximate(graph)
        self._mark_sensitive(graph)

    def _summary(self, body: Graph) -> tuple[bool, bool]:
        """Return whether a decomposition approximates, and whether it magnifies."""
        if body not in self._summaries:
            approximates = any(op.has(Trait.APPROXIMATES) for op in body.walk())
            magnifies = any(op.has(Trait.MAGNIFIES) for op in body.walk())
            self._summaries[body] = approximates, magnifies
        return self._summaries[body]

    def _mark_approximate(self, graph: Graph) -> None:
        for op in graph.ops:
            if op.name == "composite":
                is_approximate = self._summary(op.regions[0])[0]
            else:
                is_approximate = op.has(Trait.APPROXIMATES)
                for region in op.regions:
                    self._mark_approximate(region)
            is_rounded = op.has(Trait.MAGNIFIES)
            reads_approximate = not self._approximate.isdisjoint(op.operands)
            if is_approximate or (reads_approximate and not is_rounded):
                self._approximate.update(x for x in op.results if x.is_float)

    def _mark_sensitive(self, graph: Graph) -> None:
        for op in reversed(graph.ops):
            matters = not self._sensitive.isdisjoint(op.results)
            if op.name in ("if", "while"):
                self._through_regions(op, matters)
            elif self._magnifies(op) or (matters and not op.has(Trait.MIXES)):
                self._sensitive.update(x for x in op.operands if x.is_float)
            if op.name == "composite" and matters:
                self.ops.add(op)
            elif op.has(Trait.ROUNDS) and op.results[0].is_float:
                # `y / y.max()` must reach 1 wherever y came from.
                if matters and (op.name == "divide" or op.results[0] not in self._approximate):
                    self.ops.add(op)
                self._keep_constants(op)

    def _through_regions(self, op: Op, matters: bool) -> None:
        """Mark the values in an `if` or a `while`. One that a loop carries also matters a step earlier."""
        for region in op.regions:
            self._mark_sensitive(region)
        carried = [x for region in op.regions for x in region.parameters]
        if matters or not self._sensitive.isdisjoint(carried):
            for region in op.regions:
                self._sensitive.update(x for x in region.results if x.is_float)
                self._mark_sensitive(region)
            self._sensitive.update(x for x in op.operands if x.is_float)

    def _magnifies(self, op: Op) -> bool:
        """Return whether `op` can turn a change in the last bit of an operand into a large one."""
        if op.is_users_composite:
            return any(map(self._magnifies, op.regions[0].walk()))
        if op.name == "composite":
            return self._summary(op.regions[0])[1]
        if op.name == "convert":
            return not (op.results[0].is_float or op.results[0].is_complex)
        if op.name != "compare" or not op.operands[0].is_float:
            return op.has(Trait.MAGNIFIES)
        bounds = [float(value) for value in map(number_in, op.operands) if value is not None]
        return self._counts_comparisons and len(set(op.operands)) > 1 and all(map(math.isfinite, bounds))

    def _keep_constants(self, op: Op) -> None:
        """Mark arithmetic on constants that XLA would change by more than a last bit.

        For example, `x + 2**23 - 2**23` rounds, and `1 / 3e38` is too small for a float.
        """
        if op.name == "divide" and (divisor := number_in(op.operands[1])) is not None:
            if not _SAFE_DIVISORS[0] < abs(float(divisor)) < _SAFE_DIVISORS[1]:
                self.ops.add(op)
        elif _adds_constant(op):
            self.ops.update(self._shifted[x] for x in op.operands if x in self._shifted)


def _adds_constant(op: Op) -> bool:
    return op.name in ("add", "subtract") and any(number_in(x) is not None for x in op.operands)
