"""Pairing the ops of two paths that do the same work, on whatever values and sizes."""

import difflib
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

from lowering.ir import Graph, Op, Tensor, inputs_of
from lowering.library.resampling import is_resize
from shape_inference import Shape, Size, is_static, names_in, substitute, symbol

_SMALL = 64  # elements, up to which a constant may differ between two ops that are paired


def constant_key(op: Op) -> Hashable:
    value = op.attributes["value"]
    return op.attributes["name"] or (value.dtype, value.shape, value.tobytes())


def outline(op: Op, with_sizes: bool = False) -> Hashable:
    """Return a key that two ops share if only their operands differ, and by default their sizes."""
    if op.name == "constant":
        return constant_key(op)
    if with_sizes:
        types: Hashable = tuple((x.element, x.shape) for x in (*op.operands, *op.results))
        regions = tuple(region_outline(region, with_sizes=True) for region in op.regions)
        return op.name, tuple(op.attributes.items()), types, regions
    free = {"choose": ("test",), "bind_size": ("name",), "dynamic_slice": ()}.get(op.name)
    free = tuple(op.definition.sizes) if free is None else free
    attributes = tuple(item for item in op.attributes.items() if item[0] not in free)
    types = tuple((x.element, x.rank) for x in (*op.operands, *op.results))
    regions = () if is_resize(op) else tuple(map(region_outline, op.regions))  # a merge builds those anew
    return op.name, attributes, types, _role_of_sizes(op), regions


def region_outline(graph: Graph, with_sizes: bool = False) -> Hashable:
    made = (x for op in graph.ops for x in op.results)
    places = {x: place for place, x in enumerate([*graph.parameters, *graph.captured(), *made])}
    ops = tuple((outline(op, with_sizes), *map(places.get, inputs_of(op))) for op in graph.ops)
    return ops, tuple(map(places.get, graph.results))


def _role_of_sizes(op: Op) -> Hashable:
    """Return what two paired ops must agree on in their sizes, such as which axes they pad."""
    attributes = op.attributes
    shapes = [x.shape for x in op.operands]
    match op.kind:
        case "broadcast_in_dim":
            pairs = zip(shapes[0], attributes["dims"], strict=True)
            return tuple(size == 1 and attributes["shape"][axis] != 1 for size, axis in pairs)
        case "pad":
            return tuple(edges != (0, 0) for edges in zip(attributes["low"], attributes["high"], strict=True))
        case "slice" if is_static(*op.results[0].shape) and not is_static(*attributes["start"]):
            return "window", op.results[0].shape  # a crop, whichever axis is the longer
        case "slice":
            return tuple(old != new for old, new in zip(shapes[0], op.results[0].shape, strict=True))
        case "gather_nd" | "scatter":
            return shapes[1][-1]
        case "convolution" | "hlo_export.conv_transpose":
            return shapes[1]
    return None


def _weights_behind(ops: Sequence[Op]) -> dict[Tensor, frozenset[Hashable]]:
    """Map each value that depends on no input to the weights that it is made from."""
    found: dict[Tensor, frozenset[Hashable]] = {}
    for op in ops:
        if op.name == "constant":
            is_weight = op.attributes["name"] or op.attributes["value"].size > _SMALL
            found[op.results[0]] = frozenset([constant_key(op)] if is_weight else [])
        elif all(x in found for x in inputs_of(op)):
            found.update(dict.fromkeys(op.results, frozenset().union(*(found[x] for x in inputs_of(op)))))
    return found


def _squeezed_shapes(ops: Sequence[Op]) -> set[Shape]:
    """Return the dynamic shapes that are left where a reshape drops a Dim, which is 1 on that path."""
    reshapes = ((op.operands[0].shape, op.results[0].shape) for op in ops if op.name == "reshape")
    return {new for old, new in reshapes if names_in(*new) < names_in(*old) and not is_static(*new)}


class _Key(NamedTuple):
    """Three descriptions of an op, each as a number, from the finest to the coarsest."""

    exact: int  # the whole computation that leads up to it
    lineage: int  # that computation, on whatever sizes
    kind: int  # the work of the op itself


def _keys(
    graph: Graph, shared: int, ops: Sequence[Op], squeezed: Collection[Shape], number: Callable[..., int]
) -> list[_Key]:
    prefix = graph.ops[:shared]
    constants = [op for op in graph.ops[shared:] if op.name == "constant"]
    weights = _weights_behind([*prefix, *constants, *ops])
    known = [*graph.parameters, *(x for op in prefix for x in op.results)]
    lineages = {x: number("shared", place) for place, x in enumerate(known)}
    lineages.update({op.results[0]: number(constant_key(op)) for op in constants})
    exacts = dict(lineages)
    renamed: dict[str, Size] = {}  # a size that depends on values is known by its source, not by its name
    keys = []
    for op in ops:
        inputs = inputs_of(op)
        # So that the axes which `squeeze()` leaves are never sizes that choose between unrelated Dims.
        shapes = tuple(x.shape for x in (*inputs, *op.results) if squeezed and x.shape in squeezed)
        # Ops on different weights stay apart: choosing between weights would undo the work done on them.
        kind = number(outline(op), shapes, *(weights.get(x) or None for x in inputs))
        lineage = number("from", kind, *(lineages[x] for x in inputs))
        sizes = tuple(substitute(size, renamed) for shape in op.sizes for size in shape)
        exact = number("exactly", kind, sizes, *(exacts[x] for x in inputs))
        for place, x in enumerate(op.results):
            lineages[x] = number("result", lineage, place)
            exacts[x] = number("result", exact, place)
        if op.name == "bind_size":
            renamed[op.attributes["name"]] = symbol(f"?{exact}")
        keys.append(_Key(exact, lineage, kind))
    return keys


def _finest_shared(first: Sequence[_Key], second: Sequence[_Key]) -> tuple[list[int], list[int]]:
    """Return, for each op of the two sides, its finest description that the other side has too."""
    exacts = {key.exact for key in first} & {key.exact for key in second}
    lineages = {key.lineage for key in first if key.exact not in exacts}
    lineages &= {key.lineage for key in second if key.exact not in exacts}

    def finest(key: _Key) -> int:
        if key.exact in exacts:
            return key.exact
        return key.lineage if key.lineage in lineages else key.kind

    return list(map(finest, first)), list(map(finest, second))


def aligned(
    graphs: Sequence[Graph], shared: int, first: Sequence[Op], second: Sequence[Op]
) -> Iterator[tuple[Op | None, Op | None]]:
    """Yield `first` and `second` in one order, each op with its partner or with None.

    They are the ops of the two `graphs` that follow the `shared` ones, less the constants. An op whose whole
    computation is on both sides pairs only with that twin, so that a skipped step does not shift the next.
    """
    serials = itertools.count()
    number = functools.cache(lambda *key: next(serials))  # small numbers are quicker to compare than keys
    squeezed = _squeezed_shapes([*first, *second])
    sides = zip(graphs, (first, second), strict=True)
    a, b = _finest_shared(*(_keys(graph, shared, ops, squeezed, number) for graph, ops in sides))
    start = _common_length(a, b)
    end = _common_length(a[start:][::-1], b[start:][::-1])
    matcher = difflib.SequenceMatcher(None, a[start : len(a) - end], b[start : len(b) - end], autojunk=False)
    middle = [(i + start, j + start, count) for i, j, count in matcher.get_matching_blocks()[:-1]]
    done_a = 0
    done_b = 0
    for i, j, count in [(0, 0, start), *middle, (len(a) - end, len(b) - end, end)]:
        yield from ((op, None) for op in first[done_a:i])
        yield from ((None, op) for op in second[done_b:j])
        yield from zip(first[i : i + count], second[j : j + count], strict=True)
        done_a = i + count
        done_b = j + count


def _common_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
