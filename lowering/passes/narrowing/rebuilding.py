"""Building the ops of a plan again, on the picked rows."""

import functools
from collections.abc import Mapping, Sequence

from lowering.ir import Builder, Graph, Op, Tensor
from lowering.library.positions import take_along
from lowering.passes.narrowing.picks import Pick, Place, Rows
from lowering.passes.narrowing.planning import NarrowingPlan
from lowering.passes.rewriter import Patterns, Rewriter
from shape_inference import Shape, Size, SizeEnv, floordiv, product

_PATTERNS = Patterns()


class Narrower(Rewriter):
    def __init__(self, sizes: SizeEnv, plans: Mapping[Op, tuple[Pick, NarrowingPlan]]) -> None:
        super().__init__(Builder(sizes), _PATTERNS)
        self.plans = plans

    def narrowed(self, pick: Pick, plan: NarrowingPlan, known: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """Build the ops of `plan`, and return `known`, the picked rows of old tensors, with their results."""
        for op, parts in reversed(plan.steps.items()):
            self.b.location = op.location
            operands = []
            for x, part in zip(op.operands, parts, strict=True):
                if part is None:
                    operands.append(self.values[x])
                elif x in known:
                    operands.append(known[x])
                else:  # the pick stops here
                    operands.append(self._picked(pick, self.values[x], part))
            known[op.results[0]] = self._rebuilt(pick, plan, op, operands)
        return known

    def _rebuilt(self, pick: Pick, plan: NarrowingPlan, op: Op, operands: Sequence[Tensor]) -> Tensor:
        attributes = dict(op.attributes)
        place = plan.rows[op.results[0]].place
        if op.name == "composite":
            decompose = functools.partial(self._body, pick, plan.bodies[op], op.regions[0])
            return self.b.composite(attributes.pop("name"), operands, attributes, decompose, key=op)[0]
        for key in attributes.keys() & {"shape", "limit"}:
            attributes[key] = _resized(attributes[key], place, pick.count)
        return self.b.apply(op.name, operands, **attributes)

    def _body(self, pick: Pick, plan: NarrowingPlan, body: Graph, *arguments: Tensor) -> list[Tensor]:
        self.inline(Graph(body.parameters, [op for op in body.ops if op not in plan.steps]), arguments)
        known = self.narrowed(pick, plan, dict(zip(body.parameters, arguments, strict=True)))
        return [known[body.results[0]]]

    def _picked(self, pick: Pick, x: Tensor, rows: Rows) -> Tensor:
        """Return the `rows` of the whole tensor `x` that `pick` takes."""
        b = self.b
        shape = _resized(x.shape, rows.place, pick.count)
        x, axis, batch = _unmerged(b, x, rows)
        if pick.indices is None:
            ends = (pick.op.attributes[key][pick.rows.place.axis] for key in ("start", "limit", "stride"))
            return b.reshape(b.slice_axis(x, axis, *ends), shape)
        indices = self.values[pick.indices]
        if batch is None:
            return b.reshape(b.take(x, b.reshape(indices, [pick.count]), axis), shape)
        indices = b.reshape(indices, [size if each == batch else 1 for each, size in enumerate(x.shape)])
        return b.reshape(take_along(b, x, indices, axis), shape)


def _resized(shape: Shape, place: Place, count: Size) -> Shape:
    return (*shape[: place.axis], product([place.outer, count, place.inner]), *shape[place.axis + 1 :])


def _unmerged(b: Builder, x: Tensor, rows: Rows) -> tuple[Tensor, int, int | None]:
    """Return `x` with an axis of its own for the rows and one for the batch, and then those two axes."""
    places = sorted(filter(None, rows), key=lambda place: (place.axis, b.sizes.example(place.outer)))
    if all(place.outer == place.inner == 1 for place in places):
        return x, rows.place.axis, rows.batch and rows.batch.axis
    shape: list[Size] = []
    for place in places:
        before = product([*x.shape[: place.axis], place.outer])
        shape += [b.sizes.simplify(floordiv(before, product(shape))), place.length]
    shape.append(product([places[-1].inner, *x.shape[places[-1].axis + 1 :]]))
    # The places are the odd axes, and what lies around them makes the even ones.
    row_axis = 2 * places.index(rows.place) + 1
    batch_axis = 2 * places.index(rows.batch) + 1 if rows.batch else None
    return b.reshape(x, shape), row_axis, batch_axis


@_PATTERNS.on("slice", "take", "gather_nd")
def _from_narrowed(r: Narrower, op: Op, *operands: Tensor) -> Tensor | None:
    if op not in r.plans:
        return None
    pick, plan = r.plans[op]
    narrowed = r.narrowed(pick, plan, known={})
    return r.b.reshape(narrowed[op.operands[0]], op.results[0].shape)
