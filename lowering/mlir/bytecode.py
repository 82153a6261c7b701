"""Portable bytecode and text. A checksum seals the bytecode, as MLIR's parser can abort on damaged input."""

import hashlib
import io
import json
import re
import secrets
from collections.abc import Mapping

import numpy as np

from lowering.ir import Module
from lowering.mlir import bindings
from lowering.mlir.bindings import ir, stablehlo
from lowering.mlir.reader import read_module
from lowering.mlir.writer import WriterOptions, write_module
from lowering.passes.inline import inline_composites
from shape_inference import ExportError, FormatError

DEFAULT_TARGET = "1.0.0"
MAGIC = b"ML\xefR"
_FIRST_WITH_COMPOSITES = (0, 19, 0)
_MARK, _BLANK = b"hlo-export sha256 ", b"0" * 64
_LENGTH = b" of %012d bytes"
_SEAL = re.compile(re.escape(_MARK) + rb"([0-9a-f]{64})(?: of ([0-9]{12}) bytes)?")


def _version(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(".")))


def _digest(before: memoryview, *after: bytes | memoryview) -> bytes:
    """Of the bytecode with a blank seal between these parts."""
    digest = hashlib.sha256()
    for part in (before, _BLANK, *after):
        digest.update(part)
    return digest.hexdigest().encode()


def to_text(module: Module, locations: bool = False) -> str:
    with bindings.context():
        written = write_module(module, WriterOptions(weights_as_arguments=True))
        return written.operation.get_asm(enable_debug_info=locations)


def to_native(
    module: Module, precision: str = "default", exact_results: bool = False, reuses: Mapping[int, int] = {}
) -> bytes:
    """For this process's own compiler: quicker than portable bytecode, but not stable.

    `reuses` gives, for some parameters, the result that takes over their memory.
    """
    with bindings.context():
        written = write_module(module, WriterOptions(False, precision, exact_results)).operation
        if reuses:
            main, int32 = ir.SymbolTable(written)["main"], ir.IntegerType.get_signless(32)
            notes = [
                {"tf.aliasing_output": ir.IntegerAttr.get(int32, reuses[place])} if place in reuses else {}
                for place in range(len(module.main.parameters))
            ]
            main.attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, notes)))
        written.verify()
        written.write_bytecode(buffer := io.BytesIO())
    return buffer.getvalue()


def to_bytecode(
    module: Module,
    target: str = DEFAULT_TARGET,
    weights_as_arguments: bool = False,
    precision: str = "default",
) -> bytes:
    oldest, newest = stablehlo.get_minimum_version(), stablehlo.get_current_version()
    is_version = isinstance(target, str) and re.fullmatch(r"[0-9]{1,4}\.[0-9]{1,4}\.[0-9]{1,4}", target)
    if not is_version or not _version(oldest) <= _version(target) <= _version(newest):
        raise ExportError(f"the target must be a StableHLO version from {oldest} to {newest}, not {target!r}")
    if _version(target) < _FIRST_WITH_COMPOSITES:
        module = inline_composites(module)
    placeholder = _MARK + secrets.token_hex(len(_BLANK) // 2).encode()  # which no text of the user's equals
    with bindings.context():
        seal = {bindings.SEAL: (placeholder + _LENGTH % 0).decode()}
        written = write_module(module, WriterOptions(weights_as_arguments, precision), seal)
        written.operation.verify()
        data = stablehlo.serialize_portable_artifact(written, target)
    del written
    start = data.rindex(placeholder) + len(_MARK)
    view, length = memoryview(data), _LENGTH % len(data)
    before, after = view[:start], view[start + len(_BLANK) + len(length) :]
    return b"".join([before, _digest(before, length, after), length, after])


def _is_intact(data: bytes) -> bool:
    view, end = memoryview(data), len(data)
    while (start := data.rfind(_MARK, 0, end)) >= 0:  # a user's name may look like a seal too
        if (seal := _SEAL.match(data, start)) and seal[1] == _digest(
            view[: seal.start(1)], view[seal.end(1) :]
        ):
            return True
        end = start
    return False


def is_foreign(data: bytes) -> bool:
    """Whether another tool wrote it. One that rewrites our bytecode keeps the seal, but not the length."""
    if not data.startswith(MAGIC) or (_MARK not in data and bindings.SEAL.encode() not in data):
        return True
    lengths = {int(seal[2]) for seal in _SEAL.finditer(data) if seal[2]}
    if not lengths or len(data) in lengths:
        return False
    # Unless the damage is to the stated length itself.
    return not _is_intact(_SEAL.sub(lambda seal: _MARK + seal[1] + _LENGTH % len(data), data))


def from_bytecode(data: bytes, tensors: Mapping[str, np.ndarray] = {}) -> Module:
    """Only our own, sealed bytecode."""
    if not data.startswith(MAGIC):
        raise FormatError("this is not StableHLO bytecode")
    if not _is_intact(data):
        raise FormatError(
            "the bytecode fails its checksum: it is truncated or damaged\n"
            f"  fix: if a tool changed it on purpose, have that drop the attribute {bindings.SEAL}"
        )
    with bindings.context() as context:
        try:
            module = stablehlo.deserialize_portable_artifact(context, data)
        except Exception as error:
            raise FormatError("the bytecode is for a newer StableHLO; upgrade jaxlib to read it") from error
        try:
            return read_module(module, tensors)
        except (KeyError, IndexError, AttributeError, TypeError, json.JSONDecodeError) as error:
            raise FormatError(f"the bytecode is malformed: {error!r}") from error
