"""The builder for one path through a model. It answers each test on a size, and notes where it had a choice.

The graph is built for all sizes, and, but for a crop, never simplified by the tests that the path has passed.
So the graphs of two paths differ only where the model's ops do.
"""

import copy
import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from hlo_export.capture.tracing.frames import scope_lines, users_line
from hlo_export.capture.tracing.guards import LOOP_ADVICE, MOST_PATHS, Constraint, Exploration, Guard
from hlo_export.capture.tracing.handlers import InvalidArguments, Probe
from hlo_export.capture.tracing.signals import CannotJoin, Refusal, Retrace, TooManyPaths, running
from hlo_export.capture.tracing.watcher import paused
from hlo_export.errors import CaptureError, ExportError
from lowering.aten.context import Context
from lowering.aten.rules.indexing.items import assume
from lowering.ir import Graph, Op, Tensor, Trait, ops, splat_value
from lowering.ir.builder import Type
from lowering.ir.ops import Attributes, OpDef
from lowering.ir.size_policy import SizePolicy, default_message
from lowering.passes.branches.alignment import region_outline
from lowering.passes.branches.guarded import Guarded
from shape_inference import (
    Condition,
    DimRange,
    Shape,
    Size,
    SizeEnv,
    all_of,
    any_of,
    canonical,
    eq,
    evaluate,
    format_size,
    le,
    maximum,
    names_in,
    ne,
    negate,
    symbol,
)
from shape_inference.conditions import Comparison, condition_names, conjuncts, holds
from shape_inference.regions import Region
from shape_inference.solving import linear_form

T = TypeVar("T")
_MOST_IN_A_ROUND = 4  # values of a plain number that follows from the round's, as `t % 2` does


def copy_fields(record: T) -> T:
    """Return a dataclass whose lists, sets and dicts can grow without changing those of `record`."""
    values = {name: copy.copy(x) for name, x in vars(record).items() if isinstance(x, list | set | dict)}
    return dataclasses.replace(record, **values)  # type: ignore[type-var]


@functools.lru_cache(1 << 12)
def _bounds_needed(
    name: str, shapes: tuple[Shape, ...], attributes: tuple[tuple[str, Any], ...]
) -> list[Condition]:
    conditions = ops.OPS[name].conditions(shapes, dict(attributes))
    return [each for each in conditions if isinstance(each, Comparison) and each.relation == "<="]


@dataclass
class Progress:
    """All that a path learns as it goes, beside its graph. A field here is undone by `Path.restore`."""

    domain: Region  # the sizes that take the path this far
    prefix: Sequence[Guard] = ()  # the guards that it must start with
    guards: list[Guard] = field(default_factory=list)
    outer_guards: Sequence[Guard] = ()  # of the callers, inside a scope whose paths are joined
    constraints: list[Constraint] = field(default_factory=list)
    has_example: bool = True  # whether the example's sizes can take it
    log: list[Any] = field(default_factory=list)  # see `call_log`
    when: dict[Op, Condition] = field(default_factory=dict)  # this and the next two come from `adopt`
    checked: list[Constraint] = field(default_factory=list)
    is_merged: bool = False
    with_regions: dict[Hashable, tuple[Tensor, ...]] = field(default_factory=dict)
    forbidden_names: int = 0
    rounds: dict[str, Hashable] = field(
        default_factory=dict
    )  # the site of each loop, by the Dim that counts it


class Path(Context):
    def __init__(self, exploration: Exploration, prefix: Sequence[Guard] = ()) -> None:
        super().__init__(SizeEnv(exploration.dims), _PathPolicy())
        self.exploration = exploration
        self.progress = Progress(Region(self.sizes), prefix)
        self.probe: Probe | None = None
        self.provisional_lines: set[Any] = set()  # see `provisional.py`

    @property
    def domain(self) -> Region:
        return self.progress.domain

    @property
    def has_example(self) -> bool:
        return self.progress.has_example

    @property
    def all_guards(self) -> list[Guard]:
        return [*self.progress.outer_guards, *self.progress.guards]

    def checkpoint(self) -> Any:
        """Return what `restore` needs to take back all that is done from now on."""
        return super().checkpoint(), copy_fields(self.progress)

    def restore(self, checkpoint: Any) -> None:
        graph, progress = checkpoint
        super().restore(graph)
        self.progress = copy_fields(progress)

    # Tests

    def decide(self, condition: Condition) -> bool:
        if not condition_names(condition):
            return holds(condition, {})
        with paused():
            taken, is_proved = self._verdict(condition)
            if is_proved:
                return taken
            is_on_dims = not (self._depends_on_values(condition) or self._depends_on_rounds(condition))
            if self.exploration.example_only and is_on_dims:
                self.limit(condition if taken else negate(condition), self.exploration.example_only)
                return taken
            guard = self._guard(condition, taken)
            self.progress.domain = self.domain.given(guard.outcome)
            self.progress.has_example = self.has_example and self._admits_example(guard.outcome)
        return guard.taken

    def _admits_example(self, outcome: Condition) -> bool:
        """A test on values rules the example out too, if no value in range passes it at those sizes."""
        if (is_met := self.sizes.holds_for_example(outcome)) is not None:
            return is_met
        examples = self.sizes.examples
        names = sorted(condition_names(outcome) & examples.keys())
        return not names or self.domain.is_possible(*(eq(symbol(name), examples[name]) for name in names))

    def holds_here(self, condition: Condition) -> bool:
        return self.domain.proves(condition)

    def _known(self) -> list[Condition]:
        return [*self.domain.conditions, *self.sizes.constraints]

    def _verdict(self, condition: Condition) -> tuple[bool, bool]:
        """Return the side to take first, and whether it is proved to be the only one."""
        key = condition, tuple(self._known()), *self.sizes.dims.values()
        if key not in self.exploration.verdicts:
            self.exploration.verdicts[key] = self._examine(condition)
        return self.exploration.verdicts[key]

    def _examine(self, condition: Condition) -> tuple[bool, bool]:
        for taken, claim in ((True, condition), (False, negate(condition))):
            if self.domain.proves(claim):
                return taken, True
        if self.has_example or self._depends_on_values(condition):
            return holds(condition, self.usual_point()), False
        origin = dict.fromkeys(condition_names(condition), 0)
        points = [self.domain.nearest_point(origin, claim) for claim in (condition, negate(condition))]
        if points[0] is None or points[1] is None:
            return points[0] is not None, False
        return sum(points[0].values()) < sum(points[1].values()), False  # so that a loop ends

    def usual_point(self) -> dict[str, int]:
        """Return the example's sizes, with several elements for each count."""
        return {name: dim.nearest(3) for name, dim in self.sizes.dims.items()} | self.sizes.examples

    def smallest_point(self) -> dict[str, int]:
        return self.domain.smallest_point() or self.usual_point()

    def _guard(self, test: Condition, taken: bool) -> Guard:
        self.end_probe()
        progress = self.progress
        if len(progress.guards) < len(progress.prefix):
            earlier = progress.prefix[len(progress.guards)]
            if (earlier.test, earlier.ops) != (test, len(self.main.ops)):
                fix = "draw random numbers with torch, and keep state in the model's attributes"
                raise self.refusal("the model does not run the same way twice", fix)
            taken = earlier.taken
        on_values = self._depends_on_values(test) or self._depends_on_rounds(test)
        guard = Guard(test, taken, users_line(), len(self.main.ops), self._known(), on_values, scope_lines())
        progress.guards.append(guard)
        progress.log.append(guard.outcome)
        self.exploration.guards.append(guard)
        if len(progress.guards) >= self.exploration.most_guards:
            raise TooManyPaths
        return guard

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
        with paused():
            if isinstance(size := self.sizes.simplify(size), int):
                return size
            loops = [site for name, site in self.progress.rounds.items() if name in names_in(size)]
            values = self.domain.values(size, _MOST_IN_A_ROUND if loops else MOST_PATHS)
            if loops and not values:
                raise CannotJoin(*loops)
            if not values:
                return self._fixed(size)
        if self.exploration.example_only and (value := self.sizes.example(size)) is not None:
            values = [value]
        while len(values) > 1:
            half = len(values) // 2
            values = values[:half] if self.decide(le(size, values[half - 1])) else values[half:]
        return values[0] if self.decide(eq(size, values[0])) else self.static(size, what)

    pin = static

    def _fixed(self, size: Size) -> int:
        """Serve only one value of a size that has too many for a path each."""
        too_many = f"as a plain number, and it may have over {MOST_PATHS} values"
        if self.sizes.depends_on_values(names_in(size)):
            fix = "bound it with torch._check, or compute on tensors there"
            raise self.refusal(f"Python needs a number that is known only at run time {too_many}", fix)
        value = evaluate(size, self.usual_point() if self.has_example else self.smallest_point())
        self.limit(eq(size, value), f"Python needs {format_size(size)} {too_many}; {LOOP_ADVICE}")
        return value

    def settled(self, size: Size) -> Size:
        """Return `size` as a number, if this path's guards leave it only one value."""
        if isinstance(size, int) or not self.all_guards:
            return size
        values = self.domain.values(size, most=1)
        return values[0] if values else size

    # Refusing

    def refusal(self, reason: str, fix: str) -> Refusal:
        return Refusal(CaptureError("\n  ".join([reason, *users_line().excerpt(), f"fix: {fix}"])))

    def forbidden_name(self, error: ExportError) -> str:
        """Return a name for a constant that stands for an unknown value. A graph that needs it is `error`."""
        self.progress.forbidden_names += 1
        name = f"unknown {self.progress.forbidden_names} of {users_line()}"
        self.exploration.forbidden[name] = error
        return name

    # Paths that are joined before the end

    def start_scope(self, prefix: Sequence[Guard]) -> None:
        """Record guards and calls apart from the caller's. If there are guards, the caller must `restore`."""
        progress = self.progress
        progress.outer_guards = self.all_guards
        progress.prefix = prefix
        progress.guards = []
        progress.log = []

    def leave_scope(self, caller: Progress) -> None:
        """Go on with the caller's records, after a scope that had no guards."""
        progress = self.progress
        progress.outer_guards = caller.outer_guards
        progress.prefix = caller.prefix
        progress.guards = list(caller.guards)
        progress.log = [*caller.log, *progress.log]

    def adopt(
        self, merged: Guarded, constraints: Sequence[Constraint], checked: Sequence[Constraint]
    ) -> None:
        """Go on from a graph that starts with this one."""
        self.main.ops[:] = merged.graph.ops
        self.progress.is_merged = True
        self.progress.when.update(merged.when)
        self.progress.checked += checked
        for dim in merged.dims.values():
            if dim.name not in self.sizes.dims:
                self.sizes.declare(dim)
        self.progress.domain = self.domain.given()
        for constraint in constraints:
            self._constrain(constraint)

    # Ops that fail at some sizes or values

    def may_be_caught(self) -> bool:
        """Whether the model would catch an error here. Where that is not known yet, this raises a `Probe`."""
        self.end_probe()
        if running.tracer is None or self.in_region:
            return False
        sites = self.exploration.handlers.open_sites()
        if (is_caught := self.exploration.handlers.catch(sites)) is None:
            self.probe = Probe(sites)
            raise self.probe
        return is_caught

    def end_probe(self, came_out: bool = False) -> None:
        """If a probe was raised, note what became of it, and trace again."""
        if self.probe is not None:
            self.exploration.handlers.note(self.probe, came_out)
            raise Retrace

    def _failure(self, message: str, may_be_caught: bool) -> InvalidArguments:
        error = InvalidArguments(message)
        error.may_be_caught = may_be_caught
        return error

    def require_in_python(self, test: Condition | Tensor, error: Exception) -> None:
        """As `require` or `check`, where Python itself raises `error` otherwise."""
        try:
            if isinstance(test, Tensor):
                self.check(test, str(error))
            else:
                self.require(test, str(error))
        except InvalidArguments as failure:
            if not failure.may_be_caught:
                raise
            raise error from None

    def _described(self, condition: Condition) -> str:
        if self._depends_on_values(condition):
            return "a number that depends on the inputs' values is out of range"
        return default_message(condition)

    def check(self, ok: Tensor, message: str, kind: str = "value") -> None:
        known = splat_value(ok)
        if (known is None or not known) and self.may_be_caught():
            if not self.branch(self.reduce(ok, "and", range(ok.rank))):
                raise self._failure(message, may_be_caught=True)
        else:
            super().check(ok, message, kind)

    def _check_at_run_time(self, condition: Condition, message: str) -> None:
        super().check(self.truth(condition), message)
        if not self.in_region:
            self.progress.domain = self.domain.given(condition)

    def limit(self, condition: Condition, reason: str) -> None:
        """Serve only the sizes at which `condition` holds, although the model may run at others."""
        if self.domain.proves(condition):
            return
        if self._depends_on_values(condition):
            self._check_at_run_time(condition, reason)
        else:
            self._constrain(Constraint(condition, users_line(), reason, is_ours=True))

    def _constrain(self, constraint: Constraint) -> None:
        self.progress.constraints.append(constraint)
        self.sizes.require(constraint.condition, constraint.origin)
        self.progress.domain = self.domain.given()

    def _depends_on_values(self, condition: Condition) -> bool:
        return self.sizes.depends_on_values(condition_names(condition))

    def _depends_on_rounds(self, condition: Condition) -> bool:
        return not condition_names(condition).isdisjoint(self.progress.rounds)

    # Adding ops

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
        known = self.progress.with_regions
        if key not in known:
            known[key] = super().append(name, operands, attributes, types, regions)
        return known[key]

    # Broadcasting

    def same_size(self, a: Size, b: Size) -> Size:
        """Where only this path makes a size a number, its symbol stays, as it does on the other paths."""
        size = super().same_size(a, b)
        if self.all_guards and not self.sizes.equal(a, b):
            size = b if isinstance(a, int) else a
        for own, other in ((a, b), (b, a)):
            if self._meets_declared(own, other):
                assume(self, le(own, other))  # which bounds it
                return other
        return size

    def _meets_declared(self, size: Size, target: Size) -> bool:
        """Whether a size that depends on values meets one that follows from the Dims alone."""
        size, target = canonical(size), canonical(target)
        is_declared = not isinstance(target, int) and self.sizes.example(target) is not None
        return is_declared and self.sizes.example(size) is None and not self.in_region

    def broadcast(self, x: Tensor, shape: Sequence[Size], dims: Sequence[int] | None = None) -> Tensor:
        """An axis whose size depends on values may be 1 or whole. One gather serves both."""
        for axis, place in enumerate(range(len(shape) - x.rank, len(shape)) if dims is None else dims):
            size, target = x.shape[axis], shape[place]
            if self._meets_declared(size, target) and not self.exploration.handlers.any_catch:
                message = f"the sizes {format_size(size)} and {format_size(target)} must be equal"
                self.require(any_of(eq(size, target), eq(size, 1)), message)
                assume(self, le(size, self.sizes.simplify(maximum(target, 1))))
                rows = self.pad_axis(x, axis, 0, 1)  # so that there is one to read, until the check fails
                x = self.take(rows, self.clamp(self.iota([target]), 0, maximum(size - 1, 0)), axis)
        return super().broadcast(x, shape, dims)

    def _stretches(self, size: Size, target: Size) -> bool:
        if isinstance(size, int) or target == 1 or self.sizes.equal(size, target):
            return False
        stretches = all_of(eq(size, 1), ne(target, 1))
        if self.exploration.handlers.any_catch and self.may_be_caught():  # no size may be left out there
            return self.decide(stretches)
        if self._meets_declared(size, target) and not self.exploration.handlers.any_catch:
            return True  # `broadcast` sees to it
        if self._meets_declared(
            target, size
        ):  # so that the path on which it is 1 is known to lack the example
            return self.decide(eq(size, 1)) and self.decide(ne(target, 1))
        unnamed = self.exploration.unnamed
        forms = [linear_form(n) for n in (size, target) if not isinstance(n, int)]
        names = [form[0] for form in forms if form and not self.sizes.dims[form[0]].value_dependent]
        if len(names) == len(forms) and self._verdict(eq(size, target)) != (False, True):
            # Two declared axes that meet are meant to be as they are in the example.
            if self.sizes.holds_for_example(eq(size, target)):
                return False
            if names[-1] in unnamed and self.sizes.example(target) == 1:
                return False
            if names[0] in unnamed and self.sizes.holds_for_example(stretches):
                self.require(eq(size, 1))
                return True
        if not self._depends_on_values(stretches) and self.sizes.holds_for_example(eq(size, target)):
            fits = any_of(eq(size, target), eq(size, 1), eq(target, 1))
            if self.domain.point(negate(fits)) is not None:  # they must be equal, but for a stray size of 1
                return False
        return self.decide(stretches)


class _PathPolicy(SizePolicy[Path]):
    """A condition becomes a branch if the model would catch its error, and otherwise a constraint."""

    def enforce(self, b: Path, condition: Condition, message: str) -> None:
        if len(parts := conjuncts([condition])) > 1 and not b._depends_on_values(condition):
            for part in parts:
                b.require(part, message)
            return
        if b.sizes.is_evident(condition):
            return
        taken, is_proved = b._verdict(condition)
        if taken and is_proved:
            return
        message = message or b._described(condition)
        if b.may_be_caught():
            if not b.decide(condition):
                raise b._failure(message, may_be_caught=True)
        elif is_proved or (b.has_example and b.sizes.holds_for_example(condition) is False):
            raise b._failure(message, may_be_caught=False)
        elif b._depends_on_values(condition):
            b._check_at_run_time(condition, message)
        else:
            b._constrain(Constraint(condition, users_line(), message))

    def enforce_op(self, b: Path, op: OpDef, shapes: Sequence[Shape], attributes: Attributes) -> None:
        """A rule may leave it to PyTorch to refuse a negative size, but PyTorch is not asked."""
        if Trait.RESIZES not in op.traits:
            return
        well_formed = b.exploration.well_formed
        for condition in _bounds_needed(op.name, tuple(shapes), tuple(attributes.items())):
            if condition in well_formed:
                continue
            if b._depends_on_values(condition):
                dims = (b.sizes.dims[name] for name in condition_names(condition))
                if any(None in (dim.min, dim.max) for dim in dims) or not b.domain.proves(condition):
                    assume(b, condition)
            elif b._depends_on_rounds(condition):
                b.require(condition, "a size or a slice is out of range")
            elif b.sizes.is_evident(condition) or Region(SizeEnv(b.exploration.dims)).proves(condition):
                well_formed.add(condition)
            else:
                b.require(condition, "a size or a slice is out of range")
