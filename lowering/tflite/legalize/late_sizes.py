"""Which sizes LiteRT learns only while it runs."""

from lowering.ir import Module
from lowering.tflite.legalize.scaling import table_length
from shape_inference import names_in


def late_dims(module: Module) -> set[str]:
    """A Dim that the graph binds is early only if it is worked out from early ones, by measuring."""
    late: set[str] = set()
    for op in module.main.walk():
        if op.name != "bind_size":
            continue
        name, source = op.attributes["name"], op.operands[0].op
        if source and source.name == "size" and module.sizes.dims[name].span[0] >= 0:
            sizes = [source.attributes["size"]]
        elif source and source.kind == "hlo_export.scaled_size" and table_length(module.sizes, source):
            sizes = [x.op.attributes["size"] for x in source.operands if x.op and x.op.name == "size"]
        else:
            late.add(name)
            continue
        if not late.isdisjoint(names_in(*sizes)):
            late.add(name)
    return late
