"""What an artifact for a task carries besides its graph: the task's name, its labels and its tokenizer."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from hlo_export.errors import FormatError
from lowering.ir import Module

IMAGE_CLASSIFICATION = "image-classification"
OBJECT_DETECTION = "object-detection"
IMAGE_SEGMENTATION = "image-segmentation"
TEXT_CLASSIFICATION = "text-classification"
TOKEN_CLASSIFICATION = "token-classification"
EMBEDDING = "embedding"
IMAGE_TASKS = (IMAGE_CLASSIFICATION, OBJECT_DETECTION, IMAGE_SEGMENTATION)
TEXT_TASKS = (TEXT_CLASSIFICATION, TOKEN_CLASSIFICATION)

LABELS, TOKENIZER = "labels.txt", "tokenizer.json"
_KEY = "task"


@dataclasses.dataclass(frozen=True)
class Task:
    name: str
    labels: Sequence[str] = ()
    threshold: float = 0.0  # the score that a detection must pass
    for_mediapipe: bool = False  # whether it has one size, and the outputs that MediaPipe Tasks expects
    token_inputs: Sequence[str] = ()  # what the tokenizer must give for each input, such as "input_ids"
    unknown_token: int | None = None
    # For each side whose padding changes no result: the least and the most token that it may hold.
    ignored_padding: Mapping[str, Sequence[int]] = dataclasses.field(default_factory=dict)
    # The tokenizer's, by name. A .tflite file keeps them in an archive, and not with the fields above.
    files: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def takes_pictures(self) -> bool:
        return self.name in IMAGE_TASKS

    def all_files(self) -> dict[str, bytes]:
        """Return what an app needs besides the graph."""
        lines = "".join(f"{' '.join(label.splitlines())}\n" for label in self.labels)
        texts = {LABELS: lines, **self.files} if lines else self.files
        return {name: text.encode(errors="replace") for name, text in texts.items()}

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(dataclasses.replace(self, files={}))

    @classmethod
    def from_json(cls, data: Any) -> "Task | None":
        try:
            return None if data is None else cls(**data)
        except TypeError as error:
            raise FormatError(f"the notes on the task are malformed: {error}") from error

    @classmethod
    def of(cls, module: Module) -> "Task | None":
        return cls.from_json(json.loads(module.metadata.get(_KEY, "null")))

    def attached_to(self, module: Module) -> Module:
        text = json.dumps(dataclasses.asdict(self))
        return dataclasses.replace(module, metadata={**module.metadata, _KEY: text})
