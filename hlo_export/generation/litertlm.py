"""A .litertlm file: the model, its tokenizer and its chat template, for the LiteRT-LM runtime."""

import copy
import dataclasses
import hashlib
import io
import os
import re
import struct
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import sympy

from hlo_export.artifacts.program import Program
from hlo_export.artifacts.tflite import mapped
from hlo_export.artifacts.tflite.model import TFLiteModel
from hlo_export.errors import ExportError, FormatError
from hlo_export.generation import contract, exporting, lengths, rehearsal, settings, templates
from hlo_export.generation.contract import CAPACITY, MASK, NEW, WINDOW_ROWS, Notes
from hlo_export.interface.atomic import atomic_file
from hlo_export.interface.formats import LITERTLM
from lowering.ir import FLOAT32, Builder
from lowering.library.extras import optional
from lowering.passes.attention.pieces import IN_CHUNKS
from lowering.passes.rewriter import Rewriter
from shape_inference import symbol

_STATIC_CHUNK = 128  # tokens
_HEADER_BYTES = 16 * 1024  # the first section starts after these
_UUID = re.compile(rb"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_TIME = re.compile(rb"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}")
_AS_TFLITE = "  fix: export a .tflite file with --task generation"


def signatures(programs: Mapping[str, Program], is_static: bool) -> dict[str, Program]:
    """`programs` as the runtime takes them. Only a static file runs on its GPU."""
    prefill, decode = (_with_mask(programs[name]) for name in (contract.PREFILL, contract.DECODE))
    if contract.EMBED in programs:
        from hlo_export.generation.pictures.litertlm import taking_rows  # it imports transformers

        prefill, decode = taking_rows(prefill), taking_rows(decode)
    if not all(name.startswith(("kv_cache_k", "kv_cache_v")) for name in prefill.signature.ports.outputs):
        # Its dynamic form cannot resize their state, and its static form feeds padding into it.
        raise ExportError(
            f"LiteRT-LM cannot run this model's convolution or state-space layers\n{_AS_TFLITE}"
        )
    if not is_static:
        return {contract.PREFILL: _for_whole_prompts(prefill), contract.DECODE: decode}
    capacity = Notes.of(decode.signature).max_length
    capacity += sympy.isprime(capacity)  # the runtime takes a prime for a placeholder
    chunk = min(_STATIC_CHUNK, 1 << (capacity // 2).bit_length() - 1)
    rows = {name: capacity for name in (CAPACITY, WINDOW_ROWS) if name in decode.signature.sizes.dims}
    return {
        f"{contract.PREFILL}_{chunk}": prefill.refine(**{NEW: chunk}, **rows),
        contract.DECODE: decode.refine(**rows),
    }


def _for_whole_prompts(prefill: Program) -> Program:
    """The runtime feeds a prompt of any length in one call."""
    metadata = {key: text for key, text in prefill.polymorphic.metadata.items() if key != IN_CHUNKS}
    return Program(dataclasses.replace(prefill.polymorphic, metadata=metadata))


def _with_mask(program: Program) -> Program:
    """The runtime aborts without this input, though the model makes its own mask from the positions."""
    module = program.polymorphic
    if MASK in module.inputs:
        return program
    b, count = Builder(module.sizes), len(module.inputs)
    rewriter = Rewriter(b)
    parameters = rewriter.parameters_like(module.main)
    if module.state or CAPACITY not in module.sizes.dims:
        raise ExportError(f"LiteRT-LM needs attention layers, and no other state\n{_AS_TFLITE}")
    b.parameter(FLOAT32, (1, 1, parameters[0].shape[1], symbol(CAPACITY)))
    main = b.finish(rewriter.inline(module.main, parameters))
    calling = dataclasses.replace(
        module.calling, arguments={**module.calling.arguments, MASK: {"tensor": count}}
    )
    return Program(dataclasses.replace(module, main=main, inputs=[*module.inputs, MASK], calling=calling))


def pictures_of(model: Any, processor: Any, is_static: bool) -> Any:
    """Return what the file needs for a decoder's pictures, or None if `processor` is for none."""
    from hlo_export.generation.pictures.litertlm import RuntimePictures  # it imports transformers

    sees = hasattr(processor, "image_processor") and not model.config.is_encoder_decoder
    return RuntimePictures(model, processor, is_static) if sees else None


def checked_template(model: Any, tokenizer: Any, max_length: int) -> str:
    """Return the chat template to pack. Raises all the errors that can be told before the export."""
    if model.config.is_encoder_decoder:
        raise ExportError(f"LiteRT-LM runs no encoder-decoder\n{_AS_TFLITE}")
    if (switch := lengths.rotary_switch(model)) and switch < max_length:
        raise ExportError(
            f"past {switch} tokens the model's rotary factors depend on the whole text's length, "
            f"which LiteRT-LM does not tell it\n{_AS_TFLITE}, or give --max-length {switch}"
        )
    optional("litert_lm_builder", "generation")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ExportError(f"{type(tokenizer).__name__} has no tokenizer.json, which LiteRT-LM needs")
    stop = _stop_tokens(exporting.special_tokens(model)[0], tokenizer)
    template = templates.for_runtime(tokenizer, stop)
    if tokenizer.chat_template and rehearsal.is_possible():
        with tempfile.TemporaryDirectory() as temporary:
            file = Path(temporary) / "stand-in.litertlm"
            _pack(rehearsal.stand_in(), tokenizer, _metadata(Notes(8, stop, ()), tokenizer, "", 1), file)
            rehearsal.require_same_prompts(template, file)
    return template.text


def save(
    model: TFLiteModel, tokenizer: Any, template: str, path: str | os.PathLike[str], pictures: Any = None
) -> None:
    decode = model[contract.DECODE].signature
    notes = Notes.of(decode)
    dropped = settings.in_effect(notes.settings, settings.SCORING)
    dropped.pop("suppress_tokens", None)
    if notes.settings.get("do_sample"):
        dropped |= settings.in_effect(notes.settings, settings.MORE_SAMPLING)
    settings.warn_of(dropped, "a .litertlm file has no place for")
    metadata = _metadata(notes, tokenizer, template, int(decode.outputs[-1].shape[-1]), pictures)
    _pack(model, tokenizer, metadata, path, pictures.sections if pictures else {})


def model_in(path: Path, accelerator: str = "cpu") -> TFLiteModel:
    """Return the model that a .litertlm file holds."""
    schema = optional("litert_lm_builder.litertlm_header_schema_py_generated", "generation")
    peeking = optional("litert_lm_builder.litertlm_peek", "generation")
    try:
        sections = peeking.read_litertlm_header(str(path), io.StringIO()).SectionMetadata()
        for section in map(sections.Objects, range(sections.ObjectsLength())):
            if section.DataType() == schema.AnySectionDataType.TFLiteModel:
                start, end = section.BeginOffset(), section.EndOffset()
                return TFLiteModel(mapped.load(path, start, end - start), accelerator=accelerator)
    except (OSError, ValueError, IndexError, struct.error) as error:
        raise FormatError(f"{path} is not a readable .litertlm file: {error}") from error
    raise FormatError(f"{path} holds no model")


def _pack(
    model: TFLiteModel,
    tokenizer: Any,
    notes: bytes,
    path: str | os.PathLike[str],
    others: Mapping[str, TFLiteModel] = {},
) -> None:
    packing = optional("litert_lm_builder", "generation")
    builder = packing.LitertLmFileBuilder()
    builder.add_system_metadata(
        packing.Metadata(key="Authors", value="hlo-export", dtype=packing.DType.STRING)
    )
    # A tokenizer keeps these from its last call. transformers sets them at each, but the runtime obeys them.
    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    backend.no_truncation()
    backend.no_padding()
    with tempfile.TemporaryDirectory() as temporary:
        metadata, words, graph = (
            Path(temporary) / name for name in ("llm.pb", "tokenizer.json", "model.tflite")
        )
        metadata.write_bytes(notes)
        words.write_text(backend.to_str(), "utf-8")
        model.save(graph)
        builder.add_llm_metadata(str(metadata))
        builder.add_hf_tokenizer(str(words))
        builder.add_tflite_model(str(graph), packing.TfLiteModelType.PREFILL_DECODE)
        for kind, other in others.items():
            other.save(section := graph.with_stem(kind))
            builder.add_tflite_model(str(section), packing.TfLiteModelType[kind])
        with atomic_file(path, LITERTLM) as file:
            builder.build(file)
            _make_reproducible(file)


def _make_reproducible(file: io.BufferedRandom) -> None:
    """The builder always stamps the header with the time and a random UUID. Ours comes from the contents."""
    file.seek(0)
    header = file.read(_HEADER_BYTES)
    identity = uuid.UUID(bytes=hashlib.file_digest(file, "sha256").digest()[:16], version=4)
    header = _UUID.sub(str(identity).encode(), header)
    file.seek(0)
    file.write(_TIME.sub(b"1970-01-01T00:00:00.000000", header))


def _stop_tokens(own: Sequence[int], tokenizer: Any) -> list[int]:
    return [token for token in dict.fromkeys([*own, tokenizer.eos_token_id]) if token is not None]


def _metadata(notes: Notes, tokenizer: Any, template: str, vocabulary: int, pictures: Any = None) -> bytes:
    protocol = optional("litert_lm_builder.runtime.proto.llm_metadata_pb2", "generation")
    metadata = protocol.LlmMetadata(max_num_tokens=notes.max_length, jinja_prompt_template=template)
    metadata.llm_model_type.generic_model.SetInParent()
    for token in _stop_tokens(notes.stop, tokenizer):
        metadata.stop_tokens.add().token_ids.ids.append(token)
    if suppressed := notes.settings.get("suppress_tokens"):
        metadata.suppress_tokens.ids.extend(token for token in suppressed if token < vocabulary)
    sampler, chosen = (
        metadata.sampler_params,
        notes.settings if notes.settings.get("do_sample") else {"top_k": 1},
    )
    sampler.type = sampler.TOP_P  # it applies all three numbers
    sampler.k = min(chosen.get("top_k", settings.USUAL_TOP_K) or vocabulary, vocabulary)
    sampler.p, sampler.temperature = chosen.get("top_p", 1.0), chosen.get("temperature", 1.0)
    if not tokenizer.chat_template and tokenizer("").input_ids[:1] == [tokenizer.bos_token_id]:
        metadata.start_token.token_ids.ids.append(tokenizer.bos_token_id)  # a template writes its own
    if pictures:
        pictures.describe(metadata)
    return metadata.SerializeToString()
