"""A sentence embedding, pooled as a sentence-transformers checkpoint says."""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from hlo_export.artifacts.program import Program
from hlo_export.errors import ExportError, FormatError
from hlo_export.interface.task import EMBEDDING, Task
from hlo_export.tasks import padding, texts
from lowering.library.extras import optional

# In the order in which they are joined, with the keys that older checkpoints use.
_MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_IN_PYTHON = "  fix: pool in Python, as examples/sentence_encoder.py does"
# Older checkpoints name the Transformer stage's settings after its architecture.
_ARCHITECTURES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")


def _settings(checkpoint: str, name: str) -> Any:
    try:
        path = optional("transformers.utils", "generation").cached_file(checkpoint, name)
    except OSError:
        return {}
    try:
        return json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise FormatError(f"{name} of {checkpoint} is not valid JSON: {error}") from error


def _transformer_settings(checkpoint: str) -> dict[str, Any]:
    found = (_settings(checkpoint, f"sentence_{name}_config.json") for name in _ARCHITECTURES)
    return next(filter(None, found), {})


def longest_text(model: Any, checkpoint: str, wanted: int | None) -> int:
    """The length that the user wants, or else the one at which sentence-transformers cuts a text."""
    own = _transformer_settings(checkpoint).get("max_seq_length")
    stated = own or _settings(checkpoint, "tokenizer_config.json").get("model_max_length")
    return texts.longest_text(model, stated, wanted)


def require_plain_text(checkpoint: str) -> None:
    """The artifact takes token ids, so it cannot do what sentence-transformers does to a text before that."""
    settings, steps = _settings(checkpoint, "config_sentence_transformers.json"), []
    prompts = {"query": "", "document": "", **(settings.get("prompts") or {})}  # the library adds these two
    if (name := settings.get("default_prompt_name")) and name not in prompts:
        raise FormatError(f"the default_prompt_name of {checkpoint}, {name!r}, is none of its prompts")
    if prompt := prompts.get(name):
        steps.append(f"puts the default prompt {prompt!r} before each text")
    if _transformer_settings(checkpoint).get("do_lower_case"):
        tokenizers = optional("transformers", "generation").AutoTokenizer
        tokenizer = tokenizers.from_pretrained(checkpoint, trust_remote_code=False)
        if tokenizer.encode("The A") != tokenizer.encode("the a"):
            steps.append("turns each text to lower case")
    if steps:
        raise ExportError(
            f"sentence-transformers {' and '.join(steps)}, which the tokenizer alone does not\n"
            "  fix: do the same before you tokenise, and say so with --prepared-text"
        )


def _pooled(mode: str, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """The padding may be on either side."""
    places = (mask.cumsum(1) > 0).to(mask.dtype).cumsum(1)  # 1 at the first real token
    if mode == "cls":
        return states.masked_fill(places != 1, 0).sum(1)
    if mode == "max":
        return states.masked_fill(mask == 0, -torch.inf).amax(1)
    if mode == "lasttoken":
        return (states * mask * (places == (places * mask).amax(1, keepdim=True))).sum(1)
    weights = mask * places if mode == "weightedmean" else mask
    total = weights.sum(1).clamp(min=1e-9)
    return (states * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def _pooling_modes(checkpoint: str, folder: str) -> list[str]:
    settings = _settings(checkpoint, f"{folder}/config.json")
    switched_on = [mode for mode, key in _MODES.items() if settings.get(f"pooling_mode_{key}")]
    named = settings.get("pooling_mode") or switched_on or "mean"
    modes = [named] if isinstance(named, str) else named
    if not settings or not _MODES.keys() >= set(modes) or settings.get("include_prompt") is False:
        raise ExportError(f"{checkpoint} pools in a way that is not covered: {settings}\n{_IN_PYTHON}")
    return modes


def _require_plain_transformer(checkpoint: str) -> None:
    """Some settings make sentence-transformers build another model, or pool another of its outputs."""
    settings = _transformer_settings(checkpoint)
    text = settings.get("modality_config", {}).get("text", {})
    unusual = {
        "transformer_task": settings.get("transformer_task", "feature-extraction") != "feature-extraction",
        "modality_config": text.get("method_output_name", "last_hidden_state") != "last_hidden_state",
        "config_args": settings.get("config_args"),
        "config_kwargs": settings.get("config_kwargs"),
    }
    for key in filter(unusual.get, unusual):
        raise ExportError(f"{checkpoint} has {key} = {settings[key]}, which is not covered\n{_IN_PYTHON}")


def _normalizes_embedding(checkpoint: str, folder: str) -> bool:
    """The stage may be set to work on the tokens' states instead."""
    settings = _settings(checkpoint, f"{folder}/config.json")
    return (settings.get("module_output_name") or settings.get("module_input_name")) in (
        None,
        "sentence_embedding",
    )


class Embedder(torch.nn.Module):
    def __init__(self, model: Any, checkpoint: str) -> None:
        super().__init__()
        listed = _settings(checkpoint, "modules.json")
        stages = [stage["type"].rpartition(".")[2] for stage in listed]
        if stages not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
            found = (
                f"has the stages {', '.join(stages)}" if stages else "has no modules.json to say how it pools"
            )
            raise ExportError(f"{checkpoint} {found}\n{_IN_PYTHON}")
        _require_plain_transformer(checkpoint)
        self.model = model
        self.modes = _pooling_modes(checkpoint, listed[1]["path"])
        self.is_normalized = "Normalize" in stages and _normalizes_embedding(checkpoint, listed[2]["path"])
        self.width = _settings(checkpoint, "config_sentence_transformers.json").get("truncate_dim")
        if self.width is not None and (type(self.width) is not int or self.width < 1):
            raise FormatError(f"the truncate_dim of {checkpoint} must be a count, but is {self.width!r}")

    def example(self) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.ones(2, 3, dtype=torch.int64), torch.ones(2, 3, dtype=torch.int64)

    def task(self, program: Program, longest: int) -> Task:
        """Return the notes for `program`, which is the export of this module."""
        tokenizer, task = None, Task(EMBEDDING, token_inputs=list(program.signature.ports.inputs))
        with contextlib.suppress(texts.NoProcessor):  # the artifact then takes only token ids
            tokenizer = texts.tokenizer_of(self.model)
            task = texts.with_tokenizer(task, tokenizer, longest)
        ids = torch.arange(3, 8)[None]
        text = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        ignored = padding.ignored_padding(
            program, self.model, lambda **batch: self(**batch)["embedding"], text, longest, tokenizer
        )
        return dataclasses.replace(task, ignored_padding=ignored)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> dict[str, torch.Tensor]:
        states = self.model.base_model(input_ids=input_ids, attention_mask=attention_mask)[0]
        mask = attention_mask[..., None].to(states.dtype)
        embedding = torch.cat([_pooled(mode, states, mask) for mode in self.modes], 1)
        if self.is_normalized:
            embedding = F.normalize(embedding)
        return {"embedding": embedding[:, : self.width]}  # sentence-transformers cuts after it normalises
