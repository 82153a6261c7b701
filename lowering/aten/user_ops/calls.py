"""One call of an op as a composite or a custom call."""

from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch

from lowering.aten import schemas
from lowering.aten.context import Context
from lowering.aten.internals import OpOverload
from lowering.aten.refs import Ref, leaves_of, map_leaves
from lowering.aten.user_ops.options import Request
from lowering.aten.user_ops.outlining import outline
from lowering.ir import RuntimeScalar, Tensor, Unsupported

_SCALAR_DTYPES = {int: torch.int64, float: torch.float32, bool: torch.bool}


def _varies(value: Any) -> bool:
    return isinstance(value, sympy.Expr | RuntimeScalar)


def _scalar(b: Context, value: Any) -> Tensor:
    kind = value.kind if isinstance(value, RuntimeScalar) else int if _varies(value) else type(value)
    return b.tensor(value, _SCALAR_DTYPES[kind])


def _operands_and_attributes(
    b: Context, op: OpOverload, given: Mapping[str, Any]
) -> tuple[list[Tensor], dict[str, Any]]:
    """Tensors, and numbers that are known only at run time, are operands. The rest are attributes."""
    operands: list[Tensor] = []
    attributes = {}
    for name, value in schemas.with_defaults(op, given).items():
        leaves = leaves_of(value)
        if any(isinstance(x, Ref) for x in leaves):
            operands += [x.read() for x in leaves if isinstance(x, Ref)]
        elif any(map(_varies, leaves)):
            scalars = [_scalar(b, x) for x in leaves]
            operand = b.stack(scalars, 0) if isinstance(value, list | tuple) else scalars[0]
            operands.append(b.boundary(operand))
        elif isinstance(value, torch.dtype | torch.device | torch.layout | torch.memory_format):
            attributes[name] = str(value).removeprefix("torch.")
        elif value is not None:
            attributes[name] = value
    return operands, attributes


def as_user_op(
    b: Context,
    request: Request,
    op: OpOverload,
    given: Mapping[str, Any],
    lower: Callable[[Mapping[str, Any]], Any],
) -> Any:
    """Return the results of `lower(given)`, as those of one op. The arguments that it writes follow them."""
    start = len(b.graph.ops)

    def entering(value: Any) -> Any:
        if not isinstance(value, Ref):
            return value
        alias = value.alias()
        alias.stand_in(b.boundary(value.read()))
        return alias

    inner = map_leaves(entering, dict(given))
    operands, attributes = _operands_and_attributes(b, op, inner)
    result = lower(inner)
    written = [x for name in schemas.written_arguments(op) for x in leaves_of(inner.get(name)) if x]
    outputs = list(dict.fromkeys(x for x in (*leaves_of(result), *written) if x is not None))
    if not outputs or not all(isinstance(x, Ref) for x in outputs):
        raise Unsupported("a composite or a custom call must give tensors, and nothing else")
    values = outline(b, request.for_op(op, attributes), start, operands, [x.read() for x in outputs])
    for ref, value in zip(outputs, values, strict=True):
        if ref in written:
            ref.write(value)
        else:
            ref.stand_in(value)
    return result
