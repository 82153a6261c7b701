"""The tensors that the model computes on. They hold no data, only a value of the graph."""

from __future__ import annotations

import dataclasses
import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from hlo_export.capture.tracing import loans, memory, parts, subclasses
from hlo_export.capture.tracing.call_log import unlogged
from hlo_export.capture.tracing.frames import is_model_file
from hlo_export.capture.tracing.history import Step
from hlo_export.errors import ExportError
from lowering.aten.internals import no_torch_function
from lowering.aten.refs import Ref, map_leaves
from lowering.aten.registry import aten
from lowering.ir import Graph, Obstacle

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer


@dataclasses.dataclass(frozen=True)
class Content:
    tracer: Tracer
    ref: Ref
    step: Step
    graph: Graph  # where its memory was made
    created_at: int  # and when, by the tracer's clock; 0 for the model's own
    faults: frozenset[Obstacle] = frozenset()  # the ops behind it that cannot be lowered


def _model_asks() -> bool:
    """Whether the model itself has called the caller."""
    return is_model_file(sys._getframe(2).f_code.co_filename)


class Traced(torch.Tensor):
    content: Content
    stands_for: type = torch.Tensor
    __torch_function__ = no_torch_function  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """After the export, one may be left in a cache that the export could not reach."""
        if op is aten._has_compatible_shallow_copy_type.default:  # asked when one takes another's shape
            return True
        given = map_leaves(lambda x: x.left_over() if isinstance(x, Traced) else x, (args, kwargs or {}))
        return op(*given[0], **given[1])

    def left_over(self) -> torch.Tensor:
        if (value := self.content.tracer.history.value_of(self.content.ref.read())) is None:
            raise ExportError("a tensor from an export was kept, as in a global cache; clear that cache")
        return value

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self.content.tracer.shape_of(self)

    def size(self, dim: Any = None) -> Any:  # type: ignore[override]
        shape = self.content.tracer.shape_of(self)
        return shape if dim is None else shape[dim]

    def numel(self) -> Any:
        self.shape  # noqa: B018
        return self.content.tracer.number(self.content.step.count)

    nelement = numel

    @property
    def nbytes(self) -> Any:  # type: ignore[override]
        return self.numel() * self.element_size()

    def __len__(self) -> Any:
        if not self.shape:
            raise TypeError("len() of a 0-d tensor")
        return self.shape[0]

    def item(self) -> Any:
        return self.content.tracer.item(self)

    def __bool__(self) -> bool:
        return self.content.tracer.truth_of(self)

    def _read(self, kind: Callable[[Any], Any]) -> Any:
        if isinstance(value := self.item(), torch.SymInt | torch.SymFloat):
            self.content.tracer.want_hooks(sys._getframe(2))
        return kind(value)

    def __int__(self) -> int:
        return self._read(int)

    def __float__(self) -> float:
        return self._read(float)

    def __index__(self) -> int:
        if self.dtype.is_floating_point or self.dtype.is_complex or self.content.step.count != 1:
            raise TypeError("only integer tensors of a single element can be converted to an index")
        return self._read(lambda value: operator.index(value) + 0)

    @unlogged
    def tolist(self) -> Any:
        if (value := self.content.tracer.known_value(self)) is not None:
            return self.content.tracer.outside(value.tolist)
        if not self.ndim:
            return self.item()
        return parts.listed(self.content.tracer, self) or [row.tolist() for row in self.unbind()]

    def numpy(self, *, force: bool = False) -> Any:
        tracer = self.content.tracer
        if (value := tracer.known_value(self)) is None:
            raise tracer.b.refusal("the model turns a tensor into a NumPy array", "compute with torch there")
        copy = tracer.outside(lambda: value.resolve_conj().resolve_neg().cpu().clone())
        loans.lend(tracer, self.content.ref, copy)
        return tracer.outside(copy.numpy)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return self.numpy() if dtype is None else self.numpy().astype(dtype)

    @unlogged
    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> Any:
        return aten.contiguous.default(self, memory_format=memory_format)

    @unlogged
    def as_subclass(self, cls: Any) -> Any:
        return subclasses.as_subclass(self, cls)

    def is_contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
        return self.content.tracer.history.is_contiguous(self.content.step, memory_format)

    def stride(self, dim: Any = None) -> Any:  # type: ignore[override]
        tracer = self.content.tracer
        strides = tuple(map(tracer.number, memory.placement(tracer, self)[0]))
        return strides if dim is None else strides[dim]

    def storage_offset(self) -> Any:
        return self.content.tracer.number(memory.placement(self.content.tracer, self)[1])

    def is_conj(self) -> bool:
        return self.is_complex() and self.content.tracer.history.has(self.content.step, torch.is_conj)

    def is_neg(self) -> bool:
        return self.content.tracer.history.has(self.content.step, torch.is_neg)

    def _is_view(self) -> bool:
        return self.content.tracer.is_view(self)

    def _keep_model_from_memory(self) -> None:
        """The stand-in's memory says nothing of the real tensor's."""
        if is_model_file(sys._getframe(2).f_code.co_filename):
            raise self.content.tracer.b.refusal("the model asks about a tensor's memory", "test its values")

    @property
    def _base(self) -> Any:  # type: ignore[override]
        if is_model_file(sys._getframe(1).f_code.co_filename) and self._is_view():
            self._keep_model_from_memory()
        return super()._base

    def untyped_storage(self) -> Any:
        return memory.Storage(self.content.tracer, self) if _model_asks() else super().untyped_storage()

    def data_ptr(self) -> Any:
        return memory.Address(self.content.tracer, self) if _model_asks() else super().data_ptr()

    def const_data_ptr(self) -> Any:
        return memory.Address(self.content.tracer, self) if _model_asks() else super().const_data_ptr()  # type: ignore[misc]

    @property
    def _version(self) -> int:  # type: ignore[override]
        """Only its changes mean anything, since that of an input is not known."""
        return self.content.ref.writes

    def has_attribute(self, name: str) -> bool:
        """Whether the tensor that it stands for has one of that name."""
        return name != "content" and (name in vars(self) or hasattr(torch.Tensor, name))

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise self.content.tracer.b.refusal("the model saves a tensor", "return it, and save it outside")

    def is_set_to(self, tensor: torch.Tensor) -> bool:
        self._keep_model_from_memory()
        return super().is_set_to(tensor)

    @unlogged
    def __deepcopy__(self, memo: Any) -> Any:
        return self.clone()

    @unlogged
    def __copy__(self) -> Any:
        return self.detach()

    def _token(self, spell: Callable[[torch.Tensor], str]) -> str:
        tracer = self.content.tracer

        def resolve() -> str:
            if (value := tracer.known_value(self)) is None:
                raise tracer.b.refusal("the model reads a tensor's values as text", "test the tensor itself")
            return tracer.outside(lambda: spell(value))

        return tracer.texts.for_value(self, resolve)

    def text(self, template: str) -> str:
        """Return a token for `template % self`."""
        return self._token(template.__mod__)

    def __repr__(self) -> str:  # type: ignore[override]
        return self._token(repr)

    def __format__(self, spec: str) -> str:
        if not self.content.step.shape and not self.content.faults and not self.content.step.dtype.is_complex:
            return format(self.item(), spec)
        return self._token(lambda value: format(value, spec))
