"""The functions and classes that scripts written for `torch_xla.stablehlo` use."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from hlo_export.artifacts.importing import from_torch_xla
from hlo_export.artifacts.program import Program
from hlo_export.artifacts.torch_xla import folders
from hlo_export.artifacts.torch_xla.folders import Bundle
from hlo_export.artifacts.torch_xla.meta import MissingWeights
from hlo_export.artifacts.torch_xla.programs import METHOD, bundle_of, program_in
from hlo_export.conversion.boundary import renamed
from hlo_export.errors import ExportError, LoweringError
from hlo_export.export import export_to_stablehlo
from hlo_export.saved_model import SERVING, to_saved_model

Path = str | os.PathLike[str]


@dataclasses.dataclass
class StableHLOExportOptions:
    """torch_xla's options, then from `dynamism` on some of `export_to_stablehlo`'s."""

    include_human_readable_text: bool = True
    override_tracing_arguments: tuple[Any, ...] | None = None  # nothing is traced again, so it has no effect
    override_tracing_kwargs: Mapping[str, Any] | None = None  # likewise
    save_weights: bool = True
    inline_all_constant: bool = True  # numbers are always inlined
    export_weights: bool = True
    custom_ops_allowed_in_graph: set[str] = dataclasses.field(default_factory=set)
    export_node_metadata: bool = False
    dynamism: str = "polymorphic"
    rules: Mapping[Any, Callable[..., Any]] | None = None
    trust_small_sizes: bool = False
    composites: Mapping[Any, Any] | None = None


class StableHLOGraphModule:
    """Made by `exported_program_to_stablehlo` and `load`. It runs on the CPU, and returns CPU tensors."""

    def __init__(self, bundle: Bundle, program: Program | None = None) -> None:
        self._bundle = bundle
        self._names = [METHOD] if program else sorted(bundle.functions)
        self._programs = {METHOD: program} if program else {}
        for name in self._names:
            # Damage is reported now. A bundle that is whole but cannot run may still be read and saved.
            with contextlib.suppress(LoweringError, MissingWeights):
                self.to_program(name)

    def _name(self, method_name: str | None) -> str:
        if method_name is None:
            return METHOD if METHOD in self._names else self._names[0]
        if method_name not in self._names:
            raise ExportError(f"there is no method {method_name!r}, only {', '.join(self._names)}")
        return method_name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.to_program()(*args, **kwargs)

    def evaluate(self, method_name: str, args: Sequence[Any]) -> Any:
        return self.to_program(method_name)(*args)

    def to_program(self, method_name: str | None = None) -> Program:
        """A method as a `Program`. One that torch_xla wrote is imported."""
        name = self._name(method_name)
        if name not in self._programs:
            self._programs[name] = Program(from_torch_xla(self._bundle, name))
        return self._programs[name]

    def get_stablehlo_bytecode(self, method_name: str | None = None) -> bytes:
        """Portable bytecode, whose `@main` takes the weights as arguments."""
        return self._bundle.functions[self._name(method_name)].bytecode

    def get_stablehlo_text(self, method_name: str | None = None) -> str | None:
        return self._bundle.functions[self._name(method_name)].text

    def save(self, directory_path: Path, options: StableHLOExportOptions | None = None) -> None:
        """Write a folder in torch_xla's layout. It replaces only an empty folder or another such bundle."""
        for program in self._programs.values():
            program.polymorphic  # noqa: B018  (fails if the model's weights have changed)
        with_weights = options is None or options.save_weights
        folders.write(self._bundle if with_weights else self._bundle.without_weights(), directory_path)

    @classmethod
    def load(cls, directory_path: Path) -> "StableHLOGraphModule":
        """Read a bundle that torch_xla or `save` wrote. Raises `FormatError` if it is damaged."""
        bundle = folders.read(directory_path)
        return cls(bundle, program_in(bundle))


def _convert(
    model: Any, options: StableHLOExportOptions | None, *example: Any, **shapes: Any
) -> StableHLOGraphModule:
    options = options or StableHLOExportOptions()
    if not isinstance(model, Program):
        model = export_to_stablehlo(
            model,
            *example,
            **shapes,
            dynamism=options.dynamism,
            rules=options.rules,
            composites=options.composites,
            custom_calls=options.custom_ops_allowed_in_graph,
            trust_small_sizes=options.trust_small_sizes,
        )
    bundle = bundle_of(model, options.include_human_readable_text, options.export_node_metadata)
    return StableHLOGraphModule(bundle if options.export_weights else bundle.without_weights(), model)


def exported_program_to_stablehlo(
    exported_model: ExportedProgram | Program, options: StableHLOExportOptions | None = None
) -> StableHLOGraphModule:
    """Convert the result of `torch.export.export`, or wrap a `Program`, which keeps its own dynamism."""
    return _convert(exported_model, options)


def save_as_stablehlo(
    exported_model: ExportedProgram | Program,
    stablehlo_dir: Path,
    options: StableHLOExportOptions | None = None,
) -> None:
    _convert(exported_model, options).save(stablehlo_dir, options)


def save_torch_model_as_stablehlo(
    torchmodel: torch.nn.Module,
    args: tuple[Any, ...],
    path: Path,
    options: StableHLOExportOptions | None = None,
    *,
    dynamic_shapes: Any = None,
) -> None:
    _convert(torchmodel, options, args, dynamic_shapes=dynamic_shapes).save(path, options)


def save_stablehlo_graph_as_tf(
    stablehlo_program: StableHLOGraphModule, path: Path, serving_key: str = SERVING, function_alias: str = ""
) -> None:
    """Write a SavedModel. As torch_xla names them, it takes `args_0`, `args_1`... and gives `output_0`..."""
    module = stablehlo_program.to_program().polymorphic
    inputs = [f"args_{place}" for place in range(len(module.inputs))]
    outputs = [f"output_{place}" for place in range(len(module.calling.output_names))]
    program = Program(renamed(module, inputs, outputs))
    to_saved_model(program, path, serving_key=serving_key, function_alias=function_alias)


def save_torch_module_as_tf_saved_model(
    torch_model: torch.nn.Module,
    args: tuple[Any, ...],
    saved_model_dir: Path,
    serving_key: str = SERVING,
    function_alias: str = "",
    *,
    dynamic_shapes: Any = None,
) -> None:
    converted = _convert(torch_model, None, args, dynamic_shapes=dynamic_shapes)
    save_stablehlo_graph_as_tf(converted, saved_model_dir, serving_key, function_alias)
