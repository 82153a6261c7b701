"""Reading the shapes and ranges that users type."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import Dim

from hlo_export.cli.flags import by_name, parse_range
from hlo_export.cli.words import FREE, size_words
from hlo_export.errors import FormatError
from lowering.ir import dtypes
from shape_inference import Size, format_size, parse_size, symbol
from shape_inference.solving import linear_form

_ALIASES = {"float": "float32", "double": "float64", "half": "float16", "long": "int64", "int": "int32"}
_SHORT = {"f": "float", "fp": "float", "bf": "bfloat", "i": "int", "u": "uint", "c": "complex"}


@dataclass(frozen=True)
class TypedInput:
    axes: tuple[Any, ...]  # ints and Dims
    dtype: torch.dtype | None


def parse_dtype(text: str) -> torch.dtype:
    name = text.strip().lower().removeprefix("torch.")
    if short := re.fullmatch(r"([a-z]{1,2})([0-9]+)", name):
        name = _SHORT.get(short[1], short[1]) + short[2]
    return dtypes.torch_dtype(dtypes.parse(_ALIASES.get(name, name)))


def _parse_range(name: str, text: str) -> Dim | int:
    dim = parse_range(name, text)
    return dim.min or 0 if dim.min == dim.max else Dim(name, min=dim.min, max=dim.max)


def parse_inputs(shapes: Sequence[str], ranges: Sequence[str]) -> dict[str, TypedInput]:
    dims = {name: _parse_range(name, text) for name, text in by_name("--dim", ranges, "NAME=MIN:MAX").items()}
    declared, unused = list(dims), set(dims)

    def axis(size: Size) -> Any:
        if isinstance(size, int) and size >= 0:
            return size
        if isinstance(size, int) or (form := linear_form(size)) is None:
            raise FormatError(
                f"the size {format_size(size)} must be a whole number, or like h, 32*h or 2*h + 1"
            )
        name, scale, offset = form
        unused.discard(name)
        dim = dims.setdefault(name, Dim(name, min=1))
        return _derived(dim, scale, offset)

    inputs = {}
    for name, text in by_name("--shape", shapes, "NAME=SIZES or NAME=SIZES:DTYPE").items():
        sizes, _, dtype = (part.strip() for part in text.partition(":"))
        stem = re.sub(r"\W", "_", name) if name[0].isalpha() else "input"
        words = size_words(sizes, declared, f"--shape {name}={text}")
        axes = []
        for place, word in enumerate(words):
            if word in declared or word.lower() not in FREE:
                axes.append(axis(parse_size(word)))
            elif f"{stem}_{place}" in declared:
                axes.append(axis(symbol(f"{stem}_{place}")))
            else:  # the model may tie it to another, as a mask's length to that of its tokens
                axes.append(Dim.DYNAMIC(min=1))
        inputs[name] = TypedInput(tuple(axes), parse_dtype(dtype) if dtype else None)
    if unused:
        used = ", ".join(name for name in dims if name not in unused) or "none"
        raise FormatError(f"no --shape uses the Dim {min(unused)}; the Dims are {used}")
    return inputs


def parse_constants(texts: Sequence[str]) -> dict[str, Any]:
    """A value is a literal of Python's, or else text."""

    def value(text: str) -> Any:
        try:
            return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
        except (ValueError, TypeError, SyntaxError):
            return text

    return {name: value(text.strip()) for name, text in by_name("--arg", texts, "NAME=VALUE").items()}


def _derived(dim: Any, scale: int, offset: int) -> Any:
    if isinstance(dim, int):
        return scale * dim + offset
    # PyTorch names a derived Dim by sympifying its root's name, which fails for names such as "lambda".
    root, dim = dim, Dim("x", min=dim.min, max=dim.max if isinstance(dim.max, int) else None)
    if (scale, offset) == (1, 0):
        return root
    derived = dim * scale + offset
    derived.root = root
    return derived
