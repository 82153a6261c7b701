"""`export --method`: giving each method its inputs."""

import dataclasses
import inspect
import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

import hlo_export
from hlo_export.artifacts.methods import Methods
from hlo_export.capture.roots import method_of
from hlo_export.capture.torchscript.arguments import signature_of
from hlo_export.cli.console import progress
from hlo_export.cli.shapes import TypedInput
from hlo_export.cli.sources import LoadedModel, TensorsOnly
from hlo_export.errors import ExportError


def owner_of(model: Any) -> Any:
    """A checkpoint's methods are those of the model itself, not of the command's wrapper."""
    return model.model if isinstance(model, TensorsOnly) else model


def exported_methods(
    loaded: LoadedModel, names: Sequence[str], inputs: Mapping[str, TypedInput], dynamism: str
) -> Methods:
    if isinstance(loaded.model, ExportedProgram):
        raise ExportError("an exported program has no methods left; leave out --method")
    owner = owner_of(loaded.model)
    args, kwargs, shapes, used = {}, {}, {}, set[str]()
    for name in names:
        root = method_of(owner, name)
        function = root.forward if isinstance(root, torch.nn.Module) else root
        signature = signature_of(function)
        own, constants = (_inputs_of(name, signature, given) for given in (inputs, loaded.constants))
        used.update(own.values(), constants.values())
        # What the source gives as an example is one for the model's own call.
        example = loaded if root is owner else LoadedModel(None)
        example = dataclasses.replace(example, model=types.SimpleNamespace(forward=function))
        example.constants = {key: loaded.constants[flag] for key, flag in constants.items()}
        args[name], kwargs[name], shapes[name] = example.with_shapes(
            {key: inputs[flag] for key, flag in own.items()}
        )
        try:
            signature.bind(*args[name], **kwargs[name])
        except TypeError as error:
            raise ExportError(f"{name} needs a --shape or an --arg for each of its inputs: {error}") from None
        if root is not loaded.model and root is owner and "use_cache" in signature.parameters:
            kwargs[name]["use_cache"] = False
    for option, given in (("--shape", inputs), ("--arg", loaded.constants)):
        if unused := given.keys() - used:
            raise ExportError(f"{option} names {min(unused)!r}, which is no input of {' or '.join(names)}")
    with progress("Exporting"):
        programs = hlo_export.export_methods(
            owner, args, kwargs=kwargs, dynamic_shapes=shapes, dynamism=dynamism
        )
    modules = [program.polymorphic for program in programs.values()]
    loaded.require_trained(
        {f"model.{name}" for module in modules for name in (*module.weights, *module.state)}
    )
    return programs


def _inputs_of(method: str, signature: inspect.Signature, inputs: Mapping[str, Any]) -> dict[str, str]:
    """Return the name in `--shape` of each input. One for this method alone wins over one for all."""
    own = {flag.removeprefix(f"{method}."): flag for flag in inputs if flag.rpartition(".")[0] == method}
    return {flag: flag for flag in inputs if flag in signature.parameters} | own
