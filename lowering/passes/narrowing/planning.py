"""How far up a pick can move."""

import dataclasses
from dataclasses import dataclass

from lowering.ir import Graph, Op, Tensor, Trait
from lowering.passes.narrowing.picks import Place, Rows
from shape_inference import Shape, Size, SizeEnv, floordiv, product

PRODUCTS = ("dot_general", "convolution", "hlo_export.attention")


@dataclass
class NarrowingPlan:
    """The ops to narrow, latest first, each with the rows that it needs of each operand or None for all."""

    steps: dict[Op, list[Rows | None]] = dataclasses.field(default_factory=dict)
    rows: dict[Tensor, Rows] = dataclasses.field(default_factory=dict)  # of the results of those ops
    bodies: dict[Op, "NarrowingPlan"] = dataclasses.field(default_factory=dict)


def _source_axes(op: Op, axis: int) -> list[int | None] | None:
    """Return the axis of each operand that runs along `axis` of the result, or None for one that has none.

    The whole result is None unless `op` treats each slice along that axis by itself.
    """
    x = op.operands[0]
    attributes = op.attributes
    if op.has(Trait.ELEMENTWISE):
        return [axis] * len(op.operands)
    match op.name:
        case "transpose":
            return [attributes["permutation"][axis]]
        case "broadcast_in_dim":
            own = attributes["dims"].index(axis) if axis in attributes["dims"] else None
            return [None if own is None or x.shape[own] == 1 else own]
        case "slice" | "pad" if x.shape[axis] == op.results[0].shape[axis]:
            return [axis, None] if op.name == "pad" else [axis]
        case "reverse" if axis not in attributes["axes"]:
            return [axis]
        case "concatenate" if axis != attributes["axis"]:
            return [axis] * len(op.operands)
        case "reduce":
            return [[each for each in range(x.rank) if each not in attributes["axes"]][axis]]
        case "dot_general":
            return _product_axes(op)[axis]
        case "convolution" if axis == 0 or (axis > 1 and _is_pointwise(op, axis)):
            return [axis, None]
    return None


def _product_axes(op: Op) -> list[list[int | None]]:
    """Return, for each axis of a `dot_general`'s result, the axes of the two operands that it comes from."""
    axes = op.attributes
    x, y = op.operands
    left = [axis for axis in range(x.rank) if axis not in axes["lhs_batch"] + axes["lhs_contract"]]
    right = [axis for axis in range(y.rank) if axis not in axes["rhs_batch"] + axes["rhs_contract"]]
    batch: list[list[int | None]] = list(map(list, zip(axes["lhs_batch"], axes["rhs_batch"], strict=True)))
    return [*batch, *([axis, None] for axis in left), *([None, axis] for axis in right)]


def _is_pointwise(convolution: Op, axis: int) -> bool:
    window = [convolution.attributes[key][axis - 2] for key in ("stride", "lhs_dilation", "low", "high")]
    return convolution.operands[1].shape[axis] == 1 and window == [1, 1, 0, 0]


class Planner:
    def __init__(self, sizes: SizeEnv, graph: Graph) -> None:
        self.sizes = sizes
        self.graph = graph
        self.users = graph.users()
        self.order = {op: number for number, op in enumerate(graph.ops)}
        self.varying = set(graph.parameters)  # the others are weights, which stay as they are stored
        for op in graph.ops:
            if op.name in ("if", "while") or not self.varying.isdisjoint(op.operands):
                self.varying.update(op.results)

    def plan(self, x: Tensor, rows: Rows, reader: Op | None) -> NarrowingPlan:
        """Return the plan for computing only these rows of `x`, which are all that `reader` needs.

        A reader of None stands for the graph's result. An op is narrowed if all its readers want the same
        rows.
        """
        plan = NarrowingPlan()
        pending = {x.op} if x.op else set()
        needs: dict[Op | None, list[tuple[Tensor, Rows | None]]] = {reader: [(x, rows)]}
        while pending:
            op = max(pending, key=self.order.__getitem__)  # the latest, so that its readers are decided
            pending.remove(op)
            result, *others = op.results
            readers: list[Op | None] = list(self.users[result])
            if result in self.graph.results:
                readers.append(None)
            if others or not all(each in needs for each in readers):
                continue
            wanted, *different = {part for each in readers for y, part in needs[each] if y is result}
            if wanted and not different and (sources := self._sources(plan, op, wanted)):
                plan.steps[op] = sources
                plan.rows[result] = wanted
                needs[op] = list(zip(op.operands, sources, strict=True))
                pending.update(y.op for y, part in needs[op] if part and y.op)
        return plan

    def _sources(self, plan: NarrowingPlan, op: Op, rows: Rows) -> list[Rows | None] | None:
        """Return the rows that `op` needs of each operand to give `rows`, or None if the pick stops here."""
        if op.name == "composite":
            return self._through_body(plan, op, rows)
        places = self._places(op, rows.place) if op.operands else None
        if places is None:
            return None
        pairs = zip(op.operands, places, strict=True)
        narrows_weight = any(place and x not in self.varying for x, place in pairs)
        if op.kind in PRODUCTS and narrows_weight:
            return None
        if rows.batch is None:
            return [place and Rows(place) for place in places]
        batches = self._places(op, rows.batch) or [None] * len(places)
        if any(place and not batch for place, batch in zip(places, batches, strict=True)):
            return None
        return [place and Rows(place, batch) for place, batch in zip(places, batches, strict=True)]

    def _places(self, op: Op, place: Place) -> list[Place | None] | None:
        if op.name == "reshape":
            found = self._before_reshape(op.operands[0].shape, op.results[0].shape, place)
            return [found] if found else None
        axes = _source_axes(op, place.axis)
        if axes is None:
            return None
        return [None if axis is None else place._replace(axis=axis) for axis in axes]

    def _before_reshape(self, old: Shape, new: Shape, place: Place) -> Place | None:
        """Return where `place` of the `new` shape lies in the `old` one, or None if it spans two axes."""
        before = product([*new[: place.axis], place.outer])
        after = product([*new[place.axis + 1 :], place.inner])
        for axis in range(len(old)):
            outer = self._quotient(before, old[:axis])
            inner = self._quotient(after, old[axis + 1 :])
            if outer is not None and inner is not None:
                return Place(axis, place.length, outer, inner)
        return None

    def _quotient(self, size: Size, factors: Shape) -> Size | None:
        """Return `size` divided by the product of `factors`, or None unless that is exact and not 0."""
        divisor = product(factors)
        if size == 0 or divisor == 0:
            return None
        quotient = self.sizes.simplify(floordiv(size, divisor))
        return quotient if product([quotient, divisor]) == size else None

    def _through_body(self, plan: NarrowingPlan, op: Op, rows: Rows) -> list[Rows | None] | None:
        """Return what `_sources` does, for a composite.

        One of ours keeps its meaning if the pick passes through all of its decomposition.
        """
        if not op.kind.startswith("hlo_export."):
            return None
        (body,) = op.regions
        inner = Planner(self.sizes, body).plan(body.results[0], rows, reader=None)
        needs = {
            (x, part)
            for step, parts in inner.steps.items()
            for x, part in zip(step.operands, parts, strict=True)
        }
        picked = {x: part for x, part in needs if part and x not in inner.rows}
        read_whole = {x for step in body.ops if step not in inner.steps for x in step.operands}
        if not picked:
            return None
        for x, part in needs:
            # The pick must reach the parameters, and nothing may read other rows of those.
            if x in picked and (x.op or x in read_whole or picked[x] != part):
                return None
        plan.bodies[op] = inner
        return [picked.get(x) for x in body.parameters]
