"""What the passes of a conversion work on, and what a target consists of. `targets.py` lists the targets."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from hlo_export.artifacts.tflite.buckets import Buckets
from hlo_export.artifacts.tflite.description import PaddedAxes, tensor_names
from hlo_export.conversion.options import ConversionOptions
from hlo_export.interface.signature import Signature
from lowering.ir import Module
from lowering.ir.names import claim
from lowering.ir.printing import format_name
from lowering.ir.stages import run_passes
from lowering.tflite.file import tables
from lowering.tflite.ir.emitter import Emitter
from lowering.tflite.ir.graph import Subgraph
from lowering.tflite.profiles import Profile
from shape_inference import Requirement

BARRIER = "interpreter_only"  # the name of the output that stops `CompiledModel`


@dataclass(frozen=True)
class Unit:
    """One signature on its way from StableHLO to TFLite. A pass takes a unit and returns a unit."""

    name: str
    module: Module
    signature: Signature  # as callers see it, whatever padding the module gets
    target: Target
    options: ConversionOptions
    rounds_dynamically: bool = False  # whether its layers are to round their inputs by each call's range
    padded_axes: PaddedAxes = field(default_factory=dict)  # of the outputs that come with their true sizes
    takes_sizes: bool = False  # whether the inputs are padded, and come with their true sizes
    requirements: Sequence[Requirement] = ()  # what the file must check of its inputs' sizes

    # These are set from `legalize` on.
    subgraph: Subgraph | None = None
    emitter: Emitter | None = None  # which made the subgraph, and shares its constants with later nodes
    late_origin: str | None = None  # the op from which LiteRT sizes tensors only while it runs
    has_barrier: bool = False
    is_prefixed: bool = False

    @property
    def main(self) -> Subgraph:
        assert self.subgraph is not None, "this pass must come after legalize"
        return self.subgraph

    def __str__(self) -> str:
        return f"signature {format_name(self.name)}\n{self.subgraph or self.module}"

    def verify(self) -> None:
        (self.subgraph or self.module).verify()

    def run(self, passes: Sequence[Pass]) -> Unit:
        return run_passes(self.target.name, passes, self)

    def lowered(self) -> Unit:
        """Return this unit with the subgraph that its target's `lowering_passes` make."""
        # Builders add to the requirements what they cannot prove, and the program's own must not change.
        sizes = self.module.sizes
        scratch = replace(self.module, sizes=sizes.copy())
        unit = replace(self, module=scratch, requirements=sizes.requirements)
        return replace(self, subgraph=unit.run(self.target.lowering_passes).main)

    def entry(self) -> tables.Entry:
        """Return what the writer of the file needs: the subgraph, with names for its inputs and outputs."""
        inputs, outputs = tensor_names(self.signature, self.padded_axes, takes_sizes=self.takes_sizes)
        if self.has_barrier:
            outputs.append(claim(BARRIER, set(outputs), lambda count: BARRIER + "_" * count))
        sizes, profile = self.module.sizes, self.target.profile
        return tables.Entry(self.main, sizes, profile, inputs, outputs, is_prefixed=self.is_prefixed)


Pass: TypeAlias = Callable[[Unit], Unit]


class Lowered(NamedTuple):
    """The signatures that a file stores. One of the user's may be stored as several buckets."""

    units: Mapping[str, Unit]  # by their keys in the file
    buckets: Mapping[str, Buckets]  # by the user's names


@dataclass(frozen=True, kw_only=True)
class Target:
    """One kind of .tflite file: its consumer's profile, and the passes that make it, in their order."""

    name: str
    profile: Profile

    # They change how the module takes and returns its tensors.
    boundary_passes: Sequence[Pass]
    # They remove from the module what this consumer cannot run.
    module_passes: Sequence[Pass]
    # It chooses which sizes to pad, and calls `Unit.lowered` on each form that it tries.
    choose_forms: Callable[[Mapping[str, Unit]], Lowered]
    # They lead from the module to a subgraph that the consumer runs.
    lowering_passes: Sequence[Pass]
    # They change the subgraph of each form that is kept.
    subgraph_passes: Sequence[Pass]
    # They take a `QuantizationUnit`, once the float file has been measured.
    quantization_passes: Sequence[Callable[[Any], Any]]

    # It takes the quantised `Draft` and the units, and returns a draft with buckets.
    pad_quantized: Callable[..., Any] | None = None
    host_checks: Target | None = None  # of a second, small file with the checks that the consumer cannot make
    float_reference: Target | None = None  # of the file that is measured, if this one's has no float ports
    has_accessors: bool = True  # whether variables come with signatures that read and write them
    implied_options: Mapping[str, Any] = field(default_factory=dict)
    own_options: Collection[str] = ()  # those that it takes, of "buckets", "keep_float" and "state"
    refused_modes: Mapping[str, str] = field(default_factory=dict)  # the error for each mode of quantisation
