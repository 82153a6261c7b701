"""Each target of `to_tflite`, as the list of its passes. `unit.Target` says when each list runs.

The writer of the file ends every target with `guard_shared_memory`, so that none can leave it out.
"""

from dataclasses import replace

from hlo_export.conversion import gpu, late_shapes, mediapipe, npu, passes, quantization
from hlo_export.conversion.unit import Target
from hlo_export.errors import ExportError
from lowering.tflite import profiles

CPU = Target(
    name="cpu",
    profile=profiles.CPU,
    boundary_passes=(
        passes.inline_user_composites,
        passes.narrow_to_picks,
        passes.adapt_ports,
        passes.exclude_empty_inputs,
        passes.drop_dynamic_rounding,
    ),
    module_passes=(passes.remove_float64,),
    choose_forms=late_shapes.pad_late_sizes,
    lowering_passes=(
        passes.split_complex_numbers,
        passes.find_gelus,
        passes.split_attention,
        passes.fold_groups,
        passes.collect_in_blocks,
        passes.legalize,
        passes.fuse,
    ),
    subgraph_passes=(passes.cheapen_convolutions, late_shapes.guard_late_outputs),
    quantization_passes=(quantization.quantize_where_accurate,),
    own_options=("keep_float", "state"),
)

# What `hlo_export.edge` writes. Its barrier comes last, since that must be the first node to run.
LITERT_TORCH = replace(
    CPU,
    name="litert-torch",
    subgraph_passes=(passes.cheapen_convolutions, passes.prefix_tensor_names, late_shapes.guard_late_outputs),
    has_accessors=False,  # with a second signature, the Interpreter would need to be told which to run
    implied_options={"state": "variables"},
)

# MediaPipe Tasks runs it on LiteRT's CPU. The program's task gives it the metadata.
MEDIAPIPE = replace(
    CPU,
    name="mediapipe",
    boundary_passes=(mediapipe.require_its_program, *CPU.boundary_passes),
    subgraph_passes=(*CPU.subgraph_passes, mediapipe.require_one_subgraph),
    implied_options={"fixed_size": True},
    own_options=("keep_float",),
)

_LEGALIZE = CPU.lowering_passes.index(passes.legalize)
_FOR_ACCELERATORS = {"narrow": True, "keep_nan": False, "fixed_size": True}

GPU = replace(
    CPU,
    name="gpu",
    profile=profiles.GPU,
    module_passes=(passes.python_floats_in_float32,),
    choose_forms=gpu.resize_or_pad_to_buckets,
    lowering_passes=(
        *CPU.lowering_passes[:_LEGALIZE],
        gpu.stay_within_float16,
        *CPU.lowering_passes[_LEGALIZE:],
        passes.conform_to_gpu,
    ),
    subgraph_passes=(),
    quantization_passes=(quantization.quantize_weights_for_gpu,),
    host_checks=replace(CPU, name="host-checks", module_passes=(passes.check_python_floats,)),
    implied_options=_FOR_ACCELERATORS,
    own_options=("buckets", "keep_float"),
    refused_modes=quantization.NOT_ON_GPU,
)

WEB = replace(GPU, name="web", profile=profiles.WEB)

INTEGER = replace(
    CPU,
    name="integer",
    profile=replace(profiles.INTEGER, dynamic_rank=4, transpose_rank=4),
    module_passes=(passes.unroll_control_flow,),
    choose_forms=npu.lower_for_buckets,
    lowering_passes=(*CPU.lowering_passes, passes.rewrite_for_integers),
    subgraph_passes=(late_shapes.guard_late_outputs,),
    quantization_passes=(quantization.quantize_everything, quantization.require_integer),
    pad_quantized=npu.pad_to_buckets,
    host_checks=replace(CPU, name="host-checks"),
    float_reference=CPU,
    implied_options=_FOR_ACCELERATORS,
    own_options=("buckets",),
    refused_modes=quantization.NOT_ON_INTEGERS,
)

TARGETS = {target.name: target for target in (CPU, GPU, WEB, INTEGER, MEDIAPIPE)}


def target_named(name: object) -> Target:
    target = TARGETS.get(str(name).strip().lower())
    if target is None:
        raise ExportError(f"target must be one of {', '.join(TARGETS)}, but is {name!r}")
    return target
