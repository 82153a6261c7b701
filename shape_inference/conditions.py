"""Statements about sizes, which can be proved, evaluated and negated."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from shape_inference.expressions import Size, canonical, evaluate, names_in

RELATIONS: Mapping[str, Callable[[Any, Any], Any]] = {"==": operator.eq, "!=": operator.ne, "<=": operator.le}


@dataclass(frozen=True)
class Comparison:
    relation: str  # a key of RELATIONS
    left: Size
    right: Size

    @property
    def slack(self) -> Size:
        return _difference(self.right, self.left)


@functools.lru_cache(1 << 14)
def _difference(a: Size, b: Size) -> Size:
    return canonical(a - b)


@dataclass(frozen=True)
class Junction:
    word: str  # "and" or "or"
    parts: tuple["Condition", ...]


Condition: TypeAlias = Comparison | Junction


def eq(a: Size, b: Size) -> Comparison:
    return Comparison("==", canonical(a), canonical(b))


def ne(a: Size, b: Size) -> Comparison:
    return Comparison("!=", canonical(a), canonical(b))


def le(a: Size, b: Size) -> Comparison:
    return Comparison("<=", canonical(a), canonical(b))


def lt(a: Size, b: Size) -> Comparison:
    return le(a + 1, b)


def all_of(*parts: Condition) -> Condition:
    return _join("and", parts, le(0, 0))


def any_of(*parts: Condition) -> Condition:
    return _join("or", parts, le(1, 0))


def _join(word: str, parts: tuple[Condition, ...], empty: Condition) -> Condition:
    return Junction(word, parts) if len(parts) > 1 else parts[0] if parts else empty


def negate(condition: Condition) -> Condition:
    if isinstance(condition, Junction):
        return Junction("or" if condition.word == "and" else "and", tuple(map(negate, condition.parts)))
    if condition.relation == "<=":
        return lt(condition.right, condition.left)
    return Comparison("!=" if condition.relation == "==" else "==", condition.left, condition.right)


def conjuncts(conditions: Iterable[Condition]) -> list[Condition]:
    """The same conditions, with each "and" taken apart and no repeats."""
    found: list[Condition] = []
    for condition in conditions:
        if isinstance(condition, Junction) and condition.word == "and":
            found += conjuncts(condition.parts)
        else:
            found.append(condition)
    return list(dict.fromkeys(found))


def comparisons_in(condition: Condition) -> list[Comparison]:
    if isinstance(condition, Junction):
        return [comparison for part in condition.parts for comparison in comparisons_in(part)]
    return [condition]


def sizes_in(condition: Condition) -> list[Size]:
    return [size for each in comparisons_in(condition) for size in (each.left, each.right)]


@functools.lru_cache(1 << 14)
def condition_names(condition: Condition) -> frozenset[str]:
    return names_in(*sizes_in(condition))


def map_sizes(condition: Condition, change: Callable[[Size], Size]) -> Condition:
    if isinstance(condition, Junction):
        return Junction(condition.word, tuple(map_sizes(part, change) for part in condition.parts))
    return Comparison(condition.relation, change(condition.left), change(condition.right))


# By Python's operators. A `Comparison` keeps only the three `RELATIONS`.
COMPARISONS: Mapping[str, Callable[[Size, Size], Condition]] = {
    "==": eq,
    "!=": ne,
    "<": lt,
    "<=": le,
    ">": lambda a, b: lt(b, a),
    ">=": lambda a, b: le(b, a),
}


def _join_bitwise(word: str, x: Any, y: Any) -> Any:
    return x & y if word == "and" else x | y


def fold_condition(
    condition: Condition,
    compare: Callable[[Comparison], Any],
    join: Callable[[str, Any, Any], Any] = _join_bitwise,
) -> Any:
    """Combine the truth values that `compare` gives. `join` takes "and" or "or", and two of them."""
    if isinstance(condition, Comparison):
        return compare(condition)
    parts = (fold_condition(part, compare, join) for part in condition.parts)
    return functools.reduce(functools.partial(join, condition.word), parts)


def holds(condition: Condition, values: Mapping[str, Any], compute: Callable[..., Any] = evaluate) -> Any:
    """Whether `condition` is true at `values`; pass `evaluate_arrays` to test many points."""
    return fold_condition(
        condition, lambda c: RELATIONS[c.relation](compute(c.left, values), compute(c.right, values))
    )
