"""Turning StableHLO ops into LiteRT's builtin ops. Importing a family of ops registers its handlers."""

from lowering.tflite.legalize import (  # noqa: F401
    bits,
    control,
    convolution,
    elementwise,
    functions,
    indexing,
    matmul,
    movement,
    pooling,
    python_floats,
    quantization,
    reductions,
    resizing,
    scaling,
    sorting,
    suppression,
)
