"""A list to which only some paths of a scope add tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import torch

from hlo_export.capture.tracing.history import Step
from hlo_export.capture.tracing.rows import Rows, are_alike, on_first_axis, rows_of
from hlo_export.capture.tracing.tensors import Traced
from hlo_export.capture.tracing.tracer import Tracer
from lowering.aten.refs import Ref
from shape_inference import Shape, names_in


@dataclasses.dataclass(frozen=True)
class Appended:
    """Each path hands them over as one tensor and their count, which can be merged."""

    site: Hashable
    dtype: torch.dtype
    empty: Shape  # of that tensor, on a path that adds none
    axis: int | None  # on which their sizes differ. Without one, they are stacked

    @classmethod
    def like(cls, site: Hashable, items: Sequence[Any], dims: Collection[str]) -> Appended | None:
        """`items` come from any paths. `dims` are those that all the paths have."""
        if not items or any(type(x) is not Traced for x in items):
            return None
        steps = [x.content.step for x in items]
        if len({(step.dtype, len(step.shape)) for step in steps}) > 1:
            return None
        sizes = zip(*(step.shape for step in steps), strict=True)
        varying = [
            i for i, each in enumerate(sizes) if len(set(each)) > 1 or not names_in(*each) <= set(dims)
        ]
        shape = steps[0].shape
        if not varying:
            return cls(site, steps[0].dtype, (0, *shape), None)
        if len(varying) > 1:
            return None
        (axis,) = varying
        return cls(site, steps[0].dtype, (*shape[:axis], 0, *shape[axis + 1 :]), axis)

    def packed(self, tracer: Tracer, items: Sequence[Any]) -> tuple[int, Traced] | None:
        b = tracer.b
        if any(type(x) is not Traced for x in items):
            return None
        parts = on_first_axis(tracer, items) if self.axis is None else list(map(tracer.read, items))
        empty = b.full(self.empty, 0, self.dtype)
        if not are_alike(tracer, [empty, *parts], self.axis or 0):
            return None
        # A later write to an item would not show in this copy.
        tracer.memory.maybe_shared.update((x.content.ref.root, self.site) for x in items)
        return len(items), tracer.wrap(Ref(b.concatenate(parts or [empty], self.axis or 0)))

    def unpacked(self, tracer: Tracer, packed: Sequence[Any]) -> Rows:
        count, value = tracer.lowered(packed[0]), tracer.read(packed[1])
        if self.axis is not None:
            return Rows(tracer, self.site, count, concatenated=(self.axis, lambda: value))
        stacked = tracer.wrap(Ref(value), Step(value.dtype, value.shape, joined_by=self.site))
        tracer.memory.maybe_shared[stacked.content.ref] = self.site
        return rows_of(tracer, self.site, stacked)
