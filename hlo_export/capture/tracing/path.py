"""The builder for one path through a model. It answers each test on a size, and notes where it had a choice.

The graph is built for all sizes, and never simplified by the tests that the path has passed. So the graphs
of two paths differ only where the model's ops do.
"""

import contextlib
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hlo_export.capture.tracing.frames import users_line
from hlo_export.capture.tracing.signals import Refusal, TooManyPaths
from hlo_export.errors import CaptureError, Unsupported
from lowering.aten.context import Context
from lowering.aten.rules.indexing.items import assume
from lowering.ir import Graph, Location, Op, Tensor, Trait, ops, splat_value
from lowering.ir.builder import Type
from lowering.passes.branches.alignment import region_outline
from lowering.passes.branches.guarded import Guarded
from shape_inference import (
    Condition,
    DimRange,
    Size,
    SizeEnv,
    all_of,
    any_of,
    eq,
    evaluate,
    format_condition,
    format_size,
    le,
    names_in,
    ne,
    negate,
)
from shape_inference.conditions import condition_names, conjuncts, holds
from shape_inference.regions import Region
from shape_inference.solving import linear_form

MOST_PATHS = 256  # through the model, or through one call of a submodule whose paths are joined
_MOST_VISITS = 8 * MOST_PATHS
LOOP_ADVICE = "work on the whole axis at once, use torch.while_loop, or narrow the Dim's range"


class Impossible(Unsupported):
    """An op's arguments do not fit together, at any size that takes this path."""


@dataclass(frozen=True)
class Turn:
    """A test that can go either way."""

    test: Condition
    taken: bool
    location: Location
    ops: int  # how many the graph had by then
    context: Sequence[Condition]  # what was known by then
    is_on_values: bool

    @property
    def outcome(self) -> Condition:
        return self.test if self.taken else negate(self.test)

    def flipped(self) -> "Turn":
        return replace(self, taken=not self.taken)


@dataclass(frozen=True)
class Need:
    """A condition that the sizes must meet."""

    condition: Condition
    location: Location
    reason: str = ""
    is_ours: bool = False  # whether the model itself may well run without it

    @property
    def origin(self) -> str:
        return str(self.location) if self.location.file else ""


@dataclass
class Plan:
    """What the paths of one model have in common."""

    dims: Collection[DimRange]
    unnamed: Collection[str]
    frozen: str = ""  # why tests on the Dims are not followed, and keep the example's side
    verdicts: dict[Hashable, Any] = field(default_factory=dict)  # which the same turns lead to again
    well_formed: set[Condition] = field(default_factory=set)
    joins_submodules: bool = False
    unjoinable: set[int] = field(default_factory=set)  # the ids of submodules
    turns: list[Turn] = field(default_factory=list)  # all that were taken
    visits: dict[Hashable, tuple[Sequence[Turn], bool]] = field(default_factory=dict)  # see `visit`

    def visit(self, turns: Sequence[Turn], changes_model: bool) -> None:
        """Note a path that got to the end of the model or a submodule, and whether it assigned to either."""
        key = tuple((turn.outcome, turn.location) for turn in turns)
        self.visits[key] = list(turns), changes_model or self.visits.get(key, ((), False))[1]
        if len(self.visits) > _MOST_VISITS:
            raise TooManyPaths

    def start_again(self) -> None:
        self.turns, self.visits = [], {}


class Path(Context):
    def __init__(self, plan: Plan, script: Sequence[Turn] = (), guide: Sequence[Turn] = ()) -> None:
        """The path starts with the turns of `script`. It keeps to the outcomes of those in `guide`."""
        super().__init__(SizeEnv(plan.dims))
        self.plan, self._script = plan, script
        self.turns: list[Turn] = []
        self.needs: list[Need] = []
        self.reach = Region(self.sizes, [turn.outcome for turn in guide if not turn.is_on_values])
        # Whether the example's sizes can take this path.
        self.has_example = all(map(self.sizes.holds_for_example, self.reach.conditions))
        self.when: dict[Op, Condition] = {}  # this and the next two come from `adopt`
        self.checked: list[Need] = []
        self.is_merged = False
        self.guide = guide
        self._guide = {turn.location: turn.taken for turn in guide if turn.is_on_values}
        self._outer_turns: Sequence[Turn] = ()  # of the callers, during a detour
        self._is_rehearsal = False
        self._with_regions: dict[Hashable, tuple[Tensor, ...]] = {}

    # Tests

    def decide(self, condition: Condition) -> bool:
        if not condition_names(condition):
            return holds(condition, {})
        taken, kind = self._verdict(condition)
        if kind == "proved":
            return taken
        if kind == "open" and not self._is_rehearsal:
            if self.plan.frozen and not self._depends_on_values(condition):
                self.limit(condition if taken else negate(condition), self.plan.frozen)
                return taken
            taken = self._turn(condition, taken)
        outcome = condition if taken else negate(condition)
        self.has_example &= self.sizes.holds_for_example(outcome) is not False
        self.reach = self.reach.given(outcome)
        return taken

    def _verdict(self, condition: Condition) -> tuple[bool, str]:
        """The side to take first, and whether the test is "proved" or may go either way, "open"."""
        known = (*self.reach.conditions, *(each.condition for each in self.sizes.requirements))
        key = condition, known, *self.sizes.dims.values()
        if key not in self.plan.verdicts:
            self.plan.verdicts[key] = self._examine(condition)
        return self.plan.verdicts[key]

    def _examine(self, condition: Condition) -> tuple[bool, str]:
        for taken, claim in ((True, condition), (False, negate(condition))):
            if self.reach.proves(claim):
                return taken, "proved"
        if self.has_example or self.guide or self._depends_on_values(condition):
            return holds(condition, self.usual_point()), "open"
        origin = dict.fromkeys(condition_names(condition), 0)
        points = [self.reach.nearest_point(origin, claim) for claim in (condition, negate(condition))]
        if points[0] is None or points[1] is None:
            return points[0] is not None, "open"
        return sum(points[0].values()) < sum(points[1].values()), "open"  # so that a loop ends

    def usual_point(self) -> dict[str, int]:
        """The example's sizes, with several elements for each count."""
        return {name: dim.nearest(3) for name, dim in self.sizes.dims.items()} | self.sizes.examples

    def _turn(self, test: Condition, taken: bool) -> bool:
        if len(self.turns) < len(self._script):
            earlier = self._script[len(self.turns)]
            if (earlier.test, earlier.ops) != (test, len(self.main.ops)):
                lines = ["the model does not run the same way twice", *users_line().excerpt()]
                fix = "fix: draw random numbers with torch, and keep state in the model's tensors"
                raise Refusal(CaptureError("\n  ".join([*lines, fix])))
            taken = earlier.taken
        elif self._depends_on_values(test):
            taken = self._guide.get(users_line(), taken)
        context = [*self.reach.conditions, *(each.condition for each in self.sizes.requirements)]
        turn = Turn(test, taken, users_line(), len(self.main.ops), context, self._depends_on_values(test))
        self.turns.append(turn)
        self.plan.turns.append(turn)
        if len(self.turns) >= MOST_PATHS:
            raise TooManyPaths
        return taken

    def branch(self, test: Condition | Tensor) -> bool:
        if not isinstance(test, Tensor):
            return self.decide(test)
        if (known := splat_value(test)) is not None:
            return bool(known)
        if self.in_region:
            raise self.refusal("a loop or branch tests a value in Python", "use torch.cond or torch.where")
        test = self.reshape(test, [])
        flag = self.known_size(test) or self.bind_size(test, DimRange(self.sizes.fresh_name("flag"), 0, 1))
        return self.decide(le(1, flag))

    def static(self, size: Size, what: str) -> int:
        """Each value of `size` is a path, if they are few."""
        if isinstance(size := self.sizes.simplify(size), int):
            return size
        values = self.reach.values(size, MOST_PATHS)
        if not values:
            reason = f"Python needs {format_size(size)} as a plain number"
            reason += f", and it may have over {MOST_PATHS} values"
            if self.sizes.depends_on_values(names_in(size)):
                raise self.refusal(
                    reason, f"bound it with torch._check, or {LOOP_ADVICE.partition(', or')[0]}"
                )
            point = None if self.has_example else self.reach.smallest_point()
            value = evaluate(size, point or self.sizes.examples)
            self.limit(eq(size, value), f"{reason}; {LOOP_ADVICE}")
            return value
        if self.plan.frozen and (example := self.sizes.example(size)) is not None:
            values = [example]
        while len(values) > 1:
            half = len(values) // 2
            values = values[:half] if self.decide(le(size, values[half - 1])) else values[half:]
        return values[0] if self.decide(eq(size, values[0])) else self.static(size, what)

    pin = static

    def settled(self, size: Size) -> Size:
        """`size`, as a number if this path's tests leave it only one value."""
        if isinstance(size, int) or not self.taken:
            return size
        values = self.reach.values(size, most=1)
        return values[0] if values else size

    def refusal(self, reason: str, fix: str) -> Refusal:
        return Refusal(CaptureError("\n  ".join([reason, *users_line().excerpt(), f"fix: {fix}"])))

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Run code only for its values: it opens no path, and asks nothing of the sizes."""
        count, needs, reach, has_example = len(self.main.ops), len(self.needs), self.reach, self.has_example
        draws, self.draws, self._is_rehearsal = self.draws, 0, True
        try:
            yield
        finally:
            self.main.ops[count:] = [op for op in self.main.ops[count:] if op.results]
            del self.needs[needs:]
            self.reach, self.has_example, self.draws, self._is_rehearsal = reach, has_example, draws, False

    # Paths that are joined before the end

    @property
    def taken(self) -> list[Turn]:
        return [*self._outer_turns, *self.turns]

    @contextlib.contextmanager
    def detour(self, script: Sequence[Turn]) -> Iterator[list[Turn]]:
        """Keep the turns apart from this path's own. Whoever finds any must undo all that was done since."""
        before = self.turns, self._script, self._outer_turns, self.is_tentative
        self._outer_turns, self.turns, self._script, self.is_tentative = self.taken, [], script, True
        try:
            yield self.turns
        finally:
            self.turns, self._script, self._outer_turns, self.is_tentative = before

    def adopt(self, merged: Guarded, needs: Sequence[Need], checked: Sequence[Need]) -> None:
        """Go on from a graph that starts with this one."""
        self.main.ops[:], self.is_merged = merged.graph.ops, True
        self.when.update(merged.when)
        self.checked += checked
        for dim in merged.dims.values():
            if dim.name not in self.sizes.dims:
                self.sizes.declare(dim)
        self.reach = self.reach.given()
        for need in needs:
            self._need(need)

    # What the sizes must be

    def require(self, condition: Condition, message: str = "") -> None:
        if len(parts := conjuncts([condition])) > 1 and not self._depends_on_values(condition):
            for part in parts:
                self.require(part, message)
            return
        if self.sizes.is_evident(condition) or self._verdict(condition) == (True, "proved"):
            return
        message = message or f"the sizes must satisfy {format_condition(condition)}"
        taken, kind = self._verdict(condition)
        fails_here = self.has_example and self.sizes.holds_for_example(condition) is False
        if fails_here or (kind != "open" and not taken):
            raise Impossible(message)
        if not self._depends_on_values(condition):
            self._need(Need(condition, users_line(), message))
            return
        self.check(self.truth(condition), message)
        if not self.in_region:
            self.reach = self.reach.given(condition)

    def limit(self, condition: Condition, reason: str) -> None:
        """Serve only the sizes at which `condition` holds, although the model may run at others."""
        if self._depends_on_values(condition):
            self.require(condition, reason)
        elif not self.reach.proves(condition):
            self._need(Need(condition, users_line(), reason, is_ours=True))

    def _need(self, need: Need) -> None:
        self.needs.append(need)
        self.sizes.require(need.condition, need.origin)
        self.reach = self.reach.given()

    def _depends_on_values(self, condition: Condition) -> bool:
        return self.sizes.depends_on_values(condition_names(condition))

    def apply(self, name: str, operands: Sequence[Tensor], /, **attributes: Any) -> Tensor:
        """A rule may leave it to PyTorch to refuse a negative size, but PyTorch is not asked."""
        op, shapes = ops.checked(name, len(operands), attributes), [x.shape for x in operands]
        for need in op.conditions(shapes, attributes) if Trait.RESIZES in op.traits else ():
            if need.relation != "<=" or need in self.plan.well_formed:  # type: ignore[union-attr]
                continue
            if self._depends_on_values(need):
                if not self.reach.proves(need):
                    assume(self, need)
            elif self.sizes.is_evident(need) or Region(SizeEnv(self.plan.dims)).proves(need):
                self.plan.well_formed.add(need)
            else:
                self.require(need, "a size or a slice is out of range")
        return super().apply(name, operands, **attributes)

    def append(
        self,
        name: str,
        operands: Sequence[Tensor],
        attributes: Mapping[str, Any],
        types: Sequence[Type],
        regions: Sequence[Graph] = (),
    ) -> tuple[Tensor, ...]:
        """Equal loops are one, so that equal results are the same values."""
        if name == "composite" or not regions or self.in_region:
            return super().append(name, operands, attributes, types, regions)
        key = name, *operands, *((region_outline(each, True), *each.captured()) for each in regions)
        if key not in self._with_regions:
            self._with_regions[key] = super().append(name, operands, attributes, types, regions)
        return self._with_regions[key]

    # Broadcasting

    def same_size(self, a: Size, b: Size) -> Size:
        """Where only this path makes a size a number, its symbol stays, as it does on the other paths."""
        size = super().same_size(a, b)
        return (b if isinstance(a, int) else a) if self.taken and not self.sizes.equal(a, b) else size

    def _stretches(self, size: Size, target: Size) -> bool:
        if isinstance(size, int) or target == 1 or self.sizes.equal(size, target):
            return False
        stretches = all_of(eq(size, 1), ne(target, 1))
        forms = [linear_form(n) for n in (size, target) if not isinstance(n, int)]
        names = [form[0] for form in forms if form and not self.sizes.dims[form[0]].value_dependent]
        if len(names) == len(forms) and self._verdict(eq(size, target)) != (False, "proved"):
            # Two declared axes that meet are meant to be as they are in the example.
            if self.sizes.holds_for_example(eq(size, target)):
                return False
            if names[-1] in self.plan.unnamed and self.sizes.example(target) == 1:
                return False
            if names[0] in self.plan.unnamed and self.sizes.holds_for_example(stretches):
                self.require(eq(size, 1))
                return True
        if not self._depends_on_values(stretches) and self.sizes.holds_for_example(eq(size, target)):
            fits = any_of(eq(size, target), eq(size, 1), eq(target, 1))
            if self.reach.point(negate(fits)) is not None:  # they must be equal, but for a stray size of 1
                return False
        return self.decide(stretches)
