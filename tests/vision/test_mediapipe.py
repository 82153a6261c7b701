"""Files for MediaPipe Tasks, in the `mediapipe` package itself."""

import numpy as np
import pytest
import transformers

import hlo_export
from tests.hlo_export.test_cli import own_environment, run  # noqa: F401
from tests.vision.checkpoints import picture, saved
from tests.vision.test_tasks import assert_same_boxes, assert_same_classes

mp = pytest.importorskip("mediapipe")
vision = mp.tasks.vision


def exported(name, folder, *flags):
    run("export", saved(name, folder / name), "-o", folder / "net.tflite", "--target", "mediapipe", *flags)
    return mp.tasks.BaseOptions(model_asset_path=str(folder / "net.tflite"))


def as_image(photo):
    return mp.Image(mp.ImageFormat.SRGB, np.array(photo))


@pytest.mark.parametrize("mode", [None, "dynamic_int8", "int8"])
def test_a_classifier(tmp_path, mode):
    (photo := picture(32, 32)).save(tmp_path / "photo.png")
    flags = ["--quantize", mode, "--sample", tmp_path / "photo.png"] if mode else []
    options = vision.ImageClassifierOptions(exported("vit", tmp_path, *flags))
    with vision.ImageClassifier.create_from_options(options) as classifier:
        found = classifier.classify(as_image(photo)).classifications[0].categories
        scaled = classifier.classify(as_image(wide := picture(20, 150))).classifications[0].categories
    wanted = transformers.pipeline("image-classification", str(tmp_path / "vit"))(photo, top_k=6)
    got = [{"label": each.category_name, "score": each.score} for each in found]
    assert_same_classes(got, wanted, 0.05 if mode else 1e-4)
    ours = hlo_export.predict(tmp_path / "net.tflite", wide, top_k=6)
    assert_same_classes(ours, [{"label": each.category_name, "score": each.score} for each in scaled], 0.02)
    assert "task: image-classification" in run("inspect", tmp_path / "net.tflite")


@pytest.mark.parametrize("name", ["detr", "rt-detr"])
def test_a_detector(tmp_path, name):
    options = vision.ObjectDetectorOptions(exported(name, tmp_path, "--threshold", 0.05))
    with vision.ObjectDetector.create_from_options(options) as detector:
        found = detector.detect(as_image(photo := picture(64, 64))).detections
    got = []
    for each in found:
        box = each.bounding_box
        corners = {"xmin": box.origin_x, "ymin": box.origin_y}
        corners |= {"xmax": box.origin_x + box.width, "ymax": box.origin_y + box.height}
        for category in each.categories:  # MediaPipe joins the detections that have one box
            got.append({"score": category.score, "label": category.category_name, "box": corners})
    wanted = transformers.pipeline("object-detection", str(tmp_path / name))(photo, threshold=0.05)
    assert_same_boxes(got, wanted)
    assert_same_boxes(hlo_export.predict(tmp_path / "net.tflite", photo), wanted)


def test_a_detector_with_loops_is_refused_at_export(tmp_path):
    source = ["torchvision:ssdlite320_mobilenet_v3_large", "--weights", "none"]
    message = run("export", *source, "-o", tmp_path / "net.tflite", "--target", "mediapipe", status=1)
    assert "no loop or branch" in message and "ssd.py" in message


def test_a_segmenter(tmp_path):
    options = vision.ImageSegmenterOptions(exported("segformer", tmp_path), output_category_mask=True)
    with vision.ImageSegmenter.create_from_options(options) as segmenter:
        mask = (
            segmenter.segment(as_image(photo := picture(64, 64))).category_mask.numpy_view().squeeze().copy()
        )
        labels = segmenter.labels
    wanted = transformers.pipeline("image-segmentation", str(tmp_path / "segformer"))(photo)
    assert len(wanted) > 1
    for each in wanted:
        assert np.mean((mask == labels.index(each["label"])) != (np.asarray(each["mask"]) > 0)) < 0.1
