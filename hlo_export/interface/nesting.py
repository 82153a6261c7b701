"""Taking the arguments of a call apart, and nesting its results, by the trees of `lowering.ir.calling`."""

import ast
import collections
import dataclasses
import functools
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hlo_export.errors import ShapeError
from hlo_export.interface.fields import Form, fields_of, has_only_attributes, with_attributes, with_fields
from hlo_export.interface.internals import pytree_nodes
from lowering.ir import Tree, dtypes
from lowering.ir.calling import IGNORED, JOINED

NUMBER_KINDS = {"int": int, "float": float, "bool": bool}
_BUILTIN = {"builtins.tuple": tuple, "builtins.list": list, "builtins.dict": dict}
_SPLIT_TYPES = {"hlo_export.split_list": False, "hlo_export.split_tuple": True}
_LONGEST_CONTEXT = 1 << 16
_ABSENT = object()


@dataclasses.dataclass
class Split:
    """A list of tensors whose number varies. It travels as their lengths, and them joined along `axis`.

    Without lengths, they are the rows of `joined`.
    """

    joined: Any
    lengths: Any
    axis: int
    is_tuple: bool

    def parts(self) -> Sequence[Any]:
        if self.lengths is None:
            return tuple(self.joined) if self.is_tuple else list(self.joined)
        ends = list(itertools.accumulate(self.lengths.tolist(), initial=0))
        before = (slice(None),) * min(self.axis, self.joined.ndim)
        parts = [self.joined[*before, start:end] for start, end in itertools.pairwise(ends)]
        return tuple(parts) if self.is_tuple else parts


def _plain(value: Any) -> Any:
    """`value` as JSON holds it. Objects such as dtypes only need to be compared, so their text will do."""
    value = value.item() if isinstance(value, np.generic) else value
    return value if value is None or isinstance(value, bool | int | float | str) else repr(value)


def constant(value: Any) -> Tree:
    return {"constant": _plain(value)}


def _type_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _is_custom(kind: Any) -> bool:
    """Whether only the functions that it was registered with know how to take it apart and build it."""
    is_known = issubclass(kind, tuple | list | Mapping) or dataclasses.is_dataclass(kind)
    return kind in pytree_nodes() and not is_known


def _literal(text: Any) -> Any:
    try:
        return ast.literal_eval(text) if len(text) <= _LONGEST_CONTEXT else _ABSENT
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return _ABSENT


def _open(value: Any) -> tuple[list[Any] | None, Any]:
    """The children of a container, or None for a leaf, and its pytree context."""
    if isinstance(value, Mapping):
        return list(value.values()), list(value)
    if isinstance(value, tuple | list):
        return list(value), None
    if type(value) not in pytree_nodes():
        fields = fields_of(value)
        return (None, None) if fields is None else (list(fields.values()), list(fields))
    children, context = pytree_nodes()[type(value)].flatten_fn(value)
    return list(children), context


def container(kind: type, context: Any, children: list[Tree]) -> Tree:
    if isinstance(context, Form):
        kind, context = context.kind, context.keys
    if kind is Split:
        axis, is_tuple = context
        name = list(_SPLIT_TYPES)[is_tuple]
        return {"type": name, "keys": ["joined", "lengths", "axis"], "children": [*children, constant(axis)]}
    keys = _keys_of(kind, context, len(children))
    tree: Tree = {"type": _type_name(kind), "keys": keys, "children": children}
    if keys and issubclass(kind, tuple):
        tree["tuple"] = True
    if _is_custom(kind) and _literal(repr(context)) is not _ABSENT:
        tree["context"] = repr(context)
    return tree


def _keys_of(kind: type, context: Any, count: int) -> list[Any] | None:
    if issubclass(kind, tuple | list):
        fields = getattr(kind, "_fields", None) or getattr(kind, "__match_args__", None)
        return list(fields) if fields else None
    if (
        dataclasses.is_dataclass(kind)
        and kind in pytree_nodes()
        and not issubclass(kind, Mapping)
        and context
    ):
        context = context[0]
    if isinstance(context, list | tuple) and len(context) == count:
        return [_plain(key) for key in context]
    return None


def matched(tree: Tree, value: Any, where: str) -> Iterator[tuple[Tree, Any, str]]:
    """Each leaf of `tree`, with the part of `value` that stands for it and its place in words."""
    if "children" not in tree:
        yield tree, value, where
        return
    keys = tree["keys"] or range(len(tree["children"]))
    for key, branch, child in zip(keys, tree["children"], _children(tree, value, where), strict=True):
        yield from matched(branch, child, f"{where}[{key!r}]")


def _children(tree: Tree, value: Any, where: str) -> list[Any]:
    """Those of `value`, in the order of the tree's."""
    keys, count = tree["keys"], len(tree["children"])
    children, context = _open(value)
    own_keys = None if children is None else _keys_of(type(value), context, len(children))
    if children is None or len(children) != count:
        wanted = f"the keys {keys}" if keys else f"{count} items"
        has = type(value).__name__ if children is None else own_keys or f"{len(children)} items"
        raise ShapeError(f"{where}: must be a container with {wanted}, but got {has}")
    if _is_custom(type(value)):
        if "context" in tree and _literal(tree["context"]) != context:
            raise ShapeError(f"{where}: was exported with {tree['context']}, but has {context!r}")
    elif keys and own_keys and own_keys != keys:
        if not isinstance(value, tuple) and set(own_keys) == set(keys):
            by_key = dict(zip(own_keys, children, strict=True))
            return [by_key[key] for key in keys]
        # The model may read a named tuple by name or by position, so the two must agree.
        if not isinstance(value, tuple) or not set(own_keys).isdisjoint(keys):
            raise ShapeError(f"{where}: must have the keys {keys}, but has {own_keys}")
    return children


def equals_constant(wanted: Any, value: Any) -> bool:
    plain = _plain(value)
    return bool(plain == wanted or (plain != plain and wanted != wanted))


def _number_kind(value: Any) -> type | None:
    return next((kind for kind in (bool, int, float) if isinstance(value, kind)), None)


def is_constant(wanted: Any, value: Any) -> bool:
    """Unlike `equals_constant`, this tells 1 from 1.0 and True."""
    return equals_constant(wanted, value) and _number_kind(_plain(value)) is _number_kind(wanted)


def int_carrier(value: Any, where: str) -> np.ndarray:
    """The array that a dynamic int travels as. Its size is all that is read."""
    if not isinstance(value, int | np.integer) or not 0 <= value < 2**60:
        raise ShapeError(f"{where}: must be an int that is not negative, but is {value!r}")
    return np.empty((value, 0), np.float32)


def checked_tensor(value: Any, where: str) -> Any:
    if not (
        dtypes.is_torch_tensor(value)
        or isinstance(value, np.ndarray | np.generic)
        or dtypes.is_jax_array(value)
    ):
        raise ShapeError(f"{where}: must be a tensor, but is {type(value).__name__}")
    return value


def flatten_into(found: list[Any], tree: Tree, value: Any, where: str, mixes_numbers: bool) -> None:
    """Put each tensor of `value` at its index in `found`. With `mixes_numbers`, 2 may stand for 2.0."""
    for leaf, given, place in matched(tree, value, where):
        if "tensor" in leaf:
            found[leaf["tensor"]] = checked_tensor(given, place)
        elif "int" in leaf:
            found[leaf["int"]] = int_carrier(given, place)
        elif leaf == IGNORED:
            continue
        elif not (equals_constant if mixes_numbers else is_constant)(leaf["constant"], given):
            raise ShapeError(f"{place}: was fixed to {leaf['constant']!r} at export, but is {_plain(given)}")


@functools.lru_cache(256)
def named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name if name.isidentifier() else "Result", fields, rename=True)


def _loaded_class(name: str) -> type | None:
    """A container class that this process already has. A file never makes us import code."""
    for kind in pytree_nodes():
        if isinstance(kind, type) and _type_name(kind) == name:
            return kind
    module, _, short = name.rpartition(".")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(short)
    if not isinstance(found, type):
        return None
    is_named_tuple = issubclass(found, tuple) and hasattr(found, "_fields")
    is_inert = has_only_attributes(found) and not hasattr(found, "__del__")
    return found if is_named_tuple or is_inert else None


def unflatten(tree: Tree, values: Sequence[Any], like: Any = _ABSENT) -> Any:
    """Nest `values`. Where a container's class is not loaded, a dict or a tuple stands in for it.

    `like` is a value of this tree, from which to take the objects that JSON cannot hold.
    """
    if "children" not in tree:
        ((leaf, content),) = tree.items()
        if leaf == "constant":
            return content if like is _ABSENT else like
        if isinstance(like, np.ndarray):
            return dtypes.to_numpy(values[content])
        return values[content] if leaf == "tensor" else NUMBER_KINDS[leaf](values[content])
    keys, branches = tree["keys"], tree["children"]
    models = [_ABSENT] * len(branches) if like is _ABSENT else _children(tree, like, "the example")
    children = [unflatten(branch, values, model) for branch, model in zip(branches, models, strict=True)]
    if type(like) not in pytree_nodes() and _type_name(type(like)) == tree["type"] and fields_of(like):
        by_key = dict(zip(keys, children, strict=True))
        return with_fields(like, {key: by_key[_plain(key)] for key in fields_of(like) or ()})
    if tree["type"] in _SPLIT_TYPES and keys == ["joined", "lengths", "axis"]:
        return Split(*children, _SPLIT_TYPES[tree["type"]]).parts()  # type: ignore[call-arg]
    if tree["type"] == JOINED:
        *pieces, axis = children
        return dtypes.to_torch(np.concatenate(list(map(dtypes.to_numpy, pieces)), axis))
    kind: Any = _BUILTIN.get(tree["type"]) or _loaded_class(tree["type"])
    if kind is not None and _is_custom(kind):
        context = _open(like)[1] if type(like) is kind else _literal(tree.get("context"))
        if context is not _ABSENT:
            return pytree_nodes()[kind].unflatten_fn(children, context)
    if keys is None:
        return list(children) if kind is list else tuple(children)
    by_key = dict(zip(keys, children, strict=True))
    if kind is not None and issubclass(kind, tuple):
        return kind(*children) if hasattr(kind, "_fields") else kind(children)
    if kind is not None and kind not in pytree_nodes() and has_only_attributes(kind):
        return with_attributes(kind, by_key)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return _dataclass(kind, by_key)
    if tree.get("tuple"):
        return named_tuple(tree["type"].rpartition(".")[2], tuple(map(str, keys)))(*children)
    return collections.OrderedDict(by_key) if kind is collections.OrderedDict else by_key


def _dataclass(kind: type, by_key: dict[Any, Any]) -> Any:
    fields = dataclasses.fields(kind)
    given = {field.name: None for field in fields if _is_required(field)} | by_key
    if not issubclass(kind, collections.OrderedDict):
        return kind(**given)
    # As with transformers' results, the model may have set some entries later, which puts them last.
    result = kind(**{field.name: given[field.name] for field in fields if field.name in given})
    for key, value in by_key.items():
        result[key] = value
        result.move_to_end(key)
    return result


def _is_required(field: dataclasses.Field[Any]) -> bool:
    return field.init and field.default is field.default_factory is dataclasses.MISSING
