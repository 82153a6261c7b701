"""The models that every runtime gets. Each is measured at its usual size."""

from dataclasses import replace

import torch
import torchvision
from torch import nn
from ultralytics.nn.tasks import DetectionModel

from benchmarks.models import ALL_WORKLOADS, FirstOutput, image_axes


def _with_statistics(model: nn.Module) -> nn.Module:
    """Without fitted batch norms, random weights give an output that hardly depends on the input."""
    torch.optim.swa_utils.update_bn([torch.randn(8, 3, 128, 128)], model)
    return model


class _Images(nn.Module):
    """Takes its input as `*tensors`, as the other workloads do."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.model(*tensors)


def _mobilenet() -> nn.Module:
    return _Images(_with_statistics(torchvision.models.mobilenet_v2()))


def _yolo() -> nn.Module:
    model = _with_statistics(DetectionModel("yolo11n.yaml", verbose=False))
    return FirstOutput(model.eval().fuse(verbose=False), ("x",))


_RESNET = ALL_WORKLOADS["ResNet-18"]
MODELS = {
    "ResNet-18": _RESNET,
    "MobileNetV2": replace(_RESNET, build=_mobilenet),
    "YOLO11n": replace(_RESNET, build=_yolo, dynamic_shapes=image_axes(32, 2, 40), usual=(1, 640, 640)),
    "MiniLM": ALL_WORKLOADS["MiniLM"],
    "DINOv2-small": ALL_WORKLOADS["DINOv2-small"],
}
