"""Finding the entry of `dynamic_shapes` for each leaf of the example inputs."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from hlo_export.capture.internals import map_over_shapes
from hlo_export.errors import CaptureError
from hlo_export.interface.fields import fields_of
from hlo_export.interface.internals import pytree_nodes
from lowering.aten.internals import pytree

Entry = tuple[str, Any]  # a leaf's place in words, and what `dynamic_shapes` has for it


def entries_by_id(forward: inspect.Signature, args: Any, kwargs: Any, given: Any) -> dict[int, Entry]:
    named = dict(forward.bind(*args, **kwargs).arguments)
    if not given:
        return {}
    rest = next((p.name for p in forward.parameters.values() if p.kind == p.VAR_KEYWORD), None)
    if isinstance(given, Mapping):
        if rest in named and rest not in given:
            named.update(named.pop(rest))
        if unknown := given.keys() - named.keys():
            raise CaptureError(
                f"dynamic_shapes names {min(unknown)!r}, but the inputs are {', '.join(named)}"
            )
    elif not isinstance(given, tuple | list) or len(given) != len(named):
        raise CaptureError(
            f"dynamic_shapes must be a dict, or have one entry for each of: {', '.join(named)}"
        )
    given = given if isinstance(given, Mapping) else dict(zip(named, given, strict=True))
    return dict(pair for name, spec in given.items() for pair in _entries(named[name], spec, name))


def _entries(value: Any, spec: Any, where: str) -> Iterator[tuple[int, Entry]]:
    """A record's entry is any record, which may leave out fields, or a list with one for each."""
    if spec is None:
        return
    fields, specs = fields_of(value), fields_of(spec)
    if isinstance(value, tuple | list) and isinstance(spec, tuple | list) and len(spec) == len(value):
        fields, specs = dict(enumerate(value)), dict(enumerate(spec))
    elif fields is not None and type(value) not in pytree_nodes() and isinstance(spec, tuple | list):
        specs = dict(zip(fields, spec, strict=True)) if len(spec) == len(fields) else None
    if fields is not None and specs is not None and specs.keys() <= fields.keys():
        for key, each in specs.items():
            yield from _entries(fields[key], each, where + _step(value, key))
    elif fields is not None and (specs is not None or type(value) not in pytree_nodes()):
        raise CaptureError(
            f"dynamic_shapes does not nest as {where} does: it needs a dict of some of {list(fields)}"
        )
    else:
        yield from _entries_by_pytree(value, spec, where)


def _step(container: Any, key: Any) -> str:
    if isinstance(container, tuple) and hasattr(container, "_fields"):
        return f".{container._fields[key]}"
    return f"[{key!r}]" if isinstance(container, Mapping | tuple | list) else f".{key}"


def _entries_by_pytree(value: Any, spec: Any, where: str) -> list[tuple[int, Entry]]:
    found = []

    def note(path: Any, leaf: Any, entry: Any) -> None:
        found.append((id(leaf), (where + pytree.keystr(path), entry)))

    try:
        map_over_shapes(note, value, spec, tree_name=where)
    except Exception as error:
        raise CaptureError(f"dynamic_shapes does not nest as {where} does: {error}".split("\n")[0]) from error
    return found
