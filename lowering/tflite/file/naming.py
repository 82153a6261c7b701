"""What a file says about where its tensors and ops come from: names for viewers, and lines for profiles."""

import json
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from lowering.tflite.ir.graph import CHECK_PREFIX, Node, Subgraph, Value, short_place

SOURCES_KEY = "hlo_export.sources"
_LONGEST = 160  # characters of a name, since each tensor of a layer repeats it


class Source(NamedTuple):
    """Where an op comes from. Either part may be empty."""

    layer: str
    line: str


def tensor_name(value: Value) -> str:
    """Return `layer/op` for a result, and for a weight its name in the model. Names may repeat."""
    if value.constant:
        return _plain(_weight_name(value)) or "constant"
    if value.node is None:
        return "argument"
    op = value.node.location.op or value.node.code
    op = op.split(".")[1] if op.startswith("aten.") else op  # without its overload
    layer = "" if value.known_at_allocation else _layer_of(value.node)  # sizes are shared between layers
    return _plain(f"{layer}/{op}" if layer else op)


def _weight_name(constant: Value) -> str:
    if constant.label or constant.node is None or not constant.node.inputs:
        return constant.label
    return constant.node.inputs[0].label  # what it was quantised from


def _layer_of(node: Node) -> str:
    """An op from TorchScript or another producer has no layer, but its weight may tell."""
    if node.location.layer:
        return node.location.layer
    weights = (_weight_name(x) for x in node.inputs if x.constant)
    return next((name.removesuffix(".weight") for name in weights if name.endswith(".weight")), "")


def _plain(text: str) -> str:
    """Return text that is safe in a C string and on a terminal, and cannot pass for a check's message."""
    if not text.isprintable():
        text = "".join(each if each.isprintable() else "?" for each in text)
    text = text if len(text) <= _LONGEST else f"...{text[-_LONGEST:]}"
    return f"/{text}" if text.startswith(CHECK_PREFIX) else text


def pack_sources(subgraphs: Sequence[Subgraph]) -> bytes:
    """Return the source of each op, by subgraph, as compressed JSON."""
    locations = {node.location for subgraph in subgraphs for node in subgraph.nodes}
    lines = {each: _plain(short_place(each)) if each.file else "" for each in locations}
    sources = [[(_plain(_layer_of(node)), lines[node.location]) for node in each.nodes] for each in subgraphs]
    return zlib.compress(json.dumps(sources).encode(), level=9)


def unpack_sources(data: bytes) -> list[list[Source]]:
    return [[Source(*map(_plain, pair)) for pair in ops] for ops in json.loads(zlib.decompress(data))]
