"""Telling the user which declared sizes an export does not serve, and why."""

from collections.abc import Callable, Collection, Mapping, Sequence

from hlo_export.capture.tracing.guards import Constraint
from hlo_export.interface.coverage import Limit, format_dims, warn_about_sizes
from hlo_export.interface.signature import Signature
from lowering.ir import Module
from shape_inference import Condition, DimRange, SizeEnv, all_of, eq, format_condition, negate, symbol
from shape_inference.conditions import Junction, condition_names, le, ne
from shape_inference.regions import Region

Point = Mapping[str, int]
_MOST_LISTED = 3
_ON_VALUES = "values that take one side of a test"
_UNDECIDED = "the solver could not tell whether any declared size breaks this, so each call checks it"


def nearest_point(region: Region, *conditions: Condition) -> dict[str, int] | None:
    """Dims at which `conditions` hold too, with as many as can be as in the example."""
    if region.point(*conditions) is None:
        return None
    examples, names = region.sizes.examples, condition_names(all_of(*conditions))
    region = region.given(*conditions)
    for name in sorted(examples, key=names.__contains__):
        if region.point(kept := eq(symbol(name), examples[name])) is not None:
            region = region.given(kept)
    return region.nearest_point(examples)


def unserved(
    constraints: Sequence[Constraint],
    dims: Collection[DimRange],
    is_expected: Callable[[Constraint, Point], bool],
) -> list[tuple[Constraint, Point | None]]:
    """The constraints that rule out declared sizes which the others do not, each with such a size.

    A constraint has None for that size if the solver can neither find one nor prove that there is none.
    """
    sizes, kept = SizeEnv(dims), list(constraints)
    for constraint in constraints:
        others = Region(sizes, [each.condition for each in kept if each is not constraint])
        if others.proves(constraint.condition):
            kept.remove(constraint)
    found: list[tuple[Constraint, Point | None]] = []
    for constraint in kept:
        others = Region(sizes, [each.condition for each in kept if each is not constraint])
        point = nearest_point(others, negate(constraint.condition))
        if not is_expected(constraint, point or sizes.examples):
            found.append((constraint, point))
    return found


def _plainly(condition: Condition, sizes: SizeEnv, point: Point | None) -> Condition:
    """A condition on one Dim can be long, and still only set its minimum or rule out a few of its values."""
    names = condition_names(condition)
    if len(names) != 1 or not names <= sizes.dims.keys():
        return condition
    (name,) = names
    dim, declared = symbol(name), SizeEnv(sizes.dims.values())
    broken = Region(declared, [negate(condition)])
    if point is not None:
        minimum = le(point[name] + 1, dim)
        if broken.proves(negate(minimum)) and Region(declared, [condition]).proves(minimum):
            return minimum
    failing = broken.values(dim, _MOST_LISTED) if isinstance(condition, Junction) else None
    return all_of(*(ne(dim, value) for value in failing)) if failing else condition


def limit_of(constraint: Constraint, point: Point | None, module: Module) -> Limit:
    """`module` has the Dims as they were declared."""
    if not condition_names(constraint.condition) <= module.sizes.examples.keys():
        return Limit(_ON_VALUES, constraint.origin, constraint.reason)
    text = format_condition(_plainly(constraint.condition, module.sizes, point))
    if point is None:
        return Limit(text, constraint.origin, f"{_UNDECIDED}\n{constraint.reason}".strip())
    shapes = Signature.of(module).shapes_at(point)
    return Limit(text, constraint.origin, constraint.reason, fails_at=dict(point), shapes=shapes)


def warn_of_trust(constraint: Constraint, point: Point | None) -> None:
    opening = f"the export may be wrong unless {format_condition(constraint.condition)}"
    if point is not None:
        opening += f", as at {format_dims(point)}"
    warn_about_sizes([opening, *constraint.location.excerpt(), *constraint.reason.splitlines()])
