"""Sizes as expressions in the user's Dims: arithmetic, proofs, text and solving."""

from shape_inference.conditions import Condition, all_of, any_of, eq, le, lt, ne, negate
from shape_inference.dims import DimRange
from shape_inference.env import Requirement, SizeEnv
from shape_inference.errors import ExportError, FormatError, ShapeError
from shape_inference.expressions import (
    Shape,
    Size,
    canonical,
    ceildiv,
    evaluate,
    floordiv,
    is_static,
    maximum,
    minimum,
    mod,
    names_in,
    product,
    substitute,
    symbol,
)
from shape_inference.grammar import format_condition, format_shape, format_size, parse_shape, parse_size

__all__ = [
    "Condition", "DimRange", "ExportError", "FormatError", "Requirement", "Shape", "ShapeError", "Size",
    "SizeEnv", "all_of", "any_of", "canonical", "ceildiv", "eq", "evaluate", "floordiv", "format_condition",
    "format_shape", "format_size", "is_static", "le", "lt", "maximum", "minimum", "mod", "names_in", "ne",
    "negate", "parse_shape", "parse_size", "product", "substitute", "symbol",
]  # fmt: skip
