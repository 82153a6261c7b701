"""Programs from files, and from whatever else holds StableHLO."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import jax

from hlo_export.artifacts import bundle, importing
from hlo_export.artifacts.methods import Methods, state_of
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


def load(path: Source, *, dynamic_shapes: Any = None, dynamism: str | None = None) -> Any:
    """Read a saved program, or StableHLO from any other producer. This runs no code from the file.

    Args:
        path: a bundle from `Program.save`, or a folder that torch_xla saved. Or bytecode, MLIR text or a
            `jax.export.Exported`, each as it is or by the path of its file. See docs/importing.md.
        dynamic_shapes: names and ranges for the dynamic axes, with an entry for each input tensor.
        dynamism: another form than the saved one, as for `export_to_stablehlo`.

    Returns:
        A `Program`, or `Methods` for a bundle of several methods.

    Raises:
        FormatError: the file is missing, damaged or from a newer release.
        LoweringError: the module has ops that cannot be imported.
    """
    program: Program | Methods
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
    if isinstance(program, Program):
        return _in_form(as_program(program, dynamic_shapes), dynamism)
    if dynamic_shapes is not None:
        raise ExportError(f"dynamic_shapes is for one program, but the bundle holds {', '.join(program)}")
    return Methods({name: _in_form(each, dynamism) for name, each in program.items()})


def _in_form(program: Program, dynamism: str | None) -> Program:
    if dynamism is None:
        return program
    check_dynamism(dynamism)
    return Program(program.polymorphic, dynamism, state=program.shared_state)


def _module_in(data: bytes) -> Module:
    if importing.is_serialized_export(data):
        return importing.from_serialized_export(data)
    if not is_foreign(data):
        return from_bytecode(data)
    if not data.startswith(MAGIC) and b"func" not in data:
        raise FormatError("this is not StableHLO bytecode, MLIR text in UTF-8, or a serialised JAX export")
    return import_module(parse(data))


def _from_file(file: Path) -> Program | Methods:
    try:
        if not file.is_dir():
            return Program(_module_in(file.read_bytes()))
        if not (file / bundle.MANIFEST).exists() and folders.has_functions(file):
            stored = folders.read(file)
            name = METHOD if METHOD in stored.functions else min(stored.functions)
            return program_in(stored) or Program(importing.from_torch_xla(stored, name))
        saved = bundle.load(file)
    except FileNotFoundError as error:
        raise NotFoundError(f"{file} does not exist") from error
    except OSError as error:
        raise FormatError(f"cannot read {file}: {error.strerror}") from error
    except FormatError as error:
        raise FormatError(str(error) if str(file) in str(error) else f"{file}: {error}") from error
    for _, dynamism in saved.values() if isinstance(saved, dict) else [saved]:
        if dynamism not in DYNAMISMS:
            raise FormatError(f"the manifest in {file} has the unknown dynamism {dynamism!r}")
    if not isinstance(saved, dict):
        return Program(*saved)
    state = state_of([module for module, _ in saved.values()])
    return Methods({name: Program(*each, state=state) for name, each in saved.items()})


def load_artifact(path: str | os.PathLike[str], accelerator: str = "cpu") -> Program | Methods | TFLiteModel:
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
    program = source if isinstance(source, Program) else load(source)
    if isinstance(program, Methods):
        raise ExportError(
            f"expected one program, but the bundle holds {', '.join(program)}; load it and pick one"
        )
    if dynamic_shapes is None:
        return program
    return program.derived(lambda module: Coverage().attached_to(with_dynamic_shapes(module, dynamic_shapes)))


def as_programs(source: Any, default_name: str, dynamic_shapes: Any = None) -> dict[str, Program]:
    """Return the programs in a dict or in a bundle of methods, or else the only one under `default_name`."""
    if not isinstance(source, Program | Mapping):
        source = load(source)
    sources = source if isinstance(source, Mapping) else {default_name: source}
    if not sources or not all(isinstance(name, str) and name.isprintable() and name for name in sources):
        raise ExportError(f"signatures need printable names, but got {list(sources)}")
    return {name: as_program(each, dynamic_shapes) for name, each in sources.items()}


def load_signatures(path: str | os.PathLike[str], accelerator: str = "cpu") -> Any:
    """As `load_artifact`, but a folder of bundles gives their programs by name."""
    folder = user_path(path)
    inner = [] if (folder / bundle.MANIFEST).exists() else sorted(folder.glob(f"*/{bundle.MANIFEST}"))
    if not inner:
        return load_artifact(folder, accelerator)
    return {manifest.parent.name: load_artifact(manifest.parent, accelerator) for manifest in inner}
