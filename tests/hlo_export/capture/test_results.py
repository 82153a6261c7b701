"""Outputs that the paths return in different forms, and those that are no tensors."""

import json

import pytest
import torch
from torch.distributions import Categorical, Independent, Normal
from torch.export import Dim

import hlo_export
from hlo_export import ExportError, FormatError, SizeLimitWarning
from lowering.ir import Calling
from tests.harness import Case, Function, check, check_every_size, f32

N, M = Dim("n", min=1, max=3), Dim("m", min=1, max=3)


def pooled(x):
    features = x.mean((2, 3), keepdim=True).squeeze()
    return torch.cat([features, -features], -1)


SQUEEZED = {
    "batch": Case(pooled, f32(N, 2, 3, 3)),
    "two-axes": Case(lambda x: (2, x.exp().squeeze(), x, x.squeeze(0)), f32(N, 1, M, 2)),
    "scalar": Case(lambda x: x.sum(1).squeeze(), f32(N, 2)),
    "every-axis": Case(lambda x: x.squeeze() * 2, f32(*(Dim(name, min=1, max=2) for name in "abc"))),
    "by-hand": Case(lambda x: x[0] * 2 if len(x) == 1 else x, f32(N, M)),
}


@pytest.mark.parametrize("target", ["polymorphic", "tflite"])
@pytest.mark.parametrize("case", SQUEEZED.values(), ids=list(SQUEEZED))
def test_a_call_drops_the_axes_that_the_model_does(case, target):
    check_every_size(case, target)


@pytest.mark.filterwarnings("error::hlo_export.SizeLimitWarning")
@pytest.mark.parametrize("example", [1, 2])
def test_the_artifact_keeps_the_axis_and_its_files_know_of_it(example, tmp_path):
    args, one = (torch.randn(example, 2, 3, 3),), torch.randn(1, 2, 3, 3)
    program = hlo_export.export_to_stablehlo(Function(pooled), args, dynamic_shapes=(({0: N},),), verify=True)
    assert str(program.signature.outputs[0]) == "output: float32[n, 4]" and program.verification.ok
    assert program.run(one.numpy())[0].shape == (1, 4)
    program.save(tmp_path / "bundle")
    hlo_export.to_tflite(program.bytecode()).save(tmp_path / "model.tflite")
    loaded = hlo_export.load(tmp_path / "bundle"), hlo_export.TFLiteModel.load(tmp_path / "model.tflite")
    for artifact in (*loaded, program.refine(one)):
        torch.testing.assert_close(artifact(one), pooled(one))


@pytest.mark.filterwarnings("error::hlo_export.SizeLimitWarning")
def test_a_count_may_be_squeezed():
    case = Case(lambda x: (x > 0).nonzero().squeeze(), f32(3))
    program = case.export()
    for artifact in (program, hlo_export.to_tflite(program)):
        for x in torch.ones(4, 3).tril(-1):
            torch.testing.assert_close(artifact(x), case.module(x))


@pytest.mark.filterwarnings("error::hlo_export.SizeLimitWarning")
def test_any_of_four_axes_may_be_squeezed():
    case = Case(lambda x: x.squeeze().mean(), f32(*(Dim(name, min=1, max=512) for name in "abcd")))
    places = [(1, 1, 1, 1), (1, 5, 1, 512), (2, 1, 3, 1), (2, 3, 4, 5)]
    check(case, "tflite", [dict(zip("abcd", place, strict=True)) for place in places])


def test_an_axis_of_size_one_that_only_some_paths_drop_is_a_limit():
    case = Case(lambda x: x[0] if x.shape == (1, 2) else x, f32(N, M))
    with pytest.warns(SizeLimitWarning, match="in place of"):
        assert case.export()(torch.ones(1, 3)).shape == (1, 3)


def test_channels_last_leaves_a_squeezed_output_alone():
    program, x = Case(lambda x: x.squeeze(0), f32(N, 2, 3, 4)).export(), torch.randn(1, 2, 3, 4)
    torch.testing.assert_close(hlo_export.to_tflite(program, channels_last=True)(x.movedim(1, -1)), x[0])
    with pytest.raises(ExportError, match="the model squeezes 'output'"):
        hlo_export.to_tflite(program, channels_last=["output"])


@pytest.mark.parametrize("pairs", [[[1, [0]]], [[0, ["0"]]], [[0]], [0]])
def test_malformed_axes_are_refused(pairs):
    data = json.loads(json.dumps(Calling.flat(1, 1).to_json()))
    with pytest.raises(FormatError, match="squeezed axes"):
        Calling.from_json({**data, "squeezed": pairs}, 1)


@pytest.mark.filterwarnings("error::hlo_export.SizeLimitWarning")
@pytest.mark.parametrize("read", [torch.clone, torch.Tensor.item])
def test_a_plain_zero_takes_the_type_of_the_other_paths_result(read):
    def loss(x):
        kept = x[x > 0]
        return read(kept.mean()) if kept.numel() else 0

    program = Case(loss, f32(N)).export(verify=True)
    assert program.verification.ok
    for artifact in (program, hlo_export.to_tflite(program)):
        assert [artifact(torch.tensor([x, -1.0])) for x in (3.0, -3.0)] == [3, 0]


def test_a_float_is_not_cut_to_the_other_paths_integer():
    with pytest.warns(SizeLimitWarning, match=r"returns 0\.5 in place of"):
        Case(lambda x: x.argmax() if len(x) > 1 else 0.5, f32(N)).export()


LISTS = {
    "comprehension": lambda x: [row.exp() for row in x],
    "with-others": lambda x: (x, [x[0] * 2, *[x[i] + i for i in range(len(x))]]),
    "unbind": lambda x: x.T.unbind(1),
    "split": lambda x: x.split(4),
}


@pytest.mark.filterwarnings("error::hlo_export.SizeLimitWarning")
@pytest.mark.parametrize("target", ["polymorphic", "tflite"])
@pytest.mark.parametrize("function", LISTS.values(), ids=list(LISTS))
def test_a_list_whose_length_is_a_size(function, target):
    case = Case(function, f32(Dim("n", min=1, max=2000), 3))
    run = check(case, target, [{"n": n} for n in (1, 2, 8, 9, 300)])
    assert type(run(x := torch.ones(5, 3))) is type(function(x))


POLICIES = {
    "categorical": lambda x: Categorical(x.softmax(-1)),
    "nested": lambda x: Independent(Normal(x, x.exp()), 1),
}


@pytest.mark.parametrize("policy", POLICIES.values(), ids=list(POLICIES))
def test_a_distribution_comes_back_as_one(policy):
    program, x = Case(policy, f32(N, 4)).export(verify=True), torch.randn(3, 4)
    got, wanted = hlo_export.to_tflite(program.bytecode())(x), policy(x)
    assert type(got) is type(wanted) and got.batch_shape.numel() == 3
    action = got.sample()
    torch.testing.assert_close(got.log_prob(action), wanted.log_prob(action))
