"""Measuring the difference between two results, and the table of them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hlo_export.interface.coverage import format_dims
from hlo_export.verification.overflows import Overflow, describe

_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 1e-1}
_TOLERANCE = 1e-3


def tolerance_for(dtype: torch.dtype) -> float:
    return _TOLERANCES.get(dtype, _TOLERANCE) if dtype.is_floating_point or dtype.is_complex else 0.0


def error_of(got: torch.Tensor, wanted: torch.Tensor) -> float:
    """The largest difference over the largest wanted value; for integers, the share that differ."""
    if got.shape != wanted.shape:
        return math.inf
    if not wanted.numel():
        return 0.0
    if not (wanted.dtype.is_floating_point or wanted.dtype.is_complex):
        return float((got != wanted).double().mean())
    wide = torch.promote_types(wanted.dtype, torch.float32)
    got, wanted = got.to(wide), wanted.to(wide)
    same = (got == wanted) | (got.isnan() & wanted.isnan())
    gap = float((got - wanted).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0).max())
    sizes = wanted.abs().nan_to_num(0, 0)
    # Masks use the type's lowest number, which would hide every other difference.
    scale = float(sizes.masked_fill(sizes > 1e30, 0).max())
    return gap / max(scale, 1e-6)


@dataclass(frozen=True)
class Row:
    dims: Mapping[str, int]
    error: float | None  # of the worst output; None where nothing was compared
    output: str  # or why nothing was
    ok: bool  # a size that was skipped is ok only if the artifact and the model both refuse it
    signature: str = ""  # in a file that has several
    inputs: str = ""  # which real ones it is about, in place of one size


@dataclass(frozen=True)
class Report:
    rows: Sequence[Row]
    reference: str
    overflows: Sequence[Overflow] = ()  # of a file for the GPU or the web

    @property
    def ok(self) -> bool:
        return all(row.ok for row in self.rows)

    @property
    def max_error(self) -> float:
        return max(row.error or 0.0 for row in self.rows)

    def to_json(self) -> dict[str, Any]:
        rows = [{**vars(row), "error": "inf" if row.error == math.inf else row.error} for row in self.rows]
        overflows = list(map(vars, self.overflows))
        return {"reference": self.reference, "ok": self.ok, "rows": rows, "overflows": overflows}

    def __str__(self) -> str:
        table = [("sizes", "error", "output", f"against {self.reference}")]
        for row in self.rows:
            verdict = "skipped" if row.error is None else "ok" if row.ok else "MISMATCH"
            error = "" if row.error is None else f"{row.error:.1e}"
            sizes = format_dims(row.dims) if row.dims or row.error is not None else "some"
            sizes = row.inputs or sizes
            label = f"{row.signature}: {sizes}" if row.signature else sizes
            table.append((label, error, row.output, verdict))
        widths = [max(len(line[column]) for line in table) for column in range(4)]
        lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in table]
        if any(row.error is None and not row.ok for row in self.rows):
            lines.append("INCOMPLETE: some declared sizes were skipped")
        if self.overflows:
            lines.append(describe(self.overflows))
        return "\n".join(lines)
