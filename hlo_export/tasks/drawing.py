"""Drawing an answer on its picture."""

import colorsys
from pathlib import Path
from typing import Any

import numpy as np

from hlo_export.interface.atomic import atomic_file
from hlo_export.interface.formats import FileFormat
from hlo_export.tasks.answers import Answer
from lowering.library.extras import optional

PICTURES = (
    FileFormat("a PNG picture", ".png"),
    *(FileFormat("a JPEG picture", x) for x in (".jpg", ".jpeg")),
)
_GOLDEN_RATIO = 0.618  # steps of this keep any number of hues apart
_OPACITY = 0.55  # of a mask

Colour = tuple[int, ...]


def draw(pixels: np.ndarray, answer: Answer, path: Path, kind: FileFormat) -> None:
    """Write the picture with its boxes, or with its masks or classes and a list of those."""
    pillow = optional("PIL.Image", "tasks")
    picture, colours = pillow.fromarray(pixels), _colours(answer)
    for each in answer:
        if "mask" in each:
            tint = pillow.new("RGB", picture.size, colours[each["label"]])
            picture.paste(tint, mask=each["mask"].point(lambda level: round(level * _OPACITY)))
    pen = _Pen(picture)
    boxes = sorted((each for each in answer if "box" in each), key=lambda each: each["score"])
    for each in boxes:
        pen.frame(each["box"], colours[each["label"]])
    for each in boxes:  # after all the frames, so that none crosses a name
        pen.caption(each["box"]["xmin"], each["box"]["ymin"] - pen.line, each, colours[each["label"]])
    listed = [each for each in answer if "box" not in each]
    listed.sort(key=lambda each: -np.count_nonzero(each.get("mask", 0)))
    for row, each in enumerate(listed[: picture.height // (2 * pen.line) or 1]):
        pen.caption(0, row * pen.line, each, colours[each["label"]])
    with atomic_file(path, kind) as file:
        picture.save(
            file, **({"format": "PNG"} if kind is PICTURES[0] else {"format": "JPEG", "quality": 92})
        )


def _colours(answer: Answer) -> dict[str, Colour]:
    labels = sorted({each["label"] for each in answer})
    hues = {label: place * _GOLDEN_RATIO % 1 for place, label in enumerate(labels)}
    return {
        label: tuple(round(255 * x) for x in colorsys.hls_to_rgb(hue, 0.65, 1)) for label, hue in hues.items()
    }


class _Pen:
    """Its lines and letters grow with the picture."""

    def __init__(self, picture: Any) -> None:
        self._size = picture.size
        self._draw = optional("PIL.ImageDraw", "tasks").Draw(picture)
        letters = max(11, round(sum(picture.size) / 70))
        self._font = optional("PIL.ImageFont", "tasks").load_default(letters)
        self._stroke = max(1, letters // 6)
        self.line = letters + 2 * self._stroke

    def frame(self, box: dict[str, int], colour: Colour) -> None:
        left, right = np.clip(sorted([box["xmin"], box["xmax"]]), 0, self._size[0] - 1)
        top, bottom = np.clip(sorted([box["ymin"], box["ymax"]]), 0, self._size[1] - 1)
        self._draw.rectangle((left, top, right, bottom), outline=colour, width=self._stroke)

    def caption(self, left: int, top: int, found: dict[str, Any], colour: Colour) -> None:
        text = " ".join(found["label"].split())
        if found["score"] is not None:
            text += f" {found['score']:.2f}"
        width = round(self._font.getlength(text)) + 2 * self._stroke
        left, top = max(min(left, self._size[0] - width), 0), max(min(top, self._size[1] - self.line), 0)
        self._draw.rectangle((left, top, left + width, top + self.line), fill=colour)
        self._draw.text((left + self._stroke, top), text, fill="black", font=self._font)
