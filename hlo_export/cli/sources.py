"""Loading the model that a command line names."""

import contextlib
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
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from hlo_export.capture.examples import ExampleSizes
from hlo_export.capture.torchscript.arguments import signature_of
from hlo_export.cli import libraries
from hlo_export.cli.shapes import TypedInput
from hlo_export.errors import ExportError, FormatError

_CALLABLE = re.compile(r"(.+):\s*([^\W\d][\w.]*)")
_HOLDS_INTEGERS = re.compile(r"(^|_)(ids|attention_mask|tokens|labels|positions?)$")
_FILE_SUFFIXES = (".pt", ".pth", ".jit", ".torchscript")
_MOST_NAMED = 6
# What stock checkpoints carry and their own class never reads: heads of pretraining, and former buffers.
_USUAL_SURPLUS = re.compile(
    r"(^|\.)(pooler|seq_relationship|cls\.predictions)\."
    r"|\.(version|num_batches_tracked|_float_tensor|position_ids|inv_freq|masked_bias|(attn|attention)\.bias)$"
)


@dataclass
class LoadedModel:
    model: Any
    args: tuple[Any, ...] | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    untrained: set[str] = field(default_factory=set)  # the weights that its checkpoint lacks
    constants: dict[str, Any] = field(default_factory=dict)  # the arguments from --arg

    def require_trained(self, used: Collection[str]) -> None:
        """Many checkpoints lack a weight that only training reads, so only those in use count."""
        if random := {name for name in self.untrained if f"model.{name}" in used}:
            raise ExportError(
                f"the checkpoint lacks {_some(random)}, which would be exported with random values\n"
                "  fix: give --model-class the class that it was trained as, or fine-tune it first"
            )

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


def load_source(text: str, model_class: str | None, weights: str | None) -> LoadedModel:
    text = text.strip() if not os.path.exists(text) else text
    path = Path(text).expanduser()
    library, _, name = (part.strip() for part in text.partition(":"))
    if name and not path.exists() and libraries.names_a_model(library.lower(), name):
        with _seeded():
            return LoadedModel(libraries.build(library.lower(), name, weights).eval())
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
    return _from_transformers(str(path) if path.is_dir() else text, model_class)


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    """So that `verify` builds the same model as `export` did."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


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
    with _seeded():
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


def _from_transformers(name: str, model_class: str | None) -> LoadedModel:
    try:
        import transformers
    except ImportError:
        raise ExportError(
            f"{name} is no .pt2 file or module:callable; a Hugging Face model needs: pip install transformers"
        ) from None
    if tuple(map(int, transformers.__version__.split(".")[:2])) < (4, 56):  # it would not take `dtype`
        raise ExportError(f"transformers is {transformers.__version__}: pip install 'transformers>=4.56'")
    if model_class and not hasattr(transformers, model_class):
        raise ExportError(f"transformers has no class {model_class}")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        wanted = model_class or (config.architectures or ["AutoModel"])[0]
        own: Any = getattr(transformers, wanted, None)
        loader = own if hasattr(own, "from_pretrained") else transformers.AutoModel
        with _seeded():
            model, report = loader.from_pretrained(
                name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
    except (OSError, ValueError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ExportError(f"cannot load {name} as a Hugging Face model id or folder: {reason}") from error
    if not model_class:
        _require_its_own_class(config, type(model).__name__, report["unexpected_keys"])
    return LoadedModel(TensorsOnly(model).eval(), untrained=set(report["missing_keys"]))


def _require_its_own_class(config: Any, built: str, surplus: Collection[str]) -> None:
    """Raise an error if the checkpoint shows that it was made for another model than `built`."""
    named = (config.architectures or [None])[0]
    if named == built:
        surplus = [key for key in surplus if not _USUAL_SURPLUS.search(key)]
    classes = getattr(config, "auto_map", None) or {}
    own_code = sorted({code for kind, code in classes.items() if kind.startswith("AutoModel")})
    choice = f"give --model-class {built} to export it all the same"
    if own_code:
        problem = f"the checkpoint has its own code, {_some(own_code)}, which may differ from {built}"
    elif not surplus:
        return
    elif named == built:
        problem = f"{built} would drop {_some(surplus)}, so the checkpoint may be another model's"
    else:
        cause = f"transformers has no class {named}" if named else "the checkpoint's config names no class"
        problem, choice = (
            f"{cause}, and {built} would drop {_some(surplus)}",
            "name a class with --model-class",
        )
    raise ExportError(f"{problem}\n  fix: {choice}, or build the model in Python, as in nets.py:build")


def _some(names: Iterable[str]) -> str:
    first, rest = sorted(names)[:_MOST_NAMED], sorted(names)[_MOST_NAMED:]
    return ", ".join(first) + (f" and {len(rest)} more" if rest else "")
