"""The custom ops of widely used libraries."""

from lowering.aten.registry import RULES_BY_NAME
from lowering.aten.rules.linalg.matmul import grouped_matmul

# The mixture-of-experts layers of `transformers`.
RULES_BY_NAME["transformers::grouped_mm_fallback"] = lambda b, x, y, ends: grouped_matmul(
    b, x, y, ends, None, None
)
