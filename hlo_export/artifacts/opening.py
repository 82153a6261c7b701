"""The sizes at which a .tflite file opens. Many tools never resize one, so those should be the usual ones."""

import dataclasses
from collections.abc import Mapping

from hlo_export.artifacts.program import Program
from hlo_export.errors import ShapeError
from lowering.ir import Module
from shape_inference import SizeEnv
from shape_inference.solving import linear_form


def opening_at(program: Program, sizes: Mapping[tuple[int, int], int]) -> Program:
    """Return the program with examples near `sizes`, which are by input and axis, if it serves those."""
    signature = program.signature
    values = signature.sizes.examples
    for (place, axis), wanted in sizes.items():
        size = signature.inputs[place].shape[axis]
        if not isinstance(size, int) and (form := linear_form(size)):
            name, scale, offset = form
            values[name] = signature.sizes.dims[name].nearest(round((wanted - offset) / scale))
    if values == signature.sizes.examples:
        return program
    try:
        signature.solver.solve(signature.shapes_at(values))
    except ShapeError:
        return program

    def with_examples(module: Module) -> Module:
        dims = [
            dataclasses.replace(dim, example=values.get(name, dim.example))
            for name, dim in module.sizes.dims.items()
        ]
        return dataclasses.replace(module, sizes=SizeEnv(dims, module.sizes.requirements))

    return program.derived(with_examples, program.shared_state)
