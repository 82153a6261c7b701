"""Modules from JAX's `Exported` and from torch_xla's bundles, which also say how the arguments nest."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from hlo_export.artifacts.torch_xla.folders import Bundle
from hlo_export.artifacts.torch_xla.meta import read_meta
from hlo_export.errors import FormatError
from hlo_export.interface import nesting
from lowering.ir import Builder, Calling, Graph, Module, Tensor, Tree
from lowering.ir.calling import IGNORED, leaves, validate
from lowering.ir.names import distinct, leaf_names, output_names
from lowering.mlir.foreign.entry import import_module
from lowering.mlir.foreign.syntax import parse


def is_serialized_export(data: bytes) -> bool:
    """A flatbuffer starts with the small offset of its root, which no text does."""
    return data[1:4] == b"\0\0\0"


def from_serialized_export(data: bytes) -> Module:
    try:
        exported = jax.export.deserialize(bytearray(data))
    except Exception as error:
        raise FormatError(f"JAX cannot read it as a serialised `Exported`: {error!r:.300}") from error
    return from_exported(exported)


def _tree(structure: Any, numbers: Iterator[int]) -> Tree:
    if (node := structure.node_data()) is None:
        return {"tensor": next(numbers)}
    kind, context = node
    if kind is type(None):
        return nesting.constant(None)
    children = [_tree(child, numbers) for child in structure.children()]
    if issubclass(kind, Mapping) and isinstance(context, list | tuple):
        return nesting.container(dict, list(context), children)
    return nesting.container(kind if issubclass(kind, tuple | list) else tuple, None, children)


def from_exported(exported: Any) -> Module:
    source, fixed = parse(exported.mlir_module_serialized), {}
    if len(platforms := exported.platforms) > 1:
        fixed[0] = "", np.array(platforms.index("cpu") if "cpu" in platforms else 0, np.int32)
    if exported.ordered_effects:
        raise FormatError("the function has ordered effects, such as printing; export it without them")
    module = import_module(source, fixed)
    b, kept = Builder(module.sizes), exported.module_kept_var_idx
    unused = {
        place: b.value(kind.dtype, kind.shape)
        for place, kind in enumerate(exported.in_avals)
        if place not in kept and all(isinstance(size, int) for size in kind.shape)
    }
    trees = (_tree(structure, itertools.count()) for structure in (exported.in_tree, exported.out_tree))
    return _nested(module, kept, unused, *trees)


def from_torch_xla(bundle: Bundle, name: str) -> Module:
    try:
        source = parse(bundle.functions[name].bytecode)
    except FormatError as error:
        raise FormatError(f"{name}.bytecode: {error}") from error
    meta = read_meta(bundle, name, len(source.main.regions[0].arguments))
    meta.require_weights()
    module = import_module(source, meta.stored)
    b = Builder(module.sizes)
    unused = {place: b.value(dtype, shape) for place, (dtype, shape) in meta.unused.items()}
    leaves = [{"tensor": place} for place in range(max([*meta.positions.values(), *unused], default=-1) + 1)]
    arguments = meta.arguments or nesting.container(tuple, None, leaves)
    if not meta.has_keywords:
        arguments = nesting.container(tuple, None, [arguments, nesting.container(dict, [], [])])
    result = meta.result or Calling.flat(0, len(module.main.results)).result
    return _nested(module, list(meta.positions.values()), unused, arguments, result)


def _nested(
    module: Module, places: Sequence[int], unused: Mapping[int, Tensor], call: Tree, result: Tree
) -> Module:
    """`call` nests `(args, kwargs)`, and `places` has the leaf of that for each parameter."""
    main = module.main
    if not len(main.parameters) == len(places) == len(set(places)) or len(main.results) != len(
        list(leaves(result))
    ):
        raise FormatError("the description of the arguments and results does not match the module")
    given = dict(sorted({**unused, **dict(zip(places, main.parameters, strict=True))}.items()))
    numbers, labels = (
        dict(zip(given, itertools.count())),
        dict(zip(places, module.parameter_names, strict=True)),
    )

    def renumbered(tree: Tree) -> Tree:
        if "children" in tree:
            return {**tree, "children": list(map(renumbered, tree["children"]))}
        if "tensor" not in tree:
            return tree
        return {"tensor": numbers[tree["tensor"]]} if tree["tensor"] in numbers else IGNORED

    try:
        (args, kwargs), keywords = (
            (half["children"] for half in call["children"]),
            call["children"][1]["keys"] or [],
        )
        names = distinct(
            [labels.get(tree.get("tensor"), f"input_{i}") for i, tree in enumerate(args)], keywords
        )
        arguments = dict(zip([*names, *keywords], map(renumbered, args + kwargs), strict=True))
    except (LookupError, ValueError) as error:
        raise FormatError("the arguments are not described as a tuple and a dict") from error
    validate(result, len(main.results))
    calling = Calling.from_json(Calling(arguments, names, result, output_names(result)).to_json(), len(given))
    main = Graph(list(given.values()), main.ops, main.results)
    return dataclasses.replace(module, main=main, inputs=leaf_names(arguments), calling=calling, state={})
