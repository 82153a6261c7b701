"""Outputs that mix ranges, in every mode: they stay right, or the conversion or `verify` says so."""

import json
import math

import pytest
import torch
from ai_edge_litert.interpreter import Interpreter
from torch import nn
from torch.export import Dim

from hlo_export import ExportError, TFLiteModel, VerificationError, export_to_stablehlo, to_tflite, verify
from hlo_export.conversion import meter
from tests.harness.integer_cases import relative_error


class Detector(nn.Module):
    """Corners in pixels and probabilities share one output, whose axis 1 has the channels."""

    def __init__(self, finish=lambda boxes, scores: torch.cat([boxes, scores], 1).flatten(2)):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 16, 4, stride=4), nn.ReLU())
        self.boxes, self.scores, self.finish = nn.Conv2d(16, 4, 1), nn.Conv2d(16, 3, 1), finish
        self.eval().requires_grad_(False)

    def forward(self, image):
        features = self.body(image)
        return self.finish(
            self.boxes(features).mul(4).sigmoid() * 640, self.scores(features).mul(8).sigmoid()
        )


def levels(boxes, scores):
    rows = [torch.cat([boxes[..., ::step], scores[..., ::step]], 1).flatten(2).mT for step in (1, 2)]
    return torch.cat(rows, 1).mT


def confident(boxes, scores):
    rows = torch.cat([boxes, scores], 1).flatten(2)[0].T
    return rows[rows[:, 4:].amax(1) > scores.amax(1).mean()]


@pytest.fixture
def pictures():
    torch.manual_seed(0)
    return [torch.rand(1, 3, 32, 32) for _ in range(8)]


def test_scores_survive_beside_boxes_at_any_size(pictures):
    sides = {2: 4 * Dim("rows", min=2, max=16), 3: 4 * Dim("columns", min=2, max=16)}
    program = export_to_stablehlo(model := Detector(), (pictures[0],), dynamic_shapes=(sides,))
    edge, x = to_tflite(program, quantize="int8", samples=pictures, verify=True), torch.rand(1, 3, 20, 48)
    assert relative_error(edge(x)[:, 4:], model(x)[:, 4:]) < 0.03 and not edge.quantization.spared
    assert edge.verification.rows[0].inputs == "the samples" and edge.verification.ok


def test_the_search_finds_a_layer_whose_channels_differ_in_range(pictures):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 5, 1)).eval().requires_grad_(False)
    model[2].weight[:4] *= 500
    edge = to_tflite(export_to_stablehlo(model, (pictures[0],)), quantize="int8", samples=pictures)
    assert [layer.name for layer in edge.quantization.spared] == ["2"]
    assert relative_error(edge(pictures[0])[:, 4], model(pictures[0])[:, 4]) < 0.05


def test_detections_are_counted(pictures):
    program = export_to_stablehlo(Detector(confident), (pictures[0],))
    edge = to_tflite(program, quantize="int8", samples=pictures, verify=True)
    assert edge.quantization.outputs[0].found >= 0.95 and "results found again" in str(edge.report())


@pytest.mark.parametrize("options", [{"target": "integer"}, {"integer_io": "uint8"}], ids=str)
@pytest.mark.parametrize("finish", [(), (levels,)], ids=["one level", "two levels"])
def test_an_integer_output_is_split(finish, options, pictures, tmp_path):
    program = export_to_stablehlo(model := Detector(*finish), (x := pictures[0],))
    to_tflite(program, quantize="int8", samples=pictures, verify=True, **options).save(tmp_path / "a.tflite")
    ports = Interpreter(str(tmp_path / "a.tflite")).get_signature_list()["serving_default"]
    assert ports["outputs"] == ["output_part0", "output_part1"]
    got = TFLiteModel.load(tmp_path / "a.tflite")(x)
    assert relative_error(got, model(x)) < 0.03 and relative_error(got[:, 4:], model(x)[:, 4:]) < 0.03


def test_one_that_cannot_be_split_is_refused(pictures):
    model = Detector(lambda boxes, scores: torch.cat([boxes, scores], 1).flatten(2).flip(2))
    with pytest.raises(ExportError, match=r"(?s)very different ranges.*output\[:, 4:7\].*fix: return"):
        to_tflite(
            export_to_stablehlo(model, (pictures[0],)), target="integer", quantize="int8", samples=pictures
        )


def test_a_lost_output_is_an_error_without_verify(pictures):
    program = export_to_stablehlo(Detector(), (pictures[0],))
    with pytest.raises(VerificationError, match=r"loses an output on the export's example.*1 in \[:, 4:7\]"):
        to_tflite(program, integer_io={"output": ("uint8", 2.5, 0)})


def with_outliers():
    """One weight in each row of the second layer takes most of int4's range, and its input is always 0."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(3))).eval().requires_grad_(False)
    model[0].weight[0] = 0
    model[1].weight[:, 0] = 0.6
    return model, torch.randn(32, 64)


def test_verify_refuses_what_a_user_would_not_accept(tmp_path):
    model, x = with_outliers()
    edge = to_tflite(export_to_stablehlo(model, (x,)), quantize="weight_only_int4")
    assert 0.25 < edge.quantization.error < 0.5
    with pytest.raises(
        VerificationError, match=r"(?s)on the example.*more than 25%.*shares: 1 \(.*keep_float"
    ):
        verify(edge)
    assert verify(edge, tolerance=0.6).ok
    edge.save(tmp_path / "a.tflite")
    with pytest.raises(VerificationError, match="on the example"):
        verify(tmp_path / "a.tflite", model, (x,))


@pytest.mark.parametrize(
    "options",
    [
        *({"quantize": mode} for mode in ("dynamic_int8", "weight_only_int8", "int8", "int16")),
        {"quantize": "int8", "target": "integer"},
        {"quantize": "dynamic_int8", "target": "gpu"},
    ],
    ids=str,
)
def test_the_report_has_the_layers_shares(options):
    model, x = with_outliers()
    model[1].weight[:, 0] = 1.2
    report = to_tflite(export_to_stablehlo(model, (x,)), samples=[x], **options).report()
    worst, *others = report.quantization.layers
    assert worst.name == "1" and {each.name for each in others} == {"0", "2"}
    assert worst.error == pytest.approx(report.quantization.error, rel=0.25) and others[-1].error > 0
    assert "layers' shares: 1 (" in str(report)
    assert json.loads(json.dumps(report.to_json()))["quantization"]["layers"][0]["name"] == "1"


def test_a_loop_has_a_share():
    lstm, x = nn.LSTM(32, 32).eval().requires_grad_(False), torch.randn(5, 2, 32)
    program = export_to_stablehlo(lstm, (x,), dynamic_shapes=({0: Dim("steps", min=1, max=9)},))
    layers = to_tflite(program, quantize="dynamic_int8").quantization.layers
    assert len(layers) == 2 and all(0 < layer.error < 0.05 for layer in layers)


def test_a_large_model_is_searched_in_groups(monkeypatch):
    monkeypatch.setattr(meter, "_MOST_WORK", 1)
    torch.manual_seed(0)
    layers = [nn.Linear(16, 16, bias=False) for _ in range(40)]
    model, x = nn.Sequential(*layers).eval().requires_grad_(False), torch.randn(8, 16)
    for layer in layers:
        nn.init.orthogonal_(layer.weight)
    layers[26].weight[0] = 0
    layers[27].weight[:, 0] = 8
    shares = to_tflite(export_to_stablehlo(model, (x,)), quantize="weight_only_int8").quantization.layers
    assert len(shares) == 40 and shares[0].name == "27" and shares[0].error > 3 * shares[1].error


def test_with_samples_dynamic_ranges_spare_a_small_layer():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 256)).eval().requires_grad_(False)
    model[0].weight[:, 0] = 0
    x = torch.randn(32, 4) * torch.tensor([300, 1, 1, 1])
    program = export_to_stablehlo(model, (x,))
    assert to_tflite(program, quantize="dynamic_int8").quantization.error > 0.1
    outcome = to_tflite(program, quantize="dynamic_int8", samples=[x]).quantization
    assert [(each.name, each.mode) for each in outcome.spared] == [("0", "float")] and outcome.error < 0.02


@pytest.mark.parametrize("mode", ["dynamic_int4", "weight_only_int4", "float16"])
def test_the_shares_add_up_to_the_error_of_the_file(mode):
    model, x = with_outliers()
    outcome = to_tflite(export_to_stablehlo(model, (x,)), quantize=mode, samples=[x]).quantization
    assert math.hypot(*(layer.error for layer in outcome.layers)) == pytest.approx(outcome.error, rel=0.25)
