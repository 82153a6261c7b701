"""How quantised integers map to real numbers: `scale * (quantized - zero)`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

INT8, UINT8, INT16 = map(np.dtype, ("int8", "uint8", "int16"))
_LEAST_WIDTH = 1e-30  # below this, scales would not be normal floats


@dataclass(frozen=True)
class Grid:
    """The quantisation parameters of a tensor with one scale and one zero point."""

    dtype: np.dtype
    scale: float
    zero: int

    @classmethod
    def covering(cls, low: float, high: float, dtype: np.dtype) -> Grid:
        """Return the finest grid that covers the range and holds 0 exactly.

        LiteRT's int16 kernels need a zero point of 0.
        """
        low = min(low, 0)
        high = max(high, 0)
        limits = np.iinfo(dtype)
        if high - low < _LEAST_WIDTH:
            low, high = -1, 1
        if dtype == INT16:
            return cls(dtype, float(np.float32(max(-low, high) / limits.max)), 0)
        scale = float(np.float32((high - low) / (limits.max - limits.min)))
        return cls(dtype, scale, min(limits.min - round(low / scale), limits.max))

    @property
    def is_valid(self) -> bool:
        if self.dtype not in (INT8, UINT8, INT16) or not 1e-37 < self.scale < 1e37:
            return False
        limits = np.iinfo(self.dtype)
        if self.dtype == INT16:
            return self.zero == 0
        return self.zero in range(limits.min, limits.max + 1)

    @property
    def signed(self) -> Grid:
        """The grid with the same real values in a signed type, which is what kernels compute on."""
        return Grid(INT8, self.scale, self.zero - 128) if self.dtype == UINT8 else self

    @property
    def ends(self) -> tuple[float, float]:
        """The least and the greatest real value."""
        limits = np.iinfo(self.dtype)
        return self.scale * (limits.min - self.zero), self.scale * (limits.max - self.zero)

    def quantize(self, values: Any) -> np.ndarray:
        limits = np.iinfo(self.dtype)
        with np.errstate(over="ignore"):
            rounded = np.rint(np.nan_to_num(np.asarray(values, np.float32)) / np.float32(self.scale))
        return np.asarray(np.clip(rounded + self.zero, limits.min, limits.max), self.dtype)

    def dequantize(self, quantized: np.ndarray) -> np.ndarray:
        return np.asarray((quantized.astype(np.float32) - self.zero) * np.float32(self.scale))


@dataclass(frozen=True, eq=False)
class Scales:
    """The quantisation parameters of a weight.

    There is a scale for each index along `axis`, or for each `block` of elements in a matrix's rows.
    """

    scales: np.ndarray
    zeros: np.ndarray
    axis: int = 0
    block: int = 0


PLAIN_BYTES = Grid(UINT8, 1.0, 0)  # which stand for themselves, as a camera's do
