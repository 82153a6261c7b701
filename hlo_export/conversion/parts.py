"""Finding the parts of an output that differ much in range, as boxes in pixels do from scores."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_FEW_CHANNELS = 32  # up to here, any channel may have a unit of its own
_LEAST_GAP = 4  # among more channels, from the narrowest of one part to the widest of the next
_LEAST_SHARE = 1 / 16  # of more channels; fewer than that are the idle ones that any features have
# How many times narrower a channel must be to be no accident, by the number of values that show it.
_RATIOS = {8: 8, 3: 100}
_MOST_RUNS_NAMED = 3


@dataclass(frozen=True)
class Part:
    """Some channels of an output."""

    axis: int
    channels: tuple[int, ...]

    def of(self, x: np.ndarray) -> np.ndarray:
        return x.take(self.channels, self.axis)

    @property
    def runs(self) -> list[range]:
        """The stretches of neighbouring channels."""
        breaks = np.flatnonzero(np.diff(self.channels) > 1) + 1
        return [range(run[0], run[-1] + 1) for run in np.split(self.channels, breaks)]

    def __str__(self) -> str:
        """As an index, such as `[:, 4:84]`."""
        runs = [str(run.start) if len(run) == 1 else f"{run.start}:{run.stop}" for run in self.runs]
        if len(runs) > _MOST_RUNS_NAMED:
            runs = [*runs[:_MOST_RUNS_NAMED], "..."]
        return f"[{':, ' * self.axis}{' and '.join(runs)}]"


def parts_of(arrays: Sequence[np.ndarray]) -> list[Part]:
    """Return the parts of an output that held these arrays, the widest first, or none if it is all alike."""
    arrays = [x for x in arrays if x.size]
    for axis in _channel_axes(arrays):
        groups = _groups(arrays, axis)
        if len(groups) > 1:
            return [Part(axis, tuple(sorted(group))) for group in groups]
    return []


def _channel_axes(arrays: Sequence[np.ndarray]) -> list[int]:
    """Return the axes that may hold channels, the shortest first. Their sizes are the same in all calls."""
    if not arrays or not arrays[0].ndim:
        return []
    shape = arrays[0].shape
    last = len(shape) - 1
    is_image = len(shape) > 3
    axes = {1 if is_image else max(last - 1, 0), last}
    fixed = [axis for axis in axes if all(x.shape[axis] == shape[axis] for x in arrays)]
    fixed.sort(key=shape.__getitem__)
    return fixed[:1] if is_image else fixed


def _groups(arrays: Sequence[np.ndarray], axis: int) -> list[list[int]]:
    """Return the channels along `axis` in groups of like ranges."""
    count = arrays[0].shape[axis]
    values = sum(x.size for x in arrays) // count
    ratio = next((ratio for least, ratio in _RATIOS.items() if values >= least), None)
    if ratio is None:
        return []
    others = tuple(other for other in range(arrays[0].ndim) if other != axis)
    low = np.min([x.min(others) for x in arrays], 0)
    high = np.max([x.max(others) for x in arrays], 0)
    widths = high - low
    # The probabilities of classes that no sample has are tiny, and are no part of their own.
    is_probability = (low >= 0) & (high <= 1)
    widths[is_probability] = widths[is_probability].max(initial=0)
    widths[widths == 0] = widths.max()

    is_few = count <= _FEW_CHANNELS
    groups: list[list[int]] = []
    for channel in np.argsort(-widths, kind="stable").tolist():
        width = widths[channel]
        is_narrower = bool(groups) and width * ratio < widths[groups[-1][0]]
        if not groups or (is_narrower and (is_few or width * _LEAST_GAP < widths[groups[-1][-1]])):
            groups.append([])
        groups[-1].append(channel)
    while not is_few and len(groups) > 1 and len(groups[-1]) < _LEAST_SHARE * count:
        idle = groups.pop()
        groups[-1] += idle
    return groups
