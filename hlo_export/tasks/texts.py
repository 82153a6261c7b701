"""The module that is exported for a task on text, and the tokenizer that goes with it."""

import dataclasses
import inspect
import json
from typing import Any

import torch

from hlo_export.errors import ExportError
from hlo_export.generation import lengths
from hlo_export.interface.task import TOKEN_CLASSIFICATION, TOKENIZER, Task
from lowering.library.extras import optional

MOST_TEXTS = 256  # in one batch
_USUAL_LENGTH = 2048  # tokens
_NO_LIMIT = 10**9  # a tokenizer without a limit states a huge one
# From these, transformers' classes rebuild parts of a tokenizer, whatever its tokenizer.json says.
_SETTINGS = ("do_lower_case", "strip_accents", "tokenize_chinese_chars", "add_prefix_space", "trim_offsets")
_EXAMPLE = "Zoë's ferry from Lisbon was 20 minutes late, and  nobody minded!"


class TextClassifier(torch.nn.Module):
    """Of whole texts, or of each token."""

    def __init__(self, model: Any, task: Task) -> None:
        super().__init__()
        self.model, self.is_per_token, self.training = model, task.name == TOKEN_CLASSIFICATION, False

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        token_type_ids: torch.Tensor | None = None,
    ) -> dict[str, torch.Tensor]:
        logits = self.logits(input_ids, attention_mask, token_type_ids)
        return {"scores": logits.softmax(-1) if self.is_per_token else scores_of(logits, self.model)}

    def logits(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        token_type_ids: torch.Tensor | None = None,
    ) -> torch.Tensor:
        takes = inspect.signature(self.model.forward).parameters
        offered = {"attention_mask": attention_mask, "token_type_ids": token_type_ids, "use_cache": False}
        given = {name: value for name, value in offered.items() if name in takes and value is not None}
        return self.model(input_ids=input_ids, **given).logits


def scores_of(logits: torch.Tensor, model: Any) -> torch.Tensor:
    """As transformers' pipelines choose."""
    problem = getattr(getattr(model, "config", None), "problem_type", None)
    if problem == "regression":
        return logits
    if problem == "multi_label_classification" or logits.shape[-1] == 1:
        return logits.sigmoid()
    return logits.softmax(-1)


def labels_of(model: Any) -> list[str]:
    names = model.config.id2label or {}
    return [str(names.get(place, f"LABEL_{place}")) for place in range(max(names, default=-1) + 1)]


class NoProcessor(ExportError):
    """A checkpoint of transformers' comes without its tokenizer or image processor."""


def own_processor(model: Any, auto_class: str, what: str) -> Any:
    """Load it from where the model came."""
    if not model.name_or_path:
        raise NoProcessor(f"the model came from no checkpoint, so pass its {what} as processor=")
    try:
        loader = getattr(optional("transformers", "vision"), auto_class)
        return loader.from_pretrained(model.name_or_path, trust_remote_code=False)
    except (OSError, ValueError, TypeError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise NoProcessor(f"cannot load the {what} of {model.name_or_path}: {reason}") from error


def tokenizer_of(model: Any, tokenizer: Any = None) -> Any:
    if tokenizer is None:
        tokenizer = own_processor(model, "AutoTokenizer", "tokenizer")
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:  # transformers makes an empty one up
        raise NoProcessor(f"{model.name_or_path or 'the model'} has no tokenizer with a vocabulary")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise NoProcessor(
            f"{type(tokenizer).__name__} has no tokenizer.json to put into the file\n"
            "  fix: export the model itself with --shape"
        )
    return tokenizer


def _positions(model: Any) -> int | None:
    """RoBERTa and its kin count positions from the row after the padding's, so they have fewer than rows."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if isinstance(table, torch.nn.Embedding) and table.padding_idx is not None:
        return table.num_embeddings - table.padding_idx - 1
    return lengths.longest(model)


def longest_text(model: Any, stated: int | None, wanted: int | None) -> int:
    """Return the length that the user wants, or else the checkpoint's, within the model's positions."""
    positions = _positions(model)
    if wanted and positions and wanted > positions:
        raise ExportError(f"--max-length is {wanted}, but the model has only {positions} positions")
    limits = (wanted or stated, positions)
    return min((int(n) for n in limits if n and 0 < n < _NO_LIMIT), default=_USUAL_LENGTH)


def with_tokenizer(task: Task, tokenizer: Any, longest: int) -> Task:
    """The stored tokenizer cuts a text to what the artifact takes, and pads nothing."""
    stored = optional("tokenizers", "tasks").Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    stored.no_padding()
    stored.no_truncation()
    if stored.encode(_EXAMPLE).ids != tokenizer(_EXAMPLE)["input_ids"]:
        raise NoProcessor(
            f"{type(tokenizer).__name__} does more to a text than its tokenizer.json says\n"
            "  fix: export the model itself with --shape"
        )
    if longest <= tokenizer.num_special_tokens_to_add():
        raise ExportError(f"--max-length is {longest}, which the tokenizer's special tokens fill")
    stored.enable_truncation(longest, direction=tokenizer.truncation_side)
    settings = {
        "tokenizer_class": type(tokenizer).__name__,
        "model_max_length": longest,
        **{name: x for name, x in tokenizer.init_kwargs.items() if name in _SETTINGS},
        **{name: str(x) for name, x in tokenizer.special_tokens_map.items() if not isinstance(x, list)},
    }
    files = {TOKENIZER: stored.to_str(), "tokenizer_config.json": json.dumps(settings, indent=2)}
    return dataclasses.replace(task, files=files, unknown_token=tokenizer.unk_token_id)


def example_inputs(tokenizer: Any, batch: int, longest: int) -> dict[str, torch.Tensor]:
    """Return the tensors of a real text, since some models look for their special tokens."""
    encoded = tokenizer([_EXAMPLE] * batch, truncation=True, max_length=longest, return_attention_mask=True)
    names = ("input_ids", "attention_mask", "token_type_ids")
    return {name: torch.tensor(encoded[name]) for name in names if name in encoded}
