"""Resizing only the part of an image that a crop keeps.

A long, thin frame whose shorter side is resized to 256 can be many times its own size before it is cropped.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from lowering.ir import Builder, Module, Op, Tensor, Trait, splat_value
from lowering.library.resampling import RESAMPLE, filter_of, is_resize, resample_window, resize_axis
from lowering.passes.rewriter import Patterns, Rewriter
from shape_inference import Shape, Size, canonical, is_static

_PATTERNS = Patterns()


class _Part(NamedTuple):
    start: Size
    length: int


_Window: TypeAlias = Mapping[int, _Part]  # by axis


class _Crop(NamedTuple):
    resize: Op
    window: _Window  # of its result
    steps: Sequence[Op]  # from there to the cropped tensor


def _window_before(op: Op, window: _Window) -> _Window | None:
    """Return the part of the first operand that gives `window` of the result, or None if there is none."""
    if not op.operands:
        return None
    old, new = op.operands[0].shape, op.results[0].shape
    if op.has(Trait.ELEMENTWISE):
        return window if all(splat_value(x) is not None for x in op.operands[1:]) else None
    if op.name == "transpose":
        return {op.attributes["permutation"][axis]: part for axis, part in window.items()}
    if op.name == "reshape":
        before, after = _long_axes(old), _long_axes(new)
        if [old[axis] for axis in before] != [new[axis] for axis in after]:
            return None
        return {before[after.index(axis)]: part for axis, part in window.items()}
    if op.name != "slice" or set(op.attributes["stride"]) != {1}:
        return None
    parts = dict(window)
    for axis, start in enumerate(op.attributes["start"]):
        if old[axis] == new[axis]:
            continue
        if not isinstance(new[axis], int) or new[axis] < 2:
            return None
        inner = window.get(axis, _Part(0, new[axis]))
        parts[axis] = _Part(canonical(start + inner.start), inner.length)
    return parts


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _is_worth_narrowing(op: Op) -> bool:
    """A plain resize to a fixed size is one fast kernel, and bounded."""
    if not is_resize(op) or op.results[0].rank != 4:
        return False
    return op.kind == RESAMPLE or not is_static(*op.results[0].shape[2:])


def _crop_ending_at(last: Op, is_private: Mapping[Tensor, bool]) -> _Crop | None:
    """Follow a slice up to a resize, through ops whose results nothing else reads."""
    op = last
    steps: list[Op] = []
    window: _Window = {}
    while not _is_worth_narrowing(op):
        before = _window_before(op, window)
        if before is None or not is_private.get(op.operands[0]) or op.operands[0].op is None:
            return None
        steps.insert(0, op)
        op, window = op.operands[0].op, before
    return _Crop(op, window, steps) if window and window.keys() <= {2, 3} else None


class _Cropper(Rewriter):
    def __init__(self, b: Builder, crops: Mapping[Op, _Crop]) -> None:
        super().__init__(b, _PATTERNS)
        self.crops = crops


@_PATTERNS.on("slice")
def _resized_window(r: _Cropper, op: Op, x: Tensor) -> Tensor | None:
    if op not in r.crops:
        return None
    b = r.b
    resize, window, steps = r.crops[op]
    sizes = resize.results[0].shape[2:]
    corner, lengths = zip(*(window.get(axis, (0, size)) for axis, size in enumerate(sizes, 2)), strict=True)
    b.location = resize.location
    x = r.values[resize.operands[0]]
    if resize.kind == RESAMPLE:
        x = resample_window(b, x, sizes, filter_of(resize), corner, lengths)
    else:
        mode, align_corners = resize.attributes["mode"], resize.attributes["align_corners"]
        for axis, size, start, length in zip((2, 3), sizes, corner, lengths, strict=True):
            x = resize_axis(b, x, axis, size, mode, align_corners, chosen=b.iota([length]) + start)
    for step in steps:
        b.location = step.location
        if step.name == "reshape":
            long = (size for size in x.shape if size != 1)
            x = b.reshape(x, [1 if size == 1 else next(long) for size in step.results[0].shape])
        elif step.name != "slice":
            numbers = [b.full(x.shape, splat_value(each), each.element) for each in step.operands[1:]]
            x = b.apply(step.name, [x, *numbers], **step.attributes)
    return x


def resize_only_crops(module: Module) -> Module:
    """Return `module` with each resize that is then cropped to a fixed size narrowed to that crop."""
    main = module.main
    if not any(map(_is_worth_narrowing, main.ops)):
        return module
    main = dataclasses.replace(main)
    main.prune()
    is_private = {x: len(users) == 1 and x not in main.results for x, users in main.users().items()}
    slices = (op for op in main.ops if op.name == "slice")
    crops = {op: crop for op in slices if (crop := _crop_ending_at(op, is_private))}
    return _Cropper(Builder(module.sizes), crops).run(module) if crops else module
