"""What LiteRT's builtin kernels accept."""

from collections.abc import Sequence
from dataclasses import dataclass

from lowering.ir import FLOAT64, INT64, Unsupported
from lowering.tflite.ir.graph import Node, Subgraph, Value

_ANY_RANK = 64
_FLOAT = "float32"
_NUMBERS = "int32 int64 float32"
_COMPUTE_DTYPES = "bool int32 int64 float32"
_ALL = f"{_COMPUTE_DTYPES} uint8 int8 int16 uint16 uint32 float16 bfloat16 float64 complex64"
_MOVABLE = f"{_COMPUTE_DTYPES} float64"


@dataclass(frozen=True)
class Kernel:
    """The dtypes and ranks that one builtin op accepts."""

    dtypes: str
    options: str = ""  # its options table, less the word "Options"
    max_rank: int = 8
    broadcast_rank: int = 4  # beyond this, older runtimes abort or compute garbage
    typed_input: int = 0  # the input whose dtype picks the kernel
    shape_inputs: Sequence[int] = ()  # the inputs whose contents give the shape of the output

    def takes(self, x: Value) -> bool:
        return x.dtype.name in self.dtypes.split() and x.rank <= self.max_rank


def _each(codes: str, kernel: Kernel) -> dict[str, Kernel]:
    return dict.fromkeys(codes.split(), kernel)


KERNELS: dict[str, Kernel] = {
    **_each("ABS ATAN2 CEIL COS ELU EXP FLOOR HARD_SWISH LOG LOGISTIC POW PRELU", Kernel(_FLOAT)),
    **_each("RELU RELU6 RELU_N1_TO_1 ROUND RSQRT SIGN SIN SQRT TANH", Kernel(_FLOAT)),
    **_each("FLOOR_MOD GREATER GREATER_EQUAL LESS LESS_EQUAL NEG", Kernel(_NUMBERS)),
    **_each("MAXIMUM MINIMUM", Kernel(_NUMBERS, broadcast_rank=5)),
    **_each("EQUAL NOT_EQUAL REVERSE_V2", Kernel(_COMPUTE_DTYPES)),
    **_each("LOGICAL_AND LOGICAL_NOT LOGICAL_OR", Kernel("bool")),
    **_each("REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM", Kernel(_NUMBERS, "Reducer", max_rank=6)),
    **_each("REDUCE_ALL REDUCE_ANY", Kernel("bool", "Reducer")),
    **_each("AVERAGE_POOL_2D MAX_POOL_2D", Kernel(_FLOAT, "Pool2D")),
    **_each("PAD PADV2", Kernel(_COMPUTE_DTYPES, max_rank=5, shape_inputs=[1])),
    "ADD": Kernel(_NUMBERS, "Add", broadcast_rank=5),
    "ARG_MAX": Kernel("bool int32 float32", "ArgMax"),
    "ARG_MIN": Kernel("bool int32 float32", "ArgMin"),
    "ASSIGN_VARIABLE": Kernel("object"),
    "BATCH_MATMUL": Kernel(_FLOAT, "BatchMatMul", max_rank=5),
    "BITCAST": Kernel(_ALL),
    "BITWISE_XOR": Kernel("int32 uint32"),
    "BROADCAST_TO": Kernel(_COMPUTE_DTYPES + " float64 complex64", shape_inputs=[1]),
    "CALL_ONCE": Kernel("", "CallOnce"),
    "CAST": Kernel(_ALL),
    "CONCATENATION": Kernel(_COMPUTE_DTYPES, "Concatenation", max_rank=6),
    "CONV_2D": Kernel(_FLOAT, "Conv2D"),
    "CUMSUM": Kernel(_NUMBERS, "Cumsum"),
    "DEPTH_TO_SPACE": Kernel(_FLOAT, "DepthToSpace"),
    "DEPTHWISE_CONV_2D": Kernel(_FLOAT, "DepthwiseConv2D"),
    "DEQUANTIZE": Kernel("int8 uint8 int16"),
    "DIV": Kernel(_FLOAT, "Div", broadcast_rank=5),
    "DYNAMIC_UPDATE_SLICE": Kernel(_MOVABLE),
    "EMBEDDING_LOOKUP": Kernel(_FLOAT, typed_input=1),
    "FILL": Kernel(_COMPUTE_DTYPES, typed_input=1, shape_inputs=[0]),
    "FLOOR_DIV": Kernel("int32"),
    "FULLY_CONNECTED": Kernel(_FLOAT, "FullyConnected"),
    "GATHER": Kernel(_COMPUTE_DTYPES, "Gather"),
    "GELU": Kernel(_FLOAT, "Gelu"),
    "IF": Kernel("bool", "If"),
    "LEAKY_RELU": Kernel(_FLOAT, "LeakyRelu"),
    "MEAN": Kernel(_FLOAT, "Reducer", max_rank=6),
    "MUL": Kernel(_NUMBERS, "Mul"),
    "NON_MAX_SUPPRESSION_V4": Kernel(_FLOAT, "NonMaxSuppressionV4", shape_inputs=[2]),
    "QUANTIZE": Kernel("float32 int8 uint8 int16"),
    "RANGE": Kernel("int32", shape_inputs=[0, 1, 2]),
    "READ_VARIABLE": Kernel("object"),
    "RESHAPE": Kernel(_ALL, "Reshape", max_rank=_ANY_RANK, shape_inputs=[1]),
    "RESIZE_BILINEAR": Kernel(_FLOAT, "ResizeBilinear", shape_inputs=[1]),
    "RESIZE_NEAREST_NEIGHBOR": Kernel(_FLOAT, "ResizeNearestNeighbor", shape_inputs=[1]),
    "SCATTER_ND": Kernel(_NUMBERS, typed_input=1, shape_inputs=[2]),
    "SELECT_V2": Kernel(_MOVABLE, typed_input=1),
    "SHAPE": Kernel(_ALL, "Shape", max_rank=_ANY_RANK),
    "SOFTMAX": Kernel(_FLOAT, "Softmax"),
    "SPARSE_TO_DENSE": Kernel("int32", "SparseToDense", shape_inputs=[1]),
    "STRIDED_SLICE": Kernel(_MOVABLE, "StridedSlice", max_rank=5, shape_inputs=[1, 2]),
    "SUB": Kernel(_NUMBERS, "Sub", broadcast_rank=5),
    "TILE": Kernel(_NUMBERS, shape_inputs=[1]),
    "TOPK_V2": Kernel(_NUMBERS, shape_inputs=[1]),
    "TRANSPOSE": Kernel(_MOVABLE),
    "VAR_HANDLE": Kernel("", "VarHandle"),
    "WHERE": Kernel("bool", shape_inputs=[0]),
    "WHILE": Kernel(_ALL, "While"),
}

# LiteRT runs these while it allocates, if it knows their inputs by then.
_RUN_AT_ALLOCATION = frozenset({"CONCATENATION", "GATHER", "MUL", "RANGE", "RESHAPE", "STRIDED_SLICE"})


def check_kernel(node: Node, kernel: Kernel | None) -> None:
    """Refuse a node that would convert but not run."""
    if kernel is None:
        raise Unsupported(f"the target has no {node.code} kernel")
    typed = []
    if kernel.typed_input < len(node.inputs):
        typed.append(node.inputs[kernel.typed_input])
    if node.code == "CAST":
        typed.append(node.outputs[0])
    for dtype in (value.dtype for value in typed):
        if dtype.name not in kernel.dtypes.split():
            is_wide = dtype in (INT64, FLOAT64)
            fix = "pass narrow_64bit=True to compute in 32 bits" if is_wide else "use another dtype here"
            raise Unsupported(f"LiteRT has no {node.code} kernel for {dtype}", fix)
    rank = max((value.rank for value in (*node.inputs, *node.outputs)), default=0)
    if rank > kernel.max_rank:
        raise Unsupported(
            f"LiteRT's {node.code} takes at most {kernel.max_rank} axes, but needs {rank} here",
            "merge some axes before this op",
        )


def runs_at_allocation(code: str, inputs: Sequence[Value]) -> bool:
    """Return whether LiteRT computes this node while it allocates tensors, before the call."""
    return code == "SHAPE" or (
        code in _RUN_AT_ALLOCATION and all(value.known_at_allocation for value in inputs)
    )


def first_late_node(subgraph: Subgraph) -> Node | None:
    """Return the first node whose shape LiteRT learns only while running, if there is one.

    LiteRT allocates nothing beyond that node ahead of the call.
    """
    for inner in subgraph.walk():
        for node in inner.nodes:
            shape_inputs = KERNELS[node.code].shape_inputs
            given = [value for index, value in enumerate(node.inputs) if index in shape_inputs]
            if node.code == "NON_MAX_SUPPRESSION_V4":
                is_known = all(value.constant for value in given)
            else:
                is_known = all(value.known_at_allocation for value in given)
            if not is_known:
                return node
    return None
