"""Loading a model of transformers', and refusing one that is not what its checkpoint was made for."""

import functools
import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from hlo_export.checkpoints import adapters
from hlo_export.checkpoints.checkpoint import Checkpoint, seeded, some
from hlo_export.errors import ExportError

# What stock checkpoints carry and their own class never reads: heads of pretraining, and former buffers.
_USUAL_SURPLUS = re.compile(
    r"(^|\.)(pooler|seq_relationship|cls\.predictions)\."
    r"|\.(version|num_batches_tracked|_float_tensor|position_ids|inv_freq|masked_bias|(attn|attention)\.bias)$"
)


def load(name: str, model_class: str | None = None, default_class: str | None = None) -> Checkpoint:
    """`default_class` is for a checkpoint whose config names none."""
    try:
        import transformers
    except ImportError:
        raise ExportError(
            f"{name} is no .pt2 file or module:callable; a Hugging Face model needs: pip install transformers"
        ) from None
    if tuple(map(int, transformers.__version__.split(".")[:2])) < (4, 56):  # it would not take `dtype`
        raise ExportError(f"transformers is {transformers.__version__}: pip install 'transformers>=4.56'")
    if adapters.is_adapter(name):
        return adapters.load(name, model_class, functools.partial(_load, default_class))
    return _load(default_class, name, model_class, {})


def _load(
    default_class: str | None, name: str, model_class: str | None, changes: Mapping[str, Any]
) -> Checkpoint:
    """`changes` to the config may give the head another size, and then it counts as untrained."""
    import transformers

    if model_class and not hasattr(transformers, model_class):
        raise ExportError(f"transformers has no class {model_class}")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        config.update(changes)
        wanted = model_class or (config.architectures or [default_class or "AutoModel"])[0]
        own: Any = getattr(transformers, wanted, None)
        loader = own if hasattr(own, "from_pretrained") else transformers.AutoModel
        changed = {"config": config, "ignore_mismatched_sizes": True} if changes else {}
        with seeded():
            model, report = loader.from_pretrained(
                name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True, **changed
            )
    except (OSError, ValueError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ExportError(f"cannot load {name} as a Hugging Face model id or folder: {reason}") from error
    if not model_class:
        _require_its_own_class(config, type(model).__name__, report["unexpected_keys"])
    resized = [key for key, *_ in report["mismatched_keys"]]
    return Checkpoint(model.eval(), untrained={*report["missing_keys"], *resized})


def _require_its_own_class(config: Any, built: str, surplus: Collection[str]) -> None:
    """Raise an error if the checkpoint shows that it was made for another model than `built`."""
    named = (config.architectures or [None])[0]
    if named == built:
        surplus = [key for key in surplus if not _USUAL_SURPLUS.search(key)]
    classes = getattr(config, "auto_map", None) or {}
    own_code = sorted({code for kind, code in classes.items() if kind.startswith("AutoModel")})
    choice = f"give --model-class {built} to export it all the same"
    if own_code:
        problem = f"the checkpoint has its own code, {some(own_code)}, which may differ from {built}"
    elif not surplus:
        return
    elif named == built:
        problem = f"{built} would drop {some(surplus)}, so the checkpoint may be another model's"
    else:
        cause = f"transformers has no class {named}" if named else "the checkpoint's config names no class"
        problem, choice = (
            f"{cause}, and {built} would drop {some(surplus)}",
            "name a class with --model-class",
        )
    raise ExportError(f"{problem}\n  fix: {choice}, or build the model in Python, as in nets.py:build")
