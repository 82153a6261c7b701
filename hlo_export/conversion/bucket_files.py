"""A file for each bucket, since tflite-micro runs only the first signature of a file."""

import copy
from typing import Any

from hlo_export.artifacts.tflite.description import METADATA_KEY, read_metadata
from hlo_export.artifacts.tflite.model import TFLiteModel
from hlo_export.conversion.temporary import TemporaryFile
from lowering.tflite import packages


def bucket_files(model: TFLiteModel) -> dict[str, bytes]:
    """Return by name the files of an integer model's buckets, and the metadata for calling them."""
    about = model.description
    if about.target != "integer" or not about.buckets:
        return {}
    contents = model.file.contents()
    whole = packages.schema().ModelT.InitFromPackedBuf(contents)
    files = {f"{each.signatureKey.decode()}.tflite": _only(whole, each) for each in whole.signatureDefs}
    return {**files, "buckets.json": read_metadata(contents)[METADATA_KEY]}


def _only(whole: Any, signature: Any) -> bytes:
    """Return a file with one signature of a `ModelT`, which must have no control flow."""
    model = copy.copy(whole)
    subgraph = copy.deepcopy(whole.subgraphs[signature.subgraphIndex])
    used = sorted({0, *(tensor.buffer for tensor in subgraph.tensors)})
    places = {old: new for new, old in enumerate(used)}
    for tensor in subgraph.tensors:
        tensor.buffer = places[tensor.buffer]
    model.buffers = [copy.copy(whole.buffers[old]) for old in used]
    model.subgraphs = [subgraph]
    model.signatureDefs = [copy.copy(signature)]
    model.signatureDefs[0].subgraphIndex = 0
    model.metadata = []
    return TemporaryFile(model).contents()[:]
