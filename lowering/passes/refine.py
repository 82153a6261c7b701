"""Giving Dims their values."""

import dataclasses
from collections.abc import Mapping

from lowering.ir import Builder, Module, Op, Tensor, splat_value
from lowering.library import scaling
from lowering.passes.rewriter import Patterns, Rewriter
from shape_inference import Size, SizeEnv, substitute

_PATTERNS = Patterns()


class _Refiner(Rewriter):
    def __init__(self, sizes: SizeEnv, values: Mapping[str, Size]) -> None:
        super().__init__(Builder(sizes), _PATTERNS)
        self.dims = dict(values)

    def size(self, size: Size) -> Size:
        return substitute(size, self.dims)


@_PATTERNS.on(scaling.MULTIPLIED, scaling.DIVIDED)
def _known_product(r: _Refiner, op: Op, *operands: Tensor) -> list[Tensor] | None:
    return None if any(splat_value(x) is None for x in operands) else r.decompose(op, *operands)


@_PATTERNS.on("bind_size")
def _known_count(r: _Refiner, op: Op, count: Tensor) -> list[Tensor] | None:
    """Drop the binding of a Dim that is given a value, or whose value has become a constant."""
    name = op.attributes["name"]
    if name not in r.dims:
        low, high = r.b.sizes.dims[name].span
        if (value := splat_value(count)) is None or not low <= value <= high:
            return None
        r.dims[name] = int(value)  # it depended only on the Dims
        r.b.sizes = r.b.sizes.substituted({name: int(value)})
    return []


def refine(module: Module, values: Mapping[str, Size]) -> Module:
    """Return `module` with these Dims replaced, by numbers or by sizes in the other Dims."""
    return _Refiner(module.sizes.substituted(values), values).run(module) if values else module


def redeclare(module: Module, sizes: SizeEnv, values: Mapping[str, Size]) -> Module:
    """Return `module` for the narrower `sizes`, which lack the Dims that `values` replaces."""
    if sizes.dims == module.sizes.dims:
        return dataclasses.replace(module, sizes=sizes)
    return replace_dims(module, sizes, values)


def replace_dims(module: Module, sizes: SizeEnv, values: Mapping[str, Size]) -> Module:
    """Return `module` with all Dims in `values` replaced at once, by sizes in the Dims of `sizes`."""
    return _Refiner(sizes, values).run(module)
