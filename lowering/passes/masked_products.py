"""XLA turns `x * mask` into a select, which gives 0 where PyTorch gives NaN, for an x that is not finite."""

import numpy as np

from lowering.ir import BOOL, Builder, Module, Op, Tensor
from lowering.passes.rewriter import Patterns, Rewriter

_PATTERNS = Patterns()


def _makes_factor_of_mask(op: Op) -> bool:
    return op.name == "convert" and op.operands[0].element == BOOL and op.results[0].is_float


@_PATTERNS.on("convert")
def _through_integers(r: Rewriter, op: Op, mask: Tensor) -> Tensor | None:
    if not _makes_factor_of_mask(op):
        return None
    return r.b.convert(r.b.convert(mask, np.dtype(np.int8)), op.results[0].element)


def hide_masks(module: Module) -> Module:
    """Return `module` with no float that XLA can see to be a converted mask."""
    if not any(map(_makes_factor_of_mask, module.main.walk())):
        return module
    return Rewriter(Builder(module.sizes), _PATTERNS).run(module)
