"""`hlo-export profile`, on LiteRT's profiler. No test looks at how long anything took."""

import inspect
import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torch.export import Dim

import hlo_export
from hlo_export.cli import main
from hlo_export.runtime.litert.attribution import _aligned
from tests.harness import BATCH, SEQ, Case, f32


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.pool, self.mix = nn.Conv2d(3, 8, 3, 2, 1), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1)
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        x = self.pool(self.stem(x).relu()).cumsum(2)
        return self.head(self.mix(x).mean((2, 3)))


def saved(folder, program, **options):
    hlo_export.to_tflite(program, **options).save(folder / "net.tflite")
    return folder / "net.tflite"


def command(*words):
    return CliRunner().invoke(main, ["profile", "--runs", "1", *map(str, words)])


def report_of(*words):
    done = command(*words, "--json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    axes = {2: Dim("h", min=8, max=2048), 3: Dim("w", min=8, max=2048)}
    program = hlo_export.export_to_stablehlo(
        Net().eval(), (torch.ones(1, 3, 16, 20),), dynamic_shapes=(axes,)
    )
    return saved(tmp_path_factory.mktemp("profile"), program)


def test_each_kernel_is_given_to_its_layer_and_line(file):
    report = report_of(file, "--dim", "h=480")
    assert report["dims"] == {"h": 480, "w": 20}
    kernels = {(op["layer"], op["op"]): " ".join(op["kernels"]) for op in report["ops"]}
    assert "Convolution" in kernels["stem", "CONV_2D"]
    assert "Max Pooling" in kernels["pool", "MAX_POOL_2D"]
    assert "GEMM" in kernels["mix", "CONV_2D"]
    assert "Fully Connected" in kernels["head", "FULLY_CONNECTED"]
    line = f"test_profile.py:{inspect.getsourcelines(Net.forward)[1] + 1}"
    assert "CUMSUM" in next(row["ops"] for row in report["outside_xnnpack"] if row["line"] == line)
    assert all(word in command(file).output for word in ("peak memory", "stem", line, "outside XNNPACK"))


def test_the_peak_memory_follows_the_size(file):
    small, large = (report_of(file, "--dim", f"h={n}", "--dim", f"w={n}")["peak_bytes"] for n in (8, 1024))
    image = 3 * 1024 * 1024 * 4
    assert image < large - small < 6 * image


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRU(4, 6, batch_first=True), nn.Linear(6, 2)

    def forward(self, x):
        return self.head(self.cell(x)[0])


@pytest.mark.parametrize(
    ("model", "options", "layers"),
    [
        (Recurrent(), {}, {"cell", "head"}),
        (nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), {"target": "gpu"}, {"linear1", "linear2"}),
        (
            nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64)),
            {"quantize": "dynamic_int8"},
            {"0", "2"},
        ),
    ],
    ids=["loop", "buckets", "quantised"],
)
def test_other_kinds_of_file(model, options, layers, tmp_path):
    file = saved(tmp_path, Case(model, f32(BATCH, SEQ, 4)).export(), **options)
    products = [op for op in report_of(file, "--threads", 2)["ops"] if op["op"] == "FULLY_CONNECTED"]
    assert layers <= {op["layer"].removeprefix("function.") for op in products}
    assert all("Fully Connected" in op["kernels"][-1] for op in products if op["kernels"])


def test_a_file_that_sizes_its_results_late_takes_real_inputs(tmp_path):
    with pytest.warns(hlo_export.tflite.LateShapeWarning):
        file = saved(tmp_path, Case(lambda x: x[x > 0].exp(), f32(BATCH)).export(), fixed_size=False)
    np.save(tmp_path / "x.npy", np.float32([1, -1, 2, 3]))
    assert report_of(file, tmp_path / "x.npy")["dims"] == {"batch": 4}


@pytest.mark.parametrize(
    ("dim", "message"), [("q=4", "the Dims are h, w"), ("h=4", "8 <= h"), ("h=8:9", "one whole number")]
)
def test_a_bad_size_is_refused(file, dim, message):
    done = command(file, "--dim", dim)
    assert done.exit_code == 1 and message in done.output


def test_fused_and_added_kernels_stay_with_their_neighbours():
    codes = ("PAD", "CONV_2D", "ADD", "FULLY_CONNECTED", "PAD", "CONV_2D", "ADD")
    kernels = ("Convolution", "Add", "Clamp", "Convert", "Fully Connected", "Convolution", "Add", "Clamp")
    assert _aligned(kernels, codes) == [1, 2, 2, 3, 3, 5, 6, 6]
