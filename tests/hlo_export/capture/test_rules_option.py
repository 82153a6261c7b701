import pytest
import torch

from hlo_export import LoweringError, export_to_stablehlo, to_tflite
from tests.harness import BATCH, Case, check, f32


def custom(name, function):
    op = torch.library.custom_op(
        f"rules_test::{name}", function, mutates_args=(), schema="(Tensor x, float k=2.) -> Tensor"
    )
    op.register_fake(lambda x, k=2.0: torch.empty_like(x))
    return op


cube, shift = custom("cube", lambda x, k=2.0: k * x**3), custom("shift", lambda x, k=2.0: x.roll(1, 0) + k)


def both(x):
    y = cube(x)
    return shift(y.relu(), 3.0)


CASE = Case(both, f32(BATCH, 2))


def test_ops_without_a_rule_are_reported_together_with_their_lines():
    with pytest.raises(LoweringError) as caught:
        CASE.export()
    first = both.__code__.co_firstlineno
    found = [
        (obstacle.op, obstacle.location.file, obstacle.location.line) for obstacle in caught.value.obstacles
    ]
    assert found == [
        ("rules_test.cube.default", __file__, first + 1),
        ("rules_test.shift.default", __file__, first + 2),
    ]
    assert "y = cube(x)" in str(caught.value) and "rules=" in str(caught.value)


def test_a_rule_and_a_decomposition_hold_for_one_call():
    rules = {
        torch.ops.rules_test.cube.default: lambda b, x, k: x * x * x * k,
        shift: lambda x, k: torch.cat([x[-1:], x[:-1]]) + k,
    }
    check(CASE, rules=rules)
    with pytest.raises(LoweringError):
        CASE.export()


def test_a_decomposition_may_change_a_shape_in_place():
    rules = {torch.ops.aten.neg.default: lambda x: (0 - x).unsqueeze_(0).sum(0)}
    check(Case(torch.neg, f32(BATCH, 2)), rules=rules)


def test_a_builtin_rule_can_be_replaced():
    program = Case(torch.relu, f32(BATCH)).export(rules={torch.ops.aten.relu: lambda x: torch.relu(x) + 1})
    assert torch.equal(program(torch.tensor([-1.0, 2.0])), torch.tensor([1.0, 3.0]))


@pytest.mark.parametrize(
    "wrong",
    [
        lambda b, x: b.convert(x, torch.int32),
        lambda b, x: b.transpose(x, [1, 0]),
        lambda x: x.sum(0),
        lambda x: 1 / 0,
    ],
)
def test_a_wrong_rule_fails_at_export(wrong):
    with pytest.raises(LoweringError, match=r"aten\.relu"):
        Case(torch.relu, f32(BATCH, 2)).export(rules={torch.ops.aten.relu.default: wrong})


def test_composites_with_different_bodies_stay_apart():
    def rule(b, x, k):
        return b.composite("test.cube", [x], {}, lambda x: [x * x * x * k], key=k)[0]

    case = Case(lambda x: (cube(x, 2.0), cube(x, 3.0)), f32(BATCH))
    program, x = case.export(rules={cube: rule}), torch.ones(2)
    for run in (program.refine(x), to_tflite(program, narrow_64bit=True)):
        assert [y.tolist() for y in run(x)] == [[2, 2], [3, 3]]


def test_a_custom_op_keeps_an_argument_named_layout():
    def total(x: torch.Tensor, layout: str = "rows", dtype: int = 4) -> torch.Tensor:
        return x.cumsum(0 if layout == "rows" else 1) * dtype

    op = torch.library.custom_op("rules_test::total", total, mutates_args=())
    op.register_fake(lambda x, *rest: torch.empty_like(x))
    check(Case(lambda x: op(x, "columns"), f32(BATCH, 2)), rules={op: total})


def test_a_rule_may_take_the_rest_of_its_arguments_together():
    check(Case(lambda x: cube(x), f32(BATCH)), rules={cube: lambda b, x, *rest: x * x * x * rest[0]})


def test_a_misspelt_op_in_a_rule_is_refused_at_export():
    with pytest.raises(LoweringError, match="maximun"):
        Case(cube, f32(BATCH)).export(rules={cube: lambda b, x, k: b.elementwise("maximun", x, 0)})


def cube_by_loop(x, k):
    product = torch.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, y * x), (torch.tensor(0), x.clone()))[
        1
    ]
    return torch.cond(x.sum() > 0, lambda y: y * k, lambda y: k * y, (product,))


@pytest.mark.parametrize("target", ["polymorphic", "tflite"])
def test_a_decomposition_may_loop_and_branch(target):
    check(Case(lambda x: cube(x), f32(BATCH, 2)), target, rules={cube: cube_by_loop})


def test_a_decomposition_may_loop_for_an_exported_program():
    case, x = Case(cube, f32(3)), torch.randn(3)
    program = export_to_stablehlo(torch.export.export(case.module, (x,)), rules={cube: cube_by_loop})
    torch.testing.assert_close(program(x), cube(x))


# Each doubles its operand, and fails if it is taken for the other kind.
SIGNATURES = {
    "a keyword by position": (torch.ops.aten.gelu.default, lambda t, approximate="none": t.mul(2)),
    "a rule with that keyword": (
        torch.ops.aten.gelu.default,
        lambda g, t, approximate="none": g.maximum(t, t) * 2,
    ),
    "any keywords": (torch.ops.aten.gelu.default, lambda t, **options: t.mul(2)),
    "a default of its own": (torch.ops.aten.relu.default, lambda t, factor=2: t.mul(factor)),
    "an operand named b": (torch.ops.aten.relu.default, lambda b: b.mul(2)),
    "a default after the op's": (torch.ops.aten.leaky_relu.default, lambda x, slope, factor=2: x.mul(factor)),
    "a rule with a default": (
        torch.ops.aten.leaky_relu.default,
        lambda g, t, slope=0.01: g.maximum(t, t) * 2,
    ),
    "only a rest": (torch.ops.aten.leaky_relu.default, lambda *args: args[0].mul(2)),
    "a builder and a rest": (
        torch.ops.aten.leaky_relu.default,
        lambda b, *args: b.maximum(args[0], args[0]) * 2,
    ),
}


@pytest.mark.parametrize(("op", "function"), SIGNATURES.values(), ids=list(SIGNATURES))
def test_a_rule_is_told_from_a_decomposition_by_its_signature(op, function):
    program = Case(lambda x: op(x), f32(BATCH)).export(rules={op: function})
    assert program(torch.tensor([1.0, -3.0])).tolist() == [2, -6]
