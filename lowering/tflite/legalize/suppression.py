"""Non-maximum suppression on LiteRT's kernel, which differs from torchvision's in three ways.

It drops a box at the threshold and not only above, it mishandles flipped and empty boxes, and it takes equal
scores in any order. So it gets the next threshold up, only boxes with an area, and ranks for scores.
"""

import math

from lowering.ir import FLOAT32, INT32, Builder, Op, Tensor, define, dtypes
from lowering.library.positions import anywhere
from lowering.library.suppression import corners, least_above
from lowering.tflite.legalize.legalizer import Legalizer, handles
from lowering.tflite.legalize.views import View
from shape_inference import Size

_MOST_BOXES = 1 << 24  # float32 tells this many ranks apart
_WINDOW = 1024  # boxes, which few groups exceed

define("select_boxes", 2, "threshold")  # the kernel: the places of the kept boxes and then zeros, and a count


@handles("hlo_export.nms")
def nms(c: Legalizer, op: Op, boxes: View, *others: View) -> View | None:
    threshold = least_above(op.attributes["threshold"], FLOAT32)
    if not c.e.takes("NON_MAX_SUPPRESSION_V4", boxes.value) or not 0 < threshold <= 1:
        return None

    def formula(b: Builder, boxes: Tensor, eligible: Tensor, groups: Tensor | None = None) -> Tensor:
        count = boxes.shape[0]
        b.check(b.size(count) < _MOST_BOXES, f"LiteRT takes fewer than {_MOST_BOXES} boxes")
        left, top, right, bottom = corners(b, boxes)
        areas = (right - left) * (bottom - top)
        has_area = (left < right) & (areas > 0) & (areas < math.inf)
        isolated = eligible & ~has_area  # they overlap nothing
        # A spare box keeps every tensor from being empty.
        boxes = b.pad_axis(boxes, 0, 0, 1)
        eligible = b.pad_axis(eligible & has_area, 0, 0, 1)
        if groups is None:
            kept = _kept(b, boxes, eligible, threshold)
        else:
            kept = _kept_by_group(b, boxes, eligible, b.pad_axis(groups, 0, 0, 1), threshold)
        return isolated | b.slice_axis(kept, 0, 0, count)

    return c.expand(formula, boxes, *others)


def _kept_by_group(b: Builder, boxes: Tensor, eligible: Tensor, labels: Tensor, threshold: float) -> Tensor:
    """Return the mask of the boxes that are kept, by a loop over the groups.

    A stable sort brings each group together, so that a step need read only a window of the boxes.
    """
    (count,) = labels.shape
    places = b.iota(labels.shape)
    labels, order = b.sort([b.select(eligible, labels, dtypes.highest(labels.element)), places], 0)
    boxes = b.take(boxes, order, 0)
    eligible = b.take(eligible, order, 0)
    last = b.reduce(b.select(eligible, places, -1), "maximum", [0])

    def in_windows(width: Size) -> list[Tensor]:
        def one_group(start: Tensor, kept: Tensor) -> list[Tensor]:
            window = b.iota([width + 1]) + start
            inside = b.minimum(window, count - 1)
            same = b.eq(b.take(labels, inside, 0), b.take(labels, start, 0)) | b.eq(window, start)
            members = same & (window <= last) & b.take(eligible, inside, 0)
            found = _kept(b, b.take(boxes, inside, 0), members, threshold)
            return [
                start + b.reduce(b.convert(same, INT32), "add", [0]),
                b.update_slice(kept, found, [start]),
            ]

        first = [b.constant(0, INT32), b.full([count + width], False, eligible.element)]
        _, kept = b.while_loop(first, lambda start, _: start <= last, one_group)
        return [b.slice_axis(kept, 0, 0, count)]

    earlier = b.take(labels, b.maximum(places - _WINDOW, 0), 0)
    is_crowded = anywhere(eligible & (places >= _WINDOW) & b.eq(labels, earlier))
    (kept,) = b.cond(is_crowded, lambda: in_windows(count), lambda: in_windows(_WINDOW))
    return b.append("scatter_sum", [order, b.convert(kept, INT32)], {}, [(INT32, (count,))])[0] > 0


def _kept(b: Builder, boxes: Tensor, eligible: Tensor, threshold: float) -> Tensor:
    """Return the mask of the boxes that the kernel keeps. The last box must be the spare one."""
    (count,) = eligible.shape
    places = b.iota(eligible.shape)
    ranks = b.select(eligible, b.convert(count - places, FLOAT32), 0)
    capacity = b.sizes.upper_bound(count)  # only a constant one lets LiteRT size the result before it runs
    if capacity is None or capacity > _MOST_BOXES:
        capacity = count
    types = [(INT32, (capacity,)), (INT32, ())]
    chosen, found = b.append("select_boxes", [boxes, ranks], {"threshold": threshold}, types)
    chosen = b.select(places < found, b.slice_axis(chosen, 0, 0, count), count - 1)
    return b.append("scatter_sum", [chosen, b.full([count], 1, INT32)], {}, [(INT32, (count,))])[0] > 0


@handles("select_boxes")
def select_boxes(c: Legalizer, op: Op, boxes: View, ranks: View) -> list[View]:
    e = c.e
    (capacity,) = op.results[0].shape
    limits = [
        e.sizes.scalar(capacity),
        e.constant(op.attributes["threshold"], FLOAT32),
        e.constant(0, FLOAT32),
    ]
    types = [(INT32, (capacity,)), (INT32, ())]
    found = e.add("NON_MAX_SUPPRESSION_V4", [c.dense(boxes), c.dense(ranks), *limits], types)
    return list(map(View.plain, found))
