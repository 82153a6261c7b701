"""Matrix products and einsum."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from lowering.aten.promotion import narrow, promoting, result_type, widen
from lowering.aten.registry import aten, rule
from lowering.aten.rules.common import conjugate, existing, scaled, total, with_rank
from lowering.ir import Builder, Tensor

_Term = tuple[Tensor, list[str]]  # a tensor, and a label for each axis


@rule(
    aten.matmul,
    aten.linalg_matmul,
    aten.mm.default,
    aten.bmm.default,
    aten.mv,
    aten.dot,
    aten._sparse_mm.default,
)
@promoting(2)
def matmul(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    if y.rank <= 2 or x.rank == 1:
        return b.dot_general(x, y, ([x.rank - 1], [max(y.rank - 2, 0)]))
    batch = b.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    x, y = (b.broadcast(each, batch + each.shape[-2:]) for each in (x, y))
    lead = range(len(batch))
    return b.dot_general(x, y, ([x.rank - 1], [y.rank - 2]), (lead, lead))


@rule(aten.vdot)
def vdot(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return matmul(b, conjugate(x), y)


@rule(aten.linear)
@promoting(3)
def linear(b: Builder, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result = b.dot_general(x, weight, ([x.rank - 1], [weight.rank - 1]))
    return result if bias is None else result + bias


def _accumulate(start: Tensor, update: Tensor, beta: Any, alpha: Any) -> Tensor:
    """A `beta` of 0 also hides any NaN in `start`."""
    return scaled(update, alpha) if beta == 0 else scaled(update, alpha) + scaled(start, beta)


@rule(aten.addmm.default, aten.addmv, aten.baddbmm.default)
@promoting(3)
def addmm(b: Builder, start: Tensor, x: Tensor, y: Tensor, beta: Any, alpha: Any) -> Tensor:
    return _accumulate(start, matmul(b, x, y), beta, alpha)


@rule(aten.addbmm)
@promoting(3)
def addbmm(b: Builder, start: Tensor, x: Tensor, y: Tensor, beta: Any, alpha: Any) -> Tensor:
    return _accumulate(start, b.dot_general(x, y, ([0, 2], [0, 1])), beta, alpha)


@rule(aten.outer, aten.ger)
@promoting(2)
def outer(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return b.unsqueeze(x, 1) * y


def _labels(subscripts: str, rank: int) -> list[str]:
    """The axes under an ellipsis are numbered from the right, so that they broadcast."""
    before, dots, after = subscripts.partition("...")
    hidden = rank - len(before) - len(after) if dots else 0
    return [*before, *(str(i) for i in reversed(range(hidden))), *after]


def _output_labels(equation: str, terms: Sequence[_Term]) -> list[str]:
    counts = Counter(label for _, labels in terms for label in labels)
    _, arrow, output = equation.partition("->")
    if not arrow:
        output = "..." + "".join(sorted(label for label, n in counts.items() if n == 1 and label.isalpha()))
    return _labels(output, len(output.replace("...", "")) + sum(map(str.isdigit, counts)))


def _keeping(b: Builder, term: _Term, needed: set[str]) -> _Term:
    """Take the diagonal of each repeated label, and sum over the labels that are not `needed`."""
    x, labels = term
    for label, count in Counter(labels).items():
        for _ in range(count - 1):
            first = labels.index(label)
            second = labels.index(label, first + 1)
            on_diagonal = b.eq(b.iota(x.shape, first), b.iota(x.shape, second))
            x = b.reduce(b.select(on_diagonal, x, 0), "add", [second])
            labels = labels[:second] + labels[second + 1 :]
    summed = [axis for axis, label in enumerate(labels) if label not in needed]
    return b.reduce(x, "add", summed), [label for label in labels if label in needed]


def _contract(b: Builder, left: _Term, right: _Term, needed: set[str]) -> _Term:
    x, x_labels = _keeping(b, left, needed | {*right[1]})
    y, y_labels = _keeping(b, right, needed | {*x_labels})
    shared = [label for label in x_labels if label in y_labels]
    sizes = {
        label: b.broadcast_shapes((x.shape[x_labels.index(label)],), (y.shape[y_labels.index(label)],))[0]
        for label in shared
    }
    x, y = (
        b.broadcast(each, [sizes.get(label, size) for label, size in zip(labels, each.shape, strict=True)])
        for each, labels in ((x, x_labels), (y, y_labels))
    )

    def axes(labels: list[str]) -> tuple[list[int], list[int]]:
        return list(map(x_labels.index, labels)), list(map(y_labels.index, labels))

    batch = [label for label in shared if label in needed]
    result = b.dot_general(x, y, axes([label for label in shared if label not in needed]), axes(batch))
    return result, batch + [label for label in x_labels + y_labels if label not in shared]


def _cheapest_pair(b: Builder, terms: Sequence[_Term]) -> Sequence[int]:
    """The two terms that take the fewest multiplications at the example's sizes, if they share an axis."""

    def cost(pair: Sequence[int]) -> tuple[bool, int]:
        (x, x_labels), (y, y_labels) = (terms[i] for i in pair)
        sizes = dict(zip(x_labels + y_labels, x.shape + y.shape, strict=True))
        return set(x_labels).isdisjoint(y_labels), math.prod(b.sizes.example(n) or 1 for n in sizes.values())

    return min(itertools.combinations(range(len(terms)), 2), key=cost)


@rule(aten.einsum.default)
def einsum(b: Builder, equation: str, operands: Sequence[Tensor], path: Sequence[int] | None) -> Tensor:
    dtype, equation = result_type(*operands), equation.replace(" ", "")
    inputs = equation.partition("->")[0].split(",")
    terms = [(widen(b, x, dtype), _labels(text, x.rank)) for x, text in zip(operands, inputs, strict=True)]
    output = _output_labels(equation, terms)
    for step in range(len(terms) - 1):
        first, second = sorted(path[2 * step : 2 * step + 2]) if path else _cheapest_pair(b, terms)
        right, left = terms.pop(second), terms.pop(first)
        needed = {*output, *(label for _, labels in terms for label in labels)}
        terms.append(_contract(b, left, right, needed))
    result, labels = _keeping(b, terms[0], {*output})
    return narrow(b, b.transpose(result, [labels.index(label) for label in output]), dtype)


@rule(aten.tensordot)
@promoting(2)
def tensordot(b: Builder, x: Tensor, y: Tensor, x_dims: Sequence[int], y_dims: Sequence[int]) -> Tensor:
    x_labels, y_labels = [f"x{i}" for i in range(x.rank)], [f"y{i}" for i in range(y.rank)]
    for x_dim, y_dim in zip(x_dims, y_dims, strict=True):
        y_labels[y_dim] = x_labels[x_dim]
    return _contract(b, (x, x_labels), (y, y_labels), {*x_labels} ^ {*y_labels})[0]


@rule(aten._trilinear)
@promoting(3)
def trilinear(b: Builder, *args: Any) -> Tensor:
    """Each of three tensors lacks some of the axes of their product, which is summed over others."""
    operands, lacking, summed = args[:3], args[3:6], args[6]
    rank = operands[0].rank + len(lacking[0])

    def others(axes: Sequence[int]) -> list[str]:
        return [str(axis) for axis in range(rank) if axis not in axes and axis - rank not in axes]

    first, second, third = zip(operands, map(others, lacking), strict=True)
    output = others(summed)
    result, labels = _contract(b, _contract(b, first, second, {*output, *third[1]}), third, {*output})
    return b.transpose(result, [labels.index(label) for label in output])


@rule(aten._int_mm)
def integer_matmul(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return matmul(b, b.convert(x, torch.int32), b.convert(y, torch.int32))


@rule(aten._weight_int8pack_mm)
@promoting()
def int8_weight_linear(b: Builder, x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return linear(b, x, b.convert(weight, x.dtype)) * b.convert(scales, x.dtype)


@rule(*existing("_grouped_mm"))
def grouped_matmul(
    b: Builder, x: Tensor, y: Tensor, ends: Tensor | None, bias: Tensor | None, dtype: torch.dtype | None
) -> Any:
    """The rows of `x` come in groups, each with its own matrix. Every row meets every matrix."""
    if bias is not None or y.rank != 3:
        return NotImplemented
    if ends is None:
        return b.convert(matmul(b, x, y), dtype or x.dtype)
    ends, rows = b.convert(ends, torch.int32), b.iota([x.shape[0], 1])
    starts = b.slice_axis(b.pad_axis(ends, 0, 1, 0), 0, 0, ends.shape[0])
    own = b.unsqueeze((rows >= starts) & (rows < ends), 2)
    products = b.dot_general(widen(b, x), widen(b, y), ([1], [1]))
    return b.convert(total(b.select(own, products, 0), 1), dtype or x.dtype)


@rule(aten.kron)
@promoting(2)
def kron(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    rank = max(x.rank, y.rank)
    x, y = with_rank(b, x, rank), with_rank(b, y, rank)
    blocks = b.unsqueeze(x, *range(1, 2 * rank, 2)) * b.unsqueeze(y, *range(0, 2 * rank, 2))
    return b.reshape(blocks, [outer * inner for outer, inner in zip(x.shape, y.shape, strict=True)])


@rule(aten.linalg_multi_dot, aten.chain_matmul)
def multi_dot(b: Builder, factors: Sequence[Tensor]) -> Tensor:
    """Greedily: first the product that removes the axis that is longest in the example."""
    factors = list(factors)
    while len(factors) > 1:
        i = max(range(len(factors) - 1), key=lambda i: b.sizes.example(factors[i].shape[-1]) or 0)
        factors[i : i + 2] = [matmul(b, *factors[i : i + 2])]
    return factors[0]
