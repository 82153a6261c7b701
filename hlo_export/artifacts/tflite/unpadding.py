"""Running a padded batch of texts in groups of like length, each cut to its longest."""

from collections.abc import Callable, Mapping

import numpy as np

from hlo_export.errors import ShapeError
from hlo_export.interface.signature import Signature
from hlo_export.interface.task import Task

_CALL_COST = 24  # in tokens. Each call reads all the weights, and resizes the tensors

Arrays = dict[str, np.ndarray]


def run(call: Callable[[Arrays], Arrays], signature: Signature, feed: Arrays) -> Arrays:
    """Return what `call(feed)` does. `feed` has passed the signature's check."""
    groups = _groups(signature.task, feed) if signature.task and signature.task.ignored_padding else []
    feeds = [
        {name: np.ascontiguousarray(x[rows, columns]) for name, x in feed.items()} for rows, columns in groups
    ]
    if not feeds or not all(_takes(signature, each) for each in feeds):
        return call(feed)
    results = list(map(call, feeds))
    places = np.argsort(np.concatenate([rows for rows, _ in groups]))
    return {name: np.concatenate([each[name] for each in results])[places] for name in results[0]}


def _takes(signature: Signature, feed: Arrays) -> bool:
    try:
        signature.solver.solve([x.shape for x in feed.values()])
    except ShapeError:
        return False
    return True


def _groups(task: Task, feed: Arrays) -> list[tuple[np.ndarray, slice]]:
    """Return the rows and the columns of each call, or nothing if there is no padding to skip."""
    arrays = dict(zip(task.token_inputs, feed.values(), strict=True))
    width = arrays["input_ids"].shape[1]
    by_side = {side: _lengths(arrays, side, *tokens) for side, tokens in task.ignored_padding.items()}
    side = min(by_side, key=lambda side: by_side[side].sum())
    lengths = by_side[side]
    if (lengths == width).all():
        return []
    order = np.argsort(-lengths, kind="stable")
    groups = []
    for rows in np.split(order, _cuts(lengths[order])):
        longest = lengths[rows[0]]
        groups.append((rows, slice(longest) if side == "right" else slice(width - longest, None)))
    return groups


def _lengths(arrays: Mapping[str, np.ndarray], side: str, least: int, most: int) -> np.ndarray:
    """Return how many columns each text needs, without its padding on that side."""
    ids, mask = arrays["input_ids"], arrays["attention_mask"]
    is_needed = (mask != 0) | (ids < least) | (ids > most) | (arrays.get("token_type_ids", 0) != 0)
    is_needed[~mask.any(1)] = True  # with no token to attend to, a model attends to all
    return ids.shape[1] - (is_needed[:, ::-1] if side == "right" else is_needed).argmax(1)


def _cuts(lengths: np.ndarray) -> list[int]:
    """Return where to cut these falling lengths into groups, for the least cost of all the calls."""
    count = len(lengths)
    costs, ends = np.zeros(count + 1, np.int64), [count] * count  # of the best groups from each place on
    for start in reversed(range(count)):
        by_size = _CALL_COST + lengths[start] * np.arange(1, count - start + 1) + costs[start + 1 :]
        costs[start], ends[start] = by_size.min(), start + 1 + int(by_size.argmin())
    cuts = [0]
    while ends[cuts[-1]] < count:
        cuts.append(ends[cuts[-1]])
    return cuts[1:]
