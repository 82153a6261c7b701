"""A file's signatures as graphs of LiteRT's ops, before they are quantised and written."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

from hlo_export.artifacts.tflite.checks import input_name
from hlo_export.artifacts.tflite.description import Description
from hlo_export.conversion.temporary import TemporaryFile
from hlo_export.conversion.unit import Target, Unit
from hlo_export.interface.signature import Signature
from lowering.ir.stages import stage
from lowering.passes.checks import light_checks
from lowering.tflite.file import tables
from lowering.tflite.ir.graph import Subgraph


@dataclass(frozen=True)
class Draft:
    entries: Mapping[str, tables.Entry]
    description: Description

    def with_mains(self, mains: Mapping[str, Subgraph]) -> "Draft":
        entries = {key: replace(entry, main=mains[key]) for key, entry in self.entries.items()}
        return replace(self, entries=entries)

    def written(self) -> TemporaryFile:
        with stage("write", level=logging.DEBUG):
            model = tables.build_model(self.entries, self.description.to_metadata())
            return TemporaryFile(model, self.description.files())


def draft_for(target: Target, units: Mapping[str, Unit]) -> Draft:
    """Run the passes of `target` that lie between those at the boundary and quantisation."""
    units = {
        name: replace(unit, target=target, signature=Signature.of(unit.module))
        for name, unit in units.items()
    }
    checks = _host_checks(target.host_checks, units) if target.host_checks else b""
    lowered = target.choose_forms({name: unit.run(target.module_passes) for name, unit in units.items()})
    stored = {key: unit.run(target.subgraph_passes) for key, unit in lowered.units.items()}
    by_name = {unit.name: unit for unit in stored.values()}  # the buckets of a signature agree in these
    description = Description(
        signatures={name: unit.signature for name, unit in by_name.items()},
        initial_state={name: unit.module.state for name, unit in by_name.items()},
        narrowed=any(unit.options.narrow for unit in units.values()),
        quantization=None,
        late_shape=next((unit.late_origin for unit in stored.values() if unit.late_origin), None),
        padded_axes={name: unit.padded_axes for name, unit in by_name.items() if unit.padded_axes},
        target=target.profile.name,
        buckets=lowered.buckets,
        checks=checks,
        shares_state=any(unit.options.shares_state for unit in units.values()),
    )
    return Draft({key: unit.entry() for key, unit in stored.items()}, description)


def _host_checks(target: Target, units: Mapping[str, Unit]) -> bytes:
    """Return a file that makes only the checks of these signatures, or no bytes if they have none."""
    entries = {}
    for name, unit in units.items():
        unit = replace(unit, target=target).run(target.module_passes)
        checks = light_checks(unit.module)
        if checks is None:
            continue
        main = replace(unit, module=checks).lowered().main
        inputs = [input_name(place) for place in range(len(main.inputs))]
        entries[name] = tables.Entry(main, checks.sizes, target.profile, inputs, ["ok"])
    if not entries:
        return b""
    return TemporaryFile(tables.build_model(entries, {})).contents()[:]


def file_of_one(entry: tables.Entry) -> TemporaryFile:
    """Return a file with the one signature "main", for the converter's own measurements."""
    return TemporaryFile(tables.build_model({"main": entry}, {}))
