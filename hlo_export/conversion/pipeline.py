"""From StableHLO to one .tflite file that serves every size, by the passes of a target."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from hlo_export.artifacts.tflite.description import PortGrids
from hlo_export.artifacts.tflite.model import TFLiteModel
from hlo_export.artifacts.tflite.report import Quantization
from hlo_export.conversion import assessment, boundary, integer_io, mixed_outputs, samples, targets
from hlo_export.conversion.draft import draft_for
from hlo_export.conversion.options import ConversionOptions
from hlo_export.conversion.quantization import CALIBRATED, quantize_draft
from hlo_export.conversion.temporary import TemporaryFile
from hlo_export.conversion.unit import Target, Unit
from hlo_export.conversion.variables import written
from hlo_export.errors import ExportError
from hlo_export.interface.signature import LOOKAHEAD
from lowering.ir import Module
from lowering.ir.stages import record, run_pass, stage
from lowering.passes.quantization import rounds_tensors
from lowering.tflite.quant.weights import INT4_MODES

if TYPE_CHECKING:
    from hlo_export.artifacts.program import Program

DEFAULT_SIGNATURE = "serving_default"

_COMPUTE_ON_INTEGERS = ("dynamic_int8", "dynamic_int4", "dynamic_int4_per_channel", *CALIBRATED)


def convert(
    programs: Mapping[str, "Program"], options: ConversionOptions, target: Target = targets.CPU
) -> TFLiteModel:
    """Return one file, with a signature for each program."""
    # It imports JAX, which running a file does not need.
    from hlo_export.artifacts.methods import shares_state, with_distinct_state

    if not programs or not all(isinstance(name, str) and name.isprintable() and name for name in programs):
        raise ExportError(f"signatures need printable names, but got {list(programs)}")
    options = replace(options, **target.implied_options)
    programs = _without_idle_lookahead(programs, options, target)
    in_variables = options.state == "variables" and any(each.signature.state for each in programs.values())
    if in_variables or shares_state(programs):
        programs, options = with_distinct_state(programs), replace(options, shares_state=True)
    with stage("convert"):
        units = _at_boundary(programs, options, target)
        if options.mode or options.integer_io or target.float_reference:
            file, outcome = _quantized(programs, units, options, target)
        else:
            draft = draft_for(target, units)
            done = quantize_draft(draft, units, feeds={})  # the model may have scales of its own
            file = written(draft, {key: unit.entry.main for key, unit in done.items()}, units)
            outcome = None
        model = TFLiteModel(file, quantization=outcome, origins=programs, accelerator=options.accelerator)
    file.forget_path()
    return model


def _without_idle_lookahead(
    programs: Mapping[str, "Program"], options: ConversionOptions, target: Target
) -> Mapping[str, "Program"]:
    """Leave that program for generation out of a file for an accelerator, and if the samples pass over it."""
    lacks_samples = isinstance(options.samples, Mapping) and LOOKAHEAD not in options.samples
    is_idle = lacks_samples or "buckets" in target.own_options
    if is_idle and any(program.signature.generation for program in programs.values()):
        return {name: program for name, program in programs.items() if name != LOOKAHEAD}
    return programs


def _at_boundary(
    programs: Mapping[str, "Program"], options: ConversionOptions, target: Target
) -> dict[str, Unit]:
    """Return a unit for each program, with the names, layouts and types that the file's ports will have."""
    units = {}
    for name, module in _renamed(programs, options).items():
        unit = Unit(name, module, programs[name].signature, target, options)
        record(f"{target.name}.input", unit, is_new=False)
        units[name] = unit.run(target.boundary_passes)
    model_rounds = any(unit.rounds_dynamically or rounds_tensors(unit.module) for unit in units.values())
    if model_rounds or options.mode in _COMPUTE_ON_INTEGERS:  # integers cannot carry a NaN anyway
        options = replace(options, keep_nan=False)
    return {name: replace(unit, options=options) for name, unit in units.items()}


def _renamed(programs: Mapping[str, "Program"], options: ConversionOptions) -> dict[str, Module]:
    """Return the modules with the new names of their ports, by which the other options pick those."""
    modules = {name: program.polymorphic for name, program in programs.items()}
    _require_known("input_names", options.input_names, modules)
    _require_known("output_names", options.output_names, modules)
    for name, module in modules.items():
        modules[name] = boundary.renamed(module, options.input_names, options.output_names)
    if not isinstance(options.channels_last, bool):
        _require_known("channels_last", set(options.channels_last), modules)
    _require_known("integer_io", options.integer_io, modules)
    return modules


def _require_known(option: str, names: object, modules: Mapping[str, Module]) -> None:
    """An option that picks tensors by name must find each in some signature."""
    if not isinstance(names, Mapping | set):
        return
    known = []
    if option != "output_names":
        known += [name for module in modules.values() for name in module.ports.inputs]
    if option != "input_names":
        known += [name for module in modules.values() for name in module.ports.outputs]
    for name in names:
        if name not in known:
            raise ExportError(f"{option} has {name!r}, which is not one of {known}")


def _quantized(
    programs: Mapping[str, "Program"], units: Mapping[str, Unit], options: ConversionOptions, target: Target
) -> tuple[TemporaryFile, Quantization]:
    """Return the quantised file, and how it compares with the float one.

    The float file is made first. It gives the ranges of the ports, and the error is measured against it.
    """
    draft = draft_for(target.float_reference or target, units)
    original = TFLiteModel(draft.written())
    calls = {} if options.samples is None else samples.from_samples(original.signatures, options.samples)
    grids = _port_grids(units, original, calls)
    if coarse := _coarse_parts(original, calls, grids):
        units = {
            name: run_pass(target.name, mixed_outputs.split_mixed_outputs, unit, coarse.get(name, ()))
            for name, unit in units.items()
        }
        original = TFLiteModel(draft_for(target.float_reference or target, units).written())
        grids = _port_grids(units, original, calls)
        for name, parts in _coarse_parts(original, calls, grids).items():
            mixed_outputs.refuse(units[name], parts)
    if grids:
        units = {
            name: run_pass(target.name, quantize_ports, unit, grids[name]) for name, unit in units.items()
        }
        draft = draft_for(target, units)
    draft = replace(draft, description=replace(draft.description, quantization=options.mode, grids=grids))
    feeds = {}
    if calls and options.mode in (*CALIBRATED, *INT4_MODES, "dynamic_int8"):
        feeds = samples.feeds(TFLiteModel(draft.written()) if grids else original, calls)
    done = quantize_draft(draft, units, feeds=feeds)
    file = written(draft, {key: unit.entry.main for key, unit in done.items()}, units)
    with stage("measure_error"):
        examples = {} if calls else samples.from_examples(programs, original.signatures)
        return file, assessment.assess(original, TFLiteModel(file), draft, done, calls, examples)


def _port_grids(
    units: Mapping[str, Unit], original: TFLiteModel, calls: samples.Calls
) -> dict[str, PortGrids]:
    """Return the scales of each signature's ports, if the options or the target make any an integer."""
    grids = {}
    seen_state = None
    for name, unit in units.items():
        options = unit.options
        if unit.target.float_reference:
            default = CALIBRATED[options.mode or "int8"]
        elif options.integer_io:
            default = None
        else:
            continue
        seen_state = seen_state or samples.state_ranges(original, calls)
        own_calls = calls.get(name, ())
        grids[name] = integer_io.port_grids(
            unit.module, options.integer_io, default, original[name], own_calls, seen_state[name]
        )
    return grids


def _coarse_parts(
    original: TFLiteModel, calls: samples.Calls, grids: Mapping[str, PortGrids]
) -> dict[str, list[mixed_outputs.CoarsePart]]:
    """Return the parts of outputs that their ports would round too coarsely, for the signatures with any."""
    found = {
        name: list(mixed_outputs.coarse_parts(original[name], calls[name], grids[name]))
        for name in calls
        if name in grids
    }
    return {name: parts for name, parts in found.items() if parts}


def quantize_ports(unit: Unit, grids: PortGrids) -> Unit:
    """Take and return integers where `grids` gives a port a scale."""
    return replace(unit, module=integer_io.with_integer_ports(unit.module, grids))
