"""Buckets of the target "integer"."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from click.testing import CliRunner
from torch import nn
from torch.export import Dim

from hlo_export import ExportError, LoweringError, ShapeError, TFLiteModel, to_tflite
from hlo_export.cli import main
from hlo_export.conversion import targets
from tests.harness import Case, f32
from tests.harness.integer_cases import relative_error
from tests.harness.npu_cases import (
    EXACT,
    IMAGE,
    LENGTH,
    PARTLY_ON_CPU,
    WITH_MEANS,
    converted,
    points,
    with_junk,
)

CASES = EXACT | WITH_MEANS | PARTLY_ON_CPU


def _on_builtin_kernels(edge, key, feed):
    kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=edge.file.contents()[:], experimental_op_resolver_type=kernels)
    return interpreter.get_signature_runner(key)(**feed)["output"]


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", CASES)
def test_padding_changes_no_integer(name, monkeypatch):
    torch.manual_seed(0)
    case = CASES[name]()
    edge = converted(case)
    monkeypatch.setitem(targets.TARGETS, "integer", replace(targets.INTEGER, pad_quantized=None))
    unpadded = converted(case)
    for dims in points(case):
        inputs = case.inputs_at(dims)
        wanted = _on_builtin_kernels(unpadded, "serving_default", unpadded.feed(inputs))
        got, again = (_on_builtin_kernels(edge, *with_junk(edge, inputs, seed)) for seed in (0, 1))
        assert np.array_equal(got, again)
        gaps = np.abs(got[tuple(map(slice, wanted.shape))].astype(int) - wanted)
        assert gaps.max() <= (name in WITH_MEANS)
        assert relative_error(edge(*inputs), case.module(*inputs)) < 0.2


@pytest.mark.parametrize("name", ["strided", "classifier"])
def test_int16(name):
    case = CASES[name]()
    edge = converted(case, "int16")
    for inputs in map(case.inputs_at, points(case)):
        assert relative_error(edge(*inputs), case.module(*inputs)) < 0.02


def test_a_bucket_gives_what_a_static_file_does():
    case = EXACT["strided"]()
    program, inputs = case.export(), case.inputs_at("untraced")
    options = {"target": "integer", "quantize": "int8", "samples": [inputs]}
    edge = to_tflite(program, buckets={"height": [12], "width": [12]}, **options)
    assert len(edge.report().buckets) == 4
    assert torch.equal(edge(*inputs), to_tflite(program.refine(*inputs), **options)(*inputs))
    assert not to_tflite(program, **options).report().buckets  # it needs none


class _Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Conv1d(2, 2, 3)
        self.register_buffer("tail", torch.zeros(1, 2, 2))

    def forward(self, chunk):
        joined = torch.cat([self.tail, chunk], 2)
        self.tail.copy_(joined[..., -2:])
        return self.layer(joined)


def test_state_is_taken_from_the_true_end():
    case = Case(_Stream().requires_grad_(False), f32(1, 2, LENGTH))
    edge = converted(case)
    for inputs in map(case.inputs_at, points(case)):
        assert relative_error(edge(*inputs), case.module(*inputs)) < 0.05


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.flatten(2), "joined or merged"),
        (lambda x: x.flip(2), "REVERSE_V2"),
        (lambda x: x[:, :, x.shape[2] // 2 :], "position that depends on sizes"),
        (lambda x: nn.functional.interpolate(x, size=(7, 7)), "whole factor"),
        (lambda x: x.reshape(1, 3, x.shape[3], x.shape[2]), "mix the padding"),
    ],
)
def test_what_padding_would_change_is_refused(function, reason):
    with pytest.raises(LoweringError, match=rf"(?s){reason}.*test_npu.py.*fix: "):
        converted(Case(function, IMAGE))


@pytest.mark.parametrize(
    ("most", "name", "reason"), [(40_000, "n", "int16"), (None, "n", "no max"), (9, "m", "no Dim")]
)
def test_bad_ranges_and_names(most, name, reason):
    program = Case(nn.Conv1d(1, 1, 3, padding=1), f32(1, 1, Dim("n", min=3, max=most))).export()
    with pytest.raises(ExportError, match=reason):
        to_tflite(
            program, target="integer", quantize="int8", samples=[torch.randn(1, 1, 5)], buckets={name: [4]}
        )


def test_the_commands(tmp_path):
    def command(*words):
        result = CliRunner().invoke(main, list(map(str, words)))
        assert result.exit_code == 0, result.output

    case = EXACT["signal"]()
    case.export().save(tmp_path / "net")
    (x,) = case.inputs_at({"length": 9})
    np.save(tmp_path / "x.npy", x)
    file = tmp_path / "net.tflite"
    flags = "--target=integer", "--quantize=int8", "--bucket=length=16", "--verify"
    command("convert", tmp_path / "net", "-o", file, "--sample", tmp_path / "x.npy", *flags)
    command("profile", file, "--runs=1")
    command("unpack", file, "-o", tmp_path / "parts")

    edge = TFLiteModel.load(file)
    buckets = json.loads((tmp_path / "parts/buckets.json").read_text())["signatures"][0]["buckets"]
    assert [each["sizes"] for each in buckets] == [[16], [40]]
    key, feed = with_junk(edge, [x])
    alone = Interpreter(str(tmp_path / "parts" / f"{key}.tflite")).get_signature_runner()(**feed)["output"]
    assert np.array_equal(alone, Interpreter(str(file)).get_signature_runner(key)(**feed)["output"])
    with pytest.raises(ShapeError):
        edge(torch.randn(1, 41, 4))
