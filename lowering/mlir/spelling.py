"""The StableHLO spelling of each graph op that has no body of its own: static if it can be, else dynamic."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lowering.ir import BOOL, INT32, Op, Tensor, dtypes
from lowering.ir.paths import portable_text
from lowering.mlir.bindings import (
    BINDS,
    CHECK,
    HIDES,
    KIND,
    SIZES,
    WEIGHT,
    elements,
    integer,
    integers,
    ir,
    stablehlo,
    tensor_type,
    text,
)
from lowering.mlir.scope import Scope
from lowering.mlir.user_ops import custom_call
from lowering.passes.exactness import number_in
from shape_inference import Size, format_size, is_static, symbol

Ints = Sequence[int]


def type_of(x: Tensor) -> Any:
    """Only the bounded form has ops with a "bounded" attribute, which lists axes."""
    return tensor_type(x.element, x.shape, x.bounded)


def spell(scope: Scope, op: Op, **more: Any) -> Sequence[Any]:
    operands = [scope.values[x] for x in op.operands]
    attributes = {key: value for key, value in op.attributes.items() if key != "dtype"}
    attributes.update(more)
    if op.name in _WITHOUT_ONE_RESULT:
        return _WITHOUT_ONE_RESULT[op.name](scope, op, *operands, **attributes)
    kind = type_of(op.results[0])
    if op.name in _SPELLINGS:
        return [_SPELLINGS[op.name](scope, op, kind, *operands, **attributes)]
    return [scope.one(op.name, kind, operands)]


def spell_exactly(scope: Scope, op: Op) -> Sequence[Any]:
    """Float arithmetic that a compiler can neither rewrite nor merge with what follows.

    A barrier would not do: XLA removes it before it fuses products into sums.
    """
    (result,), operands = op.results, [scope.values[x] for x in op.operands]
    flags = tensor_type(BOOL, result.shape, result.bounded)

    def hidden(keeps: Any, value: Any, other: Any) -> Any:
        return scope.one("select", type_of(result), [keeps, value, other], **{HIDES: ir.BoolAttr.get(True)})

    if op.name == "divide":  # the divisor is negated only where the result is NaN anyway
        witness, divisor = operands[number_in(op.operands[0]) is not None], operands[1]
        is_number = scope.compare("EQ", witness, witness, flags)
        operands[1] = hidden(is_number, divisor, scope.one("negate", divisor.type, [divisor]))
    value = scope.one(op.name, type_of(result), operands)
    # A test for NaN would not do here: LLVM drops it for what is computed from integers.
    whole = scope.one("floor", type_of(result), [value])
    return [hidden(scope.compare("NE", value, whole, flags), value, whole)]


def _size(scope: Scope, op: Op, kind: Any, size: Size) -> Any:
    return scope.one("convert", kind, [scope.size(size)], **{SIZES: text(format_size(size))})


def _convert(scope: Scope, op: Op, kind: Any, x: Any) -> Any:
    """XLA turns a product with a converted mask into a select, which gives 0 where PyTorch gives NaN."""
    (result,) = op.results
    if op.operands[0].element == BOOL and result.is_float:
        x = scope.one("convert", tensor_type(INT32, result.shape, result.bounded), [x])
    return scope.one("convert", kind, [x])


def _iota(scope: Scope, op: Op, kind: Any, shape: Sequence[Size]) -> Any:
    if is_static(*shape):
        return scope.one("iota", kind, [], iota_dimension=integer(0))
    return scope.one("dynamic_iota", kind, [scope.vector(shape)], iota_dimension=integer(0))


def _reshape(scope: Scope, op: Op, kind: Any, x: Any, shape: Sequence[Size]) -> Any:
    if is_static(*shape):
        return scope.one("reshape", kind, [x])
    return scope.one("dynamic_reshape", kind, [x, scope.vector(shape)])


def _broadcast(scope: Scope, op: Op, kind: Any, x: Any, shape: Sequence[Size], dims: Ints) -> Any:
    if is_static(*shape):
        return scope.one("broadcast_in_dim", kind, [x], broadcast_dimensions=integers(dims))
    operands = [x, scope.vector(shape)]
    return scope.one("dynamic_broadcast_in_dim", kind, operands, broadcast_dimensions=integers(dims))


def _slice(scope: Scope, op: Op, kind: Any, x: Any, start: Ints, limit: Ints, stride: Ints) -> Any:
    if not is_static(*start, *limit):
        return scope.one("real_dynamic_slice", kind, [x, *map(scope.vector, (start, limit, stride))])
    ranges = {"start_indices": start, "limit_indices": limit, "strides": stride}
    return scope.one("slice", kind, [x], **{key: integers(each) for key, each in ranges.items()})


def _pad(scope: Scope, op: Op, kind: Any, x: Any, value: Any, low: Ints, high: Ints, interior: Ints) -> Any:
    if not is_static(*low, *high):
        return scope.one("dynamic_pad", kind, [x, value, *map(scope.vector, (low, high, interior))])
    lists = {"edge_padding_low": low, "edge_padding_high": high, "interior_padding": interior}
    return scope.one("pad", kind, [x, value], **{key: integers(each) for key, each in lists.items()})


def _gather(scope: Scope, op: Op, kind: Any, x: Any, indices: Any, axis: int | None = None) -> Any:
    table, places = op.operands
    if axis is None:
        addressed, before, batch = list(range(places.shape[-1])), 0, places.rank - 1
    else:
        addressed, before, batch = [axis], axis, places.rank
    offsets = [a for a in range(op.results[0].rank) if not before <= a < before + batch]
    numbers = stablehlo.GatherDimensionNumbers.get(offsets, addressed, [], [], addressed, batch)
    sizes = [1 if a in addressed else size for a, size in enumerate(table.shape)]
    if is_static(*sizes):
        return scope.one("gather", kind, [x, indices], dimension_numbers=numbers, slice_sizes=integers(sizes))
    return scope.one("dynamic_gather", kind, [x, indices, scope.vector(sizes)], dimension_numbers=numbers)


def _combining(scope: Scope, made: Any, dtype: np.dtype, combiner: str) -> Any:
    body = scope.nested(made.regions[0], [tensor_type(dtype, ())] * 2)
    old, new = body.block.arguments
    body.add("return", [], [new if combiner == "set" else body.arithmetic(combiner, old, new)])
    return made.result


def _scatter(scope: Scope, op: Op, kind: Any, *operands: Any, combiner: str) -> Any:
    x, indices, updates = op.operands
    addressed, window = list(range(indices.shape[-1])), list(range(indices.rank - 1, updates.rank))
    numbers = stablehlo.ScatterDimensionNumbers.get(window, addressed, [], [], addressed, indices.rank - 1)
    made = scope.add("scatter", [kind], operands, 1, scatter_dimension_numbers=numbers)
    return _combining(scope, made, x.element, combiner)


def _reduction(scope: Scope, op: Op, kind: Any, x: Any, combiner: str, **attributes: Any) -> Any:
    dtype = op.results[0].element
    start = scope.constant(dtypes.to_array(dtypes.identity_of(combiner, dtype), dtype))
    return _combining(scope, scope.add(op.name, [kind], [x, start], 1, **attributes), dtype, combiner)


def _padding(low: Ints, high: Ints) -> dict[str, Any]:
    pairs = np.array([low, high], np.int64).T
    return {"padding": elements(pairs)} if pairs.any() else {}


def _reduce_window(
    scope: Scope, op: Op, kind: Any, x: Any, combiner: str, low: Ints, high: Ints, **lists: Ints
) -> Any:
    names = {"window": "window_dimensions", "stride": "window_strides", "dilation": "window_dilations"}
    attributes = {names[key]: integers(each) for key, each in lists.items()}
    return _reduction(scope, op, kind, x, combiner, **attributes, **_padding(low, high))


def _precision(precision: str) -> dict[str, Any]:
    both = [stablehlo.PrecisionAttr.get(precision.upper())] * 2
    return {} if precision == "default" else {"precision_config": ir.ArrayAttr.get(both)}


def _dot_general(scope: Scope, op: Op, kind: Any, *operands: Any, precision: str, **axes: Ints) -> Any:
    lists = (axes[key] for key in ("lhs_batch", "rhs_batch", "lhs_contract", "rhs_contract"))
    numbers = stablehlo.DotDimensionNumbers.get(*lists)
    return scope.one("dot_general", kind, operands, dot_dimension_numbers=numbers, **_precision(precision))


def _convolution(
    scope: Scope,
    op: Op,
    kind: Any,
    *operands: Any,
    low: Ints,
    high: Ints,
    groups: int,
    precision: str,
    **lists: Ints,
) -> Any:
    spatial = list(range(2, 2 + len(low)))
    names = {"stride": "window_strides", "lhs_dilation": "lhs_dilation", "dilation": "rhs_dilation"}
    return scope.one(
        "convolution",
        kind,
        operands,
        dimension_numbers=stablehlo.ConvDimensionNumbers.get(0, 1, spatial, 1, 0, spatial, 0, 1, spatial),
        feature_group_count=integer(groups),
        batch_group_count=integer(1),
        **{names[key]: integers(each) for key, each in lists.items()},
        **_padding(low, high),
        **_precision(precision),
    )


def _fft(scope: Scope, op: Op, result: Any, x: Any, /, kind: str, lengths: Ints) -> Any:
    transform = stablehlo.FftTypeAttr.get(kind)
    return scope.one("fft", result, [x], fft_type=transform, fft_length=integers(lengths))


def _sort(scope: Scope, op: Op, *operands: Any, axis: int, descending: bool) -> Sequence[Any]:
    types = [type_of(x) for x in op.results]
    made = scope.add("sort", types, operands, 1, dimension=integer(axis), is_stable=ir.BoolAttr.get(True))
    body = scope.nested(made.regions[0], [tensor_type(x.element, ()) for x in op.results for _ in range(2)])
    first, second = list(body.block.arguments)[:2]
    before = body.compare("GT" if descending else "LT", first, second)
    if op.results[0].is_float:
        small, large = (second, first) if descending else (first, second)
        nan_last = body.arithmetic("and", body.compare("EQ", small, small), body.compare("NE", large, large))
        before = body.arithmetic("or", before, nan_last)
    body.add("return", [], [before])
    return list(made.results)


def _bind_size(scope: Scope, op: Op, value: Any, name: str) -> Sequence[Any]:
    scope.known[symbol(name)] = scope.one("convert", value.type, [value], **{BINDS: text(name)})
    return []


def _check(scope: Scope, op: Op, ok: Any, message: str, kind: str) -> Sequence[Any]:
    """StableHLO cannot fail on a value, so this only marks `ok` for the consumers that can."""
    scope.one("convert", ok.type, [ok], **{CHECK: text(portable_text(message)), KIND: text(kind)})
    return []


def _renaming(**names: tuple[str, Callable[[Any], Any]]) -> Callable[..., Any]:
    def spelling(scope: Scope, op: Op, kind: Any, *operands: Any, **attributes: Any) -> Any:
        renamed = {names[key][0]: names[key][1](value) for key, value in attributes.items()}
        return scope.one(op.name, kind, operands, **renamed)

    return spelling


_SPELLINGS: Mapping[str, Callable[..., Any]] = {
    "constant": lambda scope, op, kind, value, name: scope.constant(
        value, **({WEIGHT: text(name)} if name else {})
    ),
    "size": _size,
    "convert": _convert,
    "iota": _iota,
    "reshape": _reshape,
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "pad": _pad,
    "take": _gather,
    "gather_nd": _gather,
    "scatter": _scatter,
    "reduce": lambda scope, op, kind, x, combiner, axes: _reduction(
        scope, op, kind, x, combiner, dimensions=integers(axes)
    ),
    "reduce_window": _reduce_window,
    "dot_general": _dot_general,
    "convolution": _convolution,
    "fft": _fft,
    "compare": lambda scope, op, kind, x, y, direction: scope.compare(direction, x, y, kind),
    "transpose": _renaming(permutation=("permutation", integers)),
    "reverse": _renaming(axes=("dimensions", integers)),
    "concatenate": _renaming(axis=("dimension", integer)),
    "dynamic_slice": _renaming(shape=("slice_sizes", integers)),
    "set_dimension_size": _renaming(axis=("dimension", integer)),
}
_WITHOUT_ONE_RESULT: Mapping[str, Callable[..., Sequence[Any]]] = {
    "sort": _sort,
    "custom_call": custom_call,
    "bind_size": _bind_size,
    "check": _check,
}
