"""Calling the methods of a model in mixed orders, since one may miss what another leaves."""

import dataclasses
import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hlo_export.capture.roots import connected, named_modules
from hlo_export.verification import inputs, reference
from hlo_export.verification.comparison import Comparison, fresh_parts
from hlo_export.verification.report import Report, Row

_SHUFFLES = 2


def groups(comparisons: Mapping[str, Comparison]) -> list[dict[str, Comparison]]:
    """Return the sets of several signatures that can be called one after another, on one state."""
    if len(comparisons) < 2:
        return []
    parts = {name: _parts_of(each.model) for name, each in comparisons.items() if not each.program}

    def are_linked(*names: str) -> bool:
        first, second = map(comparisons.__getitem__, names)
        if first.program and second.program:
            states = first.program.shared_state, second.program.shared_state
            return states[0].initial is states[1].initial if first.is_tflite else states[0] is states[1]
        # A loaded file knows no programs. One from before there were methods has separate states.
        is_of_methods = first.artifact.description.shares_state or bool(first.signature.method)
        return is_of_methods and not parts[names[0]].isdisjoint(parts[names[1]])

    found = [
        {name: comparisons[name] for name in names} for names in connected(list(comparisons), are_linked)
    ]
    return [group for group in found if any(each.initial for each in group.values())]


def _parts_of(model: Any) -> set[int]:
    return {id(getattr(model, "__self__", model)), *(id(module) for _, module in named_modules(model))}


def _orders(names: Sequence[str]) -> Iterator[list[str]]:
    """Each runs between two calls of each other, and then all run twice, in random orders."""
    yield from ([first, second, first] for first, second in itertools.permutations(names, 2))
    generator = random.Random(0)
    for _ in range(_SHUFFLES):
        yield generator.sample([*names, *names], 2 * len(names))


def compare(group: Mapping[str, Comparison]) -> Report:
    """Return a row for the first wrong call or else the worst, in orders that the model takes."""
    samples = {name: itertools.cycle(each.samples()) for name, each in group.items()}
    rows = [row for order in _orders(list(group)) for row in _rows(group, order, samples)]
    worst = max(
        rows, key=lambda row: (not row.ok, row.error), default=Row({}, None, "the model fails", False)
    )
    first_wrong = next((row for row in rows if not row.ok), worst)
    return Report([first_wrong], "XLA" if next(iter(group.values())).model is None else "PyTorch")


def _rows(
    group: Mapping[str, Comparison], order: Sequence[str], samples: Mapping[str, Iterator[Any]]
) -> Iterator[Row]:
    initial = {name: x for each in group.values() for name, x in each.initial.items()}
    calls = []
    with reference.session([each.reference for each in group.values()], initial) as session:
        for number, name in enumerate(order):
            dims, tensors = next(samples[name])
            try:
                calls.append((name, dims, group[name].expected(session, inputs.shuffled(tensors, number))))
            except Exception:  # as a decoder does that comes before its encoder
                break
    parts = dict(zip(group, fresh_parts([each.artifact for each in group.values()]), strict=True))
    has_drawn = False
    for count, (name, dims, call) in enumerate(calls, 1):
        has_drawn |= group[name].is_random
        for row in group[name].differences(dims, parts[name], call, has_drawn):
            yield dataclasses.replace(row, output=f"{row.output} after {', '.join(order[:count])}")
