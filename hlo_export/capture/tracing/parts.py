"""Lists whose length is a size: `counts.tolist()`, `[x] * n`, and the parts of a split by such a list.

One `Packed` in the list takes the place of all those items. The list can be split by, looped over, joined
and returned. It is provisional, so any other use makes it a plain one.
"""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from hlo_export.capture.tracing.frames import is_our_file, users_line
from hlo_export.capture.tracing.number_base import kind_of
from hlo_export.capture.tracing.provisional import Provisional, holds, origin
from hlo_export.capture.tracing.watcher import paused
from hlo_export.interface.nesting import Split
from lowering.aten.internals import outside_modes, pytree
from lowering.aten.refs import Ref
from lowering.aten.rules.indexing.items import assume
from lowering.ir import BOOL, FLOAT64, INT32, INT64, Location, Tensor
from shape_inference import Size, le, maximum

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer

_FEW_LENGTHS = 8  # up to which a repeated list has a path for each

pytree.register_pytree_node(
    Split,
    lambda split: ([split.joined, split.lengths], (split.axis, split.is_tuple)),
    lambda children, context: Split(*children, *context),
)


class Packed(Provisional):
    """Items of a list. With `lengths` they are parts of `value` along `axis`, and otherwise its rows."""

    def __init__(
        self,
        tracer: Tracer,
        lines: frozenset[Location],
        value: Tensor,
        lengths: Tensor | None = None,
        axis: int = 0,
        sources: Sequence[Ref] = (),
    ) -> None:
        super().__init__(tracer, lines)
        self.lengths, self.axis = lengths, axis
        self.sources = sources  # the memory that the items may be views of
        self._value, self._writes = value, [ref.writes for ref in sources]

    @property
    def value(self) -> Tensor:
        if self._writes != [ref.writes for ref in self.sources]:
            self.read()
        return self._value

    def passed_to(self, function: Any, kwargs: Mapping[str, Any], args: Sequence[Any]) -> Any:
        name = getattr(function, "__name__", "")
        if function is zip and all(type(each) is PartTuple for each in args):
            return PartTuple(packed for each in args for packed in tuple.__iter__(each)).zipped()
        if function is list and type(args[0]) is PartTuple and not args[0].is_zipped:
            return list(tuple.__iter__(args[0]))
        if isinstance(owner := getattr(function, "__self__", None), torch.Tensor):
            function, args = getattr(torch.Tensor, name, None), (owner, *args)
        is_torchs = any(function is getattr(each, name, None) for each in (torch, torch.Tensor))
        if (
            not is_torchs
            or name not in _FUNCTIONS
            or kwargs.keys() - {"dim", "dtype", "device"}
            or self.tracer.b.in_region
        ):
            self.read()
        with paused(), outside_modes():
            self.tracer.b.location = users_line(f"aten.{name}.default")
            result = _FUNCTIONS[name](self, *args, **kwargs)
            # The log takes only calls that give a tensor.
            self.tracer.log(
                name, [self], result if torch.is_tensor(result) else self.tracer.wrap(Ref(self.value))
            )
        return result


class Numbers(Packed):
    """Python's numbers, from a vector."""


def only_item(container: Any) -> Packed | None:
    """Return the `Packed` that a list or a tuple consists of, if it does."""
    if type(container) is PartTuple:
        return tuple.__getitem__(container, 0)
    is_single = type(container) is list and len(container) == 1
    return container[0] if is_single and isinstance(container[0], Packed) else None


class PartTuple(tuple[Packed, ...]):
    """The result of a split, or of `zip` on several. The hooks take a plain tuple's length for known."""

    is_zipped = False

    def zipped(self) -> Iterator[Any]:
        self.is_zipped = True
        return _Loop(self)

    def __iter__(self) -> Iterator[Any]:
        if is_our_file(sys._getframe(1).f_code.co_filename):
            return tuple.__iter__(self)
        return _Loop(self)

    def _read(self, *others: Any) -> NoReturn:
        tuple.__getitem__(self, 0).read()

    def __len__(self) -> int:
        return tuple.__len__(self) if is_our_file(sys._getframe(1).f_code.co_filename) else self._read()

    __getitem__ = __add__ = __radd__ = __mul__ = __rmul__ = __contains__ = __reversed__ = __bool__ = _read
    __eq__ = __ne__ = __reduce_ex__ = _read
    __hash__ = object.__hash__


class _Loop:
    """An iterator that serves only a `for`, in a frame that runs on to the end of it."""

    def __init__(self, parts: PartTuple) -> None:
        self._parts = parts
        self._rounds: Iterator[Any] | None = None

    def __iter__(self) -> _Loop:
        return self

    def __next__(self) -> Any:
        frame, parts = sys._getframe(1), list(tuple.__iter__(self._parts))
        if frame.f_code.co_code[frame.f_lasti] != dis.opmap["FOR_ITER"]:
            parts[0].read()
        if self._rounds is None:
            from hlo_export.capture.tracing.part_loops import PartLoop  # which builds on this module

            self._rounds = PartLoop(parts, frame).rounds()
        items = next(self._rounds)
        return tuple(items) if self._parts.is_zipped else items[0]


def listed(tracer: Tracer, x: torch.Tensor) -> list[Packed] | None:
    """Return `x.tolist()`, if that is a list of ints whose length need not be known."""
    value = tracer.read(x)
    if value.rank != 1 or isinstance(value.shape[0], int) or x.dtype not in (torch.int32, torch.int64):
        return None
    lines = origin(tracer)
    return [Numbers(tracer, lines, tracer.b.convert(value, INT64))] if lines else None


def repeated(tracer: Tracer, items: list[Any], count: Size) -> list[Packed] | None:
    """Return `items * count`, if they are alike, and the lengths are too many for a path each."""
    b = tracer.b
    are_tensors = all(isinstance(x, torch.Tensor) for x in items)
    kinds = {(x.dtype, tracer.read(x).shape) if are_tensors else kind_of(x) for x in items}
    if len(kinds) != 1 or not (are_tensors or kinds <= {int, float, bool}):
        return None
    with paused(), outside_modes():
        if b.domain.values(count, _FEW_LENGTHS) is not None or not (lines := origin(tracer)):
            return None
        b.location = users_line("aten.repeat.default")
        rows = b.stack([_row(tracer, x) for x in items], 0)
        count = b.sizes.simplify(maximum(count, 0))
        value = b.reshape(b.broadcast(rows, [count, *rows.shape]), [count * len(items), *rows.shape[1:]])
    if not are_tensors:
        return [Numbers(tracer, lines, value)]
    return [Packed(tracer, lines, value, sources=[tracer.traced(x).content.ref for x in items])]


def _row(tracer: Tracer, x: Any) -> Tensor:
    if isinstance(x, torch.Tensor):
        return tracer.read(x)
    return tracer.b.tensor(tracer.lowered(x), {int: INT64, float: FLOAT64, bool: BOOL}[kind_of(x)])


def _members(packed: Packed, items: Any) -> list[Any]:
    if not holds(items, packed):
        packed.read()
    return list(items)


def _vector(packed: Packed, items: Any, dtype: torch.dtype | None) -> Tensor:
    """Return a list of numbers as a tensor. Without a `dtype`, it has the one that PyTorch would choose."""
    b, vectors = packed.tracer.b, []
    for x in _members(packed, items):
        if type(x) is not Numbers and kind_of(x) not in (int, float, bool):
            packed.read()
        vectors.append(x.value if type(x) is Numbers else b.unsqueeze(_row(packed.tracer, x), 0))
    if dtype is None:
        types = {x.dtype if not x.is_float else torch.get_default_dtype() for x in vectors}
        if len(types) > 1:  # an empty one would not count
            packed.read()
        (dtype,) = types
    return b.concatenate([b.convert(x, dtype) for x in vectors], 0)


def _tensor(packed: Packed, items: Any, dtype: torch.dtype | None = None, device: Any = None) -> torch.Tensor:
    vector = _vector(packed, items, dtype)
    if dtype is None and not vector.is_float:
        packed.tracer.b.limit(le(1, vector.shape[0]), "an empty list would give floats; pass a dtype")
    return packed.tracer.wrap(Ref(vector), device=torch.device(device or "cpu"))


def _split(packed: Packed, x: torch.Tensor, sizes: Any, dim: int = 0) -> PartTuple:
    tracer, b = packed.tracer, packed.tracer.b
    whole, given = tracer.read(x), _vector(packed, sizes, None)
    if given.element != INT64 or not isinstance(dim, int):
        packed.read()
    total, (count,) = whole.shape[dim], given.shape
    b.check((given >= 0) & (given <= total), "the sizes of a split must lie within the axis")
    lengths = b.convert(given, INT32)
    b.check(b.eq(b.reduce(lengths, "add", [0]), total), "the sizes of a split must add up to the axis")
    if b.sizes.example(count) is None and b.sizes.upper_bound(count) is None:
        assume(b, le(count, maximum(total, 1)))  # so that consumers can allocate it
    sources = [tracer.traced(x).content.ref]
    return PartTuple([Packed(tracer, packed.lines, whole, lengths, dim % whole.rank, sources)])


def _joined(packed: Packed, items: Any, dim: int = 0, *, stacks: bool = False) -> torch.Tensor:
    """`torch.stack` or `torch.cat`."""
    tracer, b = packed.tracer, packed.tracer.b
    pieces, count = [], 0
    for x in _members(packed, items):
        if type(x) is not Packed:
            x = (
                Packed(tracer, packed.lines, b.unsqueeze(tracer.read(x), 0))
                if torch.is_tensor(x)
                else packed.read()
            )
        rank = x.value.rank - (x.lengths is None and not stacks)
        if not -rank <= dim < rank or (x.lengths is not None and (stacks or dim % rank != x.axis)):
            packed.read()
        count += (x.value if x.lengths is None else x.lengths).shape[0]
        piece = x.value if x.lengths is not None else b.move_axis(x.value, 0, dim % rank)
        if piece.rank > rank:
            shape, axis = piece.shape, dim % rank
            piece = b.reshape(piece, [*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]])
        pieces.append(piece)
    if len({(x.element, x.rank) for x in pieces}) > 1:
        packed.read()
    b.require(le(1, count), "there must be a tensor to join")
    return tracer.wrap(Ref(b.concatenate(pieces, dim % pieces[0].rank)))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "split": _split,
    "split_with_sizes": _split,
    "cat": _joined,
    "concat": _joined,
    "concatenate": _joined,
    "stack": functools.partial(_joined, stacks=True),
    "tensor": _tensor,
    "as_tensor": _tensor,
}


def for_output(result: Any) -> Any:
    """Return the model's result, with two tensors for each list of parts."""

    def as_split(items: Any) -> Any:
        if (packed := only_item(items)) is None:
            return items
        if packed.lengths is None:
            packed.read()
        joined, lengths = (packed.tracer.wrap(Ref(x)) for x in (packed.value, packed.lengths))
        return Split(joined, lengths, packed.axis, isinstance(items, tuple))

    with outside_modes():
        return pytree.tree_map(as_split, result, is_leaf=lambda x: only_item(x) is not None)


def require_plain(items: list[Any]) -> None:
    """The model is about to assign to a place in this list."""
    for each in items:
        if isinstance(each, Packed):
            each.read()
