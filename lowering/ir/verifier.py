"""Checking that a graph is well formed: each value is defined before its use, and each op is well typed.

The verifier proves nothing about symbolic sizes, which keeps it cheap enough to run after every pass.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from lowering.ir.dtypes import BOOL
from lowering.ir.errors import Location, Unsupported
from lowering.ir.operand_rules import OPERAND_RULES, IllTyped, expect
from lowering.ir.ops import Trait, checked
from lowering.ir.peepholes import splat_value
from lowering.ir.printing import format_name, format_type
from shape_inference import Shape, format_shape, is_static, names_in
from shape_inference.conditions import holds

if TYPE_CHECKING:
    from lowering.ir.graph import Graph, Op, Tensor
    from lowering.ir.module import Module


class InvalidGraph(RuntimeError):
    """A graph is not well formed. It is no `ExportError`, since the fault is ours and not the model's."""

    def __init__(self, reason: str, location: Location | None = None) -> None:
        super().__init__("\n  ".join([reason, *(location or Location()).excerpt()]))
        self.reason = reason


def verify_module(module: Module) -> None:
    """Raise `InvalidGraph` unless the graph is well formed, fits its ports and uses only declared Dims."""
    main, ports = module.main, module.ports
    if len(main.parameters) != len(module.parameter_names):
        raise InvalidGraph(f"{len(main.parameters)} parameters have the names {module.parameter_names}")
    if len(main.results) < len(ports.outputs) + len(ports.state) + len(ports.mutated):
        raise InvalidGraph(f"{len(main.results)} results are too few for the outputs and the state")
    verify_graph(main)
    values = [*main.parameters, *(x for op in main.ops for x in op.results)]
    sizes = {size for x in values for size in x.shape}
    if undeclared := names_in(*sizes) - module.sizes.dims.keys():
        raise InvalidGraph(f"a shape uses {min(undeclared)}, which is no Dim of the module")


def verify_graph(graph: Graph) -> None:
    """Raise `InvalidGraph` unless `graph`, which may use no outer values, is well formed."""
    _verify_region(graph, visible=set(), bodies=set())


def refuse_ill_typed(ops: Iterable[Op]) -> None:
    """Raise `Unsupported` if one of the ops that a user's rule has built is ill typed."""
    for op in ops:
        try:
            _verify_types(op)
        except InvalidGraph as error:
            raise Unsupported(error.reason, "correct the rule") from None
        for region in op.regions:
            refuse_ill_typed(region.ops)


def _verify_region(graph: Graph, visible: set[Tensor], bodies: set[Graph]) -> None:
    """`visible` holds the outer values, and `bodies` the composites' bodies that are verified already."""
    own = set(graph.parameters)
    for op in graph.ops:
        if not all(x in own or x in visible for x in op.operands):
            raise InvalidGraph(f"{_describe(op)} uses a value that is not defined before it", op.location)
        if any(x in own for x in op.results):
            raise InvalidGraph(f"{_describe(op)} defines a value a second time", op.location)
        _verify_types(op)
        if op.name == "check" and splat_value(op.operands[0]) == 0:
            return  # nothing after it runs, and the sizes that fail it may make those ops ill formed
        for region in op.regions:
            if op.name != "composite":
                _verify_region(region, visible | own, bodies)
            elif region not in bodies:
                bodies.add(region)
                _verify_region(region, set(), bodies)
        own.update(op.results)
    if not all(x in own or x in visible for x in graph.results):
        raise InvalidGraph("a graph returns a value that it does not define")


def _describe(op: Op) -> str:
    return f"{format_name(op.kind)}({', '.join(map(format_type, op.operands))})"


def _verify_types(op: Op) -> None:
    try:
        checked(op.name, len(op.operands), op.attributes)
        if op.name in OPERAND_RULES:
            OPERAND_RULES[op.name](*op.operands, **op.attributes)
        if op.regions:
            _verify_regions(op)
        elif op.definition.shape is not None:
            _verify_result(op)
    except (IllTyped, Unsupported) as error:
        raise InvalidGraph(f"{_describe(op)} is ill typed: {error}", op.location) from None


def _verify_result(op: Op) -> None:
    """Compare the stated type of the result with the one that the table of ops gives."""
    definition = op.definition
    expect(len(op.results) == 1, "it must have one result")
    result = op.results[0]
    element = definition.element(*(x.element for x in op.operands), **op.attributes)
    expect(result.element == element, f"its result must have the element type {element}")
    shapes = [x.shape for x in op.operands]
    if op.has(Trait.ELEMENTWISE):
        expect(all(_may_be_equal(shape, result.shape) for shape in shapes), "its shapes must be equal")
        return
    is_fixed = all(is_static(*shape) for shape in (*shapes, *op.sizes))
    if op.has(Trait.RESIZES) and not is_fixed:
        return  # arithmetic on symbols is slow
    assert definition.shape is not None
    shape = definition.shape(*shapes, **op.attributes)
    if not _may_be_equal(shape, result.shape):
        raise IllTyped(f"its result must have the shape [{format_shape(shape)}]")
    if is_fixed:
        conditions = definition.conditions(shapes, op.attributes)
        expect(all(holds(condition, {}) for condition in conditions), "its sizes do not fit together")


def _verify_regions(op: Op) -> None:
    if op.name == "while":
        test, step = op.regions
        for values in (test.parameters, step.parameters, step.results, op.results):
            expect(_types_agree(op.operands, values), "the values that it carries must keep their types")
        types = [(x.element, x.shape) for x in test.results]
        expect(types == [(BOOL, ())], "its test must give a bool scalar")
        return
    arguments = op.operands if op.name == "composite" else ()
    for region in op.regions:
        expect(_types_agree(arguments, region.parameters), "its region takes other types")
        expect(_types_agree(op.results, region.results), "its region gives other types than its results")


def _types_agree(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    if len(first) != len(second):
        return False
    pairs = zip(first, second, strict=True)
    return all(x.element == y.element and _may_be_equal(x.shape, y.shape) for x, y in pairs)


def _may_be_equal(first: Shape, second: Shape) -> bool:
    """Return whether the ranks agree, and the sizes wherever both are numbers."""
    if len(first) != len(second):
        return False
    return all(a == b or not is_static(a, b) for a, b in zip(first, second, strict=True))
