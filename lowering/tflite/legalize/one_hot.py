"""Sorts and scatters for a target without their kernels: each position is compared with each other."""

from lowering.ir import INT32, Builder, Tensor, Unsupported
from shape_inference import Size, product

_MOST_PAIRS = 1 << 24


def _require_few(b: Builder, *sizes: Size) -> None:
    if (pairs := b.sizes.upper_bound(product(sizes))) is None or pairs > _MOST_PAIRS:
        raise Unsupported(
            f"the target has no kernel for it, and its elements make over {_MOST_PAIRS:,} pairs to compare",
            'use target="cpu", or export the rest of the model without it',
        )


def _hits(b: Builder, places: Tensor, count: Size) -> Tensor:
    """Return which of `places` name each of `count` positions. Those are a new axis before the last."""
    *lead, length = places.shape
    _require_few(b, *lead, count, length)
    return b.eq(b.unsqueeze(places, len(lead)), b.iota([count, 1]))


def top_order(b: Builder, keys: Tensor, count: Size) -> Tensor:
    """Return the positions of the `count` largest keys in each row. Equal keys keep their order."""
    rows, length = keys.shape
    _require_few(b, rows, length, length)
    own = b.unsqueeze(keys, 2)
    other = b.unsqueeze(keys, 1)
    places = b.iota([length])
    precedes = b.select(places < b.unsqueeze(places, 1), other >= own, other > own)
    ranks = b.reduce(b.convert(precedes, INT32), "add", [2])
    return b.reduce(b.select(_hits(b, ranks, count), places, 0), "add", [2])


def last_written(b: Builder, places: Tensor, values: Tensor, count: Size) -> Tensor:
    """Return the last value for each position. `values` are positive and rise, so it is the largest."""
    return b.reduce(b.select(_hits(b, places, count), values, 0), "maximum", [1])


def summed(b: Builder, places: Tensor, updates: Tensor, count: Size) -> Tensor:
    """Return the sum of the rows of `updates` for each of `count` positions."""
    if not updates.is_float:  # a product of integers is lowered to elementwise ops
        _require_few(b, count, *updates.shape)
    return b.dot_general(b.convert(_hits(b, places, count), updates.element), updates, ([1], [0]))
