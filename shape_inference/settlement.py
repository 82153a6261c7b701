"""Turning what a model requires of its sizes into simpler Dims, and finding where it breaks the user's."""

import dataclasses
import math
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from shape_inference.conditions import (
    Comparison,
    Condition,
    Junction,
    all_of,
    condition_names,
    eq,
    le,
    negate,
)
from shape_inference.dims import DimRange
from shape_inference.env import Requirement, SizeEnv
from shape_inference.expressions import Size, canonical, mod, names_in, substitute, symbol
from shape_inference.grids import where_true
from shape_inference.regions import Region
from shape_inference.solving import linear_form

_MOST_VALUES = 1 << 17  # of one Dim, from which its valid ones are guessed before that is proved


@dataclass
class Settlement:
    """`sizes` and the `replaced` Dims admit the same inputs as the requirements that they came from."""

    sizes: SizeEnv
    unnamed: Collection[str]
    replaced: dict[str, Size] = field(default_factory=dict)
    causes: dict[str, Requirement] = field(default_factory=dict)  # of each replacement
    refusals: list[Requirement] = field(default_factory=list)  # those that contradict a named Dim

    def run(self) -> "Settlement":
        stuck: set[Condition] = set()
        while pending := [r for r in self.sizes.requirements if r.condition not in stuck]:
            if not self._absorb(pending[0]):
                stuck.add(pending[0].condition)
        return self

    def _absorb(self, requirement: Requirement) -> bool:
        condition, names = requirement.condition, condition_names(requirement.condition)
        if isinstance(condition, Junction) and condition.word == "and":
            self._rebuild(requirement)
            for part in condition.parts:
                self.sizes.require(part, requirement.origin)
            return True
        if len(names) == 1:
            return self._restrict(self.sizes.dims[min(names)], requirement)
        if not (isinstance(condition, Comparison) and condition.relation == "=="):
            return False
        for name in sorted(names, key=lambda n: (n not in self.unnamed, -list(self.sizes.dims).index(n))):
            for value in (canonical(symbol(name) + sign * condition.slack) for sign in (1, -1)):
                if name not in names_in(value) and (name in self.unnamed or linear_form(value)):
                    self._replace(name, value, requirement)
                    return True
        return False

    def _restrict(self, dim: DimRange, requirement: Requirement) -> bool:
        """Replace a requirement on one Dim by a value, a step or a narrower range, if that is the same."""
        low = dim.min or 0
        size = symbol(dim.name)
        tried = np.arange(low, min(dim.span[1], max(low, dim.example or 0) + _MOST_VALUES) + 1)
        valid = where_true(requirement.condition, dim.name, tried)
        steps, named = set(np.diff(valid).tolist()), dim.name not in self.unnamed
        if len(valid) == 1 and _are_equivalent(dim, requirement.condition, eq(size, int(valid[0]))):
            self._replace(dim.name, int(valid[0]), requirement)
            return True
        if len(steps) != 1 or (steps != {1} and not named):
            return False
        first, step = int(valid[0]), min(steps)
        last = dim.max if valid[-1] + step > tried[-1] else int(valid[-1])
        guess = [le(first, size), eq(mod(size - first, step), 0)]
        if last is not None:
            guess.append(le(size, last))
        if not _are_equivalent(dim, requirement.condition, all_of(*guess)):
            return False
        if step > 1:
            rest, example = first % step, dim.example and dim.example // step
            high = None if last is None else (last - rest) // step
            name = self.sizes.fresh_name(f"{dim.name}_steps")
            root = self.sizes.declare(DimRange(name, first // step, high, example))
            self._replace(dim.name, step * root + rest, requirement)
            return True
        if named and (dim.max or last) != last:  # a bound that the user left out may be filled in
            self.refusals.append(requirement)
        self._rebuild(requirement, dataclasses.replace(dim, min=first, max=last))
        return True

    def _rebuild(self, without: Requirement, *changed: DimRange) -> None:
        others = [each for each in self.sizes.requirements if each is not without]
        self.sizes = SizeEnv({**self.sizes.dims, **{dim.name: dim for dim in changed}}.values())
        for requirement in others:
            self.sizes.require(requirement.condition, requirement.origin)

    def _replace(self, name: str, value: Size, cause: Requirement) -> None:
        low, high = self.sizes.dims[name].span
        self.sizes = self.sizes.substituted({name: value})
        self.sizes.require(le(low, value), cause.origin)
        if math.isfinite(high):
            self.sizes.require(le(value, high), cause.origin)
        self.replaced = {old: substitute(size, {name: value}) for old, size in self.replaced.items()}
        self.replaced[name], self.causes[name] = value, cause
        if name not in self.unnamed:
            self.refusals.append(cause)


def _are_equivalent(dim: DimRange, a: Condition, b: Condition) -> bool:
    region = Region(SizeEnv([dataclasses.replace(dim, min=dim.min or 0, limit=None)]))
    return not region.is_possible(a, negate(b)) and not region.is_possible(b, negate(a))
