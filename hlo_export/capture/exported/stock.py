"""Recognising a program whose graph is right at every size, whatever its guards say.

A guard does not tell whether the model tested a size. torch.export records each condition once, so a model's
`if height != 1` leaves no mark after a stride calculation has asked the same. The guards can therefore be
dropped only where all the Python that ran is known to test no size.
"""

import operator

from torch import nn
from torch.export import ExportedProgram

from lowering.aten.internals import OpOverload


def _spelt_out(names: str) -> list[str]:
    """A `*` stands for each of the ranks 1, 2 and 3."""
    return [name.replace("*", rank) for name in names.split() for rank in "123"]


_LAYER_NAMES = """Sequential Conv*d ConvTranspose*d MaxPool*d AvgPool*d AdaptiveAvgPool*d AdaptiveMaxPool*d
BatchNorm*d ZeroPad*d ConstantPad*d Linear LayerNorm GroupNorm Flatten Dropout ReLU ReLU6 LeakyReLU ELU GELU
SiLU Sigmoid Tanh Hardswish Hardsigmoid Softmax LogSoftmax"""
_LAYERS = frozenset(f"{getattr(nn, name).__module__}.{name}" for name in _spelt_out(_LAYER_NAMES))

# What those layers call. Any other op comes from a decomposition, which may have chosen it by a size.
_OP_NAMES = """conv*d conv_transpose*d max_pool*d max_pool*d_with_indices avg_pool*d adaptive_avg_pool*d
adaptive_max_pool*d batch_norm pad linear layer_norm group_norm flatten dropout relu hardtanh leaky_relu elu
gelu silu sigmoid tanh hardswish hardsigmoid softmax log_softmax"""
_OPS = frozenset(_spelt_out(_OP_NAMES))


def is_stock(program: ExportedProgram) -> bool:
    """Whether the model is made only of those layers, and its graph only of their own calls."""
    seen: set[str] = set()
    for node in program.graph.nodes:
        if node.op != "call_function" or node.target is operator.getitem:
            continue
        stack = node.meta.get("nn_module_stack", {}).values()
        if not stack or not all(kind in _LAYERS for _, kind in stack) or not _is_layers_op(node.target):
            return False
        seen.update(path for path, _ in stack)
    # A layer that left no op may be the user's, and have left none only at the example's size.
    return all(entry.fqn in seen for entry in program.module_call_graph)


def _is_layers_op(op: object) -> bool:
    if not isinstance(op, OpOverload) or op.namespace != "aten":
        return False
    return op.overloadpacket.__name__.removesuffix("_") in _OPS
