"""The entry points of litert-torch and ai-edge-torch: `import hlo_export.edge as ai_edge_torch`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

import hlo_export
from hlo_export.artifacts.program import Program
from hlo_export.artifacts.tflite import mapped
from hlo_export.artifacts.tflite.model import TFLiteModel
from hlo_export.artifacts.tflite.stored import StoredFile
from hlo_export.conversion import boundary, pipeline, quantization
from hlo_export.conversion.options import ConversionOptions
from hlo_export.conversion.pipeline import DEFAULT_SIGNATURE
from hlo_export.conversion.targets import LITERT_TORCH
from hlo_export.errors import ExportError, ShapeError
from hlo_export.interface.signature import Signature
from hlo_export.linking import linked
from hlo_export.runtime.litert.runner import Runner
from lowering.ir import dtypes
from lowering.ir.calling import leaves
from lowering.ir.names import distinct
from lowering.passes.quantization import has_scales
from lowering.tflite import packages
from lowering.tflite.file import container

__all__ = ["Converter", "Model", "convert", "load", "signature", "to_channel_last_io"]

# The options of litert-torch that we take only at their defaults.
_OTHER_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(["runtime_constant_folding", "weights_loader"]),
    **dict.fromkeys(["export_dir", "output_file_path", "debug_dir", "_saved_model_dir"]),
    **dict.fromkeys(["print_ir_before", "print_ir_after", "elide_elementsattrs_if_larger"]),
    **dict.fromkeys(["_litert_converter_flags", "_ai_edge_converter_flags"]),
    **dict.fromkeys(["use_v2", "delete_in_memory_params", "allow_reuse_intermediates"], False),
    **dict.fromkeys(["enable_debug", "enable_timing"], False),
    "fold_fp16_resource_casts": True,
}
# Our mode for each of litert-torch's recipes, by its mode, its weights' dtype and its granularity.
_RECIPES = {
    ("DYNAMIC_RANGE", "INT8", "CHANNELWISE"): "dynamic_int8",
    ("DYNAMIC_RANGE", "INT4", "BLOCKWISE_32"): "dynamic_int4",
    ("DYNAMIC_RANGE", "INT4", "CHANNELWISE"): "dynamic_int4_per_channel",
    ("WEIGHT_ONLY", "INT8", "CHANNELWISE"): "weight_only_int8",
    ("WEIGHT_ONLY", "FP16", "NONE"): "float16",
}


class Model:
    """Takes its tensors flat, by position or by their names in the file, and returns numpy arrays."""

    def __init__(self, file: StoredFile, model: TFLiteModel | None) -> None:
        self._file, self._model = file, model
        self._foreign = None if model else file.runner()
        self._builder: Callable[[], Any] | None = None  # until the next call has used it

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Model:
        """A file from another converter runs too, with only the checks that LiteRT makes."""
        try:
            file = mapped.load(path)
        except container.ForeignFile:
            return cls(StoredFile.read(path), None)
        return cls(file, TFLiteModel(file))

    def set_interpreter_builder(self, builder: Callable[[], Any]) -> None:
        """From the next call on, run on the `Interpreter` that `builder()` gives."""
        self._builder = builder

    def __call__(self, /, *args: Any, signature_name: str = DEFAULT_SIGNATURE, **kwargs: Any) -> Any:
        if self._builder is not None:
            if self._model is None:
                self._foreign = Runner(self._builder, self._file.name)
            else:
                self._model.use_interpreter(self._builder)
            self._builder = None
        given = {**{f"args_{index}": x for index, x in enumerate(args)}, **kwargs}
        arrays = {name: dtypes.to_numpy(x) for name, x in given.items()}
        if self._foreign is not None:
            outputs = self._foreign.run(signature_name, arrays)
        else:
            assert self._model is not None
            outputs = _run(self._model[signature_name], arrays)
        if not all(re.fullmatch(r"output_\d+", name) for name in outputs):
            return outputs
        names = sorted(outputs, key=lambda name: int(name.removeprefix("output_")))
        ordered = tuple(outputs[name] for name in names)
        return ordered[0] if len(ordered) == 1 else ordered

    def export(self, path: str | os.PathLike[str]) -> None:
        self._file.save(path)

    def model_content(self) -> bytes:
        return self._file.contents()[:]

    def use_interpreter_runtime(self) -> Model:
        return self

    def use_compiled_runtime(self, *args: Any, **kwargs: Any) -> Model:
        raise ExportError(
            "use_compiled_runtime is not supported: export the file and give it to CompiledModel"
        )


def _run(model: TFLiteModel, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    names = model.input_names
    if arrays.keys() != set(names):  # a file from `to_tflite` keeps the model's own names
        by_position = {f"args_{index}": name for index, name in enumerate(names)}
        arrays = {by_position.get(name, name): x for name, x in arrays.items()}
    if arrays.keys() != set(names):
        raise ShapeError(f"the model takes {names}, but got {list(arrays)}")
    # As in litert-torch, a write to an input does not reach the caller.
    written = model.signature.ports.mutated
    inputs = [arrays[name].copy() if place in written else arrays[name] for place, name in enumerate(names)]
    return dict(zip(model.output_names, model.run(*inputs), strict=True))


class Converter:
    """Collects the signatures of one file."""

    def __init__(self) -> None:
        self._signatures: dict[str, tuple[Any, ...]] = {}

    def add_signature(
        self,
        name: str,
        module: torch.nn.Module,
        sample_args: Sequence[Any] | None = None,
        sample_kwargs: Mapping[str, Any] | None = None,
        dynamic_shapes: Any = None,
    ) -> Converter:
        if name in self._signatures:
            raise ExportError(f"the signature {name!r} was already added")
        if sample_args is None and sample_kwargs is None:
            raise ExportError("sample_args or sample_kwargs must be given")
        self._signatures[name] = module, tuple(sample_args or ()), dict(sample_kwargs or {}), dynamic_shapes
        return self

    signature = add_signature

    def convert(
        self,
        module: torch.nn.Module | None = None,
        sample_args: Sequence[Any] | None = None,
        sample_kwargs: Mapping[str, Any] | None = None,
        *,
        dynamic_shapes: Any = None,
        strict_export: bool = False,
        enable_x64: bool = False,
        lightweight_conversion: bool = False,
        quant_config: Any = None,
        quantize: str | None = None,
        samples: Any = None,
        **others: Any,
    ) -> Model:
        """Weights are always streamed, so `lightweight_conversion` holds whether or not it is asked for."""
        for option, value in others.items():
            if option not in _OTHER_DEFAULTS:
                raise ExportError(f"convert has no option {option!r}")
            if value is not _OTHER_DEFAULTS[option]:
                raise ExportError(f"{option} is not supported: leave it out")
        if module is not None:
            self.signature(DEFAULT_SIGNATURE, module, sample_args, sample_kwargs, dynamic_shapes)
        elif not self._signatures or (sample_args, sample_kwargs, dynamic_shapes) != (None, None, None):
            raise ExportError("convert needs a module")
        packages.schema()
        mode = quantization.mode_of(
            _mode_in(quant_config) or quantize, LITERT_TORCH, has_samples=samples is not None
        )
        if samples is not None and not mode:
            raise ExportError("samples= serves quantisation, but quantize= is not given")
        programs = {name: _export(strict_export is True, *call) for name, call in self._signatures.items()}
        programs = {
            name: _renamed(each, set(self._signatures[name][2])) for name, each in linked(programs).items()
        }
        is_pt2e = getattr(quant_config, "pt2e_quantizer", None) is not None
        if is_pt2e and not any(has_scales(program.polymorphic) for program in programs.values()):
            raise ExportError(
                "quant_config has a pt2e_quantizer, but the model did not come from convert_pt2e"
            )
        options = ConversionOptions(mode=mode, samples=samples, narrow=not enable_x64)
        model = pipeline.convert(programs, options, LITERT_TORCH)
        return Model(model.file, model)


def _mode_in(config: Any) -> str | None:
    """A model from PT2E holds its scales itself, and needs no mode."""
    if config is None or getattr(config, "pt2e_quantizer", None) is not None:
        return None
    recipe = getattr(config, "generative_recipe", None)
    layer, mode = getattr(recipe, "default", None), None
    if layer and all(
        getattr(recipe, part) in (None, layer) for part in ("embedding", "attention", "feedforward")
    ):
        mode = _RECIPES.get((layer.mode.name, layer.weight_dtype.name, layer.granularity.name))
    if mode is None:
        raise ExportError(
            "quant_config must have a pt2e_quantizer, or one recipe for all layers "
            "(int4: by channel, or in blocks of 32)\n"
            "  fix: pass quantize= instead, with a mode of hlo_export.to_tflite"
        )
    return mode


def _export(strict: bool, module: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> Program:
    try:
        return hlo_export.export_to_stablehlo(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    except ExportError:
        if not strict:
            raise
        # Dynamo comes second, since it never sees what the model does at sizes 0 and 1.
        traced = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=True)
        return hlo_export.export_to_stablehlo(traced)


def _renamed(program: Program, keywords: set[str]) -> Program:
    """With litert-torch's names on its tensors."""
    exported = boundary.without_input_writes(program.polymorphic)
    return Program(
        boundary.renamed(exported, *_names(program.signature, keywords)), state=program.shared_state
    )


def _names(signature: Signature, keywords: set[str]) -> tuple[list[str], list[str]]:
    calling, inputs = signature.calling, {}
    with_tensors = {name: tree for name, tree in calling.arguments.items() if any(leaves(tree))}
    for position, (argument, tree) in enumerate(with_tensors.items()):
        for path, index in leaves(tree, (argument if argument in keywords else f"args_{position}",)):
            inputs[index] = "_".join(map(str, path))
    by_key = calling.result.get("keys") and not calling.result.get("tuple")
    outputs = {
        index: "_".join(map(str, path)) if by_key else f"output_{index}"
        for path, index in leaves(calling.result)
    }
    return distinct(inputs[i] for i in sorted(inputs)), distinct(outputs[i] for i in sorted(outputs))


def signature(
    name: str,
    module: torch.nn.Module,
    sample_args: Sequence[Any] | None = None,
    sample_kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> Converter:
    """Start a file with several signatures. Chain more, and end with `.convert()`."""
    return Converter().signature(name, module, sample_args, sample_kwargs, dynamic_shapes)


def convert(*args: Any, **kwargs: Any) -> Model:
    """`convert(module, sample_args, sample_kwargs, dynamic_shapes=...)`; see `Converter.convert`."""
    return Converter().convert(*args, **kwargs)


def load(path: str | os.PathLike[str]) -> Model:
    return Model.load(path)


class _ChannelLastIO(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, args: Sequence[int], outputs: Sequence[int]) -> None:
        super().__init__()
        self.module, self.inputs, self.outputs = module, args, outputs
        self.training = module.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        result = self.module(*_moved(args, self.inputs, -1, 1), **kwargs)
        if not isinstance(result, tuple | list):
            return _moved([result], self.outputs, 1, -1)[0]
        moved = _moved(result, self.outputs, 1, -1)
        return result._make(moved) if hasattr(result, "_make") else type(result)(moved)


def _moved(values: Sequence[Any], indices: Sequence[int], source: int, destination: int) -> list[Any]:
    values = list(values)
    for index in indices:
        if not torch.is_tensor(values[index]) or values[index].dim() < 3:
            raise ShapeError(f"to_channel_last_io: value {index} must be a tensor with at least three axes")
        values[index] = values[index].movedim(source, destination)
    return values


def to_channel_last_io(
    module: torch.nn.Module, args: Sequence[int] | None = None, outputs: Sequence[int] | None = None
) -> torch.nn.Module:
    """`module`, with the arguments and outputs at these indices as (N, ..., C)."""
    return _ChannelLastIO(module, list(args or ()), list(outputs or ()))
