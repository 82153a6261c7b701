"""The Python side of a call: how its tensors nest, in a form that JSON can hold.

A tree is `{"tensor": index}`, `{"int": index}` (a Python number that travels as a tensor, likewise
"float" and "bool"), `{"constant": value}`, or `{"type": name, "keys": [...], "children": [...]}`.
A named tuple also has `"tuple": true`, and a registered class its pytree `"context"`, as a Python literal.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from shape_inference import FormatError

Tree: TypeAlias = dict[str, Any]

_LEAF_KINDS = ("tensor", "int", "float", "bool")
JOINED = "hlo_export.joined"  # the type of a result that travels in pieces; its last child is their axis
IGNORED: Tree = {"constant": None, "ignored": True}  # an argument that another producer did not record
_MAX_DEPTH = 64
_VERSION = 1
_OPTIONAL = ("required", "squeezed", "dropped")


@dataclass(frozen=True)
class Calling:
    arguments: Mapping[str, Tree]  # by the name of forward's parameter
    positional: Sequence[str]  # the arguments that may be passed without a name, in order
    result: Tree
    output_names: Sequence[str]
    mutated_inputs: Sequence[int] = ()
    channels_last: Sequence[int] = ()  # among the inputs and then the outputs, those whose axis 1 moved last
    required: Sequence[str] = ()  # constant arguments that were not exported at the model's default
    # For an output, by its index, the axes that the model's own result lacks when their size is 1.
    squeezed: Mapping[int, Sequence[int]] = field(default_factory=dict)
    dropped: Sequence[int] = ()  # among the tensors and numbers that the model returns, those left out

    @classmethod
    def flat(cls, inputs: int, outputs: int) -> "Calling":
        """For tensors by position, and a list of them back."""
        arguments = {f"input_{i}": {"tensor": i} for i in range(inputs)}
        result = {"type": "builtins.list", "keys": None, "children": [{"tensor": i} for i in range(outputs)]}
        return cls(arguments, list(arguments), result, [f"output_{i}" for i in range(outputs)])

    @property
    def int_inputs(self) -> set[int]:
        """The inputs that stand for Python ints."""
        return {index for tree in self.arguments.values() for index in _int_leaves(tree)}

    def to_json(self) -> dict[str, Any]:
        fields = {key: value for key, value in vars(self).items() if key not in _OPTIONAL or value}
        fields |= {key: list(fields[key]) for key in ("mutated_inputs", "channels_last")}
        if self.squeezed:
            fields["squeezed"] = [[index, list(axes)] for index, axes in self.squeezed.items()]
        return {**fields, "version": _VERSION, "arguments": [list(item) for item in self.arguments.items()]}

    @classmethod
    def from_json(cls, data: Any, inputs: int) -> "Calling":
        if data["version"] != _VERSION:
            raise FormatError(f"the signature has version {data['version']!r}; upgrade hlo-export to read it")
        names = [str(name) for name in data["output_names"]]
        lists = data["mutated_inputs"], data["channels_last"], list(data.get("required", ()))
        squeezed = _squeezed_axes(data.get("squeezed", []), len(names))
        arguments = dict(data["arguments"])
        dropped = tuple(data.get("dropped", ()))
        calling = cls(arguments, list(data["positional"]), data["result"], names, *lists, squeezed, dropped)
        for tree in calling.arguments.values():
            validate(tree, inputs)
        validate(calling.result, len(names))
        indices = sorted(index for tree in calling.arguments.values() for _, index in leaves(tree))
        are_known = set(calling.positional) <= calling.arguments.keys()
        if indices != list(range(inputs)) or not are_known or not set(calling.mutated_inputs) <= set(indices):
            raise FormatError("the signature does not match the program's inputs")
        return calling


def _squeezed_axes(pairs: Any, outputs: int) -> dict[int, Sequence[int]]:
    for pair in pairs:
        match pair:
            case [int(index), list(axes)] if 0 <= index < outputs and all(type(n) is int for n in axes):
                continue
        raise FormatError("the squeezed axes of the outputs are malformed")
    return dict(pairs)


def leaves(tree: Tree, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], int]]:
    """The path and index of each leaf that travels as a tensor."""
    if "children" in tree:
        for key, child in zip(tree["keys"] or range(len(tree["children"])), tree["children"], strict=True):
            yield from leaves(child, (*path, key))
    elif "constant" not in tree:
        yield path, next(iter(tree.values()))


def _int_leaves(tree: Tree) -> list[int]:
    """The indices of the leaves that are Python ints."""
    inner = [index for child in tree.get("children", ()) for index in _int_leaves(child)]
    return [tree["int"]] if "int" in tree else inner


def validate(tree: Any, count: int, depth: int = 0) -> None:
    """Check a tree that was read from a file, whose leaves index `count` values."""
    if depth > _MAX_DEPTH or not isinstance(tree, dict):
        raise FormatError("the nesting of the inputs or outputs is malformed")
    if "children" in tree:
        keys, children = tree.get("keys", ()), tree["children"]
        valid = isinstance(children, list) and isinstance(tree.get("type"), str)
        valid = valid and (keys is None or (isinstance(keys, list) and len(keys) == len(children)))
        valid = valid and all(key is None or isinstance(key, int | float | str) for key in keys or ())
        for child in children if valid else ():
            validate(child, count, depth + 1)
    else:
        kind, content = next(iter(tree.items()), (None, None))
        is_leaf = kind in _LEAF_KINDS and type(content) is int and 0 <= content < count
        valid = (len(tree) == 1 and (is_leaf or kind == "constant")) or tree == IGNORED
    if not valid:
        raise FormatError("the nesting of the inputs or outputs is malformed")
