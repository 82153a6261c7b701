"""Python floats and bools whose values are known only at run time, such as `x.shape[1] ** -0.5`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lowering.ir import dtypes
from lowering.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from lowering.ir.graph import Tensor

if TYPE_CHECKING:
    from lowering.ir.builder import Builder


@dataclass(frozen=True)
class RuntimeScalar:
    """Promotes like a Python number of type `kind`. Turn it into a tensor with `b.tensor`."""

    kind: type
    compute: Callable[[Builder, DType], Tensor]  # a float's gets the type that is wanted

    def build(self, b: Builder, dtype: DType) -> Tensor:
        # Python computes in float64, which LiteRT lacks, so only a float64 consumer gets that.
        element = dtypes.element_of(dtype)
        if dtypes.is_integer(element):
            element = INT64
        elif element != BOOL:
            element = FLOAT64 if dtypes.real_of(element) == FLOAT64 else FLOAT32
        return b.convert(self.compute(b, dtypes.torch_dtype(element)), dtype)
