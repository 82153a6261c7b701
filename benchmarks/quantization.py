"""The size, speed and error of each mode of quantisation, on a CNN and on an encoder.

python -m benchmarks.quantization
"""

import functools
import sys
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import matplotlib.cbook
import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.models import WORKLOADS
from benchmarks.tflite_timing import Timed, compare, print_table
from hlo_export import TFLiteModel, export_to_stablehlo, to_tflite
from hlo_export.conversion.quantization import MODES

_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_CALIBRATION = 16  # calls
_SECONDS = 1

Call = tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class Subject:
    model: torch.nn.Module
    dynamic_shapes: Any
    calls: Sequence[Call]  # the first are the samples, and the others measure the error
    timed: Call


def _relative_error(file: TFLiteModel, original: TFLiteModel, calls: Sequence[Call]) -> float:
    got, wanted = (torch.cat([each(*call).flatten() for call in calls]) for each in (file, original))
    return float((got - wanted).norm() / wanted.norm())


def _windows(checkpoint: str, lengths: Sequence[int]) -> list[torch.Tensor]:
    """Consecutive pieces of Python's language reference."""
    text = " ".join(" ".join(topics[name] for name in ("execmodel", "objects", "types")).split())
    ids = transformers.AutoTokenizer.from_pretrained(checkpoint)(text, return_tensors="pt").input_ids
    return list(ids[:, : sum(lengths)].split(list(lengths), 1))


def _cnn() -> Subject:
    photo = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg"))
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    calls = []
    for left, top, side in np.random.default_rng(0).integers(
        [0, 0, 224], [150, 230, 360], (_CALIBRATION + 8, 3)
    ):
        pixels = torch.tensor(np.array(photo.crop((left, top, left + side, top + side)).resize((224, 224))))
        calls.append((((pixels / 255 - mean) / std).permute(2, 0, 1)[None].contiguous(),))
    workload = WORKLOADS["ResNet-50"]
    return Subject(workload.model(), workload.dynamic_shapes, calls, calls[0])


def _encoder() -> Subject:
    workload = WORKLOADS["MiniLM"]
    calls = [(ids, torch.ones_like(ids)) for ids in _windows(_ENCODER, [32] * _CALIBRATION + [128] * 8)]
    return Subject(workload.model(), workload.dynamic_shapes, calls, calls[-1])


def _rows(subject: Subject, folder: Path) -> list[list[str]]:
    samples, others = subject.calls[:_CALIBRATION], subject.calls[_CALIBRATION:]
    program = export_to_stablehlo(subject.model, samples[0], dynamic_shapes=subject.dynamic_shapes)
    (original := to_tflite(program)).save(folder / "float")
    rows = []
    for mode in MODES:
        (file := to_tflite(program, quantize=mode, samples=samples)).save(folder / "small")
        _, time = compare(
            *(functools.partial(Timed, folder / n, subject.timed, 1) for n in ("small", "float")), _SECONDS
        )
        size, error = file.file.size / original.file.size, _relative_error(file, original, others)
        rows.append([f"{size:.2f}", f"{time:.2f}", f"{error:.2g}"])
        print(mode, *rows[-1], file=sys.stderr, flush=True)
    return rows


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as temporary:
        cnn, encoder = (_rows(make(), Path(temporary)) for make in (_cnn, _encoder))
    print_table(
        ["Mode", "ResNet-50: size", "time", "error", "MiniLM: size", "time", "error"],
        [[f"`{mode}`", *left, *right] for mode, left, right in zip(MODES, cnn, encoder, strict=True)],
    )
