"""`export --task generation` and `--task embedding`."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.export import Dim

import hlo_export
from hlo_export.artifacts.opening import opening_at
from hlo_export.artifacts.program import Program
from hlo_export.cli.embedding import Embedder, longest_text
from hlo_export.cli.sources import LoadedModel, TensorsOnly
from hlo_export.errors import ExportError
from hlo_export.generation import contract, exporting
from hlo_export.interface.task import EMBEDDING, Task
from hlo_export.tasks import texts
from lowering.library.extras import optional

_USUAL_LENGTH = 2048  # tokens


def _stock(loaded: LoadedModel) -> Any:
    if not isinstance(loaded.model, TensorsOnly):
        raise ExportError("a task needs a Hugging Face model id or folder")
    return loaded.model.model


def processor_of(checkpoint: str, loaded: LoadedModel) -> Any:
    """Its tokenizer, or for speech the processor that holds one."""
    transformers, takes_text = (
        optional("transformers", "generation"),
        _stock(loaded).main_input_name == "input_ids",
    )
    try:
        kind = transformers.AutoTokenizer if takes_text else transformers.AutoProcessor
        return kind.from_pretrained(checkpoint, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ExportError(f"cannot load the tokenizer of {checkpoint}: {reason}") from error


def for_generation(loaded: LoadedModel, max_length: int | None) -> dict[str, Program]:
    model = _stock(loaded)
    if max_length is None:
        max_length = min(_USUAL_LENGTH, exporting.longest(model) or _USUAL_LENGTH)
    programs = hlo_export.export_for_generation(model, max_length=max_length)
    loaded.require_trained({name for program in programs.values() for name in program.polymorphic.weights})
    return programs


def with_tokenizer(
    programs: Mapping[str, Program], loaded: LoadedModel, processor: Any
) -> dict[str, Program]:
    """So that `hlo-export generate` needs nothing but the artifact."""
    with tempfile.TemporaryDirectory() as temporary:
        processor.save_pretrained(temporary)
        _stock(loaded).generation_config.to_json_file(Path(temporary) / "generation_config.json")
        texts = (
            file for file in sorted(Path(temporary).iterdir()) if file.suffix in (".json", ".jinja", ".txt")
        )
        files = {file.name: file.read_text("utf-8") for file in texts}
    decode = programs[contract.DECODE]
    notes = dataclasses.replace(contract.Notes.of(decode.signature), files=files)
    return {**programs, contract.DECODE: Program(notes.attached_to(decode.polymorphic), origin=decode.origin)}


def for_embedding(checkpoint: str, loaded: LoadedModel, max_length: int | None, dynamism: str) -> Program:
    embedder = Embedder(model := _stock(loaded), checkpoint).eval()
    most = longest_text(model, checkpoint, max_length)
    axes = {0: Dim("batch", min=1, max=texts.MOST_TEXTS), 1: Dim("tokens", min=1, max=most)}
    program = hlo_export.export_to_stablehlo(
        embedder, embedder.example(), dynamic_shapes=(axes, axes), dynamism=dynamism
    )
    loaded.require_trained(program.polymorphic.weights)
    notes = Task(EMBEDDING, token_inputs=list(program.signature.ports.inputs))
    with contextlib.suppress(texts.NoProcessor):  # the artifact then takes only token ids
        notes = texts.with_tokenizer(notes, texts.tokenizer_of(model), most)
    return opening_at(program, {(0, 0): 1}).derived(notes.attached_to)
