"""Writing and reading the attributes of the user's own composites, and the user's custom calls."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from lowering.ir import Op
from lowering.mlir.bindings import elements, integer, ir, named, tensor_type, text
from lowering.mlir.scope import Scope
from shape_inference import is_static

CONFIG = "mhlo.backend_config"  # as in JAX: `backend_config` itself holds a dict only from StableHLO 1.3 on
SHAPE_OPERANDS = "indices_of_shape_operands"


def to_dictionary(attributes: str, floats: Any) -> Any:
    """`attributes` is the graph's JSON text, and `floats` the NumPy type that its floats get."""

    def attribute(value: Any) -> Any:
        if isinstance(value, list):
            is_float = any(isinstance(each, float) for each in value)
            return elements(np.array(value, floats if is_float else None if value else np.int64))
        if isinstance(value, bool):
            return ir.BoolAttr.get(value)
        if isinstance(value, float):
            return ir.FloatAttr.get(tensor_type(np.dtype(floats), ()).element_type, value)
        return text(value) if isinstance(value, str) else integer(value)

    return ir.DictAttr.get({key: attribute(value) for key, value in json.loads(attributes).items()})


def from_dictionary(dictionary: Any) -> str:
    """Return the graph's JSON text."""

    def value(attribute: Any) -> Any:
        return (
            np.asarray(attribute).tolist() if isinstance(attribute, ir.DenseElementsAttr) else attribute.value
        )

    return json.dumps({key: value(each) for key, each in named(dictionary).items()}, sort_keys=True)


def custom_call(scope: Scope, op: Op, *operands: Any, target: str, attributes: str) -> Sequence[Any]:
    """If a result is dynamic, the shapes of all follow the operands. Shape refinement drops them again."""
    notes = {"call_target_name": text(target), CONFIG: to_dictionary(attributes, np.float64)}
    shapes = []
    if not all(is_static(*x.shape) for x in op.results):
        shapes = [scope.vector(x.shape) for x in op.results]
        notes[SHAPE_OPERANDS] = elements(len(operands) + np.arange(len(shapes), dtype=np.int64))
    types = [tensor_type(x.element, x.shape) for x in op.results]
    return list(scope.add("custom_call", types, [*operands, *shapes], **notes).results)
