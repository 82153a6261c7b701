"""Sizes that LiteRT learns only while it runs, and keeping `CompiledModel` safe from them.

That API makes its output buffers before a run, at the sizes that the outputs had last, and the run may write
past them. So an output is padded to its bound. If that cannot be done, the file makes `CompiledModel` fail
before it writes anything.
"""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace

from hlo_export.conversion.unit import Lowered, Unit
from hlo_export.errors import ExportError
from hlo_export.interface.coverage import warn_caller
from lowering.ir import INT32, Module
from lowering.ir.stages import run_pass
from lowering.passes.padding.partial import pad_dims, padded_axes
from lowering.tflite.ir.emitter import Emitter
from lowering.tflite.ir.graph import Subgraph, short_place
from lowering.tflite.ir.kernels import first_late_node
from lowering.tflite.legalize.late_sizes import late_dims
from shape_inference import evaluate, is_static, names_in

# Padding is not worth a tensor that is both this large and this many times the largest without it.
_MAX_BYTES = 2 << 30
_MAX_GROWTH = 64


class LateShapeWarning(UserWarning):
    """LiteRT learns the size of some outputs only while it runs."""


def pad_late_sizes(units: Mapping[str, Unit]) -> Lowered:
    """Lower each signature, with its late sizes padded to their bounds as far as `fixed_size` asks."""
    return Lowered({name: _chosen_form(unit) for name, unit in units.items()}, buckets={})


def _chosen_form(unit: Unit) -> Unit:
    """By default a module is padded if its outputs need that, and if its sizes have bounds within reach."""
    late = late_dims(unit.module)
    fixed_size = unit.options.fixed_size
    if fixed_size:
        result = _lowered(_padded(unit, late) if late else unit)
        if result.late_origin:
            raise ExportError(
                f"LiteRT would learn the sizes that follow {result.late_origin} only while it runs: "
                "they have no bound\n  fix: give each Dim a max, or leave out fixed_size"
            )
        return result
    if fixed_size is None and late and not _has_static_results(unit.module):
        with suppress(ExportError):  # a size has no bound; other faults come up again below
            padded = _padded(unit, late)
            allowed_bytes = max(_MAX_BYTES, _MAX_GROWTH * _largest_tensor(unit.module, without=late))
            if _largest_tensor(padded.module, without=()) <= allowed_bytes:
                result = _lowered(padded)
                if not result.late_origin:
                    return result
    return _lowered(unit)


def _lowered(unit: Unit) -> Unit:
    unit = unit.lowered()
    return replace(unit, late_origin=_late_origin(unit.main))


def _late_origin(main: Subgraph) -> str | None:
    """Return the op and the line from which LiteRT sizes tensors only while it runs, if there are any."""
    node = first_late_node(main)
    if node is None:
        return None
    return f"{node.location.op or node.code} at {short_place(node.location)}"


def _has_static_results(module: Module) -> bool:
    return all(is_static(*x.shape) for x in module.main.results)


def _padded(unit: Unit, late: Collection[str]) -> Unit:
    axes = padded_axes(unit.module, late)
    module = run_pass(unit.target.name, pad_dims, unit.module, late, axes, {})
    return replace(unit, module=module, padded_axes=axes)


def _largest_tensor(module: Module, *, without: Collection[str]) -> int:
    """Return the most bytes in a tensor that has none of these Dims, at the ends of the others' ranges."""
    ends = {name: dim.max or dim.example or 1 for name, dim in module.sizes.dims.items()}
    tensors = [*module.main.parameters, *(x for op in module.main.walk() for x in op.results)]
    largest = 0
    for shape, width in {(x.shape, x.element.itemsize) for x in tensors}:
        if names_in(*shape).isdisjoint(without):
            largest = max(largest, width * math.prod(evaluate(size, ends) for size in shape))
    return largest


def guard_late_outputs(unit: Unit) -> Unit:
    """Warn of outputs that LiteRT sizes late, and by default make `CompiledModel` refuse the file.

    LiteRT sizes nothing after a late op, so even an output that only follows the inputs is late then.
    """
    origin = _late_origin(unit.main)
    if origin is None or _has_static_results(unit.module):
        return unit
    opening = f"LiteRT learns the sizes that follow {origin} only while it runs"
    if unit.options.fixed_size is not None:
        message = (
            f"{opening}. Use the Interpreter for this file: the output buffers that CompiledModel creates "
            "can be too small, which corrupts memory. Or leave out fixed_size=False"
        )
        warn_caller(LateShapeWarning(message))
        return unit
    message = (
        f"{opening}, and they have no bound that is small enough to pad to. So the file runs on the "
        "Interpreter, and CompiledModel refuses it. For that, give each Dim a max, and bound the size "
        "with torch._check(size <= ...)"
    )
    warn_caller(LateShapeWarning(message))
    return _with_barrier(unit)


def _with_barrier(unit: Unit) -> Unit:
    """Add an output that the very first op sizes late. `CompiledModel` cannot give it a buffer, and fails."""
    e = Emitter(unit.module.sizes, unit.target.profile)
    (limit,) = e.add_new("NEG", [e.integers(-2)], [(INT32, ())]).outputs  # which LiteRT does not run early
    (output,) = e.add_new("RANGE", [e.integers(1), limit, e.integers(1)], [(INT32, (1,))]).outputs
    main = Subgraph(unit.main.inputs, e.nodes + unit.main.nodes, [*unit.main.outputs, output])
    return replace(unit, subgraph=main, has_barrier=True)
