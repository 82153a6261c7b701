"""The table of ops. `Builder`'s methods say what each computes; a target may `define` more of its own."""

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowering.ir import dtypes
from lowering.ir.errors import Unsupported
from shape_inference import Condition, Shape, Size, canonical, ceildiv, eq, le, maximum, product
from shape_inference.windows import window_count

Axes = Sequence[int]
Attributes = Mapping[str, Any]


class Trait(enum.Flag):
    ELEMENTWISE = enum.auto()  # its operands have the shape of its result
    COPIES = enum.auto()  # each element of the result is one of an operand's, so nothing is rounded
    REARRANGES = enum.auto()  # and those of its only operand, by a fixed rule
    LINEAR = enum.auto()  # in all its data operands together
    BILINEAR = enum.auto()
    ROUNDS = enum.auto()  # IEEE 754 fixes its result to the last bit
    APPROXIMATES = enum.auto()  # whereas this one's last bits depend on the consumer
    MIXES = enum.auto()  # it sums across an axis, in any order
    MAGNIFIES = enum.auto()  # the last bit of an operand can change the result by a whole unit
    RESIZES = enum.auto()  # its attributes give the sizes of its result, which may then be out of range
    FOLDS = enum.auto()  # the builder may merge it into its reader


@dataclass(frozen=True)
class OpDef:
    """`shape`, `element` and `needs` take the operands' shapes or element types, and then the attributes."""

    name: str
    operands: int | None  # None for any number
    attributes: frozenset[str]
    traits: Trait
    shape: Callable[..., Shape] | None = None  # None where whoever adds the op states its types
    element: Callable[..., np.dtype] = lambda x, *others, **attributes: x
    needs: Callable[..., Iterable[Condition]] = lambda *shapes, **attributes: ()
    sizes: Sequence[str] = ()  # the attributes that may hold symbolic sizes
    per_axis: Sequence[str] = ()  # those that have an entry for each axis of the first operand
    on_bool: str = ""  # the op that stands for it on bools

    def sizes_in(self, attributes: Attributes) -> list[Shape]:
        return [(attributes[key],) if key == "size" else attributes[key] for key in self.sizes]

    def map_sizes(self, attributes: Attributes, change: Callable[[Size], Size]) -> dict[str, Any]:
        result = dict(attributes)
        for key in self.sizes:
            result[key] = change(result[key]) if key == "size" else tuple(map(change, result[key]))
        return result

    def conditions(self, shapes: Sequence[Shape], attributes: Attributes) -> Iterator[Condition]:
        """Yield what makes its sizes well formed. Consumers check that even in a branch that does not run."""
        assert self.shape is not None
        attributes = self.map_sizes(attributes, canonical)
        if Trait.ELEMENTWISE in self.traits:
            for other in shapes[1:]:
                yield from _equal(shapes[0], other)
            return
        result = self.shape(*shapes, **attributes)
        yield from (le(0, size) for size in result)
        yield from self.needs(result, *shapes, **attributes)


OPS: dict[str, OpDef] = {}


def define(
    names: str, operands: int | None, attributes: str = "", traits: Trait | None = None, **more: Any
) -> None:
    for name in names.split():
        assert name not in OPS, f"{name} is defined twice"
        OPS[name] = OpDef(name, operands, frozenset(attributes.split()), traits or Trait(0), **more)


def checked(name: str, operands: int, attributes: Attributes) -> OpDef:
    """Return the definition of an op, or raise if it is given other operands or attributes than it takes."""
    if (op := OPS.get(name)) is None:
        raise Unsupported(f"there is no op {name!r}", "correct the rule")
    if op.operands not in (None, operands):
        raise Unsupported(f"{name} takes {op.operands} operands, not {operands}", "correct the rule")
    if attributes.keys() != op.attributes and name != "composite":
        reason = f"{name} takes the attributes {sorted(op.attributes)}, not {sorted(attributes)}"
        raise Unsupported(reason, "correct the rule")
    return op


# Shapes


def _first(x: Shape, *others: Shape, **attributes: Any) -> Shape:
    return x


def _stated(*operands: Shape, shape: Shape, **others: Any) -> Shape:
    return shape


def _without(shape: Shape, axes: Axes) -> Shape:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _with(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def spread(size: Size, gap: int) -> Size:
    """Return the length of an axis with `gap` elements between each two of its own."""
    return size + gap * maximum(size - 1, 0) if gap else size


def _sliced(x: Shape, start: Shape, limit: Shape, stride: Axes) -> Shape:
    return tuple(ceildiv(end - begin, step) for begin, end, step in zip(start, limit, stride, strict=True))


def _padded(x: Shape, value: Shape, low: Shape, high: Shape, interior: Axes) -> Shape:
    return tuple(a + spread(size, gap) + b for size, a, b, gap in zip(x, low, high, interior, strict=True))


def _multiplied(x: Shape, y: Shape, **axes: Axes) -> Shape:
    left, right = ([*axes[f"{side}_batch"], *axes[f"{side}_contract"]] for side in ("lhs", "rhs"))
    return tuple(x[axis] for axis in axes["lhs_batch"]) + _without(x, left) + _without(y, right)


def _windowed(x: Shape, window: Shape, **lists: Any) -> Shape:
    return tuple(map(window_count, x, window, *(lists[key] for key in ("stride", "low", "high", "dilation"))))


def _convolved(x: Shape, kernel: Shape, lhs_dilation: Axes, **lists: Any) -> Shape:
    image = tuple(spread(size, step - 1) for size, step in zip(x[2:], lhs_dilation, strict=True))
    return (x[0], kernel[0], *_windowed(image, kernel[2:], **lists))


def _transformed(x: Shape, kind: str, lengths: Axes) -> Shape:
    return (*x[:-1], lengths[-1] // 2 + 1 if kind == "RFFT" else lengths[-1])


# Element types


def _given(*operands: np.dtype, dtype: np.dtype, **others: Any) -> np.dtype:
    return dtype


def _bool(*operands: np.dtype, **attributes: Any) -> np.dtype:
    return dtypes.BOOL


def _fft_element(x: np.dtype, kind: str, lengths: Axes) -> np.dtype:
    return dtypes.real_of(x) if kind == "IRFFT" else dtypes.complex_of(x)


# What an op needs of its sizes, given the shape of its result


def _equal(a: Shape, b: Shape) -> Iterator[Condition]:
    return (eq(x, y) for x, y in zip(a, b, strict=True) if x != y)


def _only_ones_grow(result: Shape, x: Shape, shape: Shape, dims: Axes) -> Iterable[Condition]:
    return (eq(n, result[axis]) for n, axis in zip(x, dims, strict=True) if n not in (1, result[axis]))


def _lies_within(result: Shape, x: Shape, start: Shape, limit: Shape, stride: Axes) -> Iterable[Condition]:
    for begin, end, size in zip(start, limit, x, strict=True):
        yield from (le(0, begin), le(begin, end), le(end, size))


def _other_axes_agree(result: Shape, first: Shape, *others: Shape, axis: int) -> Iterable[Condition]:
    for other in others:
        yield from _equal(_without(first, [axis]), _without(other, [axis]))


def _updates_fit(
    result: Shape, x: Shape, indices: Shape, updates: Shape, combiner: str
) -> Iterable[Condition]:
    return _equal(updates, indices[:-1] + x[indices[-1] :])


def _paired_axes_agree(result: Shape, x: Shape, y: Shape, **axes: Axes) -> Iterable[Condition]:
    left, right = ([*axes[f"{side}_batch"], *axes[f"{side}_contract"]] for side in ("lhs", "rhs"))
    return _equal(tuple(x[axis] for axis in left), tuple(y[axis] for axis in right))


def _kernel_fits(result: Shape, x: Shape, kernel: Shape, groups: int, **window: Axes) -> Iterable[Condition]:
    return [eq(x[1], kernel[1] * groups), *(le(1, size) for size in result[2:])]


def _window_fits(result: Shape, x: Shape, window: Axes, **others: Any) -> Iterable[Condition]:
    return (le(1, size) for size, extent in zip(result, window, strict=True) if extent > 1)


def _signal_fits(result: Shape, x: Shape, kind: str, lengths: Axes) -> Iterable[Condition]:
    last = lengths[-1] // 2 + 1 if kind == "IRFFT" else lengths[-1]
    return _equal(x[-len(lengths) :], (*lengths[:-1], last))


def _elementwise(
    names: str, operands: int, traits: Trait | None = None, attributes: str = "", **more: Any
) -> None:
    define(names, operands, attributes, Trait.ELEMENTWISE | (traits or Trait(0)), shape=_first, **more)


_MOVES = Trait.COPIES | Trait.LINEAR
_VIEW = _MOVES | Trait.REARRANGES
_PRODUCT = Trait.BILINEAR | Trait.MIXES | Trait.APPROXIMATES
_WINDOW = ("window", "stride", "low", "high", "dilation")

# fmt: off
define("constant", 0, "value name", Trait.COPIES | Trait.FOLDS, shape=lambda value, name: value.shape,
       element=lambda value, name: value.dtype)
define("size", 0, "size dtype", Trait.FOLDS, shape=lambda size, dtype: (), element=_given, sizes=["size"])
define("iota", 0, "shape dtype", Trait.FOLDS | Trait.RESIZES, shape=_stated, element=_given, sizes=["shape"])

_elementwise("cosine exponential exponential_minus_one log log_plus_one logistic rsqrt sine tanh", 1,
             Trait.APPROXIMATES)
_elementwise("ceil floor round_nearest_even sign", 1, Trait.MAGNIFIES)
_elementwise("abs real imag", 1, element=dtypes.real_of)
_elementwise("is_finite", 1, element=_bool)
_elementwise("negate", 1, Trait.LINEAR)
_elementwise("not", 1)
_elementwise("sqrt", 1, Trait.ROUNDS)
_elementwise("convert", 1, Trait.LINEAR | Trait.FOLDS, "dtype", element=_given)
_elementwise("bitcast_convert", 1, Trait.MAGNIFIES, "dtype", element=_given)
_elementwise("add", 2, Trait.ROUNDS | Trait.LINEAR, on_bool="or")
_elementwise("subtract", 2, Trait.ROUNDS | Trait.LINEAR)
_elementwise("multiply", 2, Trait.ROUNDS | Trait.BILINEAR, on_bool="and")
_elementwise("divide", 2, Trait.ROUNDS)
_elementwise("remainder", 2, Trait.MAGNIFIES)
_elementwise("atan2 power", 2, Trait.APPROXIMATES)
_elementwise("maximum", 2, Trait.COPIES, on_bool="or")
_elementwise("minimum", 2, Trait.COPIES, on_bool="and")
_elementwise("and or xor shift_left shift_right_arithmetic shift_right_logical", 2)
_elementwise("complex", 2, element=lambda real, imag: dtypes.complex_of(real))
_elementwise("compare", 2, attributes="direction", element=_bool)
_elementwise("select", 3, _MOVES, element=lambda where, x, y: y)

define("reshape", 1, "shape", _VIEW | Trait.FOLDS | Trait.RESIZES, shape=_stated, sizes=["shape"],
       needs=lambda result, x, shape: [eq(product(x), product(result))])
define("broadcast_in_dim", 1, "shape dims", _VIEW | Trait.FOLDS | Trait.RESIZES, shape=_stated,
       sizes=["shape"], needs=_only_ones_grow)
define("transpose", 1, "permutation", _VIEW | Trait.FOLDS,
       shape=lambda x, permutation: tuple(x[axis] for axis in permutation))
define("slice", 1, "start limit stride", _VIEW | Trait.RESIZES, shape=_sliced, needs=_lies_within,
       sizes=["start", "limit"], per_axis=["start", "limit", "stride"])
define("reverse", 1, "axes", _VIEW, shape=_first)
define("pad", 2, "low high interior", _MOVES | Trait.RESIZES, shape=_padded, sizes=["low", "high"],
       per_axis=["low", "high", "interior"],
       needs=lambda result, x, value, low, high, interior: [le(0, size) for size in (*low, *high)])
define("concatenate", None, "axis", _MOVES, needs=_other_axes_agree,
       shape=lambda *parts, axis: _with(parts[0], axis, sum(part[axis] for part in parts)))
define("dynamic_slice", None, "shape", _MOVES, shape=_stated, sizes=["shape"],
       needs=lambda result, x, *starts, shape: map(le, result, x))
define("dynamic_update_slice", None, "", _MOVES, shape=_first,
       needs=lambda result, x, update, *starts: map(le, update, x))
define("take", 2, "axis", _MOVES, shape=lambda x, indices, axis: x[:axis] + indices + x[axis + 1 :])
define("gather_nd", 2, "", _MOVES, shape=lambda x, indices: indices[:-1] + x[indices[-1] :])
define("scatter", 3, "combiner", shape=_first, needs=_updates_fit)

define("reduce", 1, "combiner axes", shape=lambda x, combiner, axes: _without(x, axes))
define("reduce_window", 1, " ".join(["combiner", *_WINDOW]), Trait.RESIZES, shape=_windowed,
       needs=_window_fits, per_axis=_WINDOW)
define("dot_general", 2, "lhs_batch rhs_batch lhs_contract rhs_contract", _PRODUCT, shape=_multiplied,
       needs=_paired_axes_agree)
define("convolution", 2, "stride low high lhs_dilation dilation groups", _PRODUCT | Trait.RESIZES,
       shape=_convolved, needs=_kernel_fits)
define("fft", 1, "kind lengths", Trait.MIXES | Trait.APPROXIMATES, shape=_transformed, element=_fft_element,
       needs=_signal_fits)
define("sort", None, "axis descending", Trait.COPIES)

define("while", None, "", Trait.COPIES)
define("if", 1, "", Trait.COPIES)
define("composite", None, "name", Trait.COPIES)  # and any attributes of its own. Its body does the rounding
define("custom_call", None, "target attributes")
define("bind_size", 1, "name")
define("check", 1, "message kind")
# fmt: on
