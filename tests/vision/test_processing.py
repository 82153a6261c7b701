"""The libraries' own pre- and post-processing, on a camera's frame of any size."""

import random
import types

import pytest
import torch
from torch.export import Dim

import hlo_export
from hlo_export.capture.substitutes import aspect_ratio, swapping
from tests.harness import Case, check, f32, u8

torchvision = pytest.importorskip("torchvision")
transformers = pytest.importorskip("transformers")
timm = pytest.importorskip("timm")
v1, v2 = torchvision.transforms, pytest.importorskip("torchvision.transforms.v2")
pytestmark = pytest.mark.filterwarnings("error::hlo_export.SizeLimitWarning")

HEIGHT, WIDTH = Dim("h", min=64, max=4096), Dim("w", min=64, max=4096)
FRAME = u8(HEIGHT, WIDTH, 3, high=256)
SIDES = (64, 64), (480, 640), (256, 301), (301, 224), (64, 4096), (1171, 300)
PLACES = [{"h": h, "w": w} for h, w in SIDES]
ONE_LEVEL = 0.02  # of a byte, after ImageNet's normalisation


def transform(apply, atol=1e-5):
    return Case(lambda frame: apply(frame.permute(2, 0, 1)), FRAME, atol=atol)


def processor(name, **options):
    process = getattr(transformers, f"{name}ImageProcessor")(**options)
    return Case(lambda frame: process(frame, return_tensors="pt")["pixel_values"], FRAME, atol=1e-5)


def timm_transform(size=224):
    apply = timm.data.create_transform(size, interpolation="bicubic", crop_pct=0.95)
    return transform(lambda image: apply(image / 255), atol=1e-4)


CASES = {
    "preset": lambda: transform(torchvision.models.ResNet18_Weights.DEFAULT.transforms(), ONE_LEVEL),
    "v1-crop": lambda: transform(v1.CenterCrop(224)),
    "v2-longest-side": lambda: transform(v2.Resize(100, max_size=150)),
    "v2-image": lambda: transform(
        v2.Compose([v2.ToImage(), v2.Resize(256), v2.CenterCrop(224), v2.ToPureTensor()])
    ),
    "timm": timm_transform,
    "timm-oblong": lambda: timm_transform((3, 256, 192)),
    "convnext": lambda: processor("ConvNext", size={"shortest_edge": 224}),
    **{name: lambda name=name: processor(name) for name in "CLIP DeiT Detr DPT Segformer ViT Yolos".split()},
}


@pytest.mark.parametrize("build", CASES.values(), ids=list(CASES))
def test_a_frame_is_prepared_as_in_pytorch(build):
    check(build(), "tflite", PLACES)


@pytest.mark.parametrize("name", ["preset", "v1-crop", "timm", "CLIP", "DeiT"])
def test_a_crop_to_224_has_the_size_224(name):
    assert tuple(CASES[name]().export().signature.outputs[0].shape[-2:]) == (224, 224)


def test_each_image_is_transformed_but_only_the_first_plain_tensor():
    def both(frame):
        plain, resize = frame.permute(2, 0, 1), v2.Resize((8, 8))
        images = resize(v2.ToImage()(plain), v2.ToImage()(plain).clone())
        return [x.as_subclass(torch.Tensor) for x in (*images, *resize(plain, plain + 1))]

    check(Case(both, FRAME), "tflite", PLACES[:2])


def test_another_class_of_tensor_is_refused():
    with pytest.raises(hlo_export.ExportError, match="of the class Mask"):
        transform(torchvision.tv_tensors.Mask).export()


@pytest.mark.parametrize(("size", "most"), [(800, 1333), (512, 864), (480, 800), (600, 600), (300, None)])
def test_the_substitutes_give_the_sizes_of_transformers(size, most):
    detr = transformers.image_transforms.get_size_with_aspect_ratio
    yolos = pytest.importorskip("transformers.models.yolos.image_processing_yolos")
    functions = {each.function for each in swapping.optional_substitutes()}
    assert {aspect_ratio.size_with_aspect_ratio, aspect_ratio.size_for_yolos} <= functions
    draw = random.Random(size).randint
    near = [(draw(size - 40, size + 2), (most or size) + draw(-2, 2)) for _ in range(300)]
    for sides in [(draw(16, 4096), draw(16, 4096)) for _ in range(1500)] + near + [s[::-1] for s in near]:
        assert aspect_ratio.size_with_aspect_ratio(sides, size, most) == detr(sides, size, most)
        assert aspect_ratio.size_for_yolos(sides, size, most) == yolos.get_size_with_aspect_ratio_yolos(
            sides, size, most
        )


def test_boxes_come_back_in_the_pixels_of_the_frame():
    finish = transformers.DetrImageProcessor().post_process_object_detection

    def detect(frame, logits, boxes):
        outputs = types.SimpleNamespace(logits=logits, pred_boxes=boxes)
        return list(finish(outputs, target_sizes=[frame.shape[:2]])[0].values())

    check(Case(detect, FRAME, f32(1, 30, 3), f32(1, 30, 4, low=0), atol=1e-3), "tflite", PLACES[:3])


def test_a_mask_comes_back_at_the_size_of_the_frame():
    finish = transformers.SegformerImageProcessor().post_process_semantic_segmentation

    def segment(frame, logits):
        return finish(types.SimpleNamespace(logits=logits), target_sizes=[frame.shape[:2]])

    check(Case(segment, FRAME, f32(1, 3, 8, 8)), "tflite", [PLACES[0], PLACES[2]])


def test_a_list_of_segments_is_refused_at_once():
    finish = transformers.DetrImageProcessor().post_process_instance_segmentation

    def segment(logits, masks):
        return finish(types.SimpleNamespace(logits=logits * 9, pred_masks=masks))[0]["segmentation"]

    with pytest.raises(hlo_export.ExportError, match="a dict for each segment"):
        Case(segment, f32(1, 20, 3), f32(1, 20, 8, 8)).export()
