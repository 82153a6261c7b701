"""Fitting a value to a shape, and writing through a view in a graph whose values never change."""

from collections.abc import Callable, Sequence

from lowering.ir import BOOL, Builder, Op, Tensor, Trait, Unsupported, sorting_order
from lowering.ir.failures import drop_checks
from shape_inference import Size, minimum

View = Callable[[Tensor], Tensor]


def fit(b: Builder, x: Tensor, shape: Sequence[Size]) -> Tensor:
    """`x`, cropped or padded with zeros at the high end."""
    if b.sizes.same_shape(x.shape, shape):
        return x
    pairs = zip(x.shape, shape, strict=True)
    kept = [new if b.sizes.equal(old, new) else b.sizes.simplify(minimum(old, new)) for old, new in pairs]
    x = b.slice(x, [0] * x.rank, kept)
    return b.pad(x, 0, [0] * x.rank, [new - size for new, size in zip(shape, x.shape, strict=True)])


def write_through(b: Builder, base: Tensor, view: View, value: Tensor) -> Tensor:
    """`base` after `view(base)` is overwritten with `value`."""
    if 0 in value.shape:
        return base
    steps = b.region([base], lambda x: [view(x)], closed=True)
    drop_checks(steps)  # they were made when the view was taken
    if all(_can_undo(op) for op in steps.ops):
        return _undo(b, base, steps.ops, value)
    if any(op.name == "complex" for op in steps.ops) or base.element != value.element:
        raise Unsupported("a complex or reinterpreted view is written in place", "clone it first")
    places = view(b.reshape(b.iota([base.numel]), base.shape))
    flat = b.scatter(b.reshape(base, [base.numel]), b.unsqueeze(places, places.rank), value)
    return b.reshape(flat, base.shape)


def _can_undo(op: Op) -> bool:
    return op.name == "bitcast_convert" or (op.has(Trait.REARRANGES) and op.name != "broadcast_in_dim")


def _undo(b: Builder, base: Tensor, steps: list[Op], value: Tensor) -> Tensor:
    if not steps:
        return value
    step, attributes = steps[0], steps[0].attributes
    if len(steps) > 1:
        value = _undo(b, b.apply(step.name, [base], **attributes), steps[1:], value)
    match step.name:
        case "reshape":
            return b.apply("reshape", [value], shape=base.shape)
        case "transpose":
            return b.transpose(value, sorting_order(attributes["permutation"]))
        case "reverse":
            return b.reverse(value, attributes["axes"])
        case "bitcast_convert":
            return b.bitcast(value, base.element)
    start, limit, stride = attributes["start"], attributes["limit"], attributes["stride"]
    if all(step == 1 for step in stride):
        return b.update_slice(base, value, start)
    chosen = b.constant(True, BOOL)
    for axis, step in enumerate(stride):
        if step == 1 and b.sizes.equal(value.shape[axis], base.shape[axis]):
            continue
        places = b.iota([base.shape[axis]])
        offset = places - start[axis]
        nearest = b.clamp(offset / step, 0, value.shape[axis])
        value = b.take(b.pad_axis(value, axis, 0, 1), nearest, axis)
        hit = (offset >= 0) & (places < limit[axis]) & b.eq(nearest * step, offset)
        chosen = chosen & b.broadcast(hit, base.shape, [axis])
    return b.select(chosen, value, base)
