"""A file that the GPU takes whole: resizable if its graph allows that, and otherwise padded to buckets."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from hlo_export.artifacts.tflite.buckets import Bucket, Buckets
from hlo_export.conversion import bucketing
from hlo_export.conversion.passes import unroll_control_flow
from hlo_export.conversion.unit import Lowered, Unit
from lowering.ir import LoweringError
from lowering.ir.stages import run_pass
from lowering.passes.float16 import within_float16
from lowering.passes.padding import capped
from lowering.passes.padding.partial import pad_dims, padded_axes
from lowering.passes.refine import refine
from lowering.progress import progress
from shape_inference.solving import find_sources


def stay_within_float16(unit: Unit) -> Unit:
    """Scale norms, sums and attention, so that a GPU that computes in float16 does not overflow."""
    return replace(unit, module=within_float16(unit.module))


def resize_or_pad_to_buckets(units: Mapping[str, Unit]) -> Lowered:
    """Lower each signature as it is if the GPU can resize it, and otherwise once for each bucket."""
    bucketing.require_known_dims(units)
    stored: dict[str, Unit] = {}
    buckets = {}
    taken_keys = set(units)
    for name, unit in units.items():
        unpadded = _unpadded(unit)
        if unpadded is not None:
            stored[name] = unpadded
            continue
        padded, buckets[name] = _padded(unit, taken_keys)
        stored.update(padded)
    return Lowered(stored, buckets)


def _unpadded(unit: Unit) -> Unit | None:
    """Return the lowered unit if it is static, or if none of its ops computes with sizes."""
    dims = unit.module.sizes.dims
    if not dims:
        return unit.run([unroll_control_flow]).lowered()
    chosen = unit.options.buckets or {}
    if any(dim.value_dependent or name in chosen for name, dim in dims.items()):
        return None
    if any(op.name in ("if", "while") for op in unit.module.main.ops):
        return None
    with suppress(LoweringError):  # what no form can do is refused with the padded one
        return unit.lowered()
    return None


def _padded(unit: Unit, taken_keys: set[str]) -> tuple[dict[str, Unit], Buckets]:
    """Return a static, lowered unit for each bucket by its key, and the table from which a caller picks."""
    module = unit.module
    sources = find_sources([x.shape for x in module.main.parameters])
    unit = replace(unit, padded_axes=padded_axes(module, module.sizes.dims), takes_sizes=bool(sources))
    stored = {}
    buckets: list[Bucket] = []
    for key, sizes, bounds in bucketing.keyed_bounds(unit, taken_keys):
        with progress(f"bucket {len(buckets) + 1}"):
            small = run_pass(unit.target.name, restrict_to_bucket, unit, bounds).run([unroll_control_flow])
            dims = small.module.sizes.dims
            static = run_pass(unit.target.name, pad_dims, small.module, dims, unit.padded_axes, sources)
            stored[key] = replace(unit, module=static).lowered()
        inputs = [list(x.shape) for x in static.main.parameters]
        outputs = [list(x.shape) for x in static.main.results]
        buckets.append(Bucket(key, sizes, inputs, outputs))
    return stored, Buckets(bucketing.size_axes(module), buckets)


def restrict_to_bucket(unit: Unit, bounds: Mapping[str, int]) -> Unit:
    """Lower the max of each Dim to its bound. A Dim that is left with one value becomes that number."""
    sizes = unit.module.sizes
    fixed = {name: bound for name, bound in bounds.items() if bound == sizes.dims[name].min}
    module = replace(unit.module, sizes=capped(sizes, bounds))
    return replace(unit, module=refine(module, fixed))
