"""From the samples of a recording to what an encoder takes."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hlo_export.artifacts.artifact import Artifact
from hlo_export.errors import InputError
from hlo_export.generation import packed, whisper
from hlo_export.generation.contract import ENCODE, SAMPLES, SOURCE, UNCLIPPED, Notes, Sound
from hlo_export.interface.signature import FEATURES
from lowering.ir import dtypes

_PIECE, _PAUSE = 30, 0.2  # seconds


def hears(steps: Mapping[str, Artifact]) -> bool:
    """Tell whether the encoder takes samples or a spectrogram."""
    spec = steps[ENCODE].signature.inputs[0] if ENCODE in steps else None
    return spec is not None and spec.name == SOURCE and dtypes.is_float(spec.element)


def as_array(source: Any) -> np.ndarray:
    return dtypes.to_numpy(source) if dtypes.is_torch_tensor(source) else np.asarray(source)


def samples_of(given: Any) -> np.ndarray:
    array = as_array(given)
    if not dtypes.is_float(array.dtype) or array.ndim not in (1, 2) or array.size != array.shape[-1]:
        raise InputError(
            f"a sound is the samples of one channel, as floats from -1 to 1, but this is "
            f"{array.dtype}{list(array.shape)}"
        )
    samples = array.astype(np.float32, copy=False).ravel()
    if not samples.size or not np.isfinite(samples).all():
        raise InputError(
            "the sound has a sample that is not finite" if samples.size else "the sound is empty"
        )
    return samples


@dataclasses.dataclass(frozen=True)
class Features:
    """Computes an encoder's source with the artifact's own program."""

    steps: Mapping[str, Artifact]
    sound: Sound

    def _run(self, samples: np.ndarray, output: str) -> np.ndarray:
        given = np.pad(samples, (0, max(self.sound.least - len(samples), 0)))[None]
        if FEATURES not in self.steps:
            return given
        bucket = 1 << (given.size - 1).bit_length()
        return np.array(self.steps[FEATURES].run_in_place({SAMPLES: given}, {SAMPLES: bucket})[output])

    def of_window(self, samples: np.ndarray) -> np.ndarray:
        return self._run(samples, SOURCE)

    def of_recording(self, samples: np.ndarray) -> np.ndarray:
        """Return Whisper's spectrogram for more than a window, from windows that overlap."""
        frame, hop, most = self.sound.frame, self.sound.hop, self.sound.most
        count, margin = len(samples) // hop, -(-frame // 2 // hop)  # a frame at an edge sees past it
        mirrored, stride, parts = np.pad(samples, (0, frame // 2), "reflect"), most // hop - 2 * margin, []
        for first in range(0, count, stride):
            start = max(first - margin, 0)
            part = self._run(mirrored[start * hop :][:most], UNCLIPPED)
            parts.append(part[..., first - start :][..., :stride])
        levels = np.concatenate(parts, 2)[..., :count]
        return np.maximum(levels, levels.max() - 2)


@dataclasses.dataclass(frozen=True)
class Extracted:
    """The same for a Whisper that has no such program, with the feature extractor that it carries."""

    extractor: Any

    @property
    def sound(self) -> Sound:
        own = self.extractor
        return Sound(own.sampling_rate, 1, own.n_samples, own.n_fft, own.hop_length)

    def of_window(self, samples: np.ndarray, **options: Any) -> np.ndarray:
        return self.extractor(
            samples, sampling_rate=self.sound.rate, return_tensors="np", **options
        ).input_features

    def of_recording(self, samples: np.ndarray) -> np.ndarray:
        return self.of_window(samples, truncation=False, padding="longest")


def features_of(steps: Mapping[str, Artifact], notes: Notes) -> Features | Extracted:
    if notes.sound:
        return Features(steps, notes.sound)
    processor = packed.processor_in(notes, "AutoProcessor") if notes.files else None
    if not hasattr(extractor := getattr(processor, "feature_extractor", None), "n_samples"):
        raise InputError(
            "this artifact has no feature extractor, so it takes only what its encoder does\n"
            "  fix: export it from a checkpoint that has one, or pass processor= to export_for_generation"
        )
    return Extracted(extractor)


def _is_samples(steps: Mapping[str, Artifact], notes: Notes, source: Any) -> bool:
    """Tell whether `source` has yet to pass a feature extractor."""
    if source is None or not hears(steps) or np.ndim(source) > 2:
        return False
    return bool(notes.sound) or len(steps[ENCODE].signature.inputs[0].shape) > 2


def source_for(steps: Mapping[str, Artifact], notes: Notes, source: Any) -> Any:
    """Return what the encoder takes for a window of samples. Any other source stays as it is."""
    if not _is_samples(steps, notes, source):
        return source
    features, samples = features_of(steps, notes), samples_of(source)
    if len(samples) > features.sound.most:
        raise InputError(
            f"with a prompt, a sound may have {features.sound.most} samples, but this has {len(samples)}\n"
            "  fix: pass None as the prompt"
        )
    return features.of_window(samples)


def needs_windows(
    steps: Mapping[str, Artifact], notes: Notes, settings: Mapping[str, Any], source: Any
) -> bool:
    """With timestamps, Whisper may come back for the end even of a short sound."""
    is_timed = bool(settings.get("return_timestamps"))
    if _is_samples(steps, notes, source):
        return is_timed or len(samples_of(source)) > features_of(steps, notes).sound.most
    if not whisper.is_whisper(settings) or np.ndim(source) != 3:
        return False
    return is_timed or np.shape(source)[2] > steps[ENCODE].signature.inputs[0].shape[2]


def cut_at_pauses(samples: np.ndarray, sound: Sound) -> Iterator[slice]:
    """Yield all of a sound that the encoder takes, and else pieces that end where it is quietest."""
    start = 0
    piece = sound.most if len(samples) <= sound.most else min(sound.most, _PIECE * sound.rate)
    width = max(min(int(_PAUSE * sound.rate), piece // 8), 1)
    while (left := len(samples) - start) > piece:
        first, last = start + piece // 2, start + min(piece, left - piece // 4)
        energy = np.cumsum(np.square(samples[first - 1 : last], dtype=np.float64))
        end = first + int((energy[width:] - energy[:-width]).argmin()) + width // 2
        yield slice(start, end)
        start = end
    yield slice(start, len(samples))
