"""Giving one type to an output that the paths return in different forms.

`y.squeeze()` has an axis less for a batch of 1, and a loss may be a plain 0 where nothing counts.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from hlo_export.capture.assembly import NUMBER_DTYPES, Outcome, kind_of
from hlo_export.capture.tracing.path import Path
from lowering.ir import Tensor
from shape_inference import Condition, Shape, eq, ne
from shape_inference.conditions import condition_names

Axes = tuple[int, ...]


def reconcile(outcomes: Sequence[Outcome], usual: Outcome) -> None:
    """Change the outputs of `outcomes`, which include `usual`, so that more of them are of its kind."""
    outcomes = [each for each in outcomes if each.structure == usual.structure]
    for place in range(len(usual.outputs)):
        if len({kind_of(each.outputs[place]) for each in outcomes}) > 1:
            _restore_axes(outcomes, usual, place)
            _promote_numbers(outcomes, usual, place)


def _put(outcome: Outcome, place: int, value: Any) -> None:
    outcome.outputs = [*outcome.outputs[:place], value, *outcome.outputs[place + 1 :]]


def _promote_numbers(outcomes: Sequence[Outcome], usual: Outcome, place: int) -> None:
    """A Python number becomes the scalar tensor, or the float, that another path returns."""
    column = [each.outputs[place] for each in (usual, *outcomes)]
    scalar = next((x for x in column if isinstance(x, Tensor) and not x.rank), None)
    for outcome in outcomes:
        value = outcome.outputs[place]
        if (kind := kind_of(value)) not in NUMBER_DTYPES:
            continue
        if scalar is not None and _holds(scalar.dtype, kind):
            _put(outcome, place, outcome.b.tensor(value, scalar.dtype))
        elif type(value) is int and float in map(kind_of, column):
            _put(outcome, place, float(value))


def _holds(dtype: torch.dtype, kind: type) -> bool:
    return dtype in (NUMBER_DTYPES[kind], torch.float32, torch.float64)


def _restore_axes(outcomes: Sequence[Outcome], usual: Outcome, place: int) -> None:
    """Put back the axes that a path lacks, provided that just those of size 1 are always the missing ones."""
    if not isinstance(own := usual.outputs[place], Tensor):
        return
    column = [(each, each.outputs[place]) for each in outcomes]
    column = [(each, x) for each, x in column if isinstance(x, Tensor) and x.dtype == own.dtype]
    longest_first = sorted((x.shape for _, x in column), key=len, reverse=True)
    full = next(shape for shape in longest_first if _missing_axes(usual, own.shape, shape) is not None)
    found = [(each, x, _missing_axes(each, x.shape, full)) for each, x in column]
    if any(axes is None and x.rank == own.rank for _, x, axes in found):
        return  # that path is served as things are
    fitting = [(each, x, axes) for each, x, axes in found if axes is not None]
    squeezed = sorted({axis for *_, axes in fitting for axis in axes})
    for outcome, x, axes in fitting:
        kept = dict(zip((axis for axis in range(len(full)) if axis not in axes), x.shape, strict=True))
        if not all(_proves(outcome, ne(kept[axis], 1)) for axis in squeezed if axis in kept):
            return
    for outcome, x, axes in fitting if squeezed else ():
        _put(outcome, place, outcome.b.unsqueeze(x, *axes))
        outcome.squeezed = {**outcome.squeezed, place: squeezed}


def _missing_axes(outcome: Outcome, shape: Shape, full: Shape) -> Axes | None:
    """The axes of `full` that are 1 on this path, and without which it is `shape`, if there are such."""
    if len(shape) >= len(full):
        return () if len(shape) == len(full) else None
    ones = [axis for axis, size in enumerate(full) if size != 1 and _proves(outcome, eq(size, 1))]
    for axes in itertools.combinations(ones, len(full) - len(shape)):
        rest = [size for axis, size in enumerate(full) if axis not in axes]
        if all(_proves(outcome, eq(*pair)) for pair in zip(rest, shape, strict=True)):
            return axes
    return None


def _proves(outcome: Outcome, condition: Condition) -> bool:
    b = outcome.b
    assert isinstance(b, Path)
    return condition_names(condition) <= b.sizes.dims.keys() and b.domain.proves(condition)
