"""Keeping intermediate values within the range of float16, in which the GPUs of phones compute.

In float32, the results stay the same but for rounding.
"""

from lowering.ir import Module
from lowering.passes.float16.scores import scale_before_products, without_huge_masks
from lowering.passes.float16.sums import scale_sums
from lowering.passes.inline import inline_chosen

_SPELT_OUT = ("hlo_export.attention", "hlo_export.layer_norm", "hlo_export.rms_norm")


def within_float16(module: Module) -> Module:
    """Return `module` with its norms, sums, attention scores and masks computed on moderate numbers."""
    module = inline_chosen(module, lambda op: op.kind in _SPELT_OUT)
    return scale_sums(without_huge_masks(scale_before_products(module)))
