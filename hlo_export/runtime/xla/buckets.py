"""Choosing the bounds that a bounded or padded program runs at."""

import bisect
from collections.abc import Iterable, Mapping

from hlo_export.errors import ExportError
from shape_inference import SizeEnv


class BucketBounds:
    """For each Dim, the bounds that a call may be padded to. Its max is always one of them."""

    def __init__(self, sizes: SizeEnv, chosen: Mapping[str, Iterable[int]]) -> None:
        dims = {name: dim for name, dim in sizes.dims.items() if not dim.value_dependent}
        self.bounds = {name: [dim.max] for name, dim in dims.items() if dim.max is not None}
        for name, values in chosen.items():
            if name not in dims:
                raise ExportError(f"there is no Dim named {name!r}; the Dims are {', '.join(dims)}")
            low, high = dims[name].span
            values = list(values) if isinstance(values, Iterable) else [values]
            if not all(type(value) is int and max(low, 1) <= value <= high for value in values):
                raise ExportError(f"the buckets of {name} must be ints with {dims[name]}, but are {values}")
            self.bounds[name] = sorted({*values, high})

    def bounds_for(self, dims: Mapping[str, int]) -> dict[str, int]:
        return {name: bounds[bisect.bisect_left(bounds, dims[name])] for name, bounds in self.bounds.items()}
