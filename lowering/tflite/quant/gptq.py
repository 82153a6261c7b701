"""GPTQ: rounding a matrix to int4 so that its products with some known inputs change the least.

The columns are rounded one by one, and those that remain make up for the error so far (Frantar et al., 2022).
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lowering.ir import FLOAT32
from lowering.tflite.quant.weights import LOWEST_BY_CHANNEL, as_block_scales

_HIGHEST = 7
_LEAST_SCALE = 1e-12
_DAMPING = 0.1  # of a typical input's mean square. With the usual 0.01, SmolLM2 does worse on other texts
_PANEL = 64  # columns whose updates are one matrix product
_SEARCHED_AT_ONCE = 1 << 16  # elements, which then stay in the CPU's cache

# The scales that are tried, as shares of the one that clips nothing. A long row has more outliers to clip.
_SHARES_FOR_BLOCKS = np.linspace(0.86, 1.1, 7, dtype=FLOAT32)
_SHARES_FOR_ROWS = np.linspace(0.4, 1.0, 13, dtype=FLOAT32)


class Rounded(NamedTuple):
    levels: np.ndarray  # as int8
    scales: np.ndarray  # for each row, one for each of its blocks


def rounded(weight: np.ndarray, inputs: Iterable[np.ndarray], block: int) -> Rounded | None:
    """Return `weight` with a scale for each `block` of a row, or for each row if that is 0.

    `inputs` are matrices whose rows the layer was given. Returns None if they tell nothing.
    """
    hessian = _hessian(inputs, weight.shape[1])
    if hessian is None or not np.isfinite(weight).all():
        return None
    order = np.argsort(hessian.diagonal(), kind="stable")  # so that the largest inputs are rounded first
    factor = hessian[np.ix_(order, order)]
    del hessian
    _factorize(factor)
    pivots, back = factor.diagonal().copy(), np.argsort(order)
    scales = _searched_scales(weight, pivots[back] ** 2, block)
    factor /= pivots
    by_block = np.ascontiguousarray(scales.T)
    by_column = [by_block[column // block if block else 0] for column in order]
    levels = _levels(weight.T[order], factor, by_column, _lowest(block))
    return Rounded(np.ascontiguousarray(levels[back].T), scales)


def _lowest(block: int) -> int:
    return -8 if block else LOWEST_BY_CHANNEL


def _hessian(inputs: Iterable[np.ndarray], width: int) -> np.ndarray | None:
    """Return the products of each pair of inputs, summed over the rows, with a mean of 1 on the diagonal.

    The fewer the rows, the more of their correlations are chance, and the larger the diagonal is made.
    """
    hessian, count = np.zeros((width, width), FLOAT32), 0
    with np.errstate(over="ignore", invalid="ignore"):
        for rows in inputs:
            hessian += rows.T @ rows
            count += len(rows)
    squares = hessian.diagonal().astype(np.float64)
    if not 0 < squares.mean() < np.inf:
        return None
    # The mean would follow a few huge inputs, and the median the many that these rows happen to leave idle.
    typical = np.minimum(squares, np.quantile(squares[squares > 0], 0.99)).mean()
    squares += squares * max(width / count, 0.01) + typical * (_DAMPING + 4 / count)
    hessian /= squares.mean()
    np.fill_diagonal(hessian, squares / squares.mean())
    return hessian


def _factorize(matrix: np.ndarray) -> None:
    """Put the Cholesky factor into the lower triangle. NumPy's own would make three copies in float64."""
    step = 4 * _PANEL
    for start in range(0, len(matrix), step):
        panel = matrix[start:, start : start + step]
        panel -= matrix[start:, :start] @ matrix[start : start + step, :start].T
        corner = np.linalg.cholesky(panel[:step])
        panel[step:] = panel[step:] @ np.linalg.inv(corner).T
        panel[:step] = corner


def _searched_scales(weight: np.ndarray, importance: np.ndarray, block: int) -> np.ndarray:
    """Return the scales with the least squared error, in which each column counts by its importance."""
    length = block or weight.shape[1]
    importance = importance.reshape(-1, length)
    step = max(_SEARCHED_AT_ONCE // weight.shape[1], 1)
    found = []
    for start in range(0, len(weight), step):
        runs = weight[start : start + step].reshape(-1, *importance.shape)
        widest = np.maximum(runs.max(2) / _HIGHEST, runs.min(2) / _lowest(block))
        if block:
            tried = as_block_scales(np.multiply.outer(_SHARES_FOR_BLOCKS, widest))
        else:
            tried = np.maximum(np.multiply.outer(_SHARES_FOR_ROWS, widest), _LEAST_SCALE)
        costs = []
        for scales in tried:
            errors = runs / scales[..., None]
            errors -= np.rint(errors).clip(_lowest(block), _HIGHEST)
            costs.append(np.einsum("rbc,bc->rb", errors * errors, importance) * scales**2)
        found.append(np.take_along_axis(tried, np.argmin(costs, 0)[None], 0)[0])
    return np.concatenate(found)


def _levels(columns: np.ndarray, shares: np.ndarray, scales: Sequence[np.ndarray], lowest: int) -> np.ndarray:
    """Round `columns` from the last to the first, and leave their errors in their place.

    Column `j` has `scales[j]`, and takes over `shares[i, j]` of the error of each column `i` behind it.
    """
    levels = np.empty(columns.shape, np.int8)
    for stop in range(len(columns), 0, -_PANEL):
        start = max(stop - _PANEL, 0)
        wanted = columns[start:stop] + shares[stop:, start:stop].T @ columns[stop:]
        within = shares[start:stop, start:stop].T.copy()
        for j in reversed(range(start, stop)):
            column = wanted[j - start] + within[j - start, j - start + 1 :] @ columns[j + 1 : stop]
            levels[j] = level = np.rint(column / scales[j]).clip(lowest, _HIGHEST)
            columns[j] -= level * scales[j]
    return levels
