"""The Dims of one program, what is required of them, and what follows from that."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from shape_inference.conditions import (
    Comparison,
    Condition,
    condition_names,
    eq,
    holds,
    le,
    map_sizes,
    negate,
)
from shape_inference.dims import LONGEST_AXIS, DimRange
from shape_inference.errors import FormatError
from shape_inference.expressions import (
    SYMBOLIC,
    FloorDiv,
    Max,
    Min,
    Size,
    canonical,
    evaluate,
    fold,
    maximum,
    minimum,
    names_in,
    substitute,
    symbol,
)
from shape_inference.grammar import format_condition, format_size, parse_condition, parse_size
from shape_inference.intervals import Interval, interval, is_evident
from shape_inference.problems import Problem
from shape_inference.shortening import shortened


@dataclass(frozen=True)
class Requirement:
    """A limit on the valid input sizes beyond the Dims' ranges."""

    condition: Condition
    origin: str = ""  # the source line that imposed it


class SizeEnv:
    def __init__(self, dims: Iterable[DimRange] = (), requirements: Iterable[Requirement] = ()) -> None:
        self.dims: dict[str, DimRange] = {}
        self.requirements = list(requirements)
        self._ranges: dict[str, Interval] = {}
        self._proved: dict[Condition, bool] = {}
        self._simplified: dict[Size, Size] = {}
        self._at_example: dict[Size, int | None] = {}
        for dim in dims:
            self.declare(dim)

    def copy(self) -> "SizeEnv":
        return SizeEnv(self.dims.values(), self.requirements)

    def checkpoint(self) -> "SizeEnv":
        """Return a copy that also keeps what has been proved, for `restore`."""
        saved = SizeEnv()
        saved.restore(self)
        return saved

    def restore(self, saved: "SizeEnv") -> None:
        self.dims = dict(saved.dims)
        self.requirements = list(saved.requirements)
        self._ranges = dict(saved._ranges)
        self._proved = dict(saved._proved)
        self._simplified = dict(saved._simplified)
        self._at_example = {}

    def declare(self, dim: DimRange) -> Size:
        """Add a symbol, or narrow the range of a known one."""
        self.dims[dim.name] = dim
        self._ranges[dim.name] = dim.span
        self._at_example = {}
        self._forget_failures()
        return symbol(dim.name)

    def require(self, condition: Condition, origin: str = "") -> None:
        """Accept only inputs for which `condition` holds."""
        if not self.proves(condition):
            self.requirements.append(Requirement(condition, origin))
            self._forget_failures()
            self._proved[condition] = True

    def _forget_failures(self) -> None:
        self._proved = {condition: True for condition, proved in self._proved.items() if proved}
        self._simplified = {}

    def fresh_name(self, stem: str) -> str:
        names = (stem + (f"_{i}" if i else "") for i in range(len(self.dims) + 1))
        return next(name for name in names if name not in self.dims)

    @property
    def examples(self) -> dict[str, int]:
        return {name: dim.example for name, dim in self.dims.items() if dim.example is not None}

    def depends_on_values(self, names: Iterable[str]) -> bool:
        return any(self.dims[name].value_dependent for name in names)

    def example(self, size: Size) -> int | None:
        """`size` for the example inputs, or None if it depends on their values."""
        if size not in self._at_example:
            is_unknown = self.depends_on_values(names_in(size))
            self._at_example[size] = None if is_unknown else evaluate(size, self.examples)
        return self._at_example[size]

    def typical(self, size: Size) -> int | None:
        """`size` where each Dim is halfway, by ratio, from its example to its max. For estimates of cost."""
        if self.depends_on_values(names := names_in(size)):
            return None
        ends = {name: (self.examples[name], self.dims[name].max or self.examples[name]) for name in names}
        return evaluate(size, {name: math.isqrt(example * most) for name, (example, most) in ends.items()})

    def holds_for_example(self, condition: Condition) -> bool | None:
        return None if self.depends_on_values(condition_names(condition)) else holds(condition, self.examples)

    def proves(self, condition: Condition) -> bool:
        """Whether `condition` holds for all valid inputs. False means "not proved"."""
        if condition not in self._proved:
            self._proved[condition] = self._prove(condition)
        return self._proved[condition]

    def equal(self, a: Size, b: Size) -> bool:
        if isinstance(a, int) and isinstance(b, int):
            return a == b
        return a == b or self.proves(eq(a, b))

    def same_shape(self, a: Iterable[Size], b: Iterable[Size]) -> bool:
        a, b = tuple(a), tuple(b)
        return len(a) == len(b) and all(map(self.equal, a, b))

    @property
    def constraints(self) -> list[Condition]:
        """The conditions of the requirements."""
        return [requirement.condition for requirement in self.requirements]

    def is_evident(self, condition: Condition) -> bool:
        """Whether interval arithmetic alone proves `condition`, which is quick."""
        return is_evident(condition, self._ranges)

    def _prove(self, condition: Condition) -> bool:
        if self.is_evident(condition):
            return True
        if isinstance(condition, Comparison):
            condition = Comparison(condition.relation, 0, condition.slack)
        names = condition_names(condition)
        if not names:
            return holds(condition, {})
        if self.holds_for_example(condition) is False:
            return False
        problem = Problem.about(names, self.dims, self.constraints)
        return problem.given(negate(condition)).is_impossible()

    def upper_bound(self, size: Size) -> int | None:
        """A value that `size` never exceeds, tight where that can be shown; None if none is known."""
        size = canonical(size)
        low, high = interval(size, self._ranges)
        if low == high:
            return high
        return Problem.about(names_in(size), self.dims, self.constraints).upper_bound(size)

    def stays_below(self, size: Size, end: int) -> bool:
        """Whether `size` is known to be less than `end`. An axis without a max still fits in 32 bits."""
        if (bound := self.upper_bound(size)) is None:
            axes = (dim for dim in self.dims.values() if dim.max is None and not dim.value_dependent)
            ranges = self._ranges | {dim.name: (dim.span[0], max(LONGEST_AXIS, dim.usual)) for dim in axes}
            return interval(canonical(size), ranges)[1] < end
        return bound < end

    def lower_bound(self, size: Size) -> int | None:
        bound = self.upper_bound(-size)
        return None if bound is None else -bound

    def simplify(self, size: Size) -> Size:
        """The canonical form, less each `Max`, `Min` and division that the ranges decide."""
        if isinstance(size, int):
            return int(size)
        if size not in self._simplified:
            algebra = {**SYMBOLIC, Max: self._larger, Min: self._smaller, FloorDiv: self._quotient}
            result = canonical(size)
            if not isinstance(result, int) and result.has(Max, Min, FloorDiv):
                result = self._shortened(canonical(fold(result, lambda leaf: leaf, algebra)))
            self._simplified[size] = result
        return self._simplified[size]

    def _shortened(self, size: Size) -> Size:
        dims = (self.dims[name] for name in names_in(size))
        return shortened(size, self.proves, {dim.name: dim.min or 0 for dim in dims})

    def _larger(self, a: Size, b: Size) -> Size:
        return a if self.proves(le(b, a)) else b if self.proves(le(a, b)) else self._shortened(maximum(a, b))

    def _smaller(self, a: Size, b: Size) -> Size:
        return a if self.proves(le(a, b)) else b if self.proves(le(b, a)) else self._shortened(minimum(a, b))

    def _quotient(self, a: Size, b: Size) -> Size:
        quotient = SYMBOLIC[FloorDiv](a, b)
        low, high = interval(quotient, self._ranges)
        if low == high:
            return low
        # A side that is scaled by a ratio of itself, as in `round(384 / h * h)`, has one value.
        usual = None if isinstance(b, int) else self.example(quotient)
        return usual if usual is not None and self.proves(eq(quotient, usual)) else quotient

    def describe(self, size: Size) -> str:
        """For messages: `2*height with 1 <= height <= 320`."""
        dims = [self.dims[name] for name in sorted(names_in(size))]
        ranges = " and ".join(str(dim) for dim in dims if str(dim) != dim.name)
        return format_size(size) + (f" with {ranges}" if ranges else "")

    def substituted(self, values: Mapping[str, Size]) -> "SizeEnv":
        """The environment that is left once some Dims are replaced."""
        result = SizeEnv()
        for dim in self.dims.values():
            if dim.name in values:
                continue
            if dim.limit is not None:
                limit = substitute(dim.limit, values)
                bounds = [bound for bound in (dim.max, result.upper_bound(limit)) if bound is not None]
                dim = dataclasses.replace(dim, limit=limit, max=min(bounds, default=None))
            result.declare(dim)
        for requirement in self.requirements:
            condition = map_sizes(requirement.condition, lambda size: substitute(size, values))
            result.require(condition, requirement.origin)
        return result

    def to_json(self) -> dict[str, Any]:
        limits = {
            name: None if dim.limit is None else format_size(dim.limit) for name, dim in self.dims.items()
        }
        dims = [{**vars(dim), "limit": limits[name]} for name, dim in self.dims.items()]
        needs = [{"condition": format_condition(r.condition), "origin": r.origin} for r in self.requirements]
        return {"dims": dims, "requirements": needs}

    @classmethod
    def from_json(cls, data: Any) -> "SizeEnv":
        env = cls()
        try:
            for entry in data["dims"]:
                limit = None if entry["limit"] is None else env.known(parse_size(entry["limit"]))
                dim = DimRange(entry["name"], entry["min"], entry["max"], entry["example"], limit)
                numbers = [n for n in (dim.min, dim.example, dim.max) if n is not None]
                in_order = all(type(n) is int for n in numbers) and numbers == sorted(numbers)
                if not (dim.name.isidentifier() and in_order) or dim.name in env.dims:
                    raise FormatError(f"the Dim {dim.name!r} is malformed")
                env.declare(dim)
            for entry in data["requirements"]:
                condition = map_sizes(parse_condition(entry["condition"]), env.known)
                env.requirements.append(Requirement(condition, str(entry["origin"])))
        except (KeyError, TypeError, AttributeError) as error:
            raise FormatError(f"the description of the Dims is malformed: {error!r}") from error
        return env

    def known(self, size: Size) -> Size:
        """`size` as read from a file, once it is seen to use declared Dims only."""
        if unknown := names_in(size) - self.dims.keys():
            raise FormatError(f"the size {format_size(size)!r} uses the undeclared Dim {min(unknown)!r}")
        return size
