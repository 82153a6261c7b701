"""Computing float convolutions with fewer products, or in less memory.

This comes after fusion, so a convolution already holds the scales, bias and activation that follow it.
"""

from collections.abc import Sequence

from lowering.tflite.convolutions import few_inputs, few_outputs, subpixel, winograd
from lowering.tflite.convolutions.layers import Layer, layer_of
from lowering.tflite.ir.emitter import Emitter
from lowering.tflite.ir.graph import Subgraph, Value
from lowering.tflite.profiles import Profile
from shape_inference import SizeEnv


def spare_products(main: Subgraph, sizes: SizeEnv, profile: Profile, tiles: Sequence[winograd.Tile]) -> None:
    """Rewrite the convolutions of `main` in place. Without `tiles`, only those of enlarged images."""
    e = Emitter(sizes, profile)
    e.sizes.read_dims(main.inputs)

    def cheaper(layer: Layer) -> Value | None:
        if not tiles:
            return None
        return few_outputs.by_rows(e, layer) or winograd.tiled(e, layer, tiles)

    def convolve(layer: Layer) -> Value:
        return cheaper(layer) or layer.emit(e)

    for node in main.nodes:
        e.location = node.location
        result = None
        if layer := layer_of(node):
            result = subpixel.from_small(e, layer, convolve) or cheaper(layer)
        if result is None and tiles:
            result = few_inputs.with_stacked_rows(e, node)
        if result is None:
            e.nodes.append(node)
        else:
            assert result.node is not None
            # The new node fills the old tensor, so that its readers need no change.
            result.node.outputs = node.outputs
            node.outputs[0].node = result.node
    main.nodes = e.nodes
    main.prune()
