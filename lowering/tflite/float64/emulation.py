"""The form that holds any float64, as the integers of `softfloat`. It is slow, and the last resort."""

import functools
import itertools
import math
from collections.abc import Callable

from lowering.ir import FLOAT64, INT64, Builder, Op, Tensor, Trait, splat_value
from lowering.library.softfloat import arithmetic, tensors
from lowering.library.softfloat.arithmetic import Double
from lowering.tflite.float64.forms import Forms, Parts, single
from shape_inference import is_static

_MOST_OPS = 256  # since each becomes hundreds of nodes
_LONGEST_PRODUCT = 16  # a product of matrices holds all of its terms at once


def _sign(x: Double) -> Double:
    return arithmetic.select(x.is_zero, x, arithmetic.constant(x.builder, 1).with_sign(x.is_negative)).or_nan(
        x.is_nan
    )


_ELEMENTWISE: dict[str, Callable[..., Double]] = {
    "abs": arithmetic.absolute,
    "add": arithmetic.add,
    "ceil": functools.partial(tensors.whole, rounding="ceil"),
    "cosine": tensors.cos,
    "divide": arithmetic.divide,
    "exponential": tensors.exp,
    "exponential_minus_one": tensors.expm1,
    "floor": functools.partial(tensors.whole, rounding="floor"),
    "log": tensors.log,
    "log_plus_one": tensors.log1p,
    "logistic": tensors.logistic,
    "maximum": arithmetic.maximum,
    "minimum": arithmetic.minimum,
    "multiply": arithmetic.multiply,
    "negate": arithmetic.negate,
    "power": tensors.power,
    "remainder": arithmetic.fmod,
    "round_nearest_even": functools.partial(tensors.whole, rounding="half_even"),
    "rsqrt": lambda x: arithmetic.divide(arithmetic.constant(x.builder, 1), arithmetic.sqrt(x)),
    "sign": _sign,
    "sine": tensors.sin,
    "sqrt": arithmetic.sqrt,
    "subtract": tensors.subtract,
    "tanh": tensors.tanh,
}
_REDUCTIONS: dict[str, Callable[..., Double]] = {
    "add": tensors.total,
    "maximum": tensors.largest,
    "minimum": lambda x, axes: arithmetic.negate(tensors.largest(arithmetic.negate(x), axes)),
}


def doubles(forms: Forms, *values: Tensor) -> list[Double] | None:
    found = forms.of_all(emulated, values)
    return None if found is None else [Double(*parts) for parts in found]


def emulated(forms: Forms, x: Tensor) -> Parts | None:
    """The parts of a `Double`. An input in float64 has none, since such a model would be too slow."""
    result = None if x.op is None else _computed(forms, x, x.op)
    return None if result is None else tensors.broadcast(result, x)


def _computed(forms: Forms, x: Tensor, op: Op) -> Double | None:
    if (number := splat_value(x)) is not None:
        return arithmetic.constant(forms.b, float(number))
    if forms.folded(x) is not None:
        return arithmetic.from_float(x)
    if op.name == "convert":
        (source,) = op.operands
        return arithmetic.from_float(source) if source.is_float else arithmetic.from_integer(source)
    rule = _rule_for(op)
    if rule is None or (op.has(Trait.MAGNIFIES) and is_approximate(forms, x)):
        return None
    operands = doubles(forms, *op.operands)
    if operands is None or forms.emulated >= _MOST_OPS:
        return None
    forms.emulated += 1
    return rule(*operands)


def _rule_for(op: Op) -> Callable[..., Double] | None:
    if op.name == "reduce" and op.attributes["combiner"] in _REDUCTIONS:
        return functools.partial(_REDUCTIONS[op.attributes["combiner"]], axes=op.attributes["axes"])
    return _ELEMENTWISE.get(op.name)


def is_approximate(forms: Forms, x: Tensor) -> bool:
    """Return whether the emulation of `x` may be off in its last bits, as where `log2(8)` is just below 3."""
    seen, pending = {x}, [x]
    while pending:
        value = pending.pop()
        if value.op is None or forms.folded(value) is not None:
            continue
        inner = [op for region in value.op.regions for op in region.walk()]
        if any(op.has(Trait.APPROXIMATES) and op.results[0].element == FLOAT64 for op in (value.op, *inner)):
            return True
        read = [*value.op.operands, *(each for region in value.op.regions for each in region.captured())]
        new = {each for each in read if each.element == FLOAT64} - seen
        seen |= new
        pending += new
    return False


def as_products(b: Builder, op: Op, x: Tensor, y: Tensor) -> Tensor | None:
    """Return a short `dot_general` as a sum of elementwise products."""
    axes = op.attributes
    summed = [x.shape[axis] for axis in axes["lhs_contract"]]
    if not is_static(*summed) or math.prod(summed) > _LONGEST_PRODUCT:
        return None
    shape, factors = [*op.results[0].shape, *summed], []
    rank, free = op.results[0].rank, itertools.count(len(axes["lhs_batch"]))
    for side, factor in (("lhs", x), ("rhs", y)):
        places = {axis: place for place, axis in enumerate(axes[f"{side}_batch"])}
        places |= {axis: place for place, axis in enumerate(axes[f"{side}_contract"], rank)}
        dims = [places[axis] if axis in places else next(free) for axis in range(factor.rank)]
        factors.append(b.broadcast(factor, shape, dims))
    terms = factors[0] * factors[1]
    if math.prod(summed) == 1:
        return b.reshape(terms, op.results[0].shape)
    return b.reduce(terms, "add", range(rank, len(shape)))


def bits(forms: Forms, x: Tensor) -> Parts | None:
    """The int64 with the same bits, which LiteRT can move as it does any other."""
    b = forms.b
    if x.op is None or x.made_by("convert") or forms.folded(x) is not None:
        return [b.bitcast(x, INT64)]
    if parts := forms.get(single, x):
        return [b.bitcast(b.convert(parts[0], FLOAT64), INT64)]
    found = doubles(forms, x)
    return None if found is None else [tensors.to_bits(found[0])]
