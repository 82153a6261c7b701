"""Removing `if` and `while` from a graph."""

import numpy as np
import pytest

from hlo_export import Program
from lowering.ir import FLOAT32, INT32, Builder, Module
from lowering.ir.elements import size_in
from lowering.passes.unroll import MOST_STEPS, without_control_flow
from shape_inference import DimRange, SizeEnv, lt, symbol
from tests.harness.graphs import assert_prints

N = symbol("n")


def unrolled(function, most=4):
    b = Builder(SizeEnv([DimRange("n", 1, most, 2)]))
    results = function(b, b.parameter(FLOAT32, (N,)))
    return without_control_flow(Module.bare(b.finish(results), b.sizes))


def names(module):
    return [op.name for op in module.main.walk()]


def repeat(b, count, step, start):
    """Return what `step(i, value)` makes of `start` for each `i` below `count`."""
    carried = [b.constant(0, INT32), start]
    return b.while_loop(carried, lambda i, _: i < b.size(count, INT32), lambda i, x: [i + 1, step(i, x)])[1:]


def assert_computes(module, reference):
    assert not {"if", "while"} & set(names(module))
    for n in range(1, 5):
        x = np.arange(2, 2 + n, dtype=np.float32)
        np.testing.assert_array_equal(Program(module).run(x)[0], reference(x))


def test_both_sides_of_an_if_run_and_one_is_selected():
    def branch(b, x):
        total = b.reduce(x, "add", [0])
        return b.cond(total < 6, lambda: [-total], lambda: [total * total])

    module = unrolled(branch)
    wanted = """
        graph(%0: f32[n]) {
          %1 = reduce %0 combiner='add' axes=[0] : f32[]
          %2 = constant value=6.0 : f32[]
          %3 = compare %1, %2 direction='LT' : bool[]
          %4 = negate %1 : f32[]
          %5 = multiply %1, %1 : f32[]
          %6 = select %3, %4, %5 : f32[]
          return %6
        }"""
    assert_prints(module.main, wanted)
    assert_computes(module, lambda x: -x.sum() if x.sum() < 6 else x.sum() ** 2)


def test_a_fixed_count_leaves_only_the_steps():
    module = unrolled(lambda b, x: repeat(b, 2, lambda i, y: y * x, x))
    wanted = """
        graph(%0: f32[n]) {
          %1 = multiply %0, %0 : f32[n]
          %2 = multiply %1, %0 : f32[n]
          return %2
        }"""
    assert_prints(module.main, wanted)


def test_a_count_that_is_a_size_runs_to_its_bound_and_drops_the_extra_steps():
    module = unrolled(lambda b, x: repeat(b, N, lambda i, y: y * x, x))
    assert names(module).count("multiply") == 4
    assert_computes(module, lambda x: x ** (len(x) + 1))


def test_an_extra_step_reads_no_index_out_of_range():
    def total(b, x):
        return repeat(b, N, lambda i, y: y + b.take(x, i, 0), b.constant(0, FLOAT32))

    module = unrolled(total)
    assert_computes(module, np.sum)
    for op in module.main.ops:  # XLA would clamp the index by itself, but LiteRT fails
        if op.name == "take":
            assert size_in(module.sizes, op.operands[1]) is not None
            assert module.sizes.proves(lt(size_in(module.sizes, op.operands[1]), N))
    assert "take" in names(module)


def test_a_side_that_is_not_taken_does_not_divide_by_zero():
    def quotient(b, x):
        divisor = b.convert(b.reduce(x, "add", [0]), INT32) - 2
        return b.cond(b.ne(divisor, 0), lambda: [b.constant(60, INT32) / divisor], lambda: [divisor])

    module = unrolled(quotient)
    (division,) = (op for op in module.main.ops if op.name == "divide")
    assert division.operands[1].made_by("select")
    assert_computes(module, lambda x: 60 // (x.sum() - 2) if len(x) > 1 else 0)


def test_rows_that_a_loop_writes_are_joined_once():
    def rows(b, x):
        def write(i, table):
            return b.update_slice(table, b.unsqueeze(x * b.convert(i, FLOAT32), 0), [i, 0])

        return repeat(b, 3, write, b.full((3, N), 0, FLOAT32))

    module = unrolled(rows)
    assert names(module).count("concatenate") == 1
    assert "dynamic_update_slice" not in names(module)
    assert_computes(module, lambda x: np.outer(range(3), x))


@pytest.mark.parametrize("most", [MOST_STEPS + 1, None])
def test_a_loop_that_may_be_long_stays(most):
    module = unrolled(lambda b, x: repeat(b, N, lambda i, y: y * x, x), most)
    assert names(module).count("while") == names(module).count("multiply") == 1


def test_a_loop_that_ends_by_values_stays():
    def doubling(b, x):
        return b.while_loop([x], lambda y: b.reduce(y, "add", [0]) < 99, lambda y: [y + y])

    assert "while" in names(unrolled(doubling))
