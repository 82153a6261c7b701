"""A loop over the parts of a split, as ops on all the parts at once.

A round runs on a part whose length is a Dim. If it only adds a tensor to some lists, whatever those hold, so
does every round, and `lowering.passes.packing` can make one graph for all.
"""

from collections.abc import Generator, Hashable, Sequence
from typing import Any

from hlo_export.capture.places import Place
from hlo_export.capture.scopes.carried import Differs
from hlo_export.capture.scopes.loops import graph_of_round, one_round, rolled
from hlo_export.capture.scopes.scope import Ending, Runs, Scope, is_same
from hlo_export.capture.tracing.call_log import Repeat
from hlo_export.capture.tracing.parts import parts_of
from hlo_export.capture.tracing.rows import Rows, rows_of
from hlo_export.capture.tracing.sequences import Items
from hlo_export.capture.tracing.signals import CannotJoin
from hlo_export.capture.tracing.tensors import Traced
from hlo_export.capture.tracing.tracer import Tracer
from hlo_export.errors import ExportError
from lowering.aten.internals import outside_modes
from lowering.aten.refs import Ref
from lowering.ir import INT64, Tensor
from lowering.passes.packing import NotPackable, Packer
from shape_inference import DimRange, Size, names_in


def packed(tracer: Tracer, site: Hashable, items: Items, reach: Any) -> Runs:
    """As `rolled`, to which it leaves a loop that cannot be packed."""
    before = Scope(tracer, site, reach)
    try:
        return (yield from _PartLoop(tracer, site, items, reach, before).run())
    except (Differs, ExportError):
        before.undo()
    return (yield from rolled(tracer, site, items, reach))


class _PartLoop:
    def __init__(self, tracer: Tracer, site: Hashable, items: Items, reach: Any, before: Scope) -> None:
        self._tracer = tracer
        self._site = site
        self._items = items
        self._reach = reach
        self._before = before
        splits: Any = items.splits
        self._axes = [each.concatenated[0] for each in splits]
        self._lengths: Tensor = splits[0].lengths()
        self._sources: list[Traced] = [each.source for each in splits]
        self._total = self._sources[0].content.step.shape[self._axes[0]]

    def run(self) -> Runs:
        tracer, b = self._tracer, self._tracer.b
        logged, constraints = len(b.progress.log), len(b.progress.constraints)
        places = yield from self._round([])
        if places is not None:
            self._before.undo()
            again = yield from self._round(places)
        if b.probe is not None or places is None:
            return Ending(error=b.probe)
        if again != places or len(b.progress.constraints) > constraints:
            raise Differs
        added = [place.get()[-1] for place in places]
        graph, outer = graph_of_round(b, self._first_op, self._parts, list(map(tracer.read, added)))
        sizes = [
            n for op in graph.walk() for shape in (*op.sizes, *(x.shape for x in op.results)) for n in shape
        ]
        if self._earlier in names_in(*sizes) or any(op.name == "bind_size" for op in graph.ops):
            raise Differs
        log, maybe_shared = b.progress.log[logged:], set(tracer.memory.maybe_shared)
        self._before.undo()
        b.progress.log.append(Repeat(log, end=self._items.count))
        packer = Packer(b, self._length, self._lengths, self._total)
        values = packer.inline(graph, [*outer, *map(tracer.read, self._sources)])
        with outside_modes():
            results = [self._result(packer, *pair) for pair in zip(graph.results, values, strict=True)]
            self._before.note_sharing([([x], new) for x, (new, _) in zip(added, results, strict=True)])
        if any(x.content.ref.root in maybe_shared for x in added):  # it may be a view of a part
            tracer.memory.maybe_shared.update((x.content.ref.root, self._site) for x in self._sources)
        for place, (_, rows) in zip(places, results, strict=True):
            place.put([*place.get(), rows])
        return Ending()

    def _unknown_size(self, name: str, most: Size) -> tuple[str, Size]:
        b = self._tracer.b
        dim = DimRange(b.sizes.fresh_name(name), 0, b.sizes.upper_bound(most), None, most)
        return dim.name, b.bind_size(b.parameter(INT64, ()), dim)

    def _round(self, lists: Sequence[Place]) -> Generator[Any, Ending, list[Place] | None]:
        """Trace a round after which `lists` hold unknown items. Return those that it adds to."""
        tracer, b = self._tracer, self._tracer.b
        self._length, length = self._unknown_size("part", self._total)
        self._earlier, earlier = self._unknown_size("earlier", self._items.count)
        self._parts = [
            b.parameter(x.dtype, [length if i == axis else n for i, n in enumerate(x.content.step.shape)])
            for x, axis in zip(self._sources, self._axes, strict=True)
        ]
        self._first_op = len(b.main.ops)
        parts = [tracer.wrap(Ref(x), device=self._sources[0].device) for x in self._parts]
        tracer.memory.maybe_shared.update((x.content.ref, self._site) for x in parts)
        for place in lists:
            place.put([*place.get(), Rows(tracer, self._site, earlier)])
        scope = Scope(tracer, self._site, self._reach)
        ending = yield from one_round(
            scope, self._site, self._items, lambda: self._items.of_parts(iter(parts))
        )
        if b.probe is not None:
            return None
        if not scope.note_changes():
            raise CannotJoin(self._site)
        if ending.error or scope.written:
            raise Differs
        for place in scope.places:
            old, new = scope.snapshot.before(place), place.get()
            if not place.is_contents or len(new) != len(old) + 1 or type(new[-1]) is not Traced:
                raise Differs
            if not all(map(is_same, old, new)) or len(vars(new[-1])) > 1:
                raise Differs
        return scope.places

    def _result(self, packer: Packer, old: Tensor, new: Tensor) -> tuple[Traced, Rows]:
        tracer, axes = self._tracer, packer.axes(old.shape)
        if len(axes) > 1:
            raise NotPackable
        x = tracer.wrap(Ref(new if axes else packer.as_rows(old, new)), device=self._sources[0].device)
        tracer.memory.maybe_shared[x.content.ref] = self._site  # its layout is not that of the true items
        if not axes:
            return x, rows_of(tracer, self._site, x)
        return x, parts_of(tracer, self._site, x, axes[0], packer.lengths_along(old.shape[axes[0]]))
