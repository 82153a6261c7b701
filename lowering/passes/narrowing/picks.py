"""Which rows an op picks from a tensor."""

from dataclasses import dataclass
from typing import NamedTuple

from lowering.ir import Op, Tensor
from lowering.ir.elements import is_iota
from shape_inference import Size


class Place(NamedTuple):
    """The middle factor of an axis whose size is `outer * length * inner`."""

    axis: int
    length: Size
    outer: Size = 1
    inner: Size = 1


class Rows(NamedTuple):
    """Which factor is narrowed, and the batch if each of its members has rows of its own."""

    place: Place
    batch: Place | None = None


@dataclass(frozen=True)
class Pick:
    """An op that takes `count` of the `rows` of its first operand: a range, or those that `indices` names."""

    op: Op
    rows: Rows
    count: Size
    indices: Tensor | None = None


def pick_of(op: Op) -> Pick | None:
    """Return the rows that `op` picks, or None unless it picks along a single axis."""
    if op.name not in ("slice", "take", "gather_nd"):
        return None
    x = op.operands[0]
    (result,) = op.results
    if op.name == "slice":
        axes = [axis for axis in range(x.rank) if x.shape[axis] != result.shape[axis]]
        if len(axes) != 1:
            return None
        (axis,) = axes
        return Pick(op, Rows(Place(axis, x.shape[axis])), result.shape[axis])
    indices = op.operands[1]
    if op.name == "take":
        axis = op.attributes["axis"]
        return Pick(op, Rows(Place(axis, x.shape[axis])), indices.numel, indices)
    pairs = indices.made_by("concatenate")  # as in `x[arange(len(x)), last]`
    if not pairs or indices.shape[-1] != 2 or pairs.attributes["axis"] != indices.rank - 1:
        return None
    if not is_iota(pairs.operands[0]) or pairs.operands[0].numel != x.shape[0]:
        return None
    batch = None if x.shape[0] == 1 else Place(0, x.shape[0])
    return Pick(op, Rows(Place(1, x.shape[1]), batch), count=1, indices=pairs.operands[1])
