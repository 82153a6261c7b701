"""The passes of each StableHLO form, and of each kind of XLA device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from lowering.ir import Module
from lowering.passes.cpu.fusion import limit_fusion
from lowering.passes.cpu.layout import lay_out_for_cpu
from lowering.passes.groups import fold_groups
from lowering.passes.inline import inline_composites, inline_user_composites
from lowering.passes.narrowing import narrow_to_picks
from lowering.passes.padding import pad_to_bounds

ModulePass: TypeAlias = Callable[[Module], Module]


def pad_with_bounded_types(module: Module) -> Module:
    return pad_to_bounds(module, bounded_types=True)


def pad_with_static_types(module: Module) -> Module:
    return pad_to_bounds(module, bounded_types=False)


# From the exported graph to the one that `Program.bytecode` writes, for each value of `dynamism`.
FORMS: Mapping[str, Sequence[ModulePass]] = {
    "polymorphic": (),
    "bounded": (pad_with_bounded_types,),
    "padded": (pad_with_static_types,),
}


@dataclass(frozen=True)
class XlaTarget:
    """The passes for one kind of device.

    Between the two lists, every device runs `hoist_weights` once, and then for each compilation `refine`
    and, if Dims are left, `pad_to_bounds`.
    """

    name: str
    symbolic_passes: Sequence[ModulePass]  # run once, while the sizes are symbols
    static_passes: Sequence[ModulePass]  # run for each compilation, when they are numbers
    transposes_kernels: bool  # whether the kernels of convolutions are stored with their channels last


FOR_ANY_DEVICE = (inline_user_composites, narrow_to_picks, inline_composites, fold_groups)

XLA_CPU = XlaTarget(
    "xla-cpu",
    symbolic_passes=FOR_ANY_DEVICE,
    static_passes=(lay_out_for_cpu, limit_fusion),
    transposes_kernels=True,
)

XLA_ACCELERATOR = XlaTarget(
    "xla-accelerator",
    symbolic_passes=FOR_ANY_DEVICE,
    static_passes=(),
    transposes_kernels=False,
)
