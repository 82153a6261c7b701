"""The module that is exported for each task on pictures. A `frame` is uint8 RGB, (1, height, width, 3)."""

from typing import Any

import torch
import torch.nn.functional as F

from hlo_export.interface import task as tasks
from hlo_export.interface.task import Task
from hlo_export.tasks.processing import Processing
from hlo_export.tasks.texts import scores_of

_CLASSES_AT_ONCE = 8
_MOST_DETECTIONS = 100  # for MediaPipe


class _OnFrames(torch.nn.Module):
    def __init__(self, model: Any, processing: Processing, task: Task) -> None:
        super().__init__()
        self.model, self.processing, self.threshold = model, processing, task.threshold


def _image(frame: torch.Tensor) -> torch.Tensor:
    return frame[0].permute(2, 0, 1)


class Classifier(_OnFrames):
    def forward(self, image: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"scores": scores_of(self.processing.logits(self.model, _image(image)), self.model)}


class Detector(_OnFrames):
    def forward(self, image: torch.Tensor) -> dict[str, torch.Tensor]:
        found = self.processing.detections(self.model, _image(image), self.threshold)
        return {"boxes": found["boxes"], "scores": found["scores"], "labels": found["labels"].int()}


class Segmenter(_OnFrames):
    def forward(self, image: torch.Tensor) -> dict[str, torch.Tensor]:
        scores = self.processing.class_scores(self.model, _image(image))
        mask = likeliest_classes(scores, image.shape[1:3])
        return {"mask": mask.to(torch.uint8 if scores.shape[1] <= 256 else torch.int32)}


def likeliest_classes(scores: torch.Tensor, size: Any) -> torch.Tensor:
    """Return the argmax of `scores` at `size`. 150 classes at once would take 7 GB for a photograph."""

    def likeliest(group: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scaled = F.interpolate(group, tuple(size), mode="bilinear")
        return scaled.amax(1), scaled.argmax(1).int()

    groups = scores.split(_CLASSES_AT_ONCE, 1)
    best, mask = likeliest(groups[0])
    for number, group in enumerate(groups[1:], 1):
        # This adds 0. Unless each group waits for the last, LiteRT scales them all first, and keeps them.
        top, classes = likeliest(group + best[:, None, :1, :1].isnan())
        mask = torch.where(top > best, classes + number * _CLASSES_AT_ONCE, mask)
        best = torch.maximum(best, top)
    return mask


class MediaPipeDetector(_OnFrames):
    """It gives a fixed number of boxes, the best first. The app chooses the threshold."""

    def forward(self, image: torch.Tensor) -> dict[str, torch.Tensor]:
        found = self.processing.detections(self.model, _image(image), 0.0)
        height, width = image.shape[1:3]
        boxes = found["boxes"] / torch.tensor([width, height, width, height])
        rows = torch.cat([boxes, found["labels"][:, None].float(), found["scores"][:, None]], 1)
        rows = torch.cat([rows, torch.zeros(_MOST_DETECTIONS, 6)])
        best = rows[rows[:, 5].topk(_MOST_DETECTIONS).indices][None]
        count = (best[..., 5] > 0).sum(1).float()
        return {"location": best[..., :4], "category": best[..., 4], "score": best[..., 5], "count": count}


class MediaPipeSegmenter(_OnFrames):
    """It gives each class's confidence, which MediaPipe scales to the picture."""

    def forward(self, image: torch.Tensor) -> dict[str, torch.Tensor]:
        scores = self.processing.class_scores(self.model, _image(image)).permute(0, 2, 3, 1)
        if self.processing.gives_logits(self.model):
            return {"confidences": scores.softmax(-1)}
        return {"confidences": scores / scores.sum(-1, keepdim=True).clamp(min=1e-9)}


def module_for(model: Any, processing: Processing, task: Task) -> torch.nn.Module:
    own, for_mediapipe = {
        tasks.IMAGE_CLASSIFICATION: (Classifier, Classifier),
        tasks.OBJECT_DETECTION: (Detector, MediaPipeDetector),
        tasks.IMAGE_SEGMENTATION: (Segmenter, MediaPipeSegmenter),
    }[task.name]
    processing.resizes = not task.for_mediapipe
    module = (for_mediapipe if task.for_mediapipe else own)(model, processing, task)
    module.training = False
    return module


def example_frame(height: int, width: int) -> torch.Tensor:
    """Return a smooth picture, since a resize turns noise into an even grey."""
    coarse = torch.rand(1, 3, 7, 7, generator=torch.Generator().manual_seed(0))
    smooth = F.interpolate(coarse, (height, width), mode="bilinear")
    return (255 * smooth).to(torch.uint8).permute(0, 2, 3, 1).contiguous()
