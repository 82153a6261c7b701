"""Reading parameters that start some bytes into the memory that they are passed in."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from lowering.ir import Builder, Module, Op, Tensor
from lowering.passes.rewriter import Patterns, Rewriter
from shape_inference import Shape, SizeEnv

_UNSIGNED = {width: np.dtype(f"u{width}") for width in (2, 4, 8)}
_MOST_COPIED = 8 << 20  # bytes of a weight at a time; more scratch memory is mapped anew on each run
_PATTERNS = Patterns()


def aligned_words(x: Tensor, skew: int) -> tuple[tuple[int, ...], np.dtype]:
    """Return the shape and dtype to pass `x` as, when it starts `skew` bytes into its memory."""
    if not skew:
        return x.shape, x.element
    count = x.numel + math.ceil(skew / x.element.itemsize)
    if skew % x.element.itemsize:  # its elements must be shifted together from two words each
        return (count,), _UNSIGNED[x.element.itemsize]
    return (count,), x.element


class _Realigner(Rewriter):
    def __init__(self, sizes: SizeEnv) -> None:
        super().__init__(Builder(sizes), _PATTERNS)
        self.sources: dict[Tensor, tuple[Tensor, int]] = {}  # each weight's words, and its skew

    def parameter(self, like: Tensor, skew: int) -> Tensor:
        shape, dtype = aligned_words(like, skew)
        words = self.b.parameter(dtype, shape)
        if not skew:
            return words
        x = self.read(words, skew, like.element, like.shape)
        self.sources[x] = words, skew
        return x

    def read(self, words: Tensor, offset: int, element: np.dtype, shape: Shape) -> Tensor:
        """Return the tensor that starts `offset` bytes into `words`."""
        b = self.b
        count = math.prod(shape)
        start, spare = divmod(offset, element.itemsize)
        flat = b.slice_axis(words, 0, start, start + count)
        if spare:  # each element straddles two little-endian words
            following = b.slice_axis(words, 0, start + 1, start + 1 + count)
            low = b.elementwise("shift_right_logical", flat, 8 * spare)
            high = b.elementwise("shift_left", following, 8 * (element.itemsize - spare))
            flat = b.bitcast(low | high, element)
        return b.reshape(flat, shape)


@_PATTERNS.on("dot_general")
def _in_parts(r: _Realigner, op: Op, x: Tensor, weight: Tensor) -> Tensor | None:
    """Multiply by some rows of a large weight at a time, since a product needs an aligned copy of it."""
    b = r.b
    axes = op.attributes
    transpose = weight.made_by("transpose")
    stored = transpose.operands[0] if transpose else weight
    if stored not in r.sources or stored.rank != 2 or axes["rhs_contract"] != (0 if transpose else 1,):
        return None
    words, skew = r.sources[stored]
    rows, width = stored.shape
    row_bytes = width * stored.element.itemsize
    if axes["rhs_batch"] or rows * row_bytes <= 2 * _MOST_COPIED:
        return None
    step = max(_MOST_COPIED // row_bytes, 1)
    products: list[Tensor] = []
    for first in range(0, rows, step):
        part = r.read(words, skew + first * row_bytes, stored.element, (min(step, rows - first), width))
        products += r.copy(op, x, b.transpose(part, [1, 0]) if transpose else part)
    return b.concatenate(products, products[0].rank - 1)


def realign(module: Module, skews: Mapping[int, int]) -> Module:
    """Return `module` with the parameter at each position in `skews` passed as its `aligned_words`."""
    if not any(skews.values()):
        return module
    r = _Realigner(module.sizes)
    arguments = [r.parameter(x, skews.get(position, 0)) for position, x in enumerate(module.main.parameters)]
    return dataclasses.replace(module, main=r.b.finish(r.inline(module.main, arguments)))
