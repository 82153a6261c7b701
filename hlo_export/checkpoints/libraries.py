"""Building a model of torchvision or timm by its name."""

import difflib
import importlib
import inspect
from collections.abc import Callable, Collection
from typing import Any

from hlo_export.checkpoints.checkpoint import Checkpoint, seeded
from hlo_export.errors import ExportError

_RANDOM = ("none", "random")
_TIMM_SOURCES = ("hf_hub:", "hf-hub:", "local-dir:")


def load(text: str, weights: str | None = None) -> Checkpoint | None:
    """Return the model that `timm:NAME` or `torchvision:NAME` names, or None for any other text.

    `weights` is the name of a checkpoint, "none", or None for the library's default.
    """
    library, _, name = (part.strip() for part in text.partition(":"))
    library = library.lower()
    if not name or library not in _BUILDERS or hasattr(_imported(library), name.partition(".")[0]):
        return None  # the last is a callable of the library, such as torchvision:models.resnet18
    try:
        with seeded():
            checkpoint = _BUILDERS[library](_imported(library), name, weights and weights.strip())
    except OSError as error:
        reason = str(error).strip().partition("\n")[0]
        raise ExportError(
            f"cannot download the weights of {library}:{name}: {reason}\n"
            "  fix: connect, or load them yourself, as in nets.py:build; --weights none exports random ones"
        ) from error
    checkpoint.model.eval()
    return checkpoint


def _imported(library: str) -> Any:
    try:
        return importlib.import_module(library)
    except ImportError as error:
        raise ExportError(f"cannot import {library} ({error}): pip install {library}") from error


def _one_of(known: Collection[str], name: str, what: str) -> str:
    spelt = {each.lower(): each for each in known}
    if (key := name.lower().replace("-", "_")) in spelt or (key := name.lower()) in spelt:
        return spelt[key]
    near = list(known) if len(known) < 8 else difflib.get_close_matches(key, known)
    raise ExportError(f"there is no {what} {name!r}" + (f"; try {', '.join(near)}" if near else ""))


def _from_torchvision(torchvision: Any, name: str, weights: str | None) -> Checkpoint:
    models = torchvision.models
    name = _one_of(models.list_models(), name, "torchvision model")
    if weights and weights.lower() in _RANDOM:
        has_backbone = "weights_backbone" in inspect.signature(models.get_model_builder(name)).parameters
        model = models.get_model(name, weights=None, **({"weights_backbone": None} if has_backbone else {}))
        usual = models.get_model_weights(name).__members__.get("DEFAULT")
        return Checkpoint(model, usual, is_random=True)
    if name.startswith("quantized_"):
        raise ExportError(
            f"the checkpoints of {name} are packed for PyTorch's own int8 kernels\n"
            f"  fix: export torchvision:{name.removeprefix('quantized_')} to a .tflite file, with --quantize"
        )
    checkpoints = models.get_model_weights(name).__members__
    chosen = _one_of(checkpoints, (weights or "DEFAULT").rpartition(".")[2], f"{name} checkpoint")
    return Checkpoint(models.get_model(name, weights=checkpoints[chosen]), checkpoints[chosen])


def _from_timm(timm: Any, name: str, weights: str | None) -> Checkpoint:
    if name.startswith(_TIMM_SOURCES):
        if weights and weights.lower() not in _RANDOM:
            raise ExportError(f"{name} is one checkpoint, so --weights can only be none")
        return Checkpoint(timm.create_model(name, pretrained=not weights), is_random=bool(weights))
    name, _, tag = name.partition(".")
    renamed = timm.models.get_deprecated_models()
    name = _one_of([*timm.list_models(), *renamed], name, "timm model")
    name, _, former_tag = renamed.get(name, name).partition(".")
    tag = weights or tag or former_tag
    if tag.lower() in _RANDOM:
        return Checkpoint(timm.create_model(name), is_random=True)
    tags = [each.partition(".")[2] for each in timm.list_pretrained(f"{name}.*")]
    if not tags:
        raise ExportError(f"timm has no checkpoint of {name}; --weights none exports random weights")
    full_name = f"{name}.{_one_of(tags, tag, f'{name} checkpoint')}" if tag else name
    return Checkpoint(timm.create_model(full_name, pretrained=True))


_BUILDERS: dict[str, Callable[[Any, str, str | None], Checkpoint]] = {
    "torchvision": _from_torchvision,
    "timm": _from_timm,
}
