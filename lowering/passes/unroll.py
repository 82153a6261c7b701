"""Removing control flow, for targets that run none. Both sides of an `if` run, and short loops are unrolled.

A loop whose count is a size runs as often as that size's bound, and drops the steps beyond the size.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lowering.ir import BOOL, Builder, Module, Op, Tensor, splat_value
from lowering.ir.comparisons import COMPARE_SIZES
from lowering.ir.elements import size_in
from lowering.passes.rewriter import Patterns, Rewriter
from shape_inference import Condition, any_of, eq, is_static, negate

MOST_STEPS = 256

_PATTERNS = Patterns()


class _Unroller(Rewriter):
    def __init__(self, b: Builder) -> None:
        super().__init__(b, _PATTERNS)
        self.is_speculating = False  # whether the source might not have run the current op
        self.rows: dict[Tensor, list[Tensor]] = {}  # of a tensor that is written one row at a time

    @contextmanager
    def speculating(self, is_needed: bool = True) -> Iterator[None]:
        """Treat the ops within as ones that the source may skip, so that they must not fail."""
        outer = self.is_speculating
        self.is_speculating = outer or is_needed
        try:
            yield
        finally:
            self.is_speculating = outer


@_PATTERNS.on("if")
def _both_sides(r: _Unroller, op: Op, test: Tensor) -> list[Tensor]:
    if (known := splat_value(test)) is not None:
        return r.inline(op.regions[0 if known else 1], [])
    with r.speculating():
        sides = [r.inline(region, []) for region in op.regions]
    return [r.b.select(test, x, y) for x, y in zip(*sides, strict=True)]


def _exit_condition(b: Builder, test: Tensor) -> Condition | None:
    """Return a condition on sizes under which `test` is false, or None if none is known."""
    if (known := splat_value(test)) is not None:
        return eq(int(known), 0)
    if op := test.made_by("and"):
        parts = [part for x in op.operands if (part := _exit_condition(b, x)) is not None]
        return any_of(*parts) if parts else None
    if op := test.made_by("compare"):
        x, y = (size_in(b.sizes, each) for each in op.operands)
        if x is not None and y is not None:
            return negate(COMPARE_SIZES[op.attributes["direction"]](x, y))
    return None


def _as_size(b: Builder, x: Tensor, otherwise: Tensor) -> Tensor:
    """Return `x` as a `size` op if it is a scalar that the sizes decide, and else `otherwise`."""
    size = size_in(b.sizes, x) if not x.rank else None
    return otherwise if size is None else b.size(size, x.element)


@_PATTERNS.on("while")
def _steps(r: _Unroller, op: Op, *start: Tensor) -> Sequence[Tensor] | None:
    """Unroll a loop, or return None if its end is not proved within `MOST_STEPS`.

    Counters go on counting after the loop has ended, so that the next test can still be read.
    """
    b = r.b
    test, step = op.regions
    results = list(start)  # which keep their values once the loop has ended
    carried = list(start)
    is_active = b.constant(True, BOOL)
    for _ in range(MOST_STEPS + 1):
        (goes_on,) = r.inline(test, carried)
        exit_condition = _exit_condition(b, goes_on)
        if exit_condition is None:
            return None
        if b.sizes.proves(exit_condition):
            return results
        if not (goes_on.made_by("compare") and b.sizes.proves(negate(exit_condition))):
            is_active = is_active & goes_on
        with r.speculating(is_needed=splat_value(is_active) is None):
            stepped = r.inline(step, carried)
        results = [b.select(is_active, new, old) for new, old in zip(stepped, results, strict=True)]
        carried = [_as_size(b, new, kept) for new, kept in zip(stepped, results, strict=True)]
    return None


@_PATTERNS.on("take")
def _safe_take(r: _Unroller, op: Op, x: Tensor, indices: Tensor) -> Tensor | None:
    """Clamp the indices of a take that the source may skip. Elsewhere a known index becomes a slice."""
    b = r.b
    axis = op.attributes["axis"]
    if r.is_speculating:
        return b.take(x, b.maximum(b.minimum(indices, x.shape[axis] - 1), 0), axis)
    place = size_in(b.sizes, indices) if not indices.rank else None
    return b.squeeze(b.slice_axis(x, axis, place, place + 1), axis) if isinstance(place, int) else None


@_PATTERNS.on("gather_nd", "scatter")
def _safe_places(r: _Unroller, op: Op, x: Tensor, indices: Tensor, *rest: Tensor) -> Sequence[Tensor] | None:
    if not r.is_speculating:
        return None
    last = r.b.stack([r.b.size(size - 1, indices.element) for size in x.shape[: indices.shape[-1]]], 0)
    return r.copy(op, x, r.b.maximum(r.b.minimum(indices, last), 0), *rest)


@_PATTERNS.on("divide", "remainder")
def _safe_division(r: _Unroller, op: Op, x: Tensor, y: Tensor) -> Sequence[Tensor] | None:
    if not (r.is_speculating and op.may_trap) or splat_value(y):
        return None
    return r.copy(op, x, r.b.select(r.b.eq(y, 0), 1, y))


@_PATTERNS.on("dynamic_update_slice")
def _row_written(r: _Unroller, op: Op, x: Tensor, row: Tensor, *starts: Tensor) -> Tensor | None:
    """Collect a loop's rows in one concatenation, where an update would copy them all at each step."""
    b = r.b
    place = size_in(b.sizes, starts[0])
    if not (isinstance(place, int) and is_static(x.shape[0]) and row.shape == (1, *x.shape[1:])):
        return None
    if x not in r.rows and (splat_value(x) is None or x.shape[0] > MOST_STEPS):
        return None
    rows = [*(r.rows.get(x) or [b.slice_axis(x, 0, 0, 1)] * x.shape[0])]
    rows[min(max(place, 0), len(rows) - 1)] = row
    result = b.concatenate(rows, 0)
    r.rows[result] = rows
    return result


def without_control_flow(module: Module) -> Module:
    """Return `module` without `if` and `while`. A loop stays if no size bounds it to `MOST_STEPS`."""
    if not any(op.name in ("if", "while") for op in module.main.walk()):
        return module
    return _Unroller(Builder(module.sizes)).run(module)
