"""A function's `.meta` file: where each argument of `@main` comes from, and how a call nests."""

import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hlo_export.artifacts.torch_xla import trees
from hlo_export.artifacts.torch_xla.folders import Bundle
from hlo_export.errors import FormatError
from lowering.ir import Tree, dtypes


class MissingWeights(FormatError):
    """The bundle was saved without its weights, so it can be read but not run."""


@dataclass
class Meta:
    arguments: Tree | None = None
    result: Tree | None = None
    positions: dict[int, int] = field(default_factory=dict)  # from `@main`'s arguments to the call's leaves
    stored: dict[int, tuple[str, np.ndarray]] = field(default_factory=dict)  # with a name for each
    missing: list[str] = field(default_factory=list)  # the weights that were not saved
    unused: dict[int, tuple[np.dtype, list[int]]] = field(default_factory=dict)  # leaves that `@main` lacks

    @property
    def has_keywords(self) -> bool:
        """Whether `arguments` nests `(args, kwargs)`, and not `args` alone."""
        halves = (self.arguments or {}).get("children", ())
        return len(halves) == 2 and halves[1].get("keys") is not None

    def require_weights(self) -> None:
        if self.missing:
            raise MissingWeights(f"the bundle was saved without its weights, such as {self.missing[0]}")


def read_meta(bundle: Bundle, name: str, count: int) -> Meta:
    """For a `@main` that takes `count` arguments."""
    try:
        return _read(bundle, bundle.functions[name].meta, count)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        detail = error if isinstance(error, FormatError) else repr(error)
        raise FormatError(f"{name}.meta is damaged, or does not match the bundle: {detail}") from error


def _read(bundle: Bundle, fields: Any, count: int) -> Meta:
    meta, locations, leaf_count = Meta(), fields["input_locations"], sys.maxsize
    if len(locations) != count:
        raise FormatError(f"it lists {len(locations)} inputs, but @main takes {count}")
    if fields["input_pytree_spec"] is not None:
        meta.arguments, leaf_count = trees.from_spec(fields["input_pytree_spec"])
    if fields["output_pytree_spec"] is not None:
        meta.result = trees.from_spec(fields["output_pytree_spec"])[0]
    for index, location in enumerate(locations):
        kind, position = location["type_"], location["position"]
        if kind == "input_arg" and type(position) is int and 0 <= position < leaf_count:
            meta.positions[index] = position
        elif kind == "parameter" and not bundle.data:
            meta.missing.append(str(location["name"]))
        elif kind in ("parameter", "constant"):
            name = str(location["name"]) if kind == "parameter" else f"constant {position}"
            array = bundle.data.get(name) if kind == "parameter" else bundle.constants.get(str(position))
            if array is None:
                raise FormatError(f"the weight {name} is missing")
            meta.stored[index] = name, array
        else:
            raise FormatError(f"input {index} has the location {location}")
    for location, signature in fields.get("unused_inputs") or ():
        is_fixed_tensor = signature["dtype"] in dtypes.NAMES and not signature.get("dynamic_dims")
        if location["type_"] == "input_arg" and is_fixed_tensor:
            meta.unused[int(location["position"])] = (
                dtypes.parse(signature["dtype"]),
                list(map(int, signature["shape"])),
            )
    return meta
