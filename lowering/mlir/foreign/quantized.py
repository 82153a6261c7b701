"""Quantised types. By the spec, an op on them dequantises, computes in floats, and quantises."""

import re
from dataclasses import dataclass

import numpy as np

from lowering.ir import FLOAT32, Builder, Tensor, Unsupported
from lowering.library.quantization import dequantize, quantize
from lowering.mlir.foreign.syntax import Type

_UNIFORM = re.compile(
    r"!quant\.uniform<([iu])(8|16|32)(?:<(-?\d+):(-?\d+)>)?:f32(?::(\d+))?, \{?([^{}]*)\}?>"
)


@dataclass(frozen=True)
class Grid:
    storage: np.dtype
    low: int
    high: int
    axis: int | None
    scales: np.ndarray
    zeros: np.ndarray

    @classmethod
    def of(cls, kind: Type) -> "Grid | None":
        if not kind.element.startswith("!quant."):
            return None
        if not (found := _UNIFORM.fullmatch(kind.element)):
            raise Unsupported(
                f"the quantised type {kind.text} is not supported", "store float32 in 8, 16 or 32 bits"
            )
        sign, bits, low, high, axis, listed = found.groups()
        limits = np.iinfo(storage := np.dtype(f"{sign}{int(bits) // 8}"))
        pairs = [each.partition(":") for each in listed.split(",")]
        scales, zeros = np.array([(float(scale), int(zero or 0)) for scale, _, zero in pairs], FLOAT32).T
        return cls(
            storage,
            int(low or limits.min),
            int(high or limits.max),
            int(axis) if axis else None,
            scales,
            zeros,
        )

    def _parameters(self, b: Builder, x: Tensor) -> list[Tensor]:
        shape = [] if self.axis is None else [-1 if axis == self.axis else 1 for axis in range(x.rank)]
        return [b.constant(array.reshape(shape)) for array in (self.scales, self.zeros)]

    def floats(self, b: Builder, levels: Tensor) -> Tensor:
        return dequantize(b, levels, *self._parameters(b, levels))

    def levels(self, b: Builder, x: Tensor) -> Tensor:
        scale, zero = self._parameters(b, x)
        if self.storage.itemsize <= 2:
            return quantize(b, x, scale, zero, self.low, self.high, self.storage)
        # float32 may round an end of these levels outwards, and converting that number would overflow.
        level = b.elementwise("round_nearest_even", b.convert(x, FLOAT32) / scale) + zero
        is_low = b.compare("LE", level, float(self.low))
        is_high = b.compare("GE", level, float(self.high))
        inside = b.convert(b.select(is_high, 0.0, b.select(is_low, 0.0, level)), self.storage)
        return b.select(is_high, self.high, b.select(is_low, self.low, inside))
