"""Stand-ins for torchvision's `Image` and `Video`, by whose classes its transforms pick their kernels.

Such a tensor computes like a plain one, and only its copies keep the class.
"""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

import torch

from lowering.aten.registry import aten

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tensors import Traced

_COPIES = ("clone", "detach", "to")


def as_subclass(x: Traced, kind: Any) -> Any:
    kind = getattr(kind, "stands_for", kind)
    b = x.content.tracer.b
    library = sys.modules.get("torchvision.tv_tensors")
    if kind is not torch.Tensor and not (library and kind in (library.Image, library.Video)):
        raise b.refusal(f"the model makes a tensor of the class {kind.__name__}", "use a plain tensor there")
    alias = aten.alias.default(x)
    if kind is not torch.Tensor:
        for member in vars(library.TVTensor).values():  # type: ignore[union-attr]
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            b.exploration.skip_in_logs(function)  # only a real tensor needs them
        alias.__class__ = _stand_in_class(alias.__class__, kind)
    return alias


@functools.cache
def _stand_in_class(plain: type, kind: type) -> type:
    def keeping_class(name: str) -> Any:
        def method(x: Any, *args: Any, **kwargs: Any) -> Any:
            result = getattr(plain, name)(x, *args, **kwargs)
            return result if result is x else result.as_subclass(kind)

        return method

    methods = {name: keeping_class(name) for name in _COPIES}
    return type(kind.__name__, (plain, kind), {"stands_for": kind, **methods})
