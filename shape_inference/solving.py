"""Finding the Dims' values from input shapes, and checking the shapes against the declaration."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from shape_inference.conditions import condition_names, holds
from shape_inference.dims import LONGEST_AXIS
from shape_inference.env import Requirement, SizeEnv
from shape_inference.errors import FormatError, ShapeError
from shape_inference.expressions import Shape, Size, evaluate, names_in, substitute, symbol
from shape_inference.grammar import format_condition, format_shape, format_size


@dataclass(frozen=True)
class DimSource:
    """Where a Dim is read: the size of that axis of that input is `scale * dim + offset`."""

    input: int
    axis: int
    scale: int
    offset: int


def linear_form(size: Size) -> tuple[str, int, int] | None:
    """`(name, scale, offset)` if `size` is `scale * name + offset` with a positive scale."""
    if len(names := names_in(size)) != 1:
        return None
    (name,) = names
    offset = substitute(size, {name: 0})
    scale = substitute(size, {name: 1}) - offset
    return (name, scale, offset) if scale > 0 and size == scale * symbol(name) + offset else None


def find_sources(shapes: Sequence[Shape]) -> dict[str, DimSource]:
    """For each Dim, the first input axis that gives its value."""
    sources: dict[str, DimSource] = {}
    for index, shape in enumerate(shapes):
        for axis, size in enumerate(shape):
            if form := linear_form(size):
                sources.setdefault(form[0], DimSource(index, axis, *form[1:]))
    return sources


class ShapeSolver:
    """Solves the shapes of named inputs for the Dims."""

    def __init__(self, sizes: SizeEnv, names: Sequence[str], shapes: Sequence[Shape]) -> None:
        self.sizes, self.names, self.shapes = sizes, names, shapes
        self.sources = find_sources(shapes)
        needed = names_in(*(size for shape in shapes for size in shape))
        needed = needed.union(*(condition_names(requirement.condition) for requirement in sizes.requirements))
        if unsolved := needed - self.sources.keys():
            raise FormatError(f"no input axis gives the value of the Dim {min(unsolved)!r}")

    def solve(self, actual: Sequence[Sequence[int]]) -> dict[str, int]:
        """The value of each Dim. Raises `ShapeError` in the user's terms."""
        for name, declared, shape in zip(self.names, self.shapes, actual, strict=True):
            if len(shape) != len(declared):
                raise ShapeError(
                    f"{name}: has {len(shape)} axes, ({format_shape(shape)}), "
                    f"but must have {len(declared)}, ({format_shape(declared)})"
                )
        values = {}
        for name, source in self.sources.items():
            size = actual[source.input][source.axis]
            values[name], remainder = divmod(size - source.offset, source.scale)
            low, high = self.sizes.dims[name].span
            if remainder or not low <= values[name] <= high:
                raise ShapeError(self.axis_message(source.input, source.axis, size))
            if high == math.inf and values[name] > LONGEST_AXIS:
                where = f"{self.names[source.input]}: axis {source.axis}"
                raise ShapeError(f"{where} is {size}, but no axis can be longer than {LONGEST_AXIS}")
        for index, (declared, shape) in enumerate(zip(self.shapes, actual, strict=True)):
            for axis, (wanted, size) in enumerate(zip(declared, shape, strict=True)):
                if evaluate(wanted, values) != size:
                    found = "".join(self._found(name, values[name]) for name in sorted(names_in(wanted)))
                    raise ShapeError(self.axis_message(index, axis, size) + found)
        for requirement in self.sizes.requirements:
            if not holds(requirement.condition, values):
                names = sorted(condition_names(requirement.condition))
                found = "".join(self._found(name, values[name]) for name in names)
                raise ShapeError(self.requirement_message(requirement) + found)
        return values

    def axis_message(self, index: int, axis: int, size: int | str) -> str:
        wanted = self.shapes[index][axis]
        described = format_size(wanted) if isinstance(wanted, int) else self.sizes.describe(wanted)
        return f"{self.names[index]}: axis {axis} is {size}, but must be {described}"

    def requirement_message(self, requirement: Requirement) -> str:
        origin = f" (imposed at {requirement.origin})" if requirement.origin else ""
        return f"the input sizes must satisfy {format_condition(requirement.condition)}{origin}"

    def _found(self, name: str, value: int) -> str:
        source = self.sources[name]
        return f"; axis {source.axis} of {self.names[source.input]} makes {name} {value}"
