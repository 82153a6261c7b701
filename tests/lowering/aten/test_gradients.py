"""Backward ops and layers whose gradient comes from their own lowering, exported with dynamic sizes."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.nn.utils import rnn

import hlo_export
from tests.harness import BATCH, SEQ, Case, check, f32, i64
from tests.harness.compiling import check_gradients

SIDE = Dim("side", min=2, max=300)  # too many sizes for a path each
STEPS = Dim("steps", min=1, max=100)


class Step(nn.Module):
    """The gradients by the float inputs and the parameters."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        with torch.enable_grad():
            inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
            y = self.function(*self.layers, *inputs)
            loss = (y * (torch.arange(y.numel()) % 5 - 1.5).reshape(y.shape)).sum()
            return torch.autograd.grad(loss, [x for x in (*inputs, *self.parameters()) if x.requires_grad])


def step(function, *inputs, layers=()):
    return Case(Step(function, *layers), *inputs, rtol=1e-3, atol=2e-4)


def recurrent(layer, x):
    y, state = layer(x)
    return torch.cat([each.flatten() for each in (y, *state)])


def packed(layer, x):
    lengths = (torch.arange(x.shape[1]) * 2) % x.shape[0] + 1
    return rnn.pad_packed_sequence(layer(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))[0])[0]


def sampled(mode, padding, corners):
    grid = f32(BATCH, SEQ, 3, 2, low=-1.6, high=1.6)
    return step(lambda x, grid: F.grid_sample(x, grid, mode, padding, corners), f32(BATCH, 2, SEQ, 5), grid)


def bags(mode, **options):
    layer = nn.EmbeddingBag(7, 3, mode=mode, **options)
    return step(lambda layer, ids: layer(ids, torch.tensor([0, 1, 1, 3])), i64(SEQ, high=7), layers=[layer])


def ctc(x, labels, **options):
    steps = x.shape[0] - torch.arange(x.shape[1]) % 3
    return F.ctc_loss(x.log_softmax(2), labels, steps, torch.arange(x.shape[1]) % 3 + 1, **options)


def by_columns(size):
    layer = nn.Linear(size, size, bias=False)
    layer.weight.data = layer.weight.data.T + torch.eye(size).T
    assert not layer.weight.is_contiguous()
    return layer


def ties(*shape):
    return f32(*shape, make=lambda shape: torch.randint(3, shape))


def spread(shape):
    return torch.randn(shape) + torch.eye(*shape[-2:]) * (4 + 3 * torch.arange(shape[-1]))


torch.manual_seed(0)
MATRICES = f32(BATCH, 4, 4, make=spread)
CASES = {
    "lstm": step(recurrent, f32(BATCH, STEPS, 3), layers=[nn.LSTM(3, 4, 2, True, True, 0, True, 2)]),
    "gru": step(recurrent, f32(STEPS, BATCH, 3), layers=[nn.GRU(3, 2, bias=False)]),
    "rnn": step(recurrent, f32(STEPS, 3), layers=[nn.RNN(3, 2, 2, "relu", bias=False)]),
    "packed": step(packed, f32(SEQ, BATCH, 3), layers=[nn.GRU(3, 2, bidirectional=True)]),
    "cell": step(lambda cell, x: cell(x, cell(x))[1], f32(SIDE, 3), layers=[nn.LSTMCell(3, 2)]),
    "gru-cell": step(lambda cell, x: cell(x, cell(x)), f32(SIDE, 3), layers=[nn.GRUCell(3, 2)]),
    "max-pool-1d": step(lambda x: F.max_pool1d(x, 2), ties(BATCH, 2, SIDE)),
    "global-max-1d": step(lambda x: F.max_pool1d(x, x.shape[2]), ties(BATCH, 2, SIDE)),
    "global-max": step(lambda x: F.max_pool2d(x, x.shape[2:]), ties(2, 3, SEQ, SIDE)),
    "halves": step(lambda x: F.avg_pool2d(x, (x.shape[2] // 2, 2)), f32(2, 3, SIDE, 4)),
    "global-average": step(lambda x: F.avg_pool2d(x, x.shape[2:]), f32(2, 3, SEQ, SIDE)),
    "resize-to-a-size": step(
        lambda x, y: F.interpolate(x, y.shape[2:], mode="bilinear") * y, f32(1, 2, SEQ, 3), f32(1, 2, 5, SIDE)
    ),
    "resize-to-a-number": step(lambda x: F.interpolate(x, 5, mode="linear"), f32(BATCH, 2, SIDE)),
    "group-norm": step(lambda norm, x: norm(x), f32(BATCH, 4, SIDE), layers=[nn.GroupNorm(2, 4)]),
    "soft-labels": step(
        lambda x, y: F.cross_entropy(x, y.softmax(1), torch.ones(3), label_smoothing=0.1),
        f32(SIDE, 3),
        f32(SIDE, 3),
    ),
    "spectrogram": step(
        lambda x: torch.stft(x, 8, 3, 8, torch.hann_window(8), return_complex=True).abs(),
        f32(BATCH, Dim("samples", min=8, max=300)),
    ),
    "masked-select": step(lambda x: x.masked_select(x > 0), f32(BATCH, SIDE)),
    "resize-recomputed": step(
        lambda x: F.interpolate(x, scale_factor=1.5, recompute_scale_factor=True), f32(1, 2, SIDE)
    ),
    "grid-bilinear": sampled("bilinear", "zeros", False),
    "grid-border": sampled("bilinear", "border", True),
    "grid-bicubic": sampled("bicubic", "reflection", False),
    "bags-max": bags("max", padding_idx=2),
    "bags-mean": bags("mean", padding_idx=2),
    "bags-weighted": step(
        lambda ids, table, weights: F.embedding_bag(ids, table, mode="sum", per_sample_weights=weights),
        *(i64(BATCH, SEQ, high=7), f32(7, 3), f32(BATCH, SEQ)),
    ),
    "ctc": step(
        lambda x, labels: ctc(x, labels, zero_infinity=True), f32(SEQ, BATCH, 4), i64(BATCH, 3, low=1, high=4)
    ),
    "margin": step(lambda x, y: F.multi_margin_loss(x, y, p=2), f32(BATCH, SEQ), i64(BATCH, high=4)),
    "cdist": step(lambda x, y: torch.cdist(x, y, 1.5), f32(2, SEQ, 3), f32(BATCH, 3)),
    "pdist": step(lambda x: F.pdist(x, math.inf), f32(SEQ, 3)),
    "masked-scatter": step(lambda x, y: x.masked_scatter(x > 0, y), f32(SEQ, 2), f32(3, SEQ)),
    "rrelu": step(lambda x: F.rrelu(x).sgn() + F.rrelu(x), f32(SEQ)),
    "determinant": step(lambda x: x.det() / 99 + x.mT.logdet(), MATRICES),
    "determinant-of-a-weight": step(lambda w, x: x * w.weight.slogdet()[1], f32(SEQ), layers=[by_columns(3)]),
    "singular-values": step(lambda x: torch.linalg.svdvals(x[:, 1:]), MATRICES),
    "eigenvalues": step(torch.linalg.eigvalsh, MATRICES),
}


@pytest.mark.sampled(one_in=8)
@pytest.mark.parametrize("target", ["padded", "tflite"])
@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_gradients_match_eager(case, target):
    with warnings.catch_warnings():
        warnings.simplefilter("error", hlo_export.SizeLimitWarning)
        check(case, target)


@pytest.mark.slow
def test_a_second_derivative_takes_pytorchs_own_formulas():
    def penalty(layer, x):
        return torch.autograd.grad(layer(x)[0].sum(), x, create_graph=True)[0]

    check(step(penalty, f32(2, 3, 2), layers=[nn.GRU(2, 2, bias=False)]))


def test_a_size_that_autograd_reads_is_not_taken_from_the_example():
    with pytest.raises(hlo_export.CaptureError, match="the model needs side == "):
        step(lambda x: torch.unsafe_chunk(x, 2, 1)[1], f32(SIDE, 4)).export()


def test_singular_vectors_are_still_refused():
    with pytest.raises(hlo_export.LoweringError, match="signs of these vectors"):
        step(lambda x: torch.linalg.svdvals(x) + torch.linalg.svd(x, False)[0][..., 0], MATRICES).export()


COMPILED = (
    "grid-bicubic bags-max bags-mean bags-weighted margin cdist pdist masked-scatter determinant".split()
)


@pytest.mark.sampled(one_in=5)
@pytest.mark.parametrize("name", [*COMPILED, "determinant-of-a-weight"])
def test_torch_compile_does_not_fall_back(name):
    case = CASES[name]

    class Forward(Step):
        def forward(self, *inputs):
            return self.function(*self.layers, *inputs)

    layer = Forward(case.module.function.function, *case.module.function.layers)
    check_gradients(layer, case.inputs_at("example"), tolerances=case.tolerances)
