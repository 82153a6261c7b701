"""`export --task generation` and `--task embedding`."""

import contextlib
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
from hlo_export.generation import contract, lengths, packed
from hlo_export.interface.formats import user_path
from hlo_export.tasks import media, texts
from hlo_export.verification.report import Report

_USUAL_LENGTH = 2048  # tokens


def _stock(loaded: LoadedModel) -> Any:
    if not isinstance(loaded.model, TensorsOnly):
        raise ExportError("a task needs a Hugging Face model id or folder")
    return loaded.model.model


def processor_of(loaded: LoadedModel, chat_template: Path | None, text_only: bool) -> Any:
    """Its tokenizer, or for speech and pictures the processor that holds one."""
    from hlo_export.generation.pictures import exporting as seeing  # it imports transformers

    model = _stock(loaded)
    if seeing.needs_pictures(model) or (seeing.sees(model) and not text_only):
        try:
            processor = seeing.processor_of(model)
        except (OSError, ValueError, TypeError, ImportError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise texts.NoProcessor(
                f"cannot load the processor of {model.name_or_path}: {reason}{seeing.fix_for(model)}"
            ) from error
    else:
        takes_text = model.main_input_name == "input_ids"
        processor = texts.own_processor(
            model, "AutoTokenizer" if takes_text else "AutoProcessor", "tokenizer"
        )
    if chat_template:
        processor.chat_template = media.text(user_path(chat_template))
    return processor


def usual_length(loaded: LoadedModel) -> int:
    return min(_USUAL_LENGTH, lengths.longest(_stock(loaded)) or _USUAL_LENGTH)


def for_generation(loaded: LoadedModel, max_length: int, **options: Any) -> dict[str, Program]:
    programs = hlo_export.export_for_generation(_stock(loaded), max_length=max_length, **options)
    loaded.require_trained({name for program in programs.values() for name in program.polymorphic.weights})
    return programs


def with_tokenizer(
    programs: Mapping[str, Program], loaded: LoadedModel, processor: Any
) -> dict[str, Program]:
    """So that `hlo-export generate` needs nothing but the artifact."""
    decode = programs[contract.DECODE]
    notes = contract.Notes.of(decode.signature).with_files(packed.files_of(processor, _stock(loaded)))
    return {**programs, contract.DECODE: Program(notes.attached_to(decode.polymorphic), origin=decode.origin)}


def verified_generation(artifact: Any, loaded: LoadedModel, tolerance: float | None) -> Report:
    from hlo_export.generation import verifying  # it imports transformers

    model, text = _stock(loaded), []
    with contextlib.suppress(texts.NoProcessor):
        text = texts.tokenizer_of(model)(verifying.TEXT * 8).input_ids
    return verifying.verify_generation(artifact, model, tolerance, text)


def for_embedding(checkpoint: str, loaded: LoadedModel, max_length: int | None, dynamism: str) -> Program:
    embedder = Embedder(model := _stock(loaded), checkpoint).eval()
    most = longest_text(model, checkpoint, max_length)
    axes = {0: Dim("batch", min=1, max=texts.MOST_TEXTS), 1: Dim("tokens", min=1, max=most)}
    program = hlo_export.export_to_stablehlo(
        embedder, embedder.example(), dynamic_shapes=(axes, axes), dynamism=dynamism
    )
    loaded.require_trained(program.polymorphic.weights)
    return opening_at(program, {(0, 0): 1}).derived(embedder.task(program, most).attached_to)
