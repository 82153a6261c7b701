"""Finding attention, in whatever order its axes lie."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lowering.ir import Builder, Op, Tensor, splat_value
from lowering.library.norms import attention
from lowering.passes.matching import Seen

Places = Sequence[int | None]
_MOST_STEPS = 6


@dataclass
class _Scores:
    """`scale * product + biases`. A mask by `select` is no bias, since it also hides a NaN in a key."""

    product: Seen
    scale: float = 1
    biases: list[Seen] = field(default_factory=list)


def _number(seen: Seen) -> float | None:
    return None if (value := splat_value(seen.value)) is None else float(value)


def _scores(seen: Seen, steps: int = _MOST_STEPS) -> _Scores | None:
    if seen.value.made_by("dot_general"):
        return _Scores(seen)
    if not steps or not (op := seen.value.made_by("multiply", "divide", "add")):
        return None
    first, second = seen.operands(op.name)
    for is_swapped, (inner, other) in enumerate([(first, second), (second, first)]):
        if (is_swapped and op.name == "divide") or not (found := _scores(inner, steps - 1)):
            continue
        number = _number(other)
        if op.name == "add":
            found.biases.append(other)
        elif number and not found.biases:
            found.scale *= number if op.name == "multiply" else 1 / number
        else:
            continue
        return found
    return None


def _axes(op: Op, side: int) -> tuple[Sequence[int], Sequence[int], list[int], range]:
    """An operand's batch, contracted and free axes, and where the free ones are in the product."""
    batch, contracted = (op.attributes[f"{('lhs', 'rhs')[side]}_{kind}"] for kind in ("batch", "contract"))
    free = [axis for axis in range(op.operands[side].rank) if axis not in (*batch, *contracted)]
    start = op.results[0].rank - len(free) if side else len(batch)
    return batch, contracted, free, range(start, start + len(free))


def _factor(op: Op, side: int, places: Places, depth: int) -> Seen:
    """An operand of a product whose result is seen at `places`. Its contracted axis is seen at `depth`."""
    batch, _, free, positions = _axes(op, side)
    known = dict(zip([*batch, *free], [places[at] for at in (*range(len(batch)), *positions)], strict=True))
    x = op.operands[side]
    return Seen(x, tuple(None if size == 1 else known.get(axis, depth) for axis, size in enumerate(x.shape)))


def as_attention(b: Builder, op: Op, x: Tensor, y: Tensor) -> Tensor | None:
    """The product `op` of `x` and `y`, if one of them is the softmax of scores."""
    if len(op.attributes["lhs_contract"]) != 1 or not x.is_float:
        return None
    result = b.apply(op.name, [x, y], **op.attributes)
    if (outer := result.made_by("dot_general")) is None:
        return None
    keys, depth = result.rank, result.rank + 1  # places for the axes that the two products contract
    for side in (0, 1):
        weights, values = (_factor(outer, each, range(result.rank), keys) for each in (side, 1 - side))
        weights = Seen.of(weights.value, weights.places)
        softmax = weights.value.made_by("hlo_export.softmax")
        if not softmax or weights.places[softmax.attributes["axis"]] != keys:
            continue
        scores = _scores(Seen.of(softmax.operands[0], weights.places))
        if not scores or not (inner := scores.product.value.op) or len(inner.attributes["lhs_contract"]) != 1:
            continue
        queries, others = sorted(
            (_factor(inner, each, scores.product.places, depth) for each in (0, 1)),
            key=lambda seen: keys in seen.places,
        )
        own = [{*seen.places} - {None, keys, depth} for seen in (queries, others, values)]
        lead, rows, columns = sorted(own[1]), own[0] - own[1], own[2] - own[1]  # type: ignore[type-var]
        filled = {axis for axis, size in enumerate(result.shape) if size != 1}
        is_whole = own[1] <= own[0] & own[2] and own[0] | own[2] == filled and keys in others.places
        if not is_whole or len(rows) != 1 or len(columns) != 1 or rows == columns or keys in queries.places:
            continue
        row, column = rows.pop(), columns.pop()
        query, key, value = (
            seen.arranged(b, [*lead, *last])
            for seen, last in ((queries, (row, depth)), (others, (keys, depth)), (values, (keys, column)))
        )
        found = attention(b, query, key, value, _bias(b, scores, [*lead, row, keys]), scores.scale)
        return Seen(found, (*lead, row, column)).spread(b, result.shape)
    return None


def _bias(b: Builder, scores: _Scores, order: Places) -> Tensor | None:
    bias = None
    for term in scores.biases:
        bias = term.arranged(b, order) if bias is None else bias + term.arranged(b, order)
    return bias
