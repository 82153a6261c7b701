"""Running a saved file without hlo_export, in every way that LiteRT offers."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from lowering.tflite.packages import enum_names

Run = Callable[[Sequence[np.ndarray]], list[np.ndarray]]

_DEFAULT = "serving_default"


def by_index(path: Path, **options) -> Run:
    """Allocates before any resize, and relies on the order of the inputs and outputs."""
    interpreter = Interpreter(str(path), **options)
    interpreter.allocate_tensors()

    def run(arrays):
        indices = [detail["index"] for detail in interpreter.get_input_details()]
        for index, array in zip(indices, arrays, strict=True):
            interpreter.resize_tensor_input(index, array.shape, strict=True)
        interpreter.allocate_tensors()
        for index, array in zip(indices, arrays, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]

    return run


def without_xnnpack(path: Path) -> Interpreter:
    resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return Interpreter(str(path), experimental_op_resolver_type=resolver)


def _names(path: Path, key: str = _DEFAULT) -> tuple[list[str], list[str]]:
    (signature,) = (each for each in tables(path).signatureDefs if each.signatureKey.decode() == key)
    return tuple([entry.name.decode() for entry in side] for side in (signature.inputs, signature.outputs))


def by_signature(path: Path, **options) -> Run:
    runner, (inputs, outputs) = Interpreter(str(path), **options).get_signature_runner(), _names(path)
    return lambda arrays: list(map(runner(**dict(zip(inputs, arrays, strict=True))).get, outputs))


def compiled(path: Path, key: str = _DEFAULT) -> Run:
    """With the output buffers that it sizes by itself. Its Python API moves int64 only as bytes."""
    model, (inputs, outputs) = CompiledModel.from_file(str(path)), _names(path, key)

    def read(buffer):
        details = buffer.get_tensor_details()
        size = math.prod(details["shape"]) * np.dtype(details["dtype"]).itemsize
        return buffer.read(size, np.int8).view(details["dtype"]).reshape(details["shape"])

    def run(arrays):
        for name, array in zip(inputs, arrays, strict=True):
            if array.ndim:
                model.resize_input_tensor_by_name(key, name, array.shape, strict=False)
        given = {name: model.create_input_buffer_by_name(key, name) for name in inputs}
        for name, array in zip(inputs, arrays, strict=True):
            given[name].write(np.ravel(array).view(np.int8))
        made = {name: model.create_output_buffer_by_name(key, name) for name in outputs}
        model.run_by_name(key, given, made)
        return [read(buffer) for buffer in made.values()]

    return run


RUNTIMES: dict[str, Callable[[Path], Run]] = {
    "signature": by_signature,
    "two threads": lambda path: by_index(path, num_threads=2),
    "no XNNPACK": lambda path: by_index(
        path, experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    ),
    "latest XNNPACK": lambda path: by_signature(path, experimental_default_delegate_latest_features=True),
    "CompiledModel": compiled,
}


def tables(path: Path) -> schema.ModelT:
    return schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)


def versions(path: Path) -> dict[str, int]:
    names = enum_names(schema.BuiltinOperator)
    return {names[code.builtinCode]: code.version for code in tables(path).operatorCodes}
