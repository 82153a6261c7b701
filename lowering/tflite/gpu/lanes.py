"""The accelerator stores channels in groups of four lanes, and computes on the spare ones too.

A division or a mask can leave NaN or infinity there. Ops that mix channels blank those lanes by a product,
and so spread it.
"""

from collections.abc import Sequence

from lowering.tflite.ir import folding
from lowering.tflite.ir.graph import Node, Value

LANES = 4

_MAY_DIRTY = frozenset("ATAN2 BITCAST DIV EXP FLOOR_MOD LOG POW RSQRT SQRT".split())
_MASK = 1e19  # a constant beyond this may overflow, if it is not infinite already
_LAYERS = frozenset({"BATCH_MATMUL", "CONV_2D", "FULLY_CONNECTED"})
_REDUCERS = frozenset({"MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SUM"})


def mixes_channels(code: str, inputs: Sequence[Value]) -> bool:
    return code in _LAYERS or (code in _REDUCERS and inputs[0].rank - 1 in folding.contents(inputs[1]))


class DirtyLanes:
    """The tensors whose spare lanes may not be finite, among the results of a growing list of nodes."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = nodes
        self._seen = 0  # how many of them were looked at
        self._values: set[Value] = set()

    def __contains__(self, x: Value) -> bool:
        for node in self._nodes[self._seen :]:
            may_be_dirty = node.code in _MAY_DIRTY or not self._values.isdisjoint(node.inputs)
            if node.code not in _LAYERS:
                may_be_dirty |= any(y.constant and max(map(abs, y.span)) > _MASK for y in node.inputs)
            (result,) = node.outputs
            channels = result.shape[-1] if result.rank else 1
            is_full = isinstance(channels, int) and channels % LANES == 0
            if may_be_dirty and not is_full and result.is_float and node.code != "TILE":
                self._values.add(result)
        self._seen = len(self._nodes)
        return x in self._values
