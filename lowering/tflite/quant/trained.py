"""Finding the scales of a weight that the model computes from stored integers, by whatever formula."""

import functools
from dataclasses import dataclass

import numpy as np

from lowering.ir import FLOAT32
from lowering.tflite.ir import folding
from lowering.tflite.ir.graph import Value
from lowering.tflite.ir.grids import UINT8, Scales

_MOVES = ("COMPUTED", "RESHAPE", "REVERSE_V2", "STRIDED_SLICE", "TRANSPOSE")
_MOST_DEPTH = 32
_SLACK = 0.01  # of a step, for the rounding of floats


@dataclass(frozen=True)
class Trained:
    """The scales that a weight was quantised with before the export."""

    scales: Scales
    run: int  # how many elements share a scale
    fits_int4: bool

    @property
    def is_plain(self) -> bool:
        """Whether integer kernels take these scales: one for each channel, with zero points of 0."""
        return not (self.scales.block or self.scales.zeros.any())


def _affine(x: Value, depth: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the `step` and `offset` of each element, if `x` is `step * q + offset` for int8 `q`."""
    if not x.is_prequantized or not depth:
        return None
    if x.node is None:
        shift = 128 if x.dtype == UINT8 else 0
        return np.broadcast_to(np.float32(1), x.shape), np.broadcast_to(np.float32(shift), x.shape)
    node = x.node
    source, *others = node.inputs
    if node.code == "MUL" and not source.is_prequantized:
        source, others = others[0], [source]
    found = _affine(source, depth - 1)
    if found is None:
        return None
    step, offset = found
    operands = list(map(folding.contents, others))
    if node.code in (*_MOVES, "MUL", "DIV"):
        step, offset = (folding.run(node, [each, *operands], FLOAT32) for each in found)
    elif node.code in ("ADD", "SUB"):
        offset = folding.run(node, [offset, *operands], FLOAT32)
    elif node.code != "CAST":
        return None
    return (step, offset) if step.shape == offset.shape == x.shape else None


def _run_length(steps: np.ndarray, zeros: np.ndarray) -> int:
    """Return the length of the longest blocks of a row within which step and zero point never change."""
    differs = ((steps[:, 1:] != steps[:, :-1]) | (zeros[:, 1:] != zeros[:, :-1])).any(0)
    return int(np.gcd.reduce([steps.shape[1], *(np.flatnonzero(differs) + 1)]))


@functools.lru_cache(1)
def scales_of(weight: Value, axis: int) -> Trained | None:
    """Return the scales of `weight`, or None unless int8 with one per channel or block gives it exactly."""
    found = _affine(weight, _MOST_DEPTH)
    if found is None:
        return None
    rows = [np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1) for x in (*found, folding.contents(weight))]
    steps, offsets, values = rows
    with np.errstate(all="ignore"):
        zeros = np.where(steps == 0, 0, np.rint(-offsets / np.abs(steps)))
        steps = np.abs(steps)
        steps = np.where(steps == 0, steps.max(1, keepdims=True), steps)  # zeros that were filled in
        steps[steps == 0] = 1
        exact = values / steps + zeros
        integers = np.rint(exact)
        run = _run_length(steps, zeros)
        is_lossless = np.abs(exact - integers).max() < _SLACK
    low = min(integers.min(), zeros.min())
    high = max(integers.max(), zeros.max())
    block = 0 if run == steps.shape[1] else run
    if not (is_lossless and low >= -128 and high <= 127):
        return None
    if block and (axis != 0 or block < 8):
        return None
    scales = Scales(steps[:, ::run].flatten(), zeros[:, ::run].astype(int).flatten(), axis, block)
    return Trained(scales, run, fits_int4=bool(low >= -8 and high <= 7))
