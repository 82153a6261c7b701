"""One graph for all the paths that can be served, and what the sizes must meet to take one of those."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from hlo_export.capture.leaves import UNCONFIRMED, Leaf
from hlo_export.capture.tracing.guards import Constraint, Guard
from lowering.ir import Builder
from lowering.passes.branches.guarded import Guarded
from lowering.passes.branches.merging import merge
from shape_inference import Condition, SizeEnv, any_of, negate
from shape_inference.conditions import condition_names
from shape_inference.regions import Region


@dataclasses.dataclass
class Joined:
    guarded: Guarded
    constraints: list[Constraint]  # of the Dims
    checked: list[Constraint]  # those that also depend on values, and so are checks in the graph


def join(leaves: Sequence[Leaf], graph_of: Callable[[Any], Guarded], depth: int = 0) -> Joined | None:
    """The leaves have taken the same first `depth` guards. None if no path of theirs can be served.

    `graph_of` takes a leaf's outcome.
    """
    if len(leaves) == 1 and len(leaves[0].guards) == depth:
        outcome = leaves[0].outcome
        return None if outcome is None else Joined(graph_of(outcome), list(leaves[0].constraints), [])
    guard = leaves[0].guards[depth]
    groups = [[leaf for leaf in leaves if leaf.guards[depth].taken == taken] for taken in (True, False)]
    first, second = (join(group, graph_of, depth + 1) for group in groups)
    if first and second:
        return _merged(first, second, guard)
    if (served := first or second) is None:
        return None
    failed = groups[bool(first)]
    culprit = next((leaf for leaf in failed if leaf.is_ours), failed[0])
    test = guard.test if first else negate(guard.test)
    constraint = Constraint(test, guard.location, f"otherwise {culprit.error}", culprit.is_ours)
    if _is_on_values(served.guarded, test):
        _check(served, constraint, guard)
    else:
        served.constraints.append(constraint)
    return served


def _is_on_values(guarded: Guarded, condition: Condition) -> bool:
    return any(guarded.dims[name].value_dependent for name in condition_names(condition))


def _check(joined: Joined, constraint: Constraint, guard: Guard) -> None:
    b = Builder(SizeEnv(joined.guarded.dims.values()))
    b.location = constraint.location
    reason = constraint.reason.removeprefix("otherwise ").removeprefix(UNCONFIRMED)
    b.check(b.truth(constraint.condition), reason.partition("\n")[0])
    joined.guarded.graph.ops[guard.ops : guard.ops] = b.graph.ops
    joined.checked.append(constraint)


def _merged(first: Joined, second: Joined, guard: Guard) -> Joined:
    constraints: dict[Condition, Constraint] = {}
    for own, other, test in ((first, second, guard.test), (second, first, negate(guard.test))):
        known = [*guard.context, negate(test), *(constraint.condition for constraint in other.constraints)]
        elsewhere = Region(SizeEnv(other.guarded.dims.values()), known)
        for constraint in own.constraints:
            if elsewhere.proves(constraint.condition):
                constraints.setdefault(constraint.condition, constraint)
            elif _is_on_values(own.guarded, test):
                _check(own, constraint, guard)
            else:
                constraint = dataclasses.replace(
                    constraint, condition=any_of(negate(test), constraint.condition)
                )
                constraints.setdefault(constraint.condition, constraint)
    guarded = merge(first.guarded, second.guarded, guard.test, guard.ops, guard.context)
    return Joined(guarded, list(constraints.values()), first.checked + second.checked)
