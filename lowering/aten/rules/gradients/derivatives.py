"""The gradient of each op of the graph that has no region. That at a complex number is as in PyTorch."""

from lowering.aten.rules.common import conjugate, cos, imag, real, rsqrt, sin
from lowering.aten.rules.shaping.padding import pad_or_crop
from lowering.ir import Builder, Op, Tensor, Unsupported, sorting_order
from lowering.ir.ops import spread
from lowering.library.selection import arg_extreme
from shape_inference.windows import window_extent


def add_gradient(b: Builder, op: Op, position: int, grad: Tensor, so_far: Tensor | None) -> Tensor:
    """Return `so_far` plus the gradient at one operand of `op`, given `grad` at its result."""
    x = op.operands[position]
    if op.name in ("take", "gather_nd"):  # they add in place, which matters in each round of a loop
        return _put_back(b, op, grad, b.full(x.shape, 0, x.element) if so_far is None else so_far)
    part = _of_movement(b, op, position, grad)
    part = _of_linear_arithmetic(b, op, position, grad) if part is None else part
    if part is None and not (x.is_complex or grad.is_complex):
        part = _of_real_arithmetic(b, op, position, grad)
    if part is None:
        raise Unsupported(f"its forward pass uses {op.name}, which has no gradient here")
    return part if so_far is None else so_far + part


def _of_linear_arithmetic(b: Builder, op: Op, position: int, grad: Tensor) -> Tensor | None:
    match op.name, position:
        case ("add", _) | ("subtract", 0):
            return grad
        case ("negate", _) | ("subtract", 1):
            return -grad
        case ("multiply", _) | ("divide", 0):
            return b.elementwise(op.name, grad, conjugate(op.operands[1 - position]))
        case "complex", _:
            return imag(grad) if position else real(grad)
        case "real", _:
            return b.convert(grad, op.operands[0].element)
        case "imag", _:
            return b.elementwise("complex", 0, grad)
        case "fft", _ if op.attributes["kind"] == "RFFT" and len(op.attributes["lengths"]) == 1:
            (length,) = op.attributes["lengths"]
            whole = b.pad_axis(grad, grad.rank - 1, 0, length - grad.shape[-1])
            return real(b.fft(whole, "IFFT", [length])) * length
    return None


def _of_real_arithmetic(b: Builder, op: Op, position: int, grad: Tensor) -> Tensor | None:
    x, result = op.operands[position], op.results[0]
    match op.name, position:
        case "divide", 1:
            return -grad * result / x
        case "maximum" | "minimum", _:  # at a tie the first gets none, as in ReLU
            first_wins = b.compare("GT" if op.name == "maximum" else "LT", *op.operands)
            return b.select(first_wins, *((0, grad) if position else (grad, 0)))
        case "select", _:
            return b.select(op.operands[0], *((grad, 0) if position == 1 else (0, grad)))
        case "convert", _:
            return b.convert(grad, x.element)
        case "abs", _:
            return grad * b.elementwise("sign", x)
        case "exponential", _:
            return grad * result
        case "log", _:  # a log of 0 that nothing depends on has no gradient
            return b.select(b.eq(grad, 0), 0, grad / x)
        case "logistic", _:
            return grad * result * (1 - result)
        case "tanh", _:
            return grad * (1 - result * result)
        case "sqrt", _:
            return grad * rsqrt(x) * 0.5
        case "rsqrt", _:
            return grad * result / x * -0.5
        case "sine", _:
            return grad * cos(x)
        case "cosine", _:
            return -grad * sin(x)
        case "reduce", _:
            return _of_reduction(b, op, grad)
        case "reduce_window", _ if op.attributes["combiner"] == "add":
            return _spread_over_windows(b, op, grad)
        case "dot_general", _:
            return _of_product(b, op, position, grad)
    return None


def _of_movement(b: Builder, op: Op, position: int, grad: Tensor) -> Tensor | None:
    x, attributes = op.operands[position], op.attributes
    match op.name, position:
        case "reshape", _:
            return b.reshape(grad, x.shape)
        case "transpose", _:
            return b.transpose(grad, sorting_order(attributes["permutation"]))
        case "reverse", _:
            return b.reverse(grad, attributes["axes"])
        case "broadcast_in_dim", _:
            kept = [axis for axis, size in zip(attributes["dims"], x.shape, strict=True) if size != 1]
            return b.reshape(b.reduce(grad, "add", [a for a in range(grad.rank) if a not in kept]), x.shape)
        case "slice", _:
            start, gaps = attributes["start"], [step - 1 for step in attributes["stride"]]
            lengths = map(spread, grad.shape, gaps)
            after = [size - low - length for size, low, length in zip(x.shape, start, lengths, strict=True)]
            return b.pad(grad, 0, start, after, gaps)
        case "pad", 0:
            low, gaps = attributes["low"], attributes["interior"]
            limit = [edge + spread(size, gap) for edge, size, gap in zip(low, x.shape, gaps, strict=True)]
            return b.slice(grad, low, limit, [gap + 1 for gap in gaps])
        case "concatenate", _:
            start = sum(part.shape[attributes["axis"]] for part in op.operands[:position])
            return b.slice_axis(grad, attributes["axis"], start, start + x.shape[attributes["axis"]])
        case "dynamic_update_slice", 0:
            return b.update_slice(grad, b.full(op.operands[1].shape, 0, x.element), op.operands[2:])
        case "dynamic_update_slice", 1:
            for axis, (start, size) in enumerate(zip(op.operands[2:], x.shape, strict=True)):
                if not b.sizes.equal(size, grad.shape[axis]):
                    grad = b.take(grad, b.iota([size]) + b.clamp(start, 0, grad.shape[axis] - size), axis)
            return grad
        case "scatter", _:
            return _of_scatter(b, op, position, grad)
    return None


def _of_reduction(b: Builder, op: Op, grad: Tensor) -> Tensor | None:
    x, combiner, axes = op.operands[0], op.attributes["combiner"], op.attributes["axes"]
    grad = b.unsqueeze(grad, *axes)
    if combiner == "add":
        return b.broadcast(grad, x.shape)
    if combiner == "multiply" or len(axes) > 1:
        return None
    first = arg_extreme(b, x, axes[0], largest=combiner == "maximum")  # it takes all, as in a pool
    return b.select(b.eq(b.iota(x.shape, axes[0]), b.unsqueeze(first, *axes)), grad, 0)


def _of_product(b: Builder, op: Op, position: int, grad: Tensor) -> Tensor:
    batch = [op.attributes[f"{side}_batch"] for side in ("lhs", "rhs")]
    summed = [op.attributes[f"{side}_contract"] for side in ("lhs", "rhs")]
    free = [
        [axis for axis in range(x.rank) if axis not in (*batch[side], *summed[side])]
        for side, x in enumerate(op.operands)
    ]
    other = 1 - position
    first = len(batch[0]) + (len(free[0]) if other else 0)  # where `grad` has the other operand's free axes
    contract = range(first, first + len(free[other])), free[other]
    result = b.dot_general(grad, op.operands[other], contract, (range(len(batch[0])), batch[other]))
    axes = [*batch[position], *free[position], *(summed[position][i] for i in sorting_order(summed[other]))]
    return b.transpose(result, sorting_order(axes))


def _of_scatter(b: Builder, op: Op, position: int, grad: Tensor) -> Tensor | None:
    """Where a scatter sets one place twice, its result is not defined, and neither is this."""
    (x, indices, _), combiner = op.operands, op.attributes["combiner"]
    if position == 0:
        if combiner == "set":
            return b.scatter(grad, indices, b.constant(0, x.element))
        return grad if combiner == "add" else None
    return b.gather_nd(grad, indices) if combiner in ("add", "set") else None


def _spread_over_windows(b: Builder, op: Op, grad: Tensor) -> Tensor:
    window, stride, low, dilation = (op.attributes[key] for key in ("window", "stride", "low", "dilation"))
    none, ones = [0] * grad.rank, [1] * grad.rank
    spaced = b.pad(grad, 0, none, none, [step - 1 for step in stride])
    before = [window_extent(*pair) - 1 - edge for *pair, edge in zip(window, dilation, low, strict=True)]
    after = [size + edge - n for size, edge, n in zip(op.operands[0].shape, low, spaced.shape, strict=True)]
    padded = pad_or_crop(b, spaced, before, after, 0)
    return b.reduce_window(padded, "add", window, ones, none, none, dilation)


def _put_back(b: Builder, op: Op, grad: Tensor, so_far: Tensor) -> Tensor:
    indices = op.operands[1]
    if op.name == "gather_nd":
        return b.scatter(so_far, indices, grad, "add")
    axis = op.attributes["axis"]
    addressed = range(axis, axis + indices.rank)
    updates = b.transpose(grad, [*addressed, *(a for a in range(grad.rank) if a not in addressed)])
    rows = b.scatter(b.move_axis(so_far, axis, 0), b.unsqueeze(indices, indices.rank), updates, "add")
    return b.move_axis(rows, 0, axis)
