"""Grouped-query attention without repeated keys: a group's heads become rows of one product."""

from lowering.ir import Builder, Module, Op, Tensor
from lowering.library import norms
from lowering.passes.rewriter import Patterns, Rewriter

_PRODUCTS, _WITH_ATTENTION = Patterns(), Patterns()


def repeats(x: Tensor) -> tuple[int, int] | None:
    """Return the axis and the count if `x` is a `repeat_interleave`, which is a broadcast and a reshape."""
    if op := x.made_by("transpose"):
        found = repeats(op.operands[0])
        if found is None:
            return None
        axis, group = found
        return op.attributes["permutation"].index(axis), group
    merged = x.made_by("reshape")
    if not merged or not (spread := merged.operands[0].made_by("broadcast_in_dim")):
        return None
    shape = merged.operands[0].shape
    if len(shape) != x.rank + 1:
        return None
    before_broadcast = dict(zip(spread.attributes["dims"], spread.operands[0].shape, strict=True))
    for axis in range(x.rank):
        count, group = shape[axis : axis + 2]
        if not (isinstance(count, int) and isinstance(group, int)):
            continue
        is_repeated = group > 1 and before_broadcast.get(axis + 1, 1) == 1
        if is_repeated and (*shape[:axis], count * group, *shape[axis + 2 :]) == x.shape:
            return axis, group
    return None


def without_repeats(r: Rewriter, old: Tensor) -> Tensor:
    """Return the new value of a tensor that has `repeats`, with each slice once."""
    assert old.op is not None
    if old.op.name == "transpose":
        return r.b.transpose(without_repeats(r, old.op.operands[0]), old.op.attributes["permutation"])
    found = repeats(old)
    spread = old.op.operands[0].op
    assert found is not None and spread is not None
    axis = found[0] + 1
    shape = list(spread.results[0].shape)
    shape[axis] = 1
    return r.b.squeeze(r.b.broadcast(r.values[spread.operands[0]], shape, spread.attributes["dims"]), axis)


@_PRODUCTS.on("dot_general")
@_WITH_ATTENTION.on("dot_general")
def _grouped_product(r: Rewriter, op: Op, x: Tensor, y: Tensor) -> Tensor | None:
    """Multiply each group of heads by its one key.

    The group keeps its own axis, because merging it with a dynamic one would cost a padded form a gather.
    """
    b = r.b
    axes = op.attributes
    found = repeats(op.operands[1])
    if found is None:
        return None
    repeated_axis, group = found
    has_leading_batch = axes["lhs_batch"] == tuple(range(len(axes["lhs_batch"])))
    if not has_leading_batch or axes["rhs_batch"][-1:] != (repeated_axis,):
        return None
    heads = axes["lhs_batch"][-1]
    x = b.reshape(x, [*x.shape[:heads], x.shape[heads] // group, group, *x.shape[heads + 1 :]])
    contract = [axis + 1 for axis in axes["lhs_contract"]], axes["rhs_contract"]
    result = b.dot_general(
        x, without_repeats(r, op.operands[1]), contract, (axes["lhs_batch"], axes["rhs_batch"])
    )
    return b.reshape(result, op.results[0].shape)


@_WITH_ATTENTION.on("hlo_export.attention")
def _grouped_attention(
    r: Rewriter, op: Op, query: Tensor, _: Tensor, __: Tensor, *bias: Tensor
) -> Tensor | None:
    """Attend with each group's heads as extra rows of the query, and each key and value once."""
    found = repeats(op.operands[1])
    if not found or found[0] != query.rank - 3 or repeats(op.operands[2]) != found:
        return None
    b = r.b
    _axis, group = found
    *leading, heads, rows, depth = query.shape

    def in_rows(x: Tensor) -> Tensor:
        """Return the bias in those rows. One that all heads share is repeated for one group only."""
        if x.shape[-3:-1] == (1, 1):
            return x
        x = b.broadcast(x, [*x.shape[:-3], group if x.shape[-3] == 1 else heads, rows, x.shape[-1]])
        return b.reshape(x, [*x.shape[:-3], x.shape[-3] // group, group * rows, x.shape[-1]])

    query = b.reshape(query, [*leading, heads // group, group * rows, depth])
    key, value = (without_repeats(r, old) for old in op.operands[1:3])
    result = norms.attention(b, query, key, value, in_rows(*bias) if bias else None, op.attributes["scale"])
    return b.reshape(result, op.results[0].shape)


def fold_groups(module: Module, keeps_attention: bool = False) -> Module:
    """Return `module` without repeated keys. Without `keeps_attention`, it must have no composites."""
    products = (op for op in module.main.walk() if op.kind in ("dot_general", "hlo_export.attention"))
    if not any(repeats(op.operands[1]) for op in products):
        return module
    return Rewriter(Builder(module.sizes), _WITH_ATTENTION if keeps_attention else _PRODUCTS).run(module)
