"""Some kernels fail, or stop the process, on a tensor with no elements.

Such a tensor gets one spare slice, at the cost of two copies. That is too much for each layer of a network to
pay because torch's default minimum for a Dim is 0. So in a model with weights, such a Dim starts at 1.
"""

from collections.abc import Callable, Iterable
from typing import Any

from lowering.ir import Builder, Location, Module, Op, Tensor
from lowering.tflite.legalize.legalizer import Legalizer
from lowering.tflite.legalize.views import View
from shape_inference import Shape, Size, is_static, lt, names_in, substitute


def _sizes_that_must_be_positive(op: Op) -> Shape:
    match op.kind:
        case "convolution" | "hlo_export.avg_pool" | "hlo_export.max_pool" | "hlo_export.resize":
            return op.operands[0].shape
        case "hlo_export.softmax":
            return (op.operands[0].shape[op.attributes["axis"]],)
        case "dot_general" if not is_static(*op.operands[1].shape):
            return op.operands[0].shape + op.operands[1].shape
    return ()


def _cache_dims(module: Module) -> frozenset[str]:
    """Return the Dims along which an input is extended, as a cache that starts empty is."""
    joins = [op for op in module.main.ops if op.name == "concatenate" and op.attributes["axis"] > 0]
    starts = [(op.operands[0], op.attributes["axis"]) for op in joins]
    return names_in(*(x.shape[axis] for x, axis in starts if x.op is None))


def dims_to_fill(module: Module) -> dict[str, Location]:
    """Return the Dims whose value 0 would give a heavy kernel an empty tensor, and the first such op."""
    dims = module.sizes.dims.values() if module.weights else ()
    optional = {dim.name for dim in dims if dim.min == 0 and dim.example} - _cache_dims(module)
    found: dict[str, Location] = {}
    for op in module.main.walk() if optional else ():
        for size in _sizes_that_must_be_positive(op):
            for name in sorted(names_in(size) & optional - found.keys()):
                if substitute(size, {name: 0}) == 0:
                    found[name] = op.location
    return found


def may_be_empty(c: Legalizer | Builder, sizes: Iterable[Size]) -> bool:
    """Return True unless each of `sizes` is proved to be positive."""
    return not all(size > 0 if isinstance(size, int) else c.sizes.proves(lt(0, size)) for size in sizes)


def on_nonempty(
    c: Legalizer,
    op: Op,
    compute: Callable[..., Tensor],
    *operands: View,
    axes: int | None = None,
    fill: Any = 0,
) -> View:
    """Return `compute(builder, *operands)`, computed on tensors that cannot be empty.

    Each of the first `axes` axes that may be empty is padded with one slice of `fill`, and the result is
    cropped.
    """

    def lengthened(b: Builder, x: Tensor) -> Tensor:
        spare = [int(may_be_empty(b, [size])) for size in x.shape[:axes]]
        x = b.pad(x, fill, [0] * x.rank, spare + [0] * (x.rank - len(spare)))
        for size in x.shape[:axes]:  # the prover may not see that the old size was never negative
            b.sizes.require(lt(0, size))
        return x

    def formula(b: Builder, *tensors: Tensor) -> Tensor:
        result = compute(b, *(lengthened(b, x) for x in tensors))
        return b.slice(result, [0] * result.rank, op.results[0].shape)

    return c.expand(formula, *operands)
