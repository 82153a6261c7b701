"""SuperPoint and LightGlue, whose counts of keypoints depend on the image."""

import pytest
import torch
import transformers as hf
from torch.export import Dim

import hlo_export

SIDES = Dim("height", min=32, max=256), Dim("width", min=32, max=256)
DETECTOR = {
    "encoder_hidden_sizes": [8, 8, 16, 16],
    "decoder_hidden_size": 16,
    "descriptor_decoder_dim": 32,
    "initializer_range": 0.2,
}


def assert_agree(model, converted, shapes):
    for shape in shapes:
        images = torch.rand(shape)
        with torch.no_grad():
            wanted = model(images)
        assert wanted.mask.sum() > 4
        torch.testing.assert_close(dict(converted(images)), dict(wanted), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("most", [-1, 12])
def test_superpoint(most):
    torch.manual_seed(0)
    model = hf.SuperPointForKeypointDetection(hf.SuperPointConfig(**DETECTOR, max_keypoints=most)).eval()
    shapes = ({0: Dim("batch", min=1, max=3), 2: SIDES[0], 3: SIDES[1]},)
    program = hlo_export.export_to_stablehlo(model, (torch.rand(2, 3, 48, 64),), dynamic_shapes=shapes)
    assert_agree(model, hlo_export.to_tflite(program), [(1, 3, 32, 32), (3, 3, 75, 50)])


@pytest.mark.slow
@pytest.mark.parametrize("confidence", [0.01, 0.95], ids=["stops early", "runs every layer"])
def test_lightglue_on_a_pair(confidence):
    torch.manual_seed(0)
    config = hf.LightGlueConfig(
        keypoint_detector_config={"model_type": "superpoint", **DETECTOR},
        descriptor_dim=32,
        num_hidden_layers=3,
        num_attention_heads=2,
        filter_threshold=0.0,
        depth_confidence=confidence,
        initializer_range=0.2,
    )
    model = hf.LightGlueForKeypointMatching(config).eval()
    shapes = ({3: SIDES[0], 4: SIDES[1]},)
    with pytest.warns(hlo_export.SizeLimitWarning) as told:
        program = hlo_export.export_to_stablehlo(model, (torch.rand(1, 2, 3, 48, 64),), dynamic_shapes=shapes)
    assert all("no keypoints" in str(each.message) for each in told)  # where its result has another dtype
    assert_agree(model, hlo_export.to_tflite(program), [(1, 2, 3, 32, 32), (1, 2, 3, 75, 50)])
