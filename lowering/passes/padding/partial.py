"""Padding for a .tflite file. Composites stay whole, and only some Dims may be padded while others stay."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Mapping, Sequence

from lowering.ir import INT32, Builder, Module, Op, Tensor, dtypes
from lowering.library import activations, selection, suppression, windows
from lowering.passes.padding.padder import Padder
from shape_inference import Size, SizeEnv, names_in
from shape_inference.ceilings import Ceilings
from shape_inference.conditions import condition_names
from shape_inference.solving import DimSource


class _ReadsTrueSize(Exception):
    """The body of a composite needs a true size, so it cannot stay a composite."""


class PartialPadder(Padder):
    def __init__(self, sizes: SizeEnv, padded: Collection[str], b: Builder) -> None:
        """`b` has the Dims that are not `padded`."""
        super().__init__(sizes, b)
        self.padded = padded
        self._ceilings = Ceilings(sizes, padded)
        self._is_in_composite = False
        self._has_padding_within = functools.cache(lambda graph: any(map(self._involves_padding, graph.ops)))

    def upper_bound(self, size: Size) -> Size | None:
        return self._ceilings.of(size) if self.b.sizes.dims else super().upper_bound(size)

    def scalar(self, size: Size, *dtype: dtypes.DType) -> Tensor:
        if self._is_in_composite and not self.is_unpadded(size):
            raise _ReadsTrueSize
        return super().scalar(size, *dtype)

    def _involves_padding(self, op: Op) -> bool:
        if op.name == "bind_size":
            return op.attributes["name"] in self.padded
        shapes = [*(x.shape for x in (*op.operands, *op.results)), *op.sizes]
        return not all(self.is_unpadded(*shape) for shape in shapes) or any(
            map(self._has_padding_within, op.regions)
        )

    def rewrite(self, op: Op, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        if not self._involves_padding(op):
            return self.copy(op, *operands)
        if op.name == "composite" and (results := self._as_composite(op, operands)):
            return list(map(self.fit, results, map(self.padded_shape, op.results)))
        return super().rewrite(op, operands)

    def _as_composite(self, op: Op, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """Return the results of `op` as a composite on padded operands, or None if padding would harm it.

        Consumers have kernels for composites, so they are worth keeping.
        """
        b = self.b
        x = operands[0]
        if op.kind == "hlo_export.nms":
            count = x.shape[0]
            eligible = self.fit_axis(self.masked(op.operands[1], [0], value=False), 0, count)
            groups = self.fit_axis(operands[2], 0, count) if len(operands) > 2 else None
            return [suppression.nms(b, x, eligible, groups, op.attributes["threshold"])]
        if op.kind == "hlo_export.top_k":  # padding that ties with true elements stays behind them
            x = self.masked(op.operands[0], [x.rank - 1], dtypes.lowest(x.element))
            count = self.padded_shape(op.results[0])[-1]
            return selection.top_k(b, self.widened(x, x.rank - 1, count), count)
        if (result := self._on_masked(op, *operands)) is not None:
            return [result]
        given = {size for each in op.operands for size in each.shape}
        if not all(size in given or self.is_unpadded(size) for each in op.results for size in each.shape):
            return None
        if not self._are_padded_alike(op.operands):
            return None
        outer = self._is_in_composite
        self._is_in_composite = True
        try:
            return self.copy(op, *operands)
        except _ReadsTrueSize:
            b.location = op.location
            return None
        finally:
            self._is_in_composite = outer

    def _are_padded_alike(self, operands: Sequence[Tensor]) -> bool:
        """Return whether the axes that broadcast against each other get the same padded size.

        Axes that only a check makes equal, such as a count and the size of a weight, do not.
        """
        columns = itertools.zip_longest(*(reversed(x.shape) for x in operands), fillvalue=1)
        return all(self.is_unpadded(*column) or len(set(column) - {1}) == 1 for column in columns)

    def _on_masked(self, op: Op, x: Tensor, *others: Tensor) -> Tensor | None:
        """Return the composite on a masked operand, or None unless some number in the padding is harmless."""
        b = self.b
        old = op.operands[0]
        lowest = dtypes.lowest(x.element) if x.is_float else None
        attributes = {key: value for key, value in op.attributes.items() if key != "name"}
        is_pool = op.kind in ("hlo_export.max_pool", "hlo_export.avg_pool")
        overhanging = (
            [axis for axis, high in enumerate(attributes["high"], 2) if high != 0] if is_pool else []
        )
        match op.kind:
            case "hlo_export.softmax":
                return activations.softmax(b, self.masked(old, [attributes["axis"]], lowest), **attributes)
            case "hlo_export.max_pool" if x.is_float:
                return windows.max_pool(b, self.masked(old, overhanging, lowest), **attributes)
            case "hlo_export.avg_pool":
                return windows.avg_pool(b, self.masked(old, overhanging, 0), **attributes)
            case "hlo_export.conv_transpose" if self.is_unpadded(*op.operands[1].shape):
                image = self.fit_axis(self.masked(old, range(2, x.rank), 0), 1, others[0].shape[0])
                return windows.conv_transpose(b, image, others[0], **attributes)
        return None


def padded_axes(module: Module, padded: Collection[str]) -> dict[int, list[int]]:
    """Return the axes whose sizes depend on `padded` Dims, by the position of each output that has any."""
    found = (
        [axis for axis, size in enumerate(x.shape) if not names_in(size).isdisjoint(padded)]
        for x in module.results.outputs
    )
    return {place: axes for place, axes in enumerate(found) if axes}


def pad_dims(
    module: Module,
    padded: Collection[str],
    counted: Mapping[int, Sequence[int]],
    sources: Mapping[str, DimSource],
) -> Module:
    """Return `module` without the `padded` Dims.

    The `counted` axes of an output end in zeros, and an extra result is a vector with their true sizes.
    If there are `sources`, an extra parameter is a vector with the true size of each one's axis.
    """
    dims = [dim for name, dim in module.sizes.dims.items() if name not in padded]
    kept = [each for each in module.sizes.requirements if condition_names(each.condition).isdisjoint(padded)]
    p = PartialPadder(module.sizes, padded, Builder(SizeEnv(dims, kept)))
    main = module.main
    named = zip(main.parameters, module.parameter_names, strict=True)
    parameters = [p.b.parameter(x.element, p.padded_shape(x, name)) for x, name in named]
    if sources:
        sizes = p.b.parameter(INT32, [len(sources)])
        module = dataclasses.replace(module, extra=["sizes"])
        for place, (name, source) in enumerate(sources.items()):
            p.read_dim(name, source, sizes, place)
    results = module.ports.results(p.inline(main, parameters))
    for place, axes in counted.items():
        old = module.results.outputs[place]
        results.outputs[place] = p.masked(old, axes, 0)
        results.extra.append(p.shape_vector([old.shape[axis] for axis in axes]))
    return dataclasses.replace(module, main=p.b.finish(results.flat()), sizes=p.b.sizes)
