"""Finding the layers that make a spectrogram. Rounding would drown its quiet parts, which a log magnifies."""

from lowering.tflite.ir import folding
from lowering.tflite.ir.graph import Node, Subgraph
from lowering.tflite.quant.plan import PICKS
from lowering.tflite.quant.weights import weight_of

_MAGNITUDES = frozenset({"ABS", "POW", "SQUARE"})
_ARITHMETIC = PICKS | _MAGNITUDES | {"ADD", "DIV", "MEAN", "MUL", "SQRT", "SUB", "SUM"}


def spectral_layers(graph: Subgraph) -> set[Node]:
    """Return the layers that stand for a Fourier transform, and those that a spectrum passes before its log.

    Of the latter, a filter bank has no negative weight, and a transform that the model spells as a layer has
    its magnitudes taken.
    """
    found = {node for node in graph.nodes if weight_of(node) and _is_fourier(node)}
    pending = [(node.inputs[0].node, False) for node in graph.nodes if node.code == "LOG"]
    seen = set()
    while pending:
        node, is_squared = step = pending.pop()
        if node is None or step in seen:
            continue
        seen.add(step)
        if weight := weight_of(node):
            if is_squared:
                found.add(node)
            elif folding.contents(weight).min() >= 0:
                found.add(node)
                pending.append((node.inputs[0].node, False))
        elif node.code in _ARITHMETIC:
            is_square = node.code in _MAGNITUDES or (node.code == "MUL" and node.inputs[0] is node.inputs[1])
            pending += [(x.node, is_squared or is_square) for x in node.inputs if x.is_float]
    return found


def _is_fourier(node: Node) -> bool:
    return "fft" in node.location.op or "stft" in node.location.op
