"""Reshaping a padded value, whose elements must move wherever padding lies between them."""

import math
from dataclasses import dataclass

from lowering.ir import INT32, Tensor
from lowering.passes.padding.masking import Masker
from shape_inference import Shape, SizeEnv
from shape_inference.reshapes import matching_runs


@dataclass(frozen=True)
class Group:
    """Adjacent axes of the operand that hold the same elements as adjacent axes of the result."""

    old: Shape
    new: Shape


def groups_of(sizes: SizeEnv, old: Shape, new: Shape) -> list[Group]:
    """Return the smallest groups of axes that map onto each other. Axes of size 1 are in none."""
    old, new = (tuple(size for size in shape if size != 1) for shape in (old, new))
    return [Group(old[a], new[b]) for a, b in matching_runs(old, new, sizes.equal)]


def reshape(m: Masker, x: Tensor, old: Shape, new: Shape) -> Tensor:
    """Return the padded `x`, reshaped from the true shape `old` to the true shape `new`."""
    groups = groups_of(m.sizes, old, new)
    x = m.b.reshape(x, [math.prod(map(m.padded_size, group.old)) for group in groups])
    for axis, group in enumerate(groups):
        padded_size = math.prod(map(m.padded_size, group.new))
        # Where only the outermost axis varies, the elements lie together at the start.
        packed = m.is_unpadded(*group.old[1:], *group.new[1:])
        if packed:
            x = m.fit_axis(x, axis, padded_size)
        else:
            x = m.b.take(x, m.b.reshape(_sources(m, group), [padded_size]), axis)
    return m.b.reshape(x, list(map(m.padded_size, new)))


def _sources(m: Masker, group: Group) -> Tensor:
    """Return, for each element of the padded result, its flat index in the padded operand."""
    b = m.b
    padded_shape = list(map(m.padded_size, group.new))
    index = b.full(padded_shape, 0, INT32)  # among the true elements, in row-major order
    for axis, size in enumerate(group.new):
        index = index * m.scalar(size) + b.iota(padded_shape, axis) if axis else b.iota(padded_shape, 0)
    # The index is split by the true sizes of the operand, and put together again by its padded ones.
    source = None
    stride = 1
    for size in reversed(group.old[1:]):
        outer = index / b.maximum(m.scalar(size), 1)
        offset = (index - outer * m.scalar(size)) * stride
        source = offset if source is None else source + offset
        index = outer
        stride *= m.padded_size(size)
    source = index if source is None else source + index * stride
    return b.clamp(source, 0, math.prod(map(m.padded_size, group.old)) - 1)
