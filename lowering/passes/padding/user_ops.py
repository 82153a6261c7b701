"""Composites and custom calls in the bounded and padded forms."""

from collections.abc import Sequence

from lowering.ir import INT64, LoweringError, Obstacle, Op, Tensor
from lowering.passes.padding.masking import Masker
from lowering.passes.size_arguments import SizeTensors


def pad_composite(p: Masker, op: Op, *operands: Tensor) -> Sequence[Tensor]:
    """Ours give way to their decompositions. The user's stay, and also take the Dims that they mask by."""
    if not op.is_users_composite:
        return p.decompose(op, *operands)
    outer, names = p.scalars, list(p.scalars.dims)
    p.scalars = SizeTensors(p.b, p.sizes)

    def decompose(*parameters: Tensor) -> list[Tensor]:
        p.scalars.dims = dict(zip(names, parameters[len(operands) :], strict=True))
        return p.inline(op.regions[0], parameters[: len(operands)])

    body = p.b.region([*operands, *(p.b.value(INT64, ()) for _ in names)], decompose, closed=True)
    read = {*body.users(), *body.results}
    used = {name: x for name, x in p.scalars.dims.items() if x in read}
    p.scalars = outer
    body.parameters[len(operands) :] = used.values()
    attributes = {**op.attributes, "padded_dims": tuple(used)}
    types = [(x.element, x.shape) for x in body.results]
    return p.b.append(
        "composite", [*operands, *(outer.dims[name] for name in used)], attributes, types, [body]
    )


def pad_custom_call(p: Masker, op: Op, *operands: Tensor) -> Sequence[Tensor]:
    if not all(p.is_unpadded(*x.shape) for x in (*op.operands, *op.results)):
        reason = f"the custom call {op.attributes['target']!r} has a dynamic size, so it would read padding"
        fix = 'use dynamism="polymorphic", or make it a composite'
        raise LoweringError([Obstacle(op.location, reason, fix)])
    return p.copy(op, *operands)
