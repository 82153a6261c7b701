"""jaxlib's MLIR bindings, and the types, attributes and attribute names that the writer and reader share."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters.mlir import dtype_to_ir_type, make_ir_context

from lowering.ir import Location
from lowering.ir.paths import portable_path
from shape_inference import Size

__all__ = ["ir", "stablehlo"]

# docs/format.md says what each of these holds.
FORMAT, DIMS, METADATA, SEAL = (f"hlo_export.{key}" for key in ("format", "dims", "metadata", "seal"))
NAME, SHAPE, WEIGHT, INITIAL = (f"hlo_export.{key}" for key in ("name", "shape", "weight", "initial"))
SIZES, BINDS, CHECK, KIND = (f"hlo_export.{key}" for key in ("sizes", "binds", "check", "kind"))
REQUIREMENTS, HIDES = "hlo_export.requirements", "hlo_export.hides"
CALLING, LEAST_PRECISION = "calling", "least_precision"  # keys in METADATA
PRECISIONS = ("default", "high", "highest")
FORMAT_VERSION = 1


@contextlib.contextmanager
def context() -> Iterator[Any]:
    with make_ir_context() as made, ir.Location.unknown():
        yield made


def tensor_type(dtype: np.dtype, shape: Sequence[Size], bounded: Sequence[int] = ()) -> Any:
    """On the `bounded` axes, `shape` gives the bound."""
    unknown = ir.ShapedType.get_dynamic_size()
    dims = [n if isinstance(n, int) and axis not in bounded else unknown for axis, n in enumerate(shape)]
    bounds = [n if axis in bounded else unknown for axis, n in enumerate(shape)]
    encoding = stablehlo.TypeExtensions.get(bounds) if bounded else None
    return ir.RankedTensorType.get(dims, dtype_to_ir_type(dtype), encoding)


def text(value: str) -> Any:
    return ir.StringAttr.get(value.encode(errors="backslashreplace"))


def integer(value: int, width: int = 64) -> Any:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(width), value)


def integers(values: Sequence[int]) -> Any:
    return ir.DenseI64ArrayAttr.get(list(values))


def elements(array: np.ndarray) -> Any:
    """For bools, integers, and floats other than bfloat16."""
    array = np.require(array, requirements="C")
    if array.dtype == bool:
        return ir.DenseElementsAttr.get(array)
    return ir.DenseElementsAttr.get(array, type=dtype_to_ir_type(array.dtype), shape=array.shape)


def _to_attribute(value: Any) -> Any:
    """Portable bytecode has no arrays of integers, so a tuple is a tensor."""
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if isinstance(value, tuple):
        return elements(np.array(value, np.int64))
    if isinstance(value, float):
        return ir.FloatAttr.get(ir.F64Type.get(), value)
    return text(value) if isinstance(value, str) else integer(value)


def _from_attribute(attribute: Any) -> Any:
    if isinstance(attribute, ir.DenseElementsAttr):
        return tuple(np.asarray(attribute).tolist())
    return attribute.value


def named(attributes: Any) -> dict[str, Any]:
    return {attributes[i].name: attributes[i].attr for i in range(len(attributes))}


def to_record(fields: Mapping[str, Any]) -> Any:
    """A dictionary attribute, without the fields that are None."""
    return ir.DictAttr.get({key: _to_attribute(value) for key, value in fields.items() if value is not None})


def from_record(record: Any) -> dict[str, Any]:
    return {key: _from_attribute(value) for key, value in named(record).items()}


def to_location(location: Location) -> Any:
    file = portable_path(location.file).encode(errors="backslashreplace").decode()
    place = ir.Location.file(file, location.line, 0) if file else None
    if location.op and location.layer:
        place = ir.Location.name(location.layer.encode(errors="backslashreplace").decode(), place)
    return ir.Location.name(location.op, place) if location.op else place or ir.Location.unknown()


def from_location(location: Any) -> Location:
    op = getattr(location, "name_str", "")
    place = location.child_loc if op else location
    layer = getattr(place, "name_str", "")
    place = place.child_loc if layer else place
    file, line = (place.filename, place.start_line) if hasattr(place, "filename") else ("", 0)
    return Location(op, file, line, layer)
