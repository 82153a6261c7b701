"""A checkpoint that holds only a PEFT adapter, and names its base model."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hlo_export.capture.adapters import merged
from hlo_export.checkpoints.checkpoint import Checkpoint, seeded, some
from hlo_export.errors import ExportError

_CONFIG = "adapter_config.json"
_PREFIX = "base_model.model."  # of the saved weights' names
_HEAD = re.compile(r"\.(classifier(\.out_proj|\.\d+)?|score)\.weight$")
_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_PROCESSOR_FILES = (
    "tokenizer_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
)


def _file(name: str, file: str) -> str | None:
    import transformers

    try:
        return transformers.utils.cached_file(name, file)
    except (OSError, ValueError):
        return None


def _json(name: str, file: str) -> dict[str, Any]:
    path = _file(name, file)
    try:
        return json.loads(Path(path).read_text("utf-8")) if path else {}
    except ValueError as error:
        raise ExportError(f"{path} is not JSON: {error}") from error


def is_adapter(name: str) -> bool:
    """A checkpoint with an adapter beside its own weights is not: transformers loads both."""
    has_weights = (_file(name, file) for file in ("model.safetensors", "model.safetensors.index.json"))
    return bool(_file(name, _CONFIG)) and not any(has_weights)


def home_of(name: str, *files: str) -> str:
    """Return the checkpoint `name`, or its base if it is an adapter that has none of `files`."""
    if not is_adapter(name) or any(_file(name, file) for file in files):
        return name
    return _json(name, _CONFIG)["base_model_name_or_path"]


def load(name: str, model_class: str | None, load_base: Callable[..., Checkpoint]) -> Checkpoint:
    """`load_base` takes a checkpoint's name, a class's, and changes to its config."""
    try:
        import peft
    except ImportError:
        raise ExportError(f"{name} is a PEFT adapter, which needs: pip install peft") from None
    config = _json(name, _CONFIG)
    if not (base_name := config.get("base_model_name_or_path")) or is_adapter(base_name):
        raise ExportError(
            f"{name} names no whole model as its base\n  fix: set base_model_name_or_path in {_CONFIG}"
        )
    saved = peft.load_peft_weights(name, device="cpu")
    trained_as = (config.get("auto_mapping") or {}).get("base_model_class")
    model_class = model_class or _CLASSES.get(config.get("task_type", ""), trained_as)
    base = load_base(base_name, model_class, _head_of(name, saved))
    _fit_vocabulary(base.model, saved)
    try:
        with seeded():
            adapted = peft.PeftModel.from_pretrained(base.model, name, torch_device="cpu")
        lacking = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False).keys() - saved.keys()
        surplus = peft.set_peft_model_state_dict(adapted, saved).unexpected_keys
        if lacking or surplus:
            raise ValueError(f"they differ in {some([*lacking, *surplus])}")
    except (ValueError, RuntimeError, KeyError) as error:
        raise ExportError(
            f"the adapter does not fit {type(base.model).__name__}: {error}\n"
            "  fix: give --model-class the class that it was trained as"
        ) from error
    model = merged(adapted.eval())
    model.name_or_path = home_of(name, *_PROCESSOR_FILES)
    return Checkpoint(model, untrained={key for key in base.untrained if _PREFIX + key not in saved})


def _head_of(name: str, saved: dict[str, Any]) -> dict[str, Any]:
    """An adapter's own head may have other classes than its base's, which only a config beside it names."""
    own = _json(name, "config.json")
    changes = {"problem_type": own["problem_type"]} if own.get("problem_type") else {}
    if labels := own.get("id2label"):
        return changes | {"id2label": {int(index): label for index, label in labels.items()}}
    counts = [len(weight) for key, weight in sorted(saved.items()) if _HEAD.search(key)]
    return changes | {"num_labels": counts[-1]} if counts else changes


def _fit_vocabulary(model: Any, saved: dict[str, Any]) -> None:
    """Training may have added tokens. The adapter then holds the whole table."""
    if model.main_input_name != "input_ids":
        return
    table = model.get_input_embeddings()
    for path in (path for path, module in model.named_modules(remove_duplicate=False) if module is table):
        for key in (f"{_PREFIX}{path}.weight", f"{_PREFIX}{path}.base_layer.weight"):
            if key in saved and len(saved[key]) != len(table.weight):
                model.resize_token_embeddings(len(saved[key]), mean_resizing=False)
                return
