"""Asking Z3 whether conditions on sizes can hold together.

The same question always gets the same point. Each has a context of its own, and is limited by Z3's count
of steps and not by time. Z3's default strategies are avoided, since they switch methods by the clock.
"""

import functools
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy

from shape_inference.conditions import Comparison, Condition
from shape_inference.expressions import FloorDiv, Max, Min, Size, fold
from shape_inference.intervals import INTERVALS, Interval, Ranges

MOST_STEPS = 300_000  # Z3's `rlimit`
_FEW_STEPS = 10_000  # so far below that, that what they settle is settled in any context
_shared = threading.local()

_RELATIONS = {"==": "=", "!=": "distinct", "<=": "<="}


@dataclass(frozen=True)
class Answer:
    """A point at which the conditions hold, or a proof that there is none. With neither, it is unknown."""

    point: dict[str, int] | None = None
    is_impossible: bool = False


UNKNOWN = Answer()
IMPOSSIBLE = Answer(is_impossible=True)


def solve(conditions: Sequence[Condition], ranges: Ranges) -> Answer:
    import z3  # here, so that running an artifact does not load it

    script, context = _Script(conditions, ranges), z3.Context()
    solver = _solver(script, context, MOST_STEPS)
    outcome = solver.check()
    if outcome != z3.sat:
        return IMPOSSIBLE if outcome == z3.unsat else UNKNOWN
    model = solver.model()
    point = {}
    for name, term in script.dims.items():
        point[name] = model.eval(z3.Int(term.text, context), model_completion=True).as_long()
    return Answer(point)


def quick_verdict(conditions: Sequence[Condition], ranges: Ranges) -> bool | None:
    """Whether the conditions can hold, or None if a few steps do not tell.

    A new context takes ten times as long as an easy question, so these share one. They give no point,
    since which one Z3 finds there depends on the earlier questions.
    """
    import z3

    if not hasattr(_shared, "context"):
        _shared.context = z3.Context()
    outcome = _solver(_Script(conditions, ranges), _shared.context, _FEW_STEPS).check()
    return None if outcome == z3.unknown else bool(outcome == z3.sat)


def _solver(script: "_Script", context: Any, steps: int) -> Any:
    import z3

    solver = z3.SimpleSolver(ctx=context)
    # Z3's own handler of Ctrl-C would turn it into the answer "unknown".
    solver.set(rlimit=steps, ctrl_c=False)
    solver.from_string("\n".join(script.lines))
    return solver


@dataclass(frozen=True)
class _Term:
    text: str
    span: Interval


def _number(value: int) -> str:
    return str(value) if value >= 0 else f"(- {-value})"


class _Script:
    """The question in SMT-LIB. Each distinct part of a size is defined once."""

    def __init__(self, conditions: Sequence[Condition], ranges: Ranges) -> None:
        self.lines: list[str] = []
        self.dims = {name: self._variable(span) for name, span in ranges.items()}
        self._algebra = {kind: functools.partial(self._operation, kind) for kind in INTERVALS}
        self._made: dict[tuple[type, str, str], _Term] = {}
        for condition in conditions:
            self.lines.append(f"(assert {self.condition(condition)})")

    def condition(self, condition: Condition) -> str:
        if isinstance(condition, Comparison):
            left, right = self._size(condition.left), self._size(condition.right)
            return f"({_RELATIONS[condition.relation]} {left.text} {right.text})"
        return f"({condition.word} {' '.join(map(self.condition, condition.parts))})"

    def _size(self, size: Size) -> _Term:
        return fold(size, self._leaf, self._algebra)

    def _leaf(self, leaf: Size) -> _Term:
        return _Term(_number(leaf), (leaf, leaf)) if isinstance(leaf, int) else self.dims[leaf.name]

    def _variable(self, span: Interval) -> _Term:
        name = f"v{len(self.lines)}"
        self.lines.append(f"(declare-const {name} Int)")
        if span[0] != -math.inf:
            self.lines.append(f"(assert (<= {_number(span[0])} {name}))")
        if span[1] != math.inf:
            self.lines.append(f"(assert (<= {name} {_number(span[1])}))")
        return _Term(name, span)

    def _defined(self, text: str, span: Interval) -> _Term:
        name = f"v{len(self.lines)}"
        self.lines.append(f"(define-fun {name} () Int {text})")
        return _Term(name, span)

    def _operation(self, kind: type, a: _Term, b: _Term) -> _Term:
        key = kind, a.text, b.text
        if key not in self._made:
            self._made[key] = self._translated(kind, a, b)
        return self._made[key]

    def _translated(self, kind: type, a: _Term, b: _Term) -> _Term:
        span = INTERVALS[kind](a.span, b.span)
        if span[0] == span[1]:
            return self._leaf(span[0])
        if kind is FloorDiv:
            return self._quotient(a, b, span)
        if kind is Max:
            return self._defined(f"(ite (<= {a.text} {b.text}) {b.text} {a.text})", span)
        if kind is Min:
            return self._defined(f"(ite (<= {a.text} {b.text}) {a.text} {b.text})", span)
        if kind is sympy.Add:
            return self._defined(f"(+ {a.text} {b.text})", span)
        for flag, other in ((a, b), (b, a)):
            if flag.span == (0, 1):  # a choice is linear, and a product is not
                return self._defined(f"(ite (= {flag.text} 0) 0 {other.text})", span)
        return self._defined(f"(* {a.text} {b.text})", span)

    def _quotient(self, a: _Term, b: _Term, span: Interval) -> _Term:
        """Python's `a // b`, whose remainder has the sign of `b`. As in `evaluate`, `a // 0` is 0."""
        quotient = self._variable(span)
        remainder = f"(- {a.text} (* {b.text} {quotient.text}))"
        cases = []
        if b.span[1] > 0:
            cases.append(f"(and (<= 0 {remainder}) (< {remainder} {b.text}))")
        if b.span[0] < 0:
            cases.append(f"(and (< {b.text} {remainder}) (<= {remainder} 0))")
        if b.span[0] <= 0 <= b.span[1]:
            cases.append(f"(and (= {b.text} 0) (= {quotient.text} 0))")
        self.lines.append(f"(assert (or {' '.join(cases)}))")
        return quotient
