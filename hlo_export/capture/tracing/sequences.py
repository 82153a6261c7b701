"""Sequences whose length is a size: ranges, the rows of a tensor, and what `zip` and the like make of those.

A `for` over one may become a loop in the graph. Any other use gets a path for each length.
"""

from __future__ import annotations

import dataclasses
import dis
import functools
import operator
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from hlo_export.capture.tracing.flow import key_of
from hlo_export.capture.tracing.frames import is_model_file
from hlo_export.capture.tracing.numbers import Int, plain
from hlo_export.capture.tracing.rows import Rows, item_of, length_of, read_rows, rows_of
from hlo_export.capture.tracing.signals import Retrace
from hlo_export.capture.tracing.tensors import Traced
from hlo_export.capture.tracing.watcher import paused
from lowering.aten.refs import Ref
from lowering.aten.registry import aten
from lowering.ir import Tensor
from shape_inference import Size, all_of, ceildiv, eq, le, maximum, minimum

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer

SKIP: Any = object()  # in place of an item, for a round that does not run

_OF_FIXED_LENGTH = (tuple, torch.nn.ModuleList, torch.nn.ParameterList, torch.nn.Sequential)
_FEW_LENGTHS = 2  # up to which a path for each is simpler than a loop
_MOST_CANDIDATES = 32
_FIND_POSITIONS = (
    aten.nonzero.default,
    aten.argwhere.default,
    aten.nonzero_numpy.default,
    aten.where.default,
)
_KEEP_ORDER = ("flatten", "squeeze", "view", "reshape")


def varies(tracer: Tracer, count: Size) -> bool:
    """Whether a sequence of this length is worth keeping symbolic."""
    if isinstance(count, int) or not tracer.can_join():
        return False
    with paused():
        return tracer.b.domain.values(count, _FEW_LENGTHS) is None


@dataclasses.dataclass
class Items:
    tracer: Tracer
    count: Size
    at: Callable[[Size], Any]
    lists: Sequence[tuple[Any, Sequence[Any]]] = ()  # that they come from, each with a copy
    # If the items are some of a few known ones: for each of those, what gives it, or else `SKIP`.
    candidates: Sequence[Callable[[], Any]] = ()
    splits: Sequence[Rows] = ()  # if an item is made only of parts with one length
    of_parts: Callable[[Iterator[Traced]], Any] = next  # and how

    def mapped(self, at: Callable[[Size], Any]) -> Items:
        return Items(self.tracer, self.count, at, self.lists)

    def confirm_lists(self) -> None:
        """A list that changes while it is read must be a real one."""
        for now, before in self.lists:
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                read_rows(before)

    def one_by_one(self) -> Iterator[Any]:
        for _, entries in self.lists:  # they would need a path for each length anyway
            read_rows(entries)
        for i in range(self.tracer.b.static(self.count, "")):
            with paused():
                item = self.at(i)
            yield item


class Rounds:
    """An iterator over `Items`. `statements.py` may take them over, and then says what it hands out."""

    def __init__(self, items: Items) -> None:
        self.items = items
        self._rest: Iterator[Any] | None = None

    @property
    def is_new(self) -> bool:
        return self._rest is None

    def hand_out(self, items: Iterable[Any]) -> None:
        self._rest = iter(items)

    def __iter__(self) -> Rounds:
        return self

    def __next__(self) -> Any:
        if self._rest is None:
            frame = sys._getframe(1)
            is_for = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "FOR_ITER"
            keys = [key_of(frame.f_code)] if is_for and is_model_file(frame.f_code.co_filename) else []
            with paused():
                if self.items.tracer.patches.add_points(keys):
                    raise Retrace
            self._rest = self.items.one_by_one()
        return next(self._rest)


class Range:
    """To the model it is a `range`."""

    def __init__(self, tracer: Tracer, start: Any, stop: Any, step: Any) -> None:
        self.start, self.stop, self.step = start, stop, step
        first, end, stride = map(tracer.lowered, (start, stop, step))
        count = ceildiv(end - first, stride) if step > 0 else ceildiv(first - end, -stride)
        self.items = Items(
            tracer, tracer.b.sizes.simplify(maximum(count, 0)), lambda i: tracer.number(first + stride * i)
        )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return range

    @property
    def length(self) -> Any:
        return self.items.tracer.number(self.items.count)

    def plain(self) -> range:
        return range(plain(self.start), plain(self.stop), plain(self.step))

    def as_vector(self) -> Tensor:
        tracer = self.items.tracer
        positions = tracer.b.iota([self.items.count], dtype=torch.int64)
        return positions * tracer.lowered(self.step) + tracer.lowered(self.start)

    def as_rows(self, site: Hashable) -> Rows:
        return Rows(
            self.items.tracer, site, self.items.count, self.items.at, self.as_vector, are_numbers=True
        )

    def __iter__(self) -> Rounds:
        return Rounds(self.items)

    def __reversed__(self) -> Rounds:
        return Rounds(_reversed(self.items))

    def __len__(self) -> int:
        return plain(self.length)

    def __bool__(self) -> bool:
        return bool(self.length > 0)

    def __getitem__(self, key: Any) -> Any:
        if type(key) is slice and (key.start, key.stop, key.step) == (None, None, -1):
            last = self.start + (self.length - 1) * self.step
            return Range(self.items.tracer, last, self.start - self.step, -self.step)
        return self.plain()[key]

    def __contains__(self, value: Any) -> bool:
        if type(value) not in (int, Int):
            return value in self.plain()
        steps, rest = divmod(value - self.start, self.step)
        return bool(0 <= steps < self.length and rest == 0)

    def __eq__(self, other: object) -> bool:
        return self.plain() == (other.plain() if type(other) is Range else other)

    def __hash__(self) -> int:
        return hash(self.plain())

    def __repr__(self) -> str:
        return f"range({self.start}, {self.stop}{'' if self.step == 1 else f', {self.step}'})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)

    def __getattr__(self, name: str) -> Any:
        if name not in ("index", "count"):
            raise AttributeError(f"'range' object has no attribute {name!r}")
        return getattr(self.plain(), name)


def _reversed(items: Items) -> Items:
    return items.mapped(lambda i: items.at(items.count - 1 - i))


def _count_of(tracer: Tracer, value: Any) -> Size | None:
    """Return the length of a sequence that can be read at a symbolic position, or None for anything else."""
    kind = type(value)
    if kind is Range or (kind is Rounds and value.is_new):
        return value.items.count
    if kind is range:
        return len(value)
    if kind is Traced:
        return next(iter(value.content.step.shape), None)
    return length_of(value)


def _items_of(tracer: Tracer, value: Any) -> Items:
    """Start to iterate over what `_count_of` has a length for."""
    if type(value) is range:
        return Range(tracer, value.start, value.stop, value.step).items
    if type(value) is Rounds:
        value.hand_out(_taken_over(tracer))
    if type(value) in (Range, Rounds):
        return value.items
    if type(value) is Traced:
        rows = rows_of(tracer, None, value, 0)
        tracer.log_any("unbind")
        return Items(tracer, rows.count, rows.at, candidates=_true_positions(tracer, value))
    entries = list(value)
    at = functools.partial(item_of, tracer, entries)
    splits = entries if len(entries) == 1 and entries[0].source is not None else ()
    return Items(tracer, _count_of(tracer, value), at, [(value, entries)], splits=splits)


def _true_positions(tracer: Tracer, x: Traced) -> list[Callable[[], Any]]:
    """Return the `Items.candidates` of `mask.nonzero()` for a short mask, as of the experts in use."""
    step, shape = x.content.step, x.content.step.shape[1:]
    while step.op is not None and step.op.overloadpacket.__name__ in _KEEP_ORDER:
        step = step.sources[0]
    if step.op not in _FIND_POSITIONS or x.content.ref.written or any(size != 1 for size in shape):
        return []
    count, *others = step.sources[0].shape or [0]
    if others or not isinstance(count, int) or count > _MOST_CANDIDATES:
        return []
    b, positions = tracer.b, tracer.read(x)

    def item(position: int) -> Any:
        if not b.branch(b.reduce(b.eq(positions, position), "or", range(positions.rank))):
            return SKIP
        return tracer.apply(aten.full.default, shape, position, dtype=torch.int64, device=x.device)

    return [functools.partial(item, position) for position in range(count)]


def _taken_over(tracer: Tracer) -> Iterator[Any]:
    raise tracer.b.refusal("two loops share an iterator over a size", "make a list of its items first")
    yield


def _are_symbolic(tracer: Tracer, *sources: Any) -> bool:
    counts = [_count_of(tracer, each) for each in sources]
    iterators = [each for each in sources if type(each) is Rounds]
    if not counts or None in counts or len(set(iterators)) < len(iterators):
        return False
    return any(type(each) in (list, tuple) for each in sources) or varies(
        tracer, functools.reduce(minimum, counts)
    )


def as_index(tracer: Tracer, key: Any) -> Any:
    """Return an index without ranges, whose length PyTorch would ask for before any mode is called."""
    if type(key) is tuple and Range in map(type, key):
        return tuple(as_index(tracer, part) for part in key)
    if type(key) is not Range:
        return key
    with paused():
        return tracer.wrap(Ref(key.as_vector()))


def iterable(tracer: Tracer, value: Any) -> Any:
    """Return what a `for` iterates over in place of `value`."""
    may_be = type(value) is Traced or (tracer.has_rows and type(value) in (list, tuple))
    if may_be and _are_symbolic(tracer, value):
        with paused():
            return Rounds(_items_of(tracer, value))
    return value


# Python's functions. Each returns NotImplemented if the original will do.


def range_of(tracer: Tracer, *bounds: Any) -> Any:
    ends = [x.item() if type(x) is Traced and _is_index(x) else x for x in bounds]
    if len(ends) > 3 or Int not in map(type, ends[:2]):
        return NotImplemented
    start, stop, step = (0, *ends, 1) if len(ends) == 1 else (*ends, 1)[:3]
    start, stop = (x if type(x) is Int else operator.index(x) for x in (start, stop))
    if type(step) is Int and tracer.b.domain.proves(le(1, step.size)):  # only the count need be a number
        return Range(tracer, start, stop, step)
    if (step := operator.index(plain(step))) == 0:
        return NotImplemented
    numbers = Range(tracer, start, stop, step)
    if varies(tracer, numbers.items.count) or isinstance(numbers.items.count, int):
        return numbers
    return NotImplemented


def _is_index(x: Traced) -> bool:
    return (
        not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool) and x.content.step.count == 1
    )


def enumerated(tracer: Tracer, iterable: Any, start: Any = 0) -> Any:
    if type(start) not in (int, Int) or not _are_symbolic(tracer, iterable):
        return NotImplemented
    items = _items_of(tracer, iterable)
    return Rounds(items.mapped(lambda i: (start + tracer.number(i), items.at(i))))


def zipped(tracer: Tracer, *sources: Any, strict: bool = False) -> Any:
    if not _are_symbolic(tracer, *sources):
        return NotImplemented if strict else _zipped_with_plain(tracer, sources)
    counts = [_count_of(tracer, each) for each in sources]
    if strict and not tracer.b.decide(all_of(*(eq(counts[0], each) for each in counts))):
        return NotImplemented
    parts = [_items_of(tracer, each) for each in sources]
    count = tracer.b.sizes.simplify(functools.reduce(minimum, counts))
    lists = [each for part in parts for each in part.lists]
    items = Items(tracer, count, lambda i: tuple(part.at(i) for part in parts), lists)
    splits: list[Any] = [each for part in parts for each in part.splits]
    if all(part.splits for part in parts) and len({each.lengths() for each in splits}) == 1:
        items.splits = splits
        items.of_parts = lambda given: tuple(part.of_parts(given) for part in parts)
    return Rounds(items)


def _zipped_with_plain(tracer: Tracer, sources: Sequence[Any]) -> Any:
    """A list of layers ends the `zip`, so only that many rows of a tensor need a path each."""
    lengths = [len(each) for each in sources if type(each) in _OF_FIXED_LENGTH and length_of(each) is None]
    are_rows = [type(each) is Traced and _are_symbolic(tracer, each) for each in sources]
    if not lengths or not any(are_rows):
        return NotImplemented

    def first_rows(x: Traced) -> Iterator[Any]:
        items = _items_of(tracer, x)
        count = tracer.b.sizes.simplify(minimum(items.count, min(lengths)))
        return dataclasses.replace(items, count=count).one_by_one()

    pairs = zip(sources, are_rows, strict=True)
    return zip(*(first_rows(each) if is_rows else each for each, is_rows in pairs), strict=False)


def in_reverse(tracer: Tracer, source: Any, /) -> Any:
    if type(source) not in (list, tuple) or not _are_symbolic(tracer, source):
        return NotImplemented
    return Rounds(_reversed(_items_of(tracer, source)))
