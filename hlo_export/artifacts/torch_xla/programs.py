"""A `Program` as a torch_xla bundle, and back."""

import dataclasses
import hashlib
import itertools
import urllib.parse
from collections.abc import Iterator
from typing import Any

from hlo_export.artifacts.program import DYNAMISMS, Program
from hlo_export.artifacts.torch_xla.folders import Bundle, Function
from hlo_export.artifacts.torch_xla.trees import to_spec
from hlo_export.errors import FormatError
from lowering.ir import Module, Tensor, Tree
from lowering.mlir.bytecode import DEFAULT_TARGET, from_bytecode, to_bytecode, to_text
from lowering.passes.inline import inline_our_composites
from lowering.passes.padding import pad_to_bounds

METHOD = "forward"
_DYNAMISM, _DIGEST = "xla_dynamism", "xla_bytecode_sha256"  # in the metadata of `Bundle.source`


def _file_name(name: str) -> str:
    quoted = urllib.parse.quote(name, safe="")
    return "%2E" + quoted[1:] if quoted.startswith(".") else quoted


def _leaves(tree: Tree) -> Iterator[Tree]:
    """All of them, constants too, since torch_xla counts those when it numbers the arguments."""
    if "children" not in tree:
        yield tree
    for child in tree.get("children", ()):
        yield from _leaves(child)


def _signature(module: Module, x: Tensor) -> dict[str, Any]:
    """A dynamic axis has its size in the example, or its bound if that depends on values."""
    sizes = [module.sizes.example(size) for size in x.shape]
    pairs = zip(sizes, x.shape, strict=True)
    shape = [module.sizes.upper_bound(size) if fixed is None else fixed for fixed, size in pairs]
    dynamic = [axis for axis, size in enumerate(x.shape) if not isinstance(size, int)]
    return {"shape": shape, "dtype": x.element.name, "dynamic_dims": dynamic}


def _meta(program: Program, form: Module) -> dict[str, Any]:
    calling, count = program.signature.calling, len(program.signature.inputs)
    arguments = list(calling.arguments.values())
    leaves = [leaf for tree in arguments for leaf in _leaves(tree)]
    places = {next(iter(leaf.values())): i for i, leaf in enumerate(leaves) if "constant" not in leaf}
    positions = [places[i] for i in range(count)]
    shapes = range(len(leaves), len(leaves) + len(form.extra))

    def given(position: int) -> dict[str, Any]:
        return {"type_": "input_arg", "position": position, "name": ""}

    def stored(name: str) -> dict[str, Any]:
        return {"type_": "parameter", "position": -1, "name": _file_name(name)}

    weights = {op.attributes.get("name"): op for op in form.main.walk() if op.name == "constant"}
    parameters = [*form.main.parameters, *(weights[name].results[0] for name in form.weights)]
    inputs: Tree = {"type": "builtins.tuple", "keys": None, "children": arguments + [{}] * len(shapes)}
    no_keywords: Tree = {"type": "builtins.dict", "keys": [], "children": []}
    leaf_count = sum(1 for _ in _leaves(calling.result))
    is_nestable = len(form.main.results) == leaf_count == len(calling.output_names)
    return {
        "name": METHOD,
        "stablehlo_version": DEFAULT_TARGET,
        "input_signature": [_signature(form, x) for x in parameters],
        "output_signature": [_signature(form, x) for x in form.main.results],
        "input_locations": list(
            itertools.chain(
                map(given, positions), map(stored, form.state), map(given, shapes), map(stored, form.weights)
            )
        ),
        "unused_inputs": [],
        "input_pytree_spec": to_spec({**inputs, "children": [inputs, no_keywords]}),
        "output_pytree_spec": to_spec(calling.result) if is_nestable else None,
    }


def bundle_of(program: Program, with_text: bool, with_locations: bool) -> Bundle:
    form = inline_our_composites(module := program.polymorphic)
    if program.dynamism != "polymorphic":
        form = pad_to_bounds(form, program.dynamism == "bounded")
    bytecode = to_bytecode(form, weights_as_arguments=True)
    function = Function(_meta(program, form), bytecode, to_text(form, with_locations) if with_text else None)
    data = {_file_name(name): array for name, array in (*module.weights.items(), *module.state.items())}
    notes = {**module.metadata, _DYNAMISM: program.dynamism, _DIGEST: hashlib.sha256(bytecode).hexdigest()}
    source = to_bytecode(dataclasses.replace(module, metadata=notes), weights_as_arguments=True)
    return Bundle({METHOD: function}, data, {}, source)


def program_in(bundle: Bundle) -> Program | None:
    """The program that the bundle was made from, unless torch_xla wrote the bundle, or has since."""
    if bundle.source is None or bundle.functions.keys() != {METHOD}:
        return None
    bytecode = bundle.functions[METHOD].bytecode
    if b"hlo_export." not in bytecode:
        return None
    module = from_bytecode(bundle.source, {urllib.parse.unquote(n): x for n, x in bundle.data.items()})
    dynamism, digest = (module.metadata.pop(key, None) for key in (_DYNAMISM, _DIGEST))
    if dynamism not in DYNAMISMS or digest != hashlib.sha256(bytecode).hexdigest():
        raise FormatError(f"{METHOD}.bytecode fails its checksum: it was truncated or altered after saving")
    return Program(module, str(dynamism))
