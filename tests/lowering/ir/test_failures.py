"""A check inside a loop or a branch fails the call just where eager fails, and names its line."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch.export import Dim

import hlo_export
from hlo_export import InputError
from tests.harness import Function, assert_matches

ROWS = Dim("rows", min=1, max=6)
TABLE = torch.tensor([1, 2, 3, 0])
TARGETS = {
    "polymorphic": lambda program: hlo_export.load(program.bytecode()),
    "bounded": lambda program: hlo_export.Program(program.polymorphic, "bounded"),
    "padded": lambda program: hlo_export.Program(program.polymorphic, "padded"),
    "tflite": hlo_export.to_tflite,
}


def look_up(table, places):
    return torch.take(table, places)


def divide(table, divisors):
    return table.sum() // divisors


def in_a_branch(table, x):
    return torch.cond(x[0] > 0, lambda: look_up(table, x), lambda: divide(table, x + 1))


def in_a_loop(table, x):
    def step(count, total):
        return count + 1, total + look_up(table, x + count)

    return torch.while_loop(lambda count, total: count < x[0], step, (torch.tensor(0), x * 0))[1]


def in_a_test(table, x):
    """With its index clamped, this would never end."""
    return torch.while_loop(lambda at: look_up(table, at) != x[0], lambda at: (at + 1,), (x[-1] + 0,))[0]


def in_an_open_loop(table, x):
    """Nor would this. In eager it ends for any input, by an error if need be."""

    def step(at):
        return (at + 1 + 0 * look_up(table, at),)

    return torch.while_loop(lambda at: at != x[0], step, (x[-1] + 0,))[0]


def in_a_scan(table, x):
    def step(total, row):
        quotient = divide(table, total + 1)
        return total + look_up(table, row) - 1, quotient

    return scan(step, torch.tensor(0), x)


def in_a_map(table, x):
    return map_rows(lambda row, table: look_up(table, row), x, table)


def in_an_associative_scan(table, x):
    """`associative_scan` itself reaches this op only on a GPU."""
    return associative_scan_op(lambda a, b: [a + b + 0 * look_up(table, a + b)], [x], ())[0]


def nested(table, x):
    def row(value, table):
        return torch.cond(value < 10, lambda: in_a_loop(table, value[None])[0] + 0, lambda: value + 0)

    return map_rows(row, x, table)


def with_an_int(table, x):
    def step(count, total):
        torch._check(count < 3)
        return count + 1, total + table[count]

    return torch.while_loop(lambda count, total: count < x[0], step, (0, torch.tensor(0)))[1]


def at_a_size(table, x):
    return torch.cond(x[0] > 0, lambda: table[x.shape[0]] + 0, lambda: table[0] + 0)


def from_an_outer_int(table, x):
    start = x[-1].item()
    return torch.cond(x[0] > 0, lambda: table.narrow(0, start, 2) + 0, lambda: table[:2] + 0)


def multiply(x, y):
    return (x * y).sum()


def with_two_counts(table, x):
    high, low = x[x > 0], x[x < 5]
    return torch.cond(x[0] > 1, lambda: multiply(high, low), lambda: high.sum())


def with_two_counts_in_a_loop(table, x):
    high, low = x[x > 0], x[x < 5]
    return map_rows(lambda row: row + (high * low).sum(), x)


def after_an_if_on_a_value(table, x):
    return look_up(table, x) if x[0] > 0 else x.clamp(0, 3)


def after_an_if_on_a_size(table, x):
    return look_up(table, x) if len(x) > 2 else look_up(table, x.clamp(-4, 3))


def in_a_loop_after_an_if(table, x):
    return in_a_loop(table, x) if len(x) > 2 else x


def only_checked_after_an_if(table, x):
    if len(x) > 2:
        look_up(table, x)
    return x + 1


# The inputs that run, with their results, and those that fail, with the function that does.
CASES = {
    in_a_branch: ([([1, 3], [2, 0]), ([0, 9], [6, 0])], [([1, 4], look_up), ([0, -1], divide)]),
    in_a_loop: ([([0, 99], [0, 0]), ([2, 1, 0], [3, 5, 3])], [([2, 3], look_up), ([1, 2**32], look_up)]),
    in_a_test: ([([3, 0], 2), ([1, 0], 0)], [([7, 0], look_up), ([0, 4], look_up)]),
    in_an_open_loop: ([([3, 1], 3), ([9, 9], 9)], [([-9, 1], look_up)]),
    in_a_scan: ([([1, 0], (1, [6, 3]))], [([9, 0, 0], look_up), ([3, 9], divide)]),
    in_a_map: ([([3, -4, 1], [0, 1, 2])], [([0, 4, 0], look_up), ([-5], look_up)]),
    in_an_associative_scan: ([([3, 0], [3, 3]), ([9], [9])], [([3, 1], look_up)]),
    nested: ([([1, 50, 0], [2, 50, 0])], [([1, 50, 3], look_up)]),
    with_an_int: ([([3], 6), ([0], 0)], [([4], with_an_int)]),
    at_a_size: ([([1, 0], 3), ([0] * 6, 1)], [([1] * 4, at_a_size)]),
    from_an_outer_int: ([([1, 2], [3, 0]), ([0, 9], [1, 2])], [([1, 3], from_an_outer_int)]),
    with_two_counts: ([([2, 3], 13), ([1, 2, 0], 3), ([2, 0, 0], 4)], [([2, 3, 0], multiply)]),
    with_two_counts_in_a_loop: ([([2, 3], [15, 16])], [([2, 3, 0], with_two_counts_in_a_loop)]),
    after_an_if_on_a_value: ([([0, 9], [0, 3]), ([1], [2])], [([1, 9], look_up)]),
    after_an_if_on_a_size: ([([0, 9], [1, 0]), ([0, 1, 2], [1, 2, 3])], [([0, 9, 0], look_up)]),
    in_a_loop_after_an_if: ([([5, 9], [5, 9]), ([1, 0, 0], [2, 1, 1])], [([1, 9, 0], look_up)]),
    only_checked_after_an_if: ([([9], [10])], [([0, 9, 0], look_up)]),
}


def line_of(function):
    lines, first = inspect.getsourcelines(function)
    return first + next((i for i, line in enumerate(lines) if "_check" in line), len(lines) - 1)


def assert_fails_as_eager(run, function, knows_lines=True):
    fine, failing = CASES[function]
    for x, culprit in failing:
        line = rf"test_failures\.py:{line_of(culprit)}\b" if knows_lines else None
        with pytest.raises(InputError, match=line):
            run(TABLE, torch.tensor(x))
    for x, wanted in fine:
        wanted = tuple(map(torch.tensor, wanted)) if isinstance(wanted, tuple) else torch.tensor(wanted)
        assert_matches(run(TABLE, torch.tensor(x)), wanted)


def exported(function):
    example = TABLE, torch.tensor([1, 0, 0])
    return hlo_export.export_to_stablehlo(Function(function), example, dynamic_shapes=((None, {0: ROWS}),))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("function", CASES)
def test_only_what_runs_can_fail(function, target):
    assert_fails_as_eager(TARGETS[target](exported(function)), function)


@pytest.mark.parametrize("function", [in_a_branch, in_a_test])
def test_from_an_exported_program(function):
    """torch.export records only the lines of a `forward`."""
    program = torch.export.export(Function(function), (TABLE, torch.tensor([1, 0])))
    assert_fails_as_eager(hlo_export.export_to_stablehlo(program), function, knows_lines=False)


def test_a_layer_in_a_loop():
    weight = torch.randn(5, 2)

    def embed(ids):
        return map_rows(lambda row: F.embedding(row, weight).cumsum(0), ids)

    program = hlo_export.export_to_stablehlo(Function(embed), (ids := torch.tensor([[0, 4], [1, 2]]),))
    assert_matches(program(ids), weight[ids].cumsum(1))
    with pytest.raises(InputError, match="out of range"):
        program(ids + 1)


def test_a_rule_may_check_inside_a_composite():
    def positive(b, x):
        def decompose(x):
            b.check(x > 0, "it must be positive")
            return [x + 1]

        return b.composite("hlo_export.successor", [x], {}, decompose)[0]

    model, rules = Function(lambda x: (x - 1).sin() + (x - 2).sin()), {torch.ops.aten.sin.default: positive}
    program = hlo_export.export_to_stablehlo(model, (torch.ones(2),), rules=rules)
    assert program(torch.tensor([3.0, 4.0])).tolist() == [5, 7]
    with pytest.raises(InputError, match="must be positive"):
        program(torch.tensor([3.0, 2.0]))


def test_an_int_that_puts_a_slice_out_of_range_is_an_input_error():
    model = Function(lambda x, at: x.narrow(0, at.item(), 2))
    with pytest.raises(InputError, match="out of range"):
        hlo_export.export_to_stablehlo(model, (TABLE, TABLE[0]))(TABLE, torch.tensor(9))


def test_a_start_beyond_32_bits_is_out_of_range():
    program = hlo_export.export_to_stablehlo(Function(lambda x, at: x.narrow(0, at, 2)), (TABLE, TABLE[0]))
    assert program(TABLE, torch.tensor(-2)).tolist() == [3, 0]
    with pytest.raises(InputError):
        program(TABLE, torch.tensor(2**32))
