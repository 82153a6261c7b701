"""Making a `while` out of the graph of one round, in which the round's number is a Dim.

That Dim, and any other that a round binds, becomes a scalar in the loop. The shapes in a loop cannot change,
so one that depends on such a Dim is padded to its bound.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from lowering.ir import INT64, Builder, Graph, Op, Tensor, Trait, inputs_of
from lowering.library.scans import counted_loop
from lowering.passes.padding.partial import PartialPadder
from shape_inference import Size, SizeEnv, maximum


@dataclass
class Round:
    """The parameters of `graph` are the `outer` values, the carried ones, and then a stack for each row.

    Its results are the new carried values, and then the rows. A stack holds the rows of the earlier rounds.
    """

    graph: Graph
    outer: Sequence[Tensor]
    sizes: SizeEnv
    own_dims: Collection[str]
    counter: str  # one of those
    first: int  # its value in the first round


def roll(b: Builder, each: Round, count: Size, start: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return the padded carried values and stacks after `count` rounds, which is at least one."""
    p = PartialPadder(each.sizes, each.own_dims, b)
    parameters = each.graph.parameters[len(each.outer) :]
    carried = len(start)
    pairs = zip(parameters[:carried], each.graph.results, strict=False)
    rooms = [tuple(map(maximum, p.padded_shape(old), p.padded_shape(new))) for old, new in pairs]
    stacks = [b.full([count, *p.padded_shape(row)], 0, row.element) for row in each.graph.results[carried:]]
    read = {*each.graph.users(), *each.graph.results}

    def step(i: Tensor, *values: Tensor) -> list[Tensor]:
        p.scalars.dims[each.counter] = b.convert(i + each.first if each.first else i, INT64)
        pairs = zip(values, parameters, strict=True)
        given = [p.fit(x, p.padded_shape(old)) if old in read else x for x, old in pairs]
        results = p.inline(each.graph, [*each.outer, *given])
        rows = [b.unsqueeze(row, 0) for row in results[carried:]]
        corners = ([i, *[0] * (row.rank - 1)] for row in rows)
        return [*map(p.fit, results, rooms), *map(b.update_slice, values[carried:], rows, corners)]

    results = counted_loop(b, count, [*map(p.fit, start, rooms), *stacks], step)
    loop = next(op for op in reversed(b.graph.ops) if op.name == "while")
    position = b.graph.ops.index(loop)
    b.graph.ops[position:position] = _take_invariants(loop.regions[1])
    return results


def _take_invariants(body: Graph) -> list[Op]:
    """Remove and return the work that is the same in each round. What folds into its reader stays with it."""
    varying = set(body.parameters)
    work: list[Tensor] = []
    for op in body.ops:
        if not varying.isdisjoint(inputs_of(op)):
            varying.update(op.results)
        elif not op.has(Trait.FOLDS):
            work += op.results
    outside = Graph([], body.ops, work)
    outside.prune()
    taken = set(outside.ops)
    body.ops = [op for op in body.ops if op not in taken]
    return outside.ops
