"""A file that the GPU takes whole: resizable if its graph allows that, and otherwise padded to buckets."""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress

from hlo_export.artifacts.tflite.buckets import Bucket, Buckets
from hlo_export.artifacts.tflite.checks import input_name
from hlo_export.artifacts.tflite.description import Description, PaddedAxes, tensor_names
from hlo_export.conversion.bucketing import Chosen, bucket_bounds
from hlo_export.conversion.draft import Draft
from hlo_export.conversion.temporary import TemporaryFile
from hlo_export.errors import ExportError
from hlo_export.interface.signature import Signature
from lowering.ir import LoweringError, Module
from lowering.ir.names import claim
from lowering.passes.checks import light_checks
from lowering.passes.padding import capped
from lowering.passes.padding.partial import pad_dims, padded_axes
from lowering.passes.python_floats import in_float32, with_float32_checks
from lowering.passes.refine import refine
from lowering.passes.unroll import without_control_flow
from lowering.tflite import profiles
from lowering.tflite.file import tables
from lowering.tflite.legalize.entry import legalize
from lowering.tflite.profiles import Profile
from shape_inference import SizeEnv, all_of, negate
from shape_inference.solving import find_sources


def draft(modules: Mapping[str, Module], profile: Profile, chosen: Chosen) -> Draft:
    known = [
        name
        for module in modules.values()
        for name, dim in module.sizes.dims.items()
        if not dim.value_dependent
    ]
    if unknown := [name for name in chosen or {} if name not in known]:
        raise ExportError(f"there is no Dim named {unknown[0]!r}; the Dims are {', '.join(known) or 'none'}")
    checks = host_checks({name: with_float32_checks(module) for name, module in modules.items()})
    modules = {name: in_float32(module) for name, module in modules.items()}
    signatures = {name: Signature.of(module) for name, module in modules.items()}
    entries, counted, buckets, keys = {}, {}, {}, set(modules)
    for name, module in modules.items():
        if entry := _unpadded(module, profile, chosen):
            entries[name] = entry
            continue
        if axes := padded_axes(module, module.sizes.dims):
            counted[name] = axes
        stored, buckets[name] = _padded(name, module, profile, chosen, axes, keys)
        entries.update(stored)
    state = {name: module.state for name, module in modules.items()}
    on_device = profile.name, buckets, checks
    description = Description(signatures, state, True, None, None, False, counted, *on_device)
    return Draft(entries, description)


def _entry(module: Module, profile: Profile, names: tuple[list[str], list[str]]) -> tables.Entry:
    main = legalize(module, profile, narrow=True, keep_nan=False)
    return tables.Entry(main, module.sizes, profile, *names)


def _unpadded(module: Module, profile: Profile, chosen: Chosen) -> tables.Entry | None:
    """A static module, or one in which no op computes with sizes."""
    dims, names = module.sizes.dims, tensor_names(Signature.of(module), {})
    if not dims:
        return _entry(without_control_flow(module), profile, names)
    if any(dim.value_dependent or name in (chosen or {}) for name, dim in dims.items()):
        return None
    if not any(op.name in ("if", "while") for op in module.main.ops):
        with suppress(LoweringError):  # what no form can do is refused with the padded one
            return _entry(module, profile, names)
    return None


def _padded(
    name: str, module: Module, profile: Profile, chosen: Chosen, axes: PaddedAxes, keys: set[str]
) -> tuple[dict[str, tables.Entry], Buckets]:
    sources = find_sources([x.shape for x in module.main.parameters])
    names, entries, buckets = tensor_names(Signature.of(module), axes, bool(sources)), {}, []
    for bounds in bucket_bounds(module, chosen):
        if (small := _within(module, bounds)) is None:
            continue
        static = pad_dims(without_control_flow(small), small.sizes.dims, axes, sources)
        sizes = [source.scale * bounds[dim] + source.offset for dim, source in sources.items()]
        label = f"{name}_{'x'.join(map(str, sizes))}"
        key = claim(label, keys, lambda count: label + "_" * count) if sizes else name  # noqa: B023
        entries[key] = _entry(static, profile, names)
        shapes = ([list(x.shape) for x in each] for each in (static.main.parameters, static.main.results))
        buckets.append(Bucket(key, sizes, *shapes))
    return entries, Buckets([[source.input, source.axis] for source in sources.values()], buckets)


def _within(module: Module, bounds: Mapping[str, int]) -> Module | None:
    """`module` for Dims up to `bounds`, or None if it serves no such sizes."""
    ranges = capped(SizeEnv(module.sizes.dims.values()), bounds)
    needs = [need.condition for need in module.sizes.requirements]
    if needs and ranges.proves(negate(all_of(*needs))):
        return None
    fixed = {name: bound for name, bound in bounds.items() if bound == module.sizes.dims[name].min}
    return refine(dataclasses.replace(module, sizes=capped(module.sizes, bounds)), fixed)


def host_checks(modules: Mapping[str, Module]) -> bytes:
    entries = {}
    for name, module in modules.items():
        if checks := light_checks(module):
            inputs = list(map(input_name, range(len(checks.main.parameters))))
            entries[name] = _entry(checks, profiles.CPU, (inputs, ["ok"]))
    return TemporaryFile(tables.build_model(entries, {})).contents()[:] if entries else b""
