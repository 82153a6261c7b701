"""Python's floats on a target without the 64-bit integers that emulate them.

It computes them in float32, and the host checks at each call that Python's own would give the same.
"""

from collections.abc import Sequence

from lowering.ir import Builder, Module, Op, Tensor
from lowering.library.softfloat import PYTHON_FLOAT, storage
from lowering.passes.rewriter import Patterns, Rewriter

_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 1e-4, 1e-6
_MESSAGE = 'the GPU computes this in float32, which gives another result than Python here; use target="cpu"'

_PLAIN, _CHECKED = Patterns(), Patterns()


@_PLAIN.on(PYTHON_FLOAT)
def _plain(r: Rewriter, op: Op, *operands: Tensor) -> Sequence[Tensor]:
    return operands[: len(op.results)]


@_CHECKED.on(PYTHON_FLOAT)
def _checked(r: Rewriter, op: Op, *operands: Tensor) -> Sequence[Tensor]:
    results = r.copy(op, *operands)
    r.b.check(_agree(r.b, operands[0], results[0]), _MESSAGE)
    return results


def _agree(b: Builder, plain: Tensor, exact: Tensor) -> Tensor:
    if not exact.is_float:
        return b.eq(plain, exact)
    if exact.rank:
        plain, exact = (storage.load_as(x, x.element) for x in (plain, exact))
    tolerance = b.elementwise("abs", exact) * _RELATIVE_TOLERANCE + _ABSOLUTE_TOLERANCE
    is_close = b.elementwise("abs", plain - exact) <= tolerance
    return is_close | ~b.elementwise("is_finite", exact)  # the GPU leaves those unspecified


def _rewritten(module: Module, patterns: Patterns) -> Module:
    if not any(op.kind == PYTHON_FLOAT for op in module.main.walk()):
        return module
    return Rewriter(Builder(module.sizes), patterns).run(module)


def in_float32(module: Module) -> Module:
    return _rewritten(module, _PLAIN)


def with_float32_checks(module: Module) -> Module:
    """Return `module` with checks that fail wherever `in_float32(module)` would give another result."""
    return _rewritten(module, _CHECKED)
