"""Computing sizes from Dims that arrive as tensors.

The padded forms do so for every Dim. A Dim that shapes nothing, such as a step counter, can always be an
argument, which spares a compilation for each of its values.
"""

import dataclasses

from lowering.ir import INT64, Builder, Module, Op, Tensor
from lowering.ir.size_arithmetic import SizeArithmetic
from lowering.passes.rewriter import Patterns, Rewriter
from shape_inference import Size, SizeEnv, names_in
from shape_inference.conditions import condition_names

_PATTERNS = Patterns()


class SizeTensors(SizeArithmetic[Tensor]):
    """Computes sizes as int64 scalars, from the Dims in `dims`. Each size is computed once."""

    def __init__(self, b: Builder, sizes: SizeEnv) -> None:
        self.b = b
        self.sizes = sizes
        self.dims: dict[str, Tensor] = {}  # int64 scalars
        self._known: dict[Size, Tensor] = {}

    def leaf(self, size: Size) -> Tensor:
        return self.dims[str(size)] if str(size) in self.dims else self.b.size(size)

    def arithmetic(self, name: str, *operands: Tensor) -> Tensor:
        return self.b.apply(name, operands)

    def compare(self, direction: str, x: Tensor, y: Tensor) -> Tensor:
        return self.b.compare(direction, x, y)

    def size(self, size: Size) -> Tensor:
        if self.b.in_region:  # what is made there cannot be used outside
            return self._known[size] if size in self._known else super().size(size)
        if size not in self._known:
            self._known[size] = super().size(size)
        return self._known[size]


class _SizeArguments(Rewriter):
    def __init__(self, sizes: SizeEnv) -> None:
        super().__init__(Builder(sizes), _PATTERNS)
        self.scalars = SizeTensors(self.b, sizes)


@_PATTERNS.on("size")
def _from_arguments(r: _SizeArguments, op: Op) -> Tensor | None:
    size = op.attributes["size"]
    if names_in(size).isdisjoint(r.scalars.dims):
        return None
    return r.b.convert(r.scalars.size(size), op.results[0].element)


def _structural_names(module: Module) -> set[str]:
    """Return the Dims that must be known to compile `module`, such as those in its shapes."""
    sizes = [size for x in module.main.parameters for size in x.shape]
    sizes += [dim.limit for dim in module.sizes.dims.values() if dim.limit is not None]
    for op in module.main.walk():
        sizes += [size for x in op.results for size in x.shape]
        if op.name == "composite":  # its body cannot see `main`'s parameters
            sizes += [inner.attributes["size"] for inner in op.regions[0].walk() if inner.name == "size"]
        elif op.name != "size":
            sizes += [size for shape in op.sizes for size in shape]
    return set(names_in(*sizes)).union(*(condition_names(r.condition) for r in module.sizes.requirements))


def sizes_as_arguments(module: Module) -> Module:
    """Return `module` with an extra int64 parameter, named after it, for each Dim that shapes nothing."""
    structural = _structural_names(module)
    dims = module.sizes.dims
    names = [name for name, dim in dims.items() if name not in structural and not dim.value_dependent]
    if not names:
        return module
    r = _SizeArguments(module.sizes)
    parameters = r.parameters_like(module.main)
    r.scalars.dims = {name: r.b.parameter(INT64, ()) for name in names}
    main = r.b.finish(r.inline(module.main, parameters))
    sizes = SizeEnv((dim for name, dim in dims.items() if name not in names), module.sizes.requirements)
    return dataclasses.replace(module, main=main, sizes=sizes, extra=[*module.extra, *names])
