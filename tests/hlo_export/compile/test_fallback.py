"""Ops that XLA cannot take run in eager, and the user can see which and why."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import hlo_export
from hlo_export.compile import host
from hlo_export.runtime.xla import executable
from tests.harness import Function, assert_matches
from tests.harness.compiling import check_gradients, compiled

SEEN = []


@torch.library.custom_op("fallback_test::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


@torch.library.custom_op("fallback_test::cube_slope", mutates_args=())
def cube_slope(x: torch.Tensor) -> torch.Tensor:
    return 3 * x**2


@torch.library.custom_op("fallback_test::record", mutates_args=("x",))
def record(x: torch.Tensor) -> None:
    SEEN.append(x.add_(1).sum().item())


cube.register_fake(torch.empty_like)
cube_slope.register_fake(torch.empty_like)
cube.register_autograd(
    lambda context, grad: grad * cube_slope(*context.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def around_cube(x):
    return cube(x.sin() + 1).flatten()[1:].tanh() * x.shape[0] + x.exp().flatten()[1:]


def fallen():
    return [obstacle.op for obstacle in hlo_export.fallbacks()]


def test_a_custom_op_falls_back_forward_and_backward():
    check_gradients(around_cube, (torch.randn(3, 4),), (torch.randn(5, 2),), fallback=True)
    assert fallen() == ["fallback_test.cube.default", "fallback_test.cube_slope.default"]
    first = hlo_export.fallbacks()[0]
    assert first.reason == "it has no rule" and first.location.file == __file__
    torch.compiler.reset()
    assert fallen() == []


def test_logs_one_line(caplog):
    ours = compiled(lambda x: cube(cube(x + 1) + 1), fallback=True)
    ours(torch.ones(2)), ours(torch.ones(2))
    (line,) = [each.getMessage() for each in caplog.records if each.name == "hlo_export.compile"]
    assert "fallback_test.cube.default (2 times)" in line and "\n" not in line


def test_the_pieces_are_as_large_as_can_be(monkeypatch):
    def function(x):
        first = cube(x.sin())
        second = cube(x.cos() * 2)  # traced after the first, but its input need not wait
        return (first + second).exp()

    runs, run = [], host.HostRunner.run
    monkeypatch.setattr(host.HostRunner, "run", lambda *args: runs.append(args) or run(*args))
    assert_matches(compiled(function, fallback=True)(x := torch.rand(5) - 2), function(x))
    assert len(runs) == 2


def test_an_op_is_refused_for_its_arguments_only():
    def function(x):
        return torch.linalg.svd(x).U + 1, torch.linalg.svdvals(x * 2)

    assert_matches(compiled(function, fallback=True)(x := torch.rand(3, 3)), function(x))
    (obstacle,) = hlo_export.fallbacks()
    assert "svd" in obstacle.op and "signs" in obstacle.reason


def test_an_op_is_refused_for_its_dtype():
    def function(x):
        return (x * 2).to(torch.float8_e4m3fn).float() + 1

    assert_matches(compiled(function, fallback=True)(x := torch.randn(6)), function(x))
    assert {obstacle.reason for obstacle in hlo_export.fallbacks()} == {
        "it uses torch.float8_e4m3fn, which XLA is not given"
    }


def test_eager_ops_get_the_strides_they_were_traced_with():
    def function(x):
        return (x.t() * 2)[1:].as_strided((2, 2), (1, 3)) + 1

    assert_matches(compiled(function, fallback=True)(x := torch.randn(4, 5)), function(x))
    assert fallen() == ["aten.as_strided.default"]


def test_side_effects_keep_their_order():
    def function(x):
        late, early = cube(x * 2) + 1, x.clone()
        record(late), record(early)
        return late + early

    SEEN.clear()
    assert_matches(compiled(function, fallback=True)(torch.ones(2)), function(torch.ones(2)))
    assert SEEN[:2] == SEEN[2:]


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_a_backward_op_in_eager_reads_what_its_forward_op_saved_on_xla(mode):
    bags = nn.EmbeddingBag(7, 3, mode=mode, scale_grad_by_freq=True)
    check_gradients(bags, (torch.randint(7, (4, 3)),), fallback=True)
    assert [op for op in fallen() if "embedding_bag" in op] == ["aten._embedding_bag_backward.default"]


def test_an_obstacle_inside_a_branch():
    def function(x):
        return torch.cond(x.sum() > 0, lambda y: cube(y) + 1, torch.cos, (x * 2,)) - 1

    ours = compiled(function, fallback=True)
    for x in (torch.rand(3), -torch.rand(3)):
        assert_matches(ours(x), function(x))
    assert fallen() == ["fallback_test.cube.default"]


def test_a_piece_that_xla_refuses_runs_in_eager(monkeypatch):
    monkeypatch.setattr(executable, "to_native", lambda *args, **options: "not a module")
    ours = compiled(lambda x: x.sin() * 2, fallback=True)
    for x in torch.randn(2, 3):
        assert_matches(ours(x), x.sin() * 2)
    (obstacle,) = hlo_export.fallbacks()
    assert obstacle.reason.startswith("XLA cannot compile")


def test_fallback_can_be_an_error():
    with pytest.raises(
        torch._dynamo.exc.BackendCompilerFailed, match=r"cannot lower fallback_test\.cube"
    ) as caught:
        compiled(around_cube, fallback=False)(torch.ones(2, 2))
    assert isinstance(caught.value.inner_exception, hlo_export.LoweringError)


def test_a_rule_spares_the_fallback():
    torch.compiler.reset()
    options = {"fallback": False, "rules": {cube: lambda x: x * x * x}}
    ours = torch.compile(around_cube, backend="stablehlo", options=options)
    assert_matches(ours(x := torch.randn(3, 4)), around_cube(x))


def test_check_support_lists_every_obstacle():
    model = Function(lambda x, matrix: (cube(x).sum() + cube_slope(x), torch.linalg.eig(matrix)[1]))
    inputs = torch.randn(4), torch.eye(3)
    found = hlo_export.check_support(model, inputs, dynamic_shapes=(({0: Dim("n", max=9)}, None),))
    assert [obstacle.op.split(".")[1] for obstacle in found] == ["cube", "cube_slope", "linalg_eig"]
    assert all(obstacle.location.file == __file__ and obstacle.fix for obstacle in found)


def test_check_support_is_empty_for_a_model_that_converts():
    rules = {cube: lambda x: x * x * x}
    assert hlo_export.check_support(Function(around_cube), (torch.randn(3, 4),), rules=rules) == []


def test_check_support_reports_a_model_that_cannot_be_traced():
    model = Function(lambda x: torch.from_numpy(x.numpy()))
    (obstacle,) = hlo_export.check_support(model, (torch.randn(3),))
    assert obstacle.op == "" and "test_fallback.py" in obstacle.reason
