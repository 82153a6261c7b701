"""Integer outputs whose parts differ so much in range that one scale would lose some, as it would scores."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hlo_export.artifacts.tflite.description import PortGrids
from hlo_export.artifacts.tflite.model import TFLiteModel
from hlo_export.conversion import samples
from hlo_export.conversion.parts import Part, parts_of
from hlo_export.conversion.quality import relative_error
from hlo_export.conversion.unit import Unit
from hlo_export.errors import ExportError
from lowering.passes.splitting import split_outputs

_WORTH_SPLITTING = 0.05  # the relative error of a part from the output's own rounding
_UNBEARABLE = 0.15


@dataclass(frozen=True)
class CoarsePart:
    place: int  # of the output
    part: Part
    step: float  # of the output's grid
    largest: float  # of the part's values
    error: float


def coarse_parts(
    model: TFLiteModel, calls: Sequence[Sequence[np.ndarray]], grids: PortGrids
) -> Iterator[CoarsePart]:
    """Yield the parts of the float model's outputs for which these grids are too coarse."""
    seen = samples.while_they_fit(samples.outputs_of(model, samples.spread(calls, samples.MOST_MEASURED)))
    model.reset_state()
    for place, (name, grid) in enumerate(zip(model.signature.ports.outputs, grids.outputs, strict=False)):
        if grid is None:
            continue
        arrays = [outputs[name] for outputs in seen]
        for part in parts_of(arrays)[1:]:
            values = list(map(part.of, arrays))
            error = relative_error([grid.dequantize(grid.quantize(x)) for x in values], values)
            if error > _WORTH_SPLITTING:
                largest = max(float(np.abs(x).max(initial=0)) for x in values)
                yield CoarsePart(place, part, grid.scale, largest, error)


def split_mixed_outputs(unit: Unit, coarse: Sequence[CoarsePart]) -> Unit:
    """Give the parts outputs of their own, unless something counts on the outputs as they are."""
    module, given = unit.module, unit.options.integer_io
    calling = module.calling
    if unit.signature.task or any(place >= len(module.inputs) for place in calling.channels_last):
        return unit
    named = given if isinstance(given, Mapping) else {}
    axes = {
        each.place: each.part.axis
        for each in coarse
        if calling.output_names[each.place] not in named and each.place not in calling.squeezed
    }
    return replace(unit, module=split_outputs(module, axes))


def refuse(unit: Unit, coarse: Sequence[CoarsePart]) -> None:
    """Raise for a part that would be of no use."""
    for each in coarse:
        if each.error <= _UNBEARABLE:
            continue
        name = unit.module.calling.output_names[each.place]
        in_float = 'use target="cpu"' if unit.target.float_reference else "leave it out of integer_io"
        raise ExportError(
            f"the output {name!r} has values of very different ranges, and an integer tensor has one scale: "
            f"{name}{each.part} is at most {each.largest:.3g}, and would have steps of {each.step:.3g}\n"
            f"  fix: return those values as an output of their own; or {in_float}, so that it stays a float"
        )
