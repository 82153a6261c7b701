"""Quantisation leaves a spectrogram in float, however the model spells it."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from hlo_export import export_to_stablehlo, to_tflite

BINS, BANDS = 65, 12


class Listener(nn.Module):
    def __init__(self, by_convolution):
        super().__init__()
        self.window, self.by_convolution = torch.hann_window(128), by_convolution
        angles = torch.arange(BINS).outer(torch.arange(128)) * torch.pi / 64
        self.basis = (torch.cat([angles.cos(), angles.sin()]) * self.window)[:, None]
        self.bank = (1 - (torch.arange(BINS)[:, None] / 5 - torch.arange(1, BANDS + 1)).abs()).relu()
        self.head = nn.Linear(BANDS, 64)

    def forward(self, sound):
        if self.by_convolution:
            real, imaginary = nn.functional.conv1d(sound[:, None], self.basis, stride=64).chunk(2, 1)
            power = real**2 + imaginary**2
        else:
            power = torch.stft(sound, 128, 64, window=self.window, return_complex=True).abs().square()
        bands = (power.mT @ self.bank).clamp(min=1e-10).log10()
        return bands, self.head(bands)


@pytest.mark.parametrize("by_convolution", [False, True])
@pytest.mark.parametrize("mode", ["dynamic_int8", "int8"])
def test_quiet_bands_survive_beside_a_loud_tone(by_convolution, mode):
    torch.manual_seed(0)
    model, noise = Listener(by_convolution).eval(), torch.randn(1, 2000)
    program = export_to_stablehlo(model, (noise,), dynamic_shapes=({1: Dim("n", min=200, max=8000)},))
    edge = to_tflite(program, quantize=mode, samples=[noise] if mode == "int8" else None)
    tone = torch.arange(3000)[None].mul(0.3).sin() + 1e-3 * torch.randn(3000)
    torch.testing.assert_close(edge(tone)[0], model(tone)[0], atol=1e-2, rtol=0)


def test_a_layer_of_either_sign_before_a_log_is_still_quantised():
    head = nn.Linear(64, 512)
    program = export_to_stablehlo(lambda x: head(x).relu().log1p(), (torch.randn(2, 64),))
    assert to_tflite(program, quantize="dynamic_int8").report().bytes < 2 * head.weight.numel()
