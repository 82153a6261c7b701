"""Rewriting complex tensors, which LiteRT can hardly compute with, as pairs of real ones."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from lowering.ir import (
    OPS,
    Builder,
    LoweringError,
    Module,
    Op,
    Tensor,
    Trait,
    Unsupported,
    dtypes,
    obstacle_from,
)
from lowering.passes.rewriter import Patterns, Rewriter
from lowering.tflite.legalize import fourier
from lowering.tflite.legalize.fourier import Pair, times
from shape_inference import SizeEnv

_PATTERNS = Patterns()


def _is_complex(op: Op) -> bool:
    return any(x.is_complex for x in (*op.operands, *op.results))


def without_complex(module: Module, sizes: SizeEnv) -> Module:
    """Return `module` with real arithmetic only.

    Complex tensors remain only as a region's parameters, which `real` and `imag` read, and as its results.
    """
    if any(map(_is_complex, module.main.walk())):
        return Rewriter(Builder(sizes), _PATTERNS).run(module)
    return dataclasses.replace(module, sizes=sizes)


@_PATTERNS.on(*OPS.keys() - {"complex", "if", "imag", "real", "while"})
def _on_parts(r: Rewriter, op: Op, *operands: Tensor) -> Tensor | Sequence[Tensor] | None:
    """Rewrite `op` on real parts, and join them by a `complex` op, which later ops see through."""
    if not _is_complex(op):
        return None
    if op.name == "composite":
        return r.decompose(op, *operands)
    try:
        result = _split(r.b, op, [_parts(r.b, x) for x in operands])
    except Unsupported as error:
        raise LoweringError([obstacle_from(error, r.b.location)]) from error
    return result if isinstance(result, Tensor) else r.b.elementwise("complex", *result)


def _parts(b: Builder, x: Tensor) -> Pair:
    """Return the real and imaginary parts of `x`. A real operand, such as an index, serves as both."""
    if not x.is_complex:
        return x, x
    if op := x.made_by("complex"):
        return op.operands[0], op.operands[1]
    if 0 in x.shape:
        return (b.full(x.shape, 0, dtypes.real_of(x.element)),) * 2
    return b.elementwise("real", x), b.elementwise("imag", x)


def _split(b: Builder, op: Op, pairs: list[Pair]) -> Pair | Tensor:
    attributes = dict(op.attributes)
    if op.name == "convert":
        attributes["dtype"] = dtypes.real_of(attributes["dtype"])

    def apply(*operands: Tensor) -> Tensor:
        return b.apply(op.name, operands, **attributes)

    if op.name == "constant":
        return b.constant(np.real(attributes["value"])), b.constant(np.imag(attributes["value"]))
    if op.has(Trait.LINEAR) or attributes.get("combiner") in ("add", "set"):
        return apply(*(x[0] for x in pairs)), apply(*(x[1] for x in pairs))
    if op.has(Trait.BILINEAR):
        return times(pairs[0], pairs[1], apply)
    if op.name == "fft":
        return fourier.transform(b, pairs[0], **attributes)
    if op.name == "compare" and attributes["direction"] in ("EQ", "NE"):
        real, imag = map(apply, *pairs)
        return real & imag if attributes["direction"] == "EQ" else real | imag
    if op.name in _FUNCTIONS:
        return _FUNCTIONS[op.name](b, *pairs)
    raise Unsupported(
        f"LiteRT cannot compute {op.name} of complex numbers", "compute on the real and imaginary parts"
    )


def _absolute(b: Builder, z: Pair) -> Tensor:
    """Return `abs(z)`, scaled so that the squares neither overflow nor vanish."""
    x, y = (b.elementwise("abs", part) for part in z)
    larger = b.maximum(x, y)
    smaller = b.minimum(x, y)
    ratio = b.select(b.eq(larger, smaller), 1, smaller / larger)
    return larger * b.elementwise("sqrt", 1 + ratio * ratio)


def _divide(b: Builder, top: Pair, bottom: Pair) -> Pair:
    scale = b.maximum(*(b.elementwise("abs", part) for part in bottom))
    real = bottom[0] / scale
    imag = bottom[1] / scale
    norm = (real * real + imag * imag) * scale
    numerator = times(top, (real, -imag))
    by_zero = b.eq(scale, 0)
    real, imag = (b.select(by_zero, top[part] / scale, numerator[part] / norm) for part in (0, 1))
    return real, imag


def _polar(b: Builder, length: Tensor, angle: Tensor) -> Pair:
    return length * b.elementwise("cosine", angle), length * b.elementwise("sine", angle)


def _exponential(b: Builder, z: Pair) -> Pair:
    return _polar(b, b.elementwise("exponential", z[0]), z[1])


def _log(b: Builder, z: Pair) -> Pair:
    return b.elementwise("log", _absolute(b, z)), b.elementwise("atan2", z[1], z[0])


def _sqrt(b: Builder, z: Pair) -> Pair:
    return _polar(b, b.elementwise("sqrt", _absolute(b, z)), b.elementwise("atan2", z[1], z[0]) * 0.5)


def _power(b: Builder, base: Pair, exponent: Pair) -> Pair:
    real, imag = _exponential(b, times(_log(b, base), exponent))
    at_zero = b.eq(base[0], 0) & b.eq(base[1], 0) & (exponent[0] >= 0)
    one = b.convert(b.eq(exponent[0], 0) & b.eq(exponent[1], 0), real.element)
    return b.select(at_zero, one, real), b.select(at_zero, 0, imag)


def _sine(b: Builder, z: Pair, *, quarter_turn: bool = False) -> Pair:
    """Return `sin(z)`, or with `quarter_turn` `sin(z + pi / 2)`, which is the cosine."""
    sine = b.elementwise("sine", z[0])
    cosine = b.elementwise("cosine", z[0])
    if quarter_turn:
        sine, cosine = cosine, -sine
    rising, falling = (b.elementwise("exponential_minus_one", y) for y in (z[1], -z[1]))
    return sine * (1 + (rising + falling) * 0.5), cosine * (rising - falling) * 0.5


_FUNCTIONS: dict[str, Callable[..., Pair | Tensor]] = {
    "abs": _absolute,
    "cosine": lambda b, z: _sine(b, z, quarter_turn=True),
    "divide": _divide,
    "exponential": _exponential,
    "log": _log,
    "power": _power,
    "sine": _sine,
    "sqrt": _sqrt,
}
