"""Where a tensor lies in memory: its strides, its offset, its address, and `as_strided`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import sympy
import torch

from hlo_export.capture.tracing.history import Step
from hlo_export.capture.tracing.internals import needs_pytorch
from hlo_export.capture.tracing.watcher import paused
from lowering.aten import schemas
from lowering.aten.internals import expression_of, plain_dispatch
from lowering.aten.refs import leaves_of, map_leaves
from lowering.aten.registry import aten
from lowering.ir import Builder
from shape_inference import Shape, Size, any_of, canonical, eq, lt, product

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tensors import Traced
    from hlo_export.capture.tracing.tracer import Tracer

_MAY_COPY = frozenset({"reshape", "reshape_as", "flatten", "ravel", "contiguous", "to"})
_RESHAPES = frozenset("view view_as _unsafe_view reshape reshape_as flatten unflatten ravel".split())

Placement: TypeAlias = tuple[Sequence[Size], Size]  # strides, and an offset


def _lineage(tracer: Tracer, x: Traced) -> list[Step]:
    """Return the step that made the memory of `x`, and then each view on the way to `x`."""
    tracer.read_sharing(x)
    steps = [x.content.step]
    while (step := steps[0]).op is not None and (viewed := schemas.viewed_argument(step.op)):
        name, source = step.op.overloadpacket.__name__, step.arguments[viewed]
        if name == "lift_fresh":
            break
        is_sure = name not in _MAY_COPY or (source.is_dense and name not in ("to", "contiguous"))
        if not (is_sure or tracer.history.is_view(step)):
            break
        steps.insert(0, source)
    return steps


def placement(tracer: Tracer, x: Traced) -> Placement:
    """Return the strides and the offset of `x`."""
    with paused():
        base, *views = steps = _lineage(tracer, x)
        found: Placement = tracer.history.strides(base), 0
        for source, view in zip(steps, views, strict=False):
            assert view.op is not None
            if (name := view.op.overloadpacket.__name__) in _RESHAPES and view.dtype == source.dtype:
                found = _reshaped(tracer.b, source.shape, found[0], view.shape), found[1]
            elif name not in _MAY_COPY:
                found = _viewed(tracer, source, found, view)
    return found


def _reshaped(b: Builder, old: Shape, strides: Sequence[Size], new: Shape) -> list[Size]:
    """Return the strides of a reshape that is a view. Each run of axes without gaps is divided up anew."""
    if not old:
        return [1] * len(new)
    found: list[Size] = []
    pending, start = list(new), len(old)
    for axis in reversed(range(len(old))):
        count, step = product(old[axis:start]), strides[start - 1]
        if axis and b.decide(any_of(eq(old[axis - 1], 1), eq(strides[axis - 1], count * step))):
            continue
        taken: Size = 1
        while pending and (not axis or b.decide(any_of(lt(taken, count), eq(pending[-1], 1)))):
            found.insert(0, canonical(taken * step))
            taken *= pending.pop()
        start = axis
    return found


def _viewed(tracer: Tracer, source: Step, place: Placement, view: Step) -> Placement:
    """Have PyTorch take the view of a tensor with symbolic sizes and no data."""
    numbers = tracer.dispatcher.numbers

    def wrapped(value: Any) -> Any:
        if not isinstance(value, Step):
            return numbers.wrap(value) if isinstance(value, sympy.Expr) else value
        strides = place[0] if value is source else [0] * len(value.shape)  # as for `expand_as`
        shape, strides = map_leaves(numbers.wrap, [list(value.shape), list(strides)])
        return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")

    assert view.op is not None
    if "as_strided" in view.op.name():
        offset = view.arguments.get("storage_offset")
        return view.arguments["stride"], place[1] if offset is None else offset
    try:
        with plain_dispatch():
            x = leaves_of(schemas.call(view.op, map_leaves(wrapped, view.arguments)))[view.position]
            found = [*x.stride(), x.storage_offset()]
    except (RuntimeError, ValueError, TypeError):  # this view needs plain sizes
        found = None
    if found is None or view.dtype != source.dtype:
        x = tracer.history.at_plain_sizes(view)
        return x.stride(), int(x.storage_offset())
    *strides, offset = (tracer.symbols.size(expression_of(number)) for number in found)
    return strides, canonical(place[1] + offset)


def as_strided(
    tracer: Tracer, input: torch.Tensor, size: Any, stride: Any, storage_offset: Any = None
) -> Any:
    """It addresses the memory that `input` is a view of, so it is applied to a flat view of all of that."""
    if needs_pytorch(input):
        return NotImplemented
    x = tracer.traced(input)
    base, *views = _lineage(tracer, x)
    if not views and base.is_dense:
        return NotImplemented
    tracer.settle_views(x)
    root, order = x.content.ref.root, tracer.history.dense_order(base)
    if order is None or (root.read().shape, base.dtype) != (base.shape, x.dtype):
        return NotImplemented
    offset = tracer.number(placement(tracer, x)[1]) if storage_offset is None else storage_offset
    content = {name: getattr(x.content, name) for name in ("graph", "created_at", "faults")}
    whole = tracer.wrap(root, base, x.device, **content)
    return aten.as_strided.default(whole.permute(list(order)).view(-1), size, stride, offset)


class Address:
    """What `data_ptr` gives. It can only be compared with another."""

    def __init__(self, tracer: Tracer, x: Traced, is_of_storage: bool = False) -> None:
        self._tracer, self._tensor, self._is_of_storage = tracer, x, is_of_storage

    def _refuse(self, *others: Any) -> NoReturn:
        reason = "the model asks about a tensor's memory"
        raise self._tracer.b.refusal(reason, "only compare one data_ptr() with another, or test its values")

    __hash__ = __bool__ = __index__ = __int__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mod__ = __and__ = __floordiv__ = __neg__ = _refuse
    __repr__ = __format__ = _refuse

    def _is_null(self) -> bool:
        x = self._tensor
        count = x.content.ref.root.read().numel if self._is_of_storage else x.content.step.count
        return self._tracer.b.decide(eq(count, 0))

    def _offset(self) -> Size:
        return 0 if self._is_of_storage else placement(self._tracer, self._tensor)[1] * self._tensor.itemsize

    def __eq__(self, other: object) -> bool:
        if other is None:
            return False
        if not isinstance(other, Address):
            self._refuse()
        if self._tensor.content is other._tensor.content and self._is_of_storage == other._is_of_storage:
            return True
        tracer, roots = self._tracer, []
        for x in (self._tensor, other._tensor):
            tracer.read_sharing(x)
            tracer.settle_views(x)
            roots.append(x.content.ref.root)
        if any(nulls := [self._is_null(), other._is_null()]):
            return all(nulls)
        if roots[0] is roots[1]:
            return tracer.b.decide(eq(self._offset(), other._offset()))
        if {*roots} <= {*tracer.memory.held.values(), *tracer.memory.strays}:  # which may overlap
            self._refuse()
        return False


class Storage:
    """What `untyped_storage` gives. Only its address can be asked for."""

    def __init__(self, tracer: Tracer, x: Traced) -> None:
        self._address = Address(tracer, x, is_of_storage=True)

    def data_ptr(self) -> Address:
        return self._address

    def __getattr__(self, name: str) -> Any:
        return bool(self._address)  # which is refused
