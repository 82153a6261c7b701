"""Keeping XNNPACK from skipping a copy after a resize.

XNNPACK concatenates and reshapes by copies, and drops for good a copy whose source is its target. When a
later partition enlarges the workspace, it compares the old addresses under the new offsets. So a part that
lay where it must now go is not copied, and neither is a tensor that was empty in the call before.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from lowering.ir import FLOAT32
from lowering.tflite.ir.graph import Value
from shape_inference import is_static, lt, product

if TYPE_CHECKING:
    from lowering.tflite.ir.emitter import Emitter

MOST_DELEGATED_PARTS = 5  # LiteRT's own kernel gets a concatenation of more


def may_be_skipped(e: Emitter, parts: Sequence[Value], axis: int) -> bool:
    """Return whether XNNPACK would take this concatenation, and its offsets vary or it can be empty."""
    is_delegated = parts[0].dtype == FLOAT32 and len(parts) <= MOST_DELEGATED_PARTS
    if not (e.profile.skips_copies and is_delegated) or all(is_static(*x.shape) for x in parts):
        return False
    has_fixed_offsets = all(is_static(*x.shape[axis:]) for x in parts[:-1])
    return not (has_fixed_offsets and e.env.proves(lt(0, product(parts[-1].shape))))
