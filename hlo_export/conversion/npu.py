"""Buckets for the target "integer". They are made last, from the graph that was quantised for every size."""

from collections.abc import Mapping
from dataclasses import replace

from hlo_export.artifacts.tflite.buckets import Bucket, Buckets
from hlo_export.artifacts.tflite.description import tensor_names
from hlo_export.conversion import bucketing, late_shapes
from hlo_export.conversion.draft import Draft
from hlo_export.conversion.unit import Lowered, Unit
from hlo_export.errors import ExportError
from lowering.ir.stages import run_pass
from lowering.progress import progress
from lowering.tflite.ir.graph import Subgraph
from lowering.tflite.npu.entry import in_bucket, reads_sizes, refuse_sizes_as_numbers
from lowering.tflite.npu.masks import MOST
from shape_inference import SizeEnv
from shape_inference.solving import find_sources


def lower_for_buckets(units: Mapping[str, Unit]) -> Lowered:
    """Lower each signature with its Dims, and refuse at once what cannot have the buckets that it needs."""
    bucketing.require_known_dims(units)
    lowered = late_shapes.pad_late_sizes(units)
    for unit in lowered.units.values():
        if not _takes_buckets(unit, unit.main):
            continue
        if unit.padded_axes:
            raise ExportError('the target "integer" has no buckets for outputs whose sizes depend on values')
        refuse_sizes_as_numbers(unit.main)
        largest = bucketing.bucket_bounds(unit.module, unit.options.buckets)[-1]
        for name, size in zip(largest, bucketing.sizes_at(unit.module, largest), strict=True):
            if size > MOST:
                raise ExportError(
                    f"an NPU takes sizes as int16, but the Dim {name} makes an axis of {size:,}\n"
                    f"  fix: lower its max, so that the axis has at most {MOST:,} elements"
                )
    return lowered


def _takes_buckets(unit: Unit, main: Subgraph) -> bool:
    dims = find_sources([x.shape for x in main.inputs])
    return bool(dims) and (reads_sizes(main) or not dims.keys().isdisjoint(unit.options.buckets or ()))


def pad_to_buckets(draft: Draft, units: Mapping[str, Unit]) -> Draft:
    """Return the quantised draft with a static graph for each bucket, in place of those that need some."""
    entries = {}
    tables = {}
    taken_keys = set(units)
    for name, entry in draft.entries.items():
        unit = units[name]
        if not _takes_buckets(unit, entry.main):
            entries[name] = entry
            continue
        names, _ = tensor_names(draft.description.signatures[name], {}, takes_sizes=True)
        buckets: list[Bucket] = []
        for key, sizes, bounds in bucketing.keyed_bounds(unit, taken_keys):
            with progress(f"bucket {len(buckets) + 1}"):
                main = run_pass(unit.target.name, in_bucket, entry.main, entry.sizes, bounds)
            entries[key] = replace(entry, main=main, sizes=SizeEnv(), input_names=names)
            shapes = ([list(x.shape) for x in side] for side in (main.inputs, main.outputs))
            buckets.append(Bucket(key, sizes, *shapes))
        tables[name] = Buckets(bucketing.size_axes(unit.module), buckets)
    return Draft(entries, replace(draft.description, buckets=tables))
