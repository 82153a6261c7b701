"""Modules that compute from samples what a checkpoint's feature extractor does, with its own parameters."""

import copy
import math
from typing import Any

import torch
from torch.nn import functional
from transformers import audio_utils

from hlo_export.generation.contract import SOURCE, UNCLIPPED

_TOLERANCE = 1e-3  # of features whose spread is about 1


class FrontEnd(torch.nn.Module):
    """It takes samples of shape (1, length), and returns the encoder's source."""

    frame, hop = 1, 1  # the samples in one step of the source, and between two steps


class Waveform(FrontEnd):
    def __init__(self, extractor: Any) -> None:
        super().__init__()
        self.normalizes = extractor.do_normalize

    def forward(self, samples: torch.Tensor) -> dict[str, torch.Tensor]:
        if self.normalizes:
            centred = samples - samples.mean()
            samples = centred * (centred.square().mean() + 1e-7).rsqrt()
        return {SOURCE: samples}


class LogMel(FrontEnd):
    """Whisper's. It clips by the loudest moment, which for a long recording may lie in another window."""

    def __init__(self, extractor: Any) -> None:
        super().__init__()
        self.frame, self.hop, self.length = extractor.n_fft, extractor.hop_length, extractor.n_samples
        self.window = torch.nn.Buffer(torch.hann_window(self.frame), persistent=False)
        self.filters = torch.nn.Buffer(torch.tensor(extractor.mel_filters.T).float(), persistent=False)

    def forward(self, samples: torch.Tensor) -> dict[str, torch.Tensor]:
        padded = functional.pad(samples, (0, self.length - samples.shape[1]))
        spectrum = torch.stft(padded, self.frame, self.hop, window=self.window, return_complex=True)
        levels = (self.filters @ _power(spectrum[..., :-1])).clamp(min=1e-10).log10() / 4 + 1
        return {SOURCE: levels.maximum(levels.max() - 2), UNCLIPPED: levels}


class FilterBank(FrontEnd):
    """Kaldi's, as Speech2Text takes it: normalised over the whole sound."""

    frame, hop = 400, 160

    def __init__(self, extractor: Any) -> None:
        super().__init__()
        self.centres = extractor.do_ceptral_normalize and extractor.normalize_means
        self.scales = extractor.do_ceptral_normalize and extractor.normalize_vars
        rate = extractor.sampling_rate
        filters = audio_utils.mel_filter_bank(
            257,
            extractor.num_mel_bins,
            20,
            rate // 2,
            rate,
            mel_scale="kaldi",
            triangularize_in_mel_space=True,
        )
        window = torch.hann_window(self.frame, periodic=False) ** 0.85 * 2**15  # Kaldi's samples are int16
        self.window = torch.nn.Buffer(window, persistent=False)
        self.filters = torch.nn.Buffer(torch.tensor(filters).float(), persistent=False)

    def forward(self, samples: torch.Tensor) -> dict[str, torch.Tensor]:
        frames = samples.unfold(1, self.frame, self.hop)
        frames = frames - frames.mean(2, keepdim=True)
        emphasised = frames - 0.97 * torch.cat([frames[..., :1], frames[..., :-1]], 2)
        power = _power(torch.fft.rfft(emphasised * self.window, 512))
        levels = (power @ self.filters).clamp(min=torch.finfo(torch.float32).eps).log()
        centred = levels - levels.mean(1, keepdim=True)
        spread = centred.square().mean(1, keepdim=True).sqrt().clamp(min=1e-3)  # silence has none
        levels = centred if self.centres else levels
        return {SOURCE: levels / spread if self.scales else levels}


def _power(spectrum: torch.Tensor) -> torch.Tensor:
    return spectrum.real.square() + spectrum.imag.square()


_BY_EXTRACTOR = {
    "WhisperFeatureExtractor": LogMel,
    "Speech2TextFeatureExtractor": FilterBank,
    "Wav2Vec2FeatureExtractor": Waveform,
    "SpeechT5FeatureExtractor": Waveform,
}


def front_end_for(extractor: Any) -> FrontEnd | None:
    """Return None unless there is one that gives the extractor's own result for a sound."""
    names = [kind.__name__ for kind in type(extractor).__mro__]
    kind = next((_BY_EXTRACTOR[name] for name in names if name in _BY_EXTRACTOR), None)
    if kind is None:
        return None
    front_end, samples, plain = (
        kind(extractor).eval(),
        _chirp(extractor.sampling_rate // 2),
        copy.copy(extractor),
    )
    plain.dither = 0.0  # it is random
    wanted = plain(samples.numpy(), sampling_rate=plain.sampling_rate, return_tensors="pt")
    wanted, got = wanted[plain.model_input_names[0]], front_end(samples[None])[SOURCE]
    is_same = got.shape == wanted.shape and torch.allclose(got, wanted.float(), rtol=0, atol=_TOLERANCE)
    return front_end if is_same else None


def _chirp(length: int) -> torch.Tensor:
    """It passes through all frequencies, over faint noise."""
    noise = torch.randn(length, generator=torch.Generator().manual_seed(0))
    return 0.3 * torch.sin(math.pi / 2 * torch.arange(length) ** 2 / length) + 0.02 * noise + 0.01
