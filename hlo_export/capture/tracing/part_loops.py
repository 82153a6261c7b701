"""A loop over the parts of a split, whose number is a size.

The body runs on one part whose length is a Dim: once for each outcome of its tests, and at least twice. If
each of these rounds adds the same values to some empty lists and leaves nothing else behind, so does every
round of the real loop. Then `lowering.passes.packing` makes a graph for all the parts at once.
"""

from __future__ import annotations

import inspect
import types
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from hlo_export.capture.snapshot import Snapshot
from hlo_export.capture.tracing.call_log import name_of_code
from hlo_export.capture.tracing.guards import Guard
from hlo_export.capture.tracing.parts import Packed
from hlo_export.capture.tracing.path import copy_fields
from hlo_export.capture.tracing.tensors import Traced
from hlo_export.capture.tracing.watcher import paused
from lowering.aten.internals import SYMBOLIC_NUMBERS
from lowering.aten.refs import Ref, leaves_of
from lowering.ir import Graph, Tensor
from lowering.passes.packing import NotPackable, Packer
from shape_inference import DimRange

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer

_MOST_ROUNDS = 8
_LOOP_ITERATOR = ".0"  # a comprehension's argument, up to Python 3.11


class _Stale:
    """The content of a tensor that a round has left in a variable."""

    def __init__(self, packed: Packed) -> None:
        self._packed = packed

    def __getattr__(self, name: str) -> NoReturn:
        self._packed.read()


class PartLoop:
    def __init__(self, parts: Sequence[Packed], frame: types.FrameType) -> None:
        self.first = parts[0]
        self._tracer: Tracer = self.first.tracer
        self._parts, self._frame = parts, frame
        self._graph = Graph()
        self._lists: list[list[Any]] = []  # that the rounds add to
        self._added: list[tuple[int, Tensor]] = []  # in this round, by the list's id

    def rounds(self) -> Iterator[list[Traced]]:
        """Yield the loop's items for each round that is traced."""
        tracer, b, first = self._tracer, self._tracer.b, self.first
        is_suspended = self._frame.f_code.co_flags & inspect.CO_GENERATOR
        are_parts = first.lengths is not None and all(each.lengths is first.lengths for each in self._parts)
        if is_suspended or b.in_region or not are_parts:
            first.read()
        total = first.value.shape[first.axis]
        dim = DimRange(b.sizes.fresh_name("part"), 0, b.sizes.upper_bound(total), None, total)
        length = b.sizes.declare(dim)
        tracer.exploration.unlogged.add(name_of_code(self._frame.f_code))
        b.part_loop = self
        self._started_at = tracer.tick()
        self._before = self._variables()
        with paused():
            self._snapshot = Snapshot(
                dict(self._before), within=tracer.session.snapshot, with_libraries=False
            )
        with b.inside(self._graph):
            for each in self._parts:
                shape = [length if axis == each.axis else n for axis, n in enumerate(each.value.shape)]
                b.parameter(each.value.element, shape)
            yield from self._traced_rounds()
        with paused():
            self._fill_lists(Packer(b, dim.name, first.lengths, total))  # type: ignore[arg-type]
        b.part_loop = None

    def _traced_rounds(self) -> Iterator[list[Traced]]:
        tracer, b = self._tracer, self._tracer.b
        outer, faults = b.progress, len(tracer.memory.faults)
        prefixes: list[Sequence[Guard]] = [()]
        outcomes: list[list[Any]] = []
        while prefixes or len(outcomes) < 2:
            prefix = prefixes.pop() if prefixes else ()
            b.progress, self._added = copy_fields(outer), []
            b.start_scope(prefix)
            yield [tracer.wrap(Ref(x), graph=b.main) for x in self._graph.parameters]
            guards = b.progress.guards
            prefixes += [[*guards[:i], guards[i].flipped()] for i in range(len(prefix), len(guards))]
            with paused():
                outcomes.append(self._left_by_round())
            is_same = len(outcomes[0]) == len(outcomes[-1]) and all(map(_is_same, outcomes[0], outcomes[-1]))
            is_clean = b.progress.constraints == outer.constraints and len(tracer.memory.faults) == faults
            if not (is_same and is_clean) or len(outcomes) > _MOST_ROUNDS:
                self.first.read()
        b.progress = outer

    def _variables(self) -> dict[str, Any]:
        return {name: value for name, value in self._frame.f_locals.items() if name != _LOOP_ITERATOR}

    def _left_by_round(self) -> list[Any]:
        """Return all that the next round could see of this one. Its tensors are put out of use."""
        for each in self._lists:
            each.clear()
        if self._snapshot.changed_places() != []:
            self.first.read()
        for each in self._lists:
            each.append(self.first)  # whose length is not known
        left: list[Any] = leaves_of(self._added)
        for name, value in self._variables().items():
            if name in self._before and value is self._before[name]:
                continue
            for leaf in leaves_of(value):
                if isinstance(leaf, SYMBOLIC_NUMBERS):
                    self.first.read()
                if not isinstance(leaf, Traced):
                    left.append(leaf)
                elif type(leaf.content) is not _Stale:
                    if leaf.content.created_at < self._started_at:
                        left.append(leaf)
                    else:
                        leaf.content = _Stale(self.first)  # type: ignore[assignment]
        return left

    def adding(self, items: list[Any], value: Any, frame: types.FrameType | None = None) -> Any:
        """Return what to append to `items` in place of `value`. `frame` is that of a comprehension."""
        if frame is not self._frame and not self._snapshot.has(items):
            return value
        if not any(each is items for each in self._lists):
            self._lists.append(items)
            if items:
                self.first.read()
        if not isinstance(value, Traced) or id(items) in dict(self._added):
            self.first.read()
        self._added.append((id(items), self._tracer.read(value)))
        return self.first

    def _fill_lists(self, packer: Packer) -> None:
        first, added = self.first, dict(self._added)
        self._graph.results = [added[id(each)] for each in self._lists]
        self._graph.prune()
        sources = [ref for each in self._parts for ref in each.sources]
        try:
            values = packer.pack(self._graph, [each.value for each in self._parts])
            for items, old, new in zip(self._lists, self._graph.results, values, strict=True):
                if len(axes := packer.axes(old.shape)) > 1:
                    raise NotPackable
                lengths = packer.lengths_along(old.shape[axes[0]]) if axes else None
                value = new if axes else packer.as_rows(old, new)
                items[:] = [Packed(self._tracer, first.lines, value, lengths, sum(axes), sources)]
        except NotPackable:
            first.read()


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in (int, float, str) and a == b)
