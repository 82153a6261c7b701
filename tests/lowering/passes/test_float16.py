"""Files for the GPU keep within float16's range where the model's own values do."""

import math
import os

import pytest
import torch
import torch.nn.functional as F
from ai_edge_litert import options
from torch import nn
from torch.export import Dim

import hlo_export
from hlo_export.verification.overflows import find_overflows
from tests.harness import Case, Input, f32

ROWS = Dim("rows", min=2, max=12)
LONG = Dim("long", min=2, max=70_000)
LOWEST = torch.finfo(torch.float32).min


def spread(*shape):
    """Each row has another magnitude. The last is all zeros."""

    def make(shape):
        x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        x *= torch.logspace(3.9, -3, shape[1]).view(-1, *[1] * (len(shape) - 2))
        x[:, -1] = 0
        return x

    return Input(torch.float32, shape, make=make)


def large(*shape, most=3000):
    return f32(*shape, low=-most / 2, high=most)


def keep(*shape):
    """A mask that hides the first key, and so all that the first causal query sees."""
    return Input(torch.int32, shape, make=lambda shape: (torch.arange(shape[-1]) > 0).expand(shape))


def causal(x):
    return torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()


def by_variance(x):
    return (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True, unbiased=False) + 1e-5).sqrt()


def by_two_means(x):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * ((x * x).mean(-1, keepdim=True) - mean * mean).clamp(min=0).add(1e-6).rsqrt()


def masked_mean(x, mask):
    mask = mask[..., None].float()
    return (x * mask).sum(1) / mask.sum(1).clamp(min=1e-9)


def two_masks(x, mask):
    bias = torch.where(causal(x), 0, LOWEST).masked_fill(mask[:, None] == 0, LOWEST)
    return F.scaled_dot_product_attention(x, x, x, bias)


WIDE = spread(1, ROWS, 770)
TOKENS = f32(1, ROWS, 8), keep(1, ROWS)
CASES = {
    "layer norm": Case(nn.LayerNorm(770), WIDE),
    "tiny epsilon": Case(nn.LayerNorm(770, eps=1e-12), WIDE),
    "tinier epsilon": Case(nn.LayerNorm(770, eps=1e-20), WIDE),
    "large epsilon": Case(nn.LayerNorm(770, eps=0.5), WIDE),
    "rms norm": Case(nn.RMSNorm(770), WIDE),
    "group norm": Case(nn.GroupNorm(2, 4), large(1, 4, ROWS, 40)),
    "long instance norm": Case(nn.InstanceNorm1d(2), large(1, 2, LONG)),
    "spelt-out rms norm": Case(lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6), WIDE),
    "by the variance": Case(by_variance, WIDE),
    "by two means": Case(by_two_means, WIDE),
    "by the deviation": Case(lambda x: x / (x.std(-1, keepdim=True) + 1e-6), WIDE),
    "long deviation": Case(lambda x: x.std(-1), large(1, 2, LONG)),
    "variance": Case(lambda x: x.var(-1), large(1, ROWS, 770, most=400)),
    "long mean": Case(lambda x: x.mean(-1), large(1, 2, LONG)),
    "sum over a count": Case(lambda x: x.sum(-1) / 770, large(1, ROWS, 770)),
    "shares": Case(lambda x: x / x.abs().sum(-1, keepdim=True), large(1, ROWS, 770)),
    "masked mean": Case(masked_mean, large(1, ROWS, 8, most=60_000), keep(1, ROWS)),
    "all masked": Case(lambda x, mask: masked_mean(x, mask * 0), *TOKENS),
    "unit length": Case(lambda x: F.normalize(x, dim=-1), WIDE),
    "third norm": Case(lambda x: x.norm(3, -1), large(1, ROWS, 30)),
    "cosine": Case(lambda x: F.cosine_similarity(x, x.abs(), dim=-1), WIDE),
    "spelt-out cosine": Case(
        lambda x: (x * x.abs()).sum(-1) / (x.norm(dim=-1) * x.abs().norm(dim=-1) + 1e-8), WIDE
    ),
    "hypotenuse": Case(lambda x: (x[..., 0] ** 2 + x[..., 1] ** 2 + 1e-9).sqrt(), large(1, ROWS, 2)),
    "log of power": Case(lambda x: (x.square().sum(-1) + 1e-10).log(), WIDE),
    "max pool": Case(nn.MaxPool2d(3, 2, 1), large(1, 3, ROWS, 9)),
    "log of softmax": Case(lambda x: x.log_softmax(1).mT, large(1, ROWS, 5, most=30)),
    "scores": Case(lambda x: (x @ x.mT / 8).softmax(-1), large(1, ROWS, 64, most=90)),
    "gram matrix": Case(lambda x: x @ x.mT / 200, large(1, ROWS, 200, most=200)),
    "multiplied mask": Case(lambda x, m: (x @ x.mT + (1.0 - m.float()) * LOWEST).softmax(-1), *TOKENS),
    "filled mask": Case(
        lambda x, m: (x @ x.mT).masked_fill(~causal(x) | (m == 0), -1e9).softmax(-1), *TOKENS
    ),
    "added mask": Case(lambda x, m: (x @ x.mT + (m - 1) * 1e6).softmax(-1), *TOKENS),
    "infinite mask": Case(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True), TOKENS[0]),
    "two masks": Case(two_masks, *TOKENS),
}


def _runs(case, is_padded, **choices):
    buckets = {name: [dim.max // 2] for name, dim in case.dims.items()} if is_padded else None
    edge = hlo_export.to_tflite(case.export(), target="gpu", buckets=buckets, **choices)
    for place in ("untraced", "max"):
        inputs = case.inputs_at(place)
        yield edge, inputs, case.module(*inputs).detach()


def _assert_rows_close(got, wanted, tolerance):
    assert ((got - wanted).abs() <= tolerance * wanted.abs().amax(-1, keepdim=True)).all()


@pytest.mark.sampled(6)
@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_no_tensor_overflows_and_float32_agrees(name, is_padded):
    for edge, inputs, wanted in _runs(CASES[name], is_padded):
        _assert_rows_close(edge(*inputs), wanted, 1e-4)
        assert not find_overflows(edge, "serving_default", [inputs])


@pytest.mark.skipif("lvp_icd" not in os.environ.get("VK_ICD_FILENAMES", ""), reason="needs Mesa's lavapipe")
@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu_that_computes_in_float16(name, is_padded, monkeypatch):
    usual = options.GpuOptions
    monkeypatch.setattr(options, "GpuOptions", lambda enforce_f32: usual(enforce_f32=False))
    for edge, inputs, wanted in _runs(CASES[name], is_padded, accelerator="gpu"):
        _assert_rows_close(edge(*inputs), wanted, 2e-2)


@pytest.mark.parametrize(
    "case",
    [
        Case(
            lambda x, m: (x * 1e6).masked_fill(m == 0, -math.inf).softmax(-1),
            f32(2, ROWS, high=-1, low=-2),
            keep(2, ROWS),
        ),
        Case(lambda x: (x * -1e9).softmax(-1), f32(2, ROWS, low=0, high=1e-9)),
        Case(lambda x: (x + LOWEST).softmax(-1), f32(2, ROWS)),
        Case(lambda x, bias: (x + bias * 1e38).softmax(-1), f32(2, ROWS), f32(2, 1, low=-3, high=-2)),
        Case(lambda x: F.layer_norm(x * 1e15, [8]) + F.normalize(x * 1e-15, dim=-1), TOKENS[0]),
        Case(lambda x: 1 / (x * 0 + 1e-9), TOKENS[0]),
    ],
    ids=[
        "low scores",
        "a temperature",
        "all masked",
        "a caller's mask",
        "far out of range",
        "only an epsilon",
    ],
)
def test_values_beyond_float16_are_still_right_in_float32(case):
    for edge, inputs, wanted in _runs(case, is_padded=True):
        _assert_rows_close(edge(*inputs), wanted, 1e-4)


def test_verify_names_the_layer_that_overflows():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.Tanh()).eval()
    nn.init.constant_(model[0].bias, 100), nn.init.constant_(model[2].weight, 1000)
    program = hlo_export.export_to_stablehlo(model, (torch.randn(2, 4),))
    with pytest.warns(UserWarning, match=r"(?s)pass 65,504.*2/linear\S* reaches 4\S+05 in the layer 2"):
        report = hlo_export.to_tflite(program, target="web", verify=True).verification
    assert report.ok and "65,504" in str(report)
    assert [each["layer"] for each in report.to_json()["overflows"]] == ["2"]
    assert not hlo_export.verify(hlo_export.to_tflite(program)).overflows


@pytest.mark.parametrize("target", ["cpu", "gpu"])
@pytest.mark.parametrize("factor", [1e7, 1e-7])
def test_a_weight_that_float16_cannot_hold_stays_as_it_is(factor, target):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8, bias=False)).eval().requires_grad_(False)
    model[1].weight *= factor
    x = torch.randn(3, 8)
    edge = hlo_export.to_tflite(
        hlo_export.export_to_stablehlo(model, (x,)), target=target, quantize="float16"
    )
    _assert_rows_close(edge(x), model(x), 5e-3)
    assert edge.report().ops["DEQUANTIZE"] == 1


def test_a_huge_factor_outside_attention_is_named():
    case = Case(lambda x, mask: (x + (1.0 - mask[..., None]) * LOWEST).amax(1), *TOKENS)
    edge, inputs, _ = next(_runs(case, is_padded=False))
    assert [each.largest for each in find_overflows(edge, "serving_default", [inputs])] == [-LOWEST]
