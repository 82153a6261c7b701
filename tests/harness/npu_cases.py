"""Models with varying sizes for the target "integer", and calls to one bucket of their files."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import hlo_export
from hlo_export.artifacts.tflite import device
from tests.harness import Case, Function, f32, i64

HEIGHT, WIDTH = Dim("height", min=4, max=20), Dim("width", min=4, max=17)
LENGTH = Dim("length", min=2, max=40)
IMAGE = f32(1, 3, HEIGHT, WIDTH)


def _on_image(*layers, image=IMAGE):
    layers = [each if isinstance(each, nn.Module) else Function(each) for each in layers]
    return Case(nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), *layers), image)


def _on_tokens(*layers):
    layers = [each if isinstance(each, nn.Module) else Function(each) for each in layers]
    return Case(nn.Sequential(nn.Linear(4, 16), *layers), f32(1, LENGTH, 4))


def _encoder():
    return nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)


def _causal(x):
    heads = x.unflatten(2, (2, 8)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


def _with_positions(x):
    return x + (torch.arange(x.shape[1])[:, None] * torch.linspace(0.1, 1, 16)).sin()


class _UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, padding=1), nn.ReLU())
        self.up, self.head = nn.ConvTranspose2d(8, 8, 4, 2, 1), nn.Conv2d(16, 2, 3, padding=1)

    def forward(self, x):
        return self.head(torch.cat([x, self.up(self.down(x))], 1))


class _Patches(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch, self.layer = nn.Conv2d(8, 16, 4, 4), _encoder()
        self.token = nn.Parameter(torch.randn(1, 1, 16))

    def forward(self, x):
        return self.layer(torch.cat([self.token, self.patch(x).flatten(2).mT], 1))[:, 0]


class _Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.layer = nn.Embedding(30, 16), nn.Embedding(40, 16), _encoder()

    def forward(self, ids):
        hidden = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        is_padding = (ids == 0)[:, torch.arange(ids.shape[1])]  # as transformers reads its masks
        return self.layer(hidden, src_key_padding_mask=is_padding)


EXACT = {
    "strided": lambda: _on_image(
        nn.Conv2d(8, 8, 3, 2, 1), nn.SiLU(), nn.Conv2d(8, 8, 3, padding=2, dilation=2)
    ),
    "depthwise": lambda: _on_image(nn.ReLU6(), nn.Conv2d(8, 8, 5, padding=2, groups=8)),
    "max pools": lambda: _on_image(
        nn.MaxPool2d(3, 1, 1), nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(2, ceil_mode=True)
    ),
    "average pool": lambda: _on_image(nn.AvgPool2d(3, 2, 1)),
    "u-net": lambda: _on_image(_UNet(), image=f32(1, 3, 2 * HEIGHT, 2 * WIDTH)),
    "nearest": lambda: _on_image(nn.Upsample(scale_factor=2), nn.Conv2d(8, 2, 3, padding=1)),
    "nearest by 4": lambda: _on_image(nn.Upsample(scale_factor=4)),
    "bilinear": lambda: _on_image(nn.Upsample(scale_factor=2, mode="bilinear")),
    "shuffled": lambda: _on_image(nn.PixelShuffle(2), nn.Conv2d(2, 2, 3, padding=1)),
    "reflected": lambda: _on_image(nn.Conv2d(8, 4, 3, padding=1, padding_mode="reflect")),
    "filled": lambda: _on_image(lambda x: F.pad(x[:, :, 1:-1], (1, 2, 0, 1), value=0.5)),
    "extremes": lambda: _on_image(lambda x: x.amax(2) - x.amin(2)),
    "sum": lambda: _on_image(lambda x: x.sum(3)),
    "channel norm": lambda: _on_image(lambda x: x.movedim(1, 3), nn.LayerNorm(8)),
    "encoder": lambda: _on_tokens(_encoder()),
    "causal": lambda: _on_tokens(_with_positions, _causal),
    "last token": lambda: _on_tokens(lambda x: x[:, -1]),
    "signal": lambda: _on_tokens(lambda x: x.mT, nn.Conv1d(16, 4, 5, 2, 2)),
    "batches": lambda: Case(_encoder(), f32(Dim("batch", min=1, max=3), LENGTH, 16)),
    "patches": lambda: _on_image(_Patches()),
}
WITH_MEANS = {
    "classifier": lambda: _on_image(nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
    "group means": lambda: _on_image(lambda x: x.unflatten(1, (2, 4)).mean((2, 3, 4))),
    "long mean": lambda: Case(lambda x: x.mean(1), f32(1, Dim("long", min=1, max=600), 8)),
}
PARTLY_ON_CPU = {
    "text": lambda: Case(_Text(), i64(1, LENGTH, low=0, high=30)),
}


def points(case):
    """Sizes at both ends of each range, between, and with one Dim small and the other large."""
    low, high = case.dims_at("min"), case.dims_at("max")
    mixed = {**low, **dict([next(iter(high.items()))])}
    return [low, case.dims_at("untraced"), {name: size - 1 for name, size in high.items()}, mixed, high]


def converted(case, mode="int8"):
    case.module.requires_grad_(False)
    buckets = {name: [(dim.min + dim.max) // 2] for name, dim in list(case.dims.items())[:1]}
    samples = [case.inputs_at(dims) for dims in points(case)]
    return hlo_export.to_tflite(
        case.export(), target="integer", quantize=mode, samples=samples, buckets=buckets
    )


def with_junk(edge, inputs, seed=0):
    """Return the key of the inputs' bucket, and what that takes, with random numbers in the padding."""
    plain = edge.feed(inputs)
    key, feed = device.bare_call(edge.description, "serving_default", plain)
    for name, x in plain.items():
        limits = np.iinfo(x.dtype)
        feed[name] = np.random.default_rng(seed).integers(limits.min, limits.max, feed[name].shape, x.dtype)
        feed[name][tuple(map(slice, x.shape))] = x
    return key, feed
