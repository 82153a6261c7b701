"""One detector file for a wide and a tall picture. Usage: python detector.py [model id or folder] [photo]

It needs pillow, and the default model needs timm. Without a photo, it takes matplotlib's sample.
"""

import sys

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw, ImageOps
from torch.export import Dim

import hlo_export


class Detector(torch.nn.Module):
    """From a picture's bytes to the boxes that the model is sure of, however many those are."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, picture: torch.Tensor) -> dict[str, torch.Tensor]:
        height, width, _ = picture.shape
        pixels = (picture / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
        found = self.model(pixels.permute(2, 0, 1)[None])
        scores, labels = found.logits[0].softmax(1)[:, :-1].max(1)
        centres, sides = (found.pred_boxes[0] * torch.tensor([width, height, width, height])).split(2, 1)
        boxes, is_sure = torch.cat([centres - sides / 2, centres + sides / 2], 1), scores > 0.8
        return {"boxes": boxes[is_sure], "labels": labels[is_sure]}


name = sys.argv[1] if len(sys.argv) > 1 else "facebook/detr-resnet-50"
if len(sys.argv) > 2:
    photo = Image.open(sys.argv[2])
else:
    from matplotlib import cbook

    photo = Image.open(cbook.get_sample_data("grace_hopper.jpg"))
detr = transformers.AutoModelForObjectDetection.from_pretrained(name)
model, example = Detector(detr).eval(), torch.zeros(96, 128, 3, dtype=torch.uint8)
axes = {0: Dim("height", min=64, max=1024), 1: Dim("width", min=64, max=1024)}
program = hlo_export.export_to_stablehlo(model, (example,), dynamic_shapes=(axes,))
hlo_export.to_tflite(program).save("detector.tflite")

detector = hlo_export.TFLiteModel.load("detector.tflite")
print(detector)
for shape, size in {"wide": (400, 300), "tall": (200, 350)}.items():
    picture = ImageOps.fit(ImageOps.exif_transpose(photo).convert("RGB"), size)
    pixels = torch.from_numpy(np.array(picture))
    found, pen = detector(pixels), ImageDraw.Draw(picture)
    torch.testing.assert_close(found, model(pixels), rtol=0, atol=0.1)
    labels = [detr.config.id2label[label] for label in found["labels"].tolist()]
    for box, label in zip(found["boxes"].tolist(), labels, strict=True):
        pen.rectangle(box, outline="lime", width=2)
        pen.text((box[0] + 4, box[1] + 4), label, fill="lime")
    picture.save(f"{shape}.png")
    print(f"{shape}.png, {size[0]} x {size[1]}: {', '.join(labels) or 'nothing found'}")
