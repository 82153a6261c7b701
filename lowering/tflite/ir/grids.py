"""What the levels of a quantised tensor stand for: `scale * (level - zero)`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

INT8, UINT8, INT16 = map(np.dtype, ("int8", "uint8", "int16"))
_LEAST_WIDTH = 1e-30  # below this, scales would not be normal floats


@dataclass(frozen=True)
class Grid:
    """Of a tensor with one scale."""

    dtype: np.dtype
    scale: float
    zero: int

    @classmethod
    def covering(cls, low: float, high: float, dtype: np.dtype) -> Grid:
        """The finest one that holds 0 exactly. LiteRT's int16 kernels need that at level 0."""
        low, high, levels = min(low, 0), max(high, 0), np.iinfo(dtype)
        if high - low < _LEAST_WIDTH:
            low, high = -1, 1
        if dtype == INT16:
            return cls(dtype, float(np.float32(max(-low, high) / levels.max)), 0)
        scale = float(np.float32((high - low) / (levels.max - levels.min)))
        return cls(dtype, scale, min(levels.min - round(low / scale), levels.max))

    @property
    def is_valid(self) -> bool:
        if self.dtype not in (INT8, UINT8, INT16) or not 1e-37 < self.scale < 1e37:
            return False
        levels = np.iinfo(self.dtype)
        return self.zero == 0 if self.dtype == INT16 else self.zero in range(levels.min, levels.max + 1)

    @property
    def signed(self) -> Grid:
        """The same values, in the type that kernels compute on."""
        return Grid(INT8, self.scale, self.zero - 128) if self.dtype == UINT8 else self

    @property
    def ends(self) -> tuple[float, float]:
        levels = np.iinfo(self.dtype)
        return self.scale * (levels.min - self.zero), self.scale * (levels.max - self.zero)

    def quantize(self, values: Any) -> np.ndarray:
        limits = np.iinfo(self.dtype)
        with np.errstate(over="ignore"):
            rounded = np.rint(np.nan_to_num(np.asarray(values, np.float32)) / np.float32(self.scale))
        return np.asarray(np.clip(rounded + self.zero, limits.min, limits.max), self.dtype)

    def dequantize(self, levels: np.ndarray) -> np.ndarray:
        return np.asarray((levels.astype(np.float32) - self.zero) * np.float32(self.scale))


@dataclass(frozen=True, eq=False)
class Scales:
    """Of a weight: one for each place along `axis`, or for each `block` of elements in a matrix's rows."""

    scales: np.ndarray
    zeros: np.ndarray
    axis: int = 0
    block: int = 0
