"""Reading a size back out of float arithmetic on scalars, as in `torch.ceil(length / stride).long()`.

A ratio of integers is either whole, and then floats hold it exactly, or at least `1 / bottom` away from any
whole number. So it rounds to the same integer as its float does, while the float's error is below that.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lowering.ir.graph import Tensor
from shape_inference import Size, SizeEnv, canonical, ceildiv, floordiv, le

_EXACT = 2**24  # up to which float32 holds every integer
_MOST_DEPTH = 8


class _Inexact(Exception):
    """The float is not known to round as a ratio of sizes does."""


@dataclass(frozen=True)
class _Ratio:
    top: Size
    bottom: int = 1
    error: int = 0  # the float is within `error / (bottom * _EXACT)` of the ratio


def truncated(sizes: SizeEnv, x: Tensor, read_integer: Callable[[Tensor], Size]) -> Size | None:
    """Return the size that the float scalar `x` is converted to, or None if that is not known exactly."""
    try:
        ratio = _Reader(sizes, read_integer).ratio(x, _MOST_DEPTH)
    except _Inexact:
        return None
    if ratio.bottom == 1 or sizes.proves(le(0, ratio.top)):
        return floordiv(ratio.top, ratio.bottom)
    return None


@dataclass(frozen=True)
class _Reader:
    sizes: SizeEnv
    read_integer: Callable[[Tensor], Size]

    def ratio(self, x: Tensor, depth: int) -> _Ratio:
        if x.op is None or x.rank or x.element not in (np.float32, np.float64) or not depth:
            raise _Inexact
        if x.op.name == "constant" and float(x.op.attributes["value"]).is_integer():
            return self._rounded(int(x.op.attributes["value"]))
        if x.op.name == "size":
            return self._rounded(x.op.attributes["size"])
        if x.op.name == "convert" and not x.op.operands[0].is_float:
            return self._rounded(self.read_integer(x.op.operands[0]))
        if x.op.name not in ("ceil", "floor", "add", "subtract", "divide"):
            raise _Inexact
        return self._computed(x.op.name, *(self.ratio(each, depth - 1) for each in x.op.operands))

    def _computed(self, name: str, a: _Ratio, b: _Ratio | None = None) -> _Ratio:
        if b is None:
            divide = ceildiv if name == "ceil" else floordiv
            return _Ratio(divide(a.top, a.bottom))
        if name == "divide":
            if a.bottom != 1 or b.bottom != 1 or not isinstance(b.top, int) or b.top < 1:
                raise _Inexact
            return self._rounded(a.top, b.top)
        if a.bottom != 1 and b.bottom != 1:  # the sum may be whole where neither float is exact
            raise _Inexact
        sign = 1 if name == "add" else -1
        top = a.top * b.bottom + sign * b.top * a.bottom
        return self._rounded(top, a.bottom * b.bottom, a.error + b.error)

    def _rounded(self, top: Size, bottom: int = 1, error: int = 0) -> _Ratio:
        """Return the result of an op, which rounds it to a float, from operands with that `error`."""
        top = canonical(top)
        low, high = self.sizes.lower_bound(top), self.sizes.upper_bound(top)
        if low is None or high is None:
            raise _Inexact
        error += max(-low, high) + 1
        if error >= _EXACT:
            raise _Inexact
        return _Ratio(top, bottom, error if bottom > 1 else 0)
