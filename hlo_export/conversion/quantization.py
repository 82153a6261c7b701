"""The modes of quantisation, and the passes that apply one to a draft."""

import fnmatch
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hlo_export.conversion import int4, sensitivity
from hlo_export.conversion.calibration import measure_ranges
from hlo_export.conversion.draft import Draft
from hlo_export.conversion.meter import Subject
from hlo_export.conversion.samples import Feed
from hlo_export.conversion.unit import Target, Unit
from hlo_export.errors import ExportError
from lowering.ir import LoweringError, Obstacle
from lowering.ir.printing import format_name
from lowering.ir.stages import run_passes
from lowering.tflite.file import tables
from lowering.tflite.ir.graph import Node, Subgraph
from lowering.tflite.ir.grids import INT8, INT16
from lowering.tflite.npu import entry as npu
from lowering.tflite.quant.plan import INTEGER_OPS, TESTS, Planner, QuantizationPlan
from lowering.tflite.quant.ranges import better_in_float
from lowering.tflite.quant.realize import Realizer, Storage
from lowering.tflite.quant.spectra import spectral_layers
from lowering.tflite.quant.weights import INT4_MODES, name_of, weight_of

MODES = ("dynamic_int8", "weight_only_int8", *INT4_MODES, "int8", "int16", "float16")
CALIBRATED = {"int8": INT8, "int16": INT16}  # the dtype of the activations

_MAX_LAYERS_LISTED = 6


def _not_on_gpu(modes: Collection[str], reason: str) -> dict[str, str]:
    message = (
        '{mode} is not for the target "{target}": ' + reason + '\n  fix: use "dynamic_int8" or "float16"'
    )
    return dict.fromkeys(modes, message)


NOT_ON_GPU = {
    **_not_on_gpu(
        ["weight_only_int8", "weight_only_int4"], "the accelerator refuses its DEQUANTIZE, or crashes"
    ),
    **_not_on_gpu(CALIBRATED, "the accelerator only imitates integer arithmetic, and not for every op"),
    **_not_on_gpu(["dynamic_int4", "dynamic_int4_per_channel"], "only XNNPACK is known to run it"),
}
NOT_ON_INTEGERS = {
    mode: '{mode} computes with floats; the target "{target}" needs quantize="int8" or "int16"'
    for mode in MODES
    if mode not in CALIBRATED
}


def mode_of(quantize: Any, target: Target, *, has_samples: bool) -> str | None:
    """Return the mode that the user's `quantize` names, or raise if it cannot be used."""
    if quantize is None:
        return None
    mode = str(quantize).strip().lower().replace("-", "_")
    if mode not in MODES:
        raise ExportError(f"quantize must be one of {', '.join(MODES)}, but is {quantize!r}")
    if mode in target.refused_modes:
        raise ExportError(target.refused_modes[mode].format(mode=mode, target=target.name))
    if mode in CALIBRATED and not has_samples:
        raise ExportError(f'quantize="{mode}" needs samples= to calibrate on; "dynamic_int8" needs none')
    return mode


@dataclass(frozen=True)
class QuantizationUnit:
    """One stored signature, with what its target's `quantization_passes` need to know."""

    key: str
    entry: tables.Entry
    mode: str | None  # without one, only the scales that the model has are used
    feeds: Sequence[Feed]
    kept: set[Node]  # the nodes that `keep_float` names
    rounds_dynamically: bool  # whether the model's own integer weights get dynamic-range kernels
    subject: Subject  # the float graph, on which to measure
    spared: Sequence[sensitivity.Spared] = ()
    # How it was quantised, in the end.
    plan: QuantizationPlan = field(default_factory=QuantizationPlan)
    storage: Storage = lambda node: None

    def __str__(self) -> str:
        return f"signature {format_name(self.key)}\n{self.entry.main}"

    def verify(self) -> None:
        self.entry.main.verify()


def quantize_draft(
    draft: Draft, units: Mapping[str, Unit], *, feeds: Mapping[str, Sequence[Feed]]
) -> dict[str, QuantizationUnit]:
    """Return each stored signature with its quantised graph."""
    first = next(iter(units.values()))  # all have the same target and options
    target, mode = first.target, first.options.mode
    kept = _nodes_named(draft, first.options.keep_float)
    if mode and "keep_float" in target.own_options:
        graphs = (graph for entry in draft.entries.values() for graph in entry.main.walk())
        kept = kept.union(*map(spectral_layers, graphs))
    if mode in INT4_MODES and (feeds or first.options.write_samples):
        int4.round_weights(draft, mode, kept, feeds, first.options.write_samples)
    rounds_dynamically = any(unit.rounds_dynamically for unit in units.values())
    done = {}
    for key, entry in draft.entries.items():
        subject = Subject.of(draft, key, feeds.get(key, ()))
        unit = QuantizationUnit(key, entry, mode, subject.feeds, kept, rounds_dynamically, subject)
        done[key] = run_passes(target.name, target.quantization_passes, unit)
    if mode and not any(unit.spared or _is_quantized(unit.entry.main) for unit in done.values()):
        raise ExportError(f"the model has nothing that {mode} applies to, so the file would stay float")
    return done


def quantize_where_accurate(unit: QuantizationUnit) -> QuantizationUnit:
    """Apply the mode. With samples, those that compute in 8 or 16 bits spare the most sensitive ops."""
    main = unit.entry.main
    if not unit.mode and not _has_own_scales(main):
        return unit
    if unit.mode not in CALIBRATED:
        if unit.mode == "dynamic_int8" and unit.feeds and not unit.subject.signature.generation:
            unit = replace(unit, spared=sensitivity.spared_from_dynamic(unit.subject, unit.kept))
        kept = unit.kept | {each.node for each in unit.spared}
        return _realized(unit, Planner(main, everywhere=False).plan(kept), kept)
    # Rounding can turn a comparison, and its share of the error cannot be measured.
    kept = unit.kept | {node for node in main.nodes if node.code in TESTS}
    has_layers = any(map(weight_of, _nodes(main)))  # without one, integers have nowhere to spread from
    ranges = measure_ranges(unit.entry, unit.feeds)
    planner = Planner(main, ranges, CALIBRATED[unit.mode], everywhere=not has_layers)
    on_floats = kept | better_in_float(main, ranges)
    spared = sensitivity.spared(unit.subject, planner.plan(on_floats))
    plan = planner.plan(on_floats | {each.node for each in spared})
    float_weights = kept | {each.node for each in spared if not each.is_dynamic}
    return _realized(replace(unit, spared=spared), plan, float_weights)


def quantize_weights_for_gpu(unit: QuantizationUnit) -> QuantizationUnit:
    """Store weights as the mode asks, but for those that the GPU accelerator takes only as floats."""
    main = unit.entry.main
    if not unit.mode and not _has_own_scales(main):
        return unit
    codes = ["BATCH_MATMUL"]
    if unit.mode == "float16":
        codes.append("EMBEDDING_LOOKUP")
    float_weights = unit.kept | {node for node in _nodes(main) if node.code in codes}
    return _realized(unit, Planner(main, everywhere=False).plan(unit.kept), float_weights)


def quantize_everything(unit: QuantizationUnit) -> QuantizationUnit:
    """Put every op that has an integer kernel and scales on integers, whatever the error."""
    main = unit.entry.main
    if unit.mode in CALIBRATED:
        ranges = npu.ranges_for_buckets(main, unit.entry.sizes, measure_ranges(unit.entry, unit.feeds))
        planner = Planner(main, ranges, CALIBRATED[unit.mode], everywhere=True)
    else:
        planner = Planner(main, everywhere=True)
    kept = unit.kept.union(npu.fixed_in_buckets(main))
    return _realized(unit, planner.plan(kept), kept)


def require_integer(unit: QuantizationUnit) -> QuantizationUnit:
    """Raise `LoweringError` with each op that still computes with floats."""
    obstacles = []
    fixed = set(npu.fixed_in_buckets(unit.entry.main))
    for node in unit.entry.main.nodes:
        has_floats = any(x.is_float for x in (*node.inputs, *node.outputs))
        if not has_floats or node in fixed or node.code in ("QUANTIZE", "DEQUANTIZE"):
            continue
        fix = 'move it out of the model, or use target="cpu" with integer_io='
        if node.subgraphs:
            reason = "it is a loop without a small bound on its steps"
        elif node.code not in INTEGER_OPS:
            reason = f"it needs {node.code}, which has no integer kernel here"
        elif unit.mode:
            reason = f"its {node.code} has no kernel for these operands, or they have no finite range"
        else:
            reason = "the model has no scales for it"
            fix = 'pass quantize="int8" and samples='
        obstacles.append(Obstacle(node.location, reason, fix))
    if obstacles:
        raise LoweringError(obstacles)
    return unit


def _realized(unit: QuantizationUnit, plan: QuantizationPlan, float_weights: set[Node]) -> QuantizationUnit:
    """Return the unit with `plan` carried out, and with the other weights stored as the mode asks."""
    # The report keeps the result, which must not keep all the samples in memory.
    unit = replace(unit, feeds=(), subject=replace(unit.subject, feeds=()))

    def storage(node: Node) -> str | None:
        weight = weight_of(node)
        if weight is None or node in float_weights:
            return None
        if unit.mode in CALIBRATED:
            return "dynamic_int8"
        is_dynamic = unit.rounds_dynamically and weight.is_prequantized and node.code != "EMBEDDING_LOOKUP"
        if unit.mode is None and is_dynamic:
            return "dynamic_int8"
        return unit.mode

    realizer = Realizer(plan, storage, uses_trained=unit.entry.profile.has_integer_kernels)
    entry = replace(unit.entry, main=realizer.subgraph(unit.entry.main))
    return replace(unit, entry=entry, plan=plan, storage=storage)


def _nodes(main: Subgraph) -> Iterator[Node]:
    return (node for subgraph in main.walk() for node in subgraph.nodes)


def _has_own_scales(main: Subgraph) -> bool:
    values = (x for node in _nodes(main) for x in (*node.inputs, *node.outputs))
    return any(x.is_prequantized or x.grid for x in values)


def _is_quantized(main: Subgraph) -> bool:
    inputs = (x for node in _nodes(main) for x in node.inputs)
    return any(x.grid or (x.constant and x.dtype.name == "float16") for x in inputs)


def _nodes_named(draft: Draft, patterns: Collection[str]) -> set[Node]:
    """Return the nodes of the layers that match. The name of a module also stands for the layers in it."""
    if not patterns:
        return set()
    names = {node: name_of(node) for entry in draft.entries.values() for node in _nodes(entry.main)}
    found = set()
    for pattern in patterns:
        matches = {node for node, name in names.items() if _matches(name, pattern)}
        if not matches:
            layers = list(dict.fromkeys(name for node, name in names.items() if weight_of(node)))
            if len(layers) > _MAX_LAYERS_LISTED:
                layers = [*layers[:_MAX_LAYERS_LISTED], "..."]
            listed = ", ".join(layers) or "none"
            raise ExportError(f"keep_float has {pattern!r}, which names no layer; the layers are {listed}")
        found |= matches
    return found


def _matches(name: str, pattern: str) -> bool:
    is_the_layer = fnmatch.fnmatchcase(name, pattern.removesuffix(".weight"))
    return is_the_layer or fnmatch.fnmatchcase(name, f"{pattern}.*")
