"""Lists and tuples whose length is a size. One entry of such a list stands for many items.

The model may index it, slice it, loop over it and pass it to `torch.stack`, `torch.cat` or `sum`. On any
other use the trace starts again, and the list is made item by item, on a path for each length.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from hlo_export.capture.tracing.frames import users_line
from hlo_export.capture.tracing.history import Step
from hlo_export.capture.tracing.provisional import Provisional
from hlo_export.capture.tracing.signals import CannotJoin
from hlo_export.capture.tracing.unknown import Unknown
from hlo_export.capture.tracing.watcher import paused
from hlo_export.interface.nesting import Split
from lowering.aten.internals import outside_modes, pytree
from lowering.aten.refs import Ref
from lowering.aten.registry import aten
from lowering.ir import INT64, Tensor
from shape_inference import Size, all_of, eq, le, lt, maximum, minimum

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tensors import Traced
    from hlo_export.capture.tracing.tracer import Tracer

_FUNCTIONS: dict[str, Callable[..., Any]] = {}

pytree.register_pytree_node(
    Split,
    lambda split: ([split.joined, split.lengths], (split.axis, split.is_tuple)),
    lambda children, context: Split(*children, *context),
)


@dataclasses.dataclass(eq=False, repr=False)
class Rows(Provisional):
    """`count` items. Each way of reading them is None where it is not known."""

    tracer: Tracer
    site: Hashable  # what made it, for `Exploration.unjoinable`
    count: Size
    item: Callable[[Size], Any] | None = None
    stacked: Callable[[], Tensor] | None = None  # along a new first axis
    concatenated: tuple[int, Callable[[], Tensor]] | None = None  # along the axis on which their sizes differ
    lengths: Callable[[], Tensor] | None = None  # along that axis
    source: Traced | None = None  # if they are its parts, by those lengths
    columns: Sequence[Rows] = ()  # if they are tuples, what `zip(*items)` gives
    are_numbers: bool = False  # Python's, in place of tensors

    def __post_init__(self) -> None:
        self.tracer.has_deferred = self.tracer.has_rows = True
        self.tracer.b.provisional_lines.add(self.site)

    def read(self) -> NoReturn:
        raise CannotJoin(self.site)

    def passed_to(self, function: Any, kwargs: Mapping[str, Any], args: Sequence[Any]) -> Any:
        name = getattr(function, "__name__", "")
        if isinstance(owner := getattr(function, "__self__", None), torch.Tensor):
            function, args = getattr(torch.Tensor, name, None), (owner, *args)
        is_torchs = any(function is getattr(each, name, None) for each in (torch, torch.Tensor))
        if not is_torchs or name not in _FUNCTIONS or not self.tracer.can_join():
            self.read()
        if kwargs.keys() - inspect.signature(_FUNCTIONS[name]).parameters.keys():
            self.read()
        with paused(), outside_modes():
            self.tracer.b.location = users_line(f"aten.{name}.default")
            result = _FUNCTIONS[name](self.tracer, *args, **kwargs) if args else NotImplemented
            self.tracer.log_any(name)
        return self.read() if result is NotImplemented else result

    def at(self, position: Size) -> Any:
        return self.item(position) if self.item else self.read()

    def part(self, start: Size, stop: Size) -> list[Any]:
        b, stacked = self.tracer.b, self.stacked
        if isinstance(count := b.sizes.simplify(stop - start), int):
            return [self.at(start + i) for i in range(count)]
        if b.sizes.equal(count, self.count):
            return [self]
        sliced = stacked and (lambda: b.slice_axis(stacked(), 0, start, stop))
        return [
            Rows(
                self.tracer,
                self.site,
                count,
                lambda i: self.at(start + i),
                sliced,
                are_numbers=self.are_numbers,
            )
        ]

    def reversed(self) -> Rows:
        stacked = self.stacked
        flipped = stacked and (lambda: self.tracer.b.reverse(stacked(), [0]))

        def item(position: Size) -> Any:
            return self.at(self.count - 1 - position)

        return Rows(self.tracer, self.site, self.count, item, flipped, are_numbers=self.are_numbers)


def takes_rows(*names: str) -> Callable[[Any], Any]:
    """Register what PyTorch's functions of these names give for such a list. It may be NotImplemented."""

    def register(function: Any) -> Any:
        _FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return register


def rows_of(tracer: Tracer, site: Hashable, x: Traced, axis: int = 0) -> Rows:
    """Return the views that `x.unbind(axis)` gives."""
    x = tracer.apply(aten.alias.default, x)  # which the model cannot give another shape

    def item(position: Size) -> Traced:
        return tracer.apply(aten.select.int, x, axis, tracer.number(position))

    return Rows(
        tracer, site, x.content.step.shape[axis], item, lambda: tracer.b.move_axis(tracer.read(x), axis, 0)
    )


def pieces_of(tracer: Tracer, site: Hashable, x: Traced, axis: int, size: int, count: Size) -> Rows:
    """Return the views that `x.split(size, axis)` gives."""
    x = tracer.apply(aten.alias.default, x)

    def item(position: Size) -> Traced:
        start = tracer.number(position * size)
        return tracer.apply(aten.slice.Tensor, x, axis, start, start + size)

    def lengths() -> Tensor:
        left = x.content.step.shape[axis] - tracer.b.iota([count], dtype=torch.int64) * size
        return tracer.b.clamp(left, 0, size)

    return Rows(tracer, site, count, item, concatenated=(axis, lambda: tracer.read(x)), lengths=lengths)


# The lists that hold them


def _count(entry: Any) -> Size:
    return entry.count if type(entry) is Rows else 1


def length_of(container: Any) -> Size | None:
    """Return the length of a list or a tuple that holds `Rows`, or None for anything else."""
    if type(container) not in (list, tuple) or Rows not in map(type, container):
        return None
    if any(isinstance(x, Unknown) and type(x) is not Rows for x in container):
        return None
    return sum(map(_count, container))


def read_rows(container: Any) -> None:
    for entry in container if type(container) in (list, tuple) else ():
        if type(entry) is Rows:
            entry.read()


def item_of(tracer: Tracer, entries: Sequence[Any], position: Size) -> Any:
    """`position` is in range, and counts from the start."""
    for entry in entries[:-1]:
        if tracer.b.decide(lt(position, _count(entry))):
            break
        position -= _count(entry)
    else:
        entry = entries[-1]
    return entry.at(position) if type(entry) is Rows else entry


def reversed_entries(entries: Sequence[Any]) -> list[Any]:
    return [entry.reversed() if type(entry) is Rows else entry for entry in entries[::-1]]


def subscripted(tracer: Tracer, container: Sequence[Any], key: Any) -> Any:
    """Return `container[key]`."""
    b, length = tracer.b, sum(map(_count, container))

    def from_start(index: Any) -> Size:
        if not isinstance(index, int | torch.SymInt):
            read_rows(container)
        position = tracer.lowered(index)
        return position + length if b.decide(lt(position, 0)) else position

    if type(key) is not slice:
        position = from_start(key)
        b.require_in_python(all_of(le(0, position), lt(position, length)), IndexError("index out of range"))
        return item_of(tracer, container, position)
    if key.start is None and key.stop is None and type(key.step) is int and key.step == -1:
        return type(container)(reversed_entries(container))  # type: ignore[call-arg]
    if key.step is not None:
        read_rows(container)
    start = 0 if key.start is None else from_start(key.start)
    stop = length if key.stop is None else from_start(key.stop)
    found = []
    for entry in container:
        if type(entry) is Rows:
            low = b.sizes.simplify(minimum(maximum(start, 0), entry.count))
            found += entry.part(low, b.sizes.simplify(minimum(maximum(stop, low), entry.count)))
        elif b.decide(all_of(le(start, 0), lt(0, stop))):
            found.append(entry)
        start, stop = start - _count(entry), stop - _count(entry)
    return type(container)(found)  # type: ignore[call-arg]


def _value(tracer: Tracer, entries: Sequence[Any], entry: Any) -> Tensor:
    if not isinstance(entry, torch.Tensor):
        read_rows(entries)
    return tracer.read(entry)


def are_alike(tracer: Tracer, parts: Sequence[Tensor], axis: int) -> bool:
    """Whether the parts are sure to differ only along `axis`. PyTorch would not look at empty `Rows`."""
    if len({(x.element, x.rank) for x in parts}) > 1:
        return False
    pairs = (
        pair for x in parts for i, pair in enumerate(zip(parts[0].shape, x.shape, strict=True)) if i != axis
    )
    return tracer.b.domain.proves(all_of(*(eq(*pair) for pair in pairs)))


def on_first_axis(tracer: Tracer, entries: Sequence[Any]) -> list[Tensor]:
    if any(type(entry) is Rows and entry.are_numbers for entry in entries):
        read_rows(entries)
    return [
        (entry.stacked or entry.read)()
        if type(entry) is Rows
        else tracer.b.unsqueeze(_value(tracer, entries, entry), 0)
        for entry in entries
    ]


def _on_own_axis(tracer: Tracer, entries: Sequence[Any], axis: int) -> list[Tensor]:
    parts = []
    for entry in entries:
        if type(entry) is not Rows:
            parts.append(_value(tracer, entries, entry))
        elif entry.concatenated:
            parts.append(whole := entry.concatenated[1]())
            if axis not in (entry.concatenated[0], entry.concatenated[0] - whole.rank):
                entry.read()
        else:
            (stacked,) = on_first_axis(tracer, [entry])
            if not 1 - stacked.rank <= axis < stacked.rank - 1:
                entry.read()
            parts.append(end_to_end(tracer, stacked, axis % (stacked.rank - 1)))
    return parts


def end_to_end(tracer: Tracer, stacked: Tensor, axis: int) -> Tensor:
    """Return the rows of `stacked`, concatenated along that axis of theirs."""
    count, *shape = stacked.shape
    shape[axis] *= count
    return tracer.b.reshape(tracer.b.move_axis(stacked, 0, axis), shape)


@takes_rows("stack")
def _stack(tracer: Tracer, entries: Any, /, dim: Any = 0, axis: Any = None) -> Any:
    return _joined(tracer, entries, dim if axis is None else axis, on_new_axis=True)


@takes_rows("cat", "concat", "concatenate")
def _cat(tracer: Tracer, entries: Any, /, dim: Any = 0, axis: Any = None) -> Any:
    return _joined(tracer, entries, dim if axis is None else axis, on_new_axis=False)


@takes_rows("vstack", "row_stack")
def _vstack(tracer: Tracer, entries: Any, /) -> Any:
    rank = _rank_of_items(tracer, entries)
    return NotImplemented if not rank else _joined(tracer, entries, 0, on_new_axis=rank == 1)


@takes_rows("hstack")
def _hstack(tracer: Tracer, entries: Any, /) -> Any:
    rank = _rank_of_items(tracer, entries)
    return NotImplemented if rank is None else _joined(tracer, entries, int(rank > 1), on_new_axis=not rank)


def _rank_of_items(tracer: Tracer, entries: Any) -> int | None:
    if length_of(entries) is None:
        return None
    first = next(entry for entry in entries if type(entry) is Rows)
    return first.concatenated[1]().rank if first.concatenated else on_first_axis(tracer, [first])[0].rank - 1


def _joined(tracer: Tracer, entries: Any, axis: Any, on_new_axis: bool) -> Any:
    if length_of(entries) is None or type(axis) is not int:
        return NotImplemented
    b = tracer.b
    parts = on_first_axis(tracer, entries) if on_new_axis else _on_own_axis(tracer, entries, axis)
    rank = parts[-1].rank
    if not -rank <= axis < rank or not are_alike(tracer, parts, along := 0 if on_new_axis else axis % rank):
        read_rows(entries)
    b.require_in_python(le(1, length_of(entries)), RuntimeError("the list of tensors is empty"))
    value = b.move_axis(b.concatenate(parts, along), along, axis % rank)
    site = next(entry.site for entry in entries if type(entry) is Rows)
    may_be_channels_last = rank > 3 and not on_new_axis
    return tracer.wrap(
        Ref(value), Step(value.dtype, value.shape, joined_by=site if may_be_channels_last else None)
    )


def for_output(tracer: Tracer, result: Any) -> Any:
    """Return the model's result, with a `Split` for each list whose length is a size."""

    def as_split(entries: Any) -> Any:
        if length_of(entries) is None:
            return entries
        first, is_tuple = entries[0], type(entries) is tuple
        if len(entries) == 1 and first.lengths and first.concatenated:
            axis, whole = first.concatenated
            return Split(tracer.wrap(Ref(whole())), tracer.wrap(Ref(first.lengths())), axis, is_tuple)
        if not are_alike(tracer, parts := on_first_axis(tracer, entries), 0):
            read_rows(entries)
        return Split(tracer.wrap(Ref(tracer.b.concatenate(parts, 0))), None, 0, is_tuple)

    with outside_modes():
        return pytree.tree_map(as_split, result, is_leaf=lambda x: length_of(x) is not None)


def total(tracer: Tracer, entries: Sequence[Any], start: Any) -> Any:
    """Return what `sum` gives."""
    b, first = tracer.b, entries[0]
    if (
        len(entries) == 1
        and first.are_numbers
        and first.stacked
        and (vector := first.stacked()).element == INT64
    ):
        return start + tracer.item(tracer.wrap(Ref(b.reduce(vector, "add", [0]))))
    parts = on_first_axis(tracer, entries)
    if not are_alike(tracer, parts, 0) or parts[0].dtype == torch.bool:
        read_rows(entries)
    if b.decide(eq(length_of(entries), 0)):
        return start
    stacked = tracer.wrap(Ref(b.concatenate(parts, 0)))
    result = tracer.apply(aten.sum.dim_IntList, stacked, [0], dtype=parts[0].dtype)
    return tracer.apply(aten.add.Tensor, result, start)
