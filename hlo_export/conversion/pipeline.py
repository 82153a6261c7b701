"""From StableHLO to one .tflite file that serves every size."""

import dataclasses
import functools
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from hlo_export.artifacts.tflite.description import Description, tensor_names
from hlo_export.artifacts.tflite.model import TFLiteModel
from hlo_export.artifacts.tflite.report import Quantization
from hlo_export.conversion import boundary, gpu, integer_io, late_shapes, samples
from hlo_export.conversion.boundary import Names
from hlo_export.conversion.bucketing import Chosen
from hlo_export.conversion.draft import Draft
from hlo_export.conversion.integer_io import IntegerIO
from hlo_export.conversion.quantization import CALIBRATED, Quantizer
from hlo_export.conversion.samples import Samples
from hlo_export.conversion.temporary import TemporaryFile
from hlo_export.errors import ExportError
from hlo_export.interface.coverage import Coverage, Limit
from hlo_export.interface.signature import Signature
from lowering.ir import Module
from lowering.passes.narrowing import narrow_to_picks
from lowering.passes.quantization import rounds_tensors, without_dynamic_rounding
from lowering.passes.unroll import without_control_flow
from lowering.tflite import profiles
from lowering.tflite.convolutions import spare_products, winograd
from lowering.tflite.file import tables
from lowering.tflite.ir import variables
from lowering.tflite.legalize.emptiness import dims_to_fill
from lowering.tflite.legalize.entry import legalize
from lowering.tflite.profiles import Profile
from shape_inference import SizeEnv

if TYPE_CHECKING:
    from hlo_export.artifacts.program import Program

DEFAULT_SIGNATURE = "serving_default"

_COMPUTE_ON_INTEGERS = ("dynamic_int8", "dynamic_int4", *CALIBRATED)
_ALARMING_ERROR = 0.5


@dataclasses.dataclass(frozen=True)
class Options:
    """As `to_tflite` describes them."""

    mode: str | None = None
    samples: Samples = None
    input_names: Names = None
    output_names: Names = None
    channels_last: bool | Collection[str] = False
    narrow: bool = False
    keep_nan: bool = True
    fixed_size: bool | None = None
    profile: Profile = profiles.CPU
    buckets: Chosen = None
    accelerator: str = "cpu"
    keep_float: Collection[str] = ()
    integer_io: IntegerIO = None
    winograd: bool | None = False
    like_litert_torch: bool = False  # with prefixed tensor names, and no inputs or outputs for the state


def convert(programs: Mapping[str, "Program"], options: Options) -> TFLiteModel:
    """One file, with a signature for each program."""
    if not programs or not all(isinstance(name, str) and name.isprintable() and name for name in programs):
        raise ExportError(f"signatures need printable names, but got {list(programs)}")
    modules = {name: program.polymorphic for name, program in programs.items()}
    _require_known("input_names", options.input_names, modules)
    _require_known("output_names", options.output_names, modules)
    for name, module in modules.items():
        modules[name] = boundary.renamed(module, options.input_names, options.output_names)
    if not isinstance(options.channels_last, bool):
        _require_known("channels_last", set(options.channels_last), modules)
    for name, module in modules.items():
        module = boundary.adapted(narrow_to_picks(module), options.channels_last, options.narrow)
        modules[name] = _filled(module, programs[name].signature)
    _require_known("integer_io", options.integer_io, modules)
    if options.mode in _COMPUTE_ON_INTEGERS or any(map(rounds_tensors, modules.values())):
        options = dataclasses.replace(options, keep_nan=False)
    unrounded = {name: new for name, old in modules.items() if (new := without_dynamic_rounding(old))}
    modules |= unrounded
    quantizer = Quantizer(options.mode, options.profile, options.keep_float, bool(unrounded))
    if options.mode or options.integer_io or options.profile.is_integer:
        file, outcome = _quantized(programs, modules, options, quantizer)
    else:
        draft = _draft(modules, options)
        file, outcome = draft.written(quantizer.run(draft, {})[0]), None
    model = TFLiteModel(file, quantization=outcome, origins=programs, accelerator=options.accelerator)
    file.forget_path()
    return model


def _quantized(
    programs: Mapping[str, "Program"], modules: Mapping[str, Module], options: Options, quantizer: Quantizer
) -> tuple[TemporaryFile, Quantization]:
    """The float file gives the ranges of the ports, and is what the error is measured against."""
    is_integer = options.profile.is_integer
    draft = _draft(modules, dataclasses.replace(options, profile=profiles.CPU) if is_integer else options)
    original = TFLiteModel(draft.written())
    calls = {} if options.samples is None else samples.from_samples(original.signatures, options.samples)
    grids = {}
    if options.integer_io or is_integer:
        default = CALIBRATED[options.mode or "int8"] if is_integer else None
        for name, module in modules.items():
            grids[name] = integer_io.port_grids(
                module, options.integer_io, default, original[name], calls.get(name, ())
            )
        draft = _draft(
            {name: integer_io.with_levels(modules[name], grids[name]) for name in modules}, options
        )
    draft = Draft(
        draft.entries, dataclasses.replace(draft.description, quantization=options.mode, grids=grids)
    )
    feeds = {}
    if options.mode in CALIBRATED:
        feeds = samples.feeds(TFLiteModel(draft.written()) if grids else original, calls)
    mains, spared = quantizer.run(draft, feeds)
    file, source = draft.written(mains), "the samples" if calls else "the export's example"
    error = samples.largest_error(
        original, TFLiteModel(file), calls or samples.from_examples(programs, original.signatures)
    )
    label = options.mode or "integer inputs and outputs"
    if error is not None and not error < _ALARMING_ERROR:
        warnings.warn(
            f"{label} changes the outputs by {error:.0%} on {source}; try another mode", stacklevel=4
        )
    return file, Quantization(label, original.file.size, error, None if error is None else source, spared)


def _require_known(option: str, names: object, modules: Mapping[str, Module]) -> None:
    """An option that picks tensors by name must find each in some signature."""
    if isinstance(names, Mapping | set):
        ports = [module.ports for module in modules.values()]
        known = [name for each in ports for name in each.inputs if option != "output_names"]
        known += [name for each in ports for name in each.outputs if option != "input_names"]
        if unknown := [name for name in names if name not in known]:
            raise ExportError(f"{option} has {unknown[0]!r}, which is not one of {known}")


def _filled(module: Module, declared: Signature) -> Module:
    """`module` without the empty inputs that LiteRT's kernels cannot take, and with that as a limit."""
    dims, coverage = dict(module.sizes.dims), Coverage.of(module)
    limits = list(coverage.limits)
    for name, location in dims_to_fill(module).items():
        dims[name], point = dataclasses.replace(dims[name], min=1), {**module.sizes.examples, name: 0}
        reason = f"LiteRT's kernel takes no empty tensor\nfix: give {name} a min of 1"
        origin = str(location) if location.file else ""
        limits.append(Limit(f"1 <= {name}", origin, reason, point, declared.shapes_at(point)))
        limits[-1].warn("the file")
    module = dataclasses.replace(module, sizes=SizeEnv(dims.values(), module.sizes.requirements))
    return dataclasses.replace(coverage, limits=limits).attached_to(module)


def _tiles(options: Options) -> Sequence[winograd.Tile]:
    if options.mode:  # Winograd's form would magnify the rounding
        return ()
    if options.winograd is None:
        return winograd.LOCAL_TILES
    return winograd.ALL_TILES if options.winograd else ()


def _draft(modules: Mapping[str, Module], options: Options) -> Draft:
    if options.profile.is_gpu:
        return gpu.draft(modules, options.profile, options.buckets)
    profile = options.profile
    to_litert = functools.partial(legalize, profile=profile, narrow=options.narrow, keep_nan=options.keep_nan)
    signatures, entries, state, padded, origin = {}, {}, {}, {}, None
    for name, module in modules.items():
        signature = Signature.of(module)
        if profile.is_integer:
            module = without_control_flow(module)
        made = late_shapes.legalized(module, to_litert, options.fixed_size)
        module, main = made.module, made.main
        origin = origin or made.late_origin
        if made.padded_axes:
            padded[name] = made.padded_axes
        if not profile.is_integer and options.mode in (None, "dynamic_int8"):
            spare_products(main, module.sizes, profile, _tiles(options))
        state[name] = module.state
        if options.like_litert_torch and module.state:
            variables.keep_inside(main, module, name, profile)
            signature, state[name] = dataclasses.replace(signature, state=[]), {}
        signatures[name] = signature
        names = tensor_names(signature, made.padded_axes)
        entries[name] = tables.Entry(main, module.sizes, profile, *names, options.like_litert_torch)
        if made.has_late_outputs:
            has_barrier = options.fixed_size is None
            warnings.warn(late_shapes.warning(made, has_barrier), stacklevel=4)
            if has_barrier:
                entries[name] = late_shapes.with_barrier(entries[name])
    checks = gpu.host_checks(modules) if options.profile.is_integer else b""
    has_variables = options.like_litert_torch and any(module.state for module in modules.values())
    description = Description(
        signatures,
        state,
        options.narrow,
        None,
        origin,
        has_variables,
        padded,
        options.profile.name,
        {},
        checks,
    )
    return Draft(entries, description)
