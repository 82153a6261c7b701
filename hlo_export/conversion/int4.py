"""Choosing int4 weights by what their layers see on the samples."""

import hashlib
import itertools
import math
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np

from hlo_export.conversion.draft import Draft
from hlo_export.conversion.layer_inputs import Recorder, Rows
from hlo_export.conversion.samples import Feed
from lowering.progress import progress
from lowering.tflite.ir import folding
from lowering.tflite.ir.graph import Node, Subgraph, Value
from lowering.tflite.ir.grids import INT8, Scales
from lowering.tflite.legalize.resizing import BLEND_NAME
from lowering.tflite.quant import gptq, weights
from lowering.tflite.quant.weights import BLOCK, INT4, takes_int4, weight_of

_MOST_ROWS = 8192  # of a layer's inputs, over all the samples of a signature
_SMALL = 0.25  # of the mean size of the layers
_LAST = 1 / 32  # of their total size

Uses = list[Node]  # the layers, of any signature, whose weights are equal


def round_weights(
    draft: Draft,
    mode: str,
    kept: Collection[Node],
    feeds: Mapping[str, Sequence[Feed]],
    write_samples: Callable[[Recorder], None] | None,
) -> None:
    """Set `rounded` on the weights that `mode` would round to the nearest int4.

    A few that are worth it get int8, as do those that no sample reaches. The others get int4 by GPTQ.
    """
    mains = [entry.main for entry in draft.entries.values()]
    all_uses = _by_weight([node for node in _layers(mains) if node not in kept])
    in_int8 = _worth_int8(mains, all_uses)
    eligible = []
    for uses in all_uses:
        if any(node.inputs[1].is_prequantized for node in uses):  # the model has rounded it already
            continue
        if uses[0] in in_int8:
            _keep_int8(uses)
        elif all(takes_int4(node, mode) and _is_one_product(node) for node in uses):
            eligible.append(uses)
    if not eligible:
        return

    def storage(node: Node) -> str | None:  # int8 runs faster than float, and in a quarter of the memory
        return "dynamic_int8" if mode.startswith("dynamic") and node not in kept else None

    with tempfile.TemporaryFile() as file:
        recorder = Recorder(draft, {node for uses in eligible for node in uses}, storage, file)
        if write_samples:
            write_samples(recorder)
        for key, calls in feeds.items():
            for number, feed in enumerate(calls, 1):
                with progress(f"sample {number} of {len(calls)}"):
                    recorder.record(key, feed, most=math.ceil(_MOST_ROWS / len(calls)))
        by_inputs: dict[tuple[Rows, ...], list[Uses]] = {}
        for uses in eligible:
            seen = dict.fromkeys(recorder.rows[node] for node in uses if node in recorder.rows)
            by_inputs.setdefault(tuple(seen), []).append(uses)
        del recorder  # with its packed weights
        for number, (inputs, group) in enumerate(by_inputs.items(), 1):
            with progress(f"rounding layer {number} of {len(by_inputs)}"):
                _round_together(group, inputs, BLOCK if mode == "dynamic_int4" else 0)


def _layers(mains: Sequence[Subgraph]) -> Iterator[Node]:
    for main in mains:
        for subgraph in main.walk():
            yield from (node for node in subgraph.nodes if _is_layer(node))


def _is_layer(node: Node) -> bool:
    return weight_of(node) is not None and node.outputs[0].name != BLEND_NAME


def _is_one_product(layer: Node) -> bool:
    """Return whether all of its output channels read the same inputs."""
    x, weight = layer.inputs[:2]
    return layer.code in ("FULLY_CONNECTED", "CONV_2D") and x.shape[-1] == weight.shape[-1]


def _by_weight(layers: Sequence[Node]) -> list[Uses]:
    """Equal weights must stay equal, so that the file holds them once."""
    keys: dict[Value, object] = {}
    found: dict[object, Uses] = {}
    for node in layers:
        weight = node.inputs[1]
        if weight not in keys:
            numbers = np.ascontiguousarray(folding.contents(weight))
            keys[weight] = weight.shape, hashlib.sha256(numbers.data).digest()
        found.setdefault(keys[weight], []).append(node)
    return list(found.values())


def _worth_int8(mains: Sequence[Subgraph], all_uses: Sequence[Uses]) -> set[Node]:
    """Return the embeddings, the heads, the layers just before a head, and the small layers.

    No later layer averages out the errors of the last ones. A small layer, such as one for the values of
    grouped attention, adds about as much error as a large one, and saves few bytes.
    """
    inner = {node for main in mains for node in _before_a_layer(main, is_followed=False)}
    heads = [uses for uses in all_uses if inner.isdisjoint(uses)]
    if 2 * _size(heads) >= _size(all_uses):  # the model is little more than its last layers
        heads = []
    embeddings = [uses for uses in all_uses if any(node.code == "EMBEDDING_LOOKUP" for node in uses)]
    ends = {node for uses in (*embeddings, *heads) for node in uses}
    others = [uses for uses in all_uses if uses[0] not in ends]
    total = _size(others)
    chosen = [uses for uses in others if _size([uses]) < _SMALL * total / len(others)]
    uses_of = {node: uses for uses in others for node in uses}
    for main in mains:
        layers = list(_layers([main]))
        if layers and layers[-1] in ends:
            last = [uses_of[node] for node in reversed(layers) if node in uses_of]
            sizes = itertools.accumulate(_size([uses]) for uses in last)
            chosen += [uses for uses, size in zip(last, sizes, strict=True) if size <= _LAST * total]
    return ends.union(*chosen)


def _size(some: Sequence[Uses]) -> int:
    return sum(math.prod(uses[0].inputs[1].shape) for uses in some)


def _before_a_layer(subgraph: Subgraph, *, is_followed: bool) -> Iterator[Node]:
    """Yield the nodes whose results reach a layer. `is_followed` says whether the subgraph's outputs do."""
    read = set(subgraph.outputs if is_followed else ())
    for node in reversed(subgraph.nodes):
        reaches = node.code != "SHAPE" and not read.isdisjoint(node.outputs)
        if reaches:
            yield node
        for inner in node.subgraphs.values():
            yield from _before_a_layer(inner, is_followed=reaches or node.code == "WHILE")
        if reaches or _is_layer(node) or any(_layers(list(node.subgraphs.values()))):
            read.update(node.inputs)


def _keep_int8(uses: Uses) -> None:
    for node in uses:
        node.inputs[1].rounded = weights.stored(node.inputs[1], weights.symmetric(node), INT8)


def _round_together(group: Sequence[Uses], inputs: Sequence[Rows], block: int) -> None:
    """Round weights that have the same inputs as one matrix."""
    parts = [uses[0].inputs[1] for uses in group]
    matrix = np.concatenate([folding.contents(x).reshape(x.shape[0], -1) for x in parts])
    rounded = gptq.rounded(matrix, (batch for rows in inputs for batch in rows.batches()), block)
    if rounded is None:
        for uses in group:
            _keep_int8(uses)
        return
    ends = np.cumsum([x.shape[0] for x in parts])[:-1]
    levels, scales = (np.split(array, ends) for array in rounded)
    for uses, weight, own_levels, own_scales in zip(group, parts, levels, scales, strict=True):
        if block:
            grid = Scales(own_scales, np.zeros(1, int), block=block)
        else:
            grid = Scales(own_scales.ravel(), np.zeros(len(own_scales), int))
        data = own_levels.astype(INT4).reshape(weight.shape)
        stored = Value(INT4, weight.shape, data=data, constant=True, known_at_allocation=True, grid=grid)
        stored.label = weight.label
        for node in uses:
            node.inputs[1].rounded = stored
