"""The tasks on pictures, against transformers' pipelines and the other libraries' own recipes."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from ai_edge_litert.interpreter import Interpreter

import hlo_export
from tests.hlo_export.test_cli import own_environment, run  # noqa: F401
from tests.vision.checkpoints import CHECKPOINTS, picture, saved

torchvision, timm = pytest.importorskip("torchvision"), pytest.importorskip("timm")
SIZES = [(64, 64), (480, 640), (301, 97), (17, 40)]


def opening_shape(path):
    return Interpreter(str(path)).get_input_details()[0]["shape"].tolist()


def assert_same_classes(got, wanted, tolerance):
    scores = {each["label"]: each["score"] for each in wanted}
    assert {each["label"]: each["score"] for each in got} == pytest.approx(scores, abs=tolerance)


def assert_same_boxes(got, wanted):
    assert wanted and len(got) == len(wanted)
    for box in wanted:
        near = {"score": pytest.approx(box["score"], abs=0.01), "box": pytest.approx(box["box"], abs=2)}
        assert {**box, **near} in got


def assert_same_masks(got, wanted):
    masks = {each["label"]: np.asarray(each["mask"]) for each in got}
    for each in wanted:
        assert np.mean(masks.get(each["label"], 0) != np.asarray(each["mask"])) < 0.01


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_file_gives_what_the_pipeline_does(name, tmp_path):
    checkpoint, net = saved(name, tmp_path / name), tmp_path / "net.tflite"
    is_detector = "ObjectDetection" in CHECKPOINTS[name][0]
    run("export", checkpoint, "-o", net, *["--threshold", 0.01] * is_detector)
    edge = hlo_export.TFLiteModel.load(net)
    task = edge.signature.task.name
    assert not edge.signature.limits or name == "yolos"  # it scales a thin picture to no rows at all
    pipeline = transformers.pipeline(task, checkpoint)
    assert opening_shape(net) == [1, *[32 if task == "image-classification" else 64] * 2, 3]
    for photo in (picture(*size) for size in SIZES):
        if task == "image-classification":
            assert_same_classes(hlo_export.predict(edge, photo, top_k=6), pipeline(photo, top_k=6), 0.005)
        elif is_detector:
            assert_same_boxes(hlo_export.predict(edge, photo), pipeline(photo, threshold=0.01))
        else:
            assert_same_masks(hlo_export.predict(edge, photo), pipeline(photo, subtask="semantic"))


def test_a_timm_model_has_its_transform_and_imagenets_labels(tmp_path):
    torch.manual_seed(0)
    model = timm.create_model("test_resnet").eval()
    model.fc.weight.data *= 30
    edge = hlo_export.to_tflite(hlo_export.export_for_task(model))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    assert edge.signature.task.labels[652] == "military uniform"
    for photo in (picture(*size) for size in SIZES):
        wanted = model(transform(photo)[None]).softmax(1)
        torch.testing.assert_close(edge(np.array(photo)[None])["scores"], wanted, rtol=0.05, atol=1e-5)


def test_a_torchvision_classifier_exports_by_name(tmp_path):
    source, net = ["torchvision:squeezenet1_1", "--weights", "none"], tmp_path / "net.tflite"
    run(
        "export",
        *source,
        "-o",
        net,
        "--task",
        "image-classification",
        "--dim",
        "height=64:480",
        "--dim",
        "width=64:640",
    )
    picture(100, 300).save(tmp_path / "photo.jpg")
    labels = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.meta["categories"]
    assert json.loads(run("run", net, tmp_path / "photo.jpg", "--json"))[0]["label"] in labels
    assert opening_shape(net) == [1, 224, 224, 3]
    run("verify", net, *source)


def test_a_torchvision_segmenter_gives_a_mask_of_the_pictures_size():
    torch.manual_seed(0)
    models = torchvision.models.segmentation
    model, weights = (
        models.lraspp_mobilenet_v3_large(weights_backbone=None),
        models.LRASPP_MobileNet_V3_Large_Weights.DEFAULT,
    )
    preset, photo = weights.transforms(resize_size=64), picture(150, 200)
    pixels = preset(torchvision.transforms.functional.pil_to_tensor(photo))[None]
    for _ in range(99):  # so that the batch norms let the picture through
        model(pixels)
    edge = hlo_export.to_tflite(hlo_export.export_for_task(model.eval(), processor=preset))
    wanted = F.interpolate(model(pixels)["out"], (150, 200), mode="bilinear").argmax(1)
    assert len(wanted.unique()) > 1 and (edge(np.array(photo)[None])["mask"] != wanted).float().mean() < 0.02


def test_a_torchvision_detector_gives_its_own_boxes():
    torch.manual_seed(0)
    models = torchvision.models.detection
    weights = models.SSDLite320_MobileNet_V3_Large_Weights.DEFAULT
    model = models.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=3, detections_per_img=4)
    pixels = weights.transforms()(photo := picture(150, 200))
    for _ in range(99):
        model.backbone(torch.rand(2, 3, 64, 64))
    edge = hlo_export.to_tflite(hlo_export.export_for_task(model.eval(), processor=weights, threshold=0.1))
    (wanted,), got = model([pixels]), edge(np.array(photo)[None])
    torch.testing.assert_close(got["scores"], wanted["scores"], rtol=0, atol=1e-3)
    torch.testing.assert_close(got["boxes"][0], wanted["boxes"][0], rtol=0, atol=0.1)
    assert hlo_export.predict(edge, photo)[0]["label"] == weights.meta["categories"][wanted["labels"][0]]


def test_a_file_from_shapes_opens_at_the_checkpoints_size(tmp_path):
    flags = [
        "--shape",
        "pixel_values=batch,3,8*h,8*w",
        "--dim",
        "batch=1:4",
        "--dim",
        "h=2:20",
        "--dim",
        "w=2:20",
    ]
    run("export", saved("resnet", tmp_path / "resnet"), "-o", tmp_path / "net.tflite", *flags)
    assert opening_shape(tmp_path / "net.tflite") == [1, 3, 32, 32]


@pytest.mark.xfail(
    reason="timm's padding for crop_mode='border' takes only Pillow's images", raises=hlo_export.CaptureError
)
def test_a_timm_transform_may_add_a_border():
    transform = timm.data.create_transform(32, crop_mode="border", crop_pct=1.0)
    hlo_export.export_for_task(
        timm.create_model("test_resnet").eval(), processor=transform, height=40, width=60
    )
