"""Carrying checks out of loops and branches, since StableHLO can fail a call only outside them.

A region with checks gets one more result: the number of the first check that failed, or 0. The checks are
made on that number, after the op that holds the region.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from lowering.ir.dtypes import INT32
from lowering.ir.graph import Graph, Op, Tensor
from lowering.ir.peepholes import splat_value

if TYPE_CHECKING:
    from lowering.ir.builder import Builder


def checks_in(region: Graph) -> list[Op]:
    return [op for op in region.ops if op.name == "check"]


def drop_checks(region: Graph) -> None:
    region.ops = [op for op in region.ops if op.name != "check"]
    region.prune()


def _first_failure(b: Builder, region: Graph, first_number: int = 1) -> Tensor:
    failure = b.constant(0, INT32)
    for number, check in reversed(list(enumerate(checks_in(region), first_number))):
        failure = b.select(check.operands[0], failure, number)
    return failure


def _check_again(b: Builder, checks: Sequence[Op], failure: Tensor) -> None:
    outer = b.location
    for number, check in enumerate(checks, 1):
        b.location = check.location
        b.check(b.ne(failure, number), **check.attributes)
    b.location = outer


def add_branch(b: Builder, test: Tensor, regions: Sequence[Graph]) -> tuple[Tensor, ...]:
    """Add an `if` of these two regions. Only the checks of the one that runs can fail."""
    types = [(x.element, x.shape) for x in regions[0].results]
    checks = [*checks_in(regions[0]), *checks_in(regions[1])]
    if not checks:
        return b.append("if", [test], {}, types, regions)
    for region, first_number in zip(regions, (1, 1 + len(checks_in(regions[0]))), strict=True):
        with b.inside(region):
            region.results.append(_first_failure(b, region, first_number))
        drop_checks(region)
    *results, failure = b.append("if", [test], {}, [*types, (INT32, ())], regions)
    _check_again(b, checks, failure)
    return tuple(results)


def add_loop(
    b: Builder, carried: Sequence[Tensor], test: Callable[..., Tensor], step: Callable[..., Sequence[Tensor]]
) -> tuple[Tensor, ...]:
    """Add a `while`. The checks of `step` can fail only in a round that runs."""
    condition = b.region(carried, lambda *values: [test(*values)])
    test_checks = bool(checks_in(condition))

    def checked_step(*values: Tensor) -> Sequence[Tensor]:
        if test_checks:  # a test has no room for another result, so each round makes its checks again
            test(*values)
        return step(*values)

    body = b.region(carried, checked_step)
    b.agree(carried, body.results)
    types = [(x.element, x.shape) for x in carried]
    if not (checks := checks_in(body)) and not test_checks:
        return b.append("while", carried, {}, types, [condition, body])

    is_counted = not test_checks and _reads_only_counters(condition, body)
    with b.inside(condition):
        earlier = b.parameter(INT32, ())
        if not is_counted:  # on the values that follow a failure, the loop might never end
            condition.results[0] &= b.eq(earlier, 0)
    with b.inside(body):
        earlier = b.parameter(INT32, ())
        body.results.append(b.select(b.eq(earlier, 0), _first_failure(b, body), earlier))
    drop_checks(condition)
    drop_checks(body)
    start = [*carried, b.constant(0, INT32)]
    *results, failure = b.append("while", start, {}, [*types, (INT32, ())], [condition, body])
    _check_again(b, checks, failure)

    def last_test() -> list[Tensor]:
        test(*results)
        return []

    if test_checks:  # in a branch, so that it is lowered as it is in the loop
        b.cond(b.eq(failure, 0), last_test, list)
    return tuple(results)


def _reads_only_counters(condition: Graph, body: Graph) -> bool:
    """Whether each round adds a constant to every carried value that the loop's test reads."""
    read = {*condition.users(), *condition.results}
    for parameter, old, new in zip(condition.parameters, body.parameters, body.results, strict=True):
        if parameter not in read:
            continue
        addition = new.made_by("add", "subtract")
        if not addition or addition.operands[0] is not old or splat_value(addition.operands[1]) is None:
            return False
    return True
