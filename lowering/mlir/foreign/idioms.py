"""Finding the layers again that a producer has spelt out. Patterns look at the rewritten operands."""

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np

from lowering.ir import FLOAT32, INT32, INT64, Builder, Module, Op, Tensor, Trait, dtypes, splat_value
from lowering.ir.comparisons import COMPARE_NUMBERS
from lowering.ir.elements import size_in
from lowering.library import activations, norms
from lowering.library.error_function import erf
from lowering.library.windows import avg_pool
from lowering.mlir.foreign.importer import Importer
from lowering.mlir.foreign.ops.reductions import as_images, sliding_axes
from lowering.mlir.foreign.syntax import ParsedModule, parse
from lowering.passes.attention.finding import as_attention
from lowering.passes.gelu import find_gelus, match_gelu
from lowering.passes.matching import Seen, match
from lowering.passes.rewriter import Patterns, Rewriter
from shape_inference import product

Reduction = tuple[Tensor, tuple[int, ...]]  # an operand, and the axes
_PATTERNS = Patterns()
_MEAN = "hlo_export.mean"
_EXACT = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": operator.truediv}
_EXACT |= COMPARE_NUMBERS
_ERFC = b"""func.func @main(%x: tensor<f32>) -> tensor<f32> {
  %y = chlo.erfc %x : tensor<f32> -> tensor<f32>
  return %y : tensor<f32>
}"""


def find_idioms(module: Module) -> Module:
    return find_gelus(Rewriter(Builder(module.sizes), _PATTERNS).run(module))


def _number(x: Tensor | Seen) -> float | None:
    value = splat_value(x if isinstance(x, Tensor) else x.value)
    return None if value is None or value.dtype.kind == "c" else float(value)


@_PATTERNS.on(Trait.ELEMENTWISE)
def _without_effect(r: Rewriter, op: Op, *operands: Tensor) -> Tensor | None:
    """Arithmetic on numbers alone, and with an operand that changes nothing."""
    if len(operands) != 2 or operands[0].is_complex:
        return None
    (x, y), values, (result,) = operands, list(map(splat_value, operands)), op.results
    function = _EXACT.get(op.attributes.get("direction", op.name))
    if function and x.is_float and all(value is not None for value in values):
        with np.errstate(all="ignore"):
            return r.b.full(result.shape, function(*values), result.element)
    if op.name in ("multiply", "maximum", "minimum", "and", "or"):
        neutral = dtypes.to_array(dtypes.identity_of(op.name, x.element), x.element)
        return y if values[0] == neutral else x if values[1] == neutral else None
    is_zero = values[1] == 0 and not np.signbit(float(values[1]))  # type: ignore[arg-type]
    return x if (op.name == "subtract" and is_zero) or (op.name == "divide" and values[1] == 1) else None


# Activations


def _spelt_logistic(b: Builder, x: Tensor) -> Tensor:
    return 1 / (1 + b.elementwise("exponential", -x))


def _spelt_hardswish(b: Builder, x: Tensor) -> Tensor:
    return x * (b.clamp(x + 3, 0, 6) / 6)


def _spelt_leaky_relu(b: Builder, x: Tensor, slope: Tensor) -> Tensor:
    return b.select(x >= 0, x, x * slope)


def _spelt_elu(b: Builder, x: Tensor) -> Tensor:
    return b.select(x > 0, x, b.elementwise("exponential_minus_one", b.select(x > 0, 0, x)))


@functools.cache
def _erfc_expansion() -> ParsedModule:
    return parse(_ERFC)


def _spelt_erfc(b: Builder, x: Tensor) -> Tensor:
    """As the installed jaxlib expands it."""
    source = _erfc_expansion()
    return Importer(source, b).run(source.main.regions[0], x)[0]


@_PATTERNS.on("divide", "multiply", "select")
def _activation(r: Rewriter, op: Op, *operands: Tensor) -> Tensor | None:
    b, (result,) = r.b, r.copy(op, *operands)
    if not result.is_float:
        return None
    if found := match(_spelt_logistic, result, result.element):
        return b.elementwise("logistic", *found)
    if found := match(_spelt_hardswish, result, result.element):
        return activations.hardswish(b, *found)
    if found := match(_spelt_elu, result, result.element):
        return activations.elu(b, *found)
    if (found := match(_spelt_leaky_relu, result, result.element, result.element)) and (
        slope := _number(found[1])
    ):
        return activations.leaky_relu(b, found[0], slope) if math.isfinite(slope) else None
    return None


@_PATTERNS.on("multiply")
def _gelu_by_erfc(r: Rewriter, op: Op, *operands: Tensor) -> Tensor | None:
    for half, gate in (operands, operands[::-1]):
        may_be_erfc = (
            gate.element == FLOAT32
            and (last := gate.made_by("select"))
            and last.operands[2].made_by("select")
        )
        found = match(_spelt_erfc, gate, FLOAT32) if may_be_erfc else None
        if found and (spelt := match_gelu(half * (1 + erf(r.b, -found[0])))):
            return activations.gelu(r.b, *spelt)
    return None


def _shifted(x: Tensor, axis: int) -> Tensor | None:
    """`y`, if `x` is `y` less its maximum along `axis`."""
    op = x.made_by("subtract")
    if op and Seen.of(op.operands[1]).reduction("reduce", "maximum") == (op.operands[0], (axis,)):
        return op.operands[0]
    return None


def _logits(total: Seen) -> tuple[Tensor, Tensor, Tensor, int] | None:
    """For the sum in a softmax: its terms, their exponents, the logits and the axis."""
    if not (summed := total.reduction("reduce", "add")) or len(summed[1]) != 1:
        return None
    weights, (axis,) = summed
    if (
        weights.is_float
        and (op := weights.made_by("exponential"))
        and (logits := _shifted(op.operands[0], axis)) is not None
    ):
        return weights, op.operands[0], logits, axis
    return None


@_PATTERNS.on("divide")
def _softmax(r: Rewriter, op: Op, x: Tensor, total: Tensor) -> Tensor | None:
    found = _logits(Seen.of(total))
    return activations.softmax(r.b, *found[2:]) if found and found[0] is x else None


@_PATTERNS.on("subtract")
def _log_softmax(r: Rewriter, op: Op, x: Tensor, term: Tensor) -> Tensor | None:
    found = next(map(_logits, Seen.of(term).operands("log")), None)
    return activations.log_softmax(r.b, *found[2:]) if found and found[1] is x else None


# Means and norms


def _is_count(b: Builder, factor: Tensor, count: object, divides: bool) -> bool:
    if isinstance(count, int) and (number := _number(factor)) is not None:
        return count > 0 and bool(number == dtypes.to_array(count if divides else 1 / count, factor.element))
    cast = Seen.of(factor).value.made_by("convert")
    if not divides or cast is None or cast.operands[0].element not in (INT32, INT64):
        return False
    size = Seen.of(cast.operands[0]).value
    return not size.rank and size_in(b.sizes, size) == count


@_PATTERNS.on("divide", "multiply")
def _mean(r: Rewriter, op: Op, total: Tensor, factor: Tensor) -> Tensor | None:
    b, seen = r.b, Seen.of(total)
    summed = seen.value.made_by("reduce", "reduce_window")
    if not (total.is_float and summed and summed.attributes["combiner"] == "add"):
        return None
    x, attributes = summed.operands[0], summed.attributes
    if summed.name == "reduce":
        count = b.sizes.simplify(product(x.shape[axis] for axis in attributes["axes"]))
        if not _is_count(b, factor, count, op.name == "divide"):
            return None
        return Seen(norms.mean(b, x, attributes["axes"]), seen.places).spread(b, total.shape)
    lists = [attributes[key] for key in ("window", "stride", "low", "high")]
    sliding = sliding_axes(*lists)
    is_pool = 1 <= len(sliding) <= 3 and max(attributes["dilation"]) == 1
    if not is_pool or not _is_count(b, factor, math.prod(attributes["window"]), op.name == "divide"):
        return None
    pooled = as_images(
        b, x, sliding, lambda x: avg_pool(b, x, *([each[a] for a in sliding] for each in lists))
    )
    return Seen(pooled, seen.places).spread(b, total.shape)


def _squared(square: Seen) -> Seen | None:
    if (factors := square.operands("multiply")) and factors[0] == factors[1]:
        return factors[0]
    return powers[0] if (powers := square.operands("power")) and _number(powers[1]) == 2 else None


def _mean_square(seen: Seen) -> Reduction | None:
    if not (found := seen.reduction(_MEAN)) or not (op := found[0].made_by("multiply", "power")):
        return None
    return (op.operands[0], found[1]) if _squared(Seen(found[0], tuple(range(found[0].rank)))) else None


def _centred(x: Tensor) -> Reduction | None:
    """What `x` is the deviation of, and over which axes."""
    found = (op := x.made_by("subtract")) and Seen.of(op.operands[1]).reduction(_MEAN)
    return found if op and found and found[0] is op.operands[0] else None


def _variance(seen: Seen) -> Reduction | None:
    """The mean square of the deviations, or the mean square less the square of the mean."""
    if (found := _mean_square(seen)) and (source := _centred(found[0])):
        return source if source[1] == found[1] else None
    if (sides := seen.operands("maximum")) and 0 in (numbers := list(map(_number, sides))):
        seen = sides[numbers.index(0) == 0]
    if (
        (terms := seen.operands("subtract"))
        and (found := _mean_square(terms[0]))
        and (centre := _squared(terms[1]))
    ):
        return found if centre.reduction(_MEAN) == found else None
    return None


def _normalised(b: Builder, x: Tensor, roots: Sequence[Seen]) -> Tensor | None:
    """`x` over the root of `roots[0]`, if that is its variance or its mean square, plus a number."""
    terms = roots[0].operands("add") if roots else []
    for spread, term in (terms, terms[::-1]) if terms else ():
        if (epsilon := _number(term)) is None:
            continue
        if (source := _centred(x)) and _variance(spread) == source:
            return norms.layer_norm(b, *source, epsilon)
        if (found := _mean_square(spread)) and found[0] is x:
            return norms.rms_norm(b, *found, epsilon)
    return None


@_PATTERNS.on("divide")
def _norm_by_root(r: Rewriter, op: Op, x: Tensor, root: Tensor) -> Tensor | None:
    return _normalised(r.b, x, Seen.of(root).operands("sqrt"))


@_PATTERNS.on("multiply")
def _norm(r: Rewriter, op: Op, *operands: Tensor) -> Tensor | None:
    """Flax multiplies the reciprocal root by the layer's weight first."""
    for x, factor in (operands, operands[::-1]):
        if (result := _normalised(r.b, x, Seen.of(factor).operands("rsqrt"))) is not None:
            return result
        parts = Seen.of(factor).operands("multiply")
        for root, weight in (parts, parts[::-1]) if parts else ():
            if (result := _normalised(r.b, x, root.operands("rsqrt"))) is not None:
                return result * weight.spread(r.b, x.shape)
    return None


@_PATTERNS.on("dot_general")
def _attention(r: Rewriter, op: Op, x: Tensor, y: Tensor) -> Tensor | None:
    return as_attention(r.b, op, x, y)
