"""Loops, branches, checks and sizes that depend on values."""

from collections.abc import Sequence

from lowering.ir import INT32, Graph, Op
from lowering.ir.paths import portable_text
from lowering.tflite.ir.graph import Subgraph, Value, short_place
from lowering.tflite.legalize import views
from lowering.tflite.legalize.legalizer import Legalizer, handles
from lowering.tflite.legalize.views import View


@handles("check")
def check(c: Legalizer, op: Op, ok: View) -> list[View]:
    holds = views.arrange(c.e, ok, ())
    message = f"{portable_text(op.attributes['message'])} (at {short_place(op.location)})"
    c.e.fail_if(c.e.unary("LOGICAL_NOT", holds), message)
    return []


@handles("bind_size")
def bind_size(c: Legalizer, op: Op, count: View) -> list[View]:
    """Give a Dim its value. One that is computed from sizes is measured, to be known at allocation."""
    name = op.attributes["name"]
    source = op.operands[0].made_by("size")
    if source and c.sizes.dims[name].span[0] >= 0:
        c.e.sizes.bind(name, c.e.sizes.scalar(source.attributes["size"]))
    else:
        value = c.dense(count)
        if max(map(abs, c.sizes.dims[name].span)) < 2**31:
            value = c.e.cast(value, INT32)
        c.e.sizes.bind(name, value)
    return []


def _subgraph(c: Legalizer, region: Graph, *, is_user_code: bool) -> Subgraph:
    """Return `region` as a subgraph. The ops of the user's own code keep their source lines."""
    with c.subgraph() as e:
        inputs = [e.parameter(c.compute_dtype(x.element), x.shape) for x in region.parameters]
        legalize = c.run if is_user_code else c.inline
        results = legalize(region, [View.plain(x) for x in inputs])
        return e.finish(inputs, [c.dense(x) for x in results])


def _regions(c: Legalizer, op: Op) -> tuple[list[Subgraph], list[Value]]:
    """Return the subgraphs of `op`, and the outer values that any of them reads.

    LiteRT's subgraphs see no outer values, so each takes all of those as inputs.
    """
    subgraphs = [_subgraph(c, region, is_user_code=op.location == c.e.location) for region in op.regions]
    captured = list(dict.fromkeys(value for subgraph in subgraphs for value in subgraph.captured()))
    for subgraph in subgraphs:
        subgraph.inputs += captured
    return subgraphs, captured


def _results(op: Op, outputs: Sequence[Value]) -> list[View]:
    return [View.plain(x) for x in outputs[: len(op.results)]]


@handles("while")
def while_loop(c: Legalizer, op: Op, *carried: View) -> list[View]:
    start = [c.dense(x) for x in carried]
    (test, step), captured = _regions(c, op)
    step.outputs += captured
    node = c.e.add_new("WHILE", start + captured, [(x.dtype, x.shape) for x in step.inputs])
    node.subgraphs = {"condSubgraphIndex": test, "bodySubgraphIndex": step}
    return _results(op, node.outputs)


@handles("if")
def branch(c: Legalizer, op: Op, test: View) -> list[View]:
    (if_true, if_false), captured = _regions(c, op)
    node = c.e.add_new("IF", [c.dense(test), *captured], [(x.dtype, x.shape) for x in if_true.outputs])
    node.subgraphs = {"thenSubgraphIndex": if_true, "elseSubgraphIndex": if_false}
    return _results(op, node.outputs)
