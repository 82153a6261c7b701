"""Finding GELU where a model writes out its formula, in whatever order it multiplies."""

import math
from collections import defaultdict

from lowering.ir import FLOAT32, Builder, Module, Op, Tensor, splat_value
from lowering.library import activations
from lowering.passes.rewriter import Patterns, Rewriter

_Polynomial = dict[tuple[int, int], float]  # the coefficients, by the powers of x and of the gate

_ROOT = math.sqrt(2 / math.pi)
_GATES = {"tanh": {1: _ROOT, 3: _ROOT * 0.044715}, "hlo_export.erf": {1: math.sqrt(0.5)}}
_MOST_DEPTH = 6
_PATTERNS = Patterns()


def find_gelus(module: Module) -> Module:
    """Return `module` with each written-out GELU replaced by the composite."""
    if not any(op.name == "multiply" and match_gelu(op.results[0]) for op in module.main.walk()):
        return module
    return Rewriter(Builder(module.sizes), _PATTERNS).run(module)


@_PATTERNS.on("multiply")
def _as_composite(r: Rewriter, op: Op, *operands: Tensor) -> Tensor | None:
    found = match_gelu(op.results[0])
    if found is None:
        return None
    x, approximate = found
    return activations.gelu(r.b, r.values[x], approximate)


def match_gelu(result: Tensor) -> tuple[Tensor, bool] | None:
    """Return `x` and whether the gate is the approximate one, if `result` is `x / 2 * (1 + gate(x))`."""
    gate = _find_gate(result, depth=3) if result.element == FLOAT32 else None
    if gate is None or gate.op is None:
        return None
    (argument,) = gate.op.operands
    for x in _ancestors(argument, depth=4):
        outer, inner = (_expanded(y, x, gate, _MOST_DEPTH) for y in (result, argument))
        wanted = {(power, 0): factor for power, factor in _GATES[gate.op.kind].items()}
        if _matches(outer, {(1, 0): 0.5, (1, 1): 0.5}) and _matches(inner, wanted):
            return x, gate.op.kind == "tanh"
    return None


def _ancestors(x: Tensor, depth: int) -> list[Tensor]:
    """Return what `x` is made from by sums and products, up to `depth` ops back."""
    if not depth or not (op := x.made_by("add", "divide", "multiply", "negate")):
        return []
    return [y for operand in op.operands for y in (operand, *_ancestors(operand, depth - 1))]


def _find_gate(x: Tensor, depth: int) -> Tensor | None:
    return next((y for y in _ancestors(x, depth) if y.made_by(*_GATES)), None)


def _expanded(y: Tensor, x: Tensor, gate: Tensor, depth: int) -> _Polynomial | None:
    """Return `y` multiplied out as a polynomial in `x` and `gate`, or None if it is not one."""
    if y is x or y is gate:
        return {(int(y is x), int(y is gate)): 1.0}
    if (number := splat_value(y)) is not None:
        return {(0, 0): float(number)}
    operands = _ancestors(y, depth=1)
    if not operands or not depth:
        return None
    terms = [_expanded(operand, x, gate, depth - 1) for operand in operands]
    if y.made_by("negate"):  # a product with -1
        terms.append({(0, 0): -1.0})
    left, right = terms
    if left is None or right is None:
        return None
    if y.made_by("add"):
        return {term: left.get(term, 0) + right.get(term, 0) for term in left | right}
    if y.made_by("divide"):
        if right.keys() != {(0, 0)} or not right[0, 0]:
            return None
        right = {(0, 0): 1 / right[0, 0]}
    product: _Polynomial = defaultdict(float)
    for (a, b), first in left.items():
        for (c, d), second in right.items():
            product[a + c, b + d] += first * second
    return product


def _matches(found: _Polynomial | None, wanted: _Polynomial) -> bool:
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[term], wanted[term], rel_tol=1e-6) for term in wanted)
