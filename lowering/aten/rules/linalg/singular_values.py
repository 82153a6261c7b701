"""The parts of `torch.linalg` that rest on singular values or on norms, for real matrices."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from lowering.aten.context import Context
from lowering.aten.promotion import narrow, widen
from lowering.aten.registry import aten, rule
from lowering.aten.rules.common import absolute, ceil, is_finite, log, sqrt, total
from lowering.aten.rules.linalg import factorisations
from lowering.aten.rules.linalg.factorisations import identity_like
from lowering.aten.rules.linalg.matmul import matmul
from lowering.aten.rules.linalg.solvers import Tensors, are_vectors
from lowering.aten.rules.reductions.aggregates import amax, amin, vector_norm
from lowering.ir import Builder, Tensor, Unsupported
from lowering.ir.graph import require_real
from lowering.library.positions import diagonal_offsets, take_along
from lowering.library.scans import counted_loop
from lowering.library.triangular import transposed
from shape_inference import maximum, minimum

_TAYLOR_TERMS = {torch.float32: 12, torch.float64: 20}  # enough for a matrix of norm 1


def _magnitude(b: Builder, a: Tensor) -> Tensor:
    """The largest absolute row sum of each matrix, or 1 if that is 0."""
    require_real(a)
    norm = b.reduce(total(absolute(a), -1, keepdim=True), "maximum", [a.rank - 2], keepdim=True)
    return b.select(norm > 0, norm, 1)


def refuse_vectors(values_only: str) -> Unsupported:
    return Unsupported(
        "the signs of these vectors are LAPACK's own choice, so they would differ from PyTorch's",
        f"use {values_only} or torch.linalg.pinv, or factorise outside the model",
    )


def _in_order(b: Builder, values: Tensor, matrices: Sequence[Tensor], descending: bool) -> Sequence[Tensor]:
    """The sorted `values`, and then each of `matrices` with its columns in that order."""
    last = values.rank - 1
    if not matrices:
        return b.sort([values], last, descending)
    values, order = b.sort([values, b.iota(values.shape, last)], last, descending)
    return [values, *(take_along(b, x, b.unsqueeze(order, last), last + 1) for x in matrices)]


@rule(aten._linalg_svd)
def svd(b: Context, a: Tensor, full_matrices: bool, compute_uv: bool, driver: str | None = None) -> Tensors:
    if compute_uv and (b.signs_matter or full_matrices):
        raise refuse_vectors("torch.linalg.svdvals")
    scale, last = _magnitude(b, a), a.rank - 2
    columns, v = factorisations.orthogonalise(b, a / scale)
    lengths = sqrt(total(columns * columns, -2, keepdim=True))
    vectors = [columns / b.select(lengths > 0, lengths, 1), v] if compute_uv else []
    ordered = _in_order(b, b.squeeze(lengths * scale, last), vectors, descending=True)
    values, *vectors = (b.slice_axis(x, x.rank - 1, 0, minimum(*a.shape[-2:])) for x in ordered)
    nothing = b.full([0], 0, a.dtype)
    return (vectors[0], values, transposed(vectors[1])) if compute_uv else (nothing, values, nothing)


rule(aten.linalg_svdvals)(lambda b, a, driver: svd(b, a, False, False)[1])


def _symmetric(b: Builder, a: Tensor, triangle: str = "L") -> Tensor:
    offsets = diagonal_offsets(b, *a.shape[-2:])
    return b.select(offsets <= 0 if triangle.upper() == "L" else offsets >= 0, a, transposed(a))


@rule(aten._linalg_eigh)
def eigh(b: Context, a: Tensor, triangle: str, compute_v: bool) -> Tensors:
    """A shift makes the matrix positive definite, so that its singular vectors are its eigenvectors."""
    if compute_v and b.signs_matter:
        raise refuse_vectors("torch.linalg.eigvalsh")
    a = _symmetric(b, a, triangle)
    shifted = a / _magnitude(b, a) + identity_like(a, *a.shape[-2:]) * 1.125
    vectors = factorisations.orthogonalise(b, shifted)[1]
    values = total(vectors * matmul(b, a, vectors), -2) / total(vectors * vectors, -2)
    values, *ordered = _in_order(b, values, [vectors] if compute_v else [], descending=False)
    return values, ordered[0] if compute_v else b.full([0], 0, a.dtype)


rule(aten.linalg_eigvalsh)(lambda b, a, triangle: eigh(b, a, triangle, False)[0])


def _spectrum(b: Builder, a: Tensor, atol: Any, rtol: Any, hermitian: bool) -> Sequence[Tensor]:
    """`a @ v` and `v` of `orthogonalise`, the singular values as a row, and which of those count."""
    a = _symmetric(b, a) if hermitian else a
    scale = _magnitude(b, a)
    columns, v = factorisations.orthogonalise(b, a / scale)
    values = sqrt(total(columns * columns, -2, keepdim=True)) * scale

    def per_matrix(tolerance: Any) -> Tensor:
        tolerance = b.tensor(tolerance, a.dtype)
        return b.unsqueeze(tolerance, tolerance.rank, tolerance.rank + 1)

    atol = per_matrix(0 if atol is None else atol)
    default = b.select(atol > 0, 0, per_matrix(maximum(*a.shape[-2:])) * torch.finfo(a.dtype).eps)
    largest = b.reduce(values, "maximum", [a.rank - 1], keepdim=True)
    cutoff = b.maximum(atol, (default if rtol is None else per_matrix(rtol)) * largest)
    return columns * scale, v, values, values > cutoff


@rule(aten.linalg_pinv.atol_rtol_tensor, aten.linalg_pinv.atol_rtol_float)
def pseudo_inverse(b: Builder, a: Tensor, atol: Any, rtol: Any, hermitian: bool) -> Tensor:
    columns, v, values, kept = _spectrum(b, a, atol, rtol, hermitian)
    return matmul(b, b.select(kept, v / values, 0), transposed(b.select(kept, columns / values, 0)))


@rule(aten.linalg_lstsq)
def least_squares(b: Builder, a: Tensor, rhs: Tensor, rcond: float | None, driver: str | None) -> Any:
    if driver not in (None, "gelsy"):  # the others also give residuals, if the rank turns out to be full
        return NotImplemented
    vectors, nothing = are_vectors(b, a, rhs), b.full([0], 0, a.dtype)
    x = matmul(b, pseudo_inverse(b, a, None, rcond, False), b.unsqueeze(rhs, rhs.rank) if vectors else rhs)
    return b.squeeze(x, x.rank - 1) if vectors else x, nothing, matrix_rank(b, a, None, rcond, False), nothing


@rule(aten.linalg_matrix_rank.atol_rtol_tensor, aten.linalg_matrix_rank.atol_rtol_float)
def matrix_rank(b: Builder, a: Tensor, atol: Any, rtol: Any, hermitian: bool) -> Tensor:
    count = total(b.convert(_spectrum(b, a, atol, rtol, hermitian)[3], torch.int64), -2, -1)
    return b.minimum(count, a.shape[-2])


@rule(aten.linalg_matrix_exp)
def matrix_exp(b: Builder, a: Tensor) -> Tensor:
    """Halve each matrix until it is small, sum the series, and square it back."""
    dtype, a = a.dtype, widen(b, a)
    norm = _magnitude(b, a)
    halvings = b.select(is_finite(norm), b.maximum(ceil(log(norm) / math.log(2)), 0), 0)
    a, result = a * b.elementwise("power", 0.5, halvings), (one := identity_like(a, *a.shape[-2:]))
    for term in range(_TAYLOR_TERMS[a.dtype], 0, -1):
        result = one + matmul(b, a, result) / term
    halvings = b.convert(halvings, torch.int32)
    most = b.reduce(halvings, "maximum", range(a.rank))
    (result,) = counted_loop(b, most, [result], lambda i, x: [b.select(i < halvings, matmul(b, x, x), x)])
    return narrow(b, result, dtype)


@rule(aten.linalg_matrix_norm)
def matrix_norm(
    b: Context, a: Tensor, order: Any, dims: Sequence[int], keepdim: bool, dtype: torch.dtype | None
) -> Tensor:
    a, (rows, columns) = b.convert(a, dtype or a.dtype), (dim % a.rank for dim in dims)
    if order == "fro":
        return vector_norm(b, a, 2, dims, keepdim)
    others = [axis for axis in range(a.rank) if axis not in (rows, columns)]
    stacked = b.transpose(a, [*others, rows, columns])
    if order in ("nuc", 2, -2):
        parts = svd(b, stacked, False, False)[1]
    else:
        parts = vector_norm(b, stacked, 1, [-2 if abs(order) == 1 else -1])
    if order == "nuc":
        result = total(parts, -1)
    else:  # no part is negative, so a 0 changes only the maximum of nothing
        result = amax(b, b.pad_axis(parts, parts.rank - 1, 0, 1), -1) if order > 0 else amin(b, parts, -1)
    return b.unsqueeze(result, rows, columns) if keepdim else result
