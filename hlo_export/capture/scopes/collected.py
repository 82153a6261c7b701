"""The lists to which the rounds of a loop add items. What one round adds is a row of a stack."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from hlo_export.capture.scopes.carried import Carried, Differs, Loop, Slot
from hlo_export.capture.scopes.scope import is_same
from hlo_export.capture.tracing.history import Step
from hlo_export.capture.tracing.number_base import kind_of
from hlo_export.capture.tracing.numbers import Int
from hlo_export.capture.tracing.parts import numbers_of
from hlo_export.capture.tracing.rows import (
    Rows,
    are_alike,
    end_to_end,
    on_first_axis,
    reversed_entries,
    rows_of,
)
from hlo_export.capture.tracing.tensors import Traced
from lowering.aten.internals import pytree
from lowering.aten.refs import Ref
from lowering.aten.registry import aten
from lowering.ir import Tensor
from shape_inference import DimRange, Shape, Size, any_of, eq, names_in

_NUMBERS = {int: torch.int64, float: torch.float32}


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


class _Growing(Carried):
    def __init__(self, old: Sequence[Any], at_end: bool) -> None:
        self._old = old
        self._at_end = at_end

    def _holding(self, rows: Rows) -> Any:
        entries = [*self._old, rows] if self._at_end else [rows.reversed(), *self._old]
        self._entries = tuple(entries)
        return type(self._old)(entries)  # type: ignore[call-arg]

    def _added(self, new: Any) -> Sequence[Any]:
        """Return the entries that a round has added, in the order in which it did."""
        order = 1 if self._at_end else -1
        if type(new) is not type(self._old) or len(new) < len(self._entries):
            raise Differs
        if not all(map(is_same, self._entries[::order], new[::order])):
            raise Differs
        return (new if self._at_end else reversed_entries(new))[len(self._entries) :]


class _Ragged:
    """The rows of a stack, whose sizes differ along one axis."""

    def __init__(self, loop: Loop, shape: Shape, axis: int) -> None:
        self.axis = axis
        self._length = shape[axis]
        self.lengths = loop.slot(None, torch.int32, ())
        self.lengths.result = loop.tracer.b.size(self._length, torch.int32)

    def concatenated(self, loop: Loop, stack: Tensor) -> Tensor:
        """Return the rows end to end, without their padding."""
        tracer, b = loop.tracer, loop.tracer.b
        axis, length, room = self.axis, self._length, stack.shape[self.axis + 1]
        is_last = eq(loop.counter, loop.end - 1)
        if loop.is_by_number(length) and loop.sizes.proves(any_of(is_last, eq(length, room))):
            total = room * (loop.count - 1) + loop.in_round(length, loop.count - 1)
            return b.slice_axis(end_to_end(tracer, stack, axis), axis, 0, total)
        is_true = b.iota([loop.count, room], 1) < b.unsqueeze(self.lengths.final, 1)
        rows, mask = (tracer.wrap(Ref(x)) for x in (b.move_axis(stack, axis + 1, 1), is_true))
        return b.move_axis(tracer.read(tracer.apply(aten.index.Tensor, rows, [mask])), 0, axis)


class Gathered(_Growing):
    """A round adds any number of like tensors, as one with an inner loop or a test does."""

    def load(self, loop: Loop) -> Any:
        b = loop.tracer.b
        self._count = loop.slot(lambda: b.constant(0, torch.int64), torch.int64, ())
        self._earlier = b.bind_size(self._count.parameter, DimRange(b.sizes.fresh_name("earlier"), 0, None))
        return self._holding(Rows(loop.tracer, loop.site, self._earlier))

    def store(self, loop: Loop, new: Any) -> None:
        tracer, b = loop.tracer, loop.tracer.b
        added = self._added(new)
        if not added or not all(isinstance(x, torch.Tensor | Rows) for x in added):
            raise Differs
        self._tensors = [loop.hand_on(x, x.dtype) for x in added if type(x) is not Rows]
        parts = on_first_axis(tracer, added)
        if not are_alike(tracer, parts, 0) or not names_in(*parts[0].shape[1:]) <= loop.outer_dims:
            raise Differs
        rows = b.concatenate(parts, 0)
        self._count.result = b.size(self._earlier + rows.shape[0])
        self._stack = loop.slot(None, rows.dtype, ())
        self._stack.result = rows
        self._rows = _Ragged(loop, rows.shape, 0)

    def final(self, loop: Loop) -> Any:
        tracer = loop.tracer
        value = self._rows.concatenated(loop, self._stack.final)
        stack = tracer.wrap(Ref(value), Step(value.dtype, value.shape, joined_by=loop.site))
        tracer.memory.maybe_shared[stack.content.ref] = loop.site
        loop.outputs.append((self._tensors, stack))
        return self._holding(rows_of(tracer, loop.site, stack))


class Collected(_Growing):
    """Each round adds one item, which may be a number, a tensor or a tuple of those."""

    def __init__(self, old: Sequence[Any], at_end: bool, item: Any) -> None:
        super().__init__(old, at_end)
        self._example, self._spec = pytree.tree_flatten(item, is_leaf=lambda x: isinstance(x, list | dict))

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
        return self._holding(earlier)

    def store(self, loop: Loop, new: Any) -> None:
        if len(added := self._added(new)) != 1:
            raise Differs
        self._leaves, spec = pytree.tree_flatten(added[0], is_leaf=lambda x: isinstance(x, list | dict))
        if spec != self._spec:
            raise Differs
        self._numbers: Slot | None = None
        self._ragged: _Ragged | None = None
        if not self._columns and (dtype := _NUMBERS.get(kind_of(added[0]))):
            self._numbers = loop.slot(None, dtype, ())
            self._numbers.result = loop.tracer.b.tensor(loop.tracer.lowered(added[0]), dtype)
            return
        for i, (x, example) in enumerate(zip(self._leaves, self._example, strict=True)):
            if i in self._columns:
                self._store_row(loop, self._columns[i], x)
            elif not (loop.is_by_number(x.size) if type(x) is Int else is_same(x, example)):
                raise Differs

    def _store_row(self, loop: Loop, column: _Column, x: Any) -> None:
        x = loop.hand_on(x, column.like.dtype)
        if self._is_read:
            loop.confirm(x.content.step.shape, column.shape)
        column.like, column.shape = x, x.content.step.shape
        column.slot.result = loop.tracer.read(x)
        axes = [axis for axis, size in enumerate(column.shape) if not names_in(size) <= loop.outer_dims]
        if len(axes) == 1 and self._spec.is_leaf():
            self._ragged = _Ragged(loop, column.shape, axes[0])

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
        if isinstance(leaves := pytree.tree_unflatten(self._leaves, self._spec), tuple):
            is_flat = len(leaves) == len(columns) == len(self._leaves) and all(map(torch.is_tensor, leaves))
            if is_flat and all(names_in(*each.shape) <= loop.outer_dims for each in columns.values()):
                rows.columns = [rows_of(loop.tracer, loop.site, each.stack) for each in columns.values()]  # type: ignore[arg-type]
        elif self._numbers is not None:
            rows = self._rows_of_numbers(loop, self._numbers.final, rows)
        elif self._spec.is_leaf() and columns:
            stack = functools.partial(loop.tracer.read, columns[0].stack)  # type: ignore[arg-type]
            if ragged := self._ragged:
                rows.concatenated = ragged.axis, lambda: ragged.concatenated(loop, stack())
                rows.lengths = lambda: ragged.lengths.final
            elif names_in(*columns[0].shape) <= loop.outer_dims:
                rows.stacked = stack
        return self._holding(rows)

    def _rows_of_numbers(self, loop: Loop, vector: Tensor, by_formula: Rows) -> Rows:
        (number,) = self._leaves
        if type(number) is Int and not loop.is_by_number(number.size):
            return numbers_of(loop.tracer, loop.site, vector)
        item = None if isinstance(number, torch.SymFloat) else by_formula.item
        return Rows(loop.tracer, loop.site, loop.count, item, lambda: vector, are_numbers=True)
