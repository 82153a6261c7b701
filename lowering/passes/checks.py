"""A module's checks on their own, for a host to run where the target cannot fail a call."""

from lowering.ir import Graph, Module, Op, Tensor, dtypes
from lowering.ir.graph import inputs_of
from shape_inference import names_in

_SMALL = 4096  # elements


def _holds_weights(op: Op) -> bool:
    if op.name == "constant":
        value = op.attributes["value"]
        return value.size > _SMALL and dtypes.is_float(value.dtype)
    return any(_holds_weights(inner) for region in op.regions for inner in region.ops)


def light_checks(module: Module) -> Module | None:
    """Return a module of the checks that need no large weight, or None if there are no such checks.

    The others would take a run of the whole model.
    """
    heavy: set[Tensor] = set()  # the results of the ops that are left out
    unbound: set[str] = set()  # the Dims that those would have bound
    ops = []
    for op in module.main.ops:
        nested = [op, *(inner for region in op.regions for inner in region.walk())]
        shapes = [shape for each in nested for shape in (*each.sizes, *(x.shape for x in each.results))]
        names = names_in(*(size for shape in shapes for size in shape))
        if _holds_weights(op) or not heavy.isdisjoint(inputs_of(op)) or not unbound.isdisjoint(names):
            heavy.update(op.results)
            if op.name == "bind_size":
                unbound.add(op.attributes["name"])
        else:
            ops.append(op)
    first = next((op for op in ops if op.name == "check"), None)
    if first is None:
        return None
    main = Graph(module.main.parameters, ops, list(first.operands))  # a signature needs a result
    main.prune()
    return Module.bare(main, module.sizes)
