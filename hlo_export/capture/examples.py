"""Making up example inputs from shapes that spell out every axis."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim

from hlo_export.capture.internals import DimHint
from hlo_export.errors import CaptureError
from hlo_export.interface.dims import size_of
from shape_inference import evaluate
from shape_inference.solving import linear_form

_ROOMY = 64  # large enough for most stacks of strided layers


class ExampleSizes:
    """Different Dims get different values, so that the model does not see them as equal by chance."""

    def __init__(self) -> None:
        self._values: dict[str, int] = {}

    def shape(self, specs: Sequence[Any]) -> list[int]:
        has_batch = len(specs) > 1
        return [self._size(spec, 2 if has_batch and axis == 0 else _ROOMY) for axis, spec in enumerate(specs)]

    def _size(self, spec: Any, wanted: int) -> int:
        if isinstance(spec, int):
            return spec
        if isinstance(spec, DimHint):
            return min(max(spec.min or 0, wanted), spec.max or 2**62)
        size, dim = size_of(spec)
        if dim.name not in self._values:
            value = dim.nearest(max(2, wanted // (linear_form(size) or ("", 1, 0))[1]))
            taken = set(self._values.values())
            free = (n for n in (*range(value, value + 9), *range(value, 1, -1)) if n not in taken)
            self._values[dim.name] = next((n for n in free if dim.span[0] <= n <= dim.span[1]), value)
        return evaluate(size, self._values)


def made_up_inputs(dynamic_shapes: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    sizes = ExampleSizes()

    def example(spec: Any) -> Any:
        if isinstance(spec, Mapping) and spec and list(spec) == list(range(len(spec))):
            spec = list(spec.values())
        if isinstance(spec, tuple | list) and all(isinstance(n, int | Dim | DimHint) for n in spec):
            return torch.zeros(sizes.shape(spec), dtype=torch.float32)
        if isinstance(spec, tuple | list):
            return type(spec)(map(example, spec))
        if isinstance(spec, Mapping) and all(isinstance(key, str) for key in spec):
            return {key: example(each) for key, each in spec.items()}
        raise CaptureError(
            "pass example inputs, or spell out every axis in dynamic_shapes, as in ((1, 3, height, width),)"
        )

    if isinstance(dynamic_shapes, Mapping):
        return (), {name: example(spec) for name, spec in dynamic_shapes.items()}
    return tuple(map(example, dynamic_shapes or ())), {}
