"""The factorisations and solvers of `torch.linalg`, for real matrices."""

from lowering.aten.registry import aten, rule
from lowering.aten.rules.common import absolute, existing, log, total
from lowering.aten.rules.linalg import factorisations
from lowering.aten.rules.linalg.factorisations import corner, diagonal, identity_like
from lowering.aten.rules.linalg.matmul import matmul
from lowering.aten.rules.pointwise.arithmetic import sign
from lowering.aten.rules.shaping.factories import tril, triu
from lowering.ir import Builder, Tensor, Unsupported
from lowering.library import triangular
from lowering.library.triangular import transposed
from shape_inference import all_of, eq, minimum

Tensors = tuple[Tensor, ...]


def _info(b: Builder, failed: Tensor, check: bool, message: str) -> Tensor:
    """LAPACK's status: the first step that failed, counted from 1, or else 0."""
    if check:
        b.check(~failed, message)
    steps, last = failed.shape[-1], failed.rank - 1
    first = b.reduce(b.select(failed, b.iota([steps]), steps), "minimum", [last])
    return b.select(first < steps, first + 1, 0)


@rule(aten._linalg_check_errors)
def check_errors(b: Builder, info: Tensor, function: str, is_matrix: bool) -> None:
    b.check(b.eq(info, 0), f"{function} failed: the matrix is singular or not positive definite")


@rule(aten.linalg_lu_factor_ex)
def lu_factor(b: Builder, a: Tensor, pivot: bool = True, check_errors: bool = False) -> Tensors:
    if not pivot:
        raise Unsupported("PyTorch has no LU without pivoting on the CPU to agree with", "pass pivot=True")
    lu, pivots = factorisations.lu_factor(b, a)
    return lu, pivots + 1, _info(b, b.eq(diagonal(lu), 0), check_errors, "the matrix is singular")


@rule(aten.lu_unpack)
def lu_unpack(b: Builder, lu: Tensor, pivots: Tensor, data: bool = True, with_pivots: bool = True) -> Tensors:
    rows, columns = lu.shape[-2:]
    steps, nothing = minimum(rows, columns), b.full([0], 0, lu.dtype)
    lower = tril(b, corner(lu, rows, steps), -1) + identity_like(lu, rows, steps)
    factors = (lower, triu(b, corner(lu, steps, columns))) if data else (nothing, nothing)
    swaps = transposed(factorisations.permutation(b, pivots - 1, rows, lu.dtype)) if with_pivots else nothing
    return swaps, *factors


@rule(aten.linalg_lu)
def lu(b: Builder, a: Tensor, pivot: bool) -> Tensors:
    packed, pivots, _ = lu_factor(b, a, pivot)
    return lu_unpack(b, packed, pivots)


@rule(aten.linalg_lu_solve)
def lu_solve(
    b: Builder, lu: Tensor, pivots: Tensor, rhs: Tensor, left: bool = True, adjoint: bool = False
) -> Tensor:
    if not left:
        return transposed(lu_solve(b, lu, pivots, transposed(rhs), True, not adjoint))
    swaps = factorisations.permutation(b, pivots - 1, lu.shape[-1], lu.dtype)
    if adjoint:
        x = triangular.solve_triangular(b, transposed(lu), rhs, upper=False)
        undo = transposed(swaps)
        return matmul(b, undo, triangular.solve_triangular(b, transposed(lu), x, upper=True, unit=True))
    x = triangular.solve_triangular(b, lu, matmul(b, swaps, rhs), upper=False, unit=True)
    return triangular.solve_triangular(b, lu, x, upper=True)


def are_vectors(b: Builder, a: Tensor, rhs: Tensor) -> bool:
    """Whether a right-hand side holds one vector for each matrix."""
    return rhs.rank == 1 or (rhs.rank == a.rank - 1 and b.decide(all_of(*map(eq, rhs.shape, a.shape))))


@rule(aten._linalg_solve_ex)
def solve_with_factors(
    b: Builder, a: Tensor, rhs: Tensor, left: bool = True, check_errors: bool = False
) -> Tensors:
    lu, pivots, info = lu_factor(b, a, check_errors=check_errors)
    vectors = are_vectors(b, a, rhs)
    x = lu_solve(b, lu, pivots, b.unsqueeze(rhs, rhs.rank) if vectors else rhs, left)
    return b.squeeze(x, x.rank - 1) if vectors else x, lu, pivots, info


@rule(aten.linalg_inv_ex)
def inverse(b: Builder, a: Tensor, check_errors: bool) -> Tensors:
    lu, pivots, info = lu_factor(b, a, check_errors=check_errors)
    return lu_solve(b, lu, pivots, identity_like(a, *a.shape[-2:])), info


# Their last results factorise the transpose of a contiguous matrix, and their gradients count on that. So
# a driver that knows a matrix to have another layout must pass its transpose.
FACTORISE_BY_LAYOUT = (aten._linalg_det.default, aten._linalg_slogdet.default)


def _determinant_factors(b: Builder, a: Tensor) -> Tensors:
    lu, pivots, _ = lu_factor(b, transposed(a))
    return b.select(b.eq(pivots - 1, b.iota(pivots.shape[-1:])), diagonal(lu), -diagonal(lu)), lu, pivots


@rule(aten._linalg_det)
def determinant(b: Builder, a: Tensor) -> Tensors:
    factors, *saved = _determinant_factors(b, a)
    return b.reduce(factors, "multiply", [a.rank - 2]), *saved


@rule(aten._linalg_slogdet)
def log_determinant(b: Builder, a: Tensor) -> Tensors:
    factors, *saved = _determinant_factors(b, a)
    return b.reduce(sign(b, factors), "multiply", [a.rank - 2]), total(log(absolute(factors)), -1), *saved


@rule(aten.linalg_solve_triangular)
def solve_triangular(
    b: Builder, a: Tensor, rhs: Tensor, upper: bool, left: bool, unitriangular: bool
) -> Tensor:
    if left:
        return triangular.solve_triangular(b, a, rhs, upper, unitriangular)
    solution = triangular.solve_triangular(b, transposed(a), transposed(rhs), not upper, unitriangular)
    return transposed(solution)


@rule(aten.triangular_solve)
def triangular_solve(b: Builder, rhs: Tensor, a: Tensor, upper: bool, transpose: bool, unit: bool) -> Tensors:
    x = triangular.solve_triangular(b, transposed(a) if transpose else a, rhs, upper != transpose, unit)
    return x, b.broadcast(a, x.shape[:-2] + a.shape[-2:])


@rule(aten.linalg_cholesky_ex)
def cholesky(b: Builder, a: Tensor, upper: bool, check_errors: bool) -> Tensors:
    lower = tril(b, triangular.cholesky(b, transposed(a) if upper else a))
    info = _info(b, ~(diagonal(lower) > 0), check_errors, "the matrix is not positive definite")
    return transposed(lower) if upper else lower, info


rule(*existing("cholesky"))(lambda b, a, upper: cholesky(b, a, upper, True)[0])


@rule(aten.cholesky_solve)
def cholesky_solve(b: Builder, rhs: Tensor, factor: Tensor, upper: bool) -> Tensor:
    lower = transposed(factor) if upper else factor
    halfway = triangular.solve_triangular(b, lower, rhs, upper=False)
    return triangular.solve_triangular(b, transposed(lower), halfway, upper=True)


@rule(aten.cholesky_inverse)
def cholesky_inverse(b: Builder, factor: Tensor, upper: bool) -> Tensor:
    return cholesky_solve(b, identity_like(factor, *factor.shape[-2:]), factor, upper)


rule(aten.geqrf)(factorisations.householder)


@rule(aten.linalg_householder_product)
def householder_product(b: Builder, packed: Tensor, scales: Tensor) -> Tensor:
    return factorisations.apply_reflectors(b, packed, scales, identity_like(packed, *packed.shape[-2:]))


@rule(aten.ormqr)
def ormqr(b: Builder, packed: Tensor, scales: Tensor, x: Tensor, left: bool, transpose: bool) -> Tensor:
    if left:
        return factorisations.apply_reflectors(b, packed, scales, x, transpose)
    return transposed(factorisations.apply_reflectors(b, packed, scales, transposed(x), not transpose))


@rule(aten.linalg_qr)
def qr(b: Builder, a: Tensor, mode: str) -> Tensors:
    rows, columns = a.shape[-2:]
    inner = rows if mode == "complete" else minimum(rows, columns)
    packed, scales = factorisations.householder(b, a)
    q = factorisations.apply_reflectors(b, packed, scales, identity_like(a, rows, inner))
    return b.full([0], 0, a.dtype) if mode == "r" else q, triu(b, corner(packed, inner, columns))
