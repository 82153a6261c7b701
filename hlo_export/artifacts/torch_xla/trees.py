"""PyTorch's serialised pytree specs. Its own reader may import modules that a file names, so this is ours."""

import itertools
import json
from typing import Any

from hlo_export.errors import FormatError
from lowering.ir import Tree
from lowering.ir.calling import validate

_PROTOCOL = 1


def to_spec(tree: Tree) -> str:
    """Containers other than tuples, lists and dicts become the nearest of those."""

    def visit(tree: Tree) -> dict[str, Any]:
        if "children" not in tree:
            return {"type": None, "context": None, "children_spec": []}
        is_dict = tree["keys"] is not None and not tree.get("tuple")
        kind = "dict" if is_dict else "list" if tree["type"] == "builtins.list" else "tuple"
        context = json.dumps(tree["keys"] if is_dict else None)
        children = list(map(visit, tree["children"]))
        return {"type": f"builtins.{kind}", "context": context, "children_spec": children}

    return json.dumps([_PROTOCOL, visit(tree)])


def from_spec(text: Any) -> tuple[Tree, int]:
    """The tree, and the number of its leaves."""
    numbers = itertools.count()

    def visit(spec: Any) -> Tree:
        if spec["type"] is None:
            return {"tensor": next(numbers)}
        children = list(map(visit, spec["children_spec"]))
        return {"type": spec["type"], "keys": _keys(spec["context"], len(children)), "children": children}

    try:
        protocol, spec = json.loads(text)
        tree = visit(spec)
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise FormatError(f"a pytree spec is malformed: {error!r}") from error
    if protocol != _PROTOCOL:
        raise FormatError(f"a pytree spec has the unknown version {protocol!r}")
    validate(tree, count := next(numbers))
    return tree, count


def _keys(context: Any, count: int) -> list[Any] | None:
    if isinstance(context, dict):  # of a defaultdict
        context = context["dict_context"]
    elif isinstance(context, str) and context.startswith("["):
        context = json.loads(context)
    if isinstance(context, list) and context and isinstance(context[0], list):  # of a dataclass
        context = context[0]
    return context if isinstance(context, list) and len(context) == count else None
