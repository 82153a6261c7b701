"""Lists whose length is a size and that no loop makes: `counts.tolist()`, `[x] * n`, and a split by those."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from hlo_export.capture.tracing import rows
from hlo_export.capture.tracing.frames import users_line
from hlo_export.capture.tracing.number_base import kind_of
from hlo_export.capture.tracing.rows import Rows, takes_rows
from hlo_export.capture.tracing.watcher import paused
from lowering.aten.refs import Ref
from lowering.aten.registry import aten
from lowering.aten.rules.indexing.items import assume
from lowering.ir import BOOL, FLOAT32, FLOAT64, INT32, INT64, Tensor
from lowering.library.scans import cumsum
from shape_inference import DimRange, Size, le, maximum

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tensors import Traced
    from hlo_export.capture.tracing.tracer import Tracer

_FEW_LENGTHS = 8  # up to which a repeated list has a path for each
_ELEMENTS = {int: INT64, float: FLOAT64, bool: BOOL}


def listed(tracer: Tracer, x: torch.Tensor) -> list[Rows] | None:
    """Return `x.tolist()`, if that is a list of ints whose length need not be known."""
    value = tracer.read(x)
    if value.rank != 1 or isinstance(value.shape[0], int) or x.dtype not in (torch.int32, torch.int64):
        return None
    return [numbers_of(tracer, users_line(), value)] if tracer.can_join(users_line()) else None


def numbers_of(tracer: Tracer, site: Any, vector: Tensor) -> Rows:
    def item(position: Size) -> Any:
        return tracer.item(
            tracer.apply(aten.select.int, tracer.wrap(Ref(vector)), 0, tracer.number(position))
        )

    return Rows(
        tracer, site, vector.shape[0], item, lambda: tracer.b.convert(vector, INT64), are_numbers=True
    )


def repeated(tracer: Tracer, items: list[Any], count: Size) -> list[Rows] | None:
    """Return `items * count`, if they are alike, and the lengths are too many for a path each."""
    b, items = tracer.b, list(items)
    are_tensors = all(isinstance(x, torch.Tensor) for x in items)
    kinds = {(x.dtype, tracer.read(x).shape) if are_tensors else kind_of(x) for x in items}
    if len(kinds) != 1 or not (are_tensors or kinds <= _ELEMENTS.keys()) or not tracer.can_join(users_line()):
        return None
    with paused():
        if b.domain.values(count, _FEW_LENGTHS) is not None:
            return None
        count = b.sizes.simplify(maximum(count, 0))

    def stacked() -> Tensor:
        once = b.stack([tracer.read(x) if are_tensors else _scalar(tracer, x) for x in items], 0)
        return b.reshape(b.broadcast(once, [count, *once.shape]), [count * len(items), *once.shape[1:]])

    def item(position: Size) -> Any:
        return items[tracer.number(position) % len(items)]

    return [Rows(tracer, users_line(), count * len(items), item, stacked, are_numbers=not are_tensors)]


def _scalar(tracer: Tracer, number: Any) -> Tensor:
    return tracer.b.tensor(tracer.lowered(number), _ELEMENTS[kind_of(number)])


def _vector(tracer: Tracer, entries: Any, dtype: torch.dtype | None) -> Tensor:
    """Return a list of numbers as a tensor. Without a `dtype`, it has the one that PyTorch would choose."""
    b, vectors = tracer.b, []
    for x in entries:
        if not (x.are_numbers if type(x) is Rows else kind_of(x) in _ELEMENTS):
            rows.read_rows(entries)
        vectors.append((x.stacked or x.read)() if type(x) is Rows else b.unsqueeze(_scalar(tracer, x), 0))
    types = {torch.get_default_dtype() if x.is_float else x.dtype for x in vectors}
    if dtype is None and len(types) > 1:  # an empty one would not count
        rows.read_rows(entries)
    dtype = dtype or types.pop()
    if dtype != torch.float32 and any(x.element == FLOAT32 for x in vectors):  # a loop has rounded them
        rows.read_rows(entries)
    return b.concatenate([b.convert(x, dtype) for x in vectors], 0)


@takes_rows("tensor", "as_tensor")
def _tensor(tracer: Tracer, entries: Any, /, dtype: torch.dtype | None = None, device: Any = None) -> Any:
    if rows.length_of(entries) is None:
        return NotImplemented
    if not any(type(entry) is Rows and entry.are_numbers for entry in entries):
        scalars = rows.on_first_axis(tracer, entries)
        if scalars[0].rank != 1 or not rows.are_alike(tracer, scalars, 0):
            return NotImplemented
        vector = tracer.b.convert(tracer.b.concatenate(scalars, 0), dtype or scalars[0].dtype)
    else:
        vector = _vector(tracer, entries, dtype)
    if dtype is None and vector.dtype != torch.get_default_dtype():
        tracer.b.limit(le(1, vector.shape[0]), "an empty list would give floats; pass a dtype")
    return tracer.wrap(Ref(vector), device=torch.device(device or "cpu"))


@takes_rows("split", "split_with_sizes")
def _split(tracer: Tracer, x: torch.Tensor, sizes: Any, /, dim: Any = 0) -> Any:
    if rows.length_of(sizes) is None or type(dim) is not int or not -x.ndim <= dim < x.ndim:
        return NotImplemented
    b, given = tracer.b, _vector(tracer, sizes, None)
    if given.element != INT64:
        return NotImplemented
    total, (count,) = tracer.read(x).shape[dim], given.shape
    b.check((given >= 0) & (given <= total), "the sizes of a split must lie within the axis")
    lengths = b.convert(given, INT32)
    b.check(b.eq(b.reduce(lengths, "add", [0]), total), "the sizes of a split must add up to the axis")
    if b.sizes.example(count) is None and b.sizes.upper_bound(count) is None:
        assume(b, le(count, maximum(total, 1)))  # so that consumers can allocate it
    site = next(entry.site for entry in sizes if type(entry) is Rows)
    return (parts_of(tracer, site, tracer.apply(aten.alias.default, x), dim % x.ndim, lengths),)


def parts_of(tracer: Tracer, site: Any, x: Traced, axis: int, lengths: Tensor) -> Rows:
    """Return the views of `x` that have these int32 lengths, which add up to its axis."""
    b, total = tracer.b, x.content.step.shape[axis]

    def size_at(vector: Tensor, position: Size) -> Any:
        value = b.take(vector, b.size(position, INT32), 0)
        dim = DimRange(b.sizes.fresh_name("part"), 0, b.sizes.upper_bound(total), None, total)
        return tracer.number(b.known_size(value) or b.bind_size(value, dim))

    def item(position: Size) -> Traced:
        start = size_at(cumsum(b, lengths, 0) - lengths, position)
        return tracer.apply(aten.narrow.default, x, axis, start, size_at(lengths, position))

    whole = axis, lambda: tracer.read(x)
    return Rows(tracer, site, lengths.shape[0], item, concatenated=whole, lengths=lambda: lengths, source=x)
