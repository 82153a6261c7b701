"""Sizes that depend on values and have no bound. XLA must learn each before it can compile the rest."""

from lowering.ir import Graph, Module
from shape_inference import DimRange, names_in, substitute


def unbounded_stages(module: Module) -> list[tuple[DimRange, Module]]:
    """Return each such Dim, in order, with the part of `module` that computes its value."""
    main = module.main
    examples = module.sizes.examples
    if len(examples) == len(module.sizes.dims):
        return []
    sizes = module.sizes.substituted(examples)
    used = {size for op in main.walk() for x in op.results for size in x.shape}
    used |= {size for op in main.walk() for key in ("start", "low") for size in op.attributes.get(key, ())}
    unbounded = names_in(*(size for size in used if sizes.upper_bound(substitute(size, examples)) is None))
    stages = []
    for position, op in enumerate(main.ops):
        name = op.attributes["name"] if op.name == "bind_size" else ""
        if name in unbounded and sizes.dims[name].max is None:
            prefix = Graph(main.parameters, main.ops[:position], list(op.operands))
            prefix.prune()
            stages.append((module.sizes.dims[name], Module.bare(prefix, module.sizes)))
    return stages
