"""Moving the state of a file into LiteRT's variables. It comes last, so that calibration can feed it."""

from collections.abc import Mapping
from dataclasses import replace

from hlo_export.artifacts.tflite.description import accessor_names, tensor_names
from hlo_export.conversion.draft import Draft
from hlo_export.conversion.temporary import TemporaryFile
from hlo_export.conversion.unit import Unit
from lowering.ir import Module
from lowering.ir.names import distinct
from lowering.ir.stages import run_pass
from lowering.tflite.file import tables
from lowering.tflite.ir.graph import Subgraph
from lowering.tflite.ir.variables import Variables
from shape_inference import SizeEnv

_ACCESSORS = ("get_state", "set_state")


def written(draft: Draft, mains: Mapping[str, Subgraph], units: Mapping[str, Unit]) -> TemporaryFile:
    """Return the finished file, in which `mains` take the place of the draft's graphs."""
    first, about = next(iter(units.values())), draft.description
    target, initial = first.target, about.initial_states()[first.name]
    if target.pad_quantized:
        return target.pad_quantized(draft.with_mains(mains), units).written()
    if first.options.state != "variables" or not about.shares_state:
        return draft.with_mains(mains).written()
    variables = Variables(initial, target.profile)
    entries = {}
    for name, entry in draft.entries.items():
        signature, main = about.signatures[name], mains[name]
        if signature.state:
            main = run_pass(
                target.name, variables.keep_inside, main, signature.ports, _unchanged(units[name].module)
            )
        inputs, outputs = tensor_names(replace(signature, state=[]), about.padded_axes.get(name, {}))
        outputs += entry.output_names[
            len(entry.output_names) - len(main.outputs) + len(outputs) :
        ]  # a barrier
        entries[name] = replace(entry, main=main, input_names=inputs, output_names=outputs)
    if target.has_accessors:
        getter, setter = accessors = distinct(_ACCESSORS, entries)
        names = accessor_names(initial)
        entries[getter] = tables.Entry(variables.reader(), SizeEnv(), target.profile, [], names)
        entries[setter] = tables.Entry(variables.writer(), SizeEnv(), target.profile, names, [])
        about = replace(about, accessors=accessors)
    else:
        signatures = {name: replace(each, state=[]) for name, each in about.signatures.items()}
        about = replace(
            about, signatures=signatures, initial_state={name: {} for name in signatures}, shares_state=False
        )
    return Draft(entries, replace(about, has_variables=True)).written()


def _unchanged(module: Module) -> list[str]:
    return [name for name, old in module.parameters.state.items() if module.results.state[name] is old]
