"""Pairing up results whose count or order depends on values, such as detections.

Such outputs are a table with a row for each result. One row more or less moves all those after it, so rows
are compared by their contents.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from lowering.ir import dtypes

Table: TypeAlias = Sequence[np.ndarray]  # the results of one call: a matrix for each output

# How far a result may move and still be the same one, as a share of the largest such number.
_TOLERANCE = 0.1
_SCORE_TOLERANCE = 0.25
_MOST_ROWS = 256  # that are looked for, of each call
_MOST_COLUMNS = 256  # that are compared, of each output
_WIDE_MISSES = 0.1  # the share of a wider output, such as a mask, that may differ
_ACCIDENT = 0.01  # the chance below which an order is taken for a ranking


@dataclass(frozen=True)
class Matches:
    sought: int  # the confident results of the one side
    pairs: Sequence[tuple[int, int, int]]  # for each that was found: its table, its row, and the other's row


def ranked_axis(arrays: Sequence[np.ndarray]) -> int | None:
    """Return the axis along which an output is sorted by a score in all calls, as the best k results are."""
    rank = arrays[0].ndim
    for axis in range(max(rank - 2, 0), min(rank, 2)):
        if any(not x.size or x.shape[axis + 1 :] != arrays[0].shape[axis + 1 :] for x in arrays):
            continue
        lists = [rows.reshape(len(rows), -1) for x in arrays for rows in (x if axis else [x])]
        is_score = np.all([(rows[1:] <= rows[:-1]).all(0) for rows in lists], 0)
        if rank == axis + 2:
            is_score &= np.all([((rows >= 0) & (rows <= 1)).all(0) for rows in lists], 0)
        for column in np.flatnonzero(is_score):
            if sum(_log_orders(rows[:, column]) for rows in lists) > -math.log(_ACCIDENT):
                return axis
    return None


def _log_orders(values: np.ndarray) -> float:
    """Return the logarithm of the number of different orders of `values`."""
    _, counts = np.unique(values, return_counts=True)
    return math.lgamma(len(values) + 1) - sum(math.lgamma(count + 1) for count in counts)


class Matcher:
    """Learns from the reference's tables which columns are labels and scores, and what counts as near."""

    def __init__(self, tables: Sequence[Table]) -> None:
        joined = [self._joined(table) for table in tables if len(table[0])]
        self._tables = tables
        self._score_columns = np.zeros(0, int)
        self._least_score = -math.inf
        widths = {rows.shape[1] for rows in joined}
        if not widths:
            return
        # The first columns mean the same in all calls, even if masks at each picture's size follow.
        rows = np.concatenate([rows[:, : min(widths)] for rows in joined])
        is_score = _is_fraction(rows) & ~_is_whole(rows)
        is_sorted = np.all([(np.diff(x[:, : min(widths)], axis=0) <= 0).all(0) for x in joined], 0)
        self._score_columns = np.flatnonzero(is_score & is_sorted if any(is_score & is_sorted) else is_score)
        if len(self._score_columns):
            # Results near the threshold come and go with any rounding, so only the upper half counts.
            scores = rows[:, self._score_columns].max(1)
            self._least_score = (scores.min() + scores.max()) / 2

    @staticmethod
    def _joined(table: Table) -> np.ndarray:
        return np.concatenate(list(map(_thinned, table)), 1)

    def found_in(self, others: Sequence[Table]) -> Matches:
        """Look for the reference's confident results in `others`."""
        return self._matches(self._tables, others)

    def found_of(self, others: Sequence[Table]) -> Matches:
        """Look for the confident results of `others` in the reference."""
        return self._matches(others, self._tables)

    def _matches(self, tables: Sequence[Table], others: Sequence[Table]) -> Matches:
        sought = 0
        pairs = []
        for number, (table, other) in enumerate(zip(tables, others, strict=True)):
            rows = self._confident_rows(table)
            sought += len(rows)
            pairs += [(number, row, partner) for row, partner in _pairs(table, rows, other)]
        return Matches(sought, pairs)

    def _confident_rows(self, table: Table) -> np.ndarray:
        rows = np.arange(len(table[0]))
        joined = self._joined(table)
        if len(self._score_columns) and joined.shape[1] > self._score_columns.max():
            rows = rows[joined[:, self._score_columns].max(1) >= self._least_score]
        return rows[:: len(rows) // _MOST_ROWS + 1]


def _thinned(x: np.ndarray) -> np.ndarray:
    return x[:, :: x.shape[1] // _MOST_COLUMNS + 1].astype(np.float64)


def _is_fraction(x: np.ndarray) -> np.ndarray:
    return np.asarray(((x >= 0) & (x <= 1)).all(0))


def _is_whole(x: np.ndarray) -> np.ndarray:
    return (x == np.rint(x)).all(0)


def _tolerances(x: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return how far each column may differ. Whole numbers are labels or positions, and must be equal."""
    is_label = _is_whole(x) & _is_whole(other)
    is_score = _is_fraction(x) & ~is_label
    is_number = ~is_label & ~is_score
    sizes = np.abs(x)
    tolerances = np.zeros(x.shape[1])
    tolerances[is_score] = _SCORE_TOLERANCE * sizes[:, is_score].max(initial=0)
    tolerances[is_number] = _TOLERANCE * sizes[:, is_number].max(initial=0)
    return tolerances


def _pairs(table: Table, rows: np.ndarray, other: Table) -> list[tuple[int, int]]:
    """Give each of `rows` the nearest row of `other` that is near enough and still free."""
    if not len(rows) or not len(other[0]):
        return []
    is_series = len(table) == 1 and table[0].shape[1] == 1 and dtypes.is_float(table[0].dtype)
    if is_series and len(table[0]) == len(other[0]):  # any number is near some other, so only places tell
        return [(row, row) for row in rows]
    outputs = []
    for x, y in zip(table, other, strict=True):
        if x.shape[1] == y.shape[1]:
            misses = _WIDE_MISSES if x.shape[1] >= _MOST_COLUMNS else 0
            x, y = _thinned(x), _thinned(y)
            outputs.append((x, y, _tolerances(x, y), misses * x.shape[1]))
    is_free = np.ones(len(other[0]), bool)
    pairs = []
    for row in rows:
        is_near = is_free.copy()
        distances = np.zeros(len(is_free))
        for x, y, tolerances, allowed_misses in outputs:
            gaps = np.abs(y - x[row])
            is_near &= (~(gaps <= tolerances)).sum(1) <= allowed_misses
            distances += (gaps / np.where(tolerances, tolerances, 1)).sum(1)
        if is_near.any():
            partner = int(np.flatnonzero(is_near)[distances[is_near].argmin()])
            is_free[partner] = False
            pairs.append((row, partner))
    # Where only some rows were looked for, they may all be found although many others are gone.
    if len(table[0]) > _MOST_ROWS and is_series:
        pairs = pairs[: math.ceil(len(pairs) * len(other[0]) / len(table[0]))]
    return pairs
