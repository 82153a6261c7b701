"""Adding MLIR ops to a block, and computing sizes there with ops that shape refinement can fold."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lowering.ir import BOOL, INT32, INT64, Tensor
from lowering.ir.dtypes import is_bfloat16
from lowering.ir.size_arithmetic import SizeArithmetic
from lowering.mlir.bindings import SIZES, elements, integer, ir, stablehlo, tensor_type, text
from shape_inference import Size, SizeEnv, canonical, format_shape, is_static


class Scope(SizeArithmetic[Any]):
    def __init__(self, block: Any, sizes: SizeEnv, outer: Scope | None = None) -> None:
        self.block, self.sizes = block, sizes
        self.values: dict[Tensor, Any] = outer.values if outer else {}
        self.location: Any = outer.location if outer else ir.Location.unknown()
        self.axes: dict[Size, tuple[Any, int]] = outer.axes if outer else {}  # where a size can be read
        self.missing: Callable[[str], Any] | None = outer.missing if outer else None  # gives other Dims
        self.known: dict[Any, Any] = dict(outer.known) if outer else {}
        self._end = ir.InsertionPoint(block)

    def add(
        self, name: str, types: Sequence[Any], operands: Sequence[Any], regions: int = 0, /, **attributes: Any
    ) -> Any:
        name = name if "." in name else f"stablehlo.{name}"
        return ir.Operation.create(name, types, operands, attributes, None, regions, self.location, self._end)

    def one(self, name: str, kind: Any, operands: Sequence[Any], /, **attributes: Any) -> Any:
        return self.add(name, [kind], operands, **attributes).result

    def nested(self, region: Any, types: Sequence[Any]) -> Scope:
        return Scope(region.blocks.append(*types, arg_locs=[self.location] * len(types)), self.sizes, self)

    def cast(self, value: Any, kind: Any) -> Any:
        return value if value.type == kind else self.one("convert", kind, [value])

    def constant(self, array: np.ndarray, **attributes: Any) -> Any:
        """The bindings cannot read bfloat16 or complex numbers back, so those are built from parts."""
        kind = tensor_type(dtype := array.dtype, array.shape)
        if is_bfloat16(dtype):
            return self.one("bitcast_convert", kind, [self.constant(array.view(np.int16))], **attributes)
        if dtype.kind == "c":
            parts = [self.constant(array.real), self.constant(array.imag)]
            return self.one("complex", kind, parts, **attributes)
        return self.one("constant", kind, [], value=elements(array), **attributes)

    def compare(self, direction: str, x: Any, y: Any, kind: Any = None) -> Any:
        attribute = stablehlo.ComparisonDirectionAttr.get(direction)
        return self.one("compare", kind or tensor_type(BOOL, ()), [x, y], comparison_direction=attribute)

    def arithmetic(self, name: str, *operands: Any) -> Any:
        return self.one(name, operands[-1].type, operands)

    def axis_size(self, value: Any, axis: int) -> Any:
        size = self.one("get_dimension_size", tensor_type(INT32, ()), [value], dimension=integer(axis))
        return self.cast(size, tensor_type(INT64, ()))

    def size(self, size: Size) -> Any:
        """An i64 scalar."""
        if (size := canonical(size)) not in self.known:
            is_axis = size in self.axes and not isinstance(size, int)
            self.known[size] = self.axis_size(*self.axes[size]) if is_axis else super().size(size)
        return self.known[size]

    def leaf(self, size: Size) -> Any:
        if isinstance(size, int):
            return self.constant(np.array(size, np.int64))
        assert self.missing is not None
        return self.missing(size.name)

    def vector(self, sizes: Sequence[Size]) -> Any:
        """A 1-D i64 tensor, which names the sizes that it holds."""
        if (sizes := tuple(sizes)) not in self.known:
            kind, tag = tensor_type(INT64, [len(sizes)]), {SIZES: text(format_shape(sizes))}
            if is_static(*sizes):
                self.known[sizes] = self.constant(np.array(sizes, np.int64))
            elif len(sizes) == 1:
                self.known[sizes] = self.one("reshape", kind, [self.size(sizes[0])], **tag)
            else:
                parts = [self.vector([size]) for size in sizes]
                self.known[sizes] = self.one("concatenate", kind, parts, dimension=integer(0), **tag)
        return self.known[sizes]
