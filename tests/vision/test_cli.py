import shlex

import numpy as np
import pytest

import hlo_export
from tests.hlo_export.test_cli import own_environment, run  # noqa: F401

pytest.importorskip("torchvision")


@pytest.mark.parametrize("source", ["torchvision:squeezenet1_1", " timm : MobileNetV3_Small_050"])
def test_the_suggested_command_gives_a_quantised_channels_last_file(source, tmp_path):
    path = tmp_path / "a net.tflite"
    flags = ["--weights", "None", "--quantize", "weight_only_int8", "--channels-last"]
    command = shlex.split(run("export", source, "-o", path, *flags, status=1).splitlines()[-1])
    assert "x=batch,3,height,width" in command
    assert "weight_only_int8" in run(*command[1:])
    assert hlo_export.TFLiteModel.load(path).run(np.zeros((2, 70, 99, 3), np.float32))[0].shape == (2, 1000)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("torchvision:resnet81", "try resnet18"),
        ("torchvision:resnet18 --weights coco", "try IMAGENET1K_V1, DEFAULT"),
        ("timm:resnet18.b9", "no resnet18 checkpoint 'b9'"),
        ("torchvision:quantized_resnet18", "export torchvision:resnet18"),
        ("timm:ssl_resnet18 --weights none", "x=batch,3,height,width"),
        ("timm:hf_hub:timm/resnet18.a1_in1k --weights a2", "can only be none"),
        ("torchvision:raft_small --weights none", "'image2=1,3,8*height,8*width'"),
        ("torchvision:vit_b_32 --weights none", "x=batch,3,224,224"),
        ("torchvision:ssdlite320_mobilenet_v3_large --weights none", "images=1,3,height,width"),
        ("torchvision:models.squeezenet1_1", "x=batch,3,height,width"),
    ],
)
def test_messages(arguments, message, tmp_path):
    assert message in run("export", *arguments.split(), "-o", tmp_path / "net", status=1)
