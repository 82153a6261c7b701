"""Channels last from each convolution onwards, and matrix products in the forms that XLA's CPU runs best."""

import math

from lowering.ir import INT64, OPS, Builder, Module, Op, Tensor, Trait, sorting_order
from lowering.passes.cpu import products
from lowering.passes.rewriter import Patterns, Rewriter
from shape_inference import SizeEnv

FEW_ROWS = 32
_MOST_TAPS = 49  # each is a slice to compile
_PIXELS_PER_CHANNEL = 1
_PATTERNS = Patterns()


def _to_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


class _ChannelsLast(Rewriter):
    """Each value keeps its shape. One that is held channels last is a transpose, which its users undo."""

    def __init__(self, sizes: SizeEnv) -> None:
        super().__init__(Builder(sizes), _PATTERNS)
        self.held: set[Tensor] = set()

    def last(self, x: Tensor) -> Tensor:
        """Return `x` with its channels last. For a held value this cancels its transpose."""
        return self.b.transpose(x, _to_last(x.rank)) if x.rank else x

    def hold(self, x: Tensor) -> Tensor:
        """Return the channels-last `x` in PyTorch's order, by a transpose that its users can undo."""
        order = (0, x.rank - 1, *range(1, x.rank - 1))
        shape = tuple(x.shape[axis] for axis in order)
        # Not by `transpose`, which would cancel one that is meant to stay.
        (result,) = self.b.append("transpose", [x], {"permutation": order}, [(x.element, shape)])
        self.held.add(result)
        return result


@_PATTERNS.on(Trait.ELEMENTWISE, "concatenate", *(op.name for op in OPS.values() if op.per_axis))
def _on_any_layout(r: _ChannelsLast, op: Op, *operands: Tensor) -> Tensor | None:
    if r.held.isdisjoint(operands):
        return None
    attributes = dict(op.attributes)
    order = _to_last(operands[0].rank)
    attributes.update({key: [attributes[key][axis] for axis in order] for key in op.definition.per_axis})
    if op.name == "concatenate":
        attributes["axis"] = order.index(attributes["axis"])
    return r.hold(r.b.apply(op.name, list(map(r.last, operands)), **attributes))


@_PATTERNS.on("take")
def _take(r: _ChannelsLast, op: Op, x: Tensor, indices: Tensor) -> Tensor | None:
    axis = op.attributes["axis"]
    if x not in r.held or (indices.rank != 1 and axis < 2):
        return None
    return r.hold(_take_rows(r.b, r.last(x), indices, _to_last(x.rank).index(axis)))


def _take_rows(b: Builder, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Return a take along `axis` as one along the first axis.

    XLA gathers only along that, and would transpose the operand and the result to get there.
    """
    before = x.shape[:axis]
    length = x.shape[axis]
    after = x.shape[axis + 1 :]
    count = math.prod(before)
    if count == 1 or not after or not x.numel:
        return b.take(x, indices, axis)
    places = b.reshape(b.convert(indices, INT64), [1, indices.numel])
    places = b.clamp(places, 0, length - 1) + b.iota([count, 1], 0, INT64) * length
    rows = b.take(b.reshape(x, [count * length, *after]), b.reshape(places, [places.numel]), 0)
    return b.reshape(rows, [*before, *indices.shape, *after])


@_PATTERNS.on("reshape")
def _reshape(r: _ChannelsLast, op: Op, x: Tensor) -> Tensor | None:
    shape = op.results[0].shape
    if x not in r.held or shape[:2] != x.shape[:2]:
        return None
    return r.hold(r.b.reshape(r.last(x), [shape[0], *shape[2:], shape[1]]))


@_PATTERNS.on("reduce")
def _reduce(r: _ChannelsLast, op: Op, x: Tensor) -> Tensor | None:
    axes = op.attributes["axes"]
    order = _to_last(x.rank)
    if x not in r.held or 1 in axes:
        return None
    result = r.b.reduce(r.last(x), op.attributes["combiner"], list(map(order.index, axes)))
    return r.b.transpose(result, sorting_order([axis for axis in order if axis not in axes]))


@_PATTERNS.on("dot_general")
def _weight_first(r: _ChannelsLast, op: Op, x: Tensor, weight: Tensor) -> Tensor | None:
    """Put the weight first in a product with few rows, since XLA repacks the second operand on each run."""
    b = r.b
    axes = op.attributes
    (result,) = op.results
    if weight.rank != 2 or axes["lhs_batch"] or axes["lhs_contract"] != (x.rank - 1,):
        return None
    is_transposed = weight.made_by("transpose") is not None
    rows = math.prod(x.shape[:-1])
    if (axes["rhs_contract"] == (0,)) != is_transposed or not 1 < rows <= FEW_ROWS < min(weight.shape):
        return None
    stored = b.transpose(weight, [1, 0]) if is_transposed else weight
    product = b.dot_general(stored, b.reshape(x, [rows, x.shape[-1]]), ([1], [1]))
    return b.reshape(b.transpose(product, [1, 0]), result.shape)


@_PATTERNS.on("convolution")
def _convolution(r: _ChannelsLast, op: Op, x: Tensor, kernel: Tensor) -> Tensor:
    if min(op.attributes["low"]) >= 0 and 0 not in (x.numel, kernel.numel, op.results[0].numel):
        if (result := _as_kernel_gradient(r, op, x, kernel)) is not None:
            return result
        if (result := _by_taps(r, op, x, kernel)) is not None:
            return r.hold(result)
    return r.hold(r.last(r.copy(op, x, kernel)[0]))


def _is_plain(op: Op) -> bool:
    return {*op.attributes["lhs_dilation"], op.attributes["groups"]} == {1}


def _swapped(b: Builder, x: Tensor) -> Tensor:
    return b.move_axis(x, 0, 1)


def _is_swapped(x: Tensor) -> bool:
    made = x.made_by("transpose")
    return made is not None and made.attributes["permutation"] == (1, 0, *range(2, x.rank))


def _as_kernel_gradient(r: _ChannelsLast, op: Op, x: Tensor, grad: Tensor) -> Tensor | None:
    """Return the gradient of a kernel as a product of patches, or None if `op` is not a small one.

    With few pixels, transposing the result would cost more than gathering the patches.
    """
    _, features, *extent = op.results[0].shape
    is_small = math.prod(extent) <= _MOST_TAPS and grad.numel <= _PIXELS_PER_CHANNEL * features**2
    if not (is_small and _is_plain(op) and all(map(_is_swapped, op.operands))):
        return None
    images = (r.last(_swapped(r.b, each)) for each in (x, grad))
    return _swapped(r.b, products.kernel_gradient(r.b, op, *images))


def _by_taps(r: _ChannelsLast, op: Op, x: Tensor, kernel: Tensor) -> Tensor | None:
    """Return the convolution, channels last, from slices and products, or None if XLA's own is faster."""
    b = r.b
    groups = op.attributes["groups"]
    features, channels, *extent = kernel.shape
    if math.prod(extent) > _MOST_TAPS:
        return None
    if channels == 1 and groups == features:
        return products.depthwise(b, op, r.last(x), kernel)
    # With few pixels, transposing the kernel on each run would cost more than handling the patches.
    if groups == 1 and kernel.made_by("reverse") and x.numel <= _PIXELS_PER_CHANNEL * channels**2:
        weight = _swapped(b, b.reverse(kernel, range(2, x.rank)))
        return products.product_first(b, op, r.last(x), weight)
    is_prepared = kernel.made_by("transpose") is not None  # by `hoist_weights`
    spares_transpose = not is_prepared and op.results[0].numel <= features**2
    if _is_plain(op) and (math.prod(extent) == 1 or spares_transpose):
        return products.patches_first(b, op, r.last(x), kernel, is_prepared=is_prepared)
    return None


def lay_out_for_cpu(module: Module) -> Module:
    """Return `module` in the layouts that XLA's CPU runs best. It must be static, without composites."""
    if not any(op.name in ("convolution", "dot_general") for op in module.main.walk()):
        return module
    return _ChannelsLast(module.sizes).run(module)
