"""Random ops after a seed that the model has set, which are constants."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import sympy
import torch

from lowering.aten import schemas
from lowering.aten.internals import OpOverload
from lowering.aten.refs import Ref, leaves_of, map_leaves, read_all
from lowering.ir import RuntimeScalar, Tensor, dtypes

if TYPE_CHECKING:
    from hlo_export.capture.tracing.tracer import Tracer


def drawn_now(tracer: Tracer, op: OpOverload, arguments: Any, values: Any) -> Any:
    """The model has seeded the generator, so each call gets the numbers that it gives here."""
    written = [arguments[name] for name in schemas.written_arguments(op)]
    ignored = [values["self"]] if op.overloadpacket.__name__.endswith("_like") else read_all(written)

    def real(x: Any) -> Any:
        if isinstance(x, sympy.Expr):
            return tracer.b.static(x, "")
        if isinstance(x, Tensor) and any(x is each for each in ignored):
            return torch.empty([tracer.b.static(size, "") for size in x.shape], dtype=x.dtype)
        known = tracer.history.value_of(x) if isinstance(x, Tensor) else x
        if (known is None and x is not None) or isinstance(x, RuntimeScalar):
            fix = "draw the numbers first, as with torch.rand, or leave out the seed"
            raise tracer.b.refusal("the model seeds a random op whose arguments are not constants", fix)
        return known

    def constant(x: torch.Tensor) -> Ref:
        ref = Ref(tracer.b.constant(dtypes.to_numpy(x.contiguous())))
        tracer.history.know(ref.read(), x)
        return ref

    results = map_leaves(constant, schemas.call(op, map_leaves(real, values)))
    for target, result in zip(written, leaves_of(results), strict=False):
        target.write(result.read())
    return written[0] if written else results
