"""The benchmarked models. The peers' environments import this too, so it must not import hlo_export."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

Size = tuple[int, ...]


@dataclass(frozen=True)
class Workload:
    build: Callable[[], nn.Module]
    make_inputs: Callable[..., tuple[torch.Tensor, ...]]
    dynamic_shapes: Any
    example: Size  # what the dynamic export sees; it is never timed
    small: Size
    usual: Size
    largest: Size

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.build().eval()

    def inputs(self, size: Size) -> tuple[torch.Tensor, ...]:
        torch.manual_seed(1)
        return self.make_inputs(*size)


class FirstOutput(nn.Module):
    """A `transformers` model that takes these inputs by position and returns one tensor."""

    def __init__(self, model: nn.Module, names: tuple[str, ...], **fixed: Any) -> None:
        super().__init__()
        self.model, self.names, self.fixed = model, names, fixed

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, tensors, strict=True)), **self.fixed)[0]


def _published(kind: str, checkpoint: str, names: tuple[str, ...], **fixed: Any) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        model = getattr(transformers, kind).from_pretrained(checkpoint, dtype=torch.float32)
        return FirstOutput(model, names, **fixed)

    return build


class OneToken(nn.Module):
    def __init__(self, model: nn.Module, token: int) -> None:
        super().__init__()
        self.model, self.token = model, token

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.model(*tensors)[:, self.token]


def _one_token(whole: Workload, token: int) -> Workload:
    return replace(whole, build=lambda: OneToken(whole.build(), token))


def _resnet18() -> nn.Module:
    """With random weights."""
    import transformers

    widths = [64, 128, 256, 512]
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=widths, num_labels=1000
    )
    return FirstOutput(transformers.ResNetForImageClassification(config), _PIXELS)


class Stack(nn.Module):
    """Six 3x3 convolutions of 96 channels between a first and a last one, as in a denoiser."""

    def __init__(self) -> None:
        super().__init__()
        hidden = (
            layer for inputs in (3, *[96] * 6) for layer in (nn.Conv2d(inputs, 96, 3, padding=1), nn.ReLU())
        )
        self.layers = nn.Sequential(*hidden, nn.Conv2d(96, 3, 3, padding=1))

    def forward(self, *images: torch.Tensor) -> torch.Tensor:
        return self.layers(*images)


def _double_convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        *(
            layer
            for channels in (inputs, outputs)
            for layer in (nn.Conv2d(channels, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())
        )
    )


class UNet(nn.Module):
    """Four levels with random weights. It goes up once by a transposed convolution and twice bilinearly."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_double_convolution, (3, 16, 32, 64), (16, 32, 64, 128)))
        self.transposed = nn.ConvTranspose2d(128, 64, 2, stride=2)
        self.up = nn.ModuleList(map(_double_convolution, (128, 64, 32), (32, 16, 16)))
        self.head = nn.Conv2d(16, 2, 1)

    def forward(self, *images: torch.Tensor) -> torch.Tensor:
        x, skips = self.down[0](*images), []
        for block in self.down[1:]:
            skips.append(x)
            x = block(F.max_pool2d(x, 2))
        x = self.up[0](torch.cat([self.transposed(x), skips.pop()], 1))
        for block in self.up[1:]:
            x = F.interpolate(x, scale_factor=2, mode="bilinear")
            x = block(torch.cat([x, skips.pop()], 1))
        return self.head(x)


def _image(batch: int, height: int, width: int) -> tuple[torch.Tensor, ...]:
    return (torch.randn(batch, 3, height, width),)


def _text(batch: int, tokens: int) -> tuple[torch.Tensor, ...]:
    return torch.randint(1000, 20000, (batch, tokens)), torch.ones(batch, tokens, dtype=torch.int64)


def image_axes(step: int, least: int, most: int) -> Any:
    height, width = (Dim(name, min=least, max=most) for name in ("height", "width"))
    return (({0: _BATCH, 2: step * height if step > 1 else height, 3: step * width if step > 1 else width},),)


_BATCH = Dim("batch", min=1, max=8)
_TEXT_AXES = (({0: _BATCH, 1: Dim("tokens", min=2, max=512)},) * 2,)
_TEXT_SIZES = (2, 32), (1, 16), (1, 128), (1, 512)
_PIXELS, _TOKENS = ("pixel_values",), ("input_ids", "attention_mask")

WORKLOADS = {
    "ResNet-50": Workload(
        _published("AutoModelForImageClassification", "microsoft/resnet-50", _PIXELS),
        _image,
        image_axes(1, 64, 512),
        *((2, 96, 128), (1, 96, 96), (1, 224, 224), (1, 512, 512)),
    ),
    "DINOv2-small": Workload(
        _published("AutoModel", "facebook/dinov2-small", _PIXELS),
        _image,
        image_axes(14, 2, 32),
        *((2, 56, 84), (1, 98, 98), (1, 224, 224), (1, 448, 448)),
    ),
    "MiniLM": Workload(
        _published("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", _TOKENS),
        _text,
        _TEXT_AXES,
        *_TEXT_SIZES,
    ),
    "distilgpt2": Workload(
        _published("AutoModelForCausalLM", "distilbert/distilgpt2", _TOKENS, use_cache=False),
        _text,
        _TEXT_AXES,
        *_TEXT_SIZES,
    ),
    "U-Net": Workload(
        UNet, _image, image_axes(8, 2, 64), *((2, 32, 48), (1, 96, 96), (1, 256, 256), (1, 512, 512))
    ),
}

# Models on which the converter finds work to leave out.
WITH_SAVINGS = {
    "ResNet-18": replace(WORKLOADS["ResNet-50"], build=_resnet18),
    "Stack of 3x3": Workload(
        Stack, _image, image_axes(1, 16, 256), *((2, 32, 48), (1, 32, 32), (1, 128, 128), (1, 256, 256))
    ),
    "MiniLM, first token": _one_token(WORKLOADS["MiniLM"], 0),
    "distilgpt2, last token": _one_token(WORKLOADS["distilgpt2"], -1),
}
ALL_WORKLOADS = WORKLOADS | WITH_SAVINGS
