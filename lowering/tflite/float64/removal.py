"""Rewriting each use of a float64 value, so that LiteRT needs no arithmetic for it.

All ops are copied as they are, and each op that reads float64 and gives another type is built from a form of
its operands. The float64 ops are then unused and pruned. Where there is no form they stay, and are refused.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from lowering.ir import FLOAT32, FLOAT64, Builder, Module, Op, Tensor, Trait, dtypes
from lowering.library import activations
from lowering.library.softfloat import PYTHON_FLOAT, arithmetic
from lowering.passes.exactness import Exactness
from lowering.passes.rewriter import Patterns, Rewriter
from lowering.tflite.float64 import angles, emulation
from lowering.tflite.float64.forms import Forms, Parts, again, moves_data, single
from lowering.tflite.legalize.complex_numbers import without_complex
from lowering.tflite.profiles import Profile

_SOFTMAX = "hlo_export.softmax"
_KEPT_WHOLE = (PYTHON_FLOAT, "hlo_export.cumsum")
_KEEP_RELATIVE_ERROR = ("abs", "negate", "maximum", "minimum", "tanh")
_MODERATE = 2.0**-60, 2.0**60  # so that float32 neither overflows nor underflows

_EXPANSIONS, _USES = Patterns(), Patterns()


def without_float64(module: Module, profile: Profile) -> Module:
    """Return `module` with its float64 folded, narrowed or emulated, where that keeps its results."""
    elements = {x.element for op in module.main.walk() for x in op.results}
    if dtypes.COMPLEX128 in elements:
        module = without_complex(module, module.sizes)
    elif FLOAT64 not in elements:
        return module
    module = Rewriter(Builder(module.sizes), _EXPANSIONS).run(module)
    r = _Remover(module, profile)
    results = r.inline(module.main, r.parameters_like(module.main))
    return dataclasses.replace(module, main=r.b.finish([_as_result(r.forms, x) for x in results]))


def _has_float64(values: Sequence[Tensor]) -> bool:
    return any(x.element == FLOAT64 for x in values)


@_EXPANSIONS.on("composite")
def _decomposed(r: Rewriter, op: Op, *operands: Tensor) -> Sequence[Tensor] | None:
    is_spelt_out = op.kind not in _KEPT_WHOLE and _has_float64([*operands, *op.results])
    return r.decompose(op, *operands) if is_spelt_out else None


@_EXPANSIONS.on("convert")
def _narrow_softmax(r: Rewriter, op: Op, x: Tensor) -> Tensor | None:
    """One between two casts is as accurate in float32, and far faster than its emulation."""
    softmax = op.operands[0].made_by(_SOFTMAX)
    widening = softmax.operands[0].made_by("convert") if softmax and x.element == FLOAT64 else None
    if (
        softmax is None
        or widening is None
        or {widening.operands[0].element, op.results[0].element} != {FLOAT32}
    ):
        return None
    return activations.softmax(r.b, r.values[widening.operands[0]], softmax.attributes["axis"])


@_EXPANSIONS.on("dot_general")
def _short_product(r: Rewriter, op: Op, x: Tensor, y: Tensor) -> Tensor | None:
    return emulation.as_products(r.b, op, x, y) if x.element == FLOAT64 else None


class _Remover(Rewriter):
    def __init__(self, module: Module, profile: Profile) -> None:
        super().__init__(Builder(module.sizes), _USES)
        self.forms = Forms(self.b, profile)
        self._exact = Exactness(module.main, results_matter=False).ops

    def rewrite(self, op: Op, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        if op.kind == PYTHON_FLOAT:  # which reads the bits of its operands
            return self.b.append(
                op.name,
                [_as_result(self.forms, x) for x in operands],
                op.attributes,
                [(x.element, x.shape) for x in op.results],
                op.regions,
            )
        results = super().rewrite(op, operands)
        if op in self._exact:
            self.forms.exact.update(results)
        return results


def _as_result(forms: Forms, x: Tensor) -> Tensor:
    if x.element != FLOAT64 or x.op is None or x.made_by("convert"):
        return x
    parts = forms.get(emulation.bits, x)
    return x if parts is None else forms.b.bitcast(parts[0], FLOAT64)


@_USES.on("convert")
def _cast(r: _Remover, op: Op, x: Tensor) -> Tensor | None:
    b, forms, dtype = r.b, r.forms, op.results[0].element
    if x.element != FLOAT64:
        return None
    if parts := forms.get(_rounded if dtypes.is_float(dtype) else single, x):
        return b.convert(parts[0], dtype)
    if forms.folded(x) is not None or emulation.is_approximate(forms, x):
        return None
    found = emulation.doubles(forms, x)
    return None if found is None else b.convert(arithmetic.to_integer(found[0], "trunc"), dtype)


@_USES.on("compare", "is_finite")
def _test(r: _Remover, op: Op, *operands: Tensor) -> Tensor | Sequence[Tensor] | None:
    forms = r.forms
    if not _has_float64(operands) or all(forms.folded(x) is not None for x in operands):
        return None
    if singles := forms.of_all(single, operands):
        return r.copy(op, *(parts[0] for parts in singles))
    if (found := emulation.doubles(forms, *operands)) is None:
        return None
    if op.name == "is_finite":
        return ~(found[0].is_infinite | found[0].is_nan)
    return arithmetic.compare(op.attributes["direction"], *found)


@_USES.on("if")
def _branch(r: _Remover, op: Op, test: Tensor) -> Sequence[Tensor] | None:
    """Give the other results an `if` of their own, so that the one with float64 can be pruned."""
    if not _has_float64(op.results):
        return None
    results = list(r.copy(op, test))
    whole = results[0].made_by("if")
    others = [place for place, x in enumerate(results) if x.element != FLOAT64]
    if whole and others:
        branches = (functools.partial(again, r.b, region, others) for region in whole.regions)
        for place, x in zip(others, r.b.cond(test, *branches), strict=True):
            results[place] = x
    return results


def _rounded(forms: Forms, x: Tensor) -> Parts:
    """A float32 that is within a few roundings of the value."""
    b = forms.b
    if widening := x.made_by("convert"):
        return [b.convert(widening.operands[0], FLOAT32)]
    if x.op is None or forms.folded(x) is not None:
        return [b.convert(x, FLOAT32)]
    if x not in forms.exact and (narrowed := _narrowed(forms, x.op)) is not None:
        return [narrowed]
    found = emulation.doubles(forms, x)
    return [b.convert(x, FLOAT32) if found is None else arithmetic.to_float32(found[0])]


def _narrowed(forms: Forms, op: Op) -> Tensor | None:
    """Return the result of `op` as float32 arithmetic gives it, if nothing can magnify the rounding."""
    b = forms.b
    if op.name in ("sine", "cosine") and (parts := forms.get(angles.turns, *op.operands, 1 / (2 * math.pi))):
        return b.elementwise(op.name, parts[0] * (2 * math.pi))
    operands = None
    if op.name in _KEEP_RELATIVE_ERROR:
        operands = forms.of_all(_rounded, op.operands)
    elif op.has(Trait.ELEMENTWISE):
        operands = forms.of_all(single, op.operands)
    if operands is None and op.name in ("multiply", "divide"):
        x, y = op.operands
        if _is_moderate(forms, x) and _is_moderate(forms, y, is_divisor=op.name == "divide"):
            operands = forms.of_all(_rounded, op.operands)
    return None if operands is None else b.elementwise(op.name, *(parts[0] for parts in operands))


def _is_moderate(forms: Forms, x: Tensor, is_divisor: bool = False) -> bool:
    """Return whether rounding `x` neither overflows nor underflows. A sine near 0 is no accurate divisor."""
    if x.op is not None and moves_data(x.op):
        return all(_is_moderate(forms, each, is_divisor) for each in x.op.operands if each.element == FLOAT64)
    if (array := forms.folded(x)) is not None:
        sizes = np.abs(array[array != 0])
        return bool(np.all((_MODERATE[0] < sizes) & (sizes < _MODERATE[1])))
    return bool(x.made_by("convert") or (x.made_by("sine", "cosine") and not is_divisor))
