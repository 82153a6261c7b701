"""Loading the model that a command line names."""

import functools
import importlib
import importlib.util
import inspect
import operator
import os
import re
import sys
import warnings
import zipfile
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from hlo_export.capture.examples import ExampleSizes
from hlo_export.capture.torchscript.arguments import signature_of
from hlo_export.checkpoints import hugging_face, libraries
from hlo_export.checkpoints.checkpoint import Checkpoint, seeded
from hlo_export.cli.shapes import TypedInput
from hlo_export.errors import ExportError, FormatError

_CALLABLE = re.compile(r"(.+):\s*([^\W\d][\w.]*)")
_HOLDS_INTEGERS = re.compile(r"(^|_)(ids|attention_mask|tokens|labels|positions?)$")
_FILE_SUFFIXES = (".pt", ".pth", ".jit", ".torchscript")


@dataclass
class LoadedModel:
    model: Any
    args: tuple[Any, ...] | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    checkpoint: Checkpoint | None = None  # if it is a library's
    constants: dict[str, Any] = field(default_factory=dict)  # the arguments from --arg

    def require_trained(self, used: Collection[str]) -> None:
        if self.checkpoint:
            self.checkpoint.require_trained(used)

    @property
    def needs_shapes(self) -> bool:
        return not isinstance(self.model, ExportedProgram) and self.args is None and not self.kwargs

    def with_shapes(self, inputs: Mapping[str, TypedInput]) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
        """The example's args and kwargs, and `dynamic_shapes`."""
        if isinstance(self.model, ExportedProgram):
            if inputs or self.constants:
                raise ExportError(
                    "an exported program has its shapes already; leave out --shape, --dim and --arg"
                )
            return (), {}, None
        forward = signature_of(self.model.forward)
        if not inputs and not self.constants:
            return self.args or (), self.kwargs, None
        kinds = {parameter.kind for parameter in forward.parameters.values()}
        given = forward.bind_partial(*(self.args or ()), **self.kwargs).arguments
        sizes, tensors = ExampleSizes(), {}
        for name, typed in inputs.items():
            guess = torch.int64 if _HOLDS_INTEGERS.search(name) else torch.float32
            dtype = typed.dtype or getattr(given.get(name), "dtype", guess)
            tensors[name] = torch.full(sizes.shape(typed.axes), int(name.endswith("mask")), dtype=dtype)
        shapes = {name: typed.axes for name, typed in inputs.items()}
        if inspect.Parameter.VAR_POSITIONAL in kinds and not inputs.keys() & forward.parameters.keys():
            return tuple(tensors.values()), self.constants, (tuple(shapes.values()),)
        for flag, names in (("--shape", inputs.keys()), ("--arg", self.constants.keys())):
            if (unknown := names - forward.parameters.keys()) and inspect.Parameter.VAR_KEYWORD not in kinds:
                raise ExportError(
                    f"{flag} names {min(unknown)!r}, but forward takes {', '.join(forward.parameters)}"
                )
        if both := inputs.keys() & self.constants.keys():
            raise ExportError(f"both --shape and --arg name {min(both)!r}")
        named = {**given, **tensors, **self.constants}
        order = [name for name in forward.parameters if name in named] + list(named)
        return (), {name: named[name] for name in order}, shapes


def load_source(
    text: str, model_class: str | None, weights: str | None, default_class: str | None = None
) -> LoadedModel:
    text = text.strip() if not os.path.exists(text) else text
    path = Path(text).expanduser()
    if not path.exists() and (checkpoint := libraries.load(text, weights)):
        return LoadedModel(checkpoint.model, checkpoint=checkpoint)
    if weights:
        raise ExportError("--weights is for a model that is named as torchvision:NAME or timm:NAME")
    if path.suffix.lower() == ".pt2":
        return LoadedModel(_exported_program(path))
    if not path.exists() and (match := _CALLABLE.fullmatch(text)):
        return _from_code(match[1].strip(), match[2])
    if _holds_torchscript(path):
        return LoadedModel(_scripted_module(path))
    if path.suffix.lower() in _FILE_SUFFIXES and not path.exists():
        raise FormatError(f"{path} does not exist")
    if path.is_file() or text.endswith(".py"):
        raise ExportError(
            f"{text} is no .pt2 file and no TorchScript; for Python code, or a checkpoint that needs it, "
            "name what makes the model, as in nets.py:build"
        )
    checkpoint = hugging_face.load(str(path) if path.is_dir() else text, model_class, default_class)
    return LoadedModel(TensorsOnly(checkpoint.model).eval(), checkpoint=checkpoint)


def _exported_program(path: Path) -> ExportedProgram:
    if not path.is_file():
        raise FormatError(f"{path} does not exist")
    return _from_archive(path, torch.export.load, "torch.export.save")


def _holds_torchscript(path: Path) -> bool:
    """Its suffix does not tell, since checkpoints have the same."""
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.partition("/")[2] == "constants.pkl" for name in archive.namelist())
    except (OSError, zipfile.BadZipFile):
        return False


def _scripted_module(path: Path) -> torch.nn.Module:
    if not hasattr(torch.jit, "load"):
        raise ExportError(
            f"{path} is a TorchScript file, which torch {torch.__version__} cannot load\n"
            '  fix: pip install "torch<2.15"'
        )
    with warnings.catch_warnings(action="ignore"):  # that TorchScript is deprecated
        model = _from_archive(path, functools.partial(torch.jit.load, map_location="cpu"), "torch.jit.save")
    return model.eval()


def _from_archive(path: Path, load: Callable[[Any], Any], writer: str) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"{damaged} is damaged")
        with path.open("rb") as file:
            return load(file)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise FormatError(f"{path} is not a readable file from {writer}: {reason}") from error


def _from_code(where: str, name: str) -> LoadedModel:
    file = Path(where).expanduser() if where.endswith(".py") else None
    if file and not file.is_file():
        raise ExportError(f"{file} does not exist")
    sys.path.insert(0, str(file.resolve().parent) if file else os.getcwd())
    try:
        if file and (spec := importlib.util.spec_from_file_location(file.stem, file)) and spec.loader:
            module = importlib.util.module_from_spec(spec)
            sys.modules.setdefault(file.stem, module)
            spec.loader.exec_module(module)
        else:
            module = importlib.import_module(where)
        found = operator.attrgetter(name)(module)
    except (ImportError, AttributeError) as error:
        raise ExportError(f"cannot load {where}:{name}: {error}") from error
    with seeded():
        made = found if isinstance(found, torch.nn.Module | ExportedProgram | tuple) else found()
    model, *example = made if isinstance(made, tuple) and made else (made,)
    if not isinstance(model, torch.nn.Module | ExportedProgram) or len(example) > 2:
        raise ExportError(f"{where}:{name} must give a module, (module, args) or (module, args, kwargs)")
    if example and isinstance(example[0], torch.Tensor):
        example[0] = (example[0],)
    if isinstance(model, torch.nn.Module):
        _set_to_eval(model)
    return LoadedModel(model, *example)


def _set_to_eval(model: torch.nn.Module) -> None:
    """`eval` calls `train`, which a model that learns may have made its training step."""
    parameters = inspect.signature(type(model).train).parameters.values()
    if not any(
        each.default is each.empty and each.kind == each.POSITIONAL_OR_KEYWORD and each.name != "mode"
        for each in list(parameters)[1:]
    ):
        model.eval()
        return
    model.training = False
    for child in model.children():
        child.eval()


class TensorsOnly(torch.nn.Module):
    """A `transformers` model without its cache, returning a plain dict."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        takes = inspect.signature(self.model.forward).parameters
        if unknown := inputs.keys() - takes.keys():
            raise TypeError(f"there is no input {min(unknown)!r}; the model takes {', '.join(takes)}")
        outputs = self.model(**inputs, **({"use_cache": False} if "use_cache" in takes else {}))
        return {name: value for name, value in outputs.items() if isinstance(value, torch.Tensor)}
