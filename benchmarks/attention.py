"""Attention in pieces beside whole attention, on LiteRT's bare interpreter and one thread, on Linux.

python -m benchmarks.attention
"""

import dataclasses
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from ai_edge_litert.interpreter import Interpreter
from torch.export import Dim

import hlo_export
from hlo_export.conversion import pipeline, targets
from hlo_export.conversion.options import ConversionOptions

_WHOLE = dataclasses.replace(
    targets.CPU, profile=dataclasses.replace(targets.CPU.profile, splits_attention=False)
)
_SECONDS, _FEWEST_ROUNDS = 2, 3  # for each input
_MEMORY = """
import re, sys, numpy as np
from ai_edge_litert.interpreter import Interpreter
private = lambda: int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
x, before = np.load(sys.argv[2]), private()
run = Interpreter(sys.argv[1], num_threads=1).get_signature_runner()
run(x=x), run(x=x)
print(private() - before)
"""


class _HiddenStates(torch.nn.Module):
    def __init__(self, model: Any, **options: Any) -> None:
        super().__init__()
        self.model, self.options = model, options

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x, **self.options)[0]


def _cases() -> Iterator[tuple[str, torch.nn.Module, dict[int, Any], Sequence[torch.Tensor]]]:
    """Yield each model with its name, the Dims of its input, and some inputs."""
    load, batch = transformers.AutoModel.from_pretrained, Dim("batch", min=1, max=4)
    whisper = load("openai/whisper-tiny", dtype=torch.float32).encoder
    yield "Whisper-tiny's encoder", _HiddenStates(whisper), {0: batch}, [torch.randn(1, 80, 3000)]
    texts = [torch.randint(1000, (1, length)) for length in (32, 128, 2048)]
    tokens = Dim("tokens", min=1, max=2048)
    sizes: Any = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
    bert = transformers.BertModel(transformers.BertConfig(**sizes, max_position_embeddings=2048))
    yield "BERT, of MiniLM's size", _HiddenStates(bert), {0: batch, 1: tokens}, texts
    smol = load("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32, num_hidden_layers=8)
    yield "8 layers of SmolLM2", _HiddenStates(smol, use_cache=False), {1: tokens}, texts


def _seconds(run: Callable[..., Any], x: np.ndarray) -> float:
    start = time.process_time()
    run(x=x)
    return time.process_time() - start


def _time_ratio(files: Sequence[Path], x: np.ndarray, wanted: np.ndarray) -> float:
    pieces, whole = (Interpreter(str(file), num_threads=1).get_signature_runner() for file in files)
    for run in (pieces, whole):
        (got,) = run(x=x).values()
        np.testing.assert_allclose(got, wanted, atol=1e-3 * abs(wanted).max())
    ratios: list[float] = []
    end = time.process_time() + _SECONDS
    while len(ratios) < _FEWEST_ROUNDS or time.process_time() < end:
        ratios.append(_seconds(pieces, x) / _seconds(whole, x))
    return statistics.median(ratios)


def _private_megabytes(file: Path, x: np.ndarray) -> float:
    np.save(saved := file.with_suffix(".npy"), x)
    command = [sys.executable, "-c", _MEMORY, str(file), str(saved)]
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


@torch.no_grad()
def main(folder: Path) -> None:
    print("| Model | Input | Time, in pieces / whole | Private MB | Whole |\n|---|---|---|---|---|")
    files = folder / "pieces.tflite", folder / "whole.tflite"
    for name, model, dims, inputs in _cases():
        example = torch.cat([inputs[0]] * (2 if 0 in dims else 1))
        program = hlo_export.export_to_stablehlo(model.eval(), (example,), dynamic_shapes=(dims,))
        for file, target in zip(files, (targets.CPU, _WHOLE), strict=True):
            pipeline.convert({pipeline.DEFAULT_SIGNATURE: program}, ConversionOptions(), target).save(file)
        for x in inputs:
            ratio = _time_ratio(files, x.numpy(), model(x).numpy())
            ours, whole = (_private_megabytes(file, x.numpy()) for file in files)
            print(f"| {name} | {list(x.shape)} | {ratio:.2f} | {ours:.0f} | {whole:.0f} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
