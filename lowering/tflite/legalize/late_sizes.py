"""Which sizes LiteRT learns only while it runs."""

from lowering.ir import Module
from lowering.library.scaling import DIVIDED, MULTIPLIED
from lowering.tflite.legalize.scaling import table_length
from shape_inference import names_in


def late_dims(module: Module) -> set[str]:
    """Return the Dims that LiteRT cannot compute while it allocates tensors.

    Of those that the graph binds, it can compute only the ones that are measured from other known sizes.
    """
    late: set[str] = set()
    for op in module.main.walk():
        if op.name != "bind_size":
            continue
        name = op.attributes["name"]
        source = op.operands[0].op
        if source and source.name == "size" and module.sizes.dims[name].span[0] >= 0:
            sizes = [source.attributes["size"]]
        elif source and source.kind in (MULTIPLIED, DIVIDED) and table_length(module.sizes, source):
            sizes = [x.op.attributes["size"] for x in source.operands if x.op and x.op.name == "size"]
        else:
            late.add(name)
            continue
        if not late.isdisjoint(names_in(*sizes)):
            late.add(name)
    return late
