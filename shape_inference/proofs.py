"""Algebraic proofs, for ranges that are too large to try in full. False means "not proved"."""

import math
from collections.abc import Iterator

import sympy

from shape_inference.conditions import Comparison, Condition
from shape_inference.expressions import FloorDiv, Max, Min, Size, canonical, names_in, substitute, symbol
from shape_inference.intervals import Ranges, interval
from shape_inference.shortening import length_of

_LARGEST_SPLIT = 32
_NODES_PER_STEP = 3  # for a longer size, a proof is slow and hardly ever ends


def prove(condition: Condition, ranges: Ranges, steps: int) -> bool:
    """A proof that needs more than `steps` cases is given up."""
    if not isinstance(condition, Comparison):
        combine = all if condition.word == "and" else any
        return combine(prove(part, ranges, steps) for part in condition.parts)

    def nonnegative(size: Size) -> bool:
        return length_of(size) <= _NODES_PER_STEP * steps and _Proof(steps).nonnegative(size, ranges)

    slack = condition.slack
    if condition.relation == "<=":
        return nonnegative(slack)
    if condition.relation == "==":
        return nonnegative(slack) and nonnegative(-slack)
    return nonnegative(slack - 1) or nonnegative(-slack - 1)


def _innermost(size: sympy.Expr) -> sympy.Expr | None:
    for node in sympy.postorder_traversal(size):
        if isinstance(node, FloorDiv | Max | Min):
            return node
    return None


def _flag_in(size: sympy.Expr, ranges: Ranges) -> sympy.Expr | None:
    """A part that is 0 or 1, as the tests in `shape_inference.choices` are."""
    extremes = (node for node in sympy.preorder_traversal(size) if isinstance(node, Min) and 1 in node.args)
    return next((node for node in extremes if interval(node, ranges)[0] >= 0), None)


def _replace(size: sympy.Expr, old: sympy.Expr, new: Size) -> Size:
    # Going through a symbol lets the enclosing divisions simplify again.
    return substitute(size.xreplace({old: symbol("?")}), {"?": canonical(new)})


def _times_divisor(size: sympy.Expr, weight: Size, quotient: sympy.Expr) -> Size:
    """A claim that implies `size >= 0`, since a - b + 1 <= b * (a // b) <= a for a positive b."""
    a, b = map(canonical, quotient.args)
    return b * (size - weight * quotient) + weight * (a - b + 1 if weight > 0 else a) + b - 1


class _Proof:
    def __init__(self, most_steps: int) -> None:
        self.most_steps = most_steps
        self.steps = 0

    def nonnegative(self, size: Size, ranges: Ranges) -> bool:
        size = canonical(size)
        low, high = interval(size, ranges)
        self.steps += 1
        if low >= 0 or high < 0 or isinstance(size, int) or self.steps > self.most_steps:
            return low >= 0
        flag = _flag_in(size, ranges)
        if flag is not None and all(self.nonnegative(_replace(size, flag, n), ranges) for n in (0, 1)):
            return True
        for term in sympy.Add.make_args(size):  # a ratio of sizes is lost once its parts are split into cases
            weight, ratio = term.as_coeff_Mul()
            is_ratio = isinstance(ratio, FloorDiv) and not ratio.args[1].is_Integer
            is_ratio = is_ratio and interval(ratio.args[1], ranges)[0] > 0
            if is_ratio and self.nonnegative(_times_divisor(size, weight, ratio), ranges):
                return True
        atom = _innermost(size)
        if atom is None:
            return self.polynomial(size, ranges)
        return any(all(self.nonnegative(*case) for case in cases) for cases in self.ways(size, atom, ranges))

    def polynomial(self, size: sympy.Expr, ranges: Ranges) -> bool:
        """Measure each symbol from one end of its range, so that terms stop cancelling."""
        for end, sign in ((0, 1), (1, -1)):
            moved = {name: ranges[name] for name in names_in(size) if math.isfinite(ranges[name][end])}
            shifted = substitute(size, {n: span[end] + sign * symbol(n) for n, span in moved.items()})
            spans = {name: (0, high - low) for name, (low, high) in moved.items()}
            if interval(shifted, {**ranges, **spans})[0] >= 0:
                return True
        return False

    def ways(self, size: sympy.Expr, atom: sympy.Expr, ranges: Ranges) -> Iterator[list[tuple[Size, Ranges]]]:
        """Lists of claims without `atom`; all the claims of any one list imply `size >= 0`."""
        a, b = map(canonical, atom.args)
        weight = size.coeff(atom)
        linear = weight.is_Integer and not sympy.S(canonical(size - weight * atom)).has(atom)
        if not isinstance(atom, FloorDiv):
            gap = a - b if isinstance(atom, Max) else b - a
            first, second = (_replace(size, atom, a), ranges), (_replace(size, atom, b), ranges)
            if linear and (weight > 0) == isinstance(atom, Max):
                yield from ([first], [second])
            else:
                yield from ([(gap, ranges), first], [(-gap, ranges), second], [first, second])
            return
        if isinstance(b, int) and b > 0:  # a case that cannot arise may have put 0 there
            if linear:
                yield [(_times_divisor(size, weight, atom), ranges)]
            if b <= _LARGEST_SPLIT:
                yield self.by_remainder(size, min(names_in(a)), b, ranges)
        name = f"?{self.steps}"
        yield [(_replace(size, atom, symbol(name)), {**ranges, name: interval(atom, ranges)})]

    def by_remainder(self, size: Size, name: str, divisor: int, ranges: Ranges) -> list[tuple[Size, Ranges]]:
        cases: list[tuple[Size, Ranges]] = []
        low, high = ranges[name]
        for remainder in range(divisor):
            first = -((remainder - low) // divisor) if math.isfinite(low) else low
            last = (high - remainder) // divisor if math.isfinite(high) else high
            if first <= last:
                case = substitute(size, {name: divisor * symbol(name) + remainder})
                cases.append((case, {**ranges, name: (first, last)}))
        return cases
