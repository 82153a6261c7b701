"""The tasks on pictures, with models and transforms that need no library. tests/vision has the libraries'."""

import base64
import io
import json

import numpy as np
import pytest
import soundfile
import torch
import torch.nn.functional as F
from ai_edge_litert.interpreter import Interpreter
from PIL import Image
from torch import nn
from torch.export import Dim

import hlo_export
from hlo_export.tasks import media
from tests.harness import bare_litert
from tests.hlo_export.test_cli import own_environment, run  # noqa: F401

LABELS = [f"class {letter}" for letter in "abcdefghijklmnopqr"]
PIXELS = np.asarray(
    Image.fromarray(np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)).resize((90, 60))
)


def scaled(image):
    return image / 255


def shrunk(image):
    return F.interpolate(scaled(image)[None], (12, 16), mode="bilinear")[0]


def colours():
    torch.manual_seed(1)
    layer = nn.Conv2d(3, len(LABELS), 1)
    layer.bias.data = -layer.weight.data.flatten(1).sum(1) / 2
    return layer.eval()


def classifier():
    return nn.Sequential(colours(), nn.MaxPool2d((12, 16)), nn.Flatten()).eval()


class TwoBoxes(nn.Module):
    def forward(self, images):
        _, height, width = images[0].shape
        boxes = torch.tensor([[0.25, 0.5, 0.75, 0.875], [0, 0, 0.5, 0.5]]) * torch.tensor([width, height] * 2)
        scores = images[0].amax().clamp(max=0.5) * torch.tensor([1.5, 0.5])
        return [{"boxes": boxes, "scores": scores, "labels": torch.tensor([4, 1])}]


def converted(model, task, processor, target="cpu", **options):
    program = hlo_export.export_for_task(
        model, task, processor=processor, labels=LABELS, target=target, **options
    )
    return hlo_export.to_tflite(program, target=target)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    Image.fromarray(PIXELS).save(folder / "photo.png")
    program = hlo_export.export_for_task(
        classifier(), "image-classification", processor=shrunk, labels=LABELS, height=(8, 99)
    )
    program.save(folder / "net")
    run("convert", folder / "net", "-o", folder / "net.tflite", "--channels-last")
    return folder


def test_a_classifier_answers_for_a_picture_of_any_size(folder):
    assert Interpreter(str(folder / "net.tflite")).get_input_details()[0]["shape"].tolist() == [1, 12, 16, 3]
    scores = classifier()(shrunk(torch.tensor(PIXELS).permute(2, 0, 1))[None])[0].softmax(0).detach()
    wanted = [
        {"label": LABELS[i], "score": pytest.approx(scores[i].item(), abs=1e-5)}
        for i in scores.topk(5).indices
    ]
    assert json.loads(run("run", folder / "net.tflite", folder / "photo.png", "--json")) == wanted
    assert hlo_export.predict(folder / "net", PIXELS) == wanted
    assert hlo_export.predict(folder / "net.tflite", Image.fromarray(PIXELS), top_k=2) == wanted[:2]


def test_a_picture_outside_the_range_is_named(folder, tmp_path):
    Image.new("RGB", (20, 100)).save(tmp_path / "tall.png")
    assert "tall.png is 20 pixels wide and 100 high" in run(
        "run", folder / "net.tflite", tmp_path / "tall.png", status=1
    )


def test_pictures_are_read_as_a_viewer_shows_them(tmp_path):
    picture, grey, turned = Image.fromarray(PIXELS), PIXELS[..., :1].repeat(3, 2), Image.Exif()
    turned[0x0112] = 6
    picture.transpose(Image.Transpose.ROTATE_90).save(
        tmp_path / "phone.JPG", exif=turned, quality=100, subsampling=0
    )
    picture.convert("RGBA").save(tmp_path / "alpha.png")
    picture.convert("CMYK").save(tmp_path / "print.tif")
    picture.save(tmp_path / "no suffix", "WEBP", lossless=True)
    Image.fromarray(grey).convert("LA").save(tmp_path / "grey.PNG")
    Image.fromarray(grey).convert("L").convert("P").save(
        tmp_path / "grey palette.png", transparency=bytes(range(256))
    )
    Image.fromarray(grey[..., 0] * np.uint16(257)).save(tmp_path / "grey 16.png")
    for path in tmp_path.iterdir():
        wanted = grey if "grey" in path.name else PIXELS
        np.testing.assert_allclose(media.picture(path).astype(int), wanted, atol=4, err_msg=path.name)


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_a_damaged_picture_is_named(folder, tmp_path, suffix):
    Image.fromarray(PIXELS).save(path := tmp_path / f"broken{suffix}")
    whole = path.read_bytes()
    changed = [whole[:-99] + bytes([whole[-99] ^ 1]) + whole[-98:]] * (suffix == ".png")
    for damaged in (b"", b"some text", whole[:30], whole[:-99], *changed):
        path.write_bytes(damaged)
        assert f"{path} is " in run("run", folder / "net.tflite", path, status=1)


def test_a_folder_of_pictures_calibrates(folder, tmp_path):
    (photos := tmp_path / "photos" / "cats").mkdir(parents=True)
    command = [
        "convert",
        folder / "net",
        "-o",
        tmp_path / "small.tflite",
        "--quantize",
        "int8",
        "--sample",
        photos.parent,
    ]
    for name in ("notes.md", "._one.png"):
        (photos / name).write_text("no picture")
    assert "holds no samples" in run(*command, status=1)
    Image.fromarray(PIXELS).save(photos / "one.png")
    Image.fromarray(PIXELS[:20]).save(photos / "two.JPEG")
    assert "on the samples" in run(*command)
    got, wanted = (
        hlo_export.predict(path, PIXELS)[0] for path in (tmp_path / "small.tflite", folder / "net")
    )
    assert got == {**wanted, "score": pytest.approx(wanted["score"], abs=0.02)}


def test_boxes_are_in_the_pictures_pixels_and_are_drawn(folder, tmp_path):
    converted(TwoBoxes().eval(), "object-detection", scaled, threshold=0.2).save(
        net := tmp_path / "net.tflite"
    )
    flags = ["--json", "--threshold", 0.5, "-o", tmp_path / "out.PNG"]
    box = {"xmin": 22, "ymin": 30, "xmax": 67, "ymax": 52}
    assert json.loads(run("run", net, folder / "photo.png", *flags)) == [
        {"score": 0.75, "label": "class e", "box": box}
    ]
    is_drawn = (np.asarray(Image.open(tmp_path / "out.PNG")) != PIXELS).any(2)
    assert is_drawn[52, 22:68].all() and not is_drawn[53:].any() and not is_drawn[32:50, 24:66].any()
    assert len(hlo_export.predict(net, PIXELS)) == 2 and hlo_export.predict(net, 0 * PIXELS) == []
    assert "--threshold 0.1" in run("run", net, folder / "photo.png", "--threshold", 0.1, status=1)
    assert "also an input" in run("run", net, folder / "photo.png", "-o", folder / "photo.png", status=1)


def test_a_mask_has_the_pictures_size(folder, tmp_path):
    converted(colours(), "image-segmentation", shrunk).save(net := tmp_path / "net.tflite")
    scores = colours()(shrunk(torch.tensor(PIXELS).permute(2, 0, 1))[None])
    wanted = F.interpolate(scores, PIXELS.shape[:2], mode="bilinear")[0].argmax(0).numpy()
    found = json.loads(run("run", net, folder / "photo.png", "--json", "-o", tmp_path / "out.jpg"))
    assert [each["label"] for each in found] == [LABELS[i] for i in np.unique(wanted)] and wanted.max() >= 8
    for each in found:
        mask = np.asarray(Image.open(io.BytesIO(base64.b64decode(each["mask"]))))
        assert np.mean(mask != 255 * (wanted == LABELS.index(each["label"]))) < 1e-3
    assert Image.open(tmp_path / "out.jpg").size == (90, 60)


def test_a_file_for_mediapipe_is_static_and_has_the_standard_metadata(folder, tmp_path):
    edge = converted(TwoBoxes().eval(), "object-detection", scaled, "mediapipe", height=32, width=48)
    edge.save(net := tmp_path / "net.tflite")
    model = bare_litert.tables(net)
    (entry,) = (each for each in model.metadata if each.name == b"TFLITE_METADATA")
    assert bytes(model.buffers[entry.buffer].data[4:8]) == b"M001" and "labels.txt" in edge.files
    assert [spec.shape for spec in edge.signature.outputs] == [(1, 100, 4), (1, 100), (1, 100), (1,)]
    assert hlo_export.predict(net, PIXELS)[0]["box"] == {"xmin": 22, "ymin": 30, "xmax": 67, "ymax": 52}
    assert "with --task and --target" in run(
        "convert", folder / "net", "-o", net, "--target", "mediapipe", status=1
    )


def test_a_plain_artifact_takes_bytes_of_a_picture_and_samples_of_a_sound(folder, tmp_path):
    def saved(name, example):
        shapes = ({1: Dim("n", min=1, max=999)},)
        program = hlo_export.export_to_stablehlo(lambda x: x + 0, (example,), dynamic_shapes=shapes)
        hlo_export.to_tflite(program).save(tmp_path / name)
        return tmp_path / name

    sees, hears = saved("sees.tflite", torch.tensor(PIXELS)[None]), saved("hears.tflite", torch.ones(1, 9))
    assert list(json.loads(run("run", sees, folder / "photo.png", "--json")).values()) == [[PIXELS.tolist()]]
    assert "export it with --task" in run("run", hears, folder / "photo.png", status=1)
    soundfile.write(sound := tmp_path / "hum.WAV", np.tile([0.5, 0.25], (400, 1)), 8000)
    run("run", hears, sound, "--rate", 16000, "-o", tmp_path / "out.npy")
    samples = np.load(tmp_path / "out.npy")
    assert samples.shape == (1, 800) and samples[0, 400] == pytest.approx(0.375, abs=1e-3)
    assert "its own 8000 Hz" in run("run", hears, sound)
    sound.write_bytes(sound.read_bytes()[:999])
    assert f"{sound} is cut short" in run("run", hears, sound, status=1)
    sound.write_bytes(sound.read_bytes()[:20])
    assert f"{sound} is not a readable sound file" in run("run", hears, sound, status=1)


def test_a_file_from_shapes_opens_with_a_batch_of_one(tmp_path):
    flags = ["--shape", "input=batch,3,12,16", "--dim", "batch=1:8", "--verify"]
    run("export", f"{__file__}:classifier", "-o", tmp_path / "net.tflite", *flags)
    assert Interpreter(str(tmp_path / "net.tflite")).get_input_details()[0]["shape"].tolist() == [
        1,
        3,
        12,
        16,
    ]
