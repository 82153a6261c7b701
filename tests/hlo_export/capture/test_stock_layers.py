"""PyTorch's layers whose Python looks at sizes or values."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.nn.utils import rnn

from tests.harness import BATCH, SEQ, Case, Input, check, f32


class Wrapper(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, *args):
        return self.call(self.layer, *args)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)


def padding_last(shape):
    return torch.arange(shape[1]) >= shape[1] - torch.arange(shape[0])[:, None] % 3


def padding_first(shape):
    return padding_last(shape).flip(1)


def causal(transformer, source, target):
    mask = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
    return transformer(source, target, tgt_mask=mask)


def packed(layer, x, lengths):
    sequences = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    outputs, last = layer(sequences)
    return rnn.pad_packed_sequence(outputs, batch_first=True)[0], last


def with_padding(make):
    model = Wrapper(encoder(), lambda layer, x, mask: layer(x, src_key_padding_mask=mask))
    return Case(model, f32(BATCH, SEQ, 4), Input(torch.bool, (BATCH, SEQ), make=make))


LENGTHS = Input(torch.int64, (BATCH,), make=lambda shape: torch.arange(shape[0]) * 3 % 4 + 1)
CASES = {
    "padding-last": with_padding(padding_last),
    "padding-first": with_padding(padding_first),
    "causal": Case(
        Wrapper(nn.Transformer(4, 2, 1, 1, 8, batch_first=True), causal), f32(BATCH, 3, 4), f32(BATCH, SEQ, 4)
    ),
    "packed-lstm": Case(Wrapper(nn.LSTM(2, 3, bidirectional=True), packed), f32(BATCH, SEQ, 2), LENGTHS),
    "packed-gru": Case(Wrapper(nn.GRU(2, 3, 2), packed), f32(BATCH, SEQ, 2), LENGTHS),
    "groups": Case(
        lambda x, kernels: F.conv1d(x.flatten(0, 1)[None], kernels, groups=len(x)),
        f32(BATCH, 2, SEQ),
        f32(BATCH, 2, 3),
    ),
}


@pytest.mark.sampled
@pytest.mark.parametrize("target", ["polymorphic", "tflite"])
@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_matches_eager(case, target):
    check(case, target)


@pytest.mark.slow
def test_verify_takes_the_encoders_fast_path_too():
    assert CASES["padding-last"].export(verify=True).verification.ok


BLUR = torch.randn(3, 3, generator=torch.Generator().manual_seed(0))
REPEATED_KERNELS = {
    "expand": lambda channels: BLUR.expand(channels, 1, 3, 3).contiguous(),
    "repeat": lambda channels: BLUR[None, None].repeat(channels, 1, 1, 1),
    "two-each": lambda channels: torch.stack([BLUR, BLUR.T])[:, None].repeat(channels, 1, 1, 1),
    "one-each": lambda channels: BLUR * torch.arange(channels).view(-1, 1, 1, 1),
    "in-runs": lambda channels: torch.stack([BLUR, BLUR.T])[:, None].repeat_interleave(channels, 0),
}


@pytest.mark.parametrize("name", REPEATED_KERNELS)
def test_one_kernel_for_any_number_of_channels_is_one_convolution(name):
    def blurred(x):
        return F.conv2d(x, REPEATED_KERNELS[name](x.shape[1]), stride=2, padding=1, groups=x.shape[1])

    case = Case(blurred, f32(2, Dim("channels", min=1, max=40), Dim("rows", min=3, max=9), 5))
    check(case, "tflite")
    names = [op.name for op in case.export().polymorphic.main.walk()]
    assert names.count("convolution") == (name not in ("one-each", "in-runs"))
