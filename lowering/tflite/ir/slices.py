"""Concatenating a tensor in place of its slices, as the blocks of YOLO and CSPNet allow.

XNNPACK copies each slice, and then each part of a concatenation, one pixel at a time.
"""

from collections.abc import Sequence

from lowering.tflite.ir.graph import Value


def rejoined(parts: Sequence[Value], axis: int) -> list[Value]:
    """Return `parts`, with a tensor in place of each run of slices that make up all of it along `axis`."""
    result = []
    place = 0
    while place < len(parts):
        whole, count = _leading_whole(parts[place:], axis)
        result.append(whole)
        place += count
    return result


def _leading_whole(parts: Sequence[Value], axis: int) -> tuple[Value, int]:
    """Return the tensor that the first of `parts` make up, and how many of them that takes."""
    first = parts[0].made_by("STRIDED_SLICE")
    if first and parts[0].is_float:
        whole = first.inputs[0]
        end = 0
        for count, part in enumerate(parts, 1):
            if not _is_slice_from(part, whole, axis, end):
                break
            end += part.shape[axis]
            if end == whole.shape[axis]:
                return whole, count
    return parts[0], 1


def _is_slice_from(part: Value, whole: Value, axis: int, start: int) -> bool:
    """Return whether `part` is a fixed number of neighbours in `whole` from `start`, with all other axes."""
    node = part.made_by("STRIDED_SLICE")
    if not node or node.inputs[0] is not whole or part.rank != whole.rank:
        return False
    _, starts, _, strides = node.inputs
    if starts.data is None or strides.data is None or not isinstance(part.shape[axis], int):
        return False
    return (
        starts.data.tolist() == [start if each == axis else 0 for each in range(whole.rank)]
        and set(strides.data.tolist()) == {1}
        and all(part.shape[each] == whole.shape[each] for each in range(whole.rank) if each != axis)
    )
