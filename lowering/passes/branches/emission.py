"""Lowering guarded ops to plain StableHLO. Neighbours with the same guard become one `if`.

Consumers work out the shapes in both branches, whichever runs. So a branch that is well formed only at some
sizes is built for stand-in sizes: the true ones where it can run, and otherwise any at which it could. Its
operands and results are cropped or padded to fit, which changes nothing where it does run.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lowering.ir import Builder, Graph, LoweringError, Obstacle, Op, Tensor, inputs_of
from lowering.library.views import fit
from lowering.passes.branches.guarded import ALWAYS, Guarded
from lowering.passes.branches.trials import Trial
from lowering.passes.rewriter import Rewriter
from shape_inference import (
    Condition,
    Shape,
    Size,
    SizeEnv,
    all_of,
    any_of,
    eq,
    is_static,
    le,
    maximum,
    minimum,
    negate,
    substitute,
    symbol,
)
from shape_inference.choices import Fork
from shape_inference.conditions import Comparison, Junction, condition_names, map_sizes, sizes_in
from shape_inference.regions import Region
from shape_inference.shortening import length_of


@dataclass
class _PendingIf:
    """The ops that become one `if`."""

    test: Condition
    sides: tuple[list[Op], list[Op]] = field(default_factory=lambda: ([], []))
    choices: dict[Tensor, Sequence[Tensor]] = field(default_factory=dict)  # the operand of each side
    checks: list[Op] = field(default_factory=list)  # they follow the `if`, since none can fail inside
    made: set[Tensor] = field(default_factory=set)

    def side_of(self, condition: Condition) -> int | None:
        options = _normal(self.test), _normal(negate(self.test))
        return options.index(_normal(condition)) if _normal(condition) in options else None


@functools.lru_cache(1024)
def _normal(condition: Condition) -> Condition:
    if isinstance(condition, Junction):
        return Junction(condition.word, tuple(map(_normal, condition.parts)))
    return Comparison(condition.relation, 0, condition.slack)


def emit(guarded: Guarded, sizes: SizeEnv) -> Graph:
    """Return the plain graph. `sizes` has the Dims of `guarded` and the constraints of the whole program."""
    return _Emitter(guarded, sizes).graph()


class _Emitter(Rewriter):
    def __init__(self, guarded: Guarded, sizes: SizeEnv) -> None:
        super().__init__(Builder(sizes))
        self.source = guarded.graph
        self.region = Region(sizes)
        self.ops = guarded.graph.ops
        self.when = {op: condition for op, condition in guarded.when.items() if op.name != "choose"}
        self.users = self.source.users()
        fixed: set[Tensor] = set()
        for op in self.ops:
            if op.name not in ("size", "choose") and fixed.issuperset(inputs_of(op)) and _is_static(op):
                fixed.update(op.results)
            has_unguarded_operands = all(x.op not in self.when for x in op.operands)
            if op.results and (op.results[0] in fixed or (has_unguarded_operands and _is_cheap(op))):
                self.when.pop(op, None)  # work on weights is done ahead of time, outside any branch

    def graph(self) -> Graph:
        self.values.update(zip(self.source.parameters, self.parameters_like(self.source), strict=True))
        pending: _PendingIf | None = None
        for op in self.ops:
            if pending and not self._place(pending, op):
                self._close(pending)
                pending = None
            if pending is None and (test := self._test_of(op)):
                pending = _PendingIf(test)
                self._place(pending, op)
            elif pending is None:
                self._add(op)
        if pending:
            self._close(pending)
        return self.b.finish([self.values[x] for x in self.source.results])

    def _test_of(self, op: Op) -> Condition | None:
        """Return the condition of the `if` that `op` belongs in, or None if it runs outside any."""
        if op.name == "choose":
            return op.attributes["test"] if op.results[0].rank else None
        return self.when.get(op) if op.results else None

    def _place(self, pending: _PendingIf, op: Op) -> bool:
        """Place `op` inside, before or after the pending `if`. Return False if that must be closed first."""
        inputs = inputs_of(op)
        test = self._test_of(op)
        if op.name == "check":
            pending.checks.append(op)
            return True
        if test is None and op.name != "bind_size" and pending.made.isdisjoint(inputs):
            self._add(op)
            return True
        if op.name == "choose":
            test = op.attributes["test"]
        side = None if test is None else pending.side_of(test)
        if side is None or not pending.choices.keys().isdisjoint(inputs):
            return False
        if op.name == "choose":
            operands = op.operands[::-1] if side else op.operands
            if any(x.op in pending.sides[1 - own] for own, x in enumerate(operands)):
                return False
            pending.choices[op.results[0]] = operands
        else:
            pending.sides[side].append(op)
        pending.made.update(op.results)
        return True

    def _add(self, op: Op) -> None:
        """Build `op` outside any `if`. A guard that it has becomes part of its operand."""
        b = self.b
        b.location = op.location
        operands = [self.values[x] for x in op.operands]
        when = self.when.get(op, ALWAYS)
        if op.name == "choose":
            self.values[op.results[0]] = b.select(b.truth(op.attributes["test"]), *operands)
            return
        if op.name == "check" and when != ALWAYS:
            operands = [operands[0] | b.truth(negate(when))]
        elif op.name == "bind_size" and when != ALWAYS:
            operands = [b.select(b.truth(when), operands[0], 0)]
        self.values.update(zip(op.results, self.rewrite(op, operands), strict=True))

    def _close(self, pending: _PendingIf) -> None:
        """Build the `if`. Its results are the choices, and then what later ops read of each side."""
        b = self.b
        inside = {*pending.sides[0], *pending.sides[1], *(x.op for x in pending.choices)}
        made = [[x for op in ops for x in op.results] for ops in pending.sides]
        escaping = {x for x in made[0] + made[1] if not inside.issuperset(self.users[x])}
        leaving = [[x for x in side if x in escaping or x in self.source.results] for side in made]
        shapes = [self._nonnegative(x.shape) for x in pending.choices]
        regions = [Graph(), Graph()]
        tests = (pending.test, negate(pending.test))
        for side, region in enumerate(regions):
            with b.inside(region):
                branch = _Branch(b, self.values, self._stand_ins(pending.sides[side], tests[side]))
                branch.add(pending.sides[side])
                chosen = (branch.value_of(operands[side]) for operands in pending.choices.values())
                region.results = list(map(functools.partial(fit, b), chosen, shapes))
                region.results += [branch.values[x] for x in leaving[side]]
        # Both sides must return the same types, so each gives zeros for what leaves the other.
        count = len(shapes)
        own = [region.results[count:] for region in regions]
        for side, region in enumerate(regions):
            with b.inside(region):
                zeros = [b.full(x.shape, 0, x.element) for x in own[1 - side]]
            region.results[count:] = [*zeros, *own[1]] if side else [*own[0], *zeros]
            region.prune()
        b.location = next(op for op in (*pending.sides[0], *pending.sides[1], *inside) if op).location
        types = [(x.element, x.shape) for x in regions[0].results]
        results = b.append("if", [b.truth(pending.test)], {}, types, regions) if types else ()
        self.values.update(zip([*pending.choices, *leaving[0], *leaving[1]], results, strict=True))
        for check in pending.checks:
            self._add(check)

    def _nonnegative(self, shape: Shape) -> Shape:
        return tuple(size if self.region.proves(le(0, size)) else maximum(size, 0) for size in shape)

    def _zeros_where_unbound(self, test: Condition) -> list[Condition]:
        """A size that depends on values is 0 where it is not bound, so a test of it can imply that guard."""
        names = condition_names(test)
        return [
            any_of(when, eq(symbol(op.attributes["name"]), 0))
            for op, when in self.when.items()
            if op.name == "bind_size" and op.attributes["name"] in names
        ]

    def _stand_ins(self, ops: Sequence[Op], test: Condition) -> dict[str, Size]:
        """Return replacements for Dims that make `ops` well formed at every size.

        The ops run where `test` holds, and there each replacement equals its Dim.
        """
        trial = Trial(self.b.sizes)
        for op in ops:
            trial.add(op, inputs_of(op))
            _keep_fixed_sizes(trial, op)
        constraints = [constraint for constraint in trial.constraints if not self.region.proves(constraint)]
        if not constraints:
            return {}
        inside = self.region.given(test, *self._zeros_where_unbound(test))
        unproved = [constraint for constraint in constraints if not inside.proves(constraint)]
        # The graph checks a constraint on values when it runs, but nothing checks one on the Dims.
        is_sound = all(self.b.sizes.depends_on_values(condition_names(constraint)) for constraint in unproved)
        if not is_sound or self.region.point(*constraints) is None:
            reason = "the branch that it is in cannot be built for all sizes"
            raise LoweringError([Obstacle(ops[0].location, reason, "narrow the Dims' ranges")])
        conditions = [all_of(*self._without_implied(constraints))]
        if not unproved:
            conditions.append(test)
        for condition in conditions:
            clamps = self._clamps(condition)
            if self._satisfy(clamps, constraints):
                return clamps
        # No clamps do, so as few Dims as possible jump to one valid point where the condition fails.
        condition = min(conditions, key=lambda each: sum(map(length_of, sizes_in(each))))
        fork = Fork(self.region, condition)
        options = []
        for point in self._corners(all_of(condition, *constraints)):
            for name in list(point):
                fewer = {key: n for key, n in point.items() if key != name}
                if self._satisfy(fewer, constraints):
                    point = fewer
            options.append({name: fork.size(symbol(name), value) for name, value in point.items()})
        return min(options, key=lambda option: sum(map(length_of, option.values())))

    def _corners(self, condition: Condition) -> list[dict[str, int]]:
        """Return a low point and a high one at which `condition` holds."""
        if (point := self.region.point(condition)) is None:
            return []
        dims = [self.region.sizes.dims[name] for name in point]
        targets = {dim.name: 0 for dim in dims}, {dim.name: dim.max or dim.usual for dim in dims}
        return [self.region.nearest_point(target, condition) or point for target in targets]

    def _clamps(self, condition: Condition) -> dict[str, Size]:
        """Return each Dim of `condition`, clamped to the range that it has where that holds."""
        inside = self.region.given(condition)
        clamps = {}
        for name in sorted(condition_names(condition)):
            clamped = size = symbol(name)
            low, high = inside.bounds(size)
            if low is not None and not self.region.proves(le(low, size)):
                clamped = maximum(clamped, low)
            if high is not None and not self.region.proves(le(size, high)):
                clamped = minimum(clamped, high)
            clamps[name] = self.region.sizes.simplify(clamped)
        return clamps

    def _satisfy(self, stand_ins: Mapping[str, Size], constraints: Sequence[Condition]) -> bool:
        replace = functools.partial(substitute, values=stand_ins)
        return all(self.region.proves(map_sizes(constraint, replace)) for constraint in constraints)

    def _without_implied(self, constraints: list[Condition]) -> list[Condition]:
        for constraint in sorted(constraints, key=lambda each: -len(str(each))):
            others = [each for each in constraints if each != constraint]
            if others and self.region.given(*others).proves(constraint):
                constraints = others
        return constraints


class _Branch(Rewriter):
    """Builds one side of an `if`, for the stand-in sizes."""

    def __init__(self, b: Builder, outer: dict[Tensor, Tensor], stand_ins: dict[str, Size]) -> None:
        super().__init__(b)
        self._outer = outer
        self._stand_ins = stand_ins

    def size(self, size: Size) -> Size:
        return self.b.sizes.simplify(substitute(size, self._stand_ins))

    def value_of(self, old: Tensor) -> Tensor:
        return self.values[old] if old in self.values else self._outer[old]

    def add(self, ops: Sequence[Op]) -> None:
        for op in ops:
            self.b.location = op.location
            for x in inputs_of(op):
                if x not in self.values:
                    self.values[x] = fit(self.b, self._outer[x], tuple(map(self.size, x.shape)))
            results = self.rewrite(op, [self.values[x] for x in op.operands])
            self.values.update(zip(op.results, results, strict=True))
            _keep_fixed_sizes(self, op)


def _keep_fixed_sizes(rewriter: Rewriter, op: Op) -> None:
    """A merged op may give a fixed size only where it runs, and its readers need that size everywhere."""
    for old in op.results:
        new = rewriter.values[old]
        shape = [own if isinstance(own, int) else now for own, now in zip(old.shape, new.shape, strict=True)]
        rewriter.values[old] = fit(rewriter.b, new, shape)


def _is_static(op: Op) -> bool:
    sizes = [size for x in op.results for size in x.shape]
    sizes += [size for key in ("start", "low") for size in op.attributes.get(key, ())]
    inner = (each for region in op.regions for each in region.ops)
    return is_static(*sizes) and all(each.name != "size" and _is_static(each) for each in inner)


def _is_cheap(op: Op) -> bool:
    """Return whether `op` is arithmetic on scalars that cannot fail, which is not worth a branch."""
    return not (op.regions or op.may_trap or any(x.rank for x in (*op.operands, *op.results)))
