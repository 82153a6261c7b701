"""How close some outputs are to a reference's, in the terms in which a user would judge them.

The report, the search for sensitive layers and `verify` all use this one measure.
"""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from hlo_export.artifacts.tflite.report import OutputQuality
from hlo_export.conversion import matching
from hlo_export.conversion.parts import parts_of
from hlo_export.interface.signature import Signature
from lowering.ir import dtypes
from shape_inference import names_in

Outputs: TypeAlias = Mapping[str, np.ndarray]  # of one call, by name
# For each output whose count of results depends on values: that axis, and a key that equal counts share.
Counted: TypeAlias = Mapping[str, tuple[int, Hashable]]

_HUGE = 1e30  # beyond this, a number is a mask
_TINY = 1e-6  # below this, an output is the noise of floats
_TIE = 0.05  # of the usual lead of the best class over the mean one
_TIE_OF_PROBABILITIES = 0.01
_MOST_CLASSES = 32  # integers with more values than this may be amounts, such as pixels
_NEAR = 0.05  # of their range: amounts differ by less, and labels by any distance
_ENOUGH = 4  # values or results, to say that an output is gone
_RARE = 0.01  # a smaller share of labels can vanish by chance
_CONFIDENT = 3  # the lead over the background, in ties
_BACKGROUND = 0.75  # a class that is best at this share of the places stands for "nothing here"
_LEAST_FOREGROUND = 8  # places with another class, for them to count as results
_WEIGHT_OF_A_MISS = 3  # a few samples have few results, so the search must leave a margin for other inputs
_WEIGHT_IN_RESULTS = 2  # of an error there, since it moves scores across the user's threshold
ALL_OF_IT = 0.9  # the relative error of zeros is 1


def counted_axes(signature: Signature) -> Counted:
    found: dict[str, tuple[int, Hashable]] = {}
    for spec in signature.outputs:
        for axis, size in enumerate(spec.shape):
            if signature.sizes.depends_on_values(names_in(size)):
                found.setdefault(spec.name, (axis, size))
    return found


def caches_of(signature: Signature, signatures: Mapping[str, Signature]) -> set[str]:
    """Return the outputs that generation only feeds back. The logits show what their errors matter."""
    if not any(each.generation for each in signatures.values()):
        return set()
    return set(signature.ports.outputs) & set(signature.ports.inputs)


def worst_loss(qualities: Sequence[OutputQuality]) -> float:
    """Return the one figure that the search for sensitive layers lowers."""
    losses = [each.loss for each in qualities]
    for each in qualities:
        if each.found is not None:
            losses += [_WEIGHT_OF_A_MISS * (1 - each.found), _WEIGHT_IN_RESULTS * each.largest_error]
    return max(losses, default=0.0)


class Yardstick:
    """The reference's outputs for some calls, against which others are measured."""

    def __init__(self, expected: Sequence[Outputs], counted: Counted) -> None:
        self._names = list(expected[0])
        self._tables = [
            _Results(names, axes, is_batched, expected)
            for names, axes, is_batched in _tables_among(expected, counted)
        ]
        in_tables = {name for table in self._tables for name in table.names}
        self._plain = {
            name: _Plain(name, [call[name] for call in expected])
            for name in self._names
            if name not in in_tables
        }

    def measure(self, actual: Sequence[Outputs]) -> list[OutputQuality]:
        """Return the quality of each output of which the reference has any values."""
        found = [each.measure([call[name] for call in actual]) for name, each in self._plain.items()]
        found += [quality for table in self._tables for quality in table.measure(actual)]
        return sorted(filter(None, found), key=lambda each: self._names.index(each.name))


def _tables_among(expected: Sequence[Outputs], counted: Counted) -> list[tuple[list[str], list[int], bool]]:
    """Return each set of outputs that lists the same results: names, axes, and whether a batch leads."""
    by_count: dict[Hashable, list[str]] = {}
    for name, (_, key) in counted.items():
        if name in expected[0]:
            by_count.setdefault(key, []).append(name)
    tables = [(names, [counted[name][0] for name in names], False) for names in by_count.values()]
    free = [name for name in expected[0] if name not in counted]
    for name in list(free):
        if name not in free or not dtypes.is_float(expected[0][name].dtype):
            continue
        axis = matching.ranked_axis([call[name] for call in expected])
        if axis is None:
            continue
        names = [
            other
            for other in free
            if all(call[other].shape[: axis + 1] == call[name].shape[: axis + 1] for call in expected)
        ]
        if len(names) > 1 or expected[0][name].ndim > axis + 1:  # scores alone stay in their places
            tables.append((names, [axis] * len(names), axis == 1))
            free = [other for other in free if other not in names]
    return tables


class _Results:
    """Outputs that list results: how many are found again, and how close those are."""

    def __init__(
        self, names: Sequence[str], axes: Sequence[int], is_batched: bool, expected: Sequence[Outputs]
    ) -> None:
        self.names, self._axes, self._is_batched = names, axes, is_batched
        self._expected = self._tables(expected)
        self._matcher = matching.Matcher(self._expected)

    def _tables(self, calls: Sequence[Outputs]) -> list[matching.Table]:
        def matrix(x: np.ndarray) -> np.ndarray:
            return _real(x).reshape(len(x), math.prod(_real(x).shape[1:]))

        tables: list[matching.Table] = []
        for call in calls:
            arrays = [call[name] for name in self.names]
            if self._is_batched:
                tables += [list(map(matrix, items)) for items in zip(*arrays, strict=True)]
            else:
                pairs = zip(arrays, self._axes, strict=True)
                tables.append([matrix(np.moveaxis(x, axis, 0)) for x, axis in pairs])
        return tables

    def measure(self, calls: Sequence[Outputs]) -> list[OutputQuality]:
        actual = self._tables(calls)
        kept, new = self._matcher.found_in(actual), self._matcher.found_of(actual)
        if not kept.sought and new.sought < _ENOUGH:
            return []
        found = len(kept.pairs) / kept.sought if kept.sought else None
        added = (new.sought - len(new.pairs)) / max(new.sought, kept.sought)
        is_lost = kept.sought >= _ENOUGH and not kept.pairs
        qualities = []
        for place, name in enumerate(self.names):
            quality = self._of_pairs(place, kept, actual) or OutputQuality(name)
            is_gone = is_lost or quality.is_gone
            qualities.append(dataclasses.replace(quality, found=found, added=added, is_gone=is_gone))
        return qualities

    def _of_pairs(
        self, place: int, matches: matching.Matches, actual: Sequence[matching.Table]
    ) -> OutputQuality | None:
        wanted, got = [], []
        for number, (ours, theirs) in enumerate(zip(actual, self._expected, strict=True)):
            pairs = [pair for table, *pair in matches.pairs if table == number]
            if pairs and ours[place].shape[1] == theirs[place].shape[1]:
                rows, partners = np.transpose(pairs)
                wanted.append(theirs[place][rows])
                got.append(ours[place][partners])
        if not wanted or not dtypes.is_float(wanted[0].dtype):  # integers are equal, or there is no pair
            return None
        return _Plain(self.names[place], wanted, has_classes=False).measure(got)


class _Plain:
    """An output whose elements keep their places."""

    def __init__(self, name: str, expected: Sequence[np.ndarray], has_classes: bool = True) -> None:
        self._name = name
        self._expected = list(map(_real, expected))
        self._is_float = dtypes.is_float(self._expected[0].dtype)
        self._masks = [~(np.abs(x) < _HUGE) if self._is_float else False for x in self._expected]
        self._expected = self._unmasked(self._expected)
        self._parts = parts_of(self._expected) if self._is_float else []
        self._has_classes = has_classes and not self._parts and expected[0].dtype.kind != "c"

    def _unmasked(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        pairs = zip(arrays, self._masks, strict=True)
        return [np.where(mask, 0, x) if np.any(mask) else x for x, mask in pairs]

    def measure(self, actual: Sequence[np.ndarray]) -> OutputQuality | None:
        actual, expected = list(map(_real, actual)), self._expected
        if any(got.shape != wanted.shape for got, wanted in zip(actual, expected, strict=True)):
            return OutputQuality(self._name, error=math.inf)
        if not any(x.size for x in expected):
            return None
        if not self._is_float:
            return self._of_integers(_flat(actual), _flat(expected))
        actual = self._unmasked(actual)
        error = relative_error(actual, expected)
        quality = OutputQuality(self._name, error, is_gone=_is_gone(actual, expected, error))
        for part in self._parts:
            got, wanted = list(map(part.of, actual)), list(map(part.of, expected))
            error = relative_error(got, wanted)
            is_gone = quality.is_gone or _is_gone(got, wanted, error)
            if error > (quality.part_error or 0):
                quality = dataclasses.replace(quality, part=str(part), part_error=error)
            quality = dataclasses.replace(quality, is_gone=is_gone)
        if self._has_classes:
            labels, found = _agreement(actual, expected)
            quality = dataclasses.replace(quality, labels=labels, found=found)
        return quality

    def _of_integers(self, got: np.ndarray, wanted: np.ndarray) -> OutputQuality:
        values, counts = np.unique(wanted, return_counts=True)
        differs = got != wanted
        if len(values) > _MOST_CLASSES and differs.any():
            got, wanted = got.astype(np.float64), wanted.astype(np.float64)
            if np.median(np.abs(got - wanted)[differs]) <= _NEAR * np.ptp(wanted):
                return OutputQuality(self._name, relative_error([got], [wanted]))
        has_variety = wanted.size - counts.max() >= max(_ENOUGH, _RARE * wanted.size)
        is_gone = bool(has_variety and (got == got[0]).all())
        return OutputQuality(self._name, labels=1 - float(differs.mean()), is_gone=is_gone)


def _real(x: np.ndarray) -> np.ndarray:
    """Return `x` in a type that NumPy computes well with."""
    if x.dtype.kind == "c":
        return np.stack([x.real, x.imag], -1)
    return x.astype(np.float32) if dtypes.is_float(x.dtype) and x.dtype.itemsize < 4 else x


def _flat(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([x.ravel() for x in arrays])


def relative_error(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """Return the error of all the arrays together, in the L2 norm. That of a NaN is infinite."""
    with np.errstate(all="ignore"):
        pairs = zip(actual, expected, strict=True)
        error = sum(float(np.square(got - wanted, dtype=np.float64).sum()) for got, wanted in pairs)
        size = sum(float(np.square(x, dtype=np.float64).sum()) for x in expected)
    return math.inf if math.isnan(error) else math.sqrt(error / max(size, _TINY**2))


def _is_gone(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray], error: float) -> bool:
    """Return whether values that varied have become one number, or no numbers at all."""
    if error < ALL_OF_IT:
        return False
    got, wanted = _flat(actual), _flat(expected)
    if not np.isfinite(got).all():
        return True
    return bool(wanted.size >= _ENOUGH and np.ptp(wanted) > _TINY and np.ptp(got) == 0)


def _agreement(
    actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]
) -> tuple[float | None, float | None]:
    """Return the share of places at which the same class is best, or one that nearly ties with it.

    It is None for an output that has no axis of classes, such as a picture. The second share leaves out the
    background, if there is one, as in DETR's "no object".
    """
    shape = expected[0].shape
    is_image = len(shape) > 3
    axis = 1 if is_image and shape[1] <= shape[-1] else -1
    if not shape or shape[axis] < 2 or (is_image and shape[axis] == 3):
        return None, None
    if any(x.shape[axis] != shape[axis] for x in expected):
        return None, None
    leads, shortfalls = [], []
    for got, wanted in zip(actual, expected, strict=True):
        best = wanted.max(axis, keepdims=True)
        leads.append(best - wanted.mean(axis, keepdims=True))
        shortfalls.append(best - np.take_along_axis(wanted, got.argmax(axis, keepdims=True), axis))
    usual_lead = np.sqrt(np.square(_flat(leads), dtype=np.float64).mean())
    are_probabilities = all(((x >= 0) & (x <= 1)).all() for x in expected)
    tie = max(_TIE * usual_lead, _TIE_OF_PROBABILITIES if are_probabilities else 0)
    agrees = _flat(shortfalls) <= tie

    classes = _flat([x.argmax(axis) for x in expected])
    background = np.bincount(classes).argmax()
    is_clear = _flat([x.max(axis) - x.take(background, axis) for x in expected]) > _CONFIDENT * tie
    has_results = (classes == background).mean() >= _BACKGROUND and is_clear.sum() >= _LEAST_FOREGROUND
    return float(agrees.mean()), float(agrees[is_clear].mean()) if has_results else None
