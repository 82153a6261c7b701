"""The types that a GPU file gives its inputs and outputs. They are part of the file's format."""

import numpy as np

from lowering.ir import FLOAT32, INT32, dtypes
from shape_inference import Shape, product

RANK = 4


def port_dtype(dtype: np.dtype) -> np.dtype:
    """Return uint8, int32 or float32, which are all that LiteRT.js takes."""
    if dtype == np.uint8:
        return dtype
    return FLOAT32 if dtypes.is_float(dtype) else INT32


def port_shape(shape: Shape) -> Shape:
    """Return `shape` with its leading axes merged until at most four are left.

    No buffer can be empty, so an empty tensor gets one unused element.
    """
    if 0 in shape:
        return (1,)
    if len(shape) <= RANK:
        return shape
    kept = RANK - 1
    return (product(shape[:-kept]), *shape[-kept:])
