"""Our one dynamic file against litert-torch's static file of each size.

python -m benchmarks.tflite_compare --peer PYTHON_OF_THE_LITERT_TORCH_ENVIRONMENT
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from ai_edge_quantizer import Quantizer, recipe

from benchmarks.models import ALL_WORKLOADS
from benchmarks.tflite_timing import Timed, compare, print_table
from hlo_export import export_to_stablehlo, to_tflite

_FLOAT_ERROR = 1e-3
_INT8_MARGIN = 1.5  # our int8 error may be this many times the peer's
_SIZES = ("small", "usual")
_MODES = ("float32", "dynamic_int8", "int8")
_CALIBRATED = ("U-Net",)
_TILED = ("ResNet-50", "ResNet-18", "U-Net", "Stack of 3x3")


def _modes(name: str) -> Sequence[str]:
    return _MODES if name in _CALIBRATED else _MODES[:-1]


def _quantized_by_peer(path: Path, mode: str, inputs: Sequence[torch.Tensor]) -> bytes:
    """Its inputs and outputs stay float, as ours do."""
    is_static = mode == "int8"
    quantizer = Quantizer(str(path), recipe.static_wi8_ai8() if is_static else recipe.dynamic_wi8_afp32())
    ranges = None
    if is_static:
        for port in ("INPUT", "OUTPUT"):
            quantizer.update_quantization_recipe(".*", port, algorithm_key="no_quantize")
        ranges = quantizer.calibrate(
            {"serving_default": [{f"args_{i}": x.numpy() for i, x in enumerate(inputs)}]}
        )
    return quantizer.quantize(ranges, enable_progress_bar=False, enable_progress_report=False).quantized_model


def _convert(python: str, converter: str, name: str, size: str, path: Path) -> dict[str, float]:
    command = [python, "-m", "benchmarks.tflite_convert", converter, name, size, str(path)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    if done.returncode:
        sys.exit(f"{converter} failed on {name}:\n{done.stderr[-2000:]}")
    return {**json.loads(done.stdout.splitlines()[-1]), "file": path.stat().st_size / 1e6}


def make_files(name: str, peer: str, folder: Path) -> list[str]:
    """Write `dynamic.MODE` and `SIZE.MODE`, and give the cells of the conversion table."""
    ours = _convert(sys.executable, "hlo-export", name, "example", folder / "dynamic.float32")
    theirs = {size: _convert(peer, "litert-torch", name, size, folder / f"{size}.float32") for size in _SIZES}
    workload = ALL_WORKLOADS[name]
    example = workload.inputs(workload.example)
    program = export_to_stablehlo(workload.model(), example, dynamic_shapes=workload.dynamic_shapes)
    to_tflite(program, quantize="dynamic_int8").save(folder / "dynamic.dynamic_int8")
    if name in _TILED:
        to_tflite(program, winograd=True).save(folder / "dynamic.winograd")
    if name in _CALIBRATED:
        samples = [workload.inputs(workload.usual)]
        to_tflite(program, quantize="int8", samples=samples).save(folder / "dynamic.int8")
    for size in _SIZES:
        for mode in _modes(name)[1:]:
            small = _quantized_by_peer(
                folder / f"{size}.float32", mode, workload.inputs(getattr(workload, size))
            )
            (folder / f"{size}.{mode}").write_bytes(small)
    return [f"{ours[key]:.1f} / {cost:.1f} = {ours[key] / cost:.3f}" for key, cost in theirs["usual"].items()]


def time_files(name: str, folder: Path, threads: Sequence[int], seconds: float) -> dict[str, list]:
    """For each mode, our time and its ratio to the peer's, at each size and number of threads."""
    workload, latencies = ALL_WORKLOADS[name], {mode: [] for mode in _modes(name)}
    model = workload.model()
    for size in _SIZES:
        inputs = workload.inputs(getattr(workload, size))
        with torch.no_grad():
            expected = model(*inputs)
        for mode, count in ((mode, count) for mode in latencies for count in threads):
            pair = [
                functools.partial(Timed, folder / f"{stem}.{mode}", inputs, count)
                for stem in ("dynamic", size)
            ]
            ours, theirs = (load().error(expected) for load in pair)
            if not ours <= (_FLOAT_ERROR if mode == "float32" else _INT8_MARGIN * theirs):
                sys.exit(f"{name} in {mode} is wrong: relative error {ours:.2g}, the peer's {theirs:.2g}")
            latencies[mode].append(compare(*pair, seconds))
    return latencies


def with_larger_tiles(name: str, folder: Path, seconds: float) -> list[str]:
    """The time of `winograd=True` over the peer's on one thread, at each size, and its file's size."""
    workload, path, cells = ALL_WORKLOADS[name], folder / "dynamic.winograd", []
    for size in _SIZES:
        inputs = workload.inputs(getattr(workload, size))
        ours, theirs = (
            functools.partial(Timed, each, inputs, 1) for each in (path, folder / f"{size}.float32")
        )
        if not ours().error(torch.from_numpy(theirs().output)) <= _FLOAT_ERROR:
            sys.exit(f"{name} is wrong with winograd=True")
        cells.append(f"{compare(ours, theirs, seconds)[1]:.2f}")
    return [*cells, f"{path.stat().st_size / 1e6:.1f}"]


def main(options: argparse.Namespace, root: Path) -> None:
    torch.set_num_threads(1)  # so that idle PyTorch threads do not spin beside LiteRT's
    costs, latencies, tiled = [], {}, []
    for name in options.models:
        print(f"measuring {name}", file=sys.stderr)
        (folder := root / name).mkdir(parents=True, exist_ok=True)
        if options.peer:
            costs.append([name, *make_files(name, options.peer, folder)])
        latencies[name] = time_files(name, folder, options.threads, options.seconds)
        if name in _TILED:
            tiled.append([name, *with_larger_tiles(name, folder, options.seconds)])
    print_table(["winograd=True / litert-torch", *_SIZES, "File, MB"], tiled)
    if costs:
        print_table(["Ours / litert-torch", "Conversion, s", "Peak memory, MB", "File, MB"], costs)
    header = [f"{size}, {count} thread{'s' * (count > 1)}" for size in _SIZES for count in options.threads]
    for mode in _MODES:
        figures = {name: each[mode] for name, each in latencies.items() if mode in each}
        if not figures:
            continue
        rows = [[name, *(f"{r:.2f} ({t * 1e3:.1f} ms)" for t, r in row)] for name, row in figures.items()]
        columns = zip(*figures.values(), strict=True)
        means = [f"{statistics.geometric_mean(r for _, r in column):.3f}" for column in columns]
        print_table([mode, *header], [*rows, ["Geometric mean", *means]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="the python of an environment with litert-torch")
    parser.add_argument("--keep", type=Path, help="a folder for the files; without --peer, time those in it")
    parser.add_argument("--models", nargs="+", default=list(ALL_WORKLOADS), choices=list(ALL_WORKLOADS))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--seconds", type=float, default=4, help="the least for each latency figure")
    given = parser.parse_args()
    if not (given.peer or given.keep):
        parser.error("give --peer, or --keep with the folder of an earlier run")
    with tempfile.TemporaryDirectory() as temporary:
        main(given, (given.keep or Path(temporary)).absolute())
