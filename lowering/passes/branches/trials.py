"""Rebuilding ops in a scratch graph, to collect their constraints or to simplify them for some sizes."""

from collections.abc import Sequence

import numpy as np

from lowering.ir import Builder, Op, Tensor, splat_value
from lowering.ir.size_policy import SizePolicy
from lowering.library.resampling import is_resize
from lowering.passes.rewriter import Rewriter
from shape_inference import Condition, Size, SizeEnv, le


class _RecordingPolicy(SizePolicy[Builder]):
    """Only records each constraint on the sizes, since a scratch graph is never run."""

    def __init__(self) -> None:
        self.constraints: dict[Condition, None] = {}

    def enforce(self, b: Builder, condition: Condition, message: str) -> None:
        self.constraints[condition] = None


class Trial(Rewriter):
    """Rebuilds some ops of a graph. The values that they take from elsewhere are unknowns."""

    def __init__(self, sizes: SizeEnv) -> None:
        self._recorder = _RecordingPolicy()
        super().__init__(Builder(sizes, self._recorder))

    @property
    def constraints(self) -> list[Condition]:
        return list(self._recorder.constraints)

    def value(self, old: Tensor) -> Tensor:
        if old not in self.values:
            self._recorder.constraints.update(dict.fromkeys(le(0, size) for size in old.shape))
            self.values[old] = self.b.value(old.element, old.shape)
        return self.values[old]

    def add(self, op: Op, inputs: Sequence[Tensor]) -> None:
        operands = list(map(self.value, inputs))[: len(op.operands)]
        self.values.update(zip(op.results, self.rewrite(op, operands), strict=True))


def _on_whole_numbers(op: Op, operands: Sequence[Tensor]) -> Tensor | None:
    """Return what is left of an op on bytes that were made floats, as around a resize that does nothing."""
    if not operands or not operands[0].is_float:
        return None
    x = source = operands[0]
    while reshape := source.made_by("reshape"):
        source = reshape.operands[0]
    cast = source.made_by("convert")
    if not cast or cast.operands[0].element != np.uint8:
        return None
    limit = splat_value(operands[-1])
    match op.name:
        case "round_nearest_even":
            return x
        case "maximum" if limit is not None and limit <= 0:
            return x
        case "minimum" if limit is not None and limit >= 255:
            return x
        case "convert" if op.results[0].element == np.uint8:
            return x.builder.apply("reshape", cast.operands, shape=x.shape)
    return None


class Specialiser(Trial):
    """A trial that also drops the ops that do nothing at its sizes, such as a reduction over one element."""

    def size(self, size: Size) -> Size:
        return self.b.sizes.simplify(size)

    def value(self, old: Tensor) -> Tensor:
        value = super().value(old)
        return self.b.full(value.shape, 0, value.element) if 0 in value.shape else value

    def rewrite(self, op: Op, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        if op.name == "broadcast_in_dim":  # an axis that is 1 only here does not grow
            self._recorder.enforce_op(self.b, op.definition, [x.shape for x in op.operands], op.attributes)
        b = self.b
        if is_resize(op) and operands[0].shape == tuple(map(self.size, op.results[0].shape)):
            return operands
        if (same := _on_whole_numbers(op, operands)) is not None:
            return [same]
        results = super().rewrite(op, operands)
        if len(results) != 1:
            return results
        (result,) = results
        match op.kind:
            case _ if 0 in result.shape:
                return [b.full(result.shape, 0, result.element)]
            case "iota" if result.shape == (1,):
                return [b.full([1], 0, result.element)]
            case "reduce" if all(operands[0].shape[axis] == 1 for axis in op.attributes["axes"]):
                return [b.apply("reshape", operands, shape=result.shape)]
            case "multiply" | "divide" if splat_value(operands[1]) == 1:
                return operands[:1]
        return results
