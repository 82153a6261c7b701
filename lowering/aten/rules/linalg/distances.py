"""Distances between the rows of matrices."""

from typing import Any

from lowering.aten.promotion import promoting
from lowering.aten.registry import aten, rule
from lowering.aten.rules.common import sqrt, total
from lowering.aten.rules.linalg.matmul import matmul
from lowering.aten.rules.reductions.aggregates import vector_norm
from lowering.ir import Builder, Tensor
from lowering.library.positions import diagonal_offsets, flattened
from lowering.library.selection import true_positions
from shape_inference import any_of, lt

ALWAYS_MATMUL, NEVER_MATMUL = 1, 2
_FEW_ROWS = 25  # eager measures differences directly up to here, which is exact for close points


@rule(aten.cdist, aten._cdist_forward)
@promoting(2)
def cdist(b: Builder, x: Tensor, y: Tensor, p: float, mode: Any = None) -> Tensor:
    many = b.sizes.proves(any_of(lt(_FEW_ROWS, x.shape[-2]), lt(_FEW_ROWS, y.shape[-2])))
    if p != 2 or mode == NEVER_MATMUL or not (many or mode == ALWAYS_MATMUL):
        return vector_norm(b, b.unsqueeze(x, x.rank - 1) - b.unsqueeze(y, y.rank - 2), p, [-1])
    y = b.move_axis(y, y.rank - 1, y.rank - 2)
    squares = total(x * x, -1, keepdim=True) + total(y * y, -2, keepdim=True) - 2 * matmul(b, x, y)
    return sqrt(b.maximum(squares, 0))


def above_diagonal(b: Builder, square: Tensor) -> Tensor:
    rows = square.shape[0]
    pairs = true_positions(b, flattened(b, diagonal_offsets(b, rows, rows) > 0), rows * (rows - 1) // 2)
    return b.take(flattened(b, square), pairs, 0)


@rule(aten.pdist, aten._pdist_forward)
def pdist(b: Builder, x: Tensor, p: float) -> Tensor:
    return above_diagonal(b, cdist(b, x, x, p, NEVER_MATMUL))
