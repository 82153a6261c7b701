"""The calls that make a sequence whose length is a size, and those that can take one as it is.

Each function returns NotImplemented where the callee itself must run.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from hlo_export.capture.tracing import rows, sequences
from hlo_export.capture.tracing.call_log import unlogged
from hlo_export.capture.tracing.frames import users_line
from hlo_export.capture.tracing.numbers import Int
from hlo_export.capture.tracing.rows import Rows, length_of
from hlo_export.capture.tracing.sequences import Range, Rounds
from hlo_export.capture.tracing.tensors import Traced
from hlo_export.capture.tracing.watcher import paused
from lowering.aten.internals import outside_modes
from shape_inference import ceildiv, le, maximum

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer

_ADDITIONS = ("add", "__add__", "__radd__")


def function_for(tracer: Tracer, callee: Any) -> Callable[..., Any] | None:
    """Return what takes the tracer and the callee's arguments, if the callee is one of these."""
    if id(callee) in _FUNCTIONS:
        return _FUNCTIONS[id(callee)]
    if type(callee) not in (types.BuiltinMethodType, types.MethodType):
        return None
    owner = callee.__self__
    if type(owner) is Traced and (cut := _CUTS.get(getattr(callee, "__name__", ""))):
        return lambda tracer, *args, **kwargs: cut(tracer, owner, *args, **kwargs)
    if tracer.has_rows and length_of(owner) is not None:
        return functools.partial(_list_method, callee)
    return None


def _taking(function: Callable[..., Any]) -> Callable[..., Any]:
    """Leave it to the callee to refuse, or to use, the arguments that `function` does not have."""
    signature = inspect.signature(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            return NotImplemented
        with paused():
            return function(*args, **kwargs)

    return call


# Cutting a tensor


def _axis_to_cut(tracer: Tracer, x: Any, dim: Any) -> int | None:
    if type(x) is not Traced or type(dim) is not int or not -x.ndim <= dim < x.ndim:
        return None
    if isinstance(x.content.step.shape[dim], int) or not tracer.can_join(users_line()):
        return None
    return dim % x.ndim


def _logged(tracer: Tracer, name: str, result: Any) -> Any:
    tracer.log_any(name)
    return result


@_taking
def _unbind(tracer: Tracer, input: Any, dim: Any = 0) -> Any:
    axis = _axis_to_cut(tracer, input, dim)
    if axis is None or not sequences.varies(tracer, input.content.step.shape[axis]):
        return NotImplemented
    return _logged(tracer, "unbind", (rows.rows_of(tracer, users_line(), input, axis),))


def _pieces(tracer: Tracer, name: str, x: Traced, size: int, axis: int) -> Any:
    count = tracer.b.sizes.simplify(maximum(ceildiv(x.content.step.shape[axis], size), 1))
    if not sequences.varies(tracer, count):
        return NotImplemented
    return _logged(tracer, name, (rows.pieces_of(tracer, users_line(), x, axis, size, count),))


@_taking
def _split(tracer: Tracer, tensor: Any, split_size: Any, dim: Any = 0) -> Any:
    if type(split_size) is not int or split_size < 1 or (axis := _axis_to_cut(tracer, tensor, dim)) is None:
        return NotImplemented
    return _pieces(tracer, "split", tensor, split_size, axis)


@_taking
def _chunk(tracer: Tracer, input: Any, chunks: Any, dim: Any = 0) -> Any:
    if type(chunks) is not Int or (axis := _axis_to_cut(tracer, input, dim)) is None:
        return NotImplemented
    if not (
        tracer.b.sizes.equal(chunks.size, input.content.step.shape[axis])
        and tracer.b.decide(le(1, chunks.size))
    ):
        return NotImplemented
    return _pieces(tracer, "chunk", input, 1, axis)


# Python's own


def _log_additions(tracer: Tracer) -> None:
    tracer.log_any(*_ADDITIONS)


def _sum(tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    if not args or (items := _generated(tracer, args[0], _log_additions)) is None:
        if not (args and tracer.has_rows and length_of(items := args[0]) is not None):
            return NotImplemented
        _log_additions(tracer)
    return _total(tracer, items, *args[1:], **kwargs)


@unlogged
def _total(tracer: Tracer, items: Any, /, start: Any = 0) -> Any:
    if length_of(items) is None:
        return sum(items, start)
    tracer.b.location = users_line("sum")
    with paused(), outside_modes():
        return rows.total(tracer, items, start)


def _generated(
    tracer: Tracer, source: Any, after_item: Callable[[Tracer], None] | None = None
) -> list[Any] | None:
    """Return the items of a generator expression over a size. Its loop counts as filling the list."""
    if (
        type(source) is not types.GeneratorType
        or source.gi_frame is None
        or source.gi_code.co_name != "<genexpr>"
    ):
        return None
    if type(rounds := source.gi_frame.f_locals.get(".0")) is not Rounds or not rounds.is_new:
        return None
    items = tracer.consumers[source.gi_frame] = []
    for item in source:
        items.append(item)
        if after_item is not None:
            after_item(tracer)
    return items


def _copy_as(kind: type) -> Callable[..., Any]:
    def call(tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs:
            return NotImplemented
        (source,) = args
        if (items := _generated(tracer, source)) is not None:
            return kind(items)
        if tracer.has_rows and length_of(source) is not None:
            return kind(source)
        if type(source) is Range and tracer.can_join(users_line()):
            return kind([source.as_rows(users_line())])
        if type(source) is Traced:
            return NotImplemented if (cut := _unbind(tracer, source)) is NotImplemented else kind(cut)
        if (
            type(source) is Rounds
            and source.is_new
            and not source.items.lists
            and tracer.can_join(users_line())
        ):
            source.hand_out(())
            return kind([Rows(tracer, users_line(), source.items.count, source.items.at)])
        return NotImplemented

    return call


def _zip(tracer: Tracer, *sources: Any, strict: bool = False) -> Any:
    if length_of(sources) is None:
        return sequences.zipped(tracer, *sources, strict=strict)
    # These are the items of a list, as in `zip(*pairs)`.
    widths = {len(x.columns) if type(x) is Rows else len(x) if type(x) is tuple else 0 for x in sources}
    if len(widths) > 1 or 0 in widths or not tracer.b.decide(le(1, length_of(sources))):
        rows.read_rows(sources)
    return zip(*(x.columns if type(x) is Rows else x for x in sources), strict=True)


def _of_range(function: Any) -> Callable[..., Any]:
    def call(tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
        if not args or type(args[0]) is not Range or not tracer.can_join(users_line()):
            return NotImplemented
        return function([args[0].as_rows(users_line())], *args[1:], **kwargs)

    return call


def _len(tracer: Tracer, *args: Any) -> Any:
    if len(args) == 1 and type(args[0]) is Range:
        return args[0].length
    if len(args) == 1 and tracer.has_rows and (length := length_of(args[0])) is not None:
        return tracer.number(length)
    return NotImplemented


def _list_method(method: Any, tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    items, name = method.__self__, method.__name__
    adds_in_front = name == "insert" and args and type(args[0]) is int and args[0] == 0
    takes_last = name == "pop" and not args and type(items[-1]) is not Rows
    if name in ("append", "extend", "clear", "copy") or adds_in_front or takes_last:
        return method(*args, **kwargs)
    if name != "reverse" or args or kwargs:
        rows.read_rows(items)
    items[:] = rows.reversed_entries(items)
    return None


_CUTS = {"unbind": _unbind, "split": _split, "chunk": _chunk}
_FUNCTIONS: dict[int, Callable[..., Any]] = {
    **{id(getattr(torch, name)): cut for name, cut in _CUTS.items()},
    id(range): _taking(sequences.range_of),
    id(enumerate): _taking(sequences.enumerated),
    id(zip): _taking(_zip),
    id(reversed): _taking(sequences.in_reverse),
    id(torch.tensor): _of_range(torch.tensor),
    id(torch.as_tensor): _of_range(torch.as_tensor),
    id(torch.LongTensor): _of_range(functools.partial(torch.as_tensor, dtype=torch.int64)),
    id(sum): _sum,
    id(list): _copy_as(list),
    id(tuple): _copy_as(tuple),
    id(len): _len,
}
