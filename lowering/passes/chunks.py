"""Loops that collect one row a step, for a consumer that copies all that a loop carries at each step.

The rows are collected in small blocks, and those in larger ones, so a step copies a bounded number of rows.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from lowering.ir import Builder, Graph, Module, Op, Tensor
from lowering.ir.elements import size_in
from lowering.passes.rewriter import Patterns, Rewriter
from shape_inference import DimRange, Size, SizeEnv, ceildiv, maximum, minimum

_PARTS = 16  # of a block
_MAX_DEPTH = 4
_PATTERNS = Patterns()


@dataclass(frozen=True)
class _Scan:
    """A loop that counts from 0 to `length`, and fills some of what it carries row by row."""

    length: Size
    counter: int  # its place among the carried values
    is_backwards: dict[int, bool]  # by the places of those that it fills
    step: Graph  # which returns the new row in each of those places
    depth: int  # of the nested loops that replace it


def _depth_for(max_steps: int | None) -> int:
    """Return how many nested loops it takes for the outermost to have few steps."""
    for depth in range(1, _MAX_DEPTH):
        if max_steps is not None and max_steps <= 4 * _PARTS**depth:
            return depth
    return _MAX_DEPTH


def _scan_of(sizes: SizeEnv, loop: Op) -> _Scan | None:
    """Return `loop` as a scan, or None if it is not one or is too short to gain from blocks."""
    test, step = loop.regions
    comparison = test.results[0].made_by("compare")
    if not comparison or comparison.attributes["direction"] != "LT":
        return None
    index, limit = comparison.operands
    if index not in test.parameters:
        return None
    counter = test.parameters.index(index)
    length = size_in(sizes, limit)
    if length is None or size_in(sizes, loop.operands[counter]) != 0:
        return None
    depth = _depth_for(sizes.upper_bound(length))
    sizes = sizes.copy()  # the counter is declared only for this analysis
    count = sizes.declare(DimRange(sizes.fresh_name("step"), 0, None))
    value_of = functools.partial(size_in, sizes, known={step.parameters[counter]: count})
    if depth == 1 or value_of(step.results[counter]) != count + 1:
        return None
    users = step.users()
    results = list(step.results)
    is_backwards = {}
    for place, (stack, result) in enumerate(zip(step.parameters, step.results, strict=True)):
        write = result.made_by("dynamic_update_slice")
        if not write or users[stack] != [write] or users[result] or write.operands[0] is not stack:
            continue
        is_private = step.results.count(result) == 1 and stack not in step.results
        _, row, time, *_ = write.operands
        fills_it = (stack.shape[0], *row.shape) == (length, 1, *stack.shape[1:])
        if is_private and fills_it and value_of(time) in (count, length - 1 - count):
            results[place] = row
            is_backwards[place] = value_of(time) != count
    rows_only = Graph(step.parameters, step.ops, results)
    rows_only.prune()
    return _Scan(length, counter, is_backwards, rows_only, depth) if is_backwards else None


def _block(r: Rewriter, scan: _Scan, level: int, given: Sequence[Tensor]) -> list[Tensor]:
    """Return the carried values after the steps of one block, with its rows in place of the stacks."""
    if level == 0:
        return r.inline(scan.step, given)
    b = r.b
    span = _PARTS ** (level - 1)  # steps in each part of this block
    steps = maximum(scan.length, 1)
    capacity: Size = 1  # rows
    for inner in range(level):
        parts = ceildiv(steps, _PARTS**inner)
        capacity *= parts if inner == scan.depth - 1 else minimum(parts, _PARTS)
    first = given[scan.counter]
    end = b.size(scan.length, first.element)
    if level < scan.depth:
        end = b.minimum(end, first + span * _PARTS)

    def add_part(*carried: Tensor) -> list[Tensor]:
        results = _block(r, scan, level - 1, carried)
        for place in scan.is_backwards:
            corner = [carried[scan.counter] - first, *[0] * (carried[place].rank - 1)]
            results[place] = b.update_slice(carried[place], results[place], corner)
        return results

    start = [
        b.full([capacity, *x.shape[1:]], 0, x.element) if i in scan.is_backwards else x
        for i, x in enumerate(given)
    ]
    return list(b.while_loop(start, lambda *carried: carried[scan.counter] < end, add_part))


@_PATTERNS.on("while")
def _in_blocks(r: Rewriter, op: Op, *start: Tensor) -> list[Tensor] | None:
    if (scan := _scan_of(r.b.sizes, op)) is None:
        return None
    results = _block(r, scan, scan.depth, start)
    for place, is_backwards in scan.is_backwards.items():
        rows = r.b.slice_axis(results[place], 0, 0, scan.length)
        results[place] = r.b.reverse(rows, [0]) if is_backwards else rows
    return results


def collect_in_blocks(module: Module) -> Module:
    """Return `module` with each long scan replaced by nested loops."""
    if not any(op.name == "while" and _scan_of(module.sizes, op) for op in module.main.walk()):
        return module
    return Rewriter(Builder(module.sizes), _PATTERNS).run(module)
