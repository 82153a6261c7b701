"""The passes that `targets.py` lists. Most hand a unit's graph and options to a function of `lowering`."""

from collections.abc import Sequence
from dataclasses import replace

from hlo_export.conversion import boundary
from hlo_export.conversion.unit import Unit
from hlo_export.interface.coverage import Coverage, Limit
from lowering.passes import (
    chunks,
    custom_calls,
    gelu,
    groups,
    inline,
    narrowing,
    python_floats,
    quantization,
    unroll,
)
from lowering.passes.attention import pieces
from lowering.tflite import convolutions
from lowering.tflite.convolutions import winograd
from lowering.tflite.float64.removal import without_float64
from lowering.tflite.gpu.entry import conform
from lowering.tflite.ir import fusion
from lowering.tflite.legalize import complex_numbers, emptiness, entry
from lowering.tflite.quant import spelling
from shape_inference import SizeEnv

# At the boundary


def inline_user_composites(unit: Unit) -> Unit:
    """Replace the user's composites by their decompositions. A custom call has none, so it is refused."""
    custom_calls.refuse_custom_calls(unit.module, "LiteRT")
    return replace(unit, module=inline.inline_user_composites(unit.module))


def narrow_to_picks(unit: Unit) -> Unit:
    """Compute only the rows that a slice or an index picks."""
    return replace(unit, module=narrowing.narrow_to_picks(unit.module))


def adapt_ports(unit: Unit) -> Unit:
    """Give the inputs and outputs the layout and the width that the options ask for."""
    options = unit.options
    module = boundary.adapted(unit.module, channels_last=options.channels_last, narrow=options.narrow)
    return replace(unit, module=module)


def exclude_empty_inputs(unit: Unit) -> Unit:
    """Raise to 1 the min of each Dim at whose 0 a kernel of LiteRT would fail, and warn of that limit."""
    module = unit.module
    dims = dict(module.sizes.dims)
    coverage = Coverage.of(module)
    limits = list(coverage.limits)
    for name, location in emptiness.dims_to_fill(module).items():
        dims[name] = replace(dims[name], min=1)
        point = {**module.sizes.examples, name: 0}
        limit = Limit(
            needs=f"1 <= {name}",
            origin=str(location) if location.file else "",
            reason=f"LiteRT's kernel takes no empty tensor\nfix: give {name} a min of 1",
            fails_at=point,
            shapes=unit.signature.shapes_at(point),
        )
        limit.warn("the file")
        limits.append(limit)
    module = replace(module, sizes=SizeEnv(dims.values(), module.sizes.requirements))
    return replace(unit, module=replace(coverage, limits=limits).attached_to(module))


def drop_dynamic_rounding(unit: Unit) -> Unit:
    """Leave it to dynamic-range kernels to round the inputs of layers, where the model does so itself."""
    module = quantization.without_dynamic_rounding(unit.module)
    if module is None:
        return unit
    return replace(unit, module=module, rounds_dynamically=True)


# On the module


def remove_float64(unit: Unit) -> Unit:
    """Fold, narrow or emulate the float64 inside a model, unless the options narrow all of it."""
    if unit.options.narrow:
        return unit
    return replace(unit, module=without_float64(unit.module, unit.target.profile))


def python_floats_in_float32(unit: Unit) -> Unit:
    """Compute Python's floats in float32, for a consumer without the 64-bit integers that emulate them."""
    return replace(unit, module=python_floats.in_float32(unit.module))


def check_python_floats(unit: Unit) -> Unit:
    """Add checks that fail where `python_floats_in_float32` would change a result."""
    return replace(unit, module=python_floats.with_float32_checks(unit.module))


def unroll_control_flow(unit: Unit) -> Unit:
    """Turn branches into selections, and write out each step of the loops that have a small bound."""
    return replace(unit, module=unroll.without_control_flow(unit.module))


def split_complex_numbers(unit: Unit) -> Unit:
    """Compute on real and imaginary parts."""
    return replace(unit, module=complex_numbers.without_complex(unit.module, unit.module.sizes))


def find_gelus(unit: Unit) -> Unit:
    """Turn the formulas of GELU into the composite, for which LiteRT has a kernel."""
    return replace(unit, module=gelu.find_gelus(unit.module))


def split_attention(unit: Unit) -> Unit:
    """Compute long attention in pieces, and leave out the scores that a causal mask hides."""
    if not unit.target.profile.splits_attention:
        return unit
    return replace(unit, module=pieces.split_attention(unit.module))


def fold_groups(unit: Unit) -> Unit:
    """Multiply groups of heads by the keys that they share, without repeating those."""
    return replace(unit, module=groups.fold_groups(unit.module, keeps_attention=True))


def collect_in_blocks(unit: Unit) -> Unit:
    """Let a loop collect its results in blocks, so that no step copies them all."""
    return replace(unit, module=chunks.collect_in_blocks(unit.module))


def legalize(unit: Unit) -> Unit:
    """Turn the module into a subgraph of LiteRT's builtin ops."""
    subgraph, emitter = entry.legalize(
        unit.module,
        unit.target.profile,
        requirements=unit.requirements,
        narrow=unit.options.narrow,
        keep_nan=unit.options.keep_nan,
        repack_cache=unit.options.repack_cache,
    )
    return replace(unit, subgraph=subgraph, emitter=emitter)


# On the subgraph. Some of these change it in place, and return a new unit so that it is verified again.


def fuse(unit: Unit) -> Unit:
    """Move biases, scales and activations into the layers before them."""
    assert unit.emitter is not None
    fusion.fuse(unit.emitter, unit.main)
    return replace(unit, emitter=None)


def conform_to_gpu(unit: Unit) -> Unit:
    """Keep to the ops, ranks and types that LiteRT's GPU accelerator computes correctly."""
    return replace(unit, subgraph=conform(unit.main, unit.module.sizes, unit.target.profile))


def rewrite_for_integers(unit: Unit) -> Unit:
    """Replace the ops that have no integer kernel by ones that do."""
    return replace(unit, subgraph=spelling.respell(unit.main, unit.module.sizes, unit.target.profile))


def cheapen_convolutions(unit: Unit) -> Unit:
    """Compute some convolutions with fewer products, unless their weights are to be stored otherwise."""
    if unit.options.mode not in (None, "dynamic_int8"):
        return unit
    convolutions.spare_products(unit.main, unit.module.sizes, unit.target.profile, _winograd_tiles(unit))
    return replace(unit)


def _winograd_tiles(unit: Unit) -> Sequence[winograd.Tile]:
    if unit.options.mode:  # Winograd's form would magnify the rounding
        return ()
    if unit.options.winograd is None:
        return winograd.LOCAL_TILES
    return winograd.ALL_TILES if unit.options.winograd else ()


def prefix_tensor_names(unit: Unit) -> Unit:
    """Start the names of the input and output tensors with that of the signature, as litert-torch does."""
    return replace(unit, is_prefixed=True)
