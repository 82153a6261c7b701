"""From ops with conditions to plain StableHLO, in which each run of such ops is one `if`.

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
class _Run:
    """What becomes one `if`."""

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
    """`sizes` has the Dims of `guarded`, and the requirements of the whole program."""
    return _Emitter(guarded, sizes).graph()


class _Emitter(Rewriter):
    def __init__(self, guarded: Guarded, sizes: SizeEnv) -> None:
        super().__init__(Builder(sizes))
        self.source, self.region = guarded.graph, Region(sizes)
        self.ops = guarded.graph.ops
        self.when = {op: condition for op, condition in guarded.when.items() if op.name != "choose"}
        self.users = self.source.users()
        fixed: set[Tensor] = set()
        for op in self.ops:
            if op.name not in ("size", "choose") and fixed.issuperset(inputs_of(op)) and _is_static(op):
                fixed.update(op.results)
            is_early = all(x.op not in self.when for x in op.operands)
            if op.results and (op.results[0] in fixed or (is_early and _is_trifling(op))):
                self.when.pop(op, None)  # work on weights is done ahead of time, outside any branch

    def graph(self) -> Graph:
        self.values.update(zip(self.source.parameters, self.parameters_like(self.source), strict=True))
        run: _Run | None = None
        for op in self.ops:
            if run and not self._joins(run, op):
                self._close(run)
                run = None
            if run is None and (test := self._test_of(op)):
                run = _Run(test)
                self._joins(run, op)
            elif run is None:
                self._add(op)
        if run:
            self._close(run)
        return self.b.finish([self.values[x] for x in self.source.results])

    def _test_of(self, op: Op) -> Condition | None:
        """That of the `if` which the op belongs in."""
        if op.name == "choose":
            return op.attributes["test"] if op.results[0].rank else None
        return self.when.get(op) if op.results else None

    def _joins(self, run: _Run, op: Op) -> bool:
        """Put `op` in, before or after the run's `if`, unless it must end the run."""
        inputs, test = inputs_of(op), self._test_of(op)
        if op.name == "check":
            run.checks.append(op)
            return True
        if test is None and op.name != "bind_size" and run.made.isdisjoint(inputs):
            self._add(op)
            return True
        if op.name == "choose":
            test = op.attributes["test"]
        if test is None or (side := run.side_of(test)) is None or not run.choices.keys().isdisjoint(inputs):
            return False
        if op.name == "choose":
            operands = op.operands[::-1] if side else op.operands
            if any(x.op in run.sides[1 - own] for own, x in enumerate(operands)):
                return False
            run.choices[op.results[0]] = operands
        else:
            run.sides[side].append(op)
        run.made.update(op.results)
        return True

    def _add(self, op: Op) -> None:
        b, operands = self.b, [self.values[x] for x in op.operands]
        b.location, when = op.location, self.when.get(op, ALWAYS)
        if op.name == "choose":
            self.values[op.results[0]] = b.select(b.truth(op.attributes["test"]), *operands)
            return
        if op.name == "check" and when != ALWAYS:
            operands = [operands[0] | b.truth(negate(when))]
        elif op.name == "bind_size" and when != ALWAYS:
            operands = [b.select(b.truth(when), operands[0], 0)]
        self.values.update(zip(op.results, self.rewrite(op, operands), strict=True))

    def _close(self, run: _Run) -> None:
        b, inside = self.b, {*run.sides[0], *run.sides[1], *(x.op for x in run.choices)}
        made = [[x for op in ops for x in op.results] for ops in run.sides]
        escaping = {x for x in made[0] + made[1] if not inside.issuperset(self.users[x])}
        leaving = [[x for x in side if x in escaping or x in self.source.results] for side in made]
        shapes = [self._room(x.shape) for x in run.choices]
        regions, tests = [Graph(), Graph()], (run.test, negate(run.test))
        for side, region in enumerate(regions):
            with b.inside(region):
                branch = _Branch(b, self.values, self._stand_ins(run.sides[side], tests[side]))
                branch.add(run.sides[side])
                chosen = (branch.any_form(operands[side]) for operands in run.choices.values())
                region.results = list(map(functools.partial(fit, b), chosen, shapes))
                region.results += [branch.values[x] for x in leaving[side]]
        count = len(shapes)
        own = [region.results[count:] for region in regions]
        for side, region in enumerate(regions):
            with b.inside(region):
                idle = [b.full(x.shape, 0, x.element) for x in own[1 - side]]
            region.results[count:] = [*idle, *own[1]] if side else [*own[0], *idle]
            region.prune()
        b.location = next(op for op in (*run.sides[0], *run.sides[1], *inside) if op).location
        types = [(x.element, x.shape) for x in regions[0].results]
        results = b.append("if", [b.truth(run.test)], {}, types, regions) if types else ()
        self.values.update(zip([*run.choices, *leaving[0], *leaving[1]], results, strict=True))
        for check in run.checks:
            self._add(check)

    def _room(self, shape: Shape) -> Shape:
        return tuple(size if self.region.proves(le(0, size)) else maximum(size, 0) for size in shape)

    def _stand_ins(self, ops: Sequence[Op], test: Condition) -> dict[str, Size]:
        """For the Dims at some of whose values `ops` are ill formed. They run where `test` holds."""
        trial = Trial(self.b.sizes)
        for op in ops:
            trial.add(op, inputs_of(op))
        if not (needs := [need for need in trial.needs if not self.region.proves(need)]):
            return {}
        inside = self.region.given(test)
        unproved = [need for need in needs if not inside.proves(need)]
        # The graph checks a constraint on values when it runs, but nothing checks one on the Dims.
        is_sound = all(self.b.sizes.depends_on_values(condition_names(need)) for need in unproved)
        if not is_sound or self.region.point(*needs) is None:
            reason = "the branch that it is in cannot be built for all sizes"
            raise LoweringError([Obstacle(ops[0].location, reason, "narrow the Dims' ranges")])
        conditions = [all_of(*self._fewest(needs)), *([] if unproved else [test])]
        for condition in conditions:
            if self._meet(clamps := self._clamps(condition), needs):
                return clamps
        condition = min(conditions, key=lambda each: sum(map(length_of, sizes_in(each))))
        fork = Fork(self.region, condition)
        options = []
        for point in self._corners(all_of(condition, *needs)):
            for name in list(point):
                if self._meet(fewer := {key: n for key, n in point.items() if key != name}, needs):
                    point = fewer
            options.append({name: fork.size(symbol(name), value) for name, value in point.items()})
        return min(options, key=lambda option: sum(map(length_of, option.values())))

    def _corners(self, condition: Condition) -> list[dict[str, int]]:
        """A low point and a high one at which `condition` holds, for the Dims that bear on it."""
        if (point := self.region.point(condition)) is None:
            return []
        dims = [self.region.sizes.dims[name] for name in point]
        targets = {dim.name: 0 for dim in dims}, {dim.name: dim.max or dim.usual for dim in dims}
        return [self.region.nearest_point(target, condition) or point for target in targets]

    def _clamps(self, condition: Condition) -> dict[str, Size]:
        """Each Dim, brought within the range that it has where `condition` holds."""
        inside, clamps = self.region.given(condition), {}
        for name in sorted(condition_names(condition)):
            clamped = size = symbol(name)
            low, high = inside.bounds(size)
            if low is not None and not self.region.proves(le(low, size)):
                clamped = maximum(clamped, low)
            if high is not None and not self.region.proves(le(size, high)):
                clamped = minimum(clamped, high)
            clamps[name] = self.region.sizes.simplify(clamped)
        return clamps

    def _meet(self, stand_ins: Mapping[str, Size], needs: Sequence[Condition]) -> bool:
        replace = functools.partial(substitute, values=stand_ins)
        return all(self.region.proves(map_sizes(need, replace)) for need in needs)

    def _fewest(self, needs: list[Condition]) -> list[Condition]:
        for need in sorted(needs, key=lambda each: -len(str(each))):
            others = [each for each in needs if each != need]
            if others and self.region.given(*others).proves(need):
                needs = others
        return needs


class _Branch(Rewriter):
    def __init__(self, b: Builder, outer: dict[Tensor, Tensor], stand_ins: dict[str, Size]) -> None:
        super().__init__(b)
        self._outer, self._stand_ins = outer, stand_ins

    def size(self, size: Size) -> Size:
        return self.b.sizes.simplify(substitute(size, self._stand_ins))

    def any_form(self, old: Tensor) -> Tensor:
        return self.values[old] if old in self.values else self._outer[old]

    def add(self, ops: Sequence[Op]) -> None:
        for op in ops:
            self.b.location = op.location
            for x in inputs_of(op):
                if x not in self.values:
                    self.values[x] = fit(self.b, self._outer[x], tuple(map(self.size, x.shape)))
            results = self.rewrite(op, [self.values[x] for x in op.operands])
            self.values.update(zip(op.results, results, strict=True))


def _is_static(op: Op) -> bool:
    sizes = [size for x in op.results for size in x.shape]
    sizes += [size for key in ("start", "low") for size in op.attributes.get(key, ())]
    inner = (each for region in op.regions for each in region.ops)
    return is_static(*sizes) and all(each.name != "size" and _is_static(each) for each in inner)


def _is_trifling(op: Op) -> bool:
    """Arithmetic on scalars that cannot fail is not worth a branch."""
    return not (op.regions or op.may_trap or any(x.rank for x in (*op.operands, *op.results)))
