"""How each library leads from a picture to a model's results. Its own code does the work.

An `image` is a uint8 tensor of shape (3, height, width). With `resizes=False` it has the model's size.
"""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch

from hlo_export.errors import ExportError
from hlo_export.tasks import heads, texts
from lowering.library.extras import optional

_PROBED_SIDE = 256


class Processing:
    """For a transform, such as torchvision's or timm's, and a model in the style of theirs."""

    def __init__(self, transform: Any, labels: Sequence[str] = ()) -> None:
        self.transform, self.labels = transform, labels
        self.resizes = True

    def pixels(self, image: torch.Tensor) -> torch.Tensor:
        """Return a batch of one, as the model takes it."""
        steps = list(getattr(self.transform, "transforms", [self.transform]))
        scaling = next((place for place, step in enumerate(steps) if _scales_pil_images(step)), None)
        if scaling is not None:
            steps[scaling] = lambda x: x.float() / 255  # it would refuse a tensor, or leave it as it is
            steps = steps if self.resizes else steps[scaling:]
        elif not self.resizes and hasattr(self.transform, "crop_size"):
            steps = [copy.copy(self.transform)]
            steps[0].resize_size = self.transform.crop_size
        for step in steps:
            image = step(image)
        return image[None]

    def own_size(self, model: Any) -> tuple[int, int]:
        """Return the height and width at which the model sees a square picture."""
        inner: Any = getattr(model, "transform", None)
        if hasattr(inner, "fixed_size"):  # torchvision's detectors resize for themselves
            width, height = inner.fixed_size or (inner.min_size[-1],) * 2
            return height, width
        height, width = self.pixels(torch.zeros(3, _PROBED_SIDE, _PROBED_SIDE, dtype=torch.uint8)).shape[-2:]
        return height, width

    def logits(self, model: Any, image: torch.Tensor) -> torch.Tensor:
        return model(self.pixels(image))

    def detections(self, model: Any, image: torch.Tensor, threshold: float) -> dict[str, torch.Tensor]:
        """Return `boxes` in the image's pixels, `scores` and `labels`."""
        pixels = self.pixels(image)
        found = model([pixels[0]])[0]
        kept = found["scores"] > threshold
        boxes = found["boxes"][kept]
        if pixels.shape[-2:] != image.shape[-2:]:
            raise ExportError(
                "a detector's transform must keep the picture's size, or its boxes would be off"
            )
        return {"boxes": boxes, "scores": found["scores"][kept], "labels": found["labels"][kept]}

    def class_scores(self, model: Any, image: torch.Tensor) -> torch.Tensor:
        """Return a map for each class, of shape (1, classes, h, w), that covers the whole image."""
        result = model(self.pixels(image))
        return result if isinstance(result, torch.Tensor) else result["out"]

    def gives_logits(self, model: Any) -> bool:
        """Whether `class_scores` need a softmax to be confidences."""
        return True


class HuggingFaceProcessing(Processing):
    """For an image processor of transformers', which `transform` then is."""

    def _inputs(self, image: torch.Tensor) -> Any:
        if hasattr(self.transform, "val_transforms"):  # a checkpoint of timm's
            inner = Processing(self.transform.val_transforms)
            inner.resizes = self.resizes
            return {"pixel_values": inner.pixels(image)}
        off = {} if self.resizes else {"do_resize": False, "do_center_crop": False}
        return self.transform(images=[image], return_tensors="pt", input_data_format="channels_first", **off)

    def pixels(self, image: torch.Tensor) -> torch.Tensor:
        return self._inputs(image)["pixel_values"]

    def logits(self, model: Any, image: torch.Tensor) -> torch.Tensor:
        return model(**self._inputs(image)).logits

    def detections(self, model: Any, image: torch.Tensor, threshold: float) -> dict[str, torch.Tensor]:
        outputs, size = model(**self._inputs(image)), tuple(image.shape[-2:])
        return self.transform.post_process_object_detection(outputs, threshold, [size])[0]

    def class_scores(self, model: Any, image: torch.Tensor) -> torch.Tensor:
        post_process = self.transform.post_process_semantic_segmentation
        parameters = inspect.signature(post_process).parameters
        needs_sizes = "target_sizes" in parameters and parameters["target_sizes"].default is not None
        if (
            "return_segmentation_scores" not in parameters
            or needs_sizes
            or hasattr(model.config, "task_seq_len")
        ):
            raise ExportError(
                f"{type(self.transform).__name__} gives no map of each class for the picture alone\n"
                "  fix: upgrade transformers, or export the model itself with --shape"
            )
        (found,) = post_process(model(**self._inputs(image)), return_segmentation_scores=True)
        return found.segmentation_scores[None]

    def gives_logits(self, model: Any) -> bool:
        return not hasattr(model.config, "num_queries")  # a sum of masks, each times its probability


def _scales_pil_images(step: Any) -> bool:
    return any(kind.__name__ == "ToTensor" for kind in type(step).__mro__)


def processing_of(model: Any, processor: Any) -> Processing:
    """`processor` may be None for a model of transformers or timm, which knows its own."""
    library = heads.library_of(model)
    if library == "transformers":
        return HuggingFaceProcessing(_image_processor(model, processor), texts.labels_of(model))
    if hasattr(processor, "meta"):  # torchvision's weights
        return Processing(processor.transforms(), processor.meta.get("categories", ()))
    if library == "timm":
        data = optional("timm.data", "vision")
        own = data.create_transform(**data.resolve_model_data_config(model))
        return Processing(processor or own, _timm_labels(model, data))
    if not callable(processor):
        raise ExportError(
            f"{type(model).__name__} does not say how to prepare a picture\n"
            "  fix: in Python, give export_for_task a processor=: torchvision's weights, or a transform"
        )
    return Processing(processor)


def _image_processor(model: Any, processor: Any) -> Any:
    optional("torchvision", "vision")  # without it, transformers gives a processor that works on PIL's images
    processor = processor or texts.own_processor(model, "AutoImageProcessor", "image processor")
    if getattr(processor, "backend", None) == "pil":
        raise ExportError(
            f"{type(processor).__name__} works on PIL's images, not on tensors\n"
            '  fix: load it with backend="torchvision", or export the model itself with --shape'
        )
    return processor


def _timm_labels(model: Any, data: Any) -> Sequence[str]:
    config = getattr(model, "pretrained_cfg", {})
    if config.get("num_classes") != model.num_classes:  # it has a new head
        return ()
    if names := config.get("label_names"):
        return [names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else names
    subset = data.infer_imagenet_subset(model)
    return data.ImageNetInfo(subset).label_descriptions() if subset else ()
