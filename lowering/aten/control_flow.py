"""PyTorch's higher-order ops: branches, loops and the wrappers around subgraphs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch

from lowering.aten.context import Context
from lowering.aten.internals import pytree
from lowering.aten.refs import leaves_of, read_all, refer_to_all
from lowering.aten.rules.common import element
from lowering.aten.rules.indexing.items import item
from lowering.aten.rules.indexing.masks import size_from
from lowering.ir import Builder, Graph, Tensor, Trait, Unsupported
from lowering.ir.failures import add_branch
from lowering.library.scans import counted_loop
from shape_inference import Condition, Size, le, maximum
from shape_inference.conditions import Comparison, condition_names

Subgraph = Any  # an FX graph, or a Python function


class Driver(Protocol):
    b: Any

    def run(self, graph: Subgraph, arguments: Sequence[Any], /) -> Any:
        """The results of a body. Tensors come and go as `Ref`s."""


class FunctionDriver:
    """For bodies that are Python functions, which `call(function, arguments)` lowers."""

    def __init__(self, b: Builder, call: Callable[[Subgraph, Sequence[Any]], Any]) -> None:
        self.b, self._call = b, call
        self._structures: dict[int, Any] = {}  # by the id of the body

    def run(self, function: Subgraph, arguments: Sequence[Any]) -> list[Any]:
        results, self._structures[id(function)] = pytree.tree_flatten(self._call(function, arguments))
        return results

    def nested(self, results: Sequence[Any]) -> Any:
        """As the op's last body nested its own. A loop's test comes before its step, but may run again."""
        *_, structure = self._structures.values()
        return pytree.tree_unflatten(list(results), structure)


def _run(driver: Driver, graph: Subgraph, values: Sequence[Any]) -> list[Any]:
    refs = refer_to_all(list(values))
    results = leaves_of(read_all(driver.run(graph, refs)))
    if any(getattr(ref, "written", False) for ref in refs):
        raise Unsupported("its body changes an outer tensor in place", "return the new value instead")
    return results


def _as_tensors(b: Builder, values: Sequence[Any]) -> list[Tensor]:
    """Regions carry tensors only, so ints travel as scalars."""
    return [x if isinstance(x, Tensor) else b.tensor(x, torch.int64) for x in values]


def _like(b: Builder, tensors: Sequence[Tensor], originals: Sequence[Any]) -> list[Any]:
    return [x if isinstance(old, Tensor) else item(b, x) for x, old in zip(tensors, originals, strict=True)]


def _flag(b: Builder, value: Any) -> Tensor:
    return b.reshape(b.tensor(value, torch.bool), [])


def _open_needs(b: Builder, regions: Sequence[Graph]) -> list[Condition]:
    """What the shapes in `regions` need of sizes that depend on values, as in `x[a] + x[b]` for two masks.

    Consumers work out shapes even in a region that does not run, so these cannot be checks inside it.
    """
    needs: dict[Condition, None] = {}
    for op in (op for region in regions for op in region.walk() if op.definition.shape):
        for need in op.definition.conditions([x.shape for x in op.operands], op.attributes):
            if op.has(Trait.RESIZES) or (isinstance(need, Comparison) and need.relation == "=="):
                needs[need] = None
    on_values = [need for need in needs if b.sizes.depends_on_values(condition_names(need))]
    return [need for need in on_values if not b.sizes.proves(need)]


def _require_outside(b: Builder, results: Sequence[Tensor]) -> None:
    """For the loop or branch that gives `results`."""
    if results and (op := results[0].made_by("while", "if")):
        for need in _open_needs(b, op.regions):
            b.require(need)


def _side_of_this_path(b: Context, test: Tensor) -> bool | None:
    """None where both sides must stay in the graph. Only a tracer can follow each on a path of its own."""
    try:
        return None if b.in_region else b.branch(test)
    except Unsupported:
        return None


def _cond(driver: Driver, test: Any, if_true: Subgraph, if_false: Subgraph, operands: Any) -> Any:
    b, test, operands = driver.b, read_all(test), read_all(operands)
    if isinstance(test, bool):
        return refer_to_all(_run(driver, if_true if test else if_false, operands))
    test, outcomes = _flag(b, test), []

    def trial(graph: Subgraph) -> list[Tensor]:
        outcomes.append(_run(driver, graph, operands))
        return _as_tensors(b, [x for x in outcomes[-1] if x is not None])

    regions = [b.region([], lambda graph=graph: trial(graph)) for graph in (if_true, if_false)]
    if _open_needs(b, regions) and (side := _side_of_this_path(b, test)) is not None:
        return refer_to_all(_run(driver, if_true if side else if_false, operands))
    twins = zip(regions[0].results, regions[1].results, strict=True)
    pairs = [list(zip(x.shape, y.shape, strict=True)) for x, y in twins]
    # Results whose shapes differ leave the branches padded to the larger, and are cropped outside.
    rooms = [[b.sizes.simplify(maximum(*pair)) for pair in shapes] for shapes in pairs]
    for region in regions:
        with b.inside(region):
            region.results = [_padded(b, x, room) for x, room in zip(region.results, rooms, strict=True)]
    results = add_branch(b, test, regions)
    _require_outside(b, results)
    cropped = [
        b.slice(x, [0] * x.rank, [_chosen_size(b, test, *pair) for pair in shapes])
        for x, shapes in zip(results, pairs, strict=True)
    ]
    found = iter(_like(b, cropped, [x for x in outcomes[0] if x is not None]))
    return refer_to_all([None if x is None else next(found) for x in outcomes[0]])


def _padded(b: Builder, x: Tensor, shape: Sequence[Size]) -> Tensor:
    if b.sizes.same_shape(x.shape, shape):
        return x
    return b.pad(x, 0, [0] * x.rank, [room - size for room, size in zip(shape, x.shape, strict=True)])


def _chosen_size(b: Builder, test: Tensor, first: Size, second: Size) -> Size:
    if b.sizes.equal(first, second):
        return first
    return size_from(b, b.select(test, b.size(first), b.size(second)), maximum(first, second))


def _while_loop(driver: Driver, test: Subgraph, step: Subgraph, carried: Any, others: Any) -> Any:
    b, carried, others = driver.b, read_all(carried), read_all(others)

    def body(graph: Subgraph, values: Sequence[Tensor]) -> list[Any]:
        return _run(driver, graph, [*_like(b, values, carried), *others])

    results = b.while_loop(
        _as_tensors(b, carried),
        lambda *values: _flag(b, body(test, values)[0]),
        lambda *values: _as_tensors(b, body(step, values)),
    )
    _require_outside(b, results)
    return refer_to_all(_like(b, results, carried))


def _sweep(
    b: Builder, step: Callable[..., list[Tensor]], carried: Sequence[Tensor], rows: Sequence[Tensor]
) -> list[Tensor]:
    """`step(*carried, *row)` for each row: the last carried values, then its other results, stacked."""
    count, length = len(carried), rows[0].shape[0]
    b.require(le(1, length), "it needs at least one row")
    first = b.region([*carried, *(b.value(x.dtype, x.shape[1:]) for x in rows)], step)
    stacks = [b.full([length, *y.shape], 0, y.dtype) for y in first.results[count:]]

    def advance(i: Tensor, *values: Tensor) -> list[Tensor]:
        results = step(*values[:count], *(b.take(x, i, 0) for x in rows))
        pairs = zip(values[count:], results[count:], strict=True)
        return results[:count] + [b.update_slice(s, b.unsqueeze(y, 0), [i, *[0] * y.rank]) for s, y in pairs]

    results = counted_loop(b, length, [*carried, *stacks], advance)
    _require_outside(b, results)
    return list(results)


def _scan(driver: Driver, step: Subgraph, initial: Any, rows: Any, others: Any) -> Any:
    others = read_all(others)
    results = _sweep(driver.b, lambda *xs: _run(driver, step, [*xs, *others]), *read_all((initial, rows)))
    return refer_to_all(results)


def _map(driver: Driver, step: Subgraph, rows: Any, others: Any, mutated_arg_indices: str = "") -> Any:
    if mutated_arg_indices:
        raise Unsupported("its body changes an outer tensor in place", "return the new value instead")
    return _scan(driver, step, [], rows, others)


def _associative_scan(driver: Driver, combine: Subgraph, rows: Any, others: Any) -> Any:
    b, rows, others = driver.b, read_all(rows), read_all(others)

    def step(started: Tensor, *values: Tensor) -> list[Tensor]:
        # The first row is combined with nothing, and must meet none of the checks of `combine`.
        totals = b.cond(
            started, lambda: _run(driver, combine, [*values, *others]), lambda: values[len(rows) :]
        )
        return [b.constant(True), *totals, *totals]

    results = _sweep(b, step, [b.constant(False), *(element(b, x, 0, 0) for x in rows)], rows)
    return refer_to_all(results[1 + len(rows) :])


def _autocast(
    driver: Any, device: str, dtype: Any, enabled: bool, cache: Any, graph: Subgraph, *operands: Any
) -> Any:
    outer, driver.autocast = driver.autocast, enabled and device == "cpu"
    try:
        return driver.run(graph, operands)
    finally:
        driver.autocast = outer


CONTROL_FLOW: Mapping[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": _map,
    "associative_scan": _associative_scan,
    "wrap_with_autocast": _autocast,
    "wrap_with_set_grad_enabled": lambda driver, enabled, graph, *operands: driver.run(graph, operands),
    "invoke_subgraph": lambda driver, graph, name, *operands: driver.run(graph, operands),
    "tag_activation_checkpoint": lambda driver, graph, *operands, **options: driver.run(graph, operands),
    "hints_wrapper": lambda driver, graph, operands, kwargs, hints: driver.run(graph, operands),
}
