"""Tracing a piece of the model's code along each of its paths, and joining those where the piece ends.

That is right only if the rest of the model cannot tell which path was taken, other than by tensors and
numbers, which can be merged. The piece is a call of a submodule, some statements, or a round of a loop.

A scope does not run the piece, which may be the middle of a running frame. Its methods are generators: each
`yield` asks for one run, and is sent how that ended.
"""

import collections
import contextvars
import dataclasses
from collections.abc import Callable, Generator, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from hlo_export.capture.internals import GLOBAL_HOOKS
from hlo_export.capture.joining import join
from hlo_export.capture.leaves import Leaf, PathTree
from hlo_export.capture.places import ABSENT, Place
from hlo_export.capture.scopes.appended import Appended
from hlo_export.capture.snapshot import Snapshot
from hlo_export.capture.tracing.call_log import Choice
from hlo_export.capture.tracing.guards import MOST_PATHS, Guard
from hlo_export.capture.tracing.history import Step
from hlo_export.capture.tracing.numbers import Float, Int, kind_of
from hlo_export.capture.tracing.reals import loaded_float, stored_float
from hlo_export.capture.tracing.sequences import SKIP
from hlo_export.capture.tracing.signals import CannotJoin, Refusal
from hlo_export.capture.tracing.tensors import Traced
from hlo_export.capture.tracing.tracer import Tracer
from lowering.aten.internals import outside_modes, pytree
from lowering.aten.refs import Ref
from lowering.aten.user_ops.marks import has_open_marks
from lowering.ir import Graph, Tensor
from lowering.passes.branches.guarded import Guarded

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)


class Ending(NamedTuple):
    result: Any = None
    error: BaseException | None = None


Runs = Generator[Any, Ending, Ending]
_Position = tuple[Place | None, int]  # of a leaf in a place, or in the result


class Unlike(Exception):
    """The paths leave different kinds of things in `places`, or in the result. All they did is taken back."""

    def __init__(self, places: Sequence[Place] = ()) -> None:
        self.places = places


def is_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) in _PLAIN and repr(first) == repr(second))


def is_float(x: Any) -> bool:
    """Whether it is one of Python's floats, as against NumPy's."""
    return kind_of(x) is float and not getattr(x, "numpy_type", None)


@dataclasses.dataclass
class _Exit:
    """What one path hands to the rest of the model. The parts are its result, and what each place holds."""

    parts: list[tuple[list[Any], Any]]  # each as its leaves and its pytree spec
    graph: Guarded  # its results are the written memory and the tensors and floats; its numbers are the ints


class Scope:
    def __init__(self, tracer: Tracer, site: Hashable, reach: Any) -> None:
        """`site` names the piece in `Exploration.unjoinable`. It can change only what `reach` leads to."""
        self._tracer = tracer
        self._b = b = tracer.b
        self._site = site
        reach = reach, GLOBAL_HOOKS, list(contextvars.copy_context().values())
        self.snapshot = Snapshot(reach, within=tracer.session.snapshot, with_libraries=False)
        self._checkpoint = tracer.checkpoint()
        self._caller = dataclasses.replace(b.progress)
        self._first_constraint = len(b.progress.constraints)
        self._first_write = len(b.writes)
        self._first_ref = Ref.next_serial()
        self._faults = len(tracer.memory.faults)
        self._draws = b.draws
        self.started_at = tracer.tick()
        self._oldest_change = self.started_at
        self.places: list[Place] = []  # that any path changes
        self.written: list[Ref] = []  # the older memory that any path writes
        self._new_keys: list[int] = []  # of those places, in the order in which the last path added them
        self._lengths: dict[Place, int] = {}  # of the lists among the places, at the start
        self._appended: dict[
            Place, Appended
        ] = {}  # for those to which the paths add different numbers of items
        self._floats: set[_Position] = set()  # where the paths leave different floats, one from a tensor
        self._has_learnt = False  # something that the exits so far lack
        self._shared: set[Ref] = set()  # what the joins inside the piece may have left shared

    def undo(self) -> None:
        self._shared.update(self._tracer.memory.maybe_shared)
        self.snapshot.restore()
        self._tracer.restore(self._checkpoint)

    def is_older(self, ref: Ref) -> bool:
        """Whether the memory was there before the piece. The model's own gets its `Ref` on first use."""
        memory = self._tracer.memory
        return ref.root.serial < self._first_ref or ref.root in (*memory.held.values(), *memory.strays)

    def note_changes(self) -> bool:
        """Add what has changed to `places` and `written`. Return False unless `undo` can take it all back."""
        tracer = self._tracer
        places = self.snapshot.changed_places()
        written = dict.fromkeys(
            ref.root for ref, _ in self._b.writes[self._first_write :] if self.is_older(ref)
        )
        if places is None or self._oldest_change < self.started_at or self._b.draws != self._draws:
            return False
        if has_open_marks(self._b):  # a composite's body is one path
            return False
        if any(ref.serial >= self._first_ref or ref in tracer.memory.loans for ref in written):
            return False
        known = len(self.places), len(self.written)
        self.places = list(dict.fromkeys([*self.places, *places]))
        self.written = list(dict.fromkeys([*self.written, *written]))
        self._has_learnt |= known != (len(self.places), len(self.written))
        self._new_keys = [self.places.index(each) for each in places if self.snapshot.before(each) is ABSENT]
        return len(tracer.memory.faults) == self._faults

    def joined(self, begin: Callable[[], Any] = lambda: None) -> Runs:
        """Run the piece on each of its paths, and join them. `begin` starts a run with what to yield."""
        leaf, ending = yield from self._trace((), begin)
        if leaf is None:
            return ending
        while True:
            self._has_learnt = False
            tree = PathTree(self._b.exploration, MOST_PATHS)
            for prefix in tree:
                if prefix:
                    leaf, ending = yield from self._trace(prefix, begin)
                if leaf is None:  # a probe is on its way out
                    return ending
                tree.add(leaf)
                if not self._has_learnt:
                    self._compare([each.outcome for each in (*tree.leaves[:2], leaf) if each.outcome])
                if self._has_learnt:
                    break
            else:
                self._compare([each.outcome for each in tree.leaves if each.outcome])
            if not self._has_learnt:
                return Ending(self._join(tree.leaves))
            leaf, ending = yield from self._trace((), begin)

    def _trace(
        self, prefix: Sequence[Guard], begin: Callable[[], Any]
    ) -> Generator[Any, Ending, tuple[Leaf | None, Ending]]:
        """Return the end of a path, whose work is taken back, or None if the run stands as it ended."""
        tracer, b = self._tracer, self._b
        ending = yield from self._run(prefix, begin)
        error = ending.error
        if isinstance(error, CannotJoin) and error.with_callers:
            error.sites.append(self._site)
        if not isinstance(error, Exception | Refusal | None):
            raise error
        if not b.progress.guards or b.probe is not None:
            b.leave_scope(self._caller)
            return None, ending
        has_faults = len(tracer.memory.faults) > self._faults
        if b.draws != self._draws or (self._may_go_on(error) if error else has_faults):
            raise CannotJoin(self._site, with_callers=True)
        leaf = Leaf.at_end_of(b, None, Refusal(tracer.failure()) if has_faults else error)
        leaf.constraints = leaf.constraints[self._first_constraint :]
        if self._oldest_change < self.started_at or not (error or self.note_changes()):
            raise CannotJoin(self._site)
        try:
            if error is None:
                with outside_modes():
                    leaf.outcome = self._exit(ending.result)
                b.exploration.note_path(b.all_guards)
        finally:
            self.undo()
        return leaf, ending

    def _run(self, prefix: Sequence[Guard], begin: Callable[[], Any]) -> Runs:
        tracer, b = self._tracer, self._b
        oldest_change, tracer.oldest_change = tracer.oldest_change, self.started_at
        was_tentative, b.is_tentative = b.is_tentative, True
        b.start_scope(prefix)
        try:
            request = begin()
        except (Exception, Refusal) as error:
            ending = Ending(error=error)
        else:
            ending = Ending() if request is SKIP else (yield request)
        b.is_tentative = was_tentative
        self._oldest_change = tracer.oldest_change
        tracer.oldest_change = min(tracer.oldest_change, oldest_change)
        return ending if tracer.signal is None else Ending(error=tracer.signal)  # it may have been swallowed

    def _may_go_on(self, error: BaseException) -> bool:
        """Whether only the whole model shows that an error is the end of a path, and not of the export."""
        b = self._b
        if isinstance(error, Exception) and b.exploration.handlers.may_catch(error):
            return True
        is_on_values = any(guard.is_on_values for guard in b.progress.guards)
        return b.has_example and (isinstance(error, Refusal) or not is_on_values)

    # What the paths hand over

    def _exit(self, result: Any) -> _Exit:
        b, tracer = self._b, self._tracer
        containers: collections.Counter[int] = collections.Counter()

        def is_leaf(value: Any) -> bool:
            if self.snapshot.has(value):
                return True
            containers[id(value)] += isinstance(value, list | dict | collections.deque)
            return False

        values = [(result, str(self._new_keys)), *map(self._handed_over, self.places)]
        parts = [pytree.tree_flatten(value, is_leaf=is_leaf) for value in values]
        if max(containers.values(), default=0) > 1:  # the joined result would have two in place of one
            raise Unlike
        results = [ref.read() for ref in self.written]
        numbers = []
        for place, (leaves, _) in zip([None, *self.places], parts, strict=True):
            for i, x in enumerate(leaves):
                if isinstance(x, torch.Tensor):
                    if tracer.traced(x).content.faults:
                        raise CannotJoin(self._site, with_callers=True)
                    results.append(tracer.read(x))
                elif type(x) in (int, Int):
                    numbers.append(tracer.lowered(x))
                elif (place, i) in self._floats and is_float(x):
                    results.append(stored_float(tracer, x))
        graph = Graph(list(b.main.parameters), list(b.main.ops), results)
        return _Exit(parts, Guarded(graph, dict(b.sizes.dims), dict(b.progress.when), numbers=numbers))

    def _handed_over(self, place: Place) -> Any:
        value = place.get()
        if not place.is_contents:
            return value
        old = self.snapshot.before(place)
        self._lengths[place] = len(old)
        if place not in self._appended:
            return value
        if len(value) < len(old) or not all(map(is_same, old, value)):
            raise Unlike([place])
        if (packed := self._appended[place].packed(self._tracer, value[len(old) :])) is None:
            raise Unlike([place])
        return packed

    def _compare(self, exits: Sequence[_Exit]) -> None:
        """Raise `Unlike` unless the exits can be merged, or can be once the paths are traced again."""
        unlike = []
        by_place = zip([None, *self.places], *(each.parts for each in exits), strict=bool(exits))
        for place, *parts in by_place if exits else ():
            if all(spec == parts[0][1] for _, spec in parts):
                columns = zip(*(leaves for leaves, _ in parts), strict=True)
                if all(self._are_alike((place, i), column) for i, column in enumerate(columns)):
                    continue
            if place is None:
                raise Unlike
            if not self._collects(place, parts):
                unlike.append(place)
        if unlike:
            raise Unlike(unlike)

    def _collects(self, place: Place, parts: Sequence[tuple[list[Any], Any]]) -> bool:
        """Note a list to which only some paths add tensors, and return whether `place` is one."""
        if not place.is_contents or place in self._appended:
            return False
        lists = (pytree.tree_unflatten(*part) for part in parts)
        added = [x for items in lists for x in items[self._lengths[place] :]]
        if (appended := Appended.like(self._site, added, self._b.sizes.dims)) is None:
            return False
        self._appended[place] = appended
        self._has_learnt = True
        return True

    def _are_alike(self, position: _Position, column: Sequence[Any]) -> bool:
        first = column[0]
        if all(is_same(x, first) for x in column) or all(type(x) in (int, Int) for x in column):
            return True
        if all(isinstance(x, Traced) and x.content.created_at for x in column):  # the model's own have none
            if any(len(vars(x)) > 1 for x in column):  # the model has set an attribute on one
                return False
            return len({(x.content.step.dtype, len(x.content.step.shape), x.device) for x in column}) == 1
        # A float of sizes alone would no longer give a size, and a list of floats takes too long to emulate.
        if not all(map(is_float, column)) or (position[0] is not None and position[0].is_contents):
            return False
        symbolic = (x for x in column if isinstance(x, Float))
        is_from_values = any(x.reads_values or x.at(self._b.sizes.examples) is None for x in symbolic)
        if position not in self._floats and is_from_values:
            self._floats.add(position)
            self._has_learnt = True
        return position in self._floats

    # Going on from the merged graph

    def _join(self, paths: Sequence[Leaf]) -> Any:
        b = self._b
        exits: list[_Exit] = [leaf.outcome for leaf in paths if leaf.outcome]
        if not exits:
            raise CannotJoin(self._site, with_callers=True)
        old_shapes = [ref.read().shape for ref in self.written]
        for each in exits:
            if [x.shape for x in each.graph.graph.results[: len(old_shapes)]] != old_shapes:
                raise Unlike
        joined = join(paths, lambda outcome: outcome.graph)
        assert joined is not None
        b.adopt(joined.guarded, joined.constraints, joined.checked)
        b.progress.log.append(Choice([leaf.log for leaf in paths]))
        with outside_modes():
            (result, _), *values = self._merged(exits, joined.guarded)
            for place, value in zip(self.places, values, strict=True):
                if place in self._appended:
                    value = (*place.get(), self._appended[place].unpacked(self._tracer, value))
                place.put(value)
        return result

    def _merged(self, exits: Sequence[_Exit], merged: Guarded) -> list[Any]:
        tracer = self._tracer
        results, numbers = iter(merged.graph.results), iter(merged.numbers)
        for ref in self.written:
            ref.write(next(results))
        tensors: dict[tuple[int, ...], tuple[Sequence[Traced], Traced]] = {}  # a tensor may be in two places
        values = []
        for place, *parts in zip([None, *self.places], *(each.parts for each in exits), strict=True):
            leaves = []
            for i, column in enumerate(zip(*(own for own, _ in parts), strict=True)):
                leaf = column[0]
                if type(leaf) in (int, Int):
                    leaf = tracer.number(next(numbers))
                elif isinstance(leaf, torch.Tensor):
                    value = next(results)
                    if any(x is not leaf for x in column):
                        own = column, self._tensor(value, column)
                        leaf = tensors.setdefault(tuple(map(id, column)), own)[1]
                elif (place, i) in self._floats and is_float(leaf):
                    leaf = loaded_float(tracer, next(results))
                leaves.append(leaf)
            values.append(pytree.tree_unflatten(leaves, parts[0][1]))
        self.note_sharing(list(tensors.values()))
        return values

    def _tensor(self, value: Tensor, column: Sequence[Traced]) -> Traced:
        is_dense = all(x.content.step.is_dense for x in column)
        step = Step(value.dtype, value.shape, joined_by=None if is_dense else self._site)
        return self._tracer.wrap(Ref(value), step, column[0].device)

    def note_sharing(self, tensors: Sequence[tuple[Sequence[Traced], Traced]]) -> None:
        """Each new tensor stands for some others, whose memory may be older, or be that of a second one."""
        maybe_shared = self._tracer.memory.maybe_shared
        older = (root for root in self._shared if root.serial < self._first_ref and root not in maybe_shared)
        maybe_shared.update(dict.fromkeys(older, self._site))
        users = collections.Counter(x.content.ref.root for others, _ in tensors for x in others)
        for others, new in tensors:
            for x in others:
                root = x.content.ref.root
                if x.content.created_at < self.started_at or users[root] > 1 or root in self._shared:
                    maybe_shared.update(dict.fromkeys([new.content.ref, root], self._site))
