"""What a .tflite file holds of a model's weights."""

from lowering.tflite import packages


def weight_types(model):
    """Return the type in which each layer's weight is stored, by the layer's name."""
    packed, names = model.file.packed(), packages.enum_names(packages.schema().TensorType)
    found = {}
    for subgraph in map(packed.Subgraphs, range(packed.SubgraphsLength())):
        for tensor in map(subgraph.Tensors, range(subgraph.TensorsLength())):
            name = tensor.Name().decode().partition("#")[0]
            if tensor.Buffer() and tensor.ShapeLength() > 1 and name.endswith("weight"):
                found[name.removesuffix("weight").removesuffix(".")] = names[tensor.Type()]
    return found
