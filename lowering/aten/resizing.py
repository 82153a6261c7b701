"""`resize_` and `resize_as_`, which give another shape to a tensor's memory."""

from collections.abc import Mapping
from typing import Any

from lowering.aten.refs import Ref
from lowering.aten.registry import aten
from lowering.ir import Builder, Tensor, Unsupported
from lowering.library.positions import flattened
from lowering.library.views import fit
from shape_inference import Shape, le, product

RESIZES = (aten.resize_.default, aten.resize_as_.default)
FIX = "use reshape, or make a new tensor"


def resized(b: Builder, given: Mapping[str, Any]) -> Ref:
    """What the tensor is afterwards. The driver sees to it that one whose elements move is contiguous."""
    ref, x = given["self"], given["self"].read()
    shape: Shape = tuple(given["size"]) if "size" in given else given["the_template"].read().shape
    count = product(shape)
    if given.get("memory_format") is not None and 0 not in x.shape:
        raise Unsupported("it reads the tensor's memory in another order", FIX)
    if len(shape) == x.rank and b.sizes.same_shape(x.shape, shape):
        return ref

    def leading(value: Tensor) -> Tensor:
        return b.reshape(fit(b, flattened(b, value), [count]), shape)

    if count == 0 or not (ref.parent or b.sizes.equal(count, x.numel)):
        return Ref(leading(x))  # eager leaves what it adds uninitialised
    if not b.decide(le(count, x.numel)):
        raise Unsupported("it grows a view, into memory that the view does not show", FIX)
    return Ref(leading(x), ref, leading)


def moves_elements(before: Ref, after: Ref) -> bool:
    return after is not before and 0 not in (*before.read().shape, *after.read().shape)
