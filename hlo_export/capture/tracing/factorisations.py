"""`svd` and `eigh`, for a model that uses only their values. Their vectors' signs are LAPACK's choice."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from hlo_export.capture.tracing.frames import users_line
from hlo_export.capture.tracing.internals import needs_pytorch
from hlo_export.errors import LoweringError
from lowering.aten.refs import Ref
from lowering.aten.rules.linalg.singular_values import refuse_vectors
from lowering.ir import obstacle_from

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer


def _vectors(tracer: Tracer, like: torch.Tensor, sizes: Sequence[Any], op: str, values_only: str) -> Any:
    """Return a stand-in that is refused if the result turns out to depend on it."""
    b = tracer.b
    name = b.forbidden_name(LoweringError([obstacle_from(refuse_vectors(values_only), users_line(op))]))
    element = b.constant(np.zeros((), tracer.read(like).element), name=name)
    shape = [tracer.lowered(size) for size in (*like.shape[:-2], *sizes)]
    return tracer.wrap(Ref(b.broadcast(element, shape)), device=like.device)


def _is_plain(x: torch.Tensor, options: dict[str, Any]) -> bool:
    return x.ndim >= 2 and x.is_floating_point() and not needs_pytorch(x) and options.get("out") is None


def linalg_svd(tracer: Tracer, A: torch.Tensor, full_matrices: bool = True, **options: Any) -> Any:
    if not _is_plain(A, options):
        return NotImplemented
    values, (rows, columns) = torch.linalg.svdvals(A), A.shape[-2:]
    left, right = (rows, columns) if full_matrices else values.shape[-1:] * 2
    u, vh = (
        _vectors(tracer, A, sizes, "aten.linalg_svd.default", "torch.linalg.svdvals")
        for sizes in ((rows, left), (right, columns))
    )
    return torch.return_types.linalg_svd((u, values, vh))  # type: ignore[attr-defined]


def svd(
    tracer: Tracer, input: torch.Tensor, some: bool = True, compute_uv: bool = True, **options: Any
) -> Any:
    if not compute_uv or not _is_plain(input, options):
        return NotImplemented
    u, values, vh = linalg_svd(tracer, input, full_matrices=not some)
    return torch.return_types.svd((u, values, vh.mT))


def eigh(tracer: Tracer, input: torch.Tensor, UPLO: str = "L", **options: Any) -> Any:
    if not _is_plain(input, options):
        return NotImplemented
    vectors = _vectors(tracer, input, input.shape[-2:], "aten.linalg_eigh.default", "torch.linalg.eigvalsh")
    return torch.return_types.linalg_eigh((torch.linalg.eigvalsh(input, UPLO), vectors))  # type: ignore[attr-defined]


SUBSTITUTES: dict[Any, Any] = {
    torch.linalg.svd: linalg_svd,
    torch.svd: svd,
    torch.Tensor.svd: svd,
    torch.linalg.eigh: eigh,
}
