"""A list to which each round of a loop adds one item. Each tensor in the item is a row of a stack."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from hlo_export.capture.carried import Carried, Differs, Loop, Slot
from hlo_export.capture.scopes import is_same
from hlo_export.capture.tracing.numbers import Int
from hlo_export.capture.tracing.rows import Rows, end_to_end
from hlo_export.capture.tracing.tensors import Traced
from lowering.aten.internals import pytree
from lowering.aten.refs import Ref
from lowering.aten.registry import aten
from lowering.ir import Tensor
from shape_inference import Shape, Size, any_of, eq, names_in


@dataclasses.dataclass
class _Column:
    """One tensor of each item."""

    like: Traced
    shape: Shape  # in the round `Loop.counter`
    slot: Slot
    stack: Traced | None = None

    def at(self, loop: Loop, position: Size) -> Traced:
        tracer = loop.tracer
        x = tracer.apply(aten.select.int, self.stack, 0, tracer.number(position))
        for axis, size in enumerate(self.shape):
            if loop.counter.name in names_in(size):
                x = tracer.apply(
                    aten.narrow.default, x, axis, 0, tracer.number(loop.in_round(size, position))
                )
        return x


class Collected(Carried):
    def __init__(self, old: Sequence[Any], at_end: bool, item: Any) -> None:
        self._old = old
        self._at_end = at_end
        self._example, self._spec = pytree.tree_flatten(item, is_leaf=lambda x: isinstance(x, list | dict))

    def _holding(self, rows: Rows) -> Any:
        entries = [*self._old, rows] if self._at_end else [rows.reversed(), *self._old]
        return type(self._old)(entries)  # type: ignore[call-arg]

    def load(self, loop: Loop) -> Any:
        """The earlier items have the example's shapes, which `store` confirms if the round reads one."""
        tracer = loop.tracer
        self._columns: dict[int, _Column] = {}
        self._is_read = False
        is_readable = True
        for i, x in enumerate(self._example):
            if not isinstance(x, torch.Tensor):
                is_readable = False
                continue
            x = tracer.traced(x)
            shape = x.content.step.shape
            if not names_in(*shape) <= loop.outer_dims:
                is_readable, shape = False, ()
            column = self._columns[i] = _Column(x, shape, loop.slot(None, x.dtype, (loop.count, *shape)))
            column.stack = loop.wrap(column.slot.parameter, x, is_dense=False)
            tracer.memory.maybe_shared[column.stack.content.ref] = loop.site

        def item(position: Size) -> Any:
            self._is_read = True
            return pytree.tree_unflatten(
                [each.at(loop, position) for each in self._columns.values()], self._spec
            )

        def stacked() -> Tensor:
            self._is_read = True
            return tracer.b.slice_axis(self._columns[0].slot.parameter, 0, 0, loop.done)

        is_stackable = is_readable and self._spec.is_leaf()
        earlier = Rows(
            tracer, loop.site, loop.done, item if is_readable else None, stacked if is_stackable else None
        )
        self._loaded = tuple(loaded := self._holding(earlier))
        return loaded

    def store(self, loop: Loop, new: Any) -> None:
        if type(new) is not type(self._old) or len(new) != len(self._loaded) + 1:
            raise Differs
        kept, item = (new[:-1], new[-1]) if self._at_end else (new[1:], new[0])
        self._leaves, spec = pytree.tree_flatten(item, is_leaf=lambda x: isinstance(x, list | dict))
        if spec != self._spec or not all(map(is_same, self._loaded, kept)):
            raise Differs
        for i, (x, example) in enumerate(zip(self._leaves, self._example, strict=True)):
            if i in self._columns:
                self._store_row(loop, self._columns[i], x)
            elif not (loop.is_by_number(x.size) if type(x) is Int else is_same(x, example)):
                raise Differs

    def _store_row(self, loop: Loop, column: _Column, x: Any) -> None:
        b = loop.tracer.b
        x = loop.hand_on(x, column.like.dtype)
        if self._is_read:
            loop.confirm(x.content.step.shape, column.shape)
        column.like, column.shape = x, x.content.step.shape
        column.slot.result = loop.tracer.read(x)
        ragged = [axis for axis, size in enumerate(column.shape) if not names_in(size) <= loop.outer_dims]
        self._ragged = ragged
        if len(ragged) == 1 and self._spec.is_leaf():
            self._lengths = loop.slot(None, torch.int32, ())
            self._lengths.result = b.size(column.shape[ragged[0]], torch.int32)

    def final(self, loop: Loop) -> Any:
        columns = self._columns
        for column in columns.values():
            column.stack = loop.wrap(column.slot.final, column.like, column.like.content.step.is_dense)
            loop.outputs.append(([column.like], column.stack))

        def item(position: Size) -> Any:
            leaves = list(self._leaves)
            for i, x in enumerate(leaves):
                if i in columns:
                    leaves[i] = columns[i].at(loop, position)
                elif type(x) is Int:
                    leaves[i] = loop.tracer.number(loop.in_round(x.size, position))
            return pytree.tree_unflatten(leaves, self._spec)

        is_readable = all(loop.is_by_number(*column.shape) for column in columns.values())
        rows = Rows(loop.tracer, loop.site, loop.count, item if is_readable else None)
        if self._spec.is_leaf() and columns and not self._ragged:
            rows.stacked = lambda: loop.tracer.read(columns[0].stack)  # type: ignore[arg-type]
        elif self._spec.is_leaf() and columns and len(self._ragged) == 1:
            rows.concatenated = self._ragged[0], lambda: self._concatenated(loop, columns[0], self._ragged[0])
        return self._holding(rows)

    def _concatenated(self, loop: Loop, column: _Column, axis: int) -> Tensor:
        """Return the rows end to end, without their padding along `axis`."""
        tracer, b = loop.tracer, loop.tracer.b
        stack = tracer.read(column.stack)  # type: ignore[arg-type]
        length, room = column.shape[axis], stack.shape[axis + 1]
        if loop.is_by_number(length) and loop.sizes.proves(
            any_of(eq(loop.counter, loop.end - 1), eq(length, room))
        ):
            total = room * (loop.count - 1) + loop.in_round(length, loop.count - 1)
            return b.slice_axis(end_to_end(tracer, stack, axis), axis, 0, total)
        is_true = b.iota([loop.count, room], 1) < b.unsqueeze(self._lengths.final, 1)
        rows, mask = (tracer.wrap(Ref(x)) for x in (b.move_axis(stack, axis + 1, 1), is_true))
        return b.move_axis(tracer.read(tracer.apply(aten.index.Tensor, rows, [mask])), 0, axis)
