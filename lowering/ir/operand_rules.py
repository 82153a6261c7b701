"""What each op accepts: the element types and ranks of its operands, and the values of its attributes.

A rule takes the operands and then the attributes, and raises `IllTyped`. Whether symbolic sizes fit is
a matter for the prover, and so for `OpDef.conditions`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from lowering.ir import dtypes
from lowering.ir.ops import Axes

if TYPE_CHECKING:
    from lowering.ir.graph import Tensor

_Rule = TypeVar("_Rule", bound=Callable[..., None])

OPERAND_RULES: dict[str, Callable[..., None]] = {}

# The families of element types, by numpy's letter for each. To numpy, bfloat16 is raw bytes.
_KINDS = {"bool": "b", "signed": "i", "integer": "iu", "float": "fV", "complex": "c"}
_NUMBERS = ("integer", "float", "complex")
_ANY = ("bool", *_NUMBERS)
_ELEMENTWISE = {
    "atan2 cosine exponential exponential_minus_one log log_plus_one": ("float", "complex"),
    "imag logistic real rsqrt sine sqrt tanh": ("float", "complex"),
    "ceil complex floor is_finite round_nearest_even": ("float",),
    "abs sign": ("signed", "float", "complex"),
    "divide negate power remainder subtract": _NUMBERS,
    "add maximum minimum multiply": _ANY,
    "and not or xor": ("bool", "integer"),
    "shift_left shift_right_arithmetic shift_right_logical": ("integer",),
}
_COMBINERS = ("add", "multiply", "maximum", "minimum", "and", "or", "xor")
_DIRECTIONS = ("EQ", "NE", "LT", "LE", "GT", "GE")


class IllTyped(Exception):
    """An op breaks a rule. The verifier adds which op it is."""


def expect(holds: bool, complaint: str) -> None:
    if not holds:
        raise IllTyped(complaint)


def _rule(*names: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        OPERAND_RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _of_family(x: Tensor, *families: str, what: str = "operands") -> None:
    if not any(x.element.kind in _KINDS[family] for family in families):
        raise IllTyped(f"its {what} must be {' or '.join(families)}, not {x.element}")


def _same_element(first: Tensor, *others: Tensor) -> None:
    expect(all(x.element == first.element for x in others), "its operands must have one element type")


def _same_rank(first: Tensor, *others: Tensor) -> None:
    expect(all(x.rank == first.rank for x in others), "its operands must have one rank")


def _axes_of(rank: int, axes: Axes) -> None:
    if len(set(axes)) != len(axes) or not all(0 <= axis < rank for axis in axes):
        raise IllTyped(f"{list(axes)} are not distinct axes of a tensor of rank {rank}")


def _one_for_each(count: int, **lists: Sequence[Any]) -> None:
    for name, entries in lists.items():
        expect(len(entries) == count, f"{name} must have {count} entries")


def _at_least(least: int, **lists: Axes) -> None:
    for name, entries in lists.items():
        expect(all(entry >= least for entry in entries), f"each entry of {name} must be at least {least}")


def _combines(combiner: str, x: Tensor) -> None:
    expect(combiner in _COMBINERS, f"its combiner must be one of {', '.join(_COMBINERS)}")
    OPERAND_RULES[combiner](x)


def _corner_of(x: Tensor, starts: Sequence[Tensor]) -> None:
    expect(len(starts) == x.rank, "it needs a start for each axis")
    for start in starts:
        _of_family(start, "integer", what="starts")
        _same_element(starts[0], start)
        expect(start.rank == 0, "its starts must be scalars")


def _elementwise(families: Sequence[str]) -> Callable[..., None]:
    def rule(x: Tensor, *others: Tensor) -> None:
        _of_family(x, *families)
        _same_element(x, *others)
        _same_rank(x, *others)

    return rule


for _names, _families in _ELEMENTWISE.items():
    _rule(*_names.split())(_elementwise(_families))


@_rule("constant", "size", "convert", "reshape")
def _anything(*operands: Tensor, **attributes: Any) -> None:
    pass


@_rule("iota")
def _iota(shape: Sequence[Any], dtype: np.dtype) -> None:
    _one_for_each(1, shape=shape)
    expect(dtype != dtypes.BOOL, "it cannot count in bools")


@_rule("bitcast_convert")
def _bitcast(x: Tensor, dtype: np.dtype) -> None:
    expect(x.element.itemsize == dtype.itemsize, "both element types must have one width")


@_rule("compare")
def _compare(x: Tensor, y: Tensor, direction: str) -> None:
    expect(direction in _DIRECTIONS, f"its direction must be one of {', '.join(_DIRECTIONS)}")
    _same_element(x, y)
    _same_rank(x, y)


@_rule("select")
def _select(where: Tensor, x: Tensor, y: Tensor) -> None:
    _of_family(where, "bool", what="condition")
    _same_element(x, y)
    _same_rank(where, x, y)


@_rule("broadcast_in_dim")
def _broadcast(x: Tensor, shape: Sequence[Any], dims: Axes) -> None:
    _one_for_each(x.rank, dims=dims)
    _axes_of(len(shape), dims)


@_rule("transpose")
def _transpose(x: Tensor, permutation: Axes) -> None:
    _one_for_each(x.rank, permutation=permutation)
    _axes_of(x.rank, permutation)


@_rule("slice")
def _slice(x: Tensor, **lists: Sequence[Any]) -> None:
    _one_for_each(x.rank, **lists)
    _at_least(1, stride=lists["stride"])


@_rule("reverse")
def _reverse(x: Tensor, axes: Axes) -> None:
    _axes_of(x.rank, axes)


@_rule("pad")
def _pad(x: Tensor, value: Tensor, **lists: Sequence[Any]) -> None:
    _same_element(x, value)
    expect(value.rank == 0, "its padding value must be a scalar")
    _one_for_each(x.rank, **lists)
    _at_least(0, interior=lists["interior"])


@_rule("concatenate")
def _concatenate(*parts: Tensor, axis: int) -> None:
    _same_element(*parts)
    _same_rank(*parts)
    _axes_of(parts[0].rank, [axis])


@_rule("dynamic_slice")
def _dynamic_slice(x: Tensor, *starts: Tensor, shape: Sequence[Any]) -> None:
    _corner_of(x, starts)
    _one_for_each(x.rank, shape=shape)


@_rule("dynamic_update_slice")
def _dynamic_update_slice(x: Tensor, update: Tensor, *starts: Tensor) -> None:
    _same_element(x, update)
    _same_rank(x, update)
    _corner_of(x, starts)


@_rule("take")
def _take(x: Tensor, indices: Tensor, axis: int) -> None:
    _of_family(indices, "integer", what="indices")
    _axes_of(x.rank, [axis])


@_rule("gather_nd")
def _gather(x: Tensor, indices: Tensor) -> None:
    _of_family(indices, "integer", what="indices")
    depth = indices.shape[-1] if indices.rank else None
    fits = isinstance(depth, int) and depth <= x.rank
    expect(fits, "the last axis of its indices must have a fixed size, up to the operand's rank")


@_rule("scatter")
def _scatter(x: Tensor, indices: Tensor, updates: Tensor, combiner: str) -> None:
    _gather(x, indices)
    _same_element(x, updates)
    rank = indices.rank - 1 + x.rank - indices.shape[-1]
    expect(updates.rank == rank, f"its updates must have rank {rank}")
    if combiner != "set":
        _combines(combiner, x)


@_rule("reduce")
def _reduce(x: Tensor, combiner: str, axes: Axes) -> None:
    _combines(combiner, x)
    _axes_of(x.rank, axes)


@_rule("reduce_window")
def _reduce_window(x: Tensor, combiner: str, **lists: Axes) -> None:
    _combines(combiner, x)
    _one_for_each(x.rank, **lists)
    _at_least(1, window=lists["window"], stride=lists["stride"], dilation=lists["dilation"])


@_rule("dot_general")
def _dot_general(x: Tensor, y: Tensor, **axes: Axes) -> None:
    _same_element(x, y)
    _axes_of(x.rank, [*axes["lhs_batch"], *axes["lhs_contract"]])
    _axes_of(y.rank, [*axes["rhs_batch"], *axes["rhs_contract"]])
    _one_for_each(len(axes["lhs_batch"]), rhs_batch=axes["rhs_batch"])
    _one_for_each(len(axes["lhs_contract"]), rhs_contract=axes["rhs_contract"])


@_rule("convolution")
def _convolution(x: Tensor, kernel: Tensor, groups: int, **lists: Axes) -> None:
    _same_element(x, kernel)
    _same_rank(x, kernel)
    _one_for_each(x.rank - 2, **lists)
    _at_least(1, stride=lists["stride"], dilation=lists["dilation"], lhs_dilation=lists["lhs_dilation"])


@_rule("fft")
def _fft(x: Tensor, kind: str, lengths: Axes) -> None:
    expect(kind in ("FFT", "IFFT", "RFFT", "IRFFT"), "its kind must be FFT, IFFT, RFFT or IRFFT")
    _of_family(x, "float" if kind == "RFFT" else "complex")
    expect(1 <= len(lengths) <= x.rank, "it needs a length for each axis that it transforms")


@_rule("sort")
def _sort(*operands: Tensor, axis: int, descending: bool) -> None:
    _same_rank(*operands)
    _axes_of(operands[0].rank, [axis])


@_rule("if", "check")
def _takes_a_truth(test: Tensor, **attributes: Any) -> None:
    expect(test.element == dtypes.BOOL and test.rank == 0, "its condition must be a bool scalar")


@_rule("bind_size")
def _bind_size(value: Tensor, name: str) -> None:
    expect(dtypes.is_integer(value.element) and value.rank == 0, "its operand must be an integer scalar")
