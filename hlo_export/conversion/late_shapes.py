"""Sizes that LiteRT learns only while it runs, and keeping `CompiledModel` safe from them.

That API makes its output buffers before a run, at the sizes that the outputs had last, and the run may write
past them. So an output is padded to its bound. If that cannot be done, the file makes `CompiledModel` fail
before it writes anything.
"""

import dataclasses
import math
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import TypeAlias

from hlo_export.artifacts.tflite.description import PaddedAxes
from hlo_export.errors import ExportError
from lowering.ir import INT32, Module
from lowering.ir.names import claim
from lowering.passes.padding.partial import pad_dims, padded_axes
from lowering.tflite.file import tables
from lowering.tflite.ir.emitter import Emitter
from lowering.tflite.ir.graph import Subgraph, short_place
from lowering.tflite.ir.kernels import first_late_node
from lowering.tflite.legalize.late_sizes import late_dims
from shape_inference import evaluate, is_static, names_in

BARRIER = "interpreter_only"  # the name of the output that stops `CompiledModel`

Legalize: TypeAlias = Callable[[Module], Subgraph]

# Padding is not worth a tensor that is both this large and this many times the largest without it.
_MOST_BYTES = 2 << 30
_MOST_GROWTH = 64


class LateShapeWarning(UserWarning):
    """LiteRT learns the size of some outputs only while it runs."""


@dataclasses.dataclass(frozen=True)
class Legalized:
    module: Module
    main: Subgraph
    padded_axes: PaddedAxes

    @property
    def late_origin(self) -> str | None:
        """The op from which LiteRT sizes tensors only while it runs."""
        node = first_late_node(self.main)
        return f"{node.location.op or node.code} at {short_place(node.location)}" if node else None

    @property
    def has_late_outputs(self) -> bool:
        """LiteRT sizes nothing after a late op, so even an output that only follows the inputs is late."""
        return self.late_origin is not None and not _has_static_results(self.module)


def legalized(module: Module, legalize: Legalize, fixed_size: bool | None) -> Legalized:
    """By default a module is padded if its outputs need that, and if its sizes have bounds within reach."""
    late = late_dims(module)
    if fixed_size:
        padded, axes = _padded(module, late) if late else (module, {})
        result = Legalized(padded, legalize(padded), axes)
        if result.late_origin:
            raise ExportError(
                f"LiteRT would learn the sizes that follow {result.late_origin} only while it runs: "
                "they have no bound\n  fix: give each Dim a max, or leave out fixed_size"
            )
        return result
    if fixed_size is None and late and not _has_static_results(module):
        with suppress(ExportError):  # a size has no bound; other faults come up again below
            padded, axes = _padded(module, late)
            if _largest_tensor(padded, ()) <= max(_MOST_BYTES, _MOST_GROWTH * _largest_tensor(module, late)):
                result = Legalized(padded, legalize(padded), axes)
                if not result.late_origin:
                    return result
    return Legalized(module, legalize(module), {})


def _has_static_results(module: Module) -> bool:
    return all(is_static(*x.shape) for x in module.main.results)


def _padded(module: Module, late: Collection[str]) -> tuple[Module, PaddedAxes]:
    axes = padded_axes(module, late)
    return pad_dims(module, late, axes, {}), axes


def _largest_tensor(module: Module, without: Collection[str]) -> int:
    """The most bytes in a tensor that has none of these Dims, at the ends of the others' ranges."""
    ends = {name: dim.max or dim.example or 1 for name, dim in module.sizes.dims.items()}
    tensors = [*module.main.parameters, *(x for op in module.main.walk() for x in op.results)]
    types = {(x.shape, x.element.itemsize) for x in tensors if names_in(*x.shape).isdisjoint(without)}
    return max((width * math.prod(evaluate(n, ends) for n in shape) for shape, width in types), default=0)


def with_barrier(entry: tables.Entry) -> tables.Entry:
    """Add an output that the very first op sizes late. `CompiledModel` cannot give it a buffer, and fails."""
    e, main = Emitter(entry.sizes, entry.profile), entry.main
    (limit,) = e.add_new("NEG", [e.integers(-2)], [(INT32, ())]).outputs  # which LiteRT does not run early
    (output,) = e.add_new("RANGE", [e.integers(1), limit, e.integers(1)], [(INT32, (1,))]).outputs
    name = claim(BARRIER, set(entry.output_names), lambda count: BARRIER + "_" * count)
    main = Subgraph(main.inputs, e.nodes + main.nodes, [*main.outputs, output])
    return dataclasses.replace(entry, main=main, output_names=[*entry.output_names, name])


def warning(made: Legalized, has_barrier: bool) -> LateShapeWarning:
    start = f"LiteRT learns the sizes that follow {made.late_origin} only while it runs"
    if has_barrier:
        return LateShapeWarning(
            f"{start}, and they have no bound that is small enough to pad to. So the file runs on the "
            "Interpreter, and CompiledModel refuses it. For that, give each Dim a max, and bound the size "
            "with torch._check(size <= ...)"
        )
    return LateShapeWarning(
        f"{start}. Use the Interpreter for this file: the output buffers that CompiledModel creates can be "
        "too small, which corrupts memory. Or leave out fixed_size=False"
    )
