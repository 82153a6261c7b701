"""The bounded and padded forms: one static `@main` for every size up to the bounds."""

import dataclasses
import json
from collections.abc import Mapping, Sequence

from lowering.ir import INT32, Module, Tensor
from lowering.passes.padding.bounded import BoundedPadder
from lowering.passes.padding.padder import Padder
from shape_inference import SizeEnv, is_static
from shape_inference.solving import find_sources

FORM_KEY = "padded"  # in the metadata: the declared shapes, which the static types no longer tell


def dynamic_positions(tensors: Sequence[Tensor]) -> list[int]:
    """Return the positions of the tensors that are passed together with a vector of their true shape."""
    return [position for position, x in enumerate(tensors) if not is_static(*x.shape)]


def capped(sizes: SizeEnv, bounds: Mapping[str, int]) -> SizeEnv:
    """Return a copy of `sizes` in which `bounds` lowers the `max` of some Dims."""
    dims = [
        dataclasses.replace(dim, max=bounds[name], example=min(dim.example or 0, bounds[name]))
        if name in bounds
        else dim
        for name, dim in sizes.dims.items()
    ]
    return SizeEnv(dims, sizes.requirements).substituted({})


def pad_to_bounds(module: Module, bounded_types: bool, bounds: Mapping[str, int] = {}) -> Module:
    """Return `module` with every tensor padded to its bound, and the true shapes as extra arguments.

    With `bounded_types` the result is the bounded form, and otherwise the padded form.
    """
    sizes = capped(module.sizes, bounds)
    padder = BoundedPadder(sizes) if bounded_types else Padder(sizes)
    b = padder.b
    main = module.main
    inputs = dynamic_positions(main.parameters)
    tensors = [
        b.parameter(x.element, padder.padded_shape(x, name))
        for x, name in zip(main.parameters, module.parameter_names, strict=True)
    ]
    shapes = {position: b.parameter(INT32, [main.parameters[position].rank]) for position in inputs}
    for name, source in find_sources([x.shape for x in main.parameters]).items():
        padder.read_dim(name, source, shapes[source.input], source.axis)
    results = padder.inline(main, list(map(padder.typed, tensors, main.parameters)))
    results += [padder.shape_vector(main.results[i].shape) for i in dynamic_positions(main.results)]
    extra = [*module.extra, *(f"{module.parameter_names[position]}.shape" for position in inputs)]
    declared = {**module.sizes.to_json(), "inputs": [repr(x) for x in main.parameters]}
    metadata = {**module.metadata, FORM_KEY: json.dumps(declared)}
    main = b.finish(results)
    return dataclasses.replace(module, main=main, sizes=SizeEnv(), extra=extra, metadata=metadata)
