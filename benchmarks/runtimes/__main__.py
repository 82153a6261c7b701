"""Time, time to the first result and private memory, beside ExecuTorch, OpenVINO, ONNX Runtime and MNN.

python -m benchmarks.runtimes FOLDER [--plot docs/runtimes.svg]

It prints Markdown, and needs Linux. The peers' files stay in FOLDER for the next run on this machine.
Ours are made anew.
"""

import argparse
import contextlib
import shutil
import statistics
import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks.runtimes import converters, plot
from benchmarks.runtimes.loaders import OURS, RUNTIMES
from benchmarks.runtimes.models import MODELS
from benchmarks.runtimes.worker import CALL, Worker
from benchmarks.tflite_timing import print_table

# The norm of the difference from eager's output, over the norm of that. MNN's transformers need the margin.
_MOST_ERROR = 1e-2
_TIME, _FIRST, _MEMORY = "A call, ms", "First result, ms", "Private memory, MB"
# A virtual machine can take several times as long to hand out fresh pages, so the best load counts.
_MEASURES = {_TIME: statistics.median, _FIRST: min, _MEMORY: statistics.median}


@torch.no_grad()
def make_files(model: str, folder: Path) -> None:
    workload = MODELS[model]
    folder.mkdir(parents=True, exist_ok=True)
    inputs = workload.inputs(workload.usual)
    np.savez(folder / CALL, *(x.numpy() for x in (*inputs, workload.model()(*inputs))))
    shutil.rmtree(folder / "hlo-export-cache", ignore_errors=True)
    ours = {runtime.suffix for runtime in OURS.values()}
    for suffix, convert in converters.BY_SUFFIX.items():
        path = folder / f"model{suffix}"
        if suffix in ours or not path.exists():
            with contextlib.redirect_stdout(sys.stderr):
                convert(workload, path)


def _started(runtime: str, folder: Path) -> Worker:
    worker = Worker(runtime, folder)
    if not worker.error <= _MOST_ERROR:
        sys.exit(f"{runtime} is wrong on {folder.name}: its relative error is {worker.error:.2g}")
    return worker


def measure(folder: Path, loads: int, rounds: int) -> dict[str, dict[str, float]]:
    """Return the figures, by measure and runtime. In each round the runtimes take turns."""
    for runtime in RUNTIMES:  # this fills the page cache, and the runtime's own cache on disk
        worker = _started(runtime, folder)
        print(f"  {runtime}: relative error {worker.error:.0e}", file=sys.stderr)
        worker.finish()
    samples = {name: {runtime: [] for runtime in RUNTIMES} for name in _MEASURES}
    for _ in range(loads):
        workers = {runtime: _started(runtime, folder) for runtime in RUNTIMES}
        for turn in range(rounds):
            for runtime in list(workers)[:: (-1) ** turn]:
                samples[_TIME][runtime].append(workers[runtime].milliseconds())
        for runtime, worker in workers.items():
            samples[_FIRST][runtime].append(worker.first_milliseconds)
            samples[_MEMORY][runtime].append(worker.finish())
    return {
        name: {runtime: summarise(each) for runtime, each in samples[name].items()}
        for name, summarise in _MEASURES.items()
    }


def print_results(results: plot.Results) -> None:
    rows = []
    for name, models in results.items():
        for place, (model, figures) in enumerate(models.items()):
            best = plot.spelt(min(figures.values()))
            cells = [f"**{cell}**" if cell == best else cell for cell in map(plot.spelt, figures.values())]
            rows.append(["" if place else name, model, *cells])
    print_table(["Measure", "Model", *RUNTIMES], rows)


def main(options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    results = {name: {} for name in _MEASURES}
    for model in options.models:
        print(f"measuring {model}", file=sys.stderr)
        folder = options.folder.absolute() / model
        make_files(model, folder)
        for name, figures in measure(folder, options.loads, options.rounds).items():
            results[name][model] = figures
    print_results(results)
    if options.plot:
        plot.draw(results, options.plot)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the converted files")
    parser.add_argument("--plot", type=Path, help="an SVG file to draw")
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=list(MODELS))
    parser.add_argument("--loads", type=int, default=5, help="processes for each runtime and model")
    parser.add_argument("--rounds", type=int, default=4, help="for each load")
    main(parser.parse_args())
