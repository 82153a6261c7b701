"""Choosing the sizes at which a padded file stores a static signature."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from hlo_export.conversion.options import BucketSizes
from hlo_export.conversion.unit import Unit
from hlo_export.errors import ExportError
from hlo_export.runtime.xla.buckets import BucketBounds
from lowering.ir import Module
from lowering.ir.names import claim
from lowering.passes.padding import capped
from shape_inference import DimRange, SizeEnv, all_of, negate
from shape_inference.solving import DimSource, find_sources

MAX_BUCKETS = 64
_DEFAULT_BUCKETS = 4  # for each group of Dims
_WIDE_RANGE = 64  # a lone Dim whose range spans this factor is quartered from bucket to bucket, not halved

Bounds = dict[str, int]  # the largest value of some Dims


def require_known_dims(units: Mapping[str, Unit]) -> None:
    dims = [dim for unit in units.values() for dim in unit.module.sizes.dims.values()]
    known = [dim.name for dim in dims if not dim.value_dependent]
    for unit in units.values():
        for name in unit.options.buckets or {}:
            if name not in known:
                raise ExportError(
                    f"there is no Dim named {name!r}; the Dims are {', '.join(known) or 'none'}"
                )


def keyed_bounds(unit: Unit, taken_keys: set[str]) -> Iterator[tuple[str, list[int], Bounds]]:
    """Yield the key, the largest sizes and the bounds of each bucket that serves any size."""
    for bounds in bucket_bounds(unit.module, unit.options.buckets):
        if _serves_sizes_within(unit.module, bounds):
            sizes = sizes_at(unit.module, bounds)
            yield _new_key(unit.name, sizes, taken_keys), sizes, bounds


def sizes_at(module: Module, bounds: Bounds) -> list[int]:
    """Return what the input `sizes` holds at these values of the Dims."""
    return [source.scale * bounds[dim] + source.offset for dim, source in _sources(module).items()]


def size_axes(module: Module) -> list[list[int]]:
    """Return the input and the axis of each element of `sizes`."""
    return [[source.input, source.axis] for source in _sources(module).values()]


def _sources(module: Module) -> dict[str, DimSource]:
    return find_sources([x.shape for x in module.main.parameters])


def _new_key(name: str, sizes: list[int], taken_keys: set[str]) -> str:
    if not sizes:
        return name
    label = f"{name}_{'x'.join(map(str, sizes))}"
    return claim(label, taken_keys, lambda count: label + "_" * count)


def _serves_sizes_within(module: Module, bounds: Mapping[str, int]) -> bool:
    conditions = [requirement.condition for requirement in module.sizes.requirements]
    ranges = capped(SizeEnv(module.sizes.dims.values()), bounds)
    return not conditions or not ranges.proves(negate(all_of(*conditions)))


def bucket_bounds(module: Module, chosen: BucketSizes) -> list[Bounds]:
    """Return the bounds of each bucket, the smallest first. The last bucket serves every size."""
    sources = _sources(module)
    dims = [module.sizes.dims[name] for name in sources]
    for dim in dims:
        if dim.max is None:
            raise ExportError(
                f"this target needs the model padded to fixed sizes, but the Dim {dim.name} has no max\n"
                f'  fix: declare Dim("{dim.name}", max=...) or Dim.DYNAMIC(max=...)'
            )
    # A bucket takes one choice from each group.
    chosen = {name: values for name, values in (chosen or {}).items() if name in sources}
    if chosen:
        values = BucketBounds(module.sizes, chosen).bounds
        groups = [[{name: value} for value in values[name]] for name in sources]
    else:
        groups = _default_groups(dims, sources)
    count = math.prod(map(len, groups))
    if count > MAX_BUCKETS:
        raise ExportError(f"these buckets make {count} signatures, but a file takes at most {MAX_BUCKETS}")
    distinct = set()
    for choices in itertools.product(*groups):
        bounds = {name: value for choice in choices for name, value in choice.items()}
        distinct.add(tuple(bounds[name] for name in sources))
    ordered = sorted(distinct, key=lambda sizes: (math.prod(sizes), sizes))
    return [dict(zip(sources, sizes, strict=True)) for sizes in ordered]


def _default_groups(dims: Sequence[DimRange], sources: Mapping[str, DimSource]) -> list[list[Bounds]]:
    """Beside other Dims, a batch gets only its smallest and its largest size."""
    batches = [dim for dim in dims if sources[dim.name].axis == 0]
    others = [dim for dim in dims if dim not in batches]
    if not batches or not others:
        return [_shrinking(dims)]
    return [_shrinking(others), [_divided(batches, math.inf), _divided(batches, 1)]]


def _divided(dims: Sequence[DimRange], divisor: float) -> Bounds:
    """Return the max of each Dim over `divisor`, but no less than its min or than 1."""
    bounds = {}
    for dim in dims:
        least, most = dim.span
        bounds[dim.name] = max(math.ceil(most / divisor), int(least), 1)
    return bounds


def _shrinking(dims: Sequence[DimRange]) -> list[Bounds]:
    """Return bounds in which the Dims shrink together, as the sides of an image do."""
    factor = 2
    if len(dims) == 1:
        least, most = dims[0].span
        if most >= _WIDE_RANGE * max(least, 1):
            factor = 4
    return [_divided(dims, factor**step) for step in range(_DEFAULT_BUCKETS)]
