"""The modes of quantisation, and applying one to a draft."""

import dataclasses
import fnmatch
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from hlo_export.artifacts.tflite.report import SparedLayer
from hlo_export.conversion import sensitivity
from hlo_export.conversion.calibration import measure_ranges
from hlo_export.conversion.draft import Draft
from hlo_export.conversion.samples import Feed
from hlo_export.errors import ExportError
from lowering.ir import LoweringError, Obstacle
from lowering.tflite.file import tables
from lowering.tflite.ir.graph import Node, Subgraph
from lowering.tflite.ir.grids import INT8, INT16
from lowering.tflite.profiles import Profile
from lowering.tflite.quant.plan import INTEGER_OPS, TESTS, Planner
from lowering.tflite.quant.realize import Realizer
from lowering.tflite.quant.weights import name_of, weight_of

MODES = ("dynamic_int8", "dynamic_int4", "weight_only_int8", "weight_only_int4", "int8", "int16", "float16")
CALIBRATED = {"int8": INT8, "int16": INT16}  # the dtype of the activations

_NOT_ON_GPU = {
    **dict.fromkeys(
        ("weight_only_int8", "weight_only_int4"), "the accelerator refuses its DEQUANTIZE, or crashes"
    ),
    **dict.fromkeys(CALIBRATED, "the accelerator only imitates integer arithmetic, and not for every op"),
    "dynamic_int4": "only XNNPACK is known to run its blocks",
}


def mode_of(quantize: Any, has_samples: bool, target: str = "cpu") -> str | None:
    if quantize is None:
        return None
    if (mode := str(quantize).strip().lower().replace("-", "_")) not in MODES:
        raise ExportError(f"quantize must be one of {', '.join(MODES)}, but is {quantize!r}")
    if target in ("gpu", "web") and mode in _NOT_ON_GPU:
        raise ExportError(
            f'{mode} is not for the target "{target}": {_NOT_ON_GPU[mode]}\n'
            '  fix: use "dynamic_int8" or "float16"'
        )
    if target == "integer" and mode not in CALIBRATED:
        raise ExportError(
            f'{mode} computes with floats; the target "integer" needs quantize="int8" or "int16"'
        )
    if mode in CALIBRATED and not has_samples:
        raise ExportError(f'quantize="{mode}" needs samples= to calibrate on; "dynamic_int8" needs none')
    return mode


def _nodes(main: Subgraph) -> Iterator[Node]:
    return (node for subgraph in main.walk() for node in subgraph.nodes)


def _named(draft: Draft, patterns: Collection[str]) -> set[Node]:
    """A name also stands for the layers inside that module."""
    if not patterns:
        return set()
    names = {node: name_of(node) for entry in draft.entries.values() for node in _nodes(entry.main)}
    found = set()
    for pattern in patterns:
        spellings = (pattern.removesuffix(".weight"), f"{pattern}.*")
        own = {
            node for node, name in names.items() if any(fnmatch.fnmatchcase(name, each) for each in spellings)
        }
        if not own:
            layers = list(dict.fromkeys(name for node, name in names.items() if weight_of(node)))
            listed = ", ".join(layers[:6]) + ", ..." * (len(layers) > 6)
            raise ExportError(
                f"keep_float has {pattern!r}, which names no layer; the layers are {listed or 'none'}"
            )
        found |= own
    return found


@dataclasses.dataclass(frozen=True)
class Quantizer:
    mode: str | None  # without one, only the scales that the model has are used
    profile: Profile
    keep_float: Collection[str] = ()
    rounds_dynamically: bool = False  # whether the model's own integer weights get dynamic-range kernels

    def run(
        self, draft: Draft, feeds: Mapping[str, Sequence[Feed]]
    ) -> tuple[dict[str, Subgraph], list[SparedLayer]]:
        kept, mains, layers = _named(draft, self.keep_float), {}, []
        for key, entry in draft.entries.items():
            mains[key], spared = self._signature(entry, feeds.get(key, ()), kept)
            for each in spared:
                layers.append(
                    SparedLayer(
                        name_of(each.node), "dynamic_int8" if each.is_dynamic else "float", each.error
                    )
                )
        if self.mode and not layers and not any(_is_quantized(main) for main in mains.values()):
            raise ExportError(
                f"the model has nothing that {self.mode} applies to, so the file would stay float"
            )
        return mains, layers

    def _signature(
        self, entry: tables.Entry, feeds: Sequence[Feed], kept: set[Node]
    ) -> tuple[Subgraph, list[sensitivity.Spared]]:
        main, profile, spared = entry.main, self.profile, []
        has_levels = any(
            x.is_prequantized or x.grid for node in _nodes(main) for x in (*node.inputs, *node.outputs)
        )
        if not (self.mode or has_levels or profile.is_integer):
            return main, []
        if self.mode in CALIBRATED:
            if not profile.is_integer:  # rounding can turn a comparison, and its share cannot be measured
                kept = kept.union(node for node in main.nodes if node.code in TESTS)
            everywhere = profile.is_integer or not any(map(weight_of, _nodes(main)))  # no layer to start from
            planner = Planner(main, measure_ranges(entry, feeds), CALIBRATED[self.mode], everywhere)
            spared = [] if profile.is_integer else sensitivity.spared(entry, planner.plan(kept), feeds)
        else:
            planner = Planner(main, everywhere=profile.is_integer)
        plan = planner.plan(kept.union(each.node for each in spared))
        in_float = kept.union(each.node for each in spared if not each.is_dynamic)

        def storage(node: Node) -> str | None:
            weight = weight_of(node)
            if weight is None or node in in_float:
                return None
            if profile.is_gpu and (
                node.code == "BATCH_MATMUL" or (self.mode, node.code) == ("float16", "EMBEDDING_LOOKUP")
            ):
                return None
            if (
                self.mode is None
                and self.rounds_dynamically
                and weight.is_prequantized
                and node.code != "EMBEDDING_LOOKUP"
            ):
                return "dynamic_int8"
            return "dynamic_int8" if self.mode in CALIBRATED else self.mode

        result = Realizer(plan, storage, uses_trained=not profile.is_gpu).subgraph(main)
        if profile.is_integer:
            _require_integer(result, is_calibrated=self.mode is not None)
        return result, spared


def _is_quantized(main: Subgraph) -> bool:
    return any(
        x.grid or (x.constant and x.dtype.name == "float16") for node in _nodes(main) for x in node.inputs
    )


def _require_integer(main: Subgraph, is_calibrated: bool) -> None:
    elsewhere = 'move it out of the model, or use target="cpu" with integer_io='
    obstacles = []
    for node in main.nodes:
        if node.code in ("QUANTIZE", "DEQUANTIZE") or not any(
            x.is_float for x in (*node.inputs, *node.outputs)
        ):
            continue
        if node.subgraphs:
            reason, fix = "it is a loop without a small bound on its steps", elsewhere
        elif node.code not in INTEGER_OPS:
            reason, fix = f"it needs {node.code}, which has no integer kernel here", elsewhere
        elif is_calibrated:
            reason, fix = (
                f"its {node.code} has no kernel for these operands, or they have no finite range",
                elsewhere,
            )
        else:
            reason, fix = "the model has no scales for it", 'pass quantize="int8" and samples='
        obstacles.append(Obstacle(node.location, reason, fix))
    if obstacles:
        raise LoweringError(list(dict.fromkeys(obstacles)))
