"""What was saved loads, converts and runs in a process that cannot import torch."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import hlo_export
from tests.fixtures.composites import every_composite
from tests.harness import BATCH, Case, Function, assert_matches, f32

FIXTURES = Path(__file__).parents[1] / "fixtures"
BLOCKING = "import sys; sys.modules['torch'] = None\nimport numpy as np, hlo_export\n"


def without_torch(code, *arguments, cwd=None):
    command = [sys.executable, "-W", "ignore", "-c", BLOCKING + code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_stored_fixture_runs_and_converts(tmp_path):
    code = """
folder, x = sys.argv[1], np.arange(6, dtype=np.float32)[None]
names = "bundle-v1", "bytecode-v1.mlirbc", "torch-xla-v1"
programs = [hlo_export.load(f"{folder}/{name}") for name in names]
saved = hlo_export.TFLiteModel.load(f"{folder}/model-v1.tflite")
for each in (*programs, *map(hlo_export.to_tflite, programs), saved):
    assert [each.run(x)[0].tolist(), each.run(x[:, :2])[0].tolist()] == [[[14, 20, 26]], [[15]]]
assert hlo_export.TFLiteModel.load(f"{folder}/counts-v2.tflite").run(x[0])[0].tolist() == [1, 2, 3, 4, 5]
assert hlo_export.TFLiteModel.load(f"{folder}/buckets-v2.tflite").run(np.arange(3))[0].tolist() == [0, 1, 3]
assert hlo_export.TFLiteModel.load(f"{folder}/scales-v2.tflite").run(x[0, :3] * 0)[0].round().sum() == 3
for name in ("generation-v1", "generation-v1.tflite"):
    assert hlo_export.generate(f"{folder}/{name}", [4, 3, 6], max_new_tokens=6)[0, -1] == 12
methods = hlo_export.load(f"{folder}/methods-v2")
files = [hlo_export.TFLiteModel.load(f"{folder}/{name}-v3.tflite") for name in ("methods", "variables")]
for each in (methods, hlo_export.to_tflite(methods), *files):
    each["add"].load_state({"total": each["add"].current_state()["total"] + 1})
    each["add"].run(x[0, 2:3])
    assert each["read"].run()[0].tolist() == [13]
composites = hlo_export.load(f"{folder}/composites-v1.mlirbc")
for name, each in dict(xla=composites, tflite=hlo_export.to_tflite(composites)).items():
    np.savez(name, *each.run(np.load("x.npy")))
"""
    stored = {
        "bundle-v1",
        "bytecode-v1.mlirbc",
        "composites-v1.mlirbc",
        "model-v1.tflite",
        *("torch-xla-v1", "generation-v1", "generation-v1.tflite"),
        *("counts-v2.tflite", "buckets-v2.tflite", "scales-v2.tflite"),
        *("methods-v2", "methods-v3.tflite", "variables-v3.tflite", "separate-states-v1.tflite"),
        "speech-v1.tflite",  # which needs transformers, and so has its test in test_speech.py
    }
    assert {file.name for file in FIXTURES.glob("*-v*")} == stored
    np.save(tmp_path / "x.npy", x := torch.randn(2, 2, 4, 4))
    without_torch(code, FIXTURES, cwd=tmp_path)
    for name in ("xla.npz", "tflite.npz"):
        assert_matches(list(map(torch.from_numpy, np.load(tmp_path / name).values())), every_composite(x))


def test_the_commands_on_files(tmp_path):
    model, x = torch.nn.Linear(64, 64), torch.randn(3, 64)
    Case(model, f32(BATCH, 64)).export(dynamism="padded").save(tmp_path / "net")
    np.save(tmp_path / "x.npy", x)
    commands = [
        "convert net -o float.tflite --narrow-64bit",
        "convert net -o int8.tflite --quantize int8 --sample x.npy",
        "convert net -o static.tflite --quantize dynamic_int8 --dim batch=3",
        *(
            f"{command} {name}"
            for command in ("inspect", "inspect --json")
            for name in ("net", "int8.tflite")
        ),
        *(f"run {name} x.npy -o {name}.npy" for name in ("net", "float.tflite")),
    ]
    code = """
import json, hlo_export.cli
for each in json.loads(sys.argv[1]):
    hlo_export.cli.main(each.split(), standalone_mode=False)
"""
    assert "args_0: float32[batch, 64]" in without_torch(code, json.dumps(commands), cwd=tmp_path)
    for name in ("net.npy", "float.tflite.npy"):
        assert_matches(torch.from_numpy(np.load(tmp_path / name)), model(x).detach())


def test_running_a_file_imports_no_jax():
    code = """
from hlo_export.tflite import TFLiteModel
TFLiteModel.load(sys.argv[1]).run(np.ones((1, 2), np.float32))
print(*sys.modules)
"""
    assert "jax" not in without_torch(code, FIXTURES / "model-v1.tflite").split()


def test_running_a_float32_file_imports_no_ml_dtypes():
    code = """
hlo_export.TFLiteModel.load(sys.argv[1]).run(np.ones((1, 2), np.float32))
print(*sys.modules)
"""
    assert "ml_dtypes" not in without_torch(code, FIXTURES / "model-v1.tflite").split()


@pytest.mark.parametrize("convert", [lambda program: program, hlo_export.to_tflite], ids=["xla", "tflite"])
def test_run_takes_and_returns_flat_arrays(convert):
    model = Function(
        lambda pair, n: {"sum": pair[0].add_(1) + pair[1], "none": None, "more": [pair[1][:n], n * 2]}
    )
    example, shapes = ((torch.ones(6), torch.ones(6)), 3), (((None, None), BATCH),)
    artifact = convert(hlo_export.export_to_stablehlo(model, example, dynamic_shapes=shapes))
    x, y = np.zeros(6, np.float32), np.arange(6, dtype=np.float32)[::-1]
    results = artifact.run(x, y, 2)
    assert [type(each) for each in results] == [np.ndarray] * 3 and results[0].flags.writeable
    assert [each.tolist() for each in results] == [[6, 5, 4, 3, 2, 1], [5, 4], 4] and x.tolist() == [1] * 6
    for wrong, message in [((x, y), "got 2 arrays"), ((x, [1], 2), "must be a tensor"), ((x, y, 7), "batch")]:
        with pytest.raises(hlo_export.ShapeError, match=message):
            artifact.run(*wrong)
