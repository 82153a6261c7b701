"""Sorting by any comparator, and the largest elements."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lowering.ir import FLOAT32, INT32, Builder, Graph, Tensor, Unsupported
from lowering.library.selection import top_k
from lowering.mlir.foreign.importer import Importer, handles
from lowering.mlir.foreign.ops.elementwise import CUSTOM, flip_negatives, in_total_order
from lowering.mlir.foreign.syntax import Node
from lowering.passes.matching import match
from shape_inference import Size, le

Key = tuple[Tensor, bool]  # and whether it descends


def _jax_key(b: Builder, x: Tensor) -> Tensor:
    """The order of our own sort: NaN comes last, and the zeros tie."""
    return in_total_order(b, b.select(b.ne(x, x), np.nan, b.select(b.eq(x, 0), 0, x)))


def _our_order(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return (x < y) | (b.eq(x, x) & b.ne(y, y))


def _our_reverse_order(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return (x > y) | (b.eq(y, y) & b.ne(x, x))


def _sides_read(body: Graph, x: Tensor) -> set[int]:
    """0 stands for the first element of a pair, and 1 for the second."""
    part = Graph([], body.ops, [x])
    part.prune()
    return {body.parameters.index(each) % 2 for each in part.captured() if each in body.parameters}


def _key(
    im: Importer, body: Graph, left: Tensor, right: Tensor, descends: bool, operands: Sequence[Tensor]
) -> Key | None:
    sides = _sides_read(body, left), _sides_read(body, right)
    if sides not in (({0}, {1}), ({1}, {0})):
        return None
    # The builder reuses equal ops, so the same formula on the same tensors gives one result.
    key, twin = im.lifted(body, *(x for x in operands for _ in range(2)), results=[left, right])
    if key is not twin or key.is_complex:
        return None
    floats = (x.element for x in operands if x.is_float and x.element.itemsize == key.element.itemsize)
    plain = next((found[0] for dtype in floats if (found := match(_jax_key, key, dtype))), key)
    return plain, descends != (sides[0] == {1})


def _keys(im: Importer, body: Graph, before: Tensor, operands: Sequence[Tensor]) -> list[Key] | None:
    """What the comparator sorts by, the most significant first."""
    for descends, formula in enumerate((_our_order, _our_reverse_order)):
        if found := match(formula, before, *[operands[0].element] * 2):
            key = _key(im, body, found[0], found[1], bool(descends), operands)
            return key and [key]
    if test := before.made_by("compare"):
        if (direction := test.attributes["direction"]) not in ("LT", "GT"):
            return None
        key = _key(im, body, test.operands[0], test.operands[1], direction == "GT", operands)
        return key and [key]
    either = before.made_by("or")
    if (
        not either
        or not (test := either.operands[0].made_by("compare"))
        or not (tie := either.operands[1].made_by("and"))
    ):
        return None
    equal = tie.operands[0].made_by("compare")
    if not equal or (equal.attributes["direction"], equal.operands) != ("EQ", test.operands):
        return None
    first, rest = (_keys(im, body, x, operands) for x in (either.operands[0], tie.operands[1]))
    return first and rest and first + rest


def _ranks(im: Importer, body: Graph, operands: Sequence[Tensor], axis: int) -> Tensor:
    """How many elements come strictly before each, by comparing all pairs."""
    pairs = (im.b.unsqueeze(x, place) for x in operands for place in (axis + 1, axis))
    return im.b.reduce(im.b.convert(im.lifted(body, *pairs)[0], INT32), "add", [axis])


@handles("sort")
def sort(
    im: Importer, node: Node, *operands: Tensor, dimension: int = -1, is_stable: bool = False
) -> Sequence[Tensor]:
    body, axis = im.function(node.regions[0]), dimension % operands[0].rank
    keys = _keys(im, body, body.results[0], operands) or [(_ranks(im, body, operands, axis), False)]
    current = {x: x for x in (*operands, *(key for key, _ in keys))}
    for key, descends in reversed(keys):
        order = [key, *(x for x in current if x is not key)]
        current = dict(zip(order, im.b.sort([current[x] for x in order], axis, descends), strict=True))
    return [current[x] for x in operands]


def largest(b: Builder, x: Tensor, k: Size) -> Sequence[Tensor]:
    b.require(le(k, x.shape[-1]))
    if not x.is_float:
        return top_k(b, x, k)
    # XLA uses the total order, in which a negative NaN is the least. Our top_k takes any NaN for the largest.
    wide = x if x.element.itemsize >= 4 else b.convert(x, FLOAT32)
    keys, places = top_k(b, in_total_order(b, wide), k)
    values = b.bitcast(flip_negatives(b, keys), wide.element)
    return b.convert(values, x.element), places


@handles("mhlo.topk TopK stablehlo.dynamic_top_k", CUSTOM)
def custom_top_k(
    im: Importer,
    node: Node,
    x: Tensor,
    k: Tensor | None = None,
    *,
    api_version: Any = 0,
    backend_config: Any = "",
) -> Sequence[Any]:
    if not node.attributes.get("mhlo.attributes", {}).get("largest", True):
        raise Unsupported("its largest = false is not supported", "negate the operand and the values")
    kinds = node.results[0].type.parts or [node.results[0].type]
    results = largest(im.b, x, kinds[0].shape[-1] if k is None else im.size(k))
    return [tuple(results)] if node.results[0].type.parts else results
