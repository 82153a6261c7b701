"""Giving a module other Dims: new names, narrower ranges, and examples."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from lowering.ir import Module
from lowering.passes.refine import replace_dims
from shape_inference import (
    DimRange,
    ExportError,
    Shape,
    Size,
    SizeEnv,
    all_of,
    canonical,
    ceildiv,
    eq,
    floordiv,
    format_condition,
    format_size,
    names_in,
    substitute,
)  # fmt: skip
from shape_inference.conditions import map_sizes
from shape_inference.regions import Region
from shape_inference.settlement import Settlement
from shape_inference.solving import find_sources, linear_form

_BATCH, _LENGTH, _VOLUME_SIDE = 2, 128, 16  # the sizes of a made-up example


def in_terms_of(old: Size, new: Size) -> tuple[str, Size] | None:
    """Return the Dim in `old` and the value of it that makes `old` equal `new`, or None if there is none."""
    if (form := linear_form(old)) is None:
        return None
    name, scale, offset = form
    value = floordiv(canonical(new - offset), scale)
    is_exact = canonical(scale * value + offset) == new and (isinstance(value, int) or linear_form(value))
    return (name, value) if is_exact else None


def declare(module: Module, pairs: Sequence[tuple[Size, Size]], ranges: Mapping[str, DimRange]) -> Module:
    """Return `module` in new Dims, whose ranges are `ranges`.

    Each pair holds a size of the module, and what that size is in the new Dims.
    """
    old = module.sizes
    values: dict[str, Size] = {}  # of the old Dims, in the new ones
    for name, value in filter(None, (in_terms_of(*pair) for pair in pairs)):
        values.setdefault(name, value)
    dims = dict(ranges)
    for name, value in values.items():
        _narrow(dims, old.dims[name], value)
    for name in (name for name in old.dims if name not in values):
        if name in dims:
            raise ExportError(
                f"the program has another Dim named {name!r}; declare that axis too, or use another name"
            )
        limit = old.dims[name].limit
        if limit is not None:
            limit = substitute(limit, values)
        dims[name] = dataclasses.replace(old.dims[name], limit=limit)
    sizes = SizeEnv(dims.values())
    for before, after in pairs:
        if names_in(after) - names_in(*values.values()) or (isinstance(before, int) and before != after):
            raise ExportError(
                f"an axis that the program needs to be {old.describe(before)} cannot be {format_size(after)}"
            )
        sizes.require(eq(substitute(before, values), after))
    for requirement in old.requirements:
        condition = map_sizes(requirement.condition, lambda size: substitute(size, values))
        sizes.require(condition, requirement.origin)
    settled = Settlement(sizes, unnamed=old.dims.keys() - values.keys()).run()
    if settled.refusals:
        raise ExportError(
            f"the program needs {format_condition(settled.refusals[0].condition)}; declare only such sizes"
        )
    values = settled.replaced | {name: substitute(size, settled.replaced) for name, size in values.items()}
    shapes = [tuple(substitute(size, values) for size in x.shape) for x in module.main.parameters]
    return replace_dims(module, _with_examples(settled.sizes, shapes), values)


def _narrow(dims: dict[str, DimRange], old: DimRange, value: Size) -> None:
    """Keep `value` within the range of `old`. A declared min may rise, and a missing max be filled in."""
    low, high = old.span
    if (form := linear_form(value)) is None:
        if not low <= value <= high:
            raise ExportError(f"the program needs {old}, so that cannot be {value}")
        return
    name, scale, offset = form
    dim = dims[name]
    least = max(dim.min or 0, ceildiv(int(max(low, 0)) - offset, scale))
    most = dim.max if math.isinf(high) else (int(high) - offset) // scale
    exceeds_old = dim.max is not None and most is not None and most < dim.max
    is_empty = least > dim.span[1] or (most is not None and least > most)
    if exceeds_old or is_empty:
        raise ExportError(f"the program needs {old}, which {format_size(value)} with {dim} does not keep to")
    dim = dataclasses.replace(dim, min=least, max=most if dim.max is None else dim.max)
    example = dim.example if old.example is None else (old.example - offset) // scale
    dims[name] = dataclasses.replace(dim, example=None if example is None else dim.nearest(example))


def _typical_size(axis: int, rank: int) -> int:
    if axis == 0 and rank > 1:
        return _BATCH
    return _LENGTH if rank <= 4 else _VOLUME_SIDE


def _with_examples(sizes: SizeEnv, shapes: Sequence[Shape]) -> SizeEnv:
    """Return `sizes` with an example for every Dim, at which all requirements hold.

    Files are first allocated at the example, and costs are estimated there.
    """
    dims = dict(sizes.dims)
    for name, source in find_sources(shapes).items():
        if dims[name].example is None:
            wanted = _typical_size(source.axis, rank=len(shapes[source.input]))
            example = dims[name].nearest(max(wanted // source.scale, 2))
            dims[name] = dataclasses.replace(dims[name], example=example)
    needs = all_of(*(requirement.condition for requirement in sizes.requirements))
    if not SizeEnv(dims.values()).holds_for_example(needs):
        examples = SizeEnv(dims.values()).examples
        if not (point := Region(SizeEnv(dims.values())).nearest_point(examples, needs)):
            raise ExportError(f"no sizes were found that satisfy {format_condition(needs)}")
        dims |= {name: dataclasses.replace(dims[name], example=value) for name, value in point.items()}
    return SizeEnv(dims.values(), sizes.requirements)
