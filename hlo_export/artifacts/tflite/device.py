"""Calling a file for the GPU or an NPU: picking its bucket, padding, and its ports' types."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from hlo_export.artifacts.tflite.description import Description, tensor_names
from hlo_export.errors import ExportError
from lowering.ir import INT32, Results
from lowering.tflite.gpu.ports import port_dtype, port_shape
from lowering.tflite.ir.grids import INT16
from shape_inference import evaluate

Arrays: TypeAlias = Mapping[str, np.ndarray]

ON_GPU = ("gpu", "web")  # of the targets


def checked_accelerator(accelerator: str, target: str) -> str:
    if (name := str(accelerator).strip().lower()) not in ("cpu", "gpu"):
        raise ExportError(f"accelerator must be cpu or gpu, but is {accelerator!r}")
    if name == "gpu" and target not in ON_GPU:
        raise ExportError(
            "the GPU would refuse parts of a file that was converted for another target, or get them wrong\n"
            '  fix: convert with target="gpu"'
        )
    return name


def bare_call(description: Description, name: str, feed: Arrays) -> tuple[str, dict[str, np.ndarray]]:
    """For a call's checked inputs and state, return the stored signature to run, and what that takes."""
    key, arrays = name, list(feed.values())
    names = list(feed)
    if buckets := description.buckets.get(name):
        bucket = buckets.first_for(sizes := buckets.sizes_of([x.shape for x in arrays]))
        if sizes:
            arrays.append(np.array(sizes, INT16 if description.target == "integer" else INT32))
        key, arrays = bucket.signature, list(map(_padded, arrays, bucket.inputs))
        names, _ = tensor_names(description.signatures[name], {}, takes_sizes=bool(sizes))
    if description.target in ON_GPU:
        arrays = list(map(_to_port, arrays))
    return key, dict(zip(names, arrays, strict=True))


def results(
    description: Description, name: str, feed: Arrays, found: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Return what a bare call gave, in the signature's types. Only outputs that have a count keep padding."""
    signature, shapes = description.signatures[name], [x.shape for x in feed.values()]
    state = {spec.name: spec for spec in signature.state}
    mutated = {place: signature.inputs[place] for place in signature.ports.mutated}
    specs = Results(list(signature.outputs), state, mutated, []).flat()
    elements = [spec.element for spec in specs] + [INT32] * len(description.padded_axes.get(name, {}))
    if description.target in ON_GPU and (buckets := description.buckets.get(name)):
        return list(map(_from_port, found, elements, buckets.first_for(buckets.sizes_of(shapes)).outputs))
    dims = signature.solver.solve(shapes[: len(signature.inputs)])
    true_shapes = [[evaluate(size, dims) for size in spec.shape] for spec in specs]
    if description.target in ON_GPU:
        return list(map(_from_port, found, elements, true_shapes))
    return [np.array(x[tuple(map(slice, shape))]) for x, shape in zip(found, true_shapes, strict=True)]


def _padded(x: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    padded = np.zeros(shape, x.dtype)
    padded[tuple(map(slice, x.shape))] = x
    return padded


def _to_port(x: np.ndarray) -> np.ndarray:
    array = x.astype(port_dtype(x.dtype), "C", copy=False) if x.size else np.zeros(1, port_dtype(x.dtype))
    return array.reshape(port_shape(x.shape))


def _from_port(array: np.ndarray, dtype: np.dtype, shape: Sequence[int]) -> np.ndarray:
    return np.empty(shape, dtype) if 0 in shape else array.astype(dtype, copy=False).reshape(shape)
