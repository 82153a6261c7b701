"""Returning the tensors that a model joins into one output as outputs of their own."""

import dataclasses
from collections.abc import Mapping, Sequence

from lowering.ir import Builder, Module, Tensor, Tree
from lowering.ir.calling import JOINED
from lowering.ir.names import distinct
from lowering.passes.rewriter import Rewriter


def split_outputs(module: Module, axes: Mapping[int, int]) -> Module:
    """Return `module` with the outputs at these places split along these axes, where it had joined them.

    The first piece takes the output's place, and the others come last. A caller gets them joined.
    """
    b = Builder(module.sizes)
    parameters = [b.parameter(x.element, x.shape) for x in module.main.parameters]
    results = module.ports.results(Rewriter(b).inline(module.main, parameters))
    outputs, names = list(results.outputs), list(module.calling.output_names)
    trees = {}
    for place, axis in axes.items():
        first, *others = pieces = _pieces(b, outputs[place], axis)
        if not others:
            continue
        places = [place, *range(len(outputs), len(outputs) + len(others))]
        first_name, *other_names = distinct([f"{names[place]}_part{i}" for i in range(len(pieces))], names)
        outputs[place], names[place] = first, first_name
        outputs += others
        names += other_names
        children = [*({"tensor": each} for each in places), {"constant": axis}]
        trees[place] = {"type": JOINED, "keys": None, "children": children}
    if not trees:
        return module
    result = _replaced(module.calling.result, trees)
    calling = dataclasses.replace(module.calling, result=result, output_names=names)
    main = b.finish(results._replace(outputs=outputs).flat())
    return dataclasses.replace(module, main=main, calling=calling)


def _pieces(b: Builder, x: Tensor, axis: int) -> Sequence[Tensor]:
    """Return tensors that give `x` when they are joined along `axis`, and that do not come from that join."""
    op = x.op
    if op is None or op.name not in ("concatenate", "reshape", "transpose"):
        return [x]
    b.location = op.location
    source = op.operands[0]
    if op.name == "transpose":
        permutation = op.attributes["permutation"]
        return [b.transpose(piece, permutation) for piece in _pieces(b, source, permutation[axis])]
    if op.name == "reshape":
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        if source.shape[: axis + 1] == x.shape[: axis + 1]:
            own = axis
        elif source.shape[-1 - len(after) :] == x.shape[axis:]:
            own = source.rank - 1 - len(after)
        else:
            return [x]
        return [b.reshape(piece, (*before, piece.shape[own], *after)) for piece in _pieces(b, source, own)]
    each = [_pieces(b, operand, axis) for operand in op.operands]
    if op.attributes["axis"] == axis:
        return [piece for pieces in each for piece in pieces]
    if len({tuple(piece.shape[axis] for piece in pieces) for pieces in each}) > 1:
        return [x]
    return [b.concatenate(list(pieces), op.attributes["axis"]) for pieces in zip(*each, strict=True)]


def _replaced(tree: Tree, trees: Mapping[int, Tree]) -> Tree:
    if "children" in tree:
        return {**tree, "children": [_replaced(child, trees) for child in tree["children"]]}
    return trees.get(tree.get("tensor", -1), tree)
