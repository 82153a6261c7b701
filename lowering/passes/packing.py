"""Computing on all the parts of a split at once, from the graph that computes on one.

In that graph the part's length is a Dim. Here an axis of that length holds all the parts, one after the
other. With two such axes, as attention's scores have, the parts are blocks on the diagonal, and the rest is
masked before it is summed. A value without such an axis that differs between the parts, such as a mean,
gets a first axis with a row for each.
"""

import math
from collections.abc import Sequence

from lowering.ir import INT32, INT64, Builder, Op, Tensor, Trait, Unsupported, dtypes
from lowering.ir.size_arithmetic import SizeArithmetic
from lowering.library import activations, norms
from lowering.library.scans import cumsum
from lowering.passes.rewriter import Patterns, Rewriter
from shape_inference import Shape, Size, canonical, names_in, product, substitute, symbol

_PATTERNS = Patterns()


class NotPackable(Unsupported):
    def __init__(self) -> None:
        super().__init__("this op cannot run on all the parts of a split at once")


def owners(b: Builder, lengths: Tensor, total: Size) -> Tensor:
    """Return which part each of `total` elements is in, for int32 `lengths` that add up to that."""
    ends = b.clamp(cumsum(b, lengths, 0), 0, total)
    marks = b.scatter(b.full([total + 1], 0, INT32), b.unsqueeze(ends, 1), b.constant(1, INT32), "add")
    found = cumsum(b, b.slice_axis(marks, 0, 0, total), 0)
    return b.minimum(found, lengths.shape[0] - 1)


class Packer(Rewriter):
    """`part` names the Dim. `lengths` is an int32 vector that adds up to `total`."""

    def __init__(self, b: Builder, part: str, lengths: Tensor, total: Size) -> None:
        super().__init__(b, _PATTERNS)
        self.part, self.lengths, self.total = part, lengths, total
        self.count = lengths.shape[0]
        self.has_rows: set[Tensor] = set()  # the old values that have a row for each part

    def size(self, size: Size) -> Size:
        return substitute(size, {self.part: self.total})

    def varies(self, *sizes: Size) -> bool:
        return self.part in names_in(*sizes)

    def axes(self, shape: Shape) -> list[int]:
        """Return the axes along which the parts follow each other."""
        return [axis for axis, size in enumerate(shape) if self.varies(size)]

    def lengths_along(self, size: Size) -> Tensor:
        """Return each part's length on an axis of that size, which must be a multiple of the Dim."""
        factor = substitute(size, {self.part: 1})
        if canonical(factor * symbol(self.part)) != size:
            raise NotPackable
        return self.lengths if factor == 1 else self.lengths * factor

    def owners_along(self, size: Size) -> Tensor:
        return owners(self.b, self.lengths_along(size), self.size(size))

    def diagonal(self, shape: Shape) -> Tensor:
        """Return where both axes are in the same part, with a size of 1 on the other axes."""
        axes = self.axes(shape)
        whole = [self.size(size) if axis in axes else 1 for axis, size in enumerate(shape)]
        return self.b.eq(*(self.b.broadcast(self.owners_along(shape[axis]), whole, [axis]) for axis in axes))

    def require_finite(self, x: Tensor) -> None:
        """A masked weight of 0 keeps only finite numbers from the other parts."""
        if x.is_float:
            message = "a part of a split holds NaN or infinity, which would reach the other parts"
            self.b.check(self.b.elementwise("is_finite", x), message)

    def as_rows(self, old: Tensor, new: Tensor) -> Tensor:
        return new if old in self.has_rows else self.b.broadcast(new, [self.count, *new.shape])

    def rewrite(self, op: Op, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        shapes = [x.shape for x in (*op.operands, *op.results)]
        for shape in shapes:
            if len(axes := self.axes(shape)) > 2:
                raise NotPackable
            for axis in axes:
                self.lengths_along(shape[axis])
        if op.regions and op.name != "composite":
            raise NotPackable
        is_ragged = any(self.varies(*shape) for shape in (*shapes, *op.sizes))
        has_rows = not self.has_rows.isdisjoint(op.operands)
        if op.name == "composite":
            if not has_rows and (results := self.patterns.apply(self, op, operands)) is not None:
                return results
            return self._decomposed(op, operands)
        if has_rows or (op.name == "size" and is_ragged):
            return self._on_rows(op, operands)
        if not is_ragged or op.has(Trait.ELEMENTWISE) or op.name == "transpose":
            return self.copy(op, *operands)
        if (results := self.patterns.apply(self, op, operands)) is None:
            raise NotPackable
        return results

    def _decomposed(self, op: Op, operands: Sequence[Tensor]) -> list[Tensor]:
        """Composites share their bodies, so each use gets a packer of its own."""
        body, inner = op.regions[0], Packer(self.b, self.part, self.lengths, self.total)
        inner.has_rows = {
            x for x, old in zip(body.parameters, op.operands, strict=True) if old in self.has_rows
        }
        results = inner.decompose(op, *operands)
        self.has_rows |= {x for x, old in zip(op.results, body.results, strict=True) if old in inner.has_rows}
        return results

    def _on_rows(self, op: Op, operands: Sequence[Tensor]) -> list[Tensor]:
        b, attributes = self.b, op.attributes
        rows = [self.as_rows(old, new) for old, new in zip(op.operands, operands, strict=True)]
        if op.name == "check":
            b.check(rows[0], **attributes)
            return []
        shape = op.results[0].shape
        if self.varies(*shape):
            if op.name != "broadcast_in_dim":
                raise NotPackable
            axis, dims = self.axes(shape)[0], attributes["dims"]
            spread = b.take(rows[0], self.owners_along(shape[axis]), 0)
            if axis in dims:
                spread = b.squeeze(spread, dims.index(axis) + 1)
            return [b.broadcast(spread, [*map(self.size, shape)], [axis, *(n for n in dims if n != axis)])]
        self.has_rows.update(op.results)
        if op.name == "size":
            return [b.convert(_Sizes(self).size(attributes["size"]), attributes["dtype"])]
        if op.has(Trait.ELEMENTWISE):
            return [b.apply(op.name, rows, **attributes)]
        if op.name == "reshape":
            return [b.reshape(rows[0], [self.count, *shape])]
        if op.name == "broadcast_in_dim":
            return [b.broadcast(rows[0], [self.count, *shape], [0, *(n + 1 for n in attributes["dims"])])]
        if op.name == "reduce":
            return [b.reduce(rows[0], attributes["combiner"], [n + 1 for n in attributes["axes"]])]
        raise NotPackable


class _Sizes(SizeArithmetic[Tensor]):
    """A size for each part."""

    def __init__(self, packer: Packer) -> None:
        self._packer, self._b, self.sizes = packer, packer.b, packer.b.sizes

    def leaf(self, size: Size) -> Tensor:
        if self._packer.varies(size):
            return self._b.convert(self._packer.lengths, INT64)
        return self._b.full([self._packer.count], size, INT64)

    def arithmetic(self, name: str, *operands: Tensor) -> Tensor:
        return self._b.select(*operands) if name == "select" else self._b.elementwise(name, *operands)

    def compare(self, direction: str, x: Tensor, y: Tensor) -> Tensor:
        return self._b.compare(direction, x, y)


def _layout(p: Packer, shape: Shape) -> list[Size]:
    """Return how many elements come before each axis of parts, and the axis itself if another follows."""
    axes = p.axes(shape)
    return [*(product(shape[:axis]) for axis in axes), *(shape[axis] for axis in axes[:-1])]


@_PATTERNS.on("reshape")
def _reshape(p: Packer, op: Op, x: Tensor) -> Sequence[Tensor] | None:
    return p.copy(op, x) if _layout(p, op.operands[0].shape) == _layout(p, op.results[0].shape) else None


@_PATTERNS.on("broadcast_in_dim")
def _broadcast(p: Packer, op: Op, x: Tensor) -> Sequence[Tensor]:
    return p.copy(op, x)


@_PATTERNS.on("iota")
def _iota(p: Packer, op: Op) -> Tensor:
    b, (size,) = p.b, op.attributes["shape"]
    lengths = p.lengths_along(size)
    starts = b.take(cumsum(b, lengths, 0) - lengths, p.owners_along(size), 0)
    return b.convert(b.iota([p.size(size)]) - starts, op.attributes["dtype"])


@_PATTERNS.on("slice")
def _slice(p: Packer, op: Op, x: Tensor) -> Sequence[Tensor] | None:
    shape, (start, limit, stride) = op.operands[0].shape, map(op.attributes.get, ("start", "limit", "stride"))
    axes = p.axes(shape)
    are_whole = all((limit[axis], stride[axis], start[axis]) == (shape[axis], 1, 0) for axis in axes)  # type: ignore[index]
    return p.copy(op, x) if are_whole and p.axes(limit) == axes and not p.varies(*start) else None  # type: ignore[arg-type, misc]


@_PATTERNS.on("concatenate", "take")
def _along_another_axis(p: Packer, op: Op, *operands: Tensor) -> Sequence[Tensor] | None:
    sources = op.operands if op.name == "concatenate" else op.operands[:1]
    return None if any(p.varies(x.shape[op.attributes["axis"]]) for x in sources) else p.copy(op, *operands)


@_PATTERNS.on("reduce")
def _reduce(p: Packer, op: Op, x: Tensor) -> Tensor | None:
    b, shape, combiner, axes = p.b, op.operands[0].shape, op.attributes["combiner"], op.attributes["axes"]
    ragged = p.axes(shape)
    reduced = [axis for axis in ragged if axis in axes]
    identity = b.constant(dtypes.identity_of(combiner, x.element), x.element)
    if reduced and len(ragged) == 2:
        x = b.select(p.diagonal(shape), x, identity)
    if reduced != ragged:
        return b.reduce(x, combiner, axes)
    axis, kept = ragged[0], op.results[0].shape
    x = b.reduce(x, combiner, [other for other in axes if other != axis])
    x = b.move_axis(x, sum(other not in axes for other in range(axis)), 0)
    p.has_rows.update(op.results)
    places = b.unsqueeze(p.owners_along(shape[axis]), 1)
    return b.scatter(b.broadcast(identity, [p.count, *kept]), places, x, combiner)


@_PATTERNS.on("dot_general")
def _product(p: Packer, op: Op, *operands: Tensor) -> Sequence[Tensor] | None:
    """A sum over the parts' axis is over one part, where an operand has a second such axis to say which."""
    masked = list(operands)
    summed = [
        [axis for axis in p.axes(old.shape) if axis in op.attributes[key]]
        for old, key in zip(op.operands, ("lhs_contract", "rhs_contract"), strict=True)
    ]
    if any(summed):
        sides = [i for i, old in enumerate(op.operands) if len(p.axes(old.shape)) == 2]
        if not sides or len(summed[0]) != 1:
            return None
        if len(sides) == 1:
            p.require_finite(operands[1 - sides[0]])
        for i in sides:
            masked[i] = p.b.select(p.diagonal(op.operands[i].shape), operands[i], 0)
    return p.copy(op, *masked)


@_PATTERNS.on("hlo_export.softmax")
def _softmax(p: Packer, op: Op, x: Tensor) -> Tensor | None:
    shape, axis = op.operands[0].shape, op.attributes["axis"]
    if p.varies(shape[axis]):
        if len(p.axes(shape)) != 2:
            return None
        x = p.b.select(p.diagonal(shape), x, -math.inf)
    return activations.softmax(p.b, x, axis)


@_PATTERNS.on("hlo_export.attention")
def _attention(p: Packer, op: Op, query: Tensor, key: Tensor, value: Tensor, *bias: Tensor) -> Tensor | None:
    b, shapes = p.b, [x.shape for x in op.operands]
    if any(p.axes(shape) != [query.rank - 2] for shape in shapes[:3]):
        return None
    p.require_finite(key)
    p.require_finite(value)
    own = bias[0] if bias else b.constant(0, query.element)
    mask = b.select(p.diagonal((*shapes[0][:-1], shapes[1][-2])), own, -math.inf)
    return norms.attention(b, query, key, value, mask, op.attributes["scale"])
