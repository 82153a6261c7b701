"""Programs from files, and from whatever else holds StableHLO."""

import os
from pathlib import Path
from typing import Any, TypeAlias

import jax

from hlo_export.artifacts import bundle, importing
from hlo_export.artifacts.program import DYNAMISMS, Program, check_dynamism
from hlo_export.artifacts.tflite.model import TFLiteModel
from hlo_export.artifacts.torch_xla import folders
from hlo_export.artifacts.torch_xla.programs import METHOD, program_in
from hlo_export.errors import ExportError, FormatError, NotFoundError
from hlo_export.interface.coverage import Coverage
from hlo_export.interface.dims import with_dynamic_shapes
from hlo_export.interface.formats import user_path
from lowering.ir import Module
from lowering.mlir.bytecode import MAGIC, from_bytecode, is_foreign
from lowering.mlir.foreign.entry import import_module
from lowering.mlir.foreign.syntax import parse

Source: TypeAlias = "str | os.PathLike[str] | bytes | jax.export.Exported"


def load(path: Source, *, dynamic_shapes: Any = None, dynamism: str | None = None) -> Program:
    """Read a bundle that `Program.save` wrote, or StableHLO from any producer.

    That may be bytecode, MLIR text, a `jax.export.Exported` or its serialised bytes, a path to any of those,
    or a folder that torch_xla saved. It runs no code from the file and unpickles nothing.

    Args:
        dynamic_shapes: names and bounds for the dynamic axes, with an entry for each input tensor.
        dynamism: another form, as for `export_to_stablehlo`.

    Raises:
        FormatError: the file is damaged.
        LoweringError: the module has ops that cannot be imported.
    """
    if isinstance(path, bytes | bytearray | memoryview):
        program = Program(_module_in(bytes(path)))
    elif isinstance(path, jax.export.Exported):
        program = Program(importing.from_exported(path))
    elif isinstance(path, str) and "func.func" in path and "}" in path:
        program = Program(_module_in(path.encode()))
    elif isinstance(path, str | os.PathLike):
        program = _from_file(user_path(path))
    else:
        raise ExportError(
            f"expected a Program, its bytecode or a path to either, or an Exported, not {type(path).__name__}"
        )
    program = as_program(program, dynamic_shapes)
    if dynamism is None:
        return program
    check_dynamism(dynamism)
    return Program(program.polymorphic, dynamism)


def _module_in(data: bytes) -> Module:
    if importing.is_serialized_export(data):
        return importing.from_serialized_export(data)
    if not is_foreign(data):
        return from_bytecode(data)
    if not data.startswith(MAGIC) and b"func" not in data:
        raise FormatError("this is not StableHLO bytecode, MLIR text in UTF-8, or a serialised JAX export")
    return import_module(parse(data))


def _from_file(file: Path) -> Program:
    try:
        if not file.is_dir():
            return Program(_module_in(file.read_bytes()))
        if not (file / bundle.MANIFEST).exists() and folders.has_functions(file):
            stored = folders.read(file)
            name = METHOD if METHOD in stored.functions else min(stored.functions)
            return program_in(stored) or Program(importing.from_torch_xla(stored, name))
        module, dynamism = bundle.load(file)
    except FileNotFoundError as error:
        raise NotFoundError(f"{file} does not exist") from error
    except OSError as error:
        raise FormatError(f"cannot read {file}: {error.strerror}") from error
    except FormatError as error:
        raise FormatError(str(error) if str(file) in str(error) else f"{file}: {error}") from error
    if dynamism not in DYNAMISMS:
        raise FormatError(f"the manifest in {file} has the unknown dynamism {dynamism!r}")
    return Program(module, dynamism)


def load_artifact(path: str | os.PathLike[str], accelerator: str = "cpu") -> Program | TFLiteModel:
    """A bundle, bytecode or a .tflite file, told apart by content."""
    file = user_path(path)
    try:
        with file.open("rb") as opened:
            is_tflite = opened.read(8)[4:] == b"TFL3" or file.suffix.lower() == ".tflite"
    except OSError:
        is_tflite = False
    if is_tflite:
        return TFLiteModel.load(file, accelerator=accelerator)
    if accelerator != "cpu":
        raise ExportError(f"only a .tflite file has a choice of accelerator, and {file} is none")
    return load(file)


def as_program(source: "Program | Source", dynamic_shapes: Any = None) -> Program:
    if not isinstance(source, Program):
        return load(source, dynamic_shapes=dynamic_shapes)
    if dynamic_shapes is None:
        return source
    module = with_dynamic_shapes(source.polymorphic, dynamic_shapes)
    return Program(Coverage().attached_to(module), source.dynamism, source.origin)


def load_signatures(path: str | os.PathLike[str], accelerator: str = "cpu") -> Any:
    """As `load_artifact`, but a folder of bundles gives their programs by name."""
    folder = user_path(path)
    inner = [] if (folder / bundle.MANIFEST).exists() else sorted(folder.glob(f"*/{bundle.MANIFEST}"))
    if not inner:
        return load_artifact(folder, accelerator)
    return {manifest.parent.name: load_artifact(manifest.parent, accelerator) for manifest in inner}
