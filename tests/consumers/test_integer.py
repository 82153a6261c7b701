"""Files for the target "integer", on tflite-micro and through Arm's Vela."""

import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter

import hlo_export
from tests.harness import Function, npu_cases
from tests.harness.integer_cases import AFTER_A_CONVOLUTION, images, model_of, relative_error

micro = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")


def on_micro(edge, inputs):
    interpreter = micro.Interpreter.from_bytes(edge.file.contents()[:], arena_size=1 << 20)
    for place, array in enumerate(edge.feed(inputs).values()):
        interpreter.set_input(array, place)
    interpreter.invoke()
    scales = interpreter.get_output_details(0)["quantization_parameters"]
    return (torch.tensor(interpreter.get_output(0)).float() - scales["zero_points"][0]) * scales["scales"][0]


def test_a_masked_transformer_runs_on_a_microcontroller():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True).eval()
    model = Function(lambda x, mask: layer(x, src_key_padding_mask=mask)).eval()
    samples = [(torch.randn(1, 8, 16), torch.arange(8)[None] >= length) for length in (5, 8, 3)]
    program = hlo_export.export_to_stablehlo(model, samples[0])
    edge = hlo_export.to_tflite(program, target="integer", quantize="int8", samples=samples)
    assert relative_error(on_micro(edge, samples[0]), model(*samples[0]).detach()) < 0.1


@pytest.mark.parametrize("mode", ["int8", "int16"])
@pytest.mark.parametrize("name", AFTER_A_CONVOLUTION)
def test_runs_on_the_npu_and_on_a_microcontroller(name, mode, tmp_path):
    model, samples = model_of(name), images(16)
    program = hlo_export.export_to_stablehlo(model, (samples[0],))
    if mode == "int16" and name in ("attention", "bilinear", "elu", "hardswish", "prelu", "reductions"):
        with pytest.raises(hlo_export.LoweringError, match="no kernel"):
            hlo_export.to_tflite(program, target="integer", quantize=mode, samples=samples)
        return
    edge = hlo_export.to_tflite(program, target="integer", quantize=mode, samples=samples)
    edge.save(path := tmp_path / "model.tflite")
    assert relative_error(on_micro(edge, samples[:1]), model(samples[0])) < 0.06
    assert_wholly_on_the_npu(path)


def assert_wholly_on_the_npu(path):
    command = "-m", "ethosu.vela", path, "--accelerator-config=ethos-u55-128", f"--output-dir={path.parent}"
    report = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True).stdout
    assert re.search(r"CPU operators = 0\b", report), report


@pytest.mark.parametrize("name", [*npu_cases.EXACT, *npu_cases.WITH_MEANS])
def test_each_bucket_runs_on_the_npu_and_on_a_microcontroller(name, tmp_path):
    case = (npu_cases.EXACT | npu_cases.WITH_MEANS)[name]()
    edge = npu_cases.converted(case)
    hlo_export.unpack(edge, tmp_path)
    for place in ("untraced", "max"):  # one for each bucket
        results = []
        for seed in (0, 1):
            key, feed = npu_cases.with_junk(edge, case.inputs_at(place), seed)
            path = tmp_path / f"{key}.tflite"
            interpreter = micro.Interpreter.from_file(path, arena_size=1 << 22)
            for number, array in enumerate(feed.values()):
                interpreter.set_input(array, number)
            interpreter.invoke()
            results.append(interpreter.get_output(0).astype(int))
        assert np.array_equal(*results)
        # The two runtimes round differently, and norms magnify that.
        assert np.abs(results[0] - Interpreter(str(path)).get_signature_runner()(**feed)["output"]).mean() < 2
        assert_wholly_on_the_npu(path)
