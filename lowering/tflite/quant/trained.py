"""Finding the scales of a weight that the model computes from stored integers, however it spells that."""

import functools
from dataclasses import dataclass

import numpy as np

from lowering.ir import FLOAT32
from lowering.tflite.ir import folding
from lowering.tflite.ir.graph import Value
from lowering.tflite.ir.grids import UINT8, Scales

_MOVES = ("COMPUTED", "RESHAPE", "REVERSE_V2", "STRIDED_SLICE", "TRANSPOSE")
_MOST_DEPTH = 32
_SLACK = 0.01  # of a level, for the rounding of floats


@dataclass(frozen=True)
class Trained:
    scales: Scales
    run: int  # how many elements share a scale
    fits_int4: bool

    @property
    def is_plain(self) -> bool:
        """Whether integer kernels take it."""
        return not (self.scales.block or self.scales.zeros.any())


def _affine(x: Value, depth: int) -> tuple[np.ndarray, np.ndarray] | None:
    """For each element, the step and the offset that give it from an int8 level."""
    if not x.is_prequantized or not depth:
        return None
    if x.node is None:
        shift = 128 * (x.dtype == UINT8)
        return np.broadcast_to(np.float32(1), x.shape), np.broadcast_to(np.float32(shift), x.shape)
    node, (source, *others) = x.node, x.node.inputs
    if node.code == "MUL" and not source.is_prequantized:
        source, others = others[0], [source]
    if (found := _affine(source, depth - 1)) is None:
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
    """The most neighbours in a row that always share both."""
    differs = ((steps[:, 1:] != steps[:, :-1]) | (zeros[:, 1:] != zeros[:, :-1])).any(0)
    return int(np.gcd.reduce([steps.shape[1], *(np.flatnonzero(differs) + 1)]))


@functools.lru_cache(1)
def scales_of(weight: Value, axis: int) -> Trained | None:
    """None unless int8 levels with a scale for each channel, or each block of one, give the weight."""
    if (found := _affine(weight, _MOST_DEPTH)) is None:
        return None
    rows = [np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1) for x in (*found, folding.contents(weight))]
    steps, offsets, values = rows
    with np.errstate(all="ignore"):
        zeros = np.where(steps == 0, 0, np.rint(-offsets / np.abs(steps)))
        steps = np.abs(steps)
        steps = np.where(steps == 0, steps.max(1, keepdims=True), steps)  # zeros that were filled in
        steps[steps == 0] = 1
        exact = values / steps + zeros
        levels, run = np.rint(exact), _run_length(steps, zeros)
        is_lossless = np.abs(exact - levels).max() < _SLACK
    low, high = min(levels.min(), zeros.min()), max(levels.max(), zeros.max())
    block = 0 if run == steps.shape[1] else run
    if not (is_lossless and low >= -128 and high <= 127) or (block and (axis or block < 8)):
        return None
    scales = Scales(steps[:, ::run].flatten(), zeros[:, ::run].astype(int).flatten(), axis, block)
    return Trained(scales, run, bool(low >= -8 and high <= 7))
