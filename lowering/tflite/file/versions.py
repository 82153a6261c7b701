"""Operator versions, by which an older runtime refuses a file, and the oldest runtime that they allow."""

from typing import Any

from lowering.tflite import packages
from lowering.tflite.file.tables import operator_code, set_metadata

_INT8_IS_SECOND = """ABS ADD ARG_MAX ARG_MIN AVERAGE_POOL_2D BATCH_MATMUL CONCATENATION DEPTH_TO_SPACE
DEQUANTIZE EQUAL EXP GATHER GELU GREATER GREATER_EQUAL LESS LESS_EQUAL LOG LOGISTIC MAX_POOL_2D MAXIMUM MEAN
MINIMUM MUL NOT_EQUAL PAD PADV2 REDUCE_MAX REDUCE_MIN REDUCE_PROD RELU RELU6 RESIZE_BILINEAR
RESIZE_NEAREST_NEIGHBOR RSQRT SOFTMAX SQRT STRIDED_SLICE SUB SUM TANH TOPK_V2 TRANSPOSE"""

_INT16_SINCE = {
    2: "LEAKY_RELU",
    3: """ABS ADD AVERAGE_POOL_2D BATCH_MATMUL CONCATENATION DEQUANTIZE FILL LOGISTIC MAX_POOL_2D MEAN
    PAD PADV2 REDUCE_MAX REDUCE_MIN RELU RELU6 RSQRT SOFTMAX TANH""",
    4: "CONV_2D GATHER MAXIMUM MINIMUM MUL RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR",
    5: "DEPTHWISE_CONV_2D SUB TRANSPOSE",
    7: "FULLY_CONNECTED",
}

# For each op, the version that brought in each trait. `_traits` says what they mean.
_SINCE: dict[str, dict[str, int]] = {
    "ADD": {"INT64": 4},
    "BATCH_MATMUL": {"hybrid asymmetric": 4},
    "BROADCAST_TO": {"always": 2, "INT8": 3},
    "CAST": {"UINT32": 2, "INT8": 3, "UINT16": 4, "FLOAT16": 5, "FLOAT64": 5, "BFLOAT16": 7},
    "CONV_2D": {"hybrid": 2, "INT8": 3, "hybrid per channel": 5, "grouped": 6},
    "DEPTHWISE_CONV_2D": {"dilated": 2, "INT8": 3, "hybrid": 4, "hybrid per channel": 6},
    "DEQUANTIZE": {"FLOAT16": 3, "per channel": 5, "INT4": 6},
    "DIV": {"broadcast beyond 4": 2},
    "EMBEDDING_LOOKUP": {"INT4 weights": 4, "weights per channel": 4},
    "FILL": {"BOOL": 2, "INT8": 3},
    "FULLY_CONNECTED": {
        "hybrid": 3,
        "INT8": 4,
        "keepNumDims": 5,
        "hybrid asymmetric": 9,
        "hybrid per channel": 12,
        "INT4 weights": 14,  # LiteRT 1.2 knows 13, but ignores the blocks' scales
    },
    "GATHER": {"BOOL": 3, "batchDims": 5},
    "MAXIMUM": {"broadcast beyond 4": 3},
    "MINIMUM": {"broadcast beyond 4": 3},
    "MUL": {"scales up": 3, "INT64": 5},
    "PAD": {"rank 5": 4},
    "PADV2": {"rank 5": 4},
    "QUANTIZE": {"INT16": 2},
    "RESIZE_BILINEAR": {"halfPixelCenters": 3},
    "RESIZE_NEAREST_NEIGHBOR": {"halfPixelCenters": 3, "alignCorners": 3},
    "REVERSE_V2": {"BOOL": 2, "INT8": 3},
    "STRIDED_SLICE": {"BOOL": 3, "rank 5": 4},
    "SUB": {"broadcast beyond 4": 3, "INT64": 4},
    "TRANSPOSE": {"BOOL": 3, "rank 5": 4, "rank 6": 6, "rank 7": 8, "rank 8": 8},
}
for _code in _INT8_IS_SECOND.split():
    _SINCE.setdefault(_code, {})["INT8"] = 2
for _version, _codes in _INT16_SINCE.items():
    for _code in _codes.split():
        _SINCE.setdefault(_code, {})["INT16"] = _version

_OLDEST_RUNTIME = 14  # TensorFlow Lite 2.14. The converter keeps to what it computes rightly
# The later releases 2.N that brought in these versions, from LiteRT's runtime_version.cc.
_RELEASES = {
    ("CAST", 7): 17,
    ("DEQUANTIZE", 6): 18,
    ("EMBEDDING_LOOKUP", 4): 18,
    ("FULLY_CONNECTED", 12): 17,
    ("FULLY_CONNECTED", 14): 21,
}


def stamp(model: Any) -> None:
    """Give each operator code of a `ModelT` the highest version that any of its uses needs."""
    schema = packages.schema()
    names = packages.enum_names(schema.BuiltinOperator)
    types = packages.enum_names(schema.TensorType)
    codes = [names[max(code.builtinCode, code.deprecatedBuiltinCode)] for code in model.operatorCodes]
    versions = [1] * len(codes)
    for subgraph in model.subgraphs:
        for operator in subgraph.operators:
            code = codes[operator.opcodeIndex]
            if since := _SINCE.get(code):
                inputs = [subgraph.tensors[index] for index in operator.inputs if index >= 0]
                output = subgraph.tensors[operator.outputs[0]]
                traits = _traits(code, inputs, output, operator.builtinOptions, types)
                needed = (version for trait, version in since.items() if trait in traits)
                versions[operator.opcodeIndex] = max(versions[operator.opcodeIndex], *needed, 1)
    model.operatorCodes = list(map(operator_code, codes, versions))
    release = max([_OLDEST_RUNTIME, *(_RELEASES.get(use, 0) for use in zip(codes, versions, strict=True))])
    set_metadata(model, "min_runtime_version", f"2.{release}.0".encode().ljust(16, b"\0"))


def _scales(tensor: Any) -> Any:
    scales = getattr(tensor.quantization, "scale", None)
    return () if scales is None else scales


def _traits(code: str, inputs: list[Any], output: Any, options: Any, types: dict[int, str]) -> set[str]:
    """Return what is special about one use of an op, such as its dtype, its rank and the options set."""
    x = inputs[1] if code == "FILL" else inputs[0]
    y = inputs[1] if len(inputs) > 1 else inputs[0]
    options = vars(options) if options else {}
    hybrid = (types[x.type], types[y.type]) == ("FLOAT32", "INT8")
    rescale = [_scales(each)[0] for each in (x, y, output) if len(_scales(each))]
    found = {
        "always": True,
        types[x.type]: True,
        f"{types[y.type]} weights": True,
        f"rank {len(x.shape)}": True,
        "broadcast beyond 4": list(x.shape) != list(y.shape) and max(len(x.shape), len(y.shape)) > 4,
        "dilated": max(options.get("dilationHFactor", 1), options.get("dilationWFactor", 1)) > 1,
        "grouped": code == "CONV_2D" and x.shape[3] != y.shape[3],
        "hybrid": hybrid,
        "hybrid asymmetric": hybrid and options.get("asymmetricQuantizeInputs"),
        "hybrid per channel": hybrid and len(_scales(y)) > 1,
        "per channel": len(_scales(x)) > 1,
        "scales up": len(rescale) == 3 and rescale[0] * rescale[1] >= rescale[2],
        "weights per channel": len(_scales(y)) > 1,
        **options,
    }
    if code in ("CAST", "QUANTIZE"):
        found[types[output.type]] = True
    return {trait for trait, holds in found.items() if holds}
