"""Calling the methods of a model in mixed orders, since one may miss what another leaves."""

import dataclasses
import itertools
import random
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from hlo_export.artifacts.program import Program
from hlo_export.verification import inputs, reference
from hlo_export.verification.comparison import Comparison, fresh_parts
from hlo_export.verification.report import Report, Row

_SHUFFLES = 2


def groups(comparisons: Mapping[str, Comparison]) -> list[dict[str, Comparison]]:
    """Return the sets of several signatures that can be called one after another, on one state."""
    found: dict[Hashable, dict[str, Comparison]] = {}
    for name, comparison in comparisons.items():
        found.setdefault(_family(comparison), {})[name] = comparison
    return [
        group for group in found.values() if len(group) > 1 and any(each.initial for each in group.values())
    ]


def _family(comparison: Comparison) -> Hashable:
    """A loaded file knows no programs, but then its signatures are all compared with the user's models."""
    program: Program | None = comparison.program
    if program is None:
        return None if comparison.artifact.description.shares_state else id(comparison)
    return id(program.shared_state if comparison.artifact is program else program.shared_state.initial)


def _orders(names: Sequence[str]) -> Iterator[list[str]]:
    """Each runs between two calls of each other, and then all run twice, in random orders."""
    yield from ([first, second, first] for first, second in itertools.permutations(names, 2))
    generator = random.Random(0)
    for _ in range(_SHUFFLES):
        yield generator.sample([*names, *names], 2 * len(names))


def compare(group: Mapping[str, Comparison]) -> Report:
    """Return a row for the worst call, of all the orders that the model gets through."""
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
