"""The padded program with `#stablehlo.bounds` types.

An op takes bounded operands only where XLA is known to handle them correctly. It does not for a padded
`reduce_window`, a dot with two bounded free axes, a reshape that splits or regroups, or a slice, so those
and the rest work on static, masked operands, and their results get their sizes back.
"""

import math
from collections.abc import Sequence

from lowering.ir import Op, Tensor, Trait, define, dtypes
from lowering.passes.padding.padder import Padder
from lowering.passes.padding.reshapes import groups_of
from shape_inference import Shape, SizeEnv, is_static

define("set_dimension_size", 2, "axis")
define("dynamic_reshape", 2)


class BoundedPadder(Padder):
    def __init__(self, sizes: SizeEnv) -> None:
        super().__init__(sizes)
        # For a static value and its true shape, the value with a bounded type that it was made from.
        self._bounded_versions: dict[tuple[Tensor, Shape], Tensor] = {}

    def rewrite(self, op: Op, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.b.in_region or all(is_static(*x.shape) for x in op.results):
            return super().rewrite(op, operands)
        if (native := self._native(op, operands)) is not None:
            return [self.fit(self._static(native, op.results[0].shape), self.padded_shape(op.results[0]))]
        results = super().rewrite(op, operands)
        if op.name in ("broadcast_in_dim", "iota", "composite"):  # typed only once a bounded op reads them
            return results
        return list(map(self.typed, results, op.results))

    def typed(self, x: Tensor, old: Tensor) -> Tensor:
        return self._static(self._bounded(x, old.shape), old.shape)

    def _set_size(self, x: Tensor, axis: int, size: Tensor, bounded: Sequence[int]) -> Tensor:
        types = [(x.element, x.shape, bounded)]
        return self.b.append("set_dimension_size", [x, size], {"axis": axis}, types)[0]

    def _bounded(self, x: Tensor, shape: Shape) -> Tensor:
        """Return the static `x` with a bounded type, whose true sizes are `shape`."""
        if (x, shape) in self._bounded_versions:
            return self._bounded_versions[x, shape]
        axes = self.padded_axes(shape)
        for count, axis in enumerate(axes, 1):
            x = self._set_size(x, axis, self.scalar(shape[axis]), axes[:count])
        return x

    def _static(self, bounded: Tensor, shape: Shape) -> Tensor:
        """Return `bounded` with a static type, in which its padding counts as elements."""
        x = bounded
        axes = self.padded_axes(shape)
        for count, axis in enumerate(axes, 1):
            x = self._set_size(x, axis, self.scalar(x.shape[axis]), axes[count:])
        self._bounded_versions[x, shape] = bounded
        return x

    def _native(self, op: Op, operands: Sequence[Tensor]) -> Tensor | None:
        """Return the op on bounded operands, or None if XLA is not known to handle that correctly."""
        result = op.results[0]
        padded_shape = self.padded_shape(result)
        name = op.name
        attributes = op.attributes
        if op.has(Trait.ELEMENTWISE) and name != "bitcast_convert" and not op.may_trap:
            operands = [self._bounded(self.fit(x, padded_shape), result.shape) for x in operands]
        elif name == "transpose":
            operands = [self._bounded(operands[0], op.operands[0].shape)]
        elif name == "reshape" and self._only_merges(op.operands[0].shape, result.shape):
            operands = [self._bounded(operands[0], op.operands[0].shape), self.shape_vector(result.shape)]
            name = "dynamic_reshape"
            attributes = {}
        elif name == "reduce_window":
            return self._pool(op)
        else:
            return None
        types = [(result.element, padded_shape, self.padded_axes(result.shape))]
        return self.b.append(name, operands, attributes, types)[0]

    def _pool(self, op: Op) -> Tensor | None:
        """Return a bounded `reduce_window`, or None if it changes which axes are dynamic.

        XLA leaves a window's padding out of the result's size, so a `pad` comes first.
        """
        old = op.operands[0]
        window = op.attributes
        if self.padded_axes(old.shape) != self.padded_axes(op.results[0].shape):
            return None
        identity = dtypes.identity_of(window["combiner"], old.element)
        x = self.masked(old, (axis for axis, high in enumerate(window["high"]) if high > 0), identity)
        x = self.b.pad(x, identity, window["low"], window["high"])
        shape = tuple(map(sum, zip(old.shape, window["low"], window["high"], strict=True)))
        unpadded = {**window, "low": (0,) * old.rank, "high": (0,) * old.rank}
        assert op.definition.shape is not None
        padded_shape = op.definition.shape(x.shape, **unpadded)
        axes = self.padded_axes(old.shape)
        return self.b.append(
            op.name, [self._bounded(x, shape)], unpadded, [(old.element, padded_shape, axes)]
        )[0]

    def _only_merges(self, old: Shape, new: Shape) -> bool:
        """Return whether a reshape only merges dynamic axes, in a way that keeps the padded size."""

        def merges(before: Shape, after: Shape) -> bool:
            padded = [self.padded_size(size) for size in before]
            if is_static(*before) or is_static(*after):
                return is_static(*before, *after)
            return len(after) == 1 and math.prod(padded) == self.padded_size(after[0]) and min(padded) > 1

        return all(merges(group.old, group.new) for group in groups_of(self.sizes, old, new))
