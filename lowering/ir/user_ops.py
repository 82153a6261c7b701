"""The names and attributes of the composites and custom calls that a user asks for.

In the graph, their attributes are one JSON text under the key "attributes". So no key of the user's can
collide with one of ours, and 1, 1.0 and True stay apart.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from lowering.ir.errors import Unsupported

OUR_NAMESPACE = "hlo_export."
_COMPOSITE_NAME = re.compile(r"[a-zA-Z][a-zA-Z0-9_]*(\.[a-zA-Z0-9_$]+)+")  # what StableHLO's verifier takes
# Importers replace ops in these namespaces by their own, whatever the decomposition says.
_RESERVED = (OUR_NAMESPACE, "chlo.", "mhlo.", "stablehlo.")


def _require_unreserved(name: str) -> None:
    if name.startswith(_RESERVED) or name == "shape_assertion":
        raise Unsupported(f"the name {name!r} is reserved", 'use a namespace of your own, as "acme.norm" has')


def composite_name(name: Any) -> str:
    if not isinstance(name, str) or not _COMPOSITE_NAME.fullmatch(name):
        raise Unsupported(
            f"StableHLO takes no composite named {name!r}",
            'use a namespace, a dot and a name, each of letters, digits and underscores, as in "acme.norm"',
        )
    _require_unreserved(name)
    return name


def call_target(name: Any) -> str:
    if not isinstance(name, str) or not name or not name.isprintable():
        raise Unsupported(f"the target of a custom call must be a printable name, not {name!r}")
    _require_unreserved(name)
    return name


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and -(2**63) <= value < 2**63)


def encode_attributes(attributes: Any) -> str:
    """Return the text that the graph holds for these attributes, or raise if MLIR has no place for one."""
    if not isinstance(attributes, Mapping):
        raise Unsupported(f"the attributes must be a dict, not {type(attributes).__name__}")
    for key, value in attributes.items():
        if not isinstance(key, str) or not key or not key.isprintable():
            raise Unsupported(f"the name of an attribute must be printable text, not {key!r}")
        is_list = isinstance(value, list | tuple) and all(map(_is_number, value))
        if not (is_list or isinstance(value, str) or _is_number(value)):
            raise Unsupported(
                f"the attribute {key!r} is no fixed int, float, bool, str or list of numbers",
                "pass tensors, and whatever depends on a dynamic size, as inputs",
            )
    return json.dumps(dict(attributes), sort_keys=True)
