"""Long attention in pieces, so that a consumer that reuses memory holds only one piece's scores at a time.

A piece is some heads and a block of queries. Under a causal mask, a block reads only the keys that it sees.
"""

import math
from typing import NamedTuple

from lowering.ir import Builder, Graph, Module, Op, Tensor
from lowering.library import norms
from lowering.passes import groups
from lowering.passes.attention.finding import as_attention
from lowering.passes.attention.masks import TriangleFinder, last_visible
from lowering.passes.matching import Seen
from lowering.passes.rewriter import Patterns, Rewriter
from shape_inference import Size, SizeEnv, ceildiv, le, lt, maximum, minimum, product

IN_CHUNKS = "in_chunks"  # a key of a module's metadata: its calls are short, whatever its bounds allow

_ATTENTION = "hlo_export.attention"
_MANY_SCORES = 10**6  # of one head: attention that can have so many is split
_NO_BOUND = 1 << 20  # stands for the bound of a size that has none
_MOST_ROWS = 1 << 27  # the scores of more would fit into no memory
_BLOCK = 256  # the fewest queries that are worth packing the keys for
_CAUSAL_BLOCKS = 4  # they skip 3/8 of the scores
# Each piece costs some microseconds, even on a short input. So a layer gets one for this many products.
_WORK_FOR_A_PIECE = 1 << 21
_FEWEST_PIECES = 4
_MOST_PIECES, _MOST_FIXED_PIECES = 16, 64  # LiteRT plans each anew when a length changes
_SHORT = 32  # tokens

_FINDING, _SPLITTING = Patterns(), Patterns()


class _Block(NamedTuple):
    """The queries from `start` to `stop`, which see only the first `keys` keys."""

    start: Size
    stop: Size
    keys: Size


def _bound(sizes: SizeEnv, size: Size) -> int:
    bound = sizes.upper_bound(size)
    return _NO_BOUND if bound is None else bound


def _is_long(sizes: SizeEnv, rows: Size, keys: Size) -> bool:
    return _bound(sizes, rows) > _BLOCK and _bound(sizes, rows) * _bound(sizes, keys) >= _MANY_SCORES


def _may_be_long(sizes: SizeEnv, op: Op) -> bool:
    if op.kind == _ATTENTION:
        return _is_long(sizes, op.operands[0].shape[-2], op.operands[1].shape[-2])
    return (
        op.kind == "hlo_export.softmax"
        and op.results[0].rank > 1
        and _is_long(sizes, *op.results[0].shape[-2:])
    )


class _Pass(Rewriter):
    def __init__(self, module: Module, patterns: Patterns) -> None:
        super().__init__(Builder(module.sizes), patterns)
        self.finders: dict[int, TriangleFinder] = {}  # by the rank of the scores
        self.readers: dict[Tensor, list[Op | None]] = {}  # None stands for a graph's result
        graphs: list[Graph] = [module.main, *(each for op in module.main.walk() for each in op.regions)]
        for graph in dict.fromkeys(graphs):
            for op in graph.ops:
                for x in op.operands:
                    self.readers.setdefault(x, []).append(op)
            for x in graph.results:
                self.readers.setdefault(x, []).append(None)

    def only_reader(self, x: Tensor) -> Op | None:
        readers = self.readers.get(x, [])
        return readers[0] if len(readers) == 1 else None


@_FINDING.on(_ATTENTION)
def _already_found(r: _Pass, op: Op, query: Tensor, key: Tensor, value: Tensor, *bias: Tensor) -> Tensor:
    return norms.attention(r.b, query, key, value, bias[0] if bias else None, op.attributes["scale"])


@_FINDING.on("dot_general")
def _spelt_out(r: _Pass, op: Op, x: Tensor, y: Tensor) -> Tensor | None:
    """Return attention as the composite, if it is long and nothing else needs its weights."""
    for weights in op.operands:
        while r.only_reader(weights) and (
            view := weights.made_by("broadcast_in_dim", "transpose", "reshape")
        ):
            weights = view.operands[0]
        softmax = weights.made_by("hlo_export.softmax")
        if softmax and r.only_reader(weights) and _may_be_long(r.b.sizes, softmax):
            return as_attention(r.b, op, x, y)
    return None


def _last_visible(r: _Pass, op: Op) -> Size | None:
    """Return by how much a visible key's place can exceed its query's, or None if the mask is not causal."""
    query, key, _, *bias = op.operands
    if not bias:
        return None
    alive = None
    if (reader := r.only_reader(op.results[0])) and reader.name == "multiply":
        alive = next(iter(Seen.of(reader.operands[1]).operands("convert")), None)
    if query.rank not in r.finders:
        r.finders[query.rank] = TriangleFinder(r.b.sizes, query.rank - 2, query.rank - 1)
    offset = last_visible(r.finders[query.rank], bias[0], alive)
    # Blocks gain only if the diagonal ends no further right than in the corner.
    is_causal = offset is not None and (
        r.b.sizes.proves(le(offset, 0)) or r.b.sizes.proves(le(offset, key.shape[-2] - query.shape[-2]))
    )
    return offset if is_causal else None


def _counts(sizes: SizeEnv, query: Tensor, key: Tensor, heads: int, is_causal: bool) -> tuple[int, int]:
    """Return into how many parts to split the `heads` that have keys of their own, and the queries."""
    *lead, rows, depth = query.shape
    width = sizes.lower_bound(product([*lead[-1:], depth])) or 1
    work = width**2 * max(sizes.lower_bound(rows) or 0, _SHORT)
    most = _MOST_FIXED_PIECES if isinstance(rows, int) else _MOST_PIECES
    pieces = min(max(work // _WORK_FOR_A_PIECE, _FEWEST_PIECES), most)
    most_blocks = math.ceil(_bound(sizes, rows) / _BLOCK)
    if is_causal:
        blocks = min(max(pieces // heads, _CAUSAL_BLOCKS), most_blocks)
        return min(heads, pieces // blocks), blocks
    parts = min(heads, pieces)
    needed = math.ceil(_bound(sizes, rows) * _bound(sizes, key.shape[-2]) / _MANY_SCORES)
    return parts, min(pieces // parts, most_blocks, needed)


def _one_unless(needed: Size, count: Size) -> Size:
    """Return `count` if there are `needed` rows, and 1 if there are none. It is at least 1."""
    return maximum(ceildiv(needed, _MOST_ROWS) * count, 1)


def _blocks(sizes: SizeEnv, rows: Size, keys: Size, count: int, offset: Size | None) -> list[_Block]:
    """Return the blocks in order. They are counted from the end, so the last takes all of a short input.

    Each of the others then has one query and one key, since some kernels fail on an empty tensor.
    """
    step = maximum(ceildiv(rows, count), _BLOCK)
    blocks = [_Block(maximum(rows - step, 0), rows, keys)]
    for later in range(1, count):
        left = sizes.simplify(maximum(rows - later * step, 0))
        if left == 0:
            break
        visible = keys if offset is None else minimum(left + offset, keys)
        blocks.append(_Block(maximum(left - step, 0), maximum(left, 1), _one_unless(left, visible)))
    for block in blocks:  # which the prover may not see
        sizes.require(lt(0, block.stop - block.start))
    return [_Block(*map(sizes.simplify, block)) for block in reversed(blocks)]


def _part(b: Builder, x: Tensor, axis: int, start: Size, stop: Size) -> Tensor:
    """Return a slice along an axis that is counted from the end. One that is broadcast stays so."""
    if x.rank < -axis or x.shape[axis] == 1:
        return x
    return b.slice_axis(x, x.rank + axis, start, stop)


def _repeated(b: Builder, x: Tensor, group: int) -> Tensor:
    """Repeat each head for its group, in the form that `fold_groups` removes."""
    if group == 1:
        return x
    *lead, heads, keys, depth = x.shape
    spread = b.broadcast(b.unsqueeze(x, len(lead) + 1), [*lead, heads, group, keys, depth])
    return b.reshape(spread, [*lead, heads * group, keys, depth])


def _joined_heads(b: Builder, parts: list[Tensor]) -> Tensor:
    """Join them with a row for each token, as the next layer takes them. XNNPACK then does it all."""
    if len(parts) == 1:
        return parts[0]
    *lead, _, rows, depth = parts[0].shape
    tokens, axis = product([*lead, rows]), len(lead)
    matrices = [b.reshape(b.move_axis(x, axis, axis + 1), [tokens, x.shape[axis] * depth]) for x in parts]
    heads = sum(x.shape[axis] for x in parts)
    return b.move_axis(b.reshape(b.concatenate(matrices, 1), [*lead, rows, heads, depth]), axis + 1, axis)


def _nan_of_skipped(b: Builder, key: Tensor, value: Tensor, first: Size) -> Tensor:
    """Return 0, or NaN where the hidden keys from `first` on would have made the result NaN."""
    rows, columns = key.rank - 2, key.rank - 1
    key, value = (b.slice_axis(x, rows, first, x.shape[rows]) for x in (key, value))
    magnitude = b.reduce(b.elementwise("abs", key), "add", [rows, columns], keepdim=True)
    return b.reduce(value * 0, "add", [rows], keepdim=True) + b.minimum(magnitude, 0)


@_SPLITTING.on(_ATTENTION)
def _in_pieces(r: _Pass, op: Op, query: Tensor, key: Tensor, value: Tensor, *bias: Tensor) -> Tensor:
    b, scale = r.b, op.attributes["scale"]
    rows, keys = query.shape[-2], key.shape[-2]
    if not (_is_long(b.sizes, rows, keys) and b.sizes.proves(lt(0, rows * keys))):
        return _already_found(r, op, query, key, value, *bias)
    group = 1
    found = groups.repeats(op.operands[1])
    if found and found[0] == query.rank - 3 and groups.repeats(op.operands[2]) == found:
        group = found[1]
        key, value = (groups.without_repeats(r, old) for old in op.operands[1:3])
    heads = key.shape[-3] if key.rank > 2 and isinstance(key.shape[-3], int) else 1
    offset = _last_visible(r, op)
    parts, count = _counts(b.sizes, query, key, heads, offset is not None)
    blocks = _blocks(b.sizes, rows, keys, count, offset)

    def piece(block: _Block, first: int, end: int) -> Tensor:
        def cut(x: Tensor, group: int, start: Size, stop: Size) -> Tensor:
            x = _part(b, x, -2, start, stop)
            return x if parts == 1 else _part(b, x, -3, first * group, end * group)

        own_query, *own_bias = (cut(x, group, block.start, block.stop) for x in (query, *bias))
        own_key, own_value = (_repeated(b, cut(x, 1, 0, block.keys), group) for x in (key, value))
        mask = _part(b, own_bias[0], -1, 0, block.keys) if bias else None
        return norms.attention(b, own_query, own_key, own_value, mask, scale)

    step = math.ceil(heads / parts)
    results = []
    for block in blocks:
        pieces = [piece(block, first, min(first + step, heads)) for first in range(0, heads, step)]
        results.append(_joined_heads(b, pieces))
    if offset is not None and len(blocks) > 1:
        first = keys - _one_unless(blocks[-1].start, keys - blocks[0].keys)
        nan = _repeated(b, _nan_of_skipped(b, key, value, first), group)
        results[:-1] = [x + nan for x in results[:-1]]
    joined = b.concatenate(results, query.rank - 2)
    return b.slice_axis(joined, query.rank - 2, joined.shape[-2] - rows, joined.shape[-2])


def split_attention(module: Module) -> Module:
    """Return `module` with its long attention in pieces. `fold_groups` should follow."""
    if IN_CHUNKS in module.metadata or not any(_may_be_long(module.sizes, op) for op in module.main.walk()):
        return module
    for patterns in (_FINDING, _SPLITTING):
        module = _Pass(module, patterns).run(module)
    return module
