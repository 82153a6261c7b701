"""A .litertlm file: the model, its tokenizer and its chat template, for the LiteRT-LM runtime."""

import dataclasses
import hashlib
import io
import os
import re
import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import sympy

from hlo_export.artifacts.program import Program
from hlo_export.artifacts.tflite.model import TFLiteModel
from hlo_export.errors import ExportError
from hlo_export.generation import contract, templates
from hlo_export.generation.contract import CAPACITY, MASK, NEW, Notes
from hlo_export.interface.atomic import atomic_file
from hlo_export.interface.formats import LITERTLM
from lowering.ir import FLOAT32, Builder
from lowering.library.extras import optional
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
    if not all(name.startswith(("kv_cache_k", "kv_cache_v")) for name in prefill.signature.ports.outputs):
        # Its dynamic form cannot resize their state, and its static form feeds padding into it.
        raise ExportError(
            f"LiteRT-LM cannot run this model's convolution or state-space layers\n{_AS_TFLITE}"
        )
    if not is_static:
        return {contract.PREFILL: prefill, contract.DECODE: decode}
    capacity = Notes.of(decode.signature).max_length
    capacity += sympy.isprime(capacity)  # the runtime takes a prime for a placeholder
    chunk = min(_STATIC_CHUNK, 1 << (capacity // 2).bit_length() - 1)
    return {
        f"{contract.PREFILL}_{chunk}": prefill.refine(**{NEW: chunk, CAPACITY: capacity}),
        contract.DECODE: decode.refine(**{CAPACITY: capacity}),
    }


def _with_mask(program: Program) -> Program:
    """The runtime aborts without this input, though the model makes its own mask from the positions."""
    module = program.polymorphic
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


def require_packable(model: Any, tokenizer: Any) -> None:
    """What can be told before the export."""
    if model.config.is_encoder_decoder:
        raise ExportError(f"LiteRT-LM runs no encoder-decoder\n{_AS_TFLITE}")
    optional("litert_lm_builder", "generation")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ExportError(f"{type(tokenizer).__name__} has no tokenizer.json, which LiteRT-LM needs")
    templates.for_runtime(tokenizer)


def save(model: TFLiteModel, tokenizer: Any, path: str | os.PathLike[str]) -> None:
    packing = optional("litert_lm_builder", "generation")
    builder = packing.LitertLmFileBuilder()
    builder.add_system_metadata(
        packing.Metadata(key="Authors", value="hlo-export", dtype=packing.DType.STRING)
    )
    with tempfile.TemporaryDirectory() as temporary:
        metadata, words, graph = (
            Path(temporary) / name for name in ("llm.pb", "tokenizer.json", "model.tflite")
        )
        metadata.write_bytes(_metadata(Notes.of(model[contract.DECODE].signature), tokenizer))
        words.write_text(tokenizer.backend_tokenizer.to_str(), "utf-8")
        model.save(graph)
        builder.add_llm_metadata(str(metadata))
        builder.add_hf_tokenizer(str(words))
        builder.add_tflite_model(str(graph), packing.TfLiteModelType.PREFILL_DECODE)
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


def _metadata(notes: Notes, tokenizer: Any) -> bytes:
    protocol = optional("litert_lm_builder.runtime.proto.llm_metadata_pb2", "generation")
    metadata = protocol.LlmMetadata(max_num_tokens=notes.max_length)
    metadata.jinja_prompt_template = templates.for_runtime(tokenizer)
    metadata.llm_model_type.generic_model.SetInParent()
    for token in dict.fromkeys([*notes.stop, tokenizer.eos_token_id]):
        if token is not None:
            metadata.stop_tokens.add().token_ids.ids.append(token)
    if not tokenizer.chat_template and tokenizer("").input_ids[:1] == [tokenizer.bos_token_id]:
        metadata.start_token.token_ids.ids.append(tokenizer.bos_token_id)  # a template writes its own
    return metadata.SerializeToString()
