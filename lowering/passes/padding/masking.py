"""Values held at their bounds: their padded sizes, their true sizes, and what their padding holds."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from lowering.ir import INT32, INT64, Builder, LoweringError, Obstacle, Op, Tensor, dtypes, splat_value
from lowering.library.views import fit
from lowering.passes.rewriter import Rewriter
from lowering.passes.size_arguments import SizeTensors
from shape_inference import ExportError, Shape, Size, SizeEnv, format_shape, is_static, maximum, names_in
from shape_inference.solving import DimSource

_MOST_ELEMENTS = 2**31 - 1  # positions are int32
_MOST_BYTES = 16 << 30
_ON_FILLS = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "negate": np.negative,
    "abs": np.abs,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
}


class Masker(Rewriter):
    """A rewriter whose new values are padded. `sizes` describes the old graph, and `b.sizes` the new one."""

    def __init__(self, sizes: SizeEnv, b: Builder | None = None) -> None:
        super().__init__(b or Builder(SizeEnv()))
        self.sizes = sizes
        self.padded: Collection[str] = sizes.dims  # the Dims that the new graph lacks
        self.scalars = SizeTensors(self.b, sizes)
        # For a new value, by axis and true size: the number that lies beyond that size.
        self.fills: dict[Tensor, dict[tuple[int, Size], np.ndarray]] = {}
        self._bounds: dict[Size, Size | None] = {}

    def is_unpadded(self, *sizes: Size) -> bool:
        """Return whether axes of these sizes have no padding."""
        return names_in(*sizes).isdisjoint(self.padded)

    def padded_axes(self, shape: Shape) -> list[int]:
        return [axis for axis, size in enumerate(shape) if not self.is_unpadded(size)]

    def upper_bound(self, size: Size) -> Size | None:
        return self.sizes.upper_bound(size)

    def bound(self, size: Size) -> Size:
        """Return an upper bound of `size` without padded Dims, or raise an error if there is none."""
        if self.is_unpadded(size):
            return size
        if size not in self._bounds:
            self._bounds[size] = self.upper_bound(size)
        if (bound := self._bounds[size]) is not None:
            return bound
        dims = [self.sizes.dims[name] for name in sorted(names_in(size)) if name in self.padded]
        dim = next((dim for dim in dims if dim.max is None), dims[0])
        if dim.value_dependent:
            reason = "a size that depends on values has no bound"
            raise LoweringError(
                [Obstacle(self.b.location, reason, "bound it with torch._check(size <= ...)")]
            )
        raise ExportError(
            f"the Dim {dim.name} has no max, which the bounded and padded forms need\n"
            f'  fix: declare Dim("{dim.name}", max=...) or Dim.DYNAMIC(max=...)'
        )

    def padded_size(self, size: Size) -> Size:
        """Return the length of an axis whose true size is `size`. A padded axis is never empty."""
        if self.is_unpadded(size):
            return size
        return self.b.sizes.simplify(maximum(self.bound(size), 1))

    def padded_shape(self, old: Tensor, what: str = "") -> Shape:
        """Return the shape of `old` at the bounds. One that is too large is refused under the name `what`."""
        padded_shape = tuple(map(self.padded_size, old.shape))
        if padded_shape == old.shape or not is_static(*padded_shape):
            return padded_shape
        count = math.prod(padded_shape)
        nbytes = count * old.element.itemsize
        if count > _MOST_ELEMENTS or nbytes > _MOST_BYTES:
            dims = " and ".join(str(self.sizes.dims[name]) for name in sorted(names_in(*old.shape)))
            lines = [
                f"{what or self.b.location.op} needs {nbytes / 2**30:,.1f} GiB at the bounds: "
                f"{old} becomes [{format_shape(padded_shape)}] for {dims}",
                *self.b.location.excerpt(),
                'fix: lower a max, or use dynamism="polymorphic"',
            ]
            raise ExportError("\n  ".join(lines))
        return padded_shape

    def fit(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        """Return `x` cropped or padded at the end of each axis, to `shape`."""
        return fit(self.b, x, shape)

    def fit_axis(self, x: Tensor, axis: int, padded_size: Size) -> Tensor:
        return self.fit(x, [padded_size if i == axis else size for i, size in enumerate(x.shape)])

    def widened(self, x: Tensor, axis: int, least: Size) -> Tensor:
        """Return `x` with at least `least` elements along `axis`."""
        return self.fit_axis(x, axis, maximum(x.shape[axis], least))

    def block(self, x: Tensor, starts: Sequence[Any], shape: Sequence[Size]) -> Tensor:
        """Return a `dynamic_slice` whose `shape` may be symbolic. The block must lie within `x`."""
        if is_static(*shape):
            return self.b.dynamic_slice(x, starts, shape)
        for axis, (start, size) in enumerate(zip(starts, shape, strict=True)):
            if not self.b.sizes.equal(size, x.shape[axis]):
                x = self.b.take(x, self.b.iota([size]) + start, axis)
        return x

    # True sizes

    def read_dim(self, name: str, source: DimSource, sizes: Tensor, place: int) -> None:
        """Compute a Dim from `sizes[place]`, which is the true size of the axis that gives it."""
        size = self.b.convert(self.b.reshape(self.b.slice_axis(sizes, 0, place, place + 1), []), INT64)
        if source.offset:
            size = size - source.offset
        if source.scale > 1:
            size = size / source.scale
        self.scalars.dims[name] = size

    def scalar(self, size: Size, dtype: np.dtype = INT32) -> Tensor:
        """Return a scalar that holds the true value of `size`."""
        if self.is_unpadded(size):
            return self.b.size(size, dtype)
        return self.b.convert(self.scalars.size(size), dtype)

    def shape_vector(self, shape: Sequence[Size]) -> Tensor:
        return self.b.stack([self.scalar(size) for size in shape], 0)

    # Masks

    def valid(self, padded_shape: Shape, shape: Shape, axes: Sequence[int]) -> Tensor:
        """Return a mask that is true within the true sizes of `axes`. There must be at least one axis."""
        masks = [self.b.iota([padded_shape[axis]]) < self.scalar(shape[axis]) for axis in axes]
        small = [padded_shape[axis] for axis in axes]
        mask = self.b.broadcast(masks[0], small, [0])
        for position, other in enumerate(masks[1:], 1):
            mask = mask & self.b.broadcast(other, small, [position])
        return self.b.broadcast(mask, padded_shape, axes)

    def fill_of(self, x: Tensor, axis: int, size: Size) -> np.ndarray | None:
        """Return the number that `x` is known to hold beyond `size` along `axis`, or None."""
        everywhere = splat_value(x)
        return self.fills.get(x, {}).get((axis, size)) if everywhere is None else everywhere

    def masked(self, old: Tensor, axes: Iterable[int], value: Any) -> Tensor:
        """Return the new value of `old`, with `value` in the padding of `axes`.

        An axis whose padding is known to hold `value` already needs no mask.
        """
        x = self.values[old]
        shape = old.shape
        fill = splat_value(value) if isinstance(value, Tensor) else dtypes.to_array(value, x.element)
        dynamic = [axis for axis in sorted(axes) if not self.is_unpadded(shape[axis])]
        axes = [axis for axis in dynamic if not _same(self.fill_of(x, axis, shape[axis]), fill)]
        if not axes:
            return x
        result = self.b.select(self.valid(x.shape, shape, axes), x, value)
        if fill is not None:
            kept = {key: known for key, known in self.fills.get(x, {}).items() if _same(known, fill)}
            self.fills[result] = {**kept, **{(axis, shape[axis]): fill for axis in axes}}
            if not self.b.in_region:
                self.values[old] = result  # later readers profit from the mask
        return result

    def carry_fills(self, op: Op, operands: Sequence[Tensor], result: Tensor) -> None:
        """Note what the padding of an elementwise op's or a transpose's result holds."""
        is_transpose = op.name == "transpose"
        if not is_transpose and (op.name not in _ON_FILLS or any(x.shape != result.shape for x in operands)):
            return
        shape = op.results[0].shape
        found = {}
        for axis in self.padded_axes(shape):
            source = op.attributes["permutation"][axis] if is_transpose else axis
            fills: list[Any] = [self.fill_of(x, source, shape[axis]) for x in operands]
            if not any(fill is None for fill in fills):
                with np.errstate(all="ignore"):
                    found[axis, shape[axis]] = np.asarray(_ON_FILLS.get(op.name, np.asarray)(*fills))
        if found:
            self.fills[result] = found


def _same(a: np.ndarray | None, b: np.ndarray | None) -> bool:
    """Return whether both numbers are known and have the same bits, so that NaN equals NaN."""
    return a is not None and b is not None and a.tobytes() == b.tobytes()
