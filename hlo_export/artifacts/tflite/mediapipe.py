"""The entry `TFLITE_METADATA`, which tells MediaPipe Tasks what a file's tensors mean.

MediaPipe is not required, so the few tables of its `metadata_schema.fbs` that are needed are spelt out here.
A table is a dict from the place of a field in that schema to its value.
"""

from typing import Any, TypeAlias

import numpy as np

from hlo_export.interface.task import IMAGE_CLASSIFICATION, LABELS, OBJECT_DETECTION, Task
from lowering.tflite import packages

Table: TypeAlias = dict[int, Any]

_IDENTIFIER = b"M001"
_FEATURES, _IMAGE, _BOXES = map(np.uint8, (1, 2, 3))  # of the union ContentProperties
_NORMALIZATION, _THRESHOLD = map(np.uint8, (1, 3))  # of the union ProcessUnitOptions
_AXIS_LABELS, _VALUE_LABELS = map(np.uint8, (2, 3))  # of AssociatedFileType
_RGB, _GREY = map(np.uint8, (1, 2))  # of ColorSpaceType
_BOUNDARIES = np.uint8(1)  # of BoundingBoxType


def metadata(task: Task) -> bytes:
    # The graph normalises, since MediaPipe cannot do so for each channel.
    unchanged = {0: np.zeros(1, np.float32), 1: np.ones(1, np.float32)}
    image = _tensor("image", _IMAGE, {0: _RGB}, step={0: _NORMALIZATION, 1: unchanged})
    subgraph = {2: [image], 3: _outputs(task)}  # SubGraphMetadata: the inputs, and the outputs
    model = {0: task.name, 3: [subgraph], 7: "1.0.0"}  # ModelMetadata: name, subgraphs, the oldest parser
    builder = packages.extra("flatbuffers").Builder(1024)
    builder.Finish(_packed(builder, model), _IDENTIFIER)
    return bytes(builder.Output())


def _outputs(task: Task) -> list[Table]:
    if task.name == IMAGE_CLASSIFICATION:
        return [_tensor("probability", labels=_AXIS_LABELS)]
    if task.name != OBJECT_DETECTION:
        return [_tensor("segmentation_masks", _IMAGE, {0: _GREY}, labels=_AXIS_LABELS)]
    corners = {0: np.arange(4, dtype=np.uint32), 1: _BOUNDARIES}  # left, top, right and bottom, as ratios
    return [  # MediaPipe finds them by these names
        _tensor("location", _BOXES, corners),
        _tensor("category", labels=_VALUE_LABELS),
        _tensor("score", step={0: _THRESHOLD, 1: {0: np.float32(task.threshold)}}),
        _tensor("number of detections"),
    ]


def _tensor(
    name: str,
    content: np.uint8 = _FEATURES,
    properties: Table | None = None,
    step: Table | None = None,
    labels: np.uint8 | None = None,
) -> Table:
    """Return a TensorMetadata. `step` is a ProcessUnit."""
    table: Table = {0: name, 3: {0: content, 1: properties or {}}}
    if step:
        table[4] = [step]
    if labels:
        table[6] = [{0: LABELS, 2: labels}]  # an AssociatedFile
    return table


def _packed(builder: Any, value: str | np.ndarray | list[Table] | Table) -> int:
    """Add `value` to the flatbuffer, and return its offset."""
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        tables = [_packed(builder, table) for table in value]
        builder.StartVector(4, len(tables), 4)
        for offset in reversed(tables):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    offsets = {place: _packed(builder, x) for place, x in value.items() if not isinstance(x, np.generic)}
    builder.StartObject(max(value, default=-1) + 1)
    for place, field in value.items():
        if place in offsets:
            builder.PrependUOffsetTRelativeSlot(place, offsets[place], 0)
        elif isinstance(field, np.float32):
            builder.PrependFloat32Slot(place, float(field), 0)
        else:
            builder.PrependUint8Slot(place, int(field), 0)
    return builder.EndObject()
