"""Rolling a Python loop over a size into a `while`.

One round runs as a probe, which shows what a round changes, and is taken back. Then a round runs whose
number is a Dim, with a stand-in in each of those places. If it leaves there what the next round would start
from, its graph is that of every round, by induction. Otherwise the first round stays outside the loop, and
the second is tried. In the end the loop is unrolled, on a path for each length.
"""

import dataclasses
import functools
from collections.abc import Callable, Generator, Hashable, Sequence
from typing import Any

from hlo_export.capture.places import Place
from hlo_export.capture.scopes.carried import Carried, Differs, Guesser, Loop, Memory
from hlo_export.capture.scopes.collected import Collected, Gathered
from hlo_export.capture.scopes.scope import Ending, Runs, Scope, Unlike, is_same
from hlo_export.capture.tracing.call_log import Repeat
from hlo_export.capture.tracing.frames import users_line
from hlo_export.capture.tracing.guards import Constraint
from hlo_export.capture.tracing.path import Path
from hlo_export.capture.tracing.rows import Rows
from hlo_export.capture.tracing.sequences import Items
from hlo_export.capture.tracing.signals import CannotJoin
from hlo_export.capture.tracing.tracer import Tracer
from hlo_export.errors import ExportError
from lowering.aten.internals import outside_modes
from lowering.ir import Graph, Tensor
from lowering.passes.branches.emission import emit
from lowering.passes.branches.guarded import Guarded
from lowering.passes.rolling import Round, roll
from shape_inference import DimRange, SizeEnv, all_of, le, lt, substitute
from shape_inference.conditions import condition_names, map_sizes
from shape_inference.regions import Region

_MOST_PEELED = 2  # rounds that stay outside the loop
_MOST_GUESSES = 4
_FEW_ROUNDS = 16  # up to which a path for each length is better than padding a count to its bound


def rolled(tracer: Tracer, site: Hashable, items: Items, reach: Any) -> Runs:
    """Yield the item for each round that is traced. The loop can change only what `reach` leads to."""
    b = tracer.b
    started_at = tracer.tick()
    items.confirm_lists()
    for first in range(_MOST_PEELED + 1):
        if not b.decide(lt(first, items.count)):
            return Ending()
        outer_dims, item = frozenset(b.sizes.dims), functools.partial(items.at, first)
        probe = Scope(tracer, site, reach)
        if (ending := (yield from one_round(probe, site, items, item))).error:
            return ending
        guesser = Guesser(tracer, probe, outer_dims, started_at, may_grow=first > 0)
        if not probe.note_changes():
            continue
        roller = _Roller(guesser, site, items, reach, first)
        try:
            roller.guess(probe.places)
        except Differs:
            continue
        try:
            return (yield from roller.run())
        except Differs:
            probe.undo()
        if (ending := (yield from one_round(Scope(tracer, site, reach), site, items, item))).error:
            return ending
    raise CannotJoin(site)


def by_candidates(tracer: Tracer, site: Hashable, items: Items, reach: Any) -> Runs:
    """Make the loop a test for each candidate, so that a round has its item as a constant."""
    for candidate in items.candidates:
        if (ending := (yield from one_round(Scope(tracer, site, reach), site, items, candidate))).error:
            return ending
    return Ending()


def one_round(scope: Scope, site: Hashable, items: Items, item: Callable[[], Any]) -> Runs:
    try:
        ending = yield from scope.joined(item)
    except Unlike:
        raise CannotJoin(site) from None
    items.confirm_lists()
    return ending


def graph_of_round(
    b: Path, first_op: int, parameters: Sequence[Tensor], results: Sequence[Tensor]
) -> tuple[Graph, list[Tensor]]:
    """Return the ops from `first_op` on as a plain graph, and the older values that it takes first."""
    graph = Graph(list(parameters), [], list(results))
    guarded = Guarded(graph, b.sizes.dims, b.progress.when)
    graph.ops = guarded.needed(b.main.ops[first_op:])
    outer = graph.captured()
    graph.parameters[:0] = outer
    if any(op.name == "choose" or op in guarded.when for op in graph.ops):
        graph = emit(guarded, b.sizes.copy())
    return graph, outer


class _Roller:
    def __init__(self, guesser: Guesser, site: Hashable, items: Items, reach: Any, first: int) -> None:
        self._guesser = guesser
        self._tracer = guesser.tracer
        self._before = guesser.before
        self._site = site
        self._items = items
        self._reach = reach
        self._first = first
        self._carried: dict[Place, Carried] = {}

    def guess(self, places: Sequence[Place]) -> None:
        snapshot = self._before.snapshot
        for place in places:
            if not snapshot.has(place.holder):
                raise Differs
            with outside_modes():
                self._carried[place] = self._guessed(snapshot.before(place), place.get())
        holders = {id(place.holder) for place in self._carried}
        # A container that is made again would not show what was done to the old one.
        for place in self._carried:
            if not holders.isdisjoint(self._guesser.containers_in(snapshot.before(place))):
                raise Differs

    def _guessed(self, old: Any, new: Any) -> Carried:
        if type(old) is type(new) and type(old) in (list, tuple) and len(new) > len(old):
            for at_end, order in ((True, 1), (False, -1)):
                first, *others = new[::order][len(old) :]
                if all(map(is_same, old[::order], new[::order])):
                    is_one = not others and type(first) is not Rows and self._guesser.is_typical
                    return Collected(old, at_end, first) if is_one else Gathered(old, at_end)
        return self._guesser.guess(old, new)

    def run(self) -> Runs:
        b = self._tracer.b
        for _ in range(_MOST_GUESSES):
            self._before.undo()
            first_op, progress = len(b.main.ops), dataclasses.replace(b.progress)
            lengths = len(progress.log), len(progress.constraints), len(progress.checked)
            loop = self._declared()
            memory = [Memory(ref) for ref in self._before.written if ref not in self._guesser.own_memory]
            if (is_confirmed := (yield from self._any_round(loop, memory))) is None:
                return Ending(error=b.probe)
            if is_confirmed:
                break
        else:
            raise Differs
        progress = b.progress
        log, constraints, checked = (
            each[length:]
            for each, length in zip(
                (progress.log, progress.constraints, progress.checked), lengths, strict=True
            )
        )
        loop.sizes = b.sizes.copy()
        try:
            each = self._graph(loop, first_op)
            self._before.undo()
            self._require(loop, constraints)
            b.location = users_line("a loop")
            count = len(b.progress.constraints)
            starts = [slot.start() for slot in loop.slots if slot.start]
            for slot, value in zip(loop.ordered_slots(), roll(b, each, loop.count, starts), strict=True):
                slot.final = value
        except ExportError:
            raise Differs from None
        if len(b.progress.constraints) > count:  # the padding needs more of the sizes than the model does
            raise Differs
        b.progress.log.append(Repeat(log, loop.counter.name, self._first, loop.end))
        b.progress.checked += checked
        with outside_modes():
            for ref in memory:
                ref.final(loop)
            for place, carried in self._carried.items():
                place.put(carried.final(loop))
        self._before.note_sharing(loop.outputs)
        if any(new.content.ref in self._tracer.memory.maybe_shared for _, new in loop.outputs):
            roots = [self._tracer.traced(x).content.ref.root for x in loop.first_tensors]
            self._tracer.memory.maybe_shared.update(dict.fromkeys(roots, self._site))
        return Ending()

    def _declared(self) -> Loop:
        """Add the round's number as a Dim. Its name tells its range, since PyTorch's symbols keep that."""
        b, first, end = self._tracer.b, self._first, self._items.count
        most = b.sizes.upper_bound(end - 1)
        most = None if most is None else max(most, first)
        name = b.sizes.fresh_name(f"round_{first}_to_{most}_at_{len(b.main.ops)}")
        counter = b.sizes.declare(DimRange(name, first, most, example=first, limit=end - 1))
        b.progress.domain = b.domain.given()
        b.progress.rounds[name] = self._site
        return Loop(self._tracer, self._site, counter, first, end, self._guesser.outer_dims)

    def _any_round(self, loop: Loop, memory: Sequence[Memory]) -> Generator[Any, Ending, bool | None]:
        """Return whether the round confirms the guesses, and else revise them. None is for a `Probe`."""
        with outside_modes():
            for ref in memory:
                ref.load(loop)
            for place, carried in self._carried.items():
                place.put(carried.load(loop))
        scope = Scope(self._tracer, self._site, self._reach)
        ending = yield from one_round(
            scope, self._site, self._items, functools.partial(self._items.at, loop.counter)
        )
        if self._tracer.b.probe is not None:
            return None
        if not scope.note_changes():
            raise CannotJoin(self._site)
        if ending.error:
            raise Differs
        wrong = [place for place in scope.places if place not in self._carried]
        with outside_modes():
            for ref in memory:
                ref.store(loop)
            for place, carried in self._carried.items():
                try:
                    carried.store(loop, place.get())
                except Differs:
                    wrong.append(place)
        written = [
            ref for ref in scope.written if self._before.is_older(ref) and ref not in self._before.written
        ]
        self._before.written += written
        loop.confirm_memory(self._before, self._guesser.own_memory)
        self._guesser.is_typical = False
        self.guess(wrong)
        return not (wrong or written)

    def _graph(self, loop: Loop, first_op: int) -> Round:
        b, slots = self._tracer.b, loop.ordered_slots()
        ends = [slot.parameter for slot in slots], [slot.result for slot in slots]
        graph, outer = graph_of_round(b, first_op, *ends)
        shapes = {size for op in graph.walk() for x in op.results for size in x.shape}
        counts = [size for size in shapes if not (loop.is_by_number(size) or b.sizes.proves(le(size, 1)))]
        is_on_dims = b.sizes.example(loop.end) is not None
        if counts and is_on_dims and b.domain.values(loop.end, _FEW_ROUNDS) is not None:
            raise CannotJoin(self._site)
        own_dims = b.sizes.dims.keys() - loop.outer_dims
        return Round(graph, outer, loop.sizes, own_dims, loop.counter.name, self._first)

    def _require(self, loop: Loop, constraints: Sequence[Constraint]) -> None:
        """What each round needs of the sizes must follow from what the first and the last one need."""
        b = self._tracer.b
        region = Region(SizeEnv(loop.sizes.dims.values(), b.sizes.requirements), b.domain.conditions)
        for constraint in constraints:
            condition = constraint.condition
            if loop.counter.name in condition_names(condition):
                ends = ({loop.counter.name: number} for number in (loop.first, loop.end - 1))
                at_ends = all_of(
                    *(map_sizes(condition, functools.partial(substitute, values=end)) for end in ends)
                )
                if constraint.is_ours or not region.given(at_ends).proves(condition):
                    raise Differs
                condition = at_ends
            if constraint.is_ours:
                b.limit(condition, constraint.reason)
            else:
                b.require(condition, constraint.reason)
