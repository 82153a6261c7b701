"""Stock detectors in int8, with no edit. Their weights are random, so their scores are compared."""

import pytest
import torch

from hlo_export import export_to_stablehlo, to_tflite
from tests.harness.integer_cases import relative_error
from tests.vision.families import calibrated, pictures


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "integer"])
@torch.no_grad()
def test_yolo_keeps_its_scores(target):
    tasks = pytest.importorskip("ultralytics.nn.tasks")
    model = calibrated(tasks.DetectionModel("yolo11n.yaml", nc=3, verbose=False))
    head = model.model[-1]
    head.export, head.format = True, "onnx"
    for branch in head.cv3:  # at first they make every score tiny
        branch[-1].bias.zero_()
    x, *samples = pictures(9, 128, 128).split(1)
    program = export_to_stablehlo(model, (x,))
    edge = to_tflite(program, target=target, quantize="int8", samples=samples, verify=True)
    assert relative_error(edge(x)[:, 4:], model(x)[:, 4:]) < 0.05
    assert edge.file.size < 0.35 * edge.quantization.float_bytes
