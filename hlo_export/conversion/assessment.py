"""Comparing a quantised file with the float one, for its report. One that has lost an output is refused."""

import functools
from collections.abc import Mapping
from dataclasses import replace

from hlo_export.artifacts.tflite.model import TFLiteModel
from hlo_export.artifacts.tflite.report import (
    LayerShare,
    OutputQuality,
    Quantization,
    SparedLayer,
    with_shares,
)
from hlo_export.conversion import samples, sensitivity
from hlo_export.conversion.draft import Draft
from hlo_export.conversion.quality import ALL_OF_IT, Yardstick, caches_of, counted_axes
from hlo_export.conversion.quantization import QuantizationUnit
from hlo_export.errors import ExportError, VerificationError
from hlo_export.interface.coverage import warn_caller
from lowering.ir.stages import stage
from lowering.tflite.quant.weights import name_of

_ALARMING_LOSS = 0.5


def assess(
    original: TFLiteModel,
    small: TFLiteModel,
    draft: Draft,
    units: Mapping[str, QuantizationUnit],
    given: samples.Calls,
    examples: samples.Calls,
) -> Quantization:
    """Return how `small` compares on the samples that were `given`, or else on the `examples`."""
    calls = {
        name: [[x.copy() for x in arrays] for arrays in samples.spread(each, samples.MOST_MEASURED)]
        for name, each in (given or examples).items()
    }
    spared = [
        SparedLayer(name_of(each.node), "dynamic_int8" if each.is_dynamic else "float", each.error)
        for unit in units.values()
        for each in unit.spared
    ]
    mode = small.description.quantization or "integer inputs and outputs"
    if not calls:
        return Quantization(mode, original.file.size, spared=spared)
    outcome = Quantization(
        mode,
        original.file.size,
        measured_on="the samples" if given else "the export's example",
        outputs=_compared(original, small, calls),
        spared=spared,
        samples=calls if given else {},
        measure_layers=functools.partial(_layer_shares, draft, units, calls),
    )
    for output in outcome.outputs:
        # An example may be noise, on which a model that is good for real inputs can be far off.
        if output.is_gone or (given and output.largest_error >= ALL_OF_IT):
            opening = f"{mode} loses an output on {outcome.measured_on}: {output}"
            raise VerificationError("\n  ".join([opening, *advice(outcome, small.description.target)]))
    worst = max(outcome.outputs, key=lambda output: output.loss, default=None)
    if worst and worst.loss >= _ALARMING_LOSS:
        message = f"{mode} changes the outputs by {worst.loss:.0%} on {outcome.measured_on}: {worst}"
        warn_caller(UserWarning(f"{message}; try another mode"))
    return outcome


def advice(outcome: Quantization, target: str) -> list[str]:
    """Return the lines of an error that say where a file loses accuracy, and what to do."""
    lines = [f"the layers' shares: {with_shares(outcome.layers)}"] if outcome.layers else []
    if target == "integer":
        return [*lines, 'fix: use quantize="int16", or target="cpu", which can keep some layers in float']
    return [*lines, "fix: name the worst layers in keep_float=, or use more bits"]


def _compared(original: TFLiteModel, small: TFLiteModel, calls: samples.Calls) -> list[OutputQuality]:
    found = []
    for name, own_calls in calls.items():
        expected = samples.while_they_fit(samples.outputs_of(original[name], own_calls))
        actual = list(samples.outputs_of(small[name], own_calls[: len(expected)]))
        signature = original[name].signature
        caches = caches_of(signature, original.signatures)
        prefix = f"{name}: " if len(original.signatures) > 1 else ""
        outputs = Yardstick(expected, counted_axes(signature)).measure(actual)
        found += [replace(each, name=prefix + each.name) for each in outputs if each.name not in caches]
    return found


def _layer_shares(
    draft: Draft, units: Mapping[str, QuantizationUnit], calls: samples.Calls
) -> list[LayerShare]:
    """A layer that several signatures have gets its largest share."""
    shares: dict[str, float] = {}
    with stage("measure_layers"):
        for key, feeds in samples.feeds(TFLiteModel(draft.written()), calls).items():
            unit = units[key]
            try:
                found = sensitivity.layer_shares(replace(unit.subject, feeds=feeds), unit.plan, unit.storage)
            except ExportError:  # as where rounding changes the size of a loop's result
                continue
            shares.update({name: max(share, shares.get(name, 0.0)) for name, share in found.items()})
    return [LayerShare(name, shares[name]) for name in sorted(shares, key=lambda name: -shares[name])]
